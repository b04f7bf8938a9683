/* What is HIP's own. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu/drivers/cuda_hip.h"
#include "os/process.h"

#define AS_SYMBOL(field, cuda, hip, parameters) {#hip, &bv_hip.call.field},
#define AS_NAME(field, cuda, hip, parameters) .field = #hip,
#define AS_NUMBER(field, cuda, cuda_value, hip, hip_value) .field = (hip_value),

BV_HIP_FUNCTIONS(BV_AS_OWN_POINTER)
BV_HIPRTC_FUNCTIONS(BV_AS_OWN_POINTER)

#define CALL(name, ...) bv_vendor_outcome(&bv_hip, #name, name(__VA_ARGS__))

/* HIP also keeps a thread's last error, where torch would take ours for its own. */
static const char *words(int code) {
    hipGetLastError();
    return hipGetErrorString(code);
}

static const char *compiler_words(int code) { return hiprtcGetErrorString(code); }

static bv_outcome enter(const bv_gpu *gpu, int *previous) {
    BV_PASS_ON(CALL(hipGetDevice, previous));
    return CALL(hipSetDevice, gpu->device.id);
}

static bv_outcome leave(int previous) { return CALL(hipSetDevice, previous); }

/* hipRTC compiles for the current device. */
static int list_options(const bv_gpu *gpu, const char *options[BV_MOST_OPTIONS], char room[32]) {
    const char *const all[] = {"-O3", "-std=c++17", "-ffp-contract=off"};
    memcpy(options, all, sizeof all);
    return BV_COUNT(all);
}

bv_vendor bv_hip = {.name = {BV_DRIVER_FUNCTIONS(AS_NAME) BV_COMPILER_FUNCTIONS(AS_NAME)},
                    .number = {BV_DRIVER_CONSTANTS(AS_NUMBER)},
                    .most_grid_threads = UINT32_MAX,
                    .words = words,
                    .compiler_words = compiler_words,
                    .enter = enter,
                    .leave = leave,
                    .options = list_options};

int bv_hip_start(char reason[BV_REASON_SIZE]) {
    const bv_symbol driver[] = {BV_DRIVER_FUNCTIONS(AS_SYMBOL) BV_HIP_FUNCTIONS(BV_AS_OWN_SYMBOL)};
    const bv_symbol compiler[] = {BV_COMPILER_FUNCTIONS(AS_SYMBOL)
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
    return bv_vendor_count(&bv_hip, reason);
}
