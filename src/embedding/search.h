/* The search of a table that has been checked, and perhaps patched. */
#pragma once

#include "embedding/table.h"

/* The rest of bevel_embedding_search, in the caller's frame, which it ends. */
bevel_status bv_search_table(bevel_context *context, const bv_embedding_table *table,
                             const bevel_tensor *queries, const bevel_search_options *options,
                             const bevel_tensor *scores, const bevel_tensor *rows);
