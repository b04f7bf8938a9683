/* Reading a row of any type, one vector at a time. The callers pass constants for the type. */
#pragma once

#include "embedding/kernels/rows.h"
#include "simd/simd.h"

/* Floats, or codes as floats. Those of under 8 bits come in the order of vf32_load_fields. `count`
 * may exceed the lanes. */
BV_INLINE vf32 load_row_values(bv_type type, int bits, const char *from, int64_t count) {
    if (type == BV_F32)
        return vf32_load_part(from, count);
    if (type & BV_HALVES)
        return type == BV_F16 ? vf32_from_f16(vu16_half_load(from, count))
                              : vf32_from_bf16(vu16_half_load(from, count));
    vu8 rest;
    if (count < V_LANES) {
        rest = vu8_load_short(from, (count * bits + 7) / 8);
        from = (const char *)&rest;
    }
    return bits == 8 ? vf32_from_i32(vi32_load_u8(from)) : vf32_load_fields(from, bits);
}

BV_INLINE void broadcast_scale_and_bias(bool half_scale, const char *from, vf32 *scale,
                                        vf32 *bias) {
    if (half_scale) {
        vf32_broadcast_f16_pair(from, scale, bias);
    } else {
        *scale = (vf32)vi32_broadcast(from);
        *bias = (vf32)vi32_broadcast(from + sizeof(float));
    }
}
