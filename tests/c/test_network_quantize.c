/* Conversion to int8: its arguments, its memory, and stopping it. */
#include <math.h>

#include "budget.h"

enum { WIDTH = 16, ROWS = 6 };

#define TRY(call)                                                                                  \
    if (status == BEVEL_OK)                                                                        \
    status = (call)

static void scatter(float *values, int count, uint32_t seed) {
    for (int i = 0; i < count; i++) {
        seed = seed * 1664525 + 1013904223;
        values[i] = (float)(seed >> 8) * 0x1p-23F - 1;
    }
}

static bevel_status add(bevel_context *context, bevel_graph *graph, const char *kind, const char *a,
                        const char *b, const char *output) {
    const char *inputs[] = {a, b};
    const bevel_node node = bevel_node_of(kind, inputs, b ? 2 : 1, &output, 1);
    return bevel_graph_add_node(context, graph, &node);
}

/* Two convolutions and a linear layer. */
static bevel_network *build(bevel_context *context) {
    float weights[WIDTH * WIDTH];
    bevel_graph *graph;
    bevel_network *network;
    scatter(weights, WIDTH * WIDTH, 1);
    assert_ok(bevel_graph_create(context, NULL, &graph));
    assert_ok(bevel_graph_add_input(
        context, graph, &(bevel_port){"x", BEVEL_FLOAT32, 4, (int64_t[]){-1, WIDTH, 1, 1}}));
    assert_ok(bevel_graph_add_constant(context, graph, "filters",
                                       TENSOR(weights, BEVEL_FLOAT32, WIDTH, WIDTH, 1, 1)));
    assert_ok(bevel_graph_add_constant(context, graph, "matrix",
                                       TENSOR(weights, BEVEL_FLOAT32, WIDTH, WIDTH)));
    assert_ok(add(context, graph, "Conv", "x", "filters", "first"));
    assert_ok(add(context, graph, "Conv", "first", "filters", "second"));
    assert_ok(add(context, graph, "Flatten", "second", NULL, "flat"));
    assert_ok(add(context, graph, "MatMul", "flat", "matrix", "y"));
    assert_ok(bevel_graph_add_output(context, graph, &(bevel_port){"y", {0}, -1}));
    assert_ok(bevel_graph_finish(context, graph, &network));
    return network;
}

static bevel_status add_sample(bevel_context *context, bevel_calibration *calibration) {
    float x[ROWS * WIDTH];
    scatter(x, ROWS * WIDTH, 2);
    const bevel_named_tensor input = {"x", *TENSOR(x, BEVEL_FLOAT32, ROWS, WIDTH, 1, 1)};
    return bevel_calibration_add(context, calibration, &input, 1);
}

/* The bound is tight enough that the search has to probe. */
static bevel_status convert(bevel_context *context, const bevel_network *network,
                            bevel_network **quantized) {
    bevel_quantize_options options = bevel_quantize_defaults();
    bevel_calibration *calibration;
    options.max_error = 0.008;
    *quantized = NULL;
    bevel_status status = bevel_calibration_create(context, network, &calibration);
    TRY(add_sample(context, calibration));
    TRY(bevel_network_quantize(context, network, calibration, &options, quantized));
    bevel_calibration_destroy(calibration);
    return status;
}

static void a_calibration_serves_several_conversions(void **state) {
    bevel_network *network = build(*state), *loose, *tight;
    bevel_calibration *calibration;
    bevel_quantize_options options = bevel_quantize_defaults();
    int64_t count;
    options.max_error = 1e-5;
    assert_ok(bevel_calibration_create(*state, network, &calibration));
    assert_ok(add_sample(*state, calibration));
    assert_ok(bevel_network_quantize(*state, network, calibration, &options, &tight));
    options.max_error = 1;
    assert_ok(bevel_network_quantize(*state, network, calibration, &options, &loose));
    assert_null(bevel_network_layers(network, &count));
    assert_null(bevel_network_errors(network));
    bevel_calibration_destroy(calibration);
    bevel_network_close(network);

    const bevel_network_layer *layers = bevel_network_layers(loose, &count);
    assert_int_equal(count, 3);
    assert_string_equal(layers[2].name, "y");
    assert_string_not_equal(layers[2].form, "float");
    assert_string_equal(bevel_network_layers(tight, NULL)[2].form, "float");
    assert_true(*bevel_network_errors(loose) > 0 && *bevel_network_errors(tight) == 0);
    bevel_network_close(loose);
    bevel_network_close(tight);
}

static void bad_arguments_are_refused(void **state) {
    bevel_network *network = build(*state), *other = build(*state), *quantized;
    bevel_calibration *calibration;
    bevel_quantize_options options = bevel_quantize_defaults();
    assert_ok(bevel_calibration_create(*state, network, &calibration));
    assert_refused(*state, bevel_calibration_add(*state, calibration, NULL, 1), BEVEL_ERROR_VALUE,
                   "inputs");
    assert_refused(*state, bevel_network_quantize(*state, network, calibration, NULL, &quantized),
                   BEVEL_ERROR_VALUE, "no samples");
    assert_refused(*state, bevel_network_quantize(*state, other, calibration, NULL, &quantized),
                   BEVEL_ERROR_VALUE, "another network");
    options.max_error = NAN;
    assert_refused(*state, bevel_network_quantize(*state, network, NULL, &options, &quantized),
                   BEVEL_ERROR_VALUE, "max_error");
    options = bevel_quantize_defaults();
    options.skip_count = 1;
    assert_refused(*state, bevel_network_quantize(*state, network, NULL, &options, &quantized),
                   BEVEL_ERROR_VALUE, "skip");
    assert_null(quantized);
    bevel_calibration_destroy(calibration);
    bevel_network_close(network);
    bevel_network_close(other);
}

static bool count_down(void *user) { return (*(int *)user)-- == 0; }

static void it_may_be_interrupted_anywhere(void **state) {
    budget b;
    bevel_context *context = counting_context(&b);
    bevel_network *network = build(context), *quantized = NULL;
    int polls = 0;
    for (; !quantized; polls++) {
        int left = polls;
        bevel_context_set_interrupt(context, count_down, &left);
        const bevel_status status = convert(context, network, &quantized);
        assert_int_equal(status, left < 0 ? BEVEL_ERROR_INTERRUPTED : BEVEL_OK);
    }
    assert_true(polls > 20);
    bevel_network_close(quantized);
    bevel_network_close(network);
    bevel_context_destroy(context);
    assert_int_equal(b.live, 0);
}

static void each_allocation_may_fail(void **state) {
    int failures = 0;
    for (bool failed = true; failed; failures += failed) {
        budget b;
        bevel_context *context = counting_context(&b);
        bevel_network *network = build(context), *quantized;
        b.left = failures;
        const bevel_status status = convert(context, network, &quantized);
        failed = b.left < 0;
        assert_int_equal(status, failed ? BEVEL_ERROR_MEMORY : BEVEL_OK);
        assert_true(failed == !quantized);
        bevel_network_close(quantized);
        bevel_network_close(network);
        bevel_context_destroy(context);
        assert_int_equal(b.live, 0);
    }
    assert_true(failures > 50);
}

/* Of a network whose last sample overflows the calibration, which must then tally a piece. */
static float error_after_overflow(int allocations, bool *failed) {
    enum { KEPT_PIECES = 1024 };
    budget b;
    bevel_context *context = counting_context(&b);
    bevel_network *network = build(context), *quantized;
    bevel_calibration *calibration;
    float x[WIDTH];
    const bevel_named_tensor input = {"x", *TENSOR(x, BEVEL_FLOAT32, 1, WIDTH, 1, 1)};
    assert_ok(bevel_calibration_create(context, network, &calibration));
    for (uint32_t seed = 0; seed <= KEPT_PIECES; seed++) {
        scatter(x, WIDTH, seed);
        b.left = seed < KEPT_PIECES ? INT32_MAX : allocations;
        if (bevel_calibration_add(context, calibration, &input, 1) != BEVEL_OK)
            assert_ok(bevel_calibration_add(context, calibration, &input, 1));
    }
    *failed = b.left < 0;
    b.left = INT32_MAX;
    assert_ok(bevel_network_quantize(context, network, calibration, NULL, &quantized));
    const float error = *bevel_network_errors(quantized);
    bevel_network_close(quantized);
    bevel_calibration_destroy(calibration);
    bevel_network_close(network);
    bevel_context_destroy(context);
    assert_int_equal(b.live, 0);
    return error;
}

static void a_sample_that_failed_can_be_added_again(void **state) {
    bool failed;
    const float undisturbed = error_after_overflow(INT32_MAX, &failed);
    int allocations = 0;
    do
        assert_true(error_after_overflow(allocations++, &failed) == undisturbed);
    while (failed);
    assert_true(allocations > 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_calibration_serves_several_conversions),
        cmocka_unit_test(bad_arguments_are_refused),
        cmocka_unit_test(it_may_be_interrupted_anywhere),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(a_sample_that_failed_can_be_added_again),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
