/* DFT and STFT. The last axis holds a real number, or the two parts of a complex one. */
#include "dense/fourier.h"

#include "core/axes.h"
#include "image/window.h"
#include "network/nodes/elementwise.h"
#include "network/nodes/indexing.h"

static bevel_status fill_tables(bevel_context *context, const void *plan, const bv_view *tables,
                                void *scratch) {
    bv_fill_fourier_tables(plan, (double *)tables->data, scratch);
    return BEVEL_OK;
}

static bevel_status run_fourier(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    bv_run_fourier(context, plan, (const double *)operands[0].data, &operands[1], &operands[2],
                   scratch);
    return BEVEL_OK;
}

/* `size` has the default. */
static bevel_status read_size(bv_planner *p, const bv_value *x, const char *name, int64_t *size) {
    BV_TRY(bv_read_ints(p, x, 1, size, &(int){0}));
    if (*size >= 1 && *size <= BV_LONGEST_SIDE)
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "%s is %" PRId64 ", expected 1 to 2^24",
                   name, *size);
}

static bevel_status transform(bv_planner *p, bv_fourier_plan plan, bool is_one_sided, int axis,
                              bv_value x, bv_value *out) {
    bevel_shape shape = bv_shape_of(&x.view);
    const int last = shape.ndim - 1;
    const int64_t parts = shape.sizes[last];
    BV_TRY(bv_expect_type(p, &x, BV_F32));
    if (axis == last || (is_one_sided ? parts != 1 + plan.is_inverse : parts != 1 && parts != 2))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' has shape %s, expected %s after axis %d", x.view.name,
                       bv_shape_text(shape.ndim, shape.sizes).letters,
                       !is_one_sided     ? "a last size of 1 or 2"
                       : plan.is_inverse ? "a last size of 2"
                                         : "a last size of 1",
                       axis);
    plan.is_hermitian = is_one_sided && plan.is_inverse;
    shape.sizes[axis] = is_one_sided && !plan.is_inverse ? plan.length / 2 + 1 : plan.length;
    shape.sizes[last] = plan.is_hermitian ? 1 : 2;
    BV_TRY(bv_new_value(p, BV_F32, shape.ndim, shape.sizes, NULL, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    bv_axis_order order = bv_plain_order();
    bv_move_place(&order, axis, last - 1);
    const bv_value y = bv_permuted(out, order.axes);
    x = bv_permuted(&x, order.axes);
    bv_plan_fourier(bv_context_of(p), y.view.count / shape.sizes[axis] / shape.sizes[last], &plan);
    bv_value tables;
    const bv_step_spec fill = {fill_tables, BV_PLAN(plan), plan.scratch, BV_OPERANDS(&tables)};
    BV_TRY(bv_precompute(p, BV_F64, 1, &plan.table_doubles, &fill, &tables));
    return bv_emit(
        p, &(bv_step_spec){run_fourier, BV_PLAN(plan), plan.scratch, BV_OPERANDS(&tables, &x, &y)});
}

static bevel_status plan_dft(bv_planner *p, const bv_node *node, const bv_value *in,
                             bv_value *out) {
    const bool is_one_sided = bv_int_attribute(node, "onesided", 0) != 0;
    bv_fourier_plan plan = {.is_inverse = bv_int_attribute(node, "inverse", 0) != 0};
    int64_t given = -2;
    int axis;
    BV_TRY(bv_read_ints(p, &in[2], 1, &given, &(int){0}));
    BV_TRY(bv_read_axis(p, in->view.ndim, given, &axis));
    const int64_t size = in->view.shape[axis];
    plan.length = is_one_sided && plan.is_inverse ? 2 * (size - 1) : size;
    BV_TRY(read_size(p, &in[1], "dft_length", &plan.length));
    return transform(p, plan, is_one_sided, axis, *in, out);
}

static bevel_status plan_stft(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    bevel_context *context = bv_context_of(p);
    bv_value signal = *in, window = in[2];
    if (signal.view.ndim == 2) /* as torch exports it */
        BV_TRY(bv_reshape(p, in, 3, (int64_t[]){in->view.shape[0], in->view.shape[1], 1}, &signal));
    BV_TRY(bv_expect_ndim(context, &signal.view, 3, "[batch, samples, 1 or 2]"));
    const int64_t *shape = signal.view.shape, *strides = signal.view.strides;
    int64_t step = 0, length = bv_is_given(&window) ? window.view.count : shape[1];
    BV_TRY(read_size(p, &in[1], "frame_step", &step));
    BV_TRY(read_size(p, &in[3], "frame_length", &length));
    if (length > shape[1])
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " samples, and a frame takes %" PRId64,
                       in->view.name, shape[1], length);
    const int64_t count = (shape[1] - length) / step + 1;
    bv_value frames = signal;
    BV_TRY(bv_view_of_shape(context, in->view.name, in->view.type, 4,
                            (int64_t[]){shape[0], count, length, shape[2]}, &frames.view));
    const int64_t overlapping[] = {strides[0], count > 1 ? step * strides[1] : 0, strides[1],
                                   strides[2]};
    memcpy(frames.view.strides, overlapping, sizeof overlapping);
    if (bv_is_given(&window)) {
        BV_TRY(bv_reshape(p, &window, 2, (int64_t[]){length, 1}, &window));
        BV_TRY(bv_apply_binary(p, "Mul", &frames, &window, &frames));
    }
    return transform(p, (bv_fourier_plan){length}, bv_int_attribute(node, "onesided", 1) != 0, 2,
                     frames, out);
}

const bv_node_kind bv_fourier_nodes[] = {
    {"DFT", plan_dft, 1, 3, 1, "inverse:int onesided:int"},
    {"STFT", plan_stft, 2, 4, 1, "onesided:int"},
    {0},
};
