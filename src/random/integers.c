#include <math.h>

#include "random/fill.h"

/* From this many values on, one word's remainder would favour the low ones too much. */
#define NARROW_RANGE (UINT64_C(1) << 28)

typedef struct integer_fill {
    bv_fill fill;
    bv_integer_range range;
} integer_fill;

static void visit_integers(const void *argument, const bv_draw_tile *tile) {
    const integer_fill *job = argument;
    const bv_transform_kernels *transforms = job->fill.draw.transforms;
    const bv_type type = job->fill.view.type;
    _Alignas(BV_CACHE_LINE) int64_t values[BV_PHILOX_BATCH];
    _Alignas(BV_CACHE_LINE) float floats[BV_PHILOX_BATCH];
    for (int row = 0; row < tile->rows; row++) {
        if (tile->at[row] < 0)
            continue;
        void *out = bv_fill_at(&job->fill, tile->at[row]);
        (tile->rows == 4 ? transforms->narrow_integers : transforms->wide_integers)(
            tile->words[row], tile->count, job->range, type == BV_I64 ? out : values);
        if (type & BV_HALVES) {
            transforms->convert_integers(values, tile->count, BV_F32, floats);
            job->fill.draw.copies->narrow(type, floats, tile->count, out);
        } else if (type != BV_I64) {
            transforms->convert_integers(values, tile->count, type, out);
        }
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
    return (wide)bv_round_to(type, type == BV_F64 ? (double)x : (float)x);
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

bevel_status bevel_random_integers(bevel_context *context, const bevel_draw *draw, int64_t lowest,
                                   int64_t highest, const bevel_tensor *out, bevel_drawn *drawn) {
    integer_fill job;
    BV_CALL(context);
    BV_TRY(bv_begin_fill(context, draw, out, BV_ANY, &job.fill));
    const bv_type type = job.fill.view.type;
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
    job.range = (bv_integer_range){(int64_t)first, (uint64_t)(last - first)};
    bv_draw_params params = {BV_DRAW_INTEGERS, .lowest = job.range.lowest, .span = job.range.span};
    return bv_finish_fill(context, &job.fill,
                          bv_spread_mapping(job.range.span >= NARROW_RANGE - 1, type),
                          visit_integers, &params, drawn);
}
