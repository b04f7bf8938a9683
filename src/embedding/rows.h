/* Whole rows: to and from floats, from another table, and at random. A run fails if it is
 * interrupted. Reading and copying need no plan but the checked tables. */
#pragma once

#include "core/indices.h"
#include "embedding/noise.h"

typedef struct bv_row_write_plan {
    int64_t count, rows_per_task;
    int64_t buffer_floats; /* for each worker */
    int workers;
    bv_slot buffers;
    int64_t scratch;
} bv_row_write_plan;

bv_row_write_plan bv_plan_table_write(const bevel_context *context, int64_t count, int64_t dim);
bv_row_write_plan bv_plan_table_initialize(const bevel_context *context, int64_t count,
                                           int64_t dim);

/* `ids` is NULL for all rows in turn, or private and checked. If a row of `values` does not fit the
 * table's type, none is written, unless the table `is_new`. */
bevel_status bv_run_table_write(bevel_context *context, const bv_row_write_plan *plan,
                                const bv_embedding_table *table, const bv_indices *ids,
                                const bv_view *values, bool is_new, void *scratch);
bevel_status bv_run_table_initialize(bevel_context *context, const bv_row_write_plan *plan,
                                     const bv_embedding_table *table, const bv_row_noise *noise,
                                     void *scratch);
bevel_status bv_run_table_read(bevel_context *context, const bv_embedding_table *table, float *out);
bevel_status bv_run_table_copy(bevel_context *context, const bv_embedding_table *from,
                               const bv_embedding_table *to);
