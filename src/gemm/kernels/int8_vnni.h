/* The tile of vpdpbusd. */
#ifndef BEVEL_GEMM_INT8_VNNI_H
#define BEVEL_GEMM_INT8_VNNI_H

#include "simd/dot.h"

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
BV_INLINE vu32 multiply_add(vu32 sums, vu8 a, vu8 b) { return vu8_dot_add(sums, a, b); }

#define PREFETCHES_B /* it can multiply as fast as memory can supply a small image's weights */
#include "gemm/kernels/outer_product.h"

#endif
