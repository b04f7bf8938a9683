/* Standard operators that are not kinds of node, or that meant something else in older opsets. */
#include "onnx/lowering.h"

static void lower_constant(bv_lowering *l) {
    static const struct {
        const char *name;
        int32_t type;
        bool is_list;
    } forms[] = {
        {"value", BV_ATTRIBUTE_TENSOR},          {"sparse_value", BV_ATTRIBUTE_TENSOR},
        {"value_int", BEVEL_ATTRIBUTE_INTS},     {"value_ints", BEVEL_ATTRIBUTE_INTS, true},
        {"value_float", BEVEL_ATTRIBUTE_FLOATS}, {"value_floats", BEVEL_ATTRIBUTE_FLOATS, true},
    };
    bv_edge **out = l->node.outputs;
    for (int i = 0; i < BV_COUNT(forms) && !*out; i++) {
        const bevel_attribute a = bv_take_attribute(l, forms[i].name, forms[i].type);
        if (a.type == BV_ATTRIBUTE_TENSOR)
            *out = (bv_edge *)a.values;
        else if (a.name)
            *out = bv_lower_constant(l, a.type == BEVEL_ATTRIBUTE_INTS ? BV_I64 : BV_F32,
                                     forms[i].is_list || a.count != 1 ? a.count : -1, a.values);
    }
    if (!*out && l->node.attribute_count == 0)
        BV_LOWERING_FAIL(l, "it has no value");
}

static void lower_constant_of_shape(bv_lowering *l) {
    const bevel_attribute value = bv_take_attribute(l, "value", BV_ATTRIBUTE_TENSOR);
    bv_give_input(l, 1, value.name ? (bv_edge *)value.values : bv_lower_float(l, 0));
    bv_lower_as_is(l);
}

/* Halves are held as float32. A file with such weights computes wholly in float32, and in any other
 * a cast to a half is there to round. */
static void lower_cast(bv_lowering *l) {
    const int64_t to = bv_take_int(l, "to", 0);
    bv_edge *x = l->node.inputs[0];
    bv_type type = BV_F32;
    bv_take_int(l, "saturate", 0); /* these two are for 8-bit floats */
    bv_take_text(l, "round_mode", "");
    if (l->status == BEVEL_OK)
        l->status = bv_onnx_type_of(l->reader->context, to, &type);
    if (!(type & BV_HALVES) || !l->reader->has_half_weights)
        x = BV_LOWER(l, "Cast", BV_INPUTS(x), BV_ATTRIBUTES(BV_INT("to", to)));
    if (type & BV_HALVES)
        x = BV_LOWER(l, "Cast", BV_INPUTS(x), BV_ATTRIBUTES(BV_INT("to", BV_ONNX_FLOAT)));
    l->node.outputs[0] = x;
}

static bool is_false(const bv_edge *edge) {
    const bv_view *x = edge->constant;
    return x && x->type == BV_BOOL && x->count == 1 && !*x->data;
}

static void lower_dropout(bv_lowering *l) {
    bv_edge *x = l->node.inputs[0], *training = l->node.inputs[2];
    bv_take_float(l, "ratio", 0);
    bv_take_int(l, "seed", 0);
    if (training && !is_false(training))
        BV_LOWERING_FAIL(l, "training_mode is not supported: export the model after model.eval()");
    l->node.outputs[0] = x;
    if (l->node.output_count > 1)
        l->node.outputs[1] = BV_LOWER(l, "ConstantOfShape",
                                      BV_INPUTS(BV_LOWER(l, "Shape", BV_INPUTS(x)),
                                                bv_lower_constant(l, BV_BOOL, 1, &(bool){true})));
}

static void move_to_second_input(bv_lowering *l, const char *name) {
    const bevel_attribute list = bv_take_attribute(l, name, BEVEL_ATTRIBUTE_INTS);
    if (list.name)
        bv_give_input(l, 1, bv_lower_constant(l, BV_I64, list.count, list.values));
    bv_lower_as_is(l);
}

static void lower_axes(bv_lowering *l) { move_to_second_input(l, "axes"); }
static void lower_split(bv_lowering *l) { move_to_second_input(l, "split"); }

/* It worked on all the axes from `axis` on as one. */
static void lower_softmax(bv_lowering *l) {
    const int64_t axis = bv_take_int(l, "axis", 1);
    bv_edge *x = l->node.inputs[0];
    bv_edge *rows =
        axis == -1 ? x : BV_LOWER(l, "Flatten", BV_INPUTS(x), BV_ATTRIBUTES(BV_INT("axis", axis)));
    bv_edge *y = BV_LOWER(l, l->kind, BV_INPUTS(rows), BV_ATTRIBUTES(BV_INT("axis", -1)));
    if (axis != -1)
        y = BV_LOWER(l, "Reshape", BV_INPUTS(y, BV_LOWER(l, "Shape", BV_INPUTS(x))),
                     BV_ATTRIBUTES(BV_INT("allowzero", 1)));
    l->node.outputs[0] = y;
}

static void lower_grid_sample(bv_lowering *l) {
    const char *mode = bv_take_text(l, "mode", "bilinear");
    bv_give_attribute(l, (bevel_attribute)BV_TEXT("mode", mode + (strncmp(mode, "bi", 2) ? 0 : 2)));
    bv_lower_as_is(l);
}

#define ALWAYS INT64_MAX

const bv_lowering_rule bv_onnx_upgrades[] = {
    {"Cast", ALWAYS, lower_cast, 1, 1},
    {"Constant", ALWAYS, lower_constant, 0, 1},
    {"ConstantOfShape", ALWAYS, lower_constant_of_shape},
    {"Dropout", ALWAYS, lower_dropout, 1, 2},
    {"GridSample", 20, lower_grid_sample},
    {"Hardmax", 13, lower_softmax, 1, 1},
    {"LogSoftmax", 13, lower_softmax, 1, 1},
    {"ReduceL1", 18, lower_axes},
    {"ReduceL2", 18, lower_axes},
    {"ReduceLogSum", 18, lower_axes},
    {"ReduceLogSumExp", 18, lower_axes},
    {"ReduceMax", 18, lower_axes},
    {"ReduceMean", 18, lower_axes},
    {"ReduceMin", 18, lower_axes},
    {"ReduceProd", 18, lower_axes},
    {"ReduceSum", 13, lower_axes},
    {"ReduceSumSquare", 18, lower_axes},
    {"Softmax", 13, lower_softmax, 1, 1},
    {"Split", 13, lower_split},
    {"Squeeze", 13, lower_axes},
    {"Unsqueeze", 13, lower_axes},
    {0},
};
