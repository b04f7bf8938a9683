/* libcuda, under NVIDIA's own declarations. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

const int wave_width = 32;
const size_t most_parameter_bytes = 32764;
const bool maps_elsewhere = false;
const char vendor_macro[] = "-D__CUDACC_RTC__";

enum { MOST_DEPTH = 64 };

static struct CUctx_st { bool is_retained; } contexts[DEVICE_COUNT];

static _Thread_local CUcontext stack[MOST_DEPTH];
static _Thread_local int depth;

int current_device(void) { return depth > 0 ? (int)(stack[depth - 1] - contexts) : -1; }

/* PTX also serves later GPUs. */
bool can_load(const char *target) {
    const long own = double_controls.limits[current_device()].compute_capability;
    const long architecture = strtol(strchr(target, '_') + 1, NULL, 10);
    return strncmp(target, "sm_", 3) == 0 ? architecture == own : architecture <= own;
}

static void *pointer(CUdeviceptr address) {
    return (void *)address; // NOLINT(performance-no-int-to-ptr)
}

static int attribute(int *value, CUdevice_attribute which, CUdevice device) {
    const device_limits *limits = &double_controls.limits[device];
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        return *value = limits->threads, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
        return *value = limits->groups, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
        return *value = limits->local_bytes, 0;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
        return *value = wave_width, 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return *value = 6, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return *value = 1536, 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return *value = limits->compute_capability / 10, 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return *value = limits->compute_capability % 10, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return *value = limits->dynamic_local_bytes, 0;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
        return *value = 1, 0;
    default:
        return INVALID_VALUE;
    }
}

static int retain(CUcontext *context, CUdevice device) {
    *context = &contexts[device];
    contexts[device].is_retained = true;
    return 0;
}

static int push(CUcontext context) {
    if (depth == MOST_DEPTH)
        violation("contexts are pushed and not popped");
    if (!context || !context->is_retained)
        return INVALID_CONTEXT;
    stack[depth++] = context;
    return 0;
}

static int function_attribute(int *value, CUfunction_attribute which, const module *m) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? function_threads(m)
                                                              : function_local_bytes(m);
    return which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ||
                   which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
               ? 0
               : INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    return *pStr = describe_error(error), 0;
}
/* The real NVRTC asks for this, to find the driver's cache. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuInit(unsigned Flags) { SERVE(initialize(Flags)); }
CUresult cuDriverGetVersion(int *driverVersion) {
    SERVE((*driverVersion = double_controls.driver_version, 0));
}
CUresult cuDeviceGetCount(int *count) { SERVE((*count = DEVICE_COUNT, check_device(0))); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { SERVE(check_device(*device = ordinal)); }
CUresult cuDeviceGetName(char *name, int len, CUdevice dev) {
    SERVE((snprintf(name, len, "CUDA double %d", dev), check_device(dev)));
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev) {
    SERVE(check_device(dev) ?: (*bytes = double_controls.limits[dev].memory, 0));
}
CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    SERVE(check_device(dev) ?: attribute(pi, attrib, dev));
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    SERVE(check_device(dev) ?: retain(pctx, dev));
}
CUresult cuCtxPushCurrent(CUcontext ctx) { SERVE(push(ctx)); }
CUresult cuCtxPopCurrent(CUcontext *pctx) {
    return depth > 0 ? (*pctx = stack[--depth], 0) : INVALID_CONTEXT;
}
CUresult cuCtxSynchronize(void) { SERVE(wait_for_device()); }

CUresult cuMemGetInfo(size_t *free, size_t *total) { SERVE(memory_info(free, total)); }
CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    SERVE(allocate((void **)dptr, bytesize, ON_DEVICE));
}
CUresult cuMemAllocManaged(CUdeviceptr *dptr, size_t bytesize, unsigned flags) {
    SERVE(flags == CU_MEM_ATTACH_GLOBAL ? allocate((void **)dptr, bytesize, MANAGED)
                                        : INVALID_VALUE);
}
CUresult cuMemFree(CUdeviceptr dptr) { SERVE(release(pointer(dptr), false)); }
CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags) {
    SERVE(Flags & CU_MEMHOSTREGISTER_DEVICEMAP ? map_host(p, bytesize) : INVALID_VALUE);
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags) {
    SERVE(Flags ? INVALID_VALUE : mapped_address((void **)pdptr, p));
}
CUresult cuMemHostUnregister(void *p) { SERVE(release(p, true)); }

/* The first versions, which every driver exports; the header now names the second. */
#undef cuMemAdvise
#undef cuMemPrefetchAsync
CUresult cuMemAdvise(CUdeviceptr devPtr, size_t count, CUmem_advise advice, CUdevice device) {
    SERVE(note_managed(pointer(devPtr), count, advice, device));
}
CUresult cuMemPrefetchAsync(CUdeviceptr devPtr, size_t count, CUdevice dstDevice,
                            CUstream hStream) {
    SERVE(note_managed(pointer(devPtr), count, 0, dstDevice));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                           CUstream hStream) {
    SERVE(upload(pointer(dstDevice), srcHost, ByteCount, hStream));
}
CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    SERVE(download(dstHost, pointer(srcDevice), ByteCount, hStream));
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    SERVE(copy_on_device(pointer(dstDevice), pointer(srcDevice), ByteCount, hStream));
}
CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    SERVE(fill(pointer(dstDevice), uc, N, hStream));
}
CUresult cuStreamSynchronize(CUstream hStream) { SERVE(wait_for_stream(hStream)); }
CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    SERVE(capture_status(hStream, (int *)captureStatus));
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return exchange_capture_mode((int *)mode);
}
CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) { SERVE(create_event((void **)phEvent)); }
CUresult cuEventRecord(CUevent hEvent, CUstream hStream) { SERVE(record_event(hEvent, hStream)); }
CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    SERVE(await_event(hStream, hEvent));
}
CUresult cuEventDestroy(CUevent hEvent) { SERVE(destroy_event(hEvent)); }

CUresult cuModuleLoadData(CUmodule *loaded, const void *image) {
    SERVE(load_module((module **)loaded, image));
}
CUresult cuModuleUnload(CUmodule hmod) { SERVE(unload_module((module *)hmod)); }
CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    SERVE(find_function((void **)hfunc, (module *)hmod, name));
}
CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc) {
    SERVE(function_attribute(pi, attrib, (module *)hfunc));
}
CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
    module *m = (module *)hfunc;
    const bool is_valid = attrib == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                          value <= double_controls.limits[m->device].dynamic_local_bytes;
    SERVE(is_valid ? (m->allowed_dynamic_bytes = value, 0) : INVALID_VALUE);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    const unsigned grid[] = {gridDimX, gridDimY, gridDimZ},
                   block[] = {blockDimX, blockDimY, blockDimZ};
    const bool is_packed = !kernelParams && extra && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER &&
                           extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE &&
                           extra[4] == CU_LAUNCH_PARAM_END;
    SERVE(is_packed ? launch(f, grid, block, sharedMemBytes, hStream, extra[1], *(size_t *)extra[3])
                    : INVALID_VALUE);
}
