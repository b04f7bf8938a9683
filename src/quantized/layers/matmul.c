#include "quantized/layers/matmul.h"

#include <stdlib.h>

#include "core/context.h"

enum { BYTES_PER_TASK = 16 << 10 };

/* ---- The run ---- */

typedef struct matmul_job {
    bv_qgemm_job qgemm;
    const bevel_context *context;
    const bv_qmatmul_plan *plan;
    const uint8_t *b;
    char *packed;
    uint32_t *column_sums; /* of each matrix of b */
} matmul_job;

static void pack_strip(const matmul_job *job, int64_t matrix, int64_t first, char *strip) {
    const bv_qmatmul_plan *plan = job->plan;
    const bv_int8_layout *layout = &plan->layout;
    const bv_microkernel *kernel = plan->qgemm.microkernel;
    const int64_t depth = layout->depth,
                  columns = bv_min(kernel->tile_columns, layout->columns - first);
    const uint8_t *b = job->b + matrix * depth * layout->columns;
    if (plan->b_transposed)
        bv_gemm_pack_strip(job->context, kernel, columns, depth, b + first * depth, strip);
    else
        bv_gemm_interleave_strip(kernel, columns, depth, b + first, layout->columns,
                                 (uint8_t *)strip);
    if (plan->b_flip)
        plan->qgemm.codes->flip_codes((uint8_t *)strip, layout->strip_bytes, plan->b_flip,
                                      (uint8_t *)strip);

    uint32_t *sums = job->column_sums + matrix * bv_padded_columns(layout->columns) + first;
    kernel->multiply(&(bv_gemm_strip){.rows = 1,
                                      .columns = columns,
                                      .depth = bv_round_up(depth, kernel->k_step),
                                      .a = plan->ones,
                                      .b = strip,
                                      .c = sums});
    const uint32_t *zero_points = plan->qgemm.epilogue.columns.zero_points;
    for (int64_t n = 0; n < columns && zero_points; n++)
        sums[n] -= zero_points[first + n] * (uint32_t)depth;
}

static void pack_strips(int64_t begin, int64_t end, void *argument) {
    const matmul_job *job = argument;
    const bv_int8_layout *layout = &job->plan->layout;
    const int64_t strips = bv_int8_strips(layout);
    for (int64_t i = begin; i < end; i++)
        pack_strip(job, i / strips, i % strips * layout->gemm->kernel.tile_columns,
                   job->packed + i * layout->strip_bytes);
}

static void load_rows(const void *argument, const bv_gemm_block *block, char *a, int64_t a_stride) {
    const matmul_job *job = argument;
    const bv_gemm *gemm = &job->plan->qgemm.gemm.gemm;
    const int64_t matrix = job->plan->a_of_product ? job->plan->a_of_product[block->product] : 0;
    bv_qgemm_load_rows(&job->qgemm, block, job->qgemm.x + matrix * gemm->rows * gemm->depth, a,
                       a_stride);
    /* B's padding is no longer zeros once its strips are flipped. */
    const int64_t size = gemm->kernel->a_size;
    const int64_t padding = bv_round_up(gemm->depth, gemm->kernel->k_step) - gemm->depth;
    for (int64_t r = 0; r < block->rows && padding > 0; r++)
        memset(a + r * a_stride + gemm->depth * size, 0, padding * size);
}

static void finish_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                         const bv_gemm_strip *strip) {
    const matmul_job *job = argument;
    const bv_gemm *gemm = &job->plan->qgemm.gemm.gemm;
    const int64_t matrix =
        gemm->b.matrix_of_product ? gemm->b.matrix_of_product[block->product] : 0;
    bv_qgemm_epilogue epilogue = job->qgemm.epilogue;
    epilogue.columns.sums = job->column_sums + matrix * bv_padded_columns(gemm->columns);
    bv_qgemm_finish(job->qgemm.plan, &epilogue, block, block->product * gemm->rows + block->row,
                    column, strip);
}

void bv_run_qmatmul(bevel_context *context, const bv_qmatmul_plan *plan, const void *a,
                    const void *b, void *out, void *scratch) {
    if (plan->b_matrices == 0) /* the output is empty */
        return;
    matmul_job job = {.qgemm = bv_qgemm_job_of(&plan->qgemm, a, plan->a_count, NULL, out),
                      .context = context,
                      .plan = plan,
                      .b = b,
                      .packed = bv_slot_at(scratch, plan->packed),
                      .column_sums = bv_slot_at(scratch, plan->column_sums)};
    bv_zero(context, job.column_sums, plan->column_sums.bytes);
    if (plan->layout.depth > 0)
        bv_parallel_ranges(context, plan->b_matrices * bv_int8_strips(&plan->layout),
                           bv_ceil_div(BYTES_PER_TASK, plan->layout.strip_bytes), pack_strips,
                           &job);
    bv_run_gemm(context, &plan->qgemm.gemm, (bv_gemm_operands){.packed_b = job.packed, .job = &job},
                bv_slot_at(scratch, plan->gemm_scratch));
}

/* ---- The plan ---- */

typedef struct matmul_sizes {
    int64_t rows, columns, depth;
    int batch_ndim;
    bevel_shape out;
} matmul_sizes;

/* The size that a tensor brings to dimension `d` of the batch. */
static int64_t batch_size(const matmul_sizes *sizes, const bv_view *view, int d) {
    const int own = d - sizes->batch_ndim + view->ndim - 2;
    return own < 0 ? 1 : view->shape[own];
}

static bevel_status infer_sizes(bevel_context *context, const bv_view *a, const bv_view *b,
                                matmul_sizes *sizes) {
    if (a->ndim == 0 || b->ndim == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is a scalar, expected a vector or matrices",
                       a->ndim == 0 ? "a" : "b");
    sizes->rows = a->ndim > 1 ? a->shape[a->ndim - 2] : 1;
    sizes->columns = b->ndim > 1 ? b->shape[b->ndim - 1] : 1;
    sizes->depth = a->shape[a->ndim - 1];
    const int64_t b_depth = b->shape[bv_max(b->ndim - 2, 0)];
    if (b_depth != sizes->depth)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a has %" PRId64 " columns, but b has %" PRId64 " rows", sizes->depth,
                       b_depth);

    sizes->out.ndim = sizes->batch_ndim = (int)bv_max(bv_max(a->ndim, b->ndim) - 2, 0);
    for (int d = 0; d < sizes->batch_ndim; d++) {
        const int64_t of_a = batch_size(sizes, a, d), of_b = batch_size(sizes, b, d);
        if (of_a != of_b && of_a != 1 && of_b != 1)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "a and b have sizes %" PRId64 " and %" PRId64
                           " in dimension %d, which do not broadcast",
                           of_a, of_b, d - sizes->batch_ndim - 2);
        sizes->out.sizes[d] = of_a == 1 ? of_b : of_a;
    }
    if (a->ndim > 1)
        sizes->out.sizes[sizes->out.ndim++] = sizes->rows;
    if (b->ndim > 1)
        sizes->out.sizes[sizes->out.ndim++] = sizes->columns;
    return BEVEL_OK;
}

static int64_t matrix_count(const matmul_sizes *sizes, const bv_view *view) {
    int64_t count = 1;
    for (int d = 0; d < sizes->batch_ndim; d++)
        count *= batch_size(sizes, view, d);
    return count;
}

/* Which of a tensor's matrices each product takes. */
static bevel_status list_matrices(bevel_context *context, const matmul_sizes *sizes,
                                  const bv_view *view, int64_t products, const int64_t **list) {
    int64_t *matrices, listed = 1, step = 1;
    BV_TRY(bv_scratch_take(context, products, sizeof(int64_t), &matrices));
    matrices[0] = 0;
    for (int d = sizes->batch_ndim - 1; d >= 0; d--) {
        const int64_t size = batch_size(sizes, view, d);
        for (int64_t i = listed; i < listed * sizes->out.sizes[d]; i++)
            matrices[i] = matrices[i - listed] + (size > 1 ? step : 0);
        listed *= sizes->out.sizes[d];
        step *= size;
    }
    *list = matrices;
    return BEVEL_OK;
}

static int64_t farthest_code(int32_t zero_point) { return bv_max(zero_point, 255 - zero_point); }

static bevel_status check_b_qparams(bevel_context *context, const bv_view *b, int64_t depth,
                                    bv_qparams of_a, const bv_channel_qparams *qparams) {
    if (qparams->axis != BV_NO_AXIS && (b->ndim == 1 || qparams->axis != b->ndim - 1))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "b is quantized along axis %d, expected per tensor or along its columns",
                       qparams->axis);
    for (int64_t n = 0; n < qparams->channels.count; n++) {
        const int64_t most =
            INT32_MAX / (farthest_code(of_a.zero_point) * farthest_code(qparams->zero_points[n]));
        if (depth > most)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                           "a sum of %" PRId64
                           " products could overflow int32: these zero points allow %" PRId64,
                           depth, most);
    }
    return BEVEL_OK;
}

static bevel_status make_column_terms(bevel_context *context, const bv_channel_qparams *qparams,
                                      int64_t columns, bv_column_terms *terms) {
    const int64_t padded = bv_padded_columns(columns);
    uint32_t *zero_points;
    float *scales;
    BV_TRY(bv_scratch_take_zeroed(context, padded, sizeof(uint32_t), &zero_points));
    BV_TRY(bv_scratch_take_zeroed(context, 2 * padded, sizeof(float), &scales));
    *terms = (bv_column_terms){.scales = scales, .bias = scales + padded};
    for (int64_t n = 0; n < columns; n++) {
        const int64_t channel = qparams->axis == BV_NO_AXIS ? 0 : n;
        scales[n] = qparams->scales[channel];
        zero_points[n] = (uint32_t)(qparams->zero_points[channel] - 128);
        terms->largest_scale = fmaxf(terms->largest_scale, scales[n]);
        if (zero_points[n] != 0)
            terms->zero_points = zero_points;
    }
    return BEVEL_OK;
}

static bevel_status make_ones(bevel_context *context, bv_qmatmul_plan *plan) {
    const bv_microkernel *kernel = &plan->layout.gemm->kernel;
    char *ones;
    BV_TRY(bv_scratch_take_zeroed(context, bv_round_up(plan->layout.depth, kernel->k_step),
                                  kernel->a_size, &ones));
    for (int64_t k = 0; k < plan->layout.depth; k++)
        ones[k * kernel->a_size] = 1;
    plan->ones = ones;
    return BEVEL_OK;
}

bevel_status bv_plan_qmatmul(bevel_context *context, const bv_view *a, const bv_view *b,
                             const bv_channel_qparams *b_qparams, const bv_qgemm_options *options,
                             bv_qmatmul_plan *plan) {
    matmul_sizes sizes;
    BV_TRY(infer_sizes(context, a, b, &sizes));
    BV_TRY(check_b_qparams(context, b, sizes.depth, options->x.qparams, b_qparams));
    const int k = b->ndim - 2, n = b->ndim - 1;
    *plan = (bv_qmatmul_plan){
        .layout = bv_int8_plain_layout(context, 1, sizes.columns, sizes.depth),
        .a_count = a->count,
        .b_transposed = k < 0 || b->shape[n] == 1 || llabs(b->strides[k]) < llabs(b->strides[n]),
        .b_flip = bv_flip_of(b->type) ^ 0x80};
    int64_t products = 1;
    for (int d = 0; d < sizes.batch_ndim; d++)
        products = bv_product(products, sizes.out.sizes[d]);
    if (products == 0 || sizes.rows == 0 || sizes.columns == 0)
        return BEVEL_OK;

    bv_column_terms columns;
    BV_TRY(make_column_terms(context, b_qparams, sizes.columns, &columns));
    bv_plan_qgemm(context->tiers, &plan->layout, columns, options, &plan->qgemm);
    BV_TRY(make_ones(context, plan));
    plan->b_matrices = matrix_count(&sizes, b);
    bv_gemm gemm = bv_qgemm_as_gemm(&plan->qgemm, &plan->layout, products * sizes.rows);
    gemm.a.source = load_rows;
    gemm.c.epilogue = finish_strip;
    if (plan->b_matrices > 1) {
        gemm.products = products;
        gemm.rows = sizes.rows;
        BV_TRY(list_matrices(context, &sizes, a, products, &plan->a_of_product));
        BV_TRY(list_matrices(context, &sizes, b, products, &gemm.b.matrix_of_product));
    }
    bv_plan_gemm(context, &gemm, &plan->qgemm.gemm);
    plan->packed = bv_reserve(&plan->scratch, plan->b_matrices * bv_int8_strips(&plan->layout),
                              plan->layout.strip_bytes);
    plan->column_sums = bv_reserve(&plan->scratch, plan->b_matrices,
                                   bv_padded_columns(sizes.columns) * (int64_t)sizeof(uint32_t));
    plan->gemm_scratch = bv_reserve(&plan->scratch, plan->qgemm.gemm.scratch, 1);
    return BEVEL_OK;
}

/* ---- The public calls ---- */

static bevel_status view_inputs(bevel_context *context, const bevel_tensor *a, bv_view *a_view,
                                const bevel_tensor *b, bv_view *b_view, matmul_sizes *sizes) {
    BV_TRY(bv_view_of(context, a, "a", BV_BYTES, a_view));
    BV_TRY(bv_view_of(context, b, "b", BV_BYTES, b_view));
    return infer_sizes(context, a_view, b_view, sizes);
}

static bevel_status read_b(bevel_context *context, const bv_qmatmul_plan *plan, const bv_view *b,
                           void *pointer) {
    bv_view ordered = *b;
    const int k = b->ndim - 2, n = b->ndim - 1;
    if (k >= 0 && plan->b_transposed) {
        ordered.shape[k] = b->shape[n], ordered.strides[k] = b->strides[n];
        ordered.shape[n] = b->shape[k], ordered.strides[n] = b->strides[k];
    }
    return bv_read(context, &ordered, b->type, pointer);
}

bevel_status bevel_matmul_output_shape(bevel_context *context, const bevel_tensor *a,
                                       const bevel_tensor *b, bevel_shape *shape) {
    bv_view a_view, b_view;
    matmul_sizes sizes;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(view_inputs(context, a, &a_view, b, &b_view, &sizes));
    *shape = sizes.out;
    return BEVEL_OK;
}

bevel_status bevel_quantized_matmul(bevel_context *context, const bevel_tensor *a,
                                    const bevel_quantization *a_quantization, const bevel_tensor *b,
                                    const bevel_quantization *b_quantization,
                                    const bevel_linear_options *given,
                                    const bevel_quantization *out_quantization,
                                    const bevel_tensor *out) {
    bv_view a_view, b_view, out_view;
    matmul_sizes sizes;
    bevel_linear_options options = bevel_linear_defaults();
    bv_qgemm_options qgemm;
    bv_channel_qparams b_qparams;
    BV_CALL(context);
    BV_TRY(view_inputs(context, a, &a_view, b, &b_view, &sizes));
    BV_TRY(bv_view_of(context, out, "out", bv_static_outputs(out_quantization), &out_view));
    BV_TRY(bv_expect_shape(context, &out_view, sizes.out.ndim, sizes.out.sizes, "[..., M, N]"));
    BV_TRY(bv_read_options(context, given, "options", &options));
    BV_TRY(bv_read_qgemm_options(context, &a_view, a_quantization, "a_quantization", options.relu,
                                 &out_view, out_quantization, &qgemm));
    BV_TRY(bv_read_channel_qparams(context, b_quantization, "b_quantization", &b_view, &b_qparams));

    bv_qmatmul_plan plan;
    void *a_codes, *b_codes, *output, *scratch;
    BV_TRY(bv_plan_qmatmul(context, &a_view, &b_view, &b_qparams, &qgemm, &plan));
    BV_TRY(bv_read(context, &a_view, a_view.type, &a_codes));
    BV_TRY(read_b(context, &plan, &b_view, &b_codes));
    BV_TRY(bv_write(context, &out_view, qgemm.out.type, &output));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_qmatmul(context, &plan, a_codes, b_codes, output, scratch);
    return bv_call_end(context);
}
