/* A caller's bevel_quantization, checked against the tensor that it describes. */
#ifndef BEVEL_QUANTIZED_PARAMETERS_H
#define BEVEL_QUANTIZED_PARAMETERS_H

#include "bevel/quantized.h"
#include "core/view.h"

/* A dense tensor seen as [outer][count][inner]. Without an axis it is all `inner`. */
typedef struct bv_channels {
    int64_t outer, count, inner;
} bv_channels;

enum { BV_NO_AXIS = -1 };

bv_channels bv_channels_of(const bv_view *view, int axis);

typedef struct bv_parameters {
    int axis;
    bv_channels channels;
    float *scales;        /* in scratch, one per channel */
    int32_t *zero_points; /* likewise, moved to [0, 255] as the kernels want */
    bool divide;
    bool one_zero_point; /* for all channels */
    /* Those that are on the call's GPU, unread and unchecked, or NULL. Scratch holds stand-ins. */
    const bevel_tensor *gpu_scales, *gpu_zero_points;
} bv_parameters;

/* `codes` is the uint8 or int8 tensor, and `name` that of the quantization argument. */
bevel_status bv_read_parameters(bevel_context *context, const bevel_quantization *quantization,
                                const char *name, const bv_view *codes, bv_parameters *parameters);

bevel_status bv_check_convention(bevel_context *context, int32_t convention);

#endif
