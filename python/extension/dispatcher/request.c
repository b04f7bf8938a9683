/* The arguments and results of one call from torch's dispatcher. */
#include "request.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STACK_ROOM = 8 << 10 }; /* enough for a lookup in a few dozen tables */

enum { LARGE_RESULT = 32 << 10, HUGE_RESULT = 512 << 10 }; /* elements */

static const int64_t no_sizes[BEVEL_MAX_DIMS];
static const bevel_tensor no_tensor = {.shape = no_sizes, .strides = no_sizes};

/* ---- Outcomes ---- */

/* The first reason stays, so the kernel's comes before the guard's. */
typedef struct refusal {
    torch_error type;
    char quote[300], reason[600];
} refusal;

void request_refuse(request *r, const char *format, ...) {
    if (r->outcome != SERVED)
        return;
    r->outcome = REFUSED;
    va_list arguments;
    va_start(arguments, format);
    if (!r->refusal->reason[0])
        vsnprintf(r->refusal->reason, sizeof r->refusal->reason, format, arguments);
    va_end(arguments);
}

bool request_is_refused(const request *r) { return r->refusal->reason[0]; }

void request_quote(request *r, torch_error type, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    r->refusal->type = type;
    vsnprintf(r->refusal->quote, sizeof r->refusal->quote, format, arguments);
    va_end(arguments);
}

bool request_requires(request *r, bool condition, const char *reason) {
    if (!condition)
        request_refuse(r, "%s", reason);
    return r->outcome == SERVED;
}

void request_check(request *r, bevel_status status) {
    if (status == BEVEL_ERROR_VALUE || status == BEVEL_ERROR_INDEX ||
        status == BEVEL_ERROR_OVERFLOW)
        request_refuse(r, "%s", bevel_context_message(r->context));
    request_covers(r, status == BEVEL_OK);
}

/* ---- Arguments ---- */

typedef struct request_block {
    struct request_block *next;
    max_align_t memory[];
} request_block;

void *request_allocate(request *r, int64_t count, size_t size) {
    size_t bytes;
    if (!request_covers(r, !__builtin_mul_overflow(count, size, &bytes) && bytes < PTRDIFF_MAX / 2))
        return NULL;
    bytes = (bytes + alignof(max_align_t) - 1) & -alignof(max_align_t);
    if (bytes <= (size_t)(r->room_end - r->room)) {
        r->room += bytes;
        return r->room - bytes;
    }
    request_block *block = malloc(sizeof *block + bytes);
    if (!block) {
        r->outcome = DECLINED;
        return NULL;
    }
    block->next = r->blocks;
    r->blocks = block;
    return block->memory;
}

static bool outline(slot handle, bevel_tensor *tensor) {
    bool defined;
    int64_t ndim;
    int32_t dtype;
    *tensor = bevel_dense(NULL, (bevel_dtype){0}, 0, NULL);
    if (torch_api.is_defined(handle, &defined) || !defined || torch_api.get_dim(handle, &ndim) ||
        torch_api.get_dtype(handle, &dtype))
        return false;
    tensor->ndim = (int32_t)ndim;
    dtype_from_torch(dtype, &tensor->dtype);
    return !torch_api.get_sizes(handle, &tensor->shape) &&
           !torch_api.get_strides(handle, &tensor->strides) &&
           !torch_api.get_data(handle, &tensor->data);
}

static bool describe(slot handle, int ndim, bevel_tensor *tensor) {
    return torch_describe(handle, tensor) &&
           (ndim == ANY_DIMS ? tensor->ndim >= 1 && tensor->ndim < BEVEL_MAX_DIMS
                             : tensor->ndim == ndim);
}

const bevel_tensor *request_tensor(request *r, slot argument, int ndim) {
    bevel_tensor *tensor = request_allocate(r, 1, sizeof *tensor);
    return tensor && request_covers(r, describe(argument, ndim, tensor)) ? tensor : &no_tensor;
}

const bevel_tensor *request_outline(request *r, slot argument) {
    bevel_tensor *tensor = request_allocate(r, 1, sizeof *tensor);
    return tensor && request_covers(r, outline(argument, tensor)) ? tensor : &no_tensor;
}

slot request_defined(slot tensor) {
    bool defined = tensor != 0;
    if (defined)
        torch_api.is_defined(tensor, &defined);
    return defined ? tensor : 0;
}

slot request_present(slot optional) {
    return optional ? request_defined(*slot_inside(optional)) : 0;
}

const bevel_tensor *request_optional_tensor(request *r, slot argument, int ndim) {
    const slot tensor = request_present(argument);
    return tensor ? request_tensor(r, tensor, ndim) : NULL;
}

const bevel_tensor *request_prefix(request *r, const bevel_tensor *vector, int64_t count) {
    return vector ? request_folded(r, vector, 1, &count) : NULL;
}

const bevel_tensor *request_folded(request *r, const bevel_tensor *vector, int ndim,
                                   const int64_t *shape) {
    struct {
        bevel_tensor tensor;
        int64_t shape[3], strides[3];
    } *view = request_allocate(r, 1, sizeof *view);
    if (!view)
        return vector;
    view->tensor = bevel_dense(vector->data, vector->dtype, ndim, view->shape);
    view->tensor.strides = view->strides;
    for (int d = ndim - 1; d >= 0; d--) {
        view->shape[d] = shape[d];
        view->strides[d] = d == ndim - 1 ? vector->strides[0] : view->strides[d + 1] * shape[d + 1];
    }
    return &view->tensor;
}

const int64_t *request_integers(request *r, slot list, int64_t *count) {
    size_t size = 0;
    torch_api.list_size(list, &size);
    slot *items = request_allocate(r, (int64_t)size, sizeof *items);
    *count = items ? (int64_t)size : 0;
    for (int64_t i = 0; i < *count; i++)
        torch_api.list_item(list, i, &items[i]);
    return (const int64_t *)items;
}

const bevel_tensor *request_tensors(request *r, slot list, int ndim, int64_t *count) {
    const int64_t *handles = request_integers(r, list, count);
    bevel_tensor *tensors = request_allocate(r, *count, sizeof *tensors);
    for (int64_t i = 0; i < *count && r->outcome == SERVED; i++)
        request_covers(r, describe(handles[i], ndim, &tensors[i]));
    if (r->outcome != SERVED)
        *count = 0;
    return *count ? tensors : &no_tensor;
}

static bool covers_integers(request *r, const bevel_tensor *tensor) {
    return request_covers(r, (tensor->dtype.code == BEVEL_CODE_INT && tensor->dtype.bits > 0) ||
                                 has_dtype(tensor, BEVEL_UINT8));
}

/* One load, since another thread may be writing the tensor. */
static int64_t integer_at(const bevel_tensor *tensor, int64_t offset) {
    typedef int16_t any_int16 __attribute__((aligned(1)));
    typedef int32_t any_int32 __attribute__((aligned(1)));
    typedef int64_t any_int64 __attribute__((aligned(1)));
    const volatile void *data = tensor->data;
    if (tensor->dtype.bits == 64)
        return ((const volatile any_int64 *)data)[offset];
    if (tensor->dtype.bits == 32)
        return ((const volatile any_int32 *)data)[offset];
    if (tensor->dtype.bits == 16)
        return ((const volatile any_int16 *)data)[offset];
    const uint8_t byte = ((const volatile uint8_t *)data)[offset];
    return tensor->dtype.code == BEVEL_CODE_INT ? (int8_t)byte : byte;
}

int64_t request_element(request *r, const bevel_tensor *vector, int64_t index) {
    return covers_integers(r, vector) && request_covers(r, index >= 0 && index < vector->shape[0])
               ? integer_at(vector, index * vector->strides[0])
               : 0;
}

int64_t *request_elements(request *r, const bevel_tensor *tensor) {
    if (!covers_integers(r, tensor))
        return NULL;
    const int last = tensor->ndim - 1;
    const int64_t count = count_of(tensor), columns = last < 0 ? 1 : tensor->shape[last],
                  step = last < 0 ? 0 : tensor->strides[last];
    int64_t *elements = request_allocate(r, count + 1, sizeof *elements);
    for (int64_t at = 0; at < count && elements; at += columns) {
        int64_t start = 0;
        for (int64_t d = last - 1, row = at / columns; d >= 0; row /= tensor->shape[d--])
            start += row % tensor->shape[d] * tensor->strides[d];
        for (int64_t column = 0; column < columns; column++)
            elements[at + column] = integer_at(tensor, start + column * step);
    }
    return elements;
}

void *request_writable(request *r, slot argument) {
    void *data = NULL;
    return request_covers(r, !torch_api.get_writable_data(argument, &data)) ? data : NULL;
}

/* ---- Results ---- */

/* glibc (its bug 30723) cuts small pieces off both ends of an aligned block, and keeps them in a
 * cache if that has room, which the handles of owned arguments have just made. The block cannot
 * then be used again at its own size, so calls in a loop would grow the heap. This fills the cache
 * first. Doing so for pieces of every size takes microseconds, so a smaller result gets only a
 * handle's. */
static void fill_malloc_cache(bool every_size) {
    enum { PIECE_SIZES = 7, CACHED = 7 };
    const int count = every_size ? PIECE_SIZES * CACHED : CACHED;
    void *volatile pieces[PIECE_SIZES * CACHED];
    for (int i = 0; i < count; i++)
        pieces[i] = malloc(24 + 16 * (i / CACHED));
    for (int i = 0; i < count; i++)
        free(pieces[i]);
}

/* 0 after a failure. */
static slot new_tensor(request *r, int ndim, const int64_t *shape, bevel_dtype dtype) {
    double elements = 1;
    for (int d = 0; d < ndim; d++)
        elements *= (double)shape[d];
    if (elements >= LARGE_RESULT && r->tenure == OWNED)
        fill_malloc_cache(elements >= HUGE_RESULT);
    const slot handle = r->outcome == SERVED ? torch_new_tensor(ndim, shape, dtype, ndim - 1) : 0;
    request_covers(r, handle != 0);
    return handle;
}

/* Where C converts as torch does, which spares making a tensor. */
static bool convert_plainly(double value, const bevel_tensor *scalar) {
    if (!(value > INT32_MIN && value < INT32_MAX))
        return false;
    if (has_dtype(scalar, BEVEL_INT64))
        return memcpy(scalar->data, &(int64_t){(int64_t)value}, sizeof(int64_t));
    if (has_dtype(scalar, BEVEL_INT32))
        return memcpy(scalar->data, &(int32_t){(int32_t)value}, sizeof(int32_t));
    return has_dtype(scalar, BEVEL_FLOAT32) &&
           memcpy(scalar->data, &(float){(float)value}, sizeof(float));
}

const bevel_tensor *request_scalar(request *r, double value, bevel_dtype dtype) {
    struct {
        bevel_tensor tensor;
        int64_t bits;
    } *scalar = request_allocate(r, 1, sizeof *scalar);
    if (!scalar)
        return &no_tensor;
    scalar->tensor = bevel_dense(&scalar->bits, dtype, 0, no_sizes);
    if (convert_plainly(value, &scalar->tensor))
        return &scalar->tensor;
    const slot handle = new_tensor(r, 0, no_sizes, dtype);
    if (!handle)
        return &no_tensor;
    const void *data = request_writable(r, handle);
    if (request_covers(r, !torch_api.fill(handle, value)))
        memcpy(&scalar->bits, data, dtype.bits / 8);
    torch_api.delete_tensor(handle);
    return &scalar->tensor;
}

static bool keep_result(const char *kind, slot *result, slot handle) {
    if (*kind == '[')
        return (*result || !torch_api.new_list(1, result)) && !torch_api.append(*result, handle);
    if (*kind == '?') {
        slot *inside;
        if (torch_api.new_optional(&inside))
            return false;
        *result = (uintptr_t)inside;
        result = inside;
    }
    *result = handle;
    return true;
}

const bevel_tensor *request_output(request *r, int index, int ndim, const int64_t *shape,
                                   bevel_dtype dtype) {
    const char *kind = r->op->results;
    for (int i = 0; i < index; i++)
        kind = next_kind(kind);
    const slot handle = new_tensor(r, ndim, shape, dtype);
    if (handle && !request_covers(r, keep_result(kind, &r->results[index], handle)))
        torch_api.delete_tensor(handle);
    bevel_tensor *out = request_allocate(r, 1, sizeof *out);
    if (!out)
        return &no_tensor;
    *out = bevel_dense(NULL, dtype, ndim, NULL);
    if (!request_covers(r, !torch_api.get_sizes(handle, &out->shape) &&
                               !torch_api.get_strides(handle, &out->strides) &&
                               !torch_api.get_data(handle, &out->data)))
        return &no_tensor;
    if (count_of(out) >= LARGE_RESULT)
        advise_huge_pages(out);
    return out;
}

/* ---- Serving ---- */

// NOLINTNEXTLINE(misc-no-recursion): as deep as `kind`
static bool has_memory(const char *kind, slot value) {
    if (!value || *kind == 'n')
        return true;
    if (*kind == '?')
        return has_memory(kind + 1, *slot_inside(value));
    bevel_tensor tensor;
    if (*kind == 'T')
        return !outline(value, &tensor) || torch_storage_holds(value, &tensor);
    size_t size = 0;
    slot item;
    torch_api.list_size(value, &size);
    for (size_t i = 0; i < size && !torch_api.list_item(value, i, &item); i++)
        if (!has_memory(kind + 1, item))
            return false;
    return true;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as `kind`
void request_release(const char *kind, slot value, tensor_tenure tenure) {
    if (!value)
        return;
    if (*kind == 'T' && tenure == OWNED) {
        torch_api.delete_tensor(value);
    } else if (*kind == '?') {
        request_release(kind + 1, *slot_inside(value), tenure);
        torch_api.delete_optional(slot_inside(value));
    } else if (*kind == '[') {
        size_t size = 0;
        slot item;
        if (kind[1] == 'T' && tenure == OWNED)
            torch_api.list_size(value, &size);
        for (size_t i = 0; i < size && !torch_api.list_item(value, i, &item); i++)
            torch_api.delete_tensor(item);
        torch_api.delete_list(value);
    }
}

void request_release_all(const char *kinds, const slot *values, tensor_tenure tenure) {
    for (; *kinds; kinds = next_kind(kinds), values++)
        if (*kinds != 'n' && (*kinds != 'T' || tenure == OWNED))
            request_release(kinds, *values, tenure);
}

/* Puts handles of our own in the place of lent ones, or 0 for want of memory. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as `kind`
static bool retain(const char *kind, slot *value) {
    if (!*value || *kind == 'n')
        return true;
    if (*kind == '?')
        return retain(kind + 1, (slot *)slot_inside(*value));
    if (*kind == 'T') {
        const slot lent = *value;
        *value = 0;
        return !torch_api.share_tensor(lent, value);
    }
    bool is_retained = true;
    size_t size = 0;
    slot item;
    torch_api.list_size(*value, &size);
    for (size_t i = 0; i < size && !torch_api.list_item(*value, i, &item); i++) {
        is_retained &= retain(kind + 1, &item);
        torch_api.set_item(*value, i, item);
    }
    return is_retained;
}

static void retain_all(const char *kinds, slot *values) {
    bool is_retained = true;
    slot *value = values;
    for (const char *kind = kinds; *kind; kind = next_kind(kind))
        is_retained &= retain(kind, value++);
    if (is_retained)
        return;
    request_release_all(kinds, values, OWNED);
    torch_throw(OUT_OF_MEMORY_ERROR, "there is no memory for a call's arguments");
}

static void run(request *r, void (*function)(request *, const slot *), const slot *arguments) {
    alignas(max_align_t) char room[STACK_ROOM];
    r->room = room;
    r->room_end = room + sizeof room;
    function(r, arguments);
    r->room = r->room_end = NULL;
    for (request_block *block = r->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
}

/* It has been through Python, which added its type and a traceback. */
static void throw_stock_error(void) {
    const char *described = torch_api.last_error();
    const torch_error type = torch_error_in(&described);
    char text[2000];
    snprintf(text, sizeof text, "%s", described);
    char *traceback = strstr(text, "\n\nAt:\n");
    if (traceback)
        *traceback = '\0';
    torch_throw(type, text);
}

/* torch pairs a call's results with their types in reverse order. So the operator that stands for
 * the stock kernel gives all its tensors as optional ones. */
static void fall_back(const served_operator *op, slot *stack) {
    char name[100];
    snprintf(name, sizeof name, "bevel::stock_%s", op->name);
    if (torch_api.call(name, "", stack, TORCH_ABI_VERSION))
        throw_stock_error();
    for (const char *kind = op->results; *kind; kind = next_kind(kind), stack++) {
        if (*kind != 'T')
            continue;
        const slot *inside = slot_inside(*stack);
        if (!inside)
            torch_throw(RUNTIME_ERROR, "the stock kernel gave None in place of a tensor");
        *stack = *inside;
        torch_api.delete_optional(inside);
    }
}

static void refuse_or_fall_back(served_operator *op, slot *stack, refusal *why) {
    why->type = RUNTIME_ERROR;
    why->quote[0] = '\0';
    request guarded = {.op = op, .refusal = why};
    int index = 0;
    for (const char *kind = op->arguments; *kind; kind = next_kind(kind), index++)
        if (!has_memory(kind, stack[index]))
            request_refuse(&guarded, "argument %d has no storage for its elements", index);
    if (guarded.outcome == SERVED)
        run(&guarded, op->guard, stack);
    if (!why->reason[0]) {
        atomic_fetch_add_explicit(&op->fell_back, 1, memory_order_relaxed);
        fall_back(op, stack);
        return;
    }
    char text[sizeof *why + 100];
    if (why->quote[0])
        snprintf(text, sizeof text, "%s (Bevel: %s)", why->quote, why->reason);
    else
        snprintf(text, sizeof text, "%s: %s", op->name, why->reason);
    request_release_all(op->arguments, stack, OWNED);
    torch_throw(why->type, text);
}

static atomic_bool is_on;

void request_switch(bool on) { is_on = on; }

static bool serve(served_operator *op, slot *stack, tensor_tenure tenure, bool counts,
                  refusal *why) {
    why->reason[0] = '\0';
    request r; /* an initializer would become `rep stos`, which is slow to start */
    r.op = op;
    r.context = torch_kernel_context();
    r.tenure = tenure;
    r.outcome = SERVED;
    r.refusal = why;
    r.blocks = NULL;
    memset(r.results, 0, sizeof r.results);
    if (request_covers(&r, r.context != NULL))
        run(&r, op->kernel, stack);
    if (r.outcome != SERVED) {
        request_release_all(op->results, r.results, OWNED);
        return false;
    }
    request_release_all(op->arguments, stack, tenure);
    const slot *result = r.results;
    for (const char *kinds = op->results; *kinds; kinds = next_kind(kinds))
        *stack++ = *result++;
    atomic_fetch_add_explicit(&op->served, counts, memory_order_relaxed);
    return true;
}

bool request_try(served_operator *op, slot *stack, bool counts) {
    refusal why;
    return is_on && serve(op, stack, OWNED, counts, &why);
}

void request_serve(served_operator *op, slot *stack, tensor_tenure tenure) {
    refusal why;
    const bool was_on = is_on;
    if (was_on && serve(op, stack, tenure, true, &why))
        return;
    if (tenure == LENT)
        retain_all(op->arguments, stack);
    if (was_on)
        refuse_or_fall_back(op, stack, &why);
    else
        fall_back(op, stack);
}

void *request_register(const served_operator *op, const char *space, bool is_boxed) {
    void *library;
    if (torch_api.open_library(space, "CPU", "bevel._native", 0, &library))
        return NULL;
    if (is_boxed)
        boxed_add_kernel(library, op);
    if (is_boxed || !torch_api.add_kernel(library, op->name, op->entry, TORCH_ABI_VERSION))
        return library;
    request_unregister(library);
    return NULL;
}

void request_unregister(void *registration) { torch_api.close_library(registration); }
