/* Quantized linear layers. A convolution keeps its packed weights in a bevel_linear too. */
#ifndef BEVEL_QUANTIZED_LINEAR_H
#define BEVEL_QUANTIZED_LINEAR_H

#include "gemm/int8_weights.h"
#include "quantized/layers/qgemm.h"
#include "quantized/operands.h"

/* One allocation: this header, the packed weights, then the arrays of `columns`. */
struct bevel_linear {
    bevel_allocator allocator;
    bv_int8_layout weights;
    bv_tier_set tiers; /* for the other kernels too, since `finish` must suit the strips */
    int64_t out_features, in_features;
    bv_type weight_type; /* as given; packed weights are int8 */
    bv_column_terms columns;
    _Alignas(BV_CACHE_LINE) char packed[];
};

/* A layer's arguments, checked. They last for the call. */
typedef struct bv_qweights {
    bv_type type; /* as given */
    int64_t columns, depth;
    const int8_t *codes; /* [columns][depth] */
    bv_channel_qparams qparams;
    const float *bias; /* or NULL */
} bv_qweights;

/* Dimension 0 of `view` is the columns. Depth runs over the others, channels last. */
bevel_status bv_read_qweights(bevel_context *context, const bv_view *view,
                              const bevel_quantization *quantization, const bevel_tensor *bias,
                              bv_qweights *weights);

/* As an int8. */
static inline int32_t bv_weight_zero_point(const bv_qweights *weights, int64_t column) {
    return weights->qparams.zero_points[weights->qparams.axis == 0 ? column : 0] - 128;
}

/* The columns are cut into `groups` equal matrices. */
bevel_status bv_linear_make(bevel_context *context, const bv_qweights *weights, int64_t groups,
                            bv_int8_use use, bevel_allocator allocator, bevel_linear **linear);

/* bevel_linear_create, for a caller that knows how the layer will be used and where it should lie.
 */
bevel_status bv_linear_create(bevel_context *context, const bevel_tensor *weight,
                              const bevel_quantization *quantization, const bevel_tensor *bias,
                              bv_int8_use use, bevel_allocator allocator, bevel_linear **linear);

/* Writes the outputs of bevel_linear_unpack but the weight. */
bevel_status bv_unpack_terms(bevel_context *context, const bevel_linear *linear,
                             const bevel_tensor *scales, const bevel_tensor *zero_points,
                             const bevel_tensor *bias);

/* [out_features][in_features], in the type that was given. */
void bv_unpack_codes(const bevel_linear *linear, uint8_t *codes);

typedef struct bv_qlinear_plan {
    bv_qgemm_plan qgemm;
    const bevel_linear *linear;
    int64_t scratch;
} bv_qlinear_plan;

void bv_plan_qlinear(const bevel_context *context, const bevel_linear *linear, int64_t rows,
                     const bv_qgemm_options *options, bv_qlinear_plan *plan);

/* x is [rows][in_features], and `out` and any residual are [rows][out_features]. */
void bv_run_qlinear(bevel_context *context, const bv_qlinear_plan *plan, const void *x,
                    const void *residual, void *out, void *scratch);

#endif
