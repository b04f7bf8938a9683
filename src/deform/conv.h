/* Deformable convolution from inside.
 *
 * A plane holds the channels that share both a group and an offset group. In the backward pass and
 * on a GPU, a group's depth runs over [planes][taps][channels of a plane], so that a sample fills a
 * run of it. Depthwise layers have no matrix product, and their planes are whole offset groups. */
#ifndef BEVEL_DEFORM_CONV_H
#define BEVEL_DEFORM_CONV_H

#include "bevel/deform.h"
#include "bevel/gpu.h"
#include "deform/sampler_backward.h"
#include "gemm/gemm.h"
#include "gemm/pack.h"

/* What the weights fix, whatever the image. */
typedef struct bv_deform_layer {
    bevel_window window;
    int64_t kernel[2], taps;
    int64_t in_channels, out_channels, groups, offset_groups;
    int64_t plane_channels;
    int64_t depth, columns; /* of one group's product */
    bool depthwise;
    bv_type type; /* of the arithmetic */
} bv_deform_layer;

struct bevel_deform_conv {
    bevel_allocator allocator;
    bv_deform_layer layer;
    bv_type weight_type;
    const bv_microkernel *gemm;
    bv_type gemm_type;     /* of its operands: the layer's type, or BV_BF16 */
    void *weights;         /* [outputs][depth] in the caller's order; if depthwise, as
                              bv_deform_ordered_weights */
    int64_t weight_stride; /* between those outputs */
    void *bias;            /* NULL, or one for each output; if depthwise, [columns][in_channels] */
    bevel_device device;   /* on a GPU, gpu/conv.c lays out the weights and the bias instead */
    bevel_buffer *buffer;  /* that holds them there */
};

const bv_microkernel *bv_deform_microkernel(const bevel_context *context, bv_type type);

/* `weight` [O, C / G, kh, kw], with its dimensions split and moved into the order that the work
 * wants: [O][planes][kh][kw][channels], or if depthwise [outputs a channel][kh][kw][C]. */
bv_view bv_deform_ordered_weights(const bv_deform_layer *layer, const bv_view *weight);
/* Likewise for a bias: as it is, or if depthwise [outputs a channel][C]. */
bv_view bv_deform_ordered_bias(const bv_deform_layer *layer, const bv_view *bias);

/* Chooses the kernel of a `conv` whose layer is set, and gives it weights that last for the call.
 * They are the caller's own where those will do. */
bevel_status bv_deform_conv_borrow(bevel_context *context, bevel_deform_conv *conv, bool bfloat16,
                                   const bv_view *weight, const bv_view *bias);
/* A copy of `header`. On the CPU it has its kernel, and memory for `weights` and any `bias`. */
bevel_status bv_deform_conv_allocate(bevel_context *context, bevel_deform_conv *header,
                                     bool has_bias, bevel_deform_conv **conv);
/* Fills `weights`, and `bias` if one is given. They have their memory. */
void bv_deform_conv_pack(bevel_context *context, const bevel_deform_conv *conv,
                         const bv_view *weight, const bv_view *bias);

/* Both open the sampler. */
bevel_status bv_conv_forward(bevel_context *context, const bevel_deform_conv *conv,
                             bv_sampler *sampler, const bv_deform_field *out);
bevel_status bv_depthwise_forward(bevel_context *context, const bevel_deform_conv *conv,
                                  bv_sampler *sampler, const bv_deform_field *out);

/* The weights and their gradients are dense, ordered and of the layer's type. */
typedef struct bv_conv_backward {
    const bv_deform_layer *layer;
    bv_deform_field grad_out;
    const char *weights;
    char *grad_weights, *grad_bias; /* NULL, or zeroed */
} bv_conv_backward;

/* Both complete `backward` and run it. */
bevel_status bv_conv_backward_run(bevel_context *context, const bv_sampler *sampler,
                                  const bv_conv_backward *conv, bv_backward backward);
bevel_status bv_depthwise_backward_run(bevel_context *context, const bv_sampler *sampler,
                                       const bv_conv_backward *conv, bv_backward backward);

#endif
