/* 3x3 layers of stride 1, as kernels/rounded_winograd.h describes. The layer's matrix has a group
 * for each point, and the centre's has the terms of the epilogue. */
#include "core/context.h"
#include "dispatch/rounded_winograd_kernels.h"
#include "quantized/layers/conv.h"

enum { POINTS = BV_ROUNDED_POINTS, TILES_PER_RUN = 16, FEWEST_BLOCK_TILES = 24 };

bevel_status bv_pack_rounded_winograd(bevel_context *context, const bv_qweights *given,
                                      bv_int8_use use, bevel_conv *conv) {
    const int64_t channels = conv->in_channels, columns = given->columns;
    bv_qweights w = {BV_I8, POINTS * columns, channels};
    int8_t *codes;
    float *bias;
    BV_TRY(bv_scratch_take(context, w.columns, channels, &codes));
    BV_TRY(bv_scratch_take(context, w.columns, sizeof(float), &bias));
    BV_TRY(bv_scratch_take(context, w.columns, sizeof(float), &w.qparams.scales));
    BV_TRY(bv_scratch_take(context, w.columns, sizeof(int32_t), &w.qparams.zero_points));
    for (int64_t i = 0; i < w.columns; i++) {
        const int64_t point = i / columns, n = i % columns;
        memcpy(codes + i * channels, given->codes + (n * POINTS + point) * channels, channels);
        bias[i] = given->bias[n];
        w.qparams.scales[i] = given->qparams.scales[n];
        w.qparams.zero_points[i] = 128;
    }
    w.codes = codes;
    w.bias = bias;
    BV_TRY(bv_linear_make(context, &w, POINTS, use, conv->allocator, &conv->matrix));
    conv->points_kernel = conv->matrix->weights.gemm->kernel;
    conv->points_kernel.c_size *= POINTS;
    conv->points_kernel.block_depth = 0;
    conv->points_kernel.fewest_block_rows = FEWEST_BLOCK_TILES;
    return BEVEL_OK;
}

static int64_t point_stride(const bv_qconv_plan *plan) {
    return bv_round_up(plan->conv->in_channels, BV_CACHE_LINE);
}

static void transform_tiles(const void *argument, const bv_gemm_block *block, char *a,
                            int64_t a_stride) {
    const bv_qconv_job *job = argument;
    const bv_qconv_plan *plan = job->plan;
    const bv_qgemm_plan *qgemm = &plan->qgemm;
    const bool widens = qgemm->microkernel->a_size == 2;
    for (int64_t r = 0; r < block->rows;) {
        const bv_tile_run run = bv_tile_run_at(plan, block->row + r, block->rows - r);
        for (int64_t tile = 0; tile < run.tiles; tile++, r++) {
            const uint8_t *pixels[POINTS];
            uint8_t *points = widens ? block->workspace : a + r * a_stride;
            bv_point_at_pixels(job, run, tile, pixels);
            plan->rounded_winograd->transform_input(pixels, plan->conv->in_channels, qgemm->x_flip,
                                                    qgemm->a_flip, points, point_stride(plan));
            if (widens)
                qgemm->kernels->gather(&(bv_gather_runs){points, points + block->depth, 0, 1,
                                                         block->depth, .widen = true,
                                                         .to = a + r * a_stride});
        }
    }
}

/* Leaves C as [points][rows][tile_columns]. */
static void multiply_points(const bv_qconv_plan *plan, const bv_gemm_strip *strip) {
    const bv_int8_layout *weights = &plan->conv->matrix->weights;
    const bv_microkernel *kernel = plan->qgemm.microkernel;
    const int64_t point_bytes = plan->qgemm.gemm.strips * weights->strip_bytes;
    bv_gemm_strip part = *strip;
    part.depth = bv_round_up(weights->depth, kernel->k_step);
    part.c_stride = kernel->tile_columns * (int64_t)sizeof(uint32_t);
    for (int point = 0; point < POINTS; point++) {
        part.next_b = point + 1 < POINTS ? part.b + point_bytes : strip->b + weights->strip_bytes;
        kernel->multiply(&part);
        part.a += point_stride(plan) * kernel->a_size;
        part.b = part.next_b;
        part.c = (char *)part.c + part.rows * part.c_stride;
    }
}

/* What a tile's outputs get from the 128 in each point but the centre. */
static void find_offsets(const bv_qconv_plan *plan, int64_t column, int64_t width,
                         uint32_t *restrict offsets) {
    static const int signs[2][4] = {{1, 1, 1, 0}, {0, 1, -1, -1}};
    const bevel_linear *matrix = plan->conv->matrix;
    memset(offsets, 0, 4 * width * sizeof *offsets);
    for (int output = 0; output < 4; output++, offsets += width)
        for (int point = 0; point < POINTS; point++) {
            const uint32_t *sums = matrix->columns.sums + point * matrix->weights.columns + column;
            const uint32_t factor = signs[output / 2][point / 4] * signs[output % 2][point % 4] *
                                    (point == BV_CENTRE_POINT ? 0 : 128 - plan->qgemm.a_flip);
            for (int64_t n = 0; n < width && factor; n++)
                offsets[n] += factor * sums[n];
        }
}

static void finish_tiles(const void *argument, const bv_gemm_block *block, int64_t column,
                         const bv_gemm_strip *strip) {
    const bv_qconv_job *job = argument;
    const bv_qconv_plan *plan = job->plan;
    const int64_t width = plan->qgemm.microkernel->tile_columns;
    uint32_t *offsets = block->workspace, *sums = offsets + 4 * width;
    find_offsets(plan, column, width, offsets);
    multiply_points(plan, strip);
    for (int64_t r = 0; r < block->rows;) {
        const bv_tile_run run =
            bv_tile_run_at(plan, block->row + r, bv_min(block->rows - r, TILES_PER_RUN));
        plan->rounded_winograd->transform_output(&(bv_point_sums){(uint32_t *)strip->c + r * width,
                                                                  block->rows * width, run.tiles,
                                                                  width, strip->columns, offsets},
                                                 sums);
        bv_finish_tiles(job, run, plan->qgemm.a_flip,
                        (bv_raw_sums){sums, width, .column = column, strip->columns});
        r += run.tiles;
    }
}

static void run_rounded_winograd(bevel_context *context, const bv_qconv_job *job, void *scratch) {
    const bevel_conv *conv = job->plan->conv;
    bv_run_gemm(context, &job->plan->qgemm.gemm,
                (bv_gemm_operands){.packed_b = conv->matrix->packed, .job = job}, scratch);
}

int64_t bv_plan_rounded_winograd(const bevel_context *context, bv_qconv_plan *plan) {
    const bevel_linear *matrix = plan->conv->matrix;
    const bv_microkernel *kernel = &plan->conv->points_kernel;
    const int64_t depth = POINTS * point_stride(plan);
    bv_plan_tiles(plan, 2);
    plan->rounded_winograd = bv_rounded_winograd_kernels_for(matrix->tiers);
    plan->algorithm = run_rounded_winograd;
    const bv_gemm gemm = {.kernel = kernel,
                          .products = 1,
                          .rows = plan->batch * plan->tiles[0] * plan->tiles[1],
                          .columns = matrix->weights.columns,
                          .depth = depth,
                          .a = {.source = transform_tiles, .computes = true},
                          .b.strip_bytes = matrix->weights.strip_bytes,
                          .c.epilogue = finish_tiles,
                          .workspace_bytes =
                              bv_max(depth, (1 + TILES_PER_RUN) * 4 * (int64_t)sizeof(uint32_t) *
                                                kernel->tile_columns)};
    bv_plan_gemm(context, &gemm, &plan->qgemm.gemm);
    return plan->qgemm.gemm.scratch;
}
