/* What the reader and the writer agree on. A safetensors file is the size of its header in 8 bytes,
 * the header in JSON, and then the tensors' bytes without gaps. All is little-endian. */
#pragma once

#include "bevel/io.h"
#include "core/base.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are mapped as they are");

enum { BV_PREFIX_BYTES = 8, BV_LARGEST_HEADER = 100000000 };

#define BV_METADATA_NAME "__metadata__"
#define BV_OWN_KEYS "bevel." /* begins the metadata that describes tables, models and batches */

/* Checksums are fields of the tensors' entries, which other readers skip and other writers drop,
 * so that metadata stays the caller's. The first entry also has the seal: the version, the header's
 * length and its checksum, taken with the seal's last digits as zeros. A seal with another length
 * was copied by a tool that wrote its own header, and then no checksum counts. */
#define BV_CHECKSUM_FIELD "bevel_checksum"
#define BV_SEAL_FIELD "bevel_header"
#define BV_SEAL_VERSION "1 "
enum { BV_CHECKSUM_DIGITS = 16, BV_SEAL_LEAD_SIZE = sizeof BV_SEAL_VERSION "00000000 " };

/* All of a seal before its checksum. */
void bv_seal_lead(int64_t header_length, char lead[BV_SEAL_LEAD_SIZE]);

static inline bool bv_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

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
