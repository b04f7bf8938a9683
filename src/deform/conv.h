/* Deformable convolution.
 *
 * A plane holds the channels that share both a group and an offset group. In the backward pass and
 * on a GPU, a group's depth runs over [planes][taps][channels of a plane], so that a sample fills a
 * run of it. Depthwise layers have no matrix product, and their planes are whole offset groups. */
#ifndef BEVEL_DEFORM_CONV_H
#define BEVEL_DEFORM_CONV_H

#include "bevel/deform.h"
#include "bevel/gpu.h"
#include "core/parallel.h"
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
    void *half_weights;    /* for its tensor cores, or NULL */
};

const bv_microkernel *bv_deform_microkernel(const bevel_context *context, bv_type type);

/* `weight` [O, C / G, kh, kw], with its dimensions split and moved into the order that the work
 * wants: [O][planes][kh][kw][channels], or if depthwise [outputs a channel][kh][kw][C]. */
bv_view bv_deform_ordered_weights(const bv_deform_layer *layer, const bv_view *weight);
/* Likewise for a bias: as it is, or if depthwise [outputs a channel][C]. */
bv_view bv_deform_ordered_bias(const bv_deform_layer *layer, const bv_view *bias);

/* Chooses the microkernel of a `conv` whose layer is set. */
void bv_deform_conv_choose(const bevel_context *context, bevel_deform_conv *conv, bool bfloat16);
/* Then gives it weights that last for the call: the caller's own where those will do. */
bevel_status bv_deform_conv_borrow(bevel_context *context, bevel_deform_conv *conv,
                                   const bv_view *weight, const bv_view *bias);
/* A copy of `header`. On the CPU it has its kernel, and memory for `weights` and any `bias`. */
bevel_status bv_deform_conv_allocate(bevel_context *context, bevel_deform_conv *header,
                                     bool has_bias, bevel_deform_conv **conv);
/* Fills `weights`, and `bias` if one is given. They have their memory. */
void bv_deform_conv_pack(bevel_context *context, const bevel_deform_conv *conv,
                         const bv_view *weight, const bv_view *bias);

/* ---- Forward ---- */

typedef struct bv_deform_conv_job {
    const struct bv_deform_conv_plan *plan;
    bv_sampler sampler;
    const bv_deform_field *out;
    char *workspaces;
} bv_deform_conv_job;

typedef struct bv_deform_conv_plan {
    const bevel_deform_conv *conv; /* whose weights were prepared once, and outlive the plan */
    bv_sampler_plan sampler;
    bevel_shape out_shape;
    int workers;
    int64_t tasks; /* 0 for an empty output */
    bv_task_function task;
    /* With a matrix product, a task is one tile of rows against one part of the outputs. A panel
     * is strips of a line for each channel and tap. */
    int64_t tiles, parts, panel_channels, line_bytes;
    int64_t workspace_bytes, cleared_bytes; /* each workspace starts with that many zeros */
    bv_slot workspaces;
    int64_t scratch;
} bv_deform_conv_plan;

/* Shapes are NCHW, and the fields may have any strides. */
bevel_status bv_plan_deform_conv(bevel_context *context, const bevel_deform_conv *conv,
                                 const bv_deform_views *inputs, bv_deform_conv_plan *plan);
void bv_run_deform_conv(bevel_context *context, const bv_deform_conv_plan *plan,
                        const bv_deform_fields *inputs, const bv_deform_field *out, void *scratch);

/* ---- Backward ---- */

/* The weights and their gradients are dense, ordered and of the layer's type. */
typedef struct bv_deform_conv_backward_operands {
    bv_deform_fields inputs, gradients;
    bv_deform_field grad_out;
    const char *weights;
    char *grad_weights, *grad_bias; /* NULL unless they are wanted */
} bv_deform_conv_backward_operands;

typedef struct bv_deform_conv_backward_plan {
    bv_deform_layer layer;
    bv_sampler_plan sampler;
    bevel_shape out_shape;
    bv_wave_plan waves;
    int workers;
    /* The rest is for the matrix products, which conv_backward.c describes. */
    const bv_microkernel *kernel;
    int64_t strip_stride;                      /* of the rows of a strip of B or C */
    int64_t weight_strips, weight_strip_bytes; /* a group's strips, and the size of each */
    int64_t grad_out_stride, tiles;
    /* Few panels would leave workers idle, so a wave is also cut into shares of rows. Each but the
     * first has sums of its own, like grad_weights. */
    int64_t panels, shares, workspace_bytes;
    bv_gemm_plan whole_wave, last_wave;
    bv_slot packed_weights, grad_out, turned_grad_out, bias_sums, share_sums, workspaces, gemm;
    int64_t scratch;
} bv_deform_conv_backward_plan;

bevel_status bv_plan_deform_conv_backward(bevel_context *context, const bv_deform_layer *layer,
                                          const bv_deform_views *inputs, bv_wanted_gradients wanted,
                                          bv_deform_conv_backward_plan *plan);
void bv_run_deform_conv_backward(bevel_context *context, const bv_deform_conv_backward_plan *plan,
                                 const bv_deform_conv_backward_operands *operands, void *scratch);

/* ---- What differs between layers with a matrix product and depthwise ones ---- */

void bv_plan_deform_product(const bevel_context *context, bv_deform_conv_plan *plan);
void bv_plan_deform_depthwise(const bevel_context *context, bv_deform_conv_plan *plan);
void bv_plan_deform_product_backward(const bevel_context *context,
                                     bv_deform_conv_backward_plan *plan);
void bv_plan_deform_depthwise_backward(const bevel_context *context,
                                       bv_deform_conv_backward_plan *plan);

/* These add to the gradients of the weights and the bias. */
typedef void bv_deform_backward_run(bevel_context *context,
                                    const bv_deform_conv_backward_plan *plan,
                                    const bv_sampler *sampler,
                                    const bv_deform_conv_backward_operands *operands,
                                    void *scratch);
bv_deform_backward_run bv_run_deform_product_backward, bv_run_deform_depthwise_backward;

#endif
