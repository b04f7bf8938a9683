/* A panel is one row. */
#include "embedding/kernels/search.h"

static void pack(const bv_row_format *format, const char *const *rows, float *panel) {
    BV_ASSERT(format->type == BV_F32 && format->step == bv_type_size(BV_F32));
    memcpy(panel, rows[0], format->bytes);
}

static float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum = fmaf(a[i], b[i], sum);
    return sum;
}

static void invert_norms(float *panel, int64_t dim, float *factors) {
    float squares = dot(panel, panel, dim);
    if (squares < BV_FEWEST_SQUARES || squares > BV_MOST_SQUARES) {
        for (int64_t i = 0; i < dim; i++)
            panel[i] *= squares < BV_FEWEST_SQUARES ? BV_SMALL_ROW_FACTOR : BV_LARGE_ROW_FACTOR;
        squares = dot(panel, panel, dim);
    }
    *factors = squares == 0 ? 0 : 1 / sqrtf(squares);
}

static int64_t scan(const bv_panel_scan *s) {
    int64_t hits = 0;
    for (int64_t query = 0; query < s->query_count; query++) {
        const float score =
            dot(s->panel, s->queries + query * s->dim, s->dim) * (s->factors ? *s->factors : 1);
        s->hit_queries[hits] = (int32_t)query;
        s->hit_scores[hits] = score;
        hits += !(score <= s->bars[query]);
    }
    return hits;
}

const bv_search_kernels BV_TIERED(bv_search_kernels) = {1, pack, invert_norms, scan, NULL};
