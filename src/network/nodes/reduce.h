/* What kinds that work along some axes share. */
#pragma once

#include "dense/lines.h"
#include "network/value.h"

/* A value whose chosen axes lie together, in their own order, as the middle of a dense block. */
typedef struct bv_lined_value {
    bv_value value;
    unsigned axes; /* a bit for each */
    int order[BEVEL_MAX_DIMS];
    bv_lines_plan plan; /* without lines, it runs nothing */
} bv_lined_value;

/* Copies x only if its layout will not do. */
bevel_status bv_line_up(bv_planner *planner, const bv_value *x, unsigned axes,
                        bv_lined_value *lined);

/* With an element for each line, so with a size of 1 along its axes. */
bevel_status bv_new_value_per_line(bv_planner *planner, const bv_lined_value *lined, bv_type type,
                                   bv_value *out);

/* The axes from `first` on. */
static inline unsigned bv_axes_from(int first, int ndim) {
    return ((1U << ndim) - 1) >> first << first;
}

/* Images have a batch and channels. */
bevel_status bv_expect_channels(bv_planner *planner, const bv_value *x);
