/* Scales and zero points as ONNX gives them: inputs of a node, of which either may be left out. A
 * zero point has the type of its codes. */
#pragma once

#include "network/value.h"
#include "quantized/operands.h"

/* Of a whole tensor, from a step's operands. */
static inline bv_qparams bv_load_qparams(bv_type codes, const bv_view *scale,
                                         const bv_view *zero_point) {
    const uint8_t flip = bv_flip_of(codes);
    return bv_qparams_of(scale->data ? *(const float *)scale->data : 1,
                         (zero_point->data ? *(const uint8_t *)zero_point->data : 0) ^ flip, flip);
}

static inline bool bv_are_known(const bv_value *scale, const bv_value *zero_point) {
    return (!bv_is_given(scale) || bv_is_known(scale)) &&
           (!bv_is_given(zero_point) || bv_is_known(zero_point));
}

/* Fills in the scales and zero points for `qparams->channels`. Each input must have one element,
 * or one for each channel. */
bevel_status bv_known_qparams(bv_planner *planner, bv_type codes, const bv_value *scale,
                              const bv_value *zero_point, bv_channel_qparams *qparams);

/* Likewise for a whole tensor, whose scale must be positive and normal. */
bevel_status bv_known_tensor_qparams(bv_planner *planner, bv_type codes, const bv_value *scale,
                                     const bv_value *zero_point, bv_qparams *qparams);
