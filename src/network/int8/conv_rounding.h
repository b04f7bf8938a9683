/* The arithmetic of converting a convolution: the channels' qparams, and the weights' codes. */
#pragma once

#include "network/int8/forms.h"

/* New constants, with a value for each channel. They depend on nothing else, so the layers that
 * read one value agree on them. */
bevel_status bv_choose_channel_qparams(const bv_rewriter *r, const bv_channel_statistics *channels,
                                       bv_edge **scales, bv_edge **zero_points);

/* The root mean square norm of the largest set of gemm/bounded.h, in codes with those qparams. */
double bv_typical_set_norm(const bv_channel_statistics *channels);

typedef struct bv_conv_filters {
    int64_t groups, columns, taps, channels; /* `columns` of all groups, `channels` of one */
    bool takes_small_codes;                  /* see gemm/small_codes.h */
    float *weights;                          /* [columns][taps][channels] */
} bv_conv_filters;

/* Scales for the input's channels that balance the noise of rounding them over a common range with
 * that of rounding the weights. `channels` may be NULL. */
bevel_status bv_equalise_channels(const bv_rewriter *r, const bv_conv_filters *filters,
                                  const bv_channel_statistics *channels, bv_edge **scales);

/* Multiplies the weights by `channel_scales`, and rounds them with a scale for each column. With
 * the input's `means`, it takes the error that is left on average out of `bias`. Both may be NULL.
 */
void bv_round_filters(bevel_context *context, const bv_conv_filters *filters,
                      const float *channel_scales, const float *means, int8_t *codes, float *scales,
                      float *bias);
