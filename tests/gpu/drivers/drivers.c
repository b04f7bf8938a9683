/* The argument is "cuda" or "hip". */
#include "drivers.h"

#include <dlfcn.h>
#include <sys/wait.h>

#include "gpu_sources/probe.h"

bevel_device roomy, cramped;
const bevel_device host = {BEVEL_DEVICE_CPU, 0};
controls *driver;

bevel_status add_one_as(bevel_context *context, const bevel_tensor *x, const bevel_tensor *out,
                        bv_launch launch) {
    static const bv_fault negative = {BEVEL_ERROR_INDEX, "x[%" PRId64 "] is %" PRId64};
    bv_view from, to;
    void *input, *output;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, out, "out"));
    BV_TRY(bv_view_of(context, x, "x", BV_INDICES, &from));
    BV_TRY(bv_view_of(context, out, "out", BV_I64, &to));
    BV_TRY(bv_read(context, &from, BV_I64, &input));
    BV_TRY(bv_write(context, &to, BV_I64, &output));
    const bv_argument arguments[] = {bv_pointer(input), bv_pointer(output), bv_integer(to.count),
                                     bv_pointer(bv_gpu_faults(context)),
                                     bv_integer(bv_gpu_fault(context, &negative))};
    memcpy(launch.arguments, arguments, sizeof arguments);
    launch.source = launch.source ? launch.source : bv_probe_source;
    launch.kernel = "add_one";
    launch.items = launch.items ? launch.items : to.count;
    launch.local_bytes_per_thread += sizeof(int64_t);
    BV_TRY(bv_gpu_launch(context, &launch));
    return bv_call_end(context);
}

bevel_status add_one(bevel_context *context, const bevel_tensor *x, const bevel_tensor *out) {
    return add_one_as(context, x, out, (bv_launch){0});
}

numbers new_numbers(bevel_context *context, bevel_device device) {
    static const int64_t shape[] = {COUNT};
    int64_t values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = i;
    numbers n;
    assert_ok(
        bevel_buffer_create(context, device, BEVEL_MEMORY_DEVICE, sizeof values, NULL, &n.buffer));
    n.tensor = bevel_dense_on(device, bevel_buffer_data(n.buffer), BEVEL_INT64, 1, shape);
    assert_ok(bevel_copy(context, TENSOR(values, BEVEL_INT64, COUNT), &n.tensor));
    return n;
}

void expect_from(bevel_context *context, numbers n, int64_t first) {
    int64_t values[COUNT];
    assert_ok(bevel_copy(context, &n.tensor, TENSOR(values, BEVEL_INT64, COUNT)));
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(values[i], first + i);
    bevel_buffer_destroy(n.buffer);
}

void set_element(bevel_context *context, numbers n, int index, int64_t value) {
    assert_ok(bevel_copy(context, TENSOR(&value, BEVEL_INT64, 1),
                         ON(n.tensor.device, (int64_t *)n.tensor.data + index, BEVEL_INT64, 1)));
}

int exit_status_of(int (*work)(int), int argument) {
    const pid_t child = fork();
    if (child == 0)
        _exit(work(argument));
    int status;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

int main(int argc, char **argv) {
    const bool is_hip = argc > 1 && strcmp(argv[1], "hip") == 0;
    void *library = dlopen(is_hip ? "libamdhip64.so.7" : "libcuda.so.1", RTLD_NOW);
    if (!library || !(driver = dlsym(library, "double_controls"))) {
        fputs("the driver's double is not on LD_LIBRARY_PATH\n", stderr);
        return EXIT_FAILURE;
    }
    roomy = (bevel_device){is_hip ? BEVEL_DEVICE_HIP : BEVEL_DEVICE_CUDA, 0};
    cramped = (bevel_device){roomy.type, 1};
    setenv("BEVEL_CACHE_DIR", "", 1);
    int failures = test_startup(); /* first, while the back end has not started */
    failures += test_launches();
    failures += test_streams();
    failures += test_graphs();
    failures += test_memory();
    const int lasting = 1; /* the page that graphs share with the host */
    const int leaks =
        driver->allocations - lasting + driver->events + driver->programs + driver->pending;
    if (leaks > 0)
        fprintf(stderr, "%d of the driver's objects were never released\n", leaks);
    return failures + leaks > 0;
}
