/* int8 products on x86 without VNNI, for any weights: both sides are widened for vpmaddwd, which
 * cannot saturate. Weights stay 8 bits wide in memory. */
#include "simd/simd.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 2, K_GROUP = 2, A_SIZE = 2, B_SIZE = 1, C_SIZE = 4 };

BV_INLINE vu8 load_a(const char *group) { return (vu8)vi32_broadcast(group); }
BV_INLINE vu8 load_b(const char *groups) { return (vu8)vi16_load_i8(groups); }

/* Assembly, because GCC otherwise computes all the products first and spills. */
BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(vi16_dot((vi16)a, (vi16)b)));
    return sums;
}

#include "gemm/kernels/outer_product.h"

extern const bv_int8_gemm BV_TIERED(bv_int8_paired), BV_TIERED(bv_int8_bounded);

const bv_int8_gemm BV_TIERED(bv_int8_gemm) = {
    .kernel = OUTER_PRODUCT_KERNEL((16 << 10) / TILE_COLUMNS),
    .paired = &BV_TIERED(bv_int8_paired),
    .bounded = &BV_TIERED(bv_int8_bounded),
};
