/* The bindings of quantizing and of linear layers. */
#include "extension.h"

static void destroy_linear(void *handle) { bevel_linear_destroy(handle); }

static const handle_kind linear_kind = {"bevel.linear", destroy_linear};

READER("Handle")
const bevel_linear *call_linear(call *c, PyObject *object, const char *name) {
    return call_handle(c, object, &linear_kind);
}

READER("str")
bevel_convention call_convention(call *c, PyObject *object, const char *name) {
    const bool is_text = PyUnicode_Check(object);
    if (is_text && PyUnicode_CompareWithASCIIString(object, "torch") == 0)
        return BEVEL_CONVENTION_TORCH;
    if (!is_text || PyUnicode_CompareWithASCIIString(object, "onnx") != 0)
        call_fail(c, PyExc_ValueError, "%s is %.100R, expected 'torch' or 'onnx'", name, object);
    return BEVEL_CONVENTION_ONNX;
}

/* Gives the shape and whether codes are signed, since a DLPack producer need not tell. */
BINDING("tuple[tuple[int, ...], bool]")
void py_check_quantization(call *c, const bevel_tensor *values,
                           const bevel_quantization *quantization) {
    CALL_QUERY(c, bevel_check_quantization(c->context, values, quantization));
    if (!c->failed) {
        call_add_result(c, shape_tuple(values->ndim, values->shape));
        call_add_result(c, PyBool_FromLong(values->dtype.code == BEVEL_CODE_INT));
    }
}

/* On a GPU a new result is channels-last if `x` is, which spares a copy. */
static const bevel_tensor *converted_output(call *c, const bevel_dtype *dtype, PyObject *out,
                                            const bevel_tensor *x, bevel_dtype usual) {
    const int fastest = is_on_gpu(c->device) ? fastest_like(x, 1, x->ndim) : x->ndim - 1;
    return call_ordered_output(c, dtype, out, x->ndim, x->shape, usual, fastest);
}

BINDING("QTensor")
void py_quantize(call *c, const bevel_tensor *x, PyObject *scale, PyObject *zero_point,
                 OPTIONAL const int32_t *axis, bevel_convention convention,
                 OPTIONAL const bevel_dtype *dtype, OPTIONAL PyObject *out) {
    bevel_quantization quantization = group_quantization(c, scale, zero_point, axis);
    quantization.convention = convention;
    const bevel_tensor *y = converted_output(c, dtype, out, x, BEVEL_UINT8);
    CALL_RUN(c, bevel_quantize(c->context, x, &quantization, y));
    call_make_qtensor(c, scale, zero_point, axis);
}

BINDING("Array")
void py_dequantize(call *c, NAMED("values") const any_qtensor *x, OPTIONAL const bevel_dtype *dtype,
                   OPTIONAL PyObject *out) {
    const bevel_tensor *y = converted_output(c, dtype, out, x->values, BEVEL_FLOAT32);
    CALL_RUN(c, bevel_dequantize(c->context, x->values, &x->qparams.quantization, y));
}

BINDING("tuple[Array, Array]")
void py_choose_quantization(call *c, const bevel_tensor *x, bevel_dtype dtype,
                            OPTIONAL const int32_t *axis, bool symmetric,
                            bevel_convention convention) {
    bevel_choice_options options = bevel_choice_defaults();
    options.dtype = dtype;
    options.per_channel = axis != NULL;
    options.axis = axis ? *axis : 0;
    options.symmetric = symmetric;
    options.convention = convention;
    const int64_t d = options.axis < 0 ? options.axis + x->ndim : options.axis;
    const int64_t channels = axis && d >= 0 && d < x->ndim ? x->shape[d] : 1;
    const bevel_tensor *scales = call_output(c, NULL, 1, &channels, BEVEL_FLOAT32);
    const bevel_tensor *zero_points = call_output(c, NULL, 1, &channels, BEVEL_INT32);
    CALL_RUN(c, bevel_choose_quantization(c->context, x, &options, scales, zero_points));
}

BINDING("Handle")
void py_linear_create(call *c, const any_qtensor *weight, OPTIONAL const bevel_tensor *bias) {
    bevel_linear *linear = NULL;
    CALL_RUN(c, bevel_linear_create(c->context, weight->values, &weight->qparams.quantization, bias,
                                    &linear));
    call_add_handle(c, &linear_kind, linear);
}

/* Gives the codes, the scales and the terms. */
BINDING("tuple[Array, Array, Array]")
void py_rotate_weights(call *c, const bevel_tensor *weight, bool precise) {
    const bool is_matrix = weight->ndim == 2; /* or else the library refuses it */
    const int64_t rows = is_matrix ? weight->shape[0] : 1,
                  features = is_matrix ? weight->shape[1] : 1;
    bevel_rotated rotated;
    rotated.codes =
        call_output(c, NULL, 2, (int64_t[]){rows, (features + 31) / 32 * 32}, BEVEL_INT8);
    rotated.scales = call_output(c, NULL, 1, &rows, BEVEL_FLOAT32);
    rotated.terms = call_output(c, NULL, 2, (int64_t[]){3, features}, BEVEL_FLOAT32);
    CALL_RUN(c, bevel_rotate_weights(c->context, weight, precise, &rotated));
}

BINDING("Array")
void py_unrotate_weights(call *c, const bevel_tensor *codes, const bevel_tensor *scales,
                         const bevel_tensor *terms) {
    const int64_t shape[] = {codes->ndim == 2 ? codes->shape[0] : 0,
                             terms->ndim == 2 ? terms->shape[1] : 0};
    const bevel_tensor *weight = call_output(c, NULL, 2, shape, BEVEL_FLOAT32);
    const bevel_rotated rotated = {codes, scales, terms};
    CALL_RUN(c, bevel_unrotate_weights(c->context, &rotated, weight));
}

BINDING("Handle")
void py_linear_create_rotated(call *c, const bevel_tensor *codes, const bevel_tensor *scales,
                              const bevel_tensor *terms, OPTIONAL const bevel_tensor *bias) {
    const bevel_rotated rotated = {codes, scales, terms};
    bevel_linear *linear = NULL;
    CALL_RUN(c, bevel_linear_create_rotated(c->context, &rotated, bias, &linear));
    call_add_handle(c, &linear_kind, linear);
}

/* Gives the weight, its scales and zero points, and the bias. */
BINDING("tuple[Array, Array, Array, Array]")
void py_linear_unpack(call *c, const bevel_linear *linear, const bevel_shape *shape,
                      bevel_dtype dtype) {
    const bevel_tensor *weight = call_output(c, NULL, 2, shape->sizes, dtype);
    const bevel_tensor *scales = call_output(c, NULL, 1, shape->sizes, BEVEL_FLOAT32);
    const bevel_tensor *zero_points = call_output(c, NULL, 1, shape->sizes, BEVEL_INT32);
    const bevel_tensor *bias = call_output(c, NULL, 1, shape->sizes, BEVEL_FLOAT32);
    CALL_RUN(c, bevel_linear_unpack(c->context, linear, weight, scales, zero_points, bias));
}

static bevel_linear_options linear_options(bool relu) {
    bevel_linear_options options = bevel_linear_defaults();
    options.relu = relu;
    return options;
}

BINDING("QTensor | Array")
void py_linear_static(call *c, const bevel_linear *linear, const any_qtensor *x,
                      const optional_qparams *to, bool relu, OPTIONAL const bevel_dtype *dtype,
                      OPTIONAL PyObject *out) {
    const bevel_linear_options options = linear_options(relu);
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_linear_output_shape(c->context, linear, x->values, &shape));
    const bevel_tensor *y = call_typed_output(c, dtype, out, shape.ndim, shape.sizes,
                                              to->is_given ? x->values->dtype : BEVEL_FLOAT32);
    CALL_RUN(c, bevel_linear_static(c->context, linear, x->values, &x->qparams.quantization,
                                    &options, to->is_given ? &to->quantization : NULL, y));
    if (to->is_given)
        call_wrap_qtensor(c, to);
}

BINDING("Array")
void py_linear_dynamic(call *c, const bevel_linear *linear, const bevel_tensor *x, bool relu,
                       OPTIONAL const bevel_dtype *dtype, OPTIONAL PyObject *out) {
    const bevel_linear_options options = linear_options(relu);
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_linear_output_shape(c->context, linear, x, &shape));
    const bevel_tensor *y = call_typed_output(c, dtype, out, shape.ndim, shape.sizes, x->dtype);
    CALL_RUN(c, bevel_linear_dynamic(c->context, linear, x, &options, y));
}

BINDING("QTensor | Array")
void py_quantized_matmul(call *c, const any_qtensor *a, const any_qtensor *b,
                         const optional_qparams *to, bool relu, OPTIONAL const bevel_dtype *dtype,
                         OPTIONAL PyObject *out) {
    const bevel_linear_options options = linear_options(relu);
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_matmul_output_shape(c->context, a->values, b->values, &shape));
    const bevel_tensor *y = call_typed_output(c, dtype, out, shape.ndim, shape.sizes,
                                              to->is_given ? a->values->dtype : BEVEL_FLOAT32);
    CALL_RUN(c, bevel_quantized_matmul(c->context, a->values, &a->qparams.quantization, b->values,
                                       &b->qparams.quantization, &options,
                                       to->is_given ? &to->quantization : NULL, y));
    if (to->is_given)
        call_wrap_qtensor(c, to);
}
