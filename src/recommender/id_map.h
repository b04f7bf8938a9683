/* From raw ids to rows. */
#pragma once

#include "bevel/model.h"
#include "core/context.h"
#include "core/pacer.h"

/* Dense int64, with the raw ids rising. Another writer may have left a file's unaligned. */
typedef struct bv_id_list {
    const void *raw_ids, *rows;
    int64_t count;
} bv_id_list;

static inline int64_t bv_int64_at(const void *values, int64_t index) {
    int64_t value;
    memcpy(&value, (const char *)values + index * (int64_t)sizeof value, sizeof value);
    return value;
}

/* Sorts checked tensors of integers [n] into scratch. Without `rows`, they are 0 to n - 1. */
bevel_status bv_sort_id_list(bevel_context *context, const bevel_tensor *raw_ids,
                             const bevel_tensor *rows, bv_id_list *list);

/* Checks the order, and that each row is from `lowest` to below `rows`. */
bevel_status bv_check_id_list(bevel_context *context, bv_id_list list, const char *ids_name,
                              const char *rows_name, int64_t lowest, int64_t rows);

typedef struct bv_id_map {
    bool exists; /* or else ids are rows */
    bv_id_list saved;
    /* Where deltas have made the map differ from `saved`. BEVEL_ROW_BAD marks a forgotten id. It is
     * one allocation, at `raw_ids`, or NULL. */
    bv_id_list changed;
    int64_t unknown;
} bv_id_map;

/* Replaces each raw id by its row, BEVEL_ROW_PRUNED or BEVEL_ROW_BAD. */
void bv_map_ids(const bv_id_map *map, int64_t *ids, int64_t count);

/* The map's `changed` with `changes` laid over it. `memory` has room for the pairs of both. */
bv_id_list bv_merge_id_changes(const bv_id_map *map, bv_id_list changes, int64_t *memory,
                               bv_pacer *pacer);
