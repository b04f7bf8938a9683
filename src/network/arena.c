/* Lays values out in program order, each in the smallest gap between the live ones. Neighbouring
 * steps then reuse the same few megabytes, which stay in cache. */
#include "network/plan.h"

/* With more live values, as in a long loop, searching among them would take quadratic time. Their
 * memory is then given up, and the layout goes on above it. */
enum { MOST_LIVE = 512 };

enum { FEWEST_BYTES_FOR_PRIVATE_SCRATCH = 256 << 10 };

static int64_t extent_of(const bv_storage *storage) {
    return bv_min(bv_round_up(storage->bytes, BV_CACHE_LINE) + BV_RED_ZONE, BV_MAX_BYTES);
}

static void retire(bv_arena_layout *layout, int64_t next_node) {
    int64_t count = 0;
    for (bv_storage **link = &layout->live; *link;)
        if ((*link)->last_step < layout->steps && (*link)->last_node < next_node) {
            *link = (*link)->next;
        } else {
            link = &(*link)->next;
            count++;
        }
    if (count > MOST_LIVE) {
        layout->live = NULL;
        layout->floor = bv_min(layout->bytes, BV_MAX_BYTES);
    }
}

static void place(bv_arena_layout *layout, bv_storage *storage) {
    const int64_t extent = extent_of(storage);
    bv_storage **best = NULL;
    int64_t best_gap = INT64_MAX, begin = layout->floor;
    for (bv_storage **link = &layout->live;; link = &(*link)->next) {
        const int64_t gap = *link ? (*link)->at - begin : INT64_MAX;
        if (gap >= extent && (!best || gap < best_gap)) {
            best = link;
            best_gap = gap;
            storage->at = begin;
        }
        if (!*link)
            break;
        begin = bv_min((*link)->at + extent_of(*link), BV_MAX_BYTES);
    }
    storage->next = *best;
    *best = storage;
    layout->bytes = bv_max(layout->bytes, storage->at + extent);
}

/* The steps of a chain run at once, so nothing is retired between them. */
void bv_lay_out_arena(bv_arena_layout *layout, bv_step *first, int64_t next_node) {
    int chained = 0; /* the steps left in a chain */
    for (bv_step *step = first; step; step = step->next, layout->steps++) {
        const bool leads = chained == 0;
        if (leads) {
            retire(layout, next_node);
            bv_form_chain(step, layout->steps, next_node, layout->threads);
            chained = (int)bv_max(step->chain.steps, 1);
        }
        chained--;
        for (int i = 0; i < step->operand_count; i++) {
            bv_storage *storage = step->places[i].storage;
            if (storage && storage->where == BV_IN_ARENA && storage->at < 0)
                place(layout, storage);
        }
        if (leads)
            place(layout, &step->scratch);
    }
}

bevel_status bv_grow_arena(bevel_context *context, const bv_execution *run, int64_t kept,
                           int64_t bytes) {
    struct bv_arena *arena = run->arena;
    if (run->network->options.memory_limit > 0 || bytes > arena->bytes)
        BV_TRY(bv_check_network_memory(context, run->network, 0, bytes));
    if (arena->data && bytes <= arena->bytes)
        return BEVEL_OK;
    if (bytes >= FEWEST_BYTES_FOR_PRIVATE_SCRATCH)
        BV_TRY(bv_make_private_scratch(context));
    char *larger;
    bytes = bv_max(bytes, arena->bytes + arena->bytes / 4); /* so that copying stays linear */
    BV_TRY(bv_allocate(context, bytes + BV_CACHE_LINE, &larger));
    if (arena->data) {
        ASAN_UNPOISON_MEMORY_REGION(arena->data, arena->bytes);
        memcpy(larger, arena->data, kept);
        context->allocator.release(context->allocator.user, arena->data);
    }
    arena->data = larger;
    arena->bytes = bytes;
    return BEVEL_OK;
}
