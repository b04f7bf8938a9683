/* Operators from quantized tensors to quantized tensors. docs/quantized_operators.md has their
 * formulas. Every result is the same, bit for bit, on every tier, in every layout, at every
 * position and with any number of threads. Infinities saturate, and NaN gets the lowest code.
 *
 * "Codes" are uint8 or int8, quantized per tensor, and a call may mix the two types. Images have
 * the shape [N, C, ...], in C order or channels-last in memory. A call is fastest where `out` has
 * the layout of its input. */
#ifndef BEVEL_QUANTIZED_OPERATORS_H
#define BEVEL_QUANTIZED_OPERATORS_H

#include "bevel/quantized.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct bevel_output_options {
    size_t size;
    bool relu; /* raises every code to at least the zero point */
} bevel_output_options;

/* NULL stands for these too. */
static inline bevel_output_options bevel_output_defaults(void) {
    bevel_output_options options = {BEVEL_SIZE_THROUGH(bevel_output_options, relu), false};
    return options;
}

/* ---- Arithmetic ---- */

/* By NumPy's rules. */
BEVEL_API bevel_status bevel_broadcast_shape(bevel_context *context, const bevel_tensor *a,
                                             const bevel_tensor *b, bevel_shape *shape);

BEVEL_API bevel_status bevel_quantized_add(bevel_context *context, const bevel_tensor *a,
                                           const bevel_quantization *a_quantization,
                                           const bevel_tensor *b,
                                           const bevel_quantization *b_quantization,
                                           const bevel_output_options *options,
                                           const bevel_quantization *out_quantization,
                                           const bevel_tensor *out);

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

static inline bevel_activation bevel_activation_of(int32_t function, float alpha, float beta) {
    bevel_activation activation = {BEVEL_SIZE_THROUGH(bevel_activation, relu), function, alpha,
                                   beta, false};
    return activation;
}

enum { BEVEL_TABLE_SIZE = 256 };

/* table[b] becomes the byte of quantize(function(dequantize(the code whose byte is b))). */
BEVEL_API bevel_status bevel_activation_table(
    bevel_context *context, const bevel_activation *activation, bevel_dtype x_type,
    const bevel_quantization *x_quantization, bevel_dtype out_type,
    const bevel_quantization *out_quantization, uint8_t table[BEVEL_TABLE_SIZE]);

/* Each byte b of `x` gives table[b]. The table may be any. */
BEVEL_API bevel_status bevel_quantized_lookup(bevel_context *context, const bevel_tensor *x,
                                              const uint8_t table[BEVEL_TABLE_SIZE],
                                              const bevel_tensor *out);

/* ---- Concatenation ---- */

/* `inputs` is an array of `count` tensors, at least one. */
BEVEL_API bevel_status bevel_concat_output_shape(bevel_context *context, int64_t count,
                                                 const bevel_tensor *inputs, int32_t axis,
                                                 bevel_shape *shape);

/* `quantizations` has a pointer for each input. */
BEVEL_API bevel_status bevel_quantized_concat(bevel_context *context, int64_t count,
                                              const bevel_tensor *inputs,
                                              const bevel_quantization *const *quantizations,
                                              int32_t axis, const bevel_output_options *options,
                                              const bevel_quantization *out_quantization,
                                              const bevel_tensor *out);

/* ---- Pooling and resizing: `out` has the type and the quantization of `x` ----
 *
 * They work on the last `dims` dimensions, 1 to 3, of `x`, which is [N, C, ...] or [C, ...]. The
 * arrays have an entry for each of those dimensions. The fields mean what they do in torch. */

typedef struct bevel_pooling {
    size_t size;
    int32_t dims;
    bool adaptive; /* then `output_size` sets the windows, and the other fields are not read */
    bool ceil_mode;
    bool count_include_pad;
    int64_t output_size[3], kernel_size[3], stride[3], padding[3], dilation[3];
    int64_t divisor; /* 0 divides an average by the size of its window */
} bevel_pooling;

/* Windows of one size in each dimension, side by side. */
static inline bevel_pooling bevel_pooling_of(int32_t dims, int64_t window) {
    bevel_pooling pooling = {sizeof pooling,
                             dims,
                             false,
                             false,
                             true,
                             {1, 1, 1},
                             {window, window, window},
                             {window, window, window},
                             {0, 0, 0},
                             {1, 1, 1},
                             0};
    return pooling;
}

BEVEL_API bevel_status bevel_pooling_output_shape(bevel_context *context, const bevel_tensor *x,
                                                  const bevel_pooling *pooling, bevel_shape *shape);

BEVEL_API bevel_status bevel_quantized_max_pool(bevel_context *context, const bevel_tensor *x,
                                                const bevel_pooling *pooling,
                                                const bevel_tensor *out);

BEVEL_API bevel_status bevel_quantized_average_pool(bevel_context *context, const bevel_tensor *x,
                                                    const bevel_quantization *quantization,
                                                    const bevel_pooling *pooling,
                                                    const bevel_tensor *out);

typedef enum bevel_resize_mode {
    BEVEL_RESIZE_NEAREST = 0,
    BEVEL_RESIZE_NEAREST_EXACT = 1,
    BEVEL_RESIZE_LINEAR = 2, /* in one or two dimensions */
} bevel_resize_mode;

typedef struct bevel_resizing {
    size_t size;
    int32_t dims;
    int32_t mode;           /* a bevel_resize_mode */
    double scale_factor[3]; /* what maps coordinates; 0 takes the ratio of the sizes */
    bool align_corners;     /* for BEVEL_RESIZE_LINEAR */
} bevel_resizing;

static inline bevel_resizing bevel_resizing_of(int32_t dims, int32_t mode) {
    bevel_resizing resizing = {
        BEVEL_SIZE_THROUGH(bevel_resizing, align_corners), dims, mode, {0, 0, 0}, false};
    return resizing;
}

/* The shape of `x` with each size multiplied by its scale factor, and rounded down. */
BEVEL_API bevel_status bevel_resizing_output_shape(bevel_context *context, const bevel_tensor *x,
                                                   const bevel_resizing *resizing,
                                                   bevel_shape *shape);

/* To the sizes of `out`, whatever the scale factors. */
BEVEL_API bevel_status bevel_quantized_resize(bevel_context *context, const bevel_tensor *x,
                                              const bevel_quantization *quantization,
                                              const bevel_resizing *resizing,
                                              const bevel_tensor *out);

#ifdef __cplusplus
}
#endif

#endif
