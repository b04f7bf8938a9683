/* The float32 kernels of networks, in small graphs. The tests in Python hold their results to ONNX
 * Runtime's; these take every tier, emulated ones too, to the reference's bits. */
#include <float.h>

#include "graphs.h"

/* Now and then its inputs hold NaN, infinities and extremes. */
static graph any_graph(trial *t) {
    graph g = begin_graph(t, false);
    g.extremes = one_in(t, 5) ? 97 : 0;
    return g;
}

/* About the widths of the vectors, and of the microkernels' tiles. */
static int64_t any_width(trial *t) {
    return ONE_OF(t, 16, 1, 3, 4, 7, 8, 12, 17, 24, 32, 35, 48, 63, 64, 67, 80);
}

static value activate(graph *g, value x) {
    const char *kind = ONE_WORD(g->t, "Relu", "Identity", "Clip", "LeakyRelu", "Gelu", "GeluTanh",
                                "Swish", "Sigmoid", "HardSwish", "HardSigmoid", "Tanh");
    if (strcmp(kind, "GeluTanh") == 0)
        return add_node(g, "Gelu", OF(x), WITH(WORD("approximate", "tanh")));
    if (strcmp(kind, "Clip") != 0)
        return NODE(g, kind, x);
    const value low = scalar(g, -0.5F), high = scalar(g, 6);
    return NODE(g, kind, x, low, high);
}

/* All that a layer's epilogue can take. `residual` is of a shape that broadcasts. */
static value epilogue(graph *g, value y, bevel_shape residual) {
    y = activate(g, y);
    if (!one_in(g->t, 2))
        return y;
    const value skipped = feed_floats(g, residual, 2);
    y = NODE(g, "Add", y, skipped);
    return one_in(g->t, 2) ? NODE(g, "Relu", y) : y;
}

/* ---- Layers ---- */

static void linear(trial *t) {
    graph g = any_graph(t);
    const int64_t m = named(t, "M", between(t, 1, 14)), n = named(t, "N", any_width(t));
    const int64_t k = named(t, "K", between(t, 1, 20));
    const value x = feed_floats(&g, SHAPE(m, k), 2);
    const value w = one_in(t, 5) ? feed_floats(&g, SHAPE(k, n), 1) : weights(&g, SHAPE(k, n));
    value y = NODE(&g, "MatMul", x, w);
    if (!one_in(t, 3)) {
        const value bias = weights(&g, SHAPE(n));
        y = NODE(&g, "Add", y, bias);
    }
    t->work = 2 * (double)(m * n * k);
    run_graph(&g, epilogue(&g, y, SHAPE(m, n)));
}

typedef struct convolution {
    const char *kind;
    int64_t groups, inputs, outputs; /* the last two are a group's */
    int64_t side, stride, dilation;
} convolution;

static void convolve(trial *t, convolution c) {
    graph g = any_graph(t);
    const bool transposes = strcmp(c.kind, "ConvTranspose") == 0;
    const int64_t reach = (c.side - 1) * c.dilation, images = ONE_OF(t, 1, 1, 2);
    const int64_t pad = named(t, "padding", one_in(t, 4) ? 0 : reach / 2);
    const int64_t least = reach - 2 * pad + 1, height = least + between(t, 0, 4);
    const bevel_shape image =
        named_shape(t, "image", SHAPE(height, least + between(t, 0, c.inputs > 1 ? 7 : 21)));
    const int64_t inputs = c.groups * c.inputs, outputs = c.groups * c.outputs;
    int64_t out[2];
    for (int d = 0; d < 2; d++)
        out[d] = transposes ? (image.sizes[d] - 1) * c.stride + least
                            : (image.sizes[d] - least) / c.stride + 1;
    value in[5] = {feed_image(&g, SHAPE(images, inputs, image.sizes[0], image.sizes[1]))};
    if (named(t, "rectified", one_in(t, 3))) /* so that its zeros can be skipped */
        in[0] = NODE(&g, "Relu", NODE(&g, "Sub", in[0], scalar(&g, 1)));
    in[1] = weights(&g, transposes ? SHAPE(inputs, c.outputs, c.side, c.side)
                                   : SHAPE(outputs, c.inputs, c.side, c.side));
    in[2] = one_in(t, 3) ? NULL : weights(&g, SHAPE(outputs));
    bevel_attribute attributes[5] = {INTS(&g, "group", c.groups)};
    attributes[1] = INTS(&g, "strides", c.stride, c.stride);
    attributes[2] = INTS(&g, "dilations", c.dilation, c.dilation);
    attributes[3] = INTS(&g, "pads", pad, pad, pad, pad);
    const bool deforms = strcmp(c.kind, "DeformConv") == 0;
    if (deforms) {
        const int64_t fields = one_in(t, 2) && inputs % 2 == 0 ? 2 : 1;
        const int64_t points = fields * c.side * c.side;
        attributes[4] = INTS(&g, "offset_group", fields);
        in[3] = in[2];
        in[2] = feed_floats(&g, SHAPE(images, 2 * points, out[0], out[1]), 3);
        in[4] = one_in(t, 3) ? NULL : feed_floats(&g, SHAPE(images, points, out[0], out[1]), 1);
    }
    const value y = add_node(&g, c.kind, in, deforms ? 5 : 3, attributes, deforms ? 5 : 4);
    t->work = 2 * (double)(images * outputs * out[0] * out[1] * c.inputs * c.side * c.side);
    run_graph(&g, epilogue(&g, y, SHAPE(images, outputs, out[0], out[1])));
}

/* Few channels make it a stem. */
static convolution any_convolution(trial *t, const char *kind) {
    convolution c = {kind, ONE_OF(t, 1, 1, 2)};
    c.inputs = named(t, "C", ONE_OF(t, 3, 2, 5, 8, 9));
    c.outputs = named(t, "N", ONE_OF(t, 16, 3, 21, 35));
    c.side = named(t, "kernel", between(t, 1, 3));
    c.stride = named(t, "stride", between(t, 1, 2));
    c.dilation = ONE_OF(t, 1, 1, 1, 2, 4);
    return c;
}

static void direct(trial *t) { convolve(t, any_convolution(t, "Conv")); }
static void transposed(trial *t) { convolve(t, any_convolution(t, "ConvTranspose")); }
static void deformable(trial *t) { convolve(t, any_convolution(t, "DeformConv")); }

static void depthwise(trial *t) {
    convolution c = {"Conv", named(t, "C", ONE_OF(t, 16, 2, 7, 21, 35)), 1};
    c.outputs = ONE_OF(t, 1, 1, 1, 2);
    c.side = named(t, "kernel", ONE_OF(t, 3, 5, 7, 2));
    c.stride = named(t, "stride", between(t, 1, 2));
    c.dilation = named(t, "dilation", ONE_OF(t, 1, 1, 1, 2));
    convolve(t, c);
}

static void winograd(trial *t) {
    convolution c = {"Conv", named(t, "groups", ONE_OF(t, 1, 1, 1, 2)), .stride = 1};
    c.inputs = named(t, "C", ONE_OF(t, 16, 19, 32));
    c.outputs = named(t, "N", ONE_OF(t, 16, 5, 19));
    c.side = named(t, "kernel", ONE_OF(t, 3, 3, 5, 7));
    c.dilation = named(t, "dilation", c.side == 3 ? ONE_OF(t, 1, 1, 2, 3) : 1);
    convolve(t, c);
}

static void recurrent(trial *t) {
    graph g = any_graph(t);
    const int64_t gates = ONE_OF(t, 4, 3, 1), hidden = ONE_OF(t, 16, 3, 21);
    value in[4] = {feed_floats(&g, SHAPE(3, 2, 5), 2)};
    in[1] = weights(&g, SHAPE(1, gates * hidden, 5));
    in[2] = weights(&g, SHAPE(1, gates * hidden, hidden));
    in[3] = weights(&g, SHAPE(1, 2 * gates * hidden));
    bevel_attribute attributes[2] = {INTS(&g, "hidden_size", hidden)};
    attributes[1] = INTS(&g, "linear_before_reset", one_in(t, 2));
    const char *kind = gates == 4 ? "LSTM" : gates == 3 ? "GRU" : "RNN";
    run_graph(&g, add_node(&g, kind, in, COUNT(in), attributes, gates == 3 ? 2 : 1));
}

/* ---- Attention ---- */

static value any_mask(graph *g, int64_t batch, int64_t queries, int64_t keys) {
    const int64_t form = between(g->t, 0, 3);
    const bevel_shape shape = SHAPE(batch, 1, one_in(g->t, 2) ? queries : 1, keys);
    return form == 0   ? NULL
           : form == 1 ? feed_floats(g, shape, 3)
                       : feed(g, BEVEL_BOOL, shape, (contents){0, 1});
}

static void attention(trial *t) {
    graph g = any_graph(t);
    const int64_t batch = between(t, 1, 2), heads = named(t, "heads", between(t, 1, 2));
    const int64_t queries = named(t, "queries", ONE_OF(t, 5, 1, 8, 16, 19, 35));
    const int64_t keys = named(t, "keys", between(t, 1, 20));
    const int64_t size = named(t, "size", ONE_OF(t, 8, 1, 5, 16));
    const int64_t value_size = named(t, "size", ONE_OF(t, 16, 3, 20, 33));
    value in[4] = {feed_floats(&g, SHAPE(batch, heads, queries, size), 2)};
    in[1] = feed_floats(&g, SHAPE(batch, heads, keys, size), 2);
    in[2] = feed_floats(&g, SHAPE(batch, heads, keys, value_size), 2);
    in[3] = any_mask(&g, batch, queries, keys);
    const float cap = one_in(t, 4) ? 2 : 0;
    const bevel_attribute attributes[] = {INTS(&g, "is_causal", one_in(t, 3)),
                                          INTS(&g, "int16", named(t, "int16", one_in(t, 2))),
                                          {"softcap", BEVEL_ATTRIBUTE_FLOATS, 1, &cap}};
    t->work = 2 * (double)(batch * heads * queries * keys * (size + value_size));
    run_graph(&g, add_node(&g, "Attention", in, 4, attributes, COUNT(attributes)));
}

/* A layer of an encoder as exporters spell it, with padding at the end of each text. */
static void encoder(trial *t) {
    graph g = begin_graph(t, one_in(t, 2));
    const int64_t batch = between(t, 1, 3), tokens = between(t, 2, 12), width = 16;
    int64_t *seen = numbers(t, batch * tokens, 1, 1);
    for (int64_t text = 0; text < batch; text++)
        for (int64_t at = between(t, 1, tokens); at < tokens; at++)
            seen[text * tokens + at] = 0;
    const value x = feed_floats(&g, SHAPE(batch, tokens, width), 2);
    value mask = feed(&g, BEVEL_INT64, SHAPE(batch, tokens), (contents){.list = seen}), parts[3];
    mask = add_node(&g, "Cast", OF(mask), WITH(INTS(&g, "to", 1)));
    mask = NODE(&g, "Unsqueeze", mask, SIZES(&g, 1, 2));
    mask = NODE(&g, "Sub", scalar(&g, 1), mask);
    mask = NODE(&g, "Mul", mask, scalar(&g, -FLT_MAX));
    for (int i = 0; i < 3; i++) {
        parts[i] = NODE(&g, "MatMul", x, weights(&g, SHAPE(width, width)));
        parts[i] = NODE(&g, "Reshape", parts[i], SIZES(&g, 0, 0, 2, width / 2));
        parts[i] = add_node(&g, "Transpose", OF(parts[i]),
                            WITH(INTS(&g, "perm", 0, 2, i == 1 ? 3 : 1, i == 1 ? 1 : 3)));
    }
    value y = NODE(&g, "MatMul", parts[0], parts[1]);
    y = NODE(&g, "Div", y, scalar(&g, 4));
    y = NODE(&g, "Add", y, mask);
    y = NODE(&g, "Softmax", y);
    y = NODE(&g, "MatMul", y, parts[2]);
    y = add_node(&g, "Transpose", OF(y), WITH(INTS(&g, "perm", 0, 2, 1, 3)));
    y = NODE(&g, "Reshape", y, SIZES(&g, 0, 0, width));
    y = NODE(&g, "MatMul", y, weights(&g, SHAPE(width, width)));
    y = NODE(&g, "Add", y, x);
    run_graph(&g, NODE(&g, "LayerNormalization", y, weights(&g, SHAPE(width))));
}

/* ---- Elementwise operations, reductions and norms ---- */

static void elementwise(trial *t) {
    static const char *const kinds[] = {"Add",        "Sub",      "Mul",
                                        "Div",        "Pow",      "Min",
                                        "Max",        "PRelu",    "Mod",
                                        "Neg",        "Abs",      "Sign",
                                        "Ceil",       "Floor",    "Round",
                                        "Reciprocal", "Sqrt",     "Exp",
                                        "Log",        "Erf",      "Sin",
                                        "Cos",        "Tan",      "Asin",
                                        "Acos",       "Atan",     "Sinh",
                                        "Cosh",       "Asinh",    "Acosh",
                                        "Atanh",      "Mish",     "Elu",
                                        "Selu",       "Celu",     "Shrink",
                                        "Softsign",   "Softplus", "ThresholdedRelu"};
    enum { BINARY = 9 };
    graph g = begin_graph(t, false);
    g.extremes = 9;
    const int64_t which = between(t, 0, COUNT(kinds) - 1), width = any_width(t);
    value in[2] = {feed_floats(&g, SHAPE(3, width), (double)ONE_OF(t, 4, 1, 100))};
    in[1] = feed_floats(&g, one_in(t, 2) ? SHAPE(3, width) : SHAPE(width), 4);
    const bevel_attribute as_in_c = INTS(&g, "fmod", 1);
    run_graph(&g, add_node(&g, kinds[which], in, which < BINARY ? 2 : 1, &as_in_c,
                           strcmp(kinds[which], "Mod") == 0));
}

static void chain(trial *t) {
    graph g = begin_graph(t, false);
    g.extremes = 9;
    const int64_t rows = named(t, "M", between(t, 1, 4)), width = any_width(t);
    const value x = feed_floats(&g, SHAPE(rows, width), (double)ONE_OF(t, 8, 1, 100));
    value y = activate(&g, x);
    if (one_in(t, 2)) {
        y = NODE(&g, "Mul", y, weights(&g, SHAPE(width)));
        y = NODE(&g, "Add", y, x);
    }
    run_graph(&g, y);
}

/* Along rows and along columns. */
static void reduction(trial *t) {
    graph g = any_graph(t);
    const char *kind =
        ONE_WORD(t, "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1",
                 "ReduceL2", "ReduceLogSumExp", "ArgMax", "Softmax", "LogSoftmax");
    const int64_t axis = between(t, 0, 1), rows = ONE_OF(t, 5, 1, 16, 37, 70);
    const value x = feed_floats(&g, SHAPE(rows, any_width(t)), 3);
    run_graph(&g, strncmp(kind, "Reduce", strlen("Reduce")) == 0
                      ? NODE(&g, kind, x, SIZES(&g, axis))
                      : add_node(&g, kind, OF(x), WITH(INTS(&g, "axis", axis))));
}

static void norm(trial *t) {
    graph g = any_graph(t);
    const int64_t form = between(t, 0, 4), channels = 2 * ONE_OF(t, 8, 1, 5, 19);
    const int64_t width = between(t, 1, 18);
    value in[5] = {feed_image(&g, SHAPE(2, channels, 2, width))};
    for (int i = 1; i < 4; i++)
        in[i] = weights(&g, SHAPE(form < 2 ? width : channels));
    in[4] = NODE(&g, "Abs", in[3]);
    const value y =
        form == 0   ? add_node(&g, "LayerNormalization", in, 3, NULL, 0)
        : form == 1 ? add_node(&g, "RMSNormalization", in, 2, NULL, 0)
        : form == 2 ? add_node(&g, "InstanceNormalization", in, 3, NULL, 0)
        : form == 3 ? add_node(&g, "BatchNormalization", in, 5, NULL, 0)
                    : add_node(&g, "GroupNormalization", in, 3, WITH(INTS(&g, "num_groups", 2)));
    run_graph(&g, one_in(t, 2) ? activate(&g, y) : y);
}

/* ---- Images ---- */

static value any_image(graph *g, int64_t images, int64_t channels) {
    const int64_t height = between(g->t, 3, 6);
    return feed_image(g, SHAPE(images, channels, height, between(g->t, 3, 7)));
}

static void pool(trial *t) {
    graph g = any_graph(t);
    const char *kind = ONE_WORD(t, "MaxPool", "AveragePool");
    const int64_t side = between(t, 2, 3), stride = between(t, 1, 2), pad = between(t, 0, 1);
    const value x = any_image(&g, 1, any_width(t));
    bevel_attribute attributes[4] = {INTS(&g, "kernel_shape", side, side)};
    attributes[1] = INTS(&g, "strides", stride, stride);
    attributes[2] = INTS(&g, "pads", pad, pad, pad, pad);
    attributes[3] = INTS(&g, "ceil_mode", one_in(t, 2));
    run_graph(&g, add_node(&g, kind, OF(x), attributes, COUNT(attributes)));
}

static void resize(trial *t) {
    graph g = any_graph(t);
    const char *mode = ONE_WORD(t, "linear", "cubic", "nearest");
    const int64_t channels = any_width(t), height = between(t, 1, 8), width = between(t, 1, 9);
    const value x = any_image(&g, 1, channels), sizes = SIZES(&g, 1, channels, height, width);
    const bool antialiases = one_in(t, 3) && mode[0] != 'n';
    run_graph(&g, add_node(&g, "Resize", OF(x, NULL, NULL, sizes),
                           WITH(WORD("mode", mode), INTS(&g, "antialias", antialiases))));
}

static void grid_sample(trial *t) {
    graph g = any_graph(t);
    const char *mode = ONE_WORD(t, "linear", "cubic", "nearest");
    const char *padding = ONE_WORD(t, "zeros", "border", "reflection");
    const value x = any_image(&g, 2, any_width(t));
    const value grid = feed_floats(&g, SHAPE(2, 2, 3, 2), 1.3);
    run_graph(&g, add_node(&g, "GridSample", OF(x, grid),
                           WITH(WORD("mode", mode), WORD("padding_mode", padding))));
}

static void deformable_attention(trial *t) {
    enum { HEADS = 2, QUERIES = 3, MOST_LEVELS = 3 };
    graph g = any_graph(t);
    const int64_t channels = any_width(t), levels = between(t, 1, MOST_LEVELS);
    const int64_t points = ONE_OF(t, 4, 1, 7);
    value samples[MOST_LEVELS];
    for (int64_t i = 0; i < levels; i++) {
        const value x = any_image(&g, HEADS, channels);
        const value grid = feed_floats(&g, SHAPE(HEADS, QUERIES, points, 2), 1.3);
        samples[i] = NODE(&g, "GridSample", x, grid);
    }
    value y = add_node(&g, "Concat", samples, (int)levels, WITH(INTS(&g, "axis", -1)));
    y = NODE(&g, "Mul", y, feed_floats(&g, SHAPE(HEADS, 1, QUERIES, levels * points), 1));
    const value last = SIZES(&g, -1);
    run_graph(&g, add_node(&g, "ReduceSum", OF(y, last), WITH(INTS(&g, "keepdims", 0))));
}

const operator_case network_cases[] = {
    {"network_linear", linear, 112, .edges = "M=1,2 N=130,200 K=5",
     .large = "M=2,13 N=70 K=1100; M=100 N=100 K=64", .timed = "M=1,16,1024 N=1536 K=384",
     .limit = FLOAT32_OPERATIONS},
    {"network_conv", direct, 33,
     .edges = "C=3 N=70 kernel=7 stride=2; C=2 N=21 kernel=3 stride=1,2 image=5x27",
     .large = "C=130 N=17 kernel=3 stride=2; C=70 N=130 kernel=1,2 stride=1 image=4x6 rectified=1",
     .timed = "C=256 N=256 kernel=1 stride=1 image=56x56", .limit = FLOAT32_OPERATIONS},
    {"network_conv_depthwise", depthwise, 22,
     .edges = "C=19 kernel=3,5,7 stride=1,2 dilation=1 image=7x27",
     .timed = "C=96 kernel=3,7 image=56x56", .limit = FLOAT32_OPERATIONS},
    {"network_conv_winograd", winograd, 12,
     .large = "groups=1 C=330 N=320 kernel=3 dilation=1 padding=1 image=2x3"},
    {"network_conv_transposed", transposed, 11},
    {"network_conv_deformable", deformable, 11, .edges = "C=16,35 N=5 kernel=3"},
    {"network_recurrent", recurrent, 18},
    {"network_attention", attention, 48,
     .large = "heads=1 queries=70 keys=201 size=16,32,64 int16=0,1",
     .timed = "heads=12 queries=512 keys=512 size=64 int16=0", .limit = FLOAT32_OPERATIONS},
    {"network_encoder", encoder, 6},
    {"network_elementwise", elementwise, 117},
    {"network_chain", chain, 33, .edges = "M=300"},
    {"network_reduction", reduction, 88},
    {"network_norm", norm, 30},
    {"network_pool", pool, 32},
    {"network_resize", resize, 18},
    {"network_grid_sample", grid_sample, 18},
    {"network_deformable_attention", deformable_attention, 16},
    {0},
};
