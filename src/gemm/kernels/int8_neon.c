/* int8 products on NEON, with sdot where the tier has it. */
#include "simd/simd.h"

enum { TILE_VECTORS = 4, A_SIZE = 1, B_SIZE = 1, C_SIZE = 4 };

#ifdef __ARM_FEATURE_DOTPROD

enum { TILE_ROWS = 6, K_GROUP = 4 };

/* Into lane 0 only: sdot broadcasts for free, and ld1r would take a turn in a vector pipe. */
BV_INLINE vu8 load_a(const char *group) {
    vu8 loaded;
    __asm__("ldr %s0, %1" : "=w"(loaded) : "m"(*(const uint32_t *)group));
    return loaded;
}

BV_INLINE vu8 load_b(const char *groups) { return vu8_load(groups); }

BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
    return (vu32)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)b, (int8x16_t)a, 0);
}

#else

/* Four rows leave registers for the products. Each is widened at once, since two can pass int16. */
enum { TILE_ROWS = 4, K_GROUP = 2 };

BV_INLINE vu8 load_a(const char *group) { return (vu8)vld1q_dup_u16((const uint16_t *)group); }

BV_INLINE vu8 load_b(const char *groups) {
    return vcombine_u8(vld1_u8((const uint8_t *)groups), vdup_n_u8(0));
}

BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
    const int16x8_t products = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
    return (vu32)vpadalq_s16((int32x4_t)sums, products);
}

#endif

#include "gemm/kernels/outer_product.h"

const bv_int8_gemm BV_TIERED(bv_int8_gemm) = {.kernel = OUTER_PRODUCT_KERNEL(1024),
                                              .signed_a = true};
