/* rounded_winograd_reference.c on the vector layer. */
#include "quantized/kernels/rounded_winograd.h"

#include "simd/bytes.h"
#include "simd/math.h"
#include "simd/parts.h"

enum { WORDS = V_BYTES / 2 };

/* Along one axis, in place, for values that lie `step` apart. */
BV_INLINE void to_points(vi16 *d, int64_t step) {
    const vi16 d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
    d[0] = d0 - d2;
    d[step] = d1 + d2;
    d[2 * step] = d2 - d1;
    d[3 * step] = d1 - d3;
}

BV_INLINE vi16 round_point(vi16 sum, int64_t point) {
    return (sum + (int16_t)(point == BV_CENTRE_POINT ? 1 : 4 * 128 + 1) + (sum >> 2 & 1)) >> 2;
}

BV_INLINE void transform_channels(const uint8_t *const *pixels, int64_t c, int64_t count,
                                  uint8_t x_flip, uint8_t a_flip, uint8_t *points, int64_t stride) {
    vi16 d[BV_ROUNDED_POINTS];
    V_EACH(i, BV_ROUNDED_POINTS) d[i] = vi16_load_u8_part(pixels[i] + c, count) ^ x_flip;
    V_EACH(x, 4) to_points(d + x, 4);
    V_EACH(y, 4) to_points(d + 4 * y, 1);
    V_EACH(pair, BV_ROUNDED_POINTS / 2) {
        const int64_t i = 2 * pair;
        const vu8 codes = vu8_narrow(round_point(d[i], i), round_point(d[i + 1], i + 1));
        vu8_store_halves(points + i * stride + c, points + (i + 1) * stride + c,
                         vu8_unspread_16(codes) ^ a_flip, WORDS);
    }
}

static void transform_input(const uint8_t *const *pixels, int64_t channels, uint8_t x_flip,
                            uint8_t a_flip, uint8_t *points, int64_t stride) {
    int64_t c = 0;
    for (; c + WORDS <= channels && !x_flip; c += WORDS)
        transform_channels(pixels, c, WORDS, 0, a_flip, points, stride);
    for (; c < channels; c += WORDS)
        transform_channels(pixels, c, channels - c, x_flip, a_flip, points, stride);
}

static void transform_output(const bv_point_sums *given, uint32_t *sums) {
    const bv_point_sums p = *given;
    for (int64_t tile = 0; tile < p.tiles; tile++)
        for (int64_t n = 0; n < p.columns; n += V_LANES) {
            const uint32_t *from = p.sums + tile * p.width + n;
            vu32 lines[4][2];
            V_EACH(y, 4) {
                vu32 d[4];
                V_EACH(x, 4) d[x] = vu32_load(from + (4 * y + x) * p.point_stride);
                lines[y][0] = d[0] + d[1] + d[2];
                lines[y][1] = d[1] - d[2] - d[3];
            }
            V_EACH(x, 2) {
                uint32_t *to = sums + (2 * tile + x) * p.width + n;
                const uint32_t *offsets = p.offsets + x * p.width + n;
                vu32_store(to, lines[0][x] + lines[1][x] + lines[2][x] - vu32_load(offsets));
                vu32_store(to + 2 * p.tiles * p.width, lines[1][x] - lines[2][x] - lines[3][x] -
                                                           vu32_load(offsets + 2 * p.width));
            }
        }
}

const bv_rounded_winograd_kernels BV_TIERED(bv_rounded_winograd_kernels) = {transform_input,
                                                                            transform_output};
