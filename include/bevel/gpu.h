/* GPUs: finding them, their memory, and waiting for them. Drivers are loaded when first needed.
 *
 * An operator that has GPU kernels runs on the device of its tensors, and refuses a mix. It only
 * enqueues its work. What depends on a tensor's contents, such as a bad id or offset, is skipped on
 * the device and reported by the context's next call that waits: bevel_synchronize, bevel_copy to
 * or from the host, or an operator that returns a number. If that context is destroyed first, or
 * the call was captured, any context's next wait for the device reports it.
 *
 * Calls on a stream that is being captured go into its graph. One that would wait is refused, and
 * so is one that needs scratch memory if the context has no bevel_device_allocator. */
#ifndef BEVEL_GPU_H
#define BEVEL_GPU_H

#include "bevel/core.h"
#include "bevel/memory.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Devices ---- */

/* The BEVEL_DEVICE_* of back end `index`, from 0, whether or not it works here; 0 past the last. */
BEVEL_API int32_t bevel_gpu_backend(int32_t index);

/* "cpu", "cuda", "hip" or "opencl"; NULL for any other type. */
BEVEL_API const char *bevel_device_type_name(int32_t type);

/* From "cpu" or a name such as "cuda:0", where "cuda" alone means the first. It loads no driver. */
BEVEL_API bevel_status bevel_device_named(bevel_context *context, const char *name,
                                          bevel_device *device);

/* How many devices a back end has. With none it gives BEVEL_ERROR_DEVICE, and the reason. */
BEVEL_API bevel_status bevel_gpu_count(bevel_context *context, int32_t type, int32_t *count);

typedef struct bevel_gpu_info {
    size_t size;
    const char *model;    /* as the driver names it; lives as long as the process */
    int64_t memory;       /* in bytes */
    int64_t most_groups;  /* in a launch */
    int32_t most_threads; /* in a group */
    int32_t local_bytes;  /* for a group */
    int32_t wave;         /* threads */
    int32_t multiprocessors;
    int32_t threads_per_multiprocessor;
    bool has_float64, has_host_mapped, has_managed;
} bevel_gpu_info;

static inline bevel_gpu_info bevel_gpu_no_info(void) {
    bevel_gpu_info info = {BEVEL_SIZE_THROUGH(bevel_gpu_info, has_managed),
                           "",
                           0,
                           0,
                           0,
                           0,
                           0,
                           0,
                           0,
                           false,
                           false,
                           false};
    return info;
}

/* Start `info` from its initialiser. */
BEVEL_API bevel_status bevel_gpu_describe(bevel_context *context, bevel_device device,
                                          bevel_gpu_info *info);

/* ---- Streams ---- */

/* The context's later calls on `device` go to this CUstream or hipStream_t of the device's primary
 * context, after its earlier ones. It must live until it is replaced or the context is destroyed.
 * NULL, the start, is the default stream. OpenCL has no other. No order is added to or from a
 * stream that is being captured. */
BEVEL_API bevel_status bevel_context_set_stream(bevel_context *context, bevel_device device,
                                                void *stream);

/* Lets the context's later matrix products on `device` round float32 factors to TF32, which has 11
 * significant bits, where that puts them on tensor cores. It starts as false, and means nothing for
 * the CPU. */
BEVEL_API bevel_status bevel_context_allow_tf32(bevel_context *context, bevel_device device,
                                                bool allowed);

/* Scratch memory in a stream's order, as from cudaMallocAsync or a framework's cache. A call
 * releases all that it took before it returns, while its work on `stream` may not have run. */
typedef struct bevel_device_allocator {
    /* Gives memory aligned to 128 bytes, or NULL. It may set *owner, which is otherwise that
     * memory. */
    void *(*allocate)(void *user, bevel_device device, void *stream, size_t bytes, void **owner);
    void (*release)(void *user, bevel_device device, void *stream, void *owner);
    void *user;
} bevel_device_allocator;

/* For the context's later calls on a CUDA or HIP device. The struct is copied. With NULL, the
 * start, the context keeps scratch of its own until it is trimmed. */
BEVEL_API bevel_status bevel_context_set_device_allocator(bevel_context *context,
                                                          bevel_device device,
                                                          const bevel_device_allocator *allocator);

/* Waits for the context's calls on every device, and reports one fault that they met, if any. */
BEVEL_API bevel_status bevel_synchronize(bevel_context *context);

/* ---- Memory ---- */

/* Threads may share one, and it may outlive its context. */
typedef struct bevel_buffer bevel_buffer;

typedef enum bevel_memory_kind {
    BEVEL_MEMORY_DEVICE = 0,      /* not initialised */
    BEVEL_MEMORY_HOST_MAPPED = 1, /* a prefaulted region that the device reads over the bus */
    BEVEL_MEMORY_MANAGED = 2,     /* zeros that move on demand; never more than the card has free */
} bevel_memory_kind;

/* `options` is for host-mapped memory, and may be NULL. On failure *buffer is NULL. */
BEVEL_API bevel_status bevel_buffer_create(bevel_context *context, bevel_device device,
                                           bevel_memory_kind kind, int64_t bytes,
                                           const bevel_region_options *options,
                                           bevel_buffer **buffer);

/* Waits for the device first. Takes NULL too. */
BEVEL_API void bevel_buffer_destroy(bevel_buffer *buffer);

/* The address for a tensor's `data`, to which offsets may be added. That of host-mapped or managed
 * memory is also the host's: a CPU tensor there may join a call that its first input or its ids
 * put on the buffer's device. That of OpenCL device memory means something only to Bevel. */
BEVEL_API void *bevel_buffer_data(const bevel_buffer *buffer);

/* A view of dense memory on a device. It borrows `shape` as well as `data`. */
static inline bevel_tensor bevel_dense_on(bevel_device device, const void *data, bevel_dtype dtype,
                                          int32_t ndim, const int64_t *shape) {
    bevel_tensor tensor = {(void *)data, device, ndim, dtype, shape, NULL, 0};
    return tensor;
}

/* Between tensors of one shape and type, with any strides, on the host or on one device. It waits
 * unless both are on the device. */
BEVEL_API bevel_status bevel_copy(bevel_context *context, const bevel_tensor *from,
                                  const bevel_tensor *to);

typedef enum bevel_advice {
    BEVEL_ADVISE_READ_MOSTLY = 1, /* each reader gets a copy */
    BEVEL_ADVISE_NOT_READ_MOSTLY = 2,
    BEVEL_ADVISE_PREFERRED = 3, /* keep it at the place */
    BEVEL_ADVISE_NOT_PREFERRED = 4,
    BEVEL_ADVISE_ACCESSED_BY = 5, /* keep it mapped for the place, wherever it is */
    BEVEL_ADVISE_NOT_ACCESSED_BY = 6,
} bevel_advice;

/* For a tensor in a managed buffer, from its lowest address to its highest. `place` is the CPU or
 * the buffer's device. */
BEVEL_API bevel_status bevel_managed_advise(bevel_context *context, const bevel_tensor *tensor,
                                            bevel_advice advice, bevel_device place);
/* Enqueues a move of such a tensor to `place`. */
BEVEL_API bevel_status bevel_managed_prefetch(bevel_context *context, const bevel_tensor *tensor,
                                              bevel_device place);

#ifdef __cplusplus
}
#endif

#endif
