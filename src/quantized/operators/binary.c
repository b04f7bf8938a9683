/* Add and mul. The kernel takes two flat runs, so a broadcast operand is written out a tile at a
 * time, which costs little beside the arithmetic. */
#include <float.h>
#include <math.h>

#include "dispatch/arithmetic_kernels.h"
#include "quantized/gpu.h"
#include "quantized/operators/transpose.h"

enum { TILE = 8 << 10, ELEMENTS_PER_WORKER = 20 << 10 };

/* Dense codes, and the output's dimensions from the fastest, joined so that the operand repeats
 * along every other one. */
typedef struct operand {
    const uint8_t *codes;
    int ndim;
    bool repeats_first;
    int64_t sizes[BEVEL_MAX_DIMS];
} operand;

typedef struct binary_job {
    const bv_arithmetic_kernels *kernels;
    bv_binary binary;
    operand a, b;
    uint8_t *out;
} binary_job;

static int64_t offset_of(const operand *from, int64_t index) {
    int64_t offset = 0, stride = 1;
    for (int d = 0; index > 0; index /= from->sizes[d++])
        if (d % 2 == from->repeats_first) {
            offset += index % from->sizes[d] * stride;
            stride *= from->sizes[d];
        }
    return offset;
}

/* The codes that go with [begin, end) of the output. */
static const uint8_t *fetch(const binary_job *job, const operand *from, int64_t begin, int64_t end,
                            uint8_t *tile) {
    if (from->ndim <= 1 && !from->repeats_first)
        return from->codes + begin;
    const int64_t width = from->sizes[0], height = from->ndim > 1 ? from->sizes[1] : 1;
    for (int64_t at = begin; at < end;) {
        const int64_t columns = bv_min(width - at % width, end - at);
        const int64_t rows =
            columns < width ? 1 : bv_min((end - at) / width, height - at / width % height);
        job->kernels->repeat(from->codes + offset_of(from, at), from->repeats_first, rows, columns,
                             tile + (at - begin));
        at += rows * columns;
    }
    return tile;
}

static void combine_range(int64_t begin, int64_t end, void *argument) {
    const binary_job *job = argument;
    _Alignas(BV_CACHE_LINE) uint8_t tiles[2][TILE + BV_PADDING];
    job->kernels->combine(&job->binary, fetch(job, &job->a, begin, end, tiles[0]),
                          fetch(job, &job->b, begin, end, tiles[1]), end - begin, job->out + begin);
}

/* `out` is in `order` already. */
static bevel_status read_operand(bevel_context *context, bv_view *view, const bv_view *out,
                                 const bv_order *order, operand *to) {
    bv_align_dimensions(view, out->ndim);
    bv_reorder(view, order);

    to->ndim = 0;
    to->repeats_first = false;
    bool last_repeats = false;
    for (int d = out->ndim - 1; d >= 0; d--) {
        if (out->shape[d] == 1)
            continue;
        if (view->strides[d] == 0) /* the caller has broadcast it */
            view->count /= view->shape[d], view->shape[d] = 1;
        const bool repeats = view->shape[d] == 1;
        if (to->ndim == 0)
            to->repeats_first = repeats;
        if (to->ndim == 0 || repeats != last_repeats)
            to->sizes[to->ndim++] = 1;
        to->sizes[to->ndim - 1] *= out->shape[d];
        last_repeats = repeats;
    }
    return bv_read_codes(context, view, &to->codes);
}

static bevel_status broadcast(bevel_context *context, const bv_view *a, const bv_view *b,
                              bevel_shape *shape) {
    shape->ndim = (int32_t)bv_max(a->ndim, b->ndim);
    for (int back = 1; back <= shape->ndim; back++) {
        const int64_t of_a = back <= a->ndim ? a->shape[a->ndim - back] : 1;
        const int64_t of_b = back <= b->ndim ? b->shape[b->ndim - back] : 1;
        if (of_a != of_b && of_a != 1 && of_b != 1)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "a and b do not broadcast: their sizes in dimension -%d are %" PRId64
                           " and %" PRId64,
                           back, of_a, of_b);
        shape->sizes[shape->ndim - back] = of_a == 1 ? of_b : of_a;
    }
    return BEVEL_OK;
}

bevel_status bevel_broadcast_shape(bevel_context *context, const bevel_tensor *a,
                                   const bevel_tensor *b, bevel_shape *shape) {
    bv_view first, second;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, a, "a"));
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(bv_view_of(context, a, "a", BV_ANY, &first));
    BV_TRY(bv_view_of(context, b, "b", BV_ANY, &second));
    BV_TRY(broadcast(context, &first, &second, shape));
    return bv_call_end(context);
}

static bevel_status combine(bevel_context *context, bool multiplies, const bevel_tensor *a,
                            const bevel_quantization *a_quantization, const bevel_tensor *b,
                            const bevel_quantization *b_quantization,
                            const bevel_output_options *options,
                            const bevel_quantization *out_quantization, const bevel_tensor *out) {
    bv_codes first, second, to;
    bevel_shape shape;
    BV_TRY(bv_call_on(context, a, "a"));
    BV_TRY(bv_codes_of(context, a, a_quantization, "a", &first));
    BV_TRY(bv_codes_of(context, b, b_quantization, "b", &second));
    BV_TRY(broadcast(context, &first.view, &second.view, &shape));
    BV_TRY(bv_output_of(context, out, out_quantization, options, shape.ndim, shape.sizes, &to));
    if (to.view.count == 0)
        return bv_call_end(context);

    binary_job job = {
        .kernels = bv_arithmetic_kernels_for(context->tiers),
        .binary = {first.coding, second.coding, to.coding, multiplies, 1 / to.coding.scale}};
    if (multiplies) /* finite, so that a product of 0 stays 0 */
        job.binary.factor =
            fminf(first.coding.scale * second.coding.scale * job.binary.factor, FLT_MAX);
    if (bv_on_gpu(context))
        return bv_gpu_combine(context, &job.binary, &first.view, &second.view, &to.view);
    const bv_order order = bv_memory_order(&to.view);
    bv_reorder(&to.view, &order);
    BV_TRY(read_operand(context, &first.view, &to.view, &order, &job.a));
    BV_TRY(read_operand(context, &second.view, &to.view, &order, &job.b));
    BV_TRY(bv_write(context, &to.view, to.view.type, &job.out));
    bv_share_out(context, to.view.count, ELEMENTS_PER_WORKER, TILE, BV_CACHE_LINE, combine_range,
                 &job);
    return bv_call_end(context);
}

bevel_status bevel_quantized_add(bevel_context *context, const bevel_tensor *a,
                                 const bevel_quantization *a_quantization, const bevel_tensor *b,
                                 const bevel_quantization *b_quantization,
                                 const bevel_output_options *options,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    BV_CALL(context);
    return combine(context, false, a, a_quantization, b, b_quantization, options, out_quantization,
                   out);
}

bevel_status bevel_quantized_mul(bevel_context *context, const bevel_tensor *a,
                                 const bevel_quantization *a_quantization, const bevel_tensor *b,
                                 const bevel_quantization *b_quantization,
                                 const bevel_output_options *options,
                                 const bevel_quantization *out_quantization,
                                 const bevel_tensor *out) {
    BV_CALL(context);
    return combine(context, true, a, a_quantization, b, b_quantization, options, out_quantization,
                   out);
}
