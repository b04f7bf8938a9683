/* Linear layers whose weights have the form of quantized/rotation.h. */
#include "quantized/layers/linear_job.h"

/* ---- Running ---- */

/* Rotating, choosing a scale and rounding are one dependency chain, so short rows go several at a
 * time. */
enum { MOST_ROWS = 8, MOST_FLOATS = 2 << 10 };

static int64_t rows_at_a_time(int64_t room) { return bv_clamp(MOST_FLOATS / room, 1, MOST_ROWS); }

/* Rounding moves each of a set's 16 steps by up to a half, and so its norm by up to 2. */
static float scale_for(bv_rotated_extent extent, bool is_precise) {
    const float by_peak = extent.peak * (1.F / 127);
    const float by_norm = extent.norm * (1 / (BV_MOST_ACTIVATION_NORM - 2.F));
    const float scale = !is_precise && by_norm > by_peak ? by_norm : by_peak;
    return !(scale < INFINITY) ? NAN : scale > 0x1p-120F ? scale : 0x1p-120F;
}

static void rotate_rows(const void *argument, const bv_gemm_block *block, char *a,
                        int64_t a_stride) {
    const bv_qlinear_job *job = argument;
    const bv_qgemm_plan *plan = job->qgemm.plan;
    const bevel_linear *linear = job->plan->layer.linear;
    const bv_rotate_kernels *kernels = linear->rotate;
    const int64_t stride = job->plan->layer.x_stride, room = bv_rotated_room(block->depth);
    const int64_t most = rows_at_a_time(room);
    const bool widens = plan->microkernel->a_size == 2;
    float *z = block->workspace;
    uint8_t *narrow = (uint8_t *)(z + most * room);
    for (int64_t first = 0; first < block->rows; first += most) {
        const int64_t rows = bv_min(most, block->rows - first);
        const float *x = (const float *)job->qgemm.x + (block->row + first) * stride;
        bv_rotated_row *terms = (bv_rotated_row *)block->row_terms + first;
        for (int64_t r = 0; r < rows; r++) {
            const bv_rotated_extent e =
                kernels->rotate(&linear->rotation, x + r * stride, z + r * room);
            terms[r] = (bv_rotated_row){scale_for(e, linear->rotation.is_precise), e.offset};
        }
        for (int64_t r = 0; r < rows; r++) {
            char *to = a + (first + r) * a_stride;
            kernels->round(z + r * room, block->depth, 1 / terms[r].scale, plan->a_flip,
                           widens ? narrow : (uint8_t *)to);
            if (widens)
                plan->kernels->gather(&(bv_gather_runs){narrow, narrow + room, .rows = 1,
                                                        .bytes = block->depth, .widen = true,
                                                        .to = to});
        }
    }
}

static void finish_rotated(const void *argument, const bv_gemm_block *block, int64_t column,
                           const bv_gemm_strip *strip) {
    const bv_qlinear_job *job = argument;
    const bv_int8_layout *weights = &job->plan->layer.linear->weights;
    if (job->plan->fused && strip->columns == weights->gemm->kernel.tile_columns) {
        job->plan->fused->multiply_rotated(strip, &job->floats, block->row, column,
                                           block->row_terms);
        return;
    }
    const bv_row_terms shared = {.zero_point =
                                     weights->is_bounded || weights->gemm->signed_a ? 0 : 128};
    bv_raw_sums raw = bv_sums_of_strip(block, column, strip);
    raw.row_terms = &shared;
    weights->gemm->kernel.multiply(strip);
    job->plan->epilogue->finish_rotated(&job->floats, &raw, block->row_terms);
}

void bv_rotate_gemm(const bevel_linear *linear, bv_gemm *gemm) {
    const int64_t room = bv_rotated_room(linear->in_features);
    gemm->a.source = rotate_rows;
    gemm->a.row_term_bytes = sizeof(bv_rotated_row);
    gemm->c.epilogue = finish_rotated;
    gemm->workspace_bytes = (rows_at_a_time(room) * (int64_t)sizeof(float) + 1) * room;
}

/* ---- Making ---- */

bevel_status bv_rotated_linear_make(bevel_context *context, const bv_view *codes,
                                    const bv_view *scales, const bv_view *terms,
                                    const bv_view *bias, bv_int8_use use, bevel_allocator allocator,
                                    bevel_linear **linear) {
    bv_qweights weights = {.type = BV_I8};
    int32_t *zero_points;
    BV_TRY(bv_check_rotated(context, codes, scales, terms, &weights.features));
    weights.columns = codes->shape[0];
    weights.depth = codes->shape[1];
    BV_TRY(bv_read(context, codes, BV_I8, &weights.codes));
    BV_TRY(bv_read(context, scales, BV_F32, &weights.qparams.scales));
    BV_TRY(bv_read(context, terms, BV_F32, &weights.rotation));
    if (bias)
        BV_TRY(bv_read(context, bias, BV_F32, &weights.bias));
    BV_TRY(bv_scratch_take(context, weights.columns, sizeof *zero_points, &zero_points));
    for (int64_t n = 0; n < weights.columns; n++)
        zero_points[n] = 128;
    weights.qparams.zero_points = zero_points;
    const bool is_bounded = bv_are_weights_bounded(weights.codes, codes->count);
    BV_TRY(bv_linear_make(context, &weights, 1, is_bounded ? BV_FOR_BOUNDED_ROWS : use, allocator,
                          linear));
    (*linear)->rotation.is_precise = !is_bounded && bv_are_codes_precise(codes, 1);
    return BEVEL_OK;
}

bevel_status bevel_linear_create_rotated(bevel_context *context, const bevel_rotated *weight,
                                         const bevel_tensor *bias, bevel_linear **linear) {
    if (linear)
        *linear = NULL;
    bv_view views[3], bias_view;
    BV_CALL(context);
    BV_TRY(bv_require(context, linear, "linear"));
    BV_TRY(bv_view_rotated(context, weight, views));
    if (bias) {
        BV_TRY(bv_view_of(context, bias, "bias", BV_FLOATS, &bias_view));
        BV_TRY(bv_expect_shape(context, &bias_view, 1, views[0].shape, "[out_features]"));
    }
    return bv_rotated_linear_make(context, &views[0], &views[1], &views[2],
                                  bias ? &bias_view : NULL, BV_FOR_FEW_ROWS, context->allocator,
                                  linear);
}
