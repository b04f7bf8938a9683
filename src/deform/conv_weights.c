/* Ordering and packing the weights of a deformable convolution. */
#include "core/context.h"
#include "deform/conv.h"
#include "dispatch/bfloat16_gemm.h"
#include "dispatch/float_gemm_f32.h"
#include "dispatch/float_gemm_f64.h"

const bv_gemm_kernel *bv_float_kernel(const bevel_context *context, bv_type type) {
    const bv_float_gemm *table = type == BV_BF16  ? bv_bfloat16_gemm_for(context->tiers)
                                 : type == BV_F64 ? bv_float_gemm_f64_for(context->tiers)
                                                  : bv_float_gemm_f32_for(context->tiers);
    return table ? &table->kernel : NULL;
}

static bv_view restrided(const bv_view *view, int ndim, const int64_t *shape,
                         const int64_t *strides) {
    bv_view result = *view;
    result.ndim = ndim;
    memcpy(result.shape, shape, ndim * sizeof *shape);
    memcpy(result.strides, strides, ndim * sizeof *strides);
    return result;
}

bv_view bv_ordered_weights(const bv_layer *layer, const bv_view *weight) {
    const int64_t *shape = weight->shape, *step = weight->strides, channels = layer->plane_channels;
    if (layer->depthwise)
        return restrided(weight, 4,
                         (int64_t[]){layer->columns, shape[2], shape[3], layer->in_channels},
                         (int64_t[]){step[0], step[2], step[3], layer->columns * step[0]});
    return restrided(weight, 5,
                     (int64_t[]){shape[0], shape[1] / channels, shape[2], shape[3], channels},
                     (int64_t[]){step[0], channels * step[1], step[2], step[3], step[1]});
}

bv_view bv_ordered_bias(const bv_layer *layer, const bv_view *bias) {
    return layer->depthwise
               ? restrided(bias, 2, (int64_t[]){layer->columns, layer->in_channels},
                           (int64_t[]){bias->strides[0], layer->columns * bias->strides[0]})
               : *bias;
}

static int64_t group_bytes(const bevel_deform_conv *conv) {
    return bv_product(bv_ceil_div(conv->layer.columns, conv->gemm->tile_columns),
                      bv_gemm_strip_bytes(conv->gemm, conv->layer.depth));
}

int64_t bv_conv_choose_kernel(const bevel_context *context, bevel_deform_conv *conv,
                              bool bfloat16) {
    const bv_layer *layer = &conv->layer;
    conv->gemm_type =
        bfloat16 && !layer->depthwise && bv_float_kernel(context, BV_BF16) ? BV_BF16 : layer->type;
    conv->gemm = bv_float_kernel(context, conv->gemm_type);
    if (layer->depthwise)
        return layer->out_channels * layer->taps * bv_type_size(layer->type);
    return bv_min(bv_product(layer->groups, group_bytes(conv)), BV_MAX_BYTES);
}

bevel_status bv_conv_allocate(bevel_context *context, bevel_deform_conv *header, bool has_bias,
                              bevel_deform_conv **conv) {
    if (header->device.type != BEVEL_DEVICE_CPU) {
        BV_TRY(bv_allocate(context, sizeof *header, conv));
        **conv = *header;
        return BEVEL_OK;
    }
    const int64_t header_bytes = bv_round_up(sizeof *header, BV_CACHE_LINE);
    const int64_t weight_bytes = bv_round_up(
        bv_conv_choose_kernel(context, header, header->weight_type == BV_BF16), BV_CACHE_LINE);
    const int64_t bias_bytes = header->layer.out_channels * bv_type_size(header->layer.type);
    BV_TRY(bv_allocate(context, header_bytes + weight_bytes + bias_bytes, conv));
    header->weights = (char *)*conv + header_bytes;
    header->bias = has_bias ? (char *)header->weights + weight_bytes : NULL;
    **conv = *header;
    return BEVEL_OK;
}

static void copy_dense(bevel_context *context, bv_view from, bv_type type, void *to) {
    const bv_view dense = bv_dense_view(&from, type, to);
    bv_copy(context, &from, &dense);
}

bevel_status bv_conv_pack(bevel_context *context, const bevel_deform_conv *conv,
                          const bv_view *weight, const bv_view *bias) {
    const bv_layer *layer = &conv->layer;
    if (conv->bias)
        copy_dense(context, bv_ordered_bias(layer, bias), layer->type, conv->bias);
    if (layer->depthwise) {
        copy_dense(context, bv_ordered_weights(layer, weight), layer->type, conv->weights);
        return BEVEL_OK;
    }
    const int64_t mark = context->scratch.in_use, size = bv_type_size(conv->gemm_type);
    char *ordered;
    BV_TRY(bv_scratch_take(context, weight->count, size, &ordered));
    copy_dense(context, bv_ordered_weights(layer, weight), conv->gemm_type, ordered);
    for (int64_t group = 0; group < layer->groups && layer->columns > 0; group++)
        bv_gemm_pack(context, conv->gemm, layer->columns, layer->depth,
                     ordered + group * layer->columns * layer->depth * size,
                     (char *)conv->weights + group * group_bytes(conv));
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}
