/* The bindings of quantized convolutions. */
#include "extension.h"

static void destroy_conv(void *handle) { bevel_conv_destroy(handle); }

static const handle_kind conv_kind = {"bevel.quantized_conv", destroy_conv};

READER("Handle")
const bevel_conv *call_conv(call *c, PyObject *object, const char *name) {
    return call_handle(c, object, &conv_kind);
}

GROUP("Epilogue")
bevel_conv_options group_epilogue(call *c, OPTIONAL const any_qtensor *residual, bool relu,
                                  NAMED("the low end of clamp") OPTIONAL const double *low,
                                  NAMED("the high end of clamp") OPTIONAL const double *high) {
    bevel_conv_options options = bevel_conv_defaults();
    bevel_quantization *kept = residual ? call_allocate(c, 1, sizeof *kept) : NULL;
    if (kept) {
        *kept = residual->qparams.quantization;
        options.residual = residual->values;
        options.residual_quantization = kept;
    }
    options.relu = relu;
    options.low = low ? (float)*low : options.low;
    options.high = high ? (float)*high : options.high;
    return options;
}

BINDING("Handle")
void py_quantized_conv_create(call *c, const any_qtensor *weight, OPTIONAL const bevel_tensor *bias,
                              int64_t groups, const bevel_window *window) {
    bevel_conv *conv = NULL;
    CALL_RUN(c, bevel_conv_create(c->context, weight->values, &weight->qparams.quantization, bias,
                                  window, groups, &conv));
    call_add_handle(c, &conv_kind, conv);
}

/* Gives the weight, its scales and zero points, and the bias. */
BINDING("tuple[Array, Array, Array, Array]")
void py_quantized_conv_unpack(call *c, const bevel_conv *conv, const bevel_shape *shape,
                              bevel_dtype dtype) {
    const bevel_tensor *weight = call_output(c, NULL, shape->ndim, shape->sizes, dtype);
    const bevel_tensor *scales = call_output(c, NULL, 1, shape->sizes, BEVEL_FLOAT32);
    const bevel_tensor *zero_points = call_output(c, NULL, 1, shape->sizes, BEVEL_INT32);
    const bevel_tensor *bias = call_output(c, NULL, 1, shape->sizes, BEVEL_FLOAT32);
    CALL_RUN(c, bevel_conv_unpack(c->context, conv, weight, scales, zero_points, bias));
}

static const bevel_tensor *conv_output(call *c, const bevel_conv *conv, const bevel_tensor *x,
                                       const bevel_dtype *dtype, PyObject *out, bevel_dtype usual) {
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_conv_output_shape(c->context, conv, x, &shape));
    return call_ordered_output(c, dtype, out, shape.ndim, shape.sizes, usual, 1);
}

BINDING("QTensor | Array")
void py_quantized_conv_static(call *c, const bevel_conv *conv, const any_qtensor *x,
                              const bevel_conv_options *epilogue, const optional_qparams *to,
                              OPTIONAL const bevel_dtype *dtype, OPTIONAL PyObject *out) {
    const bevel_tensor *y = conv_output(c, conv, x->values, dtype, out,
                                        to->is_given ? x->values->dtype : BEVEL_FLOAT32);
    CALL_RUN(c, bevel_conv_static(c->context, conv, x->values, &x->qparams.quantization, epilogue,
                                  to->is_given ? &to->quantization : NULL, y));
    if (to->is_given)
        call_wrap_qtensor(c, to);
}

BINDING("Array")
void py_quantized_conv_dynamic(call *c, const bevel_conv *conv, const bevel_tensor *x,
                               const bevel_conv_options *epilogue,
                               OPTIONAL const bevel_dtype *dtype, OPTIONAL PyObject *out) {
    const bevel_tensor *y = conv_output(c, conv, x, dtype, out, x->dtype);
    CALL_RUN(c, bevel_conv_dynamic(c->context, conv, x, epilogue, y));
}
