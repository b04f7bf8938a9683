#include <math.h>

#include "quantized/kernels/resize.h"

static void gather(const bv_pixel_gather *g, const uint8_t *x, const uint8_t *x_end,
                   const int64_t *offsets, int64_t rows, uint8_t *out, const uint8_t *out_end) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t pixel = 0; pixel < g->pixels; pixel++)
            for (int64_t channel = 0; channel < g->channels; channel++)
                *out++ = x[offsets[r] + g->sources[pixel] + channel];
}

static float blend(float a, float b, float weight) { return fmaf(b - a, weight, a); }

static void blend_codes(const uint8_t *left, const uint8_t *right, const float *weights,
                        int64_t count, bv_qparams qparams, float *steps) {
    for (int64_t i = 0; i < count; i++)
        steps[i] = blend(bv_steps_of(left[i], qparams), bv_steps_of(right[i], qparams), weights[i]);
}

static void blend_steps(const float *top, const float *bottom, float weight, int64_t count,
                        bv_qparams qparams, uint8_t *out, int64_t room) {
    for (int64_t i = 0; i < count; i++)
        out[i] = bv_code_of(blend(top[i], bottom[i], weight), qparams);
}

const bv_resize_kernels bv_resize_kernels_scalar = {gather, blend_codes, blend_steps};
