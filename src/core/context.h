/* The context from inside: errors, options and allocation. */
#ifndef BEVEL_CORE_CONTEXT_H
#define BEVEL_CORE_CONTEXT_H

#include <inttypes.h>

#include "bevel/core.h"
#include "core/base.h"
#include "core/call.h"
#include "core/cpu.h"
#include "core/interrupt.h"
#include "core/parallel.h"
#include "core/pool.h"
#include "core/scratch.h"

enum { BV_MESSAGE_SIZE = 512 };

/* What a higher layer keeps in a context until it is trimmed. */
typedef struct bv_cache {
    void (*destroy)(bevel_context *context, struct bv_cache *cache);
} bv_cache;

struct bevel_context {
    bv_tier_set tiers;
    int threads;
    bevel_allocator allocator;
    bv_scratch scratch;
    bv_call *call;         /* the innermost one that is running */
    bv_gpu_frame *gpus;    /* a list of those that it has used */
    bv_cache *networks;    /* their plans and arena, or NULL */
    char *private_scratch; /* see scratch.h; or NULL */
    bv_pool *pool;
    bevel_executor executor;
    void *executor_user;
    unsigned executor_epoch;
    bv_interrupt interrupt;
    char message[BV_MESSAGE_SIZE];
    bv_task_queue queues[]; /* one per thread */
};

#define BV_TRY(call)                                                                               \
    do {                                                                                           \
        const bevel_status status_ = (call);                                                       \
        if (status_ != BEVEL_OK)                                                                   \
            return status_;                                                                        \
    } while (0)

/* Records a message and evaluates to `status`. A macro, so that analysers see which. */
#define BV_FAIL(context, status, ...) (bv_record_failure(context, __VA_ARGS__), (status))

/* Escapes control characters, which names from files may hold. Without a context, sets the thread's
 * own message. */
__attribute__((cold, format(printf, 2, 3))) void bv_record_failure(bevel_context *context,
                                                                   const char *format, ...);

/* Puts "table 'name': " or the like before the message of a failure, if there is a name. */
bevel_status bv_blame(bevel_context *context, bevel_status status, const char *kind,
                      const char *name);

static inline bevel_status bv_require(bevel_context *context, const void *pointer,
                                      const char *name) {
    return pointer ? BEVEL_OK : BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is NULL", name);
}

/* Lays a caller's option struct over `defaults`. It may be NULL, or older and shorter. */
bevel_status bv_read_options(bevel_context *context, const void *given, const char *name,
                             void *defaults);

/* Checks a caller's array of `count` items, which may be NULL if there are none. */
bevel_status bv_check_list(bevel_context *context, const void *items, int64_t count, int64_t most,
                           const char *name);

/* From one element to the next, in a caller's array of structs that begin with `size`. That leaves
 * out their last padding. */
static inline int64_t bv_struct_stride(size_t size) {
    return bv_round_up((int64_t)size, _Alignof(size_t));
}

/* Read element 0 first, which checks its size. */
static inline const void *bv_struct_at(const void *array, int64_t index) {
    return index ? (const char *)array + index * bv_struct_stride(*(const size_t *)array) : array;
}

/* Memory that outlives the call, from the context's allocator. `pointer` is the address of any
 * object pointer. */
bevel_status bv_allocate(bevel_context *context, int64_t bytes, void *pointer);

#endif
