/* Gathering blocks of columns. To the partitioner, each row of the output is a segment. */
#ifndef BEVEL_REGROUP_H
#define BEVEL_REGROUP_H

#include "core/copy.h"
#include "core/partition.h"

typedef struct bv_regroup_plan {
    struct bv_column_block *blocks;
    int64_t block_count;
    bv_partition rows;
} bv_regroup_plan;

/* `blocks` is a constant: for each, a matrix, a first column and a width. */
bevel_status bv_plan_regroup(bevel_context *context, const int64_t *widths, int64_t matrix_count,
                             const bv_indices *blocks, const bv_view *out, bv_regroup_plan *plan);

void bv_run_regroup(bevel_context *context, const bv_regroup_plan *plan, const bv_matrix *matrices,
                    bv_matrix out);

#endif
