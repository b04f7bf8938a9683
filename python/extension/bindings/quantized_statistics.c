/* The bindings of norms and reductions. */
#include "extension.h"

#include <string.h>

GROUP("NormOptions")
bevel_norm_options group_norm_options(call *c, OPTIONAL const bevel_tensor *weight,
                                      OPTIONAL const bevel_tensor *bias, double eps, bool relu) {
    bevel_norm_options options = bevel_norm_defaults();
    options.weight = weight;
    options.bias = bias;
    options.epsilon = (float)eps;
    options.relu = relu;
    call_rename(c, "epsilon", "eps");
    return options;
}

BINDING("QTensor")
void py_quantized_batch_norm(call *c, const qtensor *x, const bevel_tensor *running_mean,
                             const bevel_tensor *running_var, const bevel_norm_options *options,
                             const qparams *to, OPTIONAL PyObject *out) {
    call_rename(c, "mean", "running_mean");
    call_rename(c, "variance", "running_var");
    const bevel_tensor *y = call_same_output(c, out, x->values);
    CALL_RUN(c,
             bevel_quantized_batch_norm(c->context, x->values, &x->qparams.quantization,
                                        running_mean, running_var, options, &to->quantization, y));
    call_wrap_qtensor(c, to);
}

/* Without `num_groups`, each channel is a group. */
BINDING("QTensor")
void py_quantized_group_norm(call *c, const qtensor *x, OPTIONAL const int64_t *num_groups,
                             const bevel_norm_options *options, const qparams *to,
                             OPTIONAL PyObject *out) {
    const int64_t channels = x->values->ndim > 1 ? Py_MAX(x->values->shape[1], 1) : 1;
    call_rename(c, "groups", "num_groups");
    const bevel_tensor *y = call_same_output(c, out, x->values);
    CALL_RUN(c, bevel_quantized_group_norm(c->context, x->values, &x->qparams.quantization,
                                           num_groups ? *num_groups : channels, options,
                                           &to->quantization, y));
    call_wrap_qtensor(c, to);
}

BINDING("QTensor")
void py_quantized_layer_norm(call *c, const qtensor *x, PyObject *normalized_shape,
                             const bevel_norm_options *options, const qparams *to,
                             OPTIONAL PyObject *out) {
    const bevel_shape last = call_shape(c, normalized_shape, "normalized_shape");
    const int first = x->values->ndim - last.ndim;
    if (last.ndim < 1 || first < 0 ||
        memcmp(last.sizes, x->values->shape + first, last.ndim * sizeof(int64_t)) != 0)
        call_fail(c, PyExc_ValueError, "normalized_shape is %.100R, expected the last sizes of x",
                  normalized_shape);
    const bevel_tensor *y = call_same_output(c, out, x->values);
    CALL_RUN(c, bevel_quantized_layer_norm(c->context, x->values, &x->qparams.quantization,
                                           last.ndim, options, &to->quantization, y));
    call_wrap_qtensor(c, to);
}

/* A bit for each dimension named. As in torch, naming none names all. */
static unsigned read_reduced(call *c, PyObject *dim, int ndim) {
    const bevel_shape axes = dim ? call_shape(c, dim, "dim") : (bevel_shape){0};
    unsigned reduced = 0;
    for (int i = 0; i < axes.ndim && !c->failed; i++) {
        const int64_t axis = axes.sizes[i] < 0 ? axes.sizes[i] + ndim : axes.sizes[i];
        if (axis < 0 || axis >= ndim || reduced >> axis & 1)
            call_fail(c, PyExc_ValueError, "dim is %.100R, expected dimensions of x, each once",
                      dim);
        else
            reduced |= 1U << axis;
    }
    return axes.ndim ? reduced : ~0U;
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

/* The standard deviation, or without a `correction` the mean. */
BINDING("QTensor")
void py_quantized_reduce(call *c, const qtensor *x, OPTIONAL PyObject *dim, bool keepdim,
                         const optional_qparams *to, OPTIONAL const double *correction,
                         OPTIONAL PyObject *out) {
    to = to->is_given ? to : &x->qparams;
    laid_out room;
    const bevel_tensor *y =
        reduced_output(c, out, x->values, read_reduced(c, dim, x->values->ndim), keepdim, &room);
    const bevel_quantization *of_x = &x->qparams.quantization, *of_y = &to->quantization;
    CALL_RUN(c, correction ? bevel_quantized_std(c->context, x->values, of_x, *correction, of_y, y)
                           : bevel_quantized_mean(c->context, x->values, of_x, of_y, y));
    call_wrap_qtensor(c, to);
}

BINDING("QTensor")
void py_quantized_softmax(call *c, const qtensor *x, int32_t dim, const qparams *to,
                          OPTIONAL PyObject *out) {
    call_rename(c, "axis", "dim");
    const bevel_tensor *y = call_same_output(c, out, x->values);
    CALL_RUN(c, bevel_quantized_softmax(c->context, x->values, &x->qparams.quantization, dim,
                                        &to->quantization, y));
    call_wrap_qtensor(c, to);
}

BINDING("tuple[QTensor, Array]")
void py_quantized_topk(call *c, const qtensor *x, int64_t k, int32_t dim, bool largest) {
    const bevel_tensor *codes = x->values;
    int64_t shape[BEVEL_MAX_DIMS];
    for (int d = 0; d < codes->ndim; d++) { /* the library refuses a bad k or dim */
        const bool is_cut = (d == dim || d - codes->ndim == dim) && k >= 0 && k < codes->shape[d];
        shape[d] = is_cut ? k : codes->shape[d];
    }
    call_rename(c, "axis", "dim");
    const bevel_tensor *y = call_output_like(c, NULL, codes->ndim, shape, codes->dtype, codes, 1);
    const bevel_tensor *indices =
        call_output_like(c, NULL, codes->ndim, shape, BEVEL_INT64, codes, 1);
    CALL_RUN(c, bevel_quantized_top_k(c->context, codes, k, dim, largest, y, indices));
    call_wrap_qtensor(c, &x->qparams);
}
