/* A context's own scratch, and host-mapped and managed memory. */
#include "drivers.h"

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

int test_memory(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(own_scratch_makes_way_and_is_capped),
        cmocka_unit_test(host_mapped_memory_is_prefaulted_whatever_was_asked),
        cmocka_unit_test(managed_memory_stays_within_the_card),
    };
    return cmocka_run_group_tests_name("memory", tests, open_group, close_group);
}
