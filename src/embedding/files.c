/* Tables in safetensors files. A table is the tensor of its name, with the metadata
 *
 *     "bevel.tables": "1"
 *     "bevel.tables.count": "26"
 *     "bevel.table.<name>": "bits=4 layout=torch dim=128 id=0 first_row=0"
 *
 * where 1 is the format, and floats have 0 bits. */
#include "embedding/files.h"

#include <stdio.h>
#include <stdlib.h>

#include "embedding/table.h"
#include "io/file.h"

#define RESERVED "bevel.table"
static const char format_key[] = RESERVED "s", format[] = "1", table_prefix[] = RESERVED ".";
static const char count_key[] = RESERVED "s.count", state_prefix[] = "bevel.optimizer.";
static const char *const layouts[] = {"torch", "fbgemm", "sbhalf"};

enum { DESCRIPTION_SIZE = 128, COUNT_SIZE = 24, MOST_ENTRIES = 1 << 24 };

/* The metadata of a save: these, a description of each table, and then the caller's. */
enum { FORMAT_ENTRY, COUNT_ENTRY, FIRST_DESCRIPTION };

static void describe(const bv_embedding_table *table, char text[DESCRIPTION_SIZE]) {
    const bevel_table *t = &table->given;
    snprintf(text, DESCRIPTION_SIZE,
             "bits=%d layout=%s dim=%" PRId64 " id=%" PRId64 " first_row=%" PRId64, t->bits,
             layouts[t->bits ? t->layout : BEVEL_LAYOUT_TORCH], table->format.dim, t->id,
             t->first_row);
}

static int64_t number_after(const char *text, const char *label) {
    const char *found = strstr(text, label);
    return found ? bv_clamp(strtoll(found + strlen(label), NULL, 10), -1, BV_MAX_BYTES) : -1;
}

/* ---- Reading ---- */

/* Reading is loose, and then the text must be just what describing the result gives. */
static bevel_status read_description(bevel_context *context, const bevel_tensor *rows,
                                     const char *text, bv_embedding_table *table) {
    if (!rows)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the file describes it, but has no such tensor");
    bevel_table t =
        bevel_packed_table(*rows, (int32_t)bv_min(number_after(text, "bits="), INT32_MAX),
                           BEVEL_LAYOUT_TORCH, number_after(text, " dim="));
    for (int i = 0; i < BV_COUNT(layouts); i++)
        t.layout = strstr(text, layouts[i]) ? i : t.layout;
    t.id = number_after(text, " id=");
    t.first_row = number_after(text, " first_row=");
    char expected[DESCRIPTION_SIZE] = "";
    if (bv_read_table(context, &t, table) == BEVEL_OK)
        describe(table, expected);
    if (*expected && strcmp(text, expected) == 0)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "its description '%.100s' is damaged, or does not suit its tensor", text);
}

bevel_status bevel_file_tables(bevel_context *context, const bevel_file *file, bevel_table *tables,
                               int64_t room, int64_t *count) {
    bevel_table probe = bevel_float_table((bevel_tensor){0});
    BV_CALL(context);
    BV_TRY(bv_require(context, file, "file"));
    BV_TRY(bv_require(context, count, "count"));
    if (room > 0) {
        BV_TRY(bv_require(context, tables, "tables"));
        BV_TRY(bv_read_options(context, tables, "tables[0]", &probe));
    }
    BV_TRY(bv_check_file_kind(context, file, BV_FILE_OF_TABLES, format));
    int64_t entry_count;
    const bevel_metadata *entries = bevel_file_metadata(file, &entry_count);
    *count = 0;
    for (int64_t i = 0; i < entry_count; i++) {
        if (!bv_starts_with(entries[i].key, table_prefix))
            continue;
        const char *name = entries[i].key + strlen(table_prefix);
        bv_embedding_table table;
        BV_TRY(bv_blame(
            context,
            read_description(context, bevel_file_find(file, name), entries[i].value, &table),
            "table", name));
        table.given.name = name;
        table.given.size = probe.size;
        if (*count < room)
            memcpy((char *)tables + *count * bv_struct_stride(probe.size), &table.given,
                   probe.size);
        ++*count;
    }
    const char *saved_count = bevel_file_find_metadata(file, count_key);
    if (saved_count && number_after(saved_count, "") == *count)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "the file is damaged: it describes %" PRId64 " tables, but '%s' is %.20s",
                   *count, count_key, saved_count ? saved_count : "missing");
}

bool bv_belongs_to_tables(const bevel_file *file, const char *name, bool is_tensor) {
    return is_tensor ? bv_file_find_prefixed(file, table_prefix, name) != NULL
                     : bv_starts_with(name, RESERVED);
}

/* ---- Saving ---- */

static bevel_status check_others(bevel_context *context, const bv_file_contents *others) {
    BV_TRY(bv_check_list(context, others->tensors, others->tensor_count, MOST_ENTRIES, "others"));
    BV_TRY(
        bv_check_list(context, others->metadata, others->metadata_count, MOST_ENTRIES, "metadata"));
    for (int64_t i = 0; i < others->metadata_count; i++)
        if (others->metadata[i].key && bv_starts_with(others->metadata[i].key, RESERVED))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "the metadata key '%.100s' starts with '" RESERVED "', which is taken",
                           others->metadata[i].key);
    return BEVEL_OK;
}

static bevel_status enter_table(bevel_context *context, const bevel_table *given,
                                bevel_named_tensor *tensor, bevel_metadata *entry) {
    bv_embedding_table table;
    char *text;
    BV_TRY(bv_read_table(context, given, &table));
    const char *name = table.given.name;
    BV_TRY(bv_require(context, name, "a table's name"));
    const size_t key_size = sizeof table_prefix + strlen(name);
    BV_TRY(bv_scratch_take(context, DESCRIPTION_SIZE + (int64_t)key_size, 1, &text));
    describe(&table, text);
    snprintf(text + DESCRIPTION_SIZE, key_size, "%s%s", table_prefix, name);
    *tensor = (bevel_named_tensor){name, table.given.rows};
    *entry = (bevel_metadata){text + DESCRIPTION_SIZE, text};
    return BEVEL_OK;
}

bevel_status bv_save_tables(bevel_context *context, const char *path, const bevel_table *tables,
                            int64_t table_count, const bv_file_contents *others,
                            const bv_save_rules *rules) {
    BV_TRY(bv_check_list(context, tables, table_count, MOST_ENTRIES, "tables"));
    BV_TRY(check_others(context, others));
    const int64_t tensor_count = table_count + others->tensor_count;
    const int64_t entry_count = FIRST_DESCRIPTION + table_count + others->metadata_count;
    bevel_named_tensor *tensors;
    bevel_metadata *entries;
    char count_text[COUNT_SIZE];
    BV_TRY(bv_scratch_take(context, tensor_count, sizeof *tensors, &tensors));
    BV_TRY(bv_scratch_take(context, entry_count, sizeof *entries, &entries));
    snprintf(count_text, sizeof count_text, "%" PRId64, table_count);
    entries[FORMAT_ENTRY] = (bevel_metadata){format_key, format};
    entries[COUNT_ENTRY] = (bevel_metadata){count_key, count_text};
    for (int64_t i = 0; i < table_count; i++)
        BV_TRY(enter_table(context, bv_struct_at(tables, i), &tensors[i],
                           &entries[FIRST_DESCRIPTION + i]));
    for (int64_t i = 0; i < others->tensor_count; i++)
        tensors[table_count + i] = others->tensors[i];
    for (int64_t i = 0; i < others->metadata_count; i++)
        entries[FIRST_DESCRIPTION + table_count + i] = others->metadata[i];
    return bv_save(context, path, &(bv_file_contents){tensors, entries, tensor_count, entry_count},
                   rules);
}

/* Its type may change and it may grow: layers depend on the width, and id maps on the rows. */
static bevel_status check_table_of_model(bevel_context *context, const bevel_file *old,
                                         const bevel_named_tensor *rows, const char *description) {
    const char *before = bv_file_find_prefixed(old, table_prefix, rows->name);
    if (!before)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "it holds a model without a table '%.100s'",
                       rows->name);
    const int64_t dim = number_after(before, " dim="),
                  first_row = number_after(before, " first_row=");
    const int64_t count = bevel_file_find(old, rows->name)->shape[0];
    if (number_after(description, " dim=") == dim &&
        number_after(description, " first_row=") == first_row && rows->tensor.shape[0] >= count)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "it holds a model, whose table '%.100s' must keep its width of %" PRId64
                   ", its first_row of %" PRId64 " and at least its %" PRId64 " rows",
                   rows->name, dim, first_row, count);
}

/* Where any tensor is kept, the merged ones are in the old order. */
static bevel_status check_kept_states(bevel_context *context, const bevel_file *old,
                                      const bv_file_contents *merged) {
    const bv_file_header *header = &old->header;
    for (int64_t i = 0; i < header->tensor_count; i++) {
        const char *name = header->tensors[i].name;
        if (merged->tensors[i].name != name || !bv_starts_with(name, state_prefix))
            continue;
        const bevel_named_tensor *table =
            bv_find_name(header->tensor_index, header->tensor_count, name + strlen(state_prefix));
        if (table)
            BV_TRY(bv_check_same_form(context, old, &merged->tensors[table - header->tensors]));
    }
    return BEVEL_OK;
}

static bevel_status recount_tables(bevel_context *context, const bv_file_contents *merged) {
    bevel_metadata *entries = (bevel_metadata *)merged->metadata;
    int64_t count = 0;
    char *text;
    BV_TRY(bv_scratch_take(context, COUNT_SIZE, 1, &text));
    for (int64_t i = 0; i < merged->metadata_count; i++) {
        count += bv_starts_with(entries[i].key, table_prefix);
        if (strcmp(entries[i].key, count_key) == 0)
            entries[i].value = text;
    }
    snprintf(text, COUNT_SIZE, "%" PRId64, count);
    return BEVEL_OK;
}

static bevel_status check_update(bevel_context *context, const bevel_file *old,
                                 const bv_file_contents *supplied, const bv_file_contents *merged) {
    const bevel_metadata *entries = supplied->metadata;
    const int64_t table_count = number_after(entries[COUNT_ENTRY].value, "");
    int64_t old_count;
    BV_TRY(bevel_file_tables(context, old, NULL, 0, &old_count));
    for (int64_t i = 0; i < table_count && bv_kind_of_file(old) == BV_FILE_OF_MODEL; i++)
        BV_TRY(check_table_of_model(context, old, &supplied->tensors[i],
                                    entries[FIRST_DESCRIPTION + i].value));
    for (int64_t i = table_count; i < supplied->tensor_count; i++)
        if (!bv_starts_with(supplied->tensors[i].name, state_prefix))
            BV_TRY(bv_check_same_form(context, old, &supplied->tensors[i]));
    for (int64_t i = FIRST_DESCRIPTION + table_count; i < supplied->metadata_count; i++)
        if (bv_starts_with(entries[i].key, bv_file_kind_key(BV_FILE_OF_MODEL)))
            BV_TRY(bv_check_same_value(context, old, &entries[i]));
    BV_TRY(check_kept_states(context, old, merged));
    return recount_tables(context, merged);
}

bevel_status bevel_tables_save(bevel_context *context, const char *path, const bevel_table *tables,
                               int64_t table_count, const bevel_named_tensor *others,
                               int64_t other_count, const bevel_metadata *metadata,
                               int64_t metadata_count) {
    static const bv_save_rules rules = {BV_FILE_OF_TABLES, NULL, check_update};
    BV_CALL(context);
    return bv_save_tables(context, path, tables, table_count,
                          &(bv_file_contents){others, metadata, other_count, metadata_count},
                          &rules);
}

bevel_status bevel_tables_replace(bevel_context *context, const char *path,
                                  const bevel_table *tables, int64_t table_count,
                                  const bevel_named_tensor *others, int64_t other_count,
                                  const bevel_metadata *metadata, int64_t metadata_count) {
    BV_CALL(context);
    return bv_save_tables(context, path, tables, table_count,
                          &(bv_file_contents){others, metadata, other_count, metadata_count}, NULL);
}
