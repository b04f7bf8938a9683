/* A context's own state on one GPU: its stream, its scratch and the faults of its kernels. */
#ifndef BEVEL_GPU_QUEUE_H
#define BEVEL_GPU_QUEUE_H

#include "gpu/driver.h"

enum { BV_MOST_FAULT_KINDS = 64 };

typedef struct bv_queue {
    bv_gpu_frame frame;
    bv_gpu *gpu;
    void *stream;
    /* The nth piece that a call takes is the nth buffer. The stream orders their reuse. */
    bevel_buffer *scratch, **untaken;
    bevel_buffer *mailbox; /* a bv_faults, and after it room for a small result */
    bool may_have_faults;
    int fault_kind_count;
    const bv_fault *fault_kinds[BV_MOST_FAULT_KINDS];
} bv_queue;

static inline bv_queue *bv_queue_of(const bevel_context *context) {
    return (bv_queue *)context->call->gpu;
}

/* Waits for the call's queue, and reports any fault. */
bevel_status bv_gpu_wait(bevel_context *context);

#endif
