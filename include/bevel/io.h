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
    BEVEL_FILE_COPY = 2,          /* read into a new region, so it needs the file no more */
    BEVEL_FILE_AUTO = 3, /* a copy, or copy-on-write if that would take over half the memory left */
} bevel_file_mode;

/* When tensors are held to their checksums, the header's fields "bevel_checksum" and
 * "bevel_header". Files of other writers have none, and pass. */
typedef enum bevel_verification {
    BEVEL_VERIFY_WHEN_READ = 0, /* if opening copies, prefaults or pins them */
    BEVEL_VERIFY_ALWAYS = 1,
    BEVEL_VERIFY_NEVER = 2, /* nor the header, and nor later: for saving what is left of a file */
} bevel_verification;

typedef struct bevel_file_options {
    size_t size;
    int32_t mode; /* a bevel_file_mode */
    /* For the mapping, which takes neither `shared` nor `numa`, or for the copy. With NULL a
     * mapping reads pages as they are used; with bevel_region_defaults() it is prefaulted. */
    const bevel_region_options *memory;
    int32_t verify; /* a bevel_verification */
} bevel_file_options;

static inline bevel_file_options bevel_file_defaults(void) {
    bevel_file_options options = {BEVEL_SIZE_THROUGH(bevel_file_options, verify), BEVEL_FILE_AUTO,
                                  NULL, BEVEL_VERIFY_WHEN_READ};
    return options;
}

/* Checks the whole header first: a damaged file gives BEVEL_ERROR_VALUE, and an element type that
 * is not listed above BEVEL_ERROR_TYPE. `options` may be NULL. On failure *file is NULL. */
BEVEL_API bevel_status bevel_file_open(bevel_context *context, const char *path,
                                       const bevel_file_options *options, bevel_file **file);

/* Reads the tensor of that name, or with NULL all of them, unless opening verified them, and gives
 * BEVEL_ERROR_VALUE if one is damaged. Writes to a copy-on-write mapping do not count. */
BEVEL_API bevel_status bevel_file_verify(bevel_context *context, const bevel_file *file,
                                         const char *name);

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
/* Whether that is a mapping of the file, and not a copy. */
BEVEL_API bool bevel_file_is_mapped(const bevel_file *file);

/* Writes these tensors and metadata, and keeps the file's others. It refuses a file that it cannot
 * read, and an update that would not fit the rest of a model, a batch or tables.
 *
 * The file changes in one step, and is on disk when the call returns. Until then, and after a
 * failure or a crash, the old one is whole; tensors that are mapped from it stay valid and may be
 * among those saved. Its permissions are kept, and a symbolic link is followed.
 *
 * Every tensor is aligned to its element, and to 64 bytes if its size is a multiple of that. */
BEVEL_API bevel_status bevel_file_save(bevel_context *context, const char *path,
                                       const bevel_named_tensor *tensors, int64_t tensor_count,
                                       const bevel_metadata *metadata, int64_t metadata_count);

/* As bevel_file_save, but discards whatever the file held. */
BEVEL_API bevel_status bevel_file_replace(bevel_context *context, const char *path,
                                          const bevel_named_tensor *tensors, int64_t tensor_count,
                                          const bevel_metadata *metadata, int64_t metadata_count);

#ifdef __cplusplus
}
#endif

#endif
