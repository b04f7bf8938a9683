/* What the host and the kernels of segment reductions share.
 *
 * A segment is cut into pieces, counted from its own start. A long piece is reduced as strands,
 * which take its rows in turn. Strands are joined in order, and pieces in a tree. So the order
 * follows from the segment's length and width alone, and not from where it lies. */
#ifndef BEVEL_JAGGED_GPU_REDUCE_PARAMS_H
#define BEVEL_JAGGED_GPU_REDUCE_PARAMS_H

#include "jagged/gpu/tiles.h"

enum {
    BV_STRAND_ROWS = 32,   /* or half a piece, if that is less */
    BV_PIECE_BYTES = 8192, /* or fewer, of the staged columns that a group takes */
    BV_REDUCE_COLUMNS = 32,
    BV_MOST_TILE_PIECES = 4,
    /* A tile's last piece may start at its very end. */
    BV_MOST_TILE_STRANDS = (BV_MOST_TILE_PIECES + 1) * 64,
    BV_CUTS_AHEAD = 128,
    BV_BANKS = 32,          /* a gap follows so many staged values */
    BV_JOINED_PIECES = 256, /* by a thread, in one pass */
};

typedef struct bv_segment_reduce_params {
    bv_segment_tiling tiling;
    int64_t neutral; /* the bits of a value that changes no result */
    int32_t type, row_bytes, width;
    int32_t columns, blocks;         /* that a group takes, and how many such there are */
    int32_t piece_bits, strand_bits; /* the logarithms of their rows */
    /* Of a tile. A stretch of the path as long as a piece holds the start of at most one first
     * piece of a longer segment, and of one later piece. Each has a slot for its result. */
    int32_t slots;
    int32_t sums, divides, takes_least;
    int32_t overflows; /* a kind of fault */
} bv_segment_reduce_params;

/* BV_MOST_TILE_STRANDS totals follow it, and then the staged values. */
typedef struct bv_reduce_memory {
    bv_segment_tile_memory tile;
    int64_t cuts[BV_CUTS_AHEAD];
    /* No register can be spared for these three while a tile's loads are in flight. */
    int64_t begin;
    int32_t turn, column;
    int32_t has_strands;
    int16_t leaders[BV_MOST_TILE_STRANDS]; /* the segment, at a piece's first strand, or else -1 */
} bv_reduce_memory;

#endif
