/* What is CUDA's own. Bevel works in a device's primary context, as torch and the runtime do. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu/drivers/cuda_hip.h"
#include "os/libraries.h"
#include "os/process.h"

#define AS_SYMBOL(field, cuda, hip, parameters) {#cuda, &bv_cuda.call.field},
#define AS_NAME(field, cuda, hip, parameters) .field = #cuda,
#define AS_NUMBER(field, cuda, cuda_value, hip, hip_value) .field = (cuda_value),

BV_CUDA_FUNCTIONS(BV_AS_OWN_POINTER)
BV_NVRTC_FUNCTIONS(BV_AS_OWN_POINTER)

#define CALL(name, ...) bv_vendor_outcome(&bv_cuda, #name, name(__VA_ARGS__))

static const char *words(int code) {
    const char *text = NULL;
    return cuGetErrorString(code, &text) == 0 && text ? text : "unknown error";
}

static const char *compiler_words(int code) { return nvrtcGetErrorString(code); }

static bv_outcome enter(const bv_gpu *gpu, int *previous) {
    return CALL(cuCtxPushCurrent_v2, gpu->context);
}

static bv_outcome leave(int previous) { return CALL(cuCtxPopCurrent_v2, &(void *){NULL}); }

/* Machine code loads under any driver of the compiler's major version, which PTX does not. */
static int list_options(const bv_gpu *gpu, const char *options[BV_MOST_OPTIONS], char room[32]) {
    snprintf(room, 32, "--gpu-architecture=sm_%d", gpu->architecture);
    const char *const all[] = {room, "--std=c++17", "--fmad=false",
                               "--device-as-default-execution-space"};
    memcpy(options, all, sizeof all);
    return BV_COUNT(all);
}

bv_vendor bv_cuda = {.name = {BV_DRIVER_FUNCTIONS(AS_NAME) BV_COMPILER_FUNCTIONS(AS_NAME)},
                     .number = {BV_DRIVER_CONSTANTS(AS_NUMBER)},
                     .most_grid_threads = INT64_MAX,
                     .words = words,
                     .compiler_words = compiler_words,
                     .enter = enter,
                     .leave = leave,
                     .options = list_options};

/* NVRTC opens this library by name alone, and so misses the one beside it unless that folder is on
 * the loader's path. If there is none, NVRTC's own message says so later. */
static bv_outcome load_builtins(void) {
    int major, minor;
    const int code = bv_cuda.call.compiler_version(&major, &minor);
    if (code)
        return (bv_outcome){bv_cuda.name.compiler_version, compiler_words(code), code, false};
    void *function;
    char file[64];
    memcpy(&function, &nvrtcGetErrorString, sizeof function);
    snprintf(file, sizeof file, "libnvrtc-builtins.so.%d.%d", major, minor);
    bv_os_load_beside(function, file);
    return BV_DONE;
}

int bv_cuda_start(char reason[BV_REASON_SIZE]) {
    const bv_symbol driver[] = {BV_DRIVER_FUNCTIONS(AS_SYMBOL) BV_CUDA_FUNCTIONS(BV_AS_OWN_SYMBOL)};
    const bv_symbol compiler[] = {BV_COMPILER_FUNCTIONS(AS_SYMBOL)
                                      BV_NVRTC_FUNCTIONS(BV_AS_OWN_SYMBOL)};
    if (!bv_load_library((const char *[]){"libcuda.so.1", NULL}, NULL, driver, BV_COUNT(driver),
                         reason))
        return 0;
    int version;
    const bv_outcome outcome =
        bv_vendor_outcome(&bv_cuda, bv_cuda.name.version, bv_cuda.call.version(&version));
    if (outcome.failed)
        return bv_explain_absence(outcome, reason);
    /* The driver's own major version, or else the one before. */
    char files[2][32], folder[BV_PATH_SIZE];
    for (int i = 0; i < 2; i++)
        snprintf(files[i], sizeof files[i],
                 version / 1000 - i == 11 ? "libnvrtc.so.%d.2" : "libnvrtc.so.%d",
                 version / 1000 - i);
    const char *home = bv_os_trusted_variable("CUDA_HOME");
    snprintf(folder, sizeof folder, "%s/lib64", home && *home ? home : "/usr/local/cuda");
    if (!bv_load_library((const char *[]){files[0], files[1], NULL}, folder, compiler,
                         BV_COUNT(compiler), reason))
        return 0;
    const bv_outcome loaded = load_builtins();
    return loaded.failed ? bv_explain_absence(loaded, reason) : bv_vendor_count(&bv_cuda, reason);
}

bv_outcome bv_cuda_open(bv_gpu *gpu) {
    return CALL(cuDevicePrimaryCtxRetain, &gpu->context, gpu->number);
}
