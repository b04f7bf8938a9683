/* A bag is pooled in strips of columns, whose accumulators stay in registers. Each pass prefetches
 * only its own strip of the later rows, which spreads the misses evenly. */
#include <math.h>

#include "embedding/kernels/row_vectors.h"

enum { MOST_VECTORS = V_REGISTERS / 2, BAGS_AHEAD = 4 };

/* The constants that select a variant. */
typedef struct variant {
    bv_type type;
    int bits;
    bool half_scale, sums, weighted;
} variant;

BV_INLINE vi32 are_nan(vf32 x) { return x != x; } // NOLINT(misc-redundant-expression)

/* Keeps constant offsets from `p` in the instructions. GCC would give each its own register, and
 * spill. */
BV_INLINE void *as_base(const void *p) {
    __asm__("" : "+r"(p));
    return (void *)p;
}

BV_INLINE void load_factors(variant v, const char *scale, const float *weights, int64_t i,
                            vf32 *factor, vf32 *bias) {
    if (v.type == BV_U8)
        broadcast_scale_and_bias(v.half_scale, scale, factor, bias);
    else
        *factor = vf32_splat(1);
    if (v.weighted) {
        *factor = v.type == BV_U8 ? *factor * weights[i] : vf32_splat(weights[i]);
        *bias *= weights[i];
    }
}

/* Some columns of each row. The last vector starts `last` columns in, so that it can overlap the
 * one before it and end with the row. */
typedef struct strip {
    int vectors;
    int64_t column, last;
    int64_t count; /* less than the lanes only for a single vector */
} strip;

BV_INLINE void prefetch_line(const char *address, bool to_l1) {
    if (to_l1)
        __builtin_prefetch(address);
    else
        bv_prefetch_to_l2(address);
}

/* `end` is the offset of one more byte to fetch, or 0. In cache that is not worth a branch. */
BV_INLINE void prefetch_strip(const char *start, int64_t bytes, int64_t end, bool cached) {
    BV_UNROLL
    for (int64_t at = 0; at < bytes; at += BV_CACHE_LINE)
        prefetch_line(start + at, cached);
    if (cached || end)
        prefetch_line(start + end, cached);
}

/* Of the bags from `bag` up to `end_bag`. */
BV_INLINE void pool_strip(variant v, const bv_row_format *f, const bv_row_bags *bags, int64_t bag,
                          int64_t end_bag, strip s, bool cached) {
    const int64_t vector_bytes = V_LANES * v.bits / 8;
    const int64_t skipped = (int64_t)((uint64_t)s.column * v.bits / 8),
                  last_at = (int64_t)((uint64_t)s.last * v.bits / 8);
    int64_t i = bags->bounds[bag];
    /* An unaligned row's last line goes with the strip that first needs it, for its scale or for
     * its values. Prefetching a line twice is not free. */
    const bool aligned =
        i == bags->bounds[end_bag] || ((uintptr_t)bags->rows[i] | f->bytes) % BV_CACHE_LINE == 0;
    const bool fetches_end =
        v.type == BV_U8 ? s.column == 0 : !aligned && s.column + s.vectors * V_LANES >= f->dim;
    const int64_t end = fetches_end ? f->bytes - 1 - skipped : 0;
    const char *const *rows = bags->rows, *const *later_rows = rows + bags->lead;
    const vf32 zero = vf32_splat(bags->zero);
    for (float *out = bags->out + bag * bags->stride + s.column; bag < end_bag; bag++) {
        const int64_t stop = bags->bounds[bag + 1];
        vf32 pooled[MOST_VECTORS];
        BV_UNROLL
        for (int k = 0; k < s.vectors; k++)
            pooled[k] = v.sums ? zero : vf32_splat(-INFINITY);
        if (__builtin_expect(i == stop, 0)) {
            BV_UNROLL
            for (int k = 0; k < s.vectors; k++)
                pooled[k] = (vf32){0};
        }
        for (; i < stop; i++) {
            const char *row = rows[i], *values = as_base(row + (f->codes_at + skipped));
            prefetch_strip(as_base(later_rows[i] + skipped), s.vectors * vector_bytes, end, cached);
            if (cached)
                __builtin_prefetch(bags->later_ids + i * sizeof(int64_t));
            vf32 factor, bias = {0};
            load_factors(v, row + f->scale_at, bags->weights, i, &factor, &bias);
            BV_UNROLL
            for (int k = 0; k < s.vectors; k++) {
                const int64_t at = k < s.vectors - 1 ? k * vector_bytes : last_at;
                const vf32 start = v.sums ? pooled[k] : zero;
                const vf32 x =
                    vf32_fma(factor, load_row_values(v.type, v.bits, values + at, s.count),
                             v.type == BV_U8 ? start + bias : start);
                pooled[k] =
                    v.sums ? x
                           : (vf32)vi32_select(are_nan(x), (vi32)x, (vi32)vf32_max(x, pooled[k]));
            }
        }
        out = as_base(out);
        BV_UNROLL
        for (int k = 0; k < s.vectors; k++)
            vf32_store_part(out + (k < s.vectors - 1 ? k * V_LANES : s.last),
                            v.bits < 8 ? vf32_order_fields(pooled[k], v.bits) : pooled[k], s.count);
        if (bags->stride != f->dim) { /* too far apart for the hardware prefetcher */
            const char *later = as_base(out + BAGS_AHEAD * bags->stride);
            BV_UNROLL
            for (int at = 0; at < s.vectors * V_BYTES; at += BV_CACHE_LINE)
                __builtin_prefetch(later + at, 1);
        }
        out += bags->stride;
    }
}

/* Plain sums of the commonest types get a copy of each loop for cached rows. The others branch. */
BV_INLINE void pool_strip_anywhere(variant v, const bv_row_format *f, const bv_row_bags *bags,
                                   int64_t bag, int64_t end_bag, strip s) {
    if (v.sums && !v.weighted && v.bits != 16 && v.bits != 2 && bags->cached)
        pool_strip(v, f, bags, bag, end_bag, s, true);
    else
        pool_strip(v, f, bags, bag, end_bag, s, bags->cached);
}

/* Takes as few strips as it can, since a narrow one is bound by FMA latency. A partial load is the
 * last resort: it is slow, or when masked stalls on a line that it does not need. */
BV_INLINE void pool_bags(variant v, const bv_row_format *format, const bv_row_bags *given) {
    const bv_row_format f = *format; /* copies, which no store can alias */
    const bv_row_bags bags = *given;
    const int widest = v.sums ? MOST_VECTORS : 4, widest_rest = v.sums ? 8 : 4;
    const bool overlaps = f.dim >= V_LANES && f.dim * v.bits % 8 == 0;
    const int64_t end = overlaps ? f.dim : f.dim & -V_LANES;
    /* Where one strip is the whole row, it is chosen once for all the bags. */
    const bool is_whole = f.dim <= V_LANES || (overlaps && f.dim <= widest_rest * V_LANES);
    const int64_t step = is_whole ? bags.count : 1;
    for (int64_t first = 0; first < bags.count; first += step) {
        for (int64_t column = 0, vectors; column < end; column += vectors * V_LANES) {
            const int64_t left = bv_ceil_div(end - column, V_LANES);
            vectors = left >= widest ? widest : bv_min(left, widest_rest);
            const int64_t last = bv_min(column + vectors * V_LANES, end) - V_LANES;
            if (vectors == 1)
                pool_strip_anywhere(v, &f, &bags, first, first + step,
                                    (strip){1, last, 0, V_LANES});
            BV_UNROLL
            for (int i = 2; i <= widest_rest + (widest > widest_rest); i++) {
                const int n = i > widest_rest ? widest : i;
                if (n == vectors)
                    pool_strip_anywhere(v, &f, &bags, first, first + step,
                                        (strip){n, column, last - column, V_LANES});
            }
        }
        if (end < f.dim)
            pool_strip_anywhere(v, &f, &bags, first, first + step, (strip){1, end, 0, f.dim - end});
    }
}

typedef struct pool_functions {
    void (*sum)(const bv_row_format *, const bv_row_bags *);
    void (*weighted_sum)(const bv_row_format *, const bv_row_bags *);
    void (*max)(const bv_row_format *, const bv_row_bags *);
} pool_functions;

/* Each variant is a function, because GCC allocates registers by loop for only a hundred
 * loops of a function. The arguments are a variant's first three fields. */
#define DEFINE_POOL_FUNCTIONS(name, ...)                                                           \
    static void sum_##name(const bv_row_format *f, const bv_row_bags *bags) {                      \
        pool_bags((variant){__VA_ARGS__, true, false}, f, bags);                                   \
    }                                                                                              \
    static void weighted_sum_##name(const bv_row_format *f, const bv_row_bags *bags) {             \
        pool_bags((variant){__VA_ARGS__, true, true}, f, bags);                                    \
    }                                                                                              \
    static void max_##name(const bv_row_format *f, const bv_row_bags *bags) {                      \
        pool_bags((variant){__VA_ARGS__, false, false}, f, bags);                                  \
    }                                                                                              \
    static const pool_functions name##_functions = {sum_##name, weighted_sum_##name, max_##name}

DEFINE_POOL_FUNCTIONS(f32, BV_F32, 32, false);
DEFINE_POOL_FUNCTIONS(f16, BV_F16, 16, false);
DEFINE_POOL_FUNCTIONS(bf16, BV_BF16, 16, false);
DEFINE_POOL_FUNCTIONS(u8, BV_U8, 8, false);
DEFINE_POOL_FUNCTIONS(u8_half_scale, BV_U8, 8, true);
DEFINE_POOL_FUNCTIONS(u4, BV_U8, 4, true);
DEFINE_POOL_FUNCTIONS(u2, BV_U8, 2, true);

static const pool_functions *functions_for(const bv_row_format *f) {
    BV_ASSERT(f->type == BV_U8 || (f->type != BV_F64 && f->step == bv_type_size(f->type)));
    BV_ASSERT(f->type != BV_U8 || f->half_scale || f->bits == 8);
    return f->type == BV_F32    ? &f32_functions
           : f->type == BV_F16  ? &f16_functions
           : f->type == BV_BF16 ? &bf16_functions
           : !f->half_scale     ? &u8_functions
           : f->bits == 8       ? &u8_half_scale_functions
           : f->bits == 4       ? &u4_functions
                                : &u2_functions;
}

static void sum(const bv_row_format *format, const bv_row_bags *bags) {
    const pool_functions *functions = functions_for(format);
    (bags->weights ? functions->weighted_sum : functions->sum)(format, bags);
}

static void max(const bv_row_format *format, const bv_row_bags *bags) {
    BV_ASSERT(!bags->weights);
    functions_for(format)->max(format, bags);
}

static bv_row_extent extent(const float *values, int64_t count) {
    BV_ASSERT(count > 0);
    vf32 least = vf32_splat(values[0]), most = least;
    vi32 unordered = {0};
    for (int64_t i = 0; i < count; i += count < V_LANES ? 1 : V_LANES) { /* the last overlaps */
        const vf32 x = count < V_LANES ? vf32_splat(values[i])
                                       : vf32_load(values + bv_min(i, count - V_LANES));
        least = vf32_min(x, least);
        most = vf32_max(x, most);
        unordered |= are_nan(x);
    }
    bv_row_extent e = {least[0], most[0]};
    for (int lane = 1; lane < V_LANES; lane++) {
        e.least = least[lane] < e.least ? least[lane] : e.least;
        e.most = most[lane] > e.most ? most[lane] : e.most;
    }
    return vu32_sum((vu32)unordered) ? (bv_row_extent){NAN, NAN} : e;
}

static void encode(const float *values, int64_t count, float bias, float inverse, int bits,
                   uint8_t *codes) {
    BV_ASSERT(bits == 8 || bits == 4 || bits == 2);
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
