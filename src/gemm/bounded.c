#include "gemm/bounded.h"

enum { GROUP = BV_BOUNDED_GROUP, QUADS = GROUP / 4 };

/* Compilers do not vectorize these sums of bytes well by themselves. */
typedef int16_t pairs __attribute__((vector_size(16)));
typedef uint16_t unsigned_pairs __attribute__((vector_size(16)));
typedef uint32_t quads __attribute__((vector_size(16)));

/* Sixteen weights, whose even lanes belong to the first set. */
static void split_pairs(const int8_t *weights, pairs *first, pairs *second) {
    memcpy(second, weights, sizeof *second);
    *first = (pairs)((unsigned_pairs)*second << 8) >> 8;
    *second >>= 8;
}

static uint32_t total_of(quads x) { return x[0] + x[1] + x[2] + x[3]; }

bool bv_are_weights_bounded(const int8_t *weights, int64_t count) {
    pairs saturates = {0};
    uint32_t most = 0;
    for (int64_t k = 0; k < count; k += GROUP) {
        quads norms[2] = {0};
        for (int half = 0; half < GROUP; half += GROUP / 2) {
            pairs a, b;
            split_pairs(weights + k + half, &a, &b);
            saturates |= (a + b > BV_MOST_PAIR_SUM) | (a + b < -BV_MOST_PAIR_SUM);
            const quads squares = (quads)((unsigned_pairs)(a * a) + (unsigned_pairs)(b * b));
            norms[0] += squares & 0xffff;
            norms[1] += squares >> 16;
        }
        most = (uint32_t)bv_max(most, bv_max(total_of(norms[0]), total_of(norms[1])));
    }
    return most <= BV_MOST_WEIGHT_NORM * BV_MOST_WEIGHT_NORM &&
           total_of((quads)saturates & 0x10001) == 0;
}

void bv_pack_bounded(int64_t width, int64_t columns, int64_t depth, const int8_t *weights,
                     char *strip) {
    if (columns < width)
        memset(strip, 0, depth / GROUP * bv_bounded_group_bytes(width));
    for (int64_t k = 0; k < depth; k += GROUP, strip += bv_bounded_group_bytes(width))
        for (int64_t n = 0; n < columns; n++) {
            const int8_t *group = weights + n * depth + k;
            pairs a[2], b[2];
            split_pairs(group, &a[0], &b[0]);
            split_pairs(group + GROUP / 2, &a[1], &b[1]);
            const pairs sums = a[0] + b[0] + a[1] + b[1];
            const uint16_t starts[2] = {(uint16_t)(-128 * (sums[0] + sums[2] + sums[4] + sums[6])),
                                        (uint16_t)(-128 * (sums[1] + sums[3] + sums[5] + sums[7]))};
            memcpy(strip + 4 * n, starts, 4);
            for (int64_t i = 0; i < QUADS; i++)
                memcpy(strip + 4 * ((1 + i) * width + n), group + 4 * i, 4);
        }
}

void bv_unpack_bounded(int64_t width, int64_t columns, int64_t depth, const char *strip,
                       int8_t *weights) {
    for (int64_t k = 0; k < depth; k += GROUP, strip += bv_bounded_group_bytes(width))
        for (int64_t n = 0; n < columns; n++)
            for (int64_t i = 0; i < QUADS; i++)
                memcpy(weights + n * depth + k + 4 * i, strip + 4 * ((1 + i) * width + n), 4);
}
