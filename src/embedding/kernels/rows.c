/* A bag is pooled in strips of columns, whose accumulators stay in registers. Each pass prefetches
 * only its own strip of the later rows, which spreads the misses evenly. */
#include <math.h>

#include "embedding/kernels/row_vectors.h"

enum { MOST_VECTORS = 16, BAGS_AHEAD = 4, ROWS_PER_PASS = 16, STRIPS_AT_ONCE = 8 };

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

BV_INLINE void load_factors(variant v, const char *scale, float weight, vf32 *factor, vf32 *bias) {
    if (v.type == BV_U8)
        broadcast_scale_and_bias(v.half_scale, scale, factor, bias);
    else
        *factor = vf32_splat(1);
    if (v.weighted) {
        *factor = v.type == BV_U8 ? *factor * weight : vf32_splat(weight);
        *bias *= weight;
    }
}

/* Whether a whole vector can end with the row. */
BV_INLINE bool can_overlap_vectors(const bv_row_format *f) {
    return f->dim >= V_LANES && f->dim * f->bits % 8 == 0;
}

/* Some columns of the rows of some bags. The last vector starts `last` columns in, so that it can
 * overlap the one before it and end with the row. */
typedef struct strip {
    int64_t first_bag, end_bag;
    int64_t vectors, column, last;
    int64_t count;   /* less than the lanes only for a single vector */
    int64_t skipped; /* the bytes of the columns before it */
    int64_t end;     /* the offset of one more byte to prefetch, or 0 */
    bool *is_sound;
} strip;

BV_INLINE void prefetch_line(const char *address, bool to_l1) {
    if (to_l1)
        __builtin_prefetch(address);
    else
        bv_prefetch_to_l2(address);
}

BV_INLINE void prefetch_strip(const char *start, int64_t bytes, int64_t end, bool has_codes,
                              bool cached) {
    BV_UNROLL
    for (int64_t at = 0; at < bytes; at += BV_CACHE_LINE)
        prefetch_line(start + at, cached);
    if (__builtin_expect(end != 0, has_codes))
        prefetch_line(start + end, cached);
}

/* Zen converts on the ports that add. So a wide strip gives half of its additions to the ports that
 * multiply, which round them the same. */
BV_INLINE vf32 add_bias(vf32 sums, vf32 bias, vf32 one, bool by_fma) {
    return by_fma ? vf32_fma(bias, one, sums) : sums + bias;
}

BV_INLINE vf32 pool_vector(variant v, vf32 pooled, vf32 start, vf32 values, vf32 factor) {
    const vf32 x = v.type == BV_U8 ? vf32_fma(factor, values, start)
                   : v.weighted    ? vf32_fma(factor, values, start)
                                   : start + values;
    return v.sums ? x : (vf32)vi32_select(are_nan(x), (vi32)x, (vi32)vf32_max(x, pooled));
}

/* A strip's way along the rows, in copies that no store can alias. */
typedef struct cursor {
    bv_row_list rows, later_rows; /* `rows.entries` moves on */
    const float *weight;
    int64_t lead, end, scale_at, last_at;
    const strip *strip;
    vf32 one;
} cursor;

BV_INLINE cursor cursor_at(variant v, const bv_row_format *f, const bv_row_bags *bags,
                           const strip *s) {
    const int64_t first = bags->bounds[s->first_bag];
    cursor c = {.rows = bags->rows,
                .later_rows = bags->rows,
                .strip = s,
                .weight = v.weighted ? bags->weights + first : NULL,
                .lead = bags->lead,
                .end = s->end,
                .scale_at = f->scale_at - f->codes_at - s->skipped,
                .last_at = (int64_t)((uint64_t)s->last * v.bits / 8)};
    static const volatile float one = 1; /* or compilers would turn its products into sums again */
    c.one = vf32_splat(v.type == BV_U8 ? one : 1);
    c.rows.entries += first;
    c.rows.first += f->codes_at + s->skipped;
    c.later_rows.first += s->skipped;
    return c;
}

BV_INLINE void pool_row(variant v, cursor *c, int vectors, int64_t count, bool cached,
                        bool is_first, vf32 zero, vf32 *pooled) {
    const int64_t vector_bytes = V_LANES * v.bits / 8, *next = c->rows.entries;
    uint64_t entry = bv_load_entry(next);
    if (__builtin_expect(entry >= c->rows.limit, 0)) { /* leaving the loop would cost it a jump */
        *c->strip->is_sound = false;
        entry = 0;
    }
    const char *values = as_base(bv_row_address(c->rows, entry));
    prefetch_strip(as_base(bv_row_address(c->later_rows, bv_load_entry(next + c->lead))),
                   vectors * vector_bytes, c->end, v.type == BV_U8, cached);
    vf32 factor, bias = {0};
    load_factors(v, values + c->scale_at, v.weighted ? *c->weight++ : 1, &factor, &bias);
    BV_UNROLL
    for (int k = 0; k < vectors; k++) {
        const int64_t at = k < vectors - 1 || k == 0 ? k * vector_bytes : c->last_at;
        vf32 start = v.sums ? pooled[k] : zero;
        if (v.type == BV_U8)
            start = add_bias(start, bias, c->one, !is_first && vectors >= 6 && k % 2);
        pooled[k] = pool_vector(v, pooled[k], start,
                                load_row_values(v.type, v.bits, values + at, count), factor);
    }
    c->rows.entries = as_base(next + 1);
}

/* A NaN among sums of bfloat16 is quiet and has no low bits, so rounding needs no care for it. */
BV_INLINE vu16_half narrow_sums(bv_type type, vf32 sums) {
    const vu32 bits = (vu32)sums;
    return type == BV_F16 ? vf32_to_f16(sums)
                          : vu32_to_u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* With `peels`, a bag's first row has code of its own, which adds its bias to 0 only once. */
BV_INLINE void pool_strip(variant v, const bv_row_format *f, const bv_row_bags *bags,
                          const strip *s, int vectors, int64_t count, bool cached, bool peels) {
    const int64_t last = s->last, stride = bags->stride, *entries = bags->rows.entries;
    const bool is_scattered = stride != f->dim; /* and so beyond the hardware prefetcher */
    const vf32 zero = vf32_splat(bags->zero);
    const int64_t *bound = bags->bounds + s->first_bag, *last_bound = bags->bounds + s->end_bag;
    const bool narrows = v.sums && v.bits == 16 && bags->halves;
    const int64_t size = narrows ? sizeof *bags->halves : sizeof *bags->out;
    char *out = (narrows ? (char *)bags->halves : (char *)bags->out) +
                (s->first_bag * stride + s->column) * size;
    for (cursor c = cursor_at(v, f, bags, s); bound != last_bound; out += stride * size) {
        const int64_t *stop = entries + *++bound;
        vf32 pooled[MOST_VECTORS];
        if (__builtin_expect(c.rows.entries == stop, 0)) {
            BV_UNROLL
            for (int k = 0; k < vectors; k++)
                pooled[k] = (vf32){0};
        } else {
            BV_UNROLL
            for (int k = 0; k < vectors; k++)
                pooled[k] = v.sums ? zero : vf32_splat(-INFINITY);
            if (peels)
                pool_row(v, &c, vectors, count, cached, true, zero, pooled);
            if (!peels || c.rows.entries != stop)
                do
                    pool_row(v, &c, vectors, count, cached, false, zero, pooled);
                while (c.rows.entries != stop);
        }
        out = as_base(out);
        if (narrows) {
            BV_UNROLL
            for (int k = 0; k < vectors; k++)
                vu16_half_store((uint16_t *)out + (k < vectors - 1 || k == 0 ? k * V_LANES : last),
                                narrow_sums(v.type, pooled[k]), count);
            continue;
        }
        BV_UNROLL
        for (int k = 0; k < vectors; k++)
            vf32_store_part((float *)out + (k < vectors - 1 || k == 0 ? k * V_LANES : last),
                            v.bits < 8 ? vf32_order_fields(pooled[k], v.bits) : pooled[k], count);
        if (__builtin_expect(is_scattered, 0)) {
            const char *later = as_base(out + BAGS_AHEAD * stride * size);
            BV_UNROLL
            for (int at = 0; at < vectors * V_BYTES; at += BV_CACHE_LINE)
                __builtin_prefetch(later + at, 1);
            if (cached)
                __builtin_prefetch(bags->later_ids + (stop - entries) * sizeof(int64_t));
        }
    }
}

/* Plain sums of the commonest types get a copy of each loop for cached rows. The others branch. */
BV_INLINE void pool_strip_anywhere(variant v, const bv_row_format *f, const bv_row_bags *bags,
                                   const strip *s, int vectors) {
    if (v.sums && !v.weighted && v.bits != 16 && v.bits != 2 && bags->cached)
        pool_strip(v, f, bags, s, vectors, V_LANES, true, v.type == BV_U8);
    else
        pool_strip(v, f, bags, s, vectors, V_LANES, bags->cached, false);
}

/* A strip has the most vectors that the registers hold, or any number up to a smaller limit. A
 * plain sum of float32 needs no other register. */
BV_INLINE int widest_strip(variant v) {
    return !v.sums ? 4 : v.type == BV_F32 && !v.weighted ? MOST_VECTORS : V_REGISTERS / 2;
}

BV_INLINE int widest_rest(variant v) { return v.sums && v.bits > 2 ? 8 : 4; }

BV_INLINE void pool_any_strip(variant v, const bv_row_format *f, const bv_row_bags *bags,
                              const strip *s) {
    if (s->count < V_LANES) {
        pool_strip(v, f, bags, s, 1, s->count, bags->cached, false);
        return;
    }
    /* Not a loop, which Clang would unroll too late to keep the accumulators in registers. */
    const bool has_wide_rests = widest_rest(v) == 8;
    if (s->vectors == widest_strip(v))
        pool_strip_anywhere(v, f, bags, s, widest_strip(v));
    else if (s->vectors == 8 && has_wide_rests)
        pool_strip_anywhere(v, f, bags, s, 8);
    else if (s->vectors == 7 && has_wide_rests)
        pool_strip_anywhere(v, f, bags, s, 7);
    else if (s->vectors == 6 && has_wide_rests)
        pool_strip_anywhere(v, f, bags, s, 6);
    else if (s->vectors == 5 && has_wide_rests)
        pool_strip_anywhere(v, f, bags, s, 5);
    else if (s->vectors == 4)
        pool_strip_anywhere(v, f, bags, s, 4);
    else if (s->vectors == 3)
        pool_strip_anywhere(v, f, bags, s, 3);
    else if (s->vectors == 2)
        pool_strip_anywhere(v, f, bags, s, 2);
    else
        pool_strip_anywhere(v, f, bags, s, 1);
}

/* ---- Bags of one row ---- */

BV_INLINE void gather_vector(variant v, bool narrows, const char *values, int64_t column,
                             vf32 factor, vf32 start, void *out) {
    const vf32 loaded =
        load_row_values(v.type, v.bits, values + (uint64_t)column * v.bits / 8, V_LANES);
    const vf32 x = pool_vector(v, start, start, loaded, factor);
    if (narrows)
        vu16_half_store((uint16_t *)out + column, narrow_sums(v.type, x), V_LANES);
    else
        vf32_store((float *)out + column, v.bits < 8 ? vf32_order_fields(x, v.bits) : x);
}

/* These need no accumulators. So a row of several strips is written in one stream instead. */
BV_INLINE bool gather_rows(variant v, bool narrows, const bv_row_format *f,
                           const bv_row_bags *bags) {
    enum { RUN = 8 * V_LANES };
    const bv_row_list rows = bags->rows;
    const int64_t dim = f->dim, codes_at = f->codes_at, scale_at = f->scale_at, lead = bags->lead,
                  last_byte = f->bytes - 1, stride = bags->stride * (narrows ? 2 : 4);
    const int64_t *next = rows.entries + bags->bounds[0], *end = next + bags->count;
    const vf32 zero = vf32_splat(bags->zero);
    for (char *out = narrows ? (char *)bags->halves : (char *)bags->out; next != end;
         next++, out += stride) {
        const uint64_t entry = bv_load_entry(next);
        if (__builtin_expect(entry >= rows.limit, 0))
            return false;
        const char *row = bv_row_address(rows, entry), *values = row + codes_at,
                   *later = bv_row_address(rows, bv_load_entry(next + lead));
        vf32 factor, bias = {0};
        load_factors(v, row + scale_at, 1, &factor, &bias);
        const vf32 start = v.type == BV_U8 ? zero + bias : zero;
        __builtin_prefetch(later + last_byte);
        int64_t column = 0;
        for (; column + RUN <= dim; column += RUN) {
            const int64_t skipped = (int64_t)((uint64_t)column * v.bits / 8);
            prefetch_strip(as_base(later + skipped), RUN * v.bits / 8, 0, false, true);
            const char *from = as_base(values + skipped);
            char *to = as_base(out + column * (narrows ? 2 : 4));
            BV_UNROLL
            for (int at = 0; at < RUN; at += V_LANES)
                gather_vector(v, narrows, from, at, factor, start, to);
        }
        for (; column < dim; column += V_LANES) {
            __builtin_prefetch(later + (uint64_t)column * v.bits / 8);
            gather_vector(v, narrows, values, bv_min(column, dim - V_LANES), factor, start, out);
        }
    }
    return true;
}

BV_INLINE bool gather_any_rows(variant v, const bv_row_format *f, const bv_row_bags *bags) {
    return v.bits == 16 && bags->halves ? gather_rows(v, true, f, bags)
                                        : gather_rows(v, false, f, bags);
}

static bool can_gather(const bv_row_format *f, const bv_row_bags *bags) {
    const int64_t *bounds = bags->bounds;
    const variant v = {f->type, f->bits, f->half_scale, true, false};
    if (f->dim <= widest_strip(v) * V_LANES || !can_overlap_vectors(f) || bags->weights ||
        !bags->cached || bags->stride != f->dim || bounds[bags->count] - bounds[0] != bags->count)
        return false;
    int64_t differences = 0;
    for (int64_t i = 0; i < bags->count; i++)
        differences |= bounds[i + 1] - bounds[i] - 1;
    return differences == 0;
}

/* ---- Choosing ---- */

typedef void strip_function(const bv_row_format *f, const bv_row_bags *bags, const strip *s);

typedef struct row_functions {
    strip_function *sum, *weighted_sum, *max;
    bool (*gather)(const bv_row_format *f, const bv_row_bags *bags);
} row_functions;

/* The arguments are a variant's first three fields. */
#define DEFINE_ROW_FUNCTIONS(name, ...)                                                            \
    static void sum_##name(const bv_row_format *f, const bv_row_bags *bags, const strip *s) {      \
        pool_any_strip((variant){__VA_ARGS__, true, false}, f, bags, s);                           \
    }                                                                                              \
    static void weighted_sum_##name(const bv_row_format *f, const bv_row_bags *bags,               \
                                    const strip *s) {                                              \
        pool_any_strip((variant){__VA_ARGS__, true, true}, f, bags, s);                            \
    }                                                                                              \
    static void max_##name(const bv_row_format *f, const bv_row_bags *bags, const strip *s) {      \
        pool_any_strip((variant){__VA_ARGS__, false, false}, f, bags, s);                          \
    }                                                                                              \
    static bool gather_##name(const bv_row_format *f, const bv_row_bags *bags) {                   \
        return gather_any_rows((variant){__VA_ARGS__, true, false}, f, bags);                      \
    }                                                                                              \
    static const row_functions name##_functions = {sum_##name, weighted_sum_##name, max_##name,    \
                                                   gather_##name}

DEFINE_ROW_FUNCTIONS(f32, BV_F32, 32, false);
DEFINE_ROW_FUNCTIONS(f16, BV_F16, 16, false);
DEFINE_ROW_FUNCTIONS(bf16, BV_BF16, 16, false);
DEFINE_ROW_FUNCTIONS(u8, BV_U8, 8, false);
DEFINE_ROW_FUNCTIONS(u8_half_scale, BV_U8, 8, true);
DEFINE_ROW_FUNCTIONS(u4, BV_U8, 4, true);
DEFINE_ROW_FUNCTIONS(u2, BV_U8, 2, true);

static const row_functions *functions_for(const bv_row_format *f) {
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

static bool has_aligned_rows(const bv_row_format *f, const bv_row_bags *bags) {
    if (bags->bounds[0] == bags->bounds[bags->count])
        return true;
    const char *row =
        bv_row_address(bags->rows, bv_load_entry(bags->rows.entries + bags->bounds[0]));
    return ((uintptr_t)row | f->bytes) % BV_CACHE_LINE == 0;
}

/* Takes as few strips as it can, since a narrow one is bound by FMA latency. A partial load is the
 * last resort: it is slow, or when masked stalls on a line that it does not need. Gives the
 * next column. */
static int64_t place_strip(variant v, const bv_row_format *f, bool aligned, int64_t column,
                           strip *s) {
    const int64_t whole = can_overlap_vectors(f) ? f->dim : f->dim & -V_LANES;
    const int64_t left = bv_ceil_div(whole - column, V_LANES);
    s->vectors = left >= widest_strip(v) ? widest_strip(v) : bv_clamp(left, 1, widest_rest(v));
    s->count = left > 0 ? V_LANES : f->dim - whole;
    const int64_t last = left > 0 ? bv_min(column + s->vectors * V_LANES, whole) - V_LANES : column;
    s->column = bv_min(column, last);
    s->last = last - s->column;
    s->skipped = s->column * f->bits / 8;
    /* The line of a row's last byte goes with the strip that first needs it, for its scale or for
     * its values. Prefetching a line twice is not free. */
    const bool fetches_end = f->type == BV_U8 ? column == 0 : !aligned && last + s->count == f->dim;
    s->end = fetches_end ? f->bytes - 1 - s->skipped : 0;
    return last + s->count;
}

static bool pool_bags(strip_function *pool, bool sums, const bv_row_format *f,
                      const bv_row_bags *bags) {
    const variant v = {f->type, f->bits, f->half_scale, sums, bags->weights != NULL};
    const bool aligned = has_aligned_rows(f, bags);
    bool is_sound = true;
    for (int64_t column = 0; column < f->dim;) {
        strip strips[STRIPS_AT_ONCE];
        int count = 0;
        for (; count < STRIPS_AT_ONCE && column < f->dim; count++) {
            column = place_strip(v, f, aligned, column, &strips[count]);
            strips[count].is_sound = &is_sound;
        }
        /* Strips share lines, so a pass is shorter than the prefetch distance. */
        for (int64_t first = 0, taken; first < bags->count; first += taken) {
            taken = count == 1
                        ? bags->count
                        : bv_bags_within(bags->bounds + first, bags->count - first, ROWS_PER_PASS);
            for (strip *s = strips; s < strips + count; s++) {
                s->first_bag = first;
                s->end_bag = first + taken;
                pool(f, bags, s);
            }
        }
    }
    return is_sound;
}

static bool sum(const bv_row_format *format, const bv_row_bags *bags) {
    const row_functions *functions = functions_for(format);
    if (can_gather(format, bags))
        return functions->gather(format, bags);
    return pool_bags(bags->weights ? functions->weighted_sum : functions->sum, true, format, bags);
}

static bool max(const bv_row_format *format, const bv_row_bags *bags) {
    BV_ASSERT(!bags->weights);
    return pool_bags(functions_for(format)->max, false, format, bags);
}

const bv_row_kernels BV_TIERED(bv_row_kernels) = {sum, max};
