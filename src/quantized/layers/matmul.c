/* The product of two quantized tensors. Each call packs `b`, in the layout that suits any codes. */
#include <stdlib.h>

#include "core/context.h"
#include "quantized/layers/layer.h"
#include "quantized/parameters.h"

enum { BYTES_PER_TASK = 16 << 10 };

typedef struct operands {
    bv_view a, b;
    int64_t rows, columns, depth;
    int batch_ndim;
    bevel_shape out;
} operands;

/* The size that a tensor brings to dimension `d` of the batch. */
static int64_t batch_size(const operands *o, const bv_view *view, int d) {
    const int own = d - o->batch_ndim + view->ndim - 2;
    return own < 0 ? 1 : view->shape[own];
}

static bevel_status view_operands(bevel_context *context, const bevel_tensor *a_tensor,
                                  const bevel_tensor *b_tensor, operands *o) {
    const bv_view *a = &o->a, *b = &o->b;
    BV_TRY(bv_view_of(context, a_tensor, "a", BV_BYTES, &o->a));
    BV_TRY(bv_view_of(context, b_tensor, "b", BV_BYTES, &o->b));
    if (a->ndim == 0 || b->ndim == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is a scalar, expected a vector or matrices",
                       a->ndim == 0 ? "a" : "b");
    o->rows = a->ndim > 1 ? a->shape[a->ndim - 2] : 1;
    o->columns = b->ndim > 1 ? b->shape[b->ndim - 1] : 1;
    o->depth = a->shape[a->ndim - 1];
    const int64_t b_depth = b->shape[bv_max(b->ndim - 2, 0)];
    if (b_depth != o->depth)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a has %" PRId64 " columns, but b has %" PRId64 " rows", o->depth, b_depth);

    o->out.ndim = o->batch_ndim = (int)bv_max(bv_max(a->ndim, b->ndim) - 2, 0);
    for (int d = 0; d < o->batch_ndim; d++) {
        const int64_t of_a = batch_size(o, a, d), of_b = batch_size(o, b, d);
        if (of_a != of_b && of_a != 1 && of_b != 1)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "a and b have sizes %" PRId64 " and %" PRId64
                           " in dimension %d, which do not broadcast",
                           of_a, of_b, d - o->batch_ndim - 2);
        o->out.sizes[d] = of_a == 1 ? of_b : of_a;
    }
    if (a->ndim > 1)
        o->out.sizes[o->out.ndim++] = o->rows;
    if (b->ndim > 1)
        o->out.sizes[o->out.ndim++] = o->columns;
    return BEVEL_OK;
}

static int64_t matrix_count(const operands *o, const bv_view *view) {
    int64_t count = 1;
    for (int d = 0; d < o->batch_ndim; d++)
        count *= batch_size(o, view, d);
    return count;
}

/* Which of a tensor's matrices each product takes. */
static bevel_status list_matrices(bevel_context *context, const operands *o, const bv_view *view,
                                  int64_t products, const int64_t **list) {
    int64_t *matrices, listed = 1, step = 1;
    BV_TRY(bv_scratch_take(context, products, sizeof(int64_t), &matrices));
    matrices[0] = 0;
    for (int d = o->batch_ndim - 1; d >= 0; d--) {
        const int64_t size = batch_size(o, view, d);
        for (int64_t i = listed; i < listed * o->out.sizes[d]; i++)
            matrices[i] = matrices[i - listed] + (size > 1 ? step : 0);
        listed *= o->out.sizes[d];
        step *= size;
    }
    *list = matrices;
    return BEVEL_OK;
}

typedef struct matmul_job {
    const bevel_context *context;
    bv_layer_job layer;
    const uint8_t *b;
    bool b_transposed; /* its matrices are [N][K] in memory, as attention's keys are */
    uint8_t b_flip;    /* to int8 */
    char *packed;
    char *ones;            /* a row of A, whose products are the sums of the columns */
    uint32_t *column_sums; /* of each matrix of b */
    const int64_t *a_of_product, *b_of_product; /* NULL where all the rows of a meet one b */
    int64_t rows;
} matmul_job;

static int64_t farthest_code(int32_t zero_point) { return bv_max(zero_point, 255 - zero_point); }

static bevel_status read_b_parameters(bevel_context *context, const operands *o,
                                      const bevel_quantization *quantization, bv_choice of_a,
                                      bv_parameters *parameters) {
    BV_TRY(bv_read_parameters(context, quantization, "b_quantization", &o->b, parameters));
    if (parameters->axis != BV_NO_AXIS && (o->b.ndim == 1 || parameters->axis != o->b.ndim - 1))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "b is quantized along axis %d, expected per tensor or along its columns",
                       parameters->axis);
    for (int64_t n = 0; n < parameters->channels.count; n++) {
        const int64_t most = INT32_MAX / (farthest_code(of_a.zero_point) *
                                          farthest_code(parameters->zero_points[n]));
        if (o->depth > most)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                           "a sum of %" PRId64
                           " products could overflow int32: these zero points allow %" PRId64,
                           o->depth, most);
    }
    return BEVEL_OK;
}

static bevel_status make_column_terms(bevel_context *context, const bv_parameters *parameters,
                                      int64_t columns, bv_column_terms *terms) {
    const int64_t padded = bv_padded_columns(columns);
    uint32_t *zero_points;
    float *scales;
    BV_TRY(bv_scratch_take_zeroed(context, padded, sizeof(uint32_t), &zero_points));
    BV_TRY(bv_scratch_take_zeroed(context, 2 * padded, sizeof(float), &scales));
    *terms = (bv_column_terms){.scales = scales, .bias = scales + padded};
    for (int64_t n = 0; n < columns; n++) {
        const int64_t channel = parameters->axis == BV_NO_AXIS ? 0 : n;
        scales[n] = parameters->scales[channel];
        zero_points[n] = (uint32_t)(parameters->zero_points[channel] - 128);
        terms->largest_scale = fmaxf(terms->largest_scale, scales[n]);
        if (zero_points[n] != 0)
            terms->zero_points = zero_points;
    }
    return BEVEL_OK;
}

static bevel_status read_b(bevel_context *context, const bv_view *b, matmul_job *job) {
    bv_view ordered = *b;
    const int k = b->ndim - 2, n = b->ndim - 1;
    job->b_transposed =
        b->ndim == 1 || b->shape[n] == 1 || llabs(b->strides[k]) < llabs(b->strides[n]);
    if (b->ndim > 1 && job->b_transposed) {
        ordered.shape[k] = b->shape[n], ordered.strides[k] = b->strides[n];
        ordered.shape[n] = b->shape[k], ordered.strides[n] = b->strides[k];
    }
    job->b_flip = bv_flip_of(b->type) ^ 0x80;
    return bv_read(context, &ordered, b->type, &job->b);
}

static void pack_strip(const matmul_job *job, int64_t matrix, int64_t first, char *strip) {
    const bv_int8_layout *layout = job->layer.weights;
    const bv_gemm_kernel *kernel = &layout->gemm->kernel;
    const int64_t depth = layout->depth,
                  columns = bv_min(kernel->tile_columns, layout->columns - first);
    const uint8_t *b = job->b + matrix * depth * layout->columns;
    if (job->b_transposed)
        bv_gemm_pack_strip(job->context, kernel, columns, depth, b + first * depth, strip);
    else
        bv_gemm_interleave_strip(kernel, columns, depth, b + first, layout->columns,
                                 (uint8_t *)strip);
    /* This flips the strip's padding too, but that meets zeros in A. */
    if (job->b_flip)
        job->layer.codes->flip_codes((uint8_t *)strip, layout->strip_bytes, job->b_flip,
                                     (uint8_t *)strip);

    uint32_t *sums = job->column_sums + matrix * bv_padded_columns(layout->columns) + first;
    kernel->multiply(&(bv_gemm_strip){.rows = 1,
                                      .columns = columns,
                                      .depth = bv_round_up(depth, kernel->k_step),
                                      .a = job->ones,
                                      .b = strip,
                                      .c = sums});
    const uint32_t *zero_points = job->layer.stage.columns.zero_points;
    for (int64_t n = 0; n < columns && zero_points; n++)
        sums[n] -= zero_points[first + n] * (uint32_t)depth;
}

static void pack_strips(int64_t begin, int64_t end, void *argument) {
    const matmul_job *job = argument;
    const bv_int8_layout *layout = job->layer.weights;
    const int64_t strips = bv_int8_strips(layout);
    for (int64_t i = begin; i < end; i++)
        pack_strip(job, i / strips, i % strips * layout->gemm->kernel.tile_columns,
                   job->packed + i * layout->strip_bytes);
}

static bevel_status pack_b(bevel_context *context, matmul_job *job, int64_t matrices) {
    const bv_int8_layout *layout = job->layer.weights;
    const int64_t strips = matrices * bv_int8_strips(layout);
    BV_TRY(bv_scratch_take(context, strips, layout->strip_bytes, &job->packed));
    BV_TRY(bv_scratch_take_zeroed(context, matrices,
                                  bv_padded_columns(layout->columns) * (int64_t)sizeof(uint32_t),
                                  &job->column_sums));
    const bv_gemm_kernel *kernel = &layout->gemm->kernel;
    BV_TRY(bv_scratch_take_zeroed(context, bv_round_up(layout->depth, kernel->k_step),
                                  kernel->a_size, &job->ones));
    for (int64_t k = 0; k < layout->depth; k++)
        job->ones[k * kernel->a_size] = 1;
    if (layout->depth > 0)
        bv_parallel_ranges(context, strips, bv_ceil_div(BYTES_PER_TASK, layout->strip_bytes),
                           pack_strips, job);
    return BEVEL_OK;
}

static void load_rows(const void *argument, const bv_gemm_block *block, char *a, int64_t a_stride) {
    const matmul_job *job = argument;
    const int64_t matrix = job->a_of_product ? job->a_of_product[block->group] : 0;
    bv_layer_load_rows(&job->layer, block, job->layer.x + matrix * job->rows * block->depth, a,
                       a_stride);
}

static void finish_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                         const bv_gemm_strip *strip) {
    const matmul_job *job = argument;
    const int64_t matrix = job->b_of_product ? job->b_of_product[block->group] : 0;
    bv_output_stage stage = job->layer.stage;
    stage.columns.sums = job->column_sums + matrix * bv_padded_columns(job->layer.weights->columns);
    bv_layer_finish(&job->layer, &stage, block, block->group * job->rows + block->row, column,
                    strip);
}

static bevel_status multiply(bevel_context *context, const operands *o, int64_t outputs,
                             matmul_job *job) {
    const int64_t matrices = matrix_count(o, &o->b);
    job->rows = matrices == 1 ? outputs / o->columns : o->rows;
    const int64_t products = outputs / o->columns / job->rows;
    if (matrices > 1) {
        BV_TRY(list_matrices(context, o, &o->a, products, &job->a_of_product));
        BV_TRY(list_matrices(context, o, &o->b, products, &job->b_of_product));
    }
    BV_TRY(pack_b(context, job, matrices));
    bv_gemm gemm = bv_layer_gemm(&job->layer, job->packed, job->rows, false);
    gemm.groups = products;
    gemm.unpadded_a = false; /* see pack_strip */
    gemm.b_of_group = job->b_of_product;
    gemm.source = load_rows;
    gemm.multiplying_sink = finish_strip;
    gemm.job = job;
    return bv_gemm_run(context, &gemm);
}

bevel_status bevel_matmul_output_shape(bevel_context *context, const bevel_tensor *a,
                                       const bevel_tensor *b, bevel_shape *shape) {
    operands o;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(view_operands(context, a, b, &o));
    *shape = o.out;
    return BEVEL_OK;
}

bevel_status bevel_quantized_matmul(bevel_context *context, const bevel_tensor *a,
                                    const bevel_quantization *a_quantization, const bevel_tensor *b,
                                    const bevel_quantization *b_quantization,
                                    const bevel_linear_options *given,
                                    const bevel_quantization *out_quantization,
                                    const bevel_tensor *out) {
    operands o;
    bv_view out_view;
    bv_parameters of_b;
    bevel_linear_options options = bevel_linear_defaults();
    BV_CALL(context);
    BV_TRY(view_operands(context, a, b, &o));
    BV_TRY(bv_view_of(context, out, "out", bv_static_outputs(out_quantization), &out_view));
    BV_TRY(bv_expect_shape(context, &out_view, o.out.ndim, o.out.sizes, "[..., M, N]"));
    BV_TRY(bv_read_options(context, given, "options", &options));

    const bv_int8_layout layout = bv_int8_plain_layout(context, 1, o.columns, o.depth);
    matmul_job job = {.context = context,
                      .layer = bv_layer_job_for(context->tiers, &layout, (bv_column_terms){0})};
    if (options.relu)
        job.layer.stage.low = 0;
    BV_TRY(bv_read_per_tensor(context, a_quantization, "a_quantization", &o.a, &job.layer.choice));
    BV_TRY(read_b_parameters(context, &o, b_quantization, job.layer.choice, &of_b));
    BV_TRY(bv_layer_read(context, &job.layer, &o.a));
    BV_TRY(read_b(context, &o.b, &job));
    BV_TRY(make_column_terms(context, &of_b, out_view.count > 0 ? o.columns : 0,
                             &job.layer.stage.columns));
    BV_TRY(bv_layer_write(context, &job.layer, &out_view, out_quantization));
    if (out_view.count > 0)
        BV_TRY(multiply(context, &o, out_view.count, &job));
    return bv_call_end(context);
}
