#include "core/kernels/transpose.h"

static void transpose(const uint8_t *from, int64_t from_stride, const uint8_t *from_end,
                      int64_t rows, int64_t columns, uint8_t *to, int64_t to_stride) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            to[c * to_stride + r] = from[r * from_stride + c];
}

const bv_transpose_kernels bv_transpose_kernels_scalar = {transpose};
