/* Depthwise layers, where each output has one input channel and so nothing to multiply as a matrix.
 * Lanes are input channels. A channel may have several outputs, called its columns. */
#include "core/context.h"
#include "deform/conv.h"

/* A task's channels: narrow enough that a tile of samples and one of sums stay in L1. */
enum { SLICE_BYTES = 192, SAMPLED_PER_WORKER = 16 << 10 };
enum { STRIDE = SLICE_BYTES + 2 * BV_CACHE_LINE, TILE_BYTES = BV_SAMPLER_ROWS * STRIDE };

typedef struct slice {
    int64_t plane, channel; /* `channel` counts over all the planes */
    bv_padded_plane pixels;
} slice;

typedef struct backward_job {
    const bv_deform_conv_backward_plan *plan;
    const bv_deform_conv_backward_operands *operands;
    const bv_backward_wave *wave;
} backward_job;

static int64_t slices_per_plane(const bv_sampler_plan *s) {
    return bv_ceil_div(s->plane_channels * s->size, SLICE_BYTES);
}

static slice slice_at(const bv_sampler *sampler, int64_t plane, int64_t index) {
    const bv_sampler_plan *s = sampler->plan;
    const int64_t most = SLICE_BYTES / s->size, within = index * most;
    return (slice){plane, plane * s->plane_channels + within,
                   bv_plane_part(sampler, plane, within, bv_min(most, s->plane_channels - within))};
}

/* One column of every channel. */
static bv_deform_field column_of(const bv_deform_layer *layer, bv_deform_field field,
                                 int64_t column) {
    field.matrix = bv_matrix_from(field.matrix, 0, column);
    field.matrix.column_stride *= layer->columns;
    return field;
}

/* The same values for every row, from an array of [lines][in_channels]. */
static bv_real_rows line_of(const bv_deform_layer *layer, const void *array, int64_t line,
                            slice part) {
    return (bv_real_rows){
        (char *)array + (line * layer->in_channels + part.channel) * bv_type_size(layer->type), 0};
}

static void forward_task(void *argument, int64_t task, int worker) {
    const bv_deform_conv_job *job = argument;
    const bevel_deform_conv *conv = job->plan->conv;
    const bv_deform_layer *layer = &conv->layer;
    const bv_sampler_plan *s = &job->plan->sampler;
    const int64_t tiles = bv_ceil_div(s->rows, BV_SAMPLER_ROWS), plane = task / tiles;
    char *samples = job->workspaces + worker * job->plan->workspace_bytes;
    _Alignas(BV_CACHE_LINE) char sample_tile[TILE_BYTES], sum_tile[TILE_BYTES];
    const bv_real_rows sampled = {sample_tile, STRIDE}, sums = {sum_tile, STRIDE};
    bv_sampler_tile tile;
    bv_sampler_tile_at(s, task % tiles * BV_SAMPLER_ROWS, s->rows, &tile);
    bv_locate_taps(&job->sampler, &tile, plane, 0, s->tap_count, false, samples);

    for (int64_t index = 0; index < slices_per_plane(s); index++)
        for (int64_t column = 0; column < layer->columns; column++) {
            const slice part = slice_at(&job->sampler, plane, index);
            const int64_t channels = part.pixels.channels;
            memset(sum_tile, 0, tile.rows * STRIDE);
            for (int64_t tap = 0; tap < s->tap_count; tap++) {
                s->kernels->sample(part.pixels, bv_samples_at(s, samples, tap), 1, tile.rows,
                                   sampled);
                s->kernels->multiply_add(
                    tile.rows, channels, sampled,
                    line_of(layer, conv->weights, column * s->tap_count + tap, part), sums);
            }
            if (conv->bias)
                s->kernels->multiply_add(tile.rows, channels,
                                         line_of(layer, conv->bias, column, part),
                                         (bv_real_rows){0}, sums);
            const bv_deform_field out = column_of(layer, *job->out, column);
            bv_field_store(job->sampler.context, &out,
                           (bv_field_tile){tile.row, tile.rows, 0, part.channel, channels},
                           bv_row_major(sum_tile, s->type, STRIDE));
        }
}

static int workers_for(const bevel_context *context, const bv_deform_layer *layer, int64_t rows) {
    return bv_workers(context, bv_product(rows, layer->out_channels * layer->taps),
                      SAMPLED_PER_WORKER);
}

void bv_plan_deform_depthwise(const bevel_context *context, bv_deform_conv_plan *plan) {
    bv_sampler_plan *s = &plan->sampler;
    bv_plan_sampler(context, s, &plan->scratch);
    plan->workers = workers_for(context, &plan->conv->layer, s->rows);
    plan->tasks = s->groups * bv_ceil_div(s->rows, BV_SAMPLER_ROWS);
    plan->task = forward_task;
    plan->workspace_bytes = bv_product(s->tap_count, s->kernels->samples_size);
}

/* total += the sum over the rows of a * b, summed apart first to keep a long total accurate. */
static void add_column_sums(const bv_sampler_plan *s, int64_t rows, int64_t channels,
                            bv_real_rows a, bv_real_rows b, bv_real_rows total) {
    _Alignas(BV_CACHE_LINE) char sums[SLICE_BYTES] = {0};
    s->kernels->multiply_add(rows, channels, a, b, (bv_real_rows){sums, 0});
    s->kernels->multiply_add(1, channels, (bv_real_rows){sums, 0}, (bv_real_rows){0}, total);
}

static void backward_tile(const backward_job *job, slice part, int64_t tile, int64_t column) {
    const bv_deform_layer *layer = &job->plan->layer;
    const bv_sampler_plan *s = &job->plan->sampler;
    const bv_deform_conv_backward_operands *conv = job->operands;
    const bv_backward_wave *wave = job->wave;
    const int64_t rows = bv_wave_tile_rows(wave, tile), channels = part.pixels.channels;
    _Alignas(BV_CACHE_LINE) char sample_tile[TILE_BYTES], grad_tile[TILE_BYTES];
    const bv_real_rows sampled = {sample_tile, STRIDE}, grad_out = {grad_tile, STRIDE};
    const bv_deform_field field = column_of(layer, conv->grad_out, column);
    bv_field_load(
        wave->sampler->context, &field,
        (bv_field_tile){wave->row + tile * BV_SAMPLER_ROWS, rows, 0, part.channel, channels},
        bv_row_major(grad_tile, s->type, STRIDE));
    if (conv->grad_bias)
        add_column_sums(s, rows, channels, grad_out, (bv_real_rows){0},
                        line_of(layer, conv->grad_bias, column, part));
    for (int64_t tap = 0; tap < s->tap_count; tap++) {
        const int64_t line = column * s->tap_count + tap;
        if (conv->grad_weights) {
            s->kernels->sample(part.pixels, bv_wave_samples(wave, tile, part.plane, tap), 1, rows,
                               sampled);
            add_column_sums(s, rows, channels, sampled, grad_out,
                            line_of(layer, conv->grad_weights, line, part));
        }
        if (wave->gradient) {
            bv_real_rows gradient = bv_wave_gradient(wave, tile, part.plane, tap);
            gradient.data =
                (char *)gradient.data + (part.channel - part.plane * s->plane_channels) * s->size;
            s->kernels->multiply_add(rows, channels, grad_out,
                                     line_of(layer, conv->weights, line, part), gradient);
        }
    }
}

static void backward_task(void *argument, int64_t task, int worker) {
    const backward_job *job = argument;
    const int64_t slices = slices_per_plane(&job->plan->sampler);
    const slice part = slice_at(job->wave->sampler, task / slices, task % slices);
    for (int64_t tile = 0; tile < bv_wave_tiles(job->wave); tile++)
        for (int64_t column = 0; column < job->plan->layer.columns; column++)
            backward_tile(job, part, tile, column);
}

static void backward_wave(bevel_context *context, void *argument, const bv_backward_wave *wave) {
    backward_job *job = argument;
    const bv_sampler_plan *s = &job->plan->sampler;
    job->wave = wave;
    if (wave->gradient)
        bv_zero(context, wave->gradient, wave->rows * wave->plan->row_stride);
    bv_parallel(context, job->plan->workers, s->groups * slices_per_plane(s), backward_task, job);
}

void bv_plan_deform_depthwise_backward(const bevel_context *context,
                                       bv_deform_conv_backward_plan *plan) {
    plan->workers =
        workers_for(context, &plan->layer, bv_min(plan->waves.rows, plan->sampler.rows));
}

void bv_run_deform_depthwise_backward(bevel_context *context,
                                      const bv_deform_conv_backward_plan *plan,
                                      const bv_sampler *sampler,
                                      const bv_deform_conv_backward_operands *operands,
                                      void *scratch) {
    backward_job job = {.plan = plan, .operands = operands};
    bv_run_waves(context, &plan->waves, sampler, &operands->gradients, backward_wave, &job,
                 scratch);
}
