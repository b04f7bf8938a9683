/* What is HIP's own. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu/drivers/cuda_hip.h"
#include "os/process.h"

#define AS_SYMBOL(field, cuda, hip, parameters) {#hip, &bv_hip.call.field},
#define AS_COMPILER_SYMBOL(field, cuda, hip, parameters) {#hip, &hiprtc.call.field},
#define AS_NAME(field, cuda, hip, parameters) .field = #hip,
#define AS_NUMBER(field, cuda, cuda_value, hip, hip_value) .field = (hip_value),

BV_HIP_FUNCTIONS(BV_AS_OWN_POINTER)
BV_HIPRTC_FUNCTIONS(BV_AS_OWN_POINTER)

static bv_compiler hiprtc;

#define CALL(name, ...) bv_vendor_outcome(&bv_hip, #name, name(__VA_ARGS__))

/* HIP also keeps a thread's last error, where torch would take ours for its own. */
static const char *words(int code) {
    hipGetLastError();
    return hipGetErrorString(code);
}

static bv_outcome enter(const bv_gpu *gpu, int *previous) {
    BV_PASS_ON(CALL(hipGetDevice, previous));
    return CALL(hipSetDevice, gpu->device.id);
}

static bv_outcome leave(int previous) { return CALL(hipSetDevice, previous); }

/* Without a target hipRTC asks the runtime, which it looks for under a name that only developers'
 * packages install. */
static bv_outcome choose_compiler(bv_gpu *gpu, int compute_capability) {
    _Alignas(16) char properties[BV_HIP_PROPERTIES_ROOM] = {0};
    BV_PASS_ON(CALL(hipGetDeviceProperties, properties, gpu->device.id));
    const char *architecture = properties + BV_HIP_ARCHITECTURE_AT;
    if (strncmp(architecture, "gfx", 3) == 0)
        snprintf(gpu->target, sizeof gpu->target, "--gpu-architecture=%.64s", architecture);
    gpu->handle = &hiprtc;
    gpu->most_local_bytes = gpu->info.local_bytes;
    gpu->most_parameter_bytes = 4096;
    return BV_DONE;
}

bv_vendor bv_hip = {.name = {BV_DRIVER_FUNCTIONS(AS_NAME) BV_COMPILER_FUNCTIONS(AS_NAME)},
                    .number = {BV_DRIVER_CONSTANTS(AS_NUMBER)},
                    .most_grid_threads = UINT32_MAX,
                    .words = words,
                    .enter = enter,
                    .leave = leave,
                    .choose_compiler = choose_compiler,
                    .options = {"-O3", "-std=c++17", "-ffp-contract=off"}};

int bv_hip_start(char reason[BV_REASON_SIZE]) {
    const bv_symbol driver[] = {BV_DRIVER_FUNCTIONS(AS_SYMBOL) BV_HIP_FUNCTIONS(BV_AS_OWN_SYMBOL)};
    const bv_symbol compiler[] = {BV_COMPILER_FUNCTIONS(AS_COMPILER_SYMBOL)
                                      BV_HIPRTC_FUNCTIONS(BV_AS_OWN_SYMBOL)};
    /* Early releases of ROCm 5 keep the compiler in the runtime's library. */
    static const char *const runtimes[] = {"libamdhip64.so.7", "libamdhip64.so.6",
                                           "libamdhip64.so.5", "libamdhip64.so", NULL},
                             *const compilers[] = {"libhiprtc.so.7",   "libhiprtc.so.6",
                                                   "libhiprtc.so.5",   "libhiprtc.so",
                                                   "libamdhip64.so.5", NULL};
    char folder[BV_PATH_SIZE];
    const char *home = bv_os_trusted_variable("ROCM_PATH");
    snprintf(folder, sizeof folder, "%s/lib", home && *home ? home : "/opt/rocm");
    if (!bv_load_library(runtimes, folder, driver, BV_COUNT(driver), reason) ||
        !bv_load_library(compilers, folder, compiler, BV_COUNT(compiler), reason))
        return 0;
    hiprtc.words = hiprtcGetErrorString;
    return bv_vendor_count(&bv_hip, reason);
}
