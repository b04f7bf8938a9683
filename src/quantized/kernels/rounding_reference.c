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

static bv_value_range range_of(const bv_float_rows *rows) {
    bv_value_range range = {0, 0, true};
    for (int64_t r = 0; r < rows->rows; r++)
        for (int64_t c = 0; c < rows->channels; c++) {
            const float value = rows->x[r * rows->stride + c] * rows->factors[c];
            range = (bv_value_range){value < range.low ? value : range.low,
                                     value > range.high ? value : range.high,
                                     range.finite && isfinite(value)};
        }
    return range;
}

static void round_by_row(const bv_float_rows *rows, int top_code, bv_qparams *qparams) {
    for (int64_t r = 0; r < rows->rows; r++) {
        const float *x = rows->x + r * rows->stride;
        float inverse_scale;
        qparams[r] = bv_qparams_of_pixel(
            range_of(&(bv_float_rows){x, 1, rows->channels, .factors = rows->factors}), top_code,
            &inverse_scale);
        for (int64_t c = 0; c < rows->channels; c++)
            rows->to[r * rows->to_stride + c] = bv_to_code(x[c] * rows->factors[c] * inverse_scale,
                                                           qparams[r].zero_point, rows->flip);
    }
}

const bv_rounding_kernels bv_rounding_kernels_scalar = {round_rows, range_of, round_by_row};
