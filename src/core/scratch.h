/* A stack of working memory. A context keeps it, so that a warm call allocates nothing. */
#ifndef BEVEL_CORE_SCRATCH_H
#define BEVEL_CORE_SCRATCH_H

#include "bevel/core.h"
#include "core/base.h"

/* Under AddressSanitizer only what was taken is addressable, and a red zone follows each piece. */
#ifdef BV_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
enum { BV_RED_ZONE = BV_CACHE_LINE };
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
enum { BV_RED_ZONE = 0 };
#endif

/* No tensor or allocation is larger, so that a few such sizes add up without overflow. */
#define BV_MAX_BYTES (INT64_C(1) << 60)

typedef struct bv_scratch {
    bevel_allocator allocator;
    struct bv_scratch_block *blocks; /* the newest first */
    int64_t in_use;                  /* over all blocks */
    int64_t peak;                    /* the size for a new first block */
} bv_scratch;

/* Uninitialised room for `count` items, aligned to a cache line. It lasts until the call ends or
 * rewinds past it. `pointer` is the address of any object pointer. */
bevel_status bv_scratch_take(bevel_context *context, int64_t count, int64_t item_size,
                             void *pointer);

bevel_status bv_scratch_take_zeroed(bevel_context *context, int64_t count, int64_t item_size,
                                    void *pointer);

int64_t bv_scratch_mark(const bevel_context *context);

/* Gives back what was taken since `mark`. */
void bv_scratch_rewind(bevel_context *context, int64_t mark);

/* ---- The same on any stack, such as that of a network's graph or of one of its plans. ---- */

bevel_status bv_take_from(bevel_context *context, bv_scratch *stack, int64_t count,
                          int64_t item_size, void *pointer);
void bv_rewind_stack(bv_scratch *stack, int64_t mark);
void bv_free_stack(bv_scratch *stack);

/* Once nothing is taken: frees a block that was outgrown, so that the next one fits everything. */
void bv_settle_stack(bv_scratch *stack);

/* ---- A plan lays out its run's scratch in slots, and the caller takes it in one piece. ---- */

typedef struct bv_slot {
    int64_t offset, bytes;
} bv_slot;

/* Adds room for `count` items to the size at `scratch`. That saturates, and is then refused by
 * bv_scratch_take. */
static inline bv_slot bv_reserve(int64_t *scratch, int64_t count, int64_t item_size) {
    const bv_slot slot = {*scratch, bv_min(bv_product(count, item_size), BV_MAX_BYTES + 1)};
    const int64_t end = slot.offset + bv_round_up(slot.bytes, BV_CACHE_LINE) + BV_RED_ZONE;
    *scratch = bv_min(end, BV_MAX_BYTES + 1);
    return slot;
}

/* Aligned to a cache line. */
static inline void *bv_slot_at(void *scratch, bv_slot slot) {
    char *memory = (char *)scratch + slot.offset;
    ASAN_UNPOISON_MEMORY_REGION(memory, slot.bytes);
    ASAN_POISON_MEMORY_REGION(memory + slot.bytes, slot.bytes > 0 ? BV_RED_ZONE : 0);
    return memory;
}

/* ---- Private scratch. The scratch of a network's steps moves from step to step, so a worker would
 * write lines that another has just had, and wait for that core to give each one up. This stays
 * with its worker until the context is trimmed. ---- */

bevel_status bv_make_private_scratch(bevel_context *context);

/* For one of `workers` that each have `bytes` of `shared`: that part, or its private scratch if the
 * context has enough. */
char *bv_scratch_of_worker(const bevel_context *context, void *shared, int workers, int64_t bytes,
                           int worker);

#endif
