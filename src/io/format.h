/* What the reader and the writer agree on. A safetensors file is the size of its header in 8 bytes,
 * the header in JSON, and then the tensors' bytes without gaps. All is little-endian. */
#ifndef BEVEL_IO_FORMAT_H
#define BEVEL_IO_FORMAT_H

#include "bevel/io.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are mapped as they are");

enum { BV_PREFIX_BYTES = 8, BV_LARGEST_HEADER = 100000000 };

#define BV_METADATA_NAME "__metadata__"

/* The format's name for a type, such as "F32". NULL or false where there is none. */
const char *bv_format_type_name(bevel_dtype dtype);
bool bv_format_type_named(const char *name, bevel_dtype *dtype);

/* Sorts pointers to the names of `count` tensors or metadata entries, which both begin with their
 * name, into `index`. Returns a name that appears twice, or NULL. */
typedef const char *const *bv_name_pointer;
const char *bv_index_names(const void *items, int64_t count, size_t item_size,
                           bv_name_pointer *index);

/* The item of that name, or NULL. */
const void *bv_find_name(const bv_name_pointer *index, int64_t count, const char *name);

/* Refuses a file without the metadata `key`, or with another version there. `kind` says what it is
 * to hold, as in "a model". */
bevel_status bv_check_version(bevel_context *context, const bevel_file *file, const char *key,
                              const char *version, const char *kind);

#endif
