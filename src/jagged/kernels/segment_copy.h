/* Moving segments of any type. `bounds` holds count + 1 positions in `to`, in rows. */
#ifndef BEVEL_JAGGED_KERNELS_SEGMENT_COPY_H
#define BEVEL_JAGGED_KERNELS_SEGMENT_COPY_H

#include "core/base.h"

typedef struct bv_segment_copy_kernels {
    /* Fills each segment of `to` with the rows of `from` that begin at its entry of `starts`. */
    void (*gather)(const char *from, int64_t from_rows, int64_t row_bytes, const int64_t *starts,
                   const int64_t *bounds, int64_t count, char *to);
    /* Copies `bytes`, then fills up to `padded_bytes` by repeating the 8 bytes of `pattern`. */
    void (*copy_padded)(const char *from, int64_t bytes, uint64_t pattern, int64_t padded_bytes,
                        char *to);
} bv_segment_copy_kernels;

#endif
