/* The deformable operators against their definitions, worked out in float64. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "deform.h"

/* Where one sample reads: four corners of an image, of which those outside have index -1. */
typedef struct spot {
    int64_t corners[4];
    double down, right;
} spot;

static spot spot_at(double y, double x, int64_t height, int64_t width) {
    spot s = {{-1, -1, -1, -1}, 0, 0};
    if (!(y >= -1 && x >= -1 && y < (double)height && x < (double)width))
        return s;
    s.down = y - floor(y);
    s.right = x - floor(x);
    for (int i = 0; i < 4; i++) {
        const int64_t row = (int64_t)floor(y) + i / 2, column = (int64_t)floor(x) + i % 2;
        if (row >= 0 && row < height && column >= 0 && column < width)
            s.corners[i] = row * width + column;
    }
    return s;
}

/* One channel of one sample, by flat indices. */
typedef struct term {
    spot spot;
    int64_t first_pixel, pixel_stride, dy, dx, mask;
    double scale_y, scale_x;
} term;

static void add_to(const bevel_tensor *sums, int64_t i, double value) {
    if (sums)
        ((double *)sums->data)[i] += value;
}

/* Returns the sample times its mask, and passes on `gradient`, which is that product's. */
static double apply(const tensors *given, const term *t, double gradient, const tensors *sums) {
    const double mask = given->mask ? value_at(given->mask, t->mask) : 1;
    double sample = 0;
    for (int i = 0; i < 4; i++) {
        if (t->spot.corners[i] < 0)
            continue;
        const int64_t pixel = t->first_pixel + t->spot.corners[i] * t->pixel_stride;
        const double vertical = i / 2 ? t->spot.down : 1 - t->spot.down;
        const double horizontal = i % 2 ? t->spot.right : 1 - t->spot.right;
        const double value = value_at(given->input, pixel);
        sample += vertical * horizontal * value;
        add_to(sums->input, pixel, gradient * mask * vertical * horizontal);
        add_to(sums->offset, t->dy,
               gradient * mask * t->scale_y * (i / 2 ? value : -value) * horizontal);
        add_to(sums->offset, t->dx,
               gradient * mask * t->scale_x * (i % 2 ? value : -value) * vertical);
    }
    add_to(sums->mask, t->mask, gradient * sample);
    return sample * mask;
}

static const bevel_tensor *result_for(fixture *f, const bevel_tensor *like, bool zeroed_doubles) {
    if (!zeroed_doubles)
        return blank_like(f, like);
    const bevel_tensor *sums = blank(f, BEVEL_FLOAT64, like->ndim, like->shape);
    memset(sums->data, 0, byte_count(sums));
    return sums;
}

tensors results_for(fixture *f, const tensors *given, bool zeroed_doubles) {
    return (tensors){result_for(f, given->input, zeroed_doubles),
                     result_for(f, given->offset, zeroed_doubles),
                     given->mask ? result_for(f, given->mask, zeroed_doubles) : NULL,
                     given->weight ? result_for(f, given->weight, zeroed_doubles) : NULL,
                     given->bias ? result_for(f, given->bias, zeroed_doubles) : NULL,
                     result_for(f, given->out, zeroed_doubles)};
}

static tensors all_placed(trial *t, const tensors *host) {
    return (tensors){placed(t, host->input),  placed(t, host->offset), placed(t, host->mask),
                     placed(t, host->weight), placed(t, host->bias),   placed(t, host->out)};
}

static bevel_deform_gradients as_gradients(const tensors *t) {
    return (bevel_deform_gradients){
        sizeof(bevel_deform_gradients), t->input, t->offset, t->mask, t->weight, t->bias};
}

void run_conv(trial *t, const tensors *given, const bevel_window *window, const tensors *results) {
    const tensors in = all_placed(t, given), to = all_placed(t, results);
    const bevel_deform_gradients gradients = as_gradients(&to);
    bevel_status status = bevel_deform_conv2d(t->tier, in.input, in.offset, in.mask, in.weight,
                                              in.bias, window, to.out);
    if (status == BEVEL_OK && in.out)
        status = bevel_deform_conv2d_backward(t->tier, in.out, in.input, in.offset, in.mask,
                                              in.weight, window, &gradients);
    finish(t, status);
}

/* bfloat16 products round each sample as well as the result, which makes two roundings. */
static void expect_all_close(trial *t, const tensors *actual, const tensors *expected) {
    const double roundings = actual->out->dtype.bits == 16 ? 2 : 16;
    const bevel_tensor *pairs[][2] = {
        {actual->out, expected->out},       {actual->input, expected->input},
        {actual->offset, expected->offset}, {actual->mask, expected->mask},
        {actual->weight, expected->weight}, {actual->bias, expected->bias}};
    for (int i = 0; i < COUNT(pairs); i++)
        if (pairs[i][0])
            expect_close(t, pairs[i][0], pairs[i][1], roundings);
}

static bevel_dtype draw_type(const trial *t) {
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_FLOAT64, BEVEL_FLOAT32, BEVEL_BFLOAT16,
                                 BEVEL_FLOAT32};
    const bevel_dtype type = types[t->index % COUNT(types)];
    return on_gpu(t) && type.bits == 64 ? BEVEL_FLOAT32 : type;
}

/* Multiples of `step` up to `most` steps from 0, which every type holds exactly. */
static bevel_tensor *draw_values(fixture *f, bevel_dtype type, int most, double step, int ndim,
                                 const int64_t *shape) {
    bevel_tensor *tensor = blank(f, type, ndim, shape);
    for (int64_t i = 0, count = element_count(tensor); i < count; i++)
        set_value(tensor, i, (double)draw(f, -most, most) * step);
    return tensor;
}

static void add_wild_offsets(fixture *f, const bevel_tensor *offset) {
    const double wild[] = {NAN, INFINITY, -INFINITY, 0x1p31, -0x1p100};
    for (int i = 0; i < COUNT(wild); i++)
        set_value(offset, draw(f, 0, element_count(offset) - 1), wild[i]);
}

typedef struct conv_case {
    int64_t n, c, h, w, o, kh, kw, groups, offset_groups, out_h, out_w;
    bevel_window window;
} conv_case;

static conv_case draw_conv(trial *t) {
    /* Several waves, several parts of the depth, several strips, many taps, and wide depthwise. */
    static const conv_case large[] = {
        {2, 2, 24, 25, 3, 1, 2, 1, 1, 0, 0, {0}},
        {1, 70, 3, 4, 3, 3, 3, 1, 1, 0, 0, {0}},
        {1, 8, 4, 5, 83, 2, 1, 1, 1, 0, 0, {0}},
        {1, 63, 3, 4, 5, 3, 3, 1, 3, 0, 0, {0}},
        {1, 3, 6, 6, 2, 5, 4, 1, 1, 0, 0, {0}},
        {1, 67, 5, 4, 134, 2, 2, 67, 1, 0, 0, {0}},
        /* Several panels of whole strips: in float64, float32, bfloat16, and of narrowed planes. */
        {1, 66, 6, 6, 1, 3, 3, 1, 1, 0, 0, {0}},
        {1, 65, 10, 10, 1, 3, 3, 1, 1, 0, 0, {0}},
        {1, 66, 6, 6, 2, 3, 3, 1, 2, 0, 0, {0}},
        {1, 32, 4, 4, 100, 3, 2, 1, 1, 0, 0, {0}},
    };
    /* For a GPU: wide tiles, planes of two kinds of group, a split depth, depthwise with two
     * outputs a channel, and split rows. A simulator runs only these. */
    static const conv_case tiled[] = {
        {1, 4, 2, 3, 68, 1, 2, 1, 1, 0, 0, {0}},  {2, 6, 2, 3, 4, 1, 2, 2, 3, 0, 0, {0}},
        {1, 130, 2, 3, 3, 2, 2, 1, 1, 0, 0, {0}}, {2, 6, 3, 4, 12, 2, 1, 6, 2, 0, 0, {0}},
        {1, 1, 23, 23, 1, 1, 1, 1, 1, 0, 0, {0}},
    };
    static const int64_t widths[] = {1, 1, 2, 5, 8, 16, 19};
    fixture *f = &t->data;
    conv_case c = {.n = draw(f, 1, 2),
                   .kh = draw(f, 1, 2),
                   .kw = draw(f, 1, 3),
                   .h = draw(f, 3, 5),
                   .w = draw(f, 5, 7),
                   .groups = draw(f, 1, 3),
                   .offset_groups = draw(f, 1, 2)};
    c.c = c.groups * (c.groups == 2 ? 1 : c.offset_groups) * widths[draw(f, 0, COUNT(widths) - 1)];
    c.o = c.groups * draw(f, 1, c.c > 20 ? 3 : 20);
    const int index = t->index - (on_gpu(t) ? COUNT(tiled) : 0);
    if (index < COUNT(large))
        c = index < 0 ? tiled[t->index] : large[index];
    c.window = bevel_window_defaults();
    for (int axis = 0; axis < 2 && index >= COUNT(large); axis++) {
        c.window.stride[axis] = (int32_t)draw(f, 1, 2);
        c.window.dilation[axis] = (int32_t)draw(f, 1, 2);
        c.window.padding_before[axis] = (int32_t)draw(f, 0, 2);
        c.window.padding_after[axis] = (int32_t)draw(f, 0, 1);
    }
    const bevel_window *w = &c.window;
    c.out_h = (c.h + w->padding_before[0] + w->padding_after[0] - (c.kh - 1) * w->dilation[0] - 1) /
                  w->stride[0] +
              1;
    c.out_w = (c.w + w->padding_before[1] + w->padding_after[1] - (c.kw - 1) * w->dilation[1] - 1) /
                  w->stride[1] +
              1;
    describe(t,
             "trial %d: %" PRId64 " to %" PRId64 " channels, %" PRId64 " groups, %" PRId64
             " offset groups",
             t->index, c.c, c.o, c.groups, c.offset_groups);
    return c;
}

/* Everything that one output position of one image contributes. `given->out` is grad_out. */
static void define_conv(const conv_case *c, const tensors *given, int64_t n, int64_t p,
                        const tensors *sums) {
    const bevel_window *w = &c->window;
    const int64_t taps = c->kh * c->kw, positions = c->out_h * c->out_w;
    const int64_t inputs = c->c / c->groups, outputs = c->o / c->groups;
    for (int64_t o = 0; o < c->o; o++) {
        add_to(sums->out, (n * c->o + o) * positions + p, value_at(given->bias, o));
        add_to(sums->bias, o, value_at(given->out, (n * c->o + o) * positions + p));
    }
    for (int64_t channel = 0; channel < c->c; channel++)
        for (int64_t k = 0; k < taps; k++) {
            const int64_t sample =
                (n * c->offset_groups + channel / (c->c / c->offset_groups)) * taps + k;
            term t = {.first_pixel = (n * c->c + channel) * c->h * c->w,
                      .pixel_stride = 1,
                      .dy = 2 * sample * positions + p,
                      .dx = (2 * sample + 1) * positions + p,
                      .mask = sample * positions + p,
                      .scale_y = 1,
                      .scale_x = 1};
            const int64_t y =
                p / c->out_w * w->stride[0] - w->padding_before[0] + k / c->kw * w->dilation[0];
            const int64_t x =
                p % c->out_w * w->stride[1] - w->padding_before[1] + k % c->kw * w->dilation[1];
            t.spot = spot_at((double)y + value_at(given->offset, t.dy),
                             (double)x + value_at(given->offset, t.dx), c->h, c->w);

            const int64_t first = channel / inputs * outputs, within = channel % inputs * taps + k;
            double gradient = 0;
            for (int64_t o = first; o < first + outputs; o++)
                gradient += value_at(given->out, (n * c->o + o) * positions + p) *
                            value_at(given->weight, o * inputs * taps + within);
            const double value = apply(given, &t, gradient, sums);
            for (int64_t o = first; o < first + outputs; o++) {
                const int64_t out = (n * c->o + o) * positions + p,
                              weight = o * inputs * taps + within;
                add_to(sums->out, out, value * value_at(given->weight, weight));
                add_to(sums->weight, weight, value * value_at(given->out, out));
            }
        }
}

static void check_conv(trial *t) {
    fixture *f = &t->data;
    const conv_case c = draw_conv(t);
    const bevel_dtype type = draw_type(t);
    const int64_t samples = c.offset_groups * c.kh * c.kw;
    tensors given = {.input = draw_values(f, type, 100, 0x1p-6, SHAPE(c.n, c.c, c.h, c.w))};
    given.offset = draw_values(f, type, 20, 0x1p-3, SHAPE(c.n, 2 * samples, c.out_h, c.out_w));
    given.mask = draw(f, 0, 3)
                     ? draw_values(f, type, 100, 0x1p-6, SHAPE(c.n, samples, c.out_h, c.out_w))
                     : NULL;
    given.weight = draw_values(f, type, 100, 0x1p-6, SHAPE(c.o, c.c / c.groups, c.kh, c.kw));
    given.bias = draw_values(f, type, 100, 0x1p-6, SHAPE(c.o));
    given.out = draw_values(f, type, 100, 0x1p-6, SHAPE(c.n, c.o, c.out_h, c.out_w));
    add_wild_offsets(f, given.offset);

    const tensors actual = results_for(f, &given, false), expected = results_for(f, &given, true);
    run_conv(t, &given, &c.window, &actual);
    for (int64_t row = 0; row < c.n * c.out_h * c.out_w; row++)
        define_conv(&c, &given, row / (c.out_h * c.out_w), row % (c.out_h * c.out_w), &expected);
    expect_all_close(t, &actual, &expected);

    bevel_deform_conv *packed;
    const bevel_tensor *again = blank_like(f, actual.out);
    must(t->tier, bevel_deform_conv_create(t->tier, placed(t, given.weight), placed(t, given.bias),
                                           &c.window, c.groups, c.offset_groups, &packed));
    finish(t,
           bevel_deform_conv_run(t->tier, packed, placed(t, given.input), placed(t, given.offset),
                                 placed(t, given.mask), placed(t, again)));
    bevel_deform_conv_destroy(packed);
    expect_same(t, again, actual.out);
    if (on_gpu(t) && (!t->small || t->index == 3))
        expect_same_channels_last(t, &given, &c.window, &actual);
}

static int64_t draw_group_width(fixture *f) {
    return draw(f, 0, 1) ? draw(f, 1, 75) : 4 << draw(f, 0, 4);
}

static void check_attention(trial *t) {
    fixture *f = &t->data;
    const int64_t n = draw(f, 1, 2), queries = t->index == 0 && !t->small ? 70 : draw(f, 1, 5),
                  heads = draw(f, 1, 2);
    const int64_t levels = draw(f, 1, 3), points = draw(f, 1, 6),
                  dim = t->index == 0 ? 9 : draw_group_width(f);
    describe(t, "trial %d: %" PRId64 " heads of %" PRId64, t->index, heads, dim);
    int64_t sizes[3][2] = {{0}}, starts[4] = {0};
    for (int64_t l = 0; l < levels; l++) {
        sizes[l][0] = draw(f, 1, 4);
        sizes[l][1] = draw(f, 1, 5);
        starts[l + 1] = starts[l] + sizes[l][0] * sizes[l][1];
    }
    const bevel_dtype type = draw_type(t);
    const bevel_tensor *shapes = blank(f, BEVEL_INT64, SHAPE(levels, 2));
    memcpy(shapes->data, sizes, byte_count(shapes));
    tensors given = {.input =
                         draw_values(f, type, 100, 0x1p-6, SHAPE(n, starts[levels], heads, dim))};
    given.offset = draw_values(f, type, 40, 0x1p-5, SHAPE(n, queries, heads, levels, points, 2));
    given.mask = draw_values(f, type, 100, 0x1p-6, SHAPE(n, queries, heads, levels, points));
    given.out = draw_values(f, type, 100, 0x1p-6, SHAPE(n, queries, heads * dim));
    add_wild_offsets(f, given.offset);

    const tensors actual = results_for(f, &given, false), expected = results_for(f, &given, true);
    const tensors in = all_placed(t, &given), to = all_placed(t, &actual);
    const bevel_deform_gradients gradients = as_gradients(&to);
    bevel_status status =
        bevel_deform_attention(t->tier, in.input, shapes, in.offset, in.mask, to.out);
    if (status == BEVEL_OK)
        status = bevel_deform_attention_backward(t->tier, in.out, in.input, placed(t, shapes),
                                                 in.offset, in.mask, &gradients);
    finish(t, status);
    for (int64_t i = 0; i < element_count(given.mask); i++) {
        const int64_t level = i / points % levels, output = i / points / levels,
                      image = output / heads / queries;
        term s = {.pixel_stride = heads * dim,
                  .dy = 2 * i + 1,
                  .dx = 2 * i,
                  .mask = i,
                  .scale_y = (double)sizes[level][0],
                  .scale_x = (double)sizes[level][1]};
        s.spot = spot_at(value_at(given.offset, s.dy) * s.scale_y - 0.5,
                         value_at(given.offset, s.dx) * s.scale_x - 0.5, sizes[level][0],
                         sizes[level][1]);
        for (int64_t d = 0; d < dim; d++) {
            s.first_pixel =
                ((image * starts[levels] + starts[level]) * heads + output % heads) * dim + d;
            add_to(expected.out, output * dim + d,
                   apply(&given, &s, value_at(given.out, output * dim + d), &expected));
        }
    }
    expect_all_close(t, &actual, &expected);
}

/* With a 3 x 3 kernel and padding of 1. */
static void check_dcn(trial *t) {
    fixture *f = &t->data;
    const int64_t h = draw(f, 1, 3), w = draw(f, 1, 4), groups = draw(f, 1, 2),
                  width = draw_group_width(f);
    describe(t, "trial %d: %" PRId64 " groups of %" PRId64, t->index, groups, width);
    const bevel_window window = {sizeof window, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
    bevel_dcn_options options = bevel_dcn_defaults();
    options.offset_scale = (double)draw(f, 1, 4) / 2;
    options.remove_center = draw(f, 0, 1);
    const int64_t taps = 9 - options.remove_center;
    const bevel_dtype type = draw_type(t);
    tensors given = {.input = draw_values(f, type, 100, 0x1p-6, SHAPE(1, h, w, groups * width))};
    given.offset = draw_values(f, type, 12, 0x1p-3, SHAPE(1, h, w, groups, taps, 2));
    given.mask = draw_values(f, type, 100, 0x1p-6, SHAPE(1, h, w, groups, taps));
    given.out = draw_values(f, type, 100, 0x1p-6, SHAPE(1, h, w, groups * width));

    const tensors actual = results_for(f, &given, false), expected = results_for(f, &given, true);
    const tensors in = all_placed(t, &given), to = all_placed(t, &actual);
    const bevel_deform_gradients gradients = as_gradients(&to);
    bevel_status status =
        bevel_dcn(t->tier, in.input, in.offset, in.mask, &window, &options, to.out);
    if (status == BEVEL_OK)
        status = bevel_dcn_backward(t->tier, in.out, in.input, in.offset, in.mask, &window,
                                    &options, &gradients);
    finish(t, status);
    for (int64_t i = 0; i < element_count(given.mask); i++) {
        const int64_t k = i % taps + (options.remove_center && i % taps >= 4), output = i / taps;
        const int64_t y = output / groups / w, x = output / groups % w, down = k % 3 - 1,
                      across = k / 3 - 1;
        const double scale = options.offset_scale;
        term s = {.pixel_stride = groups * width,
                  .dy = 2 * i + 1,
                  .dx = 2 * i,
                  .mask = i,
                  .scale_y = scale,
                  .scale_x = scale};
        s.spot = spot_at((double)y + ((double)down + value_at(given.offset, s.dy)) * scale,
                         (double)x + ((double)across + value_at(given.offset, s.dx)) * scale, h, w);
        for (int64_t d = 0; d < width; d++) {
            s.first_pixel = output % groups * width + d;
            add_to(expected.out, output * width + d,
                   apply(&given, &s, value_at(given.out, output * width + d), &expected));
        }
    }
    expect_all_close(t, &actual, &expected);
}

const check deform_checks[] = {
    {"deform_conv2d", 60, check_conv, .gpu_trials = 20},
    {"deform_probes", 1, check_probes, .gpu_trials = 1},
    {"deform_ones", 0, check_ones, .gpu_trials = 4},
    {"deform_range", 0, check_range, .gpu_trials = 4},
    {"deform_attention", 25, check_attention, .gpu_trials = 8},
    {"dcn", 15, check_dcn, .gpu_trials = 4},
    {0},
};
