/* From a range of values to a scale and a zero point. */
#ifndef BEVEL_QUANTIZED_CHOOSE_H
#define BEVEL_QUANTIZED_CHOOSE_H

#include "quantized/kernels.h"

typedef struct bv_choice {
    float scale;
    int32_t zero_point; /* in [0, 255] */
} bv_choice;

/* The rule of ONNX's DynamicQuantizeLinear, except that the scale stays normal and finite. */
bv_choice bv_choose_as_onnx(float low, float high);

/* A dynamic layer's rule. A range that is not finite gets a scale that makes every output NaN. */
static inline bv_choice bv_choose_dynamically(bv_range range) {
    return range.finite ? bv_choose_as_onnx(range.low, range.high) : (bv_choice){NAN, 0};
}

#endif
