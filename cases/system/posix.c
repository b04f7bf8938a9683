#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach/mach.h>
#endif

#include "system.h"

bool make_temporary_folder(char path[LONGEST_PATH]) {
    const char *const folders[] = {getenv("TMPDIR"), "/tmp", "."};
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++)
        if (folders[i] && snprintf(path, LONGEST_PATH, "%s/bevel-XXXXXX", folders[i]) &&
            mkdtemp(path))
            return true;
    return false;
}

bool are_same_file(const char *a, const char *b) {
    struct stat x, y;
    return strcmp(a, b) == 0 ||
           (stat(a, &x) == 0 && stat(b, &y) == 0 && x.st_dev == y.st_dev && x.st_ino == y.st_ino);
}

bool replace_file(const char *path, bool (*write)(FILE *file, const void *data), const void *data) {
    char resolved[LONGEST_PATH], draft[LONGEST_PATH + 32];
    const bool exists = realpath(path, resolved) != NULL;
    const char *target = exists ? resolved : path;
    snprintf(draft, sizeof draft, "%s.%d.tmp", target, (int)getpid());
    FILE *file = exists && access(target, W_OK) != 0 ? NULL : fopen(draft, "wbx");
    if (!file)
        return false;
    struct stat old;
    const bool is_written = (stat(target, &old) != 0 || fchmod(fileno(file), old.st_mode) == 0) &&
                            write(file, data) && fflush(file) == 0 && fsync(fileno(file)) == 0 &&
                            rename(draft, target) == 0;
    const int cause = errno;
    fclose(file);
    if (!is_written)
        remove(draft);
    errno = cause;
    return is_written;
}

void remove_file(const char *path) { unlink(path); }

int open_descriptor(const char *path, int64_t bytes) {
    const int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (descriptor < 0 || ftruncate(descriptor, bytes) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

void close_descriptor(int descriptor) { close(descriptor); }

void *allocate_aligned(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, 64, bytes) == 0 ? memory : NULL;
}

void free_aligned(void *memory) { free(memory); }

void set_variable(const char *name, const char *value) {
    if (value)
        setenv(name, value, 1);
    else
        unsetenv(name);
}

char *map_guarded(size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE);
    char *mapping = mmap(NULL, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const bool is_mapped =
        mapping != MAP_FAILED && mprotect(mapping + page, bytes, PROT_READ | PROT_WRITE) == 0;
    return is_mapped ? mapping + page : NULL;
}

void unmap_guarded(char *start, size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE);
    munmap(start - page, bytes + 2 * page);
}

#ifdef __APPLE__

memory_use resident_memory(void) {
    mach_task_basic_info_data_t task = {0};
    mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
    task_info(mach_task_self(), MACH_TASK_BASIC_INFO, (task_info_t)&task, &count);
    return (memory_use){(int64_t)task.resident_size, (int64_t)task.resident_size_max};
}

#else

/* getrusage's peak would count the program that was here before exec. */
memory_use resident_memory(void) {
    enum { LABEL_LENGTH = 6 };
    memory_use use = {0};
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (strncmp(line, "VmRSS:", LABEL_LENGTH) == 0)
            use.now = strtoll(line + LABEL_LENGTH, NULL, 10) * 1024;
        else if (strncmp(line, "VmHWM:", LABEL_LENGTH) == 0)
            use.peak = strtoll(line + LABEL_LENGTH, NULL, 10) * 1024;
    if (status)
        fclose(status);
    return use;
}

#endif
