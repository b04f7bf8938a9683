/* int8 products on x86 without VNNI, for unsigned codes that are mostly small, as after a ReLU.
 *
 * As in bounded.h, a 16-bit lane sums a set of 16 products. With no negative code, that sum lies
 * between those of the positive weights alone and of the negative ones. So it fits if each of those
 * parts has a norm of at most 128, and the codes have one below 256. The weights are made so, and
 * the rows of A are checked. A large row becomes two small ones, of its high six bits and its low
 * two, so sums are exact for any codes, and at worst take twice as long. */
#pragma once

#include "gemm/bounded.h"
#include "gemm/gemm.h"

enum { BV_MOST_PART_NORM = 128, BV_MOST_SMALL_NORM = 255 };

/* The largest squared norm of the positive or the negative weights of any set of one column. */
int32_t bv_largest_part(const int8_t *weights, int64_t depth);

typedef struct bv_small_codes_kernels {
    bv_int8_gemm gemm;
    /* Lists the rows in which some set may be too large, and returns their count. */
    int64_t (*find_large_rows)(const char *a, int64_t a_stride, int64_t rows, int64_t depth,
                               int32_t *large);
} bv_small_codes_kernels;

/* These use the workspace, which is free once a source has returned. */
void bv_reserve_large_rows(bv_gemm *gemm);
/* The work of `inspect`. */
void bv_split_large_rows(const bv_small_codes_kernels *kernels, const bv_gemm_block *block,
                         bv_gemm_strip *rows);
/* Gives the block's rows their own sums, after a strip has been multiplied. */
void bv_join_large_rows(const bv_gemm_block *block, const bv_gemm_strip *strip);
