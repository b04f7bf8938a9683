/* The backward pass is a lookup transposed. A stable radix sort by row turns the ids into bags of
 * output gradients, which the lookup's kernel sums. Each distinct row belongs to one worker, so an
 * optimizer can update it at once, without atomics. */
#pragma once

#include "embedding/lookup.h"

/* What one id adds to a row's gradient. */
typedef struct bv_contribution {
    uint64_t row; /* counted through all the tables; the one past them if the id adds nothing */
    const float *gradient;
    float weight;
} bv_contribution;

enum { BV_MOST_DIGIT_BITS = 10 };

/* By row, where none is above `last_row`. The result is `items` or `spare`. `counts` has room for
 * 2^BV_MOST_DIGIT_BITS for each thread. */
const bv_contribution *bv_sort_contributions(bevel_context *context, bv_contribution *items,
                                             bv_contribution *spare, int64_t count,
                                             uint64_t last_row, int64_t *counts);

/* The floats of an optimizer's state for one row. */
static inline int64_t bv_state_width(int32_t kind, int64_t dim) {
    const int64_t widths[] = {[BEVEL_SGD] = 0,
                              [BEVEL_ADAGRAD] = dim,
                              [BEVEL_ROWWISE_ADAGRAD] = 1,
                              [BEVEL_ADAM] = 2 * dim,
                              [BEVEL_ROWWISE_ADAM] = dim + 1};
    return widths[kind];
}

/* ---- The plan ---- */

typedef struct bv_gradient_plan {
    bv_embedding_plan lookup;
    int64_t *first_row; /* for each table, and one past the last */
    struct bv_feature_start {
        int64_t item;    /* its first contribution, or -1 if its table is frozen */
        int64_t winning; /* in `winnings`, where max pooling has a gradient row for each id */
    } * starts;
    int64_t count, widest, buffer_floats;
    bv_slot items, spare, counts, winnings, buffers;
    bv_slot first_distinct, rows, gradients, weights, pieces, first_of;
    bv_index_slot bounds;
    int64_t scratch;
} bv_gradient_plan;

/* `frozen` has an entry for each table, or is NULL. */
bevel_status bv_plan_gradients(bevel_context *context, const bv_embedding_operands *operands,
                               const bool *frozen, bv_gradient_plan *plan);

/* ---- The run, in two steps: the first can fail, and changes no table ---- */

/* Sums come in groups of about this many values, and never more rows than the second. */
enum { BV_GROUP_VALUES = 2048, BV_MOST_GROUP_ROWS = 64 };

/* Some neighbours among the distinct rows of one table. */
typedef struct bv_row_group {
    int64_t table, dim, count;
    int64_t rank;        /* of the first among that table's */
    const int64_t *rows; /* which go on for `following` more */
    int64_t following;
    float *sums; /* [count, dim] */
    int worker;
} bv_row_group;

typedef struct bv_gradient_job {
    const bv_gradient_plan *plan;
    const float *grad_out;
    float *grad_weights; /* or NULL */
    void *scratch;
    void (*consume)(void *argument, const bv_row_group *group);
    void *argument;

    float *bags; /* the gradient of each bag: `grad_out` itself, but for inverse indices */
    bv_contribution *items;
    float *winnings, *buffers, *pieces;
    _Atomic int64_t first_bad;
    int64_t *first_distinct; /* for each table, and one past the last */
    int64_t *rows;           /* the distinct ones, table after table */
    bv_indices bounds;       /* of each one's bag in the next two */
    const char **gradients;
    float *weights;
    const bv_row_kernels *kernels;
    int64_t *first_of; /* for each slot, 1 + the distinct row whose first piece it holds, or 0 */
} bv_gradient_job;

/* Checks and stages them. `grad_weights` may be NULL, and only bv_call_end writes it. */
bevel_status bv_stage_gradient_operands(bevel_context *context, const bv_embedding_plan *lookup,
                                        const bevel_tensor *grad_out,
                                        const bevel_tensor *grad_weights, const float **staged_out,
                                        float **staged_weights);

/* Likewise, and takes the scratch. */
bevel_status bv_stage_gradients(bevel_context *context, const bevel_tensor *grad_out,
                                const bevel_tensor *grad_weights, bv_gradient_job *job);

/* Checks the ids, computes `grad_weights`, and finds the distinct rows. */
bevel_status bv_find_distinct_rows(bevel_context *context, bv_gradient_job *job);

/* Hands each distinct row's sum to `consume` once. */
void bv_sum_gradients(bevel_context *context, bv_gradient_job *job);
