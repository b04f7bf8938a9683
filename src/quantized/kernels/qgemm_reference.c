/* The formula of a layer's output, one element at a time. */
#include "quantized/kernels/qgemm.h"

/* Only the epilogue with extras fuses these. */
static float multiply_add(const bv_qgemm_epilogue *epilogue, float a, float b, float c) {
    return epilogue->extras ? fmaf(a, b, c) : a * b + c;
}

static float add_residual(const bv_qgemm_epilogue *epilogue, float y, int64_t column, int64_t at) {
    const bv_qresidual *residual = &epilogue->residual;
    if (residual->floats)
        return y + residual->floats[at];
    const int32_t zero_point =
        epilogue->extras ? epilogue->extras->residual_zero_points[column] : residual->zero_point;
    return multiply_add(epilogue, (float)((residual->codes[at] ^ residual->flip) - zero_point),
                        residual->scales ? residual->scales[column] : residual->scale, y);
}

static void finish_one(const bv_qgemm_epilogue *epilogue, uint32_t raw, const bv_row_terms *row,
                       int64_t column, int64_t at) {
    const bv_column_terms *columns = &epilogue->columns;
    const uint32_t weight_zero_point = columns->zero_points ? columns->zero_points[column] : 0;
    const int32_t sum =
        (int32_t)(raw - row->zero_point * columns->sums[column] - weight_zero_point * row->sum);
    if (epilogue->type == BV_I32) {
        ((int32_t *)epilogue->out)[at] = epilogue->low == 0 && sum < 0 ? 0 : sum;
        return;
    }
    float y = multiply_add(epilogue, (float)sum, row->scale * columns->scales[column],
                           columns->bias[column]);
    const bv_qgemm_extras *extras = epilogue->extras;
    if (extras)
        y = bv_activate(extras->activation, y);
    if (epilogue->residual.codes || epilogue->residual.floats)
        y = add_residual(epilogue, y, column, at);
    if (epilogue->residual.floats && epilogue->type != BV_F32 &&
        !isfinite(epilogue->residual.floats[at]))
        bv_mark_row(epilogue->marks, at / epilogue->out_stride);
    if (extras)
        y = bv_activate(extras->after, y);
    y = y < epilogue->low ? epilogue->low : y > epilogue->high ? epilogue->high : y;
    if (epilogue->type == BV_F32)
        ((float *)epilogue->out)[at] = y;
    else if (extras)
        ((uint8_t *)epilogue->out)[at] =
            bv_to_code(y * extras->inverse_scales[column], extras->zero_points[column],
                       bv_flip_of(epilogue->type));
    else
        ((uint8_t *)epilogue->out)[at] = bv_to_code(
            y * epilogue->inverse_scale, epilogue->zero_point, bv_flip_of(epilogue->type));
}

static void finish(const bv_qgemm_epilogue *epilogue, const bv_raw_sums *raw) {
    for (int64_t r = 0; r < raw->rows; r++)
        for (int64_t n = 0; n < raw->columns; n++)
            finish_one(epilogue, raw->sums[r * raw->stride + n],
                       &raw->row_terms[raw->uniform && !epilogue->columns.zero_points ? 0 : r],
                       raw->column + n, (raw->row + r) * epilogue->out_stride + raw->column + n);
}

static void gather(const bv_gather_runs *runs) {
    for (int64_t r = 0; r < runs->rows; r++)
        for (int64_t i = 0; i < (1 + runs->more) * runs->bytes; i++) {
            const int64_t at =
                r * runs->from_stride + i / runs->bytes * runs->more_stride + i % runs->bytes;
            const uint8_t code = runs->from[at] ^ runs->flip;
            if (runs->widen)
                ((int16_t *)(runs->to + r * runs->to_stride))[i] = code;
            else
                ((uint8_t *)runs->to)[r * runs->to_stride + i] = code;
        }
}

const bv_qgemm_kernels bv_qgemm_kernels_scalar = {finish, gather};
