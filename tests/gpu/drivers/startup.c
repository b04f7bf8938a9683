/* What needs a back end that has not started: failing calls, the cache, and the choice of a
 * compiler. Each starts it in a child, so the parent must not have. */
#include <glob.h>
#include <sys/stat.h>

#include "drivers.h"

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

int test_startup(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_driver_call_may_fail),
        cmocka_unit_test(kernels_are_cached_and_damage_is_a_miss),
        cmocka_unit_test(a_gpu_may_be_older_or_newer_than_the_compiler),
        cmocka_unit_test(the_grid_is_capped),
    };
    return cmocka_run_group_tests_name("startup", tests, open_group, close_group);
}
