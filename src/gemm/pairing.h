/* Weights arranged so that vpmaddubsw is exact.
 *
 * The instruction adds two products of a uint8 and an int8, and clips the sum to 16 bits. Whatever
 * the activations, a set of products fits 16 bits if its weights of either sign add up to at most
 * 128. Trained weights are mostly small, so nearly every k has partners close by with which this
 * holds. Where one has none, another k is split, and what is left of that joins a later set.
 *
 * A paired strip is a series of steps. Each takes two sets from a window of 16 k, and a byte
 * shuffle both picks their activations and broadcasts them. Sets are pairs, or else pairs of pairs,
 * whose products are added in 16 bits, which saves one multiplication in four.
 *
 * Either one choice of k serves all the columns, or each lane of the shuffle makes its own for its
 * four columns. That takes a fifth more memory, and finds partners for much heavier weights. */
#ifndef BEVEL_GEMM_PAIRING_H
#define BEVEL_GEMM_PAIRING_H

#include "core/base.h"

enum { BV_WINDOW = 16, BV_WIDEST_PAIRED_STRIP = 64 };

typedef struct bv_pairing {
    int width; /* of a strip: four vectors */
    int pairs; /* in a set: 1 or 2 */
    bool by_lane;
    bool streams; /* the kernel prefetches, which costs a little where the strip is in cache */
} bv_pairing;

typedef struct bv_paired_step {
    uint32_t window;  /* its first k; all 16 lie within the depth rounded up to 16 */
    uint8_t picks[4]; /* unless they are by lane */
} bv_paired_step;

/* This header, then `room` times what a step loads, then a bv_paired_step for each step. For each
 * pair a step loads weights as [width][4] and, if they are by lane, a vector of picks. */
typedef struct bv_paired_strip {
    bv_pairing form;
    int64_t steps, room;
    _Alignas(BV_CACHE_LINE) int8_t loads[];
} bv_paired_strip;

static inline int64_t bv_pair_bytes(bv_pairing form) {
    return (4 + form.by_lane) * (int64_t)form.width;
}

static inline const bv_paired_step *bv_paired_steps(const bv_paired_strip *strip) {
    return (const bv_paired_step *)(strip->loads +
                                    strip->room * strip->form.pairs * bv_pair_bytes(strip->form));
}

static inline int64_t bv_paired_strip_bytes(bv_pairing form, int64_t room) {
    const int64_t step_bytes = form.pairs * bv_pair_bytes(form) + (int64_t)sizeof(bv_paired_step);
    return bv_round_up((int64_t)sizeof(bv_paired_strip) + room * step_bytes, BV_CACHE_LINE);
}

/* `weights` is dense [columns][depth], with at most `width` columns. Returns the number of steps,
 * and fills `strip` unless that is NULL. Its form and room must be set. */
int64_t bv_pair_up(bv_pairing form, const int8_t *weights, int64_t columns, int64_t depth,
                   bv_paired_strip *strip);
void bv_unpack_paired(const bv_paired_strip *strip, int64_t columns, int64_t depth,
                      int8_t *weights);

#endif
