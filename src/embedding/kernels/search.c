/* The register tile is three vectors of rows by TILE_QUERIES broadcast queries. Its scores reach
 * memory only if one passes its query's bar, which is rare once the first rows have been seen. */
#include "embedding/kernels/search.h"

#include "embedding/kernels/row_vectors.h"
#include "simd/bytes.h"

enum { VECTORS = 3, PANEL_ROWS = VECTORS * V_LANES, TILE_QUERIES = V_REGISTERS / 4 };
_Static_assert((int)PANEL_ROWS <= BV_MOST_PANEL_ROWS, "the driver's lists hold a panel");

/* ---- Packing ----
 * Rows are transposed as 32-bit words, and only then taken apart, so narrow types need fewer
 * shuffles. Float16 is converted first, because its conversion wants adjacent values. */

BV_INLINE void load_factors(const bv_row_format *f, const char *const *rows, vf32 *scale,
                            vf32 *bias) {
    vu32 first = {0}, second = {0};
    BV_UNROLL
    for (int i = 0; i < V_LANES; i++)
        first[i] = load_bits(rows[i] + f->scale_at, 4);
    if (f->half_scale) {
        *scale = vf32_from_f16(vu32_to_u16(first & 0xffff));
        *bias = vf32_from_f16(vu32_to_u16(first >> 16));
        return;
    }
    BV_UNROLL
    for (int i = 0; i < V_LANES; i++)
        second[i] = load_bits(rows[i] + f->scale_at + 4, 4);
    *scale = (vf32)first;
    *bias = (vf32)second;
}

BV_INLINE vf32 value_in_word(bv_type type, int bits, vu32 word, int index, vf32 scale, vf32 bias) {
    if (type == BV_BF16)
        return (vf32)(index ? word & 0xffff0000 : word << 16);
    if (type != BV_U8)
        return (vf32)word;
    return vf32_fma(scale, vf32_from_i32((vi32)(word >> index * bits & ((1U << bits) - 1))), bias);
}

/* Of V_LANES rows, whose values take at least one load's bytes. The last load overlaps the one
 * before it, and ends with them. */
BV_INLINE void pack_lanes(bv_type type, int bits, int64_t dim, const char *const *rows, int64_t at,
                          vf32 scale, vf32 bias, float *panel) {
    const int per_word = type == BV_F16 ? 1 : 32 / bits, step = V_LANES * per_word * bits / 8;
    const int64_t last = bv_max(bv_ceil_div(dim * bits, 8) - step, 0);
    for (int64_t byte = 0;; byte = bv_min(byte + step, last)) {
        vf32 words[V_LANES];
        BV_UNROLL
        for (int i = 0; i < V_LANES; i++)
            words[i] = type == BV_F16 ? vf32_from_f16(vu16_half_load(rows[i] + at + byte, V_LANES))
                                      : vf32_load(rows[i] + at + byte);
        vf32_transpose(words);
        const int64_t column = (int64_t)((uint64_t)byte * 8 / bits);
        float *to = panel + column * PANEL_ROWS;
        BV_UNROLL
        for (int word = 0; word < V_LANES; word++) {
            if (type == BV_U8 && column + (int64_t)word * per_word >= dim)
                break;
            BV_UNROLL
            for (int i = 0; i < per_word; i++, to += PANEL_ROWS)
                vf32_store(to, value_in_word(type, bits, (vu32)words[word], i, scale, bias));
        }
        if (byte == last)
            return;
    }
}

static void pack(const bv_row_format *f, const char *const *rows, float *panel) {
    _Static_assert((int)V_LANES * 2 <= BV_SPARE_PANEL_COLUMNS, "a short row fills a whole load");
    const int64_t bytes = bv_ceil_div(f->dim * f->bits, 8);
    for (int v = 0; v < VECTORS; v++, rows += V_LANES, panel += V_LANES) {
        vf32 scale = {0}, bias = {0};
        if (f->type == BV_U8)
            load_factors(f, rows, &scale, &bias);
        vu8 padded[V_LANES];
        const char *copies[V_LANES], *const *from = rows;
        int64_t at = f->codes_at;
        if (bytes < V_BYTES) {
            for (int i = 0; i < V_LANES; i++) {
                padded[i] = vu8_load_short(rows[i] + at, bytes);
                copies[i] = (const char *)&padded[i];
            }
            from = copies;
            at = 0;
        }
        if (f->type == BV_F32)
            pack_lanes(BV_F32, 32, f->dim, from, at, scale, bias, panel);
        else if (f->type == BV_F16)
            pack_lanes(BV_F16, 16, f->dim, from, at, scale, bias, panel);
        else if (f->type == BV_BF16)
            pack_lanes(BV_BF16, 16, f->dim, from, at, scale, bias, panel);
        else if (f->bits == 8)
            pack_lanes(BV_U8, 8, f->dim, from, at, scale, bias, panel);
        else if (f->bits == 4)
            pack_lanes(BV_U8, 4, f->dim, from, at, scale, bias, panel);
        else
            pack_lanes(BV_U8, 2, f->dim, from, at, scale, bias, panel);
    }
}

/* ---- Norms ---- */

static void add_squares(const float *panel, int64_t dim, vf32 squares[VECTORS]) {
    vf32 sums[VECTORS] = {0};
    for (int64_t column = 0; column < dim; column++) {
        BV_UNROLL
        for (int v = 0; v < VECTORS; v++, panel += V_LANES)
            sums[v] = vf32_fma(vf32_load(panel), vf32_load(panel), sums[v]);
    }
    memcpy(squares, sums, sizeof sums);
}

BV_INLINE vf32 choose(vi32 mask, vf32 yes, vf32 no) {
    return (vf32)vi32_select(mask, (vi32)yes, (vi32)no);
}

static void invert_norms(float *panel, int64_t dim, float *factors) {
    vf32 squares[VECTORS];
    bool rescaled = false;
    add_squares(panel, dim, squares);
    for (int64_t v = 0; v < VECTORS; v++) {
        const vi32 small = squares[v]<BV_FEWEST_SQUARES, large = squares[v]> BV_MOST_SQUARES;
        if (!vu8_signs((vu8)(small | large)))
            continue;
        const vf32 factor = choose(small, vf32_splat(BV_SMALL_ROW_FACTOR),
                                   choose(large, vf32_splat(BV_LARGE_ROW_FACTOR), vf32_splat(1)));
        for (float *x = panel + v * V_LANES; x < panel + dim * PANEL_ROWS; x += PANEL_ROWS)
            vf32_store(x, vf32_load(x) * factor);
        rescaled = true;
    }
    if (rescaled)
        add_squares(panel, dim, squares);
    for (int64_t v = 0; v < VECTORS; v++)
        vf32_store(factors + v * V_LANES,
                   choose(squares[v] == 0, (vf32){0}, 1 / vf32_sqrt(squares[v])));
}

/* ---- Scoring ---- */

typedef struct scan_state {
    int64_t query, hits;
    const char *ahead;
    int64_t ahead_step; /* in bytes, for each column of a tile */
} scan_state;

BV_INLINE void scan_tile(const bv_panel_scan *s, scan_state *state, int queries) {
    const float *panel = s->panel, *query = s->queries + state->query * s->dim;
    const int64_t dim = s->dim, ahead_step = state->ahead_step;
    vf32 sums[TILE_QUERIES][VECTORS];
    BV_UNROLL
    for (int i = 0; i < queries * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] = (vf32){0};
    for (int64_t column = 0; column < dim; column++, panel += PANEL_ROWS) {
        /* Enough for a single tile to cover a panel of float32. */
        BV_UNROLL
        for (int at = 0; at < VECTORS * V_BYTES; at += BV_CACHE_LINE)
            bv_prefetch_to_l2(state->ahead + at);
        state->ahead += ahead_step;
        vf32 rows[VECTORS];
        BV_UNROLL
        for (int64_t v = 0; v < VECTORS; v++)
            rows[v] = vf32_load(panel + v * V_LANES);
        BV_UNROLL
        for (int q = 0; q < queries; q++) {
            const vf32 x = (vf32)vi32_broadcast(query + q * dim + column);
            BV_UNROLL
            for (int v = 0; v < VECTORS; v++)
                sums[q][v] = vf32_fma(rows[v], x, sums[q][v]);
        }
    }
    BV_UNROLL
    for (int q = 0; q < queries; q++, state->query++) {
        vi32 misses = vi32_splat(-1);
        BV_UNROLL
        for (int64_t v = 0; v < VECTORS; v++) {
            if (s->factors)
                sums[q][v] *= vf32_load(s->factors + v * V_LANES);
            misses &= sums[q][v] <= s->bars[state->query];
        }
        if (__builtin_expect(!vu8_signs((vu8)~misses), 1))
            continue;
        BV_UNROLL
        for (int64_t v = 0; v < VECTORS; v++)
            vf32_store(s->hit_scores + state->hits * PANEL_ROWS + v * V_LANES, sums[q][v]);
        s->hit_queries[state->hits++] = (int32_t)state->query;
    }
}

static int64_t scan(const bv_panel_scan *given) {
    const bv_panel_scan copy = *given, *s = &copy; /* which no store can alias */
    const int64_t rest = s->query_count % TILE_QUERIES;
    const int64_t tiles = s->query_count / TILE_QUERIES + rest / 4 + rest / 2 % 2 + rest % 2;
    scan_state state = {0, 0, s->ahead, bv_ceil_div(s->ahead_bytes, tiles * s->dim)};
    while (state.query < s->query_count - rest)
        scan_tile(s, &state, TILE_QUERIES);
    if (TILE_QUERIES > 4 && rest & 4)
        scan_tile(s, &state, 4);
    if (rest & 2)
        scan_tile(s, &state, 2);
    if (rest & 1)
        scan_tile(s, &state, 1);
    return state.hits;
}

/* ---- Screening ---- */

enum { TILE_ROWS = V_REGISTERS / 8 }; /* each has two sums, a scale and a bias */

/* The constants that select a variant. */
typedef struct screened_type {
    bv_type type;
    int bits;
    bool keeps_codes; /* an inner product can take the scale and the bias afterwards */
} screened_type;

typedef struct screened_row {
    const char *values;
    vf32 scale, bias, dot, squares;
} screened_row;

typedef struct screened_lanes {
    vf32 dots, squares;
} screened_lanes;

BV_INLINE void screen_column(screened_type t, const float *query, int64_t column, vi32 fresh,
                             screened_row tile[TILE_ROWS]) {
    const vf32 weights = vf32_load(query + column);
    const uint64_t at =
        t.bits < 8 ? (uint64_t)column * t.bits / 8 : (uint64_t)column * (t.bits / 8);
    BV_UNROLL
    for (screened_row *row = tile; row < tile + TILE_ROWS; row++) {
        vf32 x = load_row_values(t.type, t.bits, row->values + at, V_LANES);
        if (t.bits < 8)
            x = vf32_order_fields(x, t.bits);
        if (t.type == BV_U8 && !t.keeps_codes)
            x = vf32_fma(row->scale, x, row->bias);
        x = (vf32)((vi32)x & fresh);
        row->dot = vf32_fma(x, weights, row->dot);
        row->squares = vf32_fma(x, x, row->squares);
    }
}

/* The squares are those of a row whose every value is as large as its factors allow. */
BV_INLINE screened_lanes apply_factors(const bv_panel_screen *s, int64_t first, vf32 dots) {
    vf32 scale, bias;
    load_factors(s->format, s->rows + first, &scale, &bias);
    const float top_code = (float)((1 << s->format->bits) - 1);
    const vf32 largest = vf32_max(scale, -scale) * top_code + vf32_max(bias, -bias);
    return (screened_lanes){scale * dots + bias * s->query_sum,
                            largest * largest * (float)s->format->dim};
}

/* Of V_LANES rows. The last vector of each overlaps the one before it. */
BV_INLINE screened_lanes screen_lanes(screened_type t, const bv_panel_screen *s, int64_t first) {
    const bv_row_format f = *s->format;
    const int64_t whole = f.dim & -V_LANES, step = TILE_ROWS * V_LANES * t.bits / 8;
    const vi32 all = vi32_splat(-1);
    vf32 dots[V_LANES], squares[V_LANES];
    for (int64_t lane = 0; lane < V_LANES; lane += TILE_ROWS) {
        screened_row tile[TILE_ROWS];
        BV_UNROLL
        for (int i = 0; i < TILE_ROWS; i++) {
            const char *row = s->rows[first + lane + i];
            tile[i] = (screened_row){.values = row + f.codes_at};
            if (t.type == BV_U8 && !t.keeps_codes)
                broadcast_scale_and_bias(f.half_scale, row + f.scale_at, &tile[i].scale,
                                         &tile[i].bias);
        }
        const char *ahead = s->ahead + (first + lane) * f.bytes;
        for (int64_t column = 0; column < whole; column += V_LANES, ahead += step) {
            BV_UNROLL
            for (int64_t at = 0; at < step; at += BV_CACHE_LINE)
                bv_prefetch_to_l2(ahead + at);
            screen_column(t, s->query, column, all, tile);
        }
        bv_prefetch_to_l2(ahead);
        if (whole < f.dim)
            screen_column(t, s->query, f.dim - V_LANES,
                          vi32_keep_first((vi32){0}, whole + V_LANES - f.dim, all), tile);
        BV_UNROLL
        for (int i = 0; i < TILE_ROWS; i++) {
            dots[lane + i] = tile[i].dot;
            squares[lane + i] = tile[i].squares;
        }
    }
    return t.keeps_codes ? apply_factors(s, first, vf32_row_sums(dots))
                         : (screened_lanes){vf32_row_sums(dots), vf32_row_sums(squares)};
}

BV_INLINE screened_lanes screen_codes(int bits, const bv_panel_screen *s, int64_t first) {
    return s->by_cosine ? screen_lanes((screened_type){BV_U8, bits, false}, s, first)
                        : screen_lanes((screened_type){BV_U8, bits, true}, s, first);
}

BV_INLINE screened_lanes screen_any(const bv_panel_screen *s, int64_t first) {
    const bv_row_format *f = s->format;
    return f->type == BV_F32    ? screen_lanes((screened_type){BV_F32, 32, false}, s, first)
           : f->type == BV_F16  ? screen_lanes((screened_type){BV_F16, 16, false}, s, first)
           : f->type == BV_BF16 ? screen_lanes((screened_type){BV_BF16, 16, false}, s, first)
           : f->bits == 8       ? screen_codes(8, s, first)
           : f->bits == 4       ? screen_codes(4, s, first)
                                : screen_codes(2, s, first);
}

static bool may_hit(const bv_panel_screen *s) {
    if (s->format->dim < V_LANES || s->format->dim * s->format->bits % 8)
        return true;
    vi32 misses = vi32_splat(-1);
    for (int64_t first = 0; first < PANEL_ROWS; first += V_LANES) {
        const screened_lanes x = screen_any(s, first);
        const vf32 norms = vf32_sqrt(vf32_max(vf32_splat(BV_FEWEST_SQUARES), x.squares));
        const vf32 most = x.dots + s->margin * norms;
        misses &= x.squares <= BV_MOST_SQUARES;
        misses &= s->by_cosine ? (most <= s->bar * norms) & (x.squares >= BV_FEWEST_SQUARES)
                               : most <= s->bar;
    }
    return vu8_signs((vu8)~misses) != 0;
}

const bv_search_kernels BV_TIERED(bv_search_kernels) = {PANEL_ROWS, pack, invert_norms, scan,
                                                        may_hit};
