#include "gpu/drivers/cuda_hip.h"

#include <stdio.h>
#include <stdlib.h>

static const bv_vendor *vendor_of(const bv_gpu *gpu) {
    return gpu->device.type == BEVEL_DEVICE_CUDA ? &bv_cuda : &bv_hip;
}

bv_outcome bv_vendor_outcome(const bv_vendor *v, const char *call, int code) {
    return code ? (bv_outcome){call, v->words(code), code, code == v->number.out_of_memory}
                : BV_DONE;
}

bv_outcome bv_compiler_outcome(const bv_compiler *c, const char *call, int code) {
    return code ? (bv_outcome){call, c->words(code), code, false} : BV_DONE;
}

#define CALL(v, field, ...) bv_vendor_outcome(v, (v)->name.field, (v)->call.field(__VA_ARGS__))
#define CALL_COMPILER(v, c, field, ...)                                                            \
    bv_compiler_outcome(c, (v)->name.field, (c)->call.field(__VA_ARGS__))

static bv_outcome first_failure(bv_outcome a, bv_outcome b) { return a.failed ? a : b; }

/* Returns the outcome of `work`, which runs with `gpu` current and may name its vendor `v`. */
#define RETURN_ON_DEVICE(gpu, work)                                                                \
    do {                                                                                           \
        const bv_vendor *v = vendor_of(gpu);                                                       \
        int previous = 0;                                                                          \
        BV_PASS_ON(v->enter(gpu, &previous));                                                      \
        const bv_outcome outcome = (work);                                                         \
        return first_failure(outcome, v->leave(previous));                                         \
    } while (0)

int bv_vendor_count(const bv_vendor *v, char reason[BV_REASON_SIZE]) {
    int count = 0;
    bv_outcome outcome = CALL(v, init, 0);
    if (!outcome.failed)
        outcome = CALL(v, device_count, &count);
    return outcome.failed || count < 1 ? bv_explain_absence(outcome, reason) : count;
}

static bv_outcome describe(bv_gpu *gpu) {
    const bv_vendor *v = vendor_of(gpu);
    bevel_gpu_info *info = &gpu->info;
    int groups, can_map, can_manage, major, minor, version, compiler[2] = {0};
    size_t memory;
    BV_PASS_ON(CALL(v, device, &gpu->number, gpu->device.id));
    const struct {
        int *answer, question;
    } attributes[] = {{&info->most_threads, v->number.most_threads},
                      {&info->local_bytes, v->number.local_bytes},
                      {&info->wave, v->number.wave},
                      {&info->multiprocessors, v->number.multiprocessors},
                      {&info->threads_per_multiprocessor, v->number.threads_per_multiprocessor},
                      {&groups, v->number.most_groups},
                      {&can_map, v->number.can_map},
                      {&can_manage, v->number.can_manage},
                      {&major, v->number.major},
                      {&minor, v->number.minor}};
    for (int i = 0; i < BV_COUNT(attributes); i++)
        BV_PASS_ON(CALL(v, attribute, attributes[i].answer, attributes[i].question, gpu->number));
    BV_PASS_ON(CALL(v, model, gpu->model, sizeof gpu->model - 1, gpu->number));
    BV_PASS_ON(CALL(v, total_memory, &memory, gpu->number));
    BV_PASS_ON(CALL(v, version, &version));
    BV_PASS_ON(v->choose_compiler(gpu, 10 * major + minor));
    const bv_compiler *c = gpu->handle;
    if (c)
        BV_PASS_ON(CALL_COMPILER(v, c, compiler_version, &compiler[0], &compiler[1]));
    info->memory = (int64_t)memory;
    info->most_groups = groups;
    info->has_float64 = true;
    info->has_host_mapped = can_map;
    info->has_managed = can_manage;
    gpu->most_grid_threads = v->most_grid_threads;
    snprintf(gpu->compiler, sizeof gpu->compiler, "%s %d %d.%d %.95s %.100s", v->name.compile,
             version, compiler[0], compiler[1], gpu->target, gpu->model);
    return BV_DONE;
}

static bv_outcome open_device(bv_gpu *gpu) {
    return vendor_of(gpu) == &bv_cuda ? bv_cuda_open(gpu) : BV_DONE;
}

/* ---- Memory ---- */

static bv_outcome wait_here(const bv_vendor *v) {
    return bv_vendor_outcome(v, v->name.wait_for_device, v->call.wait_for_device());
}

static bv_outcome release_here(const bv_vendor *v, bevel_buffer *buffer) {
    BV_PASS_ON(wait_here(v));
    return buffer->kind == BEVEL_MEMORY_HOST_MAPPED ? CALL(v, unmap, buffer->data)
                                                    : CALL(v, release, buffer->data);
}

static bv_outcome allocate_here(const bv_vendor *v, bevel_buffer *buffer) {
    void *address = NULL;
    if (buffer->kind == BEVEL_MEMORY_HOST_MAPPED) {
        BV_PASS_ON(
            CALL(v, map, buffer->data, buffer->bytes, v->number.portable | v->number.mapped));
        const bv_outcome outcome = CALL(v, mapped_address, &address, buffer->data, 0);
        if (outcome.failed)
            return first_failure(outcome, release_here(v, buffer));
    } else {
        BV_PASS_ON(buffer->kind == BEVEL_MEMORY_DEVICE
                       ? CALL(v, allocate, &address, buffer->bytes)
                       : CALL(v, allocate_managed, &address, buffer->bytes, v->number.any_stream));
        buffer->data = address;
    }
    buffer->device_address = address;
    return BV_DONE;
}

/* In the usual mode an allocation breaks a capture on any thread, lest the graph depend on it. */
static bv_outcome allocate_beside_captures(const bv_vendor *v, bevel_buffer *buffer) {
    int mode = v->number.relaxed;
    BV_PASS_ON(CALL(v, exchange_capture_mode, &mode));
    const bv_outcome outcome = allocate_here(v, buffer);
    return first_failure(outcome, CALL(v, exchange_capture_mode, &mode));
}

static bv_outcome allocate(bevel_buffer *buffer) {
    RETURN_ON_DEVICE(buffer->gpu, allocate_beside_captures(v, buffer));
}
static bv_outcome release(bevel_buffer *buffer) {
    RETURN_ON_DEVICE(buffer->gpu, release_here(v, buffer));
}

static bv_outcome free_memory(bv_gpu *gpu, int64_t *bytes) {
    size_t total;
    RETURN_ON_DEVICE(gpu, CALL(v, memory_info, (size_t *)bytes, &total));
}

/* bevel_advice has both vendors' numbers. */
static bv_outcome advise(bv_gpu *gpu, void *address, int64_t bytes, int advice, bool for_host) {
    RETURN_ON_DEVICE(
        gpu, CALL(v, advise, address, bytes, advice, for_host ? v->number.host : gpu->number));
}

static bv_outcome prefetch(bv_gpu *gpu, void *stream, void *address, int64_t bytes, bool to_host) {
    RETURN_ON_DEVICE(
        gpu, CALL(v, prefetch, address, bytes, to_host ? v->number.host : gpu->number, stream));
}

/* ---- Streams ---- */

static bv_outcome upload(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes) {
    RETURN_ON_DEVICE(gpu, CALL(v, upload, to, from, bytes, stream));
}

static bv_outcome download(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes) {
    RETURN_ON_DEVICE(gpu, CALL(v, download, to, from, bytes, stream));
}

static bv_outcome copy(bv_gpu *gpu, void *stream, void *to, const void *from, int64_t bytes) {
    RETURN_ON_DEVICE(gpu, CALL(v, copy, to, from, bytes, stream));
}

static bv_outcome zero(bv_gpu *gpu, void *stream, void *address, int64_t bytes) {
    RETURN_ON_DEVICE(gpu, CALL(v, fill, address, 0, bytes, stream));
}

static bv_outcome wait_for(bv_gpu *gpu, void *stream) {
    RETURN_ON_DEVICE(gpu, CALL(v, wait, stream));
}

static bv_outcome wait_for_device(bv_gpu *gpu) { RETURN_ON_DEVICE(gpu, wait_here(v)); }

static bv_outcome is_capturing_here(const bv_vendor *v, void *stream, bool *answer) {
    int status;
    BV_PASS_ON(CALL(v, is_capturing, stream, &status));
    *answer = status != v->number.not_capturing;
    return BV_DONE;
}

static bv_outcome is_capturing(bv_gpu *gpu, void *stream, bool *answer) {
    RETURN_ON_DEVICE(gpu, is_capturing_here(v, stream, answer));
}

static bv_outcome order_here(const bv_vendor *v, void *earlier, void *later) {
    void *event;
    BV_PASS_ON(CALL(v, create_event, &event, v->number.untimed));
    bv_outcome outcome = CALL(v, record_event, event, earlier);
    if (!outcome.failed)
        outcome = CALL(v, await_event, later, event, 0);
    return first_failure(outcome, CALL(v, destroy_event, event));
}

static bv_outcome order(bv_gpu *gpu, void *earlier, void *later) {
    RETURN_ON_DEVICE(gpu, order_here(v, earlier, later));
}

/* ---- Kernels ---- */

static bv_outcome inspect(const bv_vendor *v, bv_function *function) {
    int local_bytes;
    BV_PASS_ON(CALL(v, function, &function->handle, function->module, BV_ENTRY_NAME));
    BV_PASS_ON(CALL(v, function_attribute, &function->most_threads, v->number.function_threads,
                    function->handle));
    BV_PASS_ON(CALL(v, function_attribute, &local_bytes, v->number.function_local_bytes,
                    function->handle));
    function->local_bytes = local_bytes;
    return BV_DONE;
}

static bv_outcome load_here(const bv_vendor *v, bv_program_binary binary, bv_function *function) {
    BV_PASS_ON(CALL(v, load, &function->module, binary.bytes));
    const bv_outcome outcome = inspect(v, function);
    return outcome.failed ? first_failure(outcome, CALL(v, unload, function->module)) : outcome;
}

static bv_outcome load(bv_gpu *gpu, bv_program_binary binary, bv_function *function) {
    RETURN_ON_DEVICE(gpu, load_here(v, binary, function));
}
static bv_outcome unload(bv_gpu *gpu, bv_function *function) {
    RETURN_ON_DEVICE(gpu, CALL(v, unload, function->module));
}

static bv_outcome reserve_local(bv_gpu *gpu, const bv_function *function) {
    RETURN_ON_DEVICE(gpu, bv_cuda_reserve_local(function));
}

static bv_outcome run_compiler(const bv_gpu *gpu, void *program, bv_program_binary *binary,
                               char **log) {
    const bv_vendor *v = vendor_of(gpu);
    const bv_compiler *c = gpu->handle;
    const char *options[BV_MOST_OPTIONS + 1] = {[BV_MOST_OPTIONS] = gpu->target};
    size_t size;
    memcpy((void *)options, (const void *)v->options, sizeof v->options);
    const bv_outcome outcome =
        CALL_COMPILER(v, c, compile, program, BV_MOST_OPTIONS + (*gpu->target != '\0'), options);
    if (outcome.failed && c->call.log_size(program, &size) == 0 && (*log = calloc(size + 1, 1)))
        c->call.log(program, *log);
    BV_PASS_ON(outcome);
    BV_PASS_ON(CALL_COMPILER(v, c, binary_size, program, &binary->size));
    if (!(binary->bytes = malloc(binary->size)))
        return bv_no_host_memory();
    return CALL_COMPILER(v, c, binary, program, binary->bytes);
}

static bv_outcome compile_here(const bv_gpu *gpu, const char *text, bv_function *function,
                               bv_program_binary *binary, char **log) {
    const bv_vendor *v = vendor_of(gpu);
    const bv_compiler *c = gpu->handle;
    void *program;
    if (!c)
        return (bv_outcome){v->name.compile,
                            "no NVRTC here compiles for this GPU and driver: install the NVRTC of "
                            "a CUDA release that supports both",
                            0, false};
    BV_PASS_ON(CALL_COMPILER(v, c, create_program, &program, text, "bevel.cu", 0, NULL, NULL));
    const bv_outcome outcome = run_compiler(gpu, program, binary, log);
    BV_PASS_ON(first_failure(outcome, CALL_COMPILER(v, c, destroy_program, &program)));
    return load_here(v, *binary, function);
}

static bv_outcome compile(bv_gpu *gpu, const char *text, bool wants_binary, bv_function *function,
                          bv_program_binary *binary, char **log) {
    RETURN_ON_DEVICE(gpu, compile_here(gpu, text, function, binary, log));
}

/* The arguments go in one buffer, since early HIP takes no list of them. */
static bv_outcome launch(bv_gpu *gpu, void *stream, const bv_function *function, int64_t groups,
                         int threads, const bv_argument *arguments, int count) {
    _Alignas(16) char packed[BV_MOST_PARAMETER_BYTES];
    int64_t end = 0;
    for (const bv_argument *a = arguments; a < arguments + count; a++) {
        char *at = packed + bv_place_argument(a, &end);
        const int64_t bytes = a->kind == BV_TABLE ? a->table_bytes : a->size;
        if (bytes > 0)
            memcpy(at, bv_value_of(a), bytes);
    }
    size_t size = (size_t)end;
    const bv_vendor *vendor = vendor_of(gpu);
    intptr_t extra[] = {vendor->number.parameters, (intptr_t)packed, vendor->number.parameters_size,
                        (intptr_t)&size, vendor->number.parameters_end};
    RETURN_ON_DEVICE(gpu, CALL(v, launch, function->handle, (unsigned)groups, 1, 1, threads, 1, 1,
                               function->dynamic_local_bytes, stream, NULL, (void **)extra));
}

#define SHARED_ENTRIES                                                                             \
    .describe = describe, .open = open_device, .allocate = allocate, .release = release,           \
    .free_memory = free_memory, .advise = advise, .prefetch = prefetch, .upload = upload,          \
    .download = download, .copy = copy, .zero = zero, .wait = wait_for,                            \
    .wait_for_device = wait_for_device, .is_capturing = is_capturing, .order = order,              \
    .compile = compile, .load = load, .unload = unload, .launch = launch

const bv_driver bv_cuda_driver = {.type = BEVEL_DEVICE_CUDA,
                                  .start = bv_cuda_start,
                                  .reserve_local = reserve_local,
                                  SHARED_ENTRIES};
const bv_driver bv_hip_driver = {.type = BEVEL_DEVICE_HIP, .start = bv_hip_start, SHARED_ENTRIES};
