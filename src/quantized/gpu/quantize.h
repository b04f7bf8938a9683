/* The records that quantize.c passes to quantize.cl. */
#ifndef BEVEL_QUANTIZED_GPU_QUANTIZE_H
#define BEVEL_QUANTIZED_GPU_QUANTIZE_H

#include "gpu/divider.h"
#include "quantized/qparams.h"

/* Between dense floats and dense codes, both [outer][channels][inner]. */
typedef struct bv_gpu_conversion {
    int64_t count;
    int64_t quads; /* that wide accesses can take: all the whole ones, or none */
    bv_divider channels, inner;
    bv_qparams qparams;       /* what the arrays of qparams do not replace */
    int32_t float_type;       /* a bv_type */
    int32_t has_scales;       /* which zero points need too */
    int32_t zero_point_type;  /* one of BV_INDICES, or 0 without that array */
    int32_t zero_point_shift; /* which moves them to [0, 255] */
    int32_t divide;
} bv_gpu_conversion;

#endif
