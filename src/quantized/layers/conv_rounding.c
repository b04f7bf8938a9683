/* How a convolution's floats become codes. A layer that reads single pixels rounds them straight
 * into the driver's A. Any other reads each pixel several times, so it makes a pass first. */
#include "core/context.h"
#include "dispatch/rounding_kernels.h"
#include "quantized/layers/conv.h"

enum {
    FLOATS_PER_TASK = 16 << 10,
    FEWEST_ROW_FLOATS = 64, /* pixels with fewer channels go that many to a row */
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
    plan->rounds_into_a = plan->rounding != BV_ROUND_BY_IMAGE && bv_reads_single_pixels(conv);
    BV_ASSERT(plan->rounds_into_a || plan->rounding != BV_ROUND_BY_PIXEL);
    plan->row_pixels =
        plan->rounds_into_a || conv->in_channels >= FEWEST_ROW_FLOATS ? 1 : FEWEST_ROW_FLOATS;
    plan->codes =
        bv_reserve(&plan->scratch, plan->rounds_into_a ? 0 : plan->batch, image_size(plan));
    if (plan->rounding == BV_ROUND_BY_IMAGE) {
        plan->ranges =
            bv_reserve(&plan->scratch, plan->batch * pieces_of_image(plan), sizeof(bv_value_range));
        plan->qparams = bv_reserve(&plan->scratch, plan->batch, sizeof(bv_qparams));
        return;
    }
    plan->factors =
        bv_reserve(&plan->scratch, bv_product(plan->batch, factor_stride(plan)), sizeof(float));
    plan->zero_points = bv_reserve(&plan->scratch, factor_stride(plan), sizeof(int32_t));
}

/* The caller says which rows, and where their codes go. */
static bv_float_rows rows_of_image(const bv_qconv_job *job, int64_t image) {
    return (bv_float_rows){.x = job->floats + image * image_size(job->plan),
                           .factors = job->factors + image * factor_stride(job->plan),
                           .zero_points = job->zero_points};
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
    bv_value_range *ranges;
    uint8_t *codes;
} pass_job;

typedef struct piece {
    int64_t image, at, count;
} piece;

static piece piece_of(const pass_job *job, int64_t task) {
    const bv_qconv_plan *plan = job->conv->plan;
    const int64_t image = task / job->pieces, first = task % job->pieces * piece_size(plan);
    return (piece){image, image * image_size(plan) + first,
                   bv_min(piece_size(plan), image_size(plan) - first)};
}

static void round_statically(void *argument, int64_t task, int worker) {
    const pass_job *job = argument;
    const bv_qconv_plan *plan = job->conv->plan;
    const piece p = piece_of(job, task);
    bv_float_rows rows = rows_of_image(job->conv, p.image);
    rows.stride = rows.to_stride = row_floats(plan);
    rows.to_end = job->codes + p.at + p.count;
    /* Whole rows, and then the pixels that are left. */
    for (int64_t done = 0; done < p.count; done += rows.rows * rows.channels) {
        rows.x = job->conv->floats + p.at + done;
        rows.to = job->codes + p.at + done;
        rows.channels = bv_min(rows.stride, p.count - done);
        rows.rows = (p.count - done) / rows.channels;
        if (!plan->rounding_kernels->round(&rows))
            mark(job->conv, p.image);
    }
}

static void find_range(void *argument, int64_t task, int worker) {
    const pass_job *job = argument;
    const piece p = piece_of(job, task);
    job->ranges[task] = job->conv->plan->qgemm.codes->range(job->conv->floats + p.at, p.count);
}

static void round_by_image(void *argument, int64_t task, int worker) {
    const pass_job *job = argument;
    const piece p = piece_of(job, task);
    const bv_qparams *qparams = &job->conv->qparams[p.image];
    const bv_qparams_run run = {.scales = &qparams->scale, .zero_points = &qparams->zero_point};
    job->conv->plan->qgemm.codes->quantize(job->conv->floats + p.at, p.count, &run,
                                           job->codes + p.at);
}

static void choose_qparams(const pass_job *job, bv_qparams *qparams) {
    for (int64_t image = 0; image < job->conv->plan->batch; image++) {
        bv_value_range all = {0, 0, true};
        for (int64_t i = image * job->pieces; i < (image + 1) * job->pieces; i++)
            all = (bv_value_range){fminf(all.low, job->ranges[i].low),
                                   fmaxf(all.high, job->ranges[i].high),
                                   all.finite && job->ranges[i].finite};
        qparams[image] = bv_choose_dynamically(all);
        if (!all.finite)
            mark(job->conv, image);
    }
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

static void fill_zero_points(const bv_qconv_plan *plan, const uint8_t *given, int32_t *to) {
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
    const int workers = bv_workers(context, plan->codes.bytes, FLOATS_PER_TASK);
    job->floats = o->x;
    job->marks = o->marks;
    if (plan->rounding == BV_ROUND_BY_IMAGE) {
        bv_qparams *qparams = bv_slot_at(scratch, plan->qparams);
        pass.ranges = bv_slot_at(scratch, plan->ranges);
        job->qparams = qparams;
        bv_parallel(context, workers, plan->batch * pass.pieces, find_range, &pass);
        choose_qparams(&pass, qparams);
        bv_parallel(context, workers, plan->batch * pass.pieces, round_by_image, &pass);
        return;
    }
    float *factors = bv_slot_at(scratch, plan->factors);
    int32_t *zero_points = bv_slot_at(scratch, plan->zero_points);
    for (int64_t image = 0; image < plan->batch; image++)
        fill_factors(plan, o, image, factors + image * factor_stride(plan));
    fill_zero_points(plan, o->zero_points, zero_points);
    job->factors = factors;
    job->zero_points = zero_points;
    if (!plan->rounds_into_a)
        bv_parallel(context, workers, plan->batch * pass.pieces, round_statically, &pass);
}
