/* Standard operators that are not kinds of node, or that meant something else in older opsets. */
#include "onnx/lowering.h"

static bv_edge *constant_of(bv_lowering *l, const bevel_attribute *numbers, bool is_list) {
    return bv_lower_constant(l, numbers->type == BEVEL_ATTRIBUTE_INTS ? BV_I64 : BV_F32,
                             is_list || numbers->count != 1 ? numbers->count : -1, numbers->values);
}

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
            *out = constant_of(l, &a, forms[i].is_list);
    }
    if (!*out && l->node.attribute_count == 0)
        BV_LOWERING_FAIL(l, "it has no value");
}

static void lower_constant_of_shape(bv_lowering *l) {
    const bevel_attribute value = bv_take_attribute(l, "value", BV_ATTRIBUTE_TENSOR);
    bv_give_input(l, 1, value.name ? (bv_edge *)value.values : bv_lower_float(l, 0));
    bv_lower_as_is(l);
}

static void ignore_float8_attributes(bv_lowering *l) {
    bv_take_int(l, "saturate", 0);
    bv_take_text(l, "round_mode", "");
}

static void lower_cast_like(bv_lowering *l) {
    ignore_float8_attributes(l);
    bv_lower_as_is(l);
}

/* Halves are held as float32. A file that computes in them computes wholly in float32, and in any
 * other a cast to a half is there to round. */
static void lower_cast(bv_lowering *l) {
    const int64_t to = bv_take_int(l, "to", 0);
    bv_edge *x = l->node.inputs[0];
    bv_type type = BV_F32;
    ignore_float8_attributes(l);
    if (l->status == BEVEL_OK)
        l->status = bv_onnx_type_of(l->reader->context, to, &type);
    if (!(type & BV_HALVES) || !l->reader->computes_in_halves)
        x = BV_LOWER(l, "Cast", BV_INPUTS(x), BV_ATTRIBUTES(BV_INT("to", to)));
    if (type & BV_HALVES)
        x = BV_LOWER(l, "Cast", BV_INPUTS(x), BV_ATTRIBUTES(BV_INT("to", BV_ONNX_FLOAT)));
    l->node.outputs[0] = x;
}

static void lower_dtype(bv_lowering *l) {
    const int64_t dtype = bv_take_int(l, "dtype", 0);
    const bevel_attribute held = BV_INT("dtype", bv_onnx_is_half(dtype) ? BV_ONNX_FLOAT : dtype);
    if (dtype)
        bv_give_attribute(l, held);
    bv_lower_as_is(l);
}

/* Halves are held as float32. */
static void lower_dequantize(bv_lowering *l) {
    bv_take_int(l, "output_dtype", 0);
    bv_lower_as_is(l);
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

/* The attribute becomes an input: a list, or a scalar. */
static void move(bv_lowering *l, const char *name, int32_t type, bool is_list, int index) {
    const bevel_attribute a = bv_take_attribute(l, name, type);
    if (a.name)
        bv_give_input(l, index, constant_of(l, &a, is_list));
}

static void lower_axes(bv_lowering *l) {
    move(l, "axes", BEVEL_ATTRIBUTE_INTS, true, 1);
    bv_lower_as_is(l);
}

static void lower_split(bv_lowering *l) {
    move(l, "split", BEVEL_ATTRIBUTE_INTS, true, 1);
    bv_lower_as_is(l);
}

static void lower_clip(bv_lowering *l) {
    move(l, "min", BEVEL_ATTRIBUTE_FLOATS, false, 1);
    move(l, "max", BEVEL_ATTRIBUTE_FLOATS, false, 2);
    bv_lower_as_is(l);
}

static void lower_pad(bv_lowering *l) {
    move(l, "pads", BEVEL_ATTRIBUTE_INTS, true, 1);
    move(l, "value", BEVEL_ATTRIBUTE_FLOATS, false, 2);
    bv_lower_as_is(l);
}

static void lower_slice(bv_lowering *l) {
    move(l, "starts", BEVEL_ATTRIBUTE_INTS, true, 1);
    move(l, "ends", BEVEL_ATTRIBUTE_INTS, true, 2);
    move(l, "axes", BEVEL_ATTRIBUTE_INTS, true, 3);
    bv_lower_as_is(l);
}

static void lower_top_k(bv_lowering *l) {
    move(l, "k", BEVEL_ATTRIBUTE_INTS, true, 1);
    bv_lower_as_is(l);
}

static void lower_dft(bv_lowering *l) {
    bv_give_input(l, 2, bv_lower_constant(l, BV_I64, -1, &(int64_t){bv_take_int(l, "axis", 1)}));
    bv_lower_as_is(l);
}

/* Other changes before opset 11 show in the attributes or inputs, which the kinds check. */
static void refuse_old_form(bv_lowering *l) {
    BV_LOWERING_FAIL(l,
                     "its form in opset %" PRId64 " is not supported: export the model at opset 11 "
                     "or later, or convert it with onnx.version_converter",
                     l->opset);
}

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

/* A could only be a matrix, which tells the passes that a batch norm's channels are the columns. */
static void lower_gemm(bv_lowering *l) {
    bv_give_attribute(l, (bevel_attribute)BV_INT("is_matrix", 1));
    bv_lower_as_is(l);
}

static void lower_grid_sample(bv_lowering *l) {
    const char *mode = bv_take_text(l, "mode", "bilinear");
    bv_give_attribute(l, (bevel_attribute)BV_TEXT("mode", mode + (strncmp(mode, "bi", 2) ? 0 : 2)));
    bv_lower_as_is(l);
}

/* It had a scale and a bias for each group, so each group serves as one channel. */
static void lower_group_norm(bv_lowering *l) {
    const int64_t groups = bv_take_int(l, "num_groups", 0);
    const bevel_attribute attribute = BV_INT("num_groups", groups);
    bv_edge **x = l->node.inputs, **y = l->node.outputs,
            *shape = BV_LOWER(l, "Shape", BV_INPUTS(*x));
    *x = BV_LOWER(l, "Reshape", BV_INPUTS(*x, BV_LOWER_INTS(l, 0, groups, -1)));
    bv_give_attribute(l, attribute);
    bv_lower_as_is(l);
    *y = BV_LOWER(l, "Reshape", BV_INPUTS(*y, shape));
}

static void lower_roi_align(bv_lowering *l) {
    const char *name = "coordinate_transformation_mode";
    bv_give_attribute(l,
                      (bevel_attribute)BV_TEXT(name, bv_take_text(l, name, "output_half_pixel")));
    bv_lower_as_is(l);
}

/* The mean square over neighbouring channels is a pooling, in which they are the rows. */
static void lower_response_norm(bv_lowering *l) {
    const int64_t size = bv_clamp(bv_take_int(l, "size", 0), 0, INT32_MAX);
    const int64_t window[] = {size, 1}, pads[] = {(size - 1) / 2, 0, size / 2, 0};
    bv_edge *x = l->node.inputs[0], *y = BV_LOWER(l, "Mul", BV_INPUTS(x, x));
    y = BV_LOWER(l, "Reshape", BV_INPUTS(y, BV_LOWER_INTS(l, 0, 0, -1, 1)));
    y = BV_LOWER(l, "Transpose", BV_INPUTS(y),
                 BV_ATTRIBUTES({"perm", BEVEL_ATTRIBUTE_INTS, 4, (int64_t[]){0, 2, 1, 3}}));
    y = BV_LOWER(l, "AveragePool", BV_INPUTS(y),
                 BV_ATTRIBUTES({"kernel_shape", BEVEL_ATTRIBUTE_INTS, 2, window},
                               {"pads", BEVEL_ATTRIBUTE_INTS, 4, pads},
                               BV_INT("count_include_pad", 1)));
    y = BV_LOWER(l, "Transpose", BV_INPUTS(y),
                 BV_ATTRIBUTES({"perm", BEVEL_ATTRIBUTE_INTS, 4, (int64_t[]){0, 2, 1, 3}}));
    y = BV_LOWER(l, "Reshape", BV_INPUTS(y, BV_LOWER(l, "Shape", BV_INPUTS(x))));
    y = BV_LOWER(l, "Mul", BV_INPUTS(y, bv_lower_float(l, bv_take_float(l, "alpha", 1e-4F))));
    y = BV_LOWER(l, "Add", BV_INPUTS(y, bv_lower_float(l, bv_take_float(l, "bias", 1))));
    y = BV_LOWER(l, "Pow", BV_INPUTS(y, bv_lower_float(l, bv_take_float(l, "beta", 0.75F))));
    l->node.outputs[0] = BV_LOWER(l, "Div", BV_INPUTS(x, y));
}

/* ONNX Runtime's, though it has the standard domain. */
static void lower_simplified_norm(bv_lowering *l) {
    l->node.output_count = 1;
    bv_lower_as(l, "RMSNormalization", BV_MANY);
}

const bv_lowering_rule bv_standard_rules[] = {
    {"Cast", BV_ANY_OPSET, lower_cast, 1, 1},
    {"CastLike", BV_ANY_OPSET, lower_cast_like},
    {"Clip", 11, lower_clip},
    {"Constant", BV_ANY_OPSET, lower_constant, 0, 1},
    {"ConstantOfShape", BV_ANY_OPSET, lower_constant_of_shape},
    {"DFT", 20, lower_dft},
    {"DequantizeLinear", BV_ANY_OPSET, lower_dequantize},
    {"Dropout", BV_ANY_OPSET, lower_dropout, 1, 2},
    {"EyeLike", BV_ANY_OPSET, lower_dtype},
    {"Gemm", 29, lower_gemm},
    {"GridSample", 20, lower_grid_sample},
    {"GroupNormalization", 21, lower_group_norm, 3, 1},
    {"LogSoftmax", 13, lower_softmax, 1, 1},
    {"LRN", BV_ANY_OPSET, lower_response_norm, 1, 1},
    {"Pad", 11, lower_pad},
    {"PRelu", 7, refuse_old_form},
    {"RandomNormal", BV_ANY_OPSET, lower_dtype},
    {"RandomNormalLike", BV_ANY_OPSET, lower_dtype},
    {"RandomUniform", BV_ANY_OPSET, lower_dtype},
    {"RandomUniformLike", BV_ANY_OPSET, lower_dtype},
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
    {"Resize", 11, refuse_old_form},
    {"RoiAlign", 16, lower_roi_align},
    {"SimplifiedLayerNormalization", BV_ANY_OPSET, lower_simplified_norm, 2, 2},
    {"Scan", 9, refuse_old_form},
    {"Slice", 10, lower_slice},
    {"Softmax", 13, lower_softmax, 1, 1},
    {"Split", 13, lower_split},
    {"Squeeze", 13, lower_axes},
    {"TopK", 10, lower_top_k},
    {"Unsqueeze", 13, lower_axes},
    {0},
};
