/* Batch, group and layer norm: each turns its statistics into gains and offsets. */
#include <math.h>

#include "quantized/operators/moments.h"
#include "quantized/operators/scaling.h"
#include "quantized/operators/transpose.h"

enum { ROWS_PER_TASK = 1024 };

typedef struct norm {
    bv_codes x, out;
    bevel_norm_options options;
    const float *weight, *bias; /* or NULL */
} norm;

static bevel_status begin_norm(bevel_context *context, const bevel_tensor *x,
                               const bevel_quantization *x_quantization,
                               const bevel_norm_options *options,
                               const bevel_quantization *out_quantization, const bevel_tensor *out,
                               norm *n) {
    n->options = bevel_norm_defaults();
    n->weight = n->bias = NULL;
    BV_TRY(bv_read_options(context, options, "options", &n->options));
    if (!(n->options.epsilon >= 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "epsilon is %g, expected 0 or more",
                       (double)n->options.epsilon);
    bevel_output_options output = bevel_output_defaults();
    output.relu = n->options.relu;
    BV_TRY(bv_codes_of(context, x, x_quantization, "x", &n->x));
    return bv_output_of(context, out, out_quantization, &output, n->x.view.ndim, n->x.view.shape,
                        &n->out);
}

static bevel_status read_affine(bevel_context *context, norm *n, int ndim, const int64_t *shape,
                                const char *meaning) {
    if (n->options.weight)
        BV_TRY(
            bv_read_floats(context, n->options.weight, "weight", ndim, shape, meaning, &n->weight));
    if (n->options.bias)
        BV_TRY(bv_read_floats(context, n->options.bias, "bias", ndim, shape, meaning, &n->bias));
    return BEVEL_OK;
}

static const char per_channel[] = "one for each channel";

static bevel_status read_channel_affine(bevel_context *context, norm *n) {
    if (n->x.view.ndim < 2)
        return bv_expect_ndim(context, &n->x.view, 2, "[N, C], or more");
    return read_affine(context, n, 1, &n->x.view.shape[1], per_channel);
}

/* `count` gains, and as many offsets, both padded. */
static bevel_status take_terms(bevel_context *context, int64_t count, float **gains,
                               float **offsets) {
    BV_TRY(bv_scratch_take(context, count + BV_PADDING, sizeof(float), gains));
    return bv_scratch_take(context, count + BV_PADDING, sizeof(float), offsets);
}

/* For statistics of the input itself. Without variance it is its mean, and a gain of 0 says so
 * exactly, where a huge one would leave the rounding of two huge terms. */
static void invert_deviations(const norm *n, const float *variances, int64_t count,
                              float *inverses) {
    const float epsilon = n->options.epsilon;
    for (int64_t i = 0; i < count; i++)
        inverses[i] = (float)(variances[i] != 0) / sqrtf(variances[i] + epsilon);
}

/* The gains come in as inverse deviations, and the offsets as means. */
static void fold_channels(const norm *n, int64_t channels, float *restrict gains,
                          float *restrict offsets) {
    const float inverse = 1 / n->out.coding.scale, ratio = n->x.coding.scale * inverse;
    const float *weight = n->weight, *bias = n->bias;
    for (int64_t c = 0; c < channels; c++) {
        const float gain = gains[c] * (weight ? weight[c] : 1);
        gains[c] = gain * ratio;
        offsets[c] = ((bias ? bias[c] : 0) - offsets[c] * gain) * inverse;
    }
}

bevel_status bevel_quantized_batch_norm(bevel_context *context, const bevel_tensor *x,
                                        const bevel_quantization *x_quantization,
                                        const bevel_tensor *mean, const bevel_tensor *variance,
                                        const bevel_norm_options *options,
                                        const bevel_quantization *out_quantization,
                                        const bevel_tensor *out) {
    norm n;
    const float *means, *variances;
    BV_CALL(context);
    BV_TRY(begin_norm(context, x, x_quantization, options, out_quantization, out, &n));
    BV_TRY(read_channel_affine(context, &n));
    const int64_t channels = n.x.view.shape[1];
    BV_TRY(bv_read_floats(context, mean, "mean", 1, &channels, per_channel, &means));
    BV_TRY(bv_read_floats(context, variance, "variance", 1, &channels, per_channel, &variances));
    if (n.x.view.count == 0)
        return bv_call_end(context);

    bv_scaled scaled;
    float *gains, *offsets;
    BV_TRY(bv_take_channels(context, &n.x, &n.out, &scaled));
    BV_TRY(take_terms(context, channels, &gains, &offsets));
    for (int64_t c = 0; c < channels; c++) {
        if (!(variances[c] >= 0))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "the variance of channel %" PRId64 " is %g, expected 0 or more", c,
                           variances[c]);
        gains[c] = 1 / sqrtf(variances[c] + n.options.epsilon);
    }
    memcpy(offsets, means, channels * sizeof(float));
    fold_channels(&n, channels, gains, offsets);
    BV_TRY(bv_scale_channels(context, &scaled, (bv_terms){gains, offsets}, 1));
    return bv_call_end(context);
}

typedef struct statistics_job {
    const norm *norm;
    bv_moments moments;
    int64_t count;            /* of the codes in a group, or in a row of a layer norm */
    int64_t groups, channels; /* of an image */
    int64_t sums_per_group;
    float *gains, *offsets;
} statistics_job;

typedef struct statistics {
    float mean, variance;
} statistics;

static statistics statistics_of(const statistics_job *job, int64_t sum, int64_t squares) {
    const bv_coding x = job->norm->x.coding;
    const double step = x.scale / (double)job->count;
    return (statistics){(float)((double)(sum - job->count * x.zero_point) * step),
                        (float)(bv_spread(job->count, sum, squares) * (step * step))};
}

static void fold_image(const statistics_job *job, int64_t image) {
    const int64_t members = job->channels / job->groups, each = job->sums_per_group;
    float *gains = job->gains + image * job->channels,
          *offsets = job->offsets + image * job->channels;
    for (int64_t group = 0, first = image * job->groups * each; group < job->groups;
         group++, first += each) {
        int64_t sum = 0, squares = 0;
        for (int64_t i = first; i < first + each; i++) {
            sum += job->moments.sums[i];
            squares += job->moments.squares[i];
        }
        const statistics s = statistics_of(job, sum, squares);
        gains[group] = s.variance;
        offsets[group] = s.mean;
    }
    invert_deviations(job->norm, gains, job->groups, gains);
    for (int64_t group = job->groups - 1; group >= 0 && members > 1; group--) {
        const float gain = gains[group], offset = offsets[group];
        for (int64_t c = group * members; c < (group + 1) * members; c++) {
            gains[c] = gain;
            offsets[c] = offset;
        }
    }
    fold_channels(job->norm, job->channels, gains, offsets);
}

static void fold_images(int64_t begin, int64_t end, void *argument) {
    for (int64_t image = begin; image < end; image++)
        fold_image(argument, image);
}

bevel_status bevel_quantized_group_norm(bevel_context *context, const bevel_tensor *x,
                                        const bevel_quantization *x_quantization, int64_t groups,
                                        const bevel_norm_options *options,
                                        const bevel_quantization *out_quantization,
                                        const bevel_tensor *out) {
    norm n;
    BV_CALL(context);
    BV_TRY(begin_norm(context, x, x_quantization, options, out_quantization, out, &n));
    BV_TRY(read_channel_affine(context, &n));
    const int64_t images = n.x.view.shape[0], channels = n.x.view.shape[1];
    if (groups < 1 || channels % groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "groups is %" PRId64 ", expected a divisor of the %" PRId64 " channels",
                       groups, channels);
    if (n.x.view.count == 0)
        return bv_call_end(context);

    bv_scaled scaled;
    BV_TRY(bv_take_channels(context, &n.x, &n.out, &scaled));
    const bool planar = scaled.shape.inner > 1;
    statistics_job job = {.norm = &n,
                          .count = n.x.view.count / images / groups,
                          .groups = groups,
                          .channels = channels,
                          .sums_per_group = planar ? 1 : channels / groups};
    const bv_channels summed = planar
                                   ? (bv_channels){images * groups, job.count, 1}
                                   : (bv_channels){images, scaled.shape.outer / images, channels};
    BV_TRY(bv_find_moments(context, scaled.x, summed, n.x.coding.flip, true, &job.moments));
    BV_TRY(take_terms(context, images * channels, &job.gains, &job.offsets));
    bv_parallel_ranges(context, images, bv_ceil_div(ROWS_PER_TASK, channels), fold_images, &job);
    BV_TRY(bv_scale_channels(context, &scaled, (bv_terms){job.gains, job.offsets}, images));
    return bv_call_end(context);
}

static void fold_rows(int64_t begin, int64_t end, void *argument) {
    const statistics_job *job = argument;
    float *restrict gains = job->gains, *restrict offsets = job->offsets;
    for (int64_t r = begin; r < end; r++) {
        const statistics s = statistics_of(job, job->moments.sums[r], job->moments.squares[r]);
        gains[r] = s.variance;
        offsets[r] = s.mean;
    }
    invert_deviations(job->norm, gains + begin, end - begin, gains + begin);
    for (int64_t r = begin; r < end; r++) {
        offsets[r] *= -gains[r];
        gains[r] *= job->norm->x.coding.scale;
    }
}

static bevel_status fold_columns(bevel_context *context, const norm *n, int64_t count,
                                 bv_terms *terms) {
    const float inverse = 1 / n->out.coding.scale;
    float *gains, *offsets;
    BV_TRY(take_terms(context, count, &gains, &offsets));
    for (int64_t c = 0; c < count; c++) {
        gains[c] = (n->weight ? n->weight[c] : 1) * inverse;
        offsets[c] = (n->bias ? n->bias[c] : 0) * inverse;
    }
    memset(gains + count, 0, BV_PADDING * sizeof(float));
    memset(offsets + count, 0, BV_PADDING * sizeof(float));
    *terms = (bv_terms){gains, offsets};
    return BEVEL_OK;
}

bevel_status bevel_quantized_layer_norm(bevel_context *context, const bevel_tensor *x,
                                        const bevel_quantization *x_quantization, int32_t dims,
                                        const bevel_norm_options *options,
                                        const bevel_quantization *out_quantization,
                                        const bevel_tensor *out) {
    norm n;
    BV_CALL(context);
    BV_TRY(begin_norm(context, x, x_quantization, options, out_quantization, out, &n));
    if (dims < 1 || dims > n.x.view.ndim)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "dims is %d, expected 1 to the %d dimensions of x", dims, n.x.view.ndim);
    const int first = n.x.view.ndim - dims;
    BV_TRY(read_affine(context, &n, dims, n.x.view.shape + first, "the normalized shape"));
    if (n.x.view.count == 0)
        return bv_call_end(context);

    const int64_t rows = bv_channels_of(&n.x.view, first).outer;
    statistics_job job = {.norm = &n, .count = n.x.view.count / rows};
    bv_scaled scaled = {.scaling = {.x = n.x.coding, .out = n.out.coding},
                        .shape = {rows, job.count, 1}};
    BV_TRY(bv_read_codes(context, &n.x.view, &scaled.x));
    bv_channels in_memory;
    const bool turns = bv_is_transposed(&n.out.view, &in_memory);
    BV_TRY(turns ? bv_scratch_take(context, n.x.view.count, 1, &scaled.out)
                 : bv_write(context, &n.out.view, n.out.view.type, &scaled.out));
    BV_TRY(bv_find_moments(context, scaled.x, scaled.shape, n.x.coding.flip, true, &job.moments));
    BV_TRY(take_terms(context, rows, &job.gains, &job.offsets));
    BV_TRY(fold_columns(context, &n, job.count, &scaled.scaling.of_columns));
    bv_parallel_ranges(context, rows, ROWS_PER_TASK, fold_rows, &job);
    scaled.scaling.of_rows = (bv_terms){job.gains, job.offsets};
    bv_scale_matrix(context, &scaled);
    if (turns)
        bv_transpose_codes(context, scaled.out,
                           (bv_channels){in_memory.outer, in_memory.inner, in_memory.count},
                           (uint8_t *)n.out.view.data);
    return bv_call_end(context);
}
