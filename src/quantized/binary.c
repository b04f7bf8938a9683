/* The kernel takes two flat runs, so a broadcast operand is materialized a tile at a time in L1,
 * which costs little beside the arithmetic. */
#include "quantized/binary.h"

#include <float.h>
#include <math.h>

#include "dispatch/binary_kernels.h"

enum { TILE = 8 << 10, ELEMENTS_PER_WORKER = 20 << 10 };

bv_binary_formula bv_binary_formula_of(bool multiplies, bv_qparams a, bv_qparams b,
                                       bv_qparams out) {
    const float inverse = 1 / out.scale;
    /* The factor is finite, so that a product of 0 stays 0. */
    return (bv_binary_formula){a, b, out, multiplies,
                               multiplies ? fminf(a.scale * b.scale * inverse, FLT_MAX) : inverse};
}

static void plan_operand(const bv_view *view, const bv_view *out, bv_binary_operand *operand) {
    operand->ndim = 0;
    operand->repeats_first = false;
    bool last_repeats = false;
    for (int d = out->ndim - 1; d >= 0; d--) {
        if (out->shape[d] == 1)
            continue;
        const bool repeats = view->shape[d] == 1;
        if (operand->ndim == 0)
            operand->repeats_first = repeats;
        if (operand->ndim == 0 || repeats != last_repeats)
            operand->sizes[operand->ndim++] = 1;
        operand->sizes[operand->ndim - 1] *= out->shape[d];
        last_repeats = repeats;
    }
}

void bv_plan_binary(bevel_context *context, const bv_binary_formula *formula, const bv_view *a,
                    const bv_view *b, const bv_view *out, bv_binary_plan *plan) {
    BV_ASSERT(a->ndim == out->ndim && b->ndim == out->ndim);
    plan->kernels = bv_binary_kernels_for(context->tiers);
    plan->formula = *formula;
    plan_operand(a, out, &plan->a);
    plan_operand(b, out, &plan->b);
    plan->schedule =
        bv_even_schedule(context, out->count, ELEMENTS_PER_WORKER, TILE, BV_CACHE_LINE);
}

static int64_t offset_of(const bv_binary_operand *from, int64_t index) {
    int64_t offset = 0, stride = 1;
    for (int d = 0; index > 0; index /= from->sizes[d++])
        if (d % 2 == from->repeats_first) {
            offset += index % from->sizes[d] * stride;
            stride *= from->sizes[d];
        }
    return offset;
}

/* The codes that go with [begin, end) of the output. */
static const uint8_t *fetch(const bv_binary_kernels *kernels, const bv_binary_operand *from,
                            const uint8_t *codes, int64_t begin, int64_t end, uint8_t *tile) {
    if (from->ndim <= 1 && !from->repeats_first)
        return codes + begin;
    const int64_t width = from->sizes[0], height = from->ndim > 1 ? from->sizes[1] : 1;
    for (int64_t at = begin; at < end;) {
        const int64_t columns = bv_min(width - at % width, end - at);
        const int64_t rows =
            columns < width ? 1 : bv_min((end - at) / width, height - at / width % height);
        kernels->repeat(codes + offset_of(from, at), from->repeats_first, rows, columns,
                        tile + (at - begin));
        at += rows * columns;
    }
    return tile;
}

typedef struct binary_job {
    const bv_binary_plan *plan;
    const uint8_t *a, *b;
    uint8_t *out;
} binary_job;

static void combine_tile(void *argument, int64_t begin, int64_t end, int worker) {
    const binary_job *job = argument;
    const bv_binary_plan *plan = job->plan;
    _Alignas(BV_CACHE_LINE) uint8_t tiles[2][TILE + BV_PADDING];
    BV_ASSERT(end - begin <= TILE);
    const uint8_t *a = fetch(plan->kernels, &plan->a, job->a, begin, end, tiles[0]);
    const uint8_t *b = fetch(plan->kernels, &plan->b, job->b, begin, end, tiles[1]);
    plan->kernels->combine(&plan->formula, a, b, end - begin, job->out + begin);
}

void bv_run_binary(bevel_context *context, const bv_binary_plan *plan, const uint8_t *a,
                   const uint8_t *b, uint8_t *out) {
    bv_parallel_blocks(context, plan->schedule, combine_tile, &(binary_job){plan, a, b, out});
}

/* Also undoes the caller's own broadcasting, so that the operand is staged at its true size. */
static void order_operand(bv_view *view, int ndim, const bv_axis_order *order) {
    bv_align_dimensions(view, ndim);
    bv_reorder(view, order);
    for (int d = 0; d < ndim; d++)
        if (view->strides[d] == 0 && view->shape[d] > 1)
            view->count /= view->shape[d], view->shape[d] = 1;
}

static bevel_status combine(bevel_context *context, bool multiplies, const bevel_tensor *a,
                            const bevel_quantization *a_quantization, const bevel_tensor *b,
                            const bevel_quantization *b_quantization,
                            const bevel_output_options *options,
                            const bevel_quantization *out_quantization, const bevel_tensor *out) {
    bv_qview first, second, to;
    bevel_shape shape;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, a, "a"));
    BV_TRY(bv_qview_of(context, a, a_quantization, "a", &first));
    BV_TRY(bv_qview_of(context, b, b_quantization, "b", &second));
    BV_TRY(bv_broadcast_shape(context, &first.view, &second.view, &shape));
    BV_TRY(bv_qview_of_out(context, out, out_quantization, options, shape.ndim, shape.sizes, &to));
    if (to.view.count == 0)
        return bv_call_end(context);
    const bv_binary_formula formula =
        bv_binary_formula_of(multiplies, first.qparams, second.qparams, to.qparams);
    if (bv_on_gpu(context))
        return bv_gpu_binary(context, &formula, &first.view, &second.view, &to.view);

    const bv_axis_order order = bv_memory_order(&to.view);
    bv_reorder(&to.view, &order);
    order_operand(&first.view, shape.ndim, &order);
    order_operand(&second.view, shape.ndim, &order);
    bv_binary_plan plan;
    uint8_t *a_codes, *b_codes, *out_codes;
    bv_plan_binary(context, &formula, &first.view, &second.view, &to.view, &plan);
    BV_TRY(bv_read(context, &first.view, first.view.type, &a_codes));
    BV_TRY(bv_read(context, &second.view, second.view.type, &b_codes));
    BV_TRY(bv_write(context, &to.view, to.view.type, &out_codes));
    bv_run_binary(context, &plan, a_codes, b_codes, out_codes);
    return bv_call_end(context);
}

bevel_status bevel_quantized_add(bevel_context *context, const bevel_tensor *a,
                                 const bevel_quantization *a_quantization, const bevel_tensor *b,
                                 const bevel_quantization *b_quantization,
                                 const bevel_output_options *options,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    return combine(context, false, a, a_quantization, b, b_quantization, options, out_quantization,
                   out);
}

bevel_status bevel_quantized_mul(bevel_context *context, const bevel_tensor *a,
                                 const bevel_quantization *a_quantization, const bevel_tensor *b,
                                 const bevel_quantization *b_quantization,
                                 const bevel_output_options *options,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    return combine(context, true, a, a_quantization, b, b_quantization, options, out_quantization,
                   out);
}

bevel_status bevel_broadcast_shape(bevel_context *context, const bevel_tensor *a,
                                   const bevel_tensor *b, bevel_shape *shape) {
    bv_view first, second;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, a, "a"));
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(bv_view_of(context, a, "a", BV_ANY, &first));
    BV_TRY(bv_view_of(context, b, "b", BV_ANY, &second));
    BV_TRY(bv_broadcast_shape(context, &first, &second, shape));
    return bv_call_end(context);
}
