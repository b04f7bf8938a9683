/* The second half of a transposed convolution. The first is a pointwise one, which multiplies each
 * input pixel by every tap. */
#pragma once

#include "bevel/core.h"
#include "dense/kernels/conv.h"

/* col2im: each output gets its bias, then the products that land on it in the order of their taps,
 * and then the epilogue. `x` is those products: [input pixels][groups][taps][a group's channels].
 * A depthwise layer needs no first half: its `x` is the input, and its weights [taps][channels].
 * Other layers give no weights. */
void bv_sum_transposed_taps(bevel_context *context, const bv_float_conv *conv,
                            bv_float_conv_operands operands);
