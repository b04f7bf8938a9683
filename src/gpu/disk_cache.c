/* An entry is a header, the compiler's description, the program's text and the binary. It holds its
 * whole key, so that a clash of names is a miss, and a checksum, since drivers trust what they
 * load. */
#include "gpu/disk_cache.h"

#include <stdio.h>
#include <stdlib.h>

#include "os/process.h"

enum { LARGEST_ENTRY = 64 << 20 };

typedef struct header {
    char format[16];
    uint64_t checksum;
} header;

static header header_for(bv_program_binary binary) {
    return (header){"bevel kernel 1\n", bv_hash(binary.bytes, binary.size, 0)};
}

/* The length of the folder's path, or 0 for no cache. */
static int find_folder(char path[BV_PATH_SIZE]) {
    const char *own = bv_os_trusted_variable("BEVEL_CACHE_DIR");
    const int length =
        own ? snprintf(path, BV_PATH_SIZE, "%s", own) : bv_os_cache_folder("bevel", path);
    return length < BV_PATH_SIZE - 64 ? length : 0;
}

bool bv_cache_is_on(void) { return find_folder((char[BV_PATH_SIZE]){0}) > 0; }

static bool find_entry(const char *compiler, const char *text, char path[BV_PATH_SIZE]) {
    const int length = find_folder(path);
    const uint64_t hash = bv_hash(text, strlen(text), bv_hash(compiler, strlen(compiler), 0));
    snprintf(path + length, BV_PATH_SIZE - length, "/%016" PRIx64 ".kernel", hash);
    return length > 0;
}

/* A binary is code that this process runs, so nobody else may have written it. */
static bv_program_binary read_own_file(const char *path) {
    bv_program_binary file = {0};
    bv_file_facts facts;
    int descriptor;
    if (!bv_os_open_to_read(path, &descriptor) && !bv_os_examine(descriptor, &facts) &&
        facts.is_regular && facts.is_private && facts.bytes <= LARGEST_ENTRY &&
        (file.bytes = malloc(facts.bytes + 1)) &&
        !bv_os_read(descriptor, 0, facts.bytes, file.bytes))
        file.size = (size_t)facts.bytes;
    bv_os_close(descriptor);
    return file;
}

bv_program_binary bv_cache_find(const char *compiler, const char *text) {
    char path[BV_PATH_SIZE];
    const bv_program_binary file =
        find_entry(compiler, text, path) ? read_own_file(path) : (bv_program_binary){0};
    const size_t text_at = sizeof(header) + strlen(compiler) + 1,
                 binary_at = text_at + strlen(text) + 1;
    if (file.size > binary_at) {
        const bv_program_binary binary = {file.bytes + binary_at, file.size - binary_at};
        const header expected = header_for(binary);
        if (memcmp(file.bytes, &expected, sizeof expected) == 0 &&
            memcmp(file.bytes + sizeof expected, compiler, text_at - sizeof expected) == 0 &&
            memcmp(file.bytes + text_at, text, binary_at - text_at) == 0)
            return (bv_program_binary){memmove(file.bytes, binary.bytes, binary.size), binary.size};
    }
    free(file.bytes);
    return (bv_program_binary){0};
}

void bv_cache_keep(const char *compiler, const char *text, bv_program_binary binary) {
    char path[BV_PATH_SIZE];
    const header start = header_for(binary);
    const bv_file_part parts[] = {{&start, sizeof start},
                                  {compiler, strlen(compiler) + 1},
                                  {text, strlen(text) + 1},
                                  {binary.bytes, binary.size}};
    if (find_entry(compiler, text, path))
        bv_os_write_private_file(path, parts, BV_COUNT(parts));
}
