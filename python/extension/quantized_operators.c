/* The bindings of the elementwise operators of bevel.quantized, and of concatenation.
 * _native/quantized_operators.pyi names their arguments. */
#include "qtensor.h"

#include <string.h>

enum { CHANNEL_AXIS = 1 };

static bevel_output_options read_relu(call *c, PyObject *relu) {
    bevel_output_options options = bevel_output_defaults();
    options.relu = call_bool(c, relu);
    return options;
}

static PyObject *activate(call *c, qtensor x, const bevel_activation *activation, coding to,
                          PyObject *dtype_name, PyObject *given_out) {
    const bevel_tensor *out =
        call_ordered_output(c, dtype_name, given_out, x.values->ndim, x.values->shape,
                            x.values->dtype, fastest_like(x.values, CHANNEL_AXIS, x.values->ndim));
    uint8_t table[BEVEL_LOOKUP_SIZE];
    CALL_QUERY(c,
               bevel_activation_table(c->context, activation, x.values->dtype,
                                      &x.coding.quantization, out->dtype, &to.quantization, table));
    CALL_RUN(c, bevel_quantized_lookup(c->context, x.values, table, out));
    return call_finish_qtensor(c, to);
}

static PyObject *quantized_activation(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    bevel_activation activation = bevel_activation_of(call_int32(&c, args[1], "function"), 0, 0);
    activation.alpha = (float)call_double(&c, args[2], "a parameter of the activation");
    activation.beta = (float)call_double(&c, args[3], "a parameter of the activation");
    return activate(&c, x, &activation, call_coding(&c, args + 4, &x.coding), args[6], args[7]);
}

static PyObject *combine(PyObject *const *args, Py_ssize_t count, bool multiplies) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    const coding to = call_coding(&c, args + 2, NULL);
    const bevel_output_options options = read_relu(&c, args[4]);
    const qtensor a = call_qtensor(&c, args[0], "a");
    if (!is_qtensor(args[1])) {
        bevel_activation activation =
            bevel_activation_of(multiplies ? BEVEL_FUNCTION_MUL : BEVEL_FUNCTION_ADD,
                                (float)call_double(&c, args[1], "b (if not a QTensor)"), 0);
        activation.relu = options.relu;
        return activate(&c, a, &activation, to, Py_None, args[5]);
    }
    const qtensor b = call_qtensor(&c, args[1], "b");
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_broadcast_shape(c.context, a.values, b.values, &shape));
    const bool a_is_whole = a.values->ndim == shape.ndim &&
                            memcmp(a.values->shape, shape.sizes, shape.ndim * sizeof(int64_t)) == 0;
    const bevel_tensor *out = call_output_like(
        &c, args[5], shape.ndim, shape.sizes, a.values->dtype,
        a_is_whole || is_channels_last(a.values, CHANNEL_AXIS) ? a.values : b.values, CHANNEL_AXIS);
    CALL_RUN(&c, (multiplies ? bevel_quantized_mul : bevel_quantized_add)(
                     c.context, a.values, &a.coding.quantization, b.values, &b.coding.quantization,
                     &options, &to.quantization, out));
    return call_finish_qtensor(&c, to);
}

static PyObject *quantized_add(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return combine(args, count, false);
}

static PyObject *quantized_mul(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return combine(args, count, true);
}

static PyObject *quantized_prelu(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    const bevel_tensor *slopes = call_input(&c, args[1], "weight");
    const coding to = call_coding(&c, args + 2, NULL);
    const bevel_tensor *out = call_same_output(&c, args[4], x.values);
    CALL_RUN(&c, bevel_quantized_prelu(c.context, x.values, &x.coding.quantization, slopes,
                                       &to.quantization, out));
    return call_finish_qtensor(&c, to);
}

/* A call holds too few arrays for these. */
typedef struct qtensor_list {
    Py_ssize_t count, borrowed_count;
    borrowed *arrays;
    bevel_tensor *tensors;
    coding *codings;
    const bevel_quantization **quantizations;
} qtensor_list;

/* Whether or not it fails, `list->arrays` must be given back and freed. */
static void read_list(call *c, PyObject *tuple, qtensor_list *list) {
    const size_t each = sizeof(borrowed) + sizeof(bevel_tensor) + sizeof(coding) + sizeof(void *);
    const Py_ssize_t count = PyTuple_Size(tuple);
    *list = (qtensor_list){.count = count, .arrays = count < 0 ? NULL : PyMem_Calloc(count, each)};
    if ((c->failed = !list->arrays)) {
        if (count >= 0)
            PyErr_NoMemory();
        return;
    }
    list->tensors = (bevel_tensor *)(list->arrays + count);
    list->codings = (coding *)(list->tensors + count);
    list->quantizations = (const bevel_quantization **)(list->codings + count);
    for (Py_ssize_t i = 0; i < count && !c->failed; i++) {
        list->quantizations[i] = &list->codings[i].quantization;
        if (i == 0) { /* the result follows its kind */
            const qtensor first = call_qtensor(c, PyTuple_GetItem(tuple, i), "an input");
            list->tensors[i] = *first.values;
            list->codings[i] = first.coding;
            continue;
        }
        PyObject *values =
            call_qtensor_parts(c, PyTuple_GetItem(tuple, i), "an input", &list->codings[i]);
        if (values) {
            borrowed *array = &list->arrays[list->borrowed_count++];
            c->failed = !borrow(array, values, "an input", false);
            list->tensors[i] = array->tensor;
            Py_DECREF(values);
        }
    }
}

static PyObject *quantized_cat(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    qtensor_list list;
    read_list(&c, args[0], &list);
    const int32_t axis = call_dim(&c, args[1]);
    const bevel_output_options options = read_relu(&c, args[4]);
    bevel_shape shape = {0};
    CALL_QUERY(&c, bevel_concat_output_shape(c.context, list.tensors, list.count, axis, &shape));
    coding to = {0};
    if (!c.failed && list.tensors) {
        const bevel_tensor *like = list.tensors;
        while (like + 1 < list.tensors + list.count && !is_channels_last(like, CHANNEL_AXIS))
            like++;
        to = call_coding(&c, args + 2, list.codings);
        const bevel_tensor *out = call_output_like(&c, args[5], shape.ndim, shape.sizes,
                                                   list.tensors->dtype, like, CHANNEL_AXIS);
        CALL_RUN(&c, bevel_quantized_concat(c.context, list.tensors, list.quantizations, list.count,
                                            axis, &options, &to.quantization, out));
    }
    give_all_back(list.arrays, list.borrowed_count);
    PyMem_Free(list.arrays);
    return call_finish_qtensor(&c, to);
}

PyMethodDef quantized_operators_methods[] = {
    FAST_METHOD(quantized_activation), FAST_METHOD(quantized_add), FAST_METHOD(quantized_mul),
    FAST_METHOD(quantized_prelu),      FAST_METHOD(quantized_cat), {0},
};
