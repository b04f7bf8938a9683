/* float32 and float64 products with fused multiply-adds. */
#include "simd/real.h"

enum { TILE_ROWS = 6, TILE_VECTORS = V_REGISTERS / 8, K_GROUP = 1 };
enum { A_SIZE = sizeof(real), B_SIZE = sizeof(real), C_SIZE = sizeof(real) };

BV_INLINE vu8 load_a(const char *group) { return (vu8)vreal_splat(*(const real *)group); }
BV_INLINE vu8 load_b(const char *groups) { return vu8_load(groups); }

BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) {
    return (vu32)vreal_fma((vreal)a, (vreal)b, (vreal)sums);
}

BV_INLINE vu32 add(vu32 sums, vu8 addend) { return (vu32)((vreal)sums + (vreal)addend); }

#define FLOAT_SUMS
#include "gemm/kernels/outer_product.h"

const bv_float_gemm BV_TIERED(BV_TYPED(bv_float_gemm)) = {
    OUTER_PRODUCT_KERNEL((24 << 10) / (TILE_VECTORS * V_BYTES)),
};
