/* What a convolution costs in float and in each int8 form. The constants are nanoseconds on one
 * core of a Zen 3, fitted to the layers of trained networks. One network serves every processor, so
 * those of products are moved halfway to their ratios under VNNI, where float costs more and small
 * codes gain nothing. A layer's form decides whether its input is floats or codes, so it pays for
 * both writing and reading that. */
#include <math.h>

#include "dense/kernels/winograd.h"
#include "gemm/small_codes.h"
#include "network/int8/conv_forms.h"
#include "quantized/kernels/winograd.h"

/* Of a depthwise layer's input. Its products cost the same either way, so it can gain only where
 * floats would leave L2. */
enum { FEWEST_DEPTHWISE_CODES = 192 << 10 };

typedef struct layer_sizes {
    double inputs, outputs, pixels, depth, weights;
} layer_sizes;

static layer_sizes sizes_of(const bv_conv_layer *l, const bv_float_layer *layer) {
    const double depth = (double)(l->packing.channels * bv_conv_taps(&l->conv));
    const double columns = (double)l->conv.out_channels, outputs = layer->output->elements;
    return (layer_sizes){layer->input->elements, outputs, outputs / columns, depth,
                         columns * depth};
}

/* Of storing or of loading so many floats, beyond that of as many codes. */
static double traffic(double floats) { return floats * fmin(0.02 + floats * 1e-7, 0.07); }

static bool is_depthwise(const bv_conv_layer *l) {
    return !l->is_deformable && bv_is_depthwise(&l->conv);
}

static double sampling(const bv_conv_layer *l, layer_sizes s) {
    return l->is_deformable ? 0.12 * s.pixels * s.depth * (double)l->conv.groups : 0;
}

double bv_float_conv_cost(const bv_conv_layer *l, const bv_float_layer *layer) {
    if (!layer->input || !layer->output)
        return 0;
    const bv_float_conv *c = &l->conv;
    const layer_sizes s = sizes_of(l, layer);
    const double side = (double)bv_patch_side(c);
    const bool is_line = bv_is_line_kernel(c->kernel);
    const double points = c->tile ? side * (is_line ? (double)bv_segments_of(c->kernel) : side) /
                                        (double)bv_conv_taps(c)
                                  : 1;
    const double product = c->tile ? 0.04 * points / (double)(c->tile * (is_line ? 1 : c->tile))
                           : is_depthwise(l) ? 0.028
                           : c->skips_zeros  ? 0.025
                                             : 0.028;
    return fmax(s.outputs * s.depth * product, 0.12 * s.weights * points) + sampling(l, s) +
           (l->follows_expansion ? 0 : 2 * traffic(s.inputs) + traffic(s.outputs));
}

static double products(const bv_conv_layer *l, layer_sizes s, int variant) {
    const bv_float_conv *c = &l->conv;
    if (is_depthwise(l))
        return 0.028 * s.outputs * s.depth;
    /* Narrow groups are joined, and columns fill vectors. */
    const int64_t columns = c->out_channels / c->groups,
                  joined = bv_min(c->groups, bv_max(16 / columns, 1));
    const double outputs = s.pixels * (double)(c->groups * bv_round_up(columns * joined, 8));
    if (variant & BV_CONV_POINTS) /* tiles hang over the edges of a small image */
        return 0.0041 * outputs * s.depth * (1 + 1.5 / sqrt(s.pixels)) +
               0.3 * (s.inputs + s.outputs);
    if (variant & BV_SMALL_CONV_CODES)
        return 0.0079 * outputs * (ceil(s.depth / BV_BOUNDED_GROUP) * BV_BOUNDED_GROUP + 4);
    if (bv_suits_int8_winograd(c) && bv_min(c->in_channels, columns) >= BV_FEWEST_WINOGRAD_CHANNELS)
        return (c->in_channels * columns <= 256 * 256 ? 0.0054 : 0.0087) * outputs * s.depth;
    return 0.0094 * outputs * (s.depth + 4) + 2 * s.pixels;
}

/* Whether the layer before is likely to give it codes, by its kind and its size. */
static bool may_get_codes(const bv_conv_layer *l, const bv_float_layer *layer) {
    const bv_edge *x = layer->node->inputs[0];
    const bv_node *before = x->producer;
    if (bv_is_kind(before, "MaxPool") || bv_is_kind(before, "Concat"))
        before = before->inputs[0]->producer;
    if (!bv_is_kind(before, "PackedConv") && !bv_is_kind(before, "PackedDeformConv"))
        return false;
    const int64_t channels = bv_int_attribute(before, "in_channels", 0);
    const int64_t *strides, axes = bv_ints_attribute(before, "strides", &strides);
    const double elements = layer->input->elements;
    if (x->uses > 1 && elements < BV_FEWEST_ROUNDED_RESIDUALS)
        return false;
    if (channels > 1 && channels == bv_int_attribute(before, "group", 1))
        return l->reads_expansion ||
               elements * (double)(axes == 2 && strides[0] > 1 ? 4 : 1) >= FEWEST_DEPTHWISE_CODES;
    /* A stem is faster in float, unless it is deep. */
    return before->inputs[1]->constant && before->inputs[1]->constant->count >= 1 << 10;
}

static double rounding(const bv_conv_layer *l, const bv_float_layer *layer, layer_sizes s,
                       int variant) {
    const double floats = l->is_deformable         ? s.pixels * s.depth * (double)l->conv.groups
                          : l->reads_single_pixels ? s.pixels * s.depth
                                                   : s.inputs;
    const double moving = 2 * traffic(s.inputs) + (layer->reads_raw_input ? 0.7 * s.inputs : 0);
    if (variant & BV_STATIC_CONV)
        return may_get_codes(l, layer) ? 0 : moving + 0.07 * floats;
    return moving + 0.12 * floats +
           (l->reads_single_pixels ? 8 * s.pixels + 0.02 * s.outputs : 0.05 * floats + 1e4);
}

double bv_int8_conv_cost(const bv_conv_layer *l, const bv_float_layer *layer, int variant) {
    if (!layer->input || !layer->output)
        return 0;
    const layer_sizes s = sizes_of(l, layer);
    const bool gathers = !l->reads_single_pixels && !l->is_deformable && !is_depthwise(l);
    const double im2col = gathers ? 3 * s.pixels * (double)(l->conv.groups * l->conv.kernel[0]) : 0;
    const double cost = fmax(products(l, s, variant), 0.04 * s.weights) + sampling(l, s) + im2col +
                        rounding(l, layer, s, variant) + 0.08 * s.outputs;
    const bool gains =
        !is_depthwise(l) ||
        (!l->follows_expansion && s.inputs >= FEWEST_DEPTHWISE_CODES && may_get_codes(l, layer));
    return gains ? cost : cost + bv_float_conv_cost(l, layer) / 4;
}
