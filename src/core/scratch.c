#include "core/scratch.h"

#include "core/context.h"
#include "core/copy.h"

enum { SMALLEST_BLOCK = 64 << 10, MOST_KEPT = 256 << 20 };

typedef struct bv_scratch_block {
    struct bv_scratch_block *older;
    int64_t capacity, used;
    _Alignas(BV_CACHE_LINE) char data[];
} block;

static void release_newest(bv_scratch *stack) {
    block *newest = stack->blocks;
    stack->blocks = newest->older;
    ASAN_UNPOISON_MEMORY_REGION(newest->data, newest->capacity);
    stack->allocator.release(stack->allocator.user, newest);
}

bevel_status bv_take_from(bevel_context *context, bv_scratch *stack, int64_t count,
                          int64_t item_size, void *pointer) {
    const int64_t bytes = bv_product(count, item_size);
    if (bytes > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the working memory would pass 2^60 bytes");
    const int64_t padded = bv_round_up(bytes, BV_CACHE_LINE) + BV_RED_ZONE;

    block *newest = stack->blocks;
    if (!newest || newest->capacity - newest->used < padded) {
        const int64_t capacity = bv_max(bv_max(padded, SMALLEST_BLOCK), newest ? 0 : stack->peak);
        newest = stack->allocator.allocate(stack->allocator.user, sizeof(block) + capacity);
        if (!newest)
            return BV_FAIL(context, BEVEL_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes",
                           capacity);
        *newest = (block){.older = stack->blocks, .capacity = capacity};
        ASAN_POISON_MEMORY_REGION(newest->data, capacity);
        stack->blocks = newest;
    }
    void *memory = newest->data + newest->used;
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    memcpy(pointer, &memory, sizeof memory);
    newest->used += padded;
    stack->in_use += padded;
    return BEVEL_OK;
}

void bv_rewind_stack(bv_scratch *stack, int64_t mark) {
    if (stack->in_use <= MOST_KEPT)
        stack->peak = bv_max(stack->peak, stack->in_use);
    while (stack->in_use > mark) {
        block *newest = stack->blocks;
        const int64_t freed = bv_min(newest->used, stack->in_use - mark);
        newest->used -= freed;
        stack->in_use -= freed;
        ASAN_POISON_MEMORY_REGION(newest->data + newest->used, freed);
        if (newest->used == 0 && newest->older)
            release_newest(stack);
    }
}

void bv_settle_stack(bv_scratch *stack) {
    while (stack->blocks && (stack->blocks->older || stack->blocks->capacity > MOST_KEPT ||
                             stack->blocks->capacity < stack->peak))
        release_newest(stack);
}

void bv_free_stack(bv_scratch *stack) {
    while (stack->blocks)
        release_newest(stack);
    stack->in_use = stack->peak = 0;
}

bevel_status bv_scratch_take(bevel_context *context, int64_t count, int64_t item_size,
                             void *pointer) {
    return bv_take_from(context, &context->scratch, count, item_size, pointer);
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
    bv_rewind_stack(&context->scratch, mark);
}

enum { PRIVATE_BYTES = 2 << 20 }; /* of each worker, which touches only what it needs */

bevel_status bv_make_private_scratch(bevel_context *context) {
    if (context->private_scratch || context->threads == 1)
        return BEVEL_OK;
    return bv_allocate(context, (int64_t)context->threads * PRIVATE_BYTES,
                       &context->private_scratch);
}

char *bv_scratch_of_worker(const bevel_context *context, void *shared, int workers, int64_t bytes,
                           int worker) {
    /* A lone worker may be a task of some other loop. */
    if (context->private_scratch && workers > 1 && bytes <= PRIVATE_BYTES)
        return context->private_scratch + (int64_t)worker * PRIVATE_BYTES;
    return (char *)shared + worker * bytes;
}

void bevel_context_trim(bevel_context *context) {
    if (!context)
        return;
    bv_free_stack(&context->scratch);
    if (context->networks)
        context->networks->destroy(context, context->networks);
    context->networks = NULL;
    if (context->private_scratch) {
        ASAN_UNPOISON_MEMORY_REGION(context->private_scratch,
                                    (size_t)context->threads * PRIVATE_BYTES);
        context->allocator.release(context->allocator.user, context->private_scratch);
    }
    context->private_scratch = NULL;
    for (bv_gpu_frame *gpu = context->gpus; gpu; gpu = gpu->next)
        gpu->trim(gpu);
}
