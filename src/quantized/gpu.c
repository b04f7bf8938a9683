/* Each call takes its dimensions in the order that its output has in memory, so that tensors which
 * are all channels-last, or in any other one order, are used where they are. */
#include "quantized/gpu.h"

#include "gpu_sources/quantized_convert.h"
#include "gpu_sources/quantized_elementwise.h"
#include "quantized/gpu_plan.h"
#include "quantized/operators/operands.h"

enum { STEPS_PER_THREAD = 4 };

static const bv_fault bad_scale = {BEVEL_ERROR_VALUE,
                                   "scale[%" PRId64 "] is not a positive, finite, normal float32"};
static const bv_fault bad_zero_point = {BEVEL_ERROR_VALUE,
                                        "zero_point[%" PRId64 "] is %" PRId64
                                        ", expected one of the 256 codes from %" PRId64};

/* Once the device is full, each thread takes several steps, which spreads the cost of its start. */
static int64_t threads_for(const bevel_context *context, int64_t steps) {
    const bevel_gpu_info *gpu = bv_gpu_info(context);
    const int64_t resident = (int64_t)gpu->multiprocessors * gpu->threads_per_multiprocessor;
    return bv_max(bv_min(steps, resident), bv_ceil_div(steps, STEPS_PER_THREAD));
}

static bool is_aligned(const void *address, int64_t bytes) {
    return (uintptr_t)address % bytes == 0;
}

/* ---- Quantize and dequantize ---- */

static bevel_status place_scales(bevel_context *context, const bv_parameters *p,
                                 const float **scales) {
    if (!p->gpu_scales)
        return bv_gpu_upload(context, p->scales, p->channels.count * (int64_t)sizeof(float),
                             scales);
    bv_view view;
    BV_TRY(bv_view_of(context, p->gpu_scales, "scale", BV_FLOATS, &view));
    return bv_read(context, &view, BV_F32, scales);
}

static bevel_status place_zero_points(bevel_context *context, const bv_parameters *p,
                                      bv_conversion *c, const void **zero_points) {
    c->zero_point_type = BV_I32;
    if (!p->gpu_zero_points)
        return bv_gpu_upload(context, p->zero_points, p->channels.count * (int64_t)sizeof(int32_t),
                             zero_points);
    bv_view view;
    BV_TRY(bv_view_of(context, p->gpu_zero_points, "zero_point", BV_INTEGERS, &view));
    c->zero_point_type = view.type == BV_I32 ? BV_I32 : BV_I64;
    c->zero_point_shift = c->coding.flip;
    return bv_read(context, &view, (bv_type)c->zero_point_type, zero_points);
}

bevel_status bv_gpu_convert(bevel_context *context, bv_view *from, const bv_parameters *parameters,
                            bv_view *to) {
    const bv_order order = bv_memory_order(to);
    bv_reorder(from, &order);
    bv_reorder(to, &order);
    const bool quantizes = from->type & BV_FLOATS, has_axis = parameters->axis != BV_NO_AXIS;
    const bv_channels channels =
        bv_channels_of(to, has_axis ? bv_place_of(&order, parameters->axis) : BV_NO_AXIS);
    bv_conversion c = {.count = to->count,
                       .channels = bv_divider_of(channels.count),
                       .inner = bv_divider_of(channels.inner),
                       .coding = {parameters->scales[0], parameters->zero_points[0],
                                  bv_flip_of(quantizes ? to->type : from->type), 0},
                       .float_type = quantizes ? from->type : to->type,
                       .has_scales = has_axis,
                       .divide = parameters->divide};
    const float *scales = NULL;
    const void *zero_points = NULL, *input;
    void *output;
    if (has_axis)
        BV_TRY(place_scales(context, parameters, &scales));
    if (!parameters->one_zero_point)
        BV_TRY(place_zero_points(context, parameters, &c, &zero_points));
    BV_TRY(bv_read(context, from, from->type, &input));
    BV_TRY(bv_write(context, to, to->type, &output));
    if (is_aligned(input, 4 * bv_type_size(from->type)) &&
        is_aligned(output, 4 * bv_type_size(to->type)))
        c.quads = c.count / 4;
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){bv_quantized_convert_source,
                     "quantized_convert",
                     {{"QUANTIZES", quantizes}},
                     .items = threads_for(context, c.quads ? c.quads : c.count),
                     .arguments = {bv_record(bv_conversion, &c), bv_pointer(input),
                                   bv_pointer(output), bv_pointer(scales), bv_pointer(zero_points),
                                   bv_pointer(has_axis ? bv_gpu_faults(context) : NULL),
                                   bv_integer(bv_gpu_fault(context, &bad_scale)),
                                   bv_integer(bv_gpu_fault(context, &bad_zero_point))}}));
    return bv_call_end(context);
}

/* ---- Elementwise ---- */

typedef struct operand {
    const void *codes;
    bv_operand_layout layout;
} operand;

/* Joins the dimensions that step as one. False if too many remain. */
static bool lay_out(const bv_view *view, operand *to) {
    int64_t sizes[BEVEL_MAX_DIMS] = {1}, strides[BEVEL_MAX_DIMS] = {0};
    int dims = 0;
    for (int d = view->ndim - 1; d >= 0; d--) {
        if (view->shape[d] == 1)
            continue;
        if (dims == 0 || view->strides[d] != strides[dims - 1] * sizes[dims - 1]) {
            strides[dims] = view->strides[d];
            sizes[dims++] = 1;
        }
        sizes[dims - 1] *= view->shape[d];
    }
    *to = (operand){view->data,
                    {.dims = dims, .misalignment = (int32_t)((uintptr_t)view->data % BV_CHUNK)}};
    for (int d = 0; d < bv_clamp(dims, 1, BV_OPERAND_DIMS); d++) {
        to->layout.sizes[d] = bv_divider_of(sizes[d]);
        to->layout.strides[d] = strides[d];
    }
    return dims <= BV_OPERAND_DIMS;
}

/* Broadcasts `view` to `out`, which is in `order` already. */
static bevel_status read_operand(bevel_context *context, bv_view *view, const bv_view *out,
                                 const bv_order *order, operand *to) {
    bv_read_in_place(context, view);
    bv_align_dimensions(view, out->ndim);
    bv_reorder(view, order);
    for (int d = 0; d < out->ndim; d++)
        if (view->shape[d] != out->shape[d])
            view->shape[d] = out->shape[d], view->strides[d] = 0;
    view->count = out->count;
    if (lay_out(view, to))
        return BEVEL_OK;
    void *copy;
    BV_TRY(bv_read(context, view, view->type, &copy));
    *view = bv_dense_view(view, view->type, copy);
    lay_out(view, to);
    return BEVEL_OK;
}

bevel_status bv_gpu_combine(bevel_context *context, const bv_binary *binary, bv_view *a, bv_view *b,
                            bv_view *out) {
    const bv_order order = bv_memory_order(out);
    bv_reorder(out, &order);
    operand first, second;
    void *codes;
    BV_TRY(read_operand(context, a, out, &order, &first));
    BV_TRY(read_operand(context, b, out, &order, &second));
    BV_TRY(bv_write(context, out, out->type, &codes));
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){
            bv_quantized_elementwise_source, "quantized_combine",
            .items = threads_for(context, bv_ceil_div(out->count, BV_CHUNK)),
            .arguments = {bv_record(bv_binary, binary), bv_pointer(first.codes),
                          bv_record(bv_operand_layout, &first.layout), bv_pointer(second.codes),
                          bv_record(bv_operand_layout, &second.layout), bv_pointer(codes),
                          bv_integer(is_aligned(codes, BV_CHUNK)), bv_integer(out->count)}}));
    return bv_call_end(context);
}

bevel_status bv_gpu_look_up(bevel_context *context, bv_view *x, const uint8_t table[256],
                            bv_view *out) {
    if (out->count == 0)
        return bv_call_end(context);
    const bv_order order = bv_memory_order(out);
    bv_reorder(out, &order);
    operand from;
    void *codes;
    bv_table_words words;
    memcpy(&words, table, sizeof words);
    BV_TRY(read_operand(context, x, out, &order, &from));
    BV_TRY(bv_write(context, out, out->type, &codes));
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){
            bv_quantized_elementwise_source, "quantized_look_up", .local_bytes = sizeof words,
            .items = threads_for(context, bv_ceil_div(out->count, BV_CHUNK)),
            .arguments = {bv_record(bv_table_words, &words), bv_pointer(from.codes),
                          bv_record(bv_operand_layout, &from.layout), bv_pointer(codes),
                          bv_integer(is_aligned(codes, BV_CHUNK)), bv_integer(out->count)}}));
    return bv_call_end(context);
}
