/* Transposition of bytes, as between planar and channels-last images of 8-bit elements. */
#pragma once

#include "core/axes.h"
#include "core/kernels/transpose.h"

/* From dense [outer][count][inner], which is not empty, to [outer][inner][count]. */
void bv_transpose_bytes(bevel_context *context, const uint8_t *from, bv_split_shape shape,
                        uint8_t *to);

/* Does the work of bv_copy if that is such a transposition, and says whether it was. */
bool bv_copy_by_transposing(bevel_context *context, const bv_view *from, const bv_view *to);
