/* The functions of torch's stable C interface that kernels use: torch/csrc/stable/c/shim.h and the
 * header that it includes. They are found by name, so that no build is tied to one torch. */
#ifndef BEVEL_TORCH_ABI_H
#define BEVEL_TORCH_ABI_H

#include "bevel/core.h"

/* 2.13, the first with all of these. */
#define TORCH_ABI_VERSION (UINT64_C(2) << 56 | UINT64_C(13) << 48)

/* Handles of tensors and lists are passed as the 64 bits that hold them in a call's stack. Those
 * that return int32_t give 0 for success. */
typedef struct torch_abi {
    int32_t (*open_library)(const char *space, const char *key, const char *file, uint32_t line,
                            void **library);
    int32_t (*add_kernel)(void *library, const char *name,
                          void (*kernel)(uint64_t *, uint64_t, uint64_t), uint64_t version);
    int32_t (*close_library)(void *library);
    /* Takes over the arguments, also if it fails. */
    int32_t (*call)(const char *name, const char *overload, uint64_t *stack, uint64_t version);
    const char *(*last_error)(void);
    /* Throws a C++ exception unless `condition` holds. */
    void (*check)(bool condition, const char *function, const char *file, uint32_t line,
                  const char *message);

    int32_t (*is_defined)(uint64_t tensor, bool *defined);
    int32_t (*get_dim)(uint64_t tensor, int64_t *ndim);
    int32_t (*get_sizes)(uint64_t tensor, const int64_t **sizes);
    int32_t (*get_strides)(uint64_t tensor, const int64_t **strides);
    int32_t (*get_dtype)(uint64_t tensor, int32_t *dtype);
    int32_t (*get_device_type)(uint64_t tensor, int32_t *type);
    int32_t (*get_storage_size)(uint64_t tensor, int64_t *bytes);
    int32_t (*get_storage_offset)(uint64_t tensor, int64_t *elements);
    int32_t (*get_data)(uint64_t tensor, void **data);
    int32_t (*get_writable_data)(uint64_t tensor, void **data);
    int32_t (*empty)(int64_t ndim, const int64_t *sizes, const int64_t *strides, int32_t dtype,
                     int32_t device_type, int32_t device_index, uint64_t *tensor);
    int32_t (*fill)(uint64_t tensor, double value);
    int32_t (*share_tensor)(uint64_t tensor, uint64_t *another);
    int32_t (*delete_tensor)(uint64_t tensor);
    int32_t cpu; /* the device type */
    /* NULL before 2.14. They give new references, and need the GIL. */
    int32_t (*from_python)(void *object, uint64_t *tensor);
    int32_t (*to_python)(uint64_t tensor, void *type, void **object);

    int32_t (*new_list)(size_t room, uint64_t *list);
    int32_t (*list_size)(uint64_t list, size_t *size);
    int32_t (*list_item)(uint64_t list, size_t index, uint64_t *item);
    int32_t (*set_item)(uint64_t list, size_t index, uint64_t item);
    int32_t (*append)(uint64_t list, uint64_t item);
    int32_t (*delete_list)(uint64_t list); /* but not its items */
    int32_t (*new_optional)(uint64_t **inside);
    int32_t (*delete_optional)(const uint64_t *inside);
} torch_abi;

extern torch_abi torch_api;

/* False if torch is not loaded, or lacks a function. Needs the GIL. */
bool torch_abi_load(void);
typedef enum torch_error {
    RUNTIME_ERROR,
    INDEX_ERROR,
    VALUE_ERROR,
    TYPE_ERROR,
    NOT_IMPLEMENTED_ERROR,
    OUT_OF_MEMORY_ERROR,
} torch_error;

/* The type of an error that Python has described as "IndexError: ...". Skips that prefix. */
torch_error torch_error_in(const char **text);

/* Throws the C++ exception that Python sees as that type. It unwinds through the caller's frames,
 * which must hold nothing by now. */
_Noreturn void torch_throw(torch_error type, const char *message);

/* False for a type that Bevel lacks. */
bool dtype_from_torch(int32_t number, bevel_dtype *dtype);

/* Whether a storage of `bytes` holds all of `view`, which has strides and starts at its element
 * `first`. A zero tensor has no memory and FSDP frees a parameter's, and a slice of either lies at
 * an offset from NULL. */
bool view_fits(const bevel_tensor *view, int64_t bytes, int64_t first);
/* The same, for the tensor that `view` describes. */
bool torch_storage_holds(uint64_t tensor, const bevel_tensor *view);

/* Views a tensor on the CPU, with torch's own sizes and strides. False for one that is undefined or
 * elsewhere, that has a type which Bevel lacks, or whose storage does not hold it. */
bool torch_describe(uint64_t tensor, bevel_tensor *view);

/* The axis at `place` in memory, where `fastest` comes last and the others keep their order. */
static inline int axis_in_memory(int place, int ndim, int fastest) {
    return place < fastest ? place : place == ndim - 1 ? fastest : place + 1;
}

/* A tensor on the CPU without gaps, in that order, or 0 after a failure. */
uint64_t torch_new_tensor(int ndim, const int64_t *shape, bevel_dtype dtype, int fastest);

#endif
