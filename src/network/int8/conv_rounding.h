/* The arithmetic of converting a convolution: the channels' qparams, and the weights' codes. */
#pragma once

#include "network/int8/forms.h"

/* New constants, with a value for each channel. They depend on nothing else, so the layers that
 * read one value agree on them. */
bevel_status bv_choose_channel_qparams(const bv_rewriter *r, const bv_channel_statistics *channels,
                                       bool for_small_codes, bv_edge **scales,
                                       bv_edge **zero_points);

/* How many times wider those steps are for small codes, so that few rows pass the limit of
 * gemm/small_codes.h. */
float bv_coarsening_for_small_codes(const bv_channel_statistics *channels);

typedef struct bv_conv_filters {
    int64_t groups, columns, taps, channels; /* `columns` of all groups, `channels` of one */
    bool takes_small_codes;                  /* see gemm/small_codes.h */
    float *weights;                          /* [columns][taps][channels] */
    bool are_points;                         /* in place of taps */
} bv_conv_filters;

/* Scales for the input's channels that balance the noise of rounding them over a common range with
 * that of rounding the weights. `channels` may be NULL. */
bevel_status bv_equalise_channels(const bv_rewriter *r, const bv_conv_filters *filters,
                                  const bv_channel_statistics *channels, bv_edge **scales);

/* From 3x3 taps to the weights of quantized/kernels/rounded_winograd.h, in scratch. */
bevel_status bv_filters_to_points(bevel_context *context, bv_conv_filters *filters);

/* Multiplies the weights by `channel_scales`, and rounds them with a scale for each column. With
 * the input's `means`, it takes the error that is left on average out of `bias`. Both may be NULL.
 */
void bv_round_filters(bevel_context *context, const bv_conv_filters *filters,
                      const float *channel_scales, const float *means, int8_t *codes, float *scales,
                      float *bias);
