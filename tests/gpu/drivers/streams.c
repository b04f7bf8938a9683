/* Streams, threads, and the faults that a later wait reports. */
#include <pthread.h>

#include "drivers.h"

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

int test_streams(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(warm_calls_only_enqueue_and_follow_the_stream),
        cmocka_unit_test(a_failed_draw_leaves_the_generator),
        cmocka_unit_test(a_fault_is_reported_once_by_the_next_wait),
        cmocka_unit_test(length_per_key_costs_one_copy),
        cmocka_unit_test(threads_share_a_device),
        cmocka_unit_test(a_fault_outlives_its_context),
    };
    return cmocka_run_group_tests_name("streams", tests, open_group, close_group);
}
