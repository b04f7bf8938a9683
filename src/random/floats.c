/* Uniform and normal draws. */
#include <math.h>

#include "random/draw.h"

static void finish_plan(bv_draw_plan *plan, bv_variate_map map, bv_draw_transform *transform) {
    const bv_type type = plan->params.type;
    plan->map = map;
    plan->params.scale = bv_working_bits(type, map.scale);
    plan->params.shift = bv_working_bits(type, map.shift);
    plan->params.end = bv_working_bits(type, map.end);
    plan->transform = transform;
    bv_map_draw(plan, bv_usual_mapping(type == BV_F64));
}

static void make_uniform(const bv_draw_job *job, uint32_t *words, int64_t count,
                         const int64_t *at) {
    const bv_draw_plan *plan = job->plan;
    const bv_type type = plan->params.type;
    void *out = bv_draw_arrays_from(job, *at).out;
    if (type == BV_F64) {
        plan->transforms->uniform_double(words, count, &plan->map, out);
    } else if (type == BV_F32) {
        plan->philox->uniform(words, count, &plan->map, out);
    } else {
        _Alignas(BV_CACHE_LINE) float values[BV_PHILOX_BATCH];
        plan->philox->uniform(words, count, &plan->map, values);
        plan->copies->narrow(type, values, count, out);
        plan->transforms->wrap_halves(out, count, bv_half_bits(type, (float)plan->map.end),
                                      bv_half_bits(type, (float)plan->map.shift));
    }
}

bevel_status bv_plan_uniform(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                             double low, double high, bv_draw_plan *plan) {
    BV_TRY(bv_begin_draw_plan(context, draw, out, BV_DRAW_UNIFORM, plan));
    bv_variate_map map = {.shift = bv_round_to_float_type(out->type, low),
                          .end = bv_round_to_float_type(out->type, high)};
    map.scale = bv_round_to_float_type(out->type, map.end - map.shift);
    if (!(low <= high))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the range from low %g to high %g is empty", low,
                       high);
    if (!isfinite(map.scale))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "low %g, high %g or their difference is too large for the output's type",
                       low, high);
    finish_plan(plan, map, make_uniform);
    return BEVEL_OK;
}

bevel_status bevel_random_uniform(bevel_context *context, const bevel_draw *draw, double low,
                                  double high, const bevel_tensor *out, bevel_drawn *drawn) {
    bv_view view;
    bv_draw_plan plan;
    BV_CALL(context);
    BV_TRY(bv_view_draw_output(context, out, BV_FLOATS, &view));
    BV_TRY(bv_plan_uniform(context, draw, &view, low, high, &plan));
    return bv_finish_draw(context, &plan, &view, NULL, (bv_draw_arrays){0}, drawn);
}

/* Box-Muller gives a row of sines and a row of cosines. */
static void make_normal(const bv_draw_job *job, uint32_t *words, int64_t count, const int64_t *at) {
    const bv_draw_plan *plan = job->plan;
    const bv_type type = plan->params.type;
    _Alignas(BV_CACHE_LINE) union {
        float floats[BV_PHILOX_BATCH];
        double doubles[BV_PHILOX_BATCH];
    } spare[2];
    void *pair[] = {&spare[0], &spare[1]};
    for (int i = 0; i < 2 && !(type & BV_HALVES); i++)
        if (at[i] >= 0)
            pair[i] = bv_draw_arrays_from(job, at[i]).out;
    if (type == BV_F64)
        plan->transforms->normal_double(words, count, &plan->map, pair[0], pair[1]);
    else
        plan->philox->box_muller(words, count, &plan->map, pair[0], pair[1]);
    for (int i = 0; i < 2 && type & BV_HALVES; i++)
        if (at[i] >= 0)
            plan->copies->narrow(type, pair[i], count, (void *)bv_draw_arrays_from(job, at[i]).out);
}

bevel_status bv_plan_normal(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                            double mean, double deviation, bv_draw_plan *plan) {
    BV_TRY(bv_begin_draw_plan(context, draw, out, BV_DRAW_NORMAL, plan));
    if (!(deviation >= 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the standard deviation is %g, expected 0 or more", deviation);
    finish_plan(plan, (bv_variate_map){.scale = deviation, .shift = mean}, make_normal);
    return BEVEL_OK;
}

bevel_status bevel_random_normal(bevel_context *context, const bevel_draw *draw, double mean,
                                 double deviation, const bevel_tensor *out, bevel_drawn *drawn) {
    bv_view view;
    bv_draw_plan plan;
    BV_CALL(context);
    BV_TRY(bv_view_draw_output(context, out, BV_FLOATS, &view));
    BV_TRY(bv_plan_normal(context, draw, &view, mean, deviation, &plan));
    return bv_finish_draw(context, &plan, &view, NULL, (bv_draw_arrays){0}, drawn);
}
