/* A caller's bevel_grid, checked: the qparams of packed and fake quantization. */
#pragma once

#include "quantized/channel_runs.h"
#include "quantized/kernels/float_qparams.h"
#include "quantized/operands.h"

/* `floats` is the tensor that it describes. The arrays of `qparams` get an entry for each index of
 * `axis`, or one for BV_NO_AXIS. */
bevel_status bv_read_float_qparams(bevel_context *context, const bevel_grid *given,
                                   const bv_view *floats, bv_float_qparams_run *qparams, int *axis);

/* Cuts a dense tensor into runs, and expands `qparams` if those need it. */
bevel_status bv_plan_float_runs(bevel_context *context, bv_split_shape shape,
                                bv_float_qparams_run *qparams, bv_channel_runs *runs);

static inline bv_float_qparams_run bv_float_qparams_from(bv_float_qparams_run qparams,
                                                         int64_t index) {
    qparams.scales += index;
    qparams.zero_points += index;
    return qparams;
}
