/* Deformable convolution, deformable attention and DCNv3/v4 aggregation.
 *
 * All of them sample an image bilinearly, and count each corner outside it as zero. A sample whose
 * position is NaN, infinite or outside the image is 0 before its mask, and so is the slope it
 * passes on.
 *
 * Tensors are float32, float16 or bfloat16 in any mix, with coordinates and sums in float32, or
 * else all float64. Only a tensor whose positions have no single stride, as a crop, is copied.
 * Results, gradients too, have the same bits with any number of threads. An image's sides, padding
 * and dilated kernel are at most 2^24, and a batch has under 2^31 pixels.
 *
 * All of them run on a GPU, except in float64. Results repeat bit for bit there too, and a batch
 * has at most 2^30 pixels and 2^30 output positions. */
#ifndef BEVEL_DEFORM_H
#define BEVEL_DEFORM_H

#include "bevel/core.h"
#include "bevel/window.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Where gradients go. Each has the shape of its input, and NULL skips the work for it. */
typedef struct bevel_deform_gradients {
    size_t size;
    const bevel_tensor *input;         /* or attention's value */
    const bevel_tensor *offset;        /* or attention's locations */
    const bevel_tensor *mask;          /* or attention's weights */
    const bevel_tensor *weight, *bias; /* for convolution only */
} bevel_deform_gradients;

static inline bevel_deform_gradients bevel_deform_no_gradients(void) {
    bevel_deform_gradients gradients = {sizeof gradients, NULL, NULL, NULL, NULL, NULL};
    return gradients;
}

/* ---- Convolution, as torchvision's deform_conv2d and ONNX's DeformConv ----
 *
 *     input [N, C, H, W]            weight [O, C / G, kh, kw]        bias [O], or NULL
 *     offset [N, 2 D K, Ho, Wo]     mask [N, D K, Ho, Wo], or NULL   out [N, O, Ho, Wo]
 *
 * with K = kh * kw taps in C order, G groups and D offset groups, which follow from the shapes. Tap
 * k of offset group d has its dy in channel 2 (d K + k) and its dx in the next. `window` may be
 * NULL. bfloat16 input and weight use bfloat16 dot products where the processor has them.
 *
 * On NVIDIA's GPUs from compute capability 8.0, the products run on tensor cores if input, weight
 * and out, or grad_out and the gradient of weight, are all float16 or all bfloat16. Samples are
 * then rounded to that type. Other calls use them after bevel_context_allow_tf32. */

/* [N, O, Ho, Wo]. */
BEVEL_API bevel_status bevel_deform_conv2d_output_shape(bevel_context *context,
                                                        const bevel_tensor *input,
                                                        const bevel_tensor *weight,
                                                        const bevel_window *window,
                                                        bevel_shape *shape);

/* Reads `weight` where it lies if it is dense float32 or float64, and the layer is not depthwise.
 * Otherwise it is copied on every call, which a bevel_deform_conv does once. */
BEVEL_API bevel_status bevel_deform_conv2d(bevel_context *context, const bevel_tensor *input,
                                           const bevel_tensor *offset, const bevel_tensor *mask,
                                           const bevel_tensor *weight, const bevel_tensor *bias,
                                           const bevel_window *window, const bevel_tensor *out);

/* At a whole position the gradient of an offset is the difference towards the next pixel. */
BEVEL_API bevel_status bevel_deform_conv2d_backward(
    bevel_context *context, const bevel_tensor *grad_out, const bevel_tensor *input,
    const bevel_tensor *offset, const bevel_tensor *mask, const bevel_tensor *weight,
    const bevel_window *window, const bevel_deform_gradients *gradients);

/* A convolution with its own copy of the weights. It is immutable, so threads and contexts may
 * share it. */
typedef struct bevel_deform_conv bevel_deform_conv;

/* `weight` and `bias` are copied. bfloat16 weights then take only bfloat16 input. The layer runs
 * on the device of `weight`, and this waits for it. */
BEVEL_API bevel_status bevel_deform_conv_create(bevel_context *context, const bevel_tensor *weight,
                                                const bevel_tensor *bias,
                                                const bevel_window *window, int64_t groups,
                                                int64_t offset_groups, bevel_deform_conv **conv);
/* Takes NULL too. */
BEVEL_API void bevel_deform_conv_destroy(bevel_deform_conv *conv);

/* [N, O, Ho, Wo]. */
BEVEL_API bevel_status bevel_deform_conv_output_shape(bevel_context *context,
                                                      const bevel_deform_conv *conv,
                                                      const bevel_tensor *input,
                                                      bevel_shape *shape);

/* bevel_deform_conv2d with the layer's weights, bias and window. */
BEVEL_API bevel_status bevel_deform_conv_run(bevel_context *context, const bevel_deform_conv *conv,
                                             const bevel_tensor *input, const bevel_tensor *offset,
                                             const bevel_tensor *mask, const bevel_tensor *out);

/* ---- Multi-scale deformable attention, as in Deformable DETR ----
 *
 *     value [N, S, heads, dim]                      spatial_shapes [levels, 2], integers (H, W)
 *     locations [N, Q, heads, levels, points, 2]    weights [N, Q, heads, levels, points]
 *     out [N, Q, heads * dim]
 *
 * S is the sum of H * W over the levels. A location is (x, y), and its pixel is location * size -
 * 0.5. In a call on a GPU, spatial_shapes may be on the host; if it is not, the call waits for it.
 */

/* [N, Q, heads * dim]. */
BEVEL_API bevel_status bevel_deform_attention_output_shape(bevel_context *context,
                                                           const bevel_tensor *value,
                                                           const bevel_tensor *locations,
                                                           bevel_shape *shape);

/* For each query and head, the sum of its samples from all levels, each times its weight. */
BEVEL_API bevel_status bevel_deform_attention(bevel_context *context, const bevel_tensor *value,
                                              const bevel_tensor *spatial_shapes,
                                              const bevel_tensor *locations,
                                              const bevel_tensor *weights, const bevel_tensor *out);

/* `grad_out` has the shape of `out`. */
BEVEL_API bevel_status bevel_deform_attention_backward(
    bevel_context *context, const bevel_tensor *grad_out, const bevel_tensor *value,
    const bevel_tensor *spatial_shapes, const bevel_tensor *locations, const bevel_tensor *weights,
    const bevel_deform_gradients *gradients);

/* ---- Aggregation, as DCNv3 and DCNv4 ----
 *
 *     input [N, H, W, C]    offset [N, Ho, Wo, G, K, 2]    mask [N, Ho, Wo, G, K]
 *     out [N, Ho, Wo, C]
 *
 * Each group of channels is the sum of K samples weighted by `mask`. Offsets are (x, y), and the
 * taps go down each column of the kernel. DCNv4's packed tensor is two such views of one buffer. */

typedef struct bevel_dcn_options {
    size_t size;
    int32_t kernel[2];
    double offset_scale; /* of the offsets and of each tap's distance from the centre */
    bool remove_center;  /* K is then kernel[0] * kernel[1] - 1 */
} bevel_dcn_options;

static inline bevel_dcn_options bevel_dcn_defaults(void) {
    bevel_dcn_options options = {
        BEVEL_SIZE_THROUGH(bevel_dcn_options, remove_center), {3, 3}, 1, false};
    return options;
}

/* [N, Ho, Wo, C]. `window` and `options` may be NULL. */
BEVEL_API bevel_status bevel_dcn_output_shape(bevel_context *context, const bevel_tensor *input,
                                              const bevel_window *window,
                                              const bevel_dcn_options *options, bevel_shape *shape);

/* Applies no softmax to `mask`. `window` and `options` may be NULL. */
BEVEL_API bevel_status bevel_dcn(bevel_context *context, const bevel_tensor *input,
                                 const bevel_tensor *offset, const bevel_tensor *mask,
                                 const bevel_window *window, const bevel_dcn_options *options,
                                 const bevel_tensor *out);

/* `grad_out` has the shape of `out`. */
BEVEL_API bevel_status bevel_dcn_backward(bevel_context *context, const bevel_tensor *grad_out,
                                          const bevel_tensor *input, const bevel_tensor *offset,
                                          const bevel_tensor *mask, const bevel_window *window,
                                          const bevel_dcn_options *options,
                                          const bevel_deform_gradients *gradients);

#ifdef __cplusplus
}
#endif

#endif
