#include "core/kernels/philox_rows.h"
#include "simd/simd.h"

/* Philox and the polynomials are chains of dependent multiplications, longer than the reorder
 * window. So several vectors go through each step side by side. */
enum { CHAINS = 4, GROUP = CHAINS * V_LANES };
_Static_assert(BV_PHILOX_BATCH % GROUP == 0, "a last group must fit");

#define EACH(i, count)                                                                             \
    BV_UNROLL                                                                                      \
    for (int i = 0; i < (count); i++) // NOLINT(bugprone-macro-parentheses)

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

BV_INLINE void store_blocks(words x, int64_t at, bv_philox_blocks *blocks) {
    vu32_store(&blocks->lanes[0][at], x.a);
    vu32_store(&blocks->lanes[1][at], vu32_cross(x.b));
    vu32_store(&blocks->lanes[2][at], x.c);
    vu32_store(&blocks->lanes[3][at], vu32_cross(x.d));
}

/* `b` and `d` come in crossed. */
BV_INLINE void finish_group(words x[CHAINS], const schedule *s, int64_t first,
                            bv_philox_blocks *blocks) {
    BV_UNROLL
    for (int round = 0; round < BV_PHILOX_ROUNDS; round++) {
        EACH(i, CHAINS) { x[i] = next_round(x[i], s->keys[round][0], s->keys[round][1]); }
    }
    EACH(i, CHAINS) { store_blocks(x[i], first + i * V_LANES, blocks); }
}

/* For a draw so short that a whole group and its key schedule would be most of its time. */
BV_INLINE void generate_few(uint64_t key, words counter, int64_t count, bv_philox_blocks *blocks) {
    for (int64_t at = 0; at < count; at += V_LANES, counter.c += V_LANES) {
        vu32 key_0 = (vu32){0} + (uint32_t)key, key_1 = (vu32){0} + (uint32_t)(key >> 32);
        words x = counter;
        for (int round = 0; round < BV_PHILOX_ROUNDS; round++) {
            x = next_round(x, key_0, key_1);
            key_0 += BV_PHILOX_KEY_STEP_0;
            key_1 += BV_PHILOX_KEY_STEP_1;
        }
        store_blocks(x, at, blocks);
    }
}

static void generate(uint64_t key, uint64_t step, uint64_t subsequence, int64_t count,
                     const bv_prefetch_list *ahead, bv_philox_blocks *blocks) {
    BV_ASSERT(count <= BV_PHILOX_BATCH && (uint32_t)subsequence + count <= INT64_C(1) << 32);
    vu32 numbers;
    for (int lane = 0; lane < V_LANES; lane++)
        numbers[lane] = lane;
    words counter = {(vu32){0} + (uint32_t)step, (vu32){0} + (uint32_t)(step >> 32),
                     numbers + (uint32_t)subsequence, (vu32){0} + (uint32_t)(subsequence >> 32)};
    if (count <= GROUP / 2) {
        generate_few(key, counter, count, blocks);
        return;
    }
    schedule s;
    expand_key(key, &s);
    /* Only `c` varies, so the compiler lifts half of the first two rounds out of the loop. */
    for (int64_t first = 0; first < count; first += GROUP) {
        words x[CHAINS];
        prefetch(ahead, first);
        EACH(i, CHAINS) {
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
        EACH(i, CHAINS) {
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

/* Box-Muller's loops are software-pipelined: each pass reduces the arguments of the next while it
 * sums its own series. That mixes integer work in with the multiply-adds, and takes twice the
 * registers for a vector. */
enum { ABREAST = V_REGISTERS / 8, PASS = ABREAST * V_LANES };

BV_INLINE void polynomials(const vf32 x[ABREAST], const float *coefficients, int count,
                           vf32 sums[ABREAST]) {
    EACH(i, ABREAST) { sums[i] = vf32_splat(coefficients[0]); }
    BV_UNROLL
    for (int power = 1; power < count; power++) {
        EACH(i, ABREAST) { sums[i] = vf32_fma(sums[i], x[i], vf32_splat(coefficients[power])); }
    }
}

typedef struct logarithms {
    vf32 fraction[ABREAST], whole[ABREAST];
} logarithms;

/* As bv_radius_float, but on 2^32 times the unit value, whose exponent is put right in `whole`. */
BV_INLINE logarithms split_exponents(const uint32_t *from) {
    logarithms l;
    EACH(i, ABREAST) { l.fraction[i] = vf32_from_u32(vu32_load(from + i * V_LANES)) + 0.5F; }
    EACH(i, ABREAST) {
        const vu32 u = (vu32)l.fraction[i], exponent = (u - BV_SQRT_HALF_BITS) & 0xff800000;
        l.fraction[i] = (vf32)(u - exponent) - 1;
        l.whole[i] = multiply_add(vf32_from_i32((vi32)exponent), BV_LOG_OF_EXPONENT_BIT,
                                  -(32 << 23) * BV_LOG_OF_EXPONENT_BIT);
    }
    return l;
}

BV_INLINE void find_radii(const uint32_t *from, int64_t last, float *radii) {
    static const float log_series[] = {BV_LOG_SERIES};
    logarithms next = split_exponents(from);
    for (int64_t at = 0; at <= last; at += PASS) {
        const logarithms l = next;
        vf32 sums[ABREAST];
        next = split_exponents(from + bv_min(at + PASS, last));
        polynomials(l.fraction, log_series, BV_COUNT(log_series), sums);
        EACH(i, ABREAST) {
            vf32_store(radii + at + i * V_LANES,
                       vf32_sqrt(vf32_fma(sums[i], l.fraction[i], l.whole[i])));
        }
    }
}

typedef struct angles {
    vf32 x[ABREAST], rounded[ABREAST];
} angles;

/* As bv_rotate_float. */
BV_INLINE angles remove_half_turns(const uint32_t *from) {
    angles a;
    EACH(i, ABREAST) {
        a.x[i] = multiply_add(vf32_from_u32(vu32_load(from + i * V_LANES)), BV_ANGLE_STEP,
                              BV_ANGLE_STEP / 2);
    }
    EACH(i, ABREAST) {
        a.rounded[i] = multiply_add(a.x[i], BV_INVERSE_PI, BV_ROUNDER);
        const vf32 half_turns = a.rounded[i] - BV_ROUNDER;
        a.x[i] = vf32_fma(half_turns, vf32_splat(BV_PI_EXCESS),
                          vf32_fma(half_turns, vf32_splat(-BV_PI), a.x[i]));
    }
    return a;
}

BV_INLINE void store_pass(float *to, const vf32 sums[ABREAST], const vf32 factors[ABREAST],
                          vf32 shift, int64_t count) {
    if (__builtin_expect(count >= PASS, 1)) {
        EACH(i, ABREAST) { vf32_store(to + i * V_LANES, vf32_fma(sums[i], factors[i], shift)); }
        return;
    }
    EACH(i, ABREAST) {
        if (i * V_LANES < count)
            vf32_store_part(to + i * V_LANES, vf32_fma(sums[i], factors[i], shift),
                            count - i * V_LANES);
    }
}

static void box_muller(const uint32_t *from, int64_t count, const bv_variate_map *map, float *sines,
                       float *cosines) {
    BV_ASSERT(count > 0 && count <= BV_PHILOX_BATCH);
    static const float sine_series[] = {BV_SINE_SERIES}, cosine_series[] = {BV_COSINE_SERIES};
    _Alignas(BV_CACHE_LINE) float radii[BV_PHILOX_BATCH];
    const float scale = (float)map->scale;
    const vf32 shift = vf32_splat((float)map->shift);
    const int64_t last = (count - 1) / PASS * PASS;
    find_radii(from, last, radii);
    from += BV_PHILOX_BATCH;
    angles a = remove_half_turns(from);
    for (int64_t at = 0; at <= last; at += PASS) {
        vf32 radius[ABREAST], arcs[ABREAST], squares[ABREAST], sums[ABREAST];
        EACH(i, ABREAST) {
            radius[i] = (vf32)((vu32)(vf32_load(radii + at + i * V_LANES) * scale) ^
                               (vu32)a.rounded[i] << 31);
            arcs[i] = radius[i] * a.x[i];
            squares[i] = a.x[i] * a.x[i];
        }
        a = remove_half_turns(from + bv_min(at + PASS, last));
        polynomials(squares, sine_series, BV_COUNT(sine_series), sums);
        store_pass(sines + at, sums, arcs, shift, count - at);
        polynomials(squares, cosine_series, BV_COUNT(cosine_series), sums);
        store_pass(cosines + at, sums, radius, shift, count - at);
    }
}

const bv_philox_kernels BV_TIERED(bv_philox_kernels) = {generate, scramble, box_muller,
                                                        bv_uniform_row, bv_interleave_words};
