/* Deformable convolutions with exact answers, where other libraries have failed or Bevel might. */
#include <math.h>

#include "deform.h"

static const bevel_tensor *filled(fixture *f, double value, int ndim, const int64_t *shape) {
    const bevel_tensor *tensor = blank(f, BEVEL_FLOAT32, ndim, shape);
    for (int64_t i = 0, count = element_count(tensor); i < count; i++)
        set_value(tensor, i, value);
    return tensor;
}

typedef struct strided {
    bevel_tensor view;
    int64_t strides[4];
} strided;

static const bevel_tensor *channels_last(trial *t, const bevel_tensor *like, bool copied,
                                         strided *room) {
    if (!like)
        return NULL;
    const int64_t *n = like->ndim == 4 ? like->shape : (int64_t[4]){0};
    const int unaligned = t->index % 5 == 4;
    char *memory = blank(&t->data, like->dtype, SHAPE(element_count(like) + unaligned))->data;
    *room = (strided){*like, {n[1] * n[2] * n[3], 1, n[1] * n[3], n[1]}};
    room->view.data = memory + unaligned;
    room->view.strides = like->ndim == 4 ? room->strides : NULL;
    if (copied)
        must(t->reference, bevel_copy(t->reference, like, &room->view));
    return &room->view;
}

static tensors all_channels_last(trial *t, const tensors *like, bool copied, strided room[6]) {
    return (tensors){channels_last(t, like->input, copied, &room[0]),
                     channels_last(t, like->offset, copied, &room[1]),
                     channels_last(t, like->mask, copied, &room[2]),
                     channels_last(t, like->weight, copied, &room[3]),
                     channels_last(t, like->bias, copied, &room[4]),
                     channels_last(t, like->out, copied, &room[5])};
}

void expect_same_channels_last(trial *t, const tensors *given, const bevel_window *window,
                               const tensors *results) {
    strided given_room[6], result_room[6];
    const tensors in = all_channels_last(t, given, true, given_room);
    const tensors to = all_channels_last(t, results, false, result_room);
    run_conv(t, &in, window, &to);
    /* What was given has the shapes of the results, and is needed no more. */
    const bevel_tensor *triples[][3] = {
        {to.input, given->input, results->input}, {to.offset, given->offset, results->offset},
        {to.mask, given->mask, results->mask},    {to.weight, given->weight, results->weight},
        {to.bias, given->bias, results->bias},    {to.out, given->out, results->out}};
    for (int i = 0; i < COUNT(triples); i++)
        if (triples[i][0]) {
            must(t->reference, bevel_copy(t->reference, triples[i][0], triples[i][1]));
            expect_same(t, triples[i][1], triples[i][2]);
        }
}

/* Each image is 1 to 9 in three rows, but for its first pixel, and is sampled once. */
void check_probes(trial *t) {
    static const struct probe {
        double first_pixel, dy, dx, value, grad_dy, grad_dx;
    } probes[] = {
        {1, -1, 0, 0, 1, 0},        {1, 1, 1, 5, 3, 1},        {1, 2, 2, 9, -9, -9},
        {1, 2.5, 1, 4, -8, 0.5},    {1, -0.5, 0, 0.5, 1, 0.5}, {1, 3, 1, 0, 0, 0},
        {1, 0.5, 0.25, 2.75, 3, 1}, {1, NAN, 0, 0, 0, 0},      {1, 0, NAN, 0, 0, 0},
        {1, INFINITY, 0, 0, 0, 0},  {1, 0, -0x1p31, 0, 0, 0},  {INFINITY, 9, 9, 0, 0, 0},
        {1, -0x1p-30, 0, 1, 1, 1},
    };
    const int64_t n = COUNT(probes);
    fixture *f = &t->data;
    describe(t, "single samples");
    const bevel_window window = {sizeof window, {3, 3}, {0, 0}, {0, 0}, {1, 1}};
    const tensors given = {.input = filled(f, 0, SHAPE(n, 1, 3, 3)),
                           .offset = filled(f, 0, SHAPE(n, 2, 1, 1)),
                           .weight = filled(f, 1, SHAPE(1, 1, 1, 1)),
                           .out = filled(f, 1, SHAPE(n, 1, 1, 1))};
    const tensors actual = results_for(f, &given, false), expected = results_for(f, &given, true);
    for (int64_t i = 0; i < n; i++) {
        for (int pixel = 0; pixel < 9; pixel++)
            set_value(given.input, 9 * i + pixel, pixel ? pixel + 1 : probes[i].first_pixel);
        set_value(given.offset, 2 * i, probes[i].dy);
        set_value(given.offset, 2 * i + 1, probes[i].dx);
        set_value(expected.out, i, probes[i].value);
        set_value(expected.offset, 2 * i, probes[i].grad_dy);
        set_value(expected.offset, 2 * i + 1, probes[i].grad_dx);
    }
    run_conv(t, &given, &window, &actual);
    expect_close(t, actual.out, expected.out, 0);
    expect_close(t, actual.offset, expected.offset, 0);
}

/* How many taps of a centred kernel fall inside an axis. */
static int64_t taps_inside(int64_t at, int64_t size, int64_t kernel) {
    return (at < kernel / 2 ? at : kernel / 2) + 1 +
           (size - 1 - at < kernel / 2 ? size - 1 - at : kernel / 2);
}

static void expect_counts(trial *t, const bevel_tensor *image, int64_t kernel, int64_t factor) {
    const bevel_tensor *expected = blank_like(&t->data, image);
    const int64_t h = image->shape[2], w = image->shape[3];
    for (int64_t i = 0, count = element_count(image); i < count; i++)
        set_value(
            expected, i,
            (double)(factor * taps_inside(i / w % h, h, kernel) * taps_inside(i % w, w, kernel)));
    expect_same(t, image, expected);
}

/* With ones everywhere, a result counts its terms. These layers have outgrown other libraries'
 * groups, grids and indices; the images here are small enough for a device that is a CPU. */
void check_ones(trial *t) {
    static const struct layer {
        int64_t n, channels, outputs, h, w, kernel;
    } layers[] = {
        {1, 1, 1, 3, 3, 3}, {1, 256, 256, 4, 3, 3}, {2, 9, 9, 20, 110, 3}, {1, 64, 1, 9, 8, 7}};
    const struct layer l = layers[t->index];
    fixture *f = &t->data;
    describe(t, "trial %d", t->index);
    const int32_t pad = (int32_t)l.kernel / 2;
    const bevel_window window = {sizeof window, {1, 1}, {pad, pad}, {pad, pad}, {1, 1}};
    const tensors given = {.input = filled(f, 1, SHAPE(l.n, l.channels, l.h, l.w)),
                           .offset = filled(f, 0, SHAPE(l.n, 2 * l.kernel * l.kernel, l.h, l.w)),
                           .weight = filled(f, 1, SHAPE(l.outputs, l.channels, l.kernel, l.kernel)),
                           .out = filled(f, 1, SHAPE(l.n, l.outputs, l.h, l.w))};
    const tensors actual = {.input = blank_like(f, given.input), .out = blank_like(f, given.out)};
    run_conv(t, &given, &window, &actual);
    expect_counts(t, actual.out, l.kernel, l.channels);
    expect_counts(t, actual.input, l.kernel, l.outputs);
}

/* A GPU sums the gradient of the input in fixed point. Here all of an image's samples fall on its
 * first pixel with the largest factors, in images of very different scales, except that those of
 * the last, which are not all finite, go to a pixel in pairs. */
void check_range(trial *t) {
    enum { WIDTH = 16 };
    static const double scales[] = {0x1p-70, -1, 0x1p70}, almost_two = 1.875;
    static const double wild[WIDTH] = {INFINITY,  1,   -2, -INFINITY, INFINITY,
                                       -INFINITY, NAN, 1,  3,         -5};
    const int64_t n = COUNT(scales) + 1, last = (n - 1) * WIDTH;
    const double weight = almost_two * (t->index % 2 ? 0x1p-20 : 0x1p20);
    const double mask = almost_two * (t->index / 2 ? 0x1p-10 : 0x1p20);
    fixture *f = &t->data;
    describe(t, "trial %d", t->index);
    const tensors given = {.input = filled(f, 1, SHAPE(n, 1, 1, WIDTH)),
                           .offset = filled(f, 0, SHAPE(n, 2, 1, WIDTH)),
                           .mask = filled(f, mask, SHAPE(n, 1, 1, WIDTH)),
                           .weight = filled(f, weight, SHAPE(1, 1, 1, 1)),
                           .out = filled(f, 0, SHAPE(n, 1, 1, WIDTH))};
    const tensors actual = {.input = blank_like(f, given.input), .out = blank_like(f, given.out)};
    const bevel_tensor *expected = filled(f, 0, 4, given.input->shape);
    for (int64_t i = 0; i < n * WIDTH; i++) {
        const int64_t image = i / WIDTH, x = i % WIDTH, target = i < last ? 0 : x - x % 2;
        const double gradient = i < last ? almost_two * scales[image] : wild[x];
        set_value(given.out, i, gradient);
        set_value(given.offset, (2 * image + 1) * WIDTH + x, (double)(target - x));
        for (int64_t right = 0; right < 2; right++) { /* 0 times an infinity is NaN */
            const int64_t pixel = image * WIDTH + target + right;
            set_value(expected, pixel,
                      value_at(expected, pixel) + gradient * mask * weight * (double)(1 - right));
        }
    }
    run_conv(t, &given, NULL, &actual);
    expect_same(t, actual.input, expected);
}
