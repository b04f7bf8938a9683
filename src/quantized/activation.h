/* Every activation, arithmetic with a number, and requantizing, as a table for lookup.h. */
#pragma once

#include "quantized/operands.h"

/* `activation` has been checked. */
void bv_activation_table(const bevel_context *context, const bevel_activation *activation,
                         bv_qparams x, bv_qparams out, uint8_t table[BEVEL_LOOKUP_SIZE]);
