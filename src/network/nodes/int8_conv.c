/* Int8Conv, Int8DeformConv and Int8Expansion, which int8/conv.h describes. */
#include "deform/int8_conv.h"
#include "dense/conv_weights.h"
#include "network/activation.h"
#include "network/convolution.h"
#include "network/int8/conv.h"
#include "network/int8/conv_weights.h"
#include "network/nodes/elementwise.h"
#include "quantized/layers/conv_expansion.h"

enum { PLAIN, DEFORMABLE, EXPANSION };

static const int channels_last[] = {0, 2, 3, 1};

/* A step's operands. Images are dense and channels-last. */
enum {
    X,
    GATE,
    X_SCALE,
    X_ZERO_POINT,
    OFFSETS,
    MASK,
    RESIDUAL,
    X_MARKS,
    RESIDUAL_MARKS,
    Y,
    MARKS,
    ROW_MEANS,
    OPERANDS
};

typedef struct int8_conv {
    const bv_value *in;
    bool is_deformable, is_expansion, rounds_points;
    int ndim;
    int64_t offset_groups;
    bv_node_window window;
    bv_float_conv conv; /* the geometry and the activations */
    bv_qconv_rounding rounding;
    bv_qgemm_options options;
    const float *factors;
    const int32_t *zero_points;
    bv_strip_layer depthwise; /* of an expansion */
    bv_value operands[OPERANDS];
} int8_conv;

/* ---- Steps ---- */

typedef struct conv_step {
    union {
        bv_qconv_plan plain;
        bv_int8_deform_plan deformable;
        bv_expansion_plan expansion; /* which runs as its first member */
    };
    const float *factors;
    const int32_t *zero_points;
} conv_step;

static atomic_bool *start_marks(const bv_view *o) {
    for (int64_t n = 0; n < o[MARKS].count; n++)
        o[MARKS].data[n] = (char)((o[X_MARKS].data && o[X_MARKS].data[n]) ||
                                  (o[RESIDUAL_MARKS].data && o[RESIDUAL_MARKS].data[n]));
    return (atomic_bool *)o[MARKS].data;
}

static void spoil(const bv_view *marks, const bv_view *y) {
    for (int64_t n = 0; n < marks->count && y->type == BV_F32; n++) {
        const int64_t size = marks->data[n] ? y->count / marks->count : 0;
        for (int64_t i = n * size; i < (n + 1) * size; i++)
            ((float *)y->data)[i] = NAN;
    }
}

static void spoil_marked_floats(const bv_view *o) {
    spoil(&o[MARKS], &o[Y]);
    spoil(&o[MARKS], &o[ROW_MEANS]);
}

static bevel_status run_empty(bevel_context *context, const void *plan, const bv_view *o,
                              void *scratch) {
    start_marks(o);
    return BEVEL_OK;
}

static bevel_status run_plain(bevel_context *context, const void *argument, const bv_view *o,
                              void *scratch) {
    const conv_step *step = argument;
    conv_step copy;
    if (o[X_SCALE].data || o[X_ZERO_POINT].data) {
        copy = *step;
        step = &copy;
    }
    bv_qgemm_plan *product = &copy.plain.qgemm;
    if (o[X_SCALE].data)
        product->x_qparams.scale = *(const float *)o[X_SCALE].data;
    if (o[X_ZERO_POINT].data)
        product->x_qparams.zero_point = (uint8_t)*o[X_ZERO_POINT].data ^ product->x_flip;
    bv_run_qconv(context, &step->plain,
                 &(bv_qconv_operands){o[X].data, o[RESIDUAL].data, o[Y].data, step->factors,
                                      (const float *)o[GATE].data, step->zero_points,
                                      start_marks(o), (float *)o[ROW_MEANS].data},
                 scratch);
    spoil_marked_floats(o);
    return BEVEL_OK;
}

static bevel_status run_deformable(bevel_context *context, const void *argument, const bv_view *o,
                                   void *scratch) {
    const conv_step *step = argument;
    bv_run_int8_deform(context, &step->deformable,
                       &(bv_int8_deform_operands){(const float *)o[X].data,
                                                  bv_strided_field_of(&o[OFFSETS]),
                                                  bv_strided_field_of(&o[MASK]), step->factors,
                                                  o[RESIDUAL].data, o[Y].data, start_marks(o)},
                       scratch);
    spoil_marked_floats(o);
    return BEVEL_OK;
}

/* A copy of the packed layer's header, with the padding that this input gives it. */
static bevel_status plan_plain(bv_planner *p, const int8_conv *l, const bevel_conv *packed,
                               bv_qconv_plan *plan) {
    bevel_conv *conv;
    BV_TRY(bv_scratch_take(bv_context_of(p), 1, sizeof *conv, &conv));
    *conv = *packed;
    for (int d = 0; d < 2; d++) {
        conv->window.padding_before[d] = (int32_t)l->window.before[d];
        conv->window.padding_after[d] = (int32_t)l->window.after[d];
    }
    return bv_plan_qconv(bv_context_of(p), conv, l->conv.images, l->conv.in, l->rounding,
                         &l->options, plan);
}

static bevel_status emit_layer(bv_planner *p, const int8_conv *l) {
    const bv_value *operands[OPERANDS];
    for (int i = 0; i < OPERANDS; i++)
        operands[i] = &l->operands[i];
    conv_step step = {.factors = l->factors, .zero_points = l->zero_points};
    bv_step_spec spec = {run_empty, BV_PLAN(step), .operand_count = OPERANDS, operands};
    const int form = l->is_deformable * BV_PACK_DEFORMABLE |
                     l->options.has_small_codes * BV_PACK_SMALL_CODES |
                     l->rounds_points * BV_PACK_POINTS;
    const bevel_conv *packed;
    BV_TRY(bv_pack_int8_conv(p, l->in, &l->conv, form, &packed));
    if (l->operands[Y].view.count > 0 && l->is_deformable) {
        bv_plan_int8_deform(bv_context_of(p), &l->conv, l->offset_groups, packed->matrix,
                            &l->options, &step.deformable);
        spec.run = run_deformable;
        spec.scratch = step.deformable.scratch;
    } else if (l->operands[Y].view.count > 0) {
        BV_TRY(plan_plain(p, l, packed, &step.plain));
        if (l->is_expansion)
            bv_plan_expansion(bv_context_of(p), &l->depthwise, &step.expansion);
        spec.run = run_plain;
        spec.scratch = step.plain.scratch;
    }
    return bv_emit(p, &spec);
}

/* ---- Qparams ---- */

/* One value for each of `count` channels, and zeros up to bv_padded_columns. 1 stands for scales
 * that are left out. */
static bevel_status read_scales(bv_planner *p, const bv_value *x, int64_t count, bool inverts,
                                const float **result) {
    bevel_context *context = bv_context_of(p);
    const float *given = &(float){1};
    float *scales;
    BV_TRY(bv_expect_one_or_each(p, x, BV_F32, count));
    if (bv_is_given(x))
        BV_TRY(bv_contents(p, x, &given));
    BV_TRY(bv_scratch_take_zeroed(context, bv_padded_columns(count), sizeof *scales, &scales));
    for (int64_t n = 0, step = bv_is_given(x) && x->view.count > 1; n < count; n++) {
        if (inverts && !bv_is_usable_scale(given[n * step]))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "'%.100s' holds %g, expected a positive scale", x->view.name,
                           (double)given[n * step]);
        scales[n] = inverts ? 1 / given[n * step] : given[n * step];
    }
    *result = scales;
    return BEVEL_OK;
}

/* Likewise, moved to [0, 255]. */
static bevel_status read_zero_points(bv_planner *p, const bv_value *x, bv_type type, int64_t count,
                                     const int32_t **result) {
    const uint8_t *given = &(uint8_t){0};
    int32_t *zero_points;
    BV_TRY(bv_expect_one_or_each(p, x, type, count));
    if (bv_is_given(x))
        BV_TRY(bv_contents(p, x, &given));
    BV_TRY(bv_scratch_take_zeroed(bv_context_of(p), bv_padded_columns(count), sizeof *zero_points,
                                  &zero_points));
    for (int64_t n = 0, step = bv_is_given(x) && x->view.count > 1; n < count; n++)
        zero_points[n] = given[n * step] ^ bv_flip_of(type);
    *result = zero_points;
    return BEVEL_OK;
}

static bool is_single(const bv_value *x) { return !bv_is_given(x) || x->view.count == 1; }

static bevel_status refuse(bv_planner *p, const bv_value *x, const char *why) {
    if (!bv_is_given(x))
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "it cannot take '%.100s' %s", x->view.name,
                   why);
}

/* ---- The input ---- */

static bevel_status read_geometry(bv_planner *p, const bv_node *node, int8_conv *l) {
    bevel_context *context = bv_context_of(p);
    const bv_view *x = &l->operands[X].view, *w = &l->in[BV_INT8_CONV_WEIGHTS].view;
    const int64_t groups = bv_int_attribute(node, "group", 1);
    bv_float_conv *c = &l->conv;
    BV_TRY(bv_expect_type(p, &l->in[BV_INT8_CONV_WEIGHTS], BV_BYTES));
    l->ndim = w->ndim;
    if (l->is_expansion && (l->ndim != 4 || w->shape[2] != 1 || w->shape[3] != 1))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "its weights are %s, expected [O, C, 1, 1]",
                       bv_shape_text(w->ndim, w->shape).letters);
    if (l->is_expansion)
        l->window = (bv_node_window){{1, 1}, {1, 1}, {1, 1}};
    else
        BV_TRY(bv_read_node_window(context, node, l->ndim - 2,
                                   l->rounds_points ? (int64_t[]){3, 3} : w->shape + 2,
                                   &l->window));
    BV_TRY(bv_expect_ndim(context, x, l->ndim, l->ndim == 3 ? "[N, C, W]" : "[N, C, H, W]"));
    if (w->count == 0 || groups < 1 || w->shape[0] % groups != 0 ||
        x->shape[1] != bv_product(w->shape[1], groups))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " channels, which weights of %s in %" PRId64
                       " group(s) cannot take",
                       x->name, x->shape[1], bv_shape_text(w->ndim, w->shape).letters, groups);
    *c = (bv_float_conv){x->shape[0], groups, x->shape[1], w->shape[0], .x_pixel = x->shape[1]};
    memcpy(c->in, bv_as_image(&l->operands[X]).view.shape + 2, sizeof c->in);
    BV_TRY(bv_slide_window(context, &l->window, c->in, c->out));
    bv_set_conv_window(c, &l->window);
    BV_TRY(bv_read_activation(context, node, &c->activation));
    return bv_read_named_activation(context, node, "after", &c->after);
}

static bevel_status check_points(bv_planner *p, const int8_conv *l) {
    const bv_view *w = &l->in[BV_INT8_CONV_WEIGHTS].view;
    bool suits =
        w->type == BV_I8 && w->ndim == 4 && l->conv.groups == 1 && !l->options.has_small_codes;
    for (int d = 0; d < 2 && suits; d++)
        suits = w->shape[2 + d] == 4 && l->conv.stride[d] == 1 && l->conv.dilation[d] == 1;
    if (!suits)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "points need int8 weights of [O, C, 4, 4], and no groups, strides, "
                       "dilations or small codes");
    return refuse(p, &l->in[BV_INT8_CONV_ZERO_POINTS], "with points");
}

static bool reads_single_pixels(const int8_conv *l) {
    const bv_node_window *w = &l->window;
    return l->conv.groups == 1 && bv_conv_taps(&l->conv) == 1 &&
           w->before[0] + w->before[1] + w->after[0] + w->after[1] == 0;
}

static bevel_status read_x_qparams(bv_planner *p, int8_conv *l) {
    const bv_value *scale = &l->in[BV_INT8_CONV_X_SCALE];
    const bv_value *zero_point = &l->in[BV_INT8_CONV_X_ZERO_POINT];
    bv_qgemm_operand *x = &l->options.x;
    BV_TRY(bv_expect_one_or_each(p, scale, BV_F32, 1));
    BV_TRY(
        bv_expect_one_or_each(p, zero_point, x->type, x->type == BV_U8 ? l->conv.in_channels : 1));
    x->qparams = bv_qparams_of(1, bv_flip_of(x->type), 0);
    if (!is_single(zero_point)) {
        BV_TRY(refuse(p, scale, "with a zero point for each channel"));
        return read_zero_points(p, zero_point, BV_U8, l->conv.in_channels, &l->zero_points);
    }
    l->operands[X_SCALE] = *scale;
    l->operands[X_ZERO_POINT] = *zero_point;
    /* The plan allows for the worst, unless it knows the scale. */
    const float *known = &(float){bv_is_given(scale) ? INFINITY : 1};
    if (bv_is_given(scale) && bv_is_known(scale))
        BV_TRY(bv_contents(p, scale, &known));
    x->qparams.scale = fabsf(*known);
    return BEVEL_OK;
}

/* A gate that differs only between samples and channels joins the factors of rounding. */
static bevel_status read_gate(bv_planner *p, int8_conv *l) {
    const bv_value *gate = &l->in[BV_INT8_CONV_GATE];
    bv_value *x = &l->operands[X], *own = &l->operands[GATE];
    *x = l->in[BV_INT8_CONV_X];
    if (!bv_is_given(gate))
        return BEVEL_OK;
    BV_TRY(bv_expect_type(p, gate, BV_F32));
    bv_view pixel = x->view;
    for (int d = 2; d < pixel.ndim; d++)
        pixel.shape[d] = 1;
    if (!bv_broadcasts_to(&gate->view, &pixel))
        return bv_apply(p, &(bv_application){"Mul", BV_OPERANDS(x, gate)}, x);
    BV_TRY(bv_broadcast(p, gate, pixel.ndim, pixel.shape, own));
    return bv_in_order(p, own, NULL, own);
}

static bevel_status read_input(bv_planner *p, int8_conv *l) {
    const bv_value *in = l->in;
    bv_value *x = &l->operands[X];
    BV_TRY(bv_expect_type(p, x, l->is_deformable ? BV_F32 : BV_F32 | BV_BYTES));
    const bool is_static = bv_is_given(&in[BV_INT8_CONV_X_ZERO_POINT]);
    l->rounding = x->view.type != BV_F32                       ? BV_ROUND_NOTHING
                  : is_static                                  ? BV_ROUND_STATICALLY
                  : l->is_deformable || reads_single_pixels(l) ? BV_ROUND_BY_PIXEL
                                                               : BV_ROUND_BY_IMAGE;
    l->options.x.type = l->rounding == BV_ROUND_STATICALLY ? BV_U8 : x->view.type;
    if (l->rounding != BV_ROUND_NOTHING)
        BV_TRY(refuse(p, &in[BV_INT8_CONV_X_SCALE], "with floats"));
    if (l->is_deformable) {
        BV_TRY(refuse(p, &in[BV_INT8_CONV_X_ZERO_POINT], "with offsets"));
        BV_TRY(refuse(p, &in[BV_INT8_CONV_GATE], "with offsets"));
    }
    if (l->options.x.type != BV_F32)
        BV_TRY(read_x_qparams(p, l));
    if (l->rounding != BV_ROUND_NOTHING) {
        BV_TRY(read_scales(p, &in[BV_INT8_CONV_CHANNEL_SCALES], l->conv.in_channels, true,
                           &l->factors));
    } else {
        BV_TRY(refuse(p, &in[BV_INT8_CONV_CHANNEL_SCALES], "with codes"));
        BV_TRY(refuse(p, &in[BV_INT8_CONV_GATE], "with codes"));
    }
    *x = bv_as_image(x);
    return bv_in_order(p, x, channels_last, x);
}

static bevel_status read_marks(bv_planner *p, const int8_conv *l, const bv_value *marks,
                               bv_value *own) {
    if (!bv_is_given(marks))
        return BEVEL_OK;
    BV_TRY(bv_expect_type(p, marks, BV_BOOL));
    BV_TRY(bv_broadcast(p, marks, 1, &l->conv.images, own));
    return bv_in_order(p, own, NULL, own);
}

/* ---- The output ---- */

static bevel_status read_residual(bv_planner *p, int8_conv *l, const bv_view *y,
                                  bv_qgemm_extras *extras) {
    const bv_value *given = &l->in[BV_INT8_CONV_RESIDUAL];
    bv_value *own = &l->operands[RESIDUAL];
    BV_TRY(bv_expect_type(p, given, BV_F32 | BV_BYTES));
    BV_TRY(bv_broadcast(p, given, l->ndim, y->shape, own));
    *own = bv_as_image(own);
    BV_TRY(bv_in_order(p, own, channels_last, own));
    l->options.residual.type = given->view.type;
    if (given->view.type == BV_F32)
        return BEVEL_OK;
    BV_TRY(read_scales(p, &l->in[BV_INT8_CONV_RESIDUAL_SCALE], l->conv.out_channels, false,
                       &l->options.residual_scales));
    BV_TRY(read_zero_points(p, &l->in[BV_INT8_CONV_RESIDUAL_ZERO_POINT], given->view.type,
                            l->conv.out_channels, &extras->residual_zero_points));
    l->options.residual.qparams.zero_point = extras->residual_zero_points[0];
    return BEVEL_OK;
}

static bevel_status read_out_qparams(bv_planner *p, int8_conv *l, bv_qgemm_extras *extras) {
    const bv_value *scale = &l->in[BV_INT8_CONV_OUT_SCALE];
    const float *first;
    BV_TRY(read_scales(p, scale, l->conv.out_channels, true, &extras->inverse_scales));
    BV_TRY(read_zero_points(p, &l->in[BV_INT8_CONV_OUT_ZERO_POINT], l->options.out.type,
                            l->conv.out_channels, &extras->zero_points));
    BV_TRY(bv_contents(p, scale, &first));
    l->options.out.qparams = bv_qparams_of(*first, extras->zero_points[0], 0);
    return BEVEL_OK;
}

/* Without extras, the epilogue can join the microkernel. */
static bevel_status plan_epilogue(bv_planner *p, int8_conv *l, bool adds, const bv_view *y) {
    const bv_value *in = l->in;
    bv_qgemm_options *options = &l->options;
    bv_qgemm_extras *extras;
    BV_TRY(bv_scratch_take(bv_context_of(p), 1, sizeof *extras, &extras));
    *extras = (bv_qgemm_extras){l->conv.activation, l->conv.after};
    if (adds)
        BV_TRY(read_residual(p, l, y, extras));
    if (y->type != BV_F32)
        BV_TRY(read_out_qparams(p, l, extras));
    bv_activation *last = adds || extras->after.kind ? &extras->after : &extras->activation;
    const bool clamps = last->kind == BV_ACTIVATION_CLAMP && last->alpha <= last->beta;
    options->low = clamps ? last->alpha : -INFINITY;
    options->high = clamps ? last->beta : INFINITY;
    last->kind = clamps ? BV_ACTIVATION_NONE : last->kind;
    /* Extras fuse the multiply-adds. Codes with one scale keep the bits of the public call. */
    const bool is_plain =
        bv_is_given(&in[BV_INT8_CONV_X_SCALE]) && !l->is_expansion && !l->rounds_points;
    if ((y->type == BV_F32 && !is_plain) || options->x.type == BV_F32 ||
        options->residual.type == BV_F32 || extras->activation.kind || extras->after.kind ||
        !is_single(&in[BV_INT8_CONV_OUT_SCALE]) || !is_single(&in[BV_INT8_CONV_OUT_ZERO_POINT]) ||
        !is_single(&in[BV_INT8_CONV_RESIDUAL_ZERO_POINT]))
        options->extras = extras;
    return BEVEL_OK;
}

/* That saves fetching the lines of y. */
static bool may_overwrite_residual(const bv_planner *p, const int8_conv *l) {
    const bv_value *residual = &l->operands[RESIDUAL];
    for (int i = 0; i < OPERANDS; i++)
        if (i != RESIDUAL && l->operands[i].storage == residual->storage)
            return false;
    return residual->view.type == l->options.out.type && bv_is_spent(p, residual);
}

static bevel_status convolve(bv_planner *p, int8_conv *l, bv_value *out) {
    const bv_value *in = l->in, *residual = &in[BV_INT8_CONV_RESIDUAL];
    const bv_value *zero_point = &in[BV_INT8_CONV_OUT_ZERO_POINT];
    bv_float_conv *c = &l->conv;
    bv_value *y = &l->operands[Y];
    const bv_type type = l->options.out.type =
        !bv_is_given(&in[BV_INT8_CONV_OUT_SCALE])                   ? BV_F32
        : bv_is_given(zero_point) && zero_point->view.type == BV_I8 ? BV_I8
                                                                    : BV_U8;
    const int64_t shape[] = {c->images, c->out_channels, c->out[0], c->out[1]};
    BV_TRY(bv_new_value(p, type, 4, shape, channels_last, y));
    *out = bv_from_image(y, l->ndim);
    const bool widens = bv_is_given(residual) && type == BV_F32 && residual->view.type == BV_F32 &&
                        !bv_broadcasts_to(&residual->view, &out->view);
    const bv_activation after = c->after;
    c->after.kind = widens ? BV_ACTIVATION_NONE : after.kind;
    BV_TRY(plan_epilogue(p, l, bv_is_given(residual) && !widens, &out->view));
    if (bv_is_given(&l->operands[RESIDUAL]) && may_overwrite_residual(p, l))
        out->storage = y->storage = l->operands[RESIDUAL].storage;
    BV_TRY(emit_layer(p, l));
    if (widens)
        BV_TRY(bv_apply(p, &(bv_application){"Add", BV_OPERANDS(out, residual)}, out));
    return widens && after.kind ? bv_apply_activation(p, after, out, out) : BEVEL_OK;
}

/* ---- Expansions ---- */

static bevel_status read_depthwise_window(bv_planner *p, const bv_node *node, int8_conv *l) {
    bevel_context *context = bv_context_of(p);
    bv_float_conv *c = &l->depthwise.conv;
    const int64_t channels = l->conv.out_channels;
    bv_node_window w;
    *c = (bv_float_conv){l->conv.images,
                         channels,
                         channels,
                         channels,
                         {l->conv.in[0], l->conv.in[1]},
                         .activation = l->conv.after};
    BV_TRY(bv_read_node_window(context, node, 2, NULL, &w));
    BV_TRY(bv_slide_window(context, &w, c->in, c->out));
    bv_set_conv_window(c, &w);
    if (!bv_suits_strips(c) || bv_has_wide_padding(&w))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "expected a window that is 3 or 5 wide, moves by 1 or 2, is not dilated, "
                       "and is larger than its padding");
    if (c->in[0] == 0 || c->in[1] == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "its images have no pixels");
    return BEVEL_OK;
}

static bevel_status read_depthwise_weights(bv_planner *p, int8_conv *l) {
    const bv_value *packed = &l->in[BV_INT8_CONV_DEPTHWISE_WEIGHTS],
                   *bias = &l->in[BV_INT8_CONV_DEPTHWISE_BIAS];
    const bv_float_conv *c = &l->depthwise.conv;
    int64_t shape[BV_PACKED_CONV_DIMS];
    if (!bv_is_given(packed) || !bv_is_given(bias))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "it needs depthwise weights and a bias");
    bv_packed_conv_shape(&(bv_conv_packing){1, c->out_channels, 1, {c->kernel[0], c->kernel[1]}},
                         shape);
    BV_TRY(bv_expect_type(p, packed, BV_F32));
    BV_TRY(bv_expect_shape(bv_context_of(p), &packed->view, BV_PACKED_CONV_DIMS, shape,
                           "[1, panels, taps, 1, 16]"));
    BV_TRY(bv_contents(p, packed, &l->depthwise.weights));
    return read_scales(p, bias, c->out_channels, false, &l->depthwise.bias);
}

static bevel_status expand(bv_planner *p, const bv_node *node, int8_conv *l, bv_value *out) {
    const bv_value *scale = &l->in[BV_INT8_CONV_OUT_SCALE];
    bv_strip_layer *d = &l->depthwise;
    BV_TRY(refuse(p, &l->in[BV_INT8_CONV_RESIDUAL], "in an expansion"));
    BV_TRY(read_depthwise_window(p, node, l));
    BV_TRY(read_depthwise_weights(p, l));
    if (bv_is_given(scale)) {
        BV_TRY(read_scales(p, scale, d->conv.out_channels, true, &d->inverse_scales));
        BV_TRY(read_zero_points(p, &l->in[BV_INT8_CONV_OUT_ZERO_POINT], BV_U8, d->conv.out_channels,
                                &d->zero_points));
    }
    l->conv.after.kind = BV_ACTIVATION_NONE;
    l->options.out.type = BV_F32;
    BV_TRY(plan_epilogue(p, l, false, &(bv_view){.type = BV_F32}));
    const int64_t shape[] = {d->conv.images, d->conv.out_channels, d->conv.out[0], d->conv.out[1]};
    BV_TRY(bv_new_value(p, bv_is_given(scale) ? BV_U8 : BV_F32, 4, shape, channels_last, out));
    l->operands[Y] = *out;
    if (node->output_count > 2) {
        BV_TRY(refuse(p, scale, "with the means of rows"));
        BV_TRY(bv_new_value(p, BV_F32, 4, (int64_t[]){shape[0], shape[1], shape[2], 1},
                            channels_last, &out[2]));
        l->operands[ROW_MEANS] = out[2];
    }
    return emit_layer(p, l);
}

static bevel_status plan_int8_conv(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    int8_conv l = {in,
                   node->kind->variant == DEFORMABLE,
                   node->kind->variant == EXPANSION,
                   bv_int_attribute(node, "points", 0) != 0,
                   .offset_groups = bv_int_attribute(node, "offset_group", 1),
                   .options.has_small_codes = bv_int_attribute(node, "small_codes", 0) != 0};
    BV_TRY(read_gate(p, &l));
    BV_TRY(read_geometry(p, node, &l));
    if (l.rounds_points)
        BV_TRY(check_points(p, &l));
    BV_TRY(read_input(p, &l));
    if (l.is_deformable) {
        l.operands[OFFSETS] = in[BV_INT8_CONV_OFFSETS];
        l.operands[MASK] = in[BV_INT8_CONV_MASK];
        BV_TRY(bv_check_deformable(p, &l.conv, l.ndim, l.offset_groups, &l.operands[OFFSETS],
                                   &l.operands[MASK]));
    }
    BV_TRY(read_marks(p, &l, &in[BV_INT8_CONV_X_MARKS], &l.operands[X_MARKS]));
    BV_TRY(read_marks(p, &l, &in[BV_INT8_CONV_RESIDUAL_MARKS], &l.operands[RESIDUAL_MARKS]));
    BV_TRY(bv_new_value(p, BV_BOOL, 1, &l.conv.images, NULL, &l.operands[MARKS]));
    if (node->output_count > 1)
        out[1] = l.operands[MARKS];
    return l.is_expansion ? expand(p, node, &l, out) : convolve(p, &l, out);
}

#define LAYER                                                                                      \
    BV_WINDOW_ATTRIBUTES " small_codes:int " BV_ACTIVATION_ATTRIBUTES                              \
                         " " BV_NAMED_ACTIVATION_ATTRIBUTES("after")
#define CONV LAYER " group:int"

const bv_node_kind bv_int8_conv_nodes[] = {
    {"Int8Conv", plan_int8_conv, 3, BV_INT8_CONV_INPUTS, 2, CONV " points:int", PLAIN},
    {"Int8DeformConv", plan_int8_conv, 3, BV_INT8_DEFORM_CONV_INPUTS, 2, CONV " offset_group:int",
     DEFORMABLE},
    {"Int8Expansion", plan_int8_conv, 3, BV_INT8_EXPANSION_INPUTS, 3, LAYER, EXPANSION},
    {0}};
