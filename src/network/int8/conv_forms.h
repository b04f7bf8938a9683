/* The family of convolutions, plain and deformable. */
#pragma once

#include "network/int8/forms.h"

extern const bv_layer_family bv_conv_family;

/* conv_handover.c */
bevel_status bv_hand_over_images(const bv_rewriter *r, const bv_observations *seen);
