/* What is CUDA's own. Bevel works in a device's primary context, as torch and the runtime do. */
#include "gpu/drivers/cuda_hip.h"
#include "gpu/drivers/nvrtc.h"

#define AS_SYMBOL(field, cuda, hip, parameters) {#cuda, &bv_cuda.call.field},
#define AS_NAME(field, cuda, hip, parameters) .field = #cuda,
#define AS_NUMBER(field, cuda, cuda_value, hip, hip_value) .field = (cuda_value),

BV_CUDA_FUNCTIONS(BV_AS_OWN_POINTER)

#define AS_ENUMERATOR(name, value) name = (value),
enum { BV_CUDA_CONSTANTS(AS_ENUMERATOR) };

#define CALL(name, ...) bv_vendor_outcome(&bv_cuda, #name, name(__VA_ARGS__))

static const char *words(int code) {
    const char *text = NULL;
    return cuGetErrorString(code, &text) == 0 && text ? text : "unknown error";
}

static bv_outcome enter(const bv_gpu *gpu, int *previous) {
    return CALL(cuCtxPushCurrent_v2, gpu->context);
}

static bv_outcome leave(int previous) { return CALL(cuCtxPopCurrent_v2, &(void *){NULL}); }

static bv_outcome choose_compiler(bv_gpu *gpu, int compute_capability) {
    BV_PASS_ON(bv_vendor_outcome(
        &bv_cuda, bv_cuda.name.attribute,
        bv_cuda.call.attribute(&gpu->most_local_bytes,
                               CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                               gpu->number)));
    gpu->most_local_bytes = (int)bv_max(gpu->most_local_bytes, gpu->info.local_bytes);
    return bv_nvrtc_choose(gpu, compute_capability);
}

bv_vendor bv_cuda = {
    .name = {BV_DRIVER_FUNCTIONS(AS_NAME) BV_COMPILER_FUNCTIONS(AS_NAME)},
    .number = {BV_DRIVER_CONSTANTS(AS_NUMBER)},
    .most_grid_threads = INT64_MAX,
    .words = words,
    .enter = enter,
    .leave = leave,
    .choose_compiler = choose_compiler,
    .options = {"--std=c++17", "--fmad=false", "--device-as-default-execution-space"}};

int bv_cuda_start(char reason[BV_REASON_SIZE]) {
    const bv_symbol driver[] = {BV_DRIVER_FUNCTIONS(AS_SYMBOL) BV_CUDA_FUNCTIONS(BV_AS_OWN_SYMBOL)};
    if (!bv_load_library((const char *[]){"libcuda.so.1", NULL}, NULL, driver, BV_COUNT(driver),
                         reason))
        return 0;
    int version;
    const bv_outcome outcome =
        bv_vendor_outcome(&bv_cuda, bv_cuda.name.version, bv_cuda.call.version(&version));
    if (outcome.failed)
        return bv_explain_absence(outcome, reason);
    return bv_nvrtc_start(version, reason) ? bv_vendor_count(&bv_cuda, reason) : 0;
}

bv_outcome bv_cuda_open(bv_gpu *gpu) {
    return CALL(cuDevicePrimaryCtxRetain, &gpu->context, gpu->number);
}

bv_outcome bv_cuda_reserve_local(const bv_function *function) {
    return CALL(cuFuncSetAttribute, function->handle,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, function->dynamic_local_bytes);
}
