#include "gpu/queue.h"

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

/* Whether one of the calls from `call` outwards runs on the queue, so that its scratch is live. */
static bool is_in_use(const bv_queue *queue, const bv_call *call) {
    while (call && call->gpu != &queue->frame)
        call = call->caller;
    return call != NULL;
}

static void leave(bevel_context *context, bv_gpu_frame *frame) {
    if (!is_in_use((bv_queue *)frame, context->call))
        bv_return_device_scratch((bv_queue *)frame);
}

static void close_queue(bevel_context *context, bv_gpu_frame *frame) {
    bv_queue *queue = (bv_queue *)frame;
    bv_abandon_faults(queue);
    bv_trim_device_scratch(frame);
    bevel_buffer_destroy(queue->mailbox);
    if (queue->scratch.loans)
        context->allocator.release(context->allocator.user, (void *)queue->scratch.loans);
    context->allocator.release(context->allocator.user, queue);
}

/* Gives NULL for the CPU. */
static bevel_status find_queue(bevel_context *context, bevel_device device, bv_queue **found) {
    *found = NULL;
    device = bv_plain_device(device);
    if (device.type == BEVEL_DEVICE_CPU)
        return BEVEL_OK;
    bv_gpu *gpu;
    BV_TRY(bv_open_gpu(context, device, &gpu));
    bv_queue *queue = (bv_queue *)context->gpus;
    while (queue && queue->gpu != gpu)
        queue = (bv_queue *)queue->frame.next;
    if (!queue) {
        BV_TRY(bv_allocate(context, sizeof *queue, &queue));
        *queue = (bv_queue){.frame = {gpu->device, context->gpus, locate, bv_gpu_take, bv_gpu_copy,
                                      leave, bv_trim_device_scratch, close_queue},
                            .gpu = gpu,
                            .scratch.untaken = &queue->scratch.buffers};
        context->gpus = &queue->frame;
    }
    *found = queue;
    return BEVEL_OK;
}

/* The default stream cannot be captured. */
static bevel_status ask_capture(bevel_context *context, bv_gpu *gpu, void *stream, bool *answer) {
    *answer = false;
    return stream ? bv_checked(context, gpu, gpu->driver->is_capturing(gpu, stream, answer))
                  : BEVEL_OK;
}

bevel_status bv_look_at_stream(bevel_context *context, bv_queue *queue) {
    return ask_capture(context, queue->gpu, queue->stream, &queue->is_capturing);
}

bevel_status bv_gpu_enter(bevel_context *context, bevel_device device) {
    bv_queue *queue;
    BV_TRY(find_queue(context, device, &queue));
    if (!queue)
        return BEVEL_OK;
    const bool has_begun = is_in_use(queue, context->call);
    context->call->gpu = &queue->frame;
    if (has_begun)
        return BEVEL_OK;
    BV_TRY(bv_look_at_stream(context, queue));
    return bv_prepare_faults(context, queue);
}

const bevel_gpu_info *bv_gpu_info(const bevel_context *context) {
    return &bv_queue_of(context)->gpu->info;
}

int bv_gpu_compute_capability(const bevel_context *context) {
    return bv_queue_of(context)->gpu->compute_capability;
}

int bv_gpu_local_bytes(const bevel_context *context) {
    return bv_queue_of(context)->gpu->most_local_bytes;
}

bool bv_gpu_is_capturing(const bevel_context *context) {
    return bv_queue_of(context)->is_capturing;
}

bevel_status bv_refuse_capture(bevel_context *context, const char *deed) {
    if (!bv_gpu_is_capturing(context))
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_DEVICE, "this call cannot be captured in a graph on %s: %s",
                   bv_name_of(context->call->gpu->device).text, deed);
}

bevel_status bevel_context_set_stream(bevel_context *context, bevel_device device, void *stream) {
    bv_queue *queue;
    BV_CALL(context);
    BV_TRY(find_queue(context, device, &queue));
    if (stream == (queue ? queue->stream : NULL))
        return BEVEL_OK;
    if (!queue || !queue->gpu->driver->order)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "stream is set, but %s has only the default one", bv_name_of(device).text);
    /* An event would break the new stream's capture, or draw it into the old one's. */
    bv_gpu *gpu = queue->gpu;
    bool old_is_captured, new_is_captured;
    BV_TRY(ask_capture(context, gpu, queue->stream, &old_is_captured));
    BV_TRY(ask_capture(context, gpu, stream, &new_is_captured));
    if (old_is_captured || new_is_captured)
        queue->scratch.is_unordered = true;
    else
        BV_TRY(bv_checked(context, gpu, gpu->driver->order(gpu, queue->stream, stream)));
    queue->stream = stream;
    return BEVEL_OK;
}

bevel_status bevel_context_allow_tf32(bevel_context *context, bevel_device device, bool allowed) {
    bv_queue *queue;
    BV_CALL(context);
    BV_TRY(find_queue(context, device, &queue));
    if (queue)
        queue->allows_tf32 = allowed;
    return BEVEL_OK;
}

bevel_status bevel_context_set_device_allocator(bevel_context *context, bevel_device device,
                                                const bevel_device_allocator *allocator) {
    bv_queue *queue;
    BV_CALL(context);
    BV_TRY(find_queue(context, device, &queue));
    if (allocator && (!allocator->allocate || !allocator->release))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "allocator needs both allocate and release");
    if (allocator && (!queue || !queue->gpu->driver->order))
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "allocator is set, but %s takes no memory from one",
                       bv_name_of(device).text);
    if (queue)
        queue->scratch.lender = allocator ? *allocator : (bevel_device_allocator){0};
    return BEVEL_OK;
}
