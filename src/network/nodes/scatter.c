/* ScatterND and ScatterElements. Updates are applied on one thread in C order, so the last of
 * several for one place wins, and a reduction always has the same bits. */
#include "network/nodes/indexing.h"

typedef enum reduction { REPLACE, ADD, MULTIPLY, LARGEST, SMALLEST } reduction;

typedef struct scatter_plan {
    reduction reduction;
    int axis;
    int64_t row_bytes;
} scatter_plan;

/* A sum or product of two float32 is exact enough in float64 to round as it would have. */
static double combine_floats(reduction how, double a, double b) {
    return how == ADD        ? a + b
           : how == MULTIPLY ? a * b
           : a != a          ? a
           : how == LARGEST  ? (a > b ? a : b)
                             : (a < b ? a : b);
}

static uint64_t combine_integers(reduction how, bool is_unsigned, uint64_t a, uint64_t b) {
    const bool is_less = is_unsigned ? a < b : (int64_t)a < (int64_t)b;
    return how == ADD ? a + b : how == MULTIPLY ? a * b : is_less == (how == LARGEST) ? b : a;
}

static void update(reduction how, bv_type type, char *to, const char *from, int64_t bytes) {
    if (how == REPLACE) {
        bv_move_bytes(to, from, bytes);
        return;
    }
    const int64_t size = bv_type_size(type);
    for (const char *end = from + bytes; from < end; from += size, to += size)
        if (type == BV_F32)
            *(float *)to = (float)combine_floats(how, *(float *)to, *(const float *)from);
        else if (type == BV_F64)
            *(double *)to = combine_floats(how, *(double *)to, *(const double *)from);
        else
            bv_store_integer(type, to,
                             (int64_t)combine_integers(how, type == BV_U64,
                                                       bv_load_integer(type, to),
                                                       bv_load_integer(type, from)));
}

static bevel_status run_slices(bevel_context *context, const void *argument,
                               const bv_view *operands, void *scratch) {
    const scatter_plan *plan = argument;
    const bv_view *indices = &operands[0], *updates = &operands[1], *out = &operands[2];
    const char *next = indices->data;
    for (int64_t at = 0; at < updates->count * bv_type_size(out->type); at += plan->row_bytes) {
        char *to = out->data;
        for (int d = 0; d < plan->axis; d++, next += bv_type_size(indices->type)) {
            int64_t index = bv_load_index(indices->type, next);
            if (!bv_wrap_index(&index, out->shape[d]))
                return bv_refuse_index(context, indices, index, out->shape[d]);
            to += index * out->strides[d];
        }
        update(plan->reduction, out->type, to, updates->data + at, plan->row_bytes);
    }
    return BEVEL_OK;
}

static bevel_status run_elements(bevel_context *context, const void *argument,
                                 const bv_view *operands, void *scratch) {
    const scatter_plan *plan = argument;
    const bv_view *indices = &operands[0], *updates = &operands[1], *out = &operands[2];
    const int axis = plan->axis, last = out->ndim - 1;
    const bv_view beside = bv_beside_indices(out, indices, axis);
    const int64_t width = indices->shape[last];
    for (int64_t row = 0; row * width < indices->count; row++) {
        const char *list = bv_address_in(indices, last, row);
        const char *from = bv_address_in(updates, last, row);
        char *to = out->data + bv_offset_in(&beside, last, row);
        for (int64_t i = 0; i < width; i++) {
            int64_t index = bv_load_index(indices->type, list + i * indices->strides[last]);
            if (!bv_wrap_index(&index, out->shape[axis]))
                return bv_refuse_index(context, indices, index, out->shape[axis]);
            update(plan->reduction, out->type,
                   to + i * beside.strides[last] + index * out->strides[axis],
                   from + i * updates->strides[last], bv_type_size(out->type));
        }
    }
    return BEVEL_OK;
}

/* Checks the updates, and copies the data to the output. */
static bevel_status begin_scatter(bv_planner *p, const bv_node *node, const bv_value *in, int ndim,
                                  const int64_t *update_shape, scatter_plan *plan, bv_value *out) {
    static const char *const names[] = {"none", "add", "mul", "max", "min", NULL};
    int how;
    BV_TRY(bv_choice_attribute(bv_context_of(p), node, "reduction", names, &how));
    plan->reduction = (reduction)how;
    BV_TRY(bv_expect_type(p, in, how == REPLACE ? BV_ANY : BV_ANY & ~BV_HALVES));
    BV_TRY(bv_expect_type(p, &in[2], in->view.type));
    BV_TRY(bv_expect_shape(bv_context_of(p), &in[2].view, ndim, update_shape,
                           "what the indices pick"));
    BV_TRY(bv_new_value(p, in->view.type, in->view.ndim, in->view.shape, NULL, out));
    return bv_copy_into(p, in, out);
}

static bevel_status plan_scatter_nd(bv_planner *p, const bv_node *node, const bv_value *in,
                                    bv_value *out) {
    bevel_shape shape;
    bv_value indices, updates;
    scatter_plan plan = {.row_bytes = bv_type_size(in->view.type)};
    BV_TRY(bv_shape_of_slices(p, &in[0], &in[1], 0, &shape));
    BV_TRY(begin_scatter(p, node, in, shape.ndim, shape.sizes, &plan, out));
    plan.axis = (int)in[1].view.shape[in[1].view.ndim - 1];
    for (int d = plan.axis; d < in->view.ndim; d++)
        plan.row_bytes *= in->view.shape[d];
    BV_TRY(bv_in_order(p, &in[1], NULL, &indices));
    BV_TRY(bv_in_order(p, &in[2], NULL, &updates));
    return bv_emit(
        p, &(bv_step_spec){run_slices, BV_PLAN(plan), BV_OPERANDS(&indices, &updates, out)});
}

/* Exporters write whole slices by expanding one index over each. */
static bool picks_slices(const bv_view *data, const bv_view *indices, int axis) {
    bool picks = axis == 0 && indices->count > 0;
    for (int d = 1; d < data->ndim; d++)
        picks &= indices->strides[d] == 0 && indices->shape[d] == data->shape[d];
    return picks;
}

static bevel_status plan_scatter_elements(bv_planner *p, const bv_node *node, const bv_value *in,
                                          bv_value *out) {
    scatter_plan plan = {0};
    BV_TRY(bv_check_element_indices(p, node, &in[0], &in[1], &plan.axis));
    if (picks_slices(&in->view, &in[1].view, plan.axis)) {
        bv_value operands[] = {in[0], in[1], in[2]};
        for (int d = 1; d < in->view.ndim; d++)
            operands[1] = bv_sliced(&operands[1], d, 0, 1, 1);
        BV_TRY(bv_reshape(p, &operands[1], 2, (int64_t[]){in[1].view.shape[0], 1}, &operands[1]));
        return plan_scatter_nd(p, node, operands, out);
    }
    BV_TRY(begin_scatter(p, node, in, in[1].view.ndim, in[1].view.shape, &plan, out));
    return bv_emit(p,
                   &(bv_step_spec){run_elements, BV_PLAN(plan), BV_OPERANDS(&in[1], &in[2], out)});
}

/* The sum of the data and its updates, over their number. Integers are rounded down. */
static bevel_status plan_mean(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    const bevel_attribute attributes[] = {BV_TEXT("reduction", "add"),
                                          BV_INT("axis", bv_int_attribute(node, "axis", 0))};
    bv_application sum = {node->kind->name, BV_OPERANDS(&in[0], &in[1], &in[2]),
                          bv_find_attribute(node, "axis") ? 2 : 1, attributes};
    bv_value counts, ones, rest;
    BV_TRY(bv_expect_type(p, in, BV_F32 | BV_F64 | BV_INDICES)); /* narrow sums would wrap */
    BV_TRY(bv_apply(p, &sum, out));
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){1}, &ones));
    BV_TRY(bv_apply(p, &(bv_application){"CastLike", BV_OPERANDS(&ones, in)}, &ones));
    BV_TRY(bv_broadcast(p, &ones, in[0].view.ndim, in[0].view.shape, &counts));
    BV_TRY(bv_broadcast(p, &ones, in[2].view.ndim, in[2].view.shape, &ones));
    sum.operands = (const bv_value *[]){&counts, &in[1], &ones};
    BV_TRY(bv_apply(p, &sum, &counts));
    if (!(in->view.type & BV_FLOATS)) {
        BV_TRY(bv_apply(p, &(bv_application){"Mod", BV_OPERANDS(out, &counts)}, &rest));
        BV_TRY(bv_apply(p, &(bv_application){"Sub", BV_OPERANDS(out, &rest)}, out));
    }
    return bv_apply(p, &(bv_application){"Div", BV_OPERANDS(out, &counts)}, out);
}

enum { ELEMENTS, SLICES };

static bevel_status plan_scatter(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    if (strcmp(bv_text_attribute(node, "reduction", ""), "mean") == 0)
        return plan_mean(p, node, in, out);
    return (node->kind->variant == SLICES ? plan_scatter_nd : plan_scatter_elements)(p, node, in,
                                                                                     out);
}

const bv_node_kind bv_scatter_nodes[] = {
    {"ScatterElements", plan_scatter, 3, 3, 1, "axis:int reduction:text", ELEMENTS},
    {"ScatterND", plan_scatter, 3, 3, 1, "reduction:text", SLICES},
    {0},
};
