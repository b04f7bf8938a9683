/* The part of CUDA's driver API and NVRTC that Bevel calls, beside its twin in HIP and hipRTC.
 * tests/gpu/double/abi.cpp holds each column against its vendor's headers. */
#ifndef BEVEL_GPU_CUDA_HIP_API_H
#define BEVEL_GPU_CUDA_HIP_API_H

#include <stddef.h>

/* X(field, CUDA's, HIP's, parameters). All give an error code. Handles and addresses are `void *`.
 */
#define BV_DRIVER_FUNCTIONS(X)                                                                     \
    X(init, cuInit, hipInit, (unsigned))                                                           \
    X(version, cuDriverGetVersion, hipRuntimeGetVersion, (int *))                                  \
    X(device_count, cuDeviceGetCount, hipGetDeviceCount, (int *))                                  \
    X(device, cuDeviceGet, hipDeviceGet, (int *, int))                                             \
    X(model, cuDeviceGetName, hipDeviceGetName, (char *, int, int))                                \
    X(total_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, (size_t *, int))                       \
    X(attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, (int *, int, int))                   \
    X(wait_for_device, cuCtxSynchronize, hipDeviceSynchronize, (void))                             \
    X(memory_info, cuMemGetInfo_v2, hipMemGetInfo, (size_t *, size_t *))                           \
    X(allocate, cuMemAlloc_v2, hipMalloc, (void **, size_t))                                       \
    X(allocate_managed, cuMemAllocManaged, hipMallocManaged, (void **, size_t, unsigned))          \
    X(release, cuMemFree_v2, hipFree, (void *))                                                    \
    X(map, cuMemHostRegister_v2, hipHostRegister, (void *, size_t, unsigned))                      \
    X(mapped_address, cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer,                       \
      (void **, void *, unsigned))                                                                 \
    X(unmap, cuMemHostUnregister, hipHostUnregister, (void *))                                     \
    X(advise, cuMemAdvise, hipMemAdvise, (void *, size_t, int, int))                               \
    X(prefetch, cuMemPrefetchAsync, hipMemPrefetchAsync, (void *, size_t, int, void *))            \
    X(upload, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (void *, const void *, size_t, void *))    \
    X(download, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void *, const void *, size_t, void *))  \
    X(copy, cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (void *, const void *, size_t, void *))      \
    X(fill, cuMemsetD8Async, hipMemsetD8Async, (void *, unsigned char, size_t, void *))            \
    X(wait, cuStreamSynchronize, hipStreamSynchronize, (void *))                                   \
    X(is_capturing, cuStreamIsCapturing, hipStreamIsCapturing, (void *, int *))                    \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode,                                    \
      hipThreadExchangeStreamCaptureMode, (int *))                                                 \
    X(create_event, cuEventCreate, hipEventCreateWithFlags, (void **, unsigned))                   \
    X(record_event, cuEventRecord, hipEventRecord, (void *, void *))                               \
    X(await_event, cuStreamWaitEvent, hipStreamWaitEvent, (void *, void *, unsigned))              \
    X(destroy_event, cuEventDestroy_v2, hipEventDestroy, (void *))                                 \
    X(load, cuModuleLoadData, hipModuleLoadData, (void **, const void *))                          \
    X(unload, cuModuleUnload, hipModuleUnload, (void *))                                           \
    X(function, cuModuleGetFunction, hipModuleGetFunction, (void **, void *, const char *))        \
    X(function_attribute, cuFuncGetAttribute, hipFuncGetAttribute, (int *, int, void *))           \
    X(launch, cuLaunchKernel, hipModuleLaunchKernel,                                               \
      (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,       \
       void **, void **))

#define BV_COMPILER_FUNCTIONS(X)                                                                   \
    X(compiler_version, nvrtcVersion, hiprtcVersion, (int *, int *))                               \
    X(create_program, nvrtcCreateProgram, hiprtcCreateProgram,                                     \
      (void **, const char *, const char *, int, const char **, const char **))                    \
    X(compile, nvrtcCompileProgram, hiprtcCompileProgram, (void *, int, const char **))            \
    X(log_size, nvrtcGetProgramLogSize, hiprtcGetProgramLogSize, (void *, size_t *))               \
    X(log, nvrtcGetProgramLog, hiprtcGetProgramLog, (void *, char *))                              \
    X(binary_size, nvrtcGetCUBINSize, hiprtcGetCodeSize, (void *, size_t *))                       \
    X(binary, nvrtcGetCUBIN, hiprtcGetCode, (void *, char *))                                      \
    X(destroy_program, nvrtcDestroyProgram, hiprtcDestroyProgram, (void **))

/* X(field, CUDA's name, its value, HIP's name, its value) */
#define BV_DRIVER_CONSTANTS(X)                                                                     \
    X(most_threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1,                                  \
      hipDeviceAttributeMaxThreadsPerBlock, 56)                                                    \
    X(most_groups, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 5, hipDeviceAttributeMaxGridDimX, 29)       \
    X(local_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 8,                             \
      hipDeviceAttributeMaxSharedMemoryPerBlock, 74)                                               \
    X(wave, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 10, hipDeviceAttributeWarpSize, 87)                     \
    X(multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16,                               \
      hipDeviceAttributeMultiprocessorCount, 63)                                                   \
    X(threads_per_multiprocessor, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 39,          \
      hipDeviceAttributeMaxThreadsPerMultiProcessor, 57)                                           \
    X(can_map, CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 19, hipDeviceAttributeCanMapHostMemory, 3) \
    X(can_manage, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 89,                               \
      hipDeviceAttributeConcurrentManagedAccess, 9)                                                \
    X(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75,                                     \
      hipDeviceAttributeComputeCapabilityMajor, 23)                                                \
    X(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76,                                     \
      hipDeviceAttributeComputeCapabilityMinor, 61)                                                \
    X(function_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 0,                                \
      HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 0)                                                 \
    X(function_local_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1,                                \
      HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)                                                     \
    X(not_capturing, CU_STREAM_CAPTURE_STATUS_NONE, 0, hipStreamCaptureStatusNone, 0)              \
    X(relaxed, CU_STREAM_CAPTURE_MODE_RELAXED, 2, hipStreamCaptureModeRelaxed, 2)                  \
    X(out_of_memory, CUDA_ERROR_OUT_OF_MEMORY, 2, hipErrorOutOfMemory, 2)                          \
    X(portable, CU_MEMHOSTREGISTER_PORTABLE, 1, hipHostRegisterPortable, 1)                        \
    X(mapped, CU_MEMHOSTREGISTER_DEVICEMAP, 2, hipHostRegisterMapped, 2)                           \
    X(any_stream, CU_MEM_ATTACH_GLOBAL, 1, hipMemAttachGlobal, 1)                                  \
    X(untimed, CU_EVENT_DISABLE_TIMING, 2, hipEventDisableTiming, 2)                               \
    X(host, CU_DEVICE_CPU, -1, hipCpuDeviceId, -1)                                                 \
    X(parameters, CU_LAUNCH_PARAM_BUFFER_POINTER, 1, HIP_LAUNCH_PARAM_BUFFER_POINTER, 1)           \
    X(parameters_size, CU_LAUNCH_PARAM_BUFFER_SIZE, 2, HIP_LAUNCH_PARAM_BUFFER_SIZE, 2)            \
    X(parameters_end, CU_LAUNCH_PARAM_END, 0, HIP_LAUNCH_PARAM_END, 3)

/* What only one has: X(name, result, parameters). */
#define BV_CUDA_FUNCTIONS(X)                                                                       \
    X(cuGetErrorString, int, (int, const char **))                                                 \
    X(cuDevicePrimaryCtxRetain, int, (void **, int))                                               \
    X(cuFuncSetAttribute, int, (void *, int, int))                                                 \
    X(cuCtxPushCurrent_v2, int, (void *))                                                          \
    X(cuCtxPopCurrent_v2, int, (void **))
#define BV_NVRTC_FUNCTIONS(X)                                                                      \
    X(nvrtcGetErrorString, const char *, (int))                                                    \
    X(nvrtcGetNumSupportedArchs, int, (int *))                                                     \
    X(nvrtcGetSupportedArchs, int, (int *))                                                        \
    X(nvrtcGetPTXSize, int, (void *, size_t *))                                                    \
    X(nvrtcGetPTX, int, (void *, char *))
#define BV_HIP_FUNCTIONS(X)                                                                        \
    X(hipGetErrorString, const char *, (int))                                                      \
    X(hipGetLastError, int, (void))                                                                \
    X(hipGetDeviceProperties, int, (void *, int))                                                  \
    X(hipGetDevice, int, (int *))                                                                  \
    X(hipSetDevice, int, (int))
#define BV_HIPRTC_FUNCTIONS(X) X(hiprtcGetErrorString, const char *, (int))

#define BV_CUDA_CONSTANTS(X)                                                                       \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                   \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)

/* Of ROCm 5's hipDeviceProp_t, which later releases still fill under the function's plain name. */
enum { BV_HIP_PROPERTIES_ROOM = 4096, BV_HIP_ARCHITECTURE_AT = 396 };

#endif
