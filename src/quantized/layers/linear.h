/* Quantized linear layers. A convolution keeps its packed weights in a bevel_linear too. */
#ifndef BEVEL_QUANTIZED_LINEAR_H
#define BEVEL_QUANTIZED_LINEAR_H

#include "gemm/int8_weights.h"
#include "quantized/kernels/linear_epilogue.h"
#include "quantized/layers/qgemm.h"
#include "quantized/operands.h"
#include "quantized/rotation.h"

/* One allocation: this header, the packed weights, then the arrays of `columns` and `rotation`. */
struct bevel_linear {
    bevel_allocator allocator;
    bv_int8_layout weights;
    bv_tier_set tiers; /* for the other kernels too, since `finish` must suit the strips */
    int64_t out_features, in_features;
    bv_type weight_type; /* as given; packed weights are int8 */
    bv_column_terms columns;
    const bv_rotate_kernels *rotate; /* NULL unless it has the form of rotation.h */
    bv_rotation rotation;
    _Alignas(BV_CACHE_LINE) char packed[];
};

/* A layer's arguments, checked. They last for the call. */
typedef struct bv_qweights {
    bv_type type; /* as given */
    int64_t columns, depth;
    const int8_t *codes; /* [columns][depth] */
    bv_channel_qparams qparams;
    const float *bias;     /* or NULL */
    const float *rotation; /* the terms [3][features] of rotated weights, or NULL */
    int64_t features;
} bv_qweights;

/* Dimension 0 of `view` is the columns. Depth runs over the others, channels last. */
bevel_status bv_read_qweights(bevel_context *context, const bv_view *view,
                              const bevel_quantization *quantization, const bevel_tensor *bias,
                              bv_qweights *weights);

/* Just the codes, of which uint8 become their int8 twins. */
bevel_status bv_read_signed_codes(bevel_context *context, const bv_view *view,
                                  const int8_t **codes);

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

/* `bias` is NULL, or floats with one for each row of the codes. It checks the others. */
bevel_status bv_rotated_linear_make(bevel_context *context, const bv_view *codes,
                                    const bv_view *scales, const bv_view *terms,
                                    const bv_view *bias, bv_int8_use use, bevel_allocator allocator,
                                    bevel_linear **linear);

/* Writes the outputs of bevel_linear_unpack but the weight. */
bevel_status bv_unpack_terms(bevel_context *context, const bevel_linear *linear,
                             const bevel_tensor *scales, const bevel_tensor *zero_points,
                             const bevel_tensor *bias);

/* [out_features][weights.depth], in the type that was given. */
void bv_unpack_codes(const bevel_linear *linear, uint8_t *codes);

/* One use of a layer. The activation and the residual are for float results. */
typedef struct bv_qlinear {
    const bevel_linear *linear;
    int64_t rows;
    bv_qgemm_options options;
    bv_activation activation;
    int64_t x_stride, residual_stride; /* in elements */
    bool is_one_block;                 /* see bv_gemm */
} bv_qlinear;

typedef struct bv_qlinear_plan {
    bv_qlinear layer;
    bv_qgemm_plan qgemm;
    const bv_qlinear_epilogue_kernel *epilogue;
    const bv_qlinear_fused_kernel *fused; /* or NULL */
    int64_t scratch;
} bv_qlinear_plan;

typedef struct bv_qlinear_operands {
    const void *x;
    const float *residual; /* or NULL */
    void *out;             /* dense */
} bv_qlinear_operands;

void bv_plan_qlinear(const bevel_context *context, const bv_qlinear *layer, bv_qlinear_plan *plan);
void bv_run_qlinear(bevel_context *context, const bv_qlinear_plan *plan,
                    bv_qlinear_operands operands, void *scratch);

/* For codes whose qparams are not known until the run. */
void bv_set_qlinear_qparams(bv_qlinear_plan *plan, bv_qparams x_qparams);

#endif
