#include "quantized/kernels/depthwise.h"

enum { WIDTH = 16 };

static void sum(const bv_depthwise_strip *strip, uint32_t *sums) {
    const int16_t *weights = (const int16_t *)strip->weights;
    for (int64_t run = 0; run < strip->runs; run++)
        for (int64_t pixel = 0; pixel < strip->run_pixels[run]; pixel++, sums += WIDTH) {
            memset(sums, 0, WIDTH * sizeof *sums);
            for (int64_t tap = 0; tap < strip->taps; tap++) {
                const uint8_t *x =
                    strip->run_taps[run * strip->taps + tap] + pixel * strip->step + strip->channel;
                for (int c = 0; c < WIDTH; c++)
                    sums[c] += (x[c] ^ strip->flip) *
                               weights[bv_depthwise_slot(WIDTH, strip->form, tap, c, c)];
            }
        }
}

const bv_depthwise_kernel bv_depthwise_kernel_scalar = {sum, NULL, WIDTH, 1, false};
