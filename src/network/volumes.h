/* A convolution of volumes is one of images, which has every fast form. Each slice of the result is
 * an image, whose channels are those of all the slices that its window covers:
 *
 *     UnfoldDepth(x[N, C, D, H, W]) gives frames[N * D', kernel * C, H, W] and sizes = [N, D'].
 *     FoldDepth(frames[N * D', C, H, W], sizes) gives [N, C, D', H, W].
 *
 * The channels of a frame are [group][kernel][C / group]. Weights unfold as a batch of volumes.
 * With `stacks`, the slices take turns in the lines instead: frames[N * D', C, H * kernel, W]. A
 * depthwise layer then stays one. */
#pragma once

#include "dense/kernels/conv.h"
#include "network/kind.h"

enum { BV_DEPTH_ATTRIBUTES = 9, BV_WEIGHT_DEPTH_ATTRIBUTES = 3, BV_PLANE_ATTRIBUTES = 6 };

/* A Conv's or ConvTranspose's attributes, shared out. They point into this struct and the node. */
typedef struct bv_volume_window {
    bool is_transposed;
    bevel_attribute of_input[BV_DEPTH_ATTRIBUTES], of_weights[BV_WEIGHT_DEPTH_ATTRIBUTES];
    bevel_attribute of_plane[BV_PLANE_ATTRIBUTES];
    int plane_count;
    int64_t kernel, stride, dilation, before, after, group, weight_group, transposed, stacks;
    int64_t pads[4], strides[2]; /* of the plane */
} bv_volume_window;

/* `shape` has the five sizes of the weights. */
bevel_status bv_split_volume_window(bevel_context *context, const bv_node *node,
                                    const int64_t *shape, bv_volume_window *window);

/* An UnfoldDepth that stacks for a PackedConv alone leaves the volume as it is, and its work to
 * that layer. This gives such a node before the layer, or NULL. */
const bv_node *bv_deferred_unfolding(const bv_node *layer);
/* Its window, but for x_slice. */
bevel_status bv_read_slice_window(bevel_context *context, const bv_node *unfolding,
                                  const bv_view *x, bv_slice_window *window);

/* For a Conv or ConvTranspose whose weights have five dimensions. */
bevel_status bv_plan_volume_conv(bv_planner *planner, const bv_node *node, const bv_value *in,
                                 bv_value *out);
