#include "quantized/kernels/packed.h"

#include "quantized/kernels/float_qparams_simd.h"

static void encode(const bv_float_qparams_run *given, const float *x, int64_t count,
                   uint8_t *codes) {
    const bv_float_qparams_run run = *given;
    quantized_lanes p = first_qparams(&run);
    for (int64_t first = 0; first < count; first += V_BYTES) {
        vi32 lanes[4] = {0};
        BV_UNROLL
        for (int v = 0; v < 4; v++) {
            const int64_t at = first + v * V_LANES;
            if (at >= count)
                break;
            find_nearest(&run, at, vf32_load_part(x + at, count - at), &p);
            lanes[v] = vf32_round(p.code) & run.code_mask;
        }
        vu8_store(codes + first, vu8_pack(lanes));
    }
}

static void decode(const bv_float_qparams_run *given, const uint8_t *codes, int64_t count,
                   float *x) {
    const bv_float_qparams_run run = *given;
    quantized_lanes p = first_qparams(&run);
    for (int64_t at = 0; at < count; at += V_LANES) {
        load_qparams(&run, at, &p);
        p.code = vf32_from_i32((vi32_load_u8(codes + at) ^ run.sign_bit) - run.sign_bit);
        vf32_store_part(x + at, lane_values(&p), count - at);
    }
}

static void join(const uint8_t *pairs, int64_t count, int bits, uint8_t *joined) {
    BV_ASSERT(bits == 2 || bits == 4);
    for (int64_t at = 0; at < count; at += V_BYTES) {
        vu16 low = (vu16)vu8_load(pairs + 2 * at), high = (vu16)vu8_load(pairs + 2 * at + V_BYTES);
        low = (low | low >> (8 - bits)) & 0xff;
        high = (high | high >> (8 - bits)) & 0xff;
        vu8_store_part(joined + at, vu8_unspread_16(vu8_narrow((vi16)low, (vi16)high)), count - at);
    }
}

static void split(const uint8_t *joined, int64_t count, int bits, uint8_t *pairs) {
    BV_ASSERT(bits == 2 || bits == 4);
    const uint8_t mask = (uint8_t)((1 << bits) - 1);
    for (int64_t at = 0; at < count; at += V_BYTES) {
        const vu8 bytes = vu8_spread_16(vu8_load_part(joined + at, count - at));
        vu8 halves[2];
        vu8_interleave(bytes & mask, (vu8)((vu16)bytes >> bits) & mask, halves);
        vu8_store(pairs + 2 * at, halves[0]);
        vu8_store(pairs + 2 * at + V_BYTES, halves[1]);
    }
}

const bv_packed_kernels BV_TIERED(bv_packed_kernels) = {encode, decode, join, split};
