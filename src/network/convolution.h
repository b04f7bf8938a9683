/* What the float and the int8 convolution nodes share. */
#pragma once

#include "deform/kernels/bilinear_rows.h"
#include "network/window.h"

/* Whether x broadcasts to y's shape without widening it. */
bool bv_broadcasts_to(const bv_view *x, const bv_view *y);

/* Whether some window could lie wholly in the padding. */
bool bv_has_wide_padding(const bv_node_window *window);

/* The checks of a deformable layer that has `ndim` axes. The mask may be left out. */
bevel_status bv_check_deformable(bv_planner *planner, const bv_float_conv *conv, int ndim,
                                 int64_t offset_groups, const bv_value *offsets,
                                 const bv_value *mask);

/* Of a step's offsets or mask. */
bv_strided_field bv_strided_field_of(const bv_view *view);
