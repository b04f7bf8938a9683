/* The OpenCL back end. A device has one queue, which all contexts share as a default stream.
 *
 * OpenCL's buffers have no addresses, so each reserves a range of the host's, with nothing behind
 * it. The rest of the library can then treat device memory as it does CUDA's. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu/drivers/library.h"
#include "gpu/drivers/opencl_api.h"
#include "os/files.h"
#include "os/pages.h"

#define AS_FIELD(name, result, parameters)                                                         \
    result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
#define AS_SYMBOL(name, result, parameters) {#name, &cl.name},
#define AS_ENUMERATOR(name, value) name = (value),
#define AS_CASE(name, value)                                                                       \
    case name:                                                                                     \
        return #name;

enum { BV_OPENCL_CONSTANTS(AS_ENUMERATOR) BV_OPENCL_ERRORS(AS_ENUMERATOR) };
enum { MOST_PLATFORMS = 16, MOST_DEVICES = 64, AMD = 0x1002, LARGEST_STAGED_UPLOAD = 1 << 20 };

static struct { BV_OPENCL_FUNCTIONS(AS_FIELD) } cl;

static void *devices[MOST_DEVICES];

static const char *error_name(int32_t code) {
    switch (code) {
        BV_OPENCL_ERRORS(AS_CASE)
    default:
        return "see CL/cl.h";
    }
}

static bv_outcome outcome_of(const char *call, int32_t code) {
    return (bv_outcome){code ? call : NULL, error_name(code), code,
                        code == CL_MEM_OBJECT_ALLOCATION_FAILURE || code == CL_OUT_OF_HOST_MEMORY ||
                            code == CL_INVALID_BUFFER_SIZE};
}

#define CALL(name, ...) outcome_of(#name, cl.name(__VA_ARGS__))

/* GPUs come before the processors that some platforms offer. */
static int start(char reason[BV_REASON_SIZE]) {
    const bv_symbol symbols[] = {BV_OPENCL_FUNCTIONS(AS_SYMBOL)};
    /* A simulator or tracer that was preloaded comes first, as for a program linked to OpenCL. */
    if (!bv_bind_symbols(NULL, symbols, BV_COUNT(symbols)) &&
        !bv_load_library((const char *[]){"libOpenCL.so.1", NULL}, NULL, symbols, BV_COUNT(symbols),
                         reason))
        return 0;
    void *platforms[MOST_PLATFORMS];
    uint32_t platform_count = 0;
    bv_outcome outcome = CALL(clGetPlatformIDs, MOST_PLATFORMS, platforms, &platform_count);
    const uint64_t types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU};
    int count = 0;
    for (int type = 0; type < BV_COUNT(types); type++)
        for (int p = 0; p < bv_min(platform_count, MOST_PLATFORMS) && count < MOST_DEVICES; p++) {
            uint32_t found = 0;
            const int first = count;
            outcome = CALL(clGetDeviceIDs, platforms[p], types[type], MOST_DEVICES - count,
                           devices + count, &found);
            for (int i = first; !outcome.failed && i < bv_min(first + found, MOST_DEVICES); i++) {
                int seen = 0; /* a device may claim several types */
                while (seen < first && devices[seen] != devices[i])
                    seen++;
                if (seen == first)
                    devices[count++] = devices[i];
            }
        }
    return count > 0 ? count : bv_explain_absence(outcome, reason);
}

static bv_outcome ask(const bv_gpu *gpu, uint32_t what, void *answer, size_t size) {
    return CALL(clGetDeviceInfo, gpu->handle, what, size, answer, NULL);
}

static bv_outcome describe(bv_gpu *gpu) {
    char model[1024], version[1024];
    size_t threads, threads_along[16];
    uint32_t units, vendor, shares_memory;
    uint64_t memory, local_bytes, doubles;
    gpu->handle = devices[gpu->device.id];
    BV_PASS_ON(ask(gpu, CL_DEVICE_NAME, model, sizeof model));
    BV_PASS_ON(ask(gpu, CL_DRIVER_VERSION, version, sizeof version));
    BV_PASS_ON(ask(gpu, CL_DEVICE_VENDOR_ID, &vendor, sizeof vendor));
    BV_PASS_ON(ask(gpu, CL_DEVICE_MAX_WORK_GROUP_SIZE, &threads, sizeof threads));
    BV_PASS_ON(ask(gpu, CL_DEVICE_MAX_WORK_ITEM_SIZES, threads_along, sizeof threads_along));
    BV_PASS_ON(ask(gpu, CL_DEVICE_MAX_COMPUTE_UNITS, &units, sizeof units));
    BV_PASS_ON(ask(gpu, CL_DEVICE_GLOBAL_MEM_SIZE, &memory, sizeof memory));
    BV_PASS_ON(ask(gpu, CL_DEVICE_LOCAL_MEM_SIZE, &local_bytes, sizeof local_bytes));
    snprintf(gpu->model, sizeof gpu->model, "%.127s", model);
    snprintf(gpu->compiler, sizeof gpu->compiler, "opencl %.100s %.127s", version, model);
    bevel_gpu_info *info = &gpu->info;
    info->memory = (int64_t)memory;
    info->most_threads = (int32_t)bv_min((int64_t)threads, (int64_t)threads_along[0]);
    info->local_bytes = (int32_t)bv_min((int64_t)local_bytes, INT32_MAX);
    gpu->most_local_bytes = info->local_bytes;
    info->multiprocessors = (int32_t)units;
    info->threads_per_multiprocessor = info->most_threads;
    /* Lanes talk through local memory here, so the width only shapes the accesses. */
    info->wave = vendor == AMD ? 64 : 32;
    /* Devices may lack either question. A buffer over host memory is a mere cache unless they share
     * it. */
    info->has_float64 =
        !ask(gpu, CL_DEVICE_DOUBLE_FP_CONFIG, &doubles, sizeof doubles).failed && doubles;
    info->has_host_mapped =
        !ask(gpu, CL_DEVICE_HOST_UNIFIED_MEMORY, &shares_memory, sizeof shares_memory).failed &&
        shares_memory;
    /* OpenCL states no limit but a device's size_t, which may have 32 bits. */
    info->most_groups = gpu->most_grid_threads = INT32_MAX;
    return BV_DONE;
}

static bv_outcome open_device(bv_gpu *gpu) {
    intptr_t properties[] = {CL_CONTEXT_PLATFORM, 0, 0};
    int32_t code = 0;
    BV_PASS_ON(ask(gpu, CL_DEVICE_PLATFORM, &properties[1], sizeof properties[1]));
    if (!gpu->context)
        gpu->context = cl.clCreateContext(properties, 1, &gpu->handle, NULL, NULL, &code);
    BV_PASS_ON(outcome_of("clCreateContext", code));
    gpu->queue = cl.clCreateCommandQueue(gpu->context, gpu->handle, 0, &code);
    return outcome_of("clCreateCommandQueue", code);
}

static bv_outcome allocate(bevel_buffer *buffer) {
    int32_t code;
    /* Intel's GPUs work on a copy of host memory unless it is whole cache lines. Pages are. */
    const int64_t bytes = buffer->data ? bv_round_up(buffer->bytes, 64) : buffer->bytes;
    buffer->handle = cl.clCreateBuffer(buffer->gpu->context,
                                       CL_MEM_READ_WRITE | (buffer->data ? CL_MEM_USE_HOST_PTR : 0),
                                       bytes, buffer->data, &code);
    BV_PASS_ON(outcome_of("clCreateBuffer", code));
    bv_pages addresses = {buffer->data, buffer->bytes};
    if (!buffer->data && bv_os_map(BV_MAP_ADDRESSES, BV_NO_DESCRIPTOR, buffer->bytes, &addresses)) {
        cl.clReleaseMemObject(buffer->handle);
        return (bv_outcome){"mmap", "out of address space", 0, true};
    }
    buffer->device_address = buffer->data = addresses.begin;
    return BV_DONE;
}

static bv_outcome wait_for_device(bv_gpu *gpu) { return CALL(clFinish, gpu->queue); }
static bv_outcome wait_for(bv_gpu *gpu, void *stream) { return wait_for_device(gpu); }

/* The driver keeps its own memory for the commands that still need it. */
static bv_outcome release(bevel_buffer *buffer) {
    if (buffer->kind == BEVEL_MEMORY_DEVICE)
        bv_os_unmap((bv_pages){buffer->data, buffer->bytes});
    else
        BV_PASS_ON(wait_for_device(buffer->gpu));
    return CALL(clReleaseMemObject, buffer->handle);
}

typedef struct place {
    void *buffer; /* NULL for no address, or that of an empty tensor */
    int64_t offset;
} place;

static place place_of(const void *address) {
    const bevel_buffer *buffer = bv_buffer_at(address);
    return buffer ? (place){buffer->handle, (const char *)address - buffer->data} : (place){0};
}

static bv_outcome copy_between(bv_gpu *gpu, place to, place from, int64_t bytes) {
    return CALL(clEnqueueCopyBuffer, gpu->queue, from.buffer, to.buffer, from.offset, to.offset,
                bytes, 0, NULL, NULL);
}

static bv_outcome copy(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes) {
    return copy_between(gpu, place_of(to), place_of(from), bytes);
}

/* A write that lets go of `from` waits for the whole queue, which a small one is spared. */
static bv_outcome upload(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes) {
    const place target = place_of(to);
    if (bytes > LARGEST_STAGED_UPLOAD)
        return CALL(clEnqueueWriteBuffer, gpu->queue, target.buffer, true, target.offset, bytes,
                    from, 0, NULL, NULL);
    int32_t code;
    void *staged = cl.clCreateBuffer(gpu->context, CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR, bytes,
                                     (void *)from, &code);
    BV_PASS_ON(outcome_of("clCreateBuffer", code));
    const bv_outcome copied = copy_between(gpu, target, (place){staged, 0}, bytes);
    const bv_outcome released = CALL(clReleaseMemObject, staged);
    return copied.failed ? copied : released;
}

static bv_outcome download(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes) {
    const place source = place_of(from);
    return CALL(clEnqueueReadBuffer, gpu->queue, source.buffer, true, source.offset, bytes, to, 0,
                NULL, NULL);
}

static bv_outcome zero(bv_gpu *gpu, void *stream, void *address, int64_t bytes) {
    const place target = place_of(address);
    const size_t pattern = (target.offset | bytes) % 4 ? 1 : 4;
    return CALL(clEnqueueFillBuffer, gpu->queue, target.buffer, &(uint32_t){0}, pattern,
                target.offset, bytes, 0, NULL, NULL);
}

static bv_outcome unload(bv_gpu *gpu, bv_function *function) {
    if (function->handle)
        BV_PASS_ON(CALL(clReleaseKernel, function->handle));
    return CALL(clReleaseProgram, function->module);
}

static bv_outcome build(bv_gpu *gpu, bv_function *function) {
    uint64_t floats, local_bytes;
    size_t threads;
    int32_t code;
    BV_PASS_ON(ask(gpu, CL_DEVICE_SINGLE_FP_CONFIG, &floats, sizeof floats));
    const char *options = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
                              ? "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt"
                              : "-cl-std=CL1.2 -w";
    BV_PASS_ON(CALL(clBuildProgram, function->module, 1, &gpu->handle, options, NULL, NULL));
    function->handle = cl.clCreateKernel(function->module, BV_ENTRY_NAME, &code);
    BV_PASS_ON(outcome_of("clCreateKernel", code));
    BV_PASS_ON(CALL(clGetKernelWorkGroupInfo, function->handle, gpu->handle,
                    CL_KERNEL_WORK_GROUP_SIZE, sizeof threads, &threads, NULL));
    BV_PASS_ON(CALL(clGetKernelWorkGroupInfo, function->handle, gpu->handle,
                    CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL));
    function->most_threads = (int)threads;
    function->local_bytes = (int64_t)local_bytes;
    return BV_DONE;
}

static char *build_log(const bv_gpu *gpu, void *program) {
    size_t size;
    if (cl.clGetProgramBuildInfo(program, gpu->handle, CL_PROGRAM_BUILD_LOG, 0, NULL, &size) != 0)
        return NULL;
    char *log = calloc(size + 1, 1);
    if (log)
        cl.clGetProgramBuildInfo(program, gpu->handle, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    return log;
}

/* Has no bytes if the driver gives none. */
static bv_program_binary binary_of(void *program) {
    bv_program_binary b = {0};
    if (cl.clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof b.size, &b.size, NULL) == 0 &&
        b.size > 0 && (b.bytes = malloc(b.size)) &&
        cl.clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof b.bytes, &b.bytes, NULL) == 0)
        return b;
    free(b.bytes);
    return (bv_program_binary){0};
}

static bv_outcome compile(bv_gpu *gpu, const char *text, bool wants_binary, bv_function *function,
                          bv_program_binary *binary, char **log) {
    int32_t code;
    *function =
        (bv_function){.module = cl.clCreateProgramWithSource(gpu->context, 1, &text, NULL, &code)};
    BV_PASS_ON(outcome_of("clCreateProgramWithSource", code));
    const bv_outcome outcome = build(gpu, function);
    if (outcome.failed) {
        *log = build_log(gpu, function->module);
        unload(gpu, function);
    } else if (wants_binary) {
        *binary = binary_of(function->module);
    }
    return outcome;
}

static bv_outcome load(bv_gpu *gpu, bv_program_binary binary, bv_function *function) {
    int32_t code;
    *function =
        (bv_function){.module = cl.clCreateProgramWithBinary(
                          gpu->context, 1, &gpu->handle, &binary.size, &binary.bytes, NULL, &code)};
    BV_PASS_ON(outcome_of("clCreateProgramWithBinary", code));
    const bv_outcome outcome = build(gpu, function);
    if (outcome.failed)
        unload(gpu, function);
    return outcome;
}

static bv_outcome enqueue(bv_gpu *gpu, void *kernel, size_t all_threads, size_t threads,
                          const bv_argument *arguments, int count) {
    uint32_t index = 0;
    for (const bv_argument *a = arguments; a < arguments + count; a++) {
        if (a->kind != BV_POINTER) {
            BV_PASS_ON(CALL(clSetKernelArg, kernel, index++, a->size, bv_value_of(a)));
            continue;
        }
        const place at = place_of(a->pointer);
        BV_PASS_ON(CALL(clSetKernelArg, kernel, index++, sizeof at.buffer, &at.buffer));
        BV_PASS_ON(CALL(clSetKernelArg, kernel, index++, sizeof at.offset, &at.offset));
    }
    BV_PASS_ON(CALL(clEnqueueNDRangeKernel, gpu->queue, kernel, 1, NULL, &all_threads, &threads, 0,
                    NULL, NULL));
    return CALL(clFlush, gpu->queue);
}

/* A kernel object holds its arguments, so it serves one thread at a time. */
static bv_outcome launch(bv_gpu *gpu, void *stream, const bv_function *function, int64_t groups,
                         int threads, const bv_argument *arguments, int count) {
    bv_os_lock(&gpu->lock);
    const bv_outcome outcome =
        enqueue(gpu, function->handle, groups * threads, threads, arguments, count);
    bv_os_unlock(&gpu->lock);
    return outcome;
}

const bv_driver bv_opencl_driver = {
    .type = BEVEL_DEVICE_OPENCL,
    .start = start,
    .describe = describe,
    .open = open_device,
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .download = download,
    .copy = copy,
    .zero = zero,
    .wait = wait_for,
    .wait_for_device = wait_for_device,
    .compile = compile,
    .load = load,
    .unload = unload,
    .launch = launch,
};
