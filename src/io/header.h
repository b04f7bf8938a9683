/* A file's header, checked. */
#pragma once

#include "io/checksum.h"
#include "io/format.h"

typedef struct bv_file_header {
    int64_t tensor_count, metadata_count;
    /* Each has its place among the data in byte_offset. This begins the one allocation that holds
     * all the rest. */
    bevel_named_tensor *tensors;
    bevel_metadata *metadata;
    bv_name_pointer *tensor_index, *metadata_index;
    bv_file_extent *extents; /* in the order of the data */
    bool has_checksums;
} bv_file_header;

/* The tensors must cover exactly `data_bytes`. `path` is for messages, and `text` is spent. Whether
 * or not this succeeds, the caller releases header->tensors unless it is NULL. */
bevel_status bv_header_parse(bevel_context *context, const char *path, char *text, int64_t length,
                             int64_t data_bytes, bool verifies, bv_file_header *header);
