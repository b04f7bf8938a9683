/* Checking and staging the operands of a public call: codes and their bevel_quantization. */
#pragma once

#include "bevel/quantized_operators.h"
#include "core/axes.h"
#include "core/context.h"
#include "gpu/gpu.h"
#include "quantized/qparams.h"

/* The qparams of each channel along an axis, or of the whole tensor as one channel. */
typedef struct bv_channel_qparams {
    int axis;
    bv_split_shape channels;
    float *scales;        /* in scratch */
    int32_t *zero_points; /* likewise, moved to [0, 255] */
    bool divide;
    bool one_zero_point; /* for all channels */
    /* Those that are on the call's GPU, unread and unchecked, or NULL. Scratch holds stand-ins. */
    const bevel_tensor *gpu_scales, *gpu_zero_points;
} bv_channel_qparams;

/* `codes` is the uint8 or int8 tensor, and `name` that of the quantization argument. */
bevel_status bv_read_channel_qparams(bevel_context *context, const bevel_quantization *quantization,
                                     const char *name, const bv_view *codes,
                                     bv_channel_qparams *qparams);

/* For codes that must be quantized per tensor. `owner` names them. */
bevel_status bv_read_qparams(bevel_context *context, const bevel_quantization *quantization,
                             const char *owner, bv_type codes, bv_qparams *qparams);

bevel_status bv_check_convention(bevel_context *context, int32_t convention);

typedef struct bv_qview {
    bv_view view;
    bv_qparams qparams;
} bv_qview;

bevel_status bv_qview_of(bevel_context *context, const bevel_tensor *tensor,
                         const bevel_quantization *quantization, const char *name, bv_qview *codes);

/* Likewise for `out`, which must have the shape given. `options` may be NULL. */
bevel_status bv_qview_of_out(bevel_context *context, const bevel_tensor *out,
                             const bevel_quantization *quantization,
                             const bevel_output_options *options, int ndim, const int64_t *shape,
                             bv_qview *codes);

/* Checks that `out` has the type of `x`, and the shape given. */
bevel_status bv_expect_codes_like(bevel_context *context, const bv_view *out, const bv_view *x,
                                  const bevel_shape *shape);

/* What the run of an operator from codes to codes takes. */
typedef struct bv_staged_codes {
    const uint8_t *x;
    uint8_t *out;
    void *scratch;
} bv_staged_codes;

bevel_status bv_stage_codes(bevel_context *context, const bv_view *x, const bv_view *out,
                            int64_t scratch, bv_staged_codes *staged);
