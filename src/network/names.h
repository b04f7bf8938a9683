/* A hash table from names to pointers, for builders and readers. */
#ifndef BEVEL_NETWORK_NAMES_H
#define BEVEL_NETWORK_NAMES_H

#include "core/scratch.h"

/* Starts zeroed. */
typedef struct bv_names {
    struct bv_name_entry *entries;
    int64_t count, capacity;
} bv_names;

/* NULL if there is none. A name is `length` bytes, and needs no NUL. */
void *bv_named_item(const bv_names *names, const char *name, int64_t length);

/* Adds or replaces. The table grows in `memory`, and borrows the name. */
bevel_status bv_set_named_item(bevel_context *context, bv_scratch *memory, bv_names *names,
                               const char *name, int64_t length, void *item);

#endif
