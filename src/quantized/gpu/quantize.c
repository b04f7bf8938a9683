#include "quantized/gpu/quantize.h"

#include "gpu_sources/quantize.h"
#include "quantized/gpu/launch.h"
#include "quantized/quantize.h"

static const bv_fault bad_scale = {BEVEL_ERROR_VALUE,
                                   "scale[%" PRId64 "] is not a positive, finite, normal float32"};
static const bv_fault bad_zero_point = {BEVEL_ERROR_VALUE,
                                        "zero_point[%" PRId64 "] is %" PRId64
                                        ", expected one of the 256 codes from %" PRId64};

static bevel_status place_scales(bevel_context *context, const bv_channel_qparams *p,
                                 const float **scales) {
    if (!p->gpu_scales)
        return bv_gpu_upload(context, p->scales, p->channels.count * (int64_t)sizeof(float),
                             scales);
    bv_view view;
    BV_TRY(bv_view_of(context, p->gpu_scales, "scale", BV_FLOATS, &view));
    return bv_read(context, &view, BV_F32, scales);
}

static bevel_status place_zero_points(bevel_context *context, const bv_channel_qparams *p,
                                      bv_gpu_conversion *c, const void **zero_points) {
    c->zero_point_type = BV_I32;
    if (!p->gpu_zero_points)
        return bv_gpu_upload(context, p->zero_points, p->channels.count * (int64_t)sizeof(int32_t),
                             zero_points);
    bv_view view;
    BV_TRY(bv_view_of(context, p->gpu_zero_points, "zero_point", BV_INTEGERS, &view));
    c->zero_point_type = view.type == BV_I32 ? BV_I32 : BV_I64;
    c->zero_point_shift = c->qparams.flip;
    return bv_read(context, &view, (bv_type)c->zero_point_type, zero_points);
}

bevel_status bv_gpu_quantize(bevel_context *context, bv_view *from,
                             const bv_channel_qparams *qparams, bv_view *to) {
    const bv_axis_order order = bv_memory_order(to);
    bv_reorder(from, &order);
    bv_reorder(to, &order);
    const bool quantizes = from->type & BV_FLOATS, has_axis = qparams->axis != BV_NO_AXIS;
    const bv_split_shape channels = bv_split_at(to, bv_place_of(&order, qparams->axis));
    bv_gpu_conversion c = {.count = to->count,
                           .channels = bv_divider_of(channels.count),
                           .inner = bv_divider_of(channels.inner),
                           .qparams = {qparams->scales[0], qparams->zero_points[0],
                                       bv_flip_of(quantizes ? to->type : from->type), 0},
                           .float_type = quantizes ? from->type : to->type,
                           .has_scales = has_axis,
                           .divide = qparams->divide};
    const float *scales = NULL;
    const void *zero_points = NULL, *input;
    void *output;
    if (has_axis)
        BV_TRY(place_scales(context, qparams, &scales));
    if (!qparams->one_zero_point)
        BV_TRY(place_zero_points(context, qparams, &c, &zero_points));
    BV_TRY(bv_read(context, from, from->type, &input));
    BV_TRY(bv_write(context, to, to->type, &output));
    if (bv_has_alignment(input, 4 * bv_type_size(from->type)) &&
        bv_has_alignment(output, 4 * bv_type_size(to->type)))
        c.quads = c.count / 4;
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){bv_quantize_source,
                     "quantized_convert",
                     {{"QUANTIZES", quantizes}},
                     .items = bv_grid_stride_threads(context, c.quads ? c.quads : c.count),
                     .arguments = {bv_record(bv_gpu_conversion, &c), bv_pointer(input),
                                   bv_pointer(output), bv_pointer(scales), bv_pointer(zero_points),
                                   bv_pointer(has_axis ? bv_gpu_faults(context) : NULL),
                                   bv_integer(bv_gpu_fault(context, &bad_scale)),
                                   bv_integer(bv_gpu_fault(context, &bad_zero_point))}}));
    return bv_call_end(context);
}
