#include "embedding/batch.h"

#include "jagged/gpu/segments.h"

static bevel_status read_starts(bevel_context *context, const bevel_tensor *given, int64_t total,
                                bv_indices *starts) {
    BV_TRY(bv_read_indices(context, given, "offsets", starts));
    if (starts->count == 0 && total > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "offsets is empty, but there are ids");
    return BEVEL_OK;
}

static bevel_status close_starts(bevel_context *context, const bevel_tensor *given, int64_t total,
                                 bv_indices *offsets) {
    bv_indices starts;
    BV_TRY(read_starts(context, given, total, &starts));
    BV_TRY(bv_take_indices(context, "offsets", starts.count + 1, true, offsets));
    starts.kernels->widen(starts.data, starts.count, 1, (int64_t *)offsets->data);
    bv_set_index(offsets, starts.count, total);
    return bv_check_offsets(context, offsets, total);
}

static bevel_status read_bags_on_gpu(bevel_context *context, const bevel_batch *given,
                                     bv_keyed_batch *b) {
    const int64_t total = b->id_view.count;
    if (given->lengths)
        BV_TRY(bv_read_indices(context, given->lengths, "lengths", &b->lengths));
    else if (given->offsets)
        BV_TRY(bv_read_offsets(context, given->offsets, total, &b->offsets));
    else
        BV_TRY(read_starts(context, given->starts, total, &b->offsets));
    b->bags.segments = given->lengths ? b->lengths.count : b->offsets.count - !!given->offsets;
    return BEVEL_OK;
}

static bevel_status read_bags(bevel_context *context, const bevel_batch *given, bv_keyed_batch *b) {
    const bv_view *ids = &b->id_view;
    const int forms = !!given->lengths + !!given->offsets + !!given->starts;
    if (ids->ndim + forms != 2 || forms > 1)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "ids has %d dimension(s) and %d list(s) of offsets or lengths: expected one "
                       "of each, or a matrix alone",
                       ids->ndim, forms);
    if (forms == 0) {
        b->bags = bv_even_partition(ids->shape[0], ids->shape[1], 1);
        return BEVEL_OK;
    }
    if (bv_on_gpu(context))
        return read_bags_on_gpu(context, given, b);
    if (given->lengths) {
        bv_indices lengths;
        BV_TRY(bv_read_indices(context, given->lengths, "lengths", &lengths));
        BV_TRY(bv_offsets_of(context, &lengths, &b->offsets));
    } else if (given->offsets) {
        BV_TRY(bv_read_indices(context, given->offsets, "offsets", &b->offsets));
        BV_TRY(bv_make_private(context, &b->offsets));
        BV_TRY(bv_check_offsets(context, &b->offsets, ids->count));
    } else {
        BV_TRY(close_starts(context, given->starts, ids->count, &b->offsets));
    }
    b->bags = bv_partition_of(&b->offsets, 1);
    return bv_expect_cover(context, &b->offsets, ids->count, "ids");
}

static bevel_status read_keys(bevel_context *context, const bevel_batch *given, bv_keyed_batch *b) {
    bv_indices strides, storage;
    bv_partition keys;
    b->key_count = given->keys;
    BV_TRY(bv_check_list(context, given, given->keys, BV_MOST_KEYS, "keys"));
    if (given->stride_per_key)
        BV_TRY(bv_read_host_indices(context, given->stride_per_key, "stride_per_key", &strides));
    BV_TRY(bv_take_indices(context, "stride_per_key", given->keys + 1, true, &storage));
    BV_TRY(bv_partition_keys(context, &(bv_indices){.count = b->bags.segments},
                             given->stride_per_key ? &strides : NULL, given->keys, &storage,
                             &keys));
    BV_TRY(bv_scratch_take(context, given->keys + 1, sizeof(int64_t), &b->first_bag));
    for (int64_t key = 0; key <= given->keys; key++)
        b->first_bag[key] = bv_segment_start(&keys, key);
    return BEVEL_OK;
}

static bevel_status read_inverse(bevel_context *context, const bevel_tensor *given,
                                 bv_keyed_batch *b) {
    bv_view view;
    BV_TRY(bv_view_of(context, given, "inverse_indices", BV_INDICES, &view));
    BV_TRY(bv_expect_ndim(context, &view, 2, "[keys, samples]"));
    b->samples = view.shape[1];
    BV_TRY(bv_expect_shape(context, &view, 2, (int64_t[]){b->key_count, b->samples},
                           "[keys, samples]"));
    BV_TRY(bv_indices_to_read(context, &view, &b->inverse));
    BV_TRY(bv_make_private(context, &b->inverse));
    for (int64_t key = 0; key < b->key_count && !view.on_gpu; key++)
        for (int64_t i = 0, bags = bv_bags_of(b, key); i < b->samples; i++)
            if ((uint64_t)bv_bag_of_sample(b, key, i) >= (uint64_t)bags)
                return BV_FAIL(context, BEVEL_ERROR_INDEX,
                               "inverse_indices[%" PRId64 "][%" PRId64 "] is %" PRId64
                               ", but that key has %" PRId64 " bags",
                               key, i, bv_bag_of_sample(b, key, i), bags);
    return BEVEL_OK;
}

bevel_status bv_read_batch(bevel_context *context, const bevel_batch *given, bool anywhere,
                           bv_keyed_batch *b) {
    bevel_batch batch = bevel_batch_of(0, NULL, NULL);
    BV_TRY(bv_require(context, given, "batch"));
    BV_TRY(bv_read_options(context, given, "batch", &batch));
    if (anywhere)
        BV_TRY(bv_call_on(context, batch.ids, "ids"));
    *b = (bv_keyed_batch){.weighted = batch.weights != NULL};
    BV_TRY(bv_view_of(context, batch.ids, "ids", BV_INDICES, &b->id_view));
    BV_TRY(read_bags(context, &batch, b));
    BV_TRY(bv_indices_to_read(context, &b->id_view, &b->ids));
    BV_TRY(read_keys(context, &batch, b));
    if (b->weighted)
        BV_TRY(bv_read_floats(context, batch.weights, "weights", b->id_view.ndim, b->id_view.shape,
                              "that of the ids", &b->weights));
    return batch.inverse_indices ? read_inverse(context, batch.inverse_indices, b) : BEVEL_OK;
}
