#include "core/scratch.h"

#include "core/context.h"
#include "core/copy.h"

enum { SMALLEST_BLOCK = 64 << 10, MOST_KEPT = 256 << 20 };

typedef struct bv_scratch_block {
    struct bv_scratch_block *older;
    int64_t capacity, used;
    _Alignas(BV_CACHE_LINE) char data[];
} block;

static void release_newest(bevel_context *context) {
    block *newest = context->scratch.blocks;
    context->scratch.blocks = newest->older;
    ASAN_UNPOISON_MEMORY_REGION(newest->data, newest->capacity);
    context->allocator.release(context->allocator.user, newest);
}

bevel_status bv_scratch_take(bevel_context *context, int64_t count, int64_t item_size,
                             void *pointer) {
    bv_scratch *scratch = &context->scratch;
    const int64_t bytes = bv_product(count, item_size);
    if (bytes > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the working memory would pass 2^60 bytes");
    const int64_t padded = bv_round_up(bytes, BV_CACHE_LINE) + BV_RED_ZONE;

    block *newest = scratch->blocks;
    if (!newest || newest->capacity - newest->used < padded) {
        const int64_t capacity = bv_max(bv_max(padded, SMALLEST_BLOCK), newest ? 0 : scratch->peak);
        BV_TRY(bv_allocate(context, (int64_t)sizeof(block) + capacity, &newest));
        *newest = (block){.older = scratch->blocks, .capacity = capacity};
        ASAN_POISON_MEMORY_REGION(newest->data, capacity);
        scratch->blocks = newest;
    }
    void *memory = newest->data + newest->used;
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    memcpy(pointer, &memory, sizeof memory);
    newest->used += padded;
    scratch->in_use += padded;
    return BEVEL_OK;
}

bevel_status bv_scratch_take_zeroed(bevel_context *context, int64_t count, int64_t item_size,
                                    void *pointer) {
    void *memory;
    BV_TRY(bv_scratch_take(context, count, item_size, &memory));
    bv_zero(context, memory, count * item_size);
    memcpy(pointer, &memory, sizeof memory);
    return BEVEL_OK;
}

int64_t bv_scratch_mark(const bevel_context *context) { return context->scratch.in_use; }

void bv_scratch_rewind(bevel_context *context, int64_t mark) {
    bv_scratch *scratch = &context->scratch;
    if (scratch->in_use <= MOST_KEPT)
        scratch->peak = bv_max(scratch->peak, scratch->in_use);
    while (scratch->in_use > mark) {
        block *newest = scratch->blocks;
        const int64_t freed = bv_min(newest->used, scratch->in_use - mark);
        newest->used -= freed;
        scratch->in_use -= freed;
        ASAN_POISON_MEMORY_REGION(newest->data + newest->used, freed);
        if (newest->used == 0 && newest->older)
            release_newest(context);
    }
}

void bv_scratch_settle(bevel_context *context) {
    const bv_scratch *scratch = &context->scratch;
    while (scratch->blocks && (scratch->blocks->older || scratch->blocks->capacity > MOST_KEPT ||
                               scratch->blocks->capacity < scratch->peak))
        release_newest(context);
}

void bevel_context_trim(bevel_context *context) {
    if (!context)
        return;
    while (context->scratch.blocks)
        release_newest(context);
    context->scratch = (bv_scratch){0};
    for (bv_gpu_frame *gpu = context->gpus; gpu; gpu = gpu->next)
        gpu->trim(gpu);
}
