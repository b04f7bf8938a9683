/* Operators from quantized tensors to quantized tensors. docs/quantized_operators.md has their
 * formulas. Every result is the same, bit for bit, on every tier, in every layout, at every
 * position and with any number of threads. Infinities saturate, and NaN gets the lowest code.
 *
 * "Codes" are uint8 or int8, quantized per tensor, and a call may mix the two types. Images have
 * the shape [N, C, ...], in C order or channels-last in memory. A call is fastest where `out` has
 * the layout of its input.
 *
 * Add, mul and lookup also run on a GPU, with the same bits. A table is always on the host. */
#ifndef BEVEL_QUANTIZED_OPERATORS_H
#define BEVEL_QUANTIZED_OPERATORS_H

#include "bevel/image.h"
#include "bevel/quantized.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct bevel_output_options {
    size_t size;
    bool relu; /* raises every code to at least the zero point */
} bevel_output_options;

/* NULL options stand for these too. */
static inline bevel_output_options bevel_output_defaults(void) {
    bevel_output_options options = {BEVEL_SIZE_THROUGH(bevel_output_options, relu), false};
    return options;
}

/* ---- Arithmetic ---- */

/* By NumPy's rules. */
BEVEL_API bevel_status bevel_broadcast_shape(bevel_context *context, const bevel_tensor *a,
                                             const bevel_tensor *b, bevel_shape *shape);

/* a + b, in the shape that they broadcast to. */
BEVEL_API bevel_status bevel_quantized_add(bevel_context *context, const bevel_tensor *a,
                                           const bevel_quantization *a_quantization,
                                           const bevel_tensor *b,
                                           const bevel_quantization *b_quantization,
                                           const bevel_output_options *options,
                                           const bevel_quantization *out_quantization,
                                           const bevel_tensor *out);

/* a * b, in the shape that they broadcast to. */
BEVEL_API bevel_status bevel_quantized_mul(bevel_context *context, const bevel_tensor *a,
                                           const bevel_quantization *a_quantization,
                                           const bevel_tensor *b,
                                           const bevel_quantization *b_quantization,
                                           const bevel_output_options *options,
                                           const bevel_quantization *out_quantization,
                                           const bevel_tensor *out);

/* ---- Activations: make a table once, and look codes up in it ---- */

typedef enum bevel_function {
    BEVEL_FUNCTION_IDENTITY = 0,
    BEVEL_FUNCTION_ADD = 1,        /* x + alpha */
    BEVEL_FUNCTION_MUL = 2,        /* x * alpha */
    BEVEL_FUNCTION_CLAMP = 3,      /* min(max(x, alpha), beta) */
    BEVEL_FUNCTION_THRESHOLD = 4,  /* x > alpha ? x : beta */
    BEVEL_FUNCTION_LEAKY_RELU = 5, /* x < 0 ? x * alpha : x */
    BEVEL_FUNCTION_ELU = 6,        /* x < 0 ? (exp(x) - 1) * alpha : x */
    BEVEL_FUNCTION_HARDSIGMOID = 7,
    BEVEL_FUNCTION_HARDSWISH = 8,
    BEVEL_FUNCTION_SIGMOID = 9,
    BEVEL_FUNCTION_SILU = 10,
    BEVEL_FUNCTION_TANH = 11,
    BEVEL_FUNCTION_GELU = 12,
    BEVEL_FUNCTION_GELU_TANH = 13,
} bevel_function;

typedef struct bevel_activation {
    size_t size;
    int32_t function; /* a bevel_function */
    float alpha, beta;
    bool relu; /* after the function */
} bevel_activation;

static inline bevel_activation bevel_activation_of(bevel_function function, float alpha,
                                                   float beta) {
    bevel_activation activation = {BEVEL_SIZE_THROUGH(bevel_activation, relu), function, alpha,
                                   beta, false};
    return activation;
}

enum { BEVEL_LOOKUP_SIZE = 256 };

/* table[b] becomes the byte of quantize(function(dequantize(the code whose byte is b))). */
BEVEL_API bevel_status bevel_activation_table(
    bevel_context *context, const bevel_activation *activation, bevel_dtype x_type,
    const bevel_quantization *x_quantization, bevel_dtype out_type,
    const bevel_quantization *out_quantization, uint8_t table[BEVEL_LOOKUP_SIZE]);

/* Each byte b of `x` gives table[b]. The table may be any. */
BEVEL_API bevel_status bevel_quantized_lookup(bevel_context *context, const bevel_tensor *x,
                                              const uint8_t table[BEVEL_LOOKUP_SIZE],
                                              const bevel_tensor *out);

/* ---- Concatenation ---- */

/* `inputs` is an array of `count` tensors, at least one. */
BEVEL_API bevel_status bevel_concat_output_shape(bevel_context *context, const bevel_tensor *inputs,
                                                 int64_t count, int32_t axis, bevel_shape *shape);

/* `quantizations` has a pointer for each input. */
BEVEL_API bevel_status bevel_quantized_concat(bevel_context *context, const bevel_tensor *inputs,
                                              const bevel_quantization *const *quantizations,
                                              int64_t count, int32_t axis,
                                              const bevel_output_options *options,
                                              const bevel_quantization *out_quantization,
                                              const bevel_tensor *out);

/* ---- Pooling and resizing: `out` has the type and the quantization of `x` ---- */

/* The highest code of each window. */
BEVEL_API bevel_status bevel_quantized_max_pool(bevel_context *context, const bevel_tensor *x,
                                                const bevel_pool_windows *pooling,
                                                const bevel_tensor *out);

/* The mean of each window, in which padding counts as the value 0. */
BEVEL_API bevel_status bevel_quantized_average_pool(bevel_context *context, const bevel_tensor *x,
                                                    const bevel_quantization *quantization,
                                                    const bevel_pool_windows *pooling,
                                                    const bevel_tensor *out);

/* To the sizes of `out`, whatever the scale factors. */
BEVEL_API bevel_status bevel_quantized_resize(bevel_context *context, const bevel_tensor *x,
                                              const bevel_quantization *quantization,
                                              const bevel_resizing *resizing,
                                              const bevel_tensor *out);

/* ---- Normalisation ---- */

typedef struct bevel_norm_options {
    size_t size;
    const bevel_tensor *weight, *bias; /* float; NULL for ones and for zeros */
    float epsilon;
    bool relu;
} bevel_norm_options;

/* NULL options stand for these too. */
static inline bevel_norm_options bevel_norm_defaults(void) {
    bevel_norm_options options = {BEVEL_SIZE_THROUGH(bevel_norm_options, relu), NULL, NULL, 1e-5F,
                                  false};
    return options;
}

/* `x` is [N, C, ...]. `mean`, `variance`, the weight and the bias are float [C]. */
BEVEL_API bevel_status bevel_quantized_batch_norm(
    bevel_context *context, const bevel_tensor *x, const bevel_quantization *x_quantization,
    const bevel_tensor *mean, const bevel_tensor *variance, const bevel_norm_options *options,
    const bevel_quantization *out_quantization, const bevel_tensor *out);

/* Likewise, with the mean and variance of each group of channels of each image. C groups make an
 * instance norm. */
BEVEL_API bevel_status bevel_quantized_group_norm(bevel_context *context, const bevel_tensor *x,
                                                  const bevel_quantization *x_quantization,
                                                  int64_t groups, const bevel_norm_options *options,
                                                  const bevel_quantization *out_quantization,
                                                  const bevel_tensor *out);

/* Over the last `dims` dimensions, whose shape the weight and the bias have. */
BEVEL_API bevel_status bevel_quantized_layer_norm(bevel_context *context, const bevel_tensor *x,
                                                  const bevel_quantization *x_quantization,
                                                  int32_t dims, const bevel_norm_options *options,
                                                  const bevel_quantization *out_quantization,
                                                  const bevel_tensor *out);

/* A leaky ReLU whose float `slopes` are [C] for an `x` of [N, C, ...], or one in all. */
BEVEL_API bevel_status bevel_quantized_prelu(bevel_context *context, const bevel_tensor *x,
                                             const bevel_quantization *x_quantization,
                                             const bevel_tensor *slopes,
                                             const bevel_quantization *out_quantization,
                                             const bevel_tensor *out);

/* ---- Reductions ---- */

/* `out` has the shape of `x`, but a size of 1 in each dimension to reduce. */
BEVEL_API bevel_status bevel_quantized_mean(bevel_context *context, const bevel_tensor *x,
                                            const bevel_quantization *x_quantization,
                                            const bevel_quantization *out_quantization,
                                            const bevel_tensor *out);

/* Likewise. The sum of the n squared deviations is divided by n - correction. */
BEVEL_API bevel_status bevel_quantized_std(bevel_context *context, const bevel_tensor *x,
                                           const bevel_quantization *x_quantization,
                                           double correction,
                                           const bevel_quantization *out_quantization,
                                           const bevel_tensor *out);

/* exp(x), divided by its sum along `axis`. */
BEVEL_API bevel_status bevel_quantized_softmax(bevel_context *context, const bevel_tensor *x,
                                               const bevel_quantization *x_quantization,
                                               int32_t axis,
                                               const bevel_quantization *out_quantization,
                                               const bevel_tensor *out);

/* The `k` largest or smallest codes along an axis, in order, and equal ones by their index. `out`
 * and the int64 `indices` have the shape of `x`, with `k` for that axis. */
BEVEL_API bevel_status bevel_quantized_top_k(bevel_context *context, const bevel_tensor *x,
                                             int64_t k, int32_t axis, bool largest,
                                             const bevel_tensor *out, const bevel_tensor *indices);

/* ---- Grids: any range of codes, and zero points that need not be whole ---- */

typedef enum bevel_rounding {
    BEVEL_ROUNDING_TORCH = 0,      /* round(x * (1 / scale)) + zero_point */
    BEVEL_ROUNDING_ONNX = 1,       /* round(x / scale) + zero_point */
    BEVEL_ROUNDING_FRACTIONAL = 2, /* round(x * (1 / scale) + zero_point) */
    BEVEL_ROUNDING_LEARNED = 3,    /* as the first, once the zero point is rounded and clamped */
} bevel_rounding;

/* Scales must be positive, finite and normal, and zero points finite. The first two roundings need
 * them whole, and within the range. */
typedef struct bevel_grid {
    size_t size;
    float scale, zero_point;         /* for the whole tensor, when `scales` is NULL */
    const bevel_tensor *scales;      /* float, one per index of `axis` */
    const bevel_tensor *zero_points; /* floats or integers, likewise; NULL uses `zero_point` */
    int32_t axis;
    int32_t rounding;        /* a bevel_rounding */
    int32_t lowest, highest; /* the range of the codes, within 2^23 of 0 */
} bevel_grid;

static inline bevel_grid bevel_grid_of(float scale, float zero_point, int32_t lowest,
                                       int32_t highest) {
    bevel_grid grid = {sizeof grid,          scale,  zero_point, NULL, NULL, 0,
                       BEVEL_ROUNDING_TORCH, lowest, highest};
    return grid;
}

/* Float `x` to codes of 2, 4 or 8 `bits`, which are signed if the grid's lowest is negative. `out`
 * is uint8 [ceil(elements * bits / 8)]. It holds the codes in C order, the first of a byte lowest.
 */
BEVEL_API bevel_status bevel_quantize_packed(bevel_context *context, const bevel_tensor *x,
                                             const bevel_grid *grid, int32_t bits,
                                             const bevel_tensor *out);

/* The reverse. Float `out` gives the shape. */
BEVEL_API bevel_status bevel_dequantize_packed(bevel_context *context, const bevel_tensor *x,
                                               const bevel_grid *grid, int32_t bits,
                                               const bevel_tensor *out);

/* Float `x` to the nearest floats of the grid. `mask` is NULL, or bool and true where no clamping
 * was needed. */
BEVEL_API bevel_status bevel_fake_quantize(bevel_context *context, const bevel_tensor *x,
                                           const bevel_grid *grid, const bevel_tensor *out,
                                           const bevel_tensor *mask);

/* Its gradients, with the rounding taken for the identity. `grad_scales` and `grad_zero_points` are
 * float, with one element per channel or one in all, and are multiplied by `factor`. Both may be
 * NULL. */
BEVEL_API bevel_status bevel_fake_quantize_backward(bevel_context *context,
                                                    const bevel_tensor *grad_out,
                                                    const bevel_tensor *x, const bevel_grid *grid,
                                                    double factor, const bevel_tensor *grad_x,
                                                    const bevel_tensor *grad_scales,
                                                    const bevel_tensor *grad_zero_points);

#ifdef __cplusplus
}
#endif

#endif
