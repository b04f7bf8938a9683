#include "quantized/kernels/scale_shift.h"

#include "quantized/kernels/codes_simd.h"

BV_INLINE vf32 rectified(const bv_scale_shift *s, vf32 steps, vf32 slope, float inverse_scale) {
    const vf32 x = steps * s->x.scale;
    return (vf32)vi32_select(x < 0, (vi32)(x * slope), (vi32)x) * inverse_scale;
}

/* A row's last vector runs into the next row, which is written after it. */
BV_INLINE void scale_rows(bv_scale_shift s, bool by_row, bool by_column, bool rectifies,
                          const uint8_t *x, int64_t rows, int64_t columns, uint8_t *out) {
    const float inverse_scale = 1 / s.out.scale;
    for (int64_t r = 0, left = rows * columns; r < rows;
         r++, x += columns, out += columns, left -= columns) {
        const vf32 gain = vf32_splat(by_row ? s.of_rows.gains[r] : 0);
        const vf32 offset = vf32_splat(by_row && !rectifies ? s.of_rows.offsets[r] : 0);
        for (int64_t c = 0; c < columns; c += V_BYTES) {
            const vu8 bytes = vu8_load_part(x + c, left - c) ^ s.x.flip;
            vf32 steps[4];
            to_steps(by_column ? vu8_spread_32(bytes) : bytes, biased(s.x.zero_point), steps);
            BV_UNROLL
            for (int v = 0; v < 4; v++) {
                const int64_t at = c + v * V_LANES;
                if (rectifies)
                    steps[v] =
                        rectified(&s, steps[v], by_row ? gain : vf32_load(s.of_columns.gains + at),
                                  inverse_scale);
                if (by_row && !rectifies)
                    steps[v] = vf32_fma(steps[v], gain, offset);
                if (by_column && !rectifies)
                    steps[v] = vf32_fma(steps[v], vf32_load(s.of_columns.gains + at),
                                        vf32_load(s.of_columns.offsets + at));
            }
            const vu8 codes = finished(to_codes(steps, false, s.out.zero_point), s.out);
            vu8_store_part(out + c, by_column ? vu8_unspread_32(codes) : codes, left - c);
        }
    }
}

static void scale(const bv_scale_shift *s, const uint8_t *x, int64_t rows, int64_t columns,
                  uint8_t *out) {
    BV_ASSERT(s->of_rows.gains || s->of_columns.gains);
    BV_ASSERT(!(s->rectifies && s->of_rows.gains && s->of_columns.gains));
    if (s->rectifies && s->of_rows.gains)
        scale_rows(*s, true, false, true, x, rows, columns, out);
    else if (s->rectifies)
        scale_rows(*s, false, true, true, x, rows, columns, out);
    else if (!s->of_columns.gains)
        scale_rows(*s, true, false, false, x, rows, columns, out);
    else if (!s->of_rows.gains)
        scale_rows(*s, false, true, false, x, rows, columns, out);
    else
        scale_rows(*s, true, true, false, x, rows, columns, out);
}

const bv_scale_shift_kernels BV_TIERED(bv_scale_shift_kernels) = {scale};
