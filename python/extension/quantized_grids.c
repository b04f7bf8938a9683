/* The bindings of packed and fake quantization. _native/quantized_operators.pyi names their
 * arguments. */
#include "qtensor.h"

enum { GRID_ARGUMENTS = 6 };

/* From scale, zero_point, axis, rounding, lowest and highest. Without a rounding, the type of the
 * zero point chooses one. */
static bevel_grid read_grid(call *c, PyObject *const args[GRID_ARGUMENTS]) {
    bevel_grid grid = bevel_grid_of(1, 0, call_int32(c, args[4], "quant_min"), 0);
    grid.highest = call_int32(c, args[5], "quant_max");
    if (args[2] == Py_None) {
        grid.scale = (float)call_double(c, args[0], "scale (without an axis)");
    } else {
        grid.scales = call_input(c, args[0], "scale");
        grid.axis = call_int32(c, args[2], "axis");
    }
    bool is_float = PyFloat_Check(args[1]);
    if (args[2] == Py_None || is_float || PyLong_Check(args[1])) {
        grid.zero_point = (float)call_double(c, args[1], "zero_point");
    } else {
        grid.zero_points = call_input(c, args[1], "zero_point");
        is_float = grid.zero_points->dtype.code != BEVEL_CODE_INT &&
                   grid.zero_points->dtype.code != BEVEL_CODE_UINT;
    }
    grid.rounding = args[3] != Py_None ? call_int32(c, args[3], "rounding")
                    : is_float         ? BEVEL_ROUNDING_FRACTIONAL
                                       : BEVEL_ROUNDING_TORCH;
    return grid;
}

static PyObject *quantize_packed(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, GRID_ARGUMENTS + 3))
        return NULL;
    const bevel_tensor *x = call_input(&c, args[0], "x");
    const bevel_grid grid = read_grid(&c, args + 3);
    const int32_t bits = call_int32(&c, args[1], "bits");
    uint64_t all_bits = (uint64_t)bits;
    for (int d = 0; d < x->ndim; d++)
        all_bits *= (uint64_t)x->shape[d];
    const bevel_tensor *out =
        call_output(&c, args[2], 1, &(int64_t){(int64_t)((all_bits + 7) / 8)}, BEVEL_UINT8);
    CALL_RUN(&c, bevel_quantize_packed(c.context, x, &grid, bits, out));
    if (!c.failed)
        call_add_result(&c, shape_tuple(x->ndim, x->shape));
    return call_finish(&c);
}

static PyObject *dequantize_packed(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, GRID_ARGUMENTS + 5))
        return NULL;
    const bevel_tensor *x = call_input(&c, args[0], "values");
    const bevel_grid grid = read_grid(&c, args + 5);
    const int32_t bits = call_int32(&c, args[1], "bits");
    int64_t shape[BEVEL_MAX_DIMS];
    const int ndim = call_integers(&c, args[2], "shape", shape);
    const bevel_tensor *out = call_typed_output(&c, args[3], args[4], ndim, shape, BEVEL_FLOAT32);
    call_expect_shape(&c, out, ndim, shape);
    CALL_RUN(&c, bevel_dequantize_packed(c.context, x, &grid, bits, out));
    return call_finish(&c);
}

static PyObject *fake_quantize(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, GRID_ARGUMENTS + 3))
        return NULL;
    const bevel_tensor *x = call_input(&c, args[0], "x");
    const bevel_grid grid = read_grid(&c, args + 3);
    const bevel_tensor *out = call_same_output(&c, args[2], x), *mask = NULL;
    if (call_bool(&c, args[1]))
        mask = call_output_like(&c, Py_None, x->ndim, x->shape, bevel_dtype_of(BEVEL_CODE_BOOL, 8),
                                x, 1);
    CALL_RUN(&c, bevel_fake_quantize(c.context, x, &grid, out, mask));
    return call_finish(&c);
}

static PyObject *fake_quantize_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, GRID_ARGUMENTS + 4))
        return NULL;
    const bevel_tensor *x = call_input(&c, args[0], "x");
    const bevel_tensor *grad_out = call_input(&c, args[1], "grad_out");
    const bevel_grid grid = read_grid(&c, args + 4);
    const bool learns = args[2] != Py_None;
    const double factor = learns ? call_double(&c, args[2], "grad_factor") : 1;
    const bevel_tensor *grad_x = call_same_output(&c, args[3], x);
    call_rename(&c, "grad_x", "out");
    const int64_t channels = grid.scales && grid.scales->ndim == 1 ? grid.scales->shape[0] : 1;
    const bevel_tensor *of_scales =
        learns ? call_output(&c, NULL, 1, &channels, BEVEL_FLOAT32) : NULL;
    const bevel_tensor *of_zero_points =
        learns ? call_output(&c, NULL, 1, &channels, BEVEL_FLOAT32) : NULL;
    CALL_RUN(&c, bevel_fake_quantize_backward(c.context, grad_out, x, &grid, factor, grad_x,
                                              of_scales, of_zero_points));
    return call_finish(&c);
}

PyMethodDef quantized_grids_methods[] = {
    FAST_METHOD(quantize_packed),
    FAST_METHOD(dequantize_packed),
    FAST_METHOD(fake_quantize),
    FAST_METHOD(fake_quantize_backward),
    {0},
};
