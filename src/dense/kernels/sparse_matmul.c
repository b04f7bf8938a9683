/* A register tile is one row by eight vectors, so each multiply-add loads its own weights, from a
 * part of B that stays in L1. Tiers with more arithmetic for each load would gain less. */
#include "dense/kernels/sparse_matmul.h"

#include "dense/kernels/activate.h"

enum {
    VECTORS = BV_SPARSE_COLUMNS / V_LANES,
    PANELS = BV_SPARSE_COLUMNS / BV_PANEL,
    PANEL_VECTORS = BV_PANEL / V_LANES,
    SAMPLE_STEP = 8, /* in rows */
    /* In tenths of a cycle, as measured on Zen 3. A mask's is mostly its mispredicted branch. */
    TERM_COST = 49,
    MASK_COST = 500,
    DENSE_TERM_COST = 43,
};

BV_INLINE const float *run_of(const bv_matmul_block *block, int64_t row, int64_t run) {
    return block->a_runs ? block->a_runs[row * block->runs + run]
                         : block->a + row * block->a_stride;
}

/* ---- Masks ---- */

BV_INLINE uint64_t mask_of(const float *a, int64_t count) {
    uint64_t mask = 0;
    BV_UNROLL
    for (int k = 0; k < BV_SPARSE_DEPTH; k += V_LANES)
        if (k < count)
            mask |= (uint64_t)vi32_signs(vf32_load_part(a + k, count - k) != 0) << k;
    return mask;
}

/* Returns how many bits it set. */
BV_INLINE int64_t mark_row(const bv_matmul_block *block, int64_t depth, int64_t row,
                           uint64_t *masks) {
    const int64_t rows = block->rows;
    int64_t count = 0;
    for (int64_t run = 0; run < block->runs; run++) {
        const float *a = run_of(block, row, run);
        for (int64_t k = 0; k < depth; k += BV_SPARSE_DEPTH, masks += rows) {
            masks[row] = depth - k >= BV_SPARSE_DEPTH ? mask_of(a + k, BV_SPARSE_DEPTH)
                                                      : mask_of(a + k, depth - k);
            count += __builtin_popcountll(masks[row]);
        }
    }
    return count;
}

static bool mark(const bv_matmul_block *block, uint64_t *masks) {
    const int64_t depth = block->depth / block->runs;
    int64_t count = 0;
    for (int64_t row = 0; row < block->rows; row += SAMPLE_STEP)
        count += mark_row(block, depth, row, masks);
    const int64_t sampled = bv_ceil_div(block->rows, SAMPLE_STEP);
    const int64_t overhead = bv_masks_per_row(block->depth, block->runs) * MASK_COST;
    if (count * TERM_COST > sampled * (block->depth * DENSE_TERM_COST - overhead))
        return false;
    for (int64_t row = 0; row < block->rows; row++)
        if (row % SAMPLE_STEP != 0)
            mark_row(block, depth, row, masks);
    return true;
}

/* ---- Products ---- */

BV_INLINE void activate_row(const bv_activation *activation, vf32 *sums) {
    if (activation->kind == BV_ACTIVATION_NONE)
        return;
    vf32 spilled[VECTORS];
    BV_UNROLL
    for (int v = 0; v < VECTORS; v++)
        if (activation->kind == BV_ACTIVATION_CLAMP)
            sums[v] = vf32_clamp(sums[v], activation->alpha, activation->beta);
        else
            spilled[v] = sums[v];
    if (__builtin_expect(activation->kind == BV_ACTIVATION_CLAMP, 1))
        return;
    activate_vectors(*activation, spilled, VECTORS);
    BV_UNROLL
    for (int v = 0; v < VECTORS; v++)
        sums[v] = spilled[v];
}

BV_INLINE bool has_negative_zero(const vf32 *sums) {
    vi32 found = {0};
    BV_UNROLL
    for (int v = 0; v < VECTORS; v++)
        found |= (vi32)sums[v] == INT32_MIN;
    return vi32_signs(found) != 0;
}

BV_INLINE void finish_row(const bv_matmul_block *block, int64_t row, vf32 *sums) {
    activate_row(&block->activation, sums);
    if (block->residual) {
        const float *residual = block->residual + row * block->residual_stride;
        BV_UNROLL
        for (int64_t v = 0; v < VECTORS; v++)
            sums[v] += vf32_load(residual + v * V_LANES);
    }
    activate_row(&block->after, sums);
    float *c = block->c + row * block->c_stride;
    BV_UNROLL
    for (int64_t v = 0; v < VECTORS; v++)
        vf32_store(c + v * V_LANES, sums[v]);
}

/* The terms of one mask, for every row. */
typedef struct part {
    const uint64_t *masks;
    int64_t run, k;
    const float *b, *next_b;
    const float *start; /* the sums so far, or the bias for every row */
    int64_t start_stride;
} part;

BV_INLINE int64_t multiply_part(const bv_matmul_block *block, part p, bool is_last) {
    const int64_t rows = block->rows, stride = block->panel_stride;
    const int64_t pace = rows > 1 ? bv_ceil_div(BV_SPARSE_DEPTH, rows) : 0;
    const float *panels[PANELS];
    BV_UNROLL
    for (int i = 0; i < PANELS; i++)
        panels[i] = p.b + i * stride;
    for (int64_t row = 0, fetched = 0; row < rows; row++, p.start += p.start_stride) {
        vf32 sums[VECTORS];
        BV_UNROLL
        for (int64_t v = 0; v < VECTORS; v++)
            sums[v] = vf32_load(p.start + v * V_LANES);
        for (const int64_t end = bv_min(fetched + pace, BV_SPARSE_DEPTH); fetched < end;
             fetched++) {
            BV_UNROLL
            for (int i = 0; i < PANELS; i++)
                __builtin_prefetch(p.next_b + i * stride + fetched * BV_PANEL, 0, 2);
        }
        const float *a = run_of(block, row, p.run) + p.k;
        for (uint64_t mask = p.masks[row]; mask; mask &= mask - 1) {
            uint64_t k = (unsigned)__builtin_ctzll(mask);
            const vf32 x = vf32_splat(a[k]);
            k *= BV_PANEL;
            __asm__("" : "+r"(k)); /* so that it is each load's index, and not added four times */
            BV_UNROLL
            for (int64_t v = 0; v < VECTORS; v++)
                sums[v] = vf32_fma(
                    x, vf32_load(panels[v / PANEL_VECTORS] + k + v % PANEL_VECTORS * V_LANES),
                    sums[v]);
        }
        if (is_last) {
            if (has_negative_zero(sums))
                return row;
            finish_row(block, row, sums);
            continue;
        }
        float *kept = block->sums + row * BV_SPARSE_COLUMNS;
        BV_UNROLL
        for (int64_t v = 0; v < VECTORS; v++)
            vf32_store(kept + v * V_LANES, sums[v]);
    }
    return rows;
}

static int64_t multiply(const bv_matmul_block *block, const uint64_t *masks) {
    BV_ASSERT(block->columns == BV_SPARSE_COLUMNS && block->depth > 0 && !block->start);
    static const float zeros[BV_SPARSE_COLUMNS];
    const int64_t depth = block->depth / block->runs;
    part p = {masks, .b = block->b, .start = block->bias ? block->bias : zeros};
    for (;; p.masks += block->rows) {
        const int64_t count = bv_min(BV_SPARSE_DEPTH, depth - p.k);
        const bool ends_run = p.k + count == depth;
        if (ends_run && p.run + 1 == block->runs)
            break;
        p.next_b = p.b + count * BV_PANEL;
        multiply_part(block, p, false);
        p = (part){p.masks,  p.run + ends_run,     ends_run ? 0 : p.k + count,
                   p.next_b, .start = block->sums, .start_stride = BV_SPARSE_COLUMNS};
    }
    p.next_b = block->b + PANELS * block->panel_stride;
    return multiply_part(block, p, true);
}

const bv_sparse_matmul_kernel BV_TIERED(bv_sparse_matmul_kernel) = {mark, multiply};
