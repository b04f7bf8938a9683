/* The quantized operators that run on a GPU. Each takes checked views, which it may reorder, and
 * ends the call. */
#ifndef BEVEL_QUANTIZED_GPU_H
#define BEVEL_QUANTIZED_GPU_H

#include "gpu/gpu.h"
#include "quantized/kernels.h"
#include "quantized/parameters.h"

/* From floats to codes or back. They are not empty. */
bevel_status bv_gpu_convert(bevel_context *context, bv_view *from, const bv_parameters *parameters,
                            bv_view *to);

bevel_status bv_gpu_combine(bevel_context *context, const bv_binary *binary, bv_view *a, bv_view *b,
                            bv_view *out);

bevel_status bv_gpu_look_up(bevel_context *context, bv_view *x, const uint8_t table[256],
                            bv_view *out);

#endif
