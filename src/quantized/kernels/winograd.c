/* For x86, whose products of int16 come in pairs. */
#include "quantized/kernels/winograd.h"

#include "simd/bytes.h"
#include "simd/dot.h"

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = V_REGISTERS / 8,
    K_GROUP = 2,
    A_SIZE = 2,
    B_SIZE = 2,
    C_SIZE = 4
};

BV_INLINE vu8 load_a(const char *group) { return (vu8)vi32_broadcast(group); }
BV_INLINE vu8 load_b(const char *groups) { return vu8_load(groups); }
BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
    return vi16_dot_add(sums, (vi16)a, (vi16)b);
}

#define PREFETCHES_B /* these weights are many, and each serves few rows */
#include "gemm/kernels/outer_product.h"

enum { WORDS = V_BYTES / 2, STRIP_COLUMNS = 4 * V_LANES };

_Static_assert((int)WORDS <= (int)BV_FEWEST_WINOGRAD_CHANNELS, "a pixel fills a vector");

static void multiply_points(const bv_gemm_strip *whole, int64_t points) {
    bv_gemm_strip part = *whole;
    part.depth = whole->depth / points;
    const int64_t part_bytes = part.depth * TILE_COLUMNS * B_SIZE;
    for (int64_t point = 0; point < points; point++, part.a += part.depth * A_SIZE)
        for (int64_t column = 0; column < STRIP_COLUMNS; column += TILE_COLUMNS) {
            part.columns = bv_min(TILE_COLUMNS, whole->columns - column);
            part.c = (uint32_t *)whole->c + point * STRIP_COLUMNS + column;
            part.next_b = part.b + part_bytes;
            if (part.columns > 0)
                outer_product(&part);
            part.b = part.next_b;
        }
}

/* Along one axis, in place, for m + 2 values that lie `step` apart. */
BV_INLINE void to_points(vi16 *d, int step, int m) {
    const vi16 d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
    if (m == 2) {
        d[0] = d0 - d2;
        d[step] = d1 + d2;
        d[2 * step] = d2 - d1;
        d[3 * step] = d1 - d3;
        return;
    }
    const vi16 d4 = d[4 * step], d5 = d[5 * step];
    const vi16 even = d4 - d2 * 4, odd = d3 - d1 * 4, near = d4 - d2, far = (d3 - d1) * 2;
    d[0] = (d0 - d2) * 4 + near;
    d[step] = even + odd;
    d[2 * step] = even - odd;
    d[3 * step] = near + far;
    d[4 * step] = near - far;
    d[5 * step] = d5 - d3 - far * 2;
}

BV_INLINE void transform_channels(const uint8_t *const *pixels, int64_t channel, uint8_t flip,
                                  int16_t *points, int64_t stride, int m) {
    const int side = m + 2;
    vi16 d[BV_MOST_POINTS];
    BV_UNROLL
    for (int x = 0; x < side; x++) {
        BV_UNROLL
        for (int y = 0; y < side; y++)
            d[y * side + x] = vi16_load_u8(pixels[y * side + x] + channel) ^ flip;
        to_points(d + x, side, m);
    }
    points += channel;
    BV_UNROLL
    for (int y = 0; y < side; y++) {
        to_points(d + y * side, 1, m);
        BV_UNROLL
        for (int x = 0; x < side; x++, points += stride)
            vu8_store(points, (vu8)d[y * side + x]);
    }
}

BV_INLINE void transform_input(const uint8_t *const *pixels, int64_t channels, uint8_t flip,
                               int16_t *points, int64_t stride, int m) {
    /* The last vector may overlap the one before. */
    for (int64_t c = 0; c < channels && !flip; c += WORDS)
        transform_channels(pixels, bv_min(c, channels - WORDS), 0, points, stride, m);
    for (int64_t c = 0; c < channels && flip; c += WORDS)
        transform_channels(pixels, bv_min(c, channels - WORDS), flip, points, stride, m);
}

/* Likewise from m + 2 points to m sums, which are still scaled. */
BV_INLINE void from_points(vu32 *p, int step, int m) {
    const vu32 sum = p[step] + p[2 * step], difference = p[step] - p[2 * step];
    if (m == 2) {
        p[0] += sum;
        p[step] = difference - p[3 * step];
        return;
    }
    const vu32 far_sum = p[3 * step] + p[4 * step], far = (p[3 * step] - p[4 * step]) * 2;
    p[0] += sum + far_sum;
    p[step] = difference + far;
    p[2 * step] = sum + far_sum * 4;
    p[3 * step] = difference + (far + p[5 * step]) * 4;
}

BV_INLINE vu32 unscale(vu32 sums, int m) {
    const uint32_t inverse_of_9 = 0x38e38e39;
    return (vu32)(m == 2 ? (vi32)sums >> 2 : (vi32)(sums * inverse_of_9) >> 6);
}

BV_INLINE void transform_columns(const uint32_t *points, uint32_t *sums, int64_t stride, int m) {
    const int side = m + 2;
    vu32 p[BV_MOST_POINTS];
    BV_UNROLL
    for (int x = 0; x < side; x++) {
        BV_UNROLL
        for (int y = 0; y < side; y++)
            p[y * side + x] = vu32_load(points + (y * side + x) * STRIP_COLUMNS);
        from_points(p + x, side, m);
    }
    BV_UNROLL
    for (int y = 0; y < m; y++) {
        from_points(p + y * side, 1, m);
        BV_UNROLL
        for (int x = 0; x < m; x++)
            vu32_store(sums + y * stride + x * STRIP_COLUMNS, unscale(p[y * side + x], m));
    }
}

BV_INLINE void transform_output(const uint32_t *points, int64_t tiles, uint32_t *sums,
                                int64_t stride, int m) {
    for (int64_t tile = 0; tile < tiles; tile++)
        for (int n = 0; n < STRIP_COLUMNS; n += V_LANES)
            transform_columns(points + tile * (m + 2) * (m + 2) * STRIP_COLUMNS + n,
                              sums + tile * m * STRIP_COLUMNS + n, stride, m);
}

static void multiply_2(const bv_gemm_strip *strip) { multiply_points(strip, 16); }
static void multiply_4(const bv_gemm_strip *strip) { multiply_points(strip, 36); }

static void input_2(const uint8_t *const *pixels, int64_t channels, uint8_t flip, int16_t *points,
                    int64_t stride) {
    transform_input(pixels, channels, flip, points, stride, 2);
}

static void input_4(const uint8_t *const *pixels, int64_t channels, uint8_t flip, int16_t *points,
                    int64_t stride) {
    transform_input(pixels, channels, flip, points, stride, 4);
}

static void output_2(const uint32_t *points, int64_t tiles, uint32_t *sums, int64_t stride) {
    transform_output(points, tiles, sums, stride, 2);
}

static void output_4(const uint32_t *points, int64_t tiles, uint32_t *sums, int64_t stride) {
    transform_output(points, tiles, sums, stride, 4);
}

#define POINTS_KERNEL(function, points)                                                            \
    {                                                                                              \
        .multiply = (function), .tile_rows = TILE_ROWS, .tile_columns = STRIP_COLUMNS,             \
        .k_group = K_GROUP, .k_step = K_GROUP, .a_size = A_SIZE, .b_size = B_SIZE,                 \
        .c_size = C_SIZE * (points), .fewest_block_rows = 18                                       \
    }

const bv_winograd_kernels BV_TIERED(bv_winograd_kernels) = {
    .forms = {{POINTS_KERNEL(multiply_2, 16), input_2, output_2},
              {POINTS_KERNEL(multiply_4, 36), input_4, output_4}},
    .part_columns = TILE_COLUMNS,
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
    .product_cost = 200,
    .transform_cost = 2400,
    .byte_cost = 2000,
#else
    .product_cost = 125,
    .transform_cost = 800,
    .byte_cost = 650,
#endif
};
