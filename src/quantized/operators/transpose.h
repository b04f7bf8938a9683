/* Changes of layout for codes, where a kernel wants the other one. */
#ifndef BEVEL_QUANTIZED_OPERATORS_TRANSPOSE_H
#define BEVEL_QUANTIZED_OPERATORS_TRANSPOSE_H

#include "quantized/operators/operands.h"
#include "quantized/parameters.h"

void bv_copy_codes(bevel_context *context, const uint8_t *from, int64_t count, uint8_t *to);

/* From dense [outer][count][inner] to [outer][inner][count]. */
void bv_transpose_codes(bevel_context *context, const uint8_t *from, bv_channels shape,
                        uint8_t *to);

/* Whether a view is such a transposition of dense codes. */
bool bv_is_transposed(const bv_view *view, bv_channels *in_memory);

/* As bv_read, but fast for those. */
bevel_status bv_read_codes(bevel_context *context, const bv_view *view, const uint8_t **codes);

#endif
