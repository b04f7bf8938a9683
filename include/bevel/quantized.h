/* Quantized operators on plain uint8 and int8 tensors. A code q stands for (q - zero_point) *
 * scale. Every result here is the same, bit for bit, on every tier and with any number of threads.
 *
 * "Float" means float32, float16, bfloat16 or float64. The arithmetic is float32 for all four.
 *
 * bevel_quantize and bevel_dequantize also run on a GPU, with the same bits. Their scales and zero
 * points may then be on the host or on that device. A bad one on the device is a fault, and leaves
 * the results of its channel unspecified. */
#ifndef BEVEL_QUANTIZED_H
#define BEVEL_QUANTIZED_H

#include <math.h>

#include "bevel/core.h"
#include "bevel/window.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum bevel_convention {
    BEVEL_CONVENTION_TORCH = 0, /* round(x * (1 / scale)) */
    BEVEL_CONVENTION_ONNX = 1,  /* round(x / scale) */
} bevel_convention;

/* Scales must be positive, finite and normal, and zero points within the range of the codes. */
typedef struct bevel_quantization {
    size_t size;
    float scale; /* for the whole tensor, when `scales` is NULL */
    int32_t zero_point;
    const bevel_tensor *scales;      /* float, one per index of `axis` */
    const bevel_tensor *zero_points; /* integers, likewise; NULL uses `zero_point` throughout */
    int32_t axis;                    /* negative counts from the end */
    int32_t convention;              /* a bevel_convention; only bevel_quantize reads it */
} bevel_quantization;

static inline bevel_quantization bevel_per_tensor(float scale, int32_t zero_point) {
    bevel_quantization q = {sizeof q, scale, zero_point, NULL, NULL, 0, BEVEL_CONVENTION_TORCH};
    return q;
}

static inline bevel_quantization bevel_per_channel(const bevel_tensor *scales,
                                                   const bevel_tensor *zero_points, int32_t axis) {
    bevel_quantization q = {sizeof q, 1, 0, scales, zero_points, axis, BEVEL_CONVENTION_TORCH};
    return q;
}

/* Whether `quantization` is valid for `codes`, which is not read. Every operator checks this too.
 * Of scales and zero points that are on a GPU, only the shape and the type are checked. */
BEVEL_API bevel_status bevel_check_quantization(bevel_context *context, const bevel_tensor *codes,
                                                const bevel_quantization *quantization);

/* Float `x` to uint8 or int8 `out` of the same shape. Ties round to even, values out of range
 * (infinities too) saturate, and NaN gives the lowest code. */
BEVEL_API bevel_status bevel_quantize(bevel_context *context, const bevel_tensor *x,
                                      const bevel_quantization *quantization,
                                      const bevel_tensor *out);

/* uint8 or int8 `x` to float `out` of the same shape. */
BEVEL_API bevel_status bevel_dequantize(bevel_context *context, const bevel_tensor *x,
                                        const bevel_quantization *quantization,
                                        const bevel_tensor *out);

typedef struct bevel_choice_options {
    size_t size;
    bevel_dtype dtype; /* of the codes: uint8 or int8 */
    bool symmetric;    /* scale = max|x| / 127, with the zero point in the middle of the range */
    bool per_channel;
    int32_t axis;
    int32_t convention; /* whose rule for an asymmetric range: torch's or DynamicQuantizeLinear's */
} bevel_choice_options;

static inline bevel_choice_options bevel_choice_defaults(void) {
    bevel_choice_options options = {sizeof options, BEVEL_UINT8, false,
                                    false,          0,           BEVEL_CONVENTION_TORCH};
    return options;
}

/* Chooses parameters that cover float `x` and 0. `scales` (float32) and `zero_points` (int32) have
 * one element per channel, or one in all. `options` may be NULL.
 * BEVEL_ERROR_VALUE: x holds a NaN or an infinity. */
BEVEL_API bevel_status bevel_choose_quantization(bevel_context *context, const bevel_tensor *x,
                                                 const bevel_choice_options *options,
                                                 const bevel_tensor *scales,
                                                 const bevel_tensor *zero_points);

/* A linear layer with packed weights. It is immutable, so threads and contexts may share it, and it
 * keeps the matrix kernel of the context that made it. */
typedef struct bevel_linear bevel_linear;

/* `weight` is int8 or uint8 [N, K], quantized per tensor or along axis 0. `bias` is float [N], or
 * NULL. Both are copied.
 * BEVEL_ERROR_OVERFLOW: some input would take a sum past int32, which needs K > 33,025. */
BEVEL_API bevel_status bevel_linear_create(bevel_context *context, const bevel_tensor *weight,
                                           const bevel_quantization *quantization,
                                           const bevel_tensor *bias, bevel_linear **linear);
/* Takes NULL too. */
BEVEL_API void bevel_linear_destroy(bevel_linear *linear);

/* Copies out what the layer was made from: `weight` in its shape and type, and float32 `scales`,
 * int32 `zero_points` and float32 `bias`, each [N]. A layer without a bias has zeros. */
BEVEL_API bevel_status bevel_linear_unpack(bevel_context *context, const bevel_linear *linear,
                                           const bevel_tensor *weight, const bevel_tensor *scales,
                                           const bevel_tensor *zero_points,
                                           const bevel_tensor *bias);

/* [..., N] for an `x` of [..., K]. */
BEVEL_API bevel_status bevel_linear_output_shape(bevel_context *context, const bevel_linear *linear,
                                                 const bevel_tensor *x, bevel_shape *shape);

typedef struct bevel_linear_options {
    size_t size;
    bool relu;
} bevel_linear_options;

static inline bevel_linear_options bevel_linear_defaults(void) {
    bevel_linear_options options = {BEVEL_SIZE_THROUGH(bevel_linear_options, relu), false};
    return options;
}

/* `x` is uint8 or int8 [..., K], quantized per tensor. With the exact
 *     sum = sum over k of (x - x_zero_point) * (weight - weight_zero_point)
 *     y = float(sum) * (x_scale * weight_scale) + bias
 * an int32 `out` gets sum, a float `out` gets y, and a uint8 or int8 `out` gets y quantized per
 * tensor by `out_quantization`, which is NULL otherwise. `options` may be NULL. */
BEVEL_API bevel_status bevel_linear_static(bevel_context *context, const bevel_linear *linear,
                                           const bevel_tensor *x,
                                           const bevel_quantization *x_quantization,
                                           const bevel_linear_options *options,
                                           const bevel_quantization *out_quantization,
                                           const bevel_tensor *out);

/* Float in, float out. Each row of `x` is quantized to 8 bits over its own range, so its result
 * does not depend on the other rows. A row that holds a NaN or an infinity gives a row of NaN. */
BEVEL_API bevel_status bevel_linear_dynamic(bevel_context *context, const bevel_linear *linear,
                                            const bevel_tensor *x,
                                            const bevel_linear_options *options,
                                            const bevel_tensor *out);

/* A matrix W [N, K] in a form that withstands outliers in the rows that it multiplies, and needs no
 * calibration. Its columns are centred and brought to one size, and each row is rotated before it
 * is rounded. With D being K rounded up to a multiple of 32,
 *     W[n][k] = scales[n] * (codes[n] R)[k] * terms[0][k] + terms[2][k]
 * R is the D x D matrix that mixes a row in stages. A stage takes groups of m elements that lie a
 * stride apart; the stride starts at 1, and each stage multiplies it by m. First m is 2, as often
 * as that divides D, and (a, b) becomes (a + b, a - b). Then it is 3, 5 and 7 likewise, and each
 * element loses 2 / m of its group's sum. */
typedef struct bevel_rotated {
    const bevel_tensor *codes;  /* int8 [N, D] */
    const bevel_tensor *scales; /* float32 [N] */
    const bevel_tensor *terms;  /* float32 [3, K], for K from 1 to 65,536 */
} bevel_rotated;

/* Fills `rotated` from a float `weight`. The result is the same on every machine. Without
 * `precise`, the codes keep bounds with which x86 without VNNI multiplies them about 1.5 times as
 * fast, and the error is about a quarter larger. BEVEL_ERROR_VALUE: a weight is NaN, or has a
 * magnitude of 2^60 or more. */
BEVEL_API bevel_status bevel_rotate_weights(bevel_context *context, const bevel_tensor *weight,
                                            bool precise, const bevel_rotated *rotated);

/* Writes W. Any choice of rows of the codes and scales gives those rows, as an embedding needs. */
BEVEL_API bevel_status bevel_unrotate_weights(bevel_context *context, const bevel_rotated *rotated,
                                              const bevel_tensor *weight);

/* A layer for bevel_linear_dynamic alone, which then rounds (x * terms[0] + terms[1]) R, padded
 * with zeros, in the place of x, and adds x . terms[2] to the result. bevel_rotate_weights leaves
 * terms[1] zero. bevel_linear_unpack gives the codes and their scales. */
BEVEL_API bevel_status bevel_linear_create_rotated(bevel_context *context,
                                                   const bevel_rotated *weight,
                                                   const bevel_tensor *bias, bevel_linear **linear);

/* The product of two quantized tensors: `a` [..., M, K] times `b` [..., K, N]. Their leading
 * dimensions broadcast, and a vector stands for a row of `a` or a column of `b`, as in NumPy. `a`
 * is quantized per tensor, and `b` per tensor or along N. The formula and the choice of output are
 * those of bevel_linear_static, without a bias.
 * BEVEL_ERROR_OVERFLOW: some codes would take a sum past int32, which needs K > 33,025. */
BEVEL_API bevel_status bevel_quantized_matmul(bevel_context *context, const bevel_tensor *a,
                                              const bevel_quantization *a_quantization,
                                              const bevel_tensor *b,
                                              const bevel_quantization *b_quantization,
                                              const bevel_linear_options *options,
                                              const bevel_quantization *out_quantization,
                                              const bevel_tensor *out);

/* [..., M, N], less the dimension that a vector stood in for. */
BEVEL_API bevel_status bevel_matmul_output_shape(bevel_context *context, const bevel_tensor *a,
                                                 const bevel_tensor *b, bevel_shape *shape);

/* ---- Convolution ----
 *
 *     x [N, C, H, W]     weight [O, C / groups, kh, kw]     out and residual [N, O, Ho, Wo]
 *
 * A weight of [O, C / groups, kw] makes a layer for [N, C, W]. Tensors whose channels are last in
 * memory are used where they lie, and others are copied. Padding stands for the value 0. An image's
 * sides, padding and dilated kernel are at most 2^24. */

/* Immutable, like a bevel_linear. */
typedef struct bevel_conv bevel_conv;

/* The weight and bias are as for bevel_linear_create, with C / groups * kh * kw in the place of K.
 * `window` may be NULL. In one dimension, its vertical entries must keep their defaults. */
BEVEL_API bevel_status bevel_conv_create(bevel_context *context, const bevel_tensor *weight,
                                         const bevel_quantization *quantization,
                                         const bevel_tensor *bias, const bevel_window *window,
                                         int64_t groups, bevel_conv **conv);
/* Takes NULL too. */
BEVEL_API void bevel_conv_destroy(bevel_conv *conv);

/* As bevel_linear_unpack. */
BEVEL_API bevel_status bevel_conv_unpack(bevel_context *context, const bevel_conv *conv,
                                         const bevel_tensor *weight, const bevel_tensor *scales,
                                         const bevel_tensor *zero_points, const bevel_tensor *bias);

/* [N, O, Ho, Wo], or in one dimension [N, O, Wo]. */
BEVEL_API bevel_status bevel_conv_output_shape(bevel_context *context, const bevel_conv *conv,
                                               const bevel_tensor *x, bevel_shape *shape);

/* What follows the bias, in this order. An int32 output takes only `relu`. */
typedef struct bevel_conv_options {
    size_t size;
    const bevel_tensor *residual; /* uint8 or int8, whose values are added; NULL for none */
    const bevel_quantization *residual_quantization; /* per tensor */
    bool relu;
    float low, high; /* a clamp of the values: 0 and 6 for ReLU6 */
} bevel_conv_options;

static inline bevel_conv_options bevel_conv_defaults(void) {
    bevel_conv_options options = {
        BEVEL_SIZE_THROUGH(bevel_conv_options, high), NULL, NULL, false, -INFINITY, INFINITY};
    return options;
}

/* As bevel_linear_static, with the sum over a window of the group's channels, and
 *     y = clamp(float(sum) * (x_scale * weight_scale) + bias + dequantized residual) */
BEVEL_API bevel_status bevel_conv_static(bevel_context *context, const bevel_conv *conv,
                                         const bevel_tensor *x,
                                         const bevel_quantization *x_quantization,
                                         const bevel_conv_options *options,
                                         const bevel_quantization *out_quantization,
                                         const bevel_tensor *out);

/* Float in, float out. Each image is quantized to 8 bits over its own range, so its result does not
 * depend on the batch. An image that holds a NaN or an infinity gives an image of NaN. */
BEVEL_API bevel_status bevel_conv_dynamic(bevel_context *context, const bevel_conv *conv,
                                          const bevel_tensor *x, const bevel_conv_options *options,
                                          const bevel_tensor *out);

#ifdef __cplusplus
}
#endif

#endif
