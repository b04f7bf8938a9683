/* The builder, the planner and the runner, on nodes that only move data. */
#include "budget.h"

#define NAMES(...)                                                                                 \
    (const char *[]){__VA_ARGS__}, (int64_t)(sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *))

static bevel_status add(bevel_context *context, bevel_graph *graph, const char *kind,
                        const char *const *inputs, int64_t input_count, const char *output,
                        const char *attribute, int64_t value) {
    bevel_node node = bevel_node_of(kind, inputs, input_count, &output, 1);
    node.attributes = &(bevel_attribute){attribute, BEVEL_ATTRIBUTE_INTS, 1, &value};
    node.attribute_count = attribute != NULL;
    return bevel_graph_add_node(context, graph, &node);
}

#define TRY(call)                                                                                  \
    if (status == BEVEL_OK)                                                                        \
    status = (call)

/* y = concat(reshape(concat(x, x'), shape), c'), where ' transposes and `shape` is data. */
static bevel_status build(bevel_context *context, bevel_network **network) {
    static const int32_t constant[] = {-1, -2};
    bevel_graph *graph;
    *network = NULL;
    bevel_status status = bevel_graph_create(context, NULL, &graph);
    TRY(bevel_graph_add_input(context, graph,
                              &(bevel_port){"x", BEVEL_INT32, 2, (int64_t[]){-1, -1}}));
    TRY(bevel_graph_add_input(context, graph,
                              &(bevel_port){"shape", BEVEL_INT64, 1, (int64_t[]){2}}));
    TRY(bevel_graph_add_constant(context, graph, "c", TENSOR(constant, BEVEL_INT32, 2, 1)));
    TRY(add(context, graph, "Transpose", NAMES("c"), "c'", NULL, 0));
    TRY(add(context, graph, "Transpose", NAMES("x"), "x'", NULL, 0));
    TRY(add(context, graph, "Concat", NAMES("x", "x'"), "both", "axis", 1));
    TRY(add(context, graph, "Reshape", NAMES("both", "shape"), "z", NULL, 0));
    TRY(add(context, graph, "Reshape", NAMES("z", "shape"), "again", NULL, 0));
    TRY(add(context, graph, "Concat", NAMES("again", "c'"), "y", "axis", 0));
    TRY(bevel_graph_add_output(context, graph, &(bevel_port){"y", {0}, -1}));
    TRY(bevel_graph_add_output(context, graph, &(bevel_port){"x'", {0}, -1}));
    if (status == BEVEL_OK)
        return bevel_graph_finish(context, graph, network);
    bevel_graph_destroy(graph);
    return status;
}

static const int32_t square[] = {1, 2, 3, 4}, joined[] = {1, 2, 1, 3, 3, 4, 2, 4, -1, -2};

static bevel_status run(bevel_context *context, const bevel_network *network, const bevel_tensor *x,
                        int64_t rows, int64_t columns, const bevel_named_tensor **outputs) {
    const int64_t shape[] = {rows, columns};
    const bevel_named_tensor inputs[] = {{"shape", *TENSOR(shape, BEVEL_INT64, 2)}, {"x", *x}};
    return bevel_network_run(context, network, inputs, 2, outputs);
}

static void a_failed_guard_plans_the_rest_again(void **state) {
    budget b;
    bevel_context *context = counting_context(&b);
    bevel_network *network;
    const bevel_named_tensor *outputs;
    int64_t count;
    assert_ok(build(context, &network));
    bevel_network_nodes(network, &count);
    assert_int_equal(count, 5); /* the constant's transpose is folded */
    const int idle = b.live;
    for (int i = 0, made = 0; i < 12; i++) {
        assert_ok(
            run(context, network, TENSOR(square, BEVEL_INT32, 2, 2), i % 2 ? 4 : -1, 2, &outputs));
        assert_int_equal(outputs[0].tensor.shape[0], 5);
        assert_memory_equal(outputs[0].tensor.data, joined, sizeof joined);
        if (i > 6)
            assert_int_equal(b.made, made);
        made = b.made;
    }
    assert_refused(context,
                   run(context, network, TENSOR(square, BEVEL_INT32, 2, 2), 3, 2, &outputs),
                   BEVEL_ERROR_VALUE, "Reshape 'z': 'both' has shape [2, 4]");
    assert_ok(run(context, network, TENSOR(square, BEVEL_INT32, 2, 2), 4, 2, &outputs));
    assert_memory_equal(outputs[0].tensor.data, joined, sizeof joined);
    bevel_context_trim(context);
    assert_true(b.live <= idle);
    bevel_network_close(network);
    bevel_context_destroy(context);
    assert_int_equal(b.live, 0);
}

static void an_output_may_be_the_next_input(void **state) {
    bevel_network *network;
    const bevel_named_tensor *outputs;
    assert_ok(build(*state, &network));
    assert_ok(
        run(*state, network, TENSOR(((int32_t[]){1, 3, 2, 4}), BEVEL_INT32, 2, 2), 4, 2, &outputs));
    assert_ok(run(*state, network, &outputs[1].tensor, 4, 2, &outputs));
    assert_memory_equal(outputs[0].tensor.data, joined, sizeof joined);
    bevel_network_close(network);
}

typedef struct rebuilding {
    bevel_context *context;
    bevel_graph *graph;
} rebuilding;

static bevel_status copy_constant(void *user, const bevel_named_tensor *constant) {
    const rebuilding *r = user;
    return bevel_graph_add_constant(r->context, r->graph, constant->name, &constant->tensor);
}

static bevel_status copy_node(void *user, const bevel_node *node) {
    const rebuilding *r = user;
    return bevel_graph_add_node(r->context, r->graph, node);
}

static void a_visit_builds_the_same_network(void **state) {
    bevel_network *network, *copy;
    const bevel_named_tensor *outputs;
    rebuilding r = {*state};
    int64_t count;
    assert_ok(build(*state, &network));
    assert_ok(bevel_graph_create(*state, NULL, &r.graph));
    const bevel_port *ports = bevel_network_inputs(network, &count);
    for (int64_t i = 0; i < count; i++)
        assert_ok(bevel_graph_add_input(*state, r.graph, &ports[i]));
    assert_ok(bevel_network_visit(*state, network, copy_constant, copy_node, &r));
    assert_refused(*state, bevel_network_visit(*state, network, copy_constant, copy_node, &r),
                   BEVEL_ERROR_VALUE, "defined twice");
    ports = bevel_network_outputs(network, &count);
    for (int64_t i = 0; i < count; i++)
        assert_ok(bevel_graph_add_output(*state, r.graph, &ports[i]));
    assert_ok(bevel_graph_finish(*state, r.graph, &copy));
    bevel_network_close(network);
    assert_ok(run(*state, copy, TENSOR(square, BEVEL_INT32, 2, 2), 4, 2, &outputs));
    assert_memory_equal(outputs[0].tensor.data, joined, sizeof joined);
    bevel_network_close(copy);
}

static void inputs_are_converted_or_refused_by_name(void **state) {
    bevel_network *network;
    const bevel_named_tensor *outputs;
    int64_t wide[] = {1, 2, 3, 4};
    assert_ok(build(*state, &network));
    assert_ok(run(*state, network, TENSOR(wide, BEVEL_INT64, 2, 2), 4, 2, &outputs));
    assert_memory_equal(outputs[0].tensor.data, joined, sizeof joined);
    wide[3] = INT64_C(1) << 31;
    assert_refused(*state, run(*state, network, TENSOR(wide, BEVEL_INT64, 2, 2), 4, 2, &outputs),
                   BEVEL_ERROR_OVERFLOW, "element 3 of the input 'x'");
    assert_refused(*state, run(*state, network, TENSOR(wide, BEVEL_FLOAT64, 2, 2), 4, 2, &outputs),
                   BEVEL_ERROR_TYPE, "float64, expected int32");
    assert_refused(*state, run(*state, network, TENSOR(wide, BEVEL_INT64, 4), 4, 2, &outputs),
                   BEVEL_ERROR_VALUE, "has shape [4], expected [?, ?]");
    assert_refused(*state, bevel_network_run(*state, network, NULL, 0, &outputs), BEVEL_ERROR_VALUE,
                   "'x' is missing: the network takes 'x', 'shape'");
    bevel_network_close(network);
}

static void each_allocation_may_fail(void **state) {
    int failures = 0;
    for (bool failed = true; failed; failures += failed) {
        budget b;
        bevel_context *context = counting_context(&b);
        bevel_network *network;
        const bevel_named_tensor *outputs;
        b.left = failures;
        bevel_status status = build(context, &network);
        for (int rows = -1; rows < 5; rows += 5)
            TRY(run(context, network, TENSOR(square, BEVEL_INT32, 2, 2), rows, 2, &outputs));
        failed = b.left < 0;
        assert_int_equal(status, failed ? BEVEL_ERROR_MEMORY : BEVEL_OK);
        b.left = INT32_MAX;
        if (network) {
            assert_ok(run(context, network, TENSOR(square, BEVEL_INT32, 2, 2), 4, 2, &outputs));
            assert_memory_equal(outputs[0].tensor.data, joined, sizeof joined);
        }
        bevel_network_close(network);
        bevel_context_destroy(context);
        assert_int_equal(b.live, 0);
    }
    assert_true(failures > 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_guard_plans_the_rest_again),
        cmocka_unit_test(an_output_may_be_the_next_input),
        cmocka_unit_test(a_visit_builds_the_same_network),
        cmocka_unit_test(inputs_are_converted_or_refused_by_name),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
