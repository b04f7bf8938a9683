#include "network/int8/conv_weights.h"

#include "network/int8/conv.h"
#include "network/packing.h"

enum { WEIGHTS, SCALES, BIAS, ZERO_POINTS, X_ZERO_POINTS };
enum { GROUPS, FORM, STRIDES, DILATIONS = STRIDES + 2 };

bevel_status bv_expect_one_or_each(bv_planner *p, const bv_value *x, unsigned types,
                                   int64_t count) {
    if (!bv_is_given(x))
        return BEVEL_OK;
    BV_TRY(bv_expect_type(p, x, types));
    if (x->view.count == 1 || x->view.count == count)
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                   "'%.100s' has %" PRId64 " values, expected one or %" PRId64, x->view.name,
                   x->view.count, count);
}

static bevel_status read_terms(bevel_context *context, const bv_view *views, bv_qweights *w,
                               float **bias) {
    const float *scales, *given_bias = NULL;
    const uint8_t *zero_points = NULL;
    BV_TRY(bv_read(context, &views[SCALES], BV_F32, &scales));
    if (views[BIAS].type)
        BV_TRY(bv_read(context, &views[BIAS], BV_F32, &given_bias));
    if (views[ZERO_POINTS].type)
        BV_TRY(bv_read(context, &views[ZERO_POINTS], w->type, &zero_points));
    BV_TRY(bv_scratch_take(context, w->columns, sizeof(float), &w->qparams.scales));
    BV_TRY(bv_scratch_take(context, w->columns, sizeof(int32_t), &w->qparams.zero_points));
    BV_TRY(bv_scratch_take(context, w->columns, sizeof(float), bias));
    for (int64_t n = 0; n < w->columns; n++) {
        w->qparams.scales[n] = scales[n % views[SCALES].count];
        w->qparams.zero_points[n] =
            (zero_points ? zero_points[n % views[ZERO_POINTS].count] : 0) ^ bv_flip_of(w->type);
        (*bias)[n] = given_bias ? given_bias[n % views[BIAS].count] : 0;
    }
    w->bias = *bias;
    return BEVEL_OK;
}

/* The kernels then take x's codes as they are. */
static void subtract_zero_points(const bevel_conv *conv, const bv_qweights *w,
                                 const uint8_t *zero_points, float *bias) {
    const int64_t channels = conv->in_channels / conv->groups;
    const int64_t first = conv->rounds_points ? BV_CENTRE_POINT * channels : 0,
                  end = conv->rounds_points ? first + channels : w->depth;
    for (int64_t n = 0; n < w->columns; n++) {
        const uint8_t *own = zero_points + n / (w->columns / conv->groups) * channels;
        const int8_t *codes = w->codes + n * w->depth;
        const int32_t zero_point = bv_weight_zero_point(w, n);
        int64_t sum = 0;
        for (int64_t k = first; k < end; k += channels)
            for (int64_t c = 0; c < channels; c++)
                sum += (int64_t)own[c] * (codes[k + c] - zero_point);
        bias[n] = (float)((double)bias[n] - (double)sum * (double)w->qparams.scales[n]);
    }
}

static bevel_status pack(bevel_context *context, const bv_pack_request *request, void **packed) {
    const bv_view *views = request->operands;
    const int64_t *choices = request->choices, columns = views[WEIGHTS].shape[0];
    bevel_window window = bevel_window_defaults();
    for (int d = 0; d < 2; d++) {
        window.stride[d] = (int32_t)choices[STRIDES + d];
        window.dilation[d] = (int32_t)choices[DILATIONS + d];
    }
    bevel_conv header, *conv;
    float *bias;
    bv_qweights w = {views[WEIGHTS].type, columns, views[WEIGHTS].count / columns};
    BV_TRY(bv_read_qconv(context, &views[WEIGHTS], &window, choices[GROUPS], &header));
    header.rounds_points = choices[FORM] & BV_PACK_POINTS;
    if (header.rounds_points)
        header.kernel[0] = header.kernel[1] = 3;
    BV_TRY(bv_read_signed_codes(context, &views[WEIGHTS], &w.codes));
    BV_TRY(read_terms(context, views, &w, &bias));
    if (views[X_ZERO_POINTS].type) {
        const uint8_t *zero_points;
        BV_TRY(bv_read(context, &views[X_ZERO_POINTS], BV_U8, &zero_points));
        subtract_zero_points(&header, &w, zero_points, bias);
    }
    const bv_int8_use use = choices[FORM] & BV_PACK_SMALL_CODES ? BV_FOR_SMALL_CODES
                            : request->is_brief                 ? BV_FOR_KEEPING
                                                                : BV_FOR_STREAMING;
    header.allocator = request->allocator;
    if (choices[FORM] & BV_PACK_DEFORMABLE) {
        BV_TRY(bv_linear_make(context, &w, header.groups, use, header.allocator, &header.matrix));
        BV_TRY(bv_allocate_for_qconv(context, &header, sizeof header, &conv));
        *conv = header;
    } else {
        BV_TRY(bv_make_qconv(context, &header, &w, use, &conv));
    }
    *packed = conv;
    return BEVEL_OK;
}

bevel_status bv_pack_int8_conv(bv_planner *p, const bv_value *in, const bv_float_conv *conv,
                               int form, const bevel_conv **packed) {
    const bv_value *w = &in[BV_INT8_CONV_WEIGHTS], *x_zero_points = &in[BV_INT8_CONV_X_ZERO_POINT];
    const int64_t columns = conv->out_channels;
    BV_TRY(bv_expect_one_or_each(p, &in[BV_INT8_CONV_SCALES], BV_F32, columns));
    BV_TRY(bv_expect_one_or_each(p, &in[BV_INT8_CONV_BIAS], BV_F32, columns));
    BV_TRY(bv_expect_one_or_each(p, &in[BV_INT8_CONV_ZERO_POINTS], w->view.type, columns));
    const bool by_channel = bv_is_given(x_zero_points) && x_zero_points->view.count > 1;
    return bv_pack_once(
        p,
        &(bv_packing){pack,
                      {conv->groups, form, conv->stride[0], conv->stride[1], conv->dilation[0],
                       conv->dilation[1]},
                      BV_OPERANDS(w, &in[BV_INT8_CONV_SCALES], &in[BV_INT8_CONV_BIAS],
                                  &in[BV_INT8_CONV_ZERO_POINTS],
                                  by_channel ? x_zero_points : NULL)},
        packed);
}
