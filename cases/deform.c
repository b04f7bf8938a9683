/* The deformable operators, against their definitions worked out in float64. */
#include "case.h"

typedef enum part { INPUT, OFFSET, MASK, WEIGHT, BIAS, OUT, PARTS } part;

/* Forward, the only result is OUT. Backward, the OUT that is given is grad_out, and the results are
 * the gradients of the others. */
typedef struct call {
    trial *t;
    bool backward, mixed;
    bevel_dtype type;
    double step; /* between values */
    bevel_shape shapes[PARTS];
    const bevel_tensor *given[PARTS], *results[PARTS];
    const bevel_deform_gradients *gradients;
    const double *values[PARTS]; /* of those, for the oracle */
    double *sums[PARTS];
    bool tf32; /* which has 13 bits less */
} call;

/* The types are all one, or a mix of those that are summed in float32. */
static call begin(trial *t) {
    const bevel_dtype type = float_type(t);
    const bool mixed = one_in(t, 5) && !t->recipe.preset[0];
    return (call){t, named(t, "backward", 0), mixed,
                  type.bits == 64 && t->recipe.for_gpu ? BEVEL_FLOAT32 : type, 0x1p-6};
}

static bevel_dtype next_type(const call *c) {
    return c->mixed ? ONE_TYPE(c->t, NULL, BEVEL_FLOAT32, BEVEL_FLOAT16, BEVEL_BFLOAT16) : c->type;
}

/* A check's values are multiples of a step, so that coordinates are exact in every type. */
static void give(call *c, part p, bevel_dtype type, bevel_shape shape, contents values) {
    const bool checks = c->t->recipe.purpose == CHECKING;
    values.step = checks ? values.step : 0;
    values.extremes = checks && p == OFFSET ? elements_of(shape) / 8 + 3 : 0;
    c->shapes[p] = shape;
    c->given[p] = tensor(c->t, READ, type, shape, values);
}

static void give_values(call *c, part p, bevel_shape shape) {
    give(c, p, next_type(c), shape, (contents){-1.5, 1.5, c->step});
}

static const bevel_tensor *result(const call *c, int role, bevel_shape shape) {
    return inexact(c->t, tensor(c->t, role, next_type(c), shape, (contents){0}),
                   c->tf32 ? 2 << 13 : 16);
}

static void add_results(call *c, int role, bevel_shape out_shape) {
    if (!c->backward) {
        c->results[OUT] = result(c, role, out_shape);
        return;
    }
    give_values(c, OUT, out_shape);
    const bool wants_all = !one_in(c->t, 3) || c->t->recipe.preset[0];
    for (part p = INPUT; p < OUT; p++)
        if (c->shapes[p].ndim > 0 && (wants_all || one_in(c->t, 2)))
            c->results[p] = result(c, role, c->shapes[p]);
    const bevel_deform_gradients gradients = {sizeof gradients,   c->results[INPUT],
                                              c->results[OFFSET], c->results[MASK],
                                              c->results[WEIGHT], c->results[BIAS]};
    c->gradients = sized(c->t, &gradients);
}

/* ---- The oracle ---- */

static bool begin_definition(call *c) {
    if (!defines(c->t))
        return false;
    for (part p = INPUT; p < PARTS; p++) {
        c->values[p] = values_of(c->t, c->given[p]);
        c->sums[p] = definition_of(c->t, c->results[p]);
    }
    return true;
}

static void add_to(const call *c, part p, int64_t i, double value) {
    if (c->sums[p])
        c->sums[p][i] += value;
}

static double grad_out_at(const call *c, int64_t i) {
    return c->values[OUT] ? c->values[OUT][i] : 0;
}

typedef struct sample {
    int64_t dy, dx, mask;    /* flat indices */
    double scale_y, scale_x; /* the slopes of its position */
    int64_t corners[4];      /* the pixels that it reads, or -1 outside the image */
    double down, right;
} sample;

static void locate(sample *s, double y, double x, int64_t height, int64_t width) {
    const bool near = y >= -1 && x >= -1 && y < (double)height && x < (double)width;
    const int64_t top = near ? (int64_t)floor(y) : -2, left = near ? (int64_t)floor(x) : -2;
    s->down = y - (double)top;
    s->right = x - (double)left;
    for (int i = 0; i < 4; i++) {
        const int64_t row = top + i / 2, column = left + i % 2;
        const bool inside = row >= 0 && row < height && column >= 0 && column < width;
        s->corners[i] = inside ? row * width + column : -1;
    }
}

/* Gives one channel of a sample times its mask, and passes on `gradient`, which is that product's.
 */
static double apply(const call *c, const sample *s, int64_t first_pixel, int64_t pixel_stride,
                    double gradient) {
    const double mask = c->values[MASK] ? c->values[MASK][s->mask] : 1;
    double sum = 0;
    for (int i = 0; i < 4; i++) {
        if (s->corners[i] < 0)
            continue;
        const int64_t pixel = first_pixel + s->corners[i] * pixel_stride;
        const double vertical = i / 2 ? s->down : 1 - s->down;
        const double horizontal = i % 2 ? s->right : 1 - s->right;
        const double value = c->values[INPUT][pixel], slope = gradient * mask * value;
        sum += vertical * horizontal * value;
        add_to(c, INPUT, pixel, gradient * mask * vertical * horizontal);
        add_to(c, OFFSET, s->dy, (i / 2 ? slope : -slope) * s->scale_y * horizontal);
        add_to(c, OFFSET, s->dx, (i % 2 ? slope : -slope) * s->scale_x * vertical);
    }
    add_to(c, MASK, s->mask, gradient * sum);
    return sum * mask;
}

/* Adds a sample of `width` neighbouring channels to output vector `to`. */
static void aggregate(const call *c, const sample *s, int64_t first_pixel, int64_t pixel_stride,
                      int64_t to, int64_t width) {
    for (int64_t d = 0, i = to * width; d < width; d++, i++)
        add_to(c, OUT, i, apply(c, s, first_pixel + d, pixel_stride, grad_out_at(c, i)));
}

/* Everything that output position `p` of image `n` contributes. */
static void define_conv(const call *c, const bevel_window *w, int64_t n, int64_t p) {
    const int64_t *x = c->shapes[INPUT].sizes, *weight = c->shapes[WEIGHT].sizes;
    const int64_t *offset = c->shapes[OFFSET].sizes, positions = offset[2] * offset[3];
    const int64_t taps = weight[2] * weight[3], offset_groups = offset[1] / 2 / taps;
    const int64_t ins = weight[1], outs = weight[0] * ins / x[1],
                  out = n * weight[0] * positions + p;
    for (int64_t o = 0; o < weight[0]; o++) {
        add_to(c, OUT, out + o * positions, c->values[BIAS] ? c->values[BIAS][o] : 0);
        add_to(c, BIAS, o, grad_out_at(c, out + o * positions));
    }
    for (int64_t slot = 0, share = x[1] / offset_groups; slot < offset_groups * taps; slot++) {
        const int64_t k = slot % taps, plane = n * offset_groups * taps + slot;
        const int64_t top = p / offset[3] * w->stride[0] - w->padding_before[0];
        const int64_t left = p % offset[3] * w->stride[1] - w->padding_before[1];
        const int64_t row = top + k / weight[3] * w->dilation[0];
        const int64_t column = left + k % weight[3] * w->dilation[1];
        sample s = {2 * plane * positions + p, (2 * plane + 1) * positions + p,
                    plane * positions + p, 1, 1};
        locate(&s, (double)row + c->values[OFFSET][s.dy], (double)column + c->values[OFFSET][s.dx],
               x[2], x[3]);
        for (int64_t channel = slot / taps * share; channel < (slot / taps + 1) * share;
             channel++) {
            const int64_t first = channel / ins * outs, within = channel % ins * taps + k;
            const double *weights = c->values[WEIGHT] + within;
            double gradient = 0;
            for (int64_t o = first; o < first + outs && c->backward; o++)
                gradient += c->values[OUT][out + o * positions] * weights[o * ins * taps];
            const double value = apply(c, &s, (n * x[1] + channel) * x[2] * x[3], 1, gradient);
            for (int64_t o = first; o < first + outs; o++)
                if (c->backward)
                    add_to(c, WEIGHT, o * ins * taps + within,
                           value * c->values[OUT][out + o * positions]);
                else
                    add_to(c, OUT, out + o * positions, value * weights[o * ins * taps]);
        }
    }
}

/* ---- Cases ---- */

/* A layer must give the bits of the plain call. */
static void run_layer(const call *c, const bevel_window *window, int64_t groups,
                      int64_t offset_groups) {
    trial *t = c->t;
    bevel_deform_conv *layer = NULL;
    bevel_shape shape = {0};
    accepted(t, bevel_deform_conv_create(t->context, c->given[WEIGHT], c->given[BIAS], window,
                                         integer(t, groups), integer(t, offset_groups),
                                         pointer(t, &layer)));
    accepted(
        t, bevel_deform_conv_output_shape(t->context, layer, c->given[INPUT], pointer(t, &shape)));
    const bevel_tensor *out = result(c, WRITTEN, shape);
    accepted(t, bevel_deform_conv_run(t->context, layer, c->given[INPUT], c->given[OFFSET],
                                      c->given[MASK], out));
    bevel_deform_conv_destroy(layer);
    expect_same(t, out, c->results[OUT]);
    if (c->sums[OUT] && defines(t))
        memcpy(definition_of(t, out), c->sums[OUT], elements_of(shape) * sizeof(double));
}

static void allow_tf32(const call *c, bool allowed) {
    if (c->tf32)
        accepted(c->t, bevel_context_allow_tf32(c->t->context, c->given[INPUT]->device, allowed));
}

static void conv(trial *t) {
    call c = begin(t);
    const bool drawn = !t->recipe.preset[0], depthwise = one_in(t, 4) && drawn;
    const bool packs = !one_in(t, t->recipe.small ? 2 : 4) && !c.backward && !c.mixed;
    const int64_t groups = named(t, "groups", !drawn ? 1 : extent(t, depthwise ? 20 : 3));
    const int64_t width =
        t->recipe.small ? 2 : ONE_OF(t, 1, 2, 4, 5, 8, 16, 19, long_extent(t, 38, 70));
    const int64_t ins = named(t, "ins", depthwise ? 1 : width), channels = product(groups, ins);
    const int64_t outs =
        named(t, "outs",
              depthwise ? ONE_OF(t, 1, 1, 2)
                        : long_extent(t, channels > 20 || t->recipe.small ? 3 : 20, 40));
    const int64_t splits = ONE_OF(t, 1, 2 - channels % 2, groups, ins > 8 ? 1 : ins);
    const int64_t offset_groups = named(t, "offset_groups", drawn ? splits : 1);
    geometry g = {2, named_shape(t, "kernel", SHAPE(long_extent(t, 2, 4), extent(t, 3))),
                  .margin = t->recipe.purpose == CHECKING};
    draw_window(t, &g);
    /* Coarse values make sums exact: the presets' long ones, and the gradients of so few weights
     * that cancellation may leave no large result to set the tolerance. */
    if (!drawn || (c.backward && product(channels, product(outs, elements_of(g.kernel))) < 32))
        c.step = 0x1p-2;
    t->channels_last = one_in(t, t->recipe.small ? 6 : 3);
    bevel_shape shape = SHAPE(named(t, "N", drawn ? extent(t, 2) : 1), channels, g.image.sizes[0],
                              g.image.sizes[1]);
    give_values(&c, INPUT, shape);
    /* With bfloat16 factors a tier may round each sample, which only such a result allows for. */
    const bool rounds = c.mixed && t->recipe.purpose == CHECKING;
    give(&c, WEIGHT, rounds ? ONE_TYPE(t, NULL, BEVEL_FLOAT32, BEVEL_FLOAT16) : next_type(&c),
         SHAPE(product(groups, outs), ins, g.kernel.sizes[0], g.kernel.sizes[1]),
         (contents){-1.5, 1.5, c.step});
    if (!one_in(t, 4))
        give_values(&c, BIAS, SHAPE(product(groups, outs)));
    accepted(t, bevel_deform_conv2d_output_shape(t->context, c.given[INPUT], c.given[WEIGHT],
                                                 g.window, pointer(t, &shape)));
    const int64_t *size = shape.sizes, samples = product(offset_groups, elements_of(g.kernel));
    give(&c, OFFSET, next_type(&c), SHAPE(size[0], product(2, samples), size[2], size[3]),
         (contents){-2.5, 2.5, 0x1p-3});
    if (!one_in(t, 4))
        give_values(&c, MASK, SHAPE(size[0], samples, size[2], size[3]));
    c.tf32 = named(t, "tf32", 0);
    add_results(&c, packs ? WRITTEN | APART : WRITTEN, shape);
    allow_tf32(&c, true);

    const bevel_tensor **in = c.given;
    t->work = (c.backward ? 4 : 2) * (double)elements_of(shape) *
              (double)product(ins, elements_of(g.kernel));
    RUN(t, c.backward ? bevel_deform_conv2d_backward(t->context, in[OUT], in[INPUT], in[OFFSET],
                                                     in[MASK], in[WEIGHT], g.window, c.gradients)
                      : bevel_deform_conv2d(t->context, in[INPUT], in[OFFSET], in[MASK], in[WEIGHT],
                                            in[BIAS], g.window, c.results[OUT]));
    if (begin_definition(&c))
        for (int64_t i = 0, positions = size[2] * size[3]; i < size[0] * positions; i++)
            define_conv(&c, g.window, i / positions, i % positions);
    if (packs)
        run_layer(&c, g.window, groups, offset_groups);
    allow_tf32(&c, false);
}

static int64_t group_width(trial *t) {
    const int64_t any = long_extent(t, 75, 100), whole_vectors = 4 << between(t, 0, 4);
    return named(t, "width", one_in(t, 2) ? any : whole_vectors);
}

static void attention(trial *t) {
    call c = begin(t);
    const int64_t width = group_width(t), images = extent(t, 2);
    const int64_t levels = named(t, "levels", between(t, 1, 3)), side = named(t, "side", 0);
    const int64_t queries = named(t, "queries", long_extent(t, 5, 300));
    const int64_t heads = named(t, "heads", long_extent(t, 2, 4));
    const int64_t points = named(t, "points", extent(t, 6));
    int64_t *sides = numbers(t, 2 * levels, 1, 5), starts[5] = {0};
    for (int64_t l = 0; l < levels; l++) {
        if (side)
            sides[2 * l] = sides[2 * l + 1] = side >> l;
        starts[l + 1] = starts[l] + sides[2 * l] * sides[2 * l + 1];
    }
    const double margin = (double)ONE_OF(t, 0, 1, 5) / 4;
    give_values(&c, INPUT, SHAPE(images, starts[levels], heads, width));
    give_values(&c, MASK, SHAPE(images, queries, heads, levels, points));
    give(&c, OFFSET, next_type(&c), SHAPE(images, queries, heads, levels, points, 2),
         (contents){-margin, 1 + margin, 0x1p-5});
    const bevel_tensor **in = c.given, *shapes = indices(t, ON_EITHER, SHAPE(levels, 2), sides);
    bevel_shape shape = c.shapes[INPUT];
    accepted(t, bevel_deform_attention_output_shape(t->context, in[INPUT], in[OFFSET],
                                                    pointer(t, &shape)));
    add_results(&c, WRITTEN, shape);
    /* Each channel of a sample is four multiply-adds. */
    t->work = 8 * (double)elements_of(c.shapes[MASK]) * (double)width;
    RUN(t, c.backward ? bevel_deform_attention_backward(t->context, in[OUT], in[INPUT], shapes,
                                                        in[OFFSET], in[MASK], c.gradients)
                      : bevel_deform_attention(t->context, in[INPUT], shapes, in[OFFSET], in[MASK],
                                               c.results[OUT]));
    for (int64_t i = 0, count = begin_definition(&c) ? elements_of(c.shapes[MASK]) : 0; i < count;
         i++) {
        const int64_t l = i / points % levels, to = i / points / levels, n = to / heads / queries;
        sample s = {2 * i + 1, 2 * i, i, (double)sides[2 * l], (double)sides[2 * l + 1]};
        locate(&s, c.values[OFFSET][s.dy] * s.scale_y - 0.5,
               c.values[OFFSET][s.dx] * s.scale_x - 0.5, sides[2 * l], sides[2 * l + 1]);
        aggregate(&c, &s, ((n * starts[levels] + starts[l]) * heads + to % heads) * width,
                  heads * width, to, width);
    }
}

static void define_dcn(const call *c, const geometry *g, const bevel_dcn_options *options) {
    const bevel_window *w = g->window;
    const int64_t *x = c->shapes[INPUT].sizes, *mask = c->shapes[MASK].sizes;
    const int64_t taps = mask[4], groups = mask[3], width = x[3] / groups;
    for (int64_t i = 0, count = elements_of(c->shapes[MASK]); i < count; i++) {
        const int64_t to = i / taps, p = to / groups, n = p / mask[2] / mask[1];
        const int64_t k = i % taps + (options->remove_center && i % taps >= taps / 2);
        const int64_t position[] = {p / mask[2] % mask[1], p % mask[2]};
        const int64_t tap[] = {k % g->kernel.sizes[0], k / g->kernel.sizes[0]};
        sample s = {2 * i + 1, 2 * i, i, options->offset_scale, options->offset_scale};
        double at[2];
        for (int d = 0; d < 2; d++) {
            const int64_t centre = (g->kernel.sizes[d] - 1) * w->dilation[d] / 2;
            at[d] =
                (double)(position[d] * w->stride[d] - w->padding_before[d] + centre) +
                ((double)(tap[d] * w->dilation[d] - centre) + c->values[OFFSET][2 * i + 1 - d]) *
                    options->offset_scale;
        }
        locate(&s, at[0], at[1], x[1], x[2]);
        aggregate(c, &s, n * x[1] * x[2] * x[3] + to % groups * width, x[3], to, width);
    }
}

static void dcn(trial *t) {
    call c = begin(t);
    const int64_t width = group_width(t), groups = named(t, "groups", long_extent(t, 2, 4));
    bevel_dcn_options given = bevel_dcn_defaults();
    given.remove_center = one_in(t, 3);
    const bool usual = !one_in(t, 2) || given.remove_center;
    geometry g = {2, usual ? SHAPE(3, 3) : SHAPE(between(t, 1, 3), between(t, 1, 4))};
    given.kernel[0] = integer32(t, g.kernel.sizes[0]);
    given.kernel[1] = integer32(t, g.kernel.sizes[1]);
    given.offset_scale = real(t, (double)ONE_OF(t, 2, 1, 3, 4) / 2);
    const bevel_dcn_options *options = sized(t, &given);
    draw_window(t, &g);
    bevel_shape shape =
        SHAPE(long_extent(t, 1, 3), g.image.sizes[0], g.image.sizes[1], product(groups, width));
    give_values(&c, INPUT, shape);
    const bevel_tensor **in = c.given;
    accepted(t,
             bevel_dcn_output_shape(t->context, in[INPUT], g.window, options, pointer(t, &shape)));
    const int64_t taps = elements_of(g.kernel) - given.remove_center;
    const int64_t sizes[] = {shape.sizes[0], shape.sizes[1], shape.sizes[2], groups, taps, 2};
    give(&c, OFFSET, next_type(&c), shape_of(sizes, 6), (contents){-2.5, 2.5, 0x1p-3});
    give_values(&c, MASK, shape_of(sizes, 5));
    add_results(&c, WRITTEN, shape);
    t->work = 8 * (double)elements_of(c.shapes[MASK]) * (double)width;
    RUN(t, c.backward ? bevel_dcn_backward(t->context, in[OUT], in[INPUT], in[OFFSET], in[MASK],
                                           g.window, options, c.gradients)
                      : bevel_dcn(t->context, in[INPUT], in[OFFSET], in[MASK], g.window, options,
                                  c.results[OUT]));
    if (begin_definition(&c))
        define_dcn(&c, &g, options);
}

/* ---- Exact answers, where other libraries have failed or Bevel might ---- */

static const bevel_tensor *listed(trial *t, bevel_shape shape, const void *values) {
    return tensor(t, READ, BEVEL_FLOAT32, shape, (contents){.data = values});
}

static const bevel_tensor *filled(trial *t, bevel_shape shape, double value) {
    return input(t, BEVEL_FLOAT32, shape, value, value);
}

/* Each image is 1 to 9 in three rows, but for its first pixel, and is sampled once. */
static void probes(trial *t) {
    static const struct {
        float first_pixel, offset[2], value, gradient[2];
    } list[] = {
        {1, {-1, 0}, 0, {1, 0}},           {1, {1, 1}, 5, {3, 1}},
        {1, {2, 2}, 9, {-9, -9}},          {1, {2.5F, 1}, 4, {-8, 0.5F}},
        {1, {-0.5F, 0}, 0.5F, {1, 0.5F}},  {1, {3, 1}, 0, {0, 0}},
        {1, {0.5F, 0.25F}, 2.75F, {3, 1}}, {1, {NAN, 0}, 0, {0, 0}},
        {1, {0, NAN}, 0, {0, 0}},          {1, {INFINITY, 0}, 0, {0, 0}},
        {1, {0, -0x1p31F}, 0, {0, 0}},     {INFINITY, {9, 9}, 0, {0, 0}},
        {1, {-0x1p-30F, 0}, 1, {1, 1}},
    };
    enum { N = COUNT(list) };
    float images[N][9], offsets[N][2], values[N], slopes[N][2];
    for (int i = 0; i < N; i++) {
        memcpy(images[i], (float[]){list[i].first_pixel, 2, 3, 4, 5, 6, 7, 8, 9}, sizeof *images);
        memcpy(offsets[i], list[i].offset, sizeof *offsets);
        memcpy(slopes[i], list[i].gradient, sizeof *slopes);
        values[i] = list[i].value;
    }
    const bevel_window window = {sizeof window, {3, 3}, {0, 0}, {0, 0}, {1, 1}};
    const bevel_shape one = SHAPE(N, 1, 1, 1), two = SHAPE(N, 2, 1, 1);
    const bevel_tensor *x = listed(t, SHAPE(N, 1, 3, 3), images), *offset = listed(t, two, offsets);
    const bevel_tensor *weight = filled(t, SHAPE(1, 1, 1, 1), 1), *grad_out = filled(t, one, 1);
    const bevel_tensor *out = tensor(t, WRITTEN | APART, BEVEL_FLOAT32, one, (contents){0});
    bevel_deform_gradients gradients = bevel_deform_no_gradients();
    gradients.offset = tensor(t, WRITTEN | APART, BEVEL_FLOAT32, two, (contents){0});
    accepted(t, bevel_deform_conv2d(t->context, x, offset, NULL, weight, NULL, &window, out));
    RUN(t, bevel_deform_conv2d_backward(t->context, grad_out, x, offset, NULL, weight, &window,
                                        &gradients));
    define_as(t, out, listed(t, one, values));
    define_as(t, gradients.offset, listed(t, two, slopes));
}

/* A GPU sums the gradient of the input in fixed point. Here all of an image's samples fall on its
 * first pixel with the largest factors, in images of very different scales, except that those of
 * the last, which are not all finite, go to a pixel in pairs. */
static void range(trial *t) {
    enum { N = 4, WIDTH = 16 };
    const float almost_two = 1.875F, scales[] = {0x1p-70F, -1, 0x1p70F};
    const float weight = almost_two * (t->recipe.seed % 2 ? 0x1p-20F : 0x1p20F);
    const float mask = almost_two * (t->recipe.seed / 2 % 2 ? 0x1p-10F : 0x1p20F);
    float offsets[N][2][WIDTH] = {0}, sums[N][WIDTH] = {0};
    float grad_out[N][WIDTH] = {
        [N - 1] = {INFINITY, 1, -2, -INFINITY, INFINITY, -INFINITY, NAN, 1, 3, -5}};
    for (int n = 0; n < N; n++)
        for (int x = 0; x < WIDTH; x++) {
            const int target = n < N - 1 ? 0 : x - x % 2;
            grad_out[n][x] = n < N - 1 ? almost_two * scales[n] : grad_out[n][x];
            offsets[n][1][x] = (float)(target - x);
            sums[n][target] += grad_out[n][x] * mask * weight;
            sums[n][target + 1] += grad_out[n][x] * 0; /* which is NaN for an infinity */
        }
    const bevel_shape shape = SHAPE(N, 1, 1, WIDTH);
    bevel_deform_gradients gradients = bevel_deform_no_gradients();
    gradients.input = output(t, BEVEL_FLOAT32, shape);
    RUN(t, bevel_deform_conv2d_backward(t->context, listed(t, shape, grad_out), filled(t, shape, 1),
                                        listed(t, SHAPE(N, 2, 1, WIDTH), offsets),
                                        filled(t, shape, mask),
                                        filled(t, SHAPE(1, 1, 1, 1), weight), NULL, &gradients));
    define_as(t, gradients.input, listed(t, shape, sums));
}

/* A GPU's wide tiles, planes of two kinds of group, a split depth, depthwise with two outputs a
 * channel, and split rows. */
static const char tiled[] = "ins=4 outs=68 image=2x3 kernel=1x2;"
                            "N=2 groups=2 ins=3 outs=2 offset_groups=3 image=2x3 kernel=1x2;"
                            "ins=130 outs=3 image=2x3 kernel=2x2 float=float32;"
                            "N=2 groups=6 ins=1 outs=2 offset_groups=2 image=3x4 kernel=2x1;"
                            "ins=1 outs=1 image=23x23 kernel=1x1";
/* Several waves, several parts of the depth, several strips, many taps and wide depthwise. Then
 * several panels of whole strips: in each type, and of narrowed planes. */
static const char blocked[] = "N=2 ins=2 outs=3 image=24x25 kernel=1x2 float=float32;"
                              "ins=70 outs=3 image=3x4 kernel=3x3 float=float64;"
                              "ins=8 outs=83 image=4x5 kernel=2x1 float=float32;"
                              "ins=63 outs=5 offset_groups=3 image=3x4 kernel=3x3 float=bfloat16;"
                              "ins=3 outs=2 image=6x6 kernel=5x4;"
                              "groups=67 ins=1 outs=2 image=5x4 kernel=2x2 float=float32;"
                              "ins=66 outs=1 image=6x6 kernel=3x3 float=float64;"
                              "ins=65 outs=1 image=10x10 kernel=3x3 float=float32;"
                              "ins=66 outs=2 offset_groups=2 image=6x6 kernel=3x3 float=bfloat16;"
                              "ins=32 outs=100 image=4x4 kernel=3x2 float=float32";
/* Layers that have outgrown other libraries' groups, grids and indices. */
static const char wide[] = "ins=256 outs=256 image=4x3 kernel=3x3 padding=1 backward=0,1;"
                           "N=2 ins=9 outs=9 image=20x110 kernel=3x3 padding=1 backward=0,1;"
                           "ins=64 outs=1 image=9x8 kernel=7x7 padding=3 backward=0,1";
/* Tensor cores: ragged tiles, and planes of two kinds of group. Then whole tiles of several steps,
 * and split sums. */
static const char fragments[] =
    "tf32=1 float=float32 ins=5 outs=18 image=2x3 kernel=1x2 backward=0,1;"
    "float=bfloat16 N=2 groups=2 ins=3 outs=2 offset_groups=3 image=2x3 kernel=1x2 backward=0,1;"
    "float=float16 ins=8 outs=3 image=2x3 kernel=1x1";
static const char stages[] =
    "tf32=1 float=float32 N=2 ins=20 outs=132 image=6x7 kernel=2x2 padding=1 backward=0,1;"
    "float=bfloat16 N=2 groups=2 ins=40 outs=72 image=6x7 kernel=2x2 padding=1 backward=0,1;"
    "float=bfloat16 ins=136 outs=3 image=3x3 kernel=2x2;"
    "float=bfloat16 ins=2 outs=3 image=24x24 kernel=1x1 backward=1";
static const char layers[] = "ins=64 outs=64 image=128x128 kernel=3x3 padding=1;"
                             "ins=256 outs=256 image=32x32 kernel=3x3 padding=1;"
                             "ins=128 outs=64 image=96x96 kernel=3x3 padding=1 offset_groups=16";

const operator_case deform_cases[] = {
    {"deform_conv2d", conv, 45, 4, NULL, tiled, blocked, layers, FLOAT32_OPERATIONS},
    {"deform_backward", conv, 45, 4, "backward=1", tiled, blocked, layers, FLOAT32_OPERATIONS},
    {"deform_wide", conv, 0, 1, "float=float32", .large = wide, .check_only = true},
    {"deform_tensor_cores", conv, 0, 1, NULL, fragments, stages, .check_only = true},
    {"deform_probes", probes, 1, 1, .check_only = true},
    {"deform_range", range, 0, 4, .check_only = true},
    {"deform_attention", attention, 24, 7, .large = "queries=70 width=9",
     .timed = "queries=5440 heads=8 width=32 levels=4 points=4 side=64",
     .limit = FLOAT32_OPERATIONS},
    {"deform_attention_backward", attention, 24, 7, "backward=1", .large = "queries=70 width=9"},
    {"dcn", dcn, 15, 4, .timed = "image=56x56 groups=8 width=16 padding=1",
     .limit = FLOAT32_OPERATIONS},
    {"dcn_backward", dcn, 15, 4, "backward=1"},
    {0},
};
