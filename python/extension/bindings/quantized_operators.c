/* The bindings of the quantized elementwise operators, and of concatenation. */
#include "extension.h"

#include <string.h>

enum { CHANNEL_AXIS = 1 };

static bevel_output_options output_options(bool relu) {
    bevel_output_options options = bevel_output_defaults();
    options.relu = relu;
    return options;
}

GROUP("Activation")
bevel_activation group_activation(call *c, int32_t function,
                                  NAMED("a parameter of the activation") double alpha,
                                  NAMED("a parameter of the activation") double beta) {
    return bevel_activation_of(function, (float)alpha, (float)beta);
}

BINDING("QTensor")
void py_quantized_activation(call *c, const qtensor *x, const bevel_activation *activation,
                             const optional_qparams *to, OPTIONAL PyObject *out,
                             OPTIONAL const bevel_dtype *dtype) {
    const bevel_tensor *codes = x->values;
    to = to->is_given ? to : &x->qparams;
    const bevel_tensor *y =
        call_ordered_output(c, dtype, out, codes->ndim, codes->shape, codes->dtype,
                            fastest_like(codes, CHANNEL_AXIS, codes->ndim));
    uint8_t table[BEVEL_LOOKUP_SIZE];
    CALL_QUERY(c, bevel_activation_table(c->context, activation, codes->dtype,
                                         &x->qparams.quantization, y->dtype, &to->quantization,
                                         table));
    CALL_RUN(c, bevel_quantized_lookup(c->context, codes, table, y));
    call_wrap_qtensor(c, to);
}

/* `function` is BEVEL_FUNCTION_ADD or BEVEL_FUNCTION_MUL. */
BINDING("QTensor")
void py_quantized_arithmetic(call *c, int32_t function, const qtensor *a, const operand *b,
                             const qparams *to, bool relu, OPTIONAL PyObject *out) {
    if (!b->values) {
        bevel_activation activation = bevel_activation_of(function, (float)b->qparams.scale, 0);
        activation.relu = relu;
        py_quantized_activation(c, a, &activation, to, out, NULL);
        return;
    }
    const bevel_output_options options = output_options(relu);
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_broadcast_shape(c->context, a->values, b->values, &shape));
    const bool a_is_whole =
        a->values->ndim == shape.ndim &&
        memcmp(a->values->shape, shape.sizes, shape.ndim * sizeof(int64_t)) == 0;
    const qtensor *like = a_is_whole || is_channels_last(a->values, CHANNEL_AXIS) ? a : b;
    const bevel_tensor *y = call_output_like(c, out, shape.ndim, shape.sizes, a->values->dtype,
                                             like->values, CHANNEL_AXIS);
    CALL_RUN(c, (function == BEVEL_FUNCTION_MUL ? bevel_quantized_mul : bevel_quantized_add)(
                    c->context, a->values, &a->qparams.quantization, b->values,
                    &b->qparams.quantization, &options, &to->quantization, y));
    call_wrap_qtensor(c, to);
}

BINDING("QTensor")
void py_quantized_prelu(call *c, const qtensor *x, const bevel_tensor *weight, const qparams *to,
                        OPTIONAL PyObject *out) {
    const bevel_tensor *y = call_same_output(c, out, x->values);
    CALL_RUN(c, bevel_quantized_prelu(c->context, x->values, &x->qparams.quantization, weight,
                                      &to->quantization, y));
    call_wrap_qtensor(c, to);
}

BINDING("QTensor")
void py_quantized_cat(call *c, NAMED("an input") const qtensor *inputs, int64_t inputs_count,
                      int32_t dim, const optional_qparams *to, bool relu, OPTIONAL PyObject *out) {
    bevel_tensor *tensors = call_allocate(c, inputs_count, sizeof *tensors);
    const bevel_quantization **quantizations = call_allocate(c, inputs_count, sizeof(void *));
    for (int64_t i = 0; i < inputs_count && !c->failed; i++) {
        tensors[i] = *inputs[i].values;
        quantizations[i] = &inputs[i].qparams.quantization;
    }
    call_rename(c, "axis", "dim");
    bevel_shape shape = {0};
    CALL_QUERY(c, bevel_concat_output_shape(c->context, tensors, inputs_count, dim, &shape));
    if (c->failed) /* as it has if there are no inputs */
        return;
    const bevel_tensor *like = tensors;
    while (like + 1 < tensors + inputs_count && !is_channels_last(like, CHANNEL_AXIS))
        like++;
    to = to->is_given ? to : &inputs->qparams;
    const bevel_output_options options = output_options(relu);
    const bevel_tensor *y =
        call_output_like(c, out, shape.ndim, shape.sizes, tensors->dtype, like, CHANNEL_AXIS);
    CALL_RUN(c, bevel_quantized_concat(c->context, tensors, quantizations, inputs_count, dim,
                                       &options, &to->quantization, y));
    call_wrap_qtensor(c, to);
}
