#include "network/qparams.h"

/* Gives the elements, and how far those of two channels lie apart. */
static bevel_status read_terms(bv_planner *p, const bv_value *x, bv_type type, int64_t channels,
                               void *pointer, int64_t *step) {
    *step = 0;
    if (!bv_is_given(x))
        return BEVEL_OK;
    BV_TRY(bv_expect_type(p, x, type));
    if (x->view.count != 1 && x->view.count != channels)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " elements, for %" PRId64 " channel(s)",
                       x->view.name, x->view.count, channels);
    *step = x->view.count != 1;
    return bv_contents(p, x, pointer);
}

bevel_status bv_known_qparams(bv_planner *p, bv_type codes, const bv_value *scale,
                              const bv_value *zero_point, bv_channel_qparams *qparams) {
    const int64_t channels = qparams->channels.count;
    const float *scales = &(float){1};
    const uint8_t *zero_points = &(uint8_t){0};
    int64_t scale_step, zero_point_step;
    BV_TRY(read_terms(p, scale, BV_F32, channels, &scales, &scale_step));
    BV_TRY(read_terms(p, zero_point, codes, channels, &zero_points, &zero_point_step));
    BV_TRY(bv_scratch_take(bv_context_of(p), channels, sizeof(float), &qparams->scales));
    BV_TRY(bv_scratch_take(bv_context_of(p), channels, sizeof(int32_t), &qparams->zero_points));
    for (int64_t c = 0; c < channels; c++) {
        qparams->scales[c] = scales[c * scale_step];
        qparams->zero_points[c] = zero_points[c * zero_point_step] ^ bv_flip_of(codes);
    }
    return BEVEL_OK;
}

bevel_status bv_known_tensor_qparams(bv_planner *p, bv_type codes, const bv_value *scale,
                                     const bv_value *zero_point, bv_qparams *qparams) {
    bv_channel_qparams one = {BV_NO_AXIS, {1, 1, 1}};
    BV_TRY(bv_known_qparams(p, codes, scale, zero_point, &one));
    *qparams = bv_qparams_of(one.scales[0], one.zero_points[0], bv_flip_of(codes));
    if (bv_is_usable_scale(qparams->scale))
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                   "the scale '%.100s' is %g, expected a positive, normal number", scale->view.name,
                   (double)qparams->scale);
}
