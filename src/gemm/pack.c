#include "gemm/pack.h"

#include "core/context.h"

enum { BYTES_PER_TASK = 64 << 10 };

typedef struct pack_job {
    const bevel_context *context;
    const bv_microkernel *kernel;
    int64_t columns, depth;
    const char *weights;
    char *packed;
} pack_job;

/* A strip is the transpose of its columns' weights, with each group of k as one element. */
void bv_gemm_pack_strip(const bevel_context *context, const bv_microkernel *kernel, int64_t columns,
                        int64_t depth, const void *weights, char *strip) {
    const int64_t bytes = depth * kernel->b_size, width = kernel->tile_columns;
    const int64_t group = (int64_t)kernel->k_group * kernel->b_size;
    const bv_type element = group == 1 ? BV_I8 : group == 2 ? BV_I16 : group == 4 ? BV_I32 : BV_I64;
    const int64_t whole = bytes / group * group, filled = columns < width ? 0 : whole * width;
    memset(strip + filled, 0, bv_gemm_strip_bytes(kernel, depth) - filled);
    bv_copy_matrix(context, bytes / group, columns,
                   bv_transposed(bv_row_major(weights, element, bytes)),
                   bv_row_major(strip, element, width * group));
    for (int64_t n = 0; n < columns && whole < bytes; n++)
        memcpy(strip + whole * width + n * group, (const char *)weights + n * bytes + whole,
               bytes - whole);
}

static void pack_strips(int64_t begin, int64_t end, void *argument) {
    const pack_job *job = argument;
    const bv_microkernel *kernel = job->kernel;
    const int64_t width = kernel->tile_columns;
    for (int64_t index = begin; index < end; index++)
        bv_gemm_pack_strip(job->context, kernel, bv_min(width, job->columns - index * width),
                           job->depth, job->weights + index * width * job->depth * kernel->b_size,
                           job->packed + index * bv_gemm_strip_bytes(kernel, job->depth));
}

/* With constant sizes, compilers turn this into a few shuffles. */
BV_INLINE void interleave(const uint8_t *restrict rows, int64_t stride, int64_t count,
                          int64_t columns, int64_t group, uint8_t *restrict to) {
#pragma GCC unroll 1
    for (int64_t n = 0; n < columns; n++)
        for (int64_t k = 0; k < count; k++)
            to[n * group + k] = rows[k * stride + n];
}

void bv_gemm_interleave_strip(const bv_microkernel *kernel, int64_t columns, int64_t depth,
                              const uint8_t *rows, int64_t stride, uint8_t *strip) {
    enum { PIECE = 16 };
    const int64_t group = kernel->k_group, width = kernel->tile_columns;
    if (columns < width || depth % kernel->k_step != 0)
        memset(strip, 0, bv_gemm_strip_bytes(kernel, depth));
    for (int64_t k = 0; k < depth; k += group)
        for (int64_t n = 0; n < columns; n += PIECE) {
            const uint8_t *from = rows + k * stride + n;
            uint8_t *to = strip + k * width + n * group;
            const bool whole = k + group <= depth && n + PIECE <= columns;
            if (whole && group == 2)
                interleave(from, stride, 2, PIECE, 2, to);
            else if (whole && group == 4)
                interleave(from, stride, 4, PIECE, 4, to);
            else if (whole && group == 8)
                interleave(from, stride, 8, PIECE, 8, to);
            else
                interleave(from, stride, bv_min(group, depth - k), bv_min(PIECE, columns - n),
                           group, to);
        }
}

void bv_gemm_pack(bevel_context *context, const bv_microkernel *kernel, int64_t columns,
                  int64_t depth, const void *weights, void *packed) {
    if (depth == 0)
        return;
    pack_job job = {context, kernel, columns, depth, weights, packed};
    bv_parallel_ranges(context, bv_ceil_div(columns, kernel->tile_columns),
                       bv_ceil_div(BYTES_PER_TASK, bv_gemm_strip_bytes(kernel, depth)), pack_strips,
                       &job);
}

void bv_gemm_unpack(const bv_microkernel *kernel, int64_t columns, int64_t depth,
                    const void *packed, void *weights) {
    const int64_t strip_bytes = bv_gemm_strip_bytes(kernel, depth), bytes = depth * kernel->b_size;
    const int64_t group = (int64_t)kernel->k_group * kernel->b_size, width = kernel->tile_columns;
    for (int64_t n = 0; n < columns; n++) {
        const char *from = (const char *)packed + n / width * strip_bytes + n % width * group;
        for (int64_t at = 0; at < bytes; at += group)
            memcpy((char *)weights + n * bytes + at, from + at * width, bv_min(group, bytes - at));
    }
}

void bv_gemm_pack_rows(const bevel_context *context, const bv_microkernel *kernel, bv_type type,
                       int64_t k, int64_t depth, int64_t columns, bv_matrix b, void *packed,
                       int64_t strip_bytes) {
    const int64_t width = kernel->tile_columns, row_bytes = width * kernel->b_size;
    for (int64_t n = 0; n < columns; n += width) {
        char *rows = (char *)packed + n / width * strip_bytes + k * row_bytes;
        if (columns - n < width)
            memset(rows, 0, depth * row_bytes);
        bv_copy_matrix(context, depth, bv_min(width, columns - n), bv_matrix_from(b, 0, n),
                       bv_row_major(rows, type, row_bytes));
    }
}
