/* Which Philox words each element of a draw takes, as PyTorch's CUDA kernels hand them out. A draw
 * is walked in tiles, each one step of some neighbouring GPU threads. */
#ifndef BEVEL_RANDOM_DRAW_H
#define BEVEL_RANDOM_DRAW_H

#include "bevel/random.h"
#include "core/context.h"
#include "core/copy.h"
#include "core/variates.h"
#include "gpu/gpu.h"
#include "random/generator.h"
#include "random/gpu/draw_params.h"
#include "random/kernels/transform.h"

typedef struct bv_draw {
    bevel_draw given; /* checked, and with its total filled in */
    int64_t count;    /* of the part */
    const bv_philox_kernels *philox;
    const bv_transform_kernels *transforms;
    const bv_copy_kernels *copies;
} bv_draw;

/* For a call whose tensors have the elements of `part`. */
bevel_status bv_read_draw(bevel_context *context, const bevel_draw *given, const bv_view *part,
                          bv_draw *draw);

/* A thread's block serves `values` elements, 4 or 2, that lie a whole grid apart. With a `width`
 * above 1 a thread takes that many neighbours instead. */
typedef struct bv_mapping {
    int values, width;
    bool one_step; /* the grid has as many threads as it takes */
    /* The size of an element, for draws that the GPU splits in halves above 2 GiB. Or 0. */
    int64_t split_size;
} bv_mapping;

/* The usual one, for an output of `type`. */
static inline bv_mapping bv_spread_mapping(bool two_words, bv_type type) {
    return (bv_mapping){.values = two_words ? 2 : 4, .width = 1, .split_size = bv_type_size(type)};
}

enum { BV_LONGEST_DRAW_ROW = 4 * BV_PHILOX_BATCH };

/* Up to four rows of `count` neighbouring elements. Where the mapping has a width, there is one, of
 * up to BV_LONGEST_DRAW_ROW; otherwise they are the lanes of a bv_philox_blocks. */
typedef struct bv_draw_tile {
    int rows;
    int64_t count;
    uint32_t *words[4];
    int64_t at[4]; /* where a row begins in the part, or -1 if it is outside */
} bv_draw_tile;

typedef struct bv_visitor {
    void (*visit)(const void *job, const bv_draw_tile *tile);
    const void *job;
    const bv_draw_params *params; /* what a GPU does in place of `visit` */
    /* The part's dense output, input and mask, which the CPU fetches ahead. Unused ones are NULL.
     */
    struct bv_array {
        const void *data;
        int64_t element_size;
    } arrays[3];
} bv_visitor;

/* Reserves the offsets, visits every element of the part once, and ends the call. Only a GPU can
 * fail here, and then the offsets are given back. `drawn` may be NULL. */
bevel_status bv_finish_draw(bevel_context *context, const bv_draw *draw, bv_mapping mapping,
                            const bv_visitor *visitor, bevel_drawn *drawn);

/* What a part needs of one launch of the imitated GPU. */
typedef struct bv_piece {
    const bv_draw *draw;
    bv_mapping mapping;
    const bv_visitor *visitor;
    uint64_t seed, first_step;
    int64_t threads;
    int64_t begin, end; /* the wanted elements, counted from the launch's first */
    int64_t position;   /* of `begin` in the part */
} bv_piece;

bevel_status bv_gpu_draw(bevel_context *context, const bv_piece *piece);

/* Of `x` as the float in which elements of `type` are computed. */
static inline uint64_t bv_working_bits(bv_type type, double x) {
    return type == BV_F64 ? bv_double_bits(x) : bv_float_bits((float)x);
}

bevel_status bv_check_probability(bevel_context *context, double p);

/* The number of words whose unit value is below `p`. */
uint32_t bv_words_below(double p);

#endif
