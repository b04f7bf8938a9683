/* From some samples of a request to their x. */
#ifndef BEVEL_MODEL_GATHER_H
#define BEVEL_MODEL_GATHER_H

#include "model/model.h"
#include "model/request.h"

/* The lookup gets a batch of its own for each chunk of samples: the keys in the model's order, and
 * rows in place of raw ids. Its key 0 names the rows of the bottom's output. */
typedef struct bv_gather {
    const bevel_model *model;
    const bv_request *request;
    int64_t *key_of_feature;
    /* With inverse indices a chunk takes each bag once. For each of the request's bags this has
     * 1 + the first sample of the last chunk that took it + its number there. */
    int64_t *taken;
    bool *seen_before; /* each of the chunk's bags, by an earlier chunk */
    bevel_table *tables;
    int64_t bad_ids;

    /* Of the chunk. */
    int64_t *first_bag, *bags_of_key; /* for each key, and the former one past the last */
    int64_t *offsets, *sources;       /* where each bag starts here, and in the request */
    int64_t *inverse, *ids;
    float *weights;
} bv_gather;

/* Matches the keys, and takes scratch memory for chunks of at most `most_samples`. */
bevel_status bv_gather_begin(bevel_context *context, const bevel_model *model,
                             const bv_request *request, int64_t most_samples, bv_gather *gather);

/* `bottom` is [samples][dim], and `x` is [samples][1 + features][dim]. The scratch memory must be
 * held, and stays so. */
bevel_status bv_gather_x(bevel_context *context, bv_gather *gather, int64_t first, int64_t samples,
                         const float *bottom, float *x);

#endif
