/* MatMulInteger, ConvInteger, QLinearMatMul and QLinearConv, for any operands. Each run packs the
 * second operand, so the passes make int8 layers of those whose weights are constant. */
#include "network/nodes/elementwise.h"
#include "network/qparams.h"
#include "network/window.h"
#include "quantized/layers/matmul.h"

enum { MOST_DEPTH = INT32_MAX / (255 * 255) }; /* at which no sum can overflow */

static const bv_value none;

/* Codes, and what ONNX lists after them. */
typedef struct operand {
    bv_value codes, scale, zero_point;
} operand;

static bevel_status check_operand(bv_planner *p, const operand *x) {
    BV_TRY(bv_expect_type(p, &x->codes, BV_BYTES));
    if (bv_is_given(&x->scale))
        BV_TRY(bv_expect_type(p, &x->scale, BV_F32));
    return bv_is_given(&x->zero_point) ? bv_expect_type(p, &x->zero_point, x->codes.view.type)
                                       : BEVEL_OK;
}

static bool is_single(const bv_value *x) { return !bv_is_given(x) || x->view.count == 1; }

/* A list becomes a column, with `inner` axes of size 1 after it. One element becomes a scalar. */
static bevel_status stand_up(bv_planner *p, bv_value *x, int inner) {
    if (!bv_is_given(x) || (x->view.ndim != 1 && x->view.count != 1))
        return BEVEL_OK;
    return bv_reshape(p, x, x->view.count == 1 ? 0 : 1 + inner, (int64_t[]){x->view.count, 1, 1},
                      x);
}

/* ---- Matrix products ---- */

static bool suits_columns(const bv_value *term, const bv_view *b) {
    const bv_view *v = &term->view;
    return is_single(term) ||
           (bv_is_known(term) && b->ndim > 1 && v->ndim <= b->ndim &&
            v->count == b->shape[b->ndim - 1] && v->count == v->shape[v->ndim - 1]);
}

static bool suits_kernels(const operand *a, const operand *b) {
    const bv_view *x = &a->codes.view, *w = &b->codes.view;
    return x->count > 0 && w->count > 0 && x->ndim > 0 && w->ndim > 0 &&
           x->shape[x->ndim - 1] <= MOST_DEPTH && is_single(&a->scale) &&
           is_single(&a->zero_point) && suits_columns(&b->scale, w) &&
           suits_columns(&b->zero_point, w);
}

typedef struct product_plan {
    bv_qmatmul_plan qmatmul;
    bv_slot zero_points; /* of the columns, if b has one that is new in each run */
} product_plan;

static bevel_status run_product(bevel_context *context, const void *argument,
                                const bv_view *operands, void *scratch) {
    enum { A, B, A_ZERO_POINT, B_ZERO_POINT, OUT };
    const product_plan *given = argument;
    const bv_view no_scale = {0};
    bv_qmatmul_plan plan = given->qmatmul;
    plan.qgemm.x_qparams.zero_point =
        bv_load_qparams(operands[A].type, &no_scale, &operands[A_ZERO_POINT]).zero_point;
    if (operands[B_ZERO_POINT].data) {
        const bv_qparams b = bv_load_qparams(operands[B].type, &no_scale, &operands[B_ZERO_POINT]);
        int32_t *zero_points = bv_slot_at(scratch, given->zero_points);
        for (int64_t n = 0; n < bv_padded_columns(plan.layout.columns); n++)
            zero_points[n] = b.zero_point - 128;
        plan.qgemm.epilogue.columns.zero_points = (const uint32_t *)zero_points;
    }
    bv_run_qmatmul(context, &plan, operands[A].data, operands[B].data, operands[OUT].data, scratch);
    return BEVEL_OK;
}

/* The scales are known, or left out. */
static bevel_status multiply_on_kernels(bv_planner *p, const operand *a, const operand *b,
                                        bv_qgemm_operand result, bv_value *out) {
    const bv_view *w = &b->codes.view;
    const bool is_new = !bv_are_known(&none, &b->zero_point);
    bv_qgemm_options options = {
        .x.type = a->codes.view.type, .out = result, .low = -INFINITY, .high = INFINITY};
    bv_channel_qparams columns = {BV_NO_AXIS, {1, 1, 1}};
    if (w->ndim > 1)
        columns = (bv_channel_qparams){w->ndim - 1, bv_split_at(w, w->ndim - 1)};
    bevel_shape shape;
    BV_TRY(bv_shape_of_product(p, &a->codes, &b->codes, &shape));
    BV_TRY(bv_new_value(p, result.type, shape.ndim, shape.sizes, NULL, out));
    BV_TRY(bv_known_tensor_qparams(p, options.x.type, &a->scale, &none, &options.x.qparams));
    BV_TRY(bv_known_qparams(p, w->type, &b->scale, is_new ? &none : &b->zero_point, &columns));
    if (is_new) /* any but int8's 0, so that the plan sums the rows of a */
        columns.zero_points[0] = 0;

    product_plan plan;
    BV_TRY(bv_plan_qmatmul(bv_context_of(p), &a->codes.view, w, &columns, &options, &plan.qmatmul));
    int64_t scratch = plan.qmatmul.scratch;
    plan.zero_points =
        bv_reserve(&scratch, bv_padded_columns(plan.qmatmul.layout.columns), sizeof(int32_t));
    int order[BEVEL_MAX_DIMS];
    for (int d = 0; d < w->ndim; d++)
        order[d] =
            d < w->ndim - 2 || w->ndim == 1 || !plan.qmatmul.b_transposed ? d : 2 * w->ndim - 3 - d;
    bv_value left, right;
    BV_TRY(bv_in_order(p, &a->codes, NULL, &left));
    BV_TRY(bv_in_order(p, &b->codes, order, &right));
    return bv_emit(p, &(bv_step_spec){run_product, BV_PLAN(plan), .scratch = scratch,
                                      BV_OPERANDS(&left, &right, &a->zero_point,
                                                  is_new ? &b->zero_point : NULL, out)});
}

static bevel_status steps_of(bv_planner *p, const operand *x, bv_value *steps) {
    bv_value zero_point;
    BV_TRY(bv_cast_value(p, &x->codes, BV_I32, steps));
    if (!bv_is_given(&x->zero_point))
        return BEVEL_OK;
    BV_TRY(bv_cast_value(p, &x->zero_point, BV_I32, &zero_point));
    BV_TRY(bv_broadcast(p, &zero_point, steps->view.ndim, steps->view.shape, &zero_point));
    return bv_apply_binary(p, "Sub", steps, &zero_point, steps);
}

/* The int32 sums, whatever the scales. */
static bevel_status multiply(bv_planner *p, operand a, operand b, bv_value *out) {
    a.scale = b.scale = none;
    if (suits_kernels(&a, &b))
        return multiply_on_kernels(p, &a, &b, (bv_qgemm_operand){BV_I32}, out);
    BV_TRY(steps_of(p, &a, &a.codes));
    BV_TRY(steps_of(p, &b, &b.codes));
    return bv_apply_binary(p, "MatMul", &a.codes, &b.codes, out);
}

static bevel_status read_matrices(bv_planner *p, operand *a, operand *b) {
    BV_TRY(check_operand(p, a));
    BV_TRY(check_operand(p, b));
    BV_TRY(stand_up(p, &a->scale, 1));
    BV_TRY(stand_up(p, &a->zero_point, 1));
    BV_TRY(stand_up(p, &b->scale, 0));
    return stand_up(p, &b->zero_point, 0);
}

static bevel_status plan_matmul_integer(bv_planner *p, const bv_node *node, const bv_value *in,
                                        bv_value *out) {
    operand a = {in[0], none, in[2]}, b = {in[1], none, in[3]};
    BV_TRY(read_matrices(p, &a, &b));
    return multiply(p, a, b, out);
}

/* From sums to codes. `y` has their scale and zero point. */
static bevel_status requantize(bv_planner *p, const operand *a, const operand *b, const bv_value *y,
                               bv_value *sums) {
    bv_value scales;
    BV_TRY(bv_apply_binary(p, "Mul", &a->scale, &b->scale, &scales));
    BV_TRY(bv_broadcast(p, &scales, sums->view.ndim, sums->view.shape, &scales));
    BV_TRY(bv_cast_value(p, sums, BV_F32, sums));
    BV_TRY(bv_apply_binary(p, "Mul", sums, &scales, sums));
    return bv_apply(p, &(bv_application){"QuantizeLinear", BV_OPERANDS(sums, &y[0], &y[1])}, sums);
}

static bevel_status plan_qlinear_matmul(bv_planner *p, const bv_node *node, const bv_value *in,
                                        bv_value *out) {
    operand a = {in[0], in[1], in[2]}, b = {in[3], in[4], in[5]};
    const bv_value *y = &in[6];
    BV_TRY(read_matrices(p, &a, &b));
    BV_TRY(bv_expect_type(p, &y[1], BV_BYTES));
    if (!suits_kernels(&a, &b) || !bv_are_known(&a.scale, &b.scale) ||
        !bv_are_known(&y[0], &y[1]) || !is_single(&y[0])) {
        BV_TRY(multiply(p, a, b, out));
        return requantize(p, &a, &b, y, out);
    }
    bv_qgemm_operand result = {y[1].view.type};
    BV_TRY(bv_known_tensor_qparams(p, result.type, &y[0], &y[1], &result.qparams));
    return multiply_on_kernels(p, &a, &b, result, out);
}

/* ---- Convolutions ---- */

/* im2col: gives [groups][pixels of the output][taps and channels], and the output's size. */
static bevel_status unfold(bv_planner *p, bv_node_window *w, int64_t groups, const operand *x,
                           int64_t size[2], bv_value *rows) {
    bv_value image = bv_as_image(&x->codes), pads;
    BV_TRY(bv_slide_window(bv_context_of(p), w, image.view.shape + 2, size));
    const int64_t amounts[] = {0, 0, w->before[0], w->before[1], 0, 0, w->after[0], w->after[1]};
    BV_TRY(bv_known_value(p, BV_I64, 1, (int64_t[]){BV_COUNT(amounts)}, amounts, &pads));
    BV_TRY(bv_in_order(p, &image, (int[]){0, 2, 3, 1}, &image));
    BV_TRY(
        bv_apply(p, &(bv_application){"Pad", BV_OPERANDS(&image, &pads, &x->zero_point)}, &image));
    const int64_t *from = image.view.strides, images = image.view.shape[0];
    const int64_t channels = image.view.shape[1] / groups;
    const int64_t shape[] = {groups,       images,       size[0], size[1],
                             w->kernel[0], w->kernel[1], channels};
    *rows = image;
    BV_TRY(bv_view_of_shape(bv_context_of(p), "the windows", image.view.type, BV_COUNT(shape),
                            shape, &rows->view));
    const int64_t strides[] = {channels * from[1],
                               from[0],
                               bv_min(w->stride[0], image.view.shape[2]) * from[2],
                               bv_min(w->stride[1], image.view.shape[3]) * from[3],
                               bv_min(w->dilation[0], image.view.shape[2]) * from[2],
                               bv_min(w->dilation[1], image.view.shape[3]) * from[3],
                               from[1]};
    memcpy(rows->view.strides, strides, sizeof strides);
    const int64_t pixels = bv_product(images, bv_product(size[0], size[1]));
    return bv_reshape(p, rows, 3,
                      (int64_t[]){groups, pixels, w->kernel[0] * w->kernel[1] * channels}, rows);
}

static bevel_status check_conv(bv_planner *p, const operand *x, const operand *w, int64_t groups) {
    bevel_context *context = bv_context_of(p);
    const bv_view *image = &x->codes.view, *weights = &w->codes.view;
    BV_TRY(check_operand(p, x));
    BV_TRY(check_operand(p, w));
    BV_TRY(bv_expect_ndim(context, image, weights->ndim, "as many as the weights have"));
    if (groups < 1 || weights->shape[0] % groups != 0 ||
        image->shape[1] != bv_product(weights->shape[1], groups))
        return BV_FAIL(
            context, BEVEL_ERROR_VALUE,
            "%" PRId64 " channels in %" PRId64 " group(s) do not suit weights of shape %s",
            image->shape[1], groups, bv_shape_text(weights->ndim, weights->shape).letters);
    if (!is_single(&x->scale) || !is_single(&x->zero_point))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "its input must have one scale and zero point");
    return BEVEL_OK;
}

static bevel_status convolve(bv_planner *p, const bv_node *node, operand x, operand w,
                             bv_value *out) {
    const bv_view weights = w.codes.view;
    const int64_t groups = bv_int_attribute(node, "group", 1);
    bv_node_window window;
    int64_t size[2];
    BV_TRY(
        bv_read_node_window(bv_context_of(p), node, weights.ndim - 2, weights.shape + 2, &window));
    BV_TRY(check_conv(p, &x, &w, groups));
    const int64_t images = x.codes.view.shape[0], columns = weights.shape[0] / groups;
    bv_value rows;
    BV_TRY(stand_up(p, &x.zero_point, 0));
    BV_TRY(stand_up(p, &w.zero_point, 0));
    BV_TRY(unfold(p, &window, groups, &x, size, &rows));
    x.codes = rows;
    w.codes = bv_as_image(&w.codes);
    w.codes = bv_permuted(&w.codes, (int[]){0, 2, 3, 1});
    BV_TRY(bv_reshape(p, &w.codes, 3, (int64_t[]){groups, columns, rows.view.shape[2]}, &w.codes));
    w.codes = bv_permuted(&w.codes, (int[]){0, 2, 1});
    if (!is_single(&w.zero_point))
        BV_TRY(bv_reshape(p, &w.zero_point, 3, (int64_t[]){groups, 1, columns}, &w.zero_point));
    BV_TRY(multiply(p, x, w, out));
    *out = bv_permuted(out, (int[]){1, 0, 2});
    BV_TRY(bv_reshape(p, out, 4, (int64_t[]){images, size[0], size[1], weights.shape[0]}, out));
    *out = bv_permuted(out, (int[]){0, 3, 1, 2});
    *out = bv_from_image(out, weights.ndim);
    return BEVEL_OK;
}

static bevel_status plan_conv_integer(bv_planner *p, const bv_node *node, const bv_value *in,
                                      bv_value *out) {
    return convolve(p, node, (operand){in[0], none, in[2]}, (operand){in[1], none, in[3]}, out);
}

static bevel_status plan_qlinear_conv(bv_planner *p, const bv_node *node, const bv_value *in,
                                      bv_value *out) {
    operand x = {in[0], in[1], in[2]}, w = {in[3], in[4], in[5]};
    bv_value bias = in[8];
    BV_TRY(convolve(p, node, x, w, out));
    const int axes = out->view.ndim - 2;
    if (bv_is_given(&bias)) {
        BV_TRY(bv_expect_shape(bv_context_of(p), &bias.view, 1, &out->view.shape[1],
                               "[output channels]"));
        BV_TRY(stand_up(p, &bias, axes));
        BV_TRY(bv_apply_binary(p, "Add", out, &bias, out));
    }
    BV_TRY(stand_up(p, &x.scale, 0));
    BV_TRY(stand_up(p, &w.scale, axes));
    return requantize(p, &x, &w, &in[6], out);
}

const bv_node_kind bv_integer_nodes[] = {
    {"ConvInteger", plan_conv_integer, 2, 4, 1, BV_WINDOW_ATTRIBUTES " group:int"},
    {"MatMulInteger", plan_matmul_integer, 2, 4, 1},
    {"QLinearConv", plan_qlinear_conv, 8, 9, 1, BV_WINDOW_ATTRIBUTES " group:int"},
    {"QLinearMatMul", plan_qlinear_matmul, 8, 8, 1},
    {0},
};
