#include "extension.h"

#include <stdio.h>
#include <string.h>

#include "boxed.h"
#include "host.h"
#include "torch_abi.h"

_Static_assert(sizeof(void *) == sizeof(uint64_t), "handles are passed as 64-bit integers");

torch_abi torch_api;

static const struct {
    void *field;
    const char *symbol;
} functions[] = {
    {&torch_api.open_library, "aoti_torch_library_init_impl"},
    {&torch_api.add_kernel, "torch_library_impl"},
    {&torch_api.close_library, "aoti_torch_delete_library_object"},
    {&torch_api.call, "torch_call_dispatcher"},
    {&torch_api.last_error, "torch_exception_get_what_without_backtrace"},
    {&torch_api.check, "aoti_torch_check"},
    {&torch_api.is_defined, "aoti_torch_is_defined"},
    {&torch_api.get_dim, "aoti_torch_get_dim"},
    {&torch_api.get_sizes, "aoti_torch_get_sizes"},
    {&torch_api.get_strides, "aoti_torch_get_strides"},
    {&torch_api.get_dtype, "aoti_torch_get_dtype"},
    {&torch_api.get_device_type, "aoti_torch_get_device_type"},
    {&torch_api.get_storage_size, "aoti_torch_get_storage_size"},
    {&torch_api.get_storage_offset, "aoti_torch_get_storage_offset"},
    {&torch_api.get_data, "torch_get_const_data_ptr"},
    {&torch_api.get_writable_data, "torch_get_mutable_data_ptr"},
    {&torch_api.empty, "aoti_torch_empty_strided"},
    {&torch_api.fill, "aoti_torch_aten_fill__Scalar"},
    {&torch_api.share_tensor, "aoti_torch_new_tensor_handle"},
    {&torch_api.delete_tensor, "aoti_torch_delete_tensor_object"},
    {&torch_api.new_list, "torch_new_list_reserve_size"},
    {&torch_api.list_size, "torch_list_size"},
    {&torch_api.list_item, "torch_list_get_item"},
    {&torch_api.set_item, "torch_list_set_item"},
    {&torch_api.append, "torch_list_push_back"},
    {&torch_api.delete_list, "torch_delete_list"},
    {&torch_api.new_optional, "torch_new_stable_ivalue"},
    {&torch_api.delete_optional, "torch_delete_stable_ivalue"},
};

static struct {
    const char *name;
    bevel_dtype dtype;
    int32_t number;
} dtypes[] = {{.name = "int32"},    {.name = "int64"},   {.name = "float32"}, {.name = "uint8"},
              {.name = "bfloat16"}, {.name = "float16"}, {.name = "float64"}, {.name = "int8"},
              {.name = "int16"},    {.name = "bool"}};
enum { DTYPE_COUNT = sizeof dtypes / sizeof dtypes[0] };

static bool load_dtype(void *library, int i) {
    char symbol[40];
    int32_t (*number)(void);
    snprintf(symbol, sizeof symbol, "aoti_torch_dtype_%s", dtypes[i].name);
    PyObject *name = PyUnicode_FromString(dtypes[i].name);
    const bool known =
        name && parse_dtype(name, &dtypes[i].dtype) && torch_find(library, symbol, &number);
    Py_XDECREF(name);
    dtypes[i].number = known ? number() : -1;
    return known;
}

static void *torch_library;

bool torch_abi_load(void) {
    static bool loaded;
    if (torch_library || !(torch_library = loaded_torch()))
        return loaded;
    loaded = true;
    for (size_t i = 0; i < sizeof functions / sizeof functions[0] && loaded; i++)
        loaded = torch_find(torch_library, functions[i].symbol, functions[i].field);
    int32_t (*cpu)(void);
    if ((loaded = loaded && torch_find(torch_library, "aoti_torch_device_type_cpu", &cpu)))
        torch_api.cpu = cpu();
    for (int i = 0; i < DTYPE_COUNT && loaded; i++)
        loaded = load_dtype(torch_library, i);
    torch_find(torch_library, "torch_tensor_from_pyobject", &torch_api.from_python);
    torch_find(torch_library, "torch_tensor_to_pyobject", &torch_api.to_python);
    if (loaded)
        boxed_load(torch_library);
    return loaded;
}

static const char *const error_names[] = {"RuntimeError",        "IndexError",
                                          "ValueError",          "TypeError",
                                          "NotImplementedError", "OutOfMemoryError"};

torch_error torch_error_in(const char **text) {
    for (torch_error type = RUNTIME_ERROR; type <= OUT_OF_MEMORY_ERROR; type++) {
        const size_t length = strlen(error_names[type]);
        if (strncmp(*text, error_names[type], length) == 0 && (*text)[length] == ':') {
            *text += length + strspn(*text + length, ": ");
            return type;
        }
    }
    return RUNTIME_ERROR;
}

/* std::exception's destructor is the first in its vtable. */
static void destroy_exception(void *exception) { (**(void (***)(void *))exception)(exception); }

#define STRING_MEMBER "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"

/* The C interface throws only c10::Error, which is a RuntimeError. Its subclasses add no members,
 * so this is `throw c10::IndexError(message)` in the Itanium C++ ABI. */
static void throw_subclass(const char *name, const char *message) {
    enum { ERROR_BYTES = 1024, STRING_WORDS = 4 }; /* the first is several times enough */
    void *(*allocate)(size_t), (*throw)(void *exception, void *type, void (*destroy)(void *));
    void (*make_string)(void *string, const char *text, const void *allocator);
    void (*destroy_string)(void *string);
    void (*make_error)(void *error, void *string, void *backtrace, const void *caller);
    void *type, *string[STRING_WORDS], *no_backtrace[2] = {0};
    char type_symbol[60];
    snprintf(type_symbol, sizeof type_symbol, "_ZTIN3c10%zu%sE", strlen(name), name);
    if (!torch_find(torch_library, type_symbol, &type) ||
        !torch_find(torch_library, "__cxa_allocate_exception", &allocate) ||
        !torch_find(torch_library, "__cxa_throw", &throw) ||
        !torch_find(torch_library, STRING_MEMBER "C1EPKcRKS3_", &make_string) ||
        !torch_find(torch_library, STRING_MEMBER "D1Ev", &destroy_string) ||
        !torch_find(
            torch_library,
            "_ZN3c105ErrorC1ENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESt10shared_"
            "ptrIKNS_9LazyValueIS6_EEEPKv",
            &make_error))
        return;
    void *error = allocate(ERROR_BYTES);
    make_string(string, message, "");
    make_error(error, string, no_backtrace, NULL);
    destroy_string(string);
    throw(error, type, destroy_exception);
}

void torch_throw(torch_error type, const char *message) {
    if (type != RUNTIME_ERROR)
        throw_subclass(error_names[type], message);
    torch_api.check(false, __func__, "bevel._native", 0, message);
    __builtin_unreachable();
}

bool dtype_from_torch(int32_t number, bevel_dtype *dtype) {
    for (int i = 0; i < DTYPE_COUNT; i++)
        if (dtypes[i].number == number) {
            *dtype = dtypes[i].dtype;
            return true;
        }
    return false;
}

static bool dtype_to_torch(bevel_dtype dtype, int32_t *number) {
    for (int i = 0; i < DTYPE_COUNT; i++)
        if (dtypes[i].dtype.code == dtype.code && dtypes[i].dtype.bits == dtype.bits) {
            *number = dtypes[i].number;
            return true;
        }
    return false;
}

bool view_fits(const bevel_tensor *view, int64_t bytes, int64_t first) {
    int64_t last = first;
    for (int d = 0; d < view->ndim; d++) {
        if (view->shape[d] == 0)
            return true;
        last += (view->shape[d] - 1) * view->strides[d];
    }
    const int64_t size = view->dtype.bits / 8;
    return (last + 1) * size <= bytes && (uintptr_t)view->data != (uintptr_t)(first * size);
}

bool torch_storage_holds(uint64_t tensor, const bevel_tensor *view) {
    int64_t bytes, first;
    return torch_api.get_storage_size(tensor, &bytes) == 0 &&
           torch_api.get_storage_offset(tensor, &first) == 0 && view_fits(view, bytes, first);
}

bool torch_describe(uint64_t tensor, bevel_tensor *view) {
    bool defined;
    int64_t ndim;
    int32_t dtype, device;
    *view = bevel_dense(NULL, BEVEL_UINT8, 0, NULL);
    if (torch_api.is_defined(tensor, &defined) || !defined ||
        torch_api.get_device_type(tensor, &device) || device != torch_api.cpu ||
        torch_api.get_dim(tensor, &ndim))
        return false;
    view->ndim = (int32_t)ndim;
    return !torch_api.get_sizes(tensor, &view->shape) &&
           !torch_api.get_strides(tensor, &view->strides) &&
           !torch_api.get_data(tensor, &view->data) && !torch_api.get_dtype(tensor, &dtype) &&
           dtype_from_torch(dtype, &view->dtype) && torch_storage_holds(tensor, view);
}

uint64_t torch_new_tensor(int ndim, const int64_t *shape, bevel_dtype dtype, int fastest) {
    int64_t strides[BEVEL_MAX_DIMS], stride = 1;
    int32_t number;
    uint64_t handle;
    if (ndim > BEVEL_MAX_DIMS || !dtype_to_torch(dtype, &number))
        return 0;
    for (int place = ndim - 1; place >= 0; place--) {
        const int d = axis_in_memory(place, ndim, fastest);
        strides[d] = stride;
        if (__builtin_mul_overflow(stride, shape[d] ? shape[d] : 1, &stride))
            return 0;
    }
    return torch_api.empty(ndim, shape, strides, number, torch_api.cpu, -1, &handle) ? 0 : handle;
}
