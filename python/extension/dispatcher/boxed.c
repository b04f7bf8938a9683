#include "request.h"

#include "host.h"

/* ---- torch's classes ---- */

/* The first and the last version that have these layouts. */
enum { OLDEST_TORCH = 2 << 8 | 14, NEWEST_TORCH = 2 << 8 | 14 };

/* c10::IValue, from ATen/core/ivalue.h. The payload of a tensor is an at::Tensor, and a handle of
 * the C interface is the address of one. So the address of this is a handle too. */
typedef struct ivalue {
    union {
        slot bits;
        bool flag;
        const struct list_impl *list;
    };
    enum {
        TAG_NONE = 0,
        TAG_TENSOR = 1,
        TAG_DOUBLE = 3,
        TAG_INT = 5,
        TAG_BOOL = 10,
        TAG_LIST = 14
    } tag;
} ivalue;

typedef struct ivalue_vector {
    ivalue *begin, *end, *limit;
} ivalue_vector;

/* c10::detail::ListImpl, from ATen/core/List.h. */
typedef struct list_impl {
    void *vtable;
    uint64_t references;
    ivalue_vector items;
} list_impl;

/* c10::KernelFunction, from ATen/core/boxing/KernelFunction.h. Its other members may be zeros. */
typedef struct kernel_function {
    void *functor;
    void (*boxed)(void *functor, const void *handle, uint64_t keys, ivalue_vector *stack);
    void *others[14];
} kernel_function;

/* std::optional<CppSignature>, which is passed in registers. */
typedef struct signature_or_none {
    void *type;
    bool is_present;
} signature_or_none;

static struct {
    uint64_t (*version)(void);
    int32_t (*new_undefined)(slot *tensor);
    int32_t (*assign)(slot from, slot to);
    int32_t (*new_ivalue)(int64_t number, ivalue **made);
    int32_t (*delete_ivalue)(ivalue *made);
    /* The constructor and the destructor of torch::CppFunction, and torch::Library::_impl. */
    void (*make_function)(void *function, kernel_function *kernel, signature_or_none signature,
                          void **schema);
    void (*destroy_function)(void *function);
    void *(*add_function)(void *library, const char *name, void *function, int only_verifies);
    slot undefined; /* a handle, once all the others are there */
} torch;

void boxed_load(void *library) {
    if (torch_find(library, "aoti_torch_abi_version", &torch.version) &&
        torch.version() >> 48 >= OLDEST_TORCH && torch.version() >> 48 <= NEWEST_TORCH &&
        torch_find(library, "aoti_torch_new_uninitialized_tensor", &torch.new_undefined) &&
        torch_find(library, "aoti_torch_assign_tensors", &torch.assign) &&
        torch_find(library, "aoti_torch_int64_to_ivalue", &torch.new_ivalue) &&
        torch_find(library, "aoti_torch_delete_c10_value_object", &torch.delete_ivalue) &&
        torch_find(library,
                   "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12Cpp"
                   "SignatureEESt10unique_ptrINS1_14FunctionSchemaESt14default_deleteIS8_EE",
                   &torch.make_function) &&
        torch_find(library, "_ZN5torch11CppFunctionD1Ev", &torch.destroy_function) &&
        torch_find(library, "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE",
                   &torch.add_function))
        torch.new_undefined(&torch.undefined);
}

/* Results take the places of the arguments, and only C++ could make a list of them. */
bool boxed_is_possible(const served_operator *op) {
    return torch.undefined && !strchr(op->results, '[') &&
           count_kinds(op->results) <= count_kinds(op->arguments) &&
           count_kinds(op->arguments) <= MOST_REQUEST_ARGUMENTS;
}

void boxed_add_kernel(void *library, const served_operator *op) {
    max_align_t function[32]; /* several times enough */
    kernel_function kernel = {.boxed = op->boxed_entry};
    void *no_schema = NULL;
    torch.make_function(function, &kernel, (signature_or_none){0}, &no_schema);
    torch.add_function(library, op->name, function, false);
    torch.destroy_function(function);
}

/* ---- A call ---- */

/* After a failure too, *value is to be released. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as `kind`
static bool lend(const char *kind, const ivalue *given, slot *value) {
    *value = 0;
    if (*kind == 'T') {
        *value = (uintptr_t)given;
        return given->tag == TAG_TENSOR;
    }
    if (*kind == 'n') {
        *value = given->tag == TAG_BOOL ? given->flag : given->bits;
        return given->tag == TAG_INT || given->tag == TAG_DOUBLE || given->tag == TAG_BOOL;
    }
    if (*kind == '?') {
        slot *inside;
        if (given->tag == TAG_NONE || torch_api.new_optional(&inside))
            return given->tag == TAG_NONE;
        *value = (uintptr_t)inside;
        return lend(kind + 1, given, inside);
    }
    if (given->tag != TAG_LIST)
        return false;
    const ivalue_vector items = given->list->items;
    bool is_lent = !torch_api.new_list(items.end - items.begin, value);
    for (const ivalue *at = items.begin; at < items.end && is_lent; at++) {
        slot item; /* no operator has a list of lists or of optionals */
        is_lent = lend(kind + 1, at, &item) && !torch_api.append(*value, item);
    }
    return is_lent;
}

/* Leaves nothing in it that needs destroying. */
static void clear(ivalue *value) {
    ivalue *owner;
    if (value->tag == TAG_TENSOR) {
        torch.assign(torch.undefined, (uintptr_t)value);
    } else if (value->tag == TAG_LIST && !torch.new_ivalue(0, &owner)) {
        *owner = *value;
        torch.delete_ivalue(owner);
    }
}

/* Takes over a result, which is a tensor or an optional one. */
static void store(const char *kind, slot result, ivalue *place) {
    *place = (ivalue){.tag = TAG_NONE};
    if (!result)
        return;
    slot *tensor = (slot *)slot_inside(*kind == '?' ? *slot_inside(result) : result);
    *place = (ivalue){.bits = *tensor, .tag = TAG_TENSOR};
    *tensor = *slot_inside(torch.undefined); /* which makes that a move */
    request_release(kind, result, OWNED);
}

void boxed_serve(served_operator *op, ivalue_vector *stack) {
    const int count = count_kinds(op->arguments);
    ivalue *const first = stack->end - count;
    slot values[MOST_REQUEST_ARGUMENTS];
    const char *kind = op->arguments;
    bool is_lent = true;
    for (int i = 0; i < count; i++, kind = next_kind(kind))
        is_lent &= lend(kind, &first[i], &values[i]);
    if (!is_lent) {
        request_release_all(op->arguments, values, LENT);
        torch_throw(RUNTIME_ERROR, "an argument is symbolic, or there is no memory to read it");
    }
    request_serve(op, values, LENT);
    for (int i = 0; i < count; i++)
        clear(&first[i]);
    stack->end = first;
    const slot *result = values;
    for (kind = op->results; *kind; kind = next_kind(kind))
        store(kind, *result++, stack->end++);
}
