/* Making a bevel_conv, and getting its weights back. */
#include "core/context.h"
#include "image/window.h"
#include "quantized/layers/conv.h"

enum { FEWEST_COLUMNS = 16 }; /* of a group; fewer would leave lanes idle */

bevel_status bv_read_qconv(bevel_context *context, const bv_view *weight,
                           const bevel_window *window, int64_t groups, bevel_conv *conv) {
    if (weight->ndim != 3)
        BV_TRY(bv_expect_ndim(context, weight, 4, "[O, C / groups, kh, kw], or 3 without kh"));
    if (groups < 1 || weight->shape[0] % groups != 0 || groups > bv_max(weight->shape[0], 1))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "groups is %" PRId64 ", expected a divisor of the %" PRId64
                       " output channels",
                       groups, weight->shape[0]);
    *conv = (bevel_conv){
        .ndim = weight->ndim,
        .in_channels = weight->shape[1] * groups,
        .groups = groups,
        .kernel = {weight->ndim == 4 ? weight->shape[2] : 1, weight->shape[weight->ndim - 1]},
        .joined = 1};
    const bevel_window *w = &conv->window;
    BV_TRY(bv_read_window(context, window, conv->kernel, &conv->window));
    if (conv->ndim == 3 && (w->stride[0] != 1 || w->dilation[0] != 1 || w->padding_before[0] != 0 ||
                            w->padding_after[0] != 0))
        return BV_FAIL(
            context, BEVEL_ERROR_VALUE,
            "window has a vertical stride, padding or dilation, but weight has no height");
    return BEVEL_OK;
}

bevel_status bv_allocate_for_qconv(bevel_context *context, const bevel_conv *conv, int64_t bytes,
                                   void *pointer) {
    void *memory = bytes <= BV_MAX_BYTES
                       ? conv->allocator.allocate(conv->allocator.user, (size_t)bytes)
                       : NULL;
    if (!memory)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
    memcpy(pointer, (void *)&memory, sizeof memory);
    return BEVEL_OK;
}

static int64_t groups_to_join(int64_t groups, int64_t columns) {
    int64_t joined = bv_max(1, FEWEST_COLUMNS / bv_max(columns, 1));
    while (groups % joined != 0)
        joined--;
    return joined;
}

/* Between the weights as given and those of the joined groups. */
static void move_weights(const bevel_conv *conv, int64_t columns, bool joining, const void *from,
                         void *to) {
    const int64_t channels = conv->in_channels / conv->groups,
                  taps = conv->kernel[0] * conv->kernel[1];
    for (int64_t n = 0; n < columns; n++) {
        const int64_t place = n / (columns / conv->groups) % conv->joined;
        for (int64_t tap = n * taps; tap < (n + 1) * taps; tap++) {
            const int64_t given = tap * channels, joined = (tap * conv->joined + place) * channels;
            memcpy((char *)to + (joining ? joined : given),
                   (const char *)from + (joining ? given : joined), channels);
        }
    }
}

static bevel_status join_groups(bevel_context *context, const bevel_conv *conv,
                                bv_qweights *weights) {
    int8_t *codes;
    weights->depth *= conv->joined;
    BV_TRY(bv_scratch_take(context, weights->columns, weights->depth, &codes));
    for (int64_t n = 0; n < weights->columns; n++)
        memset(codes + n * weights->depth, bv_weight_zero_point(weights, n), weights->depth);
    move_weights(conv, weights->columns, true, weights->codes, codes);
    weights->codes = codes;
    return BEVEL_OK;
}

static bevel_status pack(bevel_context *context, bv_qweights *weights, bv_int8_use use,
                         bevel_conv *conv) {
    if (conv->rounds_points)
        return bv_pack_rounded_winograd(context, weights, use, conv);
    BV_TRY(bv_pack_depthwise(context, weights, conv));
    if (conv->depthwise)
        return bv_linear_make(context, weights, 1, BV_FOR_KEEPING, conv->allocator, &conv->matrix);
    if (use != BV_FOR_KEEPING && use != BV_FOR_SMALL_CODES)
        BV_TRY(bv_pack_winograd(context, weights, conv));
    conv->joined = groups_to_join(conv->groups, weights->columns / conv->groups);
    if (conv->joined > 1)
        BV_TRY(join_groups(context, conv, weights));
    /* Beside Winograd's weights, the matrix serves only the smallest images. */
    return bv_linear_make(context, weights, conv->groups / conv->joined,
                          conv->winograd ? BV_FOR_FEW_ROWS : use, conv->allocator, &conv->matrix);
}

bevel_status bv_make_qconv(bevel_context *context, const bevel_conv *header, bv_qweights *weights,
                           bv_int8_use use, bevel_conv **made) {
    bevel_conv *conv;
    BV_TRY(bv_allocate_for_qconv(context, header, sizeof *header, &conv));
    *conv = *header;
    const bevel_status status = pack(context, weights, use, conv);
    if (status != BEVEL_OK)
        bevel_conv_destroy(conv);
    else
        *made = conv;
    return status;
}

bevel_status bevel_conv_create(bevel_context *context, const bevel_tensor *weight,
                               const bevel_quantization *quantization, const bevel_tensor *bias,
                               const bevel_window *window, int64_t groups, bevel_conv **created) {
    if (created)
        *created = NULL;
    bv_view view;
    bv_qweights weights;
    bevel_conv header;
    BV_CALL(context);
    BV_TRY(bv_require(context, created, "conv"));
    BV_TRY(bv_view_of(context, weight, "weight", BV_BYTES, &view));
    BV_TRY(bv_read_qconv(context, &view, window, groups, &header));
    BV_TRY(bv_read_qweights(context, &view, quantization, bias, &weights));
    header.allocator = context->allocator;
    BV_TRY(bv_make_qconv(context, &header, &weights, BV_FOR_MANY_ROWS, created));
    return bv_call_end(context);
}

void bevel_conv_destroy(bevel_conv *conv) {
    if (!conv)
        return;
    const bevel_allocator allocator = conv->allocator;
    bevel_linear_destroy(conv->matrix);
    if (conv->depthwise)
        allocator.release(allocator.user, conv->depthwise);
    if (conv->winograd)
        allocator.release(allocator.user, conv->winograd);
    allocator.release(allocator.user, conv);
}

bevel_status bevel_conv_unpack(bevel_context *context, const bevel_conv *conv,
                               const bevel_tensor *weight, const bevel_tensor *scales,
                               const bevel_tensor *zero_points, const bevel_tensor *bias) {
    BV_CALL(context);
    BV_TRY(bv_require(context, conv, "conv"));
    const bevel_linear *matrix = conv->matrix;
    const int64_t shape[] = {matrix->out_features, conv->in_channels / conv->groups,
                             conv->kernel[conv->ndim == 3], conv->kernel[1]};
    bv_view view;
    uint8_t *joined, *codes;
    BV_TRY(bv_view_of(context, weight, "weight", matrix->weight_type, &view));
    BV_TRY(bv_expect_shape(context, &view, conv->ndim, shape, "the layer's"));
    view = bv_channels_last(&view);
    BV_TRY(bv_write(context, &view, view.type, &codes));
    BV_TRY(bv_scratch_take(context, matrix->out_features, matrix->in_features, &joined));
    BV_TRY(bv_unpack_terms(context, matrix, scales, zero_points, bias));
    bv_unpack_codes(matrix, joined);
    move_weights(conv, matrix->out_features, false, joined, codes);
    return bv_call_end(context);
}
