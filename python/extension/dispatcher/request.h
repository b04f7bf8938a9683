/* Kernels that torch's dispatcher calls directly, with the values of its stable C interface. They
 * run without the GIL, on any thread. A kernel reads its arguments, makes its results and calls the
 * library:
 *
 *     const bevel_tensor *x = request_tensor(r, args[0], 1);
 *     const bevel_tensor *out = request_output(r, 0, 1, x->shape, x->dtype);
 *     REQUEST_RUN(r, bevel_something(r->context, x, out));
 *
 * After a step declines or refuses, the later ones do nothing. */
#ifndef BEVEL_REQUEST_H
#define BEVEL_REQUEST_H

#include "extension.h"

#include <stdatomic.h>
#include <string.h>

#include "boxed.h"
#include "torch_abi.h"

/* One argument or result, as torch's StableIValue. An integer or a bool is the slot itself. */
typedef uint64_t slot;

typedef enum request_outcome {
    SERVED,
    DECLINED, /* the stock kernel gets the call */
    REFUSED,  /* for bad input, which might crash the stock kernel: the call raises */
} request_outcome;

enum { MOST_REQUEST_ARGUMENTS = 32, MOST_REQUEST_RESULTS = 6, ANY_DIMS = -1 };

/* Whether a call takes over the tensors among its arguments. It always does their lists and
 * optionals. */
typedef enum tensor_tenure { OWNED, LENT } tensor_tenure;

typedef struct request {
    struct served_operator *op;
    bevel_context *context;
    tensor_tenure tenure;
    request_outcome outcome;
    struct refusal *refusal;
    slot results[MOST_REQUEST_RESULTS];
    char *room, *room_end;
    struct request_block *blocks;
} request;

typedef struct served_operator {
    const char *name, *full_name; /* without and with its namespace */
    /* A letter for each: T is a tensor, and n a number or a bool. Before one, [ makes a list of
     * them, and ? allows None. */
    const char *arguments, *results;
    void (*kernel)(request *r, const slot *args);
    void (*guard)(request *r, const slot *args); /* see guard.h */
    /* What torch calls: request_serve or boxed_serve, on this struct. */
    void (*entry)(slot *stack, uint64_t argument_count, uint64_t result_count);
    void (*boxed_entry)(void *functor, const void *handle, uint64_t keys,
                        struct ivalue_vector *stack);
    _Atomic int64_t served, fell_back;
} served_operator;

/* torch passes its kernels no pointer of their own, so each needs an entry that knows its struct.
 */
#define SERVED_OPERATOR(symbol, space, name, kernel, guard, arguments, results)                    \
    static void enter_##symbol(slot *stack, uint64_t argument_count, uint64_t result_count) {      \
        request_serve(&symbol##_operator, stack, OWNED);                                           \
    }                                                                                              \
    static void enter_boxed_##symbol(void *functor, const void *handle, uint64_t keys,             \
                                     struct ivalue_vector *stack) {                                \
        boxed_serve(&symbol##_operator, stack);                                                    \
    }                                                                                              \
    served_operator symbol##_operator = {                                                          \
        name,   space "::" name, arguments,      results,                                          \
        kernel, guard,           enter_##symbol, enter_boxed_##symbol}

/* Makes `op` the CPU kernel of its name in a namespace. NULL if torch refuses. */
void *request_register(const served_operator *op, const char *space, bool is_boxed);
void request_unregister(void *registration);
/* While they are off, registered kernels pass every call to the stock ones, uncounted. */
void request_switch(bool on);

/* Runs the kernel, or else the guard and the operator bevel::stock_NAME. An error is thrown as
 * torch's. */
void request_serve(served_operator *op, slot *stack, tensor_tenure tenure);
/* Only the kernel. Unless that serves the call, the stack keeps its arguments. */
bool request_try(served_operator *op, slot *stack, bool counts);

static inline const char *next_kind(const char *kinds) {
    while (*kinds == '?' || *kinds == '[')
        kinds++;
    return kinds + 1;
}

static inline int count_kinds(const char *kinds) {
    int count = 0;
    for (; *kinds; kinds++)
        count += *kinds != '?' && *kinds != '[';
    return count;
}

/* Frees a value of that kind, or one of each of those. They may be 0. */
void request_release(const char *kind, slot value, tensor_tenure tenure);
void request_release_all(const char *kinds, const slot *values, tensor_tenure tenure);

/* Declines unless `condition` holds. Returns whether the request is still being served. */
static inline bool request_covers(request *r, bool condition) {
    if (!condition && r->outcome == SERVED)
        r->outcome = DECLINED;
    return condition && r->outcome == SERVED;
}

/* Likewise, but refuses. */
bool request_requires(request *r, bool condition, const char *reason);
__attribute__((format(printf, 2, 3))) void request_refuse(request *r, const char *format, ...);
/* By the kernel, or by the guard so far. */
bool request_is_refused(const request *r);
/* Where the stock kernel raises too: gives a refusal its type, and its words to begin with. */
__attribute__((format(printf, 3, 4))) void request_quote(request *r, torch_error type,
                                                         const char *format, ...);
/* A bad value, a bad index or an overflow refuses, and any other failure declines. */
void request_check(request *r, bevel_status status);

#define REQUEST_RUN(r, expression) ((r)->outcome == SERVED ? request_check(r, expression) : (void)0)
/* Where the stock kernel is safe with any values. */
#define REQUEST_TRY(r, expression)                                                                 \
    ((void)request_covers(r, (r)->outcome == SERVED && (expression) == BEVEL_OK))

/* Memory that lasts as long as the request. NULL after a failure. */
void *request_allocate(request *r, int64_t count, size_t size);

/* Declines a tensor that has not `ndim` dimensions. After a failure it gives an empty one. */
const bevel_tensor *request_tensor(request *r, slot argument, int ndim);
/* Of any shape and type. A type that Bevel lacks has 0 bits. */
const bevel_tensor *request_outline(request *r, slot argument);
/* 0 for an undefined tensor, which C++ callers pass for one that is left out. */
slot request_defined(slot tensor);
/* The tensor in an optional argument, or 0 for None. */
slot request_present(slot optional);
/* The first `count` elements of a vector. NULL stays NULL. */
const bevel_tensor *request_prefix(request *r, const bevel_tensor *vector, int64_t count);
/* NULL for None, which torch's own code may pass as an undefined tensor. */
const bevel_tensor *request_optional_tensor(request *r, slot argument, int ndim);
/* Sees a vector as a dense array of up to three dimensions, which has as many elements. */
const bevel_tensor *request_folded(request *r, const bevel_tensor *vector, int ndim,
                                   const int64_t *shape);
/* An array of a list's tensors, and its length. */
const bevel_tensor *request_tensors(request *r, slot list, int ndim, int64_t *count);
const int64_t *request_integers(request *r, slot list, int64_t *count);
/* The elements of an integer tensor, with room for one more. NULL after a failure. */
int64_t *request_elements(request *r, const bevel_tensor *tensor);
/* One element of an integer vector, which must have it. */
int64_t request_element(request *r, const bevel_tensor *vector, int64_t index);
/* The memory of a tensor argument, for the kernel to change. */
void *request_writable(request *r, slot argument);
/* One element of that type, converted by torch. */
const bevel_tensor *request_scalar(request *r, double value, bevel_dtype dtype);

/* Makes result `index`, or one more tensor of it if that is a list. */
const bevel_tensor *request_output(request *r, int index, int ndim, const int64_t *shape,
                                   bevel_dtype dtype);

/* What an optional argument holds, or NULL for None. */
static inline const slot *slot_inside(slot optional) {
    return (const slot *)(uintptr_t)optional; // NOLINT(performance-no-int-to-ptr)
}

static inline int64_t slot_integer_or(slot optional, int64_t otherwise) {
    return optional ? (int64_t)*slot_inside(optional) : otherwise;
}

static inline double slot_double(slot value) {
    double number;
    memcpy(&number, &value, sizeof number);
    return number;
}

static inline int64_t count_of(const bevel_tensor *tensor) {
    int64_t count = 1;
    for (int d = 0; d < tensor->ndim; d++)
        count *= tensor->shape[d];
    return count;
}

static inline bool has_dtype(const bevel_tensor *tensor, bevel_dtype dtype) {
    return tensor->dtype.code == dtype.code && tensor->dtype.bits == dtype.bits;
}

#endif
