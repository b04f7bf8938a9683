#include "jagged/operands.h"

bevel_status bv_view_jagged(bevel_context *context, const bevel_tensor *tensor, const char *name,
                            unsigned types, bv_view *view) {
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    if (view->ndim == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is a scalar, expected [rows, ...]", name);
    return BEVEL_OK;
}

bevel_status bv_view_jagged_like(bevel_context *context, const bevel_tensor *tensor,
                                 const char *name, unsigned types, const bv_view *like,
                                 int64_t rows, bv_view *view) {
    int64_t shape[BEVEL_MAX_DIMS];
    memcpy(shape, like->shape, like->ndim * sizeof *shape);
    shape[0] = rows;
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    return bv_expect_shape(context, view, like->ndim, shape, "the rows of the result");
}

bevel_status bv_view_payloads(bevel_context *context, const bevel_jagged *input,
                              const bevel_jagged *out, int64_t out_rows, bv_jagged_views *from,
                              bv_jagged_views *to) {
    from->weights.name = to->weights.name = NULL;
    BV_TRY(bv_view_jagged_like(context, out->values, "out.values", from->values.type, &from->values,
                               out_rows, &to->values));
    if (!input->weights && !out->weights)
        return BEVEL_OK;
    BV_TRY(bv_view_jagged(context, input->weights, "weights", BV_ANY, &from->weights));
    if (from->weights.shape[0] != from->values.shape[0])
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "values has %" PRId64 " rows, but weights has %" PRId64 " rows",
                       from->values.shape[0], from->weights.shape[0]);
    return bv_view_jagged_like(context, out->weights, "out.weights", from->weights.type,
                               &from->weights, out_rows, &to->weights);
}

bevel_status bv_stage_jagged(bevel_context *context, const bv_jagged_views *views,
                             bevel_status (*stage)(bevel_context *, const bv_view *, bv_type,
                                                   void *),
                             bv_jagged_data *data) {
    *data = (bv_jagged_data){0};
    if (bv_jagged_row_bytes(&views->values) > 0)
        BV_TRY(stage(context, &views->values, views->values.type, &data->values));
    if (bv_jagged_row_bytes(&views->weights) > 0)
        BV_TRY(stage(context, &views->weights, views->weights.type, &data->weights));
    return stage(context, &views->lengths, views->lengths.type, &data->lengths);
}

bevel_status bv_expect_total(bevel_context *context, int64_t total, int64_t rows) {
    if (total == rows)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "lengths add up to %" PRId64 ", but values has %" PRId64 " rows", total, rows);
}

bevel_status bv_offsets_of_rows(bevel_context *context, const bv_indices *lengths, int64_t rows,
                                const bv_indices *offsets) {
    bv_length_sums sums;
    BV_TRY(bv_sum_lengths(context, lengths, INT64_MAX, &sums));
    BV_TRY(bv_expect_total(context, sums.total, rows));
    return bv_write_offsets(context, lengths, &sums, offsets);
}
