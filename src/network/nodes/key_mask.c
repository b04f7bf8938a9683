/* KeyMask(mask, batch, keys): the masks of ONNX Runtime's attention operators, whose meaning
 * depends on their shape, as booleans [batch, 1, queries or 1, keys] that are true for a key to
 * attend to. A mask is positive for those keys, and [batch, keys] or [batch, queries, keys]; or it
 * is [batch], where each sample's keys end; or [2 * batch], with where they start after that. */
#include "network/value.h"

static bevel_status plan_from_bounds(bv_planner *p, const bv_value *bounds, int64_t batch,
                                     int64_t keys, bv_value *out) {
    const int32_t range[] = {0, (int32_t)keys, 1};
    bv_value limits[3], positions, columns, early;
    for (int i = 0; i < 3; i++)
        BV_TRY(bv_known_value(p, BV_I32, 0, NULL, &range[i], &limits[i]));
    BV_TRY(bv_apply(p, &(bv_application){"Range", BV_OPERANDS(limits, limits + 1, limits + 2)},
                    &positions));
    BV_TRY(bv_reshape(p, bounds, 4, (int64_t[]){bounds->view.count, 1, 1, 1}, &columns));
    const bv_value ends = bv_sliced(&columns, 0, 0, batch, 1);
    BV_TRY(bv_apply(p, &(bv_application){"Less", BV_OPERANDS(&positions, &ends)}, out));
    if (bounds->view.count == batch)
        return BEVEL_OK;
    const bv_value starts = bv_sliced(&columns, 0, batch, batch, 1);
    BV_TRY(bv_apply(p, &(bv_application){"LessOrEqual", BV_OPERANDS(&starts, &positions)}, &early));
    return bv_apply(p, &(bv_application){"And", BV_OPERANDS(out, &early)}, out);
}

static bevel_status plan_key_mask(bv_planner *p, const bv_node *node, const bv_value *in,
                                  bv_value *out) {
    const bv_view *mask = &in->view;
    int64_t batch = 0, keys = 0;
    int count;
    BV_TRY(bv_expect_type(p, in, BV_I32));
    BV_TRY(bv_read_ints(p, &in[1], 1, &batch, &count));
    BV_TRY(bv_read_ints(p, &in[2], 1, &keys, &count));
    if (mask->ndim == 1 && keys <= INT32_MAX &&
        (mask->count == batch || (mask->count % 2 == 0 && mask->count / 2 == batch)))
        return plan_from_bounds(p, in, batch, keys, out);
    if (mask->ndim != 2 && mask->ndim != 3)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "the mask '%.100s' has shape %s, expected [batch], [2 * batch], "
                       "[batch, keys] or [batch, queries, keys]",
                       mask->name, bv_shape_text(mask->ndim, mask->shape).letters);
    const int64_t shape[] = {mask->shape[0], 1, mask->ndim == 3 ? mask->shape[1] : 1,
                             mask->shape[mask->ndim - 1]};
    bv_value zero;
    BV_TRY(bv_known_value(p, BV_I32, 0, NULL, &(int32_t){0}, &zero));
    BV_TRY(bv_reshape(p, in, 4, shape, out));
    return bv_apply(p, &(bv_application){"Greater", BV_OPERANDS(out, &zero)}, out);
}

const bv_node_kind bv_key_mask_nodes[] = {{"KeyMask", plan_key_mask, 3, 3, 1}, {0}};
