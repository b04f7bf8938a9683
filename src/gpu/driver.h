/* The interface of a back end, and the devices that it serves. */
#ifndef BEVEL_GPU_DRIVER_H
#define BEVEL_GPU_DRIVER_H

#include "gpu/faults.h"
#include "gpu/gpu.h"
#include "os/threads.h"

/* How a call of the driver went. */
typedef struct bv_outcome {
    const char *failed; /* the call's name, or NULL */
    const char *words;  /* the driver's own */
    int code;
    bool out_of_memory;
} bv_outcome;

#define BV_DONE ((bv_outcome){0})
#define BV_PASS_ON(call)                                                                           \
    do {                                                                                           \
        const bv_outcome outcome_ = (call);                                                        \
        if (outcome_.failed)                                                                       \
            return outcome_;                                                                       \
    } while (0)

static inline bv_outcome bv_no_host_memory(void) {
    return (bv_outcome){"malloc", "out of host memory", 0, true};
}

enum { BV_KERNEL_BUCKETS = 128, BV_REASON_SIZE = 384, BV_MOST_PARAMETER_BYTES = 32764 };

typedef struct bv_gpu {
    const struct bv_driver *driver;
    bevel_device device;
    bevel_gpu_info info;
    int64_t most_grid_threads;
    int most_local_bytes;     /* past info's, a kernel must ask for them */
    int most_parameter_bytes; /* 0 if a kernel cannot take the address of a parameter */
    char model[128];
    char compiler[256]; /* all but the source that a binary depends on */
    char target[96];    /* the compiler's option that names the architecture */
    int number;         /* CUDA's or HIP's for it */
    int compute_capability;
    void *handle, *context, *queue;
    bv_mutex lock;
    _Atomic bool is_open;
    _Atomic(struct bv_program *) programs[BV_KERNEL_BUCKETS];
    struct bv_cell_page *cells; /* under the lock */
    /* The faults that no context waits for: those of graphs, and under the lock those of contexts
     * that are gone. */
    _Atomic(const bv_cell *) replayed;
    bv_faults abandoned;
    _Atomic bool has_abandoned;
} bv_gpu;

struct bevel_buffer {
    bv_gpu *gpu;
    bevel_memory_kind kind;
    int64_t bytes;
    char *data;           /* as tensors have it */
    char *device_address; /* as kernels are given it */
    void *handle;
    bevel_region *region; /* of host-mapped memory */
    bevel_allocator allocator;
    bevel_buffer *next; /* in a queue's scratch */
};

/* A compiled kernel, and its own limits. */
typedef struct bv_function {
    void *module, *handle;
    int most_threads;
    int64_t local_bytes;
    int dynamic_local_bytes;
} bv_function;

typedef struct bv_program_binary {
    char *bytes; /* from malloc */
    size_t size;
} bv_program_binary;

#define BV_ENTRY_NAME "bevel_entry"

/* Any threads may call these at once. */
typedef struct bv_driver {
    int32_t type;
    /* Once. Gives the number of devices, or 0 and the reason. */
    int (*start)(char reason[BV_REASON_SIZE]);
    bv_outcome (*describe)(bv_gpu *gpu);
    /* Once for a device, before all that follows. */
    bv_outcome (*open)(bv_gpu *gpu);

    /* Sets the addresses. Host-mapped memory comes with its `data`. */
    bv_outcome (*allocate)(bevel_buffer *buffer);
    /* Once the device has done with it. */
    bv_outcome (*release)(bevel_buffer *buffer);
    /* These three are for managed memory, and may be NULL without it. */
    bv_outcome (*free_memory)(bv_gpu *gpu, int64_t *bytes);
    bv_outcome (*advise)(bv_gpu *gpu, void *address, int64_t bytes, int advice, bool for_host);
    bv_outcome (*prefetch)(bv_gpu *gpu, void *stream, void *address, int64_t bytes, bool to_host);

    /* `from` is pageable and may be reused on return, or else the caller waits. */
    bv_outcome (*upload)(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes);
    /* The caller waits. */
    bv_outcome (*download)(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes);
    bv_outcome (*copy)(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes);
    bv_outcome (*zero)(bv_gpu *gpu, void *stream, void *address, int64_t bytes);
    bv_outcome (*wait)(bv_gpu *gpu, void *stream);
    bv_outcome (*wait_for_device)(bv_gpu *gpu);
    /* These two are NULL without streams. */
    bv_outcome (*is_capturing)(bv_gpu *gpu, void *stream, bool *is_capturing);
    /* Holds `later` back until what `earlier` has now is done. */
    bv_outcome (*order)(bv_gpu *gpu, void *earlier, void *later);

    /* It may leave `binary`, and after a failure the compiler's `log`. The caller frees both. */
    bv_outcome (*compile)(bv_gpu *gpu, const char *text, bool wants_binary, bv_function *function,
                          bv_program_binary *binary, char **log);
    bv_outcome (*load)(bv_gpu *gpu, bv_program_binary binary, bv_function *function);
    bv_outcome (*unload)(bv_gpu *gpu, bv_function *function);
    /* Allows its dynamic_local_bytes. */
    bv_outcome (*reserve_local)(bv_gpu *gpu, const bv_function *function);
    bv_outcome (*launch)(bv_gpu *gpu, void *stream, const bv_function *function, int64_t groups,
                         int threads, const bv_argument *arguments, int count);
} bv_driver;

extern const bv_driver bv_cuda_driver, bv_hip_driver, bv_opencl_driver;

/* The bytes of an argument that is passed by value. */
static inline const void *bv_value_of(const bv_argument *argument) {
    return argument->kind >= BV_RECORD ? argument->pointer : &argument->integer;
}

/* Gives its offset among the parameters, and moves their `end` past it. */
static inline int64_t bv_place_argument(const bv_argument *argument, int64_t *end) {
    *end = bv_round_up(*end, argument->alignment) + argument->size;
    return *end - argument->size;
}

/* The status of an outcome, with the driver's words as the message. */
static inline bevel_status bv_checked(bevel_context *context, const bv_gpu *gpu,
                                      bv_outcome outcome) {
    if (!outcome.failed)
        return BEVEL_OK;
    return BV_FAIL(context, outcome.out_of_memory ? BEVEL_ERROR_MEMORY : BEVEL_ERROR_DEVICE,
                   "%s: %s failed with error %d: %s", bv_name_of(gpu->device).text, outcome.failed,
                   outcome.code, outcome.words);
}

/* ---- devices.c ---- */

bevel_status bv_open_gpu(bevel_context *context, bevel_device device, bv_gpu **gpu);
/* No driver survives a fork, so a child must not call one that its parent started. */
bool bv_is_inherited(const bv_gpu *gpu);
/* Walks the devices that this process has opened, from NULL to NULL. */
bv_gpu *bv_next_open_gpu(const bv_gpu *previous);

/* ---- buffers.c ---- */

/* As bevel_buffer_create, within a call. */
bevel_status bv_buffer_create(bevel_context *context, bv_gpu *gpu, bevel_memory_kind kind,
                              int64_t bytes, bevel_region *region, bevel_buffer **buffer);
/* The buffer whose `data` holds the address, or NULL. */
const bevel_buffer *bv_buffer_at(const void *address);

#endif
