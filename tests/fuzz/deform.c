/* Trials of deform.h. */
#include "trial.h"

/* The types of one call: all of one kind, or a mix of those that are summed in float32. */
typedef struct types {
    trial *t;
    bevel_dtype all;
    bool mixed;
} types;

static types any_types(trial *t) { return (types){t, float_type(t), one_in(t, 4)}; }

static bevel_dtype next_type(const types *k) {
    const bevel_dtype type = k->mixed ? float_type(k->t) : k->all;
    return k->mixed && type.bits == 64 ? BEVEL_FLOAT32 : type;
}

static const bevel_tensor *values(const types *k, bevel_shape shape) {
    return input(k->t, next_type(k), shape, -3, 3);
}

static const bevel_tensor *gradient(const types *k, bevel_shape shape) {
    return one_in(k->t, 4) ? NULL : output(k->t, next_type(k), shape);
}

static bevel_deform_gradients sampling_gradients(const types *k, bevel_shape image,
                                                 bevel_shape offset, const bevel_shape *mask) {
    bevel_deform_gradients gradients = bevel_deform_no_gradients();
    gradients.input = gradient(k, image);
    gradients.offset = gradient(k, offset);
    gradients.mask = mask ? gradient(k, *mask) : NULL;
    return gradients;
}

static void conv(trial *t) {
    const types k = any_types(t);
    const bool depthwise = one_in(t, 4), masked = one_in(t, 2);
    const int64_t groups = depthwise ? extent(t, 20) : extent(t, 2);
    const int64_t ins = depthwise ? 1 : long_extent(t, 10, 70);
    const int64_t channels = bv_product(groups, ins);
    const int64_t outs = bv_product(groups, depthwise ? ONE_OF(t, 1, 1, 2) : long_extent(t, 9, 40));
    const int64_t offset_groups = ONE_OF(t, 1, 2 - channels % 2, groups, bv_min(ins, 70));
    const int64_t kernel[] = {extent(t, 3), extent(t, 3)};
    int64_t image[2];
    const bevel_window *window = any_window(t, 2, kernel, image);
    const bevel_shape x_shape = SHAPE(extent(t, 2), channels, image[0], image[1]);
    const bevel_shape weight_shape = SHAPE(outs, ins, kernel[0], kernel[1]);
    const bevel_tensor *x = values(&k, x_shape), *weight = values(&k, weight_shape);
    const bevel_tensor *bias = one_in(t, 2) ? values(&k, SHAPE(outs)) : NULL;

    bevel_shape shape = x_shape;
    bevel_deform_conv *layer = NULL;
    const bool packs = !k.mixed && one_in(t, 3);
    if (packs)
        accepted(t, bevel_deform_conv_create(t->context, weight, bias, window, integer(t, groups),
                                             integer(t, offset_groups), pointer(t, &layer)));
    accepted(t, packs ? bevel_deform_conv_output_shape(t->context, layer, x, pointer(t, &shape))
                      : bevel_deform_conv2d_output_shape(t->context, x, weight, window,
                                                         pointer(t, &shape)));
    bevel_shape mask_shape = shape, offset_shape = shape;
    mask_shape.sizes[1] = elements_of(SHAPE(offset_groups, kernel[0], kernel[1]));
    offset_shape.sizes[1] = bv_product(2, mask_shape.sizes[1]);
    const bevel_tensor *offset = values(&k, offset_shape);
    const bevel_tensor *mask = masked ? values(&k, mask_shape) : NULL;

    if (packs) {
        accepted(t, bevel_deform_conv_run(t->context, layer, x, offset, mask,
                                          output(t, next_type(&k), shape)));
    } else if (one_in(t, 2)) {
        accepted(t, bevel_deform_conv2d(t->context, x, offset, mask, weight, bias, window,
                                        output(t, next_type(&k), shape)));
    } else {
        const bevel_tensor *grad_out = values(&k, shape);
        bevel_deform_gradients gradients =
            sampling_gradients(&k, x_shape, offset_shape, masked ? &mask_shape : NULL);
        gradients.weight = gradient(&k, weight_shape);
        gradients.bias = gradient(&k, SHAPE(outs));
        accepted(t, bevel_deform_conv2d_backward(t->context, grad_out, x, offset, mask, weight,
                                                 window, sized(t, &gradients)));
    }
    bevel_deform_conv_destroy(layer);
}

static void attention(trial *t) {
    const types k = any_types(t);
    const int64_t levels = between(t, 1, 3), *sides = numbers(t, 2 * levels, 1, 6);
    int64_t pixels = 0;
    for (int64_t level = 0; level < levels; level++)
        pixels += sides[2 * level] * sides[2 * level + 1];
    const int64_t images = extent(t, 2), queries = long_extent(t, 9, 300), heads = extent(t, 3);
    const int64_t points = extent(t, 4);
    const bevel_shape value_shape = SHAPE(images, pixels, heads, long_extent(t, 18, 100));
    const bevel_shape weight_shape = SHAPE(images, queries, heads, levels, points);
    const bevel_shape location_shape = SHAPE(images, queries, heads, levels, points, 2);
    const bevel_tensor *value = values(&k, value_shape), *weights = values(&k, weight_shape);
    const bevel_tensor *locations = input(t, next_type(&k), location_shape, -0.3, 1.3);
    const bevel_tensor *shapes = indices(t, SHAPE(levels, 2), sides);
    bevel_shape shape = value_shape;
    accepted(t,
             bevel_deform_attention_output_shape(t->context, value, locations, pointer(t, &shape)));
    if (one_in(t, 2)) {
        accepted(t, bevel_deform_attention(t->context, value, shapes, locations, weights,
                                           output(t, next_type(&k), shape)));
        return;
    }
    const bevel_tensor *grad_out = values(&k, shape);
    const bevel_deform_gradients gradients =
        sampling_gradients(&k, value_shape, location_shape, &weight_shape);
    accepted(t, bevel_deform_attention_backward(t->context, grad_out, value, shapes, locations,
                                                weights, sized(t, &gradients)));
}

static void dcn(trial *t) {
    const types k = any_types(t);
    bevel_dcn_options given = bevel_dcn_defaults();
    given.remove_center = one_in(t, 3);
    const int64_t kernel[] = {given.remove_center ? 3 : between(t, 1, 3),
                              given.remove_center ? 3 : between(t, 1, 4)};
    given.kernel[0] = integer32(t, kernel[0]);
    given.kernel[1] = integer32(t, kernel[1]);
    given.offset_scale = real(t, (double)between(t, 2, 4) / 2);
    const bevel_dcn_options *options = sized(t, &given);
    int64_t image[2];
    const bevel_window *window = any_window(t, 2, kernel, image);
    const int64_t groups = extent(t, 3), taps = kernel[0] * kernel[1] - given.remove_center;
    const bevel_shape x_shape =
        SHAPE(extent(t, 2), image[0], image[1], bv_product(groups, long_extent(t, 10, 70)));
    const bevel_tensor *x = values(&k, x_shape);
    bevel_shape shape = x_shape;
    accepted(t, bevel_dcn_output_shape(t->context, x, window, options, pointer(t, &shape)));
    const int64_t sizes[] = {shape.sizes[0], shape.sizes[1], shape.sizes[2], groups, taps, 2};
    const bevel_shape mask_shape = shape_of(sizes, 5), offset_shape = shape_of(sizes, 6);
    const bevel_tensor *offset = values(&k, offset_shape), *mask = values(&k, mask_shape);
    if (one_in(t, 2)) {
        accepted(t, bevel_dcn(t->context, x, offset, mask, window, options,
                              output(t, next_type(&k), shape)));
        return;
    }
    const bevel_tensor *grad_out = values(&k, shape);
    const bevel_deform_gradients gradients =
        sampling_gradients(&k, x_shape, offset_shape, &mask_shape);
    accepted(t, bevel_dcn_backward(t->context, grad_out, x, offset, mask, window, options,
                                   sized(t, &gradients)));
}

const subject deform_subjects[] = {
    {"deform_conv", conv, true}, {"attention", attention, true}, {"dcn", dcn, true}, {0}};
