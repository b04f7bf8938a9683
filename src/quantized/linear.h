#ifndef BEVEL_QUANTIZED_LINEAR_H
#define BEVEL_QUANTIZED_LINEAR_H

#include "bevel/quantized.h"
#include "gemm/int8_weights.h"
#include "quantized/kernels.h"

/* One allocation: this header, the packed weights, then the arrays of `columns`. */
struct bevel_linear {
    bevel_allocator allocator;
    bv_int8_layout weights;
    const bv_quantized_kernels
        *kernels; /* of the same tiers, since `finish` must suit the strips */
    int64_t out_features, in_features;
    bv_type weight_type; /* as given; packed weights are int8 */
    bv_column_terms columns;
    _Alignas(BV_CACHE_LINE) char packed[];
};

#endif
