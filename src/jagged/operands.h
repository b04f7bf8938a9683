/* Jagged arguments: values of [rows, ...], and the three tensors of a bevel_jagged. */
#ifndef BEVEL_OPERANDS_H
#define BEVEL_OPERANDS_H

#include "bevel/jagged.h"
#include "core/context.h"
#include "core/indices.h"

bevel_status bv_view_jagged(bevel_context *context, const bevel_tensor *tensor, const char *name,
                            unsigned types, bv_view *view);

/* Checks that `tensor` is as `like`, but with that many rows and one of `types`. */
bevel_status bv_view_jagged_like(bevel_context *context, const bevel_tensor *tensor,
                                 const char *name, unsigned types, const bv_view *like,
                                 int64_t rows, bv_view *view);

/* The elements of a row. */
static inline int64_t bv_jagged_width(const bv_view *view) {
    int64_t width = 1;
    for (int d = 1; d < view->ndim; d++)
        width *= view->shape[d];
    return width;
}

/* 0 for a view that is absent, and so has no name. */
static inline int64_t bv_jagged_row_bytes(const bv_view *view) {
    return view->name ? bv_jagged_width(view) * bv_type_size(view->type) : 0;
}

typedef struct bv_jagged_views {
    bv_view values, lengths, weights;
} bv_jagged_views;

typedef struct bv_jagged_data {
    char *values, *lengths, *weights;
} bv_jagged_data;

/* Given the view of the input's values, checks its weights, and the values and weights of an output
 * with `out_rows` rows. Both have weights, or neither. */
bevel_status bv_view_payloads(bevel_context *context, const bevel_jagged *input,
                              const bevel_jagged *out, int64_t out_rows, bv_jagged_views *from,
                              bv_jagged_views *to);

/* Stages those that are present with bv_read or bv_write. */
bevel_status bv_stage_jagged(bevel_context *context, const bv_jagged_views *views,
                             bevel_status (*stage)(bevel_context *, const bv_view *, bv_type,
                                                   void *),
                             bv_jagged_data *data);

/* Checks the sum of the lengths against the rows of the values. */
bevel_status bv_expect_total(bevel_context *context, int64_t total, int64_t rows);

/* Checks the lengths against those rows, and only then writes their offsets. */
bevel_status bv_offsets_of_rows(bevel_context *context, const bv_indices *lengths, int64_t rows,
                                const bv_indices *offsets);

#endif
