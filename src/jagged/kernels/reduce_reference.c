/* Reductions, one element at a time. */
#include <math.h>

#include "core/element.h"
#include "jagged/kernels/reduce.h"

static bool reduce_column(bevel_reduction reduction, const element *x, int64_t stride,
                          int64_t length, element *out) {
    if (reduction == BEVEL_REDUCE_MIN || reduction == BEVEL_REDUCE_MAX) {
        *out = length > 0 ? x[0] : 0;
        for (int64_t i = 1; i < length; i++)
            if (isnan((double)x[i * stride]) ||
                (reduction == BEVEL_REDUCE_MIN ? x[i * stride] < *out : x[i * stride] > *out))
                *out = x[i * stride];
        return true;
    }
#if BV_ELEMENT_IS_FLOAT
    double sum = 0;
    for (int64_t i = 0; i < length; i++)
        sum += x[i * stride];
    *out = (element)(reduction == BEVEL_REDUCE_MEAN && length > 0 ? sum / (double)length : sum);
    return true;
#else
    bool exact = true;
    *out = 0;
    for (int64_t i = 0; i < length; i++)
        exact &= !__builtin_add_overflow(*out, x[i * stride], out);
    return exact;
#endif
}

static bool reduce(bevel_reduction reduction, bv_segment_values values, const int64_t *bounds,
                   int64_t count, void *out) {
    bool exact = true;
    for (int64_t i = 0; i < count; i++)
        for (int64_t c = 0; c < values.width; c++)
            exact &= reduce_column(
                reduction, (const element *)values.data + bounds[i] * values.width + c,
                values.width, bounds[i + 1] - bounds[i], (element *)out + i * values.width + c);
    return exact;
}

#if BV_ELEMENT_IS_FLOAT
#include "jagged/kernels/softmax.h"

static void exponentiate(bv_segment_values values, const int64_t *bounds, int64_t count,
                         const void *of_segments, void *out) {
    element *x = out;
    apply_per_segment(values.data, values.width, bounds, count, of_segments, false, x);
    for (int64_t at = bounds[0] * values.width; at < bounds[count] * values.width; at++)
        x[at] = (element)exp((double)x[at]);
}

const bv_segment_reduce_kernels BV_TIERED(BV_TYPED(bv_segment_reduce_kernels)) = {
    reduce, exponentiate, divide};
#else
const bv_segment_reduce_kernels BV_TIERED(BV_TYPED(bv_segment_reduce_kernels)) = {.reduce = reduce};
#endif
