#include <math.h>

#include "embedding/kernels/quantizer.h"

static float largest_magnitude(const float *values, int64_t count) {
    const bv_row_extent e = bv_extent_of_row(values, count);
    return e.most > -e.least ? e.most : -e.least;
}

static void quantize(const bv_row_format *f, const float *values, int64_t count, char *rows,
                     int64_t stride) {
    const float top = (float)((1 << f->bits) - 1);
    for (int64_t row = 0; row < count; row++, values += f->dim) {
        const bv_row_scale s = bv_choose_row_scale(f, bv_extent_of_row(values, f->dim));
        char *to = rows + row * stride;
        uint8_t *codes = memset(to + f->codes_at, 0, bv_ceil_div(f->dim * f->bits, 8));
        for (int64_t i = 0; i < f->dim; i++) {
            const float x = fminf(fmaxf((values[i] - s.bias) * s.inverse, 0), top);
            codes[i * f->bits / 8] |= (uint8_t)((int)nearbyintf(x) << i * f->bits % 8);
        }
        if (f->half_scale)
            memcpy(to + f->scale_at, (uint16_t[]){bv_to_f16(s.scale), bv_to_f16(s.bias)}, 4);
        else
            memcpy(to + f->scale_at, (float[]){s.scale, s.bias}, 8);
    }
}

static void dequantize(const bv_row_format *f, const char *rows, int64_t stride, int64_t count,
                       float *values) {
    for (int64_t row = 0; row < count; row++) {
        const char *from = rows + row * stride;
        float scale, bias;
        bv_read_row_scale(f, from, &scale, &bias);
        for (int64_t column = 0; column < f->dim; column++)
            *values++ = fmaf(scale, (float)bv_row_code(f, from, column), bias);
    }
}

const bv_quantizer_kernels BV_TIERED(bv_quantizer_kernels) = {largest_magnitude, quantize,
                                                              dequantize};
