/* Four neighbouring elements of BV_FLOATS in one access, from element `i`, whose address is a
 * multiple of their size. */
#ifndef BEVEL_GPU_QUADS_H
#define BEVEL_GPU_QUADS_H

#include "gpu/dialect/elements.h"

BV_INLINE void load_float_quad(GLOBAL const void *data, int type, int64_t i, float *x) {
    if (type == BV_F32) {
        const float4 four = *(GLOBAL const float4 *)((GLOBAL const float *)data + i);
        x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
    } else if (type == BV_F64) {
        BV_UNROLL
        for (int k = 0; k < 4; k++)
            x[k] = load_float(data, BV_F64, i + k);
    } else {
        const uint2 pairs = *(GLOBAL const uint2 *)((GLOBAL const uint16_t *)data + i);
        BV_UNROLL
        for (int k = 0; k < 4; k++) {
            const uint16_t bits = (uint16_t)((k < 2 ? pairs.x : pairs.y) >> k % 2 * 16);
            x[k] = type == BV_F16 ? from_f16(bits) : bv_from_bf16(bits);
        }
    }
}

BV_INLINE void store_float_quad(GLOBAL void *data, int type, int64_t i, const float *x) {
    if (type == BV_F32) {
        *(GLOBAL float4 *)((GLOBAL float *)data + i) = make_float4(x[0], x[1], x[2], x[3]);
    } else if (type == BV_F64) {
        BV_UNROLL
        for (int k = 0; k < 4; k++)
            store_float(data, BV_F64, i + k, x[k]);
    } else {
        uint32_t bits[4];
        BV_UNROLL
        for (int k = 0; k < 4; k++)
            bits[k] = type == BV_F16 ? to_f16(x[k]) : bv_to_bf16(x[k]);
        *(GLOBAL uint2 *)((GLOBAL uint16_t *)data + i) =
            make_uint2(bits[0] | bits[1] << 16, bits[2] | bits[3] << 16);
    }
}

#endif
