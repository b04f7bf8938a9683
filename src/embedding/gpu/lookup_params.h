/* What the host and the kernels of a lookup share.
 *
 * A team of threads, which is a wave or for narrow rows a part of one, pools a piece of a bag. Each
 * thread adds up a few columns in the order of the ids, and so gets the CPU's bits. Every bag has a
 * first piece. The later ones are found through windows of the ids, each as long as a piece: at
 * most one starts in a window, and its bag holds the window's first id. */
#ifndef BEVEL_EMBEDDING_GPU_LOOKUP_PARAMS_H
#define BEVEL_EMBEDDING_GPU_LOOKUP_PARAMS_H

#include "embedding/gpu/feature.h"

/* The kernel is compiled for each, and a launch has one. The first two are aligned vectors. */
typedef enum bv_row_kind { BV_FLOAT32_ROWS, BV_HALF_ROWS, BV_CODE_ROWS, BV_OTHER_ROWS } bv_row_kind;

#define BV_LANE_COLUMNS(kind) ((kind) == BV_HALF_ROWS || (kind) == BV_CODE_ROWS ? 8 : 4)

enum { BV_SMALLEST_TEAM = 8, BV_EXPANDED_COLUMNS = 8 };

/* A launch's features are sorted by key. Those that share one are its layers. An item is the work
 * of a wave. */
typedef struct bv_gpu_pooling {
    bv_gpu_bounds bags;
    int64_t windows;
    int64_t window_items, items; /* the windows come first, since they may take longest */
    int32_t features, layers;
    int32_t widest, window_blocks; /* in columns, padded to whole lanes, and in waves */
    int32_t wide_ids, weighted, pooled, out_type, rounds_as_fbgemm;
    int32_t reports_bad_ids, counts_bad_ids, reads_row_0;
} bv_gpu_pooling;

/* Each layer of a window has two slots, of `widest` columns: for a later piece that starts there,
 * and for the first piece of a long bag. */
typedef struct bv_piece_counts {
    int32_t rows, counted;
} bv_piece_counts;

/* Of the bag whose second piece starts in a window, if `bag` is not negative. */
typedef struct bv_long_bag {
    int64_t bag, feature;
} bv_long_bag;

#ifdef BEVEL_GPU_DIALECT_H
BV_INLINE int64_t slot_of(bv_gpu_pooling job, int64_t window, int layer, bool is_first) {
    return 2 * (window * job.layers + layer) + is_first;
}

/* FBGEMM rounds ties away from zero. */
BV_INLINE uint32_t to_half(int type, bool as_fbgemm, float x) {
    const uint32_t bits = bv_float_bits(x);
    return type == BV_F16
               ? to_f16(x)
               : bv_to_bf16(bv_bits_float(bits | (as_fbgemm && (bits & 0xffff) == 0x8000)));
}

BV_INLINE void store_column(GLOBAL void *out, int type, bool as_fbgemm, int64_t at, float x) {
    if (type & BV_HALVES)
        ((GLOBAL uint16_t *)out)[at] = (uint16_t)to_half(type, as_fbgemm, x);
    else
        store_float(out, type == BV_F32 ? BV_F32 : BV_F64, at, x);
}

#endif

#endif
