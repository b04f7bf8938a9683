/* Codes that are bounded so that sums of 16 products fit 16 bits.
 *
 * Without VNNI, widening each pair of products to 32 bits costs as much as making it. Of each group
 * of 32 k, a 16-bit lane of vpmaddubsw sees the set whose k mod 4 is 0 or 1, or the other set. By
 * the Cauchy-Schwarz inequality, that set's sum is at most the product of the two sides' Euclidean
 * norms. If that fits, the lane may wrap on the way, and is widened once for eight instructions.
 *
 * Values near a normal distribution lose about half a bit to these bounds. The sums are exact, so
 * every other kernel gives the same ones. */
#pragma once

#include "core/base.h"

enum {
    BV_BOUNDED_GROUP = 32,
    /* Of a set of steps: 160 * 204 < 2^15. */
    BV_MOST_WEIGHT_NORM = 160,
    BV_MOST_ACTIVATION_NORM = 204,
    /* The magnitude of the sum of an even k's weight and the next: the instruction saturates. */
    BV_MOST_PAIR_SUM = 128,
};

/* For each group, a strip has int16 [width][2], with which each set's sum starts in order to cancel
 * the activations' zero point of 128, and then weights as [8][width][4]. */
static inline int64_t bv_bounded_group_bytes(int64_t width) {
    return (4 + BV_BOUNDED_GROUP) * width;
}

/* `count` is a multiple of the group, as is `depth` below. */
bool bv_are_weights_bounded(const int8_t *weights, int64_t count);

/* `weights` is dense [columns][depth], with at most `width` columns. */
void bv_pack_bounded(int64_t width, int64_t columns, int64_t depth, const int8_t *weights,
                     char *strip);
void bv_unpack_bounded(int64_t width, int64_t columns, int64_t depth, const char *strip,
                       int8_t *weights);
