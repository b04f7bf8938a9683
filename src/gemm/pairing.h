/* Weights arranged so that vpmaddubsw is exact.
 *
 * The instruction adds two products of a uint8 and an int8, and clips the sum to 16 bits. Whatever
 * the activations, that cannot happen if the two weights add up to at most 128 in magnitude.
 * Trained weights are mostly small, so nearly every k has a partner close by with which this holds
 * in all the columns of a strip. A k without one takes as much of another as fits, and what is left
 * of that is small enough to pair again.
 *
 * A paired strip is a series of steps. Each takes four k, as two pairs, from a window of 16, and
 * one byte shuffle both picks their activations and broadcasts them. */
#ifndef BEVEL_GEMM_PAIRING_H
#define BEVEL_GEMM_PAIRING_H

#include "core/base.h"

enum { BV_WINDOW = 16, BV_NO_PICK = 0x80 /* the shuffle gives 0 */, BV_WIDEST_PAIRED_STRIP = 64 };

typedef struct bv_paired_step {
    uint32_t window; /* its first k; all 16 lie within the depth rounded up to 16 */
    uint8_t picks[4];
} bv_paired_step;

/* This header, then the weights as [room][width][4], then a bv_paired_step for each step. */
typedef struct bv_paired_strip {
    int64_t steps, room;
    _Alignas(BV_CACHE_LINE) int8_t weights[];
} bv_paired_strip;

static inline const bv_paired_step *bv_paired_steps(const bv_paired_strip *strip, int width) {
    return (const bv_paired_step *)(strip->weights + strip->room * width * 4);
}

static inline int64_t bv_paired_strip_bytes(int64_t steps, int width) {
    const int64_t step_bytes = 4 * (int64_t)width + (int64_t)sizeof(bv_paired_step);
    return bv_round_up((int64_t)sizeof(bv_paired_strip) + steps * step_bytes, BV_CACHE_LINE);
}

/* `weights` is dense [columns][depth], with at most `width` columns. */
int64_t bv_count_paired_steps(const int8_t *weights, int64_t columns, int64_t depth);
void bv_pack_paired(const int8_t *weights, int64_t columns, int64_t depth, int width, int64_t room,
                    bv_paired_strip *strip);
void bv_unpack_paired(const bv_paired_strip *strip, int width, int64_t columns, int64_t depth,
                      int8_t *weights);

#endif
