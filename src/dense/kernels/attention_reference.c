#include "dense/kernels/attention.h"

#include "simd/math.h"

static const float *in_panels(const float *panels, int64_t panel_stride, int64_t row,
                              int64_t column) {
    return panels + column / BV_PANEL * panel_stride + row * BV_PANEL + column % BV_PANEL;
}

static int32_t code_in(const float *word, int64_t half) {
    int16_t codes[2];
    memcpy(codes, word, sizeof codes);
    return codes[half];
}

static float scaled_product(const bv_attention_block *b, int64_t query, int64_t key) {
    float sum = 0;
    uint32_t whole = 0; /* it wraps only on the codes of NaN */
    for (int64_t i = 0; i < b->size; i++) {
        const float *k = b->k + key * b->size + i,
                    *q = in_panels(b->q, b->size * BV_PANEL, i, query);
        if (b->k_scales)
            whole += (uint32_t)(code_in(k, 0) * code_in(q, 0)) +
                     (uint32_t)(code_in(k, 1) * code_in(q, 1));
        else
            sum = fmaf(*k, *q, sum);
    }
    return b->k_scales
               ? (float)(int32_t)whole * b->k_scales[key] * (b->q_scales[query] * b->scoring.scale)
               : sum * b->scoring.scale;
}

static float biased(const bv_scoring *scoring, float score, float bias) {
    return scoring->bias_replaces && bias != 0 ? bias : score + bias;
}

static float score_of(const bv_attention_block *b, int64_t query, int64_t key) {
    const bv_scoring *scoring = &b->scoring;
    float score = scaled_product(b, query, key);
    if (scoring->softcap != 0)
        score = scoring->softcap * bv_tanh(score / scoring->softcap);
    if (b->bias)
        score = biased(scoring, score, *in_panels(b->bias, b->keys * BV_PANEL, key, query));
    return b->key_bias ? biased(scoring, score, b->key_bias[key * b->key_bias_stride]) : score;
}

/* Leaves whole numbers, and returns the factor that they took. */
static float round_weights(const bv_attention_block *b, float *weights) {
    float most = 0, total = 0;
    for (int64_t key = 0; key < b->keys; key++) {
        weights[key] *= b->v_scales[key];
        most = weights[key] > most ? weights[key] : most;
        total += weights[key];
    }
    const float by_most = INT16_MAX / most, by_total = BV_MOST_WEIGHT_SUM / total;
    const float factor = by_most < by_total ? by_most : by_total;
    for (int64_t key = 0; key < b->keys; key++)
        weights[key] = fmaf(weights[key], factor, 0x1.8p23F) - 0x1.8p23F;
    return factor;
}

static float weighted_sum(const bv_attention_block *b, const float *weights, int64_t i) {
    float sum = 0;
    double whole = 0;
    for (int64_t key = 0; key < b->keys; key++)
        if (b->v_scales)
            whole += (double)weights[key] *
                     code_in(in_panels(b->v, b->v_panel_stride, key / 2, i), key % 2);
        else
            sum = fmaf(weights[key], *in_panels(b->v, b->v_panel_stride, key, i), sum);
    return b->v_scales ? (float)whole : sum;
}

static void attend(const bv_attention_block *b) {
    for (int64_t query = 0; query < b->queries; query++) {
        float *weights = b->scores, most = -INFINITY, total = 0;
        for (int64_t key = 0; key < b->keys; key++) {
            weights[key] = score_of(b, query, key);
            most = weights[key] > most ? weights[key] : most;
        }
        for (int64_t key = 0; key < b->keys; key++) {
            weights[key] = bv_exp(weights[key] - (most == -INFINITY ? 0 : most));
            total += weights[key];
        }
        const float factor = 1 / (b->v_scales ? total * round_weights(b, weights) : total);
        for (int64_t i = 0; i < b->value_size; i++)
            b->out[query * b->out_stride + i] = bv_zeroes_row(b->scoring.zeroed, total)
                                                    ? 0
                                                    : fmaf(weighted_sum(b, weights, i), factor, 0);
    }
}

const bv_attention_kernel BV_TIERED(bv_attention_kernel) = {attend};
