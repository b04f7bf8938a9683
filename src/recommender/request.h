/* A caller's request, checked. */
#pragma once

#include "bevel/model.h"
#include "embedding/batch.h"

typedef struct bv_model_request {
    const bevel_tensor *dense_tensor; /* or NULL */
    bv_view dense;
    int64_t samples; /* without dense features or inverse indices, the bags of the first key */
    const char *const *keys;
    bv_keyed_batch batch;
} bv_model_request;

bevel_status bv_read_request(bevel_context *context, const bevel_request *given,
                             bv_model_request *request);
