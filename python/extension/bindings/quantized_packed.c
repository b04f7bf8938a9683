/* The bindings of codes of fewer than 8 bits. */
#include "extension.h"

/* Without a rounding, the type of the zero point chooses one. */
GROUP("Grid")
bevel_grid group_grid(call *c, PyObject *scale, PyObject *zero_point, OPTIONAL const int32_t *axis,
                      OPTIONAL const int32_t *rounding, int32_t quant_min, int32_t quant_max) {
    bevel_grid grid = bevel_grid_of(1, 0, quant_min, quant_max);
    if (axis) {
        grid.scales = call_input(c, scale, "scale");
        grid.axis = *axis;
    } else {
        grid.scale = (float)call_double(c, scale, "scale (without an axis)");
    }
    bool is_float = PyFloat_Check(zero_point);
    if (!axis || is_float || PyLong_Check(zero_point)) {
        grid.zero_point = (float)call_double(c, zero_point, "zero_point");
    } else {
        grid.zero_points = call_input(c, zero_point, "zero_point");
        is_float = grid.zero_points->dtype.code != BEVEL_CODE_INT &&
                   grid.zero_points->dtype.code != BEVEL_CODE_UINT;
    }
    grid.rounding = rounding   ? *rounding
                    : is_float ? BEVEL_ROUNDING_FRACTIONAL
                               : BEVEL_ROUNDING_TORCH;
    return grid;
}

/* Gives the bytes, and the shape of x. */
BINDING("tuple[Array, tuple[int, ...]]")
void py_quantize_packed(call *c, const bevel_tensor *x, const bevel_grid *grid, int32_t bits,
                        OPTIONAL PyObject *out) {
    uint64_t all_bits = (uint64_t)bits;
    for (int d = 0; d < x->ndim; d++)
        all_bits *= (uint64_t)x->shape[d];
    const bevel_tensor *y =
        call_output(c, out, 1, &(int64_t){(int64_t)((all_bits + 7) / 8)}, BEVEL_UINT8);
    CALL_RUN(c, bevel_quantize_packed(c->context, x, grid, bits, y));
    if (!c->failed)
        call_add_result(c, shape_tuple(x->ndim, x->shape));
}

BINDING("Array")
void py_dequantize_packed(call *c, const bevel_tensor *values, const bevel_grid *grid, int32_t bits,
                          const bevel_shape *shape, OPTIONAL const bevel_dtype *dtype,
                          OPTIONAL PyObject *out) {
    const bevel_tensor *y =
        call_typed_output(c, dtype, out, shape->ndim, shape->sizes, BEVEL_FLOAT32);
    call_expect_shape(c, y, shape->ndim, shape->sizes);
    CALL_RUN(c, bevel_dequantize_packed(c->context, values, grid, bits, y));
}
