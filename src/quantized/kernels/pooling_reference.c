#include "quantized/kernels/pooling.h"

static uint8_t pool_window(const bv_qpool_row *row, bv_pool_span span, int64_t channel,
                           bool averages) {
    int64_t highest = 0, sum = 0;
    for (int64_t r = 0; r < row->row_count; r++)
        for (int64_t tap = 0; tap < span.count; tap++) {
            const int64_t at = (span.first + tap * row->dilation) * row->channels + channel;
            const int code = row->rows[r][at] ^ row->qparams.flip;
            highest = bv_max(highest, code);
            sum += code - row->qparams.zero_point;
        }
    return averages ? bv_code_of((float)sum * bv_pool_factor(row, span), row->qparams)
                    : (uint8_t)(highest ^ row->qparams.flip);
}

static void pool(const bv_qpool_row *row, bool averages, uint8_t *out) {
    for (int64_t pixel = 0; pixel < row->out_width; pixel++)
        for (int64_t channel = 0; channel < row->channels; channel++)
            *out++ = pool_window(row, row->spans[pixel], channel, averages);
}

static void maximum(const bv_qpool_row *row, uint8_t *out) { pool(row, false, out); }
static void average(const bv_qpool_row *row, uint8_t *out) { pool(row, true, out); }

const bv_pooling_kernels bv_pooling_kernels_scalar = {maximum, average};
