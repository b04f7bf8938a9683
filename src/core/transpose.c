#include "core/transpose.h"

#include "core/context.h"
#include "dispatch/transpose_kernels.h"

enum { TILE_SIDE = 128, TILE_BYTES = TILE_SIDE * TILE_SIDE };

typedef struct transpose_job {
    const bv_transpose_kernels *kernels;
    const uint8_t *from;
    uint8_t *to;
    bv_split_shape shape;
    int64_t height, width, down, across; /* of a tile, and in tiles */
} transpose_job;

static void transpose_tiles(int64_t begin, int64_t end, void *argument) {
    const transpose_job *job = argument;
    const int64_t rows = job->shape.count, columns = job->shape.inner;
    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t column = tile % job->across * job->width;
        const int64_t row = tile / job->across % job->down * job->height;
        const int64_t matrix = tile / job->across / job->down * rows * columns;
        job->kernels->transpose(
            job->from + matrix + row * columns + column, columns,
            job->from + job->shape.outer * rows * columns, bv_min(job->height, rows - row),
            bv_min(job->width, columns - column), job->to + matrix + column * rows + row, rows);
    }
}

void bv_transpose_bytes(bevel_context *context, const uint8_t *from, bv_split_shape shape,
                        uint8_t *to) {
    transpose_job job = {bv_transpose_kernels_for(context->tiers), from, to, .shape = shape};
    /* A thin matrix gets long tiles. */
    job.height = bv_even_block(shape.count, TILE_BYTES / bv_clamp(shape.inner, 1, TILE_SIDE), 16);
    job.width = bv_even_block(shape.inner, TILE_BYTES / bv_clamp(shape.count, 1, TILE_SIDE), 64);
    job.down = bv_ceil_div(shape.count, job.height);
    job.across = bv_ceil_div(shape.inner, job.width);
    bv_parallel_ranges(context, shape.outer * job.down * job.across,
                       bv_ceil_div(2 * TILE_BYTES, job.height * job.width), transpose_tiles, &job);
}

bool bv_copy_by_transposing(bevel_context *context, const bv_view *from, const bv_view *to) {
    if (from->type != to->type || bv_type_size(to->type) != 1)
        return false;
    const bool gathers = bv_is_dense(to);
    if (!gathers && !bv_is_dense(from))
        return false;
    int64_t sizes[BEVEL_MAX_DIMS] = {1, 1, 1}, strides[BEVEL_MAX_DIMS];
    const int ndim = bv_coalesce(gathers ? from : to, sizes, strides);
    if (!(ndim == 2 || (ndim == 3 && strides[2] == sizes[0] * sizes[1])) || strides[1] != 1 ||
        strides[0] != sizes[1])
        return false;
    const bv_split_shape shape = {sizes[2], sizes[gathers ? 0 : 1], sizes[gathers ? 1 : 0]};
    bv_transpose_bytes(context, (uint8_t *)from->data, shape, (uint8_t *)to->data);
    return true;
}
