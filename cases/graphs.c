#include "graphs.h"

enum { FUZZED_MEMORY = 4 << 20, NAME_SIZE = 12 };

graph begin_graph(trial *t, bool skips_padding) {
    graph g = {t, .options = bevel_network_defaults()};
    g.options.skip_padding = skips_padding;
    g.options.memory_limit = t->recipe.purpose == FUZZING ? FUZZED_MEMORY : 0;
    t->recipe.spoil_rate /= 4; /* or few graphs would get as far as running */
    accepted(t, bevel_graph_create(t->context, sized(t, &g.options), &g.built));
    return g;
}

static value new_name(graph *g) {
    char *name = keep(g->t, NULL, NAME_SIZE);
    snprintf(name, NAME_SIZE, "v%d", g->values++);
    return name;
}

value feed(graph *g, bevel_dtype type, bevel_shape shape, contents c) {
    const bevel_port port = {new_name(g), type, -1};
    g->inputs[g->input_count++] =
        (bevel_named_tensor){port.name, by_value(tensor(g->t, READ, type, shape, c))};
    accepted(g->t, bevel_graph_add_input(g->t->context, g->built, &port));
    return port.name;
}

value feed_floats(graph *g, bevel_shape shape, double reach) {
    return feed(g, BEVEL_FLOAT32, shape, (contents){-reach, reach, .extremes = g->extremes});
}

value feed_image(graph *g, bevel_shape shape) {
    if (one_in(g->t, 4))
        return feed_floats(g, shape, 2);
    int64_t axes[BEVEL_MAX_DIMS] = {0, shape.ndim - 1};
    bevel_shape stored = shape;
    for (int d = 2; d < shape.ndim; d++)
        axes[d] = d - 1;
    for (int d = 0; d < shape.ndim; d++)
        stored.sizes[axes[d]] = shape.sizes[d];
    const value pixels = feed_floats(g, stored, 2);
    return add_node(g, "Transpose", OF(pixels), WITH(int_list(g, "perm", axes, shape.ndim)));
}

value add_constant(graph *g, const bevel_tensor *given) {
    const value name = new_name(g);
    accepted(g->t, bevel_graph_add_constant(g->t->context, g->built, name, given));
    return name;
}

value weights(graph *g, bevel_shape shape) {
    return add_constant(g, input(g->t, BEVEL_FLOAT32, shape, -0.5, 0.5));
}

value scalar(graph *g, float number) {
    const bevel_tensor given = bevel_dense(&number, BEVEL_FLOAT32, 0, NULL);
    return add_constant(g, &given);
}

value constant_list(graph *g, const int64_t *list, int count) {
    const int64_t length = count;
    const bevel_tensor given =
        bevel_dense(int_list(g, "", list, count).values, BEVEL_INT64, 1, &length);
    return add_constant(g, &given);
}

bevel_attribute int_list(graph *g, const char *name, const int64_t *list, int count) {
    int64_t *copy = keep(g->t, list, count * sizeof *list);
    for (int i = 0; i < count; i++)
        copy[i] = integer(g->t, copy[i]);
    return (bevel_attribute){name, BEVEL_ATTRIBUTE_INTS, count, copy};
}

const char *one_word(trial *t, const char *const *words, int count) {
    return words[between(t, 0, count - 1)];
}

value add_node(graph *g, const char *kind, const value *inputs, int input_count,
               const bevel_attribute *attributes, int attribute_count) {
    const value result = new_name(g);
    bevel_node node = bevel_node_of(kind, inputs, length_of(g->t, input_count), &result, 1);
    node.attributes = attributes;
    node.attribute_count = attribute_count;
    accepted(g->t, bevel_graph_add_node(g->t->context, g->built, sized(g->t, &node)));
    return result;
}

/* The context owns a network's outputs, so they are copied to where the harness looks. */
static void show_result(trial *t, const bevel_tensor *result) {
    const bevel_shape shape = shape_of(result->shape, result->ndim);
    t->recipe.spoil_rate = 0;
    const bevel_tensor *copy =
        tensor(t, WRITTEN | DENSE | APART, result->dtype, shape, (contents){0});
    if (is_sound(t) && elements_of(shape) > 0)
        memcpy((char *)copy->data + copy->byte_offset, result->data,
               elements_of(shape) * result->dtype.bits / 8);
    t->omitted |= !is_sound(t);
    accepted(t, BEVEL_OK);
}

void run_graph(graph *g, value result) {
    trial *t = g->t;
    bevel_network *network = NULL;
    const bevel_named_tensor *outputs = NULL;
    accepted(t, bevel_graph_add_output(t->context, g->built, &(bevel_port){result, .ndim = -1}));
    accepted(t, bevel_graph_finish(t->context, g->built, &network));
    if (one_in(t, 32) && network) {
        const bool is_saved =
            accepted(t, bevel_network_save(t->context, network, temporary_path(t)));
        bevel_network_close(network);
        network = NULL;
        if (is_saved)
            accepted(t, bevel_network_open(t->context, temporary_path(t), &g->options, &network));
    }
    RUN(t, bevel_network_run(t->context, network, g->inputs, g->input_count, &outputs));
    if (is_sound(t))
        show_result(t, &outputs->tensor);
    bevel_network_close(network);
}
