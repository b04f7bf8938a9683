/* Rotated weights, and int8 linear layers in networks. The tests in Python hold them to NumPy;
 * these take every tier to the reference's bits. */
#include "graphs.h"

static void rotated(trial *t) {
    const int64_t m = named(t, "M", extent(t, 14)), n = named(t, "N", extent(t, 70));
    const int64_t k = named(t, "K", ONE_OF(t, 64, 1, 13, 32, 90, 128, 160, 224, 256, 283));
    const contents bell = {-1, 1, .bell = true}, lopsided = {0.5, 1};
    const bevel_tensor *weight =
        tensor(t, READ, float_type(t), SHAPE(n, k), one_in(t, 3) ? lopsided : bell);
    bevel_rotated form;
    form.codes =
        tensor(t, WRITTEN | APART, BEVEL_INT8, SHAPE(n, (k + 31) / 32 * 32), (contents){0});
    form.scales = tensor(t, WRITTEN | APART, BEVEL_FLOAT32, SHAPE(n), (contents){0});
    form.terms = tensor(t, WRITTEN | APART, BEVEL_FLOAT32, SHAPE(3, k), (contents){0});
    accepted(t, bevel_rotate_weights(t->context, weight, named(t, "precise", one_in(t, 3)),
                                     pointer(t, &form)));
    bevel_linear *layer = NULL;
    const bevel_tensor *bias = one_in(t, 4) ? NULL : input(t, float_type(t), SHAPE(n), -5, 5);
    accepted(t,
             bevel_linear_create_rotated(t->context, pointer(t, &form), bias, pointer(t, &layer)));

    bevel_linear_options options = bevel_linear_defaults();
    options.relu = one_in(t, 3);
    const bevel_dtype type = float_type(t);
    const bevel_tensor *x =
        tensor(t, READ, type, SHAPE(m, k), (contents){-2, 2, .extremes = one_in(t, 3) ? 3 * k : 0});
    const bevel_tensor *out = tensor(t, WRITTEN | APART, type, SHAPE(m, n), (contents){0});
    t->work = 2.0 * (double)m * (double)n * (double)k;
    RUN(t, bevel_linear_dynamic(t->context, layer, x, &options, out));
    bevel_linear_destroy(layer);
    const bevel_tensor *restored = tensor(t, WRITTEN | APART, type, SHAPE(n, k), (contents){0});
    accepted(t, bevel_unrotate_weights(t->context, pointer(t, &form), restored));
}

static value int8_layer(graph *g, value x, int64_t features, int64_t columns, value residual) {
    trial *t = g->t;
    const bool is_rotated = one_in(t, 2);
    const int64_t depth = is_rotated ? (features + 31) / 32 * 32 : features;
    const double reach = one_in(t, 2) ? 40 : 127; /* the former is bounded */
    value in[11] = {x, add_constant(g, input(t, BEVEL_INT8, SHAPE(columns, depth), -reach, reach))};
    in[2] = add_constant(g, input(t, BEVEL_FLOAT32, SHAPE(columns), 0.001, 0.002));
    in[3] = weights(g, SHAPE(columns));
    in[4] = residual;
    if (is_rotated)
        in[10] = weights(g, SHAPE(3, features));
    else if (one_in(t, 2))
        in[5] = add_constant(g, input(t, BEVEL_INT8, SHAPE(columns), -9, 9));
    const bevel_attribute attributes[] = {
        WORD("activation", ONE_WORD(t, "None", "Gelu", "Clip")),
        {"activation_parameters", BEVEL_ATTRIBUTE_FLOATS, 2, (float[]){0, 6}}};
    return add_node(g, "Int8Linear", in, COUNT(in), attributes, COUNT(attributes));
}

/* With enough rows, its steps make a chain. */
static void feed_forward(trial *t) {
    graph g = begin_graph(t, false);
    g.extremes = one_in(t, 5) ? 997 : 0;
    const int64_t m = named(t, "M", between(t, 1, 8)), k = named(t, "K", ONE_OF(t, 32, 5, 19, 64));
    const int64_t n = named(t, "N", ONE_OF(t, 64, 7, 16, 48, 70));
    const value x = feed_floats(&g, SHAPE(m, k), 2);
    value y = NODE(&g, "LayerNormalization", x, weights(&g, SHAPE(k)));
    y = int8_layer(&g, y, k, n, NULL);
    y = NODE(&g, "Mul", y, weights(&g, SHAPE(n)));
    run_graph(&g, int8_layer(&g, y, n, k, x));
}

const operator_case int8_linear_cases[] = {
    {"linear_rotated", rotated, 30,
     .large = "M=1,7 N=67 K=384,768,1536 precise=0,1; M=7 N=64 K=2304",
     .timed = "M=1,16,512 N=3072 K=768 precise=0,1", .limit = INT8_OPERATIONS},
    {"network_int8_linear", feed_forward, 24, .large = "M=130 N=128 K=19"},
    {0},
};
