#include "quantized/operators/transpose.h"

#include "dispatch/pooling_kernels.h"

enum { TILE_SIDE = 128, TILE_BYTES = TILE_SIDE * TILE_SIDE, COPIES_PER_WORKER = 128 << 10 };

typedef struct transpose_job {
    const bv_pooling_kernels *kernels;
    const uint8_t *from;
    uint8_t *to;
    bv_channels shape;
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

static void copy_range(int64_t begin, int64_t end, void *argument) {
    const transpose_job *job = argument;
    memcpy(job->to + begin, job->from + begin, end - begin);
}

void bv_copy_codes(bevel_context *context, const uint8_t *from, int64_t count, uint8_t *to) {
    bv_share_out(context, count, COPIES_PER_WORKER, 4 * COPIES_PER_WORKER, BV_CACHE_LINE,
                 copy_range, &(transpose_job){.from = from, .to = to});
}

void bv_transpose_codes(bevel_context *context, const uint8_t *from, bv_channels shape,
                        uint8_t *to) {
    transpose_job job = {bv_pooling_kernels_for(context->tiers), from, to, .shape = shape};
    /* A thin matrix gets long tiles. */
    job.height = bv_even_block(shape.count, TILE_BYTES / bv_clamp(shape.inner, 1, TILE_SIDE), 16);
    job.width = bv_even_block(shape.inner, TILE_BYTES / bv_clamp(shape.count, 1, TILE_SIDE), 64);
    job.down = bv_ceil_div(shape.count, job.height);
    job.across = bv_ceil_div(shape.inner, job.width);
    bv_parallel_ranges(context, shape.outer * job.down * job.across,
                       bv_ceil_div(2 * TILE_BYTES, job.height * job.width), transpose_tiles, &job);
}

bool bv_is_transposed(const bv_view *view, bv_channels *in_memory) {
    /* The view's dimensions from the fastest, joined where they step as one. */
    int64_t sizes[BEVEL_MAX_DIMS] = {1, 1, 1}, strides[BEVEL_MAX_DIMS] = {0};
    int ndim = 0;
    for (int d = view->ndim - 1; d >= 0 && view->count > 0; d--) {
        if (view->shape[d] == 1)
            continue;
        if (ndim == 0 || view->strides[d] != strides[ndim - 1] * sizes[ndim - 1]) {
            strides[ndim] = view->strides[d];
            sizes[ndim++] = 1;
        }
        sizes[ndim - 1] *= view->shape[d];
    }
    *in_memory = (bv_channels){sizes[2], sizes[0], sizes[1]};
    return strides[1] == 1 && strides[0] == sizes[1] &&
           (ndim == 2 || (ndim == 3 && strides[2] == sizes[0] * sizes[1]));
}

bevel_status bv_read_codes(bevel_context *context, const bv_view *view, const uint8_t **codes) {
    bv_channels in_memory;
    uint8_t *buffer;
    if (!bv_is_transposed(view, &in_memory))
        return bv_read(context, view, view->type, codes);
    BV_TRY(bv_scratch_take(context, view->count, 1, &buffer));
    bv_transpose_codes(context, (uint8_t *)view->data, in_memory, buffer);
    *codes = buffer;
    return BEVEL_OK;
}
