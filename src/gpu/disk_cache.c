/* An entry is a header, the compiler's description, the program's text and the binary. It holds its
 * whole key, so that a clash of names is a miss, and a checksum, since drivers trust what they
 * load. */
#include "gpu/disk_cache.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { LARGEST_ENTRY = 64 << 20 };

typedef struct header {
    char format[16];
    uint64_t checksum;
} header;

static header header_for(bv_gpu_binary binary) {
    return (header){"bevel kernel 1\n", bv_hash(binary.bytes, binary.size, 0)};
}

/* The length of the folder's path, or 0 for no cache. */
static int find_folder(char path[PATH_MAX]) {
    const char *own = secure_getenv("BEVEL_CACHE_DIR"), *shared = secure_getenv("XDG_CACHE_HOME"),
               *home = secure_getenv("HOME");
    const int length = own                        ? snprintf(path, PATH_MAX, "%s", own)
                       : shared && *shared == '/' ? snprintf(path, PATH_MAX, "%s/bevel", shared)
                       : home && *home == '/' ? snprintf(path, PATH_MAX, "%s/.cache/bevel", home)
                                              : 0;
    return length < PATH_MAX - 64 ? length : 0;
}

bool bv_cache_is_on(void) { return find_folder((char[PATH_MAX]){0}) > 0; }

static bool find_entry(const char *compiler, const char *text, char path[PATH_MAX]) {
    const int length = find_folder(path);
    const uint64_t hash = bv_hash(text, strlen(text), bv_hash(compiler, strlen(compiler), 0));
    snprintf(path + length, PATH_MAX - length, "/%016" PRIx64 ".kernel", hash);
    return length > 0;
}

/* A binary is code that this process runs, so nobody else may have written it. */
static bv_gpu_binary read_own_file(const char *path) {
    bv_gpu_binary file = {0};
    struct stat status;
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return file;
    if (fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
        !(status.st_mode & (S_IWGRP | S_IWOTH)) && status.st_size <= LARGEST_ENTRY &&
        (file.bytes = malloc(status.st_size + 1)))
        file.size = (size_t)bv_max(read(descriptor, file.bytes, status.st_size), 0);
    close(descriptor);
    return file;
}

bv_gpu_binary bv_cache_find(const char *compiler, const char *text) {
    char path[PATH_MAX];
    const bv_gpu_binary file =
        find_entry(compiler, text, path) ? read_own_file(path) : (bv_gpu_binary){0};
    const size_t text_at = sizeof(header) + strlen(compiler) + 1,
                 binary_at = text_at + strlen(text) + 1;
    if (file.size > binary_at) {
        const bv_gpu_binary binary = {file.bytes + binary_at, file.size - binary_at};
        const header expected = header_for(binary);
        if (memcmp(file.bytes, &expected, sizeof expected) == 0 &&
            memcmp(file.bytes + sizeof expected, compiler, text_at - sizeof expected) == 0 &&
            memcmp(file.bytes + text_at, text, binary_at - text_at) == 0)
            return (bv_gpu_binary){memmove(file.bytes, binary.bytes, binary.size), binary.size};
    }
    free(file.bytes);
    return (bv_gpu_binary){0};
}

static void make_folders_of(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

void bv_cache_keep(const char *compiler, const char *text, bv_gpu_binary binary) {
    char path[PATH_MAX], draft[PATH_MAX + 8];
    if (!find_entry(compiler, text, path))
        return;
    make_folders_of(path);
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    const int descriptor = mkostemp(draft, O_CLOEXEC);
    if (descriptor < 0)
        return;
    header start = header_for(binary);
    const struct iovec parts[] = {{&start, sizeof start},
                                  {(void *)compiler, strlen(compiler) + 1},
                                  {(void *)text, strlen(text) + 1},
                                  {binary.bytes, binary.size}};
    const size_t size = sizeof start + parts[1].iov_len + parts[2].iov_len + binary.size;
    const bool is_written = writev(descriptor, parts, BV_COUNT(parts)) == (ssize_t)size;
    if (close(descriptor) != 0 || !is_written || rename(draft, path) != 0)
        unlink(draft);
}
