/* HIP's runtime and hipRTC, under AMD's own declarations. */
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#include <stdio.h>
#include <string.h>

#include "machine.h"

const int wave_width = 64;
const size_t most_parameter_bytes = 4096;
const bool maps_elsewhere = true;
const char vendor_macro[] = "-D__HIPCC_RTC__";

static _Thread_local int current;

int current_device(void) { return current; }

static const char architecture[] = "gfx90a:sramecc+:xnack-";

bool can_load(const char *target) { return strcmp(target, architecture) == 0; }

static int attribute(int *value, hipDeviceAttribute_t which, int device) {
    const device_limits *limits = &double_controls.limits[device];
    switch (which) {
    case hipDeviceAttributeMaxThreadsPerBlock:
        return *value = limits->threads, 0;
    case hipDeviceAttributeMaxGridDimX:
        return *value = limits->groups, 0;
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
        return *value = limits->local_bytes, 0;
    case hipDeviceAttributeWarpSize:
        return *value = wave_width, 0;
    case hipDeviceAttributeMultiprocessorCount:
        return *value = 4, 0;
    case hipDeviceAttributeMaxThreadsPerMultiProcessor:
        return *value = 2048, 0;
    case hipDeviceAttributeComputeCapabilityMajor:
        return *value = 9, 0;
    case hipDeviceAttributeComputeCapabilityMinor:
        return *value = 0, 0;
    case hipDeviceAttributeCanMapHostMemory:
    case hipDeviceAttributeConcurrentManagedAccess:
        return *value = 1, 0;
    default:
        return INVALID_VALUE;
    }
}

static int function_attribute(int *value, hipFunction_attribute which, const module *m) {
    *value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? function_threads(m)
                                                               : function_local_bytes(m);
    return which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ||
                   which == HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
               ? 0
               : INVALID_VALUE;
}

const char *hipGetErrorString(hipError_t hipError) { return describe_error(hipError); }
hipError_t hipGetLastError(void) { return hipSuccess; }
hipError_t hipInit(unsigned flags) { SERVE(initialize(flags)); }
hipError_t hipRuntimeGetVersion(int *runtimeVersion) { SERVE((*runtimeVersion = HIP_VERSION, 0)); }
hipError_t hipGetDeviceCount(int *count) { SERVE((*count = DEVICE_COUNT, check_device(0))); }
hipError_t hipDeviceGet(hipDevice_t *device, int ordinal) {
    SERVE(check_device(*device = ordinal));
}
hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device) {
    SERVE((snprintf(name, len, "HIP double %d", device), check_device(device)));
}
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) {
    SERVE(check_device(device) ?: (*bytes = double_controls.limits[device].memory, 0));
}
hipError_t hipDeviceGetAttribute(int *pi, hipDeviceAttribute_t attr, int deviceId) {
    SERVE(check_device(deviceId) ?: attribute(pi, attr, deviceId));
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t *prop, int deviceId) {
    memset(prop, 0xff, sizeof *prop);
    SERVE((memcpy(prop->gcnArchName, architecture, sizeof architecture), check_device(deviceId)));
}
hipError_t hipGetDevice(int *deviceId) { SERVE((*deviceId = current, 0)); }
hipError_t hipSetDevice(int deviceId) { return check_device(deviceId) ?: (current = deviceId, 0); }
hipError_t hipDeviceSynchronize(void) { SERVE(wait_for_device()); }

hipError_t hipMemGetInfo(size_t *free, size_t *total) { SERVE(memory_info(free, total)); }
hipError_t hipMalloc(void **ptr, size_t size) { SERVE(allocate(ptr, size, ON_DEVICE)); }
hipError_t hipMallocManaged(void **dev_ptr, size_t size, unsigned flags) {
    SERVE(flags == hipMemAttachGlobal ? allocate(dev_ptr, size, MANAGED) : INVALID_VALUE);
}
hipError_t hipFree(void *ptr) { SERVE(release(ptr, false)); }
hipError_t hipHostRegister(void *hostPtr, size_t sizeBytes, unsigned flags) {
    SERVE(flags & hipHostRegisterMapped ? map_host(hostPtr, sizeBytes) : INVALID_VALUE);
}
hipError_t hipHostGetDevicePointer(void **devPtr, void *hstPtr, unsigned flags) {
    SERVE(flags ? INVALID_VALUE : mapped_address(devPtr, hstPtr));
}
hipError_t hipHostUnregister(void *hostPtr) { SERVE(release(hostPtr, true)); }
hipError_t hipMemAdvise(const void *dev_ptr, size_t count, hipMemoryAdvise advice, int device) {
    SERVE(note_managed(dev_ptr, count, advice, device));
}
hipError_t hipMemPrefetchAsync(const void *dev_ptr, size_t count, int device, hipStream_t stream) {
    SERVE(note_managed(dev_ptr, count, 0, device));
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t dst, void *src, size_t sizeBytes, hipStream_t stream) {
    SERVE(upload(dst, src, sizeBytes, stream));
}
hipError_t hipMemcpyDtoHAsync(void *dst, hipDeviceptr_t src, size_t sizeBytes, hipStream_t stream) {
    SERVE(download(dst, src, sizeBytes, stream));
}
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t dst, hipDeviceptr_t src, size_t sizeBytes,
                              hipStream_t stream) {
    SERVE(copy_on_device(dst, src, sizeBytes, stream));
}
hipError_t hipMemsetD8Async(hipDeviceptr_t dest, unsigned char value, size_t count,
                            hipStream_t stream) {
    SERVE(fill(dest, value, count, stream));
}
hipError_t hipStreamSynchronize(hipStream_t stream) { SERVE(wait_for_stream(stream)); }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *pCaptureStatus) {
    SERVE(capture_status(stream, (int *)pCaptureStatus));
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    return exchange_capture_mode((int *)mode);
}
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    SERVE(create_event((void **)event));
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    SERVE(record_event(event, stream));
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    SERVE(await_event(stream, event));
}
hipError_t hipEventDestroy(hipEvent_t event) { SERVE(destroy_event(event)); }

hipError_t hipModuleLoadData(hipModule_t *loaded, const void *image) {
    SERVE(load_module((module **)loaded, image));
}
hipError_t hipModuleUnload(hipModule_t loaded) { SERVE(unload_module((module *)loaded)); }
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t loaded, const char *kname) {
    SERVE(find_function((void **)function, (module *)loaded, kname));
}
hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attrib, hipFunction_t hfunc) {
    SERVE(function_attribute(value, attrib, (module *)hfunc));
}

hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned gridDimX, unsigned gridDimY,
                                 unsigned gridDimZ, unsigned blockDimX, unsigned blockDimY,
                                 unsigned blockDimZ, unsigned sharedMemBytes, hipStream_t stream,
                                 void **kernelParams, void **extra) {
    const unsigned grid[] = {gridDimX, gridDimY, gridDimZ},
                   block[] = {blockDimX, blockDimY, blockDimZ};
    const bool is_valid = !kernelParams && extra && extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER &&
                          extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE &&
                          extra[4] == HIP_LAUNCH_PARAM_END &&
                          (uint64_t)gridDimX * blockDimX <= UINT32_MAX;
    SERVE(is_valid ? launch(f, grid, block, sharedMemBytes, stream, extra[1], *(size_t *)extra[3])
                   : INVALID_VALUE);
}

const char *hiprtcGetErrorString(hiprtcResult result) { return describe_error(result); }
hiprtcResult hiprtcVersion(int *major, int *minor) { SERVE((*major = 9, *minor = 0)); }
hiprtcResult hiprtcCreateProgram(hiprtcProgram *prog, const char *src, const char *name,
                                 int numHeaders, const char **headers, const char **includeNames) {
    SERVE(create_program((program **)prog, src));
}
hiprtcResult hiprtcCompileProgram(hiprtcProgram prog, int numOptions, const char **options) {
    /* Without a target the real one needs libamdhip64.so, which a runtime's package lacks. */
    SERVE(target_among(numOptions, options) ? compile_program((program *)prog, numOptions, options)
                                            : COMPILATION_FAILED);
}
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram prog, size_t *logSizeRet) {
    SERVE(program_log((program *)prog, logSizeRet, NULL));
}
hiprtcResult hiprtcGetProgramLog(hiprtcProgram prog, char *log) {
    SERVE(program_log((program *)prog, NULL, log));
}
hiprtcResult hiprtcGetCodeSize(hiprtcProgram prog, size_t *codeSizeRet) {
    SERVE(program_binary((program *)prog, codeSizeRet, NULL));
}
hiprtcResult hiprtcGetCode(hiprtcProgram prog, char *code) {
    SERVE(program_binary((program *)prog, NULL, code));
}
hiprtcResult hiprtcDestroyProgram(hiprtcProgram *prog) { SERVE(destroy_program((program **)prog)); }
