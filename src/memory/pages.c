#include "memory/pages.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory/files.h"

#ifdef __linux__
#include <sys/syscall.h>
#endif

bv_error bv_pages_advise(bv_pages pages, bv_advice advice) {
#ifdef __linux__
    enum { POPULATE_READ = 22, POPULATE_WRITE = 23, COLLAPSE = 25 }; /* older headers lack them */
    static const int codes[] = {
        [BV_ADVISE_HUGE] = MADV_HUGEPAGE,
        [BV_ADVISE_BASE] = MADV_NOHUGEPAGE,
        [BV_ADVISE_COLLAPSE] = COLLAPSE,
        [BV_ADVISE_NO_FORK] = MADV_DONTFORK,
        [BV_ADVISE_NO_DUMP] = MADV_DONTDUMP,
        [BV_ADVISE_POPULATE_READ] = POPULATE_READ,
        [BV_ADVISE_POPULATE_WRITE] = POPULATE_WRITE,
        [BV_ADVISE_DROP] = MADV_DONTNEED,
    };
    while (madvise(pages.begin, pages.bytes, codes[advice]) != 0)
        if (errno != EINTR)
            return errno;
    return 0;
#else
    return ENOTSUP;
#endif
}

static bool can_populate;

/* Linux before 5.14 refuses the advice, but qemu accepts it and does nothing, so look. */
static void try_populating(void) {
    const int64_t bytes = (int64_t)bevel_page_size();
    char *page = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return;
    int64_t resident;
    can_populate = !bv_pages_advise((bv_pages){page, bytes}, BV_ADVISE_POPULATE_WRITE) &&
                   !bv_pages_resident((bv_pages){page, bytes}, &resident) && resident == bytes;
    munmap(page, bytes);
}

bool bv_pages_can_populate(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, try_populating);
    return can_populate;
}

bv_error bv_pages_lock(bv_pages pages) {
#ifdef SYS_mlock2
    enum { ON_FAULT = 1 };
    if (syscall(SYS_mlock2, pages.begin, pages.bytes, (long)ON_FAULT) == 0)
        return 0;
    if (errno != ENOSYS)
        return errno;
#endif
    return mlock(pages.begin, pages.bytes) == 0 ? 0 : errno;
}

bv_error bv_pages_resident(bv_pages pages, int64_t *bytes) {
    unsigned char flags[8192];
    const int64_t page = (int64_t)bevel_page_size(), step = sizeof flags * BV_SMALLEST_PAGE;
    *bytes = 0;
    for (int64_t done = 0; done < pages.bytes; done += step) {
        const int64_t length = bv_min(step, pages.bytes - done), count = length / page;
        if (mincore(pages.begin + done, length, (void *)flags) != 0)
            return errno;
        int64_t resident = 0;
        for (int64_t i = 0; i < count; i++)
            resident += flags[i] & 1;
        *bytes += resident * page;
    }
    return 0;
}

static bool starts_with(const char *line, const char *word) {
    return strncmp(line, word, strlen(word)) == 0;
}

static double huge_bytes_in(const char *line) {
    static const char *const fields[] = {"AnonHugePages:", "ShmemPmdMapped:", "FilePmdMapped:",
                                         "Shared_Hugetlb:", "Private_Hugetlb:"};
    for (int i = 0; i < BV_COUNT(fields); i++)
        if (starts_with(line, fields[i]))
            return (double)strtoll(line + strlen(fields[i]), NULL, 10) * 1024;
    return 0;
}

bv_error bv_pages_huge_and_locked(bv_pages pages, double *huge_bytes, double *locked_bytes) {
    FILE *mappings = fopen("/proc/self/smaps", "re");
    if (!mappings)
        return errno;
    const uintptr_t first = (uintptr_t)pages.begin, last = first + pages.bytes;
    double overlap = 0, size = 1; /* of the mapping that the lines describe */
    char line[256];
    *huge_bytes = *locked_bytes = 0;
    while (fgets(line, sizeof line, mappings)) {
        if (!strchr(line, '\n') && fscanf(mappings, "%*[^\n]") == EOF) /* the rest of a long path */
            break;
        char *rest;
        const uintptr_t begin = strtoull(line, &rest, 16);
        if (*rest == '-') { /* "begin-end permissions ..." */
            if (begin >= last)
                break;
            const uintptr_t end = strtoull(rest + 1, NULL, 16);
            size = (double)(end - begin);
            overlap = end <= first
                          ? 0
                          : (double)((end < last ? end : last) - (begin > first ? begin : first));
        } else if (starts_with(line, "VmFlags:")) {
            *locked_bytes += strstr(line, " lo") ? overlap : 0;
        } else {
            *huge_bytes += huge_bytes_in(line) * (overlap / size);
        }
    }
    const bv_error error = ferror(mappings) ? errno : 0;
    fclose(mappings);
    return error;
}

bv_error bv_memory_file_create(int64_t bytes, int *descriptor) {
#ifdef __linux__
    *descriptor = memfd_create("bevel", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*descriptor >= 0 && ftruncate(*descriptor, bytes) == 0 &&
        fcntl(*descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return 0;
    bv_close(*descriptor);
    return errno;
#else
    return ENOTSUP;
#endif
}

bool bv_is_memory_file(int descriptor) {
#ifdef __linux__
    return fcntl(descriptor, F_GET_SEALS) >= 0;
#else
    return false;
#endif
}
