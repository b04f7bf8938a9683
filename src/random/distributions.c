/* Uniform, normal and Bernoulli draws. */
#include <math.h>

#include "random/fill.h"

typedef struct affine_fill {
    bv_fill fill;
    bv_variate_map map;
} affine_fill;

static bevel_status finish_affine(bevel_context *context, affine_fill *job, int distribution,
                                  void (*visit)(const void *job, const bv_draw_tile *tile),
                                  bevel_drawn *drawn) {
    const bv_type type = job->fill.view.type;
    bv_draw_params params = {distribution, .scale = bv_working_bits(type, job->map.scale),
                             .shift = bv_working_bits(type, job->map.shift),
                             .end = bv_working_bits(type, job->map.end)};
    return bv_finish_fill(context, &job->fill, bv_spread_mapping(type == BV_F64, type), visit,
                          &params, drawn);
}

static void visit_uniform(const void *argument, const bv_draw_tile *tile) {
    const affine_fill *job = argument;
    const bv_transform_kernels *transforms = job->fill.draw.transforms;
    const bv_type type = job->fill.view.type;
    for (int row = 0; row < tile->rows; row++) {
        if (tile->at[row] < 0)
            continue;
        void *out = bv_fill_at(&job->fill, tile->at[row]);
        if (type == BV_F64) {
            transforms->uniform_double(tile->words[row], tile->count, &job->map, out);
        } else if (type == BV_F32) {
            job->fill.draw.philox->uniform(tile->words[row], tile->count, &job->map, out);
        } else {
            _Alignas(BV_CACHE_LINE) float values[BV_PHILOX_BATCH];
            job->fill.draw.philox->uniform(tile->words[row], tile->count, &job->map, values);
            job->fill.draw.copies->narrow(type, values, tile->count, out);
            transforms->wrap_halves(out, tile->count, bv_to_half(type, (float)job->map.end),
                                    bv_to_half(type, (float)job->map.shift));
        }
    }
}

bevel_status bevel_random_uniform(bevel_context *context, const bevel_draw *draw, double low,
                                  double high, const bevel_tensor *out, bevel_drawn *drawn) {
    affine_fill job;
    BV_CALL(context);
    BV_TRY(bv_begin_fill(context, draw, out, BV_FLOATS, &job.fill));
    const bv_type type = job.fill.view.type;
    job.map.shift = bv_round_to(type, low);
    job.map.end = bv_round_to(type, high);
    job.map.scale = bv_round_to(type, job.map.end - job.map.shift);
    if (!(low <= high))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the range from low %g to high %g is empty", low,
                       high);
    if (!isfinite(job.map.scale))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "low %g, high %g or their difference is too large for the output's type",
                       low, high);
    return finish_affine(context, &job, BV_DRAW_UNIFORM, visit_uniform, drawn);
}

/* Rows come in pairs, of sines and of cosines. */
static void visit_normal(const void *argument, const bv_draw_tile *tile) {
    const affine_fill *job = argument;
    const bv_draw *draw = &job->fill.draw;
    const bv_type type = job->fill.view.type;
    _Alignas(BV_CACHE_LINE) union {
        float floats[BV_PHILOX_BATCH];
        double doubles[BV_PHILOX_BATCH];
    } spare[2];
    for (int row = 0; row < tile->rows; row += 2) {
        const int64_t *at = &tile->at[row];
        if (at[0] < 0 && at[1] < 0)
            continue;
        void *pair[2];
        for (int i = 0; i < 2; i++)
            pair[i] = at[i] < 0 || type & BV_HALVES ? &spare[i] : bv_fill_at(&job->fill, at[i]);
        if (type == BV_F64)
            draw->transforms->normal_double(tile->words[row], tile->count, &job->map, pair[0],
                                            pair[1]);
        else
            draw->philox->box_muller(tile->words[row], tile->count, &job->map, pair[0], pair[1]);
        for (int i = 0; i < 2 && type & BV_HALVES; i++)
            if (at[i] >= 0)
                draw->copies->narrow(type, pair[i], tile->count, bv_fill_at(&job->fill, at[i]));
    }
}

bevel_status bevel_random_normal(bevel_context *context, const bevel_draw *draw, double mean,
                                 double deviation, const bevel_tensor *out, bevel_drawn *drawn) {
    affine_fill job;
    BV_CALL(context);
    BV_TRY(bv_begin_fill(context, draw, out, BV_FLOATS, &job.fill));
    if (!(deviation >= 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the standard deviation is %g, expected 0 or more", deviation);
    job.map = (bv_variate_map){.scale = deviation, .shift = mean};
    return finish_affine(context, &job, BV_DRAW_NORMAL, visit_normal, drawn);
}

typedef struct bernoulli_fill {
    bv_fill fill;
    uint32_t threshold;
    double p;
    const char *each; /* or NULL */
    bv_type each_type;
} bernoulli_fill;

static uint64_t bits_of_one(bv_type type) {
    return type == BV_F64     ? UINT64_C(0x3ff) << 52
           : type == BV_F32   ? bv_float_bits(1)
           : type & BV_HALVES ? bv_to_half(type, 1)
                              : 1;
}

static void visit_bernoulli(const void *argument, const bv_draw_tile *tile) {
    const bernoulli_fill *job = argument;
    const bv_transform_kernels *transforms = job->fill.draw.transforms;
    const bv_type type = job->fill.view.type;
    for (int row = 0; row < tile->rows; row++) {
        const int64_t at = tile->at[row];
        if (at < 0)
            continue;
        if (job->each)
            transforms->try_each(tile->words[row], tile->count, job->each_type,
                                 job->each + at * bv_type_size(job->each_type));
        else if (type == BV_F64)
            transforms->try_double(tile->words[row], tile->count, job->p);
        transforms->mark_below(tile->words[row], tile->count, job->threshold, bv_type_size(type),
                               bits_of_one(type), bv_fill_at(&job->fill, at));
    }
}

bevel_status bevel_random_bernoulli(bevel_context *context, const bevel_draw *draw, double p,
                                    const bevel_tensor *out, bevel_drawn *drawn) {
    bernoulli_fill job = {.p = p};
    BV_CALL(context);
    BV_TRY(bv_begin_fill(context, draw, out, BV_ANY, &job.fill));
    BV_TRY(bv_check_probability(context, p));
    const bv_type type = job.fill.view.type;
    job.threshold = type == BV_F64 ? 1 : bv_words_below((float)p);
    bv_draw_params params = {BV_DRAW_BERNOULLI, .threshold = job.threshold,
                             .p = bv_working_bits(type, p), .one = bits_of_one(type)};
    return bv_finish_fill(context, &job.fill, bv_spread_mapping(type == BV_F64, type),
                          visit_bernoulli, &params, drawn);
}

enum { CHECKED_PER_TASK = 1 << 16 };

typedef struct probability_check {
    const bernoulli_fill *job;
    atomic_bool failed;
} probability_check;

static void check_range(int64_t begin, int64_t end, void *argument) {
    probability_check *check = argument;
    const bernoulli_fill *job = check->job;
    if (!job->fill.draw.transforms->are_probabilities(
            job->each_type, job->each + begin * bv_type_size(job->each_type), end - begin))
        check->failed = true;
}

static bevel_status check_probabilities(bevel_context *context, const bernoulli_fill *job) {
    probability_check check = {job, false};
    bv_parallel_ranges(context, job->fill.view.count, CHECKED_PER_TASK, check_range, &check);
    for (int64_t i = 0; check.failed && i < job->fill.view.count; i++) {
        const double p = job->each_type == BV_F32 ? ((const float *)job->each)[i]
                                                  : ((const double *)job->each)[i];
        if (!(p >= 0 && p <= 1))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "element %" PRId64 " of p is %.9g, expected 0 to 1",
                           job->fill.draw.given.start + i, p);
    }
    return BEVEL_OK;
}

bevel_status bevel_random_bernoulli_each(bevel_context *context, const bevel_draw *draw,
                                         const bevel_tensor *p, const bevel_tensor *out,
                                         bevel_drawn *drawn) {
    bernoulli_fill job = {.threshold = 1};
    BV_CALL(context);
    BV_TRY(bv_begin_fill(context, draw, out, BV_ANY, &job.fill));
    const bv_view *view = &job.fill.view;
    bv_view each;
    BV_TRY(bv_view_of(context, p, "p", BV_FLOATS, &each));
    BV_TRY(bv_expect_shape(context, &each, view->ndim, view->shape, "that of out"));
    job.each_type = each.type == BV_F64 && view->type == BV_F64 ? BV_F64 : BV_F32;
    BV_TRY(bv_read(context, &each, job.each_type, &job.each));
    if (!bv_on_gpu(context)) /* whose kernel checks them */
        BV_TRY(check_probabilities(context, &job));
    job.fill.input = (struct bv_array){job.each, bv_type_size(job.each_type)};
    const bv_mapping mapping = {.values = 4, .width = 4, .one_step = true};
    bv_draw_params params = {BV_DRAW_BERNOULLI, .input_type = job.each_type,
                             .one = bits_of_one(view->type)};
    return bv_finish_fill(context, &job.fill, mapping, visit_bernoulli, &params, drawn);
}
