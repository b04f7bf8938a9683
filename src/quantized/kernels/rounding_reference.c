#include "quantized/kernels/rounding.h"

static bool round_rows(const bv_float_rows *rows) {
    bool finite = true;
    for (int64_t r = 0; r < rows->rows; r++)
        for (int64_t c = 0; c < rows->channels; c++) {
            const float steps = rows->x[r * rows->stride + c] * rows->factors[c];
            finite &= isfinite(steps) != 0;
            rows->to[r * rows->to_stride + c] = bv_to_code(steps, rows->zero_points[c], rows->flip);
        }
    return finite;
}

static void round_by_row(const bv_float_rows *rows, bv_qparams *qparams) {
    for (int64_t r = 0; r < rows->rows; r++) {
        const float *x = rows->x + r * rows->stride;
        float low = 0, high = 0, inverse_scale;
        for (int64_t c = 0; c < rows->channels; c++) {
            const float value = x[c] * rows->factors[c];
            low = value < low ? value : low;
            high = isnan(value) ? INFINITY : value > high ? value : high;
        }
        qparams[r] = bv_qparams_of_pixel(low, high, &inverse_scale);
        for (int64_t c = 0; c < rows->channels; c++)
            rows->to[r * rows->to_stride + c] = bv_to_code(x[c] * rows->factors[c] * inverse_scale,
                                                           qparams[r].zero_point, rows->flip);
    }
}

const bv_rounding_kernels bv_rounding_kernels_scalar = {round_rows, round_by_row};
