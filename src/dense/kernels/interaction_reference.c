#include <math.h>

#include "dense/kernels/interaction.h"

// NOLINTNEXTLINE(readability-non-const-parameter): the vector tiers write to `panel`
static void dot_pairs(const float *first, const float *others, int64_t count, int64_t dim,
                      float *panel, float *out) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t j = i + 1; j < count; j++) {
            const float *left = i == 0 ? first : others + (i - 1) * dim;
            float sum = 0;
            for (int64_t k = 0; k < dim; k++)
                sum = fmaf(left[k], others[(j - 1) * dim + k], sum);
            *out++ = sum;
        }
}

static void cross(const float *x, const float *gate, const float *y, int64_t count, float *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = fmaf(x[i], gate[i], y[i]);
}

const bv_interaction_kernels BV_TIERED(bv_interaction_kernels) = {dot_pairs, cross};
