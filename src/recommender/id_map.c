#include "recommender/id_map.h"

#include <stdlib.h>

enum { SEARCHES = 16 };

/* ---- Sorting and checking ---- */

typedef struct mapped_id {
    int64_t raw, row;
} mapped_id;

static int compare_raw_ids(const void *left, const void *right) {
    const mapped_id *a = left, *b = right;
    return (a->raw > b->raw) - (a->raw < b->raw);
}

/* A uint64 keeps its bits. */
static bevel_status read_int64s(bevel_context *context, const bevel_tensor *tensor,
                                const int64_t **values) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, "a list of ids", BV_ANY, &view));
    view.type = view.type == BV_U64 ? BV_I64 : view.type;
    return bv_read(context, &view, BV_I64, values);
}

bevel_status bv_sort_id_list(bevel_context *context, const bevel_tensor *raw_ids,
                             const bevel_tensor *rows, bv_id_list *list) {
    const int64_t count = raw_ids->shape[0];
    int64_t *sorted;
    BV_TRY(bv_scratch_take(context, count, 2 * sizeof *sorted, &sorted));
    const int64_t mark = bv_scratch_mark(context), *given_ids, *given_rows = NULL;
    mapped_id *pairs;
    BV_TRY(read_int64s(context, raw_ids, &given_ids));
    if (rows)
        BV_TRY(read_int64s(context, rows, &given_rows));
    BV_TRY(bv_scratch_take(context, count, sizeof *pairs, &pairs));
    for (int64_t i = 0; i < count; i++)
        pairs[i] = (mapped_id){given_ids[i], given_rows ? given_rows[i] : i};
    qsort(pairs, count, sizeof *pairs, compare_raw_ids);
    for (int64_t i = 0; i < count; i++) {
        sorted[i] = pairs[i].raw;
        sorted[count + i] = pairs[i].row;
    }
    *list = (bv_id_list){sorted, sorted + count, count};
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}

bevel_status bv_check_id_list(bevel_context *context, bv_id_list list, const char *ids_name,
                              const char *rows_name, int64_t lowest, int64_t rows) {
    for (int64_t i = 0; i < list.count; i++) {
        const int64_t id = bv_int64_at(list.raw_ids, i), row = bv_int64_at(list.rows, i);
        if (i > 0 && id <= bv_int64_at(list.raw_ids, i - 1))
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has %" PRId64 " %s", ids_name, id,
                           id == bv_int64_at(list.raw_ids, i - 1) ? "twice" : "out of order");
        if (row < lowest || row >= rows)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "%s gives the id %" PRId64 " row %" PRId64 ", but there are %" PRId64
                           " rows",
                           rows_name, id, row, rows);
    }
    return BEVEL_OK;
}

/* ---- Finding ---- */

/* Sets the rows of those ids that the list has. Binary search needs no hash table to be built for a
 * mapped file. Several run in lockstep, so that their cache misses overlap. */
static inline void find_rows(bv_id_list list, const int64_t *ids, int searches, int64_t *rows) {
    int64_t low[SEARCHES] = {0};
    for (int64_t left = list.count; left > 1; left -= left / 2)
        for (int i = 0; i < searches; i++)
            low[i] += left / 2 & -(int64_t)(bv_int64_at(list.raw_ids, low[i] + left / 2) <= ids[i]);
    for (int i = 0; i < searches && list.count > 0; i++)
        if (bv_int64_at(list.raw_ids, low[i]) == ids[i])
            rows[i] = bv_int64_at(list.rows, low[i]);
}

void bv_map_ids(const bv_id_map *map, int64_t *ids, int64_t count) {
    for (int64_t first = 0; first < count; first += SEARCHES) {
        const int searches = (int)bv_min(count - first, SEARCHES);
        int64_t rows[SEARCHES];
        for (int i = 0; i < SEARCHES; i++)
            rows[i] = BEVEL_ROW_BAD;
        find_rows(map->saved, ids + first, searches, rows);
        if (map->changed.count > 0)
            find_rows(map->changed, ids + first, searches, rows);
        for (int i = 0; i < searches; i++)
            ids[first + i] = rows[i] == BEVEL_ROW_BAD ? map->unknown : rows[i];
    }
}

/* ---- Changing ---- */

/* An id that is back as it was saved is dropped, so ids that come and go take no memory. */
bv_id_list bv_merge_id_changes(const bv_id_map *map, bv_id_list changes, int64_t *memory,
                               bv_pacer *pacer) {
    const bv_id_list old = map->changed;
    int64_t *ids = memory, *rows = ids + old.count + changes.count, count = 0;
    for (int64_t from_old = 0, i = 0; from_old < old.count || i < changes.count;) {
        bv_pace_step(pacer, from_old + i);
        const int64_t old_id = from_old < old.count ? bv_int64_at(old.raw_ids, from_old) : 0;
        const int64_t id = i < changes.count ? bv_int64_at(changes.raw_ids, i) : 0;
        if (from_old < old.count && (i == changes.count || old_id <= id)) {
            ids[count] = old_id;
            rows[count] = bv_int64_at(old.rows, from_old++);
            count += i == changes.count || old_id < id;
        } else {
            int64_t saved_row = BEVEL_ROW_BAD;
            find_rows(map->saved, &id, 1, &saved_row);
            ids[count] = id;
            rows[count] = bv_int64_at(changes.rows, i++);
            count += rows[count] != saved_row;
        }
    }
    return (bv_id_list){ids, rows, count};
}
