/* A context's own state on one GPU: its stream, its scratch and the faults of its kernels. */
#ifndef BEVEL_GPU_QUEUE_H
#define BEVEL_GPU_QUEUE_H

#include "gpu/driver.h"

typedef struct bv_device_scratch {
    /* From the caller's allocator, if there is one. Small pieces are cut from one loan. */
    bevel_device_allocator lender;
    void **loans;
    int loan_count, loan_room;
    char *rest;
    int64_t rest_bytes;
    /* Otherwise the nth piece that a call takes is the nth buffer. The stream orders their reuse,
     * unless a capture has come between. */
    bevel_buffer *buffers, **untaken;
    bool is_unordered;
} bv_device_scratch;

typedef struct bv_queue {
    bv_gpu_frame frame;
    bv_gpu *gpu;
    void *stream;
    bool is_capturing, has_waited; /* in this call */
    bool allows_tf32;
    bv_device_scratch scratch;
    bevel_buffer *mailbox; /* a bv_faults, and after it room for a small result; or NULL */
    bool may_have_faults;
} bv_queue;

static inline bv_queue *bv_queue_of(const bevel_context *context) {
    return (bv_queue *)context->call->gpu;
}

/* Sets is_capturing. */
bevel_status bv_look_at_stream(bevel_context *context, bv_queue *queue);
/* Fails under capture, with `deed` as the reason. */
bevel_status bv_refuse_capture(bevel_context *context, const char *deed);

/* ---- scratch.c ---- */

/* At the end of a call. */
void bv_return_device_scratch(bv_queue *queue);
void bv_trim_device_scratch(bv_gpu_frame *frame);

/* ---- waits.c ---- */

/* Makes the record to which the call's kernels report. */
bevel_status bv_prepare_faults(bevel_context *context, bv_queue *queue);
/* Leaves a closing queue's faults to its device. */
void bv_abandon_faults(bv_queue *queue);
/* Waits for the call's queue, and reports any fault. */
bevel_status bv_gpu_wait(bevel_context *context);

/* ---- copy.c ---- */

/* As bv_gpu_upload, but by the driver's own copy, which may wait. */
bevel_status bv_gpu_stage(bevel_context *context, const void *host, int64_t bytes, void *pointer);

#endif
