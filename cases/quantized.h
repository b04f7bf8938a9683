/* The operands that the cases of quantized operators share. */
#ifndef BEVEL_CASES_QUANTIZED_H
#define BEVEL_CASES_QUANTIZED_H

#include "case.h"

typedef struct quantized {
    bevel_dtype type;
    const bevel_tensor *codes;
    const bevel_quantization *quantization;
} quantized;

static inline int lowest_code(bevel_dtype type) { return type.code == BEVEL_CODE_INT ? -128 : 0; }

static inline bevel_dtype code_type(trial *t, const char *name) {
    return ONE_TYPE(t, name, BEVEL_UINT8, BEVEL_INT8);
}

/* Mostly over the whole range. */
const bevel_tensor *codes(trial *t, bevel_dtype type, bevel_shape shape);

double any_scale(trial *t);
const bevel_quantization *per_tensor(trial *t, bevel_dtype type, double scale);
/* Per tensor where `axis` is negative. A symmetric one has the middle code as its zero point. */
const bevel_quantization *per_axis(trial *t, bevel_dtype type, bevel_shape shape, int64_t axis,
                                   bool symmetric);

quantized quantized_input(trial *t, bevel_shape shape);

#endif
