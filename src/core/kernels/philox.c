#include "core/kernels/philox_rows.h"
#include "simd/simd.h"

/* Philox and the polynomials are chains of dependent multiplications, longer than the reorder
 * window. So several vectors go through each step side by side. */
enum { CHAINS = 4, GROUP = CHAINS * V_LANES };
_Static_assert(BV_PHILOX_BATCH % GROUP == 0, "a last group must fit");

#define EACH_CHAIN(i)                                                                              \
    BV_UNROLL                                                                                      \
    for (int i = 0; i < CHAINS; i++) // NOLINT(bugprone-macro-parentheses)

typedef struct words {
    vu32 a, b, c, d;
} words;

/* A high half comes out with its lanes crossed, and a low half is not used until the next round,
 * where it meets a high half that has been crossed twice. So only the last round uncrosses any. */
BV_INLINE words next_round(words x, vu32 key_0, vu32 key_1) {
    vu32 p_low, q_low;
    const vu32 p_high = vu32_multiply_crossed(x.a, BV_PHILOX_MULTIPLIER_0, &p_low);
    const vu32 q_high = vu32_multiply_crossed(x.c, BV_PHILOX_MULTIPLIER_1, &q_low);
    return (words){q_high ^ (x.b ^ key_0), q_low, p_high ^ (x.d ^ key_1), p_low};
}

BV_INLINE void prefetch(const bv_prefetch_list *ahead, int64_t first) {
    for (const struct bv_prefetch_stream *s = ahead->streams; s < ahead->streams + ahead->count;
         s++)
        for (int64_t at = 0; at < GROUP * s->bytes_per_block; at += BV_CACHE_LINE)
            __builtin_prefetch(s->data + first * s->bytes_per_block + at);
}

typedef struct schedule {
    vu32 keys[BV_PHILOX_ROUNDS][2];
} schedule;

BV_INLINE void expand_key(uint64_t key, schedule *s) {
    for (uint32_t round = 0; round < BV_PHILOX_ROUNDS; round++) {
        s->keys[round][0] = (vu32){0} + ((uint32_t)key + round * BV_PHILOX_KEY_STEP_0);
        s->keys[round][1] = (vu32){0} + ((uint32_t)(key >> 32) + round * BV_PHILOX_KEY_STEP_1);
    }
}

/* `b` and `d` come in crossed. */
BV_INLINE void finish_group(words x[CHAINS], const schedule *s, int64_t first,
                            bv_philox_blocks *blocks) {
    BV_UNROLL
    for (int round = 0; round < BV_PHILOX_ROUNDS; round++) {
        EACH_CHAIN(i) { x[i] = next_round(x[i], s->keys[round][0], s->keys[round][1]); }
    }
    EACH_CHAIN(i) {
        const int64_t at = first + i * V_LANES;
        vu32_store(&blocks->lanes[0][at], x[i].a);
        vu32_store(&blocks->lanes[1][at], vu32_cross(x[i].b));
        vu32_store(&blocks->lanes[2][at], x[i].c);
        vu32_store(&blocks->lanes[3][at], vu32_cross(x[i].d));
    }
}

static void generate(uint64_t key, uint64_t step, uint64_t subsequence, int64_t count,
                     const bv_prefetch_list *ahead, bv_philox_blocks *blocks) {
    BV_ASSERT(count <= BV_PHILOX_BATCH && (uint32_t)subsequence + count <= INT64_C(1) << 32);
    schedule s;
    vu32 numbers;
    expand_key(key, &s);
    for (int lane = 0; lane < V_LANES; lane++)
        numbers[lane] = lane;
    /* Only `c` varies, so the compiler lifts half of the first two rounds out of the loop. */
    words counter = {(vu32){0} + (uint32_t)step, (vu32){0} + (uint32_t)(step >> 32),
                     numbers + (uint32_t)subsequence, (vu32){0} + (uint32_t)(subsequence >> 32)};
    for (int64_t first = 0; first < count; first += GROUP) {
        words x[CHAINS];
        prefetch(ahead, first);
        EACH_CHAIN(i) {
            x[i] = counter;
            counter.c += V_LANES;
        }
        finish_group(x, &s, first, blocks);
    }
}

static void scramble(uint64_t key, int64_t count, bv_philox_blocks *blocks) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    schedule s;
    expand_key(key, &s);
    for (int64_t first = 0; first < count; first += GROUP) {
        words x[CHAINS];
        EACH_CHAIN(i) {
            const int64_t at = first + i * V_LANES;
            x[i] = (words){
                vu32_load(&blocks->lanes[0][at]), vu32_cross(vu32_load(&blocks->lanes[1][at])),
                vu32_load(&blocks->lanes[2][at]), vu32_cross(vu32_load(&blocks->lanes[3][at]))};
        }
        finish_group(x, &s, first, blocks);
    }
}

BV_INLINE vf32 multiply_add(vf32 x, float factor, float addend) {
    return vf32_fma(x, vf32_splat(factor), vf32_splat(addend));
}

BV_INLINE void polynomials(const vf32 x[CHAINS], const float *coefficients, int count,
                           vf32 sums[CHAINS]) {
    EACH_CHAIN(i) { sums[i] = vf32_splat(coefficients[0]); }
    BV_UNROLL
    for (int power = 1; power < count; power++) {
        EACH_CHAIN(i) { sums[i] = vf32_fma(sums[i], x[i], vf32_splat(coefficients[power])); }
    }
}

/* As bv_radius_float. */
BV_INLINE void find_radii(const uint32_t *from, float *radii) {
    static const float log_series[] = {BV_LOG_SERIES};
    vf32 f[CHAINS], whole[CHAINS], sums[CHAINS];
    EACH_CHAIN(i) { f[i] = vf32_from_u32(vu32_load(from + i * V_LANES)) + 0.5F; }
    EACH_CHAIN(i) {
        const vu32 u = (vu32)f[i] - (32 << 23), exponent = (u - BV_SQRT_HALF_BITS) & 0xff800000;
        f[i] = (vf32)(u - exponent) - 1;
        whole[i] = vf32_from_i32((vi32)exponent) * BV_LOG_OF_EXPONENT_BIT;
    }
    polynomials(f, log_series, BV_COUNT(log_series), sums);
    EACH_CHAIN(i) { vf32_store(radii + i * V_LANES, vf32_sqrt(vf32_fma(sums[i], f[i], whole[i]))); }
}

/* As bv_rotate_float. */
BV_INLINE void rotate(const uint32_t *from, const float *radii, float scale, vf32 shift,
                      int64_t count, float *sines, float *cosines) {
    static const float sine_series[] = {BV_SINE_SERIES}, cosine_series[] = {BV_COSINE_SERIES};
    vf32 x[CHAINS], radius[CHAINS], squares[CHAINS], sums[CHAINS];
    EACH_CHAIN(i) {
        x[i] = multiply_add(vf32_from_u32(vu32_load(from + i * V_LANES)), BV_ANGLE_STEP,
                            BV_ANGLE_STEP / 2);
    }
    EACH_CHAIN(i) {
        const vf32 rounded = multiply_add(x[i], BV_INVERSE_PI, BV_ROUNDER),
                   half_turns = rounded - BV_ROUNDER;
        x[i] = vf32_fma(half_turns, vf32_splat(BV_PI_EXCESS),
                        vf32_fma(half_turns, vf32_splat(-BV_PI), x[i]));
        radius[i] = (vf32)((vu32)(vf32_load(radii + i * V_LANES) * scale) ^ (vu32)rounded << 31);
    }
    EACH_CHAIN(i) { squares[i] = x[i] * x[i]; }
    polynomials(squares, sine_series, BV_COUNT(sine_series), sums);
    EACH_CHAIN(i) {
        if (i * V_LANES < count)
            vf32_store_part(sines + i * V_LANES, vf32_fma(sums[i], radius[i] * x[i], shift),
                            count - i * V_LANES);
    }
    polynomials(squares, cosine_series, BV_COUNT(cosine_series), sums);
    EACH_CHAIN(i) {
        if (i * V_LANES < count)
            vf32_store_part(cosines + i * V_LANES, vf32_fma(sums[i], radius[i], shift),
                            count - i * V_LANES);
    }
}

static void box_muller(const uint32_t *from, int64_t count, const bv_variate_map *map, float *sines,
                       float *cosines) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    _Alignas(BV_CACHE_LINE) float radii[BV_PHILOX_BATCH];
    const float scale = (float)map->scale;
    const vf32 shift = vf32_splat((float)map->shift);
    int64_t at;
    for (at = 0; at < count; at += GROUP)
        find_radii(from + at, radii + at);
    from += BV_PHILOX_BATCH;
    for (at = 0; at + GROUP <= count; at += GROUP)
        rotate(from + at, radii + at, scale, shift, GROUP, sines + at, cosines + at);
    if (at < count)
        rotate(from + at, radii + at, scale, shift, count - at, sines + at, cosines + at);
}

const bv_philox_kernels BV_TIERED(bv_philox_kernels) = {generate, scramble, box_muller,
                                                        bv_uniform_row, bv_interleave_words};
