/* Kinds from 8-bit codes to codes, which passes/quantized_operators.c makes. Each scale is one
 * positive constant, and each zero point has the type of its codes.
 *
 *     Lookup(x, table[256]) gives the entry at each code's byte.
 *     QuantizedAdd and QuantizedMul(a, scale, zero point, b, scale, zero point, scale, zero point)
 *         broadcast, and with `relu` raise the result to 0.
 *     QuantizedMean(x, scale, zero point, scale, zero point) reduces `axes`, and without them all
 *         from the third on. */
#include "network/nodes/indexing.h"
#include "network/qparams.h"
#include "quantized/binary.h"
#include "quantized/lookup.h"
#include "quantized/reduce.h"

/* From a scale and the zero point after it. */
static bevel_status read_qparams(bv_planner *p, const bv_value *codes, const bv_value *scale,
                                 bv_qparams *qparams) {
    BV_TRY(bv_expect_type(p, codes, BV_BYTES));
    return bv_known_tensor_qparams(p, codes->view.type, scale, scale + 1, qparams);
}

/* ---- Lookup ---- */

static bevel_status run_lookup(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    bv_run_lookup(context, plan, (const uint8_t *)operands[0].data, (uint8_t *)operands[1].data);
    return BEVEL_OK;
}

static bevel_status plan_lookup(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    const uint8_t *table;
    int order[BEVEL_MAX_DIMS];
    bv_value x;
    BV_TRY(bv_expect_type(p, &in[0], BV_BYTES));
    BV_TRY(bv_expect_type(p, &in[1], BV_BYTES));
    BV_TRY(bv_expect_shape(bv_context_of(p), &in[1].view, 1, (int64_t[]){BEVEL_LOOKUP_SIZE},
                           "an entry for each code"));
    BV_TRY(bv_contents(p, &in[1], &table));
    bv_order_of(in, order);
    BV_TRY(bv_in_order(p, in, order, &x));
    BV_TRY(bv_new_value(p, in[1].view.type, x.view.ndim, x.view.shape, order, out));
    if (x.view.count == 0)
        return BEVEL_OK;
    bv_lookup_plan plan;
    bv_plan_lookup(bv_context_of(p), table, x.view.type, out->view.type, x.view.count, &plan);
    return bv_emit(p, &(bv_step_spec){run_lookup, BV_PLAN(plan), BV_OPERANDS(&x, out)});
}

/* ---- Add and Mul ---- */

static bevel_status run_binary(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    bv_run_binary(context, plan, (const uint8_t *)operands[0].data,
                  (const uint8_t *)operands[1].data, (uint8_t *)operands[2].data);
    return BEVEL_OK;
}

/* Permuted to the order of the result, and dense at its own size. */
static bevel_status arrange(bv_planner *p, const bv_value *given, const bv_view *out,
                            const int *order, bv_value *x) {
    BV_TRY(bv_broadcast(p, given, out->ndim, out->shape, x));
    for (int d = 0; d < out->ndim; d++)
        if (x->view.strides[d] == 0)
            *x = bv_sliced(x, d, 0, 1, 1);
    *x = bv_permuted(x, order);
    return bv_in_order(p, x, NULL, x);
}

static bevel_status plan_binary(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    enum { A, B = 3, OUT_SCALE = 6, OUT_ZERO_POINT };
    bv_qparams of_a, of_b, of_out;
    bevel_shape shape = {0};
    bv_value leader, a, b;
    BV_TRY(read_qparams(p, &in[A], &in[A + 1], &of_a));
    BV_TRY(read_qparams(p, &in[B], &in[B + 1], &of_b));
    BV_TRY(read_qparams(p, &in[OUT_ZERO_POINT], &in[OUT_SCALE], &of_out));
    of_out.lowest = bv_int_attribute(node, "relu", 0) ? (uint8_t)of_out.zero_point : 0;
    BV_TRY(bv_join_shape(p, &in[A], &shape));
    BV_TRY(bv_join_shape(p, &in[B], &shape));
    BV_TRY(bv_broadcast(p, &in[in[B].view.count > in[A].view.count ? B : A], shape.ndim,
                        shape.sizes, &leader));
    int order[BEVEL_MAX_DIMS];
    bv_order_of(&leader, order);
    BV_TRY(bv_new_value(p, in[OUT_ZERO_POINT].view.type, shape.ndim, shape.sizes, order, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    BV_TRY(arrange(p, &in[A], &out->view, order, &a));
    BV_TRY(arrange(p, &in[B], &out->view, order, &b));
    const bv_value y = bv_permuted(out, order);
    const bv_binary_formula formula = bv_binary_formula_of(node->kind->variant, of_a, of_b, of_out);
    bv_binary_plan plan;
    bv_plan_binary(bv_context_of(p), &formula, &a.view, &b.view, &y.view, &plan);
    return bv_emit(p, &(bv_step_spec){run_binary, BV_PLAN(plan), BV_OPERANDS(&a, &b, &y)});
}

/* ---- Mean ---- */

static bevel_status run_mean(bevel_context *context, const void *plan, const bv_view *operands,
                             void *scratch) {
    bv_run_qreduce(context, plan, (const uint8_t *)operands[0].data, (uint8_t *)operands[1].data,
                   scratch);
    return BEVEL_OK;
}

static bevel_status read_reduced_axes(bv_planner *p, const bv_node *node, const bv_value *x,
                                      unsigned *reduced) {
    const int64_t *axes, count = bv_ints_attribute(node, "axes", &axes);
    if (count > 0)
        return bv_read_axes(p, x->view.ndim, axes, (int)bv_min(count, BEVEL_MAX_DIMS + 1), reduced);
    *reduced = ((1U << x->view.ndim) - 1) & ~3U;
    return bv_expect_dims(p, x, 2, BEVEL_MAX_DIMS);
}

/* The order of x in memory, but with the reduced axes side by side. */
static bv_split_shape gather_axes(const bv_value *x, unsigned reduced, int *order) {
    int own[BEVEL_MAX_DIMS], placed = 0, first = 0;
    int64_t sizes[3] = {1, 1, 1};
    bv_order_of(x, own);
    while (first < x->view.ndim && !(reduced >> own[first] & 1))
        first++;
    for (int part = 0; part < 3; part++)
        for (int i = 0; i < x->view.ndim; i++)
            if ((reduced >> own[i] & 1 ? 1 : i < first ? 0 : 2) == part) {
                order[placed++] = own[i];
                sizes[part] = bv_product(sizes[part], x->view.shape[own[i]]);
            }
    return (bv_split_shape){sizes[0], sizes[1], sizes[2]};
}

static bevel_status plan_mean(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    bv_qparams of_x, of_out;
    unsigned reduced;
    int order[BEVEL_MAX_DIMS];
    bv_value x, y;
    BV_TRY(read_qparams(p, &in[0], &in[1], &of_x));
    BV_TRY(read_qparams(p, &in[4], &in[3], &of_out));
    BV_TRY(read_reduced_axes(p, node, in, &reduced));
    const bv_split_shape split = gather_axes(in, reduced, order);
    bevel_shape kept = bv_shape_of(&in->view), dropped = {0};
    for (int d = 0; d < kept.ndim; d++)
        if (reduced >> d & 1)
            kept.sizes[d] = 1;
        else
            dropped.sizes[dropped.ndim++] = kept.sizes[d];
    BV_TRY(bv_new_value(p, in[4].view.type, kept.ndim, kept.sizes, order, &y));
    if (y.view.count > 0 && split.count == 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' is empty, and no code stands for its mean", in->view.name);
    if (y.view.count > 0) {
        bv_qreduce_plan plan;
        BV_TRY(bv_in_order(p, in, order, &x));
        bv_plan_mean(bv_context_of(p), split, of_x, 1 / (float)split.count, of_out, &plan);
        BV_TRY(bv_emit(p, &(bv_step_spec){run_mean, BV_PLAN(plan), .scratch = plan.scratch,
                                          BV_OPERANDS(&x, &y)}));
    }
    const bevel_shape *shape = bv_int_attribute(node, "keepdims", 1) ? &kept : &dropped;
    return bv_reshape(p, &y, shape->ndim, shape->sizes, out);
}

const bv_node_kind bv_codes_nodes[] = {
    {"Lookup", plan_lookup, 2, 2, 1},
    {"QuantizedAdd", plan_binary, 8, 8, 1, "relu:int", false},
    {"QuantizedMean", plan_mean, 5, 5, 1, "axes:ints keepdims:int"},
    {"QuantizedMul", plan_binary, 8, 8, 1, "relu:int", true},
    {0},
};
