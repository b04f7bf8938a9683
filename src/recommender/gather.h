/* From a chunk of a request's samples to an input of the network. */
#pragma once

#include "embedding/lookup.h"
#include "recommender/model.h"
#include "recommender/request.h"

/* A request whose keys have been matched. */
typedef struct bv_matched_request {
    const bevel_model *model;
    const bv_snapshot *snapshot;
    const bv_keyed_batch *batch;
    int64_t *given_key; /* for each of the model's */
    /* Where samples share bags whose bad ids are counted: the first sample of each bag. */
    int64_t *first_samples;
} bv_matched_request;

bevel_status bv_match_request(bevel_context *context, const bevel_model *model,
                              const bv_snapshot *snapshot, const bv_model_request *request,
                              bv_matched_request *matched);

/* An input gets a batch of its own for each chunk: a key for each of its readers, and for a lookup
 * rows in place of raw ids. */
typedef struct bv_chunk_gather {
    const bv_matched_request *request;
    const bv_model_input *input;
    bv_embedding_collection collection; /* only for a lookup */
    bool is_weighted, maps_ids;
    /* With inverse indices, a pooled lookup takes each bag once in a chunk. For each reader's bags
     * in the request this has 1 + the first sample of the last chunk that took it + its number
     * there. */
    int64_t **taken;
    bool *seen_before; /* with first_samples: each of the chunk's bags, by an earlier sample */

    bv_keyed_batch chunk; /* whose lists the next two lines fill */
    int64_t *first_bag, *offsets, *inverse, *ids;
    float *weights;
    int64_t *sources; /* where each reader's ids start in the request, or each shared bag's */
} bv_chunk_gather;

/* Once for a request, and for any input but the dense features. */
bevel_status bv_begin_gather(bevel_context *context, const bv_matched_request *request,
                             const bv_model_input *input, int64_t most_samples,
                             bv_chunk_gather *gather);

/* `view` is dense, and lies in scratch memory. Chunks differ in their offsets, so each plans its
 * lookup. It adds to `bad_ids`. */
bevel_status bv_gather_input(bevel_context *context, bv_chunk_gather *gather, int64_t first,
                             int64_t samples, bv_view *view, int64_t *bad_ids);
