/* Checksums of a file's bytes. Words are counted from the start of the data, or for the header from
 * its own, and bytes of a word that lie outside the range count as zeros. So the checksums of two
 * ranges that meet at a multiple of 8 add up to that of both. */
#pragma once

#include "core/context.h"

/* Of `count` bytes whose first has that `offset`. */
uint64_t bv_checksum(const bevel_context *context, const char *bytes, int64_t offset,
                     int64_t count);

/* Where a tensor lies among a file's data. */
typedef struct bv_file_extent {
    int64_t begin, end;
    const char *name;
    bool has_checksum;
    uint64_t checksum;
} bv_file_extent;

/* Of extents in the order of the file: the first that ends after `offset`, or `count`. */
int64_t bv_extent_after(const bv_file_extent *extents, int64_t count, int64_t offset);

/* Adds to each extent's sum the checksum of its part of a block of the data. */
void bv_checksum_block(const bevel_context *context, const bv_file_extent *extents,
                       int64_t extent_count, _Atomic uint64_t *sums, const char *block,
                       int64_t offset, int64_t bytes);
