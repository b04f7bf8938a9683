/* Quantized linear layers, matrix products and convolutions. Their int32 sums have an oracle, since
 * the reference tier shares the driver and the packing with the others. */
#include "quantized.h"

/* Half hold only the ends of their range, where a 16-bit stage would saturate. */
static const bevel_tensor *factor(trial *t, int role, bevel_dtype type, bevel_shape shape) {
    const int low = lowest_code(type), high = low + 255;
    const contents any = {.any_bits = true};
    const contents kinds[] = {any, any, any, {low, low}, {high, high}, {low, high, 255}};
    return tensor(t, role, type, shape, kinds[between(t, 0, COUNT(kinds) - 1)]);
}

/* Bell-shaped weights can be paired, and symmetric ones skip the row sums. */
static quantized weights(trial *t, int role, bevel_shape shape, int64_t axis) {
    const bool bell = named(t, "bell", !one_in(t, 2));
    const bool symmetric = named(t, "symmetric", !one_in(t, 2));
    const bevel_dtype type = ONE_TYPE(t, "weight", BEVEL_INT8, BEVEL_UINT8);
    const int low = lowest_code(type);
    return (quantized){type,
                       bell ? tensor(t, role, type, shape, (contents){low, low + 255, .bell = true})
                            : factor(t, role, type, shape),
                       per_axis(t, type, shape, one_in(t, 2) ? -1 : axis, symmetric)};
}

static const bevel_tensor *any_bias(trial *t, int64_t outputs) {
    return one_in(t, 4) ? NULL : input(t, float_type(t), SHAPE(outputs), -50, 50);
}

static quantized activations(trial *t, bool dynamic, bevel_shape shape) {
    const bevel_dtype type = dynamic ? float_type(t) : code_type(t, "x");
    if (!dynamic)
        return (quantized){type, factor(t, READ, type, shape), per_tensor(t, type, any_scale(t))};
    const double low = -(double)((between(t, 0, 16) + 8) % 17 - 4) / 4;
    const contents c = {low, low + 2,
                        .extremes = one_in(t, 2) ? smaller(elements_of(shape), 9999) : 0};
    return (quantized){type, tensor(t, READ, type, shape, c)};
}

/* Codes, sums or floats. Some scales give steps that pass int32. */
static quantized result_form(trial *t, bool dynamic) {
    const bevel_dtype real_type = float_type(t);
    const bevel_dtype type = dynamic ? real_type
                                     : ONE_TYPE(t, "out", BEVEL_UINT8, BEVEL_INT8, BEVEL_UINT8,
                                                BEVEL_INT8, real_type, real_type, BEVEL_INT32);
    const double scale = any_scale(t) * (one_in(t, 8) ? 1e-20 : (double)(301 - between(t, 1, 300)));
    return (quantized){type, NULL, type.bits == 8 ? per_tensor(t, type, scale) : NULL};
}

static const bevel_linear_options *linear_options(trial *t) {
    bevel_linear_options options = bevel_linear_defaults();
    options.relu = one_in(t, 3);
    return sized(t, &options);
}

/* What a layer's unpack function fills. */
typedef struct unpacked {
    const bevel_tensor *weight, *scales, *zero_points, *bias;
} unpacked;

static unpacked room_to_unpack(trial *t, quantized weight, bevel_shape shape) {
    const bevel_shape channels = SHAPE(shape.sizes[0]);
    const unpacked u = {output(t, weight.type, shape), output(t, BEVEL_FLOAT32, channels),
                        output(t, BEVEL_INT32, channels), output(t, BEVEL_FLOAT32, channels)};
    define_as(t, u.weight, weight.codes);
    return u;
}

/* ---- The oracle ---- */

/* The codes less their zero points. */
static const int16_t *centred(trial *t, quantized x, bevel_shape shape) {
    const bevel_quantization *q = x.quantization;
    const double *values = values_of(t, x.codes), *zero_points = values_of(t, q->zero_points);
    const int axis = q->axis < 0 ? q->axis + shape.ndim : q->axis;
    const int64_t count = elements_of(shape);
    const int64_t inner = elements_of(shape_of(shape.sizes + axis + 1, shape.ndim - axis - 1));
    int16_t *result = keep(t, NULL, count * sizeof *result);
    for (int64_t i = 0; i < count; i++)
        result[i] = (int16_t)(values[i] - (zero_points ? zero_points[i / inner % shape.sizes[axis]]
                                                       : q->zero_point));
    return result;
}

static int32_t dot(const int16_t *a, int64_t a_step, const int16_t *b, int64_t b_step, int64_t n) {
    int32_t sum = 0;
    for (int64_t i = 0; i < n; i++)
        sum += a[i * a_step] * b[i * b_step];
    return sum;
}

static double activated(int32_t sum, bool relu) { return relu && sum < 0 ? 0 : sum; }

static bool defines_sums(const trial *t, quantized out) {
    return defines(t) && is_type(out.type, BEVEL_INT32);
}

/* ---- Linear layers and matrix products ---- */

static int64_t any_width(trial *t) { return named(t, "N", extent(t, one_in(t, 3) ? 135 : 35)); }
static int64_t any_depth(trial *t) { return named(t, "K", long_extent(t, 70, 1200)); }
static int64_t any_height(trial *t) { return named(t, "M", long_extent(t, 19, 200)); }

static void linear(trial *t) {
    const bool dynamic = named(t, "dynamic", 0);
    const int64_t m = any_height(t), n = any_width(t), k = any_depth(t);
    const quantized weight = weights(t, READ, SHAPE(n, k), 0);
    const bevel_tensor *bias = any_bias(t, n);
    bevel_linear *layer = NULL;
    accepted(t, bevel_linear_create(t->context, weight.codes, weight.quantization, bias,
                                    pointer(t, &layer)));
    const bevel_shape x_shape = one_in(t, 8)             ? SHAPE(2, (m + 1) / 2, k)
                                : m == 1 && one_in(t, 2) ? SHAPE(k)
                                                         : SHAPE(m, k);
    const quantized x = activations(t, dynamic, x_shape);
    bevel_shape shape = x_shape;
    accepted(t, bevel_linear_output_shape(t->context, layer, x.codes, pointer(t, &shape)));
    const bevel_linear_options *options = linear_options(t);
    const quantized form = result_form(t, dynamic);
    const bevel_tensor *out = output(t, form.type, shape);
    t->work = 2.0 * (double)m * (double)n * (double)k;
    RUN(t, dynamic ? bevel_linear_dynamic(t->context, layer, x.codes, options, out)
                   : bevel_linear_static(t->context, layer, x.codes, x.quantization, options,
                                         form.quantization, out));
    if (defines_sums(t, form)) {
        const int16_t *a = centred(t, x, x_shape), *b = centred(t, weight, SHAPE(n, k));
        double *sums = definition_of(t, out);
        for (int64_t i = 0, count = elements_of(shape); i < count; i++)
            sums[i] = activated(dot(a + i / n * k, 1, b + i % n * k, 1, k), options->relu);
    }
    if (named(t, "unpacks", one_in(t, 4))) {
        const unpacked u = room_to_unpack(t, weight, SHAPE(n, k));
        accepted(t,
                 bevel_linear_unpack(t->context, layer, u.weight, u.scales, u.zero_points, u.bias));
    }
    bevel_linear_destroy(layer);
}

/* A stack of matrices that broadcasts, a matrix, or a vector along dimension `depth`. What it lacks
 * of the four `sizes` becomes 1. */
static bevel_shape operand_shape(trial *t, int64_t sizes[4], int depth) {
    const int ndim = (int)ONE_OF(t, 3, 3, 2, 2, 4, 4, 1);
    for (int d = 0; d < 4; d++)
        if (d < 2 ? d < 4 - ndim || one_in(t, 2) : ndim == 1 && d != depth)
            sizes[d] = 1;
    return ndim == 1 ? SHAPE(sizes[depth]) : shape_of(sizes + 4 - ndim, ndim);
}

static void matmul(trial *t) {
    const int64_t outer = extent(t, 2), inner = named(t, "batch", extent(t, 3));
    int64_t left[] = {outer, inner, any_height(t), any_depth(t)};
    int64_t right[] = {outer, inner, left[3], any_width(t)};
    const bevel_shape a_shape = operand_shape(t, left, 3), b_shape = operand_shape(t, right, 2);
    const int64_t m = left[2], k = left[3], n = right[3];
    const quantized a = activations(t, false, a_shape);
    const quantized b = weights(t, one_in(t, 2) ? TRANSPOSED : READ, b_shape,
                                b_shape.ndim > 1 ? b_shape.ndim - 1 : -1);
    bevel_shape shape = a_shape;
    accepted(t, bevel_matmul_output_shape(t->context, a.codes, b.codes, pointer(t, &shape)));
    const bevel_linear_options *options = linear_options(t);
    const quantized form = result_form(t, false);
    const bevel_tensor *out = output(t, form.type, shape);
    t->work = 2.0 * (double)elements_of(shape) * (double)k;
    RUN(t, bevel_quantized_matmul(t->context, a.codes, a.quantization, b.codes, b.quantization,
                                  options, form.quantization, out));
    if (!defines_sums(t, form))
        return;
    const int16_t *rows = centred(t, a, a_shape), *columns = centred(t, b, b_shape);
    double *sums = definition_of(t, out);
    for (int64_t i = 0, count = elements_of(shape); i < count; i++) {
        const int64_t matrix = i / n / m, first = matrix / larger(left[1], right[1]);
        const int64_t of_a = first % left[0] * left[1] + matrix % left[1];
        const int64_t of_b = first % right[0] * right[1] + matrix % right[1];
        sums[i] = activated(
            dot(rows + (of_a * m + i / n % m) * k, 1, columns + of_b * k * n + i % n, n, k),
            options->relu);
    }
}

/* ---- Convolution ---- */

typedef struct layer {
    int64_t images, groups, ins, outs; /* the channels of each group */
    geometry g;
} layer;

/* One kind for each way in which a convolution is run. */
static layer any_layer(trial *t) {
    enum { ANY, POINTWISE, STEM, GROUPED, NARROW, DEPTHWISE, DEPTHWISE_3X3, WINOGRAD };
    const int64_t usual = between(t, ANY, DEPTHWISE_3X3);
    const int64_t kind = named(t, "winograd", 0) ? WINOGRAD : t->recipe.preset[0] ? ANY : usual;
    layer l = {extent(t, 2), kind == GROUPED ? extent(t, 6) : 1, .g.dims = 2};
    const int64_t share = larger(l.groups, 1);
    l.ins = kind == STEM ? 3 : long_extent(t, kind == POINTWISE ? 300 : 40 / share, 70);
    l.outs = long_extent(t, 70 / share, 70);
    l.g.kernel = SHAPE(extent(t, 4), long_extent(t, 4, 9));
    if (kind == NARROW) {
        l.ins = l.outs = 2 << between(t, 0, 3);
        l.groups = between(t, 2, 72 / l.ins);
    } else if (kind == DEPTHWISE || kind == DEPTHWISE_3X3) {
        l = (layer){l.images, one_in(t, 3) ? 64 : extent(t, 140), 1, 1 + one_in(t, 8), l.g};
    } else if (kind == WINOGRAD) { /* its tiles need this many pixels to be chosen on every tier */
        l = (layer){1, 1, one_in(t, 2) ? 32 : between(t, 33, 66), between(t, 32, 70), l.g};
        l.g.margin = t->recipe.purpose == FUZZING && l.ins >= 60 ? 2 : 13;
    }
    if (kind == POINTWISE || kind >= DEPTHWISE_3X3)
        l.g.kernel = kind == POINTWISE ? SHAPE(1, 1) : SHAPE(3, 3);
    else if (one_in(t, 6) && !t->recipe.preset[0])
        l.g = (geometry){1, SHAPE(1, l.g.kernel.sizes[1])};
    l.g.kernel = named_shape(t, "kernel", l.g.kernel);
    l.g.unpadded = kind == POINTWISE && !one_in(t, 4);
    l.g.unstrided = l.g.unpadded || kind == WINOGRAD;
    draw_window(t, &l.g);
    return (layer){named(t, "N", l.images), named(t, "groups", l.groups), named(t, "ins", l.ins),
                   named(t, "outs", l.outs), l.g};
}

/* In one dimension there is no height. */
static bevel_shape planes(const layer *l, int64_t count, int64_t channels, bevel_shape sides) {
    return l->g.dims == 1 ? SHAPE(count, channels, sides.sizes[1])
                          : SHAPE(count, channels, sides.sizes[0], sides.sizes[1]);
}

static void define_conv(const layer *l, const int16_t *x, const int16_t *weight, bool relu,
                        bevel_shape shape, double *sums) {
    const bevel_window *w = l->g.window;
    const int64_t *image = l->g.image.sizes, *kernel = l->g.kernel.sizes;
    const int64_t pixels = image[0] * image[1], taps = kernel[0] * kernel[1];
    const int64_t width = shape.sizes[shape.ndim - 1], height = l->g.dims == 1 ? 1 : shape.sizes[2];
    for (int64_t plane = 0; plane < l->images * l->groups * l->outs; plane++) {
        const int16_t *group = x + plane / l->outs * l->ins * pixels;
        const int16_t *filter = weight + plane % (l->groups * l->outs) * l->ins * taps;
        for (int64_t p = 0; p < height * width; p++) {
            const int64_t top = p / width * w->stride[0] - w->padding_before[0];
            const int64_t left = p % width * w->stride[1] - w->padding_before[1];
            int32_t sum = 0;
            for (int64_t i = 0, y = top; i < kernel[0]; i++, y += w->dilation[0])
                for (int64_t j = 0, at = left; j < kernel[1]; j++, at += w->dilation[1])
                    if (y >= 0 && y < image[0] && at >= 0 && at < image[1])
                        sum += dot(group + y * image[1] + at, pixels, filter + i * kernel[1] + j,
                                   taps, l->ins);
            *sums++ = activated(sum, relu);
        }
    }
}

static const bevel_conv_options *conv_options(trial *t, bevel_dtype type, bevel_shape shape) {
    const bool takes_all = !is_type(type, BEVEL_INT32) || spoils(t);
    bevel_conv_options options = bevel_conv_defaults();
    options.relu = one_in(t, 3);
    if (one_in(t, 4) && takes_all)
        options.low = (float)real(t, (double)between(t, -100, 20));
    if (one_in(t, 4) && takes_all)
        options.high = (float)real(t, (double)between(t, 20, 300));
    if (named(t, "residual", one_in(t, 3)) && takes_all) {
        const quantized residual = quantized_input(t, shape);
        options.residual = residual.codes;
        options.residual_quantization = residual.quantization;
    }
    return sized(t, &options);
}

static void conv(trial *t) {
    const bool dynamic = named(t, "dynamic", 0);
    const layer l = any_layer(t);
    const bevel_shape weight_shape = planes(&l, product(l.groups, l.outs), l.ins, l.g.kernel);
    const bevel_shape x_shape = planes(&l, l.images, product(l.groups, l.ins), l.g.image);
    const quantized weight = weights(t, READ, weight_shape, 0);
    const bevel_tensor *bias = any_bias(t, weight_shape.sizes[0]);
    bevel_conv *made = NULL;
    accepted(t, bevel_conv_create(t->context, weight.codes, weight.quantization, bias, l.g.window,
                                  integer(t, l.groups), pointer(t, &made)));
    t->channels_last = true;
    const quantized x = activations(t, dynamic, x_shape), form = result_form(t, dynamic);
    bevel_shape shape = x_shape;
    accepted(t, bevel_conv_output_shape(t->context, made, x.codes, pointer(t, &shape)));
    const bevel_conv_options *options = conv_options(t, form.type, shape);
    const bevel_tensor *out = output(t, form.type, shape);
    /* Of the plain sums, so Winograd's tiles may pass the ceiling by far. */
    t->work = 2.0 * (double)elements_of(shape) * (double)product(l.ins, elements_of(l.g.kernel));
    RUN(t, dynamic ? bevel_conv_dynamic(t->context, made, x.codes, options, out)
                   : bevel_conv_static(t->context, made, x.codes, x.quantization, options,
                                       form.quantization, out));
    if (defines_sums(t, form))
        define_conv(&l, centred(t, x, x_shape), centred(t, weight, weight_shape), options->relu,
                    shape, definition_of(t, out));
    if (named(t, "unpacks", one_in(t, 4))) {
        const unpacked u = room_to_unpack(t, weight, weight_shape);
        accepted(t, bevel_conv_unpack(t->context, made, u.weight, u.scales, u.zero_points, u.bias));
    }
    bevel_conv_destroy(made);
}

/* Several blocks of depth, several of rows, and enough for threads with few rows and with many. */
static const char blocked[] = "M=13 N=70 K=1100 bell=0,1; M=2 N=130 K=1100 bell=0,1;"
                              "M=7 N=19 K=2100 bell=0,1; M=203 N=67 K=35 bell=0,1";
static const char transformer[] =
    "M=1,4,16,128,512 N=384 K=384; M=1,4,16,128,512 N=3072 K=768; M=1,4,16,128,512 N=768 K=3072";
static const char resnet[] = "ins=3 outs=64 image=224x224 kernel=7x7 padding=3 stride=2;"
                             "ins=64 outs=256 image=56x56 kernel=1x1;"
                             "ins=1024 outs=256 image=14x14 kernel=1x1;"
                             "ins=128 outs=128 image=28x28 kernel=3x3 padding=1;"
                             "ins=512 outs=512 image=14x14 kernel=3x3 padding=1 stride=2;"
                             "groups=192 ins=1 outs=1 image=28x28 kernel=3x3 padding=1";
/* The depthwise kernel has a loop for each kind of window, of weights and of input. */
static const char depthwise[] =
    "groups=16,64,85 ins=1 outs=1 kernel=3x3,2x4 symmetric=0,1 x=uint8,int8 "
    "residual=0 out=uint8";

const operator_case quantized_layer_cases[] = {
    {"linear_sums", linear, 114, 0, "out=int32", "M=0; K=0 unpacks=1", blocked},
    {"linear_static", linear, 57, 0, NULL, "M=0; K=0", blocked, transformer, INT8_OPERATIONS},
    {"linear_dynamic", linear, 57, 0, "dynamic=1", "M=0; K=0", blocked, transformer,
     INT8_OPERATIONS},
    {"quantized_matmul_sums", matmul, 38, 0, "out=int32", "K=0", .check_only = true},
    {"quantized_matmul", matmul, 8, .limit = INT8_OPERATIONS,
     .timed = "batch=12 M=128 N=128 K=64 bell=0 symmetric=0; M=512 N=512 K=512 bell=0 symmetric=0"},
    {"quantized_conv_sums", conv, 70, 0, "out=int32"},
    {"quantized_conv", conv, 56, 0, NULL, depthwise, NULL, resnet, INT8_OPERATIONS},
    {"quantized_conv_dynamic", conv, 14, 0, "dynamic=1"},
    {"quantized_winograd_sums", conv, 4, 0, "winograd=1 out=int32 unpacks=1", .check_only = true},
    {"quantized_winograd", conv, 4, 0, "winograd=1"},
    {0},
};
