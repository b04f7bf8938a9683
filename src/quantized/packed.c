/* A tile goes through one code per byte, and pairs of those are joined until the bytes are full. */
#include "quantized/packed.h"

#include "dispatch/packed_kernels.h"

enum { TILE = 8 << 10 };

bevel_status bv_plan_packed(bevel_context *context, bv_split_shape shape,
                            bv_float_qparams_run qparams, int32_t bits, bv_packed_plan *plan) {
    if (bits != 2 && bits != 4 && bits != 8)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "bits is %d, expected 2, 4 or 8", bits);
    qparams.code_mask = (uint8_t)((1 << bits) - 1);
    qparams.sign_bit = (uint8_t)(qparams.lowest < 0 ? 1 << (bits - 1) : 0);
    if (qparams.lowest < (float)-qparams.sign_bit ||
        qparams.highest > (float)(qparams.code_mask - qparams.sign_bit))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "codes from %.0f to %.0f do not fit %d bits",
                       (double)qparams.lowest, (double)qparams.highest, bits);
    *plan = (bv_packed_plan){bv_packed_kernels_for(context->tiers), qparams, .bits = bits};
    return bv_plan_float_runs(context, shape, &plan->qparams, &plan->runs);
}

typedef struct packed_job {
    const bv_packed_plan *plan;
    const void *x;
    void *out;
} packed_job;

static int64_t bytes_for(int64_t count, int bits) { return bv_ceil_div(count, 8 / bits); }

static void pack_tile(int64_t begin, int64_t end, void *argument) {
    const packed_job *job = argument;
    const bv_packed_plan *plan = job->plan;
    uint8_t codes[TILE + 2 * BV_PADDING], nibbles[TILE / 2 + 2 * BV_PADDING];
    for (bv_channel_run run = bv_first_run(&plan->runs, begin, end); run.count > 0;
         run = bv_next_run(&plan->runs, run, end)) {
        const bv_float_qparams_run qparams = bv_float_qparams_from(plan->qparams, run.index);
        plan->kernels->encode(&qparams, (const float *)job->x + run.at, run.count,
                              codes + (run.at - begin));
    }
    memset(codes + (end - begin), 0, 3); /* the rest of the last byte */
    const int64_t bytes = bytes_for(end - begin, plan->bits);
    uint8_t *out = (uint8_t *)job->out + bytes_for(begin, plan->bits);
    if (plan->bits == 2)
        plan->kernels->join(codes, 2 * bytes, 2, nibbles);
    if (plan->bits < 8)
        plan->kernels->join(plan->bits == 2 ? nibbles : codes, bytes, 4, out);
    else
        memcpy(out, codes, bytes);
}

static void unpack_tile(int64_t begin, int64_t end, void *argument) {
    const packed_job *job = argument;
    const bv_packed_plan *plan = job->plan;
    uint8_t codes[TILE + 2 * BV_PADDING], nibbles[TILE / 2 + 2 * BV_PADDING];
    const int64_t bytes = bytes_for(end - begin, plan->bits);
    const uint8_t *x = (const uint8_t *)job->x + bytes_for(begin, plan->bits);
    if (plan->bits < 8)
        plan->kernels->split(x, bytes, 4, plan->bits == 2 ? nibbles : codes);
    else
        memcpy(codes, x, bytes);
    if (plan->bits == 2)
        plan->kernels->split(nibbles, 2 * bytes, 2, codes);
    for (bv_channel_run run = bv_first_run(&plan->runs, begin, end); run.count > 0;
         run = bv_next_run(&plan->runs, run, end)) {
        const bv_float_qparams_run qparams = bv_float_qparams_from(plan->qparams, run.index);
        plan->kernels->decode(&qparams, codes + (run.at - begin), run.count,
                              (float *)job->out + run.at);
    }
}

void bv_run_quantize_packed(bevel_context *context, const bv_packed_plan *plan, const float *x,
                            uint8_t *out) {
    bv_parallel_ranges(context, plan->runs.elements, TILE, pack_tile, &(packed_job){plan, x, out});
}

void bv_run_dequantize_packed(bevel_context *context, const bv_packed_plan *plan, const uint8_t *x,
                              float *out) {
    bv_parallel_ranges(context, plan->runs.elements, TILE, unpack_tile,
                       &(packed_job){plan, x, out});
}

static bevel_status convert(bevel_context *context, const bevel_tensor *x, const bevel_grid *grid,
                            int32_t bits, const bevel_tensor *out, bool packs) {
    bv_view from, to;
    bv_float_qparams_run qparams;
    int axis;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", packs ? BV_FLOATS : BV_U8, &from));
    BV_TRY(bv_view_of(context, out, "out", packs ? BV_U8 : BV_FLOATS, &to));
    const bv_view *floats = packs ? &from : &to;
    BV_TRY(bv_read_float_qparams(context, grid, floats, &qparams, &axis));

    bv_packed_plan plan;
    void *input, *output;
    BV_TRY(bv_plan_packed(context, bv_split_at(floats, axis), qparams, bits, &plan));
    BV_TRY(bv_expect_shape(context, packs ? &to : &from, 1,
                           &(int64_t){bytes_for(floats->count, bits)},
                           "the bytes that hold the codes"));
    BV_TRY(bv_read(context, &from, packs ? BV_F32 : BV_U8, &input));
    BV_TRY(bv_write(context, &to, packs ? BV_U8 : BV_F32, &output));
    if (packs)
        bv_run_quantize_packed(context, &plan, input, output);
    else
        bv_run_dequantize_packed(context, &plan, input, output);
    return bv_call_end(context);
}

bevel_status bevel_quantize_packed(bevel_context *context, const bevel_tensor *x,
                                   const bevel_grid *grid, int32_t bits, const bevel_tensor *out) {
    return convert(context, x, grid, bits, out, true);
}

bevel_status bevel_dequantize_packed(bevel_context *context, const bevel_tensor *x,
                                     const bevel_grid *grid, int32_t bits,
                                     const bevel_tensor *out) {
    return convert(context, x, grid, bits, out, false);
}
