/* The parts of DLPack's binary interface that a consumer reads. A test holds them against the
 * dlpack.h that torch ships. */
#ifndef BEVEL_DLPACK_ABI_H
#define BEVEL_DLPACK_ABI_H

#include "bevel/core.h"

#define DLPACK_CAPSULE "dltensor_versioned"
#define DLPACK_EXCHANGE_CAPSULE "dlpack_exchange_api"

enum { DLPACK_MAJOR = 1, DLPACK_READ_ONLY = 1, DLPACK_CUDA_HOST = 3, DLPACK_ROCM_HOST = 11 };

typedef struct dlpack_versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    bevel_tensor tensor;
} dlpack_versioned;

typedef struct dlpack_exchange {
    uint32_t major, minor;
    const struct dlpack_exchange *older;
    int (*allocate)(bevel_tensor *like, dlpack_versioned **out, void *user,
                    void (*set_error)(void *user, const char *kind, const char *message));
    int (*export_object)(void *object, dlpack_versioned **out);
    void (*import_object)(void), (*view_object)(void);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dlpack_exchange;

#endif
