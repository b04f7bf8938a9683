/* One vector of 8-bit codes and the four of 32-bit lanes that hold its values. Those are in the
 * order that two rounds of zips give: see bytes.h. */
#ifndef BEVEL_SIMD_CODES_H
#define BEVEL_SIMD_CODES_H

#include "simd/bytes.h"

/* Two rounds of zips make four vectors of one vector's bytes. This is where they put lane `i` of 4
 * * V_LANES, in pieces of four lanes. */
BV_INLINE int zipped_lane(int i) { return i / 4 % 4 * V_LANES + i / 16 * 4; }

/* From the order of the bytes to that of the zips, and back. */
BV_INLINE void zip_lanes(void *four_vectors) {
#ifdef __AVX512F__ /* by way of memory, each vector would wait for its four pieces to be stored */
    __m512i v[4], pairs[4];
    memcpy(v, four_vectors, sizeof v);
    BV_UNROLL
    for (int i = 0; i < 2; i++) {
        pairs[i] = _mm512_shuffle_i32x4(v[2 * i], v[2 * i + 1], 0x44);
        pairs[2 + i] = _mm512_shuffle_i32x4(v[2 * i], v[2 * i + 1], 0xee);
    }
    BV_UNROLL
    for (int i = 0; i < 2; i++) {
        v[2 * i] = _mm512_shuffle_i32x4(pairs[2 * i], pairs[2 * i + 1], 0x88);
        v[2 * i + 1] = _mm512_shuffle_i32x4(pairs[2 * i], pairs[2 * i + 1], 0xdd);
    }
    memcpy(four_vectors, v, sizeof v);
#else
    char given[4 * V_BYTES];
    memcpy(given, four_vectors, sizeof given);
    BV_UNROLL
    for (int i = 0; i < V_BYTES; i += 4)
        memcpy((uint32_t *)four_vectors + zipped_lane(i), given + 4 * i, 16);
#endif
}

BV_INLINE void vu32_store_unzipped(uint32_t *to, const vu32 v[4]) {
    vu32 copy[4] = {v[0], v[1], v[2], v[3]}; /* or the caller's would live in memory */
    if (V_QUADS == 4) {                      /* then zipping is a transposition */
        zip_lanes(copy);
        memcpy(to, copy, sizeof copy);
        return;
    }
    BV_UNROLL
    for (int i = 0; i < V_BYTES; i += 4)
        memcpy(to + i, (const uint32_t *)copy + zipped_lane(i), 16);
}

/* whole + zero_point, saturated to [0, 255]. */
BV_INLINE vu8 vu8_saturate(const vi32 whole[4], int16_t zero_point) {
    const vi16 shift = zero_point + (vi16){0};
    return vu8_narrow(vi16_add(vi16_narrow(whole[0], whole[1]), shift),
                      vi16_add(vi16_narrow(whole[2], whole[3]), shift));
}

/* Likewise for round(steps). NaN gives 0. Steps may be as low as they like, but must be below
 * 2^31. */
BV_INLINE vu8 vu8_round_pack(const vf32 steps[4], int16_t zero_point) {
    vi32 whole[4];
    BV_UNROLL
    for (int i = 0; i < 4; i++)
#ifdef __x86_64__ /* where what does not fit rounds to the lowest int32 */
        whole[i] = vf32_round(steps[i]);
#else
        whole[i] = vf32_round_any(steps[i]);
#endif
    return vu8_saturate(whole, zero_point);
}

#endif
