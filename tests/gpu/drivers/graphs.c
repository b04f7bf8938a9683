/* Scratch from a caller's allocator, tables from the host, and the graphs that capture them. */
#include "drivers.h"
#include "gpu_sources/probe.h"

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

int test_graphs(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scratch_is_borrowed_for_one_call),
        cmocka_unit_test(tables_of_any_size_are_captured_and_small_ones_cost_nothing),
        cmocka_unit_test(a_graph_outlives_its_context_and_reports_its_faults),
        cmocka_unit_test(what_cannot_be_captured_is_refused_and_breaks_nothing),
        cmocka_unit_test(a_captured_draw_advances_at_each_replay),
    };
    return cmocka_run_group_tests_name("graphs", tests, open_group, close_group);
}
