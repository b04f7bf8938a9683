/* The values and weights of a bevel_jagged, on their way from an input to an output. */
#ifndef BEVEL_JAGGED_OPERANDS_H
#define BEVEL_JAGGED_OPERANDS_H

#include "bevel/jagged.h"
#include "core/context.h"
#include "core/indices.h"

static inline bevel_status bv_view_jagged(bevel_context *context, const bevel_tensor *tensor,
                                          const char *name, unsigned types, bv_view *view,
                                          int64_t *width) {
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    if (view->ndim == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is a scalar, expected [rows, ...]", name);
    *width = 1;
    for (int d = 1; d < view->ndim; d++)
        *width *= view->shape[d];
    return BEVEL_OK;
}

static inline bevel_status bv_view_jagged_like(bevel_context *context, const bevel_tensor *tensor,
                                               const char *name, unsigned types,
                                               const bv_view *like, int64_t rows, bv_view *view) {
    int64_t shape[BEVEL_MAX_DIMS];
    memcpy(shape, like->shape, like->ndim * sizeof *shape);
    shape[0] = rows;
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    return bv_expect_shape(context, view, like->ndim, shape, "the rows of the result");
}

typedef struct bv_payload {
    bv_view input, output;
    int64_t row_bytes; /* 0 where it is absent */
    const char *from;
    char *to;
} bv_payload;

static inline bevel_status bv_view_payload(bevel_context *context, const bevel_tensor *input,
                                           const char *name, unsigned types, int64_t rows,
                                           bv_view *view, int64_t *width) {
    BV_TRY(bv_view_jagged(context, input, name, types, view, width));
    if (view->shape[0] == rows)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "lengths add up to %" PRId64 ", but %s has %" PRId64 " rows", rows, name,
                   view->shape[0]);
}

/* Reads an input of `rows` rows, and checks an output of `out_rows`. Both are NULL, or neither. */
static inline bevel_status bv_read_payload(bevel_context *context, const bevel_tensor *input,
                                           const char *name, unsigned types, int64_t rows,
                                           const bevel_tensor *out, const char *out_name,
                                           int64_t out_rows, bv_payload *payload) {
    payload->row_bytes = 0;
    if (!input && !out)
        return BEVEL_OK;
    int64_t width;
    BV_TRY(bv_view_payload(context, input, name, types, rows, &payload->input, &width));
    BV_TRY(bv_view_jagged_like(context, out, out_name, payload->input.type, &payload->input,
                               out_rows, &payload->output));
    payload->row_bytes = width * bv_type_size(payload->input.type);
    return bv_read(context, &payload->input, payload->input.type, &payload->from);
}

/* The values and then the weights. */
static inline bevel_status bv_read_payloads(bevel_context *context, const bevel_jagged *input,
                                            int64_t rows, const bevel_jagged *out, int64_t out_rows,
                                            bv_payload payloads[2]) {
    BV_TRY(bv_read_payload(context, input->values, "values", BV_ANY, rows, out->values,
                           "out.values", out_rows, &payloads[0]));
    return bv_read_payload(context, input->weights, "weights", BV_ANY, rows, out->weights,
                           "out.weights", out_rows, &payloads[1]);
}

/* Once every input has been read. */
static inline bevel_status bv_write_payload(bevel_context *context, bv_payload *payload) {
    return payload->row_bytes
               ? bv_write(context, &payload->output, payload->output.type, &payload->to)
               : BEVEL_OK;
}

#endif
