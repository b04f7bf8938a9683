#include "recommender/store.h"

#include "os/fork.h"
#include "os/threads.h"

enum { NAP_NANOSECONDS = 100 * 1000, EPOCH_SHIFT = 32 };

/* ---- Opening ---- */

static int64_t list_bytes(int64_t count) { return count * (int64_t)sizeof(int64_t); }

static void add_cost(bv_store_cost *cost, const char *table, int64_t bytes, bool stays_resident) {
    cost->read_bytes += bytes;
    cost->memory_bytes += stays_resident ? bytes : 0;
    if (stays_resident && bytes > cost->largest_bytes) {
        cost->largest_bytes = bytes;
        cost->largest = table;
    }
}

/* Id maps are checked whole, so they are read even where the rows are not. */
bv_store_cost bv_cost_of_store(const bv_model_tables *t, bevel_table_placement placement) {
    const bool is_lazy = placement == BEVEL_TABLES_MAP;
    bv_store_cost cost = {0};
    for (int64_t i = 0; i < t->count && !is_lazy; i++)
        add_cost(&cost, t->names[i], bv_dense_bytes(&t->tables[i].rows), true);
    for (int64_t i = 0; i < t->map_count; i++)
        add_cost(&cost, t->maps[i].table, 2 * list_bytes(t->maps[i].raw_ids.shape[0]), !is_lazy);
    return cost;
}

static bevel_status allocate_store(bevel_context *context, const bv_model_tables *t,
                                   bv_table_store **store) {
    const size_t table_bytes = sizeof(bevel_table) + sizeof(char *) + sizeof(bv_name_pointer);
    BV_TRY(bv_allocate(context, (int64_t)(sizeof **store + t->count * table_bytes), store));
    bv_table_store *s = *store;
    *s = (bv_table_store){.allocator = context->allocator, .count = t->count};
    s->tables = memcpy(s + 1, t->tables, t->count * sizeof *s->tables);
    s->names = memcpy(s->tables + t->count, t->names, t->count * sizeof *s->names);
    s->name_index = (bv_name_pointer *)(s->names + t->count);
    bv_index_names(s->names, s->count, sizeof *s->names, s->name_index);

    bv_snapshot *first;
    BV_TRY(bv_allocate(context, bv_snapshot_bytes(s), &first));
    s->slots[0] = memset(first, 0, bv_snapshot_bytes(s));
    for (int64_t i = 0; i < t->count; i++)
        first->tables[i].patches.rows = t->tables[i].rows.shape[0];
    for (int64_t i = 0; i < t->map_count; i++) {
        const bevel_id_map *map = &t->maps[i];
        first->tables[t->table_of_map[i]].map =
            (bv_id_map){.exists = true,
                        .saved = {map->raw_ids.data, map->rows->data, map->raw_ids.shape[0]},
                        .unknown = map->unknown};
    }
    return BEVEL_OK;
}

typedef struct loader {
    bevel_context *context;
    const bevel_file *file;
    bv_read_progress *progress;
    char *copy; /* where the next tensor goes, or NULL if they stay mapped */
} loader;

static bevel_status load_tensor(loader *l, const void **data, int64_t bytes) {
    if (bytes == 0)
        return BEVEL_OK;
    BV_TRY(bv_file_read(l->context, l->file, *data, bytes, l->copy, l->progress));
    if (l->copy) {
        *data = l->copy;
        l->copy += bv_round_up(bytes, BV_CACHE_LINE);
    }
    return BEVEL_OK;
}

bevel_status bv_open_store(bevel_context *context, const bevel_file *file, const bv_model_tables *t,
                           bevel_table_placement placement, const bevel_region_options *memory,
                           bv_read_progress *progress, bv_table_store **store) {
    BV_TRY(allocate_store(context, t, store));
    bv_table_store *s = *store;
    bv_snapshot *first = s->slots[0];
    loader l = {context, file, progress, NULL};
    if (placement == BEVEL_TABLES_COPY) {
        const int64_t padding = (t->count + 2 * t->map_count) * BV_CACHE_LINE;
        bevel_region_options options = *memory;
        options.prefault = false; /* the copy touches every page, and reports its progress */
        BV_TRY(bevel_region_create(context, bv_cost_of_store(t, placement).memory_bytes + padding,
                                   &options, &s->copies));
        l.copy = bevel_region_data(s->copies);
        s->is_writable = !options.shared;
    }
    for (int64_t i = 0; i < s->count && placement != BEVEL_TABLES_MAP; i++) {
        bevel_tensor *rows = &s->tables[i].rows;
        BV_TRY(load_tensor(&l, (const void **)&rows->data, bv_dense_bytes(rows)));
    }
    /* Maps are checked where they then lie, which for a copy is out of other processes' reach. */
    for (int64_t i = 0; i < t->map_count; i++) {
        bv_id_list *saved = &first->tables[t->table_of_map[i]].map.saved;
        BV_TRY(load_tensor(&l, &saved->raw_ids, list_bytes(saved->count)));
        BV_TRY(load_tensor(&l, &saved->rows, list_bytes(saved->count)));
        BV_TRY(bv_check_saved_map(context, t, i, *saved));
    }
    BV_TRY(bv_file_fingerprint(context, file, &s->fingerprint));
    first->fingerprint = s->fingerprint;
    return BEVEL_OK;
}

static void release_unless(const bv_table_store *store, const void *memory, const void *shared) {
    if (memory && memory != shared)
        store->allocator.release(store->allocator.user, (void *)memory);
}

void bv_release_snapshot(const bv_table_store *store, bv_snapshot *snapshot,
                         const bv_snapshot *other) {
    static const bv_table_state nothing;
    for (int64_t i = 0; snapshot && i < store->count; i++) {
        const bv_table_state *own = &snapshot->tables[i];
        const bv_table_state *others = other ? &other->tables[i] : &nothing;
        release_unless(store, own->patches.staged, others->patches.staged);
        release_unless(store, own->patches.kept, others->patches.kept);
        release_unless(store, own->map.changed.raw_ids, others->map.changed.raw_ids);
    }
    release_unless(store, snapshot, NULL);
}

void bv_release_blocks(const bv_table_store *store, bv_row_block *first) {
    for (bv_row_block *next; first; first = next) {
        next = first->next;
        release_unless(store, first, NULL);
    }
}

void bv_close_store(bv_table_store *store) {
    if (!store)
        return;
    bv_release_snapshot(store, store->slots[0], store->slots[1]);
    bv_release_snapshot(store, store->slots[1], NULL);
    bv_release_blocks(store, store->blocks);
    bevel_region_destroy(store->copies);
    release_unless(store, store, NULL);
}

/* ---- Requests ---- */

static uint64_t no_readers(void) { return (uint64_t)bv_fork_epoch() << EPOCH_SHIFT; }

static uint32_t readers_in(uint64_t word) {
    return (word ^ no_readers()) >> EPOCH_SHIFT ? 0 : (uint32_t)word;
}

/* A reader counts itself and then checks that the slot is still current. An update switches slots
 * and then checks the count. So one of the two sees the other. */
bv_pin bv_pin_current(bv_table_store *store) {
    for (;;) {
        const int slot = store->current;
        bv_pin pin = {NULL, &store->readers[slot]};
        uint64_t seen = pin.readers->word;
        while (!atomic_compare_exchange_weak(&pin.readers->word, &seen,
                                             no_readers() + readers_in(seen) + 1)) {
        }
        if (store->current == slot) {
            pin.snapshot = store->slots[slot];
            return pin;
        }
        bv_unpin(&pin);
    }
}

void bv_unpin(const bv_pin *pin) { atomic_fetch_sub(&pin->readers->word, 1); }

void bv_patch_collection(const bv_table_store *store, const bv_snapshot *snapshot,
                         bv_embedding_collection *collection) {
    for (int64_t i = 0; i < store->count && snapshot->version > 0; i++)
        bv_patch_table(&collection->tables[i], &snapshot->tables[i].patches);
}

/* ---- Updates ----
 * They poll, since a mutex could be left locked by a fork, and waking one would slow requests. */

static void retire_old_snapshot(bv_table_store *store) {
    const int old = 1 - store->current;
    while (readers_in(store->readers[old].word) > 0)
        bv_os_sleep(NAP_NANOSECONDS);
    bv_release_snapshot(store, atomic_exchange(&store->slots[old], NULL), store->slots[1 - old]);
}

bevel_status bv_begin_update(bevel_context *context, bv_table_store *store) {
    const unsigned self = 1 + bv_fork_epoch();
    unsigned holder;
    while ((holder = atomic_exchange(&store->writer, self)) == self) {
        BV_TRY(bv_poll_interrupt(context));
        bv_os_sleep(NAP_NANOSECONDS);
    }
    if (holder != 0)
        retire_old_snapshot(store);
    return BEVEL_OK;
}

void bv_end_update(bv_table_store *store) { store->writer = 0; }

void bv_publish(bv_table_store *store, bv_snapshot *next) {
    const int spare = 1 - store->current;
    store->slots[spare] = next;
    store->current = spare;
    retire_old_snapshot(store);
}
