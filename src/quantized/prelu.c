#include "quantized/prelu.h"

#include "image/layout.h"
#include "quantized/activation.h"
#include "quantized/lookup.h"

/* It computes in float32, since a vector of channels would need a table for each lane. */
void bv_plan_prelu(bevel_context *context, bv_split_shape shape, bv_qparams x, bv_qparams out,
                   bv_prelu_plan *plan) {
    plan->scratch = 0;
    bv_plan_scale_channels(context, (bv_scale_shift){x, out, .rectifies = true}, shape, 1,
                           &plan->scratch, &plan->scale_shift);
}

void bv_run_prelu(bevel_context *context, const bv_prelu_plan *plan, const uint8_t *x,
                  const float *slopes, uint8_t *out, void *scratch) {
    bv_run_scale_channels(context, &plan->scale_shift, (bv_gain_offset){slopes, NULL}, x, out,
                          scratch);
}

bevel_status bevel_quantized_prelu(bevel_context *context, const bevel_tensor *x,
                                   const bevel_quantization *x_quantization,
                                   const bevel_tensor *slopes,
                                   const bevel_quantization *out_quantization,
                                   const bevel_tensor *out) {
    bv_qview from, to;
    bv_view weight;
    const float *weights;
    BV_CALL(context);
    BV_TRY(bv_qview_of(context, x, x_quantization, "x", &from));
    BV_TRY(bv_qview_of_out(context, out, out_quantization, NULL, from.view.ndim, from.view.shape,
                           &to));
    BV_TRY(bv_view_of(context, slopes, "weight", BV_FLOATS, &weight));
    if (weight.count != 1)
        BV_TRY(bv_expect_shape(context, &weight, 1,
                               from.view.ndim > 1 ? &from.view.shape[1] : &(int64_t){1},
                               "one slope for each channel, or one in all"));
    if (from.view.count == 0)
        return bv_call_end(context);
    BV_TRY(bv_read(context, &weight, BV_F32, &weights));
    if (weight.count == 1) {
        const bevel_activation leaky = bevel_activation_of(BEVEL_FUNCTION_LEAKY_RELU, *weights, 0);
        uint8_t table[BEVEL_LOOKUP_SIZE];
        bv_activation_table(context, &leaky, from.qparams, to.qparams, table);
        return bv_cpu_lookup(context, &from.view, table, &to.view);
    }

    bv_prelu_plan plan;
    bv_staged_codes staged;
    bv_plan_prelu(context, bv_order_channels(&from.view, &to.view), from.qparams, to.qparams,
                  &plan);
    BV_TRY(bv_stage_codes(context, &from.view, &to.view, plan.scratch, &staged));
    bv_run_prelu(context, &plan, staged.x, weights, staged.out, staged.scratch);
    return bv_call_end(context);
}
