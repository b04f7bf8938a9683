/* Moving segments of any type. `bounds` holds count + 1 positions in `to`, in rows. */
#ifndef BEVEL_JAGGED_KERNELS_SEGMENT_COPY_H
#define BEVEL_JAGGED_KERNELS_SEGMENT_COPY_H

#include "core/base.h"

/* Adjacent bytes in each row of a matrix. */
typedef struct bv_strided_run {
    const char *from;
    int64_t stride, bytes;
} bv_strided_run;

typedef struct bv_segment_copy_kernels {
    /* Fills each segment of `to` with the rows of `from` that begin at its entry of `starts`. */
    void (*gather)(const char *from, int64_t from_rows, int64_t row_bytes, const int64_t *starts,
                   const int64_t *bounds, int64_t count, char *to);
    /* Likewise, but segment i takes only held[i] rows, and the rest of it is filled with `pattern`,
     * which repeats one element. */
    void (*copy_padded)(const char *from, int64_t row_bytes, const int64_t *starts,
                        const int64_t *held, const int64_t *bounds, int64_t count, uint64_t pattern,
                        char *to);
    /* Each row of `to` gets that row of every run, side by side. */
    void (*interleave)(const bv_strided_run *runs, int64_t count, int64_t rows, char *to,
                       int64_t to_stride);
} bv_segment_copy_kernels;

#endif
