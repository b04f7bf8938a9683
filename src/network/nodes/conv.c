/* Conv, ConvTranspose and DeformConv, on one or two axes. Where the weights are constant,
 * passes/conv.c makes two kinds of each:
 *
 *     PackConv(W, scales[out_channels]?) gives the form that dense/conv_weights.h describes.
 *     PackedConv(x, packed, bias?, residual?) gives after(activation(conv(x) + bias) + residual).
 *
 * `tile` is the side of Winograd's output tiles, or 0. PackedDeformConv also takes the offsets and
 * the mask. `skips_zeros` promises finite weights, and expects many zeros in x. `skips_padding`
 * promises them too, and leaves out the taps in the padding. PackConvTranspose packs a pointwise
 * convolution to [groups][taps][channels]. */
#include "deform/packed_conv.h"
#include "dense/conv_transpose.h"
#include "dense/conv_weights.h"
#include "dense/depthwise.h"
#include "dense/planar_conv.h"
#include "dense/ungroup.h"
#include "dense/winograd.h"
#include "network/activation.h"
#include "network/convolution.h"
#include "network/nodes/elementwise.h"
#include "network/volumes.h"
#include "network/window.h"

typedef enum conv_variant { PLAIN, TRANSPOSED, DEFORMABLE } conv_variant;

static const int channels_last[] = {0, 2, 3, 1};

/* Its values are all images, though the node's may be sequences. */
typedef struct conv_layer {
    conv_variant variant;
    int ndim;
    bv_node_window window;
    bv_float_conv conv;
    bv_value x, packed, bias, residual, y;
    bv_value volume; /* which is read in place of x, if it is given */
    const bv_value *offsets, *mask;
} conv_layer;

static bevel_status check_weights(bevel_context *context, const conv_layer *l) {
    const bv_float_conv *c = &l->conv;
    if (c->groups < 1 || c->in_channels < 0 || c->out_channels < 0 ||
        c->in_channels % c->groups != 0 || c->out_channels % c->groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "group is %" PRId64 ", which does not divide %" PRId64
                       " input channels and %" PRId64 " output channels",
                       c->groups, c->in_channels, c->out_channels);
    if (bv_product(bv_product(bv_max(c->in_channels, 1), bv_max(c->out_channels, 1)),
                   bv_conv_taps(c)) > BV_MAX_BYTES / 16)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the weights are too large");
    if (c->tile && (l->variant != PLAIN || !bv_suits_winograd(c, c->tile)))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "tile is %" PRId64 ", which does not suit it",
                       c->tile);
    return BEVEL_OK;
}

/* The geometry that ONNX's weights and attributes give. */
static bevel_status read_weights(bv_planner *p, const bv_node *node, const bv_value *w,
                                 conv_layer *l) {
    bevel_context *context = bv_context_of(p);
    const int64_t *shape = w->view.shape, groups = bv_int_attribute(node, "group", 1);
    BV_TRY(bv_expect_type(p, w, BV_F32));
    *l = (conv_layer){(conv_variant)node->kind->variant, w->view.ndim};
    BV_TRY(bv_read_node_window(context, node, l->ndim - 2, shape + 2, &l->window));
    const int64_t grouped = bv_product(shape[1], groups);
    l->conv = (bv_float_conv){.groups = groups,
                              .in_channels = l->variant == TRANSPOSED ? shape[0] : grouped,
                              .out_channels = l->variant == TRANSPOSED ? grouped : shape[0],
                              .tile = bv_int_attribute(node, "tile", 0)};
    bv_set_conv_window(&l->conv, &l->window);
    return check_weights(context, l);
}

/* ---- Packing ---- */

static bv_conv_packing packing_of(const conv_layer *l) {
    const bv_float_conv *c = &l->conv;
    const int64_t columns = c->out_channels / c->groups, channels = c->in_channels / c->groups;
    if (l->variant == TRANSPOSED)
        return (bv_conv_packing){c->groups, columns * bv_conv_taps(c), channels, {1, 1}};
    if (l->variant == PLAIN && bv_is_depthwise(c))
        return (bv_conv_packing){1, c->out_channels, 1, {c->kernel[0], c->kernel[1]}};
    return (bv_conv_packing){c->groups, columns, channels, {c->kernel[0], c->kernel[1]}, c->tile};
}

static bevel_status run_pack(bevel_context *context, const void *plan, const bv_view *operands,
                             void *scratch) {
    bv_pack_conv(context, plan, &operands[0], (const float *)operands[1].data,
                 (float *)operands[2].data);
    return BEVEL_OK;
}

static bevel_status read_vector(bv_planner *p, const bv_value *x, int64_t count, bv_value *out) {
    *out = *x;
    if (!bv_is_given(x))
        return BEVEL_OK;
    BV_TRY(bv_expect_type(p, x, BV_F32));
    BV_TRY(bv_expect_shape(bv_context_of(p), &x->view, 1, &count, "[output channels]"));
    return bv_in_order(p, x, NULL, out);
}

/* To [groups][taps][output channels][input channels], with a scale for each tap. */
static bevel_status order_by_taps(bv_planner *p, const bv_float_conv *c, bv_value *w,
                                  bv_value *scales) {
    const int64_t groups = c->groups, columns = c->out_channels / groups, taps = bv_conv_taps(c);
    BV_TRY(bv_reshape(p, w, 4, (int64_t[]){groups, c->in_channels / groups, columns, taps}, w));
    *w = bv_permuted(w, (int[]){0, 3, 2, 1});
    if (!bv_is_given(scales))
        return BEVEL_OK;
    BV_TRY(bv_reshape(p, scales, 3, (int64_t[]){groups, 1, columns}, scales));
    BV_TRY(bv_broadcast(p, scales, 3, (int64_t[]){groups, taps, columns}, scales));
    return bv_in_order(p, scales, NULL, scales);
}

static bevel_status pack(bv_planner *p, const conv_layer *l, bv_value w, bv_value scales,
                         bv_value *packed) {
    const bv_conv_packing plan = packing_of(l);
    const int64_t depth = plan.channels * plan.kernel[0] * plan.kernel[1];
    int64_t shape[BV_PACKED_CONV_DIMS];
    BV_TRY(read_vector(p, &scales, l->conv.out_channels, &scales));
    if (l->variant == TRANSPOSED)
        BV_TRY(order_by_taps(p, &l->conv, &w, &scales));
    BV_TRY(bv_reshape(p, &w, 3, (int64_t[]){plan.groups, plan.columns, depth}, &w));
    bv_packed_conv_shape(&plan, shape);
    BV_TRY(bv_new_value(p, BV_F32, BV_PACKED_CONV_DIMS, shape, NULL, packed));
    return bv_emit(p, &(bv_step_spec){run_pack, BV_PLAN(plan), BV_OPERANDS(&w, &scales, packed)});
}

static bevel_status plan_pack(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    conv_layer l;
    BV_TRY(read_weights(p, node, &in[0], &l));
    return pack(p, &l, in[0], in[1], out);
}

/* ---- Steps ---- */

#define LAYER_OPERANDS(l) &(l)->x, &(l)->packed, &(l)->bias, &(l)->residual, &(l)->y

static bv_float_conv_operands pointers_of(const bv_view *operands) {
    return (bv_float_conv_operands){(const float *)operands[0].data,
                                    (const float *)operands[1].data,
                                    (const float *)operands[2].data,
                                    (const float *)operands[3].data, (float *)operands[4].data};
}

static bevel_status read_pixels(bv_planner *p, bv_value *image, int64_t *stride) {
    BV_TRY(bv_in_rows(p, image, channels_last, 1, image, stride));
    *stride /= (int64_t)sizeof(float);
    return BEVEL_OK;
}

/* Of a view of weights. As a node of its own, the copy is made while planning if they are known. */
static bevel_status make_dense(bv_planner *p, bv_value *w) {
    bv_value shape;
    BV_TRY(bv_known_value(p, BV_I64, 1, &(int64_t){1}, &w->view.count, &shape));
    BV_TRY(bv_apply(p, &(bv_application){"Reshape", BV_OPERANDS(w, &shape)}, w));
    return bv_in_order(p, w, NULL, w);
}

static bevel_status run_direct(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    bv_run_direct_conv(context, plan, &operands[0], pointers_of(operands), scratch);
    return BEVEL_OK;
}

static bevel_status emit_direct(bv_planner *p, conv_layer *l) {
    bv_direct_conv_plan plan;
    if (!bv_is_stem(&l->conv))
        BV_TRY(read_pixels(p, &l->x, &l->conv.x_pixel));
    bv_plan_direct_conv(bv_context_of(p), &l->conv, &plan);
    return bv_emit(p, &(bv_step_spec){run_direct, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(LAYER_OPERANDS(l))});
}

static bevel_status run_winograd(bevel_context *context, const void *plan, const bv_view *operands,
                                 void *scratch) {
    bv_run_float_winograd(context, plan, pointers_of(operands), scratch);
    return BEVEL_OK;
}

static bevel_status emit_winograd(bv_planner *p, conv_layer *l) {
    bv_float_winograd_plan plan;
    BV_TRY(read_pixels(p, &l->x, &l->conv.x_pixel));
    bv_plan_float_winograd(bv_context_of(p), &l->conv, &plan);
    return bv_emit(p, &(bv_step_spec){run_winograd, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(LAYER_OPERANDS(l))});
}

static bevel_status run_planar(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    bv_run_planar_conv(context, plan, &operands[0], pointers_of(operands), scratch);
    return BEVEL_OK;
}

static bevel_status emit_planar(bv_planner *p, conv_layer *l) {
    bv_planar_conv_plan plan;
    bv_plan_planar_conv(bv_context_of(p), &l->conv, &plan);
    return bv_emit(p, &(bv_step_spec){run_planar, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(LAYER_OPERANDS(l))});
}

static bevel_status run_depthwise(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    bv_run_float_depthwise(context, plan, pointers_of(operands));
    return BEVEL_OK;
}

/* A stem's few channels are read where they lie. */
static bevel_status emit_sliding(bv_planner *p, conv_layer *l) {
    bv_float_depthwise_plan plan;
    if (bv_is_given(&l->volume))
        l->x = l->volume;
    else if (l->conv.groups > 1)
        BV_TRY(read_pixels(p, &l->x, &l->conv.x_pixel));
    for (int d = 0; d < 4; d++)
        l->conv.x_strides[d] =
            l->x.view.strides[d + (d >= 2 && l->x.view.ndim == 5)] / (int64_t)sizeof(float);
    bv_plan_float_depthwise(bv_context_of(p), &l->conv, &plan);
    return bv_emit(p,
                   &(bv_step_spec){run_depthwise, BV_PLAN(plan), BV_OPERANDS(LAYER_OPERANDS(l))});
}

/* From a panel for each group, to panels that neighbouring groups fill. */
static bevel_status share_panels(bv_planner *p, conv_layer *l) {
    const bv_float_conv *c = &l->conv;
    const int64_t each = c->out_channels / c->groups;
    const int64_t shape[] = {c->out_channels / BV_PANEL, BV_PANEL / each, bv_conv_taps(c) * each,
                             BV_PANEL};
    bv_value *w = &l->packed;
    BV_TRY(bv_reshape(p, w, 4, shape, w));
    *w = bv_sliced(w, 3, 0, each, 1);
    *w = bv_permuted(w, (int[]){0, 2, 1, 3});
    return make_dense(p, w);
}

static bevel_status emit_narrow(bv_planner *p, conv_layer *l) {
    if (bv_shares_vectors(&l->conv))
        BV_TRY(share_panels(p, l));
    return emit_sliding(p, l);
}

static bevel_status run_ungroup(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    bv_run_ungrouping(context, plan, (const float *)operands[0].data, (float *)operands[1].data);
    return BEVEL_OK;
}

/* From [groups][1][taps][inputs][16] to those of the depthwise layer. */
static bevel_status ungroup_weights(bv_planner *p, conv_layer *l, const bv_ungrouping *plan) {
    const bv_float_conv *c = &l->conv, *after = &plan->depthwise;
    const int64_t shape[] = {c->groups, c->kernel[0], c->kernel[1], plan->inputs, BV_PANEL};
    bv_value *w = &l->packed;
    BV_TRY(bv_reshape(p, w, 5, shape, w));
    *w = bv_sliced(w, 4, 0, plan->outputs, 1);
    *w = bv_permuted(w, plan->axis == 0 ? (int[]){0, 4, 1, 3, 2} : (int[]){0, 4, 1, 2, 3});
    BV_TRY(make_dense(p, w));
    BV_TRY(
        bv_reshape(p, w, 4, (int64_t[]){after->groups, 1, after->kernel[0], after->kernel[1]}, w));
    return bv_apply(p,
                    &(bv_application){"PackConv", BV_OPERANDS(w),
                                      BV_ATTRIBUTES(BV_INT("group", after->groups))},
                    w);
}

static bevel_status emit_ungrouped(bv_planner *p, conv_layer *l) {
    bv_ungrouping plan;
    BV_TRY(read_pixels(p, &l->x, &l->conv.x_pixel));
    bv_plan_ungrouping(&l->conv, &plan);
    if (plan.inputs > 1)
        BV_TRY(ungroup_weights(p, l, &plan));
    const bv_float_conv *c = &plan.depthwise;
    const bv_value x = l->x;
    BV_TRY(bv_new_value(p, BV_F32, 4, (int64_t[]){c->images, c->groups, c->in[0], c->in[1]},
                        channels_last, &l->x));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_ungroup, BV_PLAN(plan), BV_OPERANDS(&x, &l->x)}));
    l->conv = *c;
    return emit_sliding(p, l);
}

/* ---- Transposed convolution ---- */

/* An output that is asked for by its size may be larger than all that the taps reach. */
static bevel_status size_transposed(bevel_context *context, const bv_node *node, conv_layer *l) {
    bv_node_window *w = &l->window;
    int64_t extra[2] = {0}, wanted[2] = {-1, -1}, *in = l->conv.in, *out = l->conv.out;
    BV_TRY(bv_read_pair(context, node, "output_padding", l->ndim - 2, 0, extra));
    BV_TRY(bv_read_pair(context, node, "output_shape", l->ndim - 2, 0, wanted));
    for (int d = 0; d < 2; d++) {
        if (in[d] > BV_LONGEST_SIDE)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the input has a side of more than 2^24");
        const int64_t whole =
            (in[d] - 1) * w->stride[d] + (w->kernel[d] - 1) * w->dilation[d] + 1 + extra[d];
        out[d] = whole - w->before[d] - w->after[d];
        if (wanted[d] >= 0 || w->auto_pad > BV_PAD_VALID) {
            out[d] = wanted[d] >= 0 ? wanted[d] : in[d] * w->stride[d];
            w->before[d] = (bv_max(whole - out[d], 0) + (w->auto_pad != BV_PAD_UPPER)) / 2;
        }
        if (out[d] < 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "pads are larger than the output");
    }
    return BEVEL_OK;
}

static bevel_status run_transposed(bevel_context *context, const void *plan,
                                   const bv_view *operands, void *scratch) {
    bv_sum_transposed_taps(context, plan, pointers_of(operands));
    return BEVEL_OK;
}

/* Replaces x by its products with every tap. */
static bevel_status multiply_taps(bv_planner *p, conv_layer *l) {
    const bv_float_conv *c = &l->conv;
    const int64_t shape[] = {c->images, c->out_channels * bv_conv_taps(c), c->in[0], c->in[1]};
    conv_layer taps = {.conv = {c->images,
                                c->groups,
                                c->in_channels,
                                shape[1],
                                {c->in[0], c->in[1]},
                                {c->in[0], c->in[1]},
                                {1, 1},
                                {1, 1},
                                {1, 1}},
                       .x = l->x,
                       .packed = l->packed};
    BV_TRY(bv_new_value(p, BV_F32, 4, shape, channels_last, &taps.y));
    BV_TRY(emit_direct(p, &taps));
    l->x = taps.y;
    l->packed = (bv_value){0};
    return BEVEL_OK;
}

/* From [channels][panels][1][1][16], whose columns are the taps, to [taps][channels]. */
static bevel_status order_depthwise_taps(bv_planner *p, conv_layer *l) {
    const int64_t channels = l->conv.groups;
    bv_value *w = &l->packed;
    BV_TRY(bv_reshape(p, w, 2, (int64_t[]){channels, w->view.count / channels}, w));
    *w = bv_sliced(w, 1, 0, bv_conv_taps(&l->conv), 1);
    *w = bv_last_axes_swapped(w);
    return make_dense(p, w);
}

static bevel_status emit_transposed(bv_planner *p, conv_layer *l) {
    bv_float_conv *c = &l->conv;
    if (bv_is_depthwise(c) && c->out_channels == c->groups) {
        BV_TRY(order_depthwise_taps(p, l));
        BV_TRY(read_pixels(p, &l->x, &c->x_pixel));
    } else {
        BV_TRY(multiply_taps(p, l));
    }
    return bv_emit(p, &(bv_step_spec){run_transposed, BV_PLAN(*c), BV_OPERANDS(LAYER_OPERANDS(l))});
}

/* ---- Deformable convolution ---- */

static bevel_status run_deformable(bevel_context *context, const void *plan,
                                   const bv_view *operands, void *scratch) {
    bv_run_packed_deform(context, plan, pointers_of(operands), bv_strided_field_of(&operands[5]),
                         bv_strided_field_of(&operands[6]), scratch);
    return BEVEL_OK;
}

static bevel_status emit_deformable(bv_planner *p, conv_layer *l, int64_t offset_groups) {
    bv_packed_deform_plan plan;
    BV_TRY(read_pixels(p, &l->x, &l->conv.x_pixel));
    bv_plan_packed_deform(bv_context_of(p), &l->conv, offset_groups, &plan);
    return bv_emit(p, &(bv_step_spec){run_deformable, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(LAYER_OPERANDS(l), l->offsets, l->mask)});
}

/* ---- Layers ---- */

static bevel_status read_input(bv_planner *p, const bv_node *node, const bv_value *x,
                               conv_layer *l) {
    bevel_context *context = bv_context_of(p);
    bv_float_conv *c = &l->conv;
    BV_TRY(bv_expect_type(p, x, BV_F32));
    BV_TRY(bv_expect_ndim(context, &x->view, l->ndim, l->ndim == 3 ? "[N, C, W]" : "[N, C, H, W]"));
    if (x->view.shape[1] != c->in_channels)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " channels, but the weights take %" PRId64,
                       x->view.name, x->view.shape[1], c->in_channels);
    l->x = bv_as_image(x);
    c->images = x->view.shape[0];
    memcpy(c->in, l->x.view.shape + 2, sizeof c->in);
    BV_TRY(l->variant == TRANSPOSED ? size_transposed(context, node, l)
                                    : bv_slide_window(context, &l->window, c->in, c->out));
    bv_set_conv_window(c, &l->window);
    return BEVEL_OK;
}

static bevel_status emit_layer(bv_planner *p, const bv_node *node, conv_layer *l) {
    const int64_t offset_groups = bv_int_attribute(node, "offset_group", 1);
    if (l->variant == DEFORMABLE)
        BV_TRY(bv_check_deformable(p, &l->conv, l->ndim, offset_groups, l->offsets, l->mask));
    if (l->y.view.count == 0)
        return BEVEL_OK;
    if (l->variant == TRANSPOSED)
        return emit_transposed(p, l);
    if (l->variant == DEFORMABLE && l->conv.in_channels > 0)
        return emit_deformable(p, l, offset_groups);
    if (l->conv.tile)
        return emit_winograd(p, l);
    if (bv_suits_ungrouping(&l->conv))
        return emit_ungrouped(p, l);
    if (bv_is_narrow(&l->conv))
        return emit_narrow(p, l);
    if (bv_suits_planar_conv(&l->conv))
        return emit_planar(p, l);
    return bv_is_depthwise(&l->conv) ? emit_sliding(p, l) : emit_direct(p, l);
}

static bevel_status add_and_activate(bv_planner *p, const bv_value *residual, bv_activation after,
                                     bv_value *y) {
    BV_TRY(bv_apply(p, &(bv_application){"Add", BV_OPERANDS(y, residual)}, y));
    return after.kind == BV_ACTIVATION_NONE ? BEVEL_OK : bv_apply_activation(p, after, y, y);
}

/* That saves a third of a residual network's arena, and fetching the lines of y. */
static bool may_overwrite_residual(const bv_planner *p, const conv_layer *l) {
    const bv_value *others[] = {&l->x, &l->packed, &l->bias, l->offsets, l->mask};
    for (int i = 0; i < BV_COUNT(others); i++)
        if (others[i] && others[i]->storage == l->residual.storage)
            return false;
    return l->variant != TRANSPOSED && bv_is_spent(p, &l->residual);
}

/* `l` has its weights' geometry, the packed weights and the activations. */
static bevel_status convolve(bv_planner *p, const bv_node *node, conv_layer *l, const bv_value *x,
                             const bv_value *bias, const bv_value *residual, bv_value *out) {
    bv_float_conv *c = &l->conv;
    BV_TRY(read_input(p, node, x, l));
    BV_TRY(read_vector(p, bias, c->out_channels, &l->bias));
    const int64_t shape[] = {c->images, c->out_channels, c->out[0], c->out[1]};
    BV_TRY(bv_new_value(p, BV_F32, 4, shape, channels_last, &l->y));
    *out = bv_from_image(&l->y, l->ndim);
    if (!bv_is_given(residual))
        return emit_layer(p, node, l);
    if (residual->view.type != BV_F32 || !bv_broadcasts_to(&residual->view, &out->view)) {
        const bv_activation after = c->after;
        c->after.kind = BV_ACTIVATION_NONE;
        BV_TRY(emit_layer(p, node, l));
        return add_and_activate(p, residual, after, out);
    }
    BV_TRY(bv_broadcast(p, residual, l->ndim, out->view.shape, &l->residual));
    l->residual = bv_as_image(&l->residual);
    BV_TRY(read_pixels(p, &l->residual, &c->residual_pixel));
    if (may_overwrite_residual(p, l)) {
        l->y.storage = l->residual.storage;
        *out = bv_from_image(&l->y, l->ndim);
    }
    return emit_layer(p, node, l);
}

/* Does the work of an UnfoldDepth, or else gives the frames only as a shape. */
static bevel_status read_volume(bv_planner *p, const bv_node *unfolding, conv_layer *l,
                                bv_value *x) {
    bv_float_conv *c = &l->conv;
    if (!bv_is_depthwise(c) || c->out_channels != c->groups || c->kernel[0] > BV_MOST_VOLUME_ROWS ||
        x->view.count == 0)
        return bv_apply(p,
                        &(bv_application){"UnfoldDepth", BV_OPERANDS(x), unfolding->attribute_count,
                                          unfolding->attributes},
                        x);
    BV_TRY(bv_read_slice_window(bv_context_of(p), unfolding, &x->view, &c->slices));
    BV_TRY(bv_in_order(p, x, (int[]){0, 2, 3, 4, 1}, &l->volume));
    const int64_t *s = l->volume.view.shape;
    c->slices.x_slice = l->volume.view.strides[2] / (int64_t)sizeof(float);
    *x = l->volume;
    const int64_t frames[] = {bv_product(s[0], c->slices.out), s[1],
                              bv_product(s[3], c->slices.kernel), s[4]};
    return bv_view_of_shape(bv_context_of(p), x->view.name, BV_F32, 4, frames, &x->view);
}

static bevel_status plan_conv(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    const bv_value none = {0};
    conv_layer l;
    if (in[1].view.ndim == 5 && node->kind->variant != DEFORMABLE)
        return bv_plan_volume_conv(p, node, in, out);
    BV_TRY(read_weights(p, node, &in[1], &l));
    if (l.variant == PLAIN)
        l.conv.tile = bv_choose_winograd_tile(&l.conv);
    BV_TRY(pack(p, &l, in[1], none, &l.packed));
    if (l.variant != DEFORMABLE)
        return convolve(p, node, &l, &in[0], &in[2], &none, out);
    l.offsets = &in[2];
    l.mask = &in[4];
    return convolve(p, node, &l, &in[0], &in[3], &none, out);
}

static bevel_status plan_packed(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    bevel_context *context = bv_context_of(p);
    const int64_t *kernel;
    const int axes = (int)bv_min(bv_ints_attribute(node, "kernel_shape", &kernel), BEVEL_MAX_DIMS);
    conv_layer l = {(conv_variant)node->kind->variant, axes + 2,
                    .conv = {.groups = bv_int_attribute(node, "group", 1),
                             .in_channels = bv_int_attribute(node, "in_channels", 0),
                             .out_channels = bv_int_attribute(node, "out_channels", 0),
                             .tile = bv_int_attribute(node, "tile", 0),
                             .skips_zeros = bv_int_attribute(node, "skips_zeros", 0),
                             .skips_padding = bv_int_attribute(node, "skips_padding", 0)}};
    BV_TRY(bv_read_node_window(context, node, axes, NULL, &l.window));
    bv_set_conv_window(&l.conv, &l.window);
    BV_TRY(check_weights(context, &l));
    BV_TRY(bv_read_activation(context, node, &l.conv.activation));
    BV_TRY(bv_read_named_activation(context, node, "after", &l.conv.after));

    const bv_conv_packing packing = packing_of(&l);
    int64_t shape[BV_PACKED_CONV_DIMS];
    bv_packed_conv_shape(&packing, shape);
    BV_TRY(bv_expect_type(p, &in[1], BV_F32));
    BV_TRY(bv_expect_shape(context, &in[1].view, BV_PACKED_CONV_DIMS, shape,
                           "[groups, panels, taps, channels, 16]"));
    BV_TRY(bv_in_order(p, &in[1], NULL, &l.packed));
    if (l.variant == DEFORMABLE) {
        l.offsets = &in[4];
        l.mask = &in[5];
    }
    const bv_node *unfolding = bv_deferred_unfolding(node);
    bv_value x = in[0];
    if (unfolding)
        BV_TRY(read_volume(p, unfolding, &l, &x));
    return convolve(p, node, &l, &x, &in[2], &in[3], out);
}

#define CONV BV_WINDOW_ATTRIBUTES " group:int"
#define TRANSPOSE CONV " output_padding:ints output_shape:ints"
#define DEFORM CONV " offset_group:int"
#define PACKED                                                                                     \
    " in_channels:int! out_channels:int! tile:int skips_zeros:int "                                \
    "skips_padding:int " BV_ACTIVATION_ATTRIBUTES " " BV_NAMED_ACTIVATION_ATTRIBUTES("after")

const bv_node_kind bv_conv_nodes[] = {
    {"Conv", plan_conv, 2, 3, 1, CONV, PLAIN},
    {"ConvTranspose", plan_conv, 2, 3, 1, TRANSPOSE, TRANSPOSED},
    {"DeformConv", plan_conv, 3, 5, 1, DEFORM, DEFORMABLE},
    {"PackConv", plan_pack, 1, 2, 1, "group:int tile:int", PLAIN},
    {"PackConvTranspose", plan_pack, 1, 2, 1, "group:int tile:int", TRANSPOSED},
    {"PackDeformConv", plan_pack, 1, 2, 1, "group:int tile:int", DEFORMABLE},
    {"PackedConv", plan_packed, 2, 4, 1, CONV PACKED, PLAIN},
    {"PackedConvTranspose", plan_packed, 2, 4, 1, TRANSPOSE PACKED, TRANSPOSED},
    {"PackedDeformConv", plan_packed, 2, 6, 1, DEFORM PACKED, DEFORMABLE},
    {0}};
