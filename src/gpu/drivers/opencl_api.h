/* The part of OpenCL 1.2 that Bevel calls. tests/gpu/double/abi.cpp holds it against Khronos's
 * header. */
#ifndef BEVEL_GPU_OPENCL_API_H
#define BEVEL_GPU_OPENCL_API_H

#include <stddef.h>
#include <stdint.h>

/* X(name, result, parameters). Handles and callbacks are all `void *`. */
#define BV_OPENCL_FUNCTIONS(X)                                                                     \
    X(clGetPlatformIDs, int32_t, (uint32_t, void **, uint32_t *))                                  \
    X(clGetDeviceIDs, int32_t, (void *, uint64_t, uint32_t, void **, uint32_t *))                  \
    X(clGetDeviceInfo, int32_t, (void *, uint32_t, size_t, void *, size_t *))                      \
    X(clCreateContext, void *, (const intptr_t *, uint32_t, void **, void *, void *, int32_t *))   \
    X(clCreateCommandQueue, void *, (void *, void *, uint64_t, int32_t *))                         \
    X(clCreateBuffer, void *, (void *, uint64_t, size_t, void *, int32_t *))                       \
    X(clReleaseMemObject, int32_t, (void *))                                                       \
    X(clEnqueueReadBuffer, int32_t,                                                                \
      (void *, void *, uint32_t, size_t, size_t, void *, uint32_t, void *, void *))                \
    X(clEnqueueWriteBuffer, int32_t,                                                               \
      (void *, void *, uint32_t, size_t, size_t, const void *, uint32_t, void *, void *))          \
    X(clEnqueueCopyBuffer, int32_t,                                                                \
      (void *, void *, void *, size_t, size_t, size_t, uint32_t, void *, void *))                  \
    X(clEnqueueFillBuffer, int32_t,                                                                \
      (void *, void *, const void *, size_t, size_t, size_t, uint32_t, void *, void *))            \
    X(clEnqueueNDRangeKernel, int32_t,                                                             \
      (void *, void *, uint32_t, const size_t *, const size_t *, const size_t *, uint32_t, void *, \
       void *))                                                                                    \
    X(clFlush, int32_t, (void *))                                                                  \
    X(clFinish, int32_t, (void *))                                                                 \
    X(clCreateProgramWithSource, void *,                                                           \
      (void *, uint32_t, const char **, const size_t *, int32_t *))                                \
    X(clCreateProgramWithBinary, void *,                                                           \
      (void *, uint32_t, void **, const size_t *, char **, int32_t *, int32_t *))                  \
    X(clBuildProgram, int32_t, (void *, uint32_t, void **, const char *, void *, void *))          \
    X(clGetProgramInfo, int32_t, (void *, uint32_t, size_t, void *, size_t *))                     \
    X(clGetProgramBuildInfo, int32_t, (void *, void *, uint32_t, size_t, void *, size_t *))        \
    X(clReleaseProgram, int32_t, (void *))                                                         \
    X(clCreateKernel, void *, (void *, const char *, int32_t *))                                   \
    X(clGetKernelWorkGroupInfo, int32_t, (void *, void *, uint32_t, size_t, void *, size_t *))     \
    X(clSetKernelArg, int32_t, (void *, uint32_t, size_t, const void *))                           \
    X(clReleaseKernel, int32_t, (void *))

/* X(name, value) */
// clang-format off
#define BV_OPENCL_CONSTANTS(X)                                                                     \
    X(CL_DEVICE_TYPE_CPU, 2)                                                                       \
    X(CL_DEVICE_TYPE_GPU, 4)                                                                       \
    X(CL_DEVICE_TYPE_ACCELERATOR, 8)                                                               \
    X(CL_DEVICE_MAX_COMPUTE_UNITS, 0x1002)                                                         \
    X(CL_DEVICE_MAX_WORK_GROUP_SIZE, 0x1004)                                                       \
    X(CL_DEVICE_MAX_WORK_ITEM_SIZES, 0x1005)                                                       \
    X(CL_DEVICE_VENDOR_ID, 0x1001)                                                                 \
    X(CL_DEVICE_SINGLE_FP_CONFIG, 0x101B)                                                          \
    X(CL_DEVICE_GLOBAL_MEM_SIZE, 0x101F)                                                           \
    X(CL_DEVICE_LOCAL_MEM_SIZE, 0x1023)                                                            \
    X(CL_DEVICE_NAME, 0x102B)                                                                      \
    X(CL_DRIVER_VERSION, 0x102D)                                                                   \
    X(CL_DEVICE_PLATFORM, 0x1031)                                                                  \
    X(CL_DEVICE_DOUBLE_FP_CONFIG, 0x1032)                                                          \
    X(CL_DEVICE_HOST_UNIFIED_MEMORY, 0x1035)                                                       \
    X(CL_CONTEXT_PLATFORM, 0x1084)                                                                 \
    X(CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 0x80)                                                   \
    X(CL_MEM_READ_WRITE, 1)                                                                        \
    X(CL_MEM_USE_HOST_PTR, 8)                                                                      \
    X(CL_MEM_COPY_HOST_PTR, 0x20)                                                                  \
    X(CL_PROGRAM_BINARY_SIZES, 0x1165)                                                             \
    X(CL_PROGRAM_BINARIES, 0x1166)                                                                 \
    X(CL_PROGRAM_BUILD_LOG, 0x1183)                                                                \
    X(CL_KERNEL_WORK_GROUP_SIZE, 0x11B0)                                                           \
    X(CL_KERNEL_LOCAL_MEM_SIZE, 0x11B2)
// clang-format on

/* OpenCL has no words for its errors but their names. */
// clang-format off
#define BV_OPENCL_ERRORS(X)                                                                        \
    X(CL_DEVICE_NOT_FOUND, -1)                                                                     \
    X(CL_DEVICE_NOT_AVAILABLE, -2)                                                                 \
    X(CL_COMPILER_NOT_AVAILABLE, -3)                                                               \
    X(CL_MEM_OBJECT_ALLOCATION_FAILURE, -4)                                                        \
    X(CL_OUT_OF_RESOURCES, -5)                                                                     \
    X(CL_OUT_OF_HOST_MEMORY, -6)                                                                   \
    X(CL_BUILD_PROGRAM_FAILURE, -11)                                                               \
    X(CL_INVALID_VALUE, -30)                                                                       \
    X(CL_INVALID_COMMAND_QUEUE, -36)                                                               \
    X(CL_INVALID_MEM_OBJECT, -38)                                                                  \
    X(CL_INVALID_BINARY, -42)                                                                      \
    X(CL_INVALID_BUILD_OPTIONS, -43)                                                               \
    X(CL_INVALID_ARG_SIZE, -51)                                                                    \
    X(CL_INVALID_KERNEL_ARGS, -52)                                                                 \
    X(CL_INVALID_WORK_GROUP_SIZE, -54)                                                             \
    X(CL_INVALID_WORK_ITEM_SIZE, -55)                                                              \
    X(CL_INVALID_BUFFER_SIZE, -61)                                                                 \
    X(CL_INVALID_GLOBAL_WORK_SIZE, -63)                                                            \
    X(CL_PLATFORM_NOT_FOUND_KHR, -1001)
// clang-format on

#endif
