/* The backward pass, as two products for each wave of rows:
 *
 *     gradient of the samples [rows][depth]  =  grad_out [rows][outputs]  x  weights
 * [outputs][depth] gradient of the weights [depth][outputs]  +=  samples [depth][rows]  x  grad_out
 * [rows][outputs]
 */
#include "core/context.h"
#include "deform/conv.h"

enum { SOURCE_ROWS = 4 * BV_TILE_ROWS };

typedef struct backward_job {
    const bv_conv_backward *conv;
    const bv_sampler *sampler;
    const bv_gemm_kernel *kernel;
    const bv_wave *wave;
    int64_t strip_stride; /* of the rows of a strip of B or C */
    char *packed_weights;
    int64_t weight_strips, weight_strip_bytes; /* a group's strips, and the size of each */
    bv_rows grad_out;                          /* the wave's, as [rows][all outputs] */
    char *packed_grad_out;
    int64_t grad_strips, grad_strip_bytes;
    char *weight_sums; /* [groups][strips][depth][tile_columns] */
    char *bias_sums;   /* one row for each tile of the wave */
} backward_job;

static void pack_weights(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_layer *layer = job->conv->layer;
    const int64_t row_bytes = layer->depth * job->sampler->size, width = job->kernel->tile_columns;
    for (int64_t strip = begin; strip < end; strip++) {
        const int64_t group = strip / job->weight_strips, k = strip % job->weight_strips * width;
        const bv_matrix weights = bv_row_major(job->conv->weights, layer->type, row_bytes);
        bv_gemm_pack_rows(
            job->sampler->context, job->kernel, layer->type, 0, layer->columns,
            bv_min(width, layer->depth - k), bv_matrix_from(weights, group * layer->columns, k),
            job->packed_weights + strip * job->weight_strip_bytes, job->weight_strip_bytes);
    }
}

/* Brings a tile of grad_out into the forms that the products and the bias want. */
static void load_grad_out(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_sampler *s = job->sampler;
    const bv_layer *layer = job->conv->layer;
    const bv_rows rows = {(char *)job->grad_out.data + begin * job->grad_out.stride,
                          job->grad_out.stride};
    const bv_matrix matrix = bv_row_major(rows.data, s->type, rows.stride);
    bv_field_load(s->context, &job->conv->grad_out,
                  (bv_field_tile){.row = job->wave->row + begin,
                                  .rows = end - begin,
                                  .channels = layer->out_channels},
                  matrix);
    for (int64_t group = 0; group < layer->groups && job->weight_sums; group++)
        bv_gemm_pack_rows(s->context, job->kernel, s->type, begin, end - begin, layer->columns,
                          bv_matrix_from(matrix, 0, group * layer->columns),
                          job->packed_grad_out + group * job->grad_strips * job->grad_strip_bytes,
                          job->grad_strip_bytes);
    if (job->bias_sums)
        s->kernels->multiply_add(end - begin, layer->out_channels, rows, (bv_rows){0},
                                 (bv_rows){job->bias_sums + begin / BV_TILE_ROWS * rows.stride, 0});
}

static void copy_grad_out(const void *argument, const bv_gemm_block *block, char *a,
                          int64_t a_stride) {
    const backward_job *job = argument;
    const bv_sampler *s = job->sampler;
    const bv_matrix grad_out = bv_row_major(job->grad_out.data, s->type, job->grad_out.stride);
    bv_copy_matrix(s->context, block->rows, block->depth,
                   bv_matrix_from(grad_out, block->row, block->group * job->conv->layer->columns),
                   bv_row_major(a, s->type, a_stride));
}

static void store_sample_gradients(const void *argument, const bv_gemm_block *block, int64_t column,
                                   int64_t columns, void *c) {
    const backward_job *job = argument;
    const bv_sampler *s = job->sampler;
    const bv_matrix gradient = bv_row_major(job->wave->gradient, s->type, job->wave->row_stride);
    bv_copy_matrix(
        s->context, block->rows, columns, bv_row_major(c, s->type, job->strip_stride),
        bv_matrix_from(gradient, block->row, block->group * job->conv->layer->depth + column));
}

/* Here the block's rows are indices of the depth, and its k are the wave's rows. */
static void sample_transposed(const void *argument, const bv_gemm_block *block, char *a,
                              int64_t a_stride) {
    const backward_job *job = argument;
    const bv_sampler *s = job->sampler;
    const int64_t first = block->group * job->conv->layer->depth + block->row;
    const int64_t stride = bv_padded_stride(s, BV_MOST_BLOCK_ROWS);
    for (int64_t done = 0; done < block->depth; done += BV_TILE_ROWS) {
        const int64_t tile = (block->k + done) / BV_TILE_ROWS,
                      rows = bv_wave_tile_rows(job->wave, tile);
        for (int64_t at = 0; at < block->rows;) {
            const int64_t unit = (first + at) / s->plane_channels,
                          channel = (first + at) % s->plane_channels;
            const int64_t plane = unit / s->tap_count;
            const int64_t channels = bv_min(s->plane_channels - channel, block->rows - at),
                          tap = unit % s->tap_count;
            const int64_t taps = channels < s->plane_channels
                                     ? 1
                                     : bv_min(s->tap_count - tap, (block->rows - at) / channels);
            s->kernels->sample(bv_plane_part(s, plane, channel, channels),
                               bv_wave_samples(job->wave, tile, plane / s->planes_per_group, tap),
                               taps, rows,
                               (bv_rows){(char *)block->workspace + at * s->size, stride});
            at += taps * channels;
        }
        bv_copy_matrix(s->context, rows, block->rows,
                       bv_row_major(block->workspace, s->type, stride),
                       bv_transposed(bv_row_major(a + done * s->size, s->type, a_stride)));
    }
}

static char *weight_sums_of(const backward_job *job, int64_t group, int64_t strip) {
    return job->weight_sums +
           (group * job->grad_strips + strip) * job->conv->layer->depth * job->strip_stride;
}

static void add_weight_sums(const void *argument, const bv_gemm_block *block, int64_t column,
                            int64_t columns, void *c) {
    const backward_job *job = argument;
    char *sums = weight_sums_of(job, block->group, column / job->kernel->tile_columns) +
                 block->row * job->strip_stride;
    job->sampler->kernels->multiply_add(block->rows, columns, (bv_rows){c, job->strip_stride},
                                        (bv_rows){0}, (bv_rows){sums, job->strip_stride});
}

static bevel_status multiply_wave(bevel_context *context, void *argument, const bv_wave *wave) {
    backward_job *job = argument;
    const bv_layer *layer = job->conv->layer;
    job->wave = wave;
    bv_parallel_ranges(context, wave->rows, BV_TILE_ROWS, load_grad_out, job);
    const bv_gemm to_weights = {
        .kernel = job->kernel,
        .groups = layer->groups,
        .rows = layer->depth,
        .columns = layer->columns,
        .depth = wave->rows,
        .source_depth = SOURCE_ROWS,
        .packed_b = job->packed_grad_out,
        .strip_bytes = job->grad_strip_bytes,
        .workspace_size = BV_TILE_ROWS * bv_padded_stride(job->sampler, BV_MOST_BLOCK_ROWS),
        .source = sample_transposed,
        .sink = add_weight_sums,
        .job = job};
    const bv_gemm to_samples = {.kernel = job->kernel,
                                .groups = layer->groups,
                                .rows = wave->rows,
                                .columns = layer->depth,
                                .depth = layer->columns,
                                .packed_b = job->packed_weights,
                                .strip_bytes = job->weight_strip_bytes,
                                .source = copy_grad_out,

                                .sink = store_sample_gradients,
                                .job = job};
    if (job->weight_sums)
        BV_TRY(bv_gemm_run(context, &to_weights));
    return wave->gradient ? bv_gemm_run(context, &to_samples) : BEVEL_OK;
}

static void deliver_weight_sums(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_layer *layer = job->conv->layer;
    const int64_t width = job->kernel->tile_columns;
    const bv_matrix ordered =
        bv_row_major(job->conv->grad_weights, layer->type, layer->depth * job->sampler->size);
    for (int64_t index = begin; index < end; index++) {
        const int64_t group = index / job->grad_strips, strip = index % job->grad_strips;
        bv_copy_matrix(job->sampler->context, bv_min(width, layer->columns - strip * width),
                       layer->depth,
                       bv_transposed(bv_row_major(weight_sums_of(job, group, strip), layer->type,
                                                  job->strip_stride)),
                       bv_matrix_from(ordered, group * layer->columns + strip * width, 0));
    }
}

bevel_status bv_conv_backward_run(bevel_context *context, const bv_sampler *sampler,
                                  const bv_conv_backward *conv, bv_backward backward) {
    const bv_layer *layer = conv->layer;
    const bv_gemm_kernel *kernel = bv_float_kernel(context, layer->type);
    const int64_t rows = bv_min(sampler->rows, BV_MOST_WAVE_ROWS),
                  tiles = bv_ceil_div(rows, BV_TILE_ROWS);
    backward_job job = {.conv = conv,
                        .sampler = sampler,
                        .kernel = kernel,
                        .strip_stride = kernel->tile_columns * sampler->size,
                        .weight_strips = bv_ceil_div(layer->depth, kernel->tile_columns),
                        .weight_strip_bytes = bv_gemm_strip_bytes(kernel, layer->columns),
                        .grad_out.stride = bv_padded_stride(sampler, layer->out_channels),
                        .grad_strips = bv_ceil_div(layer->columns, kernel->tile_columns),
                        .grad_strip_bytes = bv_gemm_strip_bytes(kernel, rows)};
    const int64_t weight_strips = layer->groups * job.weight_strips,
                  grad_strips = layer->groups * job.grad_strips;
    BV_TRY(bv_scratch_take(context, rows, job.grad_out.stride, &job.grad_out.data));
    BV_TRY(bv_scratch_take(context, weight_strips, job.weight_strip_bytes, &job.packed_weights));
    bv_parallel_ranges(context, weight_strips, 4, pack_weights, &job);
    if (conv->grad_weights) {
        BV_TRY(bv_scratch_take(context, grad_strips, job.grad_strip_bytes, &job.packed_grad_out));
        BV_TRY(bv_scratch_take_zeroed(context, grad_strips * layer->depth, job.strip_stride,
                                      &job.weight_sums));
    }
    if (conv->grad_bias)
        BV_TRY(bv_scratch_take_zeroed(context, tiles, job.grad_out.stride, &job.bias_sums));

    backward.on_wave = multiply_wave;
    backward.job = &job;
    BV_TRY(bv_sampler_backward(context, sampler, &backward));
    if (conv->grad_weights)
        bv_parallel_ranges(context, grad_strips, 1, deliver_weight_sums, &job);
    if (conv->grad_bias)
        sampler->kernels->multiply_add(tiles, layer->out_channels,
                                       (bv_rows){job.bias_sums, job.grad_out.stride}, (bv_rows){0},
                                       (bv_rows){conv->grad_bias, 0});
    return BEVEL_OK;
}
