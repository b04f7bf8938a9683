#include "dense/kernels/attention.h"

#include "simd/math.h"

static float in_panels(const float *panels, int64_t panel_stride, int64_t row, int64_t column) {
    return panels[column / BV_PANEL * panel_stride + row * BV_PANEL + column % BV_PANEL];
}

static float biased(const bv_scoring *scoring, float score, float bias) {
    return scoring->bias_replaces && bias != 0 ? bias : score + bias;
}

static float score_of(const bv_attention_block *b, int64_t query, int64_t key) {
    const bv_scoring *scoring = &b->scoring;
    float score = 0;
    for (int64_t i = 0; i < b->size; i++)
        score = fmaf(b->k[key * b->size + i], in_panels(b->q, b->size * BV_PANEL, i, query), score);
    score *= scoring->scale;
    if (scoring->softcap != 0)
        score = scoring->softcap * bv_tanh(score / scoring->softcap);
    if (b->bias)
        score = biased(scoring, score, in_panels(b->bias, b->keys * BV_PANEL, key, query));
    return b->key_bias ? biased(scoring, score, b->key_bias[key * b->key_bias_stride]) : score;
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
        for (int64_t i = 0; i < b->value_size; i++) {
            float sum = 0;
            for (int64_t key = 0; key < b->keys; key++)
                sum = fmaf(weights[key], in_panels(b->v, b->v_panel_stride, key, i), sum);
            b->out[query * b->out_stride + i] =
                bv_zeroes_row(b->scoring.zeroed, total) ? 0 : fmaf(sum, 1 / total, 0);
        }
    }
}

const bv_attention_kernel BV_TIERED(bv_attention_kernel) = {attend};
