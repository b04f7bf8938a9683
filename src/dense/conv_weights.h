/* The packed form of a convolution's weights. It is the same on every tier, and Bevel's own files
 * store it. Each group has the panels of panels.h:
 *
 *     float32 [groups][ceil(output channels of a group / 16)][taps][input channels of a group][16]
 *
 * Taps go row by row. For Winograd's algorithm, the points of G g G^T take their place, or for a
 * kernel of one row those of G g, as [points][segments]. Depthwise weights are packed as one group
 * that has one input channel. */
#pragma once

#include "core/view.h"

enum { BV_PACKED_CONV_DIMS = 5 };

typedef struct bv_conv_packing {
    int64_t groups, columns, channels; /* the last two are a group's outputs and inputs */
    int64_t kernel[2], tile;
} bv_conv_packing;

void bv_packed_conv_shape(const bv_conv_packing *packing, int64_t shape[BV_PACKED_CONV_DIMS]);

/* `w` is float32 [groups][columns][channels * taps], with any strides. `scales` has a factor for
 * each output channel, or is NULL. */
void bv_pack_conv(bevel_context *context, const bv_conv_packing *packing, const bv_view *w,
                  const float *scales, float *packed);

/* The other way, to [groups][columns][taps][channels]. Winograd's weights come back to within the
 * rounding of their transform. */
void bv_unpack_conv(bevel_context *context, const bv_conv_packing *packing, const float *packed,
                    float *weights);
