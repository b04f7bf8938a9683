/* The nearest modes gather each output row from one input row. The linear mode is separable: a
 * horizontal pass gathers each pixel's left and right neighbours and blends them into one of two
 * line buffers, and a vertical pass blends those. */
#include "quantized/resize.h"

#include "core/transpose.h"
#include "dispatch/resize_kernels.h"
#include "quantized/channel_runs.h"

enum { BYTES_PER_WORKER = 128 << 10, GATHERS_PER_WORKER = 96 << 10 };
enum { BLENDS_PER_TASK = 48 << 10, BLENDS_PER_WORKER = 12 << 10 };
enum { NARROW_GATHERS = 16, NARROW_BLENDS = 48, FEWEST_PLANES = 16, MOST_PLANES = 256 };
enum { STRIP = 2048 }; /* elements of a row, so that the line buffers stay in L1 */

typedef struct resize_job {
    const bv_resize_plan *plan;
    const uint8_t *x, *x_end;
    uint8_t *out;
    float *lines;
} resize_job;

static void copy_bytes(void *argument, int64_t begin, int64_t end, int worker) {
    const resize_job *job = argument;
    memcpy(job->out + begin, job->x + begin, end - begin);
}

static void gather_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const resize_job *job = argument;
    const bv_resize_plan *plan = job->plan;
    int64_t image = begin / plan->rows, y = begin % plan->rows;
    for (; begin < end; image++, y = 0) {
        const int64_t rows = bv_min(plan->rows - y, end - begin);
        plan->kernels->gather(&plan->strips->left, job->x + image * bv_image_elements(&plan->x),
                              job->x_end, plan->of_rows.before + y, rows,
                              job->out + begin * plan->row_bytes, job->out + end * plan->row_bytes);
        begin += rows;
    }
}

/* A strip of the input row at `offset`, after the horizontal pass. */
typedef struct line {
    int64_t offset;
    float *steps;
} line;

static void fill_line(const resize_job *job, const bv_resize_strip *s, int64_t offset,
                      uint8_t *left, line *to) {
    const bv_resize_plan *plan = job->plan;
    uint8_t *right = left + plan->strip_size;
    to->offset = offset;
    plan->kernels->gather(&s->left, job->x, job->x_end, &offset, 1, left, right);
    plan->kernels->gather(&s->right, job->x, job->x_end, &offset, 1, right,
                          right + plan->strip_size);
    plan->kernels->blend_codes(left, right, plan->weights + s->first,
                               s->left.pixels * s->left.channels, plan->qparams, to->steps);
}

static void blend_strip(const resize_job *job, const bv_resize_strip *s, int64_t begin, int64_t end,
                        float *own) {
    const bv_resize_plan *plan = job->plan;
    const int64_t count = s->left.pixels * s->left.channels, x_bytes = bv_image_elements(&plan->x);
    line top = {-1, own}, bottom = {-1, own + plan->strip_size};
    uint8_t *codes = (uint8_t *)(own + 2 * plan->strip_size);
    int64_t image = begin / plan->rows * x_bytes, y = begin % plan->rows;
    for (int64_t row = begin; row < end; row++) {
        const int64_t above = image + plan->of_rows.before[y],
                      below = image + plan->of_rows.after[y];
        if (above == bottom.offset) {
            const line spare = top;
            top = bottom;
            bottom = spare;
        }
        if (above != top.offset)
            fill_line(job, s, above, codes, &top);
        if (below != above && below != bottom.offset)
            fill_line(job, s, below, codes, &bottom);
        plan->kernels->blend_steps(top.steps, below == above ? top.steps : bottom.steps,
                                   plan->of_rows.weights[y], count, plan->qparams,
                                   job->out + row * plan->row_bytes + s->first,
                                   plan->strip_count == 1 ? (end - row) * count : count);
        if (++y == plan->rows)
            y = 0, image += x_bytes;
    }
}

static void blend_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const resize_job *job = argument;
    const bv_resize_plan *plan = job->plan;
    for (int64_t i = 0; i < plan->strip_count; i++)
        blend_strip(job, &plan->strips[i], begin, end, job->lines + worker * 3 * plan->strip_size);
}

/* Each shuffle takes as many pixels as it can reach and hold. */
static bevel_status plan_gather(bevel_context *context, const int64_t *sources, int64_t pixels,
                                int64_t channels, bv_pixel_gather *gather) {
    *gather = (bv_pixel_gather){sources, pixels, channels, NULL, 0};
    if (channels >= BV_SHUFFLE_BYTES)
        return BEVEL_OK;
    /* One ends because it is over half full, or has passed over half its reach. */
    const int64_t most = (pixels * channels + sources[pixels - 1] - sources[0]) / 8 + 1;
    bv_byte_shuffle *shuffles;
    BV_TRY(bv_scratch_take(context, bv_min(most, pixels), sizeof *shuffles, &shuffles));
    gather->shuffles = shuffles;
    for (int64_t pixel = 0; pixel < pixels;) {
        bv_byte_shuffle *s = &shuffles[gather->shuffle_count++];
        *s = (bv_byte_shuffle){.from = sources[pixel], .to = pixel * channels};
        for (int64_t used = 0; pixel < pixels; pixel++) {
            const int64_t offset = sources[pixel] - s->from;
            if (bv_max(used, offset) + channels > BV_SHUFFLE_BYTES)
                break;
            for (int64_t c = 0; c < channels; c++)
                s->picks[used++] = (uint8_t)(offset + c);
        }
    }
    return BEVEL_OK;
}

static bevel_status plan_nearest(bevel_context *context, const bevel_resizing *r,
                                 const bv_resize_axis *of_columns, bv_resize_plan *plan) {
    BV_TRY(bv_plan_nearest_rows(context, r, &plan->x, &plan->out, &plan->of_rows.before));
    const int64_t row_work =
        plan->row_bytes * (plan->x.channels < BV_SHUFFLE_BYTES ? 3 : 1) + 2 * BV_CACHE_LINE;
    const int64_t share = GATHERS_PER_WORKER / row_work;
    plan->method = gather_rows;
    plan->schedule = bv_even_schedule(context, plan->out.count * plan->rows, share, share, 1);
    BV_TRY(bv_scratch_take(context, 1, sizeof *plan->strips, &plan->strips));
    return plan_gather(context, of_columns->before, plan->out.sizes[2], plan->x.channels,
                       &plan->strips->left);
}

static bevel_status plan_linear(bevel_context *context, const bevel_resizing *r,
                                const bv_resize_axis *of_columns, bv_resize_plan *plan) {
    const int64_t width = plan->out.sizes[2], channels = plan->x.channels;
    const int64_t pixels = bv_even_block(width, bv_ceil_div(STRIP, channels), 1);
    BV_TRY(bv_plan_resize_axis(context, r, &plan->x, &plan->out, 1, &plan->of_rows));
    plan->strip_count = bv_ceil_div(width, pixels);
    plan->strip_size = bv_round_up(pixels * channels, BV_CACHE_LINE) + BV_PADDING;
    BV_TRY(bv_scratch_take(context, plan->strip_count, sizeof *plan->strips, &plan->strips));
    for (int64_t i = 0; i < plan->strip_count; i++) {
        const int64_t first = i * pixels, count = bv_min(pixels, width - first);
        bv_resize_strip *s = &plan->strips[i];
        s->first = first * channels;
        BV_TRY(plan_gather(context, of_columns->before + first, count, channels, &s->left));
        BV_TRY(plan_gather(context, of_columns->after + first, count, channels, &s->right));
    }
    BV_TRY(bv_scratch_take(context, plan->row_bytes + BV_PADDING, sizeof(float), &plan->weights));
    bv_repeat_channels(of_columns->weights, (bv_split_shape){1, width, channels}, 1, plan->weights);
    memset(plan->weights + plan->row_bytes, 0,
           BV_PADDING * sizeof(float)); /* subnormals are slow */

    const int64_t rows = plan->out.count * plan->rows, row_work = plan->row_bytes + BV_CACHE_LINE;
    const int workers = bv_workers(context, bv_product(rows, row_work), BLENDS_PER_WORKER);
    /* A task begins by filling both line buffers, so it should give a good many rows. */
    const int64_t block =
        bv_min(bv_max(BLENDS_PER_TASK / row_work, 16), bv_ceil_div(rows, workers));
    plan->method = blend_rows;
    plan->schedule = (bv_schedule){workers, rows, bv_even_block(rows, block, 1)};
    plan->lines =
        bv_reserve(&plan->scratch, workers, 3 * plan->strip_size * (int64_t)sizeof(float));
    return BEVEL_OK;
}

/* Narrow planes would spend their time between rows, so groups of them become channels. */
static void group_planes(bv_resize_plan *plan) {
    const int64_t planes = plan->x.count;
    int64_t group = bv_min(planes, MOST_PLANES);
    while (group >= FEWEST_PLANES && planes % group != 0)
        group--;
    plan->transposes = group >= FEWEST_PLANES;
    if (!plan->transposes)
        return;
    plan->turned_x = bv_reserve(&plan->scratch, planes, bv_image_elements(&plan->x));
    plan->turned_out = bv_reserve(&plan->scratch, planes, bv_image_elements(&plan->out));
    plan->x.channels = plan->out.channels = group;
    plan->x.count = plan->out.count = planes / group;
}

bevel_status bv_plan_resize(bevel_context *context, const bevel_resizing *r, const bv_images *x,
                            bv_qparams qparams, const bv_images *out, bv_resize_plan *plan) {
    const bool blends = r->mode == BEVEL_RESIZE_LINEAR;
    const bv_tier_set tiers = bv_tiers_for_runs(context->tiers, blends ? INT64_MAX : x->channels);
    *plan =
        (bv_resize_plan){bv_resize_kernels_for(tiers), copy_bytes, *x, *out, .qparams = qparams};
    if (bv_resize_is_identity(r, x, out)) {
        plan->schedule = bv_even_schedule(context, x->count * bv_image_elements(x),
                                          BYTES_PER_WORKER, 4 * BYTES_PER_WORKER, BV_CACHE_LINE);
        return BEVEL_OK;
    }
    if (x->channels == 1 && out->sizes[2] < (blends ? NARROW_BLENDS : NARROW_GATHERS))
        group_planes(plan);
    plan->rows = out->sizes[0] * out->sizes[1];
    plan->row_bytes = out->sizes[2] * plan->out.channels;
    bv_resize_axis of_columns;
    BV_TRY(bv_plan_resize_axis(context, r, &plan->x, &plan->out, 2, &of_columns));
    return (blends ? plan_linear : plan_nearest)(context, r, &of_columns, plan);
}

void bv_run_resize(bevel_context *context, const bv_resize_plan *plan, const uint8_t *x,
                   uint8_t *out, void *scratch) {
    const int64_t images = plan->x.count, group = plan->x.channels;
    const int64_t x_bytes = bv_image_elements(&plan->x), out_bytes = bv_image_elements(&plan->out);
    resize_job job = {plan, x, .out = out, .lines = bv_slot_at(scratch, plan->lines)};
    if (plan->transposes) {
        uint8_t *turned = bv_slot_at(scratch, plan->turned_x);
        bv_transpose_bytes(context, x, (bv_split_shape){images, group, x_bytes / group}, turned);
        job.x = turned;
        job.out = bv_slot_at(scratch, plan->turned_out);
    }
    job.x_end = job.x + images * x_bytes;
    bv_parallel_blocks(context, plan->schedule, plan->method, &job);
    if (plan->transposes)
        bv_transpose_bytes(context, job.out, (bv_split_shape){images, out_bytes / group, group},
                           out);
}

bevel_status bevel_quantized_resize(bevel_context *context, const bevel_tensor *x,
                                    const bevel_quantization *quantization,
                                    const bevel_resizing *resizing, const bevel_tensor *out) {
    bv_qview from;
    bv_view to;
    bevel_resizing r;
    BV_CALL(context);
    BV_TRY(bv_qview_of(context, x, quantization, "x", &from));
    BV_TRY(bv_read_resizing(context, resizing, &from.view, &r));
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    bevel_shape shape = bv_shape_of(&from.view);
    for (int d = shape.ndim - r.dims; d < shape.ndim && d < to.ndim; d++)
        shape.sizes[d] = to.shape[d];
    BV_TRY(bv_expect_codes_like(context, &to, &from.view, &shape));
    if (to.count == 0)
        return bv_call_end(context);

    bv_images x_images, out_images;
    bv_resize_plan plan;
    bv_staged_codes staged;
    bv_order_images(&from.view, &to, r.dims, &x_images, &out_images);
    BV_TRY(bv_plan_resize(context, &r, &x_images, from.qparams, &out_images, &plan));
    BV_TRY(bv_stage_codes(context, &from.view, &to, plan.scratch, &staged));
    bv_run_resize(context, &plan, staged.x, staged.out, staged.scratch);
    return bv_call_end(context);
}
