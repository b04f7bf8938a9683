/* What every operator shares: statuses, tensor views and the context.
 *
 * Callers own all inputs and outputs. Tensors may be strided, unaligned or empty, and an output may
 * overlap an input; dense, aligned and separate tensors are used without a copy. A call refused for
 * a shape, type or parameter has written nothing. The library never aborts or prints. */
#ifndef BEVEL_CORE_H
#define BEVEL_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef _WIN32
#define BEVEL_API __attribute__((visibility("default")))
#elif defined(BEVEL_EXPORTS)
#define BEVEL_API __declspec(dllexport)
#else
#define BEVEL_API
#endif

#define BEVEL_VERSION "0.1.0"

/* The version of the library that is loaded, which may be later than BEVEL_VERSION. */
BEVEL_API const char *bevel_version(void);

typedef enum bevel_status {
    BEVEL_OK = 0,
    BEVEL_ERROR_TYPE = 1,     /* an element type that the call does not take */
    BEVEL_ERROR_VALUE = 2,    /* a bad shape, parameter or pointer */
    BEVEL_ERROR_INDEX = 3,    /* an index out of range */
    BEVEL_ERROR_OVERFLOW = 4, /* a size or a result that does not fit its type */
    BEVEL_ERROR_MEMORY = 5,
    BEVEL_ERROR_OS = 6,
    BEVEL_ERROR_DEVICE = 7,
    BEVEL_ERROR_INTERRUPTED = 8, /* see bevel_context_set_interrupt */
} bevel_status;

/* An option struct begins with its size up to the end of its last field, so that a later version
 * can add fields, even where this one has padding. Its initialiser sets that. */
#define BEVEL_SIZE_THROUGH(type, last) (offsetof(type, last) + sizeof(((type *)0)->last))

/* ---- Tensors ---- */

#define BEVEL_MAX_DIMS 16

enum {
    BEVEL_DEVICE_CPU = 1,
    BEVEL_DEVICE_CUDA = 2,
    BEVEL_DEVICE_OPENCL = 4,
    BEVEL_DEVICE_HIP = 10
};
enum {
    BEVEL_CODE_INT = 0,
    BEVEL_CODE_UINT = 1,
    BEVEL_CODE_FLOAT = 2,
    BEVEL_CODE_BFLOAT = 4,
    BEVEL_CODE_BOOL = 6
};

typedef struct bevel_device {
    int32_t type;
    int32_t id;
} bevel_device;

typedef struct bevel_dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes; /* always 1 */
} bevel_dtype;

static inline bevel_dtype bevel_dtype_of(uint8_t code, uint8_t bits) {
    bevel_dtype dtype = {code, bits, 1};
    return dtype;
}

#define BEVEL_BOOL bevel_dtype_of(BEVEL_CODE_BOOL, 8)
#define BEVEL_UINT8 bevel_dtype_of(BEVEL_CODE_UINT, 8)
#define BEVEL_INT8 bevel_dtype_of(BEVEL_CODE_INT, 8)
#define BEVEL_INT32 bevel_dtype_of(BEVEL_CODE_INT, 32)
#define BEVEL_INT64 bevel_dtype_of(BEVEL_CODE_INT, 64)
#define BEVEL_FLOAT16 bevel_dtype_of(BEVEL_CODE_FLOAT, 16)
#define BEVEL_BFLOAT16 bevel_dtype_of(BEVEL_CODE_BFLOAT, 16)
#define BEVEL_FLOAT32 bevel_dtype_of(BEVEL_CODE_FLOAT, 32)
#define BEVEL_FLOAT64 bevel_dtype_of(BEVEL_CODE_FLOAT, 64)

/* A borrowed view, with the memory layout of DLPack's DLTensor. */
typedef struct bevel_tensor {
    void *data;
    bevel_device device;
    int32_t ndim;
    bevel_dtype dtype;
    const int64_t *shape;
    const int64_t *strides; /* in elements, of any sign; NULL for dense C order */
    uint64_t byte_offset;
} bevel_tensor;

/* A view of dense host memory. It borrows `shape` as well as `data`. */
static inline bevel_tensor bevel_dense(const void *data, bevel_dtype dtype, int32_t ndim,
                                       const int64_t *shape) {
    bevel_tensor tensor = {(void *)data, {BEVEL_DEVICE_CPU, 0}, ndim, dtype, shape, NULL, 0};
    return tensor;
}

/* The answer of an operator's shape query. */
typedef struct bevel_shape {
    int32_t ndim;
    int64_t sizes[BEVEL_MAX_DIMS];
} bevel_shape;

/* ---- Contexts ---- */

/* Holds the instruction-set cap, the threads and the scratch memory, and serves one call at a time.
 * Give each thread of a server its own. An idle context keeps working in a child after fork(). */
typedef struct bevel_context bevel_context;

#define BEVEL_MAX_THREADS 1024

/* `allocate` returns memory aligned to 64 bytes, or NULL. It must outlive the context and every
 * handle made with it. */
typedef struct bevel_allocator {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
    void *user;
} bevel_allocator;

typedef struct bevel_context_options {
    size_t size;
    /* Tier names, separated by commas: use only their features. NULL sets no cap. The variable
     * BEVEL_ISA applies as well. Neither can add a feature that the processor lacks. */
    const char *isa;
    /* 0 takes BEVEL_NUM_THREADS, or else what the affinity mask and the cgroup quota allow. */
    int32_t threads;
    const bevel_allocator *allocator; /* copied; NULL for the C library's */
} bevel_context_options;

static inline bevel_context_options bevel_context_defaults(void) {
    bevel_context_options options = {sizeof options, NULL, 0, NULL};
    return options;
}

/* `options` may be NULL. On failure *context is NULL, and bevel_context_message(NULL) says why. */
BEVEL_API bevel_status bevel_context_create(const bevel_context_options *options,
                                            bevel_context **context);
/* Ends its threads and frees its scratch memory. Takes NULL too. */
BEVEL_API void bevel_context_destroy(bevel_context *context);

/* Why the context's last call failed, or "". Valid until its next call. */
BEVEL_API const char *bevel_context_message(const bevel_context *context);

/* The name of the best tier that the context uses. */
BEVEL_API const char *bevel_context_isa(const bevel_context *context);
/* How many threads one call may use. */
BEVEL_API int32_t bevel_context_threads(const bevel_context *context);

/* Frees the scratch memory that the context keeps between calls: 256 MiB at most on the host, and
 * on a GPU what its largest calls needed. */
BEVEL_API void bevel_context_trim(bevel_context *context);

typedef void (*bevel_range_function)(int64_t begin, int64_t end, void *argument);

/* A host's parallel loop: calls `body` on ranges that cover [0, count) once, on any threads and in
 * any order, and returns when all are done. */
typedef void (*bevel_executor)(void *user, int64_t count, bevel_range_function body,
                               void *argument);

/* Runs the context's parallel work on the host's threads; NULL goes back to its own. A child drops
 * the executor after fork(), since few thread pools survive one. */
BEVEL_API void bevel_context_set_executor(bevel_context *context, bevel_executor executor,
                                          void *user);

/* Whether the call should stop. It runs on the calling thread, and must leave the context alone. */
typedef bool (*bevel_interrupt)(void *user);

/* Loads, saves, prefaults and conversions of whole tables ask `interrupt` after some tens of
 * megabytes; NULL goes back to not asking. A call that stops gives BEVEL_ERROR_INTERRUPTED. It
 * leaves files as they were, and may have written a part of its output. */
BEVEL_API void bevel_context_set_interrupt(bevel_context *context, bevel_interrupt interrupt,
                                           void *user);

/* ---- The machine ---- */

/* The name of tier `index`, from 0, whether or not it runs here; NULL past the last. */
BEVEL_API const char *bevel_isa_name(int32_t index);
/* Whether the build, the processor, the operating system and the context's caps allow a tier. */
BEVEL_API bool bevel_context_has_isa(const bevel_context *context, const char *name);
/* The name of usable processor feature `index`, from 0; NULL past the last. */
BEVEL_API const char *bevel_cpu_feature(int32_t index);

/* The size of a base page, in bytes. */
BEVEL_API size_t bevel_page_size(void);
/* The size of a transparent huge page, or 0 where the system has none. */
BEVEL_API size_t bevel_huge_page_size(void);

#ifdef __cplusplus
}
#endif

#endif
