/* MaxPool and AveragePool. */
#include "dense/pool.h"

#include <math.h>

#include "core/axes.h"
#include "network/nodes/indexing.h"
#include "network/window.h"
#include "quantized/pooling.h"

enum { MAXIMUM, AVERAGE };

/* Entry `index` of a list that has `count` if it is given. `value` has the default. */
static bevel_status read_entry(bevel_context *context, const bv_node *node, const char *name,
                               int count, int index, int least, int64_t *value) {
    const int64_t *values, given = bv_ints_attribute(node, name, &values);
    if (given != 0 && given != count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has %" PRId64 " entries, expected %d", name,
                       given, count);
    *value = given ? values[index] : *value;
    if (*value < least || *value > INT32_MAX)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s holds %" PRId64 ", expected %d to 2^31 - 1",
                       name, *value, least);
    return BEVEL_OK;
}

/* Replaces the size along spatial axis d by the number of windows. */
static bevel_status read_slide(bevel_context *context, const bv_node *node, int dims, int d,
                               bv_pool_slide *s, int64_t *size) {
    int padding;
    *s = (bv_pool_slide){0, 1, 1, 0, 0, bv_int_attribute(node, "count_include_pad", 0) != 0};
    BV_TRY(bv_choice_attribute(context, node, "auto_pad", bv_auto_pad_names, &padding));
    BV_TRY(read_entry(context, node, "kernel_shape", dims, d, 1, &s->kernel));
    BV_TRY(read_entry(context, node, "strides", dims, d, 1, &s->stride));
    BV_TRY(read_entry(context, node, "dilations", dims, d, 1, &s->dilation));
    const int64_t reach = (s->kernel - 1) * s->dilation + 1;
    if (padding == BV_PAD_NOTSET) {
        BV_TRY(read_entry(context, node, "pads", 2 * dims, d, 0, &s->padding_before));
        BV_TRY(read_entry(context, node, "pads", 2 * dims, dims + d, 0, &s->padding_after));
    } else if (padding != BV_PAD_VALID) {
        const int64_t total =
            bv_max((bv_ceil_div(*size, s->stride) - 1) * s->stride + reach - *size, 0);
        s->padding_before = (total + (padding == BV_PAD_LOWER)) / 2;
        s->padding_after = total - s->padding_before;
    }
    const bool rounds_up = bv_int_attribute(node, "ceil_mode", 0) != 0;
    const int64_t padded = *size + s->padding_before + s->padding_after;
    const int64_t slack = padded - reach + (rounds_up ? s->stride - 1 : 0);
    if (slack < 0 || *size == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a window of %" PRId64 " does not fit a size of %" PRId64 ", or %" PRId64
                       " with its padding",
                       reach, *size, padded);
    /* Rounding up adds no window that starts past the image. */
    const int64_t last = slack / s->stride;
    *size = last + !(rounds_up && last * s->stride >= *size + s->padding_before);
    return BEVEL_OK;
}

static bevel_status run_floats(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    bv_run_float_pool(context, plan, (const float *)operands[0].data, (float *)operands[1].data);
    return BEVEL_OK;
}

static bevel_status run_codes(bevel_context *context, const void *plan, const bv_view *operands,
                              void *scratch) {
    bv_run_pooling(context, plan, (const uint8_t *)operands[0].data, (uint8_t *)operands[1].data,
                   scratch);
    return BEVEL_OK;
}

static bevel_status emit_codes(bv_planner *p, const bv_float_pool_plan *geometry, const bv_value *x,
                               const bv_value *out) {
    bv_pooling_plan plan;
    bv_plan_pooling_along(bv_context_of(p), geometry->windows, false, 0, &geometry->x,
                          (bv_qparams){.flip = bv_flip_of(x->view.type)}, &geometry->out, &plan);
    return bv_emit(
        p, &(bv_step_spec){run_codes, BV_PLAN(plan), .scratch = plan.scratch, BV_OPERANDS(x, out)});
}

/* ---- Maxima with their indices: plain code on planar images ---- */

typedef struct search_plan {
    bv_float_pool_plan pool;
    bool is_column_major;
} search_plan;

/* The first largest in the window of output `at` of a plane, or -1 if that misses the plane. */
static int64_t find_largest(const bv_float_pool_plan *pool, bv_type type, const char *plane,
                            int64_t at) {
    bv_pool_span spans[3];
    for (int axis = 2; axis >= 0; at /= pool->out.sizes[axis--])
        spans[axis] = pool->windows[axis].spans[at % pool->out.sizes[axis]];
    int64_t best = -1;
    double largest = 0;
    for (int64_t tap = 0; tap < spans[0].count * spans[1].count * spans[2].count; tap++) {
        int64_t index = 0, rest = tap, stride = 1;
        for (int axis = 2; axis >= 0; rest /= spans[axis].count, stride *= pool->x.sizes[axis--])
            index += (spans[axis].first + rest % spans[axis].count * pool->windows[axis].dilation) *
                     stride;
        const double x = bv_load_number(type, plane + index * bv_type_size(type));
        if (best < 0 || x > largest || (isnan(x) && !isnan(largest))) {
            best = index;
            largest = x;
        }
    }
    return best;
}

static bevel_status run_search(bevel_context *context, const void *argument,
                               const bv_view *operands, void *scratch) {
    const search_plan *plan = argument;
    const bv_view *x = &operands[0], *out = &operands[1];
    const int64_t *from = plan->pool.x.sizes, *to = plan->pool.out.sizes;
    const int64_t size = bv_type_size(x->type), outputs = to[0] * to[1] * to[2];
    for (int64_t i = 0; i < out->count; i++) {
        const int64_t first = i / outputs * from[0] * from[1] * from[2];
        int64_t at = find_largest(&plan->pool, x->type, x->data + first * size, i % outputs);
        if (at >= 0)
            bv_move_bytes(out->data + i * size, x->data + (first + at) * size, size);
        else if (x->type == BV_F32)
            ((float *)out->data)[i] = -INFINITY;
        else
            bv_store_integer(x->type, out->data + i, x->type == BV_I8 ? INT8_MIN : 0);
        if (plan->is_column_major && at >= 0)
            at = (at % from[2] * from[1] + at / from[2] % from[1]) * from[0] +
                 at / from[2] / from[1];
        if (operands[2].data)
            ((int64_t *)operands[2].data)[i] = at < 0 ? -1 : first + at;
    }
    return BEVEL_OK;
}

static bevel_status plan_pool(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    bevel_context *context = bv_context_of(p);
    const bool is_max = node->kind->variant == MAXIMUM;
    const bool searches = node->output_count > 1;
    BV_TRY(bv_expect_type(p, in, is_max ? BV_F32 | BV_BYTES : BV_F32));
    BV_TRY(bv_expect_dims(p, in, 3, 5));
    bevel_shape shape = bv_shape_of(&in->view);
    const int dims = shape.ndim - 2;
    const bv_images unit = {shape.sizes[0], {1, 1, 1}, shape.sizes[1]};
    bv_float_pool_plan plan = {unit, unit};
    bv_pool_slide slides[3] = {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}};
    for (int d = 0, axis = 3 - dims; d < dims; d++, axis++) {
        plan.x.sizes[axis] = shape.sizes[2 + d];
        BV_TRY(read_slide(context, node, dims, d, &slides[axis], &shape.sizes[2 + d]));
        plan.out.sizes[axis] = shape.sizes[2 + d];
    }
    int order[BEVEL_MAX_DIMS];
    bv_channels_last_order(shape.ndim, order);
    for (int i = 0; i < node->output_count; i++)
        BV_TRY(bv_new_value(p, i == 0 ? in->view.type : BV_I64, shape.ndim, shape.sizes,
                            searches ? NULL : order, &out[i]));
    if (out->view.count == 0)
        return BEVEL_OK;
    for (int axis = 0; axis < 3; axis++)
        BV_TRY(bv_plan_pool_axis(context, &slides[axis], plan.x.sizes[axis], plan.out.sizes[axis],
                                 &plan.windows[axis]));
    bv_value x;
    if (searches) {
        const search_plan search = {plan, bv_int_attribute(node, "storage_order", 0) != 0};
        BV_TRY(bv_in_order(p, in, NULL, &x));
        return bv_emit(
            p, &(bv_step_spec){run_search, BV_PLAN(search),
                               BV_OPERANDS(&x, out, node->output_count > 1 ? &out[1] : NULL)});
    }
    if (in->view.type != BV_F32) {
        BV_TRY(bv_in_order(p, in, order, &x));
        return emit_codes(p, &plan, &x, out);
    }
    BV_TRY(bv_in_rows(p, in, order, 1, &x, &plan.pixel_stride));
    plan.pixel_stride /= (int64_t)sizeof(float);
    bv_plan_float_pool(context, is_max, &plan);
    return bv_emit(p, &(bv_step_spec){run_floats, BV_PLAN(plan), BV_OPERANDS(&x, out)});
}

const bv_node_kind bv_pool_nodes[] = {
    {"AveragePool", plan_pool, 1, 1, 1, BV_WINDOW_ATTRIBUTES " ceil_mode:int count_include_pad:int",
     AVERAGE},
    {"MaxPool", plan_pool, 1, 1, 2, BV_WINDOW_ATTRIBUTES " ceil_mode:int storage_order:int",
     MAXIMUM},
    {0},
};
