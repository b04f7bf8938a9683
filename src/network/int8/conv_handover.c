/* Joins int8 convolutions. A squeeze-and-excite gate moves into the layer that rounds its product.
 * A layer whose result is only rounded statically, or added as a residual, gives codes instead,
 * which may pass through MaxPool and Concat on their way. */
#include <math.h>

#include "network/int8/conv.h"
#include "network/int8/conv_forms.h"
#include "network/int8/conv_rounding.h"

enum { MOST_GATE_NODES = 8 };

/* What is known of an edge. */
typedef struct image {
    int64_t channels;  /* 0 unless its producer can give codes */
    int64_t code_uses; /* that can take codes */
    bv_edge *scales, *zero_points;
    bv_edge *marks; /* once it is codes */
} image;

typedef struct handover {
    const bv_rewriter *r;
    const bv_observations *seen;
    image *images;      /* by id */
    int64_t edge_count; /* that have one. Rewriting makes more */
} handover;

static image *image_of(const handover *h, const bv_edge *edge) { return &h->images[edge->id]; }

static float *floats_of(const bv_edge *edge) { return (float *)edge->constant->data; }
static uint8_t *codes_of(const bv_edge *edge) { return (uint8_t *)edge->constant->data; }

static bool is_vector(const bv_edge *edge, bv_type type, int64_t count) {
    const bv_view *v = edge ? edge->constant : NULL;
    return v && v->type == type && v->ndim == 1 && v->count == count && bv_is_dense(v);
}

bool bv_is_converted_conv(const bv_node *node) {
    if (!(bv_is_kind(node, "Int8Conv") || bv_is_kind(node, "Int8DeformConv") ||
          bv_is_kind(node, "Int8Expansion")) ||
        node->input_count < BV_INT8_CONV_INPUTS || node->output_count > 1)
        return false;
    for (int i = BV_INT8_CONV_ZERO_POINTS; i < BV_INT8_CONV_INPUTS; i++)
        if (node->inputs[i] && i != BV_INT8_CONV_X_ZERO_POINT && i != BV_INT8_CONV_RESIDUAL &&
            i != BV_INT8_CONV_CHANNEL_SCALES && i != BV_INT8_CONV_GATE)
            return false;
    const bv_view *w = node->inputs[BV_INT8_CONV_WEIGHTS]->constant;
    return w && w->ndim > 2 && is_vector(node->inputs[BV_INT8_CONV_SCALES], BV_F32, w->shape[0]) &&
           is_vector(node->inputs[BV_INT8_CONV_BIAS], BV_F32, w->shape[0]);
}

/* ---- Gates ---- */

static bool is_gate_of(const bv_edge *gate, const bv_edge *x) {
    const bv_node *node = gate->producer;
    for (int step = 0; node && node->input_count > 0 && step < MOST_GATE_NODES; step++) {
        if (bv_is_kind(node, "GlobalAveragePool") || bv_is_kind(node, "ReduceMean"))
            return node->inputs[0] == x;
        node = node->inputs[0] ? node->inputs[0]->producer : NULL;
    }
    return false;
}

static void take_gate(const bv_rewriter *r, bv_node *node) {
    bv_edge **inputs = node->inputs;
    const bv_node *product = inputs[BV_INT8_CONV_X]->producer;
    if (!bv_is_kind(node, "Int8Conv") || !inputs[BV_INT8_CONV_CHANNEL_SCALES] ||
        inputs[BV_INT8_CONV_GATE] || !bv_is_kind(product, "Mul") ||
        inputs[BV_INT8_CONV_X]->uses > 1)
        return;
    const int side = is_gate_of(product->inputs[1], product->inputs[0]);
    if (!is_gate_of(product->inputs[side], product->inputs[!side]))
        return;
    bv_redirect(r->network, &inputs[BV_INT8_CONV_GATE], product->inputs[side]);
    bv_redirect(r->network, &inputs[BV_INT8_CONV_X], product->inputs[!side]);
}

/* ---- Which edges can be codes ---- */

static bool passes_codes(const bv_node *node) {
    return (bv_is_kind(node, "MaxPool") && node->output_count == 1) ||
           (bv_is_kind(node, "Concat") && bv_int_attribute(node, "axis", 0) == 1);
}

/* A residual may have more pixels than the convolution gives, as where that makes a bias for each
 * sample. Only floats can broadcast so. */
static bool may_be_widened(const handover *h, const bv_node *node) {
    if (!node->inputs[BV_INT8_CONV_RESIDUAL])
        return false;
    const bv_statistics *x = bv_statistics_of(h->seen, node->inputs[BV_INT8_CONV_X]);
    const bv_statistics *y = bv_statistics_of(h->seen, node->outputs[0]);
    const int64_t *shape = node->inputs[BV_INT8_CONV_WEIGHTS]->constant->shape, *strides;
    double outputs_per_input =
        (double)shape[0] / (double)shape[1] / (double)bv_int_attribute(node, "group", 1);
    for (int64_t d = bv_ints_attribute(node, "strides", &strides); d > 0; d--)
        outputs_per_input /= (double)strides[d - 1];
    return !x || !y || !(y->elements < 1.5 * x->elements * outputs_per_input);
}

static int64_t channels_given(const handover *h, const bv_node *node) {
    if (bv_is_converted_conv(node))
        return may_be_widened(h, node) ? 0 : node->inputs[BV_INT8_CONV_SCALES]->constant->count;
    int64_t channels = 0;
    for (int i = 0; i < node->input_count && passes_codes(node); i++) {
        if (node->inputs[i]->uses > 1 || image_of(h, node->inputs[i])->channels == 0)
            return 0;
        channels += image_of(h, node->inputs[i])->channels;
    }
    return channels;
}

static bool are_equal(const bv_edge *a, const bv_edge *b) {
    return memcmp(a->constant->data, b->constant->data,
                  a->constant->count * bv_type_size(a->constant->type)) == 0;
}

static void ask_for_codes(const handover *h, const bv_node *node) {
    image *x = image_of(h, node->inputs[BV_INT8_CONV_X]);
    bv_edge *scales = node->inputs[BV_INT8_CONV_CHANNEL_SCALES];
    bv_edge *zero_points = node->inputs[BV_INT8_CONV_X_ZERO_POINT];
    if (node->inputs[BV_INT8_CONV_GATE] || !is_vector(scales, BV_F32, x->channels) ||
        !is_vector(zero_points, BV_U8, x->channels))
        return;
    if (x->scales && !(are_equal(x->scales, scales) && are_equal(x->zero_points, zero_points)))
        return;
    *x = (image){x->channels, x->code_uses + 1, scales, zero_points};
}

static void allow_codes_as_residual(const handover *h, const bv_node *node) {
    const bv_edge *residual = node->inputs[BV_INT8_CONV_RESIDUAL];
    const bv_statistics *own = bv_statistics_of(h->seen, residual);
    const bv_statistics *sum = bv_statistics_of(h->seen, node->outputs[0]);
    if (own && sum && own->elements >= BV_FEWEST_ROUNDED_RESIDUALS &&
        own->elements == sum->elements &&
        image_of(h, residual)->channels == image_of(h, node->outputs[0])->channels)
        image_of(h, residual)->code_uses++;
}

static bevel_status copy_part(const bv_rewriter *r, const bv_edge *whole, int64_t first,
                              int64_t count, bv_edge **part) {
    const bv_view *v = whole->constant;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, v->type, 1, &count, part));
    memcpy((*part)->constant->data, v->data + first * bv_type_size(v->type),
           count * bv_type_size(v->type));
    return BEVEL_OK;
}

/* Once all its users have spoken, this leaves the node's result with qparams only if it is to be
 * codes. */
static bevel_status settle(const handover *h, const bv_node *node) {
    const bv_edge *edge = node->outputs[0];
    image *y = image_of(h, edge);
    const bv_channel_statistics *channels = bv_channel_statistics_of(h->seen, edge);
    if (y->code_uses < edge->uses)
        y->scales = NULL;
    else if (!y->scales && channels && channels->count == y->channels)
        BV_TRY(bv_choose_channel_qparams(h->r, channels, false, &y->scales, &y->zero_points));
    for (int64_t i = 0, first = 0; y->scales && passes_codes(node) && i < node->input_count; i++) {
        image *x = image_of(h, node->inputs[i]);
        BV_TRY(copy_part(h->r, y->scales, first, x->channels, &x->scales));
        BV_TRY(copy_part(h->r, y->zero_points, first, x->channels, &x->zero_points));
        x->code_uses = 1;
        first += x->channels;
    }
    return BEVEL_OK;
}

/* ---- Rewriting ---- */

static void set_input(const handover *h, bv_node *node, int index, bv_edge *edge) {
    bv_redirect(h->r->network, &node->inputs[index], edge);
}

static bevel_status new_floats(const bv_rewriter *r, int64_t count, bv_edge **edge) {
    return bv_new_constant(r->context, r->network, NULL, BV_F32, 1, &count, edge);
}

/* Whether saturating the codes does all that the activation would. */
static bool is_idle(bv_activation a, const image *y) {
    for (int64_t n = 0; n < y->channels && a.kind == BV_ACTIVATION_CLAMP; n++) {
        const float scale = floats_of(y->scales)[n], zero_point = codes_of(y->zero_points)[n];
        if (!(a.alpha / scale + zero_point < 0.5F && a.beta / scale + zero_point > 254.5F))
            return false;
    }
    return a.kind == BV_ACTIVATION_NONE || a.kind == BV_ACTIVATION_CLAMP;
}

/* Where all that follows the sum is linear, the channels' qparams can join the weights' scales and
 * the bias. The plainer epilogue that is left can join the microkernel. */
static bool can_fold_qparams(const handover *h, const bv_node *node) {
    const bv_edge *residual = node->inputs[BV_INT8_CONV_RESIDUAL];
    bv_activation first, after;
    if (bv_is_kind(node, "Int8Expansion") ||
        bv_read_activation(h->r->context, node, &first) != BEVEL_OK ||
        bv_read_named_activation(h->r->context, node, "after", &after) != BEVEL_OK)
        return false;
    if (!residual)
        return !after.kind && is_idle(first, image_of(h, node->outputs[0]));
    return image_of(h, residual)->marks && !first.kind &&
           is_idle(after, image_of(h, node->outputs[0]));
}

static void keep_only_relu(bv_node *node, const char *name) {
    const bevel_attribute *parameters = bv_find_attribute(node, name);
    if (parameters && parameters->count == 2)
        memcpy((void *)parameters->values, (float[]){0, INFINITY}, 2 * sizeof(float));
}

static bevel_status fold_qparams(const handover *h, bv_node *node, const image *y) {
    const bv_edge *edge = node->inputs[BV_INT8_CONV_RESIDUAL];
    const image *residual = edge ? image_of(h, edge) : NULL;
    bv_edge *scales, *bias, *residual_scales = NULL, *one;
    BV_TRY(new_floats(h->r, y->channels, &scales));
    BV_TRY(new_floats(h->r, y->channels, &bias));
    BV_TRY(new_floats(h->r, 1, &one));
    if (residual)
        BV_TRY(new_floats(h->r, y->channels, &residual_scales));
    *floats_of(one) = 1;
    for (int64_t n = 0; n < y->channels; n++) {
        const float step = floats_of(y->scales)[n];
        floats_of(scales)[n] = floats_of(node->inputs[BV_INT8_CONV_SCALES])[n] / step;
        floats_of(bias)[n] = floats_of(node->inputs[BV_INT8_CONV_BIAS])[n] / step +
                             (float)codes_of(y->zero_points)[n];
        if (!residual)
            continue;
        floats_of(residual_scales)[n] = floats_of(residual->scales)[n] / step;
        floats_of(bias)[n] -=
            floats_of(residual_scales)[n] * (float)codes_of(residual->zero_points)[n];
    }
    set_input(h, node, BV_INT8_CONV_SCALES, scales);
    set_input(h, node, BV_INT8_CONV_BIAS, bias);
    set_input(h, node, BV_INT8_CONV_OUT_SCALE, one);
    set_input(h, node, BV_INT8_CONV_RESIDUAL_SCALE, residual_scales);
    set_input(h, node, BV_INT8_CONV_RESIDUAL_ZERO_POINT, NULL);
    keep_only_relu(node, residual ? "after_parameters" : "activation_parameters");
    return BEVEL_OK;
}

bevel_status bv_add_node_output(const bv_rewriter *r, bv_node *node, bv_edge **output) {
    bv_edge **outputs;
    BV_TRY(bv_network_take(r->context, r->network, node->output_count + 1, sizeof(bv_edge *),
                           &outputs));
    BV_TRY(bv_new_edge(r->context, r->network, NULL, output));
    memcpy(outputs, node->outputs, node->output_count * sizeof(bv_edge *));
    outputs[node->output_count++] = *output;
    (*output)->producer = node;
    node->outputs = outputs;
    return BEVEL_OK;
}

static bevel_status rewrite_layer(const handover *h, bv_node *node) {
    const bv_edge *edge = node->inputs[BV_INT8_CONV_RESIDUAL];
    const image *x = image_of(h, node->inputs[BV_INT8_CONV_X]);
    const image *residual = edge ? image_of(h, edge) : NULL;
    image *y = image_of(h, node->outputs[0]);
    if (x->marks) {
        set_input(h, node, BV_INT8_CONV_X_MARKS, x->marks);
        set_input(h, node, BV_INT8_CONV_CHANNEL_SCALES, NULL);
    }
    if (residual && residual->marks) {
        set_input(h, node, BV_INT8_CONV_RESIDUAL_MARKS, residual->marks);
        set_input(h, node, BV_INT8_CONV_RESIDUAL_SCALE, residual->scales);
        set_input(h, node, BV_INT8_CONV_RESIDUAL_ZERO_POINT, residual->zero_points);
    }
    if (!y->scales)
        return BEVEL_OK;
    if (can_fold_qparams(h, node)) {
        BV_TRY(fold_qparams(h, node, y));
    } else {
        set_input(h, node, BV_INT8_CONV_OUT_SCALE, y->scales);
        set_input(h, node, BV_INT8_CONV_OUT_ZERO_POINT, y->zero_points);
    }
    return bv_add_node_output(h->r, node, &y->marks);
}

static bevel_status pass_marks(const handover *h, bv_node *node) {
    bv_edge *marks = image_of(h, node->inputs[0])->marks;
    for (int i = 1; i < node->input_count; i++) {
        bv_node *either;
        BV_TRY(bv_insert_node(
            h->r->context, h->r->network, h->r->graph, node,
            &(bv_node_spec){"Or", BV_INPUTS(marks, image_of(h, node->inputs[i])->marks)}, &either));
        marks = either->outputs[0];
    }
    image_of(h, node->outputs[0])->marks = marks;
    return BEVEL_OK;
}

/* Constants are freed with their last use, and these are needed until the end. */
static void hold_qparams(const handover *h, int change) {
    for (const bv_node *node = h->r->graph->first; node; node = node->next) {
        if (node->outputs[0]->id >= h->edge_count)
            continue;
        const image *y = image_of(h, node->outputs[0]);
        for (int k = 0; k < 2 && y->scales; k++) {
            bv_edge *edge = k ? y->scales : y->zero_points;
            edge->uses += change;
            bv_release_if_unused(h->r->network, edge);
        }
    }
}

/* Only the edges of this graph are cleared, or many subgraphs would take quadratic time. */
static bevel_status take_images(handover *h) {
    const bv_rewriter *r = h->r;
    h->edge_count = r->network->edge_count;
    BV_TRY(bv_scratch_take(r->context, h->edge_count, sizeof *h->images, &h->images));
    for (const bv_node *node = r->graph->first; node; node = node->next) {
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i])
                *image_of(h, node->inputs[i]) = (image){0};
        *image_of(h, node->outputs[0]) = (image){0};
    }
    return BEVEL_OK;
}

bevel_status bv_hand_over_images(const bv_rewriter *r, const bv_observations *seen) {
    handover h = {r, seen};
    for (bv_node *node = r->graph->first; node; node = node->next)
        if (bv_is_converted_conv(node))
            take_gate(r, node);
    BV_TRY(bv_join_expansions(r));
    if (!seen)
        return bv_pool_row_means(r);
    BV_TRY(take_images(&h));
    for (const bv_node *node = r->graph->first; node; node = node->next)
        image_of(&h, node->outputs[0])->channels = channels_given(&h, node);
    for (const bv_node *node = r->graph->last; node; node = node->previous) {
        if (image_of(&h, node->outputs[0])->channels == 0)
            continue;
        BV_TRY(settle(&h, node));
        if (bv_is_converted_conv(node) && image_of(&h, node->inputs[BV_INT8_CONV_X])->channels > 0)
            ask_for_codes(&h, node);
        if (bv_is_converted_conv(node) && node->inputs[BV_INT8_CONV_RESIDUAL])
            allow_codes_as_residual(&h, node);
    }
    hold_qparams(&h, 1);
    for (bv_node *node = r->graph->first; node; node = node->next)
        if (bv_is_converted_conv(node))
            BV_TRY(rewrite_layer(&h, node));
        else if (image_of(&h, node->outputs[0])->scales)
            BV_TRY(pass_marks(&h, node));
    hold_qparams(&h, -1);
    return bv_pool_row_means(r);
}
