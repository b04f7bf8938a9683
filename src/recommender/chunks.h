/* How a request is cut into chunks of samples, and how threads share them. */
#pragma once

#include "recommender/gather.h"

typedef struct bv_chunks {
    int64_t samples, count;
    int64_t size; /* of all but the first, which may be shorter */
    int workers;  /* that each score whole chunks, or 1 if the threads share out each node */
} bv_chunks;

bv_chunks bv_cut_request(const bevel_context *context, const bv_matched_request *request,
                         int64_t samples);

static inline int64_t bv_chunk_begin(const bv_chunks *chunks, int64_t chunk) {
    return bv_max(chunks->samples - (chunks->count - chunk) * chunks->size, 0);
}
