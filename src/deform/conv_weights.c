/* Ordering and packing the weights of a deformable convolution. */
#include "core/context.h"
#include "deform/conv.h"
#include "dispatch/bfloat16_gemm.h"
#include "dispatch/float_gemm_f32.h"
#include "dispatch/float_gemm_f64.h"

const bv_microkernel *bv_deform_microkernel(const bevel_context *context, bv_type type) {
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

bv_view bv_deform_ordered_weights(const bv_deform_layer *layer, const bv_view *weight) {
    const int64_t *shape = weight->shape, *step = weight->strides, channels = layer->plane_channels;
    if (layer->depthwise)
        return restrided(weight, 4,
                         (int64_t[]){layer->columns, shape[2], shape[3], layer->in_channels},
                         (int64_t[]){step[0], step[2], step[3], layer->columns * step[0]});
    return restrided(weight, 5,
                     (int64_t[]){shape[0], shape[1] / channels, shape[2], shape[3], channels},
                     (int64_t[]){step[0], channels * step[1], step[2], step[3], step[1]});
}

bv_view bv_deform_ordered_bias(const bv_deform_layer *layer, const bv_view *bias) {
    return layer->depthwise
               ? restrided(bias, 2, (int64_t[]){layer->columns, layer->in_channels},
                           (int64_t[]){bias->strides[0], layer->columns * bias->strides[0]})
               : *bias;
}

void bv_deform_conv_choose(const bevel_context *context, bevel_deform_conv *conv, bool bfloat16) {
    const bv_deform_layer *layer = &conv->layer;
    conv->gemm_type = bfloat16 && !layer->depthwise && bv_deform_microkernel(context, BV_BF16)
                          ? BV_BF16
                          : layer->type;
    conv->gemm = bv_deform_microkernel(context, conv->gemm_type);
    conv->weight_stride = bv_round_up(layer->depth, conv->gemm->k_step) * conv->gemm->a_size;
}

static int64_t packed_bytes(const bevel_deform_conv *conv) {
    return bv_min(bv_product(conv->layer.out_channels, conv->weight_stride), BV_MAX_BYTES);
}

bevel_status bv_deform_conv_allocate(bevel_context *context, bevel_deform_conv *header,
                                     bool has_bias, bevel_deform_conv **conv) {
    if (header->device.type != BEVEL_DEVICE_CPU) {
        BV_TRY(bv_allocate(context, sizeof *header, conv));
        **conv = *header;
        return BEVEL_OK;
    }
    const int64_t header_bytes = bv_round_up(sizeof *header, BV_CACHE_LINE);
    bv_deform_conv_choose(context, header, header->weight_type == BV_BF16);
    const int64_t weight_bytes = bv_round_up(packed_bytes(header), BV_CACHE_LINE);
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

void bv_deform_conv_pack(bevel_context *context, const bevel_deform_conv *conv,
                         const bv_view *weight, const bv_view *bias) {
    const bv_deform_layer *layer = &conv->layer;
    if (bias)
        copy_dense(context, bv_deform_ordered_bias(layer, bias), layer->type, conv->bias);
    if (layer->depthwise) {
        copy_dense(context, bv_deform_ordered_weights(layer, weight), layer->type, conv->weights);
        return;
    }
    bv_view rows = bv_dense_view(weight, conv->gemm_type, conv->weights);
    rows.strides[0] = conv->weight_stride;
    bv_copy(context, weight, &rows);
    const int64_t used = layer->depth * conv->gemm->a_size;
    for (int64_t output = 0; output < layer->out_channels && used < conv->weight_stride; output++)
        memset(rows.data + output * conv->weight_stride + used, 0, conv->weight_stride - used);
}

bevel_status bv_deform_conv_borrow(bevel_context *context, bevel_deform_conv *conv,
                                   const bv_view *weight, const bv_view *bias) {
    const bv_deform_layer *layer = &conv->layer;
    if (!layer->depthwise && conv->gemm_type != BV_BF16) {
        BV_TRY(bv_read(context, weight, layer->type, &conv->weights));
        return bias ? bv_read(context, bias, layer->type, &conv->bias) : BEVEL_OK;
    }
    BV_TRY(bv_scratch_take(context, packed_bytes(conv), 1, &conv->weights));
    if (bias)
        BV_TRY(bv_scratch_take(context, bias->count, bv_type_size(layer->type), &conv->bias));
    bv_deform_conv_pack(context, conv, weight, bias);
    return BEVEL_OK;
}
