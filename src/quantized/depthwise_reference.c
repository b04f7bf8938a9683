#include "quantized/depthwise_kernel.h"

enum { WIDTH = 16 };

static void sum(const bv_depthwise_strip *strip) {
    for (int64_t r = 0; r < strip->rows; r++) {
        uint32_t sums[WIDTH] = {0};
        for (int64_t tap = 0; tap < strip->taps; tap++) {
            const uint8_t *x = strip->pixels[tap * strip->rows + r] + strip->channel;
            for (int c = 0; c < WIDTH; c++)
                sums[c] += (x[c] ^ strip->flip) * strip->weights[bv_depthwise_slot(WIDTH, tap, c)];
        }
        memcpy(strip->sums + r * WIDTH, sums, sizeof sums);
    }
}

const bv_depthwise_kernel bv_depthwise_kernel_scalar = {sum, WIDTH};
