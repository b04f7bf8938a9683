/* Codes of 2, 4 or 8 bits. A tile goes through one code per byte, and pairs of those are joined
 * until the bytes are full. */
#include "quantized/operators/grid.h"

enum { TILE = 8 << 10 };

typedef struct packed_job {
    bv_grid grid;
    int bits;
    float *floats;
    uint8_t *bytes;
} packed_job;

static int64_t bytes_for(int64_t count, int bits) { return bv_ceil_div(count, 8 / bits); }

static void pack_tile(int64_t begin, int64_t end, void *argument) {
    const packed_job *job = argument;
    const bv_grid_kernels *kernels = job->grid.kernels;
    uint8_t codes[TILE + 2 * BV_PADDING], nibbles[TILE / 2 + 2 * BV_PADDING];
    bv_grid_run run;
    for (int64_t at = begin, count; at < end; at += count) {
        count = bv_run_at(&job->grid, at, end, &run);
        kernels->encode(&run, job->floats + at, count, codes + (at - begin));
    }
    memset(codes + (end - begin), 0, 3); /* the rest of the last byte */
    const int64_t bytes = bytes_for(end - begin, job->bits);
    uint8_t *out = job->bytes + bytes_for(begin, job->bits);
    if (job->bits == 2)
        kernels->join(codes, 2 * bytes, 2, nibbles);
    if (job->bits < 8)
        kernels->join(job->bits == 2 ? nibbles : codes, bytes, 4, out);
    else
        memcpy(out, codes, bytes);
}

static void unpack_tile(int64_t begin, int64_t end, void *argument) {
    const packed_job *job = argument;
    const bv_grid_kernels *kernels = job->grid.kernels;
    uint8_t codes[TILE + 2 * BV_PADDING], nibbles[TILE / 2 + 2 * BV_PADDING];
    const int64_t bytes = bytes_for(end - begin, job->bits);
    const uint8_t *x = job->bytes + bytes_for(begin, job->bits);
    if (job->bits < 8)
        kernels->split(x, bytes, 4, job->bits == 2 ? nibbles : codes);
    else
        memcpy(codes, x, bytes);
    if (job->bits == 2)
        kernels->split(nibbles, 2 * bytes, 2, codes);
    bv_grid_run run;
    for (int64_t at = begin, count; at < end; at += count) {
        count = bv_run_at(&job->grid, at, end, &run);
        kernels->decode(&run, codes + (at - begin), count, job->floats + at);
    }
}

static bevel_status set_width(bevel_context *context, int32_t bits, bv_grid_run *run) {
    if (bits != 2 && bits != 4 && bits != 8)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "bits is %d, expected 2, 4 or 8", bits);
    run->code_mask = (uint8_t)((1 << bits) - 1);
    run->sign_bit = (uint8_t)(run->lowest < 0 ? 1 << (bits - 1) : 0);
    if (run->lowest < (float)-run->sign_bit ||
        run->highest > (float)(run->code_mask - run->sign_bit))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "codes from %.0f to %.0f do not fit %d bits",
                       (double)run->lowest, (double)run->highest, bits);
    return BEVEL_OK;
}

static bevel_status convert(bevel_context *context, const bevel_tensor *x, const bevel_grid *grid,
                            int32_t bits, const bevel_tensor *out, bool packs) {
    bv_view from, to;
    packed_job job = {.bits = bits};
    BV_TRY(bv_view_of(context, x, "x", packs ? BV_FLOATS : BV_U8, &from));
    BV_TRY(bv_view_of(context, out, "out", packs ? BV_U8 : BV_FLOATS, &to));
    const bv_view *floats = packs ? &from : &to;
    BV_TRY(bv_read_grid(context, grid, floats, &job.grid));
    BV_TRY(set_width(context, bits, &job.grid.first));
    BV_TRY(bv_expect_shape(context, packs ? &to : &from, 1,
                           &(int64_t){bytes_for(floats->count, bits)},
                           "the bytes that hold the codes"));
    if (floats->count == 0)
        return bv_call_end(context);
    BV_TRY(bv_plan_runs(context, bv_channels_of(floats, job.grid.axis), &job.grid));
    if (packs) {
        BV_TRY(bv_read(context, &from, BV_F32, &job.floats));
        BV_TRY(bv_write(context, &to, BV_U8, &job.bytes));
    } else {
        BV_TRY(bv_read(context, &from, BV_U8, &job.bytes));
        BV_TRY(bv_write(context, &to, BV_F32, &job.floats));
    }
    bv_parallel_ranges(context, floats->count, TILE, packs ? pack_tile : unpack_tile, &job);
    return bv_call_end(context);
}

bevel_status bevel_quantize_packed(bevel_context *context, const bevel_tensor *x,
                                   const bevel_grid *grid, int32_t bits, const bevel_tensor *out) {
    BV_CALL(context);
    return convert(context, x, grid, bits, out, true);
}

bevel_status bevel_dequantize_packed(bevel_context *context, const bevel_tensor *x,
                                     const bevel_grid *grid, int32_t bits,
                                     const bevel_tensor *out) {
    BV_CALL(context);
    return convert(context, x, grid, bits, out, false);
}
