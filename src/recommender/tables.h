/* A model's tables and id maps as its file describes them, checked alike on their way in and out.
 */
#pragma once

#include "io/format.h"
#include "recommender/entries.h"
#include "recommender/id_map.h"

/* The arrays are in scratch memory. */
typedef struct bv_model_tables {
    int64_t count, map_count;
    bevel_table *tables;
    bevel_id_map *maps;
    /* bv_check_model_tables sets the rest. */
    int64_t *dims, *table_of_map;
    bool *is_mapped; /* for each table */
    const char **names;
    bv_name_pointer *name_index;
} bv_model_tables;

/* Room for as many tables and maps as the counts say. */
bevel_status bv_take_model_tables(bevel_context *context, bv_model_tables *tables);

/* Checks names, types and shapes. It reads no tensor. */
bevel_status bv_check_model_tables(bevel_context *context, bv_model_tables *tables);

/* Takes, reads and checks them. They use the file's memory and its header. */
bevel_status bv_read_model_tables(bevel_context *context, const bevel_file *file,
                                  bv_model_tables *tables);

bevel_status bv_find_model_table(bevel_context *context, const bv_model_tables *tables,
                                 const char *name, int64_t *position);

/* Checks the values of a map, wherever they now lie. */
bevel_status bv_check_saved_map(bevel_context *context, const bv_model_tables *tables, int64_t map,
                                bv_id_list list);

/* ---- Saving ---- */

/* Makes a caller's maps what a file holds, and checks their values. */
bevel_status bv_sort_maps(bevel_context *context, bv_model_tables *tables);

/* Takes 2 * map_count tensors, and 1 + 2 * map_count entries of metadata. */
void bv_put_maps(bv_file_entries *entries, const bv_model_tables *tables);
