/* Named tensors in safetensors files.
 *
 * Names, keys and values are UTF-8 without NUL. The element types are bool, the integers of 8 to 64
 * bits, float16, bfloat16, float32 and float64. A call that gives BEVEL_ERROR_OS leaves the cause
 * in errno. */
#ifndef BEVEL_IO_H
#define BEVEL_IO_H

#include "bevel/core.h"
#include "bevel/memory.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct bevel_named_tensor {
    const char *name;
    bevel_tensor tensor;
} bevel_named_tensor;

typedef struct bevel_metadata {
    const char *key, *value;
} bevel_metadata;

/* An open file. Threads may share one, and it may outlive its context. */
typedef struct bevel_file bevel_file;

/* A mapped file may be replaced or removed, but not rewritten or cut short in place. */
typedef enum bevel_file_mode {
    BEVEL_FILE_READ_ONLY = 0,     /* mapped; a write to a tensor faults */
    BEVEL_FILE_COPY_ON_WRITE = 1, /* mapped; writes stay in this process */
    BEVEL_FILE_COPY = 2,          /* read into a new region */
} bevel_file_mode;

typedef struct bevel_file_options {
    size_t size;
    int32_t mode; /* a bevel_file_mode */
    /* For the mapping, which takes neither `shared` nor `numa`, or for the copy. With NULL a
     * mapping reads pages as they are used; with bevel_region_defaults() it is prefaulted. */
    const bevel_region_options *memory;
} bevel_file_options;

static inline bevel_file_options bevel_file_defaults(void) {
    bevel_file_options options = {sizeof options, BEVEL_FILE_READ_ONLY, NULL};
    return options;
}

/* Checks the whole header first: a damaged file gives BEVEL_ERROR_VALUE, and an element type that
 * is not listed above BEVEL_ERROR_TYPE. `options` may be NULL. On failure *file is NULL. */
BEVEL_API bevel_status bevel_file_open(bevel_context *context, const char *path,
                                       const bevel_file_options *options, bevel_file **file);

/* Ends the life of all that the calls below returned. Takes NULL too, and keeps errno. */
BEVEL_API void bevel_file_close(bevel_file *file);

/* In the order of the header. Tensors are dense, but another writer's may be unaligned. */
BEVEL_API const bevel_named_tensor *bevel_file_tensors(const bevel_file *file, int64_t *count);
/* The keys and their values, and in *count their number. */
BEVEL_API const bevel_metadata *bevel_file_metadata(const bevel_file *file, int64_t *count);

/* The tensor of that name, or NULL if there is none. */
BEVEL_API const bevel_tensor *bevel_file_find(const bevel_file *file, const char *name);
/* The value of that key, or NULL if there is none. */
BEVEL_API const char *bevel_file_find_metadata(const bevel_file *file, const char *key);

/* The memory that holds the tensors. The file owns it. */
BEVEL_API const bevel_region *bevel_file_region(const bevel_file *file);

/* Replaces the file in one step, and returns once it is on disk. Until then, and after a failure or
 * a crash, the old file is whole; tensors that are mapped from it stay valid and may be among those
 * saved. The new file keeps the old one's permissions, and a symbolic link is followed.
 *
 * Every tensor is aligned to its element, and to 64 bytes if its size is a multiple of that. */
BEVEL_API bevel_status bevel_file_save(bevel_context *context, const char *path,
                                       const bevel_named_tensor *tensors, int64_t tensor_count,
                                       const bevel_metadata *metadata, int64_t metadata_count);

#ifdef __cplusplus
}
#endif

#endif
