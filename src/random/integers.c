#include <math.h>

#include "random/draw.h"

/* From this many values on, one word's remainder would favour the low ones too much. */
#define NARROW_RANGE (UINT64_C(1) << 28)

static void make_integers(const bv_draw_job *job, uint32_t *words, int64_t count,
                          const int64_t *at) {
    const bv_draw_plan *plan = job->plan;
    const bv_transform_kernels *transforms = plan->transforms;
    const bv_type type = plan->params.type;
    const bv_integer_range range = {(int64_t)plan->params.lowest, plan->params.span};
    _Alignas(BV_CACHE_LINE) int64_t values[BV_PHILOX_BATCH];
    _Alignas(BV_CACHE_LINE) float floats[BV_PHILOX_BATCH];
    void *out = bv_draw_arrays_from(job, *at).out;
    (plan->mapping.values == 4 ? transforms->narrow_integers : transforms->wide_integers)(
        words, count, range, type == BV_I64 ? out : values);
    if (type & BV_HALVES) {
        transforms->convert_integers(values, count, BV_F32, floats);
        plan->copies->narrow(type, floats, count, out);
    } else if (type != BV_I64) {
        transforms->convert_integers(values, count, type, out);
    }
}

/* Wider than the bounds, so that arithmetic at their ends is exact. */
typedef __int128_t wide;

static wide least_of(bv_type type) {
    if (type & BV_FLOATS)
        return type == BV_F16 ? -65504 : INT64_MIN;
    return type & BV_INTEGERS & ~BV_U8 ? -((wide)1 << (8 * bv_type_size(type) - 1)) : 0;
}

static wide most_of(bv_type type) {
    if (type & BV_FLOATS)
        return type == BV_F16 ? 65504 : INT64_MAX;
    return type == BV_BOOL ? 1 : least_of(type) + ((wide)1 << 8 * bv_type_size(type)) - 1;
}

static wide rounded(bv_type type, int64_t x) {
    return (wide)bv_round_to_float_type(type, type == BV_F64 ? (double)x : (float)x);
}

/* Between the floats around `x`, which is too large for all its neighbours to be floats. */
static wide spacing_at(bv_type type, int64_t x) {
    const int digits = type == BV_F64 ? 53 : type == BV_F32 ? 24 : type == BV_F16 ? 11 : 8;
    return (wide)1 << (64 - __builtin_clzll(x < 0 ? -(uint64_t)x : (uint64_t)x) - digits);
}

/* torch's rule. It looks at the integer after the lowest, and leaves the range of 2^64 alone. */
static void tighten(bv_type type, wide *lowest, wide *highest) {
    if (*lowest == INT64_MIN && *highest == INT64_MAX)
        return;
    const int64_t second = (int64_t)(*lowest + (*lowest < INT64_MAX)), last = (int64_t)*highest;
    if (rounded(type, second) < *lowest)
        *lowest = rounded(type, second) + spacing_at(type, second);
    if (rounded(type, last) > last)
        *highest = rounded(type, last) - spacing_at(type, last) - 1;
}

bevel_status bv_plan_integers(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                              int64_t lowest, int64_t highest, bv_draw_plan *plan) {
    BV_TRY(bv_begin_draw_plan(context, draw, out, BV_DRAW_INTEGERS, plan));
    const bv_type type = out->type;
    wide first = lowest, last = highest;
    const char *fault = first > last ? "is empty"
                        : first < least_of(type) || last > most_of(type)
                            ? "does not fit the output's type"
                            : NULL;
    if (!fault && type & BV_FLOATS) {
        tighten(type, &first, &last);
        fault = first > last ? "is empty in the output's type" : NULL;
    }
    if (fault)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the range from %" PRId64 " up to and including %" PRId64 " %s", lowest,
                       highest, fault);
    plan->params.lowest = (uint64_t)first;
    plan->params.span = (uint64_t)(last - first);
    plan->params.reciprocal = bv_wide_reciprocal(plan->params.span + 1);
    plan->transform = make_integers;
    bv_map_draw(plan, bv_usual_mapping(plan->params.span >= NARROW_RANGE - 1));
    return BEVEL_OK;
}

bevel_status bevel_random_integers(bevel_context *context, const bevel_draw *draw, int64_t lowest,
                                   int64_t highest, const bevel_tensor *out, bevel_drawn *drawn) {
    bv_view view;
    bv_draw_plan plan;
    BV_CALL(context);
    BV_TRY(bv_view_draw_output(context, out, BV_ANY, &view));
    BV_TRY(bv_plan_integers(context, draw, &view, lowest, highest, &plan));
    return bv_finish_draw(context, &plan, &view, NULL, (bv_draw_arrays){0}, drawn);
}
