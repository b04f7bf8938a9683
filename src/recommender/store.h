/* An open model's tables and id maps, which deltas change while requests read them.
 *
 * A request pins the current snapshot and never waits. An update publishes a new snapshot, and then
 * waits for the requests that pinned the old one: read-copy-update, with a count of readers. */
#pragma once

#include "embedding/lookup.h"
#include "io/file.h"
#include "recommender/tables.h"

typedef struct bv_table_state {
    bv_table_patches patches;
    bv_id_map map;
} bv_table_state;

/* Immutable once it is published. Snapshots in a row share what did not change. */
typedef struct bv_snapshot {
    int64_t version;      /* the number of deltas applied */
    uint64_t fingerprint; /* of the file that was applied last, or else of the model's */
    bv_table_state tables[];
} bv_snapshot;

/* The number of a snapshot's readers, below the fork epoch in which they were counted: a child has
 * none of its parent's other threads. */
typedef struct bv_reader_count {
    _Alignas(BV_CACHE_LINE) _Atomic uint64_t word;
} bv_reader_count;

/* One allocation: this header, then the arrays. */
typedef struct bv_table_store {
    bevel_allocator allocator;
    int64_t count;
    bevel_table *tables; /* as they were opened. bv_patch_collection brings them up to date */
    const char **names;
    bv_name_pointer *name_index;
    uint64_t fingerprint; /* of the model's file */
    bevel_region *copies; /* or NULL */
    bool is_writable;     /* the tables' memory is this process's alone */

    _Atomic int current; /* of the two slots. The other is NULL between updates */
    bv_snapshot *_Atomic slots[2];
    _Atomic unsigned writer;             /* 1 + the fork epoch of the update under way, or 0 */
    struct bv_row_block *_Atomic blocks; /* a list of the memory of the kept patches' rows */
    bv_reader_count readers[2];
} bv_table_store;

typedef struct bv_row_block {
    struct bv_row_block *next;
    _Alignas(BV_CACHE_LINE) char rows[];
} bv_row_block;

/* ---- Opening ---- */

typedef struct bv_store_cost {
    int64_t read_bytes;   /* that opening reports as progress */
    int64_t memory_bytes; /* that must fit in RAM */
    int64_t largest_bytes;
    const char *largest; /* the name of the table that needs most of that, or NULL */
} bv_store_cost;

bv_store_cost bv_cost_of_store(const bv_model_tables *tables, bevel_table_placement placement);

/* `file` is between bv_file_begin and bv_file_end_reading, and must outlive the store. `memory` is
 * for a copy. After a failure too, close *store. */
bevel_status bv_open_store(bevel_context *context, const bevel_file *file,
                           const bv_model_tables *tables, bevel_table_placement placement,
                           const bevel_region_options *memory, bv_read_progress *progress,
                           bv_table_store **store);

/* Takes NULL too. */
void bv_close_store(bv_table_store *store);

/* ---- Requests ---- */

typedef struct bv_pin {
    const bv_snapshot *snapshot;
    bv_reader_count *readers;
} bv_pin;

/* Declares `name`, a snapshot that stays whole until the block ends. */
#define BV_PIN_SNAPSHOT(name, store)                                                               \
    __attribute__((cleanup(bv_unpin))) const bv_pin pin_ = bv_pin_current(store);                  \
    const bv_snapshot *const name = pin_.snapshot

bv_pin bv_pin_current(bv_table_store *store);
void bv_unpin(const bv_pin *pin);

/* For a collection that was read from the store's `tables`, and perhaps more after them. */
void bv_patch_collection(const bv_table_store *store, const bv_snapshot *snapshot,
                         bv_embedding_collection *collection);

/* ---- Updates ---- */

static inline int64_t bv_snapshot_bytes(const bv_table_store *store) {
    return (int64_t)(sizeof(bv_snapshot) + store->count * sizeof(bv_table_state));
}

/* Waits for any other update. In a child, one that the fork cut short is taken over. */
bevel_status bv_begin_update(bevel_context *context, bv_table_store *store);
void bv_end_update(bv_table_store *store);

/* Makes `next` current, waits until no request reads the old snapshot, and releases it. */
void bv_publish(bv_table_store *store, bv_snapshot *next);

/* Releases a snapshot, or NULL, with all that it does not share with `other`, which may be NULL. */
void bv_release_snapshot(const bv_table_store *store, bv_snapshot *snapshot,
                         const bv_snapshot *other);
void bv_release_blocks(const bv_table_store *store, bv_row_block *first);
