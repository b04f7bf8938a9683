/* Softmax along the rows or down the columns of a matrix of codes. */
#pragma once

#include "quantized/kernels/codes.h"

/* exp(x - highest) is 2^t, for t = steps * rate. It is scaled by 2^30, and the terms are summed as
 * integers, so that the sum does not depend on the vector width. A floor under t keeps the products
 * clear of subnormals. */
typedef struct bv_softmax_constants {
    float rate, inverse_scale;
    bv_qparams out;
    float *buffer; /* a padded row, or BV_PADDING columns */
} bv_softmax_constants;

enum { BV_SOFTMAX_POINT = 30, BV_SOFTMAX_FLOOR = -100, BV_LONGEST_SOFTMAX_COLUMN = 1000 };

/* The series of 2^f, for f within 1/2 of 0: ln(2)^n / n!, from n = 6 down. */
static const float bv_exp2_series[] = {
    1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 2.4022651e-1F, 6.9314718e-1F, 1};

typedef struct bv_softmax_kernels {
    /* In both, `out` has the stride of the rows. */
    void (*softmax_rows)(const bv_code_rows *rows, const bv_softmax_constants *softmax,
                         uint8_t *out);
    void (*softmax_columns)(const bv_code_rows *rows, const bv_softmax_constants *softmax,
                            uint8_t *out);
} bv_softmax_kernels;
