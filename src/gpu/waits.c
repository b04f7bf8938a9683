/* Waiting for a GPU, and reporting the faults that its kernels have met. */
#include <stdatomic.h>
#include <stdio.h>

#include "gpu/queue.h"

enum { MAILBOX_ROOM = 64 << 10, MOST_FAULT_KINDS = 128 };

/* Numbered for the process, since a fault may outlive its context. */
static _Atomic(const bv_fault *) fault_kinds[MOST_FAULT_KINDS];

int64_t bv_gpu_fault(bevel_context *context, const bv_fault *fault) {
    int kind = 0;
    for (; kind < MOST_FAULT_KINDS; kind++) {
        const bv_fault *known = fault_kinds[kind];
        if (!known && atomic_compare_exchange_strong(&fault_kinds[kind], &known, fault))
            break;
        if (known == fault)
            break;
    }
    return kind;
}

static bv_outcome clear_mailbox(const bv_queue *queue) {
    return queue->gpu->driver->zero(queue->gpu, queue->stream, queue->mailbox->data,
                                    sizeof(bv_faults));
}

bevel_status bv_prepare_faults(bevel_context *context, bv_queue *queue) {
    bv_gpu *gpu = queue->gpu;
    if (queue->is_capturing ? gpu->replayed != NULL : queue->mailbox != NULL)
        return BEVEL_OK;
    if (queue->is_capturing) {
        const bv_cell *cell, *none = NULL;
        BV_TRY(bv_gpu_new_cell(context, &cell));
        atomic_compare_exchange_strong(&gpu->replayed, &none, cell);
        return BEVEL_OK;
    }
    BV_TRY(bv_buffer_create(context, gpu, BEVEL_MEMORY_DEVICE, sizeof(bv_faults) + MAILBOX_ROOM,
                            NULL, &queue->mailbox));
    const bv_outcome outcome = clear_mailbox(queue);
    if (outcome.failed) {
        bevel_buffer_destroy(queue->mailbox);
        queue->mailbox = NULL;
    }
    return bv_checked(context, gpu, outcome);
}

void *bv_gpu_faults(bevel_context *context) {
    bv_queue *queue = bv_queue_of(context);
    if (queue->is_capturing)
        return atomic_load(&queue->gpu->replayed)->device;
    queue->may_have_faults = true;
    return queue->mailbox->data;
}

static bevel_status report(bevel_context *context, const bv_gpu *gpu, bv_faults faults,
                           const char *when) {
    static const bv_fault unknown = {BEVEL_ERROR_VALUE, "a kernel met bad input"};
    if (faults.count == 0)
        return BEVEL_OK;
    const bv_fault *known =
        (unsigned)faults.kind < MOST_FAULT_KINDS ? fault_kinds[faults.kind] : NULL;
    const bv_fault *fault = known ? known : &unknown;
    char words[BV_MESSAGE_SIZE / 2];
    snprintf(words, sizeof words, fault->format, faults.numbers[0], faults.numbers[1],
             faults.numbers[2]);
    return BV_FAIL(context, fault->status, "%s (skipped on %s %s%s)", words,
                   bv_name_of(gpu->device).text, when, faults.count > 1 ? ", with others" : "");
}

static bevel_status report_unclaimed(bevel_context *context, bv_gpu *gpu) {
    const bv_cell *cell = gpu->replayed;
    bv_faults *replayed = cell ? cell->host : NULL;
    const bool was_replayed = replayed && atomic_load((_Atomic uint32_t *)&replayed->count) > 0;
    if (!was_replayed && !gpu->has_abandoned)
        return BEVEL_OK;
    if (was_replayed) /* the kernel may still be writing the record */
        BV_TRY(bv_checked(context, gpu, gpu->driver->wait_for_device(gpu)));
    bv_faults *record = was_replayed ? replayed : &gpu->abandoned;
    bv_os_lock(&gpu->lock);
    const bv_faults faults = *record;
    atomic_store((_Atomic uint32_t *)&record->count, 0);
    gpu->has_abandoned = gpu->abandoned.count > 0;
    bv_os_unlock(&gpu->lock);
    return report(context, gpu, faults,
                  was_replayed ? "in the replay of a graph"
                               : "for a thread or context that is gone");
}

static bv_outcome download(const bv_queue *queue, const void *address, int64_t bytes, void *host) {
    bv_gpu *gpu = queue->gpu;
    if (bytes > 0)
        BV_PASS_ON(gpu->driver->download(gpu, queue->stream, host, address, bytes));
    const bv_outcome outcome = gpu->driver->wait(gpu, queue->stream);
    if (outcome.failed && bytes > 0) /* the copy must not land once `host` has another use */
        gpu->driver->wait(gpu, queue->stream);
    return outcome;
}

void bv_abandon_faults(bv_queue *queue) {
    bv_gpu *gpu = queue->gpu;
    bv_faults faults;
    if (!queue->may_have_faults || bv_is_inherited(gpu) || gpu->driver->wait_for_device(gpu).failed)
        return;
    queue->stream = NULL;
    if (download(queue, queue->mailbox->data, sizeof faults, &faults).failed || faults.count == 0)
        return;
    bv_os_lock(&gpu->lock);
    if (gpu->has_abandoned)
        gpu->abandoned.count = 2;
    else
        gpu->abandoned = faults;
    gpu->has_abandoned = true;
    bv_os_unlock(&gpu->lock);
}

/* The faults and a small result come in one copy. */
static bevel_status fetch_with_faults(bevel_context *context, bv_queue *queue, const void *address,
                                      int64_t bytes, void *host) {
    bv_gpu *gpu = queue->gpu;
    if (bytes > MAILBOX_ROOM) {
        BV_TRY(bv_checked(context, gpu, download(queue, address, bytes, host)));
        bytes = 0;
    }
    bv_faults *mail;
    BV_TRY(bv_scratch_take(context, 1, (int64_t)sizeof *mail + bytes, &mail));
    if (bytes > 0)
        BV_TRY(bv_checked(context, gpu,
                          gpu->driver->copy(gpu, queue->stream, queue->mailbox->data + sizeof *mail,
                                            address, bytes)));
    BV_TRY(bv_checked(context, gpu,
                      download(queue, queue->mailbox->data, (int64_t)sizeof *mail + bytes, mail)));
    if (bytes > 0)
        memcpy(host, mail + 1, bytes);
    if (mail->count > 0)
        BV_TRY(bv_checked(context, gpu, clear_mailbox(queue)));
    queue->may_have_faults = false;
    return report(context, gpu, *mail, "since the last synchronisation");
}

static bevel_status begin_waiting(bevel_context *context) {
    BV_TRY(bv_refuse_capture(context, "it waits for the device"));
    bv_queue_of(context)->has_waited = true;
    return BEVEL_OK;
}

bevel_status bv_gpu_fetch(bevel_context *context, const void *address, int64_t bytes, void *host) {
    bv_queue *queue = bv_queue_of(context);
    BV_TRY(begin_waiting(context));
    BV_TRY(queue->may_have_faults
               ? fetch_with_faults(context, queue, address, bytes, host)
               : bv_checked(context, queue->gpu, download(queue, address, bytes, host)));
    return report_unclaimed(context, queue->gpu);
}

bevel_status bv_gpu_wait(bevel_context *context) { return bv_gpu_fetch(context, NULL, 0, NULL); }

static bevel_status drain(bevel_context *context, bv_queue *queue) {
    BV_CALL(context);
    context->call->gpu = &queue->frame;
    BV_TRY(bv_look_at_stream(context, queue));
    BV_TRY(begin_waiting(context));
    return bv_checked(context, queue->gpu, download(queue, NULL, 0, NULL));
}

/* Every device is waited for before any fault is reported. */
bevel_status bevel_synchronize(bevel_context *context) {
    BV_CALL(context);
    for (int pass = 0; pass < 2; pass++)
        for (bv_gpu_frame *frame = context->gpus; frame; frame = frame->next) {
            bv_queue *queue = (bv_queue *)frame;
            if (bv_is_inherited(queue->gpu))
                continue;
            if (pass == 0)
                BV_TRY(drain(context, queue));
            else if (queue->may_have_faults)
                BV_TRY(fetch_with_faults(context, queue, NULL, 0, NULL));
        }
    for (bv_gpu *gpu = NULL; (gpu = bv_next_open_gpu(gpu));)
        BV_TRY(report_unclaimed(context, gpu));
    return bv_call_end(context);
}
