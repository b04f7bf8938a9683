/* A caller's request, checked. */
#ifndef BEVEL_MODEL_REQUEST_H
#define BEVEL_MODEL_REQUEST_H

#include "bevel/model.h"
#include "embedding/plan.h"

typedef struct bv_request {
    const bevel_tensor *dense_tensor;
    bv_view dense;
    int64_t samples;
    const char *const *keys;
    bool weighted; /* the plan's weights may be NULL where there are no ids */
    bv_plan batch; /* of a collection without features */
} bv_request;

/* Begins the call. */
bevel_status bv_read_request(bevel_context *context, const bevel_request *given,
                             bv_request *request);

#endif
