/* The kernels work channels-last. Planes are transposed into that layout and back, a group of
 * planes and a band of rows at a time, so that their vectors are full however small they are. */
#include "quantized/pooling.h"

#include "dispatch/pooling_kernels.h"
#include "dispatch/transpose_kernels.h"
#include "quantized/operands.h"

enum {
    FEWEST_PLANES = 16,
    MOST_PLANES = 64,
    MOST_DIRECT_TAPS = 64,
    LONGEST_NARROW_WINDOW = 24,
    TILE_BYTES = 96 << 10,
    BYTES_PER_TASK = 16 << 10,
    BYTES_PER_WORKER = 128 << 10
};

typedef struct row_range {
    int64_t first, count;
} row_range;

/* The input rows that some output rows read. */
static row_range rows_under(const bv_pool_axis *height, int64_t begin, int64_t end) {
    int64_t first = INT64_MAX, last = -1;
    for (int64_t y = begin; y < end; y++) {
        const bv_pool_span span = height->spans[y];
        if (span.count > 0) {
            first = bv_min(first, span.first);
            last = bv_max(last, span.first + (span.count - 1) * height->dilation);
        }
    }
    return last < 0 ? (row_range){0, 0} : (row_range){first, last + 1 - first};
}

static void plan_bands(bevel_context *context, bv_pooling_plan *plan) {
    const bv_images *x = &plan->x, *out = &plan->out;
    const bool transposes = x->channels == 1 && x->count >= FEWEST_PLANES;
    plan->planes = transposes ? bv_even_block(x->count, MOST_PLANES, FEWEST_PLANES) : 0;
    const int64_t channels = transposes ? plan->planes : x->channels;
    const int64_t slices =
        (transposes ? bv_ceil_div(x->count, plan->planes) : x->count) * out->sizes[0];
    const int64_t rows_per_output = bv_ceil_div(x->sizes[1], out->sizes[1]);
    const int64_t row_work =
        (bv_max(plan->depth.most_taps, 1) * rows_per_output * x->sizes[2] + out->sizes[2]) *
        channels;
    const bool is_quick = (plan->row.direct || rows_per_output > 1) && x->channels >= FEWEST_PLANES;
    const int workers = bv_workers(context, bv_product(row_work, slices * out->sizes[1]),
                                   is_quick ? BYTES_PER_WORKER : BYTES_PER_WORKER / 5);
    const int64_t most_rows = bv_min((transposes ? TILE_BYTES : BYTES_PER_TASK) / row_work,
                                     bv_ceil_div(slices * out->sizes[1], workers));
    plan->band = bv_even_block(out->sizes[1], bv_max(most_rows, 1), 1);
    plan->bands = bv_ceil_div(out->sizes[1], plan->band);
    plan->schedule = (bv_schedule){workers, slices * plan->bands,
                                   bv_max(BYTES_PER_TASK / (plan->band * row_work), 1)};

    int64_t tile_rows = 0;
    for (int64_t y = 0; y < out->sizes[1] && transposes; y += plan->band)
        tile_rows = bv_max(
            tile_rows, rows_under(&plan->height, y, bv_min(y + plan->band, out->sizes[1])).count);
    const int64_t rows = plan->depth.most_taps * plan->height.most_taps,
                  width = x->sizes[2] * channels;
    const bool is_large = rows * plan->row.most_taps > BV_MOST_TAPS_IN_16_BITS;
    int64_t *bytes = &plan->worker_bytes;
    *bytes = 0;
    plan->rows = bv_reserve(bytes, rows, sizeof(uint8_t *));
    plan->buffer = bv_reserve(bytes, width + BV_PADDING, sizeof(uint16_t));
    plan->totals = bv_reserve(bytes, is_large ? width : 0, sizeof(int64_t));
    plan->tile = bv_reserve(bytes, plan->depth.most_taps * tile_rows * width + BV_PADDING, 1);
    plan->out_tile = bv_reserve(bytes, plan->band * out->sizes[2] * plan->planes + BV_PADDING, 1);
    plan->scratch = bv_product(workers, *bytes);
}

bevel_status bv_plan_pooling(bevel_context *context, const bevel_pool_windows *pooling,
                             bool averages, const bv_images *x, bv_qparams qparams,
                             const bv_images *out, bv_pooling_plan *plan) {
    bv_pool_axis axes[3];
    BV_TRY(bv_plan_pool_axes(context, pooling, x, out, axes));
    bv_plan_pooling_along(context, axes, averages, pooling->adaptive ? 0 : pooling->divisor, x,
                          qparams, out, plan);
    return BEVEL_OK;
}

void bv_plan_pooling_along(bevel_context *context, const bv_pool_axis axes[3], bool averages,
                           int64_t divisor, const bv_images *x, bv_qparams qparams,
                           const bv_images *out, bv_pooling_plan *plan) {
    const int64_t most_taps = axes[0].most_taps * axes[1].most_taps * axes[2].most_taps;
    plan->row = (bv_qpool_row){.width = x->sizes[2],
                               .channels = x->channels,
                               .spans = axes[2].spans,
                               .out_width = out->sizes[2],
                               .dilation = axes[2].dilation,
                               .most_taps = axes[2].most_taps,
                               .direct = axes[2].most_taps * out->sizes[2] <= 2 * x->sizes[2] &&
                                         most_taps <= MOST_DIRECT_TAPS,
                               .divisor = divisor,
                               .qparams = qparams};
    bv_split_shape summed;
    plan->is_mean = averages && bv_pools_whole_axes(axes, x, out, &summed) &&
                    summed.count > (x->channels < FEWEST_PLANES ? LONGEST_NARROW_WINDOW
                                                                : BV_MOST_TAPS_IN_16_BITS);
    if (plan->is_mean) { /* which is faster for windows this large */
        plan->row.row_share = bv_product(axes[0].spans->share, axes[1].spans->share);
        bv_plan_mean(context, summed, qparams, bv_pool_factor(&plan->row, *axes[2].spans), qparams,
                     &plan->mean);
        plan->scratch = plan->mean.scratch;
        return;
    }
    const int64_t run = x->channels > 1 ? x->channels : INT64_MAX; /* planes are transposed */
    const bv_pooling_kernels *kernels =
        bv_pooling_kernels_for(bv_tiers_for_runs(context->tiers, run));
    plan->pool_row = averages ? kernels->average : kernels->maximum;
    plan->layout_kernels = bv_transpose_kernels_for(context->tiers);
    plan->x = *x;
    plan->out = *out;
    plan->depth = axes[0];
    plan->height = axes[1];
    plan_bands(context, plan);
}

typedef struct pooling_job {
    const bv_pooling_plan *plan;
    const uint8_t *x;
    uint8_t *out;
    char *scratch;
} pooling_job;

/* `slices` holds the taps of `depth`, each from row `first_row` on. */
static void pool_rows(const bv_pooling_plan *plan, bv_qpool_row *row, const uint8_t *slices,
                      int64_t slice_step, bv_pool_span depth, int64_t first_row, int64_t begin,
                      int64_t end, uint8_t *out) {
    const int64_t row_bytes = row->width * row->channels;
    for (int64_t y = begin; y < end; y++, out += row->out_width * row->channels) {
        const bv_pool_span span = plan->height.spans[y];
        row->row_count = 0;
        row->row_share = bv_product(depth.share, span.share);
        for (int64_t slice = 0; slice < depth.count; slice++)
            for (int64_t tap = 0; tap < span.count; tap++)
                row->rows[row->row_count++] =
                    slices + slice * slice_step +
                    (span.first + tap * plan->height.dilation - first_row) * row_bytes;
        plan->pool_row(row, out);
    }
}

static void pool_band(const pooling_job *job, int64_t index, char *own) {
    const bv_pooling_plan *plan = job->plan;
    const int64_t begin = index % plan->bands * plan->band;
    const int64_t end = bv_min(begin + plan->band, plan->out.sizes[1]);
    const int64_t z = index / plan->bands % plan->out.sizes[0];
    const int64_t image = index / plan->bands / plan->out.sizes[0] * bv_max(plan->planes, 1);
    const bv_pool_span depth = plan->depth.spans[z];
    const int64_t x_bytes = bv_image_elements(&plan->x), out_bytes = bv_image_elements(&plan->out);
    const int64_t slice_bytes = plan->x.sizes[1] * plan->x.sizes[2] * plan->x.channels;
    const int64_t slice_step = slice_bytes * plan->depth.dilation;
    const uint8_t *x = job->x + image * x_bytes + depth.first * slice_bytes;
    uint8_t *out = job->out + image * out_bytes +
                   (z * plan->out.sizes[1] + begin) * plan->out.sizes[2] * plan->out.channels;
    bv_qpool_row row = plan->row;
    row.rows = bv_slot_at(own, plan->rows);
    row.buffer = bv_slot_at(own, plan->buffer);
    row.totals = bv_slot_at(own, plan->totals);
    if (!plan->planes) {
        pool_rows(plan, &row, x, slice_step, depth, 0, begin, end, out);
        return;
    }

    const int64_t planes = bv_min(plan->planes, plan->x.count - image);
    const row_range rows = rows_under(&plan->height, begin, end);
    const int64_t pixels = rows.count * row.width;
    uint8_t *tile = bv_slot_at(own, plan->tile), *out_tile = bv_slot_at(own, plan->out_tile);
    row.channels = bv_round_up(planes, FEWEST_PLANES);
    for (int64_t slice = 0; slice < depth.count; slice++)
        plan->layout_kernels->transpose(x + slice * slice_step + rows.first * row.width, x_bytes,
                                        job->x + plan->x.count * x_bytes, planes, pixels,
                                        tile + slice * pixels * row.channels, row.channels);
    pool_rows(plan, &row, tile, pixels * row.channels, depth, rows.first, begin, end, out_tile);
    plan->layout_kernels->transpose(out_tile, row.channels, out_tile + plan->out_tile.bytes,
                                    (end - begin) * row.out_width, planes, out, out_bytes);
}

static void pool_bands(void *argument, int64_t begin, int64_t end, int worker) {
    const pooling_job *job = argument;
    for (int64_t index = begin; index < end; index++)
        pool_band(job, index, job->scratch + worker * job->plan->worker_bytes);
}

void bv_run_pooling(bevel_context *context, const bv_pooling_plan *plan, const uint8_t *x,
                    uint8_t *out, void *scratch) {
    if (plan->is_mean)
        bv_run_qreduce(context, &plan->mean, x, out, scratch);
    else
        bv_parallel_blocks(context, plan->schedule, pool_bands,
                           &(pooling_job){plan, x, out, scratch});
}

static bevel_status pool(bevel_context *context, bv_qview *x, const bevel_pool_windows *given,
                         bool averages, const bevel_tensor *out) {
    bevel_pool_windows pooling;
    bevel_shape shape;
    bv_view to;
    BV_TRY(bv_read_pooling(context, given, &x->view, &pooling, &shape));
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    BV_TRY(bv_expect_codes_like(context, &to, &x->view, &shape));
    if (to.count == 0)
        return bv_call_end(context);

    bv_images x_images, out_images;
    bv_pooling_plan plan;
    bv_staged_codes staged;
    bv_order_images(&x->view, &to, pooling.dims, &x_images, &out_images);
    BV_TRY(bv_plan_pooling(context, &pooling, averages, &x_images, x->qparams, &out_images, &plan));
    BV_TRY(bv_stage_codes(context, &x->view, &to, plan.scratch, &staged));
    bv_run_pooling(context, &plan, staged.x, staged.out, staged.scratch);
    return bv_call_end(context);
}

bevel_status bevel_quantized_max_pool(bevel_context *context, const bevel_tensor *x,
                                      const bevel_pool_windows *pooling, const bevel_tensor *out) {
    bv_qview from;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_BYTES, &from.view));
    from.qparams = (bv_qparams){.flip = bv_flip_of(from.view.type)};
    return pool(context, &from, pooling, false, out);
}

bevel_status bevel_quantized_average_pool(bevel_context *context, const bevel_tensor *x,
                                          const bevel_quantization *quantization,
                                          const bevel_pool_windows *pooling,
                                          const bevel_tensor *out) {
    bv_qview from;
    BV_CALL(context);
    BV_TRY(bv_qview_of(context, x, quantization, "x", &from));
    return pool(context, &from, pooling, true, out);
}
