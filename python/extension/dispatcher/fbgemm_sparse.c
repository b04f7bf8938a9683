/* FBGEMM's operators on lengths, offsets and ids. */
#include "served.h"

#include <inttypes.h>
#include <string.h>

#include "short_lists.h"

static bevel_tensor row_of(const bevel_tensor *matrix, int64_t row) {
    bevel_tensor vector =
        bevel_dense((char *)matrix->data + row * matrix->strides[0] * (matrix->dtype.bits / 8),
                    matrix->dtype, 1, matrix->shape + 1);
    vector.strides = matrix->strides + 1;
    return vector;
}

static void asynchronous_batched_complete_cumsum(request *r, const slot *args) {
    const bevel_tensor *lengths = request_tensor(r, args[0], 2);
    const int64_t shape[] = {lengths->shape[0], lengths->shape[1] + 1};
    const bevel_tensor *out = request_output(r, 0, 2, shape, lengths->dtype);
    for (int64_t row = 0; row < shape[0] && r->outcome == SERVED; row++) {
        const bevel_tensor from = row_of(lengths, row), to = row_of(out, row);
        REQUEST_TRY(r, bevel_lengths_to_offsets(r->context, &from, &to));
    }
}

static void asynchronous_complete_cumsum(request *r, const slot *args) {
    const bevel_tensor *lengths = request_tensor(r, args[0], ANY_DIMS);
    if (lengths->ndim > 1) {
        asynchronous_batched_complete_cumsum(r, args);
        return;
    }
    const bevel_tensor *out =
        request_output(r, 0, 1, (int64_t[]){lengths->shape[0] + 1}, lengths->dtype);
    if (r->outcome == SERVED && !short_cumsum(lengths, out))
        REQUEST_TRY(r, bevel_lengths_to_offsets(r->context, lengths, out));
}

static void guard_asynchronous_complete_cumsum(request *r, const slot *args) {
    const bevel_tensor *given = request_outline(r, args[0]);
    const integer_list lengths = guard_list(r, args[0], "lengths");
    if (!request_covers(r, given->ndim > 0 && given->dtype.bits >= 32))
        return;
    for (int64_t i = 0, sum = 0; i < lengths.count && r->outcome == SERVED; i++)
        if (__builtin_add_overflow(i % given->shape[given->ndim - 1] ? sum : 0, lengths.at[i],
                                   &sum) ||
            (given->dtype.bits == 32 && sum != (int32_t)sum))
            request_refuse(r, "the sum of lengths overflows int%d at position %" PRId64,
                           given->dtype.bits, i);
}
FBGEMM_OPERATOR(asynchronous_complete_cumsum, "T", "T");

static void guard_asynchronous_batched_complete_cumsum(request *r, const slot *args) {
    guard_asynchronous_complete_cumsum(r, args);
}
FBGEMM_OPERATOR(asynchronous_batched_complete_cumsum, "T", "T");

/* Where an entry repeats, FBGEMM leaves a part of its result unset. */
static void invert_permute(request *r, const slot *args) {
    const bevel_tensor *given = request_tensor(r, args[0], ANY_DIMS);
    const bool wide = has_dtype(given, BEVEL_INT64);
    request_covers(r, wide || has_dtype(given, BEVEL_INT32));
    const bevel_tensor *out = request_output(r, 0, given->ndim, given->shape, given->dtype);
    if (r->outcome != SERVED || short_invert(given, out))
        return;
    const integer_list order = guard_list(r, args[0], "permute");
    if (!guard_range(r, order, 0, order.count - 1) || order.count == 0)
        return;
    int64_t *longs = memset(out->data, -1, order.count * (given->dtype.bits / 8));
    int32_t *ints = out->data;
    for (int64_t i = 0; i < order.count; i++) {
        const int64_t at = order.at[i];
        if (!request_requires(r, (wide ? longs[at] : ints[at]) < 0, "permute repeats an entry"))
            return;
        if (wide)
            longs[at] = i;
        else
            ints[at] = (int32_t)i;
    }
}

static void guard_invert_permute(request *r, const slot *args) {
    const integer_list order = guard_list(r, args[0], "permute");
    guard_range(r, order, 0, order.count - 1);
}
FBGEMM_OPERATOR(invert_permute, "T", "T");

static void segment_sum_csr(request *r, const slot *args) {
    bevel_segment_options options = bevel_segment_defaults();
    options.batch_size = (int64_t)args[0];
    const bevel_tensor *offsets = request_tensor(r, args[1], 1),
                       *values = request_tensor(r, args[2], 1);
    /* FBGEMM rounds a sum of 16-bit floats after every step. */
    request_covers(r, values->dtype.bits >= 32 && options.batch_size > 0);
    const bevel_tensor *out =
        request_output(r, 0, 1, (int64_t[]){offsets->shape[0] - 1}, values->dtype);
    if (r->outcome == SERVED && !short_segment_sum(values, offsets, options.batch_size, out))
        REQUEST_RUN(
            r, bevel_segment_reduce(r->context, BEVEL_REDUCE_SUM, values, offsets, &options, out));
}

static void guard_segment_sum_csr(request *r, const slot *args) {
    const int64_t batch_size = (int64_t)args[0], values = count_of(request_outline(r, args[2]));
    if (request_requires(r, batch_size >= 0, "batch_size is negative") && batch_size > 0)
        guard_offsets(r, guard_list(r, args[1], "csr_seg"), values / batch_size);
}
FBGEMM_OPERATOR(segment_sum_csr, "nTT", "T");

static void offsets_range(request *r, const slot *args) {
    const bevel_tensor *starts = request_tensor(r, args[0], 1);
    const int64_t total = (int64_t)args[1], count = starts->shape[0] + 1;
    const bool wide = has_dtype(starts, BEVEL_INT64);
    const size_t size = wide ? sizeof(int64_t) : sizeof(int32_t);
    request_covers(r, wide || (has_dtype(starts, BEVEL_INT32) && total == (int32_t)total));
    request_covers(r, count == 1 ? total == 0
                                 : starts->strides[0] == 1 && request_element(r, starts, 0) == 0);
    const bevel_tensor *out = request_output(r, 0, 1, &total, starts->dtype);
    if (r->outcome != SERVED || short_offsets_range(starts, out))
        return;
    char *closed = request_allocate(r, count, size);
    if (!closed)
        return;
    if (count > 1)
        memcpy(closed, starts->data, (count - 1) * size);
    memcpy(closed + (count - 1) * size, wide ? (const void *)&total : &(int32_t){(int32_t)total},
           size);
    const bevel_tensor offsets = bevel_dense(closed, starts->dtype, 1, &count);
    REQUEST_RUN(r, bevel_segment_positions(r->context, &offsets, out));
}

/* FBGEMM leaves the positions before the first offset unwritten. */
static void guard_offsets_range(request *r, const slot *args) {
    const integer_list starts = guard_list(r, args[0], "offsets");
    const int64_t total = (int64_t)args[1];
    if (request_covers(r, total >= 0) && guard_offsets(r, starts, total))
        request_requires(r, (starts.count ? starts.at[0] : total) == 0,
                         "offsets do not start at 0");
}
FBGEMM_OPERATOR(offsets_range, "Tn", "T");

/* As request_check, but FBGEMM's permutes allow values after those that the lengths count. */
static void check_selection(request *r, const bevel_jagged *input, bevel_status status) {
    const bevel_tensor *lengths = input->lengths;
    const int64_t *each = status == BEVEL_ERROR_VALUE ? request_elements(r, lengths) : NULL;
    if (each) {
        const int64_t count = lengths->shape[0] * (lengths->ndim == 2 ? lengths->shape[1] : 1);
        int64_t spare = input->values->shape[0];
        for (int64_t i = 0; i < count && spare > 0; i++)
            spare = each[i] < 0 ? 0 : spare - each[i];
        request_covers(r, spare <= 0);
    }
    request_check(r, status);
}

/* NULL if `like` is. */
static const bevel_tensor *vector_like(request *r, int result, int64_t count,
                                       const bevel_tensor *like) {
    return like ? request_output(r, result, 1, &count, like->dtype) : NULL;
}

/* Gives the first `used` elements, and makes the rest zeros. */
static const bevel_tensor *zero_after(request *r, const bevel_tensor *vector, int64_t used) {
    if (!vector || r->outcome != SERVED || vector->shape[0] == used)
        return vector;
    const int64_t size = vector->dtype.bits / 8;
    memset((char *)vector->data + used * size, 0, (vector->shape[0] - used) * size);
    return request_prefix(r, vector, used);
}

static int64_t count_chosen(request *r, const bevel_jagged *input,
                            const bevel_selection *selection) {
    bevel_shape shape;
    int64_t total = 0;
    if (r->outcome == SERVED)
        check_selection(
            r, input,
            bevel_jagged_select_output_shape(r->context, input, selection, &shape, &total));
    return total;
}

/* `optional` is the weights and the caller's count of the chosen values. That is nearly always
 * exact, so it is tried before they are counted. */
static void permute(request *r, const slot *args, const bevel_tensor *lengths,
                    const slot optional[2], bool flattens) {
    const bevel_selection selection = bevel_selection_of(request_tensor(r, args[0], 1));
    const bevel_jagged input = {request_tensor(r, args[2], 1), lengths,
                                request_optional_tensor(r, optional[0], 1)};
    if (r->outcome != SERVED)
        return;
    short_permutation plan;
    const bool is_short = short_plan_permute(&input, selection.indices, &plan),
               is_counted = is_short || slot_integer_or(optional[1], -1) < 0;
    int64_t total = is_short ? plan.total : is_counted ? count_chosen(r, &input, &selection) : 0;
    const int64_t promised = slot_integer_or(optional[1], total),
                  shape[] = {selection.indices->shape[0], lengths->shape[lengths->ndim - 1]};
    bevel_jagged out = {vector_like(r, 1, Py_MAX(promised, 0), input.values), NULL,
                        vector_like(r, 2, Py_MAX(promised, 0), input.weights)};
    int64_t count;
    if (!flattens)
        out.lengths = request_output(r, 0, lengths->ndim, shape, lengths->dtype);
    else if (request_covers(r, !__builtin_mul_overflow(shape[0], shape[1], &count)))
        out.lengths = request_folded(r, vector_like(r, 0, count, lengths), 2, shape);
    if (!is_counted) {
        if (r->outcome != SERVED ||
            bevel_jagged_select(r->context, &input, &selection, &out) == BEVEL_OK)
            return;
        total = count_chosen(r, &input, &selection);
    }
    request_requires(r, promised >= total, "permuted_lengths_sum is less than the chosen values");
    out.values = zero_after(r, out.values, total);
    out.weights = zero_after(r, out.weights, total);
    if (is_short && r->outcome == SERVED)
        short_permute(&input, &plan, &out);
    else
        REQUEST_RUN(r, bevel_jagged_select(r->context, &input, &selection, &out));
}

/* FBGEMM reads `payload` as a flat list, also where the lengths count its rows. */
static void guard_payload(request *r, slot payload, const char *name, int64_t total) {
    const bevel_tensor *tensor = request_outline(r, payload);
    const int64_t count = count_of(tensor);
    if (count < total)
        request_refuse(r, "lengths add up to %" PRId64 ", but %s has %" PRId64 " elements", total,
                       name, count);
    else if (tensor->ndim > 1 && tensor->shape[0] == total && count > total)
        request_refuse(r, "%s has rows, which FBGEMM would read as single elements", name);
}

/* The indices choose among runs of `samples` lengths. */
static void guard_permute(request *r, const slot *args, int64_t samples, const slot optional[2]) {
    const integer_list order = guard_list(r, args[0], "permute"),
                       lengths = guard_list(r, args[1], "lengths");
    const int64_t total = guard_lengths(r, lengths);
    guard_payload(r, args[2], "values", total);
    if (request_present(optional[0]))
        guard_payload(r, request_present(optional[0]), "weights", total);
    if (samples == 0 || !guard_range(r, order, 0, lengths.count / samples - 1) || !optional[1])
        return;
    int64_t room = slot_integer_or(optional[1], 0);
    for (int64_t i = 0; i < order.count && room >= 0; i++)
        room -= guard_lengths(r, (integer_list){"", lengths.at + order.at[i] * samples, samples});
    request_requires(r, room >= 0, "permuted_lengths_sum is less than the chosen values");
}

static void permute_1D_sparse_data(request *r, const slot *args) {
    permute(r, args, request_tensor(r, args[1], 1), args + 3, false);
}

static void guard_permute_1D_sparse_data(request *r, const slot *args) {
    guard_permute(r, args, 1, args + 3);
}
FBGEMM_OPERATOR(permute_1D_sparse_data, "TTT?T?n", "TT?T");

static void permute_2D_sparse_data(request *r, const slot *args) {
    permute(r, args, request_tensor(r, args[1], 2), args + 3, false);
}

static void guard_permute_2D_sparse_data(request *r, const slot *args) {
    guard_permute(r, args, request_tensor(r, args[1], 2)->shape[1], args + 3);
}
FBGEMM_OPERATOR(permute_2D_sparse_data, "TTT?T?n", "TT?T");

static void permute_2D_sparse_data_input1D(request *r, const slot *args) {
    const bevel_tensor *lengths = request_tensor(r, args[1], 1);
    const int64_t count = lengths->shape[0], samples = (int64_t)args[3];
    if (request_covers(r, samples > 0 && count % samples == 0))
        permute(r, args, request_folded(r, lengths, 2, (int64_t[]){count / samples, samples}),
                args + 4, true);
}

static void guard_permute_2D_sparse_data_input1D(request *r, const slot *args) {
    const int64_t samples = (int64_t)args[3];
    if (request_covers(r, samples > 0 && count_of(request_outline(r, args[1])) % samples == 0))
        guard_permute(r, args, samples, args + 4);
}
FBGEMM_OPERATOR(permute_2D_sparse_data_input1D, "TTTn?T?n", "TT?T");

static const bevel_tensor *read_boundaries(request *r, slot argument, int64_t keys) {
    int64_t count = 0;
    const bevel_tensor *lists =
        argument ? request_tensors(r, *slot_inside(argument), 1, &count) : NULL;
    request_requires(r, count == 0 || count >= keys, "block_bucketize_pos lacks a feature's list");
    for (int64_t key = 0; key < count; key++)
        request_covers(r, request_element(r, &lists[key], 0) == 0);
    return count ? lists : NULL;
}

/* FBGEMM works out the rows of all blocks in the ids' unsigned type, where they may wrap around. */
static void cover_blocks(request *r, const bevel_tensor *ids, const bevel_tensor *block_sizes,
                         const bevel_tensor *block_counts, int64_t shards) {
    const uint64_t most = has_dtype(ids, BEVEL_INT32) ? UINT32_MAX : UINT64_MAX;
    for (int64_t key = 0; key < block_sizes->shape[0] && r->outcome == SERVED; key++) {
        const int64_t size = request_element(r, block_sizes, key),
                      count = block_counts ? request_element(r, block_counts, key) : shards;
        uint64_t rows = 0;
        request_covers(r, size < 0 || count < 0 ||
                              (!__builtin_mul_overflow(size, count, &rows) && rows <= most));
    }
}

/* The two operators agree up to block_bucketize_pos. `last` is their last three arguments. */
static void bucketize(request *r, const slot *args, const slot last[3], bool gives_shards) {
    const bevel_tensor *lengths = request_tensor(r, args[0], 1),
                       *ids = request_tensor(r, args[1], 1),
                       *block_sizes = request_tensor(r, args[4], 1);
    const bool gives_positions = args[2], gives_inverse = args[3], keeps_ids_of_some = last[2];
    const int64_t shards = (int64_t)args[5], keys = block_sizes->shape[0],
                  segments = lengths->shape[0], total = ids->shape[0];
    bevel_bucketize_options options = bevel_bucketize_defaults();
    options.stride_per_key = request_optional_tensor(r, args[7], 1);
    options.boundaries = read_boundaries(r, args[9], keys);
    options.keeps_ids = last[0];
    options.block_counts = request_optional_tensor(r, last[1], 1);
    int64_t count = 0;
    if (!request_covers(r, !keeps_ids_of_some && shards <= BEVEL_MAX_SHARDS &&
                               !__builtin_mul_overflow(shards, segments, &count)) ||
        !request_requires(r, keys > 0, "block_sizes is empty") ||
        !request_requires(r, shards > 0, "my_size is less than 1") ||
        !request_covers(r, options.stride_per_key || segments % keys == 0))
        return;
    request_requires(r, !options.block_counts || options.block_counts->shape[0] >= keys,
                     "total_num_blocks lacks a feature's count");
    cover_blocks(r, ids, block_sizes, options.block_counts, shards);
    const int ndim = options.stride_per_key ? 1 : 2;
    const int64_t shape[] = {shards, ndim == 1 ? segments : keys, segments / keys};
    const bevel_jagged input = {ids, request_folded(r, lengths, ndim, shape + 1),
                                request_optional_tensor(r, args[6], 1)};
    const bevel_jagged out = {vector_like(r, 1, total, ids),
                              request_folded(r, vector_like(r, 0, count, lengths), ndim + 1, shape),
                              vector_like(r, 2, total, input.weights)};
    options.positions = vector_like(r, 3, total, gives_positions ? ids : NULL);
    options.inverse = vector_like(r, 4, total, gives_inverse ? ids : NULL);
    options.shard_of = vector_like(r, 5, total, gives_shards ? ids : NULL);
    if (r->outcome == SERVED && !short_bucketize(&input, block_sizes, &options, &out))
        REQUEST_RUN(r, bevel_block_bucketize(r->context, &input, block_sizes, &options, &out));
}

static void guard_per_key(request *r, slot optional, const char *name, int64_t keys) {
    if (request_present(optional) && count_of(request_outline(r, request_present(optional))) < keys)
        request_refuse(r, "%s has fewer entries than the %" PRId64 " features", name, keys);
}

static void guard_block_counts(request *r, slot argument, int64_t shards) {
    const integer_list counts = guard_list(r, argument, "total_num_blocks");
    for (int64_t key = 0; key < counts.count && r->outcome == SERVED; key++)
        if (!request_requires(r, counts.at[key] % shards == 0, "shards would own unequal blocks"))
            request_quote(r, RUNTIME_ERROR,
                          "block_bucketize_sparse_features: total_num_blocks[%" PRId64
                          "] = %" PRId64 " must be a multiple of my_size (%" PRId64 ")",
                          key, counts.at[key], shards);
    guard_range(r, counts, 1, INT64_MAX);
}

/* An id below a key's first boundary would go to shard -1. */
static void guard_boundaries(request *r, const slot *args, integer_list lengths,
                             integer_list strides, int64_t keys) {
    int64_t count;
    const int64_t *lists = request_integers(r, *slot_inside(args[9]), &count);
    const integer_list ids = guard_list(r, args[1], "indices");
    request_covers(r, count > 0);
    request_requires(r, count >= keys, "block_bucketize_pos lacks a feature's list");
    for (int64_t key = 0, segment = 0, at = 0; key < keys && r->outcome == SERVED; key++) {
        const integer_list starts = guard_list(r, lists[key], "block_bucketize_pos");
        const int64_t stride = strides.count ? strides.at[key] : lengths.count / keys;
        const int64_t end = at + guard_lengths(r, (integer_list){"", lengths.at + segment, stride});
        request_requires(r, starts.count > 0, "a list of block_bucketize_pos is empty");
        for (guard_offsets(r, starts, INT64_MAX); at < end && r->outcome == SERVED; at++)
            request_requires(r, (uint64_t)ids.at[at] >= (uint64_t)starts.at[0],
                             "an id is below the first of its block_bucketize_pos");
        segment += stride;
    }
}

static void guard_bucketize(request *r, const slot *args, const slot last[3]) {
    const integer_list lengths = guard_list(r, args[0], "lengths"),
                       sizes = guard_list(r, args[4], "block_sizes");
    const int64_t shards = (int64_t)args[5], keys = sizes.count, total = guard_lengths(r, lengths),
                  ids = count_of(request_outline(r, args[1]));
    if (shards < 1)
        request_quote(r, RUNTIME_ERROR,
                      "block_bucketize_sparse_features: my_size must be > 0, got %" PRId64, shards);
    if (shards < 1 || keys < 1) {
        request_refuse(r, shards < 1 ? "my_size is less than 1" : "block_sizes is empty");
        return;
    }
    guard_per_key(r, args[7], "batch_size_per_feature", keys);
    guard_per_key(r, last[1], "total_num_blocks", keys);
    guard_per_key(r, last[2], "keep_orig_idx_per_feature", keys);
    if (request_present(last[1]))
        guard_block_counts(r, request_present(last[1]), shards);
    if (total != ids && r->outcome == SERVED)
        request_quote(r, RUNTIME_ERROR,
                      "offsets_data[lengths_size] (%" PRId64 ") != indices.numel() (%" PRId64 ")",
                      total, ids);
    request_requires(r, total == ids, "the lengths do not add up to the ids");
    if (request_present(args[6]))
        guard_payload(r, request_present(args[6]), "weights", total);
    integer_list strides = {0};
    if (request_present(args[7]))
        strides = guard_list(r, request_present(args[7]), "batch_size_per_feature");
    strides.count = strides.count ? keys : 0;
    request_requires(
        r, strides.count ? guard_lengths(r, strides) == lengths.count : lengths.count % keys == 0,
        "the features' batch sizes do not add up to the lengths");
    if (args[9] && r->outcome == SERVED)
        guard_boundaries(r, args, lengths, strides, keys);
}

static void block_bucketize_sparse_features(request *r, const slot *args) {
    bucketize(r, args, args + 10, false);
}

static void guard_block_bucketize_sparse_features(request *r, const slot *args) {
    guard_bucketize(r, args, args + 10);
}
FBGEMM_OPERATOR(block_bucketize_sparse_features, "TTnnTn?T?Tn?[Tn?T?T", "TT?T?T?T");

static void block_bucketize_sparse_features_inference(request *r, const slot *args) {
    bucketize(r, args, args + 11, args[10]);
}

static void guard_block_bucketize_sparse_features_inference(request *r, const slot *args) {
    guard_bucketize(r, args, args + 11);
}
FBGEMM_OPERATOR(block_bucketize_sparse_features_inference, "TTnnTn?T?Tn?[Tnn?T?T", "TT?T?T?T?T");
