/* Packed and fake quantization on the vector layer. */
#include "quantized/operators/codes.h"

typedef struct grid_points {
    vf32 scale, inverse, zero_point, code;
    vi32 inside;
} grid_points;

BV_INLINE grid_points first_parameters(const bv_grid_run *run) {
    return (grid_points){.scale = vf32_splat(run->scales[0]),
                         .inverse = vf32_splat(1 / run->scales[0]),
                         .zero_point = vf32_splat(run->zero_points[0])};
}

/* Parameters that are per element are padded. */
BV_INLINE void move_to(const bv_grid_run *run, int64_t at, grid_points *p) {
    if (run->per_element) {
        p->scale = vf32_load(run->scales + at);
        p->inverse = 1 / p->scale;
        p->zero_point = vf32_load(run->zero_points + at);
    }
}

BV_INLINE void find_nearest(const bv_grid_run *run, int64_t at, vf32 x, grid_points *p) {
    move_to(run, at, p);
    const vf32 steps = run->divides ? x / p->scale : x * p->inverse;
    const vf32 code = run->shifts_first ? vf32_nearest(steps + p->zero_point)
                                        : vf32_nearest(steps) + p->zero_point;
    p->code = vf32_min(vf32_max(code, vf32_splat(run->lowest)), vf32_splat(run->highest));
    p->inside = p->code == code;
}

BV_INLINE vf32 value_of(const grid_points *p) { return (p->code - p->zero_point) * p->scale; }

static void encode(const bv_grid_run *given, const float *x, int64_t count, uint8_t *codes) {
    const bv_grid_run run = *given;
    grid_points p = first_parameters(&run);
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

static void decode(const bv_grid_run *given, const uint8_t *codes, int64_t count, float *x) {
    const bv_grid_run run = *given;
    grid_points p = first_parameters(&run);
    for (int64_t at = 0; at < count; at += V_LANES) {
        move_to(&run, at, &p);
        p.code = vf32_from_i32((vi32_load_u8(codes + at) ^ run.sign_bit) - run.sign_bit);
        vf32_store_part(x + at, value_of(&p), count - at);
    }
}

/* In these two, `pairs` is padded. */
static void join(const uint8_t *pairs, int64_t count, int bits, uint8_t *joined) {
    for (int64_t at = 0; at < count; at += V_BYTES) {
        vu16 low = (vu16)vu8_load(pairs + 2 * at), high = (vu16)vu8_load(pairs + 2 * at + V_BYTES);
        low = (low | low >> (8 - bits)) & 0xff;
        high = (high | high >> (8 - bits)) & 0xff;
        vu8_store_part(joined + at, vu8_unspread_16(vu8_narrow((vi16)low, (vi16)high)), count - at);
    }
}

static void split(const uint8_t *joined, int64_t count, int bits, uint8_t *pairs) {
    const uint8_t mask = (uint8_t)((1 << bits) - 1);
    for (int64_t at = 0; at < count; at += V_BYTES) {
        const vu8 bytes = vu8_spread_16(vu8_load_part(joined + at, count - at));
        vu8 halves[2];
        vu8_interleave(bytes & mask, (vu8)((vu16)bytes >> bits) & mask, halves);
        vu8_store(pairs + 2 * at, halves[0]);
        vu8_store(pairs + 2 * at + V_BYTES, halves[1]);
    }
}

static void snap(const bv_grid_run *given, const float *x, int64_t count, float *out,
                 uint8_t *mask) {
    const bv_grid_run run = *given;
    grid_points p = first_parameters(&run);
    for (int64_t first = 0; first < count; first += V_BYTES) {
        vi32 inside[4] = {0};
        BV_UNROLL
        for (int v = 0; v < 4; v++) {
            const int64_t at = first + v * V_LANES;
            if (at >= count)
                break;
            find_nearest(&run, at, vf32_load_part(x + at, count - at), &p);
            vf32_store_part(out + at, value_of(&p), count - at);
            inside[v] = -p.inside;
        }
        if (mask)
            vu8_store_part(mask + first, vu8_pack(inside), count - first);
    }
}

enum { SUM_VECTORS = BV_GRADIENT_SUMS / V_LANES };

/* The lanes past the end have a gradient of 0, and add nothing. */
static void gradients(const bv_grid_run *given, const float *x, const float *grad_out,
                      int64_t count, float *grad_x, bv_gradient_sums *sums) {
    const bv_grid_run run = *given;
    grid_points p = first_parameters(&run);
    vf32 of_scale[SUM_VECTORS] = {0}, clamped[SUM_VECTORS] = {0};
    for (int64_t first = 0; first < count; first += BV_GRADIENT_SUMS) {
        BV_UNROLL
        for (int v = 0; v < SUM_VECTORS; v++) {
            const int64_t at = first + v * V_LANES;
            if (at >= count)
                break;
            const vf32 values = vf32_load_part(x + at, count - at);
            const vf32 grad = vf32_load_part(grad_out + at, count - at);
            find_nearest(&run, at, values, &p);
            vf32_store_part(grad_x + at, (vf32)((vi32)grad & p.inside), count - at);
            if (!sums)
                continue;
            of_scale[v] +=
                grad * (vf32)vi32_select(p.inside, (vi32)((value_of(&p) - values) * p.inverse),
                                         (vi32)(p.code - p.zero_point));
            clamped[v] += (vf32)((vi32)grad & ~p.inside);
        }
    }
    if (sums) {
        memcpy(sums->scale, of_scale, sizeof of_scale);
        memcpy(sums->clamped, clamped, sizeof clamped);
    }
}

const bv_grid_kernels BV_TIERED(bv_grid_kernels) = {encode, decode, join, split, snap, gradients};
