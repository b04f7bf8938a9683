/* Making a bevel_linear, and getting its weights back. */
#include <stdlib.h>

#include "core/context.h"
#include "dispatch/quantize_kernels.h"
#include "dispatch/rotate_kernels.h"
#include "quantized/layers/linear.h"

/* An activation is at most 255 steps from its zero point. */
enum { MOST_WEIGHT_STEPS = INT32_MAX / 255 };

static bevel_status check_sums_fit(bevel_context *context, const bv_qweights *weights) {
    const int64_t depth = weights->depth;
    for (int64_t n = 0; n < weights->columns && depth > MOST_WEIGHT_STEPS / 255; n++) {
        const int32_t zero_point = bv_weight_zero_point(weights, n);
        int64_t steps = 0;
        for (int64_t k = 0; k < depth && steps <= MOST_WEIGHT_STEPS; k++)
            steps += abs(weights->codes[n * depth + k] - zero_point);
        if (steps > MOST_WEIGHT_STEPS)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                           "row %" PRId64
                           " of weight could overflow an int32 sum: the distances of "
                           "its %" PRId64 " codes from the zero point add up to more than %d",
                           n, depth, MOST_WEIGHT_STEPS);
    }
    return BEVEL_OK;
}

bevel_status bv_read_signed_codes(bevel_context *context, const bv_view *view,
                                  const int8_t **codes) {
    const bv_view ordered = bv_channels_last(view);
    BV_TRY(bv_read(context, &ordered, view->type, codes));
    if (view->type == BV_U8) {
        uint8_t *flipped;
        BV_TRY(bv_scratch_take(context, view->count, 1, &flipped));
        bv_quantize_kernels_for(context->tiers)
            ->flip_codes((const uint8_t *)*codes, view->count, 0x80, flipped);
        *codes = (const int8_t *)flipped;
    }
    return BEVEL_OK;
}

bevel_status bv_read_qweights(bevel_context *context, const bv_view *view,
                              const bevel_quantization *quantization, const bevel_tensor *bias,
                              bv_qweights *weights) {
    const bv_split_shape sizes = bv_split_at(view, 0);
    *weights = (bv_qweights){.type = view->type, .columns = sizes.count, .depth = sizes.inner};
    BV_TRY(bv_read_channel_qparams(context, quantization, "quantization", view, &weights->qparams));
    if (weights->qparams.axis > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "weight is quantized along axis %d, expected axis 0 or per tensor",
                       weights->qparams.axis);
    if (bias) {
        bv_view bias_view;
        BV_TRY(bv_view_of(context, bias, "bias", BV_FLOATS, &bias_view));
        BV_TRY(bv_expect_shape(context, &bias_view, 1, view->shape,
                               view->ndim == 2 ? "[out_features]" : "[out_channels]"));
        BV_TRY(bv_read(context, &bias_view, BV_F32, &weights->bias));
    }
    BV_TRY(bv_read_signed_codes(context, view, &weights->codes));
    return check_sums_fit(context, weights);
}

/* `memory` holds four zeroed arrays of `padded` elements. */
static void fill_column_terms(bevel_linear *linear, const bv_qweights *weights, void *memory,
                              int64_t padded) {
    const bv_quantize_kernels *kernels = bv_quantize_kernels_for(linear->tiers);
    uint32_t *sums = memory, *zero_points = sums + padded;
    float *scales = (float *)(zero_points + padded), *biases = scales + padded;
    linear->columns = (bv_column_terms){.sums = sums, .scales = scales, .bias = biases};
    const int64_t depth = weights->depth;
    for (int64_t n = 0; n < weights->columns; n++) {
        zero_points[n] = (uint32_t)bv_weight_zero_point(weights, n);
        sums[n] = kernels->sum_codes((const uint8_t *)weights->codes + n * depth, depth, 0x80) -
                  (zero_points[n] + 128) * (uint32_t)depth;
        scales[n] = weights->qparams.scales[weights->qparams.axis == 0 ? n : 0];
        biases[n] = weights->bias ? weights->bias[n] : 0;
        linear->columns.largest_scale = fmaxf(linear->columns.largest_scale, scales[n]);
        linear->columns.largest_bias =
            fmaxf(linear->columns.largest_bias, isnan(biases[n]) ? INFINITY : fabsf(biases[n]));
        if (zero_points[n] != 0)
            linear->columns.zero_points = zero_points;
    }
}

static void set_rotation(bevel_linear *linear, const float *terms) {
    bool has_means = false;
    linear->rotate = bv_rotate_kernels_for(linear->tiers);
    linear->rotation = bv_rotation_of(linear->in_features, terms);
    for (int64_t k = 0; k < linear->in_features; k++)
        has_means |= linear->rotation.means[k] != 0;
    if (!has_means)
        linear->rotation.means = NULL;
}

bevel_status bv_linear_make(bevel_context *context, const bv_qweights *weights, int64_t groups,
                            bv_int8_use use, bevel_allocator allocator, bevel_linear **made) {
    const bevel_linear header = {
        .allocator = allocator,
        .weights = bv_int8_choose_layout(context, groups, weights->columns / groups, weights->depth,
                                         weights->codes, use),
        .tiers = context->tiers,
        .out_features = weights->columns,
        .in_features = weights->rotation ? weights->features : weights->depth,
        .weight_type = weights->type};
    const int64_t packed_bytes =
        bv_round_up(bv_min(bv_product(bv_int8_strips(&header.weights), header.weights.strip_bytes),
                           BV_MAX_BYTES),
                    BV_CACHE_LINE);
    const int64_t padded = bv_padded_columns(weights->columns);
    const int64_t term_bytes = 4 * padded * (int64_t)sizeof(float);
    const int64_t rotation_bytes = BV_ROTATION_TERMS * weights->features * (int64_t)sizeof(float);
    const int64_t bytes = (int64_t)sizeof header + packed_bytes + term_bytes + rotation_bytes;
    bevel_linear *linear = allocator.allocate(allocator.user, (size_t)bytes);
    if (!linear)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
    *linear = header;
    bv_int8_pack(context, &linear->weights, weights->codes, linear->packed);
    memset(linear->packed + packed_bytes, 0, term_bytes);
    fill_column_terms(linear, weights, linear->packed + packed_bytes, padded);
    if (weights->rotation)
        set_rotation(linear, memcpy(linear->packed + packed_bytes + term_bytes, weights->rotation,
                                    rotation_bytes));
    *made = linear;
    return BEVEL_OK;
}

bevel_status bv_linear_create(bevel_context *context, const bevel_tensor *weight,
                              const bevel_quantization *quantization, const bevel_tensor *bias,
                              bv_int8_use use, bevel_allocator allocator, bevel_linear **linear) {
    bv_view view;
    bv_qweights weights;
    BV_TRY(bv_view_of(context, weight, "weight", BV_BYTES, &view));
    BV_TRY(bv_expect_ndim(context, &view, 2, "[out_features, in_features]"));
    BV_TRY(bv_read_qweights(context, &view, quantization, bias, &weights));
    BV_TRY(bv_linear_make(context, &weights, 1, use, allocator, linear));
    return bv_call_end(context);
}

bevel_status bevel_linear_create(bevel_context *context, const bevel_tensor *weight,
                                 const bevel_quantization *quantization, const bevel_tensor *bias,
                                 bevel_linear **created) {
    if (created)
        *created = NULL;
    BV_CALL(context);
    BV_TRY(bv_require(context, created, "linear"));
    return bv_linear_create(context, weight, quantization, bias, BV_FOR_FEW_ROWS,
                            context->allocator, created);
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

bevel_status bv_unpack_terms(bevel_context *context, const bevel_linear *linear,
                             const bevel_tensor *scales, const bevel_tensor *zero_points,
                             const bevel_tensor *bias) {
    const int64_t *shape = &linear->out_features;
    float *scale_values, *bias_values;
    int32_t *zero_point_values;
    BV_TRY(open_output(context, scales, "scales", BV_F32, 1, shape, &scale_values));
    BV_TRY(open_output(context, zero_points, "zero_points", BV_I32, 1, shape, &zero_point_values));
    BV_TRY(open_output(context, bias, "bias", BV_F32, 1, shape, &bias_values));
    const bv_column_terms *columns = &linear->columns;
    for (int64_t n = 0; n < linear->out_features; n++) {
        scale_values[n] = columns->scales[n];
        zero_point_values[n] = (columns->zero_points ? (int32_t)columns->zero_points[n] : 0) +
                               (linear->weight_type == BV_U8 ? 128 : 0);
        bias_values[n] = columns->bias[n];
    }
    return BEVEL_OK;
}

void bv_unpack_codes(const bevel_linear *linear, uint8_t *codes) {
    bv_int8_unpack(&linear->weights, linear->packed, (int8_t *)codes);
    if (linear->weight_type == BV_U8)
        bv_quantize_kernels_for(linear->tiers)
            ->flip_codes(codes, linear->out_features * linear->in_features, 0x80, codes);
}

bevel_status bevel_linear_unpack(bevel_context *context, const bevel_linear *linear,
                                 const bevel_tensor *weight, const bevel_tensor *scales,
                                 const bevel_tensor *zero_points, const bevel_tensor *bias) {
    BV_CALL(context);
    BV_TRY(bv_require(context, linear, "linear"));
    const int64_t shape[] = {linear->out_features,
                             linear->rotate ? linear->weights.depth : linear->in_features};
    uint8_t *codes;
    BV_TRY(open_output(context, weight, "weight", linear->weight_type, 2, shape, &codes));
    BV_TRY(bv_unpack_terms(context, linear, scales, zero_points, bias));
    bv_unpack_codes(linear, codes);
    return bv_call_end(context);
}
