#include "gpu/queue.h"

#include <stdio.h>

#include "gpu/faults.h"

enum { MAILBOX_ROOM = 64 << 10 };

static bevel_status locate(bevel_context *context, bv_view *view) {
    const bv_gpu *gpu = bv_queue_of(context)->gpu;
    if (view->type == BV_F64 && !gpu->info.has_float64)
        return BV_FAIL(context, BEVEL_ERROR_TYPE, "%s has type float64, which %s lacks", view->name,
                       bv_name_of(gpu->device).text);
    if (view->count == 0) { /* which is anywhere, as an empty view of a mapped array must be */
        view->on_gpu = true;
        return BEVEL_OK;
    }
    if (view->on_gpu && gpu->device.type != BEVEL_DEVICE_OPENCL)
        return BEVEL_OK; /* memory from any allocator will do */
    const struct bv_address_range range = bv_range_of(view);
    const bevel_buffer *buffer = bv_buffer_at(view->data);
    const bool is_inside = buffer && buffer->gpu == gpu && range.begin >= (uintptr_t)buffer->data &&
                           range.end <= (uintptr_t)buffer->data + buffer->bytes;
    if (is_inside) {
        view->data = buffer->device_address + (view->data - buffer->data);
        view->on_gpu = true;
    } else if (view->on_gpu) {
        return BV_FAIL(context, BEVEL_ERROR_DEVICE, "%s does not lie inside a bevel_buffer of %s",
                       view->name, bv_name_of(gpu->device).text);
    }
    return BEVEL_OK;
}

static void trim(bv_gpu_frame *frame) {
    bv_queue *queue = (bv_queue *)frame;
    for (bevel_buffer *buffer; (buffer = queue->scratch);) {
        queue->scratch = buffer->next;
        bevel_buffer_destroy(buffer);
    }
}

static void close_queue(bevel_context *context, bv_gpu_frame *frame) {
    trim(frame);
    bevel_buffer_destroy(((bv_queue *)frame)->mailbox);
    context->allocator.release(context->allocator.user, frame);
}

static bevel_status clear_faults(bevel_context *context, bv_queue *queue) {
    bv_gpu *gpu = queue->gpu;
    return bv_checked(
        context, gpu,
        gpu->driver->zero(gpu, queue->stream, queue->mailbox->data, sizeof(bv_faults)));
}

static bevel_status open_queue(bevel_context *context, bv_gpu *gpu, bv_queue **opened) {
    bv_queue *queue;
    BV_TRY(bv_allocate(context, sizeof *queue, &queue));
    *queue = (bv_queue){
        .frame = {gpu->device, context->gpus, locate, bv_gpu_take, bv_gpu_copy, trim, close_queue},
        .gpu = gpu};
    bevel_status status = bv_buffer_create(context, gpu, BEVEL_MEMORY_DEVICE,
                                           sizeof(bv_faults) + MAILBOX_ROOM, NULL, &queue->mailbox);
    if (status == BEVEL_OK)
        status = clear_faults(context, queue);
    if (status != BEVEL_OK) {
        close_queue(context, &queue->frame);
        return status;
    }
    context->gpus = &queue->frame;
    *opened = queue;
    return BEVEL_OK;
}

bevel_status bv_gpu_enter(bevel_context *context, bevel_device device) {
    device = bv_plain_device(device);
    if (device.type == BEVEL_DEVICE_CPU)
        return BEVEL_OK;
    bv_gpu *gpu;
    BV_TRY(bv_open_gpu(context, device, &gpu));
    bv_queue *queue = (bv_queue *)context->gpus;
    while (queue && queue->gpu != gpu)
        queue = (bv_queue *)queue->frame.next;
    if (!queue)
        BV_TRY(open_queue(context, gpu, &queue));
    const bv_call *user = context->call->caller;
    while (user && user->gpu != &queue->frame)
        user = user->caller;
    if (!user) /* or its scratch on the device is still live */
        queue->untaken = &queue->scratch;
    context->call->gpu = &queue->frame;
    return BEVEL_OK;
}

const bevel_gpu_info *bv_gpu_info(const bevel_context *context) {
    return &bv_queue_of(context)->gpu->info;
}

bevel_status bv_gpu_take(bevel_context *context, int64_t count, int64_t item_size, void *pointer) {
    bv_queue *queue = bv_queue_of(context);
    int64_t bytes = bv_product(count, item_size);
    if (bytes > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the working memory would pass 2^60 bytes");
    bevel_buffer *buffer = *queue->untaken;
    if (!buffer || buffer->bytes < bytes) {
        bevel_buffer *later = buffer ? buffer->next : NULL;
        if (buffer) /* growing waits for the device, so it must not happen at every small step */
            bytes = bv_max(bytes, buffer->bytes + buffer->bytes / 4);
        *queue->untaken = later;
        bevel_buffer_destroy(buffer);
        BV_TRY(bv_buffer_create(context, queue->gpu, BEVEL_MEMORY_DEVICE, bytes, NULL, &buffer));
        buffer->next = later;
        *queue->untaken = buffer;
    }
    queue->untaken = &buffer->next;
    memcpy(pointer, &buffer->data, sizeof buffer->data);
    return BEVEL_OK;
}

int64_t bv_gpu_fault(bevel_context *context, const bv_fault *fault) {
    bv_queue *queue = bv_queue_of(context);
    int kind = 0;
    while (kind < queue->fault_kind_count && queue->fault_kinds[kind] != fault)
        kind++;
    if (kind == queue->fault_kind_count && kind < BV_MOST_FAULT_KINDS)
        queue->fault_kinds[queue->fault_kind_count++] = fault;
    return kind;
}

void *bv_gpu_faults(bevel_context *context) {
    bv_queue *queue = bv_queue_of(context);
    queue->may_have_faults = true;
    return queue->mailbox->data;
}

static bevel_status report(bevel_context *context, bv_queue *queue, bv_faults faults) {
    static const bv_fault unknown = {BEVEL_ERROR_VALUE, "a kernel met bad input"};
    if (faults.count > 0)
        BV_TRY(clear_faults(context, queue));
    queue->may_have_faults = false;
    if (faults.count == 0)
        return BEVEL_OK;
    const bool is_known = faults.kind >= 0 && faults.kind < queue->fault_kind_count;
    const bv_fault *fault = is_known ? queue->fault_kinds[faults.kind] : &unknown;
    char words[BV_MESSAGE_SIZE / 2];
    snprintf(words, sizeof words, fault->format, faults.numbers[0], faults.numbers[1],
             faults.numbers[2]);
    return BV_FAIL(context, fault->status, "%s (skipped on %s since the last synchronisation%s)",
                   words, bv_name_of(queue->gpu->device).text,
                   faults.count > 1 ? ", with others" : "");
}

static bevel_status download(bevel_context *context, const void *address, int64_t bytes,
                             void *host) {
    const bv_queue *queue = bv_queue_of(context);
    bv_gpu *gpu = queue->gpu;
    if (bytes > 0)
        BV_TRY(bv_checked(context, gpu,
                          gpu->driver->download(gpu, queue->stream, host, address, bytes)));
    const bv_outcome outcome = gpu->driver->wait(gpu, queue->stream);
    if (outcome.failed && bytes > 0) /* the copy must not land once `host` has another use */
        gpu->driver->wait(gpu, queue->stream);
    return bv_checked(context, gpu, outcome);
}

bevel_status bv_gpu_fetch(bevel_context *context, const void *address, int64_t bytes, void *host) {
    bv_queue *queue = bv_queue_of(context);
    bv_gpu *gpu = queue->gpu;
    if (!queue->may_have_faults)
        return download(context, address, bytes, host);
    if (bytes > MAILBOX_ROOM) {
        BV_TRY(download(context, address, bytes, host));
        bytes = 0;
    }
    bv_faults *mail;
    BV_TRY(bv_scratch_take(context, 1, (int64_t)sizeof *mail + bytes, &mail));
    if (bytes > 0)
        BV_TRY(bv_checked(context, gpu,
                          gpu->driver->copy(gpu, queue->stream, queue->mailbox->data + sizeof *mail,
                                            address, bytes)));
    BV_TRY(download(context, queue->mailbox->data, (int64_t)sizeof *mail + bytes, mail));
    if (bytes > 0)
        memcpy(host, mail + 1, bytes);
    return report(context, queue, *mail);
}

bevel_status bv_gpu_wait(bevel_context *context) { return bv_gpu_fetch(context, NULL, 0, NULL); }

bevel_status bevel_synchronize(bevel_context *context) {
    BV_CALL(context);
    /* Every device is waited for before any fault is reported. */
    for (int pass = 0; pass < 2; pass++)
        for (bv_gpu_frame *frame = context->gpus; frame; frame = frame->next) {
            if (bv_is_inherited(((bv_queue *)frame)->gpu))
                continue;
            context->call->gpu = frame;
            if (pass == 0)
                BV_TRY(download(context, NULL, 0, NULL));
            else if (((bv_queue *)frame)->may_have_faults)
                BV_TRY(bv_gpu_wait(context));
        }
    return bv_call_end(context);
}

bevel_status bevel_context_set_stream(bevel_context *context, bevel_device device, void *stream) {
    BV_CALL(context);
    BV_TRY(bv_gpu_enter(context, device));
    bv_queue *queue = bv_queue_of(context);
    if (stream == (queue ? queue->stream : NULL))
        return BEVEL_OK;
    if (!queue || !queue->gpu->driver->order)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "stream is set, but %s has only the default one", bv_name_of(device).text);
    BV_TRY(bv_checked(context, queue->gpu,
                      queue->gpu->driver->order(queue->gpu, queue->stream, stream)));
    queue->stream = stream;
    return BEVEL_OK;
}
