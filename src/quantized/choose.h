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

#endif
