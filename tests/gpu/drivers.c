/* The host side of a back end, against its driver's double. The argument is "cuda" or "hip". */
#include "../c/support.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "double/controls.h"
#include "gpu/gpu.h"
#include "gpu_sources/probe.h"

enum { COUNT = 1000 };

static bevel_device roomy, cramped;
static const bevel_device host = {BEVEL_DEVICE_CPU, 0};
static controls *driver;

#define ON(device, data, dtype, ...)                                                               \
    ((bevel_tensor[]){bevel_dense_on(device, data, dtype, BV_COUNT(((int64_t[]){__VA_ARGS__})),    \
                                     (int64_t[]){__VA_ARGS__})})
#define STREAM(number) ((void *)(number)) // NOLINT(performance-no-int-to-ptr)

/* An operator as the families write them: out = x + 1, where a negative x is a fault. */
static bevel_status add_one_as(bevel_context *context, const bevel_tensor *x,
                               const bevel_tensor *out, bv_launch launch) {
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

static bevel_status add_one(bevel_context *context, const bevel_tensor *x,
                            const bevel_tensor *out) {
    return add_one_as(context, x, out, (bv_launch){0});
}

/* COUNT numbers on a device, from 0. */
typedef struct numbers {
    bevel_buffer *buffer;
    bevel_tensor tensor;
} numbers;

static numbers new_numbers(bevel_context *context, bevel_device device) {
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

static void expect_from(bevel_context *context, numbers n, int64_t first) {
    int64_t values[COUNT];
    assert_ok(bevel_copy(context, &n.tensor, TENSOR(values, BEVEL_INT64, COUNT)));
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(values[i], first + i);
    bevel_buffer_destroy(n.buffer);
}

static void set_element(bevel_context *context, numbers n, int index, int64_t value) {
    assert_ok(bevel_copy(context, TENSOR(&value, BEVEL_INT64, 1),
                         ON(n.tensor.device, (int64_t *)n.tensor.data + index, BEVEL_INT64, 1)));
}

/* ---- Failures ---- */

/* Touches every kind of driver call. What it holds is the caller's to release. */
static bevel_status whole_job(bevel_context *context, bevel_buffer *held[3]) {
    const bevel_memory_kind kinds[] = {BEVEL_MEMORY_HOST_MAPPED, BEVEL_MEMORY_MANAGED,
                                       BEVEL_MEMORY_DEVICE};
    for (int i = 0; i < 3; i++)
        BV_TRY(bevel_buffer_create(context, roomy, kinds[i], 64, NULL, &held[i]));
    const bevel_tensor *mapped = TENSOR(bevel_buffer_data(held[0]), BEVEL_INT32, 8),
                       *managed = ON(roomy, bevel_buffer_data(held[1]), BEVEL_INT64, 8),
                       *plain = ON(roomy, bevel_buffer_data(held[2]), BEVEL_INT64, 8);
    int64_t values[8] = {0};
    BV_TRY(bevel_copy(context, TENSOR(values, BEVEL_INT64, 8), plain));
    BV_TRY(bevel_managed_advise(context, managed, BEVEL_ADVISE_PREFERRED, roomy));
    BV_TRY(bevel_managed_prefetch(context, managed, roomy));
    BV_TRY(add_one(context, mapped, managed));
    BV_TRY(bevel_context_set_stream(context, roomy, STREAM(1)));
    BV_TRY(add_one(context, managed, plain));
    BV_TRY(bevel_copy(context, plain, TENSOR(values, BEVEL_INT64, 8)));
    return values[0] == 2 && values[7] == 2 ? BEVEL_OK : BEVEL_ERROR_VALUE;
}

static bool run_job(bevel_context *context, int failing_call) {
    bevel_buffer *held[3] = {NULL};
    driver->calls_until_failure = failing_call;
    const bevel_status status = whole_job(context, held);
    const bool was_reached = failing_call > 0 && driver->calls_until_failure == 0;
    driver->calls_until_failure = 0;
    const char *message = bevel_context_message(context);
    /* A device that could not be described is just left out. */
    const bool is_right =
        !was_reached || status == BEVEL_OK
            ? status == BEVEL_OK &&
                  (!was_reached ||
                   bevel_gpu_describe(context, cramped, (bevel_gpu_info[]){bevel_gpu_no_info()}) !=
                       BEVEL_OK)
            : status == BEVEL_ERROR_DEVICE && strstr(message, driver->failed_call) &&
                  strstr(message, "the double refuses");
    if (!is_right)
        fprintf(stderr, "call %d, %s: status %d, '%s'\n", failing_call, driver->failed_call, status,
                message);
    for (int i = 0; i < 3; i++)
        bevel_buffer_destroy(held[i]);
    return is_right;
}

enum { NO_CALL_FAILED = 2 };

static int fail_one_call(int call) {
    bevel_context *context = new_context(NULL, 1);
    driver->failure = 999;
    bool is_right = run_job(context, call);
    const bool was_reached = driver->failed_call != NULL;
    if (bevel_gpu_count(context, roomy.type, &(int32_t){0}) == BEVEL_OK)
        is_right &= run_job(context, 0);
    bevel_context_destroy(context);
    const bool is_clean = !driver->allocations && !driver->pending &&
                          (!driver->events || strstr(driver->failed_call, "Destroy")) &&
                          (!driver->programs || strstr(driver->failed_call, "Destroy"));
    return !is_right || !is_clean ? EXIT_FAILURE : was_reached ? EXIT_SUCCESS : NO_CALL_FAILED;
}

static int exit_status_of(int (*work)(int), int argument) {
    const pid_t child = fork();
    if (child == 0)
        _exit(work(argument));
    int status;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

/* Each in a process of its own, since a back end starts only once. */
static void each_driver_call_may_fail(void **state) {
    int call = 1, status;
    while ((status = exit_status_of(fail_one_call, call)) == EXIT_SUCCESS)
        call++;
    if (status != NO_CALL_FAILED)
        fail_msg("status %d where call %d fails", status, call);
    assert_true(call > 60);
}

static int count_compilations(int unused) {
    return run_job(new_context(NULL, 1), 0) ? driver->compilations : 99;
}

static void kernels_are_cached_and_damage_is_a_miss(void **state) {
    char folder[256], pattern[300];
    snprintf(folder, sizeof folder, "%s/cache-%d/made", getenv("DOUBLE_PROGRAMS"), getpid());
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    setenv("BEVEL_CACHE_DIR", folder, 1);
    assert_int_equal(exit_status_of(count_compilations, 0), 2);
    assert_int_equal(exit_status_of(count_compilations, 0), 0);

    glob_t entries;
    assert_int_equal(glob(pattern, 0, NULL, &entries), 0);
    assert_int_equal(entries.gl_pathc, 2);
    assert_int_equal(truncate(entries.gl_pathv[0], 100), 0);
    FILE *file = fopen(entries.gl_pathv[1], "r+b");
    fseek(file, -200, SEEK_END);
    fputs("damage", file);
    fclose(file);
    assert_int_equal(exit_status_of(count_compilations, 0), 2);
    assert_int_equal(chmod(entries.gl_pathv[0], 0666), 0);
    assert_int_equal(exit_status_of(count_compilations, 0), 1);
    globfree(&entries);

    setenv("BEVEL_CACHE_DIR", "/dev/null/nowhere", 1);
    assert_int_equal(exit_status_of(count_compilations, 0), 2);
    setenv("BEVEL_CACHE_DIR", "", 1);
}

static const struct {
    int compute_capability, driver_version, compiler;
    const char *target; /* NULL if there is none */
} generations[] = {{70, 13000, 12, "sm_70"},
                   {100, 13000, 13, "sm_100"},
                   {130, 13000, 13, "compute_121"},
                   {100, 12080, 12, "compute_90"},
                   {35, 13000, 0, NULL}};

static int compile_for_generation(int index) {
    driver->limits[0].compute_capability = generations[index].compute_capability;
    driver->driver_version = generations[index].driver_version;
    bevel_context *context = new_context(NULL, 1);
    const numbers n = new_numbers(context, roomy);
    const bevel_status status = add_one(context, &n.tensor, &n.tensor);
    if (!generations[index].target)
        return !strstr(bevel_context_message(context), "no NVRTC here compiles for this GPU");
    return status != BEVEL_OK || driver->last_compiler != generations[index].compiler ||
           strcmp(driver->last_target, generations[index].target) != 0;
}

static void a_gpu_may_be_older_or_newer_than_the_compiler(void **state) {
    for (int i = 0; i < BV_COUNT(generations) && roomy.type == BEVEL_DEVICE_CUDA; i++)
        assert_int_equal(exit_status_of(compile_for_generation, i), 0);
}

static void a_compiler_s_error_reaches_the_caller(void **state) {
    const numbers n = new_numbers(*state, roomy);
    const bv_launch broken = {.source = (const char *[]){"#error something is amiss\n", NULL}};
    assert_refused(*state, add_one_as(*state, &n.tensor, &n.tensor, broken), BEVEL_ERROR_DEVICE,
                   "something is amiss");
    expect_from(*state, n, 0);
}

static int use_after_fork(int unused) {
    bevel_context *context = new_context(NULL, 1);
    bevel_buffer *buffer;
    return bevel_buffer_create(context, roomy, BEVEL_MEMORY_DEVICE, 8, NULL, &buffer) !=
               BEVEL_ERROR_DEVICE ||
           !strstr(bevel_context_message(context), "fork");
}

static void a_forked_child_is_refused(void **state) {
    expect_from(*state, new_numbers(*state, roomy), 0);
    assert_int_equal(exit_status_of(use_after_fork, 0), 0);
}

/* ---- The planner ---- */

static void launches_keep_within_the_limits(void **state) {
    const bool is_cuda = roomy.type == BEVEL_DEVICE_CUDA; /* which has dynamic local memory */
    const struct {
        bevel_device device;
        bv_launch launch;
        int threads, groups;
    } cases[] = {
        {roomy, {0}, 256, 4},
        {roomy, {.threads = 1024}, 1024, 1},
        {roomy, {.local_bytes_per_thread = 300}, is_cuda ? 256 : 128, is_cuda ? 4 : 8},
        {roomy, {.local_bytes_per_thread = 1000}, is_cuda ? 128 : 32, is_cuda ? 8 : 32},
        {cramped, {0}, 64, 3}, /* the device allows 128, but the compiled kernel does not */
    };
    for (int i = 0; i < BV_COUNT(cases); i++) {
        const numbers n = new_numbers(*state, cases[i].device);
        assert_ok(add_one_as(*state, &n.tensor, &n.tensor, cases[i].launch));
        const int compilations = driver->compilations;
        const numbers other = new_numbers(*state, cases[i].device);
        assert_ok(add_one_as(*state, &n.tensor, &other.tensor, cases[i].launch));
        assert_int_equal(driver->compilations, compilations);
        assert_int_equal(driver->last_threads, cases[i].threads);
        assert_int_equal(driver->last_groups, cases[i].groups);
        expect_from(*state, other, 2);
        expect_from(*state, n, 1);
    }
}

static void a_kernel_that_cannot_fit_is_refused(void **state) {
    const numbers n = new_numbers(*state, cramped);
    const int modules = driver->modules;
    assert_refused(*state,
                   add_one_as(*state, &n.tensor, &n.tensor,
                              (bv_launch){.threads = 128, .fewest_threads = 128}),
                   BEVEL_ERROR_DEVICE, "allows 64 threads");
    assert_refused(*state,
                   add_one_as(*state, &n.tensor, &n.tensor, (bv_launch){.local_bytes = 40000}),
                   BEVEL_ERROR_DEVICE, "32768 bytes");
    assert_int_equal(driver->modules, modules);
    expect_from(*state, n, 0);
}

/* The child never waits, so the double never runs this grid. */
static int launch_a_huge_grid(int unused) {
    bevel_context *context = new_context(NULL, 1);
    const numbers n = new_numbers(context, roomy), out = new_numbers(context, roomy);
    const bevel_status status =
        add_one_as(context, &n.tensor, &out.tensor, (bv_launch){.items = INT64_C(1) << 45});
    return status != BEVEL_OK ||
           driver->last_groups !=
               (roomy.type == BEVEL_DEVICE_HIP ? (int)(UINT32_MAX / 256) : INT32_MAX);
}

static void the_grid_is_capped(void **state) {
    assert_int_equal(exit_status_of(launch_a_huge_grid, 0), 0);
}

/* ---- Streams and faults ---- */

static void warm_calls_only_enqueue_and_follow_the_stream(void **state) {
    const numbers n = new_numbers(*state, roomy);
    assert_ok(add_one(*state, &n.tensor, &n.tensor));
    const controls before = *driver;
    /* The double drains stream 2 first, unless it has been told to wait. */
    assert_ok(bevel_context_set_stream(*state, roomy, STREAM(2)));
    assert_ok(add_one(*state, &n.tensor, &n.tensor));
    assert_int_equal(driver->launches[2], before.launches[2] + 1);
    assert_int_equal(driver->waits, before.waits);
    assert_int_equal(driver->allocations, before.allocations);
    expect_from(*state, n, 2);
    assert_ok(bevel_context_set_stream(*state, roomy, NULL));
    assert_refused(*state, bevel_context_set_stream(*state, roomy, STREAM(7)), BEVEL_ERROR_DEVICE,
                   "IsCapturing");
    assert_refused(*state, bevel_context_set_stream(*state, host, STREAM(1)), BEVEL_ERROR_DEVICE,
                   "CPU");
}

static void a_failed_draw_leaves_the_generator(void **state) {
    const numbers n = new_numbers(*state, roomy);
    bevel_generator *generator;
    assert_ok(bevel_generator_create(*state, 1, &generator));
    assert_ok(bevel_generator_set_offset(NULL, generator, 40));
    const bevel_draw draw = bevel_draw_from(generator);
    driver->failure = 999; /* an unknown error, to both vendors */
    driver->calls_until_failure = 1;
    const bevel_status status = bevel_random_integers(*state, &draw, 0, 9, &n.tensor, NULL);
    assert_refused(*state, status, BEVEL_ERROR_DEVICE, driver->failed_call);
    assert_int_equal(bevel_generator_offset(generator), 40);
    bevel_generator_destroy(generator);
    expect_from(*state, n, 0);
}

static void a_fault_is_reported_once_by_the_next_wait(void **state) {
    const numbers n = new_numbers(*state, roomy), out = new_numbers(*state, roomy);
    int64_t values[COUNT];
    set_element(*state, n, 700, -5);
    assert_ok(add_one(*state, &n.tensor, &out.tensor));
    assert_refused(*state, bevel_synchronize(*state), BEVEL_ERROR_INDEX, "x[700] is -5");
    assert_ok(bevel_synchronize(*state));

    assert_ok(add_one(*state, &n.tensor, &out.tensor));
    const int downloads = driver->downloads;
    assert_refused(*state, bevel_copy(*state, &out.tensor, TENSOR(values, BEVEL_INT64, COUNT)),
                   BEVEL_ERROR_INDEX, "x[700] is -5");
    assert_int_equal(driver->downloads, downloads + 1);
    assert_ok(bevel_copy(*state, &out.tensor, TENSOR(values, BEVEL_INT64, COUNT)));
    assert_true(values[699] == 700 && values[700] == 700 && values[701] == 702);
    bevel_buffer_destroy(n.buffer);
    bevel_buffer_destroy(out.buffer);
}

static void length_per_key_costs_one_copy(void **state) {
    const numbers lengths = new_numbers(*state, roomy);
    int64_t per_key[2], offsets[3];
    const int downloads = driver->downloads;
    assert_ok(bevel_length_per_key(*state, &lengths.tensor, NULL, TENSOR(per_key, BEVEL_INT64, 2),
                                   TENSOR(offsets, BEVEL_INT64, 3)));
    assert_int_equal(driver->downloads, downloads + 1);
    assert_true(per_key[0] == 499 * 250 && offsets[2] == 999 * 500);
    bevel_buffer_destroy(lengths.buffer);
}

static void mixed_devices_are_refused(void **state) {
    const numbers a = new_numbers(*state, roomy), b = new_numbers(*state, cramped);
    int64_t values[COUNT];
    assert_refused(*state, add_one(*state, &b.tensor, &a.tensor), BEVEL_ERROR_DEVICE,
                   ":1, but out is on");
    assert_refused(*state, add_one(*state, TENSOR(values, BEVEL_INT64, COUNT), &a.tensor),
                   BEVEL_ERROR_DEVICE, "x is on the CPU, but out");
    assert_refused(*state, add_one(*state, &a.tensor, TENSOR(values, BEVEL_INT64, COUNT)),
                   BEVEL_ERROR_DEVICE, "but out is on the CPU");
    assert_refused(*state, bevel_copy(*state, &a.tensor, &b.tensor), BEVEL_ERROR_DEVICE,
                   "one device");
    assert_refused(*state, bevel_prefault(*state, &a.tensor, false), BEVEL_ERROR_DEVICE,
                   "only on the CPU");
    assert_refused(
        *state,
        add_one(*state, &a.tensor, ON(((bevel_device){roomy.type, 2}), values, BEVEL_INT64, 1)),
        BEVEL_ERROR_DEVICE, "there is no");
    expect_from(*state, a, 0);
    expect_from(*state, b, 0);
}

typedef struct worker {
    pthread_t thread;
    bevel_context *context;
    numbers a, b;
    int failures;
} worker;

static void *add_many_times(void *argument) {
    worker *w = argument;
    for (int i = 0; i < 10; i++)
        w->failures += add_one(w->context, &w->a.tensor, &w->b.tensor) ||
                       add_one(w->context, &w->b.tensor, &w->a.tensor) ||
                       bevel_synchronize(w->context);
    return NULL;
}

static void threads_share_a_device(void **state) {
    worker workers[3];
    for (worker *w = workers; w < workers + 3; w++) {
        bevel_context *context = new_context(NULL, 1);
        *w = (worker){
            .context = context, .a = new_numbers(context, roomy), .b = new_numbers(context, roomy)};
    }
    for (worker *w = workers; w < workers + 3; w++)
        pthread_create(&w->thread, NULL, add_many_times, w);
    for (worker *w = workers; w < workers + 3; w++)
        pthread_join(w->thread, NULL);
    for (worker *w = workers; w < workers + 3; w++) {
        assert_int_equal(w->failures, 0);
        expect_from(w->context, w->a, 20);
        expect_from(w->context, w->b, 19);
        bevel_context_destroy(w->context);
    }
}

static void a_fault_outlives_its_context(void **state) {
    bevel_context *context = new_context(NULL, 1);
    const numbers n = new_numbers(context, roomy);
    set_element(context, n, 3, -8);
    assert_ok(add_one(context, &n.tensor, &n.tensor));
    bevel_context_destroy(context);
    context = new_context(NULL, 1);
    assert_refused(context, bevel_synchronize(context), BEVEL_ERROR_INDEX, "x[3] is -8");
    assert_ok(bevel_synchronize(context));
    bevel_context_destroy(context);
    bevel_buffer_destroy(n.buffer);
}

/* ---- Scratch, tables and graphs ---- */

/* An allocator as torch's under capture: what a call releases stays the graph's. */
typedef struct lender {
    bevel_buffer *buffer;
    int64_t used;
    int loans, outstanding;
    void *last_stream;
} lender;

enum { LENDER_BYTES = 4 << 20 };

static void *lend(void *user, bevel_device device, void *stream, size_t bytes, void **owner) {
    lender *l = user;
    if (l->used + (int64_t)bytes > LENDER_BYTES)
        return NULL;
    l->loans++;
    l->outstanding++;
    l->last_stream = stream;
    l->used += (int64_t)bytes;
    *owner = l;
    return (char *)bevel_buffer_data(l->buffer) + l->used - bytes;
}

static void take_back(void *user, bevel_device device, void *stream, void *owner) {
    ((lender *)owner)->outstanding--;
}

/* On stream 1. */
static bevel_context *new_lent_context(bevel_context *other, lender *l) {
    *l = (lender){0};
    assert_ok(
        bevel_buffer_create(other, roomy, BEVEL_MEMORY_DEVICE, LENDER_BYTES, NULL, &l->buffer));
    bevel_context *context = new_context(NULL, 1);
    assert_ok(bevel_context_set_stream(context, roomy, STREAM(1)));
    assert_ok(bevel_context_set_device_allocator(context, roomy,
                                                 &(bevel_device_allocator){lend, take_back, l}));
    return context;
}

static void close_lent_context(bevel_context *context, lender *l) {
    assert_int_equal(l->outstanding, 0);
    bevel_context_destroy(context);
    bevel_buffer_destroy(l->buffer);
}

static struct graph *finish_capture(void) {
    struct graph *graph = driver->end_capture();
    assert_non_null(graph);
    return graph;
}

static void scratch_is_borrowed_for_one_call(void **state) {
    lender l;
    bevel_context *context = new_lent_context(*state, &l);
    const numbers n = new_numbers(context, roomy);
    const int allocations = driver->allocations;
    assert_ok(add_one(context, &n.tensor, &n.tensor)); /* which stages its output */
    assert_true(l.loans == 1 && l.outstanding == 0 && l.last_stream == STREAM(1));
    l.used = LENDER_BYTES;
    assert_refused(context, add_one(context, &n.tensor, &n.tensor), BEVEL_ERROR_MEMORY,
                   "the allocator cannot give");
    l.used = 8;
    assert_refused(context, add_one(context, &n.tensor, &n.tensor), BEVEL_ERROR_VALUE, "aligned");
    assert_int_equal(driver->allocations, allocations);
    assert_refused(
        context,
        bevel_context_set_device_allocator(context, roomy, &(bevel_device_allocator){lend}),
        BEVEL_ERROR_VALUE, "both");
    assert_refused(context,
                   bevel_context_set_device_allocator(context, host,
                                                      &(bevel_device_allocator){lend, take_back}),
                   BEVEL_ERROR_DEVICE, "CPU");
    expect_from(context, n, 1);
    close_lent_context(context, &l);
}

static bevel_status take_pieces(bevel_context *context, int64_t first, int64_t second) {
    void *piece;
    BV_CALL(context);
    BV_TRY(bv_gpu_enter(context, cramped));
    BV_TRY(bv_gpu_take(context, first, 1 << 20, &piece));
    return second ? bv_gpu_take(context, second, 1 << 20, &piece) : BEVEL_OK;
}

/* The card has 64 MiB. */
static void own_scratch_makes_way_and_is_capped(void **state) {
    bevel_context *context = new_context(NULL, 1);
    assert_ok(take_pieces(context, 1, 2));
    const int allocations = driver->allocations;
    assert_ok(bevel_synchronize(context));
    assert_int_equal(driver->allocations, allocations);
    assert_ok(take_pieces(context, 1, 30));
    assert_ok(take_pieces(context, 36, 0));
    assert_ok(bevel_synchronize(context));
    assert_int_equal(driver->allocations, allocations - 2);
    bevel_context_destroy(context);
}

enum { LONGEST_TABLE = 20000 };

/* out[i] = first + i, from two tables on the host that are spoiled before the kernel runs. */
static bevel_status count_by_tables(bevel_context *context, void *out, int64_t count,
                                    int64_t first) {
    static int64_t a[LONGEST_TABLE], b[1];
    BV_CALL(context);
    BV_TRY(bv_gpu_enter(context, roomy));
    for (int64_t i = 0; i < count; i++)
        a[i] = i;
    b[0] = first;
    const bevel_status status = bv_gpu_launch(
        context, &(bv_launch){bv_probe_source, "add_tables", .threads = 32, .groups = 1,
                              .arguments = {bv_pointer(out), bv_table(a, 8 * count),
                                            bv_integer(count), bv_table(b, 8), bv_integer(1)}});
    memset(a, 0x55, sizeof a);
    b[0] = -1;
    return status;
}

static void expect_count(bevel_context *context, void *out, int64_t count, int64_t first) {
    static int64_t values[LONGEST_TABLE];
    assert_ok(bevel_copy(context, ON(roomy, out, BEVEL_INT64, count),
                         TENSOR(values, BEVEL_INT64, count)));
    for (int64_t i = 0; i < count; i++)
        assert_int_equal(values[i], first + i);
}

static void tables_of_any_size_are_captured_and_small_ones_cost_nothing(void **state) {
    lender l;
    bevel_context *context = new_lent_context(*state, &l);
    bevel_buffer *buffer;
    assert_ok(bevel_buffer_create(context, roomy, BEVEL_MEMORY_DEVICE,
                                  sizeof(int64_t[LONGEST_TABLE]), NULL, &buffer));
    void *out = bevel_buffer_data(buffer);
    const int64_t counts[] = {1, 128, 129, 1001, LONGEST_TABLE};
    for (int i = 0; i < BV_COUNT(counts); i++) {
        const controls before = *driver;
        assert_ok(count_by_tables(context, out, counts[i], 7));
        if (counts[i] <= (roomy.type == BEVEL_DEVICE_CUDA ? 1001 : 128))
            assert_int_equal(driver->launches[1], before.launches[1] + 1);
        assert_int_equal(driver->uploads, before.uploads + (counts[i] == LONGEST_TABLE));
        expect_count(context, out, counts[i], 7);

        driver->begin_capture(0, 1);
        assert_ok(count_by_tables(context, out, counts[i], 40));
        struct graph *graph = finish_capture();
        expect_count(context, out, counts[i], 7);
        driver->replay(graph, 1);
        expect_count(context, out, counts[i], 40);
        driver->destroy_graph(graph);
    }
    bevel_buffer_destroy(buffer);
    close_lent_context(context, &l);
}

static void a_graph_outlives_its_context_and_reports_its_faults(void **state) {
    lender l;
    const numbers n = new_numbers(*state, roomy);
    bevel_context *context = new_lent_context(*state, &l);
    driver->begin_capture(0, 2); /* the context has made no call yet, and was on another stream */
    assert_ok(bevel_context_set_stream(context, roomy, STREAM(2)));
    assert_ok(add_one(context, &n.tensor, &n.tensor));
    assert_ok(bevel_context_set_stream(context, roomy, STREAM(1)));
    struct graph *graph = finish_capture();
    bevel_context_destroy(context);

    for (int i = 0; i < 3; i++)
        driver->replay(graph, 0);
    expect_count(*state, n.tensor.data, COUNT, 3);
    set_element(*state, n, 9, -2);
    driver->replay(graph, 0);
    assert_refused(*state, bevel_synchronize(*state), BEVEL_ERROR_INDEX, "x[9] is -2");
    assert_ok(bevel_synchronize(*state));
    driver->destroy_graph(graph);
    bevel_buffer_destroy(n.buffer);
    close_lent_context(NULL, &l);
}

static void what_cannot_be_captured_is_refused_and_breaks_nothing(void **state) {
    bevel_context *context = new_context(NULL, 1);
    const numbers n = new_numbers(context, roomy), out = new_numbers(context, roomy);
    bevel_buffer *managed, *second;
    int64_t values[COUNT];
    const bevel_tensor *on_host = TENSOR(values, BEVEL_INT64, COUNT);
    assert_ok(bevel_buffer_create(context, roomy, BEVEL_MEMORY_MANAGED, 8, NULL, &managed));
    assert_ok(bevel_context_set_stream(context, roomy, STREAM(1)));
    assert_ok(add_one(context, &out.tensor, &out.tensor));
    driver->begin_capture(0, 1);
    assert_refused(context, add_one(context, &n.tensor, &n.tensor), BEVEL_ERROR_DEVICE,
                   "bevel_device_allocator");
    assert_refused(context, bevel_synchronize(context), BEVEL_ERROR_DEVICE, "waits");
    assert_refused(context, bevel_copy(context, &n.tensor, on_host), BEVEL_ERROR_DEVICE, "waits");
    assert_refused(context, bevel_copy(context, on_host, &n.tensor), BEVEL_ERROR_DEVICE,
                   "from the host");
    assert_refused(context,
                   bevel_buffer_create(context, roomy, BEVEL_MEMORY_MANAGED, 8, NULL, &second),
                   BEVEL_ERROR_DEVICE, "waits");
    assert_refused(
        context,
        bevel_managed_prefetch(context, TENSOR(bevel_buffer_data(managed), BEVEL_INT64, 1), roomy),
        BEVEL_ERROR_DEVICE, "prefetch");
    assert_ok(add_one(context, &out.tensor, &n.tensor));
    struct graph *graph = finish_capture();
    driver->replay(graph, 1);
    expect_from(context, n, 2);
    expect_from(context, out, 1);
    driver->destroy_graph(graph);
    bevel_buffer_destroy(managed);
    bevel_context_destroy(context);
}

/* The device's numbers are those that the CPU draws next. */
static void expect_draw(bevel_context *context, numbers n, bevel_generator *twin) {
    int64_t ours[COUNT], theirs[COUNT];
    const bevel_draw draw = bevel_draw_from(twin);
    assert_ok(bevel_copy(context, &n.tensor, TENSOR(ours, BEVEL_INT64, COUNT)));
    assert_ok(
        bevel_random_integers(context, &draw, 0, 999, TENSOR(theirs, BEVEL_INT64, COUNT), NULL));
    assert_memory_equal(ours, theirs, sizeof ours);
}

static void a_captured_draw_advances_at_each_replay(void **state) {
    lender l;
    bevel_context *context = new_lent_context(*state, &l);
    const numbers a = new_numbers(context, roomy), b = new_numbers(context, roomy);
    bevel_generator *generator, *twin;
    assert_ok(bevel_generator_create(context, 5, &generator));
    assert_ok(bevel_generator_create(context, 5, &twin));
    const bevel_draw draw = bevel_draw_from(generator);
    assert_ok(bevel_random_integers(context, &draw, 0, 999, &a.tensor, NULL));
    expect_draw(context, a, twin);

    driver->begin_capture(0, 1);
    assert_ok(bevel_random_integers(context, &draw, 0, 999, &a.tensor, NULL));
    assert_refused(context,
                   bevel_random_integers(context, &draw, 0, 999, &b.tensor, &(bevel_drawn){0}),
                   BEVEL_ERROR_DEVICE, "each replay");
    assert_ok(bevel_random_integers(context, &draw, 0, 999, &b.tensor, NULL));
    struct graph *graph = finish_capture();
    for (int round = 0; round < 3; round++) {
        driver->replay(graph, 1);
        const uint64_t offset = bevel_generator_offset(generator);
        expect_draw(context, a, twin);
        expect_draw(context, b, twin);
        assert_int_equal(offset, bevel_generator_offset(twin));
        assert_ok(bevel_random_integers(context, &draw, 0, 999, &a.tensor, NULL));
        expect_draw(context, a, twin);
        if (round == 1) {
            bevel_generator_set_seed(generator, 6);
            bevel_generator_set_seed(twin, 6);
        }
    }
    bevel_generator_destroy(generator);
    driver->replay(graph, 1);
    expect_draw(context, a, twin);
    driver->destroy_graph(graph);
    bevel_generator_destroy(twin);
    bevel_buffer_destroy(a.buffer);
    bevel_buffer_destroy(b.buffer);
    close_lent_context(context, &l);
}

/* ---- Memory ---- */

static void host_mapped_memory_is_prefaulted_whatever_was_asked(void **state) {
    bevel_region_options options = bevel_region_defaults();
    options.prefault = false;
    options.pages = BEVEL_PAGES_BASE;
    bevel_buffer *buffer; /* the double aborts on a page that is missing */
    assert_ok(bevel_buffer_create(*state, roomy, BEVEL_MEMORY_HOST_MAPPED, (3 << 20) + 1, &options,
                                  &buffer));
    int64_t *values = (int64_t *)bevel_buffer_data(buffer) + 5;
    for (int i = 0; i < COUNT; i++)
        values[i] = 40 + i;
    const numbers out = new_numbers(*state, roomy), elsewhere = new_numbers(*state, cramped);
    assert_ok(add_one(*state, TENSOR(values, BEVEL_INT64, COUNT), &out.tensor));
    assert_refused(*state, add_one(*state, TENSOR(values, BEVEL_INT64, COUNT), &elsewhere.tensor),
                   BEVEL_ERROR_DEVICE, "x is on the CPU");
    assert_refused(*state, add_one(*state, TENSOR(values, BEVEL_INT64, 1 << 20), &out.tensor),
                   BEVEL_ERROR_DEVICE, "x is on the CPU");
    bevel_buffer_destroy(buffer); /* while the kernel is still waiting to read it */
    expect_from(*state, out, 41);
    expect_from(*state, elsewhere, 0);
}

static void managed_memory_stays_within_the_card(void **state) {
    const int64_t bytes = driver->limits[1].memory / 2 + 8;
    bevel_buffer *buffer, *second;
    assert_ok(bevel_buffer_create(*state, cramped, BEVEL_MEMORY_MANAGED, bytes, NULL, &buffer));
    assert_refused(*state,
                   bevel_buffer_create(*state, cramped, BEVEL_MEMORY_MANAGED, bytes, NULL, &second),
                   BEVEL_ERROR_MEMORY, "has free");
    assert_refused(*state,
                   bevel_buffer_create(*state, cramped, BEVEL_MEMORY_DEVICE, bytes, NULL, &second),
                   BEVEL_ERROR_MEMORY, "the double is out of memory");
    assert_null(second);
    char *data = bevel_buffer_data(buffer);
    assert_true(data[0] == 0 && data[bytes - 1] == 0);

    const bevel_tensor *part = TENSOR(data + 64, BEVEL_FLOAT32, 100);
    assert_ok(bevel_managed_advise(*state, part, BEVEL_ADVISE_ACCESSED_BY, cramped));
    assert_true(driver->last_advice == 5 && driver->last_place == 1 && driver->last_bytes == 400);
    assert_ok(bevel_managed_prefetch(*state, part, host));
    assert_int_equal(driver->last_place, -1);
    assert_refused(*state, bevel_managed_prefetch(*state, part, roomy), BEVEL_ERROR_DEVICE,
                   "the place");
    assert_refused(*state, bevel_managed_advise(*state, part, 0, host), BEVEL_ERROR_VALUE,
                   "advice");
    assert_refused(*state, bevel_managed_prefetch(*state, TENSOR(&second, BEVEL_UINT8, 1), host),
                   BEVEL_ERROR_VALUE, "not in Bevel's managed");
    bevel_buffer_destroy(buffer);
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
    const struct CMUnitTest tests[] = {
        /* These start the back end in children, so the parent must not have. */
        cmocka_unit_test(each_driver_call_may_fail),
        cmocka_unit_test(kernels_are_cached_and_damage_is_a_miss),
        cmocka_unit_test(the_grid_is_capped),
        cmocka_unit_test(a_gpu_may_be_older_or_newer_than_the_compiler),

        cmocka_unit_test(a_compiler_s_error_reaches_the_caller),
        cmocka_unit_test(a_forked_child_is_refused),
        cmocka_unit_test(launches_keep_within_the_limits),
        cmocka_unit_test(a_kernel_that_cannot_fit_is_refused),
        cmocka_unit_test(warm_calls_only_enqueue_and_follow_the_stream),
        cmocka_unit_test(a_fault_is_reported_once_by_the_next_wait),
        cmocka_unit_test(a_failed_draw_leaves_the_generator),
        cmocka_unit_test(mixed_devices_are_refused),
        cmocka_unit_test(threads_share_a_device),
        cmocka_unit_test(a_fault_outlives_its_context),
        cmocka_unit_test(scratch_is_borrowed_for_one_call),
        cmocka_unit_test(own_scratch_makes_way_and_is_capped),
        cmocka_unit_test(tables_of_any_size_are_captured_and_small_ones_cost_nothing),
        cmocka_unit_test(a_graph_outlives_its_context_and_reports_its_faults),
        cmocka_unit_test(what_cannot_be_captured_is_refused_and_breaks_nothing),
        cmocka_unit_test(a_captured_draw_advances_at_each_replay),
        cmocka_unit_test(host_mapped_memory_is_prefaulted_whatever_was_asked),
        cmocka_unit_test(managed_memory_stays_within_the_card),
        cmocka_unit_test(length_per_key_costs_one_copy),
    };
    const int failures = cmocka_run_group_tests(tests, open_group, close_group);
    const int lasting = 1; /* the page that graphs share with the host */
    const int leaks =
        driver->allocations - lasting + driver->events + driver->programs + driver->pending;
    if (leaks > 0)
        fprintf(stderr, "%d of the driver's objects were never released\n", leaks);
    return failures + leaks > 0;
}
