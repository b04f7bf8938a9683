/* Rows on their way into and out of the form of quantized/rotation.h, with the same bits on every
 * tier. A row in between has bv_rotated_room floats. */
#pragma once

#include "gemm/bounded.h"

enum bv_rotation_term { BV_FACTORS, BV_SHIFTS, BV_MEANS, BV_ROTATION_TERMS };

static inline int64_t bv_rotated_depth(int64_t features) {
    return bv_round_up(features, BV_BOUNDED_GROUP);
}

static inline int64_t bv_rotated_room(int64_t features) { return bv_round_up(features, 64); }

typedef struct bv_rotation {
    int64_t features;
    const float *factors, *shifts, *means; /* the last may be NULL for zeros */
    bool is_precise;                       /* then no norm is needed */
} bv_rotation;

static inline bv_rotation bv_rotation_of(int64_t features, const float *terms) {
    return (bv_rotation){features, terms + BV_FACTORS * features, terms + BV_SHIFTS * features,
                         terms + BV_MEANS * features};
}

/* What a rotated row's scale is chosen from. */
typedef struct bv_rotated_extent {
    float peak;   /* the largest magnitude; not finite if any value is not */
    float norm;   /* the largest of any set of gemm/bounded.h, or a bound on that */
    float offset; /* x . means */
} bv_rotated_extent;

typedef struct bv_rotate_kernels {
    /* z = (x * factors + shifts) R. */
    bv_rotated_extent (*rotate)(const bv_rotation *rotation, const float *x, float *z);
    /* codes = (round(z * factor) + 128) ^ flip, where those fit. It may write a whole room. */
    void (*round)(const float *z, int64_t depth, float factor, uint8_t flip, uint8_t *codes);
    /* x = scale * (codes R) * factors + means, by way of z. */
    void (*unrotate)(const bv_rotation *rotation, const int8_t *codes, float scale, float *z,
                     float *x);
} bv_rotate_kernels;
