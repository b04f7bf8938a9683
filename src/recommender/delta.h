/* A delta's file: a file of tables that has each table's changed rows, with their numbers and the
 * changes to its id map. docs/formats.md lists the entries. */
#pragma once

#include "bevel/live.h"
#include "embedding/table.h"
#include "recommender/tables.h"

/* A model's state: after `version` deltas. */
typedef struct bv_lineage {
    int64_t version;
    uint64_t model; /* the fingerprint of its file */
    uint64_t state; /* that fingerprint, mixed with those of the deltas in turn */
} bv_lineage;

/* Every table of the model is here, so the next delta can be written from this one alone. */
typedef struct bv_table_change {
    bevel_table values;       /* the changed rows, in the model's type */
    bevel_tensor rows;        /* int64: their numbers, rising */
    int64_t row_count;        /* of the table afterwards */
    bool is_mapped;           /* or it lacks the next two */
    bevel_tensor raw_ids;     /* int64, rising */
    bevel_tensor rows_of_ids; /* int64. BEVEL_ROW_BAD forgets an id */
} bv_table_change;

typedef struct bv_delta {
    bv_lineage before, after; /* a writer leaves out `after` */
    int64_t table_count;
    bv_table_change *tables; /* in scratch, sorted by name */
} bv_delta;

/* Checks types and shapes, and reads no tensor. `file` is as bv_file_begin gives it. */
bevel_status bv_read_delta(bevel_context *context, const bevel_file *file, bv_delta *delta);

bevel_status bv_write_delta(bevel_context *context, const char *path, const bv_delta *delta);

/* Checks that `rows` rise, and that any past the table's `row_count` follow it without a gap.
 * Raises that count to include them. */
bevel_status bv_check_changed_rows(bevel_context *context, const int64_t *rows, int64_t count,
                                   int64_t *row_count);

bevel_status bv_check_changed_ids(bevel_context *context, bv_id_list ids, int64_t row_count);
