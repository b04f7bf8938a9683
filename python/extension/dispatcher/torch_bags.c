/* torch's own embedding bags. */
#include "served.h"

#include <inttypes.h>
#include <string.h>

/* The arguments. The two kinds of operator begin alike. */
enum { ROWS, IDS, OFFSETS, MODE = 4, PRUNED, ID_WEIGHTS };
enum { ATEN_CLOSED = 7, ATEN_PADDING };
enum { PACKED_REMAP = 7, PACKED_CLOSED };

enum { MODE_SUM, MODE_MEAN, MODE_MAX };
static const bevel_pooling poolings[] = {BEVEL_POOL_SUM, BEVEL_POOL_MEAN, BEVEL_POOL_MAX};
enum { BAGS, BAG_OF_EACH_ID, BAG_SIZES, MAX_IDS }; /* ATen's results */

/* Returns the number of bags. Ids after a closing offset, or without any offset, are in none. */
static int64_t read_offsets(request *r, const bevel_tensor *offsets, bool closed,
                            bevel_batch *batch) {
    const int64_t bags = offsets->shape[0] - closed, ids = batch->ids->shape[0];
    *(closed ? &batch->offsets : &batch->starts) = offsets;
    if (!request_covers(r, bags >= 0 && batch->ids->ndim == 1))
        return 0;
    const int64_t used = closed ? request_element(r, offsets, bags) : bags > 0 ? ids : 0;
    if (used >= 0 && used < ids && (!batch->weights || batch->weights->shape[0] == ids)) {
        int64_t total;
        if (closed) /* so that an offset that falls is named as such */
            REQUEST_RUN(r, bevel_offsets_total(r->context, offsets, &total));
        batch->ids = request_prefix(r, batch->ids, used);
        batch->weights = request_prefix(r, batch->weights, used);
    }
    return bags;
}

static void look_up(request *r, const bevel_table *table, const bevel_feature *feature,
                    const bevel_batch *batch, const int64_t shape[2], bevel_dtype dtype) {
    const bevel_collection collection = bevel_collection_of(table, 1, feature, 1);
    if (!request_covers(r, shape[1] >= 1 && shape[1] <= BEVEL_MAX_TABLE_DIM &&
                               table->rows.shape[0] > 0 && table->rows.strides[1] == 1))
        return;
    const bevel_tensor *out = request_output(r, BAGS, 2, shape, dtype);
    REQUEST_RUN(r, bevel_embedding_lookup(r->context, &collection, batch, out, NULL));
}

/* ---- Floats ---- */

static void fill(const bevel_tensor *list, int64_t begin, int64_t end, int64_t value) {
    if (has_dtype(list, BEVEL_INT64))
        for (int64_t i = begin; i < end; i++)
            ((int64_t *)list->data)[i] = value;
    else
        for (int64_t i = begin; i < end; i++)
            ((int32_t *)list->data)[i] = (int32_t)value;
}

/* The results that torch's backward pass takes, as its own kernel leaves them. */
static void describe_bags(request *r, const bevel_batch *batch, const bevel_feature *feature,
                          int64_t bags, bool for_backward) {
    const bevel_tensor *offsets = batch->offsets ? batch->offsets : batch->starts;
    const bevel_dtype dtype = has_dtype(offsets, BEVEL_INT64) ? BEVEL_INT64 : batch->ids->dtype;
    const bool means = feature->pooling == BEVEL_POOL_MEAN, pads = feature->padding >= 0;
    const int64_t listed = means || pads ? batch->ids->shape[0] : 0,
                  sized = means || for_backward ? bags : offsets->shape[0];
    const bevel_tensor *bag_of = request_output(r, BAG_OF_EACH_ID, 1, &listed, dtype),
                       *sizes = request_output(r, BAG_SIZES, 1, &sized, dtype),
                       *max_ids = request_output(r, MAX_IDS, 1, &sized, dtype);
    int64_t *bounds = listed > 0 ? request_elements(r, offsets) : NULL;
    const int64_t *ids = means && pads ? request_elements(r, batch->ids) : NULL;
    if (r->outcome != SERVED)
        return;
    fill(sizes, 0, sized, 0);
    if (bounds) {
        bounds[bags] = listed;
        /* This is a second reading of the offsets, which another thread may have written. */
        if (!guard_offsets(r, (integer_list){"offsets", bounds, bags + 1}, listed))
            return;
        bounds[0] = 0;
    }
    for (int64_t bag = 0; bag < bags && bounds; bag++) {
        int64_t size = bounds[bag + 1] - bounds[bag];
        for (int64_t i = bounds[bag]; i < bounds[bag + 1] && ids; i++)
            size -= ids[i] == feature->padding;
        fill(bag_of, bounds[bag], bounds[bag + 1], bag);
        fill(sizes, bag, bag + means, size);
    }
    memcpy(max_ids->data, sizes->data, sized * dtype.bits / 8);
}

static void float_bag(request *r, const slot *args, bool for_backward) {
    const bevel_table table = bevel_float_table(*request_tensor(r, args[ROWS], 2));
    const bevel_dtype dtype = table.rows.dtype;
    bevel_feature feature =
        bevel_feature_of(0, 0, args[MODE] == MODE_MEAN ? BEVEL_POOL_MEAN : BEVEL_POOL_SUM);
    feature.padding = (int64_t)args[ATEN_PADDING];
    bevel_batch batch = bevel_batch_of(1, request_tensor(r, args[IDS], 1), NULL);
    const bevel_tensor *weights = batch.weights = request_optional_tensor(r, args[ID_WEIGHTS], 1);
    request_covers(r, args[MODE] <= MODE_MEAN && dtype.bits <= 32);
    request_covers(r, !weights || (args[MODE] == MODE_SUM && has_dtype(weights, dtype) &&
                                   weights->strides[0] == 1));
    const int64_t ids = batch.ids->shape[0],
                  bags = read_offsets(r, request_tensor(r, args[OFFSETS], 1), args[ATEN_CLOSED],
                                      &batch);
    request_covers(r, !for_backward || batch.ids->shape[0] == ids);
    look_up(r, &table, &feature, &batch, (int64_t[]){bags, table.rows.shape[1]}, dtype);
    if (r->outcome == SERVED)
        describe_bags(r, &batch, &feature, bags, for_backward);
}

/* The words for the first id that `rows` lacks, by the kernel that torch would have run. */
static void quote_bad_id(request *r, slot argument, int64_t rows, bool by_fbgemm) {
    const integer_list ids = guard_list(r, argument, "ids");
    int64_t i = 0;
    while (i < ids.count && ids.at[i] >= 0 && ids.at[i] < rows)
        i++;
    if (i < ids.count && by_fbgemm)
        request_quote(r, RUNTIME_ERROR,
                      "Index %" PRId64 " of input takes value %" PRId64
                      " which is not in the valid range [0, %" PRId64 ")",
                      i, ids.at[i], rows);
    else if (i < ids.count)
        request_quote(
            r, RUNTIME_ERROR,
            "embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be "
            "%" PRId64,
            ids.at[i]);
}

/* torch checks its ids, but of the offsets only the first and the last. */
static void guard_float_bag(request *r, const slot *args, bool for_backward) {
    const bevel_tensor *rows = request_outline(r, args[ROWS]), *ids = request_outline(r, args[IDS]);
    const integer_list offsets = guard_list(r, args[OFFSETS], "offsets");
    const int64_t count = count_of(ids), bags = offsets.count - (args[ATEN_CLOSED] != 0);
    if (!request_covers(r, rows->ndim == 2 && (ids->ndim == 1 || ids->ndim == 2) && bags >= 0))
        return;
    const bool by_fbgemm = args[MODE] != MODE_MAX && rows->dtype.bits <= 32 &&
                           rows->strides[1] == 1 && (int64_t)args[ATEN_PADDING] < 0;
    /* Any other call first gives each id its bag, and assumes that it has one. */
    const bool only_sums = by_fbgemm && args[MODE] == MODE_SUM;

    if (offsets.count > 0 && offsets.at[0] != 0) {
        request_quote(r, RUNTIME_ERROR,
                      "offsets[0] has to be 0, i.e., the first sequence in the mini-batch has to "
                      "start from position 0. However, got %" PRId64,
                      offsets.at[0]);
        request_refuse(r, "the offsets do not start at 0");
    } else if (last_of(offsets) > count) {
        request_quote(r, RUNTIME_ERROR,
                      "offsets[-1] can not be greater than input's length %" PRId64
                      " but got offsets[-1] of %" PRId64,
                      count, last_of(offsets));
    } else if (!guard_range(r, offsets, 0, count) && !only_sums) {
        request_quote(r, INDEX_ERROR, "index out of range in self");
    }
    guard_offsets(r, offsets, count);
    const int64_t used = args[ATEN_CLOSED] || bags == 0 ? last_of(offsets) : count;
    if (!only_sums || for_backward) {
        request_requires(r, ids->ndim == 1, "ids is a matrix: flatten it, as F.embedding_bag does");
        if (used < count)
            request_refuse(r,
                           "the bags hold %" PRId64 " of the %" PRId64 " ids: leave out the rest",
                           used, count);
    }
    if (request_is_refused(r) && r->outcome == SERVED)
        quote_bad_id(r, args[IDS], rows->shape[0], by_fbgemm);
}

static void bag_for_backward(request *r, const slot *args) { float_bag(r, args, true); }
static void bag_forward_only(request *r, const slot *args) { float_bag(r, args, false); }
static void guard_for_backward(request *r, const slot *args) { guard_float_bag(r, args, true); }
static void guard_forward_only(request *r, const slot *args) { guard_float_bag(r, args, false); }

SERVED_OPERATOR(bag_for_backward, "aten", "_embedding_bag", bag_for_backward, guard_for_backward,
                "TTTnnn?Tnn", "TTTT");
SERVED_OPERATOR(bag_forward_only, "aten", "_embedding_bag_forward_only", bag_forward_only,
                guard_forward_only, "TTTnnn?Tnn", "TTTT");

/* ---- Packed rows ---- */

/* torch takes them in any shape. The library refuses a wrong number of them. */
static const bevel_tensor *read_weights(request *r, slot argument, const bevel_tensor *ids) {
    const bevel_tensor *weights = request_optional_tensor(r, argument, ANY_DIMS);
    if (!weights || r->outcome != SERVED || count_of(weights) != count_of(ids))
        return weights;
    if (weights->ndim == 1)
        return request_folded(r, weights, ids->ndim, ids->shape);
    request_covers(r, weights->ndim == ids->ndim && weights->shape[0] == ids->shape[0]);
    return weights;
}

static void packed_bag(request *r, const slot *args, int bits) {
    const bevel_tensor *rows = request_tensor(r, args[ROWS], 2),
                       *ids = request_tensor(r, args[IDS], ANY_DIMS),
                       *offsets = request_optional_tensor(r, args[OFFSETS], 1),
                       *remap = request_optional_tensor(r, args[PACKED_REMAP], 1);
    const int64_t dim = (rows->shape[1] - (bits == 8 ? 8 : 4)) * (8 / bits);
    const bevel_table table = bevel_packed_table(*rows, bits, BEVEL_LAYOUT_TORCH, dim);
    if (!request_covers(r, args[MODE] <= MODE_MAX && (!args[PRUNED] || remap)))
        return;
    bevel_feature feature = bevel_feature_of(0, 0, poolings[args[MODE]]);
    /* torch takes a mapping of one entry for none. */
    feature.remap = args[PRUNED] && remap && remap->shape[0] != 1 ? remap : NULL;
    bevel_batch batch = bevel_batch_of(1, ids, NULL);
    request_covers(r, ids->ndim == (offsets ? 1 : 2));
    batch.weights = read_weights(r, args[ID_WEIGHTS], ids);
    const int64_t bags =
        offsets ? read_offsets(r, offsets, args[PACKED_CLOSED], &batch) : ids->shape[0];
    look_up(r, &table, &feature, &batch, (int64_t[]){bags, dim}, BEVEL_FLOAT32);
}

/* torch sums whatever the mode, and checks neither the middle offsets nor the mapping. */
static void guard_packed_bag(request *r, const slot *args) {
    const bevel_tensor *rows = request_outline(r, args[ROWS]);
    const slot offsets = request_present(args[OFFSETS]),
               remap = request_present(args[PACKED_REMAP]);
    const integer_list ids = guard_list(r, args[IDS], "ids");
    if (!request_covers(r, rows->ndim == 2))
        return;
    if (offsets && request_covers(r, request_outline(r, args[IDS])->ndim == 1))
        guard_offsets(r, guard_list(r, offsets, "offsets"), ids.count);
    const integer_list mapping =
        args[PRUNED] && remap ? guard_list(r, remap, "remap") : (integer_list){0};
    if (mapping.count > 1)
        guard_range(r, mapping, -1, rows->shape[0] - 1);
    for (int64_t i = 0; i < ids.count && mapping.count <= 1 && r->outcome == SERVED; i++)
        if (!request_covers(r, ids.at[i] >= 0 && ids.at[i] < rows->shape[0]))
            request_quote(r, RUNTIME_ERROR,
                          "Index %" PRId64 " is out of bounds: %" PRId64 ", range 0 to %" PRId64, i,
                          ids.at[i], rows->shape[0]);
    request_requires(r, args[MODE] == MODE_SUM, "torch's kernel would sum, whatever the mode");
}

static void bag_of_8_bits(request *r, const slot *args) { packed_bag(r, args, 8); }
static void bag_of_4_bits(request *r, const slot *args) { packed_bag(r, args, 4); }
static void bag_of_2_bits(request *r, const slot *args) { packed_bag(r, args, 2); }

SERVED_OPERATOR(bag_of_8_bits, "quantized", "embedding_bag_byte_rowwise_offsets", bag_of_8_bits,
                guard_packed_bag, "TT?Tnnn?T?Tn", "T");
SERVED_OPERATOR(bag_of_4_bits, "quantized", "embedding_bag_4bit_rowwise_offsets", bag_of_4_bits,
                guard_packed_bag, "TT?Tnnn?T?Tn", "T");
SERVED_OPERATOR(bag_of_2_bits, "quantized", "embedding_bag_2bit_rowwise_offsets", bag_of_2_bits,
                guard_packed_bag, "TT?Tnnn?T?Tn", "T");
