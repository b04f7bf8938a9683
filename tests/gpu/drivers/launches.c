/* The launch planner, and the calls that are refused. */
#include "drivers.h"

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

int test_launches(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(launches_keep_within_the_limits),
        cmocka_unit_test(a_kernel_that_cannot_fit_is_refused),
        cmocka_unit_test(a_compiler_s_error_reaches_the_caller),
        cmocka_unit_test(a_forked_child_is_refused),
        cmocka_unit_test(mixed_devices_are_refused),
    };
    return cmocka_run_group_tests_name("launches", tests, open_group, close_group);
}
