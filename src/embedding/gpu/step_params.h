/* What the host and the kernels of a training step share.
 *
 * As on the CPU, each id of each feature is a contribution, and a stable sort by row brings those
 * of a row together. The rows of all trained tables are ranked in one sequence. One team then sums
 * a row's contributions in order and updates it, so tables are only loaded and stored, and any
 * memory that the device can address will do. */
#ifndef BEVEL_EMBEDDING_GPU_STEP_PARAMS_H
#define BEVEL_EMBEDDING_GPU_STEP_PARAMS_H

#include "embedding/gpu/feature.h"
#include "embedding/gpu/sort_params.h"

/* Words of scratch that kernels set when they refuse the step, before any row has changed. */
enum { BV_BAD_BATCH, BV_BAD_ID, BV_REFUSALS };

/* The CPU's dot products have so many chains. */
enum { BV_DOT_CHAINS = 16 };

typedef struct bv_gpu_contribution {
    int64_t gradient; /* where its bag's starts */
    float weight;
    int32_t place; /* in its bag, if that takes maxima, and otherwise -1 */
} bv_gpu_contribution;

/* Features are in the collection's order, and their items are their bags. */
typedef struct bv_gpu_listing {
    bv_gpu_bounds bags;
    int64_t feature_bags;         /* of all features */
    int64_t samples, width, keys; /* with inverse indices: the result's shape, and the batch's */
    int64_t nowhere;              /* the rank of a contribution to no row */
    int32_t features, most, index_bits, sample_index_bits, widest;
    int32_t wide_ids, wide_lengths, wide_inverse, pooled;
    int32_t reports_bad_ids, reads_row_0, bad_inverse;
} bv_gpu_listing;

typedef struct bv_gpu_trained {
    int64_t first_key, rows;
    int64_t table, row_stride, column_stride, state; /* in bytes; the two from the launch's bases */
    int64_t first_row;                               /* these two key its noise */
    uint32_t id;
    int32_t dim, type, access, state_width, state_access;
} bv_gpu_trained;

typedef struct bv_gpu_update {
    uint64_t seed;
    uint32_t noise_step;
    int32_t most, index_bits, tables;
    int32_t team_bits, blocks; /* a thread has four columns of each block */
    int32_t sums_vectors;      /* gradients are aligned quads, and no feature takes maxima */
    int32_t has_mean, has_squares, is_rowwise, dithers;
    float rate, epsilon, mean_share, square_share;
    float shrink, decay; /* w *= shrink, and g += decay * w unless that is 0 */
} bv_gpu_update;

#endif
