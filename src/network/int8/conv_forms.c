/* The int8 forms of PackedConv and PackedDeformConv, and what each costs. */
#include "network/int8/conv_forms.h"

#include <math.h>

#include "dense/winograd.h"
#include "gemm/small_codes.h"
#include "network/convolution.h"
#include "network/int8/conv.h"
#include "network/int8/conv_rounding.h"
#include "network/window.h"

/* With fewer in a run, the samples show too little of each channel's range. */
enum { FEWEST_STATIC_PIXELS = 100 };

/* Of static steps, for the sake of small codes. */
static const float most_coarsening = 2.5F;

/* For a layer that is not measured. A network is deep with so many convolutions. */
enum { FEWEST_SAFE_CHANNELS = 16, DEEP = 20, TYPICAL_PIXELS = 14 * 14 };

static bool has_layer(const bv_node *node) {
    return (bv_is_kind(node, "PackedConv") || bv_is_kind(node, "PackedDeformConv")) &&
           bv_is_float_constant(node->inputs[BV_CONV_PACKED]);
}

static bool is_dense_floats(const bv_edge *edge, int ndim, const int64_t *shape) {
    return bv_is_float_constant(edge) && edge->constant->ndim == ndim &&
           memcmp(edge->constant->shape, shape, ndim * sizeof *shape) == 0 &&
           bv_is_dense(edge->constant);
}

bool bv_read_conv_layer(bevel_context *context, const bv_node *node, bv_conv_layer *l) {
    const int64_t *kernel;
    bv_node_window w;
    *l = (bv_conv_layer){bv_is_kind(node, "PackedDeformConv"),
                         .axes = (int)bv_min(bv_ints_attribute(node, "kernel_shape", &kernel), 3),
                         {.groups = bv_int_attribute(node, "group", 1),
                          .in_channels = bv_int_attribute(node, "in_channels", 0),
                          .out_channels = bv_int_attribute(node, "out_channels", 0),
                          .tile = bv_int_attribute(node, "tile", 0),
                          .skips_zeros = bv_int_attribute(node, "skips_zeros", 0)}};
    bv_float_conv *c = &l->conv;
    if (bv_read_node_window(context, node, l->axes, NULL, &w) != BEVEL_OK ||
        bv_read_activation(context, node, &c->activation) != BEVEL_OK)
        return false;
    bv_set_conv_window(c, &w);
    if (c->groups < 1 || c->in_channels < 1 || c->out_channels < 1 ||
        c->out_channels > node->inputs[BV_CONV_PACKED]->constant->count ||
        c->in_channels % c->groups != 0 || c->out_channels % c->groups != 0 ||
        (c->tile && !bv_suits_winograd(c, c->tile)))
        return false;
    l->reads_single_pixels = c->groups == 1 && bv_conv_taps(c) == 1 &&
                             w.before[0] + w.before[1] + w.after[0] + w.after[1] == 0;
    l->has_wide_padding = bv_has_wide_padding(&w);
    l->follows_expansion = bv_follows_expansion(node, l);
    l->packing = (bv_conv_packing){!l->is_deformable && bv_is_depthwise(c) ? 1 : c->groups,
                                   0,
                                   c->in_channels / c->groups,
                                   {c->kernel[0], c->kernel[1]},
                                   c->tile};
    l->packing.columns = c->out_channels / l->packing.groups;
    int64_t shape[BV_PACKED_CONV_DIMS];
    bv_packed_conv_shape(&l->packing, shape);
    return is_dense_floats(node->inputs[BV_CONV_PACKED], BV_PACKED_CONV_DIMS, shape) &&
           (!bv_input_or_null(node, BV_CONV_BIAS) ||
            is_dense_floats(node->inputs[BV_CONV_BIAS], 1, &c->out_channels));
}

/* ---- Ladders ---- */

/* Whether its codes will lie near 0, as those after a ReLU or a swish do. */
static bool is_mostly_positive(const bv_channel_statistics *channels) {
    double below = 0, above = 0;
    for (int64_t c = 0; c < channels->count; c++) {
        below -= channels->low[c];
        above += channels->high[c];
    }
    return below <= above * .125;
}

/* A raw input may leave the samples' range, and costs little to measure. */
static bool suits(const bv_conv_layer *l, const bv_float_layer *layer, int variant) {
    const bv_channel_statistics *channels = layer->channels;
    if (!channels || channels->count != l->conv.in_channels)
        return variant == 0;
    if (variant & BV_STATIC_CONV &&
        (l->is_deformable || layer->reads_raw_input ||
         layer->input->elements < FEWEST_STATIC_PIXELS * channels->count))
        return false;
    if (variant & BV_CONV_POINTS)
        return bv_suits_int8_winograd(&l->conv);
    if (!(variant & BV_SMALL_CONV_CODES))
        return true;
    return l->packing.channels >= BV_BOUNDED_GROUP && is_mostly_positive(channels) &&
           (!(variant & BV_STATIC_CONV) ||
            bv_coarsening_for_small_codes(channels) <= most_coarsening);
}

static void add_form(const bv_conv_layer *l, const bv_float_layer *layer, bv_form form,
                     bv_ladder *ladder) {
    static const char *const names[][3] = {
        {"static", "static, small codes", "static, Winograd"},
        {"per pixel", "per pixel, small codes"},
        {"per sample", "per sample, small codes", "per sample, Winograd"}};
    const int rounding = form.variant & BV_STATIC_CONV                ? 0
                         : l->reads_single_pixels || l->is_deformable ? 1
                                                                      : 2;
    form.name = names[rounding][form.variant / BV_SMALL_CONV_CODES];
    form.cost = bv_int8_conv_cost(l, layer, form.variant);
    /* Each option costs accuracy, and so must save time. */
    for (int option = BV_STATIC_CONV; option <= BV_CONV_POINTS; option *= 2)
        if (form.variant & option &&
            form.cost > (option == BV_STATIC_CONV ? 0.98 : 0.93) *
                            bv_int8_conv_cost(l, layer, form.variant & ~option))
            return;
    int place = ladder->count++;
    for (; place > 0 && ladder->forms[place - 1].cost > form.cost; place--)
        ladder->forms[place] = ladder->forms[place - 1];
    ladder->forms[place] = form;
}

/* Counts up to `most` convolutions on one side of the node. */
static int count_layers(const bv_node *node, bool before, int most) {
    int count = 0;
    for (int step = 0; count < most && step < BV_PATTERN_REACH * 4; step++) {
        if (!(node = before ? node->previous : node->next))
            break;
        count += has_layer(node);
    }
    return count;
}

/* Why a layer should stay in float if nothing is measured, or NULL. */
static const char *reason_for_caution(const bv_conv_layer *l, const bv_float_layer *layer) {
    if (layer->reads_raw_input)
        return "its input is raw";
    if (l->packing.channels < FEWEST_SAFE_CHANNELS)
        return "its groups are narrow";
    const int before = count_layers(layer->node, true, DEEP),
              after = count_layers(layer->node, false, 3 * DEEP);
    if (before + after < DEEP) /* small weights are all that such a network can gain */
        return NULL;
    /* They see faint detail on a bright ground, and every later layer amplifies their noise. */
    if ((before + 1) * 10 <= before + 1 + after)
        return "it is among the first layers of a deep network";
    const bv_statistics input = {TYPICAL_PIXELS * (double)l->conv.in_channels};
    const bv_statistics output = {input.elements / (double)l->conv.in_channels *
                                  (double)l->conv.out_channels /
                                  (double)(l->conv.stride[0] * l->conv.stride[1])};
    const bv_float_layer typical = {layer->node, .input = &input, .output = &output};
    return bv_int8_conv_cost(l, &typical, 0) < bv_float_conv_cost(l, &typical)
               ? NULL
               : "int8 is no faster";
}

static bevel_status list_forms(bevel_context *context, const bv_float_layer *layer,
                               bv_ladder *ladder) {
    bv_conv_layer l, other;
    const bool is_valid = bv_read_conv_layer(context, layer->node, &l);
    const bv_node *before = layer->node->inputs[BV_CONV_X]->producer;
    l.reads_expansion =
        has_layer(before) && bv_read_conv_layer(context, before, &other) && other.follows_expansion;
    context->message[0] = '\0';
    if (!is_valid || !bv_is_finite_constant(layer->node->inputs[BV_CONV_PACKED])) {
        ladder->reason = "its weights are not valid, or not finite";
        return BEVEL_OK;
    }
    const bv_float_conv *c = &l.conv;
    const bool is_seen = layer->channels && layer->channels->count == c->in_channels;
    ladder->float_cost = bv_float_conv_cost(&l, layer);
    ladder->reason = reason_for_caution(&l, layer);
    for (int variant = 0; variant <= (BV_STATIC_CONV | BV_CONV_POINTS); variant++)
        if (suits(&l, layer, variant))
            add_form(&l, layer,
                     (bv_form){.variant = variant,
                               .is_calibrated = is_seen,
                               .is_safe = !ladder->reason && !variant},
                     ladder);
    return BEVEL_OK;
}

/* ---- Rewriting ---- */

static bevel_status choose_input_scales(const bv_rewriter *r, const bv_float_layer *layer,
                                        const bv_conv_filters *filters, int variant,
                                        bv_edge **inputs) {
    bv_edge **scales = &inputs[BV_INT8_CONV_CHANNEL_SCALES], *unused;
    if (variant & BV_STATIC_CONV)
        return bv_choose_channel_qparams(r, layer->channels, variant & BV_SMALL_CONV_CODES, scales,
                                         &inputs[BV_INT8_CONV_X_ZERO_POINT]);
    if (layer->reads_raw_input && layer->channels)
        return bv_choose_channel_qparams(r, layer->channels, false, scales, &unused);
    return bv_equalise_channels(r, filters, layer->channels, scales);
}

/* The codes lie with their channels last, as packing wants them. */
static bevel_status round_weights(const bv_rewriter *r, const bv_conv_layer *l,
                                  const bv_conv_filters *filters, const bv_edge *bias,
                                  const float *means, bv_edge **inputs) {
    const bv_float_conv *c = &l->conv;
    const bv_edge *channel_scales = inputs[BV_INT8_CONV_CHANNEL_SCALES];
    const int64_t *kernel = filters->are_points ? (int64_t[]){4, 4} : c->kernel;
    const int64_t shape[] = {c->out_channels, filters->channels, kernel[2 - l->axes], kernel[1]};
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_I8, l->axes + 2, shape,
                           &inputs[BV_INT8_CONV_WEIGHTS]));
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 1, shape,
                           &inputs[BV_INT8_CONV_SCALES]));
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 1, shape,
                           &inputs[BV_INT8_CONV_BIAS]));
    bv_view *codes = inputs[BV_INT8_CONV_WEIGHTS]->constant;
    codes->strides[1] = 1;
    codes->strides[2] = kernel[1] * filters->channels;
    codes->strides[l->axes + 1] = filters->channels;
    float *own_bias = (float *)inputs[BV_INT8_CONV_BIAS]->constant->data;
    for (int64_t n = 0; n < c->out_channels; n++)
        own_bias[n] = bias ? ((const float *)bias->constant->data)[n] : 0;
    bv_round_filters(r->context, filters,
                     channel_scales ? (const float *)channel_scales->constant->data : NULL, means,
                     (int8_t *)codes->data, (float *)inputs[BV_INT8_CONV_SCALES]->constant->data,
                     own_bias);
    return BEVEL_OK;
}

static bevel_status rewrite(const bv_rewriter *r, const bv_float_layer *layer, const bv_form *form,
                            bv_node *node) {
    bv_conv_layer l;
    bv_read_conv_layer(r->context, node, &l);
    const bv_float_conv *c = &l.conv;
    bv_conv_filters filters = {c->groups, c->out_channels, bv_conv_taps(c), l.packing.channels,
                               form->variant & BV_SMALL_CONV_CODES};
    BV_TRY(bv_scratch_take(r->context, filters.columns * filters.taps * filters.channels,
                           sizeof(float), &filters.weights));
    bv_unpack_conv(r->context, &l.packing,
                   (const float *)node->inputs[BV_CONV_PACKED]->constant->data, filters.weights);

    bv_float_layer facts = *layer;
    facts.channels = form->is_calibrated ? layer->channels : NULL;
    bv_edge *inputs[BV_INT8_DEFORM_CONV_INPUTS] = {
        node->inputs[BV_CONV_X], [BV_INT8_CONV_RESIDUAL] = bv_input_or_null(node, BV_CONV_RESIDUAL),
        [BV_INT8_CONV_OFFSETS] = bv_input_or_null(node, BV_CONV_OFFSETS),
        bv_input_or_null(node, BV_CONV_MASK)};
    BV_TRY(choose_input_scales(r, &facts, &filters, form->variant, inputs));
    if (form->variant & BV_CONV_POINTS)
        BV_TRY(bv_filters_to_points(r->context, &filters));
    /* A mask changes the samples' means. */
    const float *means = facts.channels && !l.is_deformable ? facts.channels->mean : NULL;
    BV_TRY(round_weights(r, &l, &filters, bv_input_or_null(node, BV_CONV_BIAS), means, inputs));

    static const char *const kept[] = {
        "auto_pad",     "dilations",  "kernel_shape",          "pads",  "strides",         "group",
        "offset_group", "activation", "activation_parameters", "after", "after_parameters"};
    bevel_attribute attributes[2 + BV_COUNT(kept)] = {
        BV_INT("small_codes", filters.takes_small_codes), BV_INT("points", 1)};
    bv_node_spec spec = {l.is_deformable ? "Int8DeformConv" : "Int8Conv",
                         NULL,
                         l.is_deformable ? BV_INT8_DEFORM_CONV_INPUTS : BV_INT8_CONV_INPUTS,
                         inputs,
                         1,
                         attributes};
    spec.attribute_count += filters.are_points;
    for (int i = 0; i < BV_COUNT(kept); i++)
        if (bv_find_attribute(node, kept[i]))
            attributes[spec.attribute_count++] = *bv_find_attribute(node, kept[i]);
    return bv_rewrite_node(r->context, r->network, node, &spec);
}

/* Winograd's points stand in for the taps well enough. The weights are [groups][panels][taps]
 * [channels][columns], or for a depthwise layer one group with one channel. */
static void weigh_channels(const bv_node *node, int64_t count, double *squares) {
    const bv_view *packed = node->inputs[BV_CONV_PACKED]->constant;
    if (packed->ndim != BV_PACKED_CONV_DIMS || !bv_is_dense(packed))
        return;
    const int64_t *shape = packed->shape, lanes = shape[4];
    const bool is_depthwise = shape[0] * shape[3] != count;
    const int64_t multiplier = bv_max(bv_int_attribute(node, "out_channels", 0) / count, 1);
    const float *w = (const float *)packed->data;
    for (int64_t row = 0; row * lanes < packed->count; row++, w += lanes) {
        const int64_t panel = row / shape[3] / shape[2];
        const int64_t channel = panel / shape[1] * shape[3] + row % shape[3];
        double sum = 0;
        for (int64_t n = 0; n < lanes; n++)
            if (!is_depthwise)
                sum += (double)w[n] * w[n];
            else if ((panel * lanes + n) / multiplier < count)
                squares[(panel * lanes + n) / multiplier] += (double)w[n] * w[n];
        if (!is_depthwise)
            squares[channel] += sum;
    }
}

const bv_layer_family bv_conv_family = {has_layer,     1, list_forms, rewrite, bv_hand_over_images,
                                        weigh_channels};
