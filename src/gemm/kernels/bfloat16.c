/* bfloat16 products summed in float32, with vdpbf16ps. It takes subnormal values as zeros. */
#include "simd/simd.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 4, K_GROUP = 2, A_SIZE = 2, B_SIZE = 2, C_SIZE = 4 };

BV_INLINE vu8 load_a(const char *group) { return (vu8)vi32_broadcast(group); }
BV_INLINE vu8 load_b(const char *groups) { return vu8_load(groups); }

/* Assembly, because compilers disagree on the types of the intrinsic. */
BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

BV_INLINE vu32 add(vu32 sums, vu8 addend) { return (vu32)((vf32)sums + (vf32)addend); }

#define FLOAT_SUMS
#include "gemm/kernels/outer_product.h"

const bv_float_gemm BV_TIERED(bv_bfloat16_gemm) = {OUTER_PRODUCT_KERNEL(192)};
