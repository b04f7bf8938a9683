/* Live tables: deltas that change an open model's rows and id maps while other threads score.
 *
 * Deltas form a chain. The first follows one save of a model, and each later one the delta before
 * it. A model applies them only in that order. */
#ifndef BEVEL_LIVE_H
#define BEVEL_LIVE_H

#include "bevel/model.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Serving ---- */

/* Each request and search sees all of the delta or none, and never waits for it. Those that begin
 * after the call returns see it. After a failure or an interrupt nothing has changed. The model's
 * file stays as it is, and the delta's is needed no more.
 *
 * It works on the calling thread alone, and waits for the requests that are under way and for any
 * other delta. A child that is forked meanwhile has the model from before or after, and may apply
 * deltas of its own. */
BEVEL_API bevel_status bevel_model_apply(bevel_context *context, bevel_model *model,
                                         const char *path);

/* How many deltas it has applied. */
BEVEL_API int64_t bevel_model_version(const bevel_model *model);

/* How many rows that table has now, or -1 if there is no such table. It never falls. */
BEVEL_API int64_t bevel_model_row_count(const bevel_model *model, const char *table);

/* bevel_embedding_search in one of the model's tables, as its deltas have left it. It deals in
 * rows, also where the table has an id map. */
BEVEL_API bevel_status bevel_model_search(bevel_context *context, const bevel_model *model,
                                          const char *table, const bevel_tensor *queries,
                                          const bevel_search_options *options,
                                          const bevel_tensor *scores, const bevel_tensor *rows);

/* The raw id of `length` bytes of text. An int64 or a uint64 as printf spells it in decimal is that
 * integer, and a uint64 keeps its bits. Any other text is the first 8 bytes of its SHA-256, as a
 * little-endian int64. */
BEVEL_API int64_t bevel_raw_id(const char *text, size_t length);

/* ---- Writing a delta ---- */

/* What changes in one table. Either pair of pointers may be NULL. */
typedef struct bevel_table_delta {
    size_t size;
    const char *table;
    /* Distinct integers [n], in any order. Those past the table's end are new rows, and must follow
     * it without a gap. */
    const bevel_tensor *rows;
    /* Those n rows: finite floats, which are stored in the model's type, or codes of that type. */
    const bevel_table *values;
    /* For a table with an id map: distinct integers [m], and the row that each now has.
     * BEVEL_ROW_PRUNED prunes an id, and BEVEL_ROW_BAD makes it an unknown one again. */
    const bevel_tensor *raw_ids, *rows_of_ids;
} bevel_table_delta;

static inline bevel_table_delta bevel_table_delta_of(const char *table, const bevel_tensor *rows,
                                                     const bevel_table *values) {
    bevel_table_delta delta = {sizeof delta, table, rows, values, NULL, NULL};
    return delta;
}

/* As bevel_file_save. It replaces a delta, and refuses any other file. `after` is the path of the
 * delta before this one, or for the first that of the model. Only its header is read. */
BEVEL_API bevel_status bevel_delta_save(bevel_context *context, const char *path, const char *after,
                                        const bevel_table_delta *changes, int64_t count);

#ifdef __cplusplus
}
#endif

#endif
