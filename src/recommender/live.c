/* What an open model's tables hold now, after its deltas. */
#include "bevel/live.h"
#include "embedding/search.h"
#include "recommender/model.h"

/* -1 if there is none. */
static int64_t table_named(const bv_table_store *store, const char *name) {
    const char *const *found = name ? bv_find_name(store->name_index, store->count, name) : NULL;
    return found ? found - store->names : -1;
}

int64_t bevel_model_version(const bevel_model *model) {
    if (!model)
        return -1;
    BV_PIN_SNAPSHOT(snapshot, model->store);
    return snapshot->version;
}

int64_t bevel_model_row_count(const bevel_model *model, const char *table) {
    const int64_t index = model ? table_named(model->store, table) : -1;
    if (index < 0)
        return -1;
    BV_PIN_SNAPSHOT(snapshot, model->store);
    return snapshot->tables[index].patches.rows;
}

bevel_status bevel_model_search(bevel_context *context, const bevel_model *model, const char *table,
                                const bevel_tensor *queries, const bevel_search_options *options,
                                const bevel_tensor *scores, const bevel_tensor *rows) {
    bv_embedding_table patched;
    BV_CALL(context);
    BV_TRY(bv_require(context, model, "model"));
    BV_TRY(bv_require(context, table, "table"));
    const int64_t index = table_named(model->store, table);
    if (index < 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the model has no table '%.100s'", table);
    BV_TRY(bv_read_table(context, &model->store->tables[index], &patched));
    BV_PIN_SNAPSHOT(snapshot, model->store);
    bv_patch_table(&patched, &snapshot->tables[index].patches);
    return bv_search_table(context, &patched, queries, options, scores, rows);
}
