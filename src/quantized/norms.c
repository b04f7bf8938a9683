#include "quantized/norms.h"

#include <math.h>

#include "image/layout.h"
#include "quantized/operands.h"

enum { TERMS_PER_TASK = 1024 };

/* The gains come in as inverse deviations, and the offsets as means. */
static void fold_channels(const bv_norm_constants *k, int64_t channels, float *restrict gains,
                          float *restrict offsets) {
    const float inverse = 1 / k->out.scale, ratio = k->x.scale * inverse;
    const float *weight = k->weight, *bias = k->bias;
    for (int64_t c = 0; c < channels; c++) {
        const float gain = gains[c] * (weight ? weight[c] : 1);
        gains[c] = gain * ratio;
        offsets[c] = ((bias ? bias[c] : 0) - offsets[c] * gain) * inverse;
    }
}

static bv_scale_shift formula_of(const bv_norm_constants *k) {
    return (bv_scale_shift){.x = k->x, .out = k->out};
}

bevel_status bv_plan_batch_norm(bevel_context *context, const bv_norm_constants *constants,
                                bv_split_shape shape, const float *means, const float *variances,
                                bv_norm_plan *plan) {
    float *gains, *offsets;
    BV_TRY(bv_scratch_take(context, shape.count, sizeof(float), &gains));
    BV_TRY(bv_scratch_take(context, shape.count, sizeof(float), &offsets));
    for (int64_t c = 0; c < shape.count; c++) {
        if (!(variances[c] >= 0))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "the variance of channel %" PRId64 " is %g, expected 0 or more", c,
                           variances[c]);
        gains[c] = 1 / sqrtf(variances[c] + constants->epsilon);
    }
    memcpy(offsets, means, shape.count * sizeof(float));
    fold_channels(constants, shape.count, gains, offsets);
    *plan = (bv_norm_plan){BV_BATCH_NORM, .folded = {gains, offsets}};
    bv_plan_scale_channels(context, formula_of(constants), shape, 1, &plan->scratch,
                           &plan->scale_shift);
    return BEVEL_OK;
}

static void plan_statistics(bevel_context *context, bv_split_shape summed, int64_t terms,
                            bv_norm_plan *plan) {
    bv_plan_moments(context, summed, plan->constants.x.flip, true, &plan->scratch, &plan->moments);
    plan->gains = bv_reserve(&plan->scratch, terms, sizeof(float));
    plan->offsets = bv_reserve(&plan->scratch, terms, sizeof(float));
}

void bv_plan_group_norm(bevel_context *context, const bv_norm_constants *constants,
                        bv_split_shape shape, int64_t images, int64_t groups, bv_norm_plan *plan) {
    const bool planar = shape.inner > 1;
    *plan = (bv_norm_plan){BV_GROUP_NORM,
                           *constants,
                           .samples = images,
                           .count = bv_split_elements(shape) / images / groups,
                           .groups = groups,
                           .channels = shape.count,
                           .sums_per_group = planar ? 1 : shape.count / groups};
    const bv_split_shape summed = planar
                                      ? (bv_split_shape){images * groups, plan->count, 1}
                                      : (bv_split_shape){images, shape.outer / images, shape.count};
    plan_statistics(context, summed, images * shape.count, plan);
    bv_plan_scale_channels(context, formula_of(constants), shape, images, &plan->scratch,
                           &plan->scale_shift);
}

bevel_status bv_plan_layer_norm(bevel_context *context, const bv_norm_constants *constants,
                                int64_t rows, int64_t columns, bv_norm_plan *plan) {
    const float inverse = 1 / constants->out.scale, *weight = constants->weight,
                *bias = constants->bias;
    float *gains, *offsets;
    BV_TRY(bv_scratch_take(context, columns + BV_PADDING, sizeof(float), &gains));
    BV_TRY(bv_scratch_take(context, columns + BV_PADDING, sizeof(float), &offsets));
    for (int64_t c = 0; c < columns; c++) {
        gains[c] = (weight ? weight[c] : 1) * inverse;
        offsets[c] = (bias ? bias[c] : 0) * inverse;
    }
    memset(gains + columns, 0, BV_PADDING * sizeof(float));
    memset(offsets + columns, 0, BV_PADDING * sizeof(float));
    *plan = (bv_norm_plan){BV_LAYER_NORM, *constants, .folded = {gains, offsets}, .samples = rows,
                           .count = columns};
    plan_statistics(context, (bv_split_shape){rows, columns, 1}, rows, plan);
    bv_plan_scale_matrix(context, formula_of(constants), rows, columns, &plan->scale_shift);
    return BEVEL_OK;
}

typedef struct norm_job {
    const bv_norm_plan *plan;
    bv_moments moments;
    float *gains, *offsets;
} norm_job;

typedef struct statistics {
    float mean, variance;
} statistics;

static statistics statistics_of(const bv_norm_plan *plan, int64_t sum, int64_t squares) {
    const bv_qparams x = plan->constants.x;
    const double step = x.scale / (double)plan->count;
    return (statistics){(float)((double)(sum - plan->count * x.zero_point) * step),
                        (float)(bv_spread(plan->count, sum, squares) * (step * step))};
}

/* From variances to inverse deviations. Without variance the input is its mean, and a gain of 0
 * says so exactly, where a huge one would leave the rounding of two huge terms. */
static void invert_deviations(float epsilon, int64_t count, float *variances) {
    for (int64_t i = 0; i < count; i++)
        variances[i] = (float)(variances[i] != 0) / sqrtf(variances[i] + epsilon);
}

static void fold_image(const norm_job *job, int64_t image) {
    const bv_norm_plan *plan = job->plan;
    const int64_t members = plan->channels / plan->groups, each = plan->sums_per_group;
    float *gains = job->gains + image * plan->channels;
    float *offsets = job->offsets + image * plan->channels;
    for (int64_t group = 0; group < plan->groups; group++) {
        const int64_t first = (image * plan->groups + group) * each;
        int64_t sum = 0, squares = 0;
        for (int64_t i = first; i < first + each; i++) {
            sum += job->moments.sums[i];
            squares += job->moments.squares[i];
        }
        const statistics s = statistics_of(plan, sum, squares);
        gains[group] = s.variance;
        offsets[group] = s.mean;
    }
    invert_deviations(plan->constants.epsilon, plan->groups, gains);
    for (int64_t group = plan->groups - 1; group >= 0 && members > 1; group--) {
        const float gain = gains[group], offset = offsets[group];
        for (int64_t c = group * members; c < (group + 1) * members; c++) {
            gains[c] = gain;
            offsets[c] = offset;
        }
    }
    fold_channels(&plan->constants, plan->channels, gains, offsets);
}

static void fold_images(int64_t begin, int64_t end, void *argument) {
    for (int64_t image = begin; image < end; image++)
        fold_image(argument, image);
}

static void fold_rows(int64_t begin, int64_t end, void *argument) {
    const norm_job *job = argument;
    const bv_norm_plan *plan = job->plan;
    float *restrict gains = job->gains, *restrict offsets = job->offsets;
    for (int64_t r = begin; r < end; r++) {
        const statistics s = statistics_of(plan, job->moments.sums[r], job->moments.squares[r]);
        gains[r] = s.variance;
        offsets[r] = s.mean;
    }
    invert_deviations(plan->constants.epsilon, end - begin, gains + begin);
    for (int64_t r = begin; r < end; r++) {
        offsets[r] *= -gains[r];
        gains[r] *= plan->constants.x.scale;
    }
}

void bv_run_norm(bevel_context *context, const bv_norm_plan *plan, const uint8_t *x, uint8_t *out,
                 void *scratch) {
    if (plan->kind == BV_BATCH_NORM) {
        bv_run_scale_channels(context, &plan->scale_shift, plan->folded, x, out, scratch);
        return;
    }
    norm_job job = {plan, bv_run_moments(context, &plan->moments, x, scratch),
                    bv_slot_at(scratch, plan->gains), bv_slot_at(scratch, plan->offsets)};
    const bv_gain_offset terms = {job.gains, job.offsets};
    if (plan->kind == BV_GROUP_NORM) {
        bv_parallel_ranges(context, plan->samples, bv_ceil_div(TERMS_PER_TASK, plan->channels),
                           fold_images, &job);
        bv_run_scale_channels(context, &plan->scale_shift, terms, x, out, scratch);
    } else {
        bv_parallel_ranges(context, plan->samples, TERMS_PER_TASK, fold_rows, &job);
        bv_run_scale_matrix(context, &plan->scale_shift, terms, plan->folded, x, out);
    }
}

typedef struct operands {
    bv_qview x, out;
    bevel_norm_options options;
    bv_norm_constants constants;
} operands;

static bevel_status check_norm(bevel_context *context, const bevel_tensor *x,
                               const bevel_quantization *x_quantization,
                               const bevel_norm_options *options,
                               const bevel_quantization *out_quantization, const bevel_tensor *out,
                               operands *o) {
    o->options = bevel_norm_defaults();
    BV_TRY(bv_read_options(context, options, "options", &o->options));
    if (!(o->options.epsilon >= 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "epsilon is %g, expected 0 or more",
                       (double)o->options.epsilon);
    bevel_output_options output = bevel_output_defaults();
    output.relu = o->options.relu;
    BV_TRY(bv_qview_of(context, x, x_quantization, "x", &o->x));
    BV_TRY(bv_qview_of_out(context, out, out_quantization, &output, o->x.view.ndim, o->x.view.shape,
                           &o->out));
    o->constants =
        (bv_norm_constants){o->x.qparams, o->out.qparams, o->options.epsilon, NULL, NULL};
    return BEVEL_OK;
}

static bevel_status read_affine(bevel_context *context, operands *o, int ndim, const int64_t *shape,
                                const char *meaning) {
    if (o->options.weight)
        BV_TRY(bv_read_floats(context, o->options.weight, "weight", ndim, shape, meaning,
                              &o->constants.weight));
    if (o->options.bias)
        BV_TRY(bv_read_floats(context, o->options.bias, "bias", ndim, shape, meaning,
                              &o->constants.bias));
    return BEVEL_OK;
}

static const char per_channel[] = "one for each channel";

static bevel_status read_channel_affine(bevel_context *context, operands *o) {
    if (o->x.view.ndim < 2)
        return bv_expect_ndim(context, &o->x.view, 2, "[N, C], or more");
    return read_affine(context, o, 1, &o->x.view.shape[1], per_channel);
}

static bevel_status stage_and_run(bevel_context *context, const operands *o,
                                  const bv_norm_plan *plan) {
    bv_staged_codes staged;
    BV_TRY(bv_stage_codes(context, &o->x.view, &o->out.view, plan->scratch, &staged));
    bv_run_norm(context, plan, staged.x, staged.out, staged.scratch);
    return bv_call_end(context);
}

bevel_status bevel_quantized_batch_norm(bevel_context *context, const bevel_tensor *x,
                                        const bevel_quantization *x_quantization,
                                        const bevel_tensor *mean, const bevel_tensor *variance,
                                        const bevel_norm_options *options,
                                        const bevel_quantization *out_quantization,
                                        const bevel_tensor *out) {
    operands o;
    const float *means, *variances;
    BV_CALL(context);
    BV_TRY(check_norm(context, x, x_quantization, options, out_quantization, out, &o));
    BV_TRY(read_channel_affine(context, &o));
    const int64_t channels = o.x.view.shape[1];
    BV_TRY(bv_read_floats(context, mean, "mean", 1, &channels, per_channel, &means));
    BV_TRY(bv_read_floats(context, variance, "variance", 1, &channels, per_channel, &variances));
    if (o.x.view.count == 0)
        return bv_call_end(context);

    bv_norm_plan plan;
    const bv_split_shape shape = bv_order_channels(&o.x.view, &o.out.view);
    BV_TRY(bv_plan_batch_norm(context, &o.constants, shape, means, variances, &plan));
    return stage_and_run(context, &o, &plan);
}

bevel_status bevel_quantized_group_norm(bevel_context *context, const bevel_tensor *x,
                                        const bevel_quantization *x_quantization, int64_t groups,
                                        const bevel_norm_options *options,
                                        const bevel_quantization *out_quantization,
                                        const bevel_tensor *out) {
    operands o;
    BV_CALL(context);
    BV_TRY(check_norm(context, x, x_quantization, options, out_quantization, out, &o));
    BV_TRY(read_channel_affine(context, &o));
    const int64_t images = o.x.view.shape[0], channels = o.x.view.shape[1];
    if (groups < 1 || channels % groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "groups is %" PRId64 ", expected a divisor of the %" PRId64 " channels",
                       groups, channels);
    if (o.x.view.count == 0)
        return bv_call_end(context);

    bv_norm_plan plan;
    const bv_split_shape shape = bv_order_channels(&o.x.view, &o.out.view);
    bv_plan_group_norm(context, &o.constants, shape, images, groups, &plan);
    return stage_and_run(context, &o, &plan);
}

bevel_status bevel_quantized_layer_norm(bevel_context *context, const bevel_tensor *x,
                                        const bevel_quantization *x_quantization, int32_t dims,
                                        const bevel_norm_options *options,
                                        const bevel_quantization *out_quantization,
                                        const bevel_tensor *out) {
    operands o;
    BV_CALL(context);
    BV_TRY(check_norm(context, x, x_quantization, options, out_quantization, out, &o));
    if (dims < 1 || dims > o.x.view.ndim)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "dims is %d, expected 1 to the %d dimensions of x", dims, o.x.view.ndim);
    const int first = o.x.view.ndim - dims;
    BV_TRY(read_affine(context, &o, dims, o.x.view.shape + first, "the normalized shape"));
    if (o.x.view.count == 0)
        return bv_call_end(context);

    bv_norm_plan plan;
    const int64_t rows = bv_split_at(&o.x.view, first).outer;
    BV_TRY(bv_plan_layer_norm(context, &o.constants, rows, o.x.view.count / rows, &plan));
    return stage_and_run(context, &o, &plan);
}
