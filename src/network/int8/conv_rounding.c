#include "network/int8/conv_rounding.h"

#include <math.h>
#include <stdlib.h>

#include "gemm/small_codes.h"
#include "quantized/kernels/rounded_winograd.h"
#include "quantized/qparams.h"

enum { WEIGHTS_PER_TASK = 16 << 10, MOST_BALANCED = 64 };

/* ---- Activations ---- */

static const float narrowest_range = 0x1p-60F, widest_range = 0x1p100F;

static bv_qparams qparams_of_channel(const bv_channel_statistics *channels, int64_t c,
                                     float coarsening) {
    const float below = -channels->safe_low[c], range = below + channels->safe_high[c];
    const float scale =
        (range < narrowest_range ? 1 : fminf(range, widest_range)) / 255 * coarsening;
    return bv_qparams_of(scale, bv_to_code(below / scale, 0, 0), 0);
}

bevel_status bv_choose_channel_qparams(const bv_rewriter *r, const bv_channel_statistics *channels,
                                       bool for_small_codes, bv_edge **scales,
                                       bv_edge **zero_points) {
    const float coarsening = for_small_codes ? bv_coarsening_for_small_codes(channels) : 1;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 1, &channels->count, scales));
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_U8, 1, &channels->count, zero_points));
    for (int64_t c = 0; c < channels->count; c++) {
        const bv_qparams qparams = qparams_of_channel(channels, c, coarsening);
        ((float *)(*scales)->constant->data)[c] = qparams.scale;
        ((uint8_t *)(*zero_points)->constant->data)[c] = (uint8_t)qparams.zero_point;
    }
    return BEVEL_OK;
}

/* By the root mean square norm of the largest set. */
float bv_coarsening_for_small_codes(const bv_channel_statistics *channels) {
    double sets[2] = {0}, largest = 0;
    for (int64_t c = 0; c < channels->count; c++) {
        const bv_qparams q = qparams_of_channel(channels, c, 1);
        double *set = &sets[c / 2 % 2];
        *set = c % BV_BOUNDED_GROUP < 4 && c % 2 == 0 ? 0 : *set;
        *set += (double)channels->mean_square[c] / q.scale / q.scale +
                (2.0 * channels->mean[c] / q.scale + q.zero_point) * q.zero_point;
        largest = fmax(largest, *set);
    }
    return (float)fmax(sqrt(largest) / (0.68 * BV_MOST_SMALL_NORM), 1);
}

static int64_t first_channel(const bv_conv_filters *f, int64_t column) {
    return column / (f->columns / f->groups) * f->channels;
}

/* Of each input channel's weights, with every column scaled to a norm of 1. */
static void sum_squares(const bv_conv_filters *f, double *squares) {
    const int64_t depth = f->taps * f->channels;
    for (int64_t n = 0; n < f->columns; n++) {
        const float *w = f->weights + n * depth;
        double *own = squares + first_channel(f, n), all = 0;
        for (int64_t k = 0; k < depth; k++)
            all += (double)w[k] * w[k];
        const double share = all > 0 ? 1 / all : 0;
        for (int64_t k = 0; k < depth; k += f->channels)
            for (int64_t c = 0; c < f->channels; c++)
                own[c] += (double)w[k + c] * w[k + c] * share;
    }
}

bevel_status bv_equalise_channels(const bv_rewriter *r, const bv_conv_filters *f,
                                  const bv_channel_statistics *channels, bv_edge **edge) {
    const int64_t count = f->groups * f->channels;
    double *squares, mean_weight = 0, mean_input = 0;
    BV_TRY(bv_scratch_take_zeroed(r->context, count, sizeof *squares, &squares));
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 1, &count, edge));
    sum_squares(f, squares);
    for (int64_t c = 0; c < count; c++) {
        mean_weight += squares[c] / (double)count;
        mean_input += channels ? channels->mean_square[c] / (double)count : 0;
    }
    for (int64_t c = 0; c < count; c++) {
        const double weight = mean_weight > 0 ? squares[c] / mean_weight : 1;
        const double input = channels && mean_input > 0 ? channels->mean_square[c] / mean_input : 1;
        ((float *)(*edge)->constant->data)[c] =
            (float)sqrt(sqrt(sqrt((input + 0.1) / (weight + 0.01))));
    }
    return BEVEL_OK;
}

/* ---- Weights ---- */

bevel_status bv_filters_to_points(bevel_context *context, bv_conv_filters *f) {
    static const float factors[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
    float *points;
    BV_TRY(bv_scratch_take_zeroed(context, f->columns * BV_ROUNDED_POINTS * f->channels,
                                  sizeof *points, &points));
    for (int64_t i = 0; i < f->columns * BV_ROUNDED_POINTS; i++)
        for (int tap = 0; tap < 9; tap++) {
            const float *from = f->weights + (i / BV_ROUNDED_POINTS * 9 + tap) * f->channels;
            const float factor = factors[i / 4 % 4][tap / 3] * factors[i % 4][tap % 3];
            for (int64_t c = 0; c < f->channels && factor != 0; c++)
                points[i * f->channels + c] += factor * from[c];
        }
    f->weights = points;
    f->taps = BV_ROUNDED_POINTS;
    f->are_points = true;
    return BEVEL_OK;
}

typedef struct rounding_job {
    const bv_conv_filters *filters;
    const float *channel_scales, *means;
    int8_t *codes;
    float *scales, *bias;
} rounding_job;

/* Inputs that lie close together are alike, so errors that cancel among their weights cost less.
 * This rounds those nearest to a tie the other way, until the errors add up to half a step. */
static void balance(const float *steps, int8_t *codes, int64_t count, int64_t stride, float *sum) {
    for (int64_t i = 0; i < count * stride; i += stride)
        *sum += (float)codes[i] - steps[i];
    while (fabsf(*sum) > 0.5F) {
        const int sign = *sum > 0 ? 1 : -1;
        int64_t worst = -1;
        float most = 0;
        for (int64_t i = 0; i < count * stride; i += stride) {
            const float error = (float)sign * ((float)codes[i] - steps[i]);
            worst = error > most ? i : worst;
            most = error > most ? error : most;
        }
        if (worst < 0 || abs(codes[worst] - sign) > 127)
            return;
        codes[worst] = (int8_t)(codes[worst] - sign);
        *sum -= (float)sign;
    }
}

static void balance_column(const rounding_job *job, const float *steps, int8_t *codes) {
    const bv_conv_filters *f = job->filters;
    float sum = 0;
    if (f->are_points)
        return;
    if (f->taps > 1 && f->taps <= MOST_BALANCED) {
        for (int64_t c = 0; c < f->channels; c++, sum = job->means ? 0 : sum)
            balance(steps + c, codes + c, f->taps, f->channels, &sum);
        return;
    }
    const int64_t depth = f->taps * f->channels;
    for (int64_t k = 0; k < depth && !job->means; k += MOST_BALANCED)
        balance(steps + k, codes + k, bv_min(MOST_BALANCED, depth - k), 1, &sum);
}

static double mean_error(const rounding_job *job, int64_t first, const float *steps,
                         const int8_t *codes) {
    const bv_conv_filters *f = job->filters;
    const int64_t tap = f->are_points ? BV_CENTRE_POINT : 0,
                  end = f->are_points ? tap + 1 : f->taps;
    double sum = 0;
    for (int64_t c = 0; c < f->channels; c++) {
        float error = 0;
        for (int64_t k = tap * f->channels + c; k < end * f->channels; k += f->channels)
            error += (float)codes[k] - steps[k];
        sum += error * job->means[first + c] /
               (job->channel_scales ? job->channel_scales[first + c] : 1);
    }
    return sum;
}

/* An estimate of the finest step that keeps the codes within the bounds of small_codes.h. */
static float step_for_small_codes(const float *w, int64_t depth) {
    float largest = 0;
    for (int64_t first = 0; first < depth; first += BV_BOUNDED_GROUP) {
        float parts[2][2] = {0};
        for (int64_t k = first; k < bv_min(first + BV_BOUNDED_GROUP, depth); k++)
            parts[k / 2 % 2][w[k] > 0] += w[k] * w[k];
        for (int i = 0; i < 4; i++)
            largest = parts[i / 2][i % 2] > largest ? parts[i / 2][i % 2] : largest;
    }
    return sqrtf(largest) / (BV_MOST_PART_NORM - 0.5F);
}

/* Leaves the weights in steps, and returns the size of one. */
static float round_column(const rounding_job *job, float *w, int8_t *codes) {
    const bv_conv_filters *f = job->filters;
    const int64_t depth = f->taps * f->channels;
    float largest = 0;
    for (int64_t k = 0; k < depth; k++)
        largest = fabsf(w[k]) > largest ? fabsf(w[k]) : largest;
    float scale = 1, step = fmaxf(largest / INT8_MAX, 0x1p-120F);
    for (bool is_first = true;; is_first = false) {
        scale *= step;
        for (int64_t k = 0; k < depth; k++)
            w[k] /= step;
        step = f->takes_small_codes && is_first ? step_for_small_codes(w, depth) : 0;
        if (step > 1)
            continue;
        for (int64_t k = 0; k < depth; k++)
            codes[k] = (int8_t)bv_to_code(w[k], 128, 0x80);
        balance_column(job, w, codes);
        if (!f->takes_small_codes ||
            bv_largest_part(codes, depth) <= BV_MOST_PART_NORM * BV_MOST_PART_NORM)
            return scale;
        step = 1.01F;
    }
}

static void round_columns(int64_t begin, int64_t end, void *argument) {
    const rounding_job *job = argument;
    const bv_conv_filters *f = job->filters;
    const int64_t depth = f->taps * f->channels;
    for (int64_t n = begin; n < end; n++) {
        const int64_t first = first_channel(f, n);
        float *w = f->weights + n * depth;
        int8_t *codes = job->codes + n * depth;
        for (int64_t k = 0; k < depth && job->channel_scales; k += f->channels)
            for (int64_t c = 0; c < f->channels; c++)
                w[k + c] *= job->channel_scales[first + c];
        const float scale = job->scales[n] = round_column(job, w, codes);
        if (job->means)
            job->bias[n] -= (float)(mean_error(job, first, w, codes) * scale);
    }
}

void bv_round_filters(bevel_context *context, const bv_conv_filters *f, const float *channel_scales,
                      const float *means, int8_t *codes, float *scales, float *bias) {
    bv_parallel_ranges(context, f->columns, bv_ceil_div(WEIGHTS_PER_TASK, f->taps * f->channels),
                       round_columns,
                       &(rounding_job){f, channel_scales, means, codes, scales, bias});
}
