/* Reductions, searches and softmax. */
#include "network/nodes/reduce.h"

#include <float.h>

#include "core/strides.h"
#include "network/nodes/elementwise.h"

enum { IMAGE_BANDS = 4, FEWEST_BANDED_PIXELS = 128 };

/* Variants, beside those of bv_line_reduction. */
enum { MEAN = BV_LINE_MIN + 1, L2, LOG_SUM, LOG_SUM_EXP };

/* ---- Layout ---- */

/* Fails if the chosen axes are apart, or out of their order. Axes of size 1 may be anywhere. */
static bool split_in_order(const bv_view *x, const int *order, unsigned axes,
                           bv_split_shape *shape) {
    *shape = (bv_split_shape){1, 1, 1};
    for (int place = 0, previous = -1; place < x->ndim; place++) {
        const int d = order[place];
        const bool is_chosen = axes >> d & 1;
        if (x->shape[d] == 1)
            continue;
        if (is_chosen && (d < previous || shape->inner != 1))
            return false;
        int64_t *size = is_chosen ? &shape->count : previous < 0 ? &shape->outer : &shape->inner;
        *size = bv_product(*size, x->shape[d]);
        previous = is_chosen ? d : previous;
    }
    return true;
}

bevel_status bv_line_up(bv_planner *p, const bv_value *x, unsigned axes, bv_lined_value *lined) {
    const int ndim = x->view.ndim;
    int *order = lined->order;
    bv_split_shape shape;
    bv_order_of(x, order);
    if (!split_in_order(&x->view, order, axes, &shape)) {
        int next = 0;
        for (int place = 0; place < ndim; place++)
            if (!(axes >> order[place] & 1))
                order[next++] = order[place];
        for (int d = 0; d < ndim; d++)
            if (axes >> d & 1)
                order[next++] = d;
        split_in_order(&x->view, order, axes, &shape);
    }
    if (shape.count == 1) /* columns, which vectorize */
        shape = (bv_split_shape){1, 1, x->view.count};
    const int64_t lines = bv_product(shape.outer, shape.inner);
    lined->axes = axes;
    lined->plan = lines > 0 && lines <= BV_MAX_BYTES ? bv_plan_lines(bv_context_of(p), shape)
                                                     : (bv_lines_plan){.schedule = {1, 0, 1}};
    return bv_in_order(p, x, order, &lined->value);
}

bevel_status bv_new_value_per_line(bv_planner *p, const bv_lined_value *lined, bv_type type,
                                   bv_value *out) {
    const bv_view *x = &lined->value.view;
    int64_t shape[BEVEL_MAX_DIMS] = {0};
    for (int d = 0; d < x->ndim; d++)
        shape[d] = lined->axes >> d & 1 ? 1 : x->shape[d];
    return bv_new_value(p, type, x->ndim, shape, lined->order, out);
}

bevel_status bv_expect_channels(bv_planner *p, const bv_value *x) {
    return x->view.ndim >= 2 ? BEVEL_OK
                             : bv_expect_ndim(bv_context_of(p), &x->view, 2, "[N, C, ...]");
}

/* ---- Reductions ---- */

typedef struct step {
    bv_lines_plan lines;
    int variant;
    bool is_last;
} step;

static bevel_status run_reduction(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    const step *s = plan;
    bv_run_line_reduction(context, &s->lines,
                          s->variant == MEAN ? BV_LINE_SUM : (bv_line_reduction)s->variant,
                          s->variant == MEAN, operands->type, operands[0].data, operands[1].data);
    return BEVEL_OK;
}

/* It keeps the axes. `out` may be x. */
static bevel_status reduce(bv_planner *p, int variant, const bv_value *x, unsigned axes,
                           bv_value *out) {
    bv_lined_value lined;
    BV_TRY(bv_line_up(p, x, axes, &lined));
    BV_TRY(bv_new_value_per_line(p, &lined, x->view.type, out));
    const step s = {lined.plan, variant};
    return bv_emit(p, &(bv_step_spec){run_reduction, BV_PLAN(s), BV_OPERANDS(&lined.value, out)});
}

/* The largest element is taken out first. It is clamped, so that an infinite one gives no NaN. */
static bevel_status log_sum_exp(bv_planner *p, const bv_value *x, unsigned axes, bv_value *out) {
    bv_value top, bounds[2];
    for (int i = 0; i < 2; i++) {
        const double sign = i ? 1 : -1;
        BV_TRY(bv_known_value(p, x->view.type, 0, x->view.shape,
                              x->view.type == BV_F32 ? (void *)&(float){(float)sign * FLT_MAX}
                                                     : &(double){sign * DBL_MAX},
                              &bounds[i]));
    }
    BV_TRY(reduce(p, BV_LINE_MAX, x, axes, &top));
    BV_TRY(bv_apply(p, &(bv_application){"Clip", BV_OPERANDS(&top, &bounds[0], &bounds[1])}, &top));
    BV_TRY(bv_apply(p, &(bv_application){"Sub", BV_OPERANDS(x, &top)}, out));
    BV_TRY(bv_apply(p, &(bv_application){"Exp", BV_OPERANDS(out)}, out));
    BV_TRY(reduce(p, BV_LINE_SUM, out, axes, out));
    BV_TRY(bv_apply(p, &(bv_application){"Log", BV_OPERANDS(out)}, out));
    return bv_apply(p, &(bv_application){"Add", BV_OPERANDS(out, &top)}, out);
}

/* The mean of an image is that of its bands' means. Each thread then reads the rows that it has
 * just written, where lines of whole channels would cross all the threads' caches. */
static bevel_status average_image(bv_planner *p, const bv_value *x, bv_value *out) {
    const int64_t *size = x->view.shape;
    const int64_t shape[] = {size[0], size[1], IMAGE_BANDS, size[2] * size[3] / IMAGE_BANDS};
    BV_TRY(bv_reshape(p, x, 4, shape, out));
    BV_TRY(reduce(p, MEAN, out, 1U << 3, out));
    return reduce(p, MEAN, out, 1U << 2, out);
}

static bool has_bands(const bv_view *x, unsigned axes) {
    return x->type == BV_F32 && x->count > 0 && x->ndim == 4 && axes == bv_axes_from(2, 4) &&
           x->shape[2] * x->shape[3] % IMAGE_BANDS == 0 &&
           x->shape[2] * x->shape[3] >= FEWEST_BANDED_PIXELS;
}

static bevel_status reduce_any(bv_planner *p, int variant, const bv_value *x, unsigned axes,
                               bv_value *out) {
    const bv_type type = x->view.type;
    const bool is_extreme = variant == BV_LINE_MAX || variant == BV_LINE_MIN,
               is_composed = variant >= L2;
    BV_TRY(bv_expect_type(p, x, is_extreme ? BV_ANY : BV_ANY & ~BV_BOOL));
    bv_value wide;
    BV_TRY(bv_cast_value(p, x,
                         type & BV_HALVES                ? BV_F32
                         : is_composed && type != BV_F32 ? BV_F64
                                                         : type,
                         &wide));
    if (variant == LOG_SUM_EXP) {
        BV_TRY(log_sum_exp(p, &wide, axes, out));
    } else if (is_composed) {
        BV_TRY(reduce(p, variant == L2 ? BV_LINE_SQUARES : BV_LINE_SUM, &wide, axes, out));
        BV_TRY(
            bv_apply(p, &(bv_application){variant == L2 ? "Sqrt" : "Log", BV_OPERANDS(out)}, out));
    } else if (variant == MEAN && has_bands(&wide.view, axes)) {
        BV_TRY(average_image(p, &wide, out));
    } else {
        BV_TRY(reduce(p, variant, &wide, axes, out));
    }
    return bv_cast_value(p, out, type, out);
}

static bevel_status plan_reduce(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    int64_t listed[BEVEL_MAX_DIMS];
    int count;
    unsigned axes;
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, listed, &count));
    BV_TRY(bv_read_axes(p, in->view.ndim, listed, count, &axes));
    if (count == 0 && !bv_int_attribute(node, "noop_with_empty_axes", 0))
        axes = bv_axes_from(0, in->view.ndim);
    BV_TRY(reduce_any(p, node->kind->variant, in, axes, out));
    bv_drop_axes(&out->view, bv_int_attribute(node, "keepdims", 1) ? 0 : axes);
    return BEVEL_OK;
}

static bevel_status plan_global_pool(bv_planner *p, const bv_node *node, const bv_value *in,
                                     bv_value *out) {
    BV_TRY(bv_expect_channels(p, in));
    return reduce_any(p, node->kind->variant, in, bv_axes_from(2, in->view.ndim), out);
}

/* ---- ArgMax and ArgMin ---- */

static bevel_status run_search(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    const step *s = plan;
    bv_run_line_search(context, &s->lines, s->variant == BV_LINE_MAX, s->is_last, operands->type,
                       operands[0].data, (int64_t *)operands[1].data);
    return BEVEL_OK;
}

static bevel_status plan_search(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    int axis;
    bv_lined_value lined;
    BV_TRY(bv_expect_type(p, in, BV_ANY & ~BV_HALVES));
    BV_TRY(bv_read_axis(p, in->view.ndim, bv_int_attribute(node, "axis", 0), &axis));
    BV_TRY(bv_line_up(p, in, 1U << axis, &lined));
    BV_TRY(bv_new_value_per_line(p, &lined, BV_I64, out));
    bv_drop_axes(&out->view, bv_int_attribute(node, "keepdims", 1) ? 0 : lined.axes);
    if (out->view.count == 0)
        return BEVEL_OK;
    if (in->view.count == 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "'%.100s' is empty along axis %d",
                       in->view.name, axis);
    const step s = {lined.plan, node->kind->variant,
                    bv_int_attribute(node, "select_last_index", 0)};
    return bv_emit(p, &(bv_step_spec){run_search, BV_PLAN(s), BV_OPERANDS(&lined.value, out)});
}

/* ---- Softmax ---- */

static bevel_status run_softmax(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    const step *s = plan;
    bv_run_line_softmax(context, &s->lines, s->variant, (const float *)operands[0].data,
                        (float *)operands[1].data);
    return BEVEL_OK;
}

static bevel_status plan_softmax(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    int axis;
    bv_lined_value lined;
    BV_TRY(bv_expect_type(p, in, BV_F32));
    BV_TRY(bv_read_axis(p, in->view.ndim, bv_int_attribute(node, "axis", -1), &axis));
    BV_TRY(bv_line_up(p, in, 1U << axis, &lined));
    BV_TRY(bv_new_value(p, BV_F32, in->view.ndim, in->view.shape, lined.order, out));
    const step s = {lined.plan, node->kind->variant};
    return out->view.count ? bv_emit(p, &(bv_step_spec){run_softmax, BV_PLAN(s),
                                                        BV_OPERANDS(&lined.value, out)})
                           : BEVEL_OK;
}

#define REDUCE(name, variant)                                                                      \
    { name, plan_reduce, 1, 2, 1, "keepdims:int noop_with_empty_axes:int", variant }
#define SEARCH(name, variant)                                                                      \
    { name, plan_search, 1, 1, 1, "axis:int keepdims:int select_last_index:int", variant }

const bv_node_kind bv_reduce_nodes[] = {
    REDUCE("ReduceSum", BV_LINE_SUM),
    REDUCE("ReduceMean", MEAN),
    REDUCE("ReduceMax", BV_LINE_MAX),
    REDUCE("ReduceMin", BV_LINE_MIN),
    REDUCE("ReduceProd", BV_LINE_PRODUCT),
    REDUCE("ReduceL1", BV_LINE_MAGNITUDES),
    REDUCE("ReduceL2", L2),
    REDUCE("ReduceSumSquare", BV_LINE_SQUARES),
    REDUCE("ReduceLogSum", LOG_SUM),
    REDUCE("ReduceLogSumExp", LOG_SUM_EXP),
    SEARCH("ArgMax", BV_LINE_MAX),
    SEARCH("ArgMin", BV_LINE_MIN),
    {"GlobalAveragePool", plan_global_pool, 1, 1, 1, NULL, MEAN},
    {"GlobalMaxPool", plan_global_pool, 1, 1, 1, NULL, BV_LINE_MAX},
    {"Softmax", plan_softmax, 1, 1, 1, "axis:int", false},
    {"LogSoftmax", plan_softmax, 1, 1, 1, "axis:int", true},
    {0},
};
