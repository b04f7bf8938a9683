/* What the host and the kernels of segment reductions share.
 *
 * A segment is cut into pieces, counted from its own start. A piece of n rows is reduced as n / 8
 * strands, which take its rows in turn, and strands and then pieces are joined in trees. So the
 * order follows from the segment's length and width alone, and neighbouring threads read
 * neighbouring values. */
#ifndef BEVEL_JAGGED_GPU_REDUCE_PARAMS_H
#define BEVEL_JAGGED_GPU_REDUCE_PARAMS_H

#include "jagged/gpu/tiles.h"

enum {
    BV_STRAND_ROWS = 8,
    BV_PIECE_VALUES = 2048, /* or fewer, in the columns that a group takes */
    BV_REDUCE_COLUMNS = 32,
    BV_TILE_PIECES = 4,
    /* A stretch of the path as long as a piece holds the start of at most one first piece of a
     * longer segment, and of one later piece. Each has a slot for its result. */
    BV_TILE_SLOTS = 2 * BV_TILE_PIECES,
    BV_TILE_STRANDS = (BV_TILE_PIECES + 1) * BV_PIECE_VALUES / BV_STRAND_ROWS,
    BV_JOINED_PIECES = 128, /* by a thread, in one pass */
};

typedef struct bv_segment_reduce_params {
    bv_segment_tiling tiling;
    int64_t neutral; /* the bits of a value that changes no result */
    int32_t type, row_bytes, width;
    int32_t columns, blocks; /* that a group takes, and how many such there are */
    int32_t piece_bits;      /* the logarithm of a piece's rows */
    int32_t sums, divides, takes_least;
    int32_t overflows; /* a kind of fault */
} bv_segment_reduce_params;

/* BV_TILE_STRANDS totals follow it. */
typedef struct bv_reduce_memory {
    bv_segment_tile_memory tile;
    int32_t has_strands;
    int32_t notes[BV_TILE_STRANDS];
} bv_reduce_memory;

#endif
