/* Scores are held transposed, with a query in each lane. So the softmax needs no horizontal
 * reduction, and no key is padded. All of a tile's scores come before its first exponential, which
 * spares the rescaling of an online softmax, whose rounding would depend on the padding. */
#include "dense/kernels/attention.h"

#include "simd/words.h"

enum { KEY_RUN = 96 }; /* whose weights and a panel of values stay in L1 */

BV_INLINE vf32 biased(const bv_scoring *scoring, bool is_plain, vf32 score, vf32 bias) {
    return !is_plain && scoring->bias_replaces ? vf32_select(bias != 0, bias, score) : score + bias;
}

/* Turns products into scores. A plain one has no softcap, and its biases are added. */
BV_INLINE void score_keys(const bv_attention_block *block, int64_t query, int64_t first,
                          int64_t count, bool is_int16, bool is_plain, int vectors, vf32 *most) {
    const bv_attention_block b = *block; /* which no store can alias */
    vf32 scales[TILE_VECTORS];
    V_EACH(v, vectors)
    scales[v] = is_int16 ? vf32_load(b.q_scales + query + v * V_LANES) * b.scoring.scale
                         : vf32_splat(b.scoring.scale);
    vf32 largest[TILE_VECTORS];
    V_EACH(v, vectors) largest[v] = most[v];
    for (int64_t key = first; key < first + count; key++) {
        BV_UNROLL
        for (int64_t v = 0; v < vectors; v++) {
            float *at = b.scores + key * TILE_WIDTH + v * V_LANES;
            vf32 score = is_int16 ? vf32_from_i32(vi32_load(at)) * b.k_scales[key] : vf32_load(at);
            score *= scales[v];
            if (!is_plain && b.scoring.softcap != 0)
                score = b.scoring.softcap * vf32_tanh(score / b.scoring.softcap);
            if (b.bias)
                score = biased(&b.scoring, is_plain, score,
                               load_across_panels(b.bias + query * b.keys + key * BV_PANEL,
                                                  b.keys * BV_PANEL, v));
            if (b.key_bias)
                score = biased(&b.scoring, is_plain, score,
                               vf32_splat(b.key_bias[key * b.key_bias_stride]));
            largest[v] = vf32_max(score, largest[v]);
            vf32_store(at, score);
        }
    }
    V_EACH(v, vectors) most[v] = largest[v];
}

static __attribute__((noinline)) void score_rare_keys(const bv_attention_block *block,
                                                      int64_t query, int64_t first, int64_t count,
                                                      int vectors, vf32 *most) {
    if (vectors == TILE_VECTORS)
        score_keys(block, query, first, count, block->k_scales, false, TILE_VECTORS, most);
    else
        score_keys(block, query, first, count, block->k_scales, false, TILE_VECTORS / 2, most);
}

/* Of each query, over the keys. The last two are of int16's weights, times their values' scales. */
typedef struct tallies {
    vf32 most_score[TILE_VECTORS], total[TILE_VECTORS];
    vf32 most_scaled[TILE_VECTORS], total_scaled[TILE_VECTORS];
} tallies;

BV_INLINE void weigh_group(float *scores, const float *v_scales, bool is_int16, int keys,
                           int vectors, tallies *t) {
    const int count = keys * vectors;
    vf32 weights[V_GROUP];
    V_EACH(i, count)
    weights[i] = vf32_load(scores + i / vectors * TILE_WIDTH + i % vectors * V_LANES) -
                 t->most_score[i % vectors];
    vf32_group_exp_nonpositive(weights, count);
    V_EACH(i, count) {
        const int64_t v = i % vectors;
        t->total[v] += weights[i];
        if (is_int16) {
            weights[i] *= v_scales[i / vectors];
            t->total_scaled[v] += weights[i];
            t->most_scaled[v] = vf32_max(weights[i], t->most_scaled[v]);
        }
        vf32_store(scores + i / vectors * TILE_WIDTH + v * V_LANES, weights[i]);
    }
}

BV_INLINE void weigh_keys(float *scores, const float *v_scales, bool is_int16, int64_t count,
                          int vectors, tallies *t) {
    const int group = V_GROUP / vectors;
    int64_t key = 0;
    for (; key + group <= count; key += group)
        weigh_group(scores + key * TILE_WIDTH, is_int16 ? v_scales + key : NULL, is_int16, group,
                    vectors, t);
    for (; group > 1 && key < count; key++)
        weigh_group(scores + key * TILE_WIDTH, is_int16 ? v_scales + key : NULL, is_int16, 1,
                    vectors, t);
}

/* In place, to half as many rows. */
BV_INLINE void round_weights(float *weights, int64_t count, int vectors, const vf32 *factors) {
    for (int64_t key = 0; key < count; key += 2) {
        V_EACH(v, vectors) {
            const float *at = weights + key * TILE_WIDTH + v * V_LANES;
            const vf32 next = key + 1 < count ? vf32_load(at + TILE_WIDTH) : (vf32){0};
            vf32_store(weights + key / 2 * TILE_WIDTH + v * V_LANES,
                       vf32_round_pair(vf32_load(at), factors[v], next, factors[v]));
        }
    }
}

/* Adding 0 clears the sign that a weight of 0 could otherwise change. */
BV_INLINE void normalize(const bv_attention_block *b, bool is_int16, int64_t query, int64_t queries,
                         const float *totals, const float *factors) {
    const int64_t size = b->value_size, sum_stride = bv_round_up(size, BV_PANEL);
    for (int64_t r = 0; r < queries; r++) {
        const float *sums = b->sums + r * sum_stride;
        float *out = b->out + (query + r) * b->out_stride;
        if (bv_zeroes_row(b->scoring.zeroed, totals[r])) {
            memset(out, 0, size * sizeof *out);
            continue;
        }
        const vf32 factor = vf32_splat(factors[r]);
        for (int64_t i = 0; i < size; i += V_LANES) {
            const vf32 sum = is_int16 ? vf32_from_i32(vi32_load(sums + i)) : vf32_load(sums + i);
            vf32_store_part(out + i, vf32_fma(sum, factor, (vf32){0}), size - i);
        }
    }
}

/* The rows lie far apart, and another core may have their lines. */
static void prefetch_results(const bv_attention_block *b, int64_t query, int64_t queries) {
    for (int64_t r = query; r < query + queries; r++)
        for (int64_t i = 0; i < b->value_size; i += BV_CACHE_LINE / sizeof(float))
            __builtin_prefetch(b->out + r * b->out_stride + i, 1);
}

BV_INLINE int64_t run_of(int64_t keys, int64_t most, int64_t unit) {
    return keys <= most ? most : bv_even_block(keys, most, unit);
}

BV_INLINE void attend_tile(const bv_attention_block *b, bool is_int16, int64_t query, int vectors) {
    const int64_t queries = bv_min(TILE_WIDTH, b->queries - query);
    vf32 most[TILE_VECTORS];
    V_EACH(v, vectors) most[v] = vf32_splat(-INFINITY);
    for (int64_t key = 0, run = run_of(b->keys, KEY_RUN, TILE_ROWS); key < b->keys; key += run) {
        const int64_t count = bv_min(run, b->keys - key);
        b->product->multiply(&(bv_tile_product){count, queries, b->size, b->k + key * b->size,
                                                b->q + query * b->size, b->size * BV_PANEL,
                                                b->scores + key * TILE_WIDTH, TILE_WIDTH});
        if (b->scoring.softcap == 0 && !b->scoring.bias_replaces)
            score_keys(b, query, key, count, is_int16, true, vectors, most);
        else
            score_rare_keys(b, query, key, count, vectors, most);
    }
    tallies t = {0};
    V_EACH(v, vectors) t.most_score[v] = vf32_select(most[v] == -INFINITY, (vf32){0}, most[v]);
    prefetch_results(b, query, queries);

    vf32 to_codes[TILE_VECTORS];
    if (is_int16) {
        weigh_keys(b->scores, b->v_scales, true, b->keys, vectors, &t);
        V_EACH(v, vectors)
        to_codes[v] =
            vf32_min(INT16_MAX / t.most_scaled[v], (float)BV_MOST_WEIGHT_SUM / t.total_scaled[v]);
    }
    const int64_t per_word = is_int16 ? 2 : 1, run = run_of(b->keys, per_word * KEY_RUN, 2);
    for (int64_t key = 0; key < b->keys; key += run) {
        const int64_t count = bv_min(run, b->keys - key);
        float *weights = b->scores + key * TILE_WIDTH;
        if (is_int16)
            round_weights(weights, count, vectors, to_codes);
        else
            weigh_keys(weights, NULL, false, count, vectors, &t);
        for (int64_t i = 0; i < b->value_size; i += TILE_WIDTH)
            b->product->multiply(&(bv_tile_product){
                queries, b->value_size - i, bv_ceil_div(count, per_word), weights,
                b->v + i / BV_PANEL * b->v_panel_stride + key / per_word * BV_PANEL,
                b->v_panel_stride, b->sums + i, bv_round_up(b->value_size, BV_PANEL),
                .is_transposed = true, .accumulates = key > 0});
    }
    float totals[TILE_WIDTH], factors[TILE_WIDTH];
    V_EACH(v, vectors) {
        const vf32 divisor = is_int16 ? t.total[v] * to_codes[v] : t.total[v];
        vf32_store(totals + v * V_LANES, t.total[v]);
        vf32_store(factors + v * V_LANES, 1 / divisor);
    }
    normalize(b, is_int16, query, queries, totals, factors);
}

BV_INLINE void attend_as(const bv_attention_block *block, bool is_int16) {
    for (int64_t query = 0; query < block->queries; query += TILE_WIDTH)
        if (block->queries - query > TILE_WIDTH / 2)
            attend_tile(block, is_int16, query, TILE_VECTORS);
        else
            attend_tile(block, is_int16, query, TILE_VECTORS / 2);
}

static void attend(const bv_attention_block *block) {
    BV_ASSERT(block->keys > 0 && block->queries <= BV_QUERY_BLOCK);
    BV_ASSERT(!block->k_scales || block->keys <= BV_MOST_INT16_KEYS);
    if (block->k_scales)
        attend_as(block, true);
    else
        attend_as(block, false);
}

const bv_attention_kernel BV_TIERED(bv_attention_kernel) = {attend};
