/* The bindings of fake quantization. */
#include "extension.h"

BINDING("Array | tuple[Array, Array]")
void py_fake_quantize(call *c, const bevel_tensor *x, const bevel_grid *grid, bool return_mask,
                      OPTIONAL PyObject *out) {
    const bevel_tensor *y = call_same_output(c, out, x);
    const bevel_tensor *mask =
        return_mask ? call_output_like(c, NULL, x->ndim, x->shape, BEVEL_BOOL, x, 1) : NULL;
    CALL_RUN(c, bevel_fake_quantize(c->context, x, grid, y, mask));
}

/* With a `grad_factor`, the gradients of the scales and the zero points follow that of x. */
BINDING("Array | tuple[Array, Array, Array]")
void py_fake_quantize_backward(call *c, const bevel_tensor *x, const bevel_tensor *grad_out,
                               const bevel_grid *grid, OPTIONAL const double *grad_factor,
                               OPTIONAL PyObject *out) {
    const bevel_tensor *grad_x = call_same_output(c, out, x), *of_parameters[2] = {0};
    call_rename(c, "grad_x", "out");
    const int64_t channels = grid->scales && grid->scales->ndim == 1 ? grid->scales->shape[0] : 1;
    for (int i = 0; i < 2 && grad_factor; i++)
        of_parameters[i] = call_output(c, NULL, 1, &channels, BEVEL_FLOAT32);
    CALL_RUN(c, bevel_fake_quantize_backward(c->context, grad_out, x, grid,
                                             grad_factor ? *grad_factor : 1, grad_x,
                                             of_parameters[0], of_parameters[1]));
}
