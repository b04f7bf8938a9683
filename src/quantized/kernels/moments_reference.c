#include "quantized/kernels/moments.h"

static void add_code(bv_moments moments, int64_t index, int code) {
    moments.sums[index] += code;
    if (moments.squares)
        moments.squares[index] += code * code;
}

static void sum_rows(const bv_code_rows *rows, bv_moments of_rows) {
    for (int64_t r = 0; r < rows->count; r++) {
        of_rows.sums[r] = 0;
        if (of_rows.squares)
            of_rows.squares[r] = 0;
        for (int64_t c = 0; c < rows->columns; c++)
            add_code(of_rows, r, bv_code_at(rows, r, c));
    }
}

static void sum_columns(const bv_code_rows *rows, bv_moments of_columns) {
    for (int64_t r = 0; r < rows->count; r++)
        for (int64_t c = 0; c < rows->columns; c++)
            add_code(of_columns, c, bv_code_at(rows, r, c));
}

const bv_moments_kernels bv_moments_kernels_scalar = {sum_rows, sum_columns};
