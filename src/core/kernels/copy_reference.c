#include "core/copy.h"

static void widen(bv_type half, const void *from, int64_t count, void *to) {
    for (int64_t i = 0; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, (const char *)from + 2 * i, sizeof bits);
        const float x = half == BV_F16 ? bv_from_f16(bits) : bv_from_bf16(bits);
        memcpy((char *)to + 4 * i, &x, sizeof x);
    }
}

static void narrow(bv_type half, const void *from, int64_t count, void *to) {
    for (int64_t i = 0; i < count; i++) {
        float x;
        memcpy(&x, (const char *)from + 4 * i, sizeof x);
        const uint16_t bits = half == BV_F16 ? bv_to_f16(x) : bv_to_bf16(x);
        memcpy((char *)to + 2 * i, &bits, sizeof bits);
    }
}

static void copy_rows(const void *from, int64_t from_stride, int64_t rows, int64_t bytes, void *to,
                      int64_t to_stride) {
    for (int64_t r = 0; r < rows; r++)
        memcpy((char *)to + r * to_stride, (const char *)from + r * from_stride, bytes);
}

static void transpose(const void *from, int64_t from_stride, int64_t rows, int64_t columns,
                      void *to, int64_t to_stride) {
    for (int64_t c = 0; c < columns; c++)
        for (int64_t r = 0; r < rows; r++)
            memcpy((char *)to + c * to_stride + 4 * r, (const char *)from + r * from_stride + 4 * c,
                   4);
}

const bv_copy_kernels bv_copy_kernels_scalar = {widen, narrow, copy_rows, transpose};
