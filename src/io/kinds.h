/* Saying what a file is, when it is not what a call needs. */
#pragma once

#include "bevel/io.h"

enum { BV_SNIFFED_BYTES = 128 };

/* Whether a file's first bytes are a plausible length, and then a brace. */
bool bv_is_safetensors(const char *start, int64_t count);

/* From a file's first bytes: words such as "a GGUF model", or NULL if it may be safetensors or is
 * of no known format. */
const char *bv_foreign_format(const char *start, int64_t count);

/* What a safetensors file holds, by its metadata. */
typedef enum bv_file_kind {
    BV_FILE_OF_ARRAYS,
    BV_FILE_OF_TABLES,
    BV_FILE_OF_MODEL, /* which has tables too */
    BV_FILE_OF_DELTA, /* likewise */
    BV_FILE_OF_BATCH,
    BV_FILE_OF_NETWORK,
} bv_file_kind;

bv_file_kind bv_kind_of_file(const bevel_file *file);
/* The metadata key that has its version, and begins its other keys. */
const char *bv_file_kind_key(bv_file_kind kind);
/* Such as "a model". */
const char *bv_file_kind_words(bv_file_kind kind);

/* Refuses a file that was not saved as that kind, or was in another version of it. */
bevel_status bv_check_file_kind(bevel_context *context, const bevel_file *file, bv_file_kind kind,
                                const char *version);
