/* int8 convolution in the graph, on one or two axes. Int8Conv gives
 *
 *     y = after(activation(sum * (x_scale * weight_scale) + bias) + residual)
 *
 * where `sum` is the convolution of x's codes less their zero points with the weights less theirs.
 * It is exact, modulo 2^32, and padding stands for 0. The attributes are those of Conv, and
 * `activation` and `after` as in network/activation.h. The first three inputs must be given.
 *
 * "One or C" is a tensor of any shape that has one value, or one for each channel. Zero points have
 * the type of their codes. To round v is to take round(v) + zero point, ties to even, saturated.
 *
 * A float x becomes uint8 codes in one of three ways. What is rounded is
 * x * (1 / channel_scale * gate), so the weights must hold the channels' scales.
 *   - With a zero point, statically. x_scale is then 1.
 *   - With a 1x1 kernel, one group and no padding, over each pixel's own range.
 *   - Otherwise over each sample's range, by the rule of DynamicQuantizeLinear.
 * The attribute `small_codes` says that the weights were made for gemm/small_codes.h. Own ranges
 * then span the codes from 0 to 127, and nothing else changes.
 *
 * With the attribute `points`, a 3x3 layer has weights of [O, C, 4, 4], which are four times its
 * Winograd points, and `sum` is that of quantized/kernels/rounded_winograd.h.
 *
 * Codes cannot hold NaN or infinity, so they may come with marks: bool [N], true for a sample whose
 * floats were not all finite. A second output gives those of y: the samples that are marked in
 * x or the residual, or whose floats there are not finite. A float y is NaN in the samples that
 * the inputs mark, and in those whose x is not finite.
 *
 * Int8DeformConv has the attributes of DeformConv, and takes float x, offsets and a mask. It
 * samples in float32, and rounds the samples of one output pixel and group over their own range,
 * after dividing them by the channels' scales. It takes no zero point for x, and no gate.
 *
 * Int8Expansion is a pointwise Int8Conv without a residual, and then a float depthwise convolution:
 *
 *     y = after(depthwise(activation(sum * (x_scale * weight_scale) + bias)) + depthwise_bias)
 *
 * Its window is that of the depthwise layer. If y is codes, they are uint8. If it is floats, a
 * third output may give the means of its rows, as [N, O, H, 1]. */
#pragma once

enum bv_int8_conv_input {
    BV_INT8_CONV_X, /* [N, C, ...]: float32, or uint8 or int8 codes */
    /* Constants. */
    BV_INT8_CONV_WEIGHTS,     /* int8 or uint8 [O, C / group, ...], with any strides */
    BV_INT8_CONV_SCALES,      /* float32, one or O */
    BV_INT8_CONV_BIAS,        /* float32, one or O */
    BV_INT8_CONV_ZERO_POINTS, /* one or O */
    /* One of each may change from run to run, and they stand for 1 and 0 if they are left out. Zero
     * points may instead be a constant of C uint8, without a scale. */
    BV_INT8_CONV_X_SCALE,
    BV_INT8_CONV_X_ZERO_POINT,
    /* With scales, one or O, the result is codes of y * (1 / scale). They have the type of the zero
     * points, which are one or O, or are uint8 without them. */
    BV_INT8_CONV_OUT_SCALE,
    BV_INT8_CONV_OUT_ZERO_POINT,
    /* float32, or codes that stand for (code - zero point) * scale, with one or O of each. It
     * broadcasts as in Add, but may widen y only if both are floats. */
    BV_INT8_CONV_RESIDUAL,
    BV_INT8_CONV_RESIDUAL_SCALE,
    BV_INT8_CONV_RESIDUAL_ZERO_POINT,
    /* For a float x. */
    BV_INT8_CONV_CHANNEL_SCALES, /* float32, one or C */
    BV_INT8_CONV_GATE,           /* float32, which broadcasts with x as in Mul */
    BV_INT8_CONV_X_MARKS,
    BV_INT8_CONV_RESIDUAL_MARKS,
    BV_INT8_CONV_INPUTS,
    /* Of Int8DeformConv alone. */
    BV_INT8_CONV_OFFSETS = BV_INT8_CONV_INPUTS,
    BV_INT8_CONV_MASK,
    BV_INT8_DEFORM_CONV_INPUTS,
    /* Of Int8Expansion alone. */
    BV_INT8_CONV_DEPTHWISE_WEIGHTS = BV_INT8_CONV_INPUTS, /* as PackConv gives them */
    BV_INT8_CONV_DEPTHWISE_BIAS,
    BV_INT8_EXPANSION_INPUTS
};
