/* bevel_model_apply. Each row has a home: the table's memory if that may be written, and otherwise,
 * or for a new row, a place in the kept patch. A delta goes through three steps:
 *
 *     stage     Read and check it, and allocate all that the rest needs. Only this can fail.
 *     publish   New requests read its rows from the staged patches. Wait for the older ones.
 *     settle    No request reads those rows' homes now, so copy them there, and drop the patches.
 *
 * So memory follows the number of distinct rows, and not that of deltas. */
#include "memory/prefault.h"
#include "recommender/delta.h"
#include "recommender/model.h"

typedef struct update {
    bevel_context *context;
    bv_table_store *store;
    bv_pacer pacer;
    const bevel_file *file;
    const bv_snapshot *current;
    /* The update's own, until it publishes them. */
    bv_snapshot *staged, *settled;
    bv_row_block *blocks;
} update;

static int64_t row_bytes_of(const bevel_table *table) {
    return table->rows.shape[1] * (table->rows.dtype.bits / 8);
}

/* ---- Staging ---- */

static bevel_status check_lineage(const update *u, bv_lineage before) {
    const int64_t version = u->current->version;
    if (before.model != u->store->fingerprint)
        return BV_FAIL(u->context, BEVEL_ERROR_VALUE,
                       "it is a delta for another model, or for another save of this one");
    if (before.version != version)
        return BV_FAIL(u->context, BEVEL_ERROR_VALUE,
                       "it is out of order: it is delta %" PRId64 ", and the model has applied "
                       "%" PRId64 ", so it needs delta %" PRId64,
                       before.version + 1, version, version + 1);
    if (before.state != u->current->fingerprint)
        return BV_FAIL(u->context, BEVEL_ERROR_VALUE,
                       "it follows another delta %" PRId64 " than the one that the model applied",
                       version);
    return BEVEL_OK;
}

static bool is_same_form(const bevel_table *a, const bevel_table *b) {
    return strcmp(a->name, b->name) == 0 && a->bits == b->bits && a->layout == b->layout &&
           a->dim == b->dim && a->rows.shape[1] == b->rows.shape[1] &&
           a->rows.dtype.code == b->rows.dtype.code && a->rows.dtype.bits == b->rows.dtype.bits;
}

static bevel_status allocate(const update *u, int64_t bytes, void *pointer) {
    if (bytes >= BV_SLICE_BYTES) /* asking takes too long for less */
        BV_TRY(bv_check_memory(u->context, bytes, ""));
    /* The context's allocator may be another, and end before the model does. */
    void *memory = u->store->allocator.allocate(u->store->allocator.user, (size_t)bytes);
    memcpy(pointer, &memory, sizeof memory);
    return memory ? BEVEL_OK
                  : BV_FAIL(u->context, BEVEL_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes",
                            bytes);
}

static bevel_status read_tensor(update *u, const bevel_tensor *tensor, void *to) {
    return bv_file_read_paced(u->context, u->file, tensor, to, &u->pacer);
}

/* The staged patch's allocation has its rows too. */
static bevel_status stage_rows(update *u, const bv_table_change *c, bv_table_patches *patches) {
    const int64_t count = c->rows.shape[0], bytes = row_bytes_of(&c->values);
    char *memory;
    if (count == 0)
        return BEVEL_OK;
    BV_TRY(allocate(u, bv_patch_bytes(count) + count * bytes, &memory));
    bv_row_patch *patch = patches->staged = bv_patch_in(memory, count);
    char *values = memory + bv_patch_bytes(count);
    BV_TRY(read_tensor(u, &c->rows, patch->rows));
    BV_TRY(bv_check_changed_rows(u->context, patch->rows, count, &patches->rows));
    BV_TRY(read_tensor(u, &c->values.rows, values));
    for (int64_t i = 0; i < count; i++) {
        bv_pace_step(&u->pacer, i);
        patch->addresses[i] = values + i * bytes;
    }
    bv_index_patch(patch, &u->pacer);
    return BEVEL_OK;
}

/* NULL if the row has none yet. */
static char *home_of(const bv_table_store *store, const bevel_table *table,
                     const bv_row_patch *kept, int64_t row) {
    return store->is_writable && row < table->rows.shape[0]
               ? (char *)table->rows.data + row * row_bytes_of(table)
               : bv_find_in_patch(kept, row);
}

/* Merges the staged rows that have no home into a new kept patch. */
static bevel_status add_homes(update *u, const bevel_table *table, bv_table_patches *patches) {
    const bv_row_patch *staged = patches->staged, *old = patches->kept;
    const int64_t old_count = old ? old->count : 0, bytes = row_bytes_of(table);
    int64_t homeless = 0;
    for (int64_t i = 0; staged && i < staged->count; i++) {
        bv_pace_step(&u->pacer, i);
        homeless += !home_of(u->store, table, old, staged->rows[i]);
    }
    if (homeless == 0)
        return BEVEL_OK;
    bv_row_block *block;
    void *memory;
    BV_TRY(allocate(u, (int64_t)sizeof *block + homeless * bytes, &block));
    block->next = u->blocks;
    u->blocks = block;
    BV_TRY(allocate(u, bv_patch_bytes(old_count + homeless), &memory));
    bv_row_patch *kept = patches->kept = bv_patch_in(memory, old_count + homeless);
    for (int64_t at = 0, from_old = 0, from_staged = 0; at < kept->count; at++) {
        bv_pace_step(&u->pacer, at);
        while (from_staged < staged->count &&
               home_of(u->store, table, old, staged->rows[from_staged]))
            bv_pace_step(&u->pacer, from_staged++);
        if (from_old < old_count &&
            (from_staged == staged->count || old->rows[from_old] < staged->rows[from_staged])) {
            kept->rows[at] = old->rows[from_old];
            kept->addresses[at] = old->addresses[from_old++];
        } else {
            kept->rows[at] = staged->rows[from_staged++];
            kept->addresses[at] = block->rows + (at - from_old) * bytes;
        }
    }
    bv_index_patch(kept, &u->pacer);
    return BEVEL_OK;
}

static bevel_status stage_ids(update *u, const bv_table_change *c, bv_table_state *state) {
    const int64_t count = c->is_mapped ? c->raw_ids.shape[0] : 0;
    int64_t *lists, *merged;
    if (count == 0)
        return BEVEL_OK;
    BV_TRY(bv_scratch_take(u->context, count, 2 * sizeof *lists, &lists));
    BV_TRY(read_tensor(u, &c->raw_ids, lists));
    BV_TRY(read_tensor(u, &c->rows_of_ids, lists + count));
    const bv_id_list changes = {lists, lists + count, count};
    BV_TRY(bv_check_changed_ids(u->context, changes, state->patches.rows));
    BV_TRY(allocate(u, 2 * (state->map.changed.count + count) * (int64_t)sizeof *merged, &merged));
    state->map.changed = bv_merge_id_changes(&state->map, changes, merged, &u->pacer);
    return BEVEL_OK;
}

static bevel_status stage_table(update *u, const bv_table_change *c, int64_t index) {
    const bevel_table *table = &u->store->tables[index];
    bv_table_state *state = &u->staged->tables[index];
    if (!is_same_form(&c->values, table) || c->is_mapped != state->map.exists)
        return BV_FAIL(u->context, BEVEL_ERROR_VALUE,
                       "its name, type, width or id map is not that of the model's table '%.100s'",
                       table->name);
    BV_TRY(stage_rows(u, c, &state->patches));
    if (state->patches.rows != c->row_count)
        return BV_FAIL(u->context, BEVEL_ERROR_VALUE,
                       "it would have %" PRId64 " rows, but the delta says %" PRId64,
                       state->patches.rows, c->row_count);
    BV_TRY(add_homes(u, table, &state->patches));
    return stage_ids(u, c, state);
}

static bevel_status copy_current(const update *u, bv_snapshot **copy) {
    BV_TRY(allocate(u, bv_snapshot_bytes(u->store), copy));
    memcpy(*copy, u->current, bv_snapshot_bytes(u->store));
    return BEVEL_OK;
}

static bevel_status stage(update *u) {
    const bv_table_store *store = u->store;
    bv_delta delta;
    BV_TRY(bv_read_delta(u->context, u->file, &delta));
    BV_TRY(check_lineage(u, delta.before));
    if (delta.table_count != store->count)
        return BV_FAIL(u->context, BEVEL_ERROR_VALUE,
                       "it has %" PRId64 " tables, but the model has %" PRId64, delta.table_count,
                       store->count);
    BV_TRY(copy_current(u, &u->staged));
    BV_TRY(copy_current(u, &u->settled));
    u->staged->version = delta.after.version;
    u->staged->fingerprint = delta.after.state;
    for (int64_t i = 0; i < store->count; i++) {
        const bv_table_change *c = &delta.tables[i];
        BV_TRY(bv_blame(u->context, stage_table(u, c, store->name_index[i] - store->names), "table",
                        c->values.name));
    }
    return bv_poll_interrupt(u->context);
}

static void abandon(update *u) {
    bv_release_snapshot(u->store, u->staged, u->current);
    bv_release_snapshot(u->store, u->settled, u->current);
    bv_release_blocks(u->store, u->blocks);
}

/* ---- Publishing and settling ---- */

static void publish(update *u) {
    for (bv_row_block *block = u->blocks, *next; block; block = next) {
        next = block->next;
        block->next = u->store->blocks;
        u->store->blocks = block;
    }
    bv_publish(u->store, u->staged);
    u->current = u->staged;
}

static void copy_home(update *u, const bevel_table *table, const bv_table_patches *patches) {
    enum { AHEAD = 8 };
    const bv_row_patch *staged = patches->staged;
    const int64_t bytes = row_bytes_of(table);
    char *homes[AHEAD];
    for (int64_t i = 0; i < staged->count + AHEAD; i++) {
        bv_pace_step(&u->pacer, i);
        char **home = &homes[i % AHEAD];
        if (i >= AHEAD)
            memcpy(*home, staged->addresses[i - AHEAD], bytes);
        if (i < staged->count)
            bv_prefetch_row(*home = home_of(u->store, table, patches->kept, staged->rows[i]),
                            bytes);
    }
}

/* It can be repeated, so a child finishes what its parent had begun at the fork. */
static void settle(update *u) {
    memcpy(u->settled, u->current, bv_snapshot_bytes(u->store));
    for (int64_t i = 0; i < u->store->count; i++) {
        bv_table_patches *patches = &u->settled->tables[i].patches;
        if (patches->staged)
            copy_home(u, &u->store->tables[i], patches);
        patches->staged = NULL;
    }
    bv_publish(u->store, u->settled);
    u->current = u->settled;
    u->settled = NULL;
}

static bool is_settled(const update *u) {
    for (int64_t i = 0; i < u->store->count; i++)
        if (u->current->tables[i].patches.staged)
            return false;
    return true;
}

static bevel_status apply(update *u) {
    u->current = u->store->slots[u->store->current];
    u->pacer = bv_start_pacer();
    if (!is_settled(u)) {
        BV_TRY(copy_current(u, &u->settled));
        settle(u);
    }
    const bevel_status status = stage(u);
    if (status != BEVEL_OK) {
        abandon(u);
        return status;
    }
    publish(u);
    settle(u);
    return BEVEL_OK;
}

bevel_status bevel_model_apply(bevel_context *context, bevel_model *model, const char *path) {
    bevel_file *file;
    BV_CALL(context);
    BV_TRY(bv_require(context, model, "model"));
    BV_TRY(bv_file_begin(context, path, &file));
    bevel_status status = bv_begin_update(context, model->store);
    if (status == BEVEL_OK) {
        status = apply(&(update){.context = context, .store = model->store, .file = file});
        bv_end_update(model->store);
    }
    bevel_file_close(file);
    return bv_blame_file(context, status, path);
}
