/* A network's plan for one set of input shapes: a list of steps on places in one arena.
 *
 * Where shapes depend on data, the planner runs the steps that it has so far, looks, and records a
 * guard. A later run that fails a guard is planned again. Planning is deterministic, so the new
 * plan agrees with the old one up to that guard, and the run goes on from there. */
#ifndef BEVEL_NETWORK_PLAN_H
#define BEVEL_NETWORK_PLAN_H

#include "network/padding.h"

typedef struct bv_storage {
    enum { BV_KNOWN, BV_OF_INPUT, BV_IN_ARENA, BV_PADDED, BV_IN_CHAIN, BV_SEQUENCE } where;
    char *data;       /* if it is known */
    bv_blob *blob;    /* which may hold that */
    bool is_constant; /* of the network, and not just of this plan */
    int64_t at;       /* the input's index, or the offset in the arena; -1 until it is laid out */
    bv_padded_rows *padded; /* see padding.h */
    const bv_sequence *sequence;
    int64_t bytes;
    int64_t last_step, last_node; /* that use it, as far as planning has come */
    struct bv_storage *next;      /* among the live ones, by offset; or those with new blobs */
} bv_storage;

/* Of the first of some steps that run together: see row_chain.h. */
typedef struct bv_row_chain {
    int steps; /* or 0 */
    int workers;
    int64_t blocks;
    int64_t worker_bytes; /* of the steps' scratch, and then the values that are BV_IN_CHAIN */
} bv_row_chain;

typedef struct bv_step {
    bv_step_function run; /* NULL for a guard, whose `plan` is what its one operand must hold */
    const void *plan;
    const bv_node *node; /* for messages */
    int64_t node_index;  /* in the main graph */
    int operand_count;
    bv_view *operands; /* whose data is set before each run */
    struct bv_place {
        bv_storage *storage;
        int64_t offset;
    } * places;
    bv_storage scratch;
    const struct bv_row_work *by_rows; /* or NULL */
    bv_row_chain chain;
    struct bv_step *next;
} bv_step;

typedef struct bv_network_plan {
    bv_scratch memory;
    uint64_t network_id; /* 0 while it holds no plan */
    uint64_t last_run;
    bv_skipping skipping;
    bv_view *inputs; /* their shapes are its key */
    bv_step *steps;
    bv_value *outputs;
    bevel_named_tensor *results;
} bv_network_plan;

/* What steps run on. */
typedef struct bv_execution {
    const bevel_network *network;
    const bv_view *inputs; /* dense */
    struct bv_arena {
        char *data;
        int64_t bytes;
    } * arena;
    double *seconds; /* for each node, or NULL */
} bv_execution;

/* ---- run.c ---- */

/* Checks a caller's inputs, and gives them dense, in the types and order of the ports. Any copies
 * are in the context's scratch. */
bevel_status bv_read_network_inputs(bevel_context *context, const bevel_network *network,
                                    const bevel_named_tensor *given, int64_t count,
                                    bv_view **inputs);

/* ---- planner.c ---- */

const bevel_network *bv_network_of(const bv_planner *planner);

/* Plans and runs. If `stale` is not NULL, its steps have run up to the guard `failed`. */
bevel_status bv_plan_and_run(bevel_context *context, const bv_execution *run,
                             const bv_network_plan *stale, const bv_step *failed,
                             bv_network_plan *plan);

/* For a node whose inputs are constants: makes its outputs constants too, unless that would take
 * far more time or memory than the inputs' size warrants. */
bevel_status bv_fold_node(bevel_context *context, bevel_network *network, const bv_node *node,
                          bool *folded);

/* ---- arena.c ---- */

typedef struct bv_arena_layout {
    bv_storage *live;
    int64_t steps, bytes; /* so far */
    int threads;
    int64_t floor; /* nothing below it is reused */
} bv_arena_layout;

/* Places the storage of `first` and the steps after it. Nodes from `next_node` on are still to be
 * planned. */
void bv_lay_out_arena(bv_arena_layout *layout, bv_step *first, int64_t next_node);

/* Keeps its first `kept` bytes. */
bevel_status bv_grow_arena(bevel_context *context, const bv_execution *run, int64_t kept,
                           int64_t bytes);

/* ---- row_chain.c ---- */

/* Makes a chain of the steps from `first` on, if they suit one. `index` is that step's. The steps
 * before it have been laid out, and nodes from `next_node` on are still to be planned. */
void bv_form_chain(bv_step *first, int64_t index, int64_t next_node, int threads);

/* Its steps' operands are bound. */
void bv_run_chain(bevel_context *context, const bv_execution *run, const bv_step *first);

/* ---- steps.c ---- */

char *bv_address_of(const bv_execution *run, const bv_storage *storage, int64_t offset);

/* Runs to the end of the list, or to the first guard that fails. *step is then that guard, or NULL.
 */
bevel_status bv_run_steps(bevel_context *context, const bv_execution *run, const bv_step **step);

#endif
