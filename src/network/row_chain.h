/* Chains of steps that treat each row alone, such as a transformer's norms, int8 linear layers and
 * gates between one attention and the next.
 *
 * A worker takes a block of rows through the whole chain. Values that only the chain uses exist for
 * just that block, in the worker's scratch, so they stay in cache and take no room in the arena.
 * Chains are made of steps while planning, so the graph, the file and the results do not change. */
#pragma once

#include "network/value.h"

enum {
    BV_FEWEST_CHAINED_ROWS = 4, /* for each thread */
    BV_MOST_CHAINED_ROWS = 144, /* of a block */
    BV_MOST_ROW_OPERANDS = 9,
};

/* A step's work, as it is done for a block. */
typedef struct bv_row_work {
    /* On the calling thread. It gets the step's operands from the block's first row on. */
    void (*run)(bevel_context *context, const void *plan, char *const *operands, int64_t rows,
                void *scratch);
    const void *plan; /* which is copied */
    int64_t plan_bytes;
    int64_t rows, scratch;
    int64_t strides[BV_MOST_ROW_OPERANDS]; /* in bytes; 0 for an operand that all rows share */
    int result;                            /* the one operand that it writes */
    bool is_layer;                         /* a chain needs one */
    bool is_fast; /* it outruns its weights unless blocks are as long as can be */
} bv_row_work;

/* ---- planner.c ---- */

bool bv_can_chain(const bv_planner *planner, int64_t rows);

/* Whether the step just emitted would go on with a chain. Others need not offer their rows. */
bool bv_follows_layer(const bv_planner *planner);

/* For the step just emitted, where bv_can_chain allows. */
bevel_status bv_offer_rows(bv_planner *planner, const bv_row_work *work);
