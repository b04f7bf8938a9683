/* CUDA's driver API and HIP's are one design under two names, so they share a driver. cuda.c and
 * hip.c hold what differs. */
#ifndef BEVEL_GPU_CUDA_HIP_H
#define BEVEL_GPU_CUDA_HIP_H

#include "gpu/drivers/cuda_hip_api.h"
#include "gpu/drivers/library.h"

// NOLINTBEGIN(bugprone-macro-parentheses): these paste declarations
#define BV_AS_POINTER(field, cuda, hip, parameters) int(*field) parameters;
#define BV_AS_NAME(field, cuda, hip, parameters) const char *field;
#define BV_AS_NUMBER(field, cuda, cuda_value, hip, hip_value) int field;
#define BV_AS_OWN_POINTER(name, result, parameters) static result(*name) parameters;
// NOLINTEND(bugprone-macro-parentheses)
#define BV_AS_OWN_SYMBOL(name, result, parameters) {#name, &(name)},

enum { BV_MOST_OPTIONS = 3 };

/* A device's is its `handle`. */
typedef struct bv_compiler {
    struct {
        BV_COMPILER_FUNCTIONS(BV_AS_POINTER)
    } call;
    const char *(*words)(int code);
} bv_compiler;

typedef struct bv_vendor {
    struct {
        BV_DRIVER_FUNCTIONS(BV_AS_POINTER)
    } call;
    struct {
        BV_DRIVER_FUNCTIONS(BV_AS_NAME) BV_COMPILER_FUNCTIONS(BV_AS_NAME)
    } name;
    struct {
        BV_DRIVER_CONSTANTS(BV_AS_NUMBER)
    } number;
    int64_t most_grid_threads;
    const char *(*words)(int code);
    /* Makes the device the thread's current one, and puts back what was. */
    bv_outcome (*enter)(const bv_gpu *gpu, int *previous);
    bv_outcome (*leave)(int previous);
    /* Sets the compiler, which stays NULL if none serves the device, its target and its limits. */
    bv_outcome (*choose_compiler)(bv_gpu *gpu, int compute_capability);
    const char *options[BV_MOST_OPTIONS]; /* but for the target */
} bv_vendor;

extern bv_vendor bv_cuda, bv_hip;

bv_outcome bv_vendor_outcome(const bv_vendor *vendor, const char *call, int code);
bv_outcome bv_compiler_outcome(const bv_compiler *compiler, const char *call, int code);

/* Once both libraries are loaded. */
int bv_vendor_count(const bv_vendor *vendor, char reason[BV_REASON_SIZE]);

int bv_cuda_start(char reason[BV_REASON_SIZE]);
bv_outcome bv_cuda_open(bv_gpu *gpu);
bv_outcome bv_cuda_reserve_local(const bv_function *function);
int bv_hip_start(char reason[BV_REASON_SIZE]);

#endif
