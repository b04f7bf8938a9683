/* An open file from inside, for readers that load its tensors one by one. */
#pragma once

#include "core/pacer.h"
#include "io/header.h"
#include "memory/failures.h"

struct bevel_file {
    bevel_allocator allocator;
    bv_file_header header;
    bv_file_facts facts;
    int descriptor; /* only from bv_file_begin to bv_file_end_reading */
    int64_t data_start;
    bevel_region *region;
    char *data; /* in the region */
    bool is_mapped, needs_verifying;
    bevel_region *original; /* a second mapping to verify, where the first can be written to */
    char path[BV_PATH_TAIL_SIZE];
};

/* Opens and maps a file, reading only its header. On failure *file is NULL. */
bevel_status bv_file_begin(bevel_context *context, const char *path, bevel_file **file);
void bv_file_end_reading(bevel_file *file);

typedef struct bv_read_progress {
    void (*report)(void *user, int64_t done, int64_t total); /* or NULL */
    void *user;
    int64_t done, total;
} bv_read_progress;

/* Reads and verifies whole tensors: `bytes` from `first`, which is in the file's region. They are
 * copied `to` private memory, or without that made resident where they are. `progress` may be NULL.
 * Messages leave the path to bv_blame_file. */
bevel_status bv_file_read(bevel_context *context, const bevel_file *file, const void *first,
                          int64_t bytes, void *to, bv_read_progress *progress);

/* Likewise copies one of the file's tensors, on the calling thread alone. */
bevel_status bv_file_read_paced(bevel_context *context, const bevel_file *file,
                                const bevel_tensor *tensor, void *to, bv_pacer *pacer);

/* A number that tells this file from one with other tensors, without reading them: it is made of
 * their checksums. Of a tensor that has none, it reads both ends. Only before bv_file_end_reading.
 */
bevel_status bv_file_fingerprint(bevel_context *context, const bevel_file *file,
                                 uint64_t *fingerprint);

/* Of a file's tensor. */
int64_t bv_dense_bytes(const bevel_tensor *tensor);

/* The value of the key that is `prefix` and then `name`, or NULL. */
const char *bv_file_find_prefixed(const bevel_file *file, const char *prefix, const char *name);
