/* Where a call runs. The core knows GPUs only through this header, which gpu/queue.c fills in. */
#ifndef BEVEL_CORE_DEVICE_H
#define BEVEL_CORE_DEVICE_H

#include "core/view.h"

/* What the call frame needs of a context's queue on one GPU. */
typedef struct bv_gpu_frame {
    bevel_device device;
    struct bv_gpu_frame *next; /* the context's queue on another */
    /* Checks that the GPU can reach a view. One that is not `on_gpu` becomes so if it is mapped. */
    bevel_status (*locate)(bevel_context *context, bv_view *view);
    bevel_status (*take)(bevel_context *context, int64_t count, int64_t item_size, void *pointer);
    bevel_status (*copy)(bevel_context *context, const bv_view *from, const bv_view *to);
    /* At the end of a call that ran there, when context->call is its caller again. */
    void (*leave)(bevel_context *context, struct bv_gpu_frame *frame);
    void (*trim)(struct bv_gpu_frame *frame);
    void (*close)(bevel_context *context, struct bv_gpu_frame *frame);
} bv_gpu_frame;

/* DLPack has types of its own for pinned and for managed memory. */
static inline bevel_device bv_plain_device(bevel_device device) {
    enum { CUDA_HOST = 3, HIP_HOST = 11, CUDA_MANAGED = 13 };
    if (device.type == BEVEL_DEVICE_CPU || device.type == CUDA_HOST || device.type == HIP_HOST)
        return (bevel_device){BEVEL_DEVICE_CPU, 0};
    return device.type == CUDA_MANAGED ? (bevel_device){BEVEL_DEVICE_CUDA, device.id} : device;
}

static inline bool bv_same_device(bevel_device a, bevel_device b) {
    return a.type == b.type && a.id == b.id;
}

typedef struct bv_device_name {
    char text[48];
} bv_device_name;

bv_device_name bv_name_of(bevel_device device);

/* Settles whether `view`, of a tensor on `device`, is `on_gpu`, or refuses it for this call. */
bevel_status bv_place_view(bevel_context *context, bevel_device device, bool host_will_do,
                           bv_view *view);

#endif
