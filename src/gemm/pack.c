#include "core/context.h"
#include "gemm/gemm.h"

enum { BYTES_PER_TASK = 64 << 10 };

typedef struct pack_job {
    const bevel_context *context;
    const bv_gemm_kernel *kernel;
    int64_t columns, depth;
    const char *weights;
    char *packed;
} pack_job;

/* A strip is the transpose of its columns' weights, with each group of k as one element. */
static void pack_strips(int64_t begin, int64_t end, void *argument) {
    const pack_job *job = argument;
    const bv_gemm_kernel *kernel = job->kernel;
    const int64_t strip_bytes = bv_gemm_strip_bytes(kernel, job->depth);
    const int64_t bytes = job->depth * kernel->b_size, width = kernel->tile_columns;
    const int64_t group = (int64_t)kernel->k_group * kernel->b_size;
    const bv_type element = group == 1 ? BV_I8 : group == 2 ? BV_I16 : group == 4 ? BV_I32 : BV_I64;
    for (int64_t index = begin; index < end; index++) {
        const char *weights = job->weights + index * width * bytes;
        char *strip = job->packed + index * strip_bytes;
        const int64_t columns = bv_min(width, job->columns - index * width);
        const int64_t whole = bytes / group * group;
        const int64_t filled = columns < width ? 0 : whole * width;
        memset(strip + filled, 0, strip_bytes - filled);
        bv_copy_matrix(job->context, bytes / group, columns,
                       bv_transposed(bv_row_major(weights, element, bytes)),
                       bv_row_major(strip, element, width * group));
        for (int64_t n = 0; n < columns && whole < bytes; n++)
            memcpy(strip + whole * width + n * group, weights + n * bytes + whole, bytes - whole);
    }
}

void bv_gemm_pack(bevel_context *context, const bv_gemm_kernel *kernel, int64_t columns,
                  int64_t depth, const void *weights, void *packed) {
    if (depth == 0)
        return;
    pack_job job = {context, kernel, columns, depth, weights, packed};
    bv_parallel_ranges(context, bv_ceil_div(columns, kernel->tile_columns),
                       bv_ceil_div(BYTES_PER_TASK, bv_gemm_strip_bytes(kernel, depth)), pack_strips,
                       &job);
}

void bv_gemm_unpack(const bv_gemm_kernel *kernel, int64_t columns, int64_t depth,
                    const void *packed, void *weights) {
    const int64_t strip_bytes = bv_gemm_strip_bytes(kernel, depth), bytes = depth * kernel->b_size;
    const int64_t group = (int64_t)kernel->k_group * kernel->b_size, width = kernel->tile_columns;
    for (int64_t n = 0; n < columns; n++) {
        const char *from = (const char *)packed + n / width * strip_bytes + n % width * group;
        for (int64_t at = 0; at < bytes; at += group)
            memcpy((char *)weights + n * bytes + at, from + at * width, bv_min(group, bytes - at));
    }
}

void bv_gemm_pack_rows(const bevel_context *context, const bv_gemm_kernel *kernel, bv_type type,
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
