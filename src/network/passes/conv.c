/* Turns convolutions with constant weights into their packed kinds, which take in a zero Pad before
 * them, and after them scales and shifts of the channels, an activation, a residual and another
 * activation. A node that is not valid stays as it is, for its plan to refuse. */
#include "dense/winograd.h"
#include "network/passes/layer.h"
#include "network/passes/passes.h"
#include "network/window.h"

enum { WIDE_PADDING = 3 }; /* with less, few tiles have a tap that lies wholly in it */

typedef struct conv_layer {
    bv_node *node;
    bool is_transposed, is_deformable;
    int axes;
    bv_node_window window;
    bv_float_conv conv; /* what the weights and the attributes say */
    bv_layer_tail tail;
    bv_edge *x, *packed, *residual;
} conv_layer;

/* Weights that several layers share are packed by the first. */
typedef struct packed_weights {
    const bv_edge *weights;
    const bv_node_kind *kind;
    int64_t groups, tile;
    bv_edge *packed;
} packed_weights;

static bv_edge *bias_of(const conv_layer *l) {
    return bv_input_or_null(l->node, l->is_deformable ? 3 : 2);
}

static bool read_layer(bevel_context *context, conv_layer *l) {
    const bv_edge *weights = l->node->inputs[1], *bias = bias_of(l);
    if (!bv_is_float_constant(weights) || weights->constant->count == 0)
        return false;
    const int64_t *shape = weights->constant->shape, groups = bv_int_attribute(l->node, "group", 1);
    l->axes = weights->constant->ndim - 2;
    if (bv_read_node_window(context, l->node, l->axes, shape + 2, &l->window) != BEVEL_OK ||
        groups < 1 || shape[0] % groups != 0)
        return false;
    l->conv = (bv_float_conv){.groups = groups,
                              .in_channels = l->is_transposed ? shape[0] : shape[1] * groups,
                              .out_channels = l->is_transposed ? shape[1] * groups : shape[0]};
    return !bias || (bv_is_float_constant(bias) && bias->constant->ndim == 1 &&
                     bias->constant->count == l->conv.out_channels);
}

static bool is_zero(const bv_edge *edge) {
    return bv_is_float_constant(edge) && edge->constant->count == 1 &&
           *(const float *)edge->constant->data == 0;
}

static void take_padding(conv_layer *l) {
    const bv_node *pad = l->x->producer;
    if (!bv_is_kind(pad, "Pad") || l->is_transposed || l->is_deformable ||
        l->window.auto_pad > BV_PAD_VALID || bv_input_or_null(pad, 3) ||
        strcmp(bv_text_attribute(pad, "mode", "constant"), "constant") != 0 ||
        (bv_input_or_null(pad, 2) && !is_zero(pad->inputs[2])))
        return;
    const bv_view *pads = pad->inputs[1]->constant;
    const int64_t ndim = l->axes + 2;
    if (!pads || pads->type != BV_I64 || pads->ndim != 1 || pads->count != 2 * ndim)
        return;
    bv_node_window wider = l->window;
    for (int64_t i = 0; i < pads->count; i++) {
        const int64_t amount = *(const int64_t *)(pads->data + i * pads->strides[0]);
        if (amount < 0 || amount > (i % ndim < 2 ? 0 : BV_LONGEST_SIDE))
            return;
        if (amount > 0)
            (i < ndim ? wider.before : wider.after)[i % ndim - l->axes] += amount;
    }
    l->window = wider;
    l->window.auto_pad = BV_PAD_NOTSET;
    l->x = pad->inputs[0];
}

static void take_residual(conv_layer *l) {
    bv_node *sum = bv_only_user(l->tail.last);
    if (!bv_is_kind(sum, "Add"))
        return;
    l->residual = bv_other_input(&l->tail, sum);
    l->tail.last = sum;
    bv_take_activation(&l->tail, &l->conv.after);
}

static bevel_status new_vector(const bv_rewriter *r, const float *values, int64_t count,
                               bv_edge **edge) {
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 1, &count, edge));
    memcpy((*edge)->constant->data, values, count * sizeof(float));
    return BEVEL_OK;
}

static bevel_status pack(const bv_rewriter *r, conv_layer *l) {
    bv_edge *scales = NULL;
    if (l->tail.has_scales)
        BV_TRY(new_vector(r, l->tail.scales, l->tail.channels, &scales));
    const char *kind = l->is_transposed   ? "PackConvTranspose"
                       : l->is_deformable ? "PackDeformConv"
                                          : "PackConv";
    return bv_evaluate(r,
                       &(bv_node_spec){kind, BV_INPUTS(l->node->inputs[1], scales),
                                       BV_ATTRIBUTES(BV_INT("group", l->conv.groups),
                                                     BV_INT("tile", l->conv.tile))},
                       &l->packed);
}

static bevel_status write_layer(const bv_rewriter *r, const conv_layer *l) {
    const bv_node *node = l->node;
    const bv_node_window *w = &l->window;
    const int skipped = 2 - l->axes;
    const int64_t pads[] = {w->before[skipped], skipped ? w->after[1] : w->before[1], w->after[0],
                            w->after[1]};
    const bevel_attribute fused[] = {
        {"kernel_shape", BEVEL_ATTRIBUTE_INTS, l->axes, w->kernel + skipped},
        {"pads", BEVEL_ATTRIBUTE_INTS, (int64_t)2 * l->axes, pads},
        BV_TEXT("auto_pad", bv_auto_pad_names[w->auto_pad]),
        BV_INT("in_channels", l->conv.in_channels),
        BV_INT("out_channels", l->conv.out_channels),
        BV_INT("tile", l->conv.tile),
        BV_INT("skips_zeros", l->conv.skips_zeros),
        BV_INT("skips_padding", l->conv.skips_padding),
        BV_ACTIVATION(l->tail.activation),
        BV_NAMED_ACTIVATION("after", l->conv.after)};
    static const char *const kept[] = {"group",        "strides",        "dilations",
                                       "offset_group", "output_padding", "output_shape"};
    bevel_attribute attributes[BV_COUNT(fused) + BV_COUNT(kept)];
    int count = BV_COUNT(fused);
    memcpy(attributes, fused, sizeof fused);
    for (int i = 0; i < BV_COUNT(kept); i++)
        if (bv_find_attribute(node, kept[i]))
            attributes[count++] = *bv_find_attribute(node, kept[i]);

    bv_edge *inputs[] = {
        l->x, l->packed, NULL, l->residual, bv_input_or_null(node, 2), bv_input_or_null(node, 4)};
    BV_TRY(new_vector(r, l->tail.bias, l->tail.channels, &inputs[2]));
    const char *kind = l->is_transposed   ? "PackedConvTranspose"
                       : l->is_deformable ? "PackedDeformConv"
                                          : "PackedConv";
    return bv_rewrite_node(r->context, r->network, l->tail.last,
                           &(bv_node_spec){kind, *node->name ? node->name : NULL,
                                           l->is_deformable ? 6 : 4, inputs, count, attributes});
}

static void choose_skipping(const bv_rewriter *r, conv_layer *l) {
    const bool is_rectified = bv_is_rectified(r->context, l->x);
    const bool is_padded = bv_max(l->window.before[0], l->window.before[1]) >= WIDE_PADDING;
    if (l->conv.tile || l->is_deformable || l->is_transposed || !(is_rectified || is_padded) ||
        !bv_is_finite_constant(l->packed))
        return;
    l->conv.skips_zeros = is_rectified;
    l->conv.skips_padding = is_padded;
}

static bevel_status fuse_layer(const bv_rewriter *r, conv_layer *l, packed_weights *remembered) {
    bv_node *node = l->node;
    const bv_edge *weights = node->inputs[1];
    packed_weights *known = &remembered[weights->id % BV_REMEMBERED_WEIGHTS];
    const bool is_shared = weights->uses > 1 || known->weights == weights;
    l->tail = (bv_layer_tail){node, l->conv.out_channels, l->axes, l->axes + 2};
    BV_TRY(bv_begin_tail(r->context, &l->tail, 1, bias_of(l), 1));
    take_padding(l);
    bv_set_conv_window(&l->conv, &l->window);
    if (!l->is_transposed && !l->is_deformable)
        l->conv.tile = bv_choose_winograd_tile(&l->conv);
    bv_extend_tail(&l->tail, !is_shared);
    take_residual(l);

    if (known->weights == weights && known->kind == node->kind && known->groups == l->conv.groups &&
        known->tile == l->conv.tile)
        l->packed = known->packed;
    else
        BV_TRY(pack(r, l));
    if (!l->packed)
        return BEVEL_OK;
    if (is_shared)
        *known = (packed_weights){weights, node->kind, l->conv.groups, l->conv.tile, l->packed};
    choose_skipping(r, l);
    BV_TRY(write_layer(r, l));
    /* This frees the weights at once, which keeps the peak of memory low. */
    for (int i = 0; l->tail.last != node && i < node->input_count; i++)
        bv_redirect(r->network, &node->inputs[i], NULL);
    return BEVEL_OK;
}

bevel_status bv_fuse_convolutions(bevel_context *context, bevel_network *network, bv_graph *graph) {
    const bv_rewriter r = {context, network, graph};
    packed_weights remembered[BV_REMEMBERED_WEIGHTS] = {0};
    for (bv_node *node = graph->first; node; node = node->next) {
        conv_layer l = {node, bv_is_kind(node, "ConvTranspose"), bv_is_kind(node, "DeformConv")};
        if (!(l.is_transposed || l.is_deformable || bv_is_kind(node, "Conv")) ||
            !read_layer(context, &l))
            continue;
        const int64_t mark = bv_scratch_mark(context);
        l.x = node->inputs[0];
        BV_TRY(fuse_layer(&r, &l, remembered));
        bv_scratch_rewind(context, mark);
    }
    return BEVEL_OK;
}
