/* The backward pass is a lookup the other way round: sorted by row, the ids form bags of output
 * gradients, which the same kernel sums. */
#ifndef BEVEL_EMBEDDING_BACKWARD_H
#define BEVEL_EMBEDDING_BACKWARD_H

#include "embedding/plan.h"

/* Sums come in groups of about this many values, and never more rows than the second. */
enum { BV_GROUP_VALUES = 2048, BV_MOST_GROUP_ROWS = 64 };

/* Some neighbours among the distinct rows of one table. */
typedef struct bv_row_group {
    int64_t table, count;
    int64_t rank;        /* of the first among that table's */
    const int64_t *rows; /* which go on for `following` more */
    int64_t following;
    const float *sums; /* [count, dim] */
    int worker;
} bv_row_group;

typedef struct bv_backward {
    bv_plan plan;
    int64_t *first_distinct; /* for each table, and one past the last */
    int64_t *rows;           /* the distinct ones, table after table */
    int64_t widest;

    /* The rest is for backward.c. */
    bv_indices bounds;
    bv_partition partition;
    const char **gradients;
    float *weights, *buffers, *pieces;
    int64_t buffer_floats, *first_of;
} bv_backward;

/* For a plan that has been read: checks the rest, and finds the distinct rows of the tables that
 * are not `frozen`, which may be NULL. Only bv_call_end writes `grad_weights`. */
bevel_status bv_prepare_backward(bevel_context *context, const bevel_tensor *grad_out,
                                 const bool *frozen, const bevel_tensor *grad_weights,
                                 bv_backward *b);

/* Hands each distinct row's sum to `function` once. */
void bv_sum_gradients(bevel_context *context, const bv_backward *b,
                      void (*function)(void *job, const bv_row_group *group), void *job);

#endif
