/* int8 convolutions in networks. The tests in Python hold them to ONNX Runtime; these take every
 * tier to the reference's bits. */
#include "graphs.h"

/* The inputs of src/network/int8/conv.h. */
enum {
    X,
    WEIGHTS,
    SCALES,
    BIAS,
    ZERO_POINTS,
    X_SCALE,
    X_ZERO_POINT,
    OUT_SCALE,
    OUT_ZERO_POINT,
    RESIDUAL,
    RESIDUAL_SCALE,
    RESIDUAL_ZERO_POINT,
    CHANNEL_SCALES,
    GATE,
    X_MARKS,
    RESIDUAL_MARKS,
    OFFSETS,
    MASK,
    INPUTS,
    DEPTHWISE_WEIGHTS = OFFSETS,
    DEPTHWISE_BIAS
};

typedef struct convolution {
    int64_t groups, channels, columns; /* the last two are of all groups */
    int64_t side, stride;
    bool deforms, has_points;
} convolution;

static value vector_of(graph *g, bevel_dtype type, int64_t count, double low, double high) {
    return add_constant(g, input(g->t, type, SHAPE(count), low, high));
}

static void choose_input(graph *g, convolution c, bevel_shape shape, value *in) {
    trial *t = g->t;
    enum { CODES, STATIC, DYNAMIC };
    const int64_t form = c.deforms ? DYNAMIC : named(t, "rounding", between(t, CODES, DYNAMIC));
    if (form == CODES) /* about the limit of small codes, or well past it */
        in[X] = feed(g, BEVEL_UINT8, shape, (contents){0, one_in(t, 2) ? 100 : 255});
    else
        in[X] = feed_image(g, shape);
    if (form != DYNAMIC)
        in[X_ZERO_POINT] = vector_of(g, BEVEL_UINT8, one_in(t, 2) ? 1 : c.channels, 0, 90);
    if (form != CODES)
        in[CHANNEL_SCALES] = vector_of(g, BEVEL_FLOAT32, c.channels, 0.02, 0.05);
    if (form != CODES && !c.deforms && one_in(t, 3))
        in[GATE] = feed_floats(g, SHAPE(shape.sizes[0], c.channels, 1, 1), 1);
}

static void choose_output(graph *g, convolution c, bevel_shape shape, value *in) {
    trial *t = g->t;
    const int64_t count = one_in(t, 2) ? 1 : c.columns, residual = between(t, 0, 2);
    const bool gives_codes = one_in(t, 2);
    if (gives_codes) {
        in[OUT_SCALE] = vector_of(g, BEVEL_FLOAT32, count, 0.02, 0.05);
        in[OUT_ZERO_POINT] = vector_of(g, BEVEL_UINT8, count, 0, 200);
    }
    if (residual == 1)
        in[RESIDUAL] = feed_image(g, shape);
    if (residual == 2) {
        in[RESIDUAL] = feed(g, BEVEL_UINT8, shape, (contents){0, 255});
        in[RESIDUAL_SCALE] = vector_of(g, BEVEL_FLOAT32, c.columns, 0.005, 0.01);
        in[RESIDUAL_ZERO_POINT] = vector_of(g, BEVEL_UINT8, count, 0, 200);
    }
}

static void convolve(trial *t, convolution c) {
    graph g = begin_graph(t, false);
    g.extremes = one_in(t, 6) ? 997 : 0;
    const int64_t images = ONE_OF(t, 1, 1, 2), pad = c.side / 2, taps = c.side * c.side;
    const bevel_shape image = named_shape(t, "image", SHAPE(between(t, 1, 4), between(t, 1, 7)));
    const int64_t height = (image.sizes[0] - 1) / c.stride + 1,
                  width = (image.sizes[1] - 1) / c.stride + 1;
    const bool is_small = !c.has_points && named(t, "small", one_in(t, 3));
    const int64_t side = c.side + c.has_points;
    const double reach = is_small ? 32 : 127;
    value in[INPUTS] = {0};
    choose_input(&g, c, SHAPE(images, c.channels, image.sizes[0], image.sizes[1]), in);
    in[WEIGHTS] =
        add_constant(&g, input(t, BEVEL_INT8, SHAPE(c.columns, c.channels / c.groups, side, side),
                               -reach, reach));
    in[SCALES] = vector_of(&g, BEVEL_FLOAT32, c.columns, 0.00002, 0.00005);
    in[BIAS] = weights(&g, SHAPE(c.columns));
    if (!c.has_points && one_in(t, 5))
        in[ZERO_POINTS] = vector_of(&g, BEVEL_INT8, c.columns, -9, 9);
    choose_output(&g, c, SHAPE(images, c.columns, height, width), in);
    if (c.deforms) {
        in[OFFSETS] = feed_floats(&g, SHAPE(images, 2 * taps, height, width), 3);
        in[MASK] = feed_floats(&g, SHAPE(images, taps, height, width), 1);
    }
    const float parameters[] = {0.25F, 0.5F}, bounds[] = {0, 3};
    bevel_attribute attributes[9] = {
        {"activation_parameters", BEVEL_ATTRIBUTE_FLOATS, 2, parameters},
        {"after_parameters", BEVEL_ATTRIBUTE_FLOATS, 2, bounds},
        WORD("activation", ONE_WORD(t, "None", "None", "Clip", "HardSwish", "Swish"))};
    attributes[3] = WORD("after", ONE_WORD(t, "None", "None", "Clip", "Clip", "Tanh"));
    attributes[4] = INTS(&g, "group", c.groups);
    attributes[5] = INTS(&g, "strides", c.stride, c.stride);
    attributes[6] = INTS(&g, "pads", pad, pad, pad, pad);
    attributes[7] = INTS(&g, "small_codes", is_small);
    attributes[8] = INTS(&g, "points", 1);
    const int64_t depth = c.channels / c.groups * taps;
    t->work = 2 * (double)(images * c.columns * height * width * depth);
    run_graph(&g, add_node(&g, c.deforms ? "Int8DeformConv" : "Int8Conv", in,
                           c.deforms ? INPUTS : OFFSETS, attributes, 8 + c.has_points));
}

static convolution any_convolution(trial *t) {
    convolution c = {named(t, "groups", ONE_OF(t, 1, 1, 1, 2))};
    c.channels = c.groups * named(t, "C", ONE_OF(t, 32, 3, 8, 21, 70));
    c.columns = c.groups * named(t, "N", ONE_OF(t, 32, 3, 16, 21, 40, 67));
    c.side = named(t, "kernel", ONE_OF(t, 1, 1, 3));
    c.stride = named(t, "stride", ONE_OF(t, 1, 1, 2));
    return c;
}

static void direct(trial *t) { convolve(t, any_convolution(t)); }

static void deformable(trial *t) {
    convolution c = any_convolution(t);
    c.deforms = true;
    convolve(t, c);
}

static void depthwise(trial *t) {
    const int64_t channels = named(t, "C", ONE_OF(t, 16, 5, 35, 72));
    const int64_t side = named(t, "kernel", ONE_OF(t, 3, 5));
    convolve(t, (convolution){channels, channels, channels, side, between(t, 1, 2)});
}

static void winograd(trial *t) {
    const int64_t channels = named(t, "C", ONE_OF(t, 32, 3, 21, 70));
    convolve(t, (convolution){1, channels, named(t, "N", ONE_OF(t, 32, 3, 21, 67)), 3, 1,
                              .has_points = true});
}

static void expansion(trial *t) {
    graph g = begin_graph(t, false);
    g.extremes = one_in(t, 6) ? 997 : 0;
    const convolution c = {1, named(t, "C", ONE_OF(t, 16, 3, 40)),
                           named(t, "N", ONE_OF(t, 16, 5, 40, 72)),
                           named(t, "kernel", ONE_OF(t, 3, 5)), between(t, 1, 2)};
    const bevel_shape image = named_shape(t, "image", SHAPE(between(t, 1, 5), between(t, 1, 16)));
    const int64_t images = ONE_OF(t, 1, 1, 2), before = between(t, 0, c.side - 1),
                  after = c.side - 1 - before;
    const bool is_small = one_in(t, 3);
    const double reach = is_small ? 32 : 127;
    value in[INPUTS] = {0};
    choose_input(&g, c, SHAPE(images, c.channels, image.sizes[0], image.sizes[1]), in);
    in[WEIGHTS] =
        add_constant(&g, input(t, BEVEL_INT8, SHAPE(c.columns, c.channels, 1, 1), -reach, reach));
    in[SCALES] = vector_of(&g, BEVEL_FLOAT32, c.columns, 0.00002, 0.00005);
    in[BIAS] = weights(&g, SHAPE(c.columns));
    in[DEPTHWISE_WEIGHTS] = weights(&g, SHAPE(1, (c.columns + 15) / 16, c.side * c.side, 1, 16));
    in[DEPTHWISE_BIAS] = weights(&g, SHAPE(c.columns));
    if (one_in(t, 2)) {
        in[OUT_SCALE] = vector_of(&g, BEVEL_FLOAT32, c.columns, 0.02, 0.05);
        in[OUT_ZERO_POINT] = vector_of(&g, BEVEL_UINT8, c.columns, 0, 200);
    }
    const float parameters[] = {0.25F, 0.5F};
    bevel_attribute attributes[8] = {
        {"activation_parameters", BEVEL_ATTRIBUTE_FLOATS, 2, parameters},
        {"after_parameters", BEVEL_ATTRIBUTE_FLOATS, 2, parameters},
        WORD("activation", ONE_WORD(t, "None", "Clip", "HardSwish", "Swish"))};
    attributes[3] = WORD("after", ONE_WORD(t, "None", "Clip", "HardSwish", "Swish"));
    attributes[4] = INTS(&g, "kernel_shape", c.side, c.side);
    attributes[5] = INTS(&g, "strides", c.stride, c.stride);
    attributes[6] = INTS(&g, "pads", before, after, after, before);
    attributes[7] = INTS(&g, "small_codes", is_small);
    run_graph(&g, add_node(&g, "Int8Expansion", in, INPUTS, attributes, COUNT(attributes)));
}

const operator_case int8_conv_cases[] = {
    {"network_int8_conv", direct, 70,
     .large = "groups=1 C=600 N=70 kernel=1 stride=1 image=3x7 small=1 rounding=0,2; "
              "groups=1 C=32 N=40 kernel=3 stride=1 image=12x12 small=0 rounding=0,2",
     .timed = "groups=1 C=1024 N=256 kernel=1 stride=1 image=14x14 small=0,1 rounding=2",
     .limit = INT8_OPERATIONS},
    {"network_int8_conv_depthwise", depthwise, 20},
    {"network_int8_conv_winograd", winograd, 16, .large = "C=32 N=70 image=15x13 rounding=0,2"},
    {"network_int8_conv_expansion", expansion, 24,
     .large = "C=40 N=72 kernel=3,5 image=36x31 rounding=0,2"},
    {"network_int8_conv_deformable", deformable, 8},
    {0},
};
