#include "gemm/small_codes.h"

enum { GROUP = BV_BOUNDED_GROUP, LOW_BITS = 2 };

int32_t bv_largest_part(const int8_t *weights, int64_t depth) {
    int32_t largest = 0;
    for (int64_t k = 0; k < depth; k += GROUP) {
        int8_t group[GROUP] = {0};
        int32_t up[4] = {0}, all[4] = {0};
        if (k + GROUP <= depth)
            memcpy(group, weights + k, GROUP);
        else
            memcpy(group, weights + k, depth - k);
        for (int quad = 0; quad < GROUP; quad += 4)
            for (int i = 0; i < 4; i++) {
                const int32_t square = group[quad + i] * group[quad + i];
                up[i] += group[quad + i] > 0 ? square : 0;
                all[i] += square;
            }
        for (int i = 0; i < 4; i += 2) {
            const int32_t positive = up[i] + up[i + 1], negative = all[i] + all[i + 1] - positive;
            largest = (int32_t)bv_max(largest, bv_max(positive, negative));
        }
    }
    return largest;
}

/* ---- The workspace has the list of large rows, and then A and C with a row more for each. ---- */

static int64_t stride_for(int64_t depth) {
    return (bv_ceil_div(depth, BV_CACHE_LINE) | 1) * BV_CACHE_LINE;
}

void bv_reserve_large_rows(bv_gemm *gemm) {
    const int64_t c_stride = (int64_t)gemm->kernel->tile_columns * gemm->kernel->c_size;
    gemm->workspace_bytes = bv_max(gemm->workspace_bytes, BV_CACHE_LINE);
    gemm->workspace_row_bytes = (int64_t)sizeof(int32_t) + 2 * (stride_for(gemm->depth) + c_stride);
}

static void split_row(uint8_t *restrict row, int64_t depth, uint8_t *restrict low) {
    for (int64_t k = 0; k < depth; k++) {
        low[k] = row[k] & ((1 << LOW_BITS) - 1);
        row[k] >>= LOW_BITS;
    }
}

void bv_split_large_rows(const bv_small_codes_kernels *kernels, const bv_gemm_block *block,
                         bv_gemm_strip *rows) {
    const int64_t depth = block->depth, stride = stride_for(depth);
    int32_t *large = block->workspace;
    const int64_t count =
        kernels->find_large_rows(rows->a, rows->a_stride, block->rows, depth, large);
    if (count == 0)
        return;
    uint8_t *a = (uint8_t *)large + bv_round_up(count * (int64_t)sizeof *large, BV_CACHE_LINE);
    for (int64_t r = 0; r < block->rows; r++)
        memcpy(a + r * stride, rows->a + r * rows->a_stride, depth);
    for (int64_t i = 0; i < count; i++)
        split_row(a + large[i] * stride, depth, a + (block->rows + i) * stride);
    rows->rows += count;
    rows->a = (const char *)a;
    rows->a_stride = stride;
    rows->c = a + rows->rows * stride;
}

void bv_join_large_rows(const bv_gemm_block *block, const bv_gemm_strip *strip) {
    const int32_t *large = block->workspace;
    for (int64_t r = block->rows, columns = strip->columns; r < strip->rows; r++) {
        const uint32_t *restrict low = (const uint32_t *)((char *)strip->c + r * strip->c_stride);
        uint32_t *restrict sums = (uint32_t *)((char *)strip->c + *large++ * strip->c_stride);
        for (int64_t n = 0; n < columns; n++)
            sums[n] = (sums[n] << LOW_BITS) + low[n];
    }
}
