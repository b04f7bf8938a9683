/* The rotated form of a matrix W[N][K], which withstands outliers.
 *
 * Let D be K rounded up to a multiple of 32, and R the symmetric D x D matrix that mixes a row in
 * stages, from a stride of 1 upwards. Each stage takes groups of m elements that lie a stride
 * apart, and then multiplies the stride by m. First comes m = 2, as often as that divides D, which
 * makes (a, b) into (a + b, a - b): a Hadamard transform. Then come 3, 5 and 7 likewise, which take
 * 2 / m of the group's sum from each element: a Householder reflection. R R is a multiple of the
 * identity, and R spreads a large value over the whole row, so that it no longer sets the scale.
 *
 * The form is int8 codes[N][D], float32 scales[N] and float32 terms[3][K], with
 *
 *     W[n][k] = scales[n] * (codes[n] R)[k] * factors[k] + means[k].
 *
 * The factors equalise the columns, and have random signs, or R would gather a row's mean into one
 * element. The means take out what all rows share, which in a language model's output layer is
 * large. A linear layer pads z = x * factors + shifts with zeros, and rounds z R to steps of one
 * scale for the row, within [-127, 127]. Unless the codes are precise, which is when an even
 * k's and the next add up to more than 128 in magnitude anywhere, the steps also keep the bounds of
 * gemm/bounded.h. Then
 *
 *     y[n] = (steps . codes[n]) * scales[n] * scale + (bias[n] + x . means). */
#pragma once

#include "bevel/quantized.h"
#include "core/context.h"
#include "quantized/kernels/rotate.h"

enum { BV_MOST_ROTATED_DEPTH = 1 << 16 };

typedef struct bv_rotated_matrix {
    int64_t rows, features;
    int8_t *codes;
    float *scales, *terms;
    bool is_precise; /* for bv_rotate_weights: the codes span [-127, 127], and are not bounded */
} bv_rotated_matrix;

/* Of each feature of a layer's input, in samples. */
typedef struct bv_feature_moments {
    const float *mean, *mean_square;
} bv_feature_moments;

/* Fills `rotated`, which has 1 to BV_MOST_ROTATED_DEPTH features, from dense weights. With moments,
 * the shifts centre the input, and `bias` is changed to match; without, both may be NULL. Refuses
 * weights that are not finite, or are too large to rotate. */
bevel_status bv_rotate_weights(bevel_context *context, const float *weights,
                               const bv_feature_moments *moments, float *bias,
                               const bv_rotated_matrix *rotated);

/* Whether bv_rotate_weights takes them. */
bool bv_can_rotate(const float *weights, int64_t count);

/* For an int8 matrix with any strides, whose `axis` runs along D. */
bool bv_are_codes_precise(const bv_view *codes, int axis);

typedef struct bv_unrotate_plan {
    const bv_rotate_kernels *kernels;
    bv_schedule schedule;
    int64_t scratch;
} bv_unrotate_plan;

bv_unrotate_plan bv_plan_unrotate(const bevel_context *context, int64_t rows, int64_t features);

/* Gives W, dense. */
void bv_run_unrotate(bevel_context *context, const bv_unrotate_plan *plan,
                     const bv_rotated_matrix *rotated, float *weights, void *scratch);

/* Checks types and shapes, and gives K. */
bevel_status bv_check_rotated(bevel_context *context, const bv_view *codes, const bv_view *scales,
                              const bv_view *terms, int64_t *features);
/* Those three, checked. */
bevel_status bv_view_rotated(bevel_context *context, const bevel_rotated *rotated,
                             bv_view views[3]);
