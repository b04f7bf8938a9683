#include "quantized/operands.h"

#include <stdio.h>

bevel_status bv_check_convention(bevel_context *context, int32_t convention) {
    if (convention == BEVEL_CONVENTION_TORCH || convention == BEVEL_CONVENTION_ONNX)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "convention is %d, expected BEVEL_CONVENTION_TORCH or BEVEL_CONVENTION_ONNX",
                   convention);
}

static bevel_status read_quantization(bevel_context *context, const bevel_quantization *given,
                                      const char *name, bevel_quantization *q) {
    *q = bevel_per_tensor(1, 0);
    BV_TRY(bv_read_options(context, given, name, q));
    BV_TRY(bv_check_convention(context, q->convention));
    if (q->zero_points && !q->scales)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has zero_points but no scales", name);
    return BEVEL_OK;
}

static bool are_usable(float scale, int64_t zero_point, uint8_t flip) {
    return bv_is_usable_scale(scale) && zero_point >= -flip && zero_point <= 255 - flip;
}

/* `owner` is NULL if the call has only one quantization, and `channel` is -1 without an axis. */
static bevel_status refuse_qparams(bevel_context *context, const char *owner, bv_type codes,
                                   int64_t channel, float scale, int64_t zero_point) {
    char where[32] = "", whose[32] = "";
    if (owner)
        snprintf(whose, sizeof whose, " of %s", owner);
    if (channel >= 0)
        snprintf(where, sizeof where, "[%" PRId64 "]", channel);
    if (!bv_is_usable_scale(scale))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "scale%s%s is %g, expected a positive, finite, normal float32", where, whose,
                       (double)scale);
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "zero_point%s%s is %" PRId64 ", expected %s", where,
                   whose, zero_point,
                   codes == BV_U8 ? "0 to 255 for uint8" : "-128 to 127 for int8");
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

bevel_status bv_read_channel_qparams(bevel_context *context, const bevel_quantization *quantization,
                                     const char *name, const bv_view *codes,
                                     bv_channel_qparams *qparams) {
    bevel_quantization q;
    BV_TRY(bv_require(context, quantization, name));
    BV_TRY(read_quantization(context, quantization, name, &q));
    int axis = BV_NO_AXIS;
    if (q.scales)
        BV_TRY(bv_resolve_axis(context, codes, q.axis, &axis));
    *qparams = (bv_channel_qparams){.axis = axis,
                                    .channels = bv_split_at(codes, axis),
                                    .divide = q.convention == BEVEL_CONVENTION_ONNX,
                                    .one_zero_point = !q.zero_points};
    const int64_t count = qparams->channels.count;
    const float *scales = NULL;
    const int64_t *zero_points = NULL;
    if (q.scales)
        BV_TRY(read_per_channel(context, q.scales, "scale", BV_FLOATS, BV_F32, count, &scales,
                                &qparams->gpu_scales));
    if (q.zero_points)
        BV_TRY(read_per_channel(context, q.zero_points, "zero_point", BV_INTEGERS, BV_I64, count,
                                &zero_points, &qparams->gpu_zero_points));

    BV_TRY(bv_scratch_take(context, count, sizeof(float), &qparams->scales));
    BV_TRY(bv_scratch_take(context, count, sizeof(int32_t), &qparams->zero_points));
    const uint8_t flip = bv_flip_of(codes->type);
    if (qparams->gpu_scales)
        q.scale = 1;
    if (qparams->gpu_zero_points)
        q.zero_point = 0;
    for (int64_t c = 0; c < count; c++) {
        const float scale = scales ? scales[c] : q.scale;
        const int64_t zero_point = zero_points ? zero_points[c] : q.zero_point;
        if (!are_usable(scale, zero_point, flip))
            return refuse_qparams(context, strcmp(name, "quantization") != 0 ? codes->name : NULL,
                                  codes->type, q.scales ? c : -1, scale, zero_point);
        qparams->scales[c] = scale;
        qparams->zero_points[c] = (int32_t)zero_point + flip;
    }
    return BEVEL_OK;
}

bevel_status bevel_check_quantization(bevel_context *context, const bevel_tensor *codes,
                                      const bevel_quantization *quantization) {
    bv_view view;
    bv_channel_qparams qparams;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, codes, "values"));
    BV_TRY(bv_view_of(context, codes, "values", BV_BYTES, &view));
    BV_TRY(bv_read_channel_qparams(context, quantization, "quantization", &view, &qparams));
    return bv_call_end(context);
}

bevel_status bv_read_qparams(bevel_context *context, const bevel_quantization *quantization,
                             const char *owner, bv_type codes, bv_qparams *qparams) {
    if (!quantization)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the quantization of %s is NULL", owner);
    bevel_quantization q;
    BV_TRY(read_quantization(context, quantization, "a quantization", &q));
    if (q.scales)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s is quantized along an axis, expected one scale for the whole tensor",
                       owner);
    const uint8_t flip = bv_flip_of(codes);
    if (!are_usable(q.scale, q.zero_point, flip))
        return refuse_qparams(context, owner, codes, -1, q.scale, q.zero_point);
    *qparams = bv_qparams_of(q.scale, q.zero_point + flip, flip);
    return BEVEL_OK;
}

bevel_status bv_qview_of(bevel_context *context, const bevel_tensor *tensor,
                         const bevel_quantization *quantization, const char *name,
                         bv_qview *codes) {
    BV_TRY(bv_view_of(context, tensor, name, BV_BYTES, &codes->view));
    return bv_read_qparams(context, quantization, name, codes->view.type, &codes->qparams);
}

bevel_status bv_qview_of_out(bevel_context *context, const bevel_tensor *out,
                             const bevel_quantization *quantization,
                             const bevel_output_options *options, int ndim, const int64_t *shape,
                             bv_qview *codes) {
    bevel_output_options chosen = bevel_output_defaults();
    BV_TRY(bv_read_options(context, options, "options", &chosen));
    BV_TRY(bv_qview_of(context, out, quantization, "out", codes));
    codes->qparams.lowest = chosen.relu ? (uint8_t)codes->qparams.zero_point : 0;
    return bv_expect_shape(context, &codes->view, ndim, shape, "the shape of the result");
}

bevel_status bv_expect_codes_like(bevel_context *context, const bv_view *out, const bv_view *x,
                                  const bevel_shape *shape) {
    if (out->type != x->type)
        return BV_FAIL(context, BEVEL_ERROR_TYPE, "%s does not have the type of x, which is %s",
                       out->name, x->type == BV_U8 ? "uint8" : "int8");
    return bv_expect_shape(context, out, shape->ndim, shape->sizes, "the shape of the result");
}

bevel_status bv_stage_codes(bevel_context *context, const bv_view *x, const bv_view *out,
                            int64_t scratch, bv_staged_codes *staged) {
    BV_TRY(bv_read(context, x, x->type, &staged->x));
    BV_TRY(bv_write(context, out, out->type, &staged->out));
    return bv_scratch_take(context, scratch, 1, &staged->scratch);
}
