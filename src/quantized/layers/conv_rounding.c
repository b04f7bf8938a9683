/* How a convolution's floats become codes. A layer that reads single pixels rounds them straight
 * into the driver's A. Any other reads each pixel several times, so it makes a pass first. */
#include "core/context.h"
#include "dispatch/rounding_kernels.h"
#include "quantized/layers/conv.h"

enum {
    FLOATS_PER_TASK = 16 << 10,
    WIDEST_VECTOR = 64, /* pixels with fewer channels go several to a row, to fill whole ones */
};

static int64_t image_size(const bv_qconv_plan *plan) {
    return plan->image[0] * plan->image[1] * plan->conv->in_channels;
}

static int64_t row_floats(const bv_qconv_plan *plan) {
    return plan->row_pixels * plan->conv->in_channels;
}

static int64_t factor_stride(const bv_qconv_plan *plan) {
    return row_floats(plan) + BV_ROUNDING_PADDING;
}

/* Of a pass's task: whole rows of one image. */
static int64_t piece_size(const bv_qconv_plan *plan) {
    return bv_round_up(FLOATS_PER_TASK, bv_max(row_floats(plan), 1));
}

static int64_t pieces_of_image(const bv_qconv_plan *plan) {
    return bv_ceil_div(image_size(plan), piece_size(plan));
}

void bv_plan_qconv_rounding(bv_qconv_plan *plan) {
    const bevel_conv *conv = plan->conv;
    plan->rounding_kernels = bv_rounding_kernels_for(conv->matrix->tiers);
    /* A pass rounds several short pixels at a time, which repays storing their codes. */
    plan->rounds_into_a = plan->rounding == BV_ROUND_BY_PIXEL ||
                          (plan->rounding == BV_ROUND_STATICALLY && bv_reads_single_pixels(conv) &&
                           conv->in_channels >= WIDEST_VECTOR / 2);
    BV_ASSERT(!plan->rounds_into_a || bv_reads_single_pixels(conv));
    const int64_t channels = conv->in_channels;
    const bool is_narrow = !plan->rounds_into_a && channels > 0 && channels < WIDEST_VECTOR;
    plan->row_pixels = is_narrow ? WIDEST_VECTOR / (channels & -channels) : 1;
    plan->codes =
        bv_reserve(&plan->scratch, plan->rounds_into_a ? 0 : plan->batch, image_size(plan));
    if (plan->rounding == BV_ROUND_BY_IMAGE) {
        plan->ranges =
            bv_reserve(&plan->scratch, plan->batch * pieces_of_image(plan), sizeof(bv_value_range));
        plan->qparams = bv_reserve(&plan->scratch, plan->batch, sizeof(bv_qparams));
    }
    plan->factors =
        bv_reserve(&plan->scratch, bv_product(plan->batch, factor_stride(plan)), sizeof(float));
    plan->zero_points =
        bv_reserve(&plan->scratch, bv_product(plan->batch, factor_stride(plan)), sizeof(int32_t));
}

/* The caller says which rows, and where their codes go. */
static bv_float_rows rows_of_image(const bv_qconv_job *job, int64_t image) {
    return (bv_float_rows){.x = job->floats + image * image_size(job->plan),
                           .factors = job->factors + image * job->factor_stride,
                           .zero_points = job->zero_points + image * job->zero_point_stride};
}

static void mark(const bv_qconv_job *job, int64_t image) {
    if (job->marks)
        bv_mark_row((bv_marks){job->marks, 1}, image);
}

/* ---- Into A ---- */

static void round_pixels(const void *argument, const bv_gemm_block *block, char *a,
                         int64_t a_stride) {
    const bv_qconv_job *job = argument;
    const bv_qconv_plan *plan = job->plan;
    const int32_t *stride = plan->conv->window.stride;
    /* Without strides, an image is one line. */
    const bool is_dense = stride[0] == 1 && stride[1] == 1;
    const int64_t height = is_dense ? 1 : plan->out[0];
    const int64_t width = plan->out[1] * (is_dense ? plan->out[0] : 1);
    for (int64_t r = 0; r < block->rows;) {
        const int64_t line = (block->row + r) / width, x = (block->row + r) % width;
        bv_float_rows rows = rows_of_image(job, line / height);
        rows.x += (line % height * stride[0] * plan->image[1] + x * stride[1]) * block->depth;
        rows.rows = bv_min(bv_min(block->rows - r, width - x), BV_MOST_RANGED_ROWS);
        rows.channels = block->depth;
        rows.stride = stride[1] * block->depth;
        if (!bv_round_into_a(&plan->qgemm, plan->rounding_kernels, block, r, rows, block->workspace,
                             a, a_stride))
            mark(job, line / height);
        r += rows.rows;
    }
}

void bv_round_in_source(const bv_qconv_plan *plan, bv_gemm *gemm) {
    gemm->a.source = round_pixels;
    gemm->a.computes = true;
    gemm->workspace_bytes = BV_MOST_RANGED_ROWS * gemm->depth + BV_CACHE_LINE;
}

/* ---- Passes ---- */

typedef struct pass_job {
    const bv_qconv_job *conv;
    int64_t pieces;
    bv_value_range *ranges; /* of each piece, while this finds them; and then NULL */
    uint8_t *codes;
} pass_job;

static bv_value_range joined(bv_value_range a, bv_value_range b) {
    return (bv_value_range){fminf(a.low, b.low), fmaxf(a.high, b.high), a.finite && b.finite};
}

static void pass_over_piece(void *argument, int64_t task, int worker) {
    const pass_job *job = argument;
    const bv_qconv_plan *plan = job->conv->plan;
    const int64_t image = task / job->pieces, first = task % job->pieces * piece_size(plan);
    const int64_t end = bv_min(first + piece_size(plan), image_size(plan));
    uint8_t *codes = job->codes + image * image_size(plan);
    bv_value_range range = {0, 0, true};
    /* Whole rows, and then the pixels that are left. */
    for (int64_t at = first; at < end;) {
        bv_float_rows rows = rows_of_image(job->conv, image);
        rows.x += at;
        rows.to = codes + at;
        rows.to_end = codes + end;
        rows.stride = rows.to_stride = rows.channels = bv_min(row_floats(plan), end - at);
        rows.rows = (end - at) / rows.channels;
        if (job->ranges)
            range = joined(range, plan->rounding_kernels->range(&rows));
        else if (!plan->rounding_kernels->round(&rows))
            mark(job->conv, image);
        at += rows.rows * rows.channels;
    }
    if (job->ranges)
        job->ranges[task] = range;
}

static void run_pass(bevel_context *context, pass_job *job) {
    const bv_qconv_plan *plan = job->conv->plan;
    bv_parallel(context, bv_workers(context, plan->codes.bytes, FLOATS_PER_TASK),
                plan->batch * job->pieces, pass_over_piece, job);
}

/* Once an image has its qparams, it is rounded as if they were static. */
static void choose_qparams(bevel_context *context, pass_job *job, float *factors,
                           int32_t *zero_points, bv_qparams *qparams) {
    const bv_qconv_plan *plan = job->conv->plan;
    run_pass(context, job);
    for (int64_t image = 0; image < plan->batch; image++) {
        bv_value_range all = {0, 0, true};
        for (int64_t i = image * job->pieces; i < (image + 1) * job->pieces; i++)
            all = joined(all, job->ranges[i]);
        float inverse_scale;
        if (plan->qgemm.top_code < UINT8_MAX)
            qparams[image] = bv_qparams_of_pixel(all, plan->qgemm.top_code, &inverse_scale);
        else
            qparams[image] = bv_choose_dynamically(all);
        inverse_scale = 1 / qparams[image].scale;
        for (int64_t c = 0, at = image * factor_stride(plan); c < row_floats(plan); c++) {
            factors[at + c] *= inverse_scale;
            zero_points[at + c] = qparams[image].zero_point;
        }
    }
    job->ranges = NULL;
}

/* ---- Before either ---- */

static void fill_factors(const bv_qconv_plan *plan, const bv_qconv_operands *o, int64_t image,
                         float *factors) {
    const int64_t channels = plan->conv->in_channels;
    for (int64_t c = 0; c < channels; c++)
        factors[c] = o->factors ? o->factors[c] : 1;
    for (int64_t c = 0; c < channels && o->gates; c++)
        factors[c] *= o->gates[image * channels + c];
    for (int64_t c = channels; c < row_floats(plan); c++)
        factors[c] = factors[c - channels];
    memset(factors + row_floats(plan), 0, BV_ROUNDING_PADDING * sizeof(float));
}

static void fill_zero_points(const bv_qconv_plan *plan, const int32_t *given, int32_t *to) {
    const int64_t channels = plan->conv->in_channels;
    for (int64_t c = 0; c < channels; c++)
        to[c] = given ? given[c] : plan->qgemm.x_qparams.zero_point;
    for (int64_t c = channels; c < row_floats(plan); c++)
        to[c] = to[c - channels];
    memset(to + row_floats(plan), 0, BV_ROUNDING_PADDING * sizeof *to);
}

void bv_start_rounding(bevel_context *context, const bv_qconv_operands *o, bv_qconv_job *job,
                       void *scratch) {
    const bv_qconv_plan *plan = job->plan;
    pass_job pass = {job, pieces_of_image(plan), .codes = bv_slot_at(scratch, plan->codes)};
    float *factors = bv_slot_at(scratch, plan->factors);
    int32_t *zero_points = bv_slot_at(scratch, plan->zero_points);
    /* The other workers would have to fetch a fresh copy from this core. */
    const bool may_share = plan->row_pixels == 1 && plan->rounding != BV_ROUND_BY_IMAGE;
    const bool copies_factors = !may_share || !o->factors || o->gates;
    const bool copies_zero_points =
        !may_share || (!o->zero_points && plan->rounding == BV_ROUND_STATICALLY);
    for (int64_t image = 0; image < plan->batch && copies_factors; image++)
        fill_factors(plan, o, image, factors + image * factor_stride(plan));
    for (int64_t image = 0; image < plan->batch && copies_zero_points; image++)
        fill_zero_points(plan, o->zero_points, zero_points + image * factor_stride(plan));
    job->floats = o->x;
    job->marks = o->marks;
    job->factors = copies_factors ? factors : o->factors;
    job->factor_stride = copies_factors ? factor_stride(plan) : 0;
    job->zero_points = copies_zero_points || !o->zero_points ? zero_points : o->zero_points;
    job->zero_point_stride = copies_zero_points ? factor_stride(plan) : 0;
    if (plan->rounding == BV_ROUND_BY_IMAGE) {
        bv_qparams *qparams = bv_slot_at(scratch, plan->qparams);
        job->qparams = qparams;
        pass.ranges = bv_slot_at(scratch, plan->ranges);
        choose_qparams(context, &pass, factors, zero_points, qparams);
    }
    if (!plan->rounds_into_a)
        run_pass(context, &pass);
}
