/* What an operator needs to run on a GPU. Its entry point is the CPU's, with bv_call_on.
 * Views and the call frame then deal in addresses on the device, which the host may add to and
 * compare, but not follow. */
#ifndef BEVEL_GPU_GPU_H
#define BEVEL_GPU_GPU_H

#include "bevel/gpu.h"
#include "core/context.h"

bevel_status bv_gpu_enter(bevel_context *context, bevel_device device);

/* Moves the call to the device of the argument `leader`, which may be NULL. */
static inline bevel_status bv_call_on(bevel_context *context, const bevel_tensor *leader,
                                      const char *name) {
    context->call->leader = name;
    return leader && leader->device.type != BEVEL_DEVICE_CPU ? bv_gpu_enter(context, leader->device)
                                                             : BEVEL_OK;
}

static inline bool bv_on_gpu(const bevel_context *context) { return context->call->gpu != NULL; }

const bevel_gpu_info *bv_gpu_info(const bevel_context *context);
/* That for which kernels are compiled on CUDA, as 90. Elsewhere it is 0. */
int bv_gpu_compute_capability(const bevel_context *context);
/* The most that a launch may ask for, which on CUDA is more than bevel_gpu_info's. */
int bv_gpu_local_bytes(const bevel_context *context);
/* Whether the call's work goes into a graph. Whatever would wait is then refused. */
bool bv_gpu_is_capturing(const bevel_context *context);

/* ---- Memory. `pointer` is the address of any object pointer. ---- */

/* Scratch on the device, aligned to 128 bytes or more. It lasts for the call. */
bevel_status bv_gpu_take(bevel_context *context, int64_t count, int64_t item_size, void *pointer);
/* A scratch copy of host memory, which may change as soon as this returns. It costs a launch, which
 * bv_table does not. */
bevel_status bv_gpu_upload(bevel_context *context, const void *host, int64_t bytes, void *pointer);
bevel_status bv_gpu_zero(bevel_context *context, void *address, int64_t bytes);
/* As bv_copy. */
bevel_status bv_gpu_copy(bevel_context *context, const bv_view *from, const bv_view *to);
/* Waits, and reports any fault. Up to 64 KiB cost a single copy to the host. */
bevel_status bv_gpu_fetch(bevel_context *context, const void *address, int64_t bytes, void *host);
/* Whether a kernel that is given `a` can reach `b` by adding to it. On OpenCL that takes one
 * buffer. */
bool bv_gpu_can_reach(const bevel_context *context, const void *a, const void *b);

/* Zeros in mapped host memory that are never freed, since a graph may use them at any time. */
enum { BV_CELL_BYTES = 64 };
typedef struct bv_cell {
    struct bv_gpu *gpu;
    void *host, *device;
} bv_cell;

bevel_status bv_gpu_new_cell(bevel_context *context, const bv_cell **cell);
/* Waits for all work on the cell's GPU. False in a forked child, which must not touch the cell. */
bool bv_settle_cell(const bv_cell *cell);
bool bv_gpu_owns_cell(const bevel_context *context, const bv_cell *cell);

/* ---- Faults ---- */

/* A constant. Its format takes up to three int64_t, in the order of report_fault's numbers. */
typedef struct bv_fault {
    bevel_status status;
    const char *format;
} bv_fault;

/* The number by which kernels report `fault`. */
int64_t bv_gpu_fault(bevel_context *context, const bv_fault *fault);
/* The bv_faults that they report to. */
void *bv_gpu_faults(bevel_context *context);

/* ---- Launches ---- */

enum { BV_MOST_CONSTANTS = 12, BV_MOST_ARGUMENTS = 28 };

typedef struct bv_argument {
    enum { BV_NO_ARGUMENT, BV_POINTER, BV_INTEGER, BV_RECORD, BV_TABLE } kind;
    int16_t size, alignment; /* among the kernel's parameters */
    const char *type;        /* as the kernel's source names it */
    union {
        const void *pointer;
        int64_t integer;
    };
    int64_t table_bytes;
} bv_argument;

/* For a GLOBAL pointer of any type. It may be NULL. */
static inline bv_argument bv_pointer(const void *address) {
    return (bv_argument){BV_POINTER, 8, 8, "void *", .pointer = address};
}

/* For a parameter of any integer type. */
static inline bv_argument bv_integer(int64_t value) {
    return (bv_argument){BV_INTEGER, 8, 8, "int64_t", .integer = value};
}

/* For a struct by value, from a header that both sides include. It holds no pointer and no bool.
 * All the arguments together must stay under 1 KiB, with 16 bytes for a pointer. */
#define bv_record(type, address)                                                                   \
    ((bv_argument){BV_RECORD, sizeof(type), _Alignof(type), #type, .pointer = (address)})

/* For a GLOBAL pointer to a constant copy of host memory, aligned to 16 bytes. A small one travels
 * among the parameters, where a wave should read one address at a time, with plain loads. */
static inline bv_argument bv_table(const void *host, int64_t bytes) {
    return (bv_argument){BV_TABLE, 0, 16, "table", .pointer = host, .table_bytes = bytes};
}

typedef struct bv_launch {
    const char *const *source; /* its pieces, and then NULL */
    const char *kernel;
    /* Macros for the source. Each set of values is compiled apart, so keep them few. */
    struct bv_constant {
        const char *name;
        int value;
    } constants[BV_MOST_CONSTANTS];
    /* Powers of two: the best size of a group, by default 256, and the least that works. */
    int threads, fewest_threads;
    /* Local memory for a group, aligned to 16 bytes. If there is any, the kernel gets it last. */
    int local_bytes, local_bytes_per_thread;
    /* The work, as either the threads or the groups that it can keep busy. It may be 0. */
    int64_t items, groups;
    bv_argument arguments[BV_MOST_ARGUMENTS];
    /* If not 0, CUDA's compiler keeps to the registers that let a multiprocessor hold so many. */
    int resident_groups;
} bv_launch;

/* The `threads` of a kernel whose waves work apart, of which the fewest are one wave. OpenCL can
 * synchronise only a whole group. */
static inline int bv_gpu_group_of_waves(const bevel_context *context) {
    return context->call->gpu->device.type == BEVEL_DEVICE_OPENCL ? bv_gpu_info(context)->wave
                                                                  : 128;
}

bevel_status bv_gpu_launch(bevel_context *context, const bv_launch *launch);

#endif
