/* The scalar tier compiles this with one lane. */
#include "quantized/kernels/rotate.h"

#include "simd/lanes.h"
#ifdef BV_HAS_VECTORS
#include "simd/codes.h"
#endif

enum {
    GROUP = BV_BOUNDED_GROUP,
    VECTORS = GROUP / V_LANES,
    HALF = VECTORS / 2,
    LANE_STAGES = __builtin_ctz(V_LANES),
    /* The groups that take each step together, since one alone would wait on its own latency. */
    SPAN = VECTORS < 8 ? 8 / VECTORS : 1,
};

/* The stages of 2 between `count` vectors. */
BV_INLINE void butterflies(vf32 *v, int count) {
    BV_UNROLL
    for (int stride = 1; stride < count; stride *= 2) {
        V_EACH(i, count) {
            if (i & stride)
                continue;
            const vf32 a = v[i], b = v[i + stride];
            v[i] = a + b;
            v[i + stride] = a - b;
        }
    }
}

/* The stages within so many groups. A product with 1 or -1 is exact, so lanes round as vectors do.
 */
BV_INLINE void mix_within(vf32 *v, int groups, float *z) {
    static const float signs[4][16] = {{1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
                                       {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
                                       {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
                                       {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
    const int count = groups * VECTORS;
    BV_UNROLL
    for (int stage = 0; stage < LANE_STAGES; stage++) {
        V_EACH(i, count)
        v[i] = vf32_fma(v[i], vf32_load(signs[stage]), vf32_swap_lanes(v[i], 1 << stage));
    }
    butterflies(v, count);
    V_EACH(i, count) vf32_store(z + i * V_LANES, v[i]);
}

/* The stages of 2 among `even` elements, and then one of `odd`. Returns the next stride. */
BV_INLINE int64_t mix_across(float *z, int64_t depth, int64_t stride, int even, int odd) {
    const int radix = even * odd;
    for (float *block = z; block < z + depth; block += radix * stride)
        for (float *at = block; at < block + stride; at += V_LANES) {
            vf32 v[12];
            V_EACH(i, radix) v[i] = vf32_load(at + i * stride);
            V_EACH(j, odd) butterflies(v + j * even, even);
            V_EACH(i, even) {
                if (odd == 1)
                    continue;
                vf32 sum = v[i];
                V_EACH(j, odd - 1) sum += v[i + (j + 1) * even];
                V_EACH(j, odd)
                v[i + j * even] = vf32_fma(sum, vf32_splat(-2.F / (float)odd), v[i + j * even]);
            }
            V_EACH(i, radix) vf32_store(at + i * stride, v[i]);
        }
    return stride * radix;
}

/* The stages from that stride on, in few passes. */
static void mix_from(float *z, int64_t depth, int64_t stride) {
    uint32_t left = (uint32_t)depth / (uint32_t)stride;
    for (; left % 8 == 0; left /= 8)
        stride = mix_across(z, depth, stride, 8, 1);
    for (; left % 12 == 0; left /= 12)
        stride = mix_across(z, depth, stride, 4, 3);
    for (; left % 4 == 0; left /= 4)
        stride = mix_across(z, depth, stride, 4, 1);
    for (; left % 6 == 0; left /= 6)
        stride = mix_across(z, depth, stride, 2, 3);
    for (; left % 2 == 0; left /= 2)
        stride = mix_across(z, depth, stride, 2, 1);
    for (; left % 3 == 0; left /= 3)
        stride = mix_across(z, depth, stride, 1, 3);
    for (; left % 5 == 0; left /= 5)
        stride = mix_across(z, depth, stride, 1, 5);
    for (; left % 7 == 0; left /= 7)
        stride = mix_across(z, depth, stride, 1, 7);
}

/* Each of 16 elements gets the sum of itself and the one at its index ^ stride. */
BV_INLINE void add_partners(vf32 v[HALF], int stride) {
    vf32 sums[HALF];
    V_EACH(i, HALF)
    sums[i] = v[i] + (stride < V_LANES ? vf32_swap_lanes(v[i], stride) : v[i ^ stride / V_LANES]);
    V_EACH(i, HALF) v[i] = sums[i];
}

BV_INLINE void measure_groups(const float *z, int groups, bool with_norms, vf32 *peaks,
                              vf32 *norms) {
    vf32 squares[SPAN][HALF];
    V_EACH(g, groups) {
        V_EACH(i, HALF) {
            const vf32 a = vf32_load(z + g * GROUP + i * V_LANES),
                       b = vf32_load(z + g * GROUP + (HALF + i) * V_LANES);
            *peaks = vf32_larger_magnitude(*peaks, vf32_larger_magnitude(vf32_abs(a), vf32_abs(b)));
            squares[g][i] = vf32_fma(b, b, a * a);
        }
    }
    if (!with_norms)
        return;
    V_EACH(g, groups) add_partners(squares[g], 8);
    V_EACH(g, groups) add_partners(squares[g], 4);
    V_EACH(g, groups) add_partners(squares[g], 1);
    V_EACH(g, groups) {
        *norms = vf32_larger_magnitude(*norms, squares[g][0]);
        if (V_LANES == 1)
            *norms = vf32_larger_magnitude(*norms, squares[g][2 / V_LANES]);
    }
}

BV_INLINE bv_rotated_extent measure(const float *z, int64_t depth, bool with_norms) {
    vf32 peaks = {0}, norms = {0};
    int64_t k = 0;
    for (; SPAN > 1 && k + SPAN * GROUP <= depth; k += SPAN * GROUP)
        measure_groups(z + k, SPAN, with_norms, &peaks, &norms);
    for (; k < depth; k += GROUP)
        measure_groups(z + k, 1, with_norms, &peaks, &norms);
    const float peak = vf32_largest_magnitude(peaks);
    const bool squares_fit = with_norms && peak > 0x1p-50F && peak < 0x1p50F;
    return (bv_rotated_extent){peak, squares_fit ? sqrtf(vf32_largest_magnitude(norms)) : 4 * peak};
}

/* `count` features from `k` on. The dot product has 32 lanes on every tier. */
BV_INLINE void enter_groups(bv_rotation r, const float *x, int64_t k, int groups, int64_t count,
                            float *z, vf32 offsets[VECTORS]) {
    vf32 v[SPAN * VECTORS] = {0};
    V_EACH(i, groups * VECTORS) {
        const int64_t at = k + i * V_LANES, left = count - i * V_LANES;
        if (left <= 0)
            continue;
        const vf32 given = vf32_load_part(x + at, left);
        v[i] = vf32_fma(given, vf32_load_part(r.factors + at, left),
                        vf32_load_part(r.shifts + at, left));
        if (r.means)
            offsets[i % VECTORS] =
                vf32_fma(given, vf32_load_part(r.means + at, left), offsets[i % VECTORS]);
    }
    mix_within(v, groups, z + k);
}

static bv_rotated_extent rotate(const bv_rotation *rotation, const float *x, float *z) {
    const bv_rotation r = *rotation;
    const int64_t depth = bv_rotated_depth(r.features);
    const bool has_spans = SPAN > 1 && r.features % (SPAN * GROUP) == 0;
    vf32 offsets[VECTORS] = {0};
    int64_t k = 0;
    for (; has_spans && !r.means && k < depth; k += SPAN * GROUP) /* without the test */
        enter_groups(r, x, k, SPAN, SPAN * GROUP, z, offsets);
    for (; has_spans && k < depth; k += SPAN * GROUP)
        enter_groups(r, x, k, SPAN, SPAN * GROUP, z, offsets);
    for (; k + GROUP <= r.features; k += GROUP)
        enter_groups(r, x, k, 1, GROUP, z, offsets);
    if (k < r.features)
        enter_groups(r, x, k, 1, r.features - k, z, offsets);
    mix_from(z, depth, has_spans ? SPAN * GROUP : GROUP);
    bv_rotated_extent extent = measure(z, depth, !r.is_precise);
    if (!r.means)
        return extent;
    V_EACH(i, HALF) offsets[i] += offsets[HALF + i];
    BV_UNROLL
    for (int stride = 8; stride > 0; stride /= 2)
        add_partners(offsets, stride);
    extent.offset = offsets[0][0] + 0.F; /* without the sign that padding may change */
    return extent;
}

static void round_row(const float *z, int64_t depth, float factor, uint8_t flip, uint8_t *codes) {
#ifdef BV_HAS_VECTORS
    for (int64_t k = 0; k < depth; k += V_BYTES) {
        vf32 steps[4];
        V_EACH(i, 4) steps[i] = vf32_load(z + k + i * V_LANES) * factor;
        vu8_store(codes + k, vu8_unspread_32(vu8_round_pack(steps, 128)) ^ flip);
    }
#else
    for (int64_t k = 0; k < depth; k++) /* adding 1.5 * 2^23 leaves the integer in the low bits */
        codes[k] = (uint8_t)((((vu32)vf32_splat(z[k] * factor + 0x1.8p23F))[0] + 128) ^ flip);
#endif
}

static void unrotate(const bv_rotation *rotation, const int8_t *codes, float scale, float *z,
                     float *x) {
    const bv_rotation r = *rotation;
    const int64_t depth = bv_rotated_depth(r.features);
    for (int64_t k = 0; k < depth; k += GROUP) {
        vf32 v[VECTORS];
#ifdef BV_HAS_VECTORS
        V_EACH(i, VECTORS)
        v[i] = vf32_from_i32((vi32_load_u8(codes + k + i * V_LANES) ^ 128) - 128);
#else
        V_EACH(i, VECTORS) v[i] = vf32_splat(codes[k + i]);
#endif
        mix_within(v, 1, z + k);
    }
    mix_from(z, depth, GROUP);
    for (int64_t k = 0, left = r.features; left > 0; k += V_LANES, left -= V_LANES)
        vf32_store_part(x + k,
                        vf32_fma(vf32_load(z + k) * scale, vf32_load_part(r.factors + k, left),
                                 vf32_load_part(r.means + k, left)),
                        left);
}

const bv_rotate_kernels BV_TIERED(bv_rotate_kernels) = {rotate, round_row, unrotate};
