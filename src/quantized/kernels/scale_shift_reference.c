#include <math.h>

#include "quantized/kernels/scale_shift.h"

static float apply_terms(const bv_scale_shift *s, bv_gain_offset terms, int64_t index,
                         float steps) {
    if (!terms.gains)
        return steps;
    if (!s->rectifies)
        return fmaf(steps, terms.gains[index], terms.offsets[index]);
    const float x = steps * s->x.scale;
    return (x < 0 ? x * terms.gains[index] : x) * (1 / s->out.scale);
}

static void scale(const bv_scale_shift *s, const uint8_t *x, int64_t rows, int64_t columns,
                  uint8_t *out) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++) {
            const float steps = apply_terms(s, s->of_rows, r, bv_steps_of(*x++, s->x));
            *out++ = bv_code_of(apply_terms(s, s->of_columns, c, steps), s->out);
        }
}

const bv_scale_shift_kernels bv_scale_shift_kernels_scalar = {scale};
