/* The loops from rows of words to rows of results. Where a value takes two words, the second is
 * BV_MOST_BLOCKS after the first, as in bv_blocks. No row is longer than that, unless it says so.
 */
#ifndef BEVEL_RANDOM_TRANSFORM_KERNELS_H
#define BEVEL_RANDOM_TRANSFORM_KERNELS_H

#include "core/types.h"
#include "random/blocks.h"

/* lowest + x mod (span + 1) */
typedef struct bv_integer_range {
    int64_t lowest;
    uint64_t span;
} bv_integer_range;

typedef struct bv_transform_kernels {
    void (*uniform_float)(const uint32_t *words, int64_t count, const bv_affine *map, float *out);
    void (*uniform_double)(const uint32_t *words, int64_t count, const bv_affine *map, double *out);
    /* For the 16-bit floats, in place: values equal to `end` become `start`. */
    void (*wrap_halves)(uint16_t *values, int64_t count, uint16_t end, uint16_t start);
    /* From all four lanes. */
    void (*normal_double)(const uint32_t *words, int64_t count, const bv_affine *map, double *sines,
                          double *cosines);

    /* From one word each, and from two. */
    void (*narrow_integers)(const uint32_t *words, int64_t count, bv_integer_range range,
                            int64_t *out);
    void (*wide_integers)(const uint32_t *words, int64_t count, bv_integer_range range,
                          int64_t *out);
    /* To any type but the 16-bit floats. */
    void (*convert_integers)(const int64_t *values, int64_t count, bv_type type, void *out);

    /* The rest take rows of any length. */

    /* Elements of `size` bytes: the bits `one`, 1 for bytes, where a word is below the threshold,
     * and else 0. */
    void (*mark_below)(const uint32_t *words, int64_t count, uint32_t threshold, int64_t size,
                       uint64_t one, void *out);
    /* These change each word to 0 where it is a success, and otherwise to 1. `p` is a row of
     * BV_F32 or BV_F64. */
    void (*try_double)(uint32_t *words, int64_t count, double p);
    void (*try_each)(uint32_t *words, int64_t count, bv_type type, const void *p);
    bool (*are_probabilities)(bv_type type, const void *p, int64_t count);

    /* x * mask * scale for BV_F32 or BV_F64, in that order. A mask is 0 or anything else. */
    void (*scale_masked)(bv_type type, const void *x, const uint8_t *mask, int64_t count,
                         double scale, void *out);
    /* The first `width` words of each block in turn: 2, 4, or 8 from blocks[0] and blocks[1]. */
    void (*interleave)(const bv_blocks *blocks, int64_t count, int width, uint32_t *out);
} bv_transform_kernels;

#endif
