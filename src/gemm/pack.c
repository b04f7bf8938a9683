#include "core/context.h"
#include "gemm/gemm.h"

enum { BYTES_PER_TASK = 64 << 10 };

typedef struct pack_job {
    const bv_gemm_kernel *kernel;
    int64_t columns, depth;
    const char *weights;
    char *packed;
} pack_job;

BV_INLINE void spread_groups(const char *column, int64_t bytes, char *to, int64_t group,
                             int64_t stride) {
    for (; bytes >= group; bytes -= group, column += group, to += stride)
        memcpy(to, column, group);
    if (bytes > 0)
        memcpy(to, column, bytes);
}

static void pack_strips(int64_t begin, int64_t end, void *argument) {
    const pack_job *job = argument;
    const bv_gemm_kernel *kernel = job->kernel;
    const int64_t strip_bytes = bv_gemm_strip_bytes(kernel, job->depth);
    const int64_t bytes = job->depth * kernel->b_size;
    const int64_t group = (int64_t)kernel->k_group * kernel->b_size;
    const int64_t width = kernel->tile_columns;
    memset(job->packed + begin * strip_bytes, 0, (end - begin) * strip_bytes);
    for (int64_t n = begin * width; n < bv_min(end * width, job->columns); n++) {
        const char *column = job->weights + n * bytes;
        char *to = job->packed + n / width * strip_bytes + n % width * group;
        if (group == 2)
            spread_groups(column, bytes, to, 2, width * group);
        else if (group == 4)
            spread_groups(column, bytes, to, 4, width * group);
        else
            spread_groups(column, bytes, to, group, width * group);
    }
}

void bv_gemm_pack(bevel_context *context, const bv_gemm_kernel *kernel, int64_t columns,
                  int64_t depth, const void *weights, void *packed) {
    if (depth == 0)
        return;
    pack_job job = {kernel, columns, depth, weights, packed};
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
