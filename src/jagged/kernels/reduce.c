/* Reductions on the vector layer. Lanes count from a segment's own start, so that its result does
 * not depend on where it lies. */
#include <math.h>

#include "core/element.h"
#include "jagged/kernels/reduce.h"
#include "simd/simd.h"

enum { LANES = V_BYTES / sizeof(element), BITS = 8 * sizeof(element) };

/* How far ahead to prefetch, for values that may be in L2 and for those that cannot. */
enum { NEAR_BYTES = 1024, FAR_BYTES = 8192, CACHED_BYTES = 512 << 10 };

typedef element vec __attribute__((vector_size(sizeof(vf32))));
typedef element_bits vbits __attribute__((vector_size(sizeof(vf32))));

/* A block of integers that are each within this of 0 cannot overflow. */
static const element_bits safe_magnitude = (element_bits)1
                                           << (BITS - BV_LONGEST_REDUCTION_BITS - 2);

typedef struct reducer {
    bevel_reduction reduction; /* a constant after inlining; a mean is a sum here */
    const element *end;        /* of the values */
    int64_t ahead;             /* in bytes */
    vbits magnitudes;          /* of the integers summed, ORed */
} reducer;

BV_INLINE vec choose(vbits mask, vec yes, vec no) {
    return (vec)((mask & (vbits)yes) | (~mask & (vbits)no));
}

BV_INLINE vec identity(bevel_reduction reduction) {
#if BV_ELEMENT_IS_FLOAT
    const element highest = INFINITY, lowest = -INFINITY;
#else
    const element highest = (element_bits)-1 / 2, lowest = -highest - 1;
#endif
    return (vec){0} + (reduction == BEVEL_REDUCE_MIN   ? highest
                       : reduction == BEVEL_REDUCE_MAX ? lowest
                                                       : 0);
}

BV_INLINE vec combine(bevel_reduction reduction, vec a, vec b) {
    if (reduction == BEVEL_REDUCE_SUM)
        return BV_ELEMENT_IS_FLOAT ? a + b : (vec)((vbits)a + (vbits)b);
    const vec same = a;
    const vbits is_nan = (vbits)(a != same);
    return choose((vbits)(reduction == BEVEL_REDUCE_MIN ? a < b : a > b) | is_nan, a, b);
}

BV_INLINE vec noted(reducer *r, vec x) {
    if (!BV_ELEMENT_IS_FLOAT && r->reduction == BEVEL_REDUCE_SUM)
        r->magnitudes |= (vbits)x + safe_magnitude;
    return x;
}

/* An integer has two uses, and the compiler would load it for each. */
BV_INLINE vec load(reducer *r, const element *x) {
    typedef vec unaligned __attribute__((aligned(1), may_alias));
    return noted(r, BV_ELEMENT_IS_FLOAT ? (vec)vu8_load(x)
                                        : (vec)(vbits) * (const volatile unaligned *)x);
}

BV_INLINE vec keep_first(reducer *r, vec x, int64_t count) {
    return noted(r,
                 (vec)vi32_keep_first((vi32)x, count * (BITS / 32), (vi32)identity(r->reduction)));
}

/* A full-width load and a mask, unless that would pass the end of the values. */
BV_INLINE vec load_first(reducer *r, const element *x, int64_t count) {
    return keep_first(r, (vec)vu8_load_part(x, (const char *)r->end - (const char *)x), count);
}

BV_INLINE void prefetch_vectors(const reducer *r, const element *x) {
    const uintptr_t ahead = (uintptr_t)x + r->ahead; /* a number, as it may be past the end */
    BV_UNROLL
    for (int at = 0; at < 4 * V_BYTES; at += BV_CACHE_LINE)
        __builtin_prefetch((const void *)(ahead + at)); // NOLINT(performance-no-int-to-ptr)
}

/* For a segment of more than LANES values. Software prefetch keeps memory busy across the
 * branch misprediction at each segment's end. */
BV_INLINE vec reduce_long(reducer *r, const element *x, int64_t length) {
    vec parts[4] = {identity(r->reduction), identity(r->reduction), identity(r->reduction),
                    identity(r->reduction)};
    int64_t at = 0;
    for (; at + 4 * LANES <= length; at += 4 * LANES) {
        prefetch_vectors(r, x + at);
        BV_UNROLL
        for (int v = 0; v < 4; v++)
            parts[v] = combine(r->reduction, parts[v], load(r, x + at + v * LANES));
    }
    prefetch_vectors(r, x + at);
    BV_UNROLL
    for (int v = 0; v < 4; v++) { /* masked, to spare a branch */
        const int64_t from = bv_min(at + v * LANES, length);
        parts[v] =
            combine(r->reduction, parts[v], load_first(r, x + from, bv_min(length - from, LANES)));
    }
    return combine(r->reduction, combine(r->reduction, parts[0], parts[1]),
                   combine(r->reduction, parts[2], parts[3]));
}

/* The same bits, for a segment of two vectors, which may both be loaded whole. */
BV_INLINE vec reduce_two(reducer *r, const element *x, int64_t length) {
    return combine(r->reduction, combine(r->reduction, identity(r->reduction), load(r, x)),
                   keep_first(r, (vec)vu8_load(x + LANES), length - LANES));
}

/* Lane i gets the reduction of the lanes of rows[i], as a tree of neighbours. Each level joins two
 * vectors into one, and the new vectors queue up behind the leaves. */
BV_INLINE vec reduce_across(bevel_reduction reduction, const vec rows[LANES]) {
    vec nodes[2 * LANES - 1];
    memcpy(nodes, rows, LANES * sizeof(vec));
    BV_UNROLL
    for (int i = 0; i < LANES - 1; i++) {
        const bool is_within_128_bits = i < LANES - V_BYTES / 16;
        vu8 even, odd;
        vu8_deal((vu8)nodes[2 * i], (vu8)nodes[2 * i + 1], is_within_128_bits ? BITS / 8 : 16,
                 &even, &odd);
        nodes[LANES + i] = combine(reduction, (vec)even, (vec)odd);
    }
    return nodes[2 * LANES - 2];
}

/* Of LANES segments, of which the first `count` are there. */
BV_INLINE vec reduce_group(reducer *r, const element *x, const int64_t *bounds, int64_t count) {
    vec rows[LANES];
    for (int64_t i = 0; i < LANES; i++) {
        const int64_t begin = bounds[bv_min(i, count)],
                      length = bounds[bv_min(i + 1, count)] - begin;
        rows[i] =
            length <= LANES ? load_first(r, x + begin, length) : reduce_long(r, x + begin, length);
    }
    return reduce_across(r->reduction, rows);
}

/* The same, for whole groups away from the end of the values. It takes every segment for a short
 * one, without a branch on its length, and then redoes those that are not. */
BV_INLINE vec reduce_mostly_short(reducer *r, const element *x, const int64_t *bounds,
                                  unsigned long_ones) {
    vec rows[LANES];
    prefetch_vectors(r, x + bounds[0]);
    BV_UNROLL
    for (int i = 0; i < LANES; i++)
        rows[i] = keep_first(r, (vec)vu8_load(x + bounds[i]),
                             (bounds[i + 1] - bounds[i]) & (2 * LANES - 1));
    if (long_ones == 0)
        return reduce_across(r->reduction, rows);
    vec mended[LANES];
    memcpy(mended, rows, sizeof rows);
    for (; long_ones != 0; long_ones &= long_ones - 1) {
        const int i = __builtin_ctz(long_ones);
        const int64_t length = bounds[i + 1] - bounds[i];
        mended[i] = length <= 2 * LANES ? reduce_two(r, x + bounds[i], length)
                                        : reduce_long(r, x + bounds[i], length);
    }
    return reduce_across(r->reduction, mended);
}

/* A bit for each of LANES segments that does not fit one vector. */
BV_INLINE unsigned find_long_ones(const int64_t *bounds) {
    typedef int64_t vbounds __attribute__((vector_size(sizeof(vf32))));
    unsigned bits = 0;
    BV_UNROLL
    for (int i = 0; i < LANES; i += V_BYTES / sizeof(int64_t))
        bits |= vf64_signs((vf64)(LANES - ((vbounds)vu8_load(bounds + i + 1) -
                                           (vbounds)vu8_load(bounds + i))))
                << i;
    return bits;
}

enum { MOST_RUNNING_SUMS = (16 << 10) / sizeof(element) };

/* Sums of integers may be taken in any order, and wrap. So those of short segments are differences
 * of running sums, at a cost that no pattern of lengths changes. */
BV_INLINE void subtract_running_sums(reducer *r, const element *x, const int64_t *bounds,
                                     int64_t count, element *out) {
    _Alignas(V_BYTES) element_bits room[LANES + MOST_RUNNING_SUMS];
    element_bits *const ends = room + LANES - 1;
    ends[0] = 0;
    const int64_t first = bounds[0], values = bounds[count] - first;
    element_bits magnitudes = 0;
    vu32 before = {0};
    int64_t at = 0;
    for (; BITS == 32 && at + LANES <= values; at += LANES) {
        const vu32 sums = vu32_running_sums((vu32)load(r, x + first + at));
        vu32_store(ends + 1 + at, before + sums);
        before += sums[LANES - 1];
    }
    for (element_bits end = before[0]; at < values; at++) {
        const element_bits value = x[first + at];
        magnitudes |= value + safe_magnitude;
        ends[1 + at] = end += value;
    }
    r->magnitudes |= magnitudes;
    for (int64_t i = 0; i < count; i++)
        out[i] = (element)(ends[bounds[i + 1] - first] - ends[bounds[i] - first]);
}

BV_INLINE void reduce_values(reducer *r, const element *x, const int64_t *bounds, int64_t count,
                             element *out) {
    const int64_t last_whole_load = r->end - x - LANES;
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t here = bv_min(LANES, count - i), values = bounds[i + here] - bounds[i];
        vec results = {0};
        if (here == LANES && values > 0 && values <= 2 * LANES * LANES &&
            bounds[i + LANES] <= last_whole_load)
            results = reduce_mostly_short(r, x, bounds + i, find_long_ones(bounds + i));
        else if (values > 0)
            results = reduce_group(r, x, bounds + i, here);
        vu8_store_part(out + i, (vu8)results, here * (int64_t)sizeof(element));
    }
}

/* `columns` is vectors * LANES, or less in a last single vector. */
BV_INLINE void reduce_columns(reducer *r, const element *x, int64_t width, int64_t length,
                              int vectors, int64_t columns, element *out) {
    vec totals[4];
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        totals[v] = identity(r->reduction);
    for (int64_t row = 0; row < length; row++, x += width) {
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            totals[v] =
                combine(r->reduction, totals[v],
                        columns < LANES ? load_first(r, x, columns) : load(r, x + v * LANES));
    }
    BV_UNROLL
    for (int v = 0; v < vectors; v++)
        vu8_store_part(out + v * LANES, (vu8)totals[v],
                       (columns - v * LANES) * (int64_t)sizeof(element));
}

BV_INLINE void reduce_rows(reducer *r, const element *x, int64_t width, int64_t length,
                           element *out) {
    int64_t c = 0;
    for (; c + 4 * LANES <= width; c += 4 * LANES)
        reduce_columns(r, x + c, width, length, 4, 4 * LANES, out + c);
    for (; c + LANES <= width; c += LANES)
        reduce_columns(r, x + c, width, length, 1, LANES, out + c);
    if (c < width)
        reduce_columns(r, x + c, width, length, 1, (width - c) % LANES, out + c);
}

BV_INLINE bool reduce_with(bevel_reduction reduction, bv_segment_values values,
                           const int64_t *bounds, int64_t count, element *out) {
    const element *x = values.data;
    BV_ASSERT(bounds[0] >= 0 && bounds[count] <= values.rows);
    const int64_t elements = values.rows * values.width;
    reducer r = {reduction, x + elements,
                 elements <= CACHED_BYTES / (BITS / 8) ? NEAR_BYTES : FAR_BYTES};
    if (!BV_ELEMENT_IS_FLOAT && reduction == BEVEL_REDUCE_SUM && values.width == 1 &&
        bounds[count] - bounds[0] <= bv_min(2 * LANES * count, MOST_RUNNING_SUMS))
        subtract_running_sums(&r, x, bounds, count, out);
    else if (values.width == 1)
        reduce_values(&r, x, bounds, count, out);
    else
        for (int64_t i = 0; i < count; i++)
            reduce_rows(&r, x + bounds[i] * values.width, values.width, bounds[i + 1] - bounds[i],
                        out + i * values.width);
    element_bits magnitudes = 0;
    for (int lane = 0; lane < LANES; lane++)
        magnitudes |= r.magnitudes[lane];
    return magnitudes < 2 * safe_magnitude;
}

/* Divides for a mean, and otherwise puts 0 where a minimum or maximum had nothing to take. */
BV_INLINE void finish(bool mean, int64_t width, const int64_t *bounds, int64_t count,
                      element *restrict out) {
    for (int64_t i = 0; i < count; i++) {
        const int32_t length = (int32_t)(bounds[i + 1] - bounds[i]);
        for (int64_t at = i * width; at < (i + 1) * width; at++)
            out[at] = mean ? out[at] / (element)(length + (length == 0)) : length ? out[at] : 0;
    }
}

static bool reduce(bevel_reduction reduction, bv_segment_values values, const int64_t *bounds,
                   int64_t count, void *out) {
    const bool exact =
        reduction == BEVEL_REDUCE_MIN   ? reduce_with(BEVEL_REDUCE_MIN, values, bounds, count, out)
        : reduction == BEVEL_REDUCE_MAX ? reduce_with(BEVEL_REDUCE_MAX, values, bounds, count, out)
                                        : reduce_with(BEVEL_REDUCE_SUM, values, bounds, count, out);
    if (reduction != BEVEL_REDUCE_SUM && values.width == 1)
        finish(reduction == BEVEL_REDUCE_MEAN, 1, bounds, count, out);
    else if (reduction != BEVEL_REDUCE_SUM)
        finish(reduction == BEVEL_REDUCE_MEAN, values.width, bounds, count, out);
    return exact;
}

#if BV_ELEMENT_IS_FLOAT
#include "jagged/kernels/softmax.h"

/* For x <= 0, within two roundings. Cody-Waite range reduction, then a Taylor
 * polynomial. Results below the normal range are 0. */
BV_INLINE vf32 exp_of_negative(vf32 x) {
    const vi32 power = vf32_round(vf32_max(x, vf32_splat(-87.3F)) * 1.442695041F);
    const vf32 whole = vf32_from_i32(power);
    const vf32 rest =
        vf32_fma(whole, vf32_splat(2.12194440e-4F), vf32_fma(whole, vf32_splat(-0.693359375F), x));
    static const float inverse_factorials[] = {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6,
                                               1.F / 2,   1,         1};
    vf32 sum = vf32_splat(1.F / 5040);
    BV_UNROLL
    for (int i = 0; i < BV_COUNT(inverse_factorials); i++)
        sum = vf32_fma(sum, rest, vf32_splat(inverse_factorials[i]));
    return (vf32)((vi32)(sum * (vf32)((power + 127) << 23)) & ~(x < -87.3F));
}

static void exponentiate(bv_segment_values values, const int64_t *bounds, int64_t count,
                         const void *of_segments, void *out) {
    element *x = out;
    apply_per_segment(values.data, values.width, bounds, count, of_segments, false, x);
    const int64_t end = bounds[count] * values.width;
    for (int64_t at = bounds[0] * values.width; at < end; at += BITS == 32 ? LANES : 1)
        if (BITS == 32)
            vf32_store_part(x + at, exp_of_negative(vf32_load_part(x + at, end - at)), end - at);
        else
            x[at] = (element)exp((double)x[at]);
}

const bv_segment_reduce_kernels BV_TIERED(BV_TYPED(bv_segment_reduce_kernels)) = {
    reduce, exponentiate, divide};
#else
const bv_segment_reduce_kernels BV_TIERED(BV_TYPED(bv_segment_reduce_kernels)) = {.reduce = reduce};
#endif
