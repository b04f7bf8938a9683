/* The backward pass, as two products for each wave of rows:
 *
 *   samples' gradient [rows][depth]     = grad_out [rows][outputs] x weights [outputs][depth]
 *   weights' gradient [outputs][depth] += grad_out [outputs][rows] x samples [rows][depth]
 *
 * In the second the samples are B, since that is the order in which they come. The matrix driver
 * wants its B whole, so that product calls the kernel itself, on a panel at a time. */
#include "core/context.h"
#include "deform/conv.h"

enum {
    PANEL_BYTES = 256, /* of a row: a multiple of every kernel's strip */
    PANEL_ROWS = 2 * BV_SAMPLER_ROWS,
    STAGING_STRIDE = PANEL_BYTES + BV_CACHE_LINE,
    FEWEST_TASKS = 32,
    PRODUCTS_PER_WORKER = 128 << 10
};

typedef struct backward_job {
    const bv_conv_backward *conv;
    const bv_sampler *sampler;
    const bv_microkernel *kernel;
    const bv_backward_wave *wave;
    int64_t strip_stride; /* of the rows of a strip of B or C */
    char *packed_weights;
    int64_t weight_strips, weight_strip_bytes; /* a group's strips, and the size of each */
    /* The wave's grad_out, as [rows][all outputs] and as [blocks][all outputs][PANEL_ROWS]. */
    bv_real_rows grad_out;
    char *turned_grad_out;
    char *bias_sums; /* one row for each tile of the wave */
    /* Few panels would leave workers idle, so a wave is also cut into shares of rows. Each but the
     * first has sums of its own, like grad_weights. */
    int64_t panels, shares;
    char *share_sums;
    char *workspaces;
    int64_t workspace_bytes;
} backward_job;

static void pack_weights(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_deform_layer *layer = job->conv->layer;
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

/* As [outputs][rows], from `row` to the end of its block. */
static bv_matrix turned_grad_out(const backward_job *job, int64_t output, int64_t row) {
    const bv_sampler *s = job->sampler;
    return bv_matrix_from(bv_row_major(job->turned_grad_out, s->type, PANEL_ROWS * s->size),
                          row / PANEL_ROWS * job->conv->layer->out_channels + output,
                          row % PANEL_ROWS);
}

/* Brings a tile of grad_out into the forms that the products and the bias want. */
static void load_grad_out(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_sampler *s = job->sampler;
    const int64_t outputs = job->conv->layer->out_channels;
    const bv_real_rows rows = {(char *)job->grad_out.data + begin * job->grad_out.stride,
                               job->grad_out.stride};
    const bv_matrix turned = bv_transposed(turned_grad_out(job, 0, begin));
    bv_field_load(
        s->context, &job->conv->grad_out,
        (bv_field_tile){.row = job->wave->row + begin, .rows = end - begin, .channels = outputs},
        turned);
    bv_copy_matrix(s->context, end - begin, outputs, turned,
                   bv_row_major(rows.data, s->type, rows.stride));
    if (job->bias_sums)
        s->kernels->multiply_add(
            end - begin, outputs, rows, (bv_real_rows){0},
            (bv_real_rows){job->bias_sums + begin / BV_SAMPLER_ROWS * rows.stride, 0});
}

static bevel_status find_sample_gradients(bevel_context *context, const backward_job *job) {
    const bv_deform_layer *layer = job->conv->layer;
    const int64_t size = job->sampler->size, mark = bv_scratch_mark(context);
    const bv_gemm gemm = {
        .kernel = job->kernel,
        .products = layer->groups,
        .rows = job->wave->rows,
        .columns = layer->depth,
        .depth = layer->columns,
        .a = {.row_stride = job->grad_out.stride, .product_stride = layer->columns * size},
        .b.strip_bytes = job->weight_strip_bytes,
        .c = {.row_stride = job->wave->row_stride, .product_stride = layer->depth * size}};
    bv_gemm_plan plan;
    void *scratch;
    bv_plan_gemm(context, &gemm, &plan);
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_gemm(
        context, &plan,
        (bv_gemm_operands){job->grad_out.data, job->packed_weights, .c = job->wave->gradient},
        scratch);
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}

/* Some neighbouring columns of the samples, and their place in a worker's memory. */
typedef struct panel {
    int64_t group, k, columns;
    char *strips, *staging, *last_strip;
} panel;

static void sample_tile(const backward_job *job, const panel *p, int64_t tile, bv_real_rows to) {
    const bv_sampler *s = job->sampler;
    const int64_t first = p->group * job->conv->layer->depth + p->k;
    for (int64_t at = 0; at < p->columns;) {
        const int64_t unit = (first + at) / s->plane_channels,
                      channel = (first + at) % s->plane_channels;
        const int64_t plane = unit / s->tap_count, tap = unit % s->tap_count;
        const int64_t channels = bv_min(s->plane_channels - channel, p->columns - at);
        const int64_t taps = channels < s->plane_channels
                                 ? 1
                                 : bv_min(s->tap_count - tap, (p->columns - at) / channels);
        s->kernels->sample(bv_plane_part(s, plane, channel, channels),
                           bv_wave_samples(job->wave, tile, plane / s->planes_per_group, tap), taps,
                           bv_wave_tile_rows(job->wave, tile),
                           (bv_real_rows){(char *)to.data + at * s->size, to.stride});
        at += taps * channels;
    }
}

static void sample_panel(const backward_job *job, const panel *p, int64_t row, int64_t rows) {
    const bv_sampler *s = job->sampler;
    /* Then the panel is one whole strip, and no sample runs over its end. */
    const bool in_place = job->strip_stride == PANEL_BYTES &&
                          p->columns == job->kernel->tile_columns &&
                          s->plane_channels % s->kernels->lanes == 0;
    for (int64_t done = 0; done < rows; done += BV_SAMPLER_ROWS) {
        sample_tile(job, p, (row + done) / BV_SAMPLER_ROWS,
                    in_place ? (bv_real_rows){p->strips + done * PANEL_BYTES, PANEL_BYTES}
                             : (bv_real_rows){p->staging, STAGING_STRIDE});
        if (!in_place)
            bv_gemm_pack_rows(s->context, job->kernel, s->type, done,
                              bv_min(BV_SAMPLER_ROWS, rows - done), p->columns,
                              bv_row_major(p->staging, s->type, STAGING_STRIDE), p->strips,
                              PANEL_ROWS * job->strip_stride);
    }
}

/* Adds the panel's product to `sums`. It is summed apart first, so a long total stays accurate. */
static void multiply_panel(const backward_job *job, const panel *p, int64_t row, int64_t rows,
                           bv_real_rows sums) {
    const bv_sampler *s = job->sampler;
    const int64_t outputs = job->conv->layer->columns, width = job->kernel->tile_columns;
    const bv_matrix a = turned_grad_out(job, p->group * outputs, row);
    for (int64_t column = 0; column < p->columns; column += width) {
        char *total = (char *)sums.data + column * s->size;
        const bool whole = column + width <= p->columns;
        const bv_gemm_strip strip = {.rows = outputs,
                                     .columns = bv_min(width, p->columns - column),
                                     .depth = rows,
                                     .a = a.data,
                                     .a_stride = a.row_stride,
                                     .b = p->strips + column * PANEL_ROWS * s->size,
                                     .c = whole ? total : p->last_strip,
                                     .c_stride = whole ? sums.stride : job->strip_stride,
                                     .carried = whole ? total : NULL,
                                     .carried_stride = sums.stride};
        job->kernel->multiply(&strip);
        if (!whole)
            s->kernels->multiply_add(outputs, strip.columns,
                                     (bv_real_rows){strip.c, strip.c_stride}, (bv_real_rows){0},
                                     (bv_real_rows){total, sums.stride});
    }
}

/* Rows of outputs, from `output` on. */
static bv_real_rows sums_of_share(const backward_job *job, int64_t share, int64_t output,
                                  int64_t k) {
    const bv_deform_layer *layer = job->conv->layer;
    const int64_t stride = layer->depth * job->sampler->size;
    char *sums = share == 0 ? job->conv->grad_weights
                            : job->share_sums + (share - 1) * layer->out_channels * stride;
    return (bv_real_rows){sums + output * stride + k * job->sampler->size, stride};
}

static void weight_gradient_task(void *argument, int64_t task, int worker) {
    const backward_job *job = argument;
    const bv_deform_layer *layer = job->conv->layer;
    const int64_t width = PANEL_BYTES / job->sampler->size;
    const int64_t share = task / job->panels / layer->groups;
    const int64_t blocks = bv_ceil_div(job->wave->rows, PANEL_ROWS);
    const int64_t begin = bv_part_begin(blocks, job->shares, share) * PANEL_ROWS;
    const int64_t end =
        bv_min(bv_part_begin(blocks, job->shares, share + 1) * PANEL_ROWS, job->wave->rows);
    panel p = {.group = task / job->panels % layer->groups,
               .k = task % job->panels * width,
               .strips = job->workspaces + worker * job->workspace_bytes};
    p.columns = bv_min(width, layer->depth - p.k);
    p.staging = p.strips + PANEL_ROWS * PANEL_BYTES;
    p.last_strip = p.staging + BV_SAMPLER_ROWS * STAGING_STRIDE;
    for (int64_t row = begin; row < end; row += PANEL_ROWS) {
        const int64_t rows = bv_min(PANEL_ROWS, end - row);
        sample_panel(job, &p, row, rows);
        multiply_panel(job, &p, row, rows,
                       sums_of_share(job, share, p.group * layer->columns, p.k));
    }
}

static int weight_workers(const bevel_context *context, const bv_deform_layer *layer,
                          int64_t rows) {
    return bv_workers(context, bv_product(rows, layer->out_channels * layer->depth),
                      PRODUCTS_PER_WORKER);
}

static bevel_status multiply_wave(bevel_context *context, void *argument,
                                  const bv_backward_wave *wave) {
    backward_job *job = argument;
    const bv_deform_layer *layer = job->conv->layer;
    job->wave = wave;
    bv_parallel_ranges(context, wave->rows, BV_SAMPLER_ROWS, load_grad_out, job);
    if (job->workspaces)
        bv_parallel(context, weight_workers(context, layer, wave->rows),
                    job->shares * layer->groups * job->panels, weight_gradient_task, job);
    return wave->gradient ? find_sample_gradients(context, job) : BEVEL_OK;
}

/* `rows` is the most that a wave has. */
static bevel_status open_weight_gradient(bevel_context *context, backward_job *job, int64_t rows) {
    const bv_deform_layer *layer = job->conv->layer;
    const int64_t row_bytes = layer->depth * job->sampler->size;
    job->panels = bv_ceil_div(row_bytes, PANEL_BYTES);
    job->shares = bv_min(bv_ceil_div(FEWEST_TASKS, layer->groups * job->panels),
                         bv_ceil_div(rows, PANEL_ROWS));
    job->workspace_bytes = PANEL_ROWS * PANEL_BYTES + BV_SAMPLER_ROWS * STAGING_STRIDE +
                           layer->columns * job->strip_stride;
    BV_TRY(bv_scratch_take(context, weight_workers(context, layer, rows), job->workspace_bytes,
                           &job->workspaces));
    return bv_scratch_take_zeroed(context, (job->shares - 1) * layer->out_channels, row_bytes,
                                  &job->share_sums);
}

static void join_shares(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    for (int64_t share = 1; share < job->shares; share++)
        job->sampler->kernels->multiply_add(end - begin, job->conv->layer->depth,
                                            sums_of_share(job, share, begin, 0), (bv_real_rows){0},
                                            sums_of_share(job, 0, begin, 0));
}

bevel_status bv_conv_backward_run(bevel_context *context, const bv_sampler *sampler,
                                  const bv_conv_backward *conv, bv_backward backward) {
    const bv_deform_layer *layer = conv->layer;
    const bv_microkernel *kernel = bv_deform_microkernel(context, layer->type);
    const int64_t rows = bv_min(sampler->rows, BV_MOST_WAVE_ROWS),
                  tiles = bv_ceil_div(rows, BV_SAMPLER_ROWS);
    backward_job job = {.conv = conv,
                        .sampler = sampler,
                        .kernel = kernel,
                        .strip_stride = kernel->tile_columns * sampler->size,
                        .weight_strips = bv_ceil_div(layer->depth, kernel->tile_columns),
                        .weight_strip_bytes = bv_gemm_strip_bytes(kernel, layer->columns),
                        .grad_out.stride = bv_sampler_stride(sampler, layer->out_channels)};
    const int64_t weight_strips = layer->groups * job.weight_strips;
    BV_TRY(bv_scratch_take(context, rows, job.grad_out.stride, &job.grad_out.data));
    BV_TRY(bv_scratch_take(context, bv_round_up(rows, PANEL_ROWS),
                           layer->out_channels * sampler->size, &job.turned_grad_out));
    BV_TRY(bv_scratch_take(context, weight_strips, job.weight_strip_bytes, &job.packed_weights));
    bv_parallel_ranges(context, weight_strips, 4, pack_weights, &job);
    if (conv->grad_weights && layer->columns > 0 && layer->depth > 0 && rows > 0)
        BV_TRY(open_weight_gradient(context, &job, rows));
    if (conv->grad_bias)
        BV_TRY(bv_scratch_take_zeroed(context, tiles, job.grad_out.stride, &job.bias_sums));

    backward.on_wave = multiply_wave;
    backward.job = &job;
    BV_TRY(bv_sampler_backward(context, sampler, &backward));
    if (job.shares > 1)
        bv_parallel_ranges(context, layer->out_channels, 16, join_shares, &job);
    if (conv->grad_bias)
        sampler->kernels->multiply_add(tiles, layer->out_channels,
                                       (bv_real_rows){job.bias_sums, job.grad_out.stride},
                                       (bv_real_rows){0}, (bv_real_rows){conv->grad_bias, 0});
    return BEVEL_OK;
}
