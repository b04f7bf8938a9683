/* int8 linear layers and tables in the graph. Int8Linear gives
 *
 *     Transpose(activation(x W^T + bias), perm) + residual
 *
 * as Linear does. It has the attributes of BV_ACTIVATION_ATTRIBUTES and `perm`, and the inputs
 * below, of which the first two must be given.
 *
 * A float x is rounded a row at a time, over that row's own range, and a row that is not finite
 * gives NaN. Sums are exact, modulo 2^32, and y = sum * (x_scale * weight_scale) + bias.
 *
 * Int8Gather(codes, indices, scales, terms) is Gather along axis 0 of the float32 matrix W that
 * quantized/rotation.h makes of those three. */
#pragma once

enum bv_int8_linear_input {
    BV_INT8_LINEAR_X, /* [..., K]: float32, or uint8 or int8 codes */
    /* Constants. */
    BV_INT8_LINEAR_WEIGHTS, /* int8 or uint8 [N, K], with any strides */
    /* float32, one or N. Without them the result is the int32 sums of codes, and the layer takes no
     * bias, activation or residual. */
    BV_INT8_LINEAR_SCALES,
    BV_INT8_LINEAR_BIAS,        /* float32 [..., N], whose other sizes are 1 */
    BV_INT8_LINEAR_RESIDUAL,    /* float32, which broadcasts as in Add. It need not be a constant */
    BV_INT8_LINEAR_ZERO_POINTS, /* of the weights' type, one or N */
    /* One float32, and one code of x's type. They may change from run to run, and stand for 1 and 0
     * if they are left out. */
    BV_INT8_LINEAR_X_SCALE,
    BV_INT8_LINEAR_X_ZERO_POINT,
    /* With a scale, the result is codes of the zero point's type, or uint8 without one. */
    BV_INT8_LINEAR_OUT_SCALE,
    BV_INT8_LINEAR_OUT_ZERO_POINT,
    /* Constant float32 [3, K]: the terms of quantized/rotation.h, whose arithmetic the layer then
     * has. The weights are its codes [N, D] with N scales and no zero points, and x is float32. */
    BV_INT8_LINEAR_ROTATION,
    BV_INT8_LINEAR_INPUTS
};
