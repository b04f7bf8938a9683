#include "quantized/kernels/top_k.h"

static int64_t select_highest(const bv_code_rows *row, int64_t k, int64_t *places) {
    int64_t counts[256] = {0}, ties = k, listed = 0;
    for (int64_t c = 0; c < row->columns; c++)
        counts[bv_code_at(row, 0, c)]++;
    int least = 255;
    for (; counts[least] < ties; least--)
        ties -= counts[least];
    for (int64_t c = 0; c < row->columns && listed < k; c++)
        if (bv_code_at(row, 0, c) > least || (bv_code_at(row, 0, c) == least && ties-- > 0))
            places[listed++] = c;
    return listed;
}

const bv_top_k_kernels bv_top_k_kernels_scalar = {select_highest};
