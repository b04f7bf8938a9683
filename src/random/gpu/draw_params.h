/* What the host tells the GPU kernel of a draw. Both include this header. */
#ifndef BEVEL_RANDOM_GPU_DRAW_PARAMS_H
#define BEVEL_RANDOM_GPU_DRAW_PARAMS_H

#include <stdint.h>

enum { BV_DRAW_UNIFORM, BV_DRAW_NORMAL, BV_DRAW_INTEGERS, BV_DRAW_BERNOULLI, BV_DRAW_DROPOUT };
enum { BV_NO_MASK, BV_WRITES_MASK, BV_READS_MASK };

/* Where a captured draw begins in one replay. It is also the layout of a generator's state. */
typedef struct bv_draw_start {
    uint64_t seed, offset;
} bv_draw_start;

/* From words to elements. */
typedef struct bv_draw_params {
    int32_t distribution;
    int32_t type, input_type; /* bv_types; 0 without an input */
    int32_t mask_use;
    uint32_t threshold; /* of a success */
    /* As bv_working_bits gives them, since a device may know no double. */
    uint64_t scale, shift, end, p;
    uint64_t one;          /* the bits of a success */
    uint64_t lowest, span; /* as in bv_integer_range */
    uint64_t reciprocal;   /* of span + 1 */
} bv_draw_params;

/* The imitated launch as a table of Philox blocks. A column is one of its threads, or with `paired`
 * half of one, and a row is a round of its loop. Any real grid walks that table. */
typedef struct bv_draw_grid {
    uint64_t seed, first_step;
    int64_t first_column, columns, all_columns; /* the wanted ones may wrap round */
    int64_t lanes;                              /* that many real threads share a column */
    /* Value k of a block is for element origin + row * pitch + column * width + k * stride. */
    int64_t origin, pitch, stride;
    int64_t leap, step_leap; /* from one of a real thread's rows to its next */
    int64_t whole_end;       /* a block that starts from 0 to before this has 4 wanted values */
    int32_t width, values, paired;
    int32_t has_quads; /* a block's values are neighbours that one access can take */
    int64_t count;     /* of the arrays' elements, outside which values are dropped */
    int64_t first;     /* the index of their first in the whole draw */
} bv_draw_grid;

#endif
