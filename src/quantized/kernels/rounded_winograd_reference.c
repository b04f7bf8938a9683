#include "quantized/kernels/rounded_winograd.h"

static void transform_input(const uint8_t *const *pixels, int64_t channels, uint8_t x_flip,
                            uint8_t a_flip, uint8_t *points, int64_t stride) {
    static const int signs[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
    for (int point = 0; point < BV_ROUNDED_POINTS; point++)
        for (int64_t c = 0; c < channels; c++) {
            int sum = point == BV_CENTRE_POINT ? 0 : 4 * 128;
            for (int i = 0; i < BV_ROUNDED_POINTS; i++)
                sum += signs[point / 4][i / 4] * signs[point % 4][i % 4] * (pixels[i][c] ^ x_flip);
            points[point * stride + c] = (uint8_t)bv_min((sum + 1 + sum / 4 % 2) / 4, 255) ^ a_flip;
        }
}

static void transform_output(const bv_point_sums *p, uint32_t *sums) {
    static const int signs[2][4] = {{1, 1, 1, 0}, {0, 1, -1, -1}};
    for (int64_t y = 0; y < 2; y++)
        for (int64_t x = 0; x < 2 * p->tiles; x++)
            for (int64_t n = 0; n < p->columns; n++) {
                uint32_t sum = -p->offsets[(2 * y + x % 2) * p->width + n];
                for (int i = 0; i < BV_ROUNDED_POINTS; i++)
                    sum += (uint32_t)(signs[y][i / 4] * signs[x % 2][i % 4]) *
                           p->sums[i * p->point_stride + x / 2 * p->width + n];
                sums[(y * 2 * p->tiles + x) * p->width + n] = sum;
            }
}

const bv_rounded_winograd_kernels bv_rounded_winograd_kernels_scalar = {transform_input,
                                                                        transform_output};
