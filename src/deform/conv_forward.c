/* The forward pass: the matrix driver's source samples the image, so no column matrix exists. */
#include "core/context.h"
#include "deform/conv.h"

enum { SOURCE_BYTES = 2560 }; /* of a row of A at a time */

typedef struct forward_job {
    const bevel_deform_conv *conv;
    const bv_sampler *sampler;
    const bv_field *out;
    int64_t staging_stride; /* for samples on their way to bfloat16, or 0 */
} forward_job;

/* `unit` counts the taps of all the planes. */
static void sample_units(const bv_sampler *s, const bv_tile *tile, int64_t unit, int64_t end,
                         void *samples, bv_rows to) {
    while (unit < end) {
        const int64_t plane = unit / s->tap_count, tap = unit % s->tap_count;
        const int64_t taps = bv_min(bv_min(s->tap_count - tap, end - unit), BV_TAP_BATCH);
        bv_locate(s, tile, plane / s->planes_per_group, tap, taps, false, samples);
        s->kernels->sample(bv_whole_plane(s, plane), samples, taps, tile->rows, to);
        to.data = (char *)to.data + taps * s->plane_channels * s->size;
        unit += taps;
    }
}

static void sample_block(const void *argument, const bv_gemm_block *block, char *a,
                         int64_t a_stride) {
    const forward_job *job = argument;
    const bv_sampler *s = job->sampler;
    const int64_t unit = (block->group * job->conv->layer.depth + block->k) / s->plane_channels;
    const int64_t end = unit + block->depth / s->plane_channels;
    const bv_rows staging = {(char *)block->workspace + BV_SAMPLE_BATCH_BYTES, job->staging_stride};
    for (int64_t done = 0; done < block->rows; done += BV_TILE_ROWS) {
        bv_tile tile;
        bv_tile_at(s, block->row + done, block->row + block->rows, &tile);
        const bv_rows rows = {a + done * a_stride, a_stride};
        sample_units(s, &tile, unit, end, block->workspace, staging.stride ? staging : rows);
        if (staging.stride)
            bv_copy_matrix(s->context, tile.rows, block->depth,
                           bv_row_major(staging.data, s->type, staging.stride),
                           bv_row_major(rows.data, BV_BF16, rows.stride));
    }
}

static void store_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                        int64_t columns, void *c) {
    const forward_job *job = argument;
    const bv_sampler *s = job->sampler;
    const int64_t channel = block->group * job->conv->layer.columns + column;
    const bv_rows sums = {c, job->conv->gemm->tile_columns * s->size};
    if (job->conv->bias)
        s->kernels->multiply_add(block->rows, columns,
                                 (bv_rows){(char *)job->conv->bias + channel * s->size, 0},
                                 (bv_rows){0}, sums);
    bv_field_store(s->context, job->out,
                   (bv_field_tile){block->row, block->rows, 0, channel, columns},
                   bv_row_major(c, s->type, sums.stride));
}

bevel_status bv_conv_forward(bevel_context *context, const bevel_deform_conv *conv,
                             const bv_sampler *sampler, const bv_field *out) {
    const bv_layer *layer = &conv->layer;
    const bv_gemm_kernel *kernel = conv->gemm;
    const int64_t units = layer->depth / layer->plane_channels;
    const int64_t fitting = bv_max(1, SOURCE_BYTES / kernel->a_size / layer->plane_channels);
    /* Whole planes where they fit, so that their pixels are fetched once. */
    const int64_t step = (fitting >= layer->taps ? layer->taps : 1) * kernel->k_step;
    const int64_t source_depth =
        bv_even_block(units, bv_max(step, fitting / step * step), step) * layer->plane_channels;
    const forward_job job = {conv, sampler, out,
                             conv->gemm_type == BV_BF16 ? bv_padded_stride(sampler, source_depth)
                                                        : 0};
    const bv_gemm gemm = {.kernel = kernel,
                          .groups = layer->groups,
                          .rows = sampler->rows,
                          .columns = layer->columns,
                          .depth = layer->depth,
                          .source_depth = source_depth,
                          .packed_b = conv->weights,
                          .strip_bytes = bv_gemm_strip_bytes(kernel, layer->depth),
                          .workspace_size =
                              BV_SAMPLE_BATCH_BYTES + BV_TILE_ROWS * job.staging_stride,
                          .source = sample_block,
                          .sink = store_strip,
                          .job = &job};
    return bv_gemm_run(context, &gemm);
}
