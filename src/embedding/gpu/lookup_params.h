/* What the host and the kernels of a lookup share.
 *
 * A thread pools 8 columns of one piece of a bag, in the order of its ids, and so gets the CPU's
 * bits. Every bag has a first piece. The later ones are found through windows of the ids, each as
 * long as a piece: at most one starts in a window, and its bag holds the window's first id. */
#ifndef BEVEL_EMBEDDING_GPU_LOOKUP_PARAMS_H
#define BEVEL_EMBEDDING_GPU_LOOKUP_PARAMS_H

#include "jagged/gpu/bounds.h"

enum { BV_PIECE_IDS = 1024, BV_LANE_COLUMNS = 8 };

/* The widest loads that a table's type, address and strides allow. */
typedef enum bv_row_loads {
    BV_FLOAT32_VECTORS,
    BV_HALF_VECTORS,
    BV_FLOAT32_ELEMENTS,
    BV_HALF_ELEMENTS,
    BV_OTHER_FLOATS, /* float64, and any with gaps or not aligned */
    BV_CODE_WORDS,
    BV_CODE_BYTES,
} bv_row_loads;

typedef struct bv_gpu_feature {
    int64_t first_item; /* of the launch */
    int64_t first_bag, bags;
    int64_t table, row_stride, column_stride; /* in bytes; `table` from the launch's base */
    int64_t rows, padding;
    int64_t remap, remap_count; /* likewise from a base; the count is negative without one */
    int64_t out, out_stride;    /* in elements */
    int64_t key, column;        /* for inverse indices */
    int32_t number, layer;      /* in the collection, and among those of its key in the launch */
    int32_t dim, lanes, loads, type, bits, half_scale, codes_at, scale_at;
    int32_t wide_remap, pruned, takes_max, divides, stores_vectors;
    int32_t bad_id, names_feature; /* a kind of fault, and which numbers it takes */
} bv_gpu_feature;

/* A launch's features are sorted by key. Those that share one are its layers. */
typedef struct bv_gpu_pooling {
    bv_gpu_bounds bags;
    int64_t windows;
    int64_t window_items, items; /* the windows come first, since they may take longest */
    int32_t features, layers, most_lanes;
    int32_t wide_ids, weighted, pooled, out_type, rounds_as_fbgemm;
    int32_t reports_bad_ids, counts_bad_ids, reads_row_0;
    bv_gpu_feature only; /* a single feature needs no copy to the device */
} bv_gpu_pooling;

/* Each layer of a window has two slots, of `most_lanes` lanes: for a later piece that starts there,
 * and for the first piece of a long bag. */
typedef struct bv_piece_counts {
    int32_t rows, counted;
} bv_piece_counts;

/* Of the bag whose second piece starts in a window, if `bag` is not negative. */
typedef struct bv_long_bag {
    int64_t bag, feature;
} bv_long_bag;

#endif
