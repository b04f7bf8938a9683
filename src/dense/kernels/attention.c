/* Scores are held transposed, with a query in each lane. So the softmax needs no horizontal
 * reduction, and no key is padded. All of a tile's scores come before its first exponential, which
 * spares the rescaling of an online softmax, whose rounding would depend on the padding. */
#include "dense/kernels/attention.h"

#include "simd/math.h"

enum {
    TILE_ROWS = 6,
    TILE_WIDTH = V_LANES == 16 ? 2 * BV_PANEL : BV_PANEL,
    TILE_VECTORS = TILE_WIDTH / V_LANES,
    PANEL_VECTORS = BV_PANEL / V_LANES,
    KEY_RUN = 96, /* whose weights and a panel of values stay in L1 */
};

/* C = A B, or C += A B, for a tile's width of B, which is in panels. */
typedef struct product {
    int64_t rows, depth;
    const float *a, *b;
    int64_t panel_stride;
    float *c;
    int64_t c_stride;
    bool accumulates;
} product;

BV_INLINE vf32 load_across_panels(const float *row, int64_t panel_stride, int64_t vector) {
    return vf32_load(row + vector / PANEL_VECTORS * panel_stride +
                     vector % PANEL_VECTORS * V_LANES);
}

/* A is [rows][depth], or if transposed [depth][TILE_WIDTH]. */
BV_INLINE void multiply_tile(const product *p, bool is_transposed, int64_t row, int rows,
                             int vectors) {
    const int64_t depth = p->depth, panel_stride = p->panel_stride, c_stride = p->c_stride;
    const int64_t row_step = is_transposed ? 1 : depth, step = is_transposed ? TILE_WIDTH : 1;
    const float *a = p->a + row * row_step, *b = p->b;
    float *c = p->c + row * c_stride;
    vf32 sums[TILE_ROWS][TILE_VECTORS];
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            sums[r][v] = is_transposed && p->accumulates ? vf32_load(c + r * c_stride + v * V_LANES)
                                                         : (vf32){0};
    }
    for (int64_t k = 0; k < depth; k++, a += step, b += BV_PANEL) {
        vf32 columns[TILE_VECTORS];
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            columns[v] = load_across_panels(b, panel_stride, v);
        BV_UNROLL
        for (int r = 0; r < rows; r++) {
            const vf32 x = vf32_splat(a[r * row_step]);
            BV_UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] = vf32_fma(x, columns[v], sums[r][v]);
        }
    }
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            vf32_store(c + r * c_stride + v * V_LANES, sums[r][v]);
    }
}

BV_INLINE void multiply_rows(const product *p, bool is_transposed, int vectors) {
    for (int64_t row = 0, count; row < p->rows; row += count) {
        /* A short tile waits on its own latency, so the last two share what is left. */
        const int64_t left = p->rows - row;
        count = left <= TILE_ROWS ? left : left < 2 * TILE_ROWS - 1 ? (left + 1) / 2 : TILE_ROWS;
        if (count == 6)
            multiply_tile(p, is_transposed, row, 6, vectors);
        else if (count == 5)
            multiply_tile(p, is_transposed, row, 5, vectors);
        else if (count == 4)
            multiply_tile(p, is_transposed, row, 4, vectors);
        else if (count == 3)
            multiply_tile(p, is_transposed, row, 3, vectors);
        else if (count == 2)
            multiply_tile(p, is_transposed, row, 2, vectors);
        else
            multiply_tile(p, is_transposed, row, 1, vectors);
    }
}

static __attribute__((noinline)) void multiply(const product *p, bool is_transposed,
                                               int64_t columns) {
    const bool is_whole = columns > TILE_WIDTH / 2;
    if (is_transposed && is_whole)
        multiply_rows(p, true, TILE_VECTORS);
    else if (is_transposed)
        multiply_rows(p, true, TILE_VECTORS / 2);
    else if (is_whole)
        multiply_rows(p, false, TILE_VECTORS);
    else
        multiply_rows(p, false, TILE_VECTORS / 2);
}

/* ---- The softmax of a tile's width of queries, a run of keys at a time ---- */

BV_INLINE vf32 biased(const bv_scoring *scoring, bool is_plain, vf32 score, vf32 bias) {
    return !is_plain && scoring->bias_replaces ? vf32_select(bias != 0, bias, score) : score + bias;
}

/* Turns products into scores. A plain one has no softcap, and its biases are added. */
BV_INLINE void score_keys(const bv_attention_block *block, int64_t query, int64_t first,
                          int64_t count, bool is_plain, int vectors, vf32 *most) {
    const bv_attention_block b = *block; /* which no store can alias */
    for (int64_t key = first; key < first + count; key++) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++) {
            float *at = b.scores + key * TILE_WIDTH + v * V_LANES;
            vf32 score = vf32_load(at) * b.scoring.scale;
            if (!is_plain && b.scoring.softcap != 0)
                score = b.scoring.softcap * vf32_tanh(score / b.scoring.softcap);
            if (b.bias)
                score = biased(&b.scoring, is_plain, score,
                               load_across_panels(b.bias + query * b.keys + key * BV_PANEL,
                                                  b.keys * BV_PANEL, v));
            if (b.key_bias)
                score = biased(&b.scoring, is_plain, score,
                               vf32_splat(b.key_bias[key * b.key_bias_stride]));
            most[v] = vf32_max(score, most[v]);
            vf32_store(at, score);
        }
    }
}

BV_INLINE void weigh_keys(float *scores, int64_t count, int vectors, const vf32 *most,
                          vf32 *totals) {
    for (int64_t key = 0; key < count; key++, scores += TILE_WIDTH) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++) {
            const vf32 weight = vf32_exp_nonpositive(vf32_load(scores + v * V_LANES) - most[v]);
            totals[v] += weight;
            vf32_store(scores + v * V_LANES, weight);
        }
    }
}

/* Adding 0 clears the sign that a weight of 0 could otherwise change. */
static void normalize(const bv_attention_block *b, int64_t query, int64_t queries,
                      const float *totals) {
    const int64_t size = b->value_size, sum_stride = bv_round_up(size, BV_PANEL);
    for (int64_t r = 0; r < queries; r++) {
        const float *sums = b->sums + r * sum_stride;
        float *out = b->out + (query + r) * b->out_stride;
        if (bv_zeroes_row(b->scoring.zeroed, totals[r])) {
            memset(out, 0, size * sizeof *out);
            continue;
        }
        const vf32 factor = vf32_splat(1 / totals[r]);
        for (int64_t i = 0; i < size; i += V_LANES)
            vf32_store_part(out + i, vf32_fma(vf32_load(sums + i), factor, (vf32){0}), size - i);
    }
}

BV_INLINE void attend_tile(const bv_attention_block *b, int64_t query, int vectors) {
    const int64_t queries = bv_min(TILE_WIDTH, b->queries - query);
    const int64_t run = b->keys <= KEY_RUN ? KEY_RUN : bv_even_block(b->keys, KEY_RUN, TILE_ROWS);
    vf32 most[TILE_VECTORS], totals[TILE_VECTORS] = {0};
    for (int v = 0; v < vectors; v++)
        most[v] = vf32_splat(-INFINITY);
    for (int64_t key = 0; key < b->keys; key += run) {
        const int64_t count = bv_min(run, b->keys - key);
        multiply(&(product){count, b->size, b->k + key * b->size, b->q + query * b->size,
                            b->size * BV_PANEL, b->scores + key * TILE_WIDTH, TILE_WIDTH},
                 false, queries);
        if (b->scoring.softcap == 0 && !b->scoring.bias_replaces)
            score_keys(b, query, key, count, true, vectors, most);
        else
            score_keys(b, query, key, count, false, vectors, most);
    }
    for (int v = 0; v < vectors; v++)
        most[v] = vf32_select(most[v] == -INFINITY, (vf32){0}, most[v]);
    for (int64_t key = 0; key < b->keys; key += run) {
        const int64_t count = bv_min(run, b->keys - key);
        float *weights = b->scores + key * TILE_WIDTH;
        weigh_keys(weights, count, vectors, most, totals);
        for (int64_t i = 0; i < b->value_size; i += TILE_WIDTH)
            multiply(&(product){queries, count, weights,
                                b->v + i / BV_PANEL * b->v_panel_stride + key * BV_PANEL,
                                b->v_panel_stride, b->sums + i,
                                bv_round_up(b->value_size, BV_PANEL), key > 0},
                     true, b->value_size - i);
    }
    float lanes[TILE_WIDTH];
    for (int64_t v = 0; v < vectors; v++)
        vf32_store(lanes + v * V_LANES, totals[v]);
    normalize(b, query, queries, lanes);
}

static void attend(const bv_attention_block *block) {
    BV_ASSERT(block->keys > 0 && block->queries <= BV_QUERY_BLOCK);
    for (int64_t query = 0; query < block->queries; query += TILE_WIDTH)
        if (block->queries - query > TILE_WIDTH / 2)
            attend_tile(block, query, TILE_VECTORS);
        else
            attend_tile(block, query, TILE_VECTORS / 2);
}

const bv_attention_kernel BV_TIERED(bv_attention_kernel) = {attend};
