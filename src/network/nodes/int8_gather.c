/* Int8Gather, which int8/linear.h describes. */
#include "network/value.h"
#include "quantized/rotation.h"

static bevel_status run(bevel_context *context, const void *plan, const bv_view *operands,
                        void *scratch) {
    const bv_rotated_matrix rows = {operands[1].count, operands[2].shape[1],
                                    (int8_t *)operands[0].data, (float *)operands[1].data,
                                    (float *)operands[2].data};
    bv_run_unrotate(context, plan, &rows, (float *)operands[3].data, scratch);
    return BEVEL_OK;
}

static bevel_status gather(bv_planner *p, const bv_value *table, const bv_value *indices,
                           bv_value *rows) {
    BV_TRY(bv_apply(p, &(bv_application){"Gather", BV_OPERANDS(table, indices)}, rows));
    return bv_in_order(p, rows, NULL, rows);
}

static bevel_status plan_int8_gather(bv_planner *p, const bv_node *node, const bv_value *in,
                                     bv_value *out) {
    bevel_context *context = bv_context_of(p);
    int64_t features;
    BV_TRY(bv_check_rotated(context, &in[0].view, &in[2].view, &in[3].view, &features));
    bv_value codes, scales, terms;
    BV_TRY(gather(p, &in[0], &in[1], &codes));
    BV_TRY(gather(p, &in[2], &in[1], &scales));
    BV_TRY(bv_in_order(p, &in[3], NULL, &terms));
    bv_view result = codes.view;
    result.shape[result.ndim - 1] = features;
    BV_TRY(bv_new_value(p, BV_F32, result.ndim, result.shape, NULL, out));
    const bv_unrotate_plan plan = bv_plan_unrotate(context, scales.view.count, features);
    return bv_emit(p, &(bv_step_spec){run, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(&codes, &scales, &terms, out)});
}

const bv_node_kind bv_int8_gather_nodes[] = {
    {"Int8Gather", plan_int8_gather, 4, 4, 1},
    {0},
};
