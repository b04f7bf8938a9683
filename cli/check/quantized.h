/* The random operands that the checks of quantized layers share. */
#ifndef BEVEL_CLI_CHECK_QUANTIZED_H
#define BEVEL_CLI_CHECK_QUANTIZED_H

#include "check.h"

static inline int32_t lowest_code(bevel_dtype type) {
    return type.code == BEVEL_CODE_INT ? -128 : 0;
}

static inline int32_t code_at(const bevel_tensor *codes, int64_t i) {
    return lowest_code(codes->dtype) < 0 ? ((int8_t *)codes->data)[i] : ((uint8_t *)codes->data)[i];
}

static inline int32_t draw_zero_point(fixture *f, bevel_dtype type) {
    return lowest_code(type) + (int32_t)(draw(f, 0, 2) ? draw(f, 0, 255) : 255 * draw(f, 0, 1));
}

/* Per tensor where `axis` is negative. */
static inline bevel_quantization draw_quantization(fixture *f, const bevel_tensor *codes,
                                                   int32_t axis) {
    if (axis < 0)
        return bevel_per_tensor(draw(f, 0, 1) ? 0.1F : draw_float(f, 0.01F, 2),
                                draw_zero_point(f, codes->dtype));
    const bevel_tensor *zero_points = blank(f, BEVEL_INT32, SHAPE(codes->shape[axis]));
    for (int64_t c = 0; c < codes->shape[axis]; c++)
        ((int32_t *)zero_points->data)[c] = draw_zero_point(f, codes->dtype);
    return bevel_per_channel(random_floats(f, 0.01F, 0.2F, SHAPE(codes->shape[axis])), zero_points,
                             axis);
}

/* Some tensors hold only the ends of their range, where a 16-bit stage would saturate. */
static inline const bevel_tensor *draw_codes(fixture *f, int ndim, const int64_t *shape) {
    const bevel_tensor *codes = random_bytes(f, draw_code_type(f), ndim, shape);
    const int64_t style = draw(f, 0, 5);
    for (int64_t i = 0, count = element_count(codes); i < count && style < 3; i++) {
        const bool highest = style == 2 ? draw(f, 0, 1) : style;
        ((uint8_t *)codes->data)[i] = (uint8_t)(lowest_code(codes->dtype) + (highest ? 255 : 0));
    }
    return codes;
}

/* Per tensor or along `axis`. Half are symmetric, which skips the row sums. */
static inline bevel_quantization draw_weight_quantization(fixture *f, const bevel_tensor *weight,
                                                          int32_t axis) {
    bevel_quantization q = draw_quantization(f, weight, draw(f, 0, 1) ? axis : -1);
    if (draw(f, 0, 1)) {
        q.zero_points = NULL;
        q.zero_point = lowest_code(weight->dtype) + 128;
    }
    return q;
}

static inline int32_t zero_point_at(const bevel_quantization *q, int64_t channel) {
    return q->zero_points ? ((int32_t *)q->zero_points->data)[channel] : q->zero_point;
}

#endif
