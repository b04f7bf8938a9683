/* Preloaded before OpenCL. It refuses the host memory that Intel's GPUs would silently copy. */
#include <CL/cl.h>
#include <dlfcn.h>

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t size, void *host_ptr,
                      cl_int *errcode_ret) {
    if (flags & CL_MEM_USE_HOST_PTR && ((uintptr_t)host_ptr % 4096 || size % 64)) {
        *errcode_ret = CL_INVALID_HOST_PTR;
        return NULL;
    }
    __typeof__(&clCreateBuffer) next = dlsym(RTLD_NEXT, "clCreateBuffer");
    return next(context, flags, size, host_ptr, errcode_ret);
}
