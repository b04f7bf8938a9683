/* The bindings of norms and reductions. _native/quantized_operators.pyi names their arguments. */
#include "qtensor.h"

#include <string.h>

typedef struct norm {
    qtensor x;
    coding to;
    bevel_norm_options options;
    const bevel_tensor *out;
} norm;

enum { NORM_ARGUMENTS = 8 };

/* From x, scale, zero_point, weight, bias, eps, relu and out. */
static void read_norm(call *c, PyObject *const args[NORM_ARGUMENTS], norm *n) {
    n->x = call_qtensor(c, args[0], "x");
    n->to = call_coding(c, args + 1, NULL);
    n->options = bevel_norm_defaults();
    n->options.weight = call_optional_input(c, args[3], "weight");
    n->options.bias = call_optional_input(c, args[4], "bias");
    n->options.epsilon = (float)call_double(c, args[5], "eps");
    call_rename(c, "epsilon", "eps");
    n->options.relu = call_bool(c, args[6]);
    n->out = call_same_output(c, args[7], n->x.values);
}

static PyObject *quantized_batch_norm(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    norm n;
    if (!call_begin(&c, count, NORM_ARGUMENTS + 2))
        return NULL;
    read_norm(&c, args, &n);
    const bevel_tensor *mean = call_input(&c, args[NORM_ARGUMENTS], "running_mean");
    const bevel_tensor *variance = call_input(&c, args[NORM_ARGUMENTS + 1], "running_var");
    call_rename(&c, "mean", "running_mean");
    call_rename(&c, "variance", "running_var");
    CALL_RUN(&c, bevel_quantized_batch_norm(c.context, n.x.values, &n.x.coding.quantization, mean,
                                            variance, &n.options, &n.to.quantization, n.out));
    return call_finish_qtensor(&c, n.to);
}

static PyObject *quantized_group_norm(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    norm n;
    if (!call_begin(&c, count, NORM_ARGUMENTS + 1))
        return NULL;
    read_norm(&c, args, &n);
    const bevel_tensor *x = n.x.values;
    const int64_t groups = args[NORM_ARGUMENTS] != Py_None
                               ? call_int64(&c, args[NORM_ARGUMENTS], "num_groups")
                           : x->ndim > 1 && x->shape[1] > 0 ? x->shape[1]
                                                            : 1;
    call_rename(&c, "groups", "num_groups");
    CALL_RUN(&c, bevel_quantized_group_norm(c.context, x, &n.x.coding.quantization, groups,
                                            &n.options, &n.to.quantization, n.out));
    return call_finish_qtensor(&c, n.to);
}

static PyObject *quantized_layer_norm(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    norm n;
    if (!call_begin(&c, count, NORM_ARGUMENTS + 1))
        return NULL;
    read_norm(&c, args, &n);
    const bevel_tensor *x = n.x.values;
    int64_t shape[BEVEL_MAX_DIMS];
    const int dims = call_integers(&c, args[NORM_ARGUMENTS], "normalized_shape", shape);
    if (dims < 1 || dims > x->ndim ||
        memcmp(shape, x->shape + x->ndim - dims, dims * sizeof *shape) != 0)
        call_refuse(&c, "normalized_shape is %.100R, expected the last sizes of x",
                    args[NORM_ARGUMENTS]);
    CALL_RUN(&c, bevel_quantized_layer_norm(c.context, x, &n.x.coding.quantization, dims,
                                            &n.options, &n.to.quantization, n.out));
    return call_finish_qtensor(&c, n.to);
}

/* A bit for each dimension named. As in torch, naming none names all. */
static unsigned read_reduced(call *c, PyObject *dim, int ndim) {
    int64_t axes[BEVEL_MAX_DIMS];
    const int count = dim == Py_None ? 0 : call_integers(c, dim, "dim", axes);
    unsigned reduced = 0;
    for (int i = 0; i < count && !c->failed; i++) {
        const int64_t axis = axes[i] < 0 ? axes[i] + ndim : axes[i];
        if (axis < 0 || axis >= ndim || reduced >> axis & 1)
            call_refuse(c, "dim is %.100R, expected dimensions of x, each once", dim);
        else
            reduced |= 1U << axis;
    }
    return count ? reduced : ~0U;
}

typedef struct laid_out {
    bevel_tensor tensor;
    int64_t shape[BEVEL_MAX_DIMS], strides[BEVEL_MAX_DIMS];
} laid_out;

/* Makes the result, and describes it with a size of 1 for each reduced dimension. */
static const bevel_tensor *reduced_output(call *c, PyObject *given, const bevel_tensor *x,
                                          unsigned reduced, bool keeps, laid_out *room) {
    int64_t shape[BEVEL_MAX_DIMS];
    int ndim = 0;
    for (int d = 0; d < x->ndim; d++)
        if (keeps || !(reduced >> d & 1))
            shape[ndim++] = reduced >> d & 1 ? 1 : x->shape[d];
    const bevel_tensor *out = call_output_like(c, given, ndim, shape, x->dtype, x, 1);
    call_expect_shape(c, out, ndim, shape);
    for (int d = 0, own = 0; d < x->ndim && !c->failed; d++) {
        const bool is_own = keeps || !(reduced >> d & 1);
        room->shape[d] = is_own ? shape[own] : 1;
        room->strides[d] = is_own && out->strides ? out->strides[own] : 0;
        own += is_own;
    }
    room->tensor = *out;
    room->tensor.ndim = x->ndim;
    room->tensor.shape = room->shape;
    room->tensor.strides = out->strides ? room->strides : NULL;
    return &room->tensor;
}

static PyObject *quantized_reduce(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    const unsigned reduced = read_reduced(&c, args[1], x.values->ndim);
    const coding to = call_coding(&c, args + 3, &x.coding);
    const bool is_mean = args[5] == Py_None;
    const double correction = is_mean ? 0 : call_double(&c, args[5], "correction");
    laid_out room;
    const bevel_tensor *out =
        reduced_output(&c, args[6], x.values, reduced, call_bool(&c, args[2]), &room);
    const bevel_quantization *of_x = &x.coding.quantization;
    CALL_RUN(&c, is_mean ? bevel_quantized_mean(c.context, x.values, of_x, &to.quantization, out)
                         : bevel_quantized_std(c.context, x.values, of_x, correction,
                                               &to.quantization, out));
    return call_finish_qtensor(&c, to);
}

static PyObject *quantized_softmax(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    const int32_t axis = call_dim(&c, args[1]);
    const coding to = call_coding(&c, args + 2, NULL);
    const bevel_tensor *out = call_same_output(&c, args[4], x.values);
    CALL_RUN(&c, bevel_quantized_softmax(c.context, x.values, &x.coding.quantization, axis,
                                         &to.quantization, out));
    return call_finish_qtensor(&c, to);
}

static PyObject *quantized_topk(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    const qtensor x = call_qtensor(&c, args[0], "x");
    const int64_t k = call_int64(&c, args[1], "k");
    const int32_t axis = call_dim(&c, args[2]), ndim = x.values->ndim;
    const bool largest = call_bool(&c, args[3]);
    int64_t shape[BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim; d++) { /* the library refuses a bad k or axis */
        const bool is_cut = (d == axis || d - ndim == axis) && k >= 0 && k < x.values->shape[d];
        shape[d] = is_cut ? k : x.values->shape[d];
    }
    const bevel_tensor *out =
        call_output_like(&c, Py_None, ndim, shape, x.values->dtype, x.values, 1);
    const bevel_tensor *indices =
        call_output_like(&c, Py_None, ndim, shape, BEVEL_INT64, x.values, 1);
    CALL_RUN(&c, bevel_quantized_top_k(c.context, x.values, k, axis, largest, out, indices));
    return call_finish_qtensor(&c, x.coding);
}

PyMethodDef quantized_statistics_methods[] = {
    FAST_METHOD(quantized_batch_norm),
    FAST_METHOD(quantized_group_norm),
    FAST_METHOD(quantized_layer_norm),
    FAST_METHOD(quantized_reduce),
    FAST_METHOD(quantized_softmax),
    FAST_METHOD(quantized_topk),
    {0},
};
