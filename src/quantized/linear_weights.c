/* Making a bevel_linear, and getting its weights back. */
#include <stdlib.h>

#include "core/context.h"

#include "dispatch/quantized_kernels.h"
#include "quantized/linear.h"
#include "quantized/parameters.h"

/* An activation is at most 255 steps from its zero point. */
enum { MOST_WEIGHT_STEPS = INT32_MAX / 255 };

static bevel_status check_sums_fit(bevel_context *context, const bv_view *view,
                                   const uint8_t *codes, const bv_parameters *parameters) {
    const int64_t depth = view->shape[1];
    for (int64_t n = 0; n < view->shape[0] && depth > MOST_WEIGHT_STEPS / 255; n++) {
        const int32_t zero_point = parameters->zero_points[parameters->axis == 0 ? n : 0];
        int64_t steps = 0;
        for (int64_t k = 0; k < depth && steps <= MOST_WEIGHT_STEPS; k++)
            steps += abs((codes[n * depth + k] ^ bv_flip_of(view->type)) - zero_point);
        if (steps > MOST_WEIGHT_STEPS)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                           "row %" PRId64
                           " of weight could overflow an int32 sum: the distances of "
                           "its %" PRId64 " codes from the zero point add up to more than %d",
                           n, depth, MOST_WEIGHT_STEPS);
    }
    return BEVEL_OK;
}

/* `memory` holds four zeroed arrays of `padded` elements. */
static void fill_column_terms(bevel_linear *linear, const uint8_t *int8_codes,
                              const bv_parameters *parameters, const float *bias, void *memory,
                              int64_t padded) {
    uint32_t *sums = memory, *zero_points = sums + padded;
    float *scales = (float *)(zero_points + padded), *biases = scales + padded;
    linear->columns = (bv_column_terms){.sums = sums, .scales = scales, .bias = biases};
    const int64_t depth = linear->in_features;
    for (int64_t n = 0; n < linear->out_features; n++) {
        const int64_t channel = parameters->axis == 0 ? n : 0;
        sums[n] =
            linear->kernels->sum_codes(int8_codes + n * depth, depth, 0x80) - 128 * (uint32_t)depth;
        zero_points[n] = (uint32_t)(parameters->zero_points[channel] - 128);
        scales[n] = parameters->scales[channel];
        biases[n] = bias ? bias[n] : 0;
        if (zero_points[n] != 0)
            linear->columns.zero_points = zero_points;
    }
}

bevel_status bevel_linear_create(bevel_context *context, const bevel_tensor *weight,
                                 const bevel_quantization *quantization, const bevel_tensor *bias,
                                 bevel_linear **created) {
    if (created)
        *created = NULL;
    bv_view view, bias_view;
    bv_parameters parameters;
    const uint8_t *codes;
    const float *bias_values = NULL;
    BV_TRY(bv_call_begin(context));
    BV_TRY(bv_require(context, created, "linear"));
    BV_TRY(bv_view_of(context, weight, "weight", BV_BYTES, &view));
    BV_TRY(bv_expect_ndim(context, &view, 2, "[out_features, in_features]"));
    BV_TRY(bv_read_parameters(context, quantization, "quantization", &view, &parameters));
    if (parameters.axis == 1)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "weight is quantized along axis 1, expected axis 0 or per tensor");
    if (bias) {
        BV_TRY(bv_view_of(context, bias, "bias", BV_FLOATS, &bias_view));
        BV_TRY(bv_expect_shape(context, &bias_view, 1, view.shape, "[out_features]"));
        BV_TRY(bv_read(context, &bias_view, BV_F32, &bias_values));
    }
    BV_TRY(bv_read(context, &view, view.type, &codes));
    BV_TRY(check_sums_fit(context, &view, codes, &parameters));

    bevel_linear header = {.allocator = context->allocator,

                           .kernels = bv_quantized_kernels_for(context->tiers),
                           .out_features = view.shape[0],
                           .in_features = view.shape[1],
                           .weight_type = view.type};
    if (view.type == BV_U8) {
        uint8_t *flipped;
        BV_TRY(bv_scratch_take(context, view.count, 1, &flipped));
        header.kernels->flip_codes(codes, view.count, 0x80, flipped);
        codes = flipped;
    }
    header.weights =
        bv_int8_choose_layout(context, view.shape[0], view.shape[1], (const int8_t *)codes);
    const int64_t width = header.weights.gemm->kernel.tile_columns;
    const int64_t padded = bv_round_up(view.shape[0], width);
    const int64_t packed_bytes =
        bv_round_up(bv_min(bv_product(padded / width, header.weights.strip_bytes), BV_MAX_BYTES),
                    BV_CACHE_LINE);
    const int64_t term_bytes = 4 * padded * (int64_t)sizeof(float);
    bevel_linear *linear;
    BV_TRY(bv_allocate(context, (int64_t)sizeof header + packed_bytes + term_bytes, &linear));
    *linear = header;
    bv_int8_pack(context, &linear->weights, (const int8_t *)codes, linear->packed);
    memset(linear->packed + packed_bytes, 0, term_bytes);
    fill_column_terms(linear, codes, &parameters, bias_values, linear->packed + packed_bytes,
                      padded);
    *created = linear;
    return bv_call_end(context);
}

void bevel_linear_destroy(bevel_linear *linear) {
    if (linear)
        linear->allocator.release(linear->allocator.user, linear);
}

static bevel_status open_output(bevel_context *context, const bevel_tensor *tensor,
                                const char *name, bv_type type, int ndim, const int64_t *shape,
                                void *pointer) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name, type, &view));
    BV_TRY(bv_expect_shape(context, &view, ndim, shape, "the layer's"));
    return bv_write(context, &view, type, pointer);
}

bevel_status bevel_linear_unpack(bevel_context *context, const bevel_linear *linear,
                                 const bevel_tensor *weight, const bevel_tensor *scales,
                                 const bevel_tensor *zero_points, const bevel_tensor *bias) {
    BV_TRY(bv_call_begin(context));
    BV_TRY(bv_require(context, linear, "linear"));
    const int64_t shape[] = {linear->out_features, linear->in_features};
    uint8_t *codes;
    float *scale_values, *bias_values;
    int32_t *zero_point_values;
    BV_TRY(open_output(context, weight, "weight", linear->weight_type, 2, shape, &codes));
    BV_TRY(open_output(context, scales, "scales", BV_F32, 1, shape, &scale_values));
    BV_TRY(open_output(context, zero_points, "zero_points", BV_I32, 1, shape, &zero_point_values));
    BV_TRY(open_output(context, bias, "bias", BV_F32, 1, shape, &bias_values));

    const uint8_t flip = linear->weight_type == BV_U8 ? 0x80 : 0;
    bv_int8_unpack(&linear->weights, linear->packed, (int8_t *)codes);
    linear->kernels->flip_codes(codes, shape[0] * shape[1], flip, codes);
    const bv_column_terms *columns = &linear->columns;
    for (int64_t n = 0; n < shape[0]; n++) {
        scale_values[n] = columns->scales[n];
        zero_point_values[n] = (columns->zero_points ? (int32_t)columns->zero_points[n] : 0) + flip;
        bias_values[n] = columns->bias[n];
    }
    return bv_call_end(context);
}
