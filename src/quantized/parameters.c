#include "quantized/parameters.h"

#include <stdio.h>

#include "gpu/gpu.h"
#include "quantized/kernels.h"

bv_channels bv_channels_of(const bv_view *view, int axis) {
    bv_channels channels = {1, 1, 1};
    for (int d = 0; d < view->ndim; d++)
        *(d < axis    ? &channels.outer
          : d == axis ? &channels.count
                      : &channels.inner) *= view->shape[d];
    return channels;
}

bevel_status bv_check_convention(bevel_context *context, int32_t convention) {
    if (convention == BEVEL_CONVENTION_TORCH || convention == BEVEL_CONVENTION_ONNX)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "convention is %d, expected BEVEL_CONVENTION_TORCH or BEVEL_CONVENTION_ONNX",
                   convention);
}

/* A tensor on a GPU only goes to `unread`. */
static bevel_status read_per_channel(bevel_context *context, const bevel_tensor *tensor,
                                     const char *name, unsigned types, bv_type as, int64_t count,
                                     void *pointer, const bevel_tensor **unread) {
    bv_view view;
    BV_TRY(bv_view_here_or_on_host(context, tensor, name, types, &view));
    BV_TRY(bv_expect_shape(context, &view, 1, &count, "one for each index of the axis"));
    *unread = view.on_gpu ? tensor : NULL;
    return view.on_gpu ? BEVEL_OK : bv_read(context, &view, as, pointer);
}

static bevel_status refuse_channel(bevel_context *context, const char *name, const bv_view *codes,
                                   int64_t channel, float scale, int64_t zero_point) {
    char where[32] = "", owner[32] = "";
    if (strcmp(name, "quantization") != 0) /* the call has more than one */
        snprintf(owner, sizeof owner, " of %s", codes->name);
    if (channel >= 0)
        snprintf(where, sizeof where, "[%" PRId64 "]", channel);
    if (!bv_is_usable_scale(scale))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "scale%s%s is %g, expected a positive, finite, normal float32", where, owner,
                       (double)scale);
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "zero_point%s%s is %" PRId64 ", expected %s", where,
                   owner, zero_point,
                   codes->type == BV_U8 ? "0 to 255 for uint8" : "-128 to 127 for int8");
}

bevel_status bv_read_parameters(bevel_context *context, const bevel_quantization *quantization,
                                const char *name, const bv_view *codes, bv_parameters *parameters) {
    bevel_quantization q = bevel_per_tensor(1, 0);
    BV_TRY(bv_require(context, quantization, name));
    BV_TRY(bv_read_options(context, quantization, name, &q));
    BV_TRY(bv_check_convention(context, q.convention));
    if (q.zero_points && !q.scales)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has zero_points but no scales", name);

    int axis = BV_NO_AXIS;
    if (q.scales)
        BV_TRY(bv_resolve_axis(context, codes, q.axis, &axis));
    *parameters = (bv_parameters){.axis = axis,
                                  .channels = bv_channels_of(codes, axis),
                                  .divide = q.convention == BEVEL_CONVENTION_ONNX,
                                  .one_zero_point = !q.zero_points};
    const int64_t count = parameters->channels.count;
    const float *scales = NULL;
    const int64_t *zero_points = NULL;
    if (q.scales)
        BV_TRY(read_per_channel(context, q.scales, "scale", BV_FLOATS, BV_F32, count, &scales,
                                &parameters->gpu_scales));
    if (q.zero_points)
        BV_TRY(read_per_channel(context, q.zero_points, "zero_point", BV_INTEGERS, BV_I64, count,
                                &zero_points, &parameters->gpu_zero_points));

    BV_TRY(bv_scratch_take(context, count, sizeof(float), &parameters->scales));
    BV_TRY(bv_scratch_take(context, count, sizeof(int32_t), &parameters->zero_points));
    const int64_t lowest = -bv_flip_of(codes->type);
    if (parameters->gpu_scales)
        q.scale = 1;
    if (parameters->gpu_zero_points)
        q.zero_point = 0;
    for (int64_t c = 0; c < count; c++) {
        const float scale = scales ? scales[c] : q.scale;
        const int64_t zero_point = zero_points ? zero_points[c] : q.zero_point;
        if (!bv_is_usable_scale(scale) || zero_point < lowest || zero_point > lowest + 255)
            return refuse_channel(context, name, codes, q.scales ? c : -1, scale, zero_point);
        parameters->scales[c] = scale;
        parameters->zero_points[c] = (int32_t)(zero_point - lowest);
    }
    return BEVEL_OK;
}

bevel_status bevel_check_quantization(bevel_context *context, const bevel_tensor *codes,
                                      const bevel_quantization *quantization) {
    bv_view view;
    bv_parameters parameters;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, codes, "values"));
    BV_TRY(bv_view_of(context, codes, "values", BV_BYTES, &view));
    BV_TRY(bv_read_parameters(context, quantization, "quantization", &view, &parameters));
    return bv_call_end(context);
}
