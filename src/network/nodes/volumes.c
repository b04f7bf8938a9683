/* The kinds that network/volumes.h describes. */
#include "network/volumes.h"

#include "network/nodes/indexing.h"
#include "network/window.h"

/* ---- UnfoldDepth ---- */

typedef struct depth_window {
    int64_t kernel, stride, dilation, before, after, groups;
    bool is_transposed;
    int64_t in, out; /* depths */
} depth_window;

static bevel_status read_window(bevel_context *context, const bv_node *node, const bv_view *x,
                                depth_window *w) {
    int mode;
    BV_TRY(bv_choice_attribute(context, node, "auto_pad", bv_auto_pad_names, &mode));
    *w = (depth_window){
        bv_int_attribute(node, "kernel", 0),          bv_int_attribute(node, "stride", 1),
        bv_int_attribute(node, "dilation", 1),        bv_int_attribute(node, "pad_before", 0),
        bv_int_attribute(node, "pad_after", 0),       bv_int_attribute(node, "group", 1),
        bv_int_attribute(node, "transposed", 0) != 0, x->shape[2]};
    const int64_t least = bv_min(bv_min(w->kernel, w->stride), w->dilation);
    const int64_t most = bv_max(bv_max(bv_max(w->kernel, w->stride), bv_max(w->dilation, w->in)),
                                bv_max(w->before, w->after));
    if (least < 1 || most > BV_LONGEST_SIDE || w->before < 0 ||
        w->after < (w->is_transposed ? -BV_LONGEST_SIDE : 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "along the depth, a size, stride, dilation or pad is out of range");
    if (w->groups < 1 || x->shape[1] % w->groups != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "group is %" PRId64 ", which does not divide %" PRId64 " channels",
                       w->groups, x->shape[1]);
    const int64_t reach = (w->kernel - 1) * w->dilation + 1;
    const int64_t whole = (w->in - 1) * w->stride + reach;
    const int64_t slack = w->in + w->before + w->after - reach;
    if (mode <= BV_PAD_VALID) {
        w->out = w->is_transposed ? whole - w->before - w->after
                 : slack < 0      ? -1
                                  : slack / w->stride + 1;
    } else {
        w->out = w->is_transposed ? w->in * w->stride : bv_ceil_div(w->in, w->stride);
        const int64_t total =
            w->is_transposed ? whole - w->out : (w->out - 1) * w->stride + reach - w->in;
        w->before = (bv_max(total, 0) + (mode == BV_PAD_LOWER)) / 2;
    }
    if (w->out < 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a window of %" PRId64 " and its pads do not fit a depth of %" PRId64, reach,
                       w->in);
    return BEVEL_OK;
}

/* Both have the depth as axis 1. Slices of `to` that the tap does not reach become zeros. */
static bevel_status copy_tap(bv_planner *p, const depth_window *w, int64_t tap, const bv_value *x,
                             const bv_value *to) {
    /* Place i of the sparser side meets place i * stride + shift of the denser. */
    const int64_t shift = tap * w->dilation - w->before;
    const int64_t sparse = w->is_transposed ? w->in : w->out, dense = w->in + w->out - sparse;
    const int64_t first = bv_min(bv_ceil_div(bv_max(-shift, 0), w->stride), sparse);
    const int64_t end = bv_clamp(bv_ceil_div(bv_max(dense - shift, 0), w->stride), first, sparse);
    bv_value zero;
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){0}, &zero));
    const bv_value blanks[] = {bv_sliced(to, 1, 0, w->is_transposed ? w->out : first, 1),
                               bv_sliced(to, 1, end, w->is_transposed ? 0 : w->out - end, 1)};
    for (const bv_value *blank = blanks; blank < blanks + 2; blank++) {
        bv_value zeros;
        BV_TRY(bv_broadcast(p, &zero, blank->view.ndim, blank->view.shape, &zeros));
        BV_TRY(bv_copy_into(p, &zeros, blank));
    }
    const bv_value run = bv_sliced(w->is_transposed ? x : to, 1, first, end - first, 1);
    const bv_value spread =
        bv_sliced(w->is_transposed ? to : x, 1, first * w->stride + shift, end - first, w->stride);
    return w->is_transposed ? bv_copy_into(p, &run, &spread) : bv_copy_into(p, &spread, &run);
}

/* Both are [N, D, groups, taps, channels, H, W]. */
static bevel_status unfold(bv_planner *p, const depth_window *w, bool stacks, bv_value x,
                           bv_value *out) {
    bv_view like = x.view;
    like.shape[1] = w->out;
    like.shape[3] = w->kernel;
    BV_TRY(bv_new_value(p, BV_F32, 7, like.shape,
                        stacks ? (int[]){0, 1, 5, 3, 6, 2, 4} : (int[]){0, 1, 5, 6, 2, 3, 4}, out));
    for (int64_t tap = 0; tap < w->kernel && out->view.count > 0; tap++) {
        const bv_value to = bv_sliced(out, 3, tap, 1, 1);
        BV_TRY(copy_tap(p, w, tap, &x, &to));
    }
    return BEVEL_OK;
}

/* The unfolding of a constant may be folded, and then leaves no node to find. */
const bv_node *bv_deferred_unfolding(const bv_node *layer) {
    const bv_node *node = layer ? layer->previous : NULL;
    const bool defers = bv_is_kind(node, "UnfoldDepth") && bv_is_kind(layer, "PackedConv") &&
                        layer->inputs[0] == node->outputs[0] && node->outputs[0]->uses == 1 &&
                        !node->inputs[0]->constant && bv_int_attribute(node, "stacks", 0) &&
                        !bv_int_attribute(node, "transposed", 0);
    return defers ? node : NULL;
}

bevel_status bv_read_slice_window(bevel_context *context, const bv_node *unfolding,
                                  const bv_view *x, bv_slice_window *window) {
    depth_window w;
    BV_TRY(read_window(context, unfolding, x, &w));
    *window = (bv_slice_window){w.kernel, w.stride, w.dilation, w.before, w.in, w.out};
    return BEVEL_OK;
}

static bevel_status make_frames(bv_planner *p, const depth_window *w, bool stacks,
                                const bv_value *in, bv_value *out) {
    const int64_t *s = in->view.shape;
    bv_value x = bv_permuted(in, (int[]){0, 2, 1, 3, 4});
    if (w->kernel > 1 || w->stride > 1 || w->before != 0 || w->out != w->in) {
        BV_TRY(bv_reshape(
            p, &x, 7, (int64_t[]){s[0], w->in, w->groups, 1, s[1] / w->groups, s[3], s[4]}, &x));
        BV_TRY(unfold(p, w, stacks, x, &x));
        if (stacks)
            x = bv_permuted(&x, (int[]){0, 1, 2, 4, 5, 3, 6});
    }
    int64_t frames[] = {bv_product(s[0], w->out), s[1], s[3], s[4]};
    frames[1 + stacks] = bv_product(frames[1 + stacks], w->kernel);
    return bv_reshape(p, &x, 4, frames, out);
}

static bevel_status plan_unfold(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    const int64_t *s = in->view.shape;
    depth_window w;
    BV_TRY(bv_expect_type(p, in, BV_F32));
    BV_TRY(bv_expect_ndim(bv_context_of(p), &in->view, 5, "[N, C, D, H, W]"));
    BV_TRY(read_window(bv_context_of(p), node, &in->view, &w));
    if (bv_deferred_unfolding(node->next))
        *out = *in;
    else
        BV_TRY(make_frames(p, &w, bv_int_attribute(node, "stacks", 0), in, out));
    return node->output_count == 1
               ? BEVEL_OK
               : bv_known_value(p, BV_I64, 1, &(int64_t){2}, (int64_t[]){s[0], w.out}, &out[1]);
}

static bevel_status plan_fold(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    int64_t shape[5] = {0};
    BV_TRY(bv_expect_ndim(bv_context_of(p), &in->view, 4, "[frames, C, H, W]"));
    BV_TRY(bv_read_ints(p, &in[1], 2, shape, &(int){0}));
    memcpy(shape + 2, in->view.shape + 1, 3 * sizeof *shape);
    BV_TRY(bv_reshape(p, in, 5, shape, out));
    *out = bv_permuted(out, (int[]){0, 2, 1, 3, 4});
    return BEVEL_OK;
}

/* ---- Convolutions ---- */

/* Gives the first of three values, and hands the others on to the plane. */
static bevel_status split_list(bevel_context *context, const bv_node *node, const char *name,
                               int64_t *first, bv_volume_window *w) {
    const int64_t *values, count = bv_ints_attribute(node, name, &values);
    if (count == 0)
        return BEVEL_OK;
    if (count != 3)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has %" PRId64 " values, expected 3", name,
                       count);
    *first = values[0];
    w->of_plane[w->plane_count++] = (bevel_attribute){name, BEVEL_ATTRIBUTE_INTS, 2, values + 1};
    return BEVEL_OK;
}

static bevel_attribute number(const char *name, const int64_t *value) {
    return (bevel_attribute){name, BEVEL_ATTRIBUTE_INTS, 1, value};
}

/* The plane's vertical stride and pads then count the lines of every slice. Its strides, if it has
 * any, are its last attribute. */
static void stack_slices(const bv_node *node, bv_volume_window *w) {
    const int64_t *dilations, *strides;
    const bool has_strides = bv_ints_attribute(node, "strides", &strides) > 0;
    int64_t *vertical[] = {&w->strides[0], &w->pads[0], &w->pads[2]};
    w->strides[0] = has_strides ? strides[1] : 1;
    w->strides[1] = has_strides ? strides[2] : 1;
    if (w->kernel < 2 || (bv_ints_attribute(node, "dilations", &dilations) && dilations[1] != 1))
        return;
    for (int i = 0; i < BV_COUNT(vertical); i++)
        if (*vertical[i] < 0 || *vertical[i] > BV_LONGEST_SIDE / w->kernel)
            return;
    for (int i = 0; i < BV_COUNT(vertical); i++)
        *vertical[i] *= w->kernel;
    w->plane_count += !has_strides;
    w->of_plane[w->plane_count - 1] =
        (bevel_attribute){"strides", BEVEL_ATTRIBUTE_INTS, 2, w->strides};
    w->stacks = true;
}

bevel_status bv_split_volume_window(bevel_context *context, const bv_node *node,
                                    const int64_t *shape, bv_volume_window *w) {
    const int64_t *kernel = shape + 2;
    const char *auto_pad = bv_text_attribute(node, "auto_pad", "NOTSET");
    const bool is_transposed = bv_is_kind(node, "ConvTranspose");
    const int64_t group = bv_int_attribute(node, "group", 1);
    const int64_t *listed, sides = bv_ints_attribute(node, "kernel_shape", &listed);
    const int64_t *pads, pad_count = bv_ints_attribute(node, "pads", &pads);
    if (sides > 0 && (sides != 3 || memcmp(listed, kernel, 3 * sizeof *kernel) != 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "kernel_shape differs from the weights' %s",
                       bv_shape_text(3, kernel).letters);
    if (pad_count != 0 && pad_count != 6)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "pads has %" PRId64 " values, expected 6",
                       pad_count);
    if (bv_find_attribute(node, "output_shape"))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "output_shape is not supported with three axes");
    *w = (bv_volume_window){
        .is_transposed = is_transposed,
        .of_input = {number("kernel", &w->kernel), number("stride", &w->stride),
                     number("dilation", &w->dilation), number("pad_before", &w->before),
                     number("pad_after", &w->after), number("group", &w->group),
                     number("transposed", &w->transposed), BV_TEXT("auto_pad", auto_pad),
                     number("stacks", &w->stacks)},
        .of_weights = {number("kernel", &w->kernel), number("group", &w->weight_group),
                       number("stacks", &w->stacks)},
        .of_plane = {number("group", &w->group),
                     BV_TEXT("auto_pad", auto_pad),
                     {"pads", BEVEL_ATTRIBUTE_INTS, 4, w->pads}},
        .plane_count = 3,
        .kernel = kernel[0],
        .stride = 1,
        .dilation = 1,
        .group = group,
        .weight_group = is_transposed ? group : 1,
        .transposed = is_transposed};
    if (pad_count > 0 && strcmp(auto_pad, "NOTSET") == 0) {
        w->before = pads[0];
        w->after = pads[3];
        memcpy(w->pads, (int64_t[]){pads[1], pads[2], pads[4], pads[5]}, sizeof w->pads);
    }
    int64_t extra = 0;
    BV_TRY(split_list(context, node, "dilations", &w->dilation, w));
    BV_TRY(split_list(context, node, "output_padding", &extra, w));
    if (w->after < 0 || extra < 0 || extra > BV_LONGEST_SIDE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "along the depth, a pad is out of range");
    w->after -= extra;
    BV_TRY(split_list(context, node, "strides", &w->stride, w));
    if (!is_transposed && group > 1 && shape[1] == 1 && strcmp(auto_pad, "NOTSET") == 0)
        stack_slices(node, w);
    return BEVEL_OK;
}

bevel_status bv_plan_volume_conv(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    static const int swapped[] = {1, 0, 2, 3, 4};
    bv_volume_window w;
    BV_TRY(bv_split_volume_window(bv_context_of(p), node, in[1].view.shape, &w));
    bv_value frames[2], weights = w.is_transposed ? bv_permuted(&in[1], swapped) : in[1];
    BV_TRY(bv_apply(
        p, &(bv_application){"UnfoldDepth", BV_OPERANDS(in), BV_DEPTH_ATTRIBUTES, w.of_input, 2},
        frames));
    BV_TRY(bv_apply(p,
                    &(bv_application){"UnfoldDepth", BV_OPERANDS(&weights),
                                      BV_WEIGHT_DEPTH_ATTRIBUTES, w.of_weights},
                    &weights));
    weights = w.is_transposed ? bv_permuted(&weights, swapped) : weights;
    BV_TRY(bv_apply(p,
                    &(bv_application){node->kind->name, BV_OPERANDS(frames, &weights, &in[2]),
                                      w.plane_count, w.of_plane},
                    out));
    return bv_apply(p, &(bv_application){"FoldDepth", BV_OPERANDS(out, &frames[1])}, out);
}

const bv_node_kind bv_volumes_nodes[] = {
    {"FoldDepth", plan_fold, 2, 2, 1},
    {"UnfoldDepth", plan_unfold, 1, 1, 2,
     "kernel:int! stride:int dilation:int pad_before:int pad_after:int group:int transposed:int "
     "auto_pad:text stacks:int"},
    {0},
};
