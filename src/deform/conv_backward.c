/* The backward pass, as two products for each wave of rows:
 *
 *   samples' gradient [rows][depth]     = grad_out [rows][outputs] x weights [outputs][depth]
 *   weights' gradient [outputs][depth] += grad_out [outputs][rows] x samples [rows][depth]
 *
 * In the second the samples are B, since that is the order in which they come. The matrix driver
 * wants its B whole, so that product calls the microkernel directly, on a panel at a time. */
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
    const bv_deform_conv_backward_plan *plan;
    const bv_deform_conv_backward_operands *operands;
    const bv_sampler *sampler;
    const bv_backward_wave *wave;
    char *packed_weights;
    /* The wave's grad_out, as [rows][all outputs] and as [blocks][all outputs][PANEL_ROWS]. */
    bv_real_rows grad_out;
    char *turned_grad_out;
    char *bias_sums; /* one row for each tile of the wave */
    char *share_sums, *workspaces, *gemm_scratch;
} backward_job;

static void pack_weights(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_deform_layer *layer = &job->plan->layer;
    const int64_t row_bytes = layer->depth * job->plan->sampler.size,
                  width = job->plan->kernel->tile_columns;
    for (int64_t strip = begin; strip < end; strip++) {
        const int64_t group = strip / job->plan->weight_strips,
                      k = strip % job->plan->weight_strips * width;
        const bv_matrix weights = bv_row_major(job->operands->weights, layer->type, row_bytes);
        bv_gemm_pack_rows(job->sampler->context, job->plan->kernel, layer->type, 0, layer->columns,
                          bv_min(width, layer->depth - k),
                          bv_matrix_from(weights, group * layer->columns, k),
                          job->packed_weights + strip * job->plan->weight_strip_bytes,
                          job->plan->weight_strip_bytes);
    }
}

/* As [outputs][rows], from `row` to the end of its block. */
static bv_matrix turned_grad_out(const backward_job *job, int64_t output, int64_t row) {
    const bv_sampler_plan *s = &job->plan->sampler;
    return bv_matrix_from(bv_row_major(job->turned_grad_out, s->type, PANEL_ROWS * s->size),
                          row / PANEL_ROWS * job->plan->layer.out_channels + output,
                          row % PANEL_ROWS);
}

/* Brings a tile of grad_out into the forms that the products and the bias want. */
static void load_grad_out(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    const bv_sampler_plan *s = &job->plan->sampler;
    const int64_t outputs = job->plan->layer.out_channels;
    const bv_real_rows rows = {(char *)job->grad_out.data + begin * job->grad_out.stride,
                               job->grad_out.stride};
    const bv_matrix turned = bv_transposed(turned_grad_out(job, 0, begin));
    bv_field_load(
        job->sampler->context, &job->operands->grad_out,
        (bv_field_tile){.row = job->wave->row + begin, .rows = end - begin, .channels = outputs},
        turned);
    bv_copy_matrix(job->sampler->context, end - begin, outputs, turned,
                   bv_row_major(rows.data, s->type, rows.stride));
    if (job->operands->grad_bias)
        s->kernels->multiply_add(
            end - begin, outputs, rows, (bv_real_rows){0},
            (bv_real_rows){job->bias_sums + begin / BV_SAMPLER_ROWS * rows.stride, 0});
}

/* Some neighbouring columns of the samples, and their place in a worker's memory. */
typedef struct panel {
    int64_t group, k, columns;
    char *strips, *staging, *last_strip;
} panel;

static void sample_tile(const backward_job *job, const panel *p, int64_t tile, bv_real_rows to) {
    const bv_sampler_plan *s = &job->plan->sampler;
    const int64_t first = p->group * job->plan->layer.depth + p->k;
    for (int64_t at = 0; at < p->columns;) {
        const int64_t unit = (first + at) / s->plane_channels,
                      channel = (first + at) % s->plane_channels;
        const int64_t plane = unit / s->tap_count, tap = unit % s->tap_count;
        const int64_t channels = bv_min(s->plane_channels - channel, p->columns - at);
        const int64_t taps = channels < s->plane_channels
                                 ? 1
                                 : bv_min(s->tap_count - tap, (p->columns - at) / channels);
        s->kernels->sample(bv_plane_part(job->sampler, plane, channel, channels),
                           bv_wave_samples(job->wave, tile, plane / s->planes_per_group, tap), taps,
                           bv_wave_tile_rows(job->wave, tile),
                           (bv_real_rows){(char *)to.data + at * s->size, to.stride});
        at += taps * channels;
    }
}

static void sample_panel(const backward_job *job, const panel *p, int64_t row, int64_t rows) {
    const bv_sampler_plan *s = &job->plan->sampler;
    /* Then the panel is one whole strip, and no sample runs over its end. */
    const bool in_place = job->plan->strip_stride == PANEL_BYTES &&
                          p->columns == job->plan->kernel->tile_columns &&
                          s->plane_channels % s->kernels->lanes == 0;
    for (int64_t done = 0; done < rows; done += BV_SAMPLER_ROWS) {
        sample_tile(job, p, (row + done) / BV_SAMPLER_ROWS,
                    in_place ? (bv_real_rows){p->strips + done * PANEL_BYTES, PANEL_BYTES}
                             : (bv_real_rows){p->staging, STAGING_STRIDE});
        if (!in_place)
            bv_gemm_pack_rows(job->sampler->context, job->plan->kernel, s->type, done,
                              bv_min(BV_SAMPLER_ROWS, rows - done), p->columns,
                              bv_row_major(p->staging, s->type, STAGING_STRIDE), p->strips,
                              PANEL_ROWS * job->plan->strip_stride);
    }
}

/* Adds the panel's product to `sums`. It is summed apart first, so a long total stays accurate. */
static void multiply_panel(const backward_job *job, const panel *p, int64_t row, int64_t rows,
                           bv_real_rows sums) {
    const bv_sampler_plan *s = &job->plan->sampler;
    const int64_t outputs = job->plan->layer.columns, width = job->plan->kernel->tile_columns;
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
                                     .c_stride = whole ? sums.stride : job->plan->strip_stride,
                                     .carried = whole ? total : NULL,
                                     .carried_stride = sums.stride};
        job->plan->kernel->multiply(&strip);
        if (!whole)
            s->kernels->multiply_add(outputs, strip.columns,
                                     (bv_real_rows){strip.c, strip.c_stride}, (bv_real_rows){0},
                                     (bv_real_rows){total, sums.stride});
    }
}

/* Rows of outputs, from `output` on. */
static bv_real_rows sums_of_share(const backward_job *job, int64_t share, int64_t output,
                                  int64_t k) {
    const bv_deform_layer *layer = &job->plan->layer;
    const int64_t stride = layer->depth * job->plan->sampler.size;
    char *sums = share == 0 ? job->operands->grad_weights
                            : job->share_sums + (share - 1) * layer->out_channels * stride;
    return (bv_real_rows){sums + output * stride + k * job->plan->sampler.size, stride};
}

static void weight_gradient_task(void *argument, int64_t task, int worker) {
    const backward_job *job = argument;
    const bv_deform_layer *layer = &job->plan->layer;
    const int64_t width = PANEL_BYTES / job->plan->sampler.size;
    const int64_t share = task / job->plan->panels / layer->groups;
    const int64_t blocks = bv_ceil_div(job->wave->rows, PANEL_ROWS);
    const int64_t begin = bv_part_begin(blocks, job->plan->shares, share) * PANEL_ROWS;
    const int64_t end =
        bv_min(bv_part_begin(blocks, job->plan->shares, share + 1) * PANEL_ROWS, job->wave->rows);
    panel p = {.group = task / job->plan->panels % layer->groups,
               .k = task % job->plan->panels * width,
               .strips = job->workspaces + worker * job->plan->workspace_bytes};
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

static void join_shares(int64_t begin, int64_t end, void *argument) {
    const backward_job *job = argument;
    for (int64_t share = 1; share < job->plan->shares; share++)
        job->plan->sampler.kernels->multiply_add(
            end - begin, job->plan->layer.depth, sums_of_share(job, share, begin, 0),
            (bv_real_rows){0}, sums_of_share(job, 0, begin, 0));
}

static void multiply_wave(bevel_context *context, void *argument, const bv_backward_wave *wave) {
    backward_job *job = argument;
    const bv_deform_conv_backward_plan *plan = job->plan;
    job->wave = wave;
    bv_parallel_ranges(context, wave->rows, BV_SAMPLER_ROWS, load_grad_out, job);
    bv_parallel(context, plan->workers, plan->shares * plan->layer.groups * plan->panels,
                weight_gradient_task, job);
    if (wave->gradient)
        bv_run_gemm(
            context, wave->rows == plan->waves.rows ? &plan->whole_wave : &plan->last_wave,
            (bv_gemm_operands){job->grad_out.data, job->packed_weights, .c = wave->gradient},
            job->gemm_scratch);
}

static void plan_sample_gradients(const bevel_context *context,
                                  bv_deform_conv_backward_plan *plan) {
    const bv_deform_layer *layer = &plan->layer;
    const int64_t size = plan->sampler.size;
    plan->weight_strips = bv_ceil_div(layer->depth, plan->kernel->tile_columns);
    plan->weight_strip_bytes = bv_gemm_strip_bytes(plan->kernel, layer->columns);
    plan->packed_weights =
        bv_reserve(&plan->scratch, layer->groups * plan->weight_strips, plan->weight_strip_bytes);
    bv_gemm gemm = {
        .kernel = plan->kernel,
        .products = layer->groups,
        .rows = bv_min(plan->waves.rows, plan->sampler.rows),
        .columns = layer->depth,
        .depth = layer->columns,
        .a = {.row_stride = plan->grad_out_stride, .product_stride = layer->columns * size},
        .b.strip_bytes = plan->weight_strip_bytes,
        .c = {.row_stride = plan->waves.row_stride, .product_stride = layer->depth * size}};
    bv_plan_gemm(context, &gemm, &plan->whole_wave);
    gemm.rows = (plan->sampler.rows - 1) % plan->waves.rows + 1;
    bv_plan_gemm(context, &gemm, &plan->last_wave);
    plan->gemm =
        bv_reserve(&plan->scratch, bv_max(plan->whole_wave.scratch, plan->last_wave.scratch), 1);
}

/* `rows` is the most that a wave has. */
static void plan_weight_gradient(const bevel_context *context, bv_deform_conv_backward_plan *plan,
                                 int64_t rows) {
    const bv_deform_layer *layer = &plan->layer;
    const int64_t row_bytes = layer->depth * plan->sampler.size;
    plan->workers = bv_workers(context, bv_product(rows, layer->out_channels * layer->depth),
                               PRODUCTS_PER_WORKER);
    plan->panels = bv_ceil_div(row_bytes, PANEL_BYTES);
    plan->shares = bv_min(bv_ceil_div(FEWEST_TASKS, layer->groups * plan->panels),
                          bv_ceil_div(rows, PANEL_ROWS));
    plan->workspace_bytes = PANEL_ROWS * PANEL_BYTES + BV_SAMPLER_ROWS * STAGING_STRIDE +
                            layer->columns * plan->strip_stride;
    plan->workspaces = bv_reserve(&plan->scratch, plan->workers, plan->workspace_bytes);
    plan->share_sums =
        bv_reserve(&plan->scratch, (plan->shares - 1) * layer->out_channels, row_bytes);
}

void bv_plan_deform_product_backward(const bevel_context *context,
                                     bv_deform_conv_backward_plan *plan) {
    const bv_deform_layer *layer = &plan->layer;
    const bv_sampler_plan *s = &plan->sampler;
    const bv_wanted_gradients wanted = plan->waves.wanted;
    const int64_t rows = bv_min(s->rows, BV_MOST_WAVE_ROWS);
    plan->workers = 1;
    plan->kernel = bv_deform_microkernel(context, layer->type);
    plan->strip_stride = plan->kernel->tile_columns * s->size;
    plan->grad_out_stride = bv_sampler_stride(s, layer->out_channels);
    plan->tiles = wanted.bias ? bv_ceil_div(rows, BV_SAMPLER_ROWS) : 0;
    plan->grad_out = bv_reserve(&plan->scratch, rows, plan->grad_out_stride);
    plan->turned_grad_out =
        bv_reserve(&plan->scratch, bv_round_up(rows, PANEL_ROWS), layer->out_channels * s->size);
    plan->bias_sums = bv_reserve(&plan->scratch, plan->tiles, plan->grad_out_stride);
    if (bv_wants_sample_gradients(wanted) && rows > 0)
        plan_sample_gradients(context, plan);
    if (wanted.weight && layer->columns > 0 && layer->depth > 0 && rows > 0)
        plan_weight_gradient(context, plan, rows);
}

void bv_run_deform_product_backward(bevel_context *context,
                                    const bv_deform_conv_backward_plan *plan,
                                    const bv_sampler *sampler,
                                    const bv_deform_conv_backward_operands *operands,
                                    void *scratch) {
    const bv_deform_layer *layer = &plan->layer;
    backward_job job = {.plan = plan,
                        .operands = operands,
                        .sampler = sampler,
                        .packed_weights = bv_slot_at(scratch, plan->packed_weights),
                        .grad_out = {bv_slot_at(scratch, plan->grad_out), plan->grad_out_stride},
                        .turned_grad_out = bv_slot_at(scratch, plan->turned_grad_out),
                        .bias_sums = bv_slot_at(scratch, plan->bias_sums),
                        .share_sums = bv_slot_at(scratch, plan->share_sums),
                        .workspaces = bv_slot_at(scratch, plan->workspaces),
                        .gemm_scratch = bv_slot_at(scratch, plan->gemm)};
    bv_zero(context, job.bias_sums, plan->bias_sums.bytes);
    bv_zero(context, job.share_sums, plan->share_sums.bytes);
    /* Training changes the weights at every step, so each run packs them. */
    bv_parallel_ranges(context, layer->groups * plan->weight_strips, 4, pack_weights, &job);
    bv_run_waves(context, &plan->waves, sampler, &operands->gradients, multiply_wave, &job,
                 scratch);
    if (plan->shares > 1)
        bv_parallel_ranges(context, layer->out_channels, 16, join_shares, &job);
    if (operands->grad_bias)
        plan->sampler.kernels->multiply_add(
            plan->tiles, layer->out_channels, (bv_real_rows){job.bias_sums, plan->grad_out_stride},
            (bv_real_rows){0}, (bv_real_rows){operands->grad_bias, 0});
}
