/* Scoring a panel of rows against many queries.
 *
 * A panel is float32 [dim][panel_rows], so each row has a lane. A score is then one chain of fused
 * multiply-adds over the columns, whatever the tier and the number of queries. */
#pragma once

#include <math.h>

#include "embedding/kernels/rows.h"

enum {
    BV_MOST_PANEL_ROWS = 48,
    BV_SPARE_PANEL_COLUMNS = 32, /* packing may write them */
};

/* A row whose squares add up to less than the first bound, or more than the second, may have lost
 * them to underflow or overflow. It is then multiplied by the power of two beside that bound. */
#define BV_FEWEST_SQUARES 0x1p-60F
#define BV_SMALL_ROW_FACTOR 0x1p90F
#define BV_MOST_SQUARES 0x1p100F
#define BV_LARGE_ROW_FACTOR 0x1p-80F

typedef struct bv_panel_scan {
    const float *panel;
    const float *factors; /* of each row's scores, or NULL */
    int64_t dim;
    const float *queries; /* [query_count][dim] */
    const float *bars;    /* for each query. A row is a hit unless its score is at most that */
    int64_t query_count;
    /* The bytes of a later panel's rows, whose prefetching is spread over the arithmetic. */
    const char *ahead;
    int64_t ahead_bytes;
    /* Get each query that has a hit, and its [panel_rows] scores. */
    int32_t *hit_queries;
    float *hit_scores;
} bv_panel_scan;

/* For a lone query, packing a panel costs more than scoring it. So rows are first scored where
 * they lie, in another order of sums, and packed only if rounding leaves one of them a chance. */
typedef struct bv_panel_screen {
    const bv_row_format *format;
    const char *const *rows;
    bool by_cosine;
    const float *query;
    float query_sum;
    float margin; /* from bv_screening_margin */
    float bar;
    const char *ahead; /* a later panel's rows, to prefetch */
} bv_panel_screen;

/* Times a row's norm, it bounds how far a score moves with the order of its sums. Each order is
 * within dim * 2^-24 * |row| * |query| of the true sum, and a cosine's two norms add that once
 * more. The lower limit covers underflow, and past the upper one a partial sum might overflow. */
static inline float bv_screening_margin(double query_norm, int64_t dim) {
    return query_norm <= 0x1p60 ? (float)(4 * (double)(dim + 16) * 0x1p-24 * (query_norm + 0x1p-40))
                                : INFINITY;
}

typedef struct bv_search_kernels {
    int panel_rows;
    /* Decodes as a lookup does. The reference takes only float32. */
    void (*pack)(const bv_row_format *format, const char *const *rows, float *panel);
    /* Gives 1 / norm for each row, or 0 for one of zeros. It may rescale rows first. */
    void (*invert_norms)(float *panel, int64_t dim, float *factors);
    /* Gives the number of queries with hits. */
    int64_t (*scan)(const bv_panel_scan *scan);
    /* False only if `scan` would find no hit. The reference has none. */
    bool (*may_hit)(const bv_panel_screen *screen);
} bv_search_kernels;
