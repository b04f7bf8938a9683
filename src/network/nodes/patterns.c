/* The nodes that make regular tensors, such as positions and masks. */
#include <math.h>

#include "core/axes.h"
#include "core/copy.h"
#include "network/nodes/indexing.h"

enum { NUMBERS = BV_ANY & ~(BV_HALVES | BV_BOOL) };

/* ConstantOfShape(shape, value). */
static bevel_status plan_constant_of_shape(bv_planner *p, const bv_node *node, const bv_value *in,
                                           bv_value *out) {
    bevel_shape shape;
    BV_TRY(bv_read_ints(p, &in[0], BEVEL_MAX_DIMS, shape.sizes, &shape.ndim));
    BV_TRY(bv_is_given(&in[1]) ? bv_reshape(p, &in[1], 0, NULL, out)
                               : bv_known_value(p, BV_F32, 0, NULL, &(float){0}, out));
    return bv_broadcast(p, out, shape.ndim, shape.sizes, out);
}

/* ---- Range ---- */

typedef struct range_plan {
    double start, delta;
    uint64_t whole_start, whole_delta;
} range_plan;

static bevel_status run_range(bevel_context *context, const void *argument, const bv_view *out,
                              void *scratch) {
    const range_plan *plan = argument;
    for (int64_t i = 0; i < out->count; i++)
        if (out->type == BV_F32)
            ((float *)out->data)[i] = (float)(plan->start + (double)i * plan->delta);
        else if (out->type == BV_F64)
            ((double *)out->data)[i] = plan->start + (double)i * plan->delta;
        else
            bv_store_integer(out->type, out->data + i * out->strides[0],
                             (int64_t)(plan->whole_start + (uint64_t)i * plan->whole_delta));
    return BEVEL_OK;
}

/* In unsigned arithmetic, since the distance need not fit int64. */
static int64_t count_whole_steps(int64_t start, int64_t limit, int64_t delta) {
    const uint64_t stride = delta > 0 ? (uint64_t)delta : -(uint64_t)delta;
    if (stride == 0 || (delta > 0 ? limit <= start : limit >= start))
        return 0;
    const uint64_t distance = (uint64_t)bv_max(start, limit) - (uint64_t)bv_min(start, limit);
    const uint64_t steps = (distance - 1) / stride;
    return steps < BV_MAX_BYTES ? (int64_t)steps + 1 : INT64_MAX;
}

static bevel_status plan_range(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    enum { START, LIMIT, DELTA };
    const bv_type type = in->view.type;
    double real[3];
    int64_t whole[3] = {0};
    BV_TRY(bv_expect_type(p, in, BV_INTEGERS | BV_F32 | BV_F64));
    for (int i = 0; i < 3; i++) {
        const void *number;
        BV_TRY(bv_expect_type(p, &in[i], type));
        BV_TRY(bv_expect_dims(p, &in[i], 0, 1));
        if (in[i].view.count != 1)
            return bv_read_number(p, &in[i], &real[i]); /* which refuses it */
        BV_TRY(bv_contents(p, &in[i], &number));
        real[i] = bv_load_number(type, number);
        whole[i] = type & BV_INTEGERS ? bv_load_integer(type, number) : 0;
    }
    const double steps = ceil((real[LIMIT] - real[START]) / real[DELTA]);
    if (!isfinite(steps))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "there is no range from %g to %g in steps of %g", real[START], real[LIMIT],
                       real[DELTA]);
    const int64_t count = type & BV_INTEGERS
                              ? count_whole_steps(whole[START], whole[LIMIT], whole[DELTA])
                              : (int64_t)fmin(fmax(steps, 0), 0x1p62);
    const range_plan plan = {real[START], real[DELTA], whole[START], whole[DELTA]};
    BV_TRY(bv_new_value(p, type, 1, &count, NULL, out));
    return bv_emit(p, &(bv_step_spec){run_range, BV_PLAN(plan), BV_OPERANDS(out)});
}

/* ---- Bands of matrices ---- */

/* The diagonals from `low` to before `high` are kept, and the rest is zero. */
typedef struct band_plan {
    int64_t low, high;
} band_plan;

static bevel_status run_band(bevel_context *context, const void *argument, const bv_view *operands,
                             void *scratch) {
    const band_plan *plan = argument;
    const bv_view *out = &operands[1];
    const int64_t height = out->shape[out->ndim - 2], width = out->shape[out->ndim - 1];
    const int64_t size = bv_type_size(out->type);
    bv_copy(context, &operands[0], out);
    for (int64_t row = 0; row * width < out->count; row++) {
        char *to = out->data + row * width * size;
        const int64_t end = bv_clamp(row % height + plan->high, 0, width);
        memset(to, 0, bv_clamp(row % height + plan->low, 0, width) * size);
        memset(to + end * size, 0, (width - end) * size);
    }
    return BEVEL_OK;
}

static bevel_status emit_band(bv_planner *p, const bv_value *x, band_plan plan, bv_value *out) {
    BV_TRY(bv_new_value(p, x->view.type, x->view.ndim, x->view.shape, NULL, out));
    return bv_emit(p, &(bv_step_spec){run_band, BV_PLAN(plan), BV_OPERANDS(x, out)});
}

static bevel_status plan_trilu(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    int64_t k = 0;
    int count;
    BV_TRY(bv_expect_dims(p, in, 2, BEVEL_MAX_DIMS));
    BV_TRY(bv_read_ints(p, &in[1], 1, &k, &count));
    k = bv_clamp(k, -BV_MAX_BYTES, BV_MAX_BYTES);
    return emit_band(p, in,
                     bv_int_attribute(node, "upper", 1) ? (band_plan){k, BV_MAX_BYTES}
                                                        : (band_plan){-BV_MAX_BYTES, k + 1},
                     out);
}

static bevel_status plan_eye_like(bv_planner *p, const bv_node *node, const bv_value *in,
                                  bv_value *out) {
    const int64_t k = bv_clamp(bv_int_attribute(node, "k", 0), -BV_MAX_BYTES, BV_MAX_BYTES);
    bv_value one;
    BV_TRY(bv_expect_dims(p, in, 2, 2));
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){1}, &one));
    if (bv_find_attribute(node, "dtype"))
        BV_TRY(bv_apply(
            p,
            &(bv_application){"Cast", BV_OPERANDS(&one),
                              BV_ATTRIBUTES(BV_INT("to", bv_int_attribute(node, "dtype", 0)))},
            &one));
    else
        BV_TRY(bv_apply(p, &(bv_application){"CastLike", BV_OPERANDS(&one, in)}, &one));
    BV_TRY(bv_broadcast(p, &one, 2, in->view.shape, &one));
    return emit_band(p, &one, (band_plan){k, k + 1}, out);
}

/* ---- OneHot ---- */

/* An index out of range leaves its line all `off`, which the output already holds. */
static bevel_status run_one_hot(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    const bv_view *indices = &operands[0], *on = &operands[1], *out = &operands[2];
    const bv_split_shape shape = bv_split_at(out, *(const int *)plan);
    const int64_t size = bv_type_size(out->type);
    for (int64_t i = 0; i < indices->count; i++) {
        const double given =
            bv_load_number(indices->type, bv_address_in(indices, indices->ndim, i));
        int64_t index = fabs(given) < 0x1p62 ? (int64_t)given : INT64_MAX;
        if (!bv_wrap_index(&index, shape.count))
            continue;
        const int64_t at = (i / shape.inner * shape.count + index) * shape.inner + i % shape.inner;
        bv_move_bytes(out->data + at * size, on->data, size);
    }
    return BEVEL_OK;
}

static bevel_status plan_one_hot(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    const bv_view *indices = &in[0].view;
    bevel_shape shape = {0};
    double depth = 0;
    int axis;
    BV_TRY(bv_read_axis(p, indices->ndim + 1, bv_int_attribute(node, "axis", -1), &axis));
    BV_TRY(bv_read_number(p, &in[1], &depth));
    if (!(depth >= 1 && depth < 0x1p62))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "depth is %g", depth);
    BV_TRY(bv_expect_shape(bv_context_of(p), &in[2].view, 1, (int64_t[]){2}, "[off, on]"));
    BV_TRY(bv_append_sizes(p, &shape, indices->shape, axis));
    BV_TRY(bv_append_sizes(p, &shape, &(int64_t){(int64_t)depth}, 1));
    BV_TRY(bv_append_sizes(p, &shape, indices->shape + axis, indices->ndim - axis));
    BV_TRY(bv_new_value(p, in[2].view.type, shape.ndim, shape.sizes, NULL, out));
    bv_value off = bv_sliced(&in[2], 0, 0, 1, 1), on = bv_sliced(&in[2], 0, 1, 1, 1);
    BV_TRY(bv_broadcast(p, &off, shape.ndim, shape.sizes, &off));
    BV_TRY(bv_copy_into(p, &off, out));
    return bv_emit(p, &(bv_step_spec){run_one_hot, BV_PLAN(axis), BV_OPERANDS(in, &on, out)});
}

/* ---- CumSum ---- */

static void add_to(bv_type type, char *to, const char *from, int64_t count) {
    const int64_t size = bv_type_size(type);
    if (type == BV_F32)
        for (int64_t i = 0; i < count; i++)
            ((float *)to)[i] += ((const float *)from)[i];
    else if (type == BV_F64)
        for (int64_t i = 0; i < count; i++)
            ((double *)to)[i] += ((const double *)from)[i];
    else
        for (int64_t at = 0; at < count * size; at += size)
            bv_store_integer(type, to + at,
                             (int64_t)((uint64_t)bv_load_integer(type, to + at) +
                                       (uint64_t)bv_load_integer(type, from + at)));
}

/* In place. The axes after that of the plan are dense. */
static bevel_status run_cum_sum(bevel_context *context, const void *plan, const bv_view *out,
                                void *scratch) {
    const int axis = *(const int *)plan;
    const bv_split_shape shape = bv_split_at(out, axis);
    const int64_t step = out->strides[axis];
    for (int64_t outer = 0; outer < shape.outer; outer++) {
        char *line = bv_address_in(out, axis, outer);
        for (int64_t i = 1; i < shape.count; i++)
            add_to(out->type, line + i * step, line + (i - 1) * step, shape.inner);
    }
    return BEVEL_OK;
}

static bevel_status plan_cum_sum(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    int64_t given = INT64_MAX;
    int count, axis;
    BV_TRY(bv_expect_type(p, in, NUMBERS));
    BV_TRY(bv_read_ints(p, &in[1], 1, &given, &count));
    BV_TRY(bv_read_axis(p, in->view.ndim, given, &axis));
    BV_TRY(bv_new_value(p, in->view.type, in->view.ndim, in->view.shape, NULL, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    const int64_t size = in->view.shape[axis];
    const int64_t step = bv_int_attribute(node, "reverse", 0) ? -1 : 1;
    const int64_t first = step > 0 ? 0 : size - 1;
    const bool is_exclusive = bv_int_attribute(node, "exclusive", 0) != 0;
    const bv_value from = bv_sliced(in, axis, first, size - is_exclusive, step);
    const bv_value to =
        bv_sliced(out, axis, first + is_exclusive * step, size - is_exclusive, step);
    if (is_exclusive) {
        const bv_value head = bv_sliced(out, axis, first, 1, 1);
        bv_value zero;
        BV_TRY(bv_known_value(p, in->view.type, 0, NULL, &(int64_t){0}, &zero));
        BV_TRY(bv_broadcast(p, &zero, head.view.ndim, head.view.shape, &zero));
        BV_TRY(bv_copy_into(p, &zero, &head));
    }
    BV_TRY(bv_copy_into(p, &from, &to));
    return bv_emit(p, &(bv_step_spec){run_cum_sum, BV_PLAN(axis), BV_OPERANDS(&to)});
}

const bv_node_kind bv_patterns_nodes[] = {
    {"ConstantOfShape", plan_constant_of_shape, 1, 2, 1},
    {"CumSum", plan_cum_sum, 2, 2, 1, "exclusive:int reverse:int"},
    {"EyeLike", plan_eye_like, 1, 1, 1, "dtype:int k:int"},
    {"OneHot", plan_one_hot, 3, 3, 1, "axis:int"},
    {"Range", plan_range, 3, 3, 1, "stash_type:int"},
    {"Trilu", plan_trilu, 1, 2, 1, "upper:int"},
    {0},
};
