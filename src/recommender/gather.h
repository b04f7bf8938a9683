/* From a chunk of a request's samples to their x. */
#pragma once

#include "embedding/lookup.h"
#include "recommender/model.h"
#include "recommender/request.h"

/* The lookup gets a batch of its own for each chunk: the keys in the model's order, and rows in
 * place of raw ids. The bottom's output joins it as one more table, read by key 0, so that it
 * writes all of x at once. */
typedef struct bv_chunk_gather {
    const bevel_model *model;
    const bv_snapshot *snapshot;
    const bv_model_request *request;
    bv_embedding_collection collection;
    int64_t *key_of_feature;
    /* With inverse indices a chunk takes each bag once. For each of the request's bags this has
     * 1 + the first sample of the last chunk that took it + its number there. */
    int64_t *taken;
    bool *seen_before; /* each of the chunk's bags, by an earlier chunk */
    int64_t bad_ids;

    bv_keyed_batch chunk; /* whose lists the next two lines fill */
    int64_t *first_bag, *offsets, *inverse, *ids;
    float *weights;
    int64_t *sources; /* where each bag starts in the request */
} bv_chunk_gather;

/* Matches the keys and checks the tables, once for a request. Each chunk's bottom output will be in
 * `bottom`, which is [most_samples][dim]. */
bevel_status bv_gather_begin(bevel_context *context, const bevel_model *model,
                             const bv_snapshot *snapshot, const bv_model_request *request,
                             int64_t most_samples, const float *bottom, bv_chunk_gather *gather);

/* `x` is [samples][1 + features][dim]. Chunks differ in their offsets, so each plans its lookup. */
bevel_status bv_gather_x(bevel_context *context, bv_chunk_gather *gather, int64_t first,
                         int64_t samples, float *x);
