#include "quantized/kernels/fake_quantize.h"

#include "quantized/kernels/float_qparams_simd.h"

static void snap(const bv_float_qparams_run *given, const float *x, int64_t count, float *out,
                 uint8_t *mask) {
    const bv_float_qparams_run run = *given;
    quantized_lanes p = first_qparams(&run);
    for (int64_t first = 0; first < count; first += V_BYTES) {
        vi32 inside[4] = {0};
        BV_UNROLL
        for (int v = 0; v < 4; v++) {
            const int64_t at = first + v * V_LANES;
            if (at >= count)
                break;
            find_nearest(&run, at, vf32_load_part(x + at, count - at), &p);
            vf32_store_part(out + at, lane_values(&p), count - at);
            inside[v] = -p.inside;
        }
        if (mask)
            vu8_store_part(mask + first, vu8_pack(inside), count - first);
    }
}

enum { SUM_VECTORS = BV_GRADIENT_SUMS / V_LANES };

/* The lanes past the end have a gradient of 0, and add nothing. */
static void gradients(const bv_float_qparams_run *given, const float *x, const float *grad_out,
                      int64_t count, float *grad_x, bv_gradient_sums *sums) {
    const bv_float_qparams_run run = *given;
    quantized_lanes p = first_qparams(&run);
    vf32 of_scale[SUM_VECTORS] = {0}, clamped[SUM_VECTORS] = {0};
    for (int64_t first = 0; first < count; first += BV_GRADIENT_SUMS) {
        BV_UNROLL
        for (int v = 0; v < SUM_VECTORS; v++) {
            const int64_t at = first + v * V_LANES;
            if (at >= count)
                break;
            const vf32 values = vf32_load_part(x + at, count - at);
            const vf32 grad = vf32_load_part(grad_out + at, count - at);
            find_nearest(&run, at, values, &p);
            vf32_store_part(grad_x + at, (vf32)((vi32)grad & p.inside), count - at);
            if (!sums)
                continue;
            of_scale[v] +=
                grad * (vf32)vi32_select(p.inside, (vi32)((lane_values(&p) - values) * p.inverse),
                                         (vi32)(p.code - p.zero_point));
            clamped[v] += (vf32)((vi32)grad & ~p.inside);
        }
    }
    if (sums) {
        memcpy(sums->scale, of_scale, sizeof of_scale);
        memcpy(sums->clamped, clamped, sizeof clamped);
    }
}

const bv_fake_quantize_kernels BV_TIERED(bv_fake_quantize_kernels) = {snap, gradients};
