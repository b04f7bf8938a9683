/* A call's working memory on a GPU: borrowed from the caller's allocator, or else the queue's own.
 */
#include "gpu/queue.h"

enum { ALIGNMENT = 128, SMALLEST_LOAN = 64 << 10 };
/* A queue that has more than this share of the device's memory frees it once it has waited anyway.
 */
enum { KEPT_SHARE = 16 };

static bevel_status make_room_for_loan(bevel_context *context, bv_device_scratch *s) {
    if (s->loan_count < s->loan_room)
        return BEVEL_OK;
    const int room = 2 * s->loan_room + 16;
    void **loans;
    BV_TRY(bv_allocate(context, room * (int64_t)sizeof *loans, (void *)&loans));
    if (s->loans) {
        memcpy((void *)loans, (void *)s->loans, s->loan_count * sizeof *loans);
        context->allocator.release(context->allocator.user, (void *)s->loans);
    }
    s->loans = loans;
    s->loan_room = room;
    return BEVEL_OK;
}

static bevel_status borrow(bevel_context *context, bv_queue *queue, int64_t bytes, char **memory) {
    bv_device_scratch *s = &queue->scratch;
    const bevel_device device = queue->gpu->device;
    void *owner = NULL;
    BV_TRY(make_room_for_loan(context, s));
    *memory = s->lender.allocate(s->lender.user, device, queue->stream, bytes, &owner);
    if (!*memory)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                       "%s: the allocator cannot give %" PRId64 " bytes of working memory",
                       bv_name_of(device).text, bytes);
    s->loans[s->loan_count++] = owner ? owner : *memory;
    if ((uintptr_t)*memory % ALIGNMENT != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s: the allocator's memory is not aligned to %d bytes",
                       bv_name_of(device).text, ALIGNMENT);
    return BEVEL_OK;
}

static bevel_status take_lent(bevel_context *context, bv_queue *queue, int64_t bytes,
                              char **memory) {
    bv_device_scratch *s = &queue->scratch;
    bytes = bv_round_up(bv_max(bytes, 1), ALIGNMENT);
    if (bytes >= SMALLEST_LOAN)
        return borrow(context, queue, bytes, memory);
    if (bytes > s->rest_bytes) {
        BV_TRY(borrow(context, queue, SMALLEST_LOAN, memory));
        s->rest = *memory;
        s->rest_bytes = SMALLEST_LOAN;
    }
    *memory = s->rest;
    s->rest += bytes;
    s->rest_bytes -= bytes;
    return BEVEL_OK;
}

/* This waits for the device. */
static void free_untaken(bv_device_scratch *s) {
    for (bevel_buffer *buffer; (buffer = *s->untaken);) {
        *s->untaken = buffer->next;
        bevel_buffer_destroy(buffer);
    }
}

static bevel_status replace_next(bevel_context *context, bv_queue *queue, int64_t bytes) {
    bv_device_scratch *s = &queue->scratch;
    bevel_buffer *buffer = *s->untaken;
    /* Growing waits for the device, so it must not happen at every small step. */
    const int64_t ample = bv_max(bytes, buffer ? buffer->bytes + buffer->bytes / 4 : 0);
    *s->untaken = buffer ? buffer->next : NULL;
    bevel_buffer_destroy(buffer);
    bevel_status status =
        bv_buffer_create(context, queue->gpu, BEVEL_MEMORY_DEVICE, ample, NULL, &buffer);
    if (status == BEVEL_ERROR_MEMORY && (*s->untaken || ample > bytes)) {
        free_untaken(s);
        context->message[0] = '\0';
        status = bv_buffer_create(context, queue->gpu, BEVEL_MEMORY_DEVICE, bytes, NULL, &buffer);
    }
    BV_TRY(status);
    buffer->next = *s->untaken;
    *s->untaken = buffer;
    return BEVEL_OK;
}

static bevel_status take_own(bevel_context *context, bv_queue *queue, int64_t bytes,
                             char **memory) {
    bv_device_scratch *s = &queue->scratch;
    BV_TRY(bv_refuse_capture(context, "it needs working memory that the graph would not own; set a "
                                      "bevel_device_allocator"));
    if (s->is_unordered)
        free_untaken(s);
    s->is_unordered = false;
    if (!*s->untaken || (*s->untaken)->bytes < bytes)
        BV_TRY(replace_next(context, queue, bytes));
    *memory = (*s->untaken)->data;
    s->untaken = &(*s->untaken)->next;
    return BEVEL_OK;
}

bevel_status bv_gpu_take(bevel_context *context, int64_t count, int64_t item_size, void *pointer) {
    bv_queue *queue = bv_queue_of(context);
    const int64_t bytes = bv_product(count, item_size);
    if (bytes > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the working memory would pass 2^60 bytes");
    char *memory;
    BV_TRY((queue->scratch.lender.allocate ? take_lent : take_own)(context, queue, bytes, &memory));
    memcpy(pointer, (void *)&memory, sizeof memory);
    return BEVEL_OK;
}

void bv_return_device_scratch(bv_queue *queue) {
    bv_device_scratch *s = &queue->scratch;
    while (s->loan_count > 0)
        s->lender.release(s->lender.user, queue->gpu->device, queue->stream,
                          s->loans[--s->loan_count]);
    s->rest_bytes = 0;
    s->untaken = &s->buffers;
    if (!queue->has_waited)
        return;
    queue->has_waited = false;
    int64_t kept = 0;
    for (const bevel_buffer *buffer = s->buffers; buffer; buffer = buffer->next)
        kept += buffer->bytes;
    if (kept > queue->gpu->info.memory / KEPT_SHARE)
        free_untaken(s);
}

void bv_trim_device_scratch(bv_gpu_frame *frame) { free_untaken(&((bv_queue *)frame)->scratch); }
