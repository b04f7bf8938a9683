/* The loops from rows of words to rows of results. Where a value takes two words, the second is
 * in the next lane of a bv_philox_blocks. */
#ifndef BEVEL_RANDOM_KERNELS_TRANSFORM_H
#define BEVEL_RANDOM_KERNELS_TRANSFORM_H

#include "core/kernels/philox.h"
#include "core/types.h"

/* lowest + x mod (span + 1) */
typedef struct bv_integer_range {
    int64_t lowest;
    uint64_t span;
} bv_integer_range;

typedef struct bv_transform_kernels {
    void (*uniform_double)(const uint32_t *words, int64_t count, const bv_variate_map *map,
                           double *out);
    /* For the 16-bit floats, in place: values equal to `end` become `start`. */
    void (*wrap_halves)(uint16_t *values, int64_t count, uint16_t end, uint16_t start);
    /* From all four lanes. */
    void (*normal_double)(const uint32_t *words, int64_t count, const bv_variate_map *map,
                          double *sines, double *cosines);

    /* From one word each, and from two. */
    void (*narrow_integers)(const uint32_t *words, int64_t count, bv_integer_range range,
                            int64_t *out);
    void (*wide_integers)(const uint32_t *words, int64_t count, bv_integer_range range,
                          int64_t *out);
    void (*convert_integers)(const int64_t *values, int64_t count, bv_type type, void *out);

    /* Elements of `size` bytes: the bits `one` where a word is below the threshold, and else 0. */
    void (*mark_below)(const uint32_t *words, int64_t count, uint32_t threshold, int64_t size,
                       uint64_t one, void *out);
    /* These change each word to 0 where it is a success, and otherwise to 1. */
    void (*try_double)(uint32_t *words, int64_t count, double p);
    void (*try_each)(uint32_t *words, int64_t count, bv_type type, const void *p);
    bool (*are_probabilities)(bv_type type, const void *p, int64_t count);

    /* x * mask * scale, in that order. A mask is 0 or anything else. */
    void (*scale_masked)(bv_type type, const void *x, const uint8_t *mask, int64_t count,
                         double scale, void *out);
} bv_transform_kernels;

#endif
