/* int8 products with vpdpbusd, on 256 and 512 bits. */
#include "simd/simd.h"

/* 12 sums in 16 registers, or 24 in 32. */
enum {
    TILE_ROWS = 6,
    TILE_VECTORS = V_REGISTERS / 8,
    K_GROUP = 4,
    A_SIZE = 1,
    B_SIZE = 1,
    C_SIZE = 4
};

BV_INLINE vu8 load_a(const char *group) { return (vu8)vi32_broadcast(group); }
BV_INLINE vu8 load_b(const char *groups) { return vu8_load(groups); }

/* Assembly, because GCC 12 copies the sums before and after each use of the intrinsic. */
BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
#ifdef __AVX512F__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
    return sums;
}

#define FETCHES_AHEAD /* it can multiply as fast as memory can supply a small image's weights */
#include "gemm/outer_product.h"

const bv_int8_gemm BV_TIERED(bv_int8_gemm) = {
    .kernel = OUTER_PRODUCT_KERNEL((24 << 10) / TILE_COLUMNS),
};
