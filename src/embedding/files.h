/* Saving tables, for files that hold more than those. */
#pragma once

#include "bevel/embedding.h"
#include "io/save.h"

/* As bv_save, with the tables added to `others`. */
bevel_status bv_save_tables(bevel_context *context, const char *path, const bevel_table *tables,
                            int64_t table_count, const bv_file_contents *others,
                            const bv_save_rules *rules);

/* Whether a tensor or a metadata key of the file is a table or describes one. */
bool bv_belongs_to_tables(const bevel_file *file, const char *name, bool is_tensor);
