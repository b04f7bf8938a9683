/* Division by a number that the host knows, as a multiplication, since GPUs have no instruction for
 * it. From Granlund and Montgomery, "Division by Invariant Integers using Multiplication". The host
 * and the kernels share this header. */
#ifndef BEVEL_GPU_DIVIDER_H
#define BEVEL_GPU_DIVIDER_H

#include <stdint.h>

typedef struct bv_divider {
    int64_t divisor;
    uint64_t multiplier; /* without its 65th bit */
    int32_t shift;
} bv_divider;

#ifdef BEVEL_GPU_DIALECT_H
BV_INLINE uint64_t high_product64(uint64_t a, uint64_t b) {
    const uint64_t a0 = (uint32_t)a, a1 = a >> 32, b0 = (uint32_t)b, b1 = b >> 32;
    const uint64_t middle = a1 * b0 + (a0 * b0 >> 32);
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (uint32_t)middle) >> 32);
}

/* `n` is not negative. */
BV_INLINE int64_t quotient_of(int64_t n, bv_divider by) {
    return (int64_t)((high_product64(n, by.multiplier) + n) >> by.shift);
}
#else
/* `divisor` is positive. */
static inline bv_divider bv_divider_of(int64_t divisor) {
    const int shift = divisor > 1 ? 64 - __builtin_clzll(divisor - 1) : 0;
    const __uint128_t excess = (UINT64_C(1) << shift) - divisor;
    return (bv_divider){divisor, (uint64_t)((excess << 64) / divisor) + 1, shift};
}
#endif

#endif
