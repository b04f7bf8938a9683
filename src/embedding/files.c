/* Tables in safetensors files. A table is the tensor of its name, with the metadata
 *
 *     "bevel.tables": "1"
 *     "bevel.tables.count": "26"
 *     "bevel.table.<name>": "bits=4 layout=torch dim=128 id=0 first_row=0"
 *
 * where 1 is the format, and floats have 0 bits. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "embedding/table.h"
#include "io/format.h"

#define RESERVED "bevel.table"
static const char format_key[] = RESERVED "s", format[] = "1", table_prefix[] = RESERVED ".";
static const char count_key[] = RESERVED "s.count";
static const char *const layouts[] = {"torch", "fbgemm", "sbhalf"};

enum { DESCRIPTION_SIZE = 128, MOST_ENTRIES = 1 << 24 };

static void describe(const bv_table *table, char text[DESCRIPTION_SIZE]) {
    const bevel_table *t = &table->given;
    snprintf(text, DESCRIPTION_SIZE,
             "bits=%d layout=%s dim=%" PRId64 " id=%" PRId64 " first_row=%" PRId64, t->bits,
             layouts[t->bits ? t->layout : BEVEL_LAYOUT_TORCH], table->format.dim, t->id,
             t->first_row);
}

/* Checks the tables, and measures their metadata. */
static bevel_status measure(bevel_context *context, const bevel_table *tables, int64_t count,
                            int64_t *bytes) {
    *bytes = 0;
    for (int64_t i = 0; i < count; i++) {
        bv_table table;
        BV_TRY(bv_read_table(context, tables ? bv_struct_at(tables, i) : NULL, &table));
        BV_TRY(bv_require(context, table.given.name, "a table's name"));
        *bytes += (int64_t)(sizeof table_prefix + strlen(table.given.name)) + DESCRIPTION_SIZE;
    }
    return BEVEL_OK;
}

static bevel_status check_others(bevel_context *context, const bevel_named_tensor *others,
                                 int64_t other_count, const bevel_metadata *metadata,
                                 int64_t metadata_count) {
    if (other_count > 0)
        BV_TRY(bv_require(context, others, "others"));
    if (metadata_count > 0)
        BV_TRY(bv_require(context, metadata, "metadata"));
    for (int64_t i = 0; i < metadata_count; i++)
        if (metadata[i].key && strncmp(metadata[i].key, RESERVED, strlen(RESERVED)) == 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "the metadata key '%.100s' starts with '" RESERVED "', which is taken",
                           metadata[i].key);
    return BEVEL_OK;
}

bevel_status bevel_tables_save(bevel_context *context, const char *path, const bevel_table *tables,
                               int64_t table_count, const bevel_named_tensor *others,
                               int64_t other_count, const bevel_metadata *metadata,
                               int64_t metadata_count) {
    int64_t text_bytes;
    BV_CALL(context);
    if ((uint64_t)(table_count | other_count | metadata_count) >= MOST_ENTRIES)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "a count is negative, or not below %d",
                       MOST_ENTRIES);
    BV_TRY(measure(context, tables, table_count, &text_bytes));
    BV_TRY(check_others(context, others, other_count, metadata, metadata_count));

    /* Not scratch memory, since saving is a call of its own. */
    const int64_t tensor_count = table_count + other_count,
                  entry_count = 2 + table_count + metadata_count;
    bevel_named_tensor *tensors;
    BV_TRY(bv_allocate(context,
                       (int64_t)(tensor_count * sizeof *tensors + entry_count * sizeof *metadata) +
                           text_bytes,
                       &tensors));
    bevel_metadata *entries = (bevel_metadata *)(tensors + tensor_count);
    char *text = (char *)(entries + entry_count);
    char count_text[24];
    snprintf(count_text, sizeof count_text, "%" PRId64, table_count);
    entries[0] = (bevel_metadata){format_key, format};
    entries[1] = (bevel_metadata){count_key, count_text};
    for (int64_t i = 0; i < table_count; i++) {
        bv_table table;
        bv_read_table(context, bv_struct_at(tables, i), &table);
        tensors[i] = (bevel_named_tensor){table.given.name, table.given.rows};
        entries[2 + i] = (bevel_metadata){text + DESCRIPTION_SIZE, text};
        describe(&table, text);
        text = stpcpy(stpcpy(text + DESCRIPTION_SIZE, table_prefix), table.given.name) + 1;
    }
    for (int64_t i = 0; i < other_count; i++)
        tensors[table_count + i] = others[i];
    for (int64_t i = 0; i < metadata_count; i++)
        entries[2 + table_count + i] = metadata[i];
    const bevel_status status =
        bevel_file_save(context, path, tensors, tensor_count, entries, entry_count);
    const int cause = errno;
    context->allocator.release(context->allocator.user, tensors);
    errno = cause;
    return status;
}

static int64_t number_after(const char *text, const char *label) {
    const char *found = strstr(text, label);
    return found ? bv_clamp(strtoll(found + strlen(label), NULL, 10), -1, BV_MAX_BYTES) : -1;
}

/* Reading is loose, and then the text must be just what describing the result gives. */
static bevel_status read_description(bevel_context *context, const bevel_tensor *rows,
                                     const char *text, bv_table *table) {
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
    BV_TRY(bv_check_version(context, file, format_key, format, "tables"));
    int64_t entry_count;
    const bevel_metadata *entries = bevel_file_metadata(file, &entry_count);
    *count = 0;
    for (int64_t i = 0; i < entry_count; i++) {
        if (strncmp(entries[i].key, table_prefix, strlen(table_prefix)) != 0)
            continue;
        const char *name = entries[i].key + strlen(table_prefix);
        bv_table table;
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
