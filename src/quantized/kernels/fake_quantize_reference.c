#include "quantized/kernels/fake_quantize.h"

static void snap(const bv_float_qparams_run *run, const float *x, int64_t count, float *out,
                 uint8_t *mask) {
    for (int64_t i = 0; i < count; i++) {
        const bv_quantized_point p = bv_nearest_point(run, i, x[i]);
        out[i] = bv_point_value(p);
        if (mask)
            mask[i] = p.inside;
    }
}

static void gradients(const bv_float_qparams_run *run, const float *x, const float *grad_out,
                      int64_t count, float *grad_x, bv_gradient_sums *sums) {
    if (sums)
        *sums = (bv_gradient_sums){0};
    for (int64_t i = 0; i < count; i++) {
        const bv_quantized_point p = bv_nearest_point(run, i, x[i]);
        grad_x[i] = p.inside ? grad_out[i] : 0;
        if (!sums)
            continue;
        const float slope =
            p.inside ? (bv_point_value(p) - x[i]) * (1 / p.scale) : p.code - p.zero_point;
        sums->scale[i % BV_GRADIENT_SUMS] += grad_out[i] * slope;
        sums->clamped[i % BV_GRADIENT_SUMS] += p.inside ? 0 : grad_out[i];
    }
}

const bv_fake_quantize_kernels bv_fake_quantize_kernels_scalar = {snap, gradients};
