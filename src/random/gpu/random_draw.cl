/* Every draw, as DISTRIBUTION says. A thread turns one Philox block at a time into elements. */
#include "gpu/dialect/quads.h"

#include "core/philox.h"
#include "core/variates.h"
#include "gpu/divider.h"
#include "gpu/faults.h"
#include "random/gpu/draw_params.h"

/* Whether value `k` of a block is wanted. It is for element `i`. */
BV_INLINE bool is_wanted(bv_draw_grid grid, int k, int64_t i) {
    return k < grid.values && (uint64_t)i < (uint64_t)grid.count;
}

/* Runs what follows for each wanted value `k`, of the first `most`, with `i` its element. */
#define EACH_VALUE(most)                                                                           \
    int64_t i = at;                                                                                \
    BV_UNROLL                                                                                      \
    for (int k = 0; k < (most); k++, i += grid.stride)                                             \
        if (is_wanted(grid, k, i))

BV_INLINE float float_of(uint64_t bits) { return bv_bits_float((uint32_t)bits); }

BV_INLINE void store_floats(bv_draw_grid grid, int64_t at, const float *x, int type,
                            GLOBAL void *out) {
    if (type == BV_F32 && (uint64_t)at < (uint64_t)grid.whole_end) {
        /* Philox leaves few instructions to spare, if the stores are to keep memory busy. */
        GLOBAL float *to = (GLOBAL float *)out + at;
        BV_UNROLL
        for (int k = 0; k < 4; k++, to += grid.stride)
            *to = x[k];
    } else if (type == BV_F32) {
        EACH_VALUE(4) { ((GLOBAL float *)out)[i] = x[k]; }
    } else {
        EACH_VALUE(4) {
            ((GLOBAL uint16_t *)out)[i] = type == BV_F16 ? to_f16(x[k]) : bv_to_bf16(x[k]);
        }
    }
}

BV_INLINE void draw_uniform(bv_draw_grid grid, bv_draw_params r, int64_t at, const uint32_t *words,
                            GLOBAL void *out) {
#ifdef HAS_FLOAT64
    if (r.type == BV_F64) {
        EACH_VALUE(2) {
            ((GLOBAL double *)out)[i] =
                bv_uniform_double(words[2 * k], words[2 * k + 1], bv_bits_double(r.scale),
                                  bv_bits_double(r.shift), bv_bits_double(r.end));
        }
        return;
    }
#endif
    const float shift = float_of(r.shift), end = float_of(r.end);
    float x[4];
    BV_UNROLL
    for (int k = 0; k < 4; k++)
        x[k] = bv_uniform_float(words[k], float_of(r.scale), shift, end);
    if (r.type != BV_F32) { /* rounding may reach the end too */
        BV_UNROLL
        for (int k = 0; k < 4; k++)
            if ((r.type == BV_F16 ? from_f16(to_f16(x[k])) : bv_from_bf16(bv_to_bf16(x[k]))) == end)
                x[k] = shift;
    }
    store_floats(grid, at, x, r.type, out);
}

BV_INLINE void draw_normal(bv_draw_grid grid, bv_draw_params r, int64_t at, const uint32_t *words,
                           GLOBAL void *out) {
#ifdef HAS_FLOAT64
    if (r.type == BV_F64) {
        double z[2];
        bv_rotate_double(bv_radius_double(bv_unit_double(words[0], words[1])),
                         bv_unit_double(words[2], words[3]), &z[0], &z[1]);
        EACH_VALUE(2) {
            ((GLOBAL double *)out)[i] = fma(z[k], bv_bits_double(r.scale), bv_bits_double(r.shift));
        }
        return;
    }
#endif
    float x[4];
    BV_UNROLL
    for (int k = 0; k < 4; k += 2)
        bv_rotate_float(bv_radius_float(words[k]) * float_of(r.scale), words[k + 1],
                        float_of(r.shift), &x[k], &x[k + 1]);
    store_floats(grid, at, x, r.type, out);
}

BV_INLINE void store_integer(GLOBAL void *out, int type, int64_t i, int64_t value) {
    if (!(type & BV_FLOATS))
        store_bits(out, (int)bv_type_size((bv_type)type), i, value);
    else if (type != BV_F64)
        store_float(out, type, i, (float)value);
#ifdef HAS_FLOAT64
    else
        ((GLOBAL double *)out)[i] = (double)value;
#endif
}

BV_INLINE void draw_whole_numbers(bv_draw_grid grid, bv_draw_params r, int64_t at,
                                  const uint32_t *words, GLOBAL void *out) {
    const uint64_t divisor = r.span + 1;
    uint64_t rests[4];
    BV_UNROLL
    for (int k = 0; k < 4; k++)
        rests[k] = bv_narrow_remainder(words[k], (uint32_t)divisor, (uint32_t)(r.reciprocal >> 32));
    if (grid.values == 2) {
        BV_UNROLL
        for (int k = 0; k < 2; k++) {
            const uint64_t x = (uint64_t)words[2 * k] << 32 | words[2 * k + 1];
            rests[k] = bv_wide_remainder(x, divisor, high_product64(x, r.reciprocal));
        }
    }
    EACH_VALUE(4) { store_integer(out, r.type, i, (int64_t)(r.lowest + rests[k])); }
}

/* 1 or 0, or -1 if p[i] is no probability. */
BV_INLINE int try_element(uint32_t word, GLOBAL const void *p, int type, int64_t i) {
#ifdef HAS_FLOAT64
    if (type == BV_F64) {
        const double wide = ((GLOBAL const double *)p)[i];
        return wide >= 0 && wide <= 1 ? bv_unit_float(word) <= wide : -1;
    }
#endif
    const float narrow = ((GLOBAL const float *)p)[i];
    return narrow >= 0 && narrow <= 1 ? bv_unit_float(word) <= narrow : -1;
}

BV_INLINE void draw_bernoulli(bv_draw_grid grid, bv_draw_params r, int64_t at,
                              const uint32_t *words, GLOBAL void *out, GLOBAL const void *p,
                              GLOBAL bv_faults *faults, int fault) {
    int outcomes[4];
    BV_UNROLL
    for (int k = 0; k < 4; k++)
        outcomes[k] = words[k] < r.threshold;
    if (r.input_type) {
        EACH_VALUE(4) { outcomes[k] = try_element(words[k], p, r.input_type, i); }
    }
#ifdef HAS_FLOAT64
    if (grid.values == 2) {
        BV_UNROLL
        for (int k = 0; k < 2; k++)
            outcomes[k] = bv_unit_double(words[2 * k], words[2 * k + 1]) < bv_bits_double(r.p);
    }
#endif
    EACH_VALUE(4) {
        if (outcomes[k] < 0)
            report_fault(faults, fault, grid.first + i, 0, 0);
        store_bits(out, (int)bv_type_size((bv_type)r.type), i, outcomes[k] > 0 ? r.one : 0);
    }
}

BV_INLINE void drop_quad(bv_draw_params r, int64_t at, const uint32_t *words, GLOBAL void *out,
                         GLOBAL const void *in, GLOBAL uint32_t *mask) {
    float x[4];
    load_float_quad(in, r.type, at, x);
    uint32_t kept = 0; /* a byte each */
    BV_UNROLL
    for (int k = 0; k < 4; k++)
        kept |= (uint32_t)(words[k] < r.threshold) << 8 * k;
    if (r.mask_use == BV_READS_MASK)
        kept = mask[at >> 2];
    else if (r.mask_use == BV_WRITES_MASK)
        mask[at >> 2] = kept;
    BV_UNROLL
    for (int k = 0; k < 4; k++)
        x[k] *= kept >> 8 * k & 0xff ? float_of(r.scale) : 0.0F;
    store_float_quad(out, r.type, at, x);
}

BV_INLINE void draw_dropout(bv_draw_grid grid, bv_draw_params r, int64_t at, const uint32_t *words,
                            GLOBAL void *out, GLOBAL const void *in, GLOBAL uint8_t *mask) {
    if (grid.has_quads && at >= 0 && at + 4 <= grid.count) {
        drop_quad(r, at, words, out, in, (GLOBAL uint32_t *)mask);
        return;
    }
    EACH_VALUE(4) {
        const bool kept = r.mask_use == BV_READS_MASK ? mask[i] != 0 : words[k] < r.threshold;
        if (r.mask_use == BV_WRITES_MASK)
            mask[i] = kept;
        if (r.type != BV_F64)
            store_float(out, r.type, i,
                        load_float(in, r.type, i) * (kept ? float_of(r.scale) : 0.0F));
#ifdef HAS_FLOAT64
        else
            ((GLOBAL double *)out)[i] =
                ((GLOBAL const double *)in)[i] * (kept ? bv_bits_double(r.scale) : 0.0);
#endif
    }
}

BV_INLINE void random_draw(bv_draw_grid grid, bv_draw_params r, GLOBAL const bv_draw_start *start,
                           GLOBAL void *RESTRICT out, GLOBAL const void *RESTRICT in,
                           GLOBAL uint8_t *RESTRICT mask, GLOBAL bv_faults *faults, int fault) {
    if (CAPTURED) { /* otherwise the round keys are constants of the launch */
        grid.seed = start->seed;
        grid.first_step += start->offset / 4;
    }
    for (int64_t item = thread_index(); item < grid.columns * grid.lanes; item += thread_count()) {
        const int64_t lane = item < grid.columns ? 0 : item / grid.columns;
        int64_t column = grid.first_column + item - lane * grid.columns;
        if (column >= grid.all_columns)
            column -= grid.all_columns;
        const uint64_t thread = column >> grid.paired;
        uint64_t step = grid.first_step + (lane << grid.paired) + (column & grid.paired);
        for (int64_t at = grid.origin + lane * grid.pitch + column * grid.width; at < grid.count;
             at += grid.leap, step += grid.step_leap) {
            uint32_t words[4] = {(uint32_t)step, (uint32_t)(step >> 32), (uint32_t)thread,
                                 (uint32_t)(thread >> 32)};
            if (DISTRIBUTION != BV_DRAW_DROPOUT || r.mask_use != BV_READS_MASK)
                bv_philox(grid.seed, words);
            if (DISTRIBUTION == BV_DRAW_UNIFORM)
                draw_uniform(grid, r, at, words, out);
            else if (DISTRIBUTION == BV_DRAW_NORMAL)
                draw_normal(grid, r, at, words, out);
            else if (DISTRIBUTION == BV_DRAW_INTEGERS)
                draw_whole_numbers(grid, r, at, words, out);
            else if (DISTRIBUTION == BV_DRAW_BERNOULLI)
                draw_bernoulli(grid, r, at, words, out, in, faults, fault);
            else
                draw_dropout(grid, r, at, words, out, in, mask);
        }
    }
}
