/* How the features of a recommender interact:
 *
 *     DotInteraction(first[samples, dim], others[samples, rows * dim]) gives, as DLRM does, `first`
 *         and then the dot product of each two of its 1 + rows rows i < j, i changing slowest.
 *     CrossInteraction(x, gate, y), all of one shape, gives DCNv2's x * gate + y, rounded once. */
#include "dense/interaction.h"

#include "network/nodes/indexing.h"

static bevel_status read_floats(bv_planner *p, const bv_value *in, int count, bv_value *dense) {
    for (int i = 0; i < count; i++) {
        BV_TRY(bv_expect_type(p, &in[i], BV_F32));
        BV_TRY(bv_in_order(p, &in[i], NULL, &dense[i]));
    }
    return BEVEL_OK;
}

static bevel_status run_dot(bevel_context *context, const void *plan, const bv_view *operands,
                            void *scratch) {
    bv_run_dot_interaction(context, plan, (const float *)operands[0].data,
                           (const float *)operands[1].data, (float *)operands[2].data, scratch);
    return BEVEL_OK;
}

static bevel_status plan_dot(bv_planner *p, const bv_node *node, const bv_value *in,
                             bv_value *out) {
    BV_TRY(bv_expect_dims(p, &in[0], 2, 2));
    BV_TRY(bv_expect_dims(p, &in[1], 2, 2));
    const int64_t samples = in[0].view.shape[0], dim = in[0].view.shape[1];
    const int64_t width = in[1].view.shape[1];
    if (in[1].view.shape[0] != samples || dim == 0 || width == 0 || width % dim != 0 ||
        width > INT32_MAX)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' has shape %s, expected [%" PRId64 ", a multiple of %" PRId64 "]",
                       in[1].view.name, bv_shape_text(2, in[1].view.shape).letters, samples, dim);
    bv_value x[2];
    bv_dot_interaction_plan plan;
    BV_TRY(read_floats(p, in, 2, x));
    bv_plan_dot_interaction(bv_context_of(p), samples, 1 + width / dim, dim, &plan);
    BV_TRY(bv_new_value(p, BV_F32, 2, (int64_t[]){samples, plan.out_width}, NULL, out));
    return bv_emit(p, &(bv_step_spec){run_dot, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(&x[0], &x[1], out)});
}

static bevel_status run_cross(bevel_context *context, const void *plan, const bv_view *operands,
                              void *scratch) {
    bv_cross_interaction(context, (const float *)operands[0].data, (const float *)operands[1].data,
                         (const float *)operands[2].data, operands[3].count,
                         (float *)operands[3].data);
    return BEVEL_OK;
}

static bevel_status plan_cross(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    bv_value x[3];
    for (int i = 1; i < 3; i++)
        BV_TRY(bv_expect_shape(bv_context_of(p), &in[i].view, in->view.ndim, in->view.shape,
                               "that of x"));
    BV_TRY(read_floats(p, in, 3, x));
    /* In place of the gate, which is still in cache. */
    if (bv_is_spent(p, &x[1]))
        *out = x[1];
    else
        BV_TRY(bv_new_value(p, BV_F32, in->view.ndim, in->view.shape, NULL, out));
    return bv_emit(p, &(bv_step_spec){run_cross, BV_OPERANDS(&x[0], &x[1], &x[2], out)});
}

const bv_node_kind bv_interaction_nodes[] = {
    {"CrossInteraction", plan_cross, 3, 3, 1},
    {"DotInteraction", plan_dot, 2, 2, 1},
    {0},
};
