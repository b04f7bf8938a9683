/* The scalar tier compiles this with one lane. */
#include "dense/kernels/attention_rounding.h"

#include "simd/lanes.h"
#include "simd/words.h"

enum { BATCH = 16 }; /* of rows, whose reductions and divisions overlap */

/* Also gives the reciprocals. */
BV_INLINE void choose_scales(const bv_token_rows *rows, int64_t first, int64_t count, int64_t size,
                             float *factors) {
    const float step = 1 / rows->most_code;
    float peaks[BATCH] = {0};
    for (int64_t r = 0; r < count; r++) {
        const float *x = rows->x + (first + r) * rows->stride;
        vf32 peak = {0};
        for (int64_t i = 0; i < size; i += V_LANES) {
            if (i % (BV_CACHE_LINE / 4) == 0) // NOLINTNEXTLINE(performance-no-int-to-ptr)
                __builtin_prefetch((const void *)((uintptr_t)(x + i) + rows->ahead), 0, 2);
            peak = vf32_larger_magnitude(peak, vf32_abs(vf32_load_part(x + i, size - i)));
        }
        peaks[r] = vf32_largest_magnitude(peak);
    }
    for (int64_t r = 0; r < count; r += V_LANES) {
        const vf32 peak = vf32_load(peaks + r);
        const vf32 scale = vf32_select(
            peak < INFINITY, vf32_max(peak * step, vf32_splat(0x1p-100F)), vf32_splat(NAN));
        vf32_store_part(rows->scales + first + r, scale, count - r);
        vf32_store(factors + r, 1 / scale);
    }
}

BV_INLINE void pair_features_of(bv_token_rows rows, int64_t size, float *words) {
    const int64_t pairs = bv_feature_pairs(size);
    for (int64_t first = 0; first < rows.count; first += BATCH) {
        const int64_t count = bv_min(BATCH, rows.count - first);
        float factors[BATCH];
        choose_scales(&rows, first, count, size, factors);
        for (int64_t r = 0; r < count; r++, words += pairs) {
            const float *x = rows.x + (first + r) * rows.stride;
            const vf32 factor = vf32_splat(factors[r]);
            for (int64_t i = 0; i < pairs; i += V_LANES)
                vf32_store_part(words + i,
                                vf32_round_pair(vf32_load_part(x + i, pairs - i), factor,
                                                vf32_load_part(x + pairs + i, size - pairs - i),
                                                factor),
                                pairs - i);
        }
    }
}

BV_INLINE void pair_tokens_of(bv_token_rows rows, int64_t size, float *panels,
                              int64_t panel_stride) {
    for (int64_t first = 0; first < rows.count; first += BATCH) {
        const int64_t count = bv_min(BATCH, rows.count - first);
        float factors[BATCH];
        choose_scales(&rows, first, count, size, factors);
        for (int64_t r = 0; r < count; r += 2, panels += BV_PANEL) {
            const int64_t next = bv_min(r + 1, count - 1); /* a last token is its own partner */
            const float *x = rows.x + (first + r) * rows.stride;
            const float *y = rows.x + (first + next) * rows.stride;
            for (int64_t i = 0; i < size; i += V_LANES)
                vf32_store(panels + i / BV_PANEL * panel_stride + i % BV_PANEL,
                           vf32_round_pair(vf32_load_part(x + i, size - i), vf32_splat(factors[r]),
                                           vf32_load_part(y + i, size - i),
                                           vf32_splat(factors[next])));
        }
    }
}

/* Rows are a few vectors long, so the usual sizes get loops of their own. */
static void pair_features(const bv_token_rows *rows, float *words) {
    if (V_LANES > 1 && rows->size == 32)
        pair_features_of(*rows, 32, words);
    else if (V_LANES > 1 && rows->size == 64)
        pair_features_of(*rows, 64, words);
    else
        pair_features_of(*rows, rows->size, words);
}

static void pair_tokens(const bv_token_rows *rows, float *panels, int64_t panel_stride) {
    if (V_LANES > 1 && rows->size == 32)
        pair_tokens_of(*rows, 32, panels, panel_stride);
    else if (V_LANES > 1 && rows->size == 64)
        pair_tokens_of(*rows, 64, panels, panel_stride);
    else
        pair_tokens_of(*rows, rows->size, panels, panel_stride);
}

const bv_attention_rounding_kernels BV_TIERED(bv_attention_rounding_kernels) = {pair_features,
                                                                                pair_tokens};
