/* A bag is taken a few rows at a time across its whole width, with the sums in the output between
 * sweeps. So any width takes the same loop, and rows are fetched ahead at an even pace. */
#include <math.h>

#include "embedding/kernels.h"
#include "simd/simd.h"

enum { GROUP = 4, SIDE_BY_SIDE = 2 };

/* The constants that select a variant. */
typedef struct variant {
    bv_type type;
    int bits;
    bool sums;
} variant;

/* `column` is a multiple of the lanes, and `count` may exceed them. */
BV_INLINE vf32 load_values(variant v, const char *row, int64_t column, int64_t count) {
    const char *from = row + (uint64_t)column / V_LANES * (V_LANES * v.bits / 8);
    if (v.type == BV_F32)
        return vf32_load_part(from, count);
    if (v.type & BV_HALVES)
        return v.type == BV_F16 ? vf32_from_f16(vu16_half_load(from, count))
                                : vf32_from_bf16(vu16_half_load(from, count));
    vu8 rest;
    if (count < V_LANES) {
        rest = vu8_load_short(from, (count * v.bits + 7) / 8);
        from = (const char *)&rest;
    }
    return vf32_from_i32(v.bits == 8 ? vi32_load_u8(from) : vi32_load_fields(from, v.bits));
}

typedef struct term {
    const char *values;
    vf32 factor, bias;
} term;

BV_INLINE term open_row(variant v, const bv_row_format *f, const bv_bags *bags, int64_t i) {
    const char *row = bags->rows[i];
    if (v.type != BV_U8)
        return (term){row, vf32_splat(bags->weights ? bags->weights[i] : 1), {0}};
    term t = {.values = row + f->codes_at};
    if (f->half_scale) {
        vf32_broadcast_f16_pair(row + f->scale_at, &t.factor, &t.bias);
    } else {
        t.factor = (vf32)vi32_broadcast(row + f->scale_at);
        t.bias = (vf32)vi32_broadcast(row + f->scale_at + sizeof(float));
    }
    if (bags->weights) {
        t.factor *= bags->weights[i];
        t.bias *= bags->weights[i];
    }
    return t;
}

BV_INLINE vf32 add_term(variant v, term t, vf32 x, vf32 sum) {
    return vf32_fma(t.factor, x, v.type == BV_U8 ? sum + t.bias : sum);
}

BV_INLINE void pool_columns(variant v, const term *terms, int rows, bool first, vf32 zero,
                            int64_t column, int vectors, int64_t count, float *out) {
    vf32 pooled[SIDE_BY_SIDE];
    BV_UNROLL
    for (int k = 0; k < vectors; k++)
        pooled[k] = !first   ? vf32_load_part(out + column + k * V_LANES, count)
                    : v.sums ? zero
                             : vf32_splat(-INFINITY);
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int k = 0; k < vectors; k++) {
            const vf32 loaded = load_values(v, terms[r].values, column + k * V_LANES, count);
            const vf32 x = add_term(v, terms[r], loaded, v.sums ? pooled[k] : zero);
            pooled[k] =
                v.sums ? x : (vf32)vi32_select(x != x, (vi32)x, (vi32)vf32_max(x, pooled[k]));
        }
    }
    BV_UNROLL
    for (int k = 0; k < vectors; k++)
        vf32_store_part(out + column + k * V_LANES, pooled[k], count);
}

BV_INLINE void pool_rows(variant v, const bv_row_format *f, const bv_bags *bags, int64_t ahead,
                         int64_t i, int rows, bool first, float *out) {
    const vf32 zero = vf32_splat(bags->zero);
    term terms[GROUP];
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        bv_fetch_row(bags->rows[i + r + ahead], f->bytes);
        terms[r] = open_row(v, f, bags, i + r);
    }
    int64_t column = 0;
    for (; column + SIDE_BY_SIDE * V_LANES <= f->dim; column += SIDE_BY_SIDE * V_LANES)
        pool_columns(v, terms, rows, first, zero, column, SIDE_BY_SIDE, V_LANES, out);
    for (; column < f->dim; column += V_LANES)
        pool_columns(v, terms, rows, first, zero, column, 1, f->dim - column, out);
}

BV_INLINE void pool_bags(variant v, const bv_row_format *format, const bv_bags *given) {
    const bv_row_format f = *format; /* copies, which no store can change */
    const bv_bags bags = *given;
    const int64_t ahead = bv_rows_ahead(&f), group = v.sums ? GROUP : 1;
    for (int64_t bag = 0; bag < bags.count; bag++) {
        float *out = bags.out + bag * bags.stride;
        int64_t i = bags.bounds[bag];
        const int64_t end = bags.bounds[bag + 1], odd = (uint64_t)(end - i) % group;
        if (bag + 2 < bags.count)
            bv_fetch_row(out + 2 * bags.stride, f.dim * (int64_t)sizeof(float));
        if (i == end) {
            memset(out, 0, f.dim * sizeof(float));
            continue;
        }
        if (odd == 0)
            pool_rows(v, &f, &bags, ahead, i, group, true, out);
        else if (odd == 1)
            pool_rows(v, &f, &bags, ahead, i, 1, true, out);
        else if (odd == 2)
            pool_rows(v, &f, &bags, ahead, i, 2, true, out);
        else
            pool_rows(v, &f, &bags, ahead, i, 3, true, out);
        for (i += odd ? odd : group; i < end; i += group)
            pool_rows(v, &f, &bags, ahead, i, group, false, out);
    }
}

BV_INLINE void pool(const bv_row_format *f, const bv_bags *bags, bool sums) {
    if (f->type == BV_F32)
        pool_bags((variant){BV_F32, 32, sums}, f, bags);
    else if (f->type == BV_F16)
        pool_bags((variant){BV_F16, 16, sums}, f, bags);
    else if (f->type == BV_BF16)
        pool_bags((variant){BV_BF16, 16, sums}, f, bags);
    else if (f->bits == 8)
        pool_bags((variant){BV_U8, 8, sums}, f, bags);
    else if (f->bits == 4)
        pool_bags((variant){BV_U8, 4, sums}, f, bags);
    else
        pool_bags((variant){BV_U8, 2, sums}, f, bags);
}

static void sum(const bv_row_format *format, const bv_bags *bags) { pool(format, bags, true); }
static void max(const bv_row_format *format, const bv_bags *bags) { pool(format, bags, false); }

static bv_extent extent(const float *values, int64_t count) {
    vf32 least = vf32_splat(values[0]), most = least;
    vi32 unordered = {0};
    for (int64_t i = 0; i < count; i += count < V_LANES ? 1 : V_LANES) { /* the last overlaps */
        const vf32 x = count < V_LANES ? vf32_splat(values[i])
                                       : vf32_load(values + bv_min(i, count - V_LANES));
        least = vf32_min(x, least);
        most = vf32_max(x, most);
        unordered |= x != x;
    }
    bv_extent e = {least[0], most[0]};
    for (int lane = 1; lane < V_LANES; lane++) {
        e.least = least[lane] < e.least ? least[lane] : e.least;
        e.most = most[lane] > e.most ? most[lane] : e.most;
    }
    return vu32_sum((vu32)unordered) ? (bv_extent){NAN, NAN} : e;
}

static void encode(const float *values, int64_t count, float bias, float inverse, int bits,
                   uint8_t *codes) {
    const vf32 top = vf32_splat((float)((1 << bits) - 1));
    for (int64_t i = 0; i < count; i += V_BYTES) {
        const int64_t left = bv_min(count - i, V_BYTES);
        vi32 rounded[4];
        BV_UNROLL
        for (int k = 0; k < 4; k++) {
            const vf32 x = k * V_LANES < left
                               ? vf32_load_part(values + i + k * V_LANES, left - k * V_LANES)
                               : top;
            rounded[k] = vf32_round(vf32_min(vf32_max((x - bias) * inverse, (vf32){0}), top));
        }
        if (bits == 8) {
            vu8_store_part(codes + i, vu8_pack(rounded), left);
            continue;
        }
        /* A lane holds four codes, a byte apart. Shifts bring them together. */
        const vu32 spread = (vu32)vu8_pack(rounded), pairs = spread | spread >> (8 - bits);
        const uint32_t pair_mask = (1 << 2 * bits) - 1;
        const vu32 quads = (pairs & pair_mask) | (pairs >> 16 & pair_mask) << 2 * bits;
        const vu8 bytes = vu8_pack((vi32[4]){(vi32)quads});
        const vu16_half words = vu32_to_u16(quads);
        uint8_t *to = codes + i * bits / 8;
        const int64_t size = bv_ceil_div(left * bits, 8);
        memcpy(to, bits == 4 ? (const void *)&words : &bytes, size);
        to[size - 1] &= 0xff >> (size * 8 - left * bits);
    }
}

const bv_row_kernels BV_TIERED(bv_row_kernels) = {sum, max, extent, encode};
