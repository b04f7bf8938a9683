/* Trials of jagged.h. */
#include "trial.h"

typedef struct segments {
    int64_t count, total;
    int64_t *lengths, *offsets;
} segments;

static segments segments_of(trial *t, int64_t count) {
    int64_t *lengths = any_lengths(t, count), *offsets = offsets_of(t, lengths, count);
    return (segments){count, offsets[count], lengths, offsets};
}

static segments any_segments(trial *t) {
    return segments_of(t, between(t, 0, one_in(t, 32) ? 40000 : 40));
}

static const bevel_tensor *offsets(trial *t, segments s) {
    return indices(t, SHAPE(s.count + 1), s.offsets);
}

/* Keys with the same number of segments each, or with a list of those numbers. */
typedef struct keyed {
    int64_t keys;
    segments segments;
    bevel_shape shape; /* of the lengths */
    const bevel_tensor *stride_per_key;
} keyed;

static keyed any_keyed(trial *t) {
    const int64_t keys = between(t, 1, 5), samples = between(t, 0, one_in(t, 32) ? 5000 : 12);
    if (!one_in(t, 3))
        return (keyed){keys, segments_of(t, keys * samples), SHAPE(keys, samples), NULL};
    const int64_t *strides = numbers(t, keys, 0, samples);
    const int64_t count = offsets_of(t, strides, keys)[keys];
    return (keyed){keys, segments_of(t, count), SHAPE(count), indices(t, SHAPE(keys), strides)};
}

/* The shape of one of `count` values, behind a first size that `with_rows` sets. */
static bevel_shape row_shape(trial *t, int64_t count) {
    const int64_t most = count > 1000 ? 3 : 40;
    return one_in(t, 2)   ? SHAPE(0)
           : one_in(t, 4) ? SHAPE(0, extent(t, 2), extent(t, 3))
                          : SHAPE(0, long_extent(t, most, 10 * most));
}

static bevel_shape with_rows(bevel_shape shape, int64_t rows) {
    shape.sizes[0] = rows;
    return shape;
}

static void reduce(trial *t) {
    const segments s = any_segments(t);
    const int64_t reduction = between(t, 0, BEVEL_REDUCE_MAX), batch = ONE_OF(t, 1, 1, 1, 2);
    const bool whole = one_in(t, 3);
    const bevel_dtype type = whole ? index_type(t) : float_type(t);
    const bevel_shape row = row_shape(t, s.total);
    const bevel_tensor *values =
        input(t, type, with_rows(row, s.total * batch + between(t, 0, 1)), -9, 9);
    const bevel_tensor *bounds = offsets(t, s);
    const bevel_tensor *out = output(
        t, whole && reduction == BEVEL_REDUCE_MEAN ? BEVEL_FLOAT64 : type, with_rows(row, s.count));
    bevel_segment_options options = bevel_segment_defaults();
    options.batch_size = integer(t, batch);
    t->late = BEVEL_ERROR_OVERFLOW;
    accepted(t, reduction == BEVEL_REDUCE_SUM && batch == 1
                    ? bevel_segment_sum(t->context, values, bounds, out)
                    : bevel_segment_reduce(t->context, integer32(t, reduction), values, bounds,
                                           sized(t, &options), out));
}

static void softmax(trial *t) {
    const segments s = any_segments(t);
    const bevel_dtype type = float_type(t);
    const bevel_shape shape = with_rows(row_shape(t, s.total), s.total);
    const bevel_tensor *values = input(t, type, shape, -9, 9), *bounds = offsets(t, s);
    accepted(t, bevel_segment_softmax(t->context, values, bounds, output(t, type, shape)));
}

static void lengths_and_offsets(trial *t) {
    const segments s = any_segments(t);
    const bevel_dtype type = index_type(t);
    if (one_in(t, 3)) {
        const bevel_tensor *lengths = indices(t, SHAPE(s.count), s.lengths);
        accepted(
            t, bevel_lengths_to_offsets(t->context, lengths, output(t, type, SHAPE(s.count + 1))));
        return;
    }
    const bevel_tensor *bounds =
        tensor(t, READ, type, SHAPE(s.count + 1), (contents){.values = s.offsets});
    int64_t total = 0;
    accepted(t, bevel_offsets_total(t->context, bounds, pointer(t, &total)));
    note(t, total);
    accepted(t, one_in(t, 2)
                    ? bevel_offsets_to_lengths(t->context, bounds, output(t, type, SHAPE(s.count)))
                    : bevel_segment_positions(t->context, bounds,
                                              output(t, index_type(t), SHAPE(total))));
}

static void length_per_key(trial *t) {
    const keyed k = any_keyed(t);
    const bevel_tensor *lengths = indices(t, SHAPE(k.segments.count), k.segments.lengths);
    accepted(t, bevel_length_per_key(t->context, lengths, k.stride_per_key,
                                     output(t, BEVEL_INT64, SHAPE(k.keys)),
                                     output(t, BEVEL_INT64, SHAPE(k.keys + 1))));
}

static void padded(trial *t) {
    const segments s = any_segments(t);
    const bevel_dtype type = any_type(t);
    const bevel_shape row = row_shape(t, s.total + s.count);
    bevel_shape dense = SHAPE(s.count, extent(t, s.count < 4 ? 3000 : 5));
    for (int d = 1; d < row.ndim; d++)
        dense.sizes[dense.ndim++] = row.sizes[d];
    const bool pads = one_in(t, 2);
    const bevel_tensor *from = input(t, type, pads ? with_rows(row, s.total) : dense, 0, 99);
    const bevel_tensor *padding = one_in(t, 2) ? input(t, type, (bevel_shape){0}, 0, 99) : NULL;
    const bevel_tensor *bounds = offsets(t, s);
    const bevel_tensor *out = output(t, type, pads ? dense : with_rows(row, s.total));
    accepted(t, pads ? bevel_to_padded_dense(t->context, from, bounds, padding, out)
                     : bevel_from_padded_dense(t->context, from, bounds, out));
}

/* What the input and the output of a selection have in common. */
typedef struct payload {
    bevel_dtype length_type, value_type, weight_type;
    bevel_shape value_row, weight_row;
    bool weighted;
} payload;

static payload any_payload(trial *t, bevel_dtype type, bevel_shape row) {
    return (payload){index_type(t), type, any_type(t), row, row_shape(t, 5000), one_in(t, 2)};
}

static bevel_jagged jagged_of(trial *t, int role, const payload *p, bevel_shape shape, segments s) {
    const contents any = {0, 120, NULL};
    return (bevel_jagged){
        tensor(t, role, p->value_type, with_rows(p->value_row, s.total), any),
        tensor(t, role, p->length_type, shape, (contents){.values = s.lengths}),
        p->weighted ? tensor(t, role, p->weight_type, with_rows(p->weight_row, s.total), any)
                    : NULL};
}

static void select_segments(trial *t) {
    keyed k = any_keyed(t);
    if (!k.stride_per_key && one_in(t, 3))
        k.shape = SHAPE(k.segments.count);
    const int64_t axis = between(t, 0, k.shape.ndim - 1);
    const int64_t choices = k.stride_per_key ? k.keys : k.shape.sizes[axis];
    const int64_t count = between(t, 0, 2 * choices);
    bevel_selection given =
        bevel_selection_of(indices(t, SHAPE(count), numbers(t, count, 0, choices - 1)));
    given.stride_per_key = k.stride_per_key;
    given.axis = integer(t, axis);
    const bevel_selection *selection = sized(t, &given);
    const payload p = any_payload(t, any_type(t), row_shape(t, k.segments.total));
    const bevel_jagged from = jagged_of(t, READ, &p, k.shape, k.segments);
    bevel_shape shape = k.shape;
    segments chosen = {0};
    accepted(t, bevel_jagged_select_output_shape(t->context, pointer(t, &from), selection,
                                                 pointer(t, &shape), pointer(t, &chosen.total)));
    const bevel_jagged out = jagged_of(t, WRITTEN, &p, shape, chosen);
    accepted(t, bevel_jagged_select(t->context, pointer(t, &from), selection, pointer(t, &out)));
}

static void bucketize(trial *t) {
    const keyed k = any_keyed(t);
    const int64_t shards = between(t, 1, k.segments.count < 30 && one_in(t, 8) ? 2000 : 5);
    const payload p = any_payload(t, index_type(t), SHAPE(0));
    const bevel_jagged from = jagged_of(t, READ, &p, k.shape, k.segments);
    const bevel_tensor *sizes = input(t, index_type(t), SHAPE(k.keys), 0, 30);
    bevel_bucketize_options options = bevel_bucketize_defaults();
    options.stride_per_key = k.stride_per_key;
    options.keeps_ids = one_in(t, 4);
    if (one_in(t, 3)) {
        int64_t *counts = numbers(t, k.keys, 1, 3);
        for (int64_t key = 0; key < k.keys; key++)
            counts[key] *= shards;
        options.block_counts = indices(t, SHAPE(k.keys), counts);
    }
    if (one_in(t, 3)) {
        bevel_tensor *lists = keep(t, NULL, k.keys * sizeof *lists);
        for (int64_t key = 0; key < k.keys; key++)
            lists[key] = by_value(
                indices(t, SHAPE(shards + 1), offsets_of(t, numbers(t, shards, 0, 40), shards)));
        options.boundaries = lists;
    }
    const bevel_shape ids = SHAPE(k.segments.total);
    options.inverse = one_in(t, 2) ? output(t, p.value_type, ids) : NULL;
    options.shard_of = one_in(t, 2) ? output(t, p.value_type, ids) : NULL;
    options.positions = one_in(t, 2) ? output(t, p.value_type, ids) : NULL;
    const bevel_shape shape =
        shape_of((int64_t[]){shards, k.shape.sizes[0], k.shape.sizes[1]}, k.shape.ndim + 1);
    const bevel_jagged out = jagged_of(t, WRITTEN, &p, shape, k.segments);
    accepted(t, bevel_block_bucketize(t->context, pointer(t, &from), sizes, sized(t, &options),
                                      pointer(t, &out)));
}

static void check_bounds(trial *t) {
    const int64_t keys = between(t, 1, 4);
    const segments s = segments_of(t, keys * between(t, 0, 12));
    const bool mends = one_in(t, 2);
    const int role = mends ? CHANGED : READ;
    const contents ids = mends ? (contents){-3, 30, NULL} : (contents){-1, 19, NULL};
    int64_t repairs = 0;
    accepted(t, bevel_check_bounds(t->context, tensor(t, role, index_type(t), SHAPE(s.total), ids),
                                   tensor(t, role, index_type(t), SHAPE(s.count + 1),
                                          (contents){.values = s.offsets}),
                                   input(t, index_type(t), SHAPE(keys), 20, 25),
                                   mends ? &repairs : NULL));
    note(t, repairs);
}

static void regroup(trial *t) {
    const bevel_dtype type = any_type(t);
    const int64_t count = between(t, 1, 4), rows = long_extent(t, 9, 900);
    const int64_t *widths = numbers(t, count, 0, one_in(t, 16) ? 20000 : 40);
    bevel_tensor *matrices = keep(t, NULL, count * sizeof *matrices);
    for (int64_t i = 0; i < count; i++)
        matrices[i] = by_value(input(t, type, SHAPE(rows, widths[i]), 0, 99));
    int64_t blocks = between(t, 0, 6), columns = 0, *plan = numbers(t, 3 * blocks, 0, count - 1);
    for (int64_t *block = plan; block < plan + 3 * blocks; block += 3) {
        block[1] = between(t, 0, widths[block[0]]);
        columns += block[2] = between(t, 0, widths[block[0]] - block[1]);
    }
    const bevel_tensor *listed = indices(t, SHAPE(blocks, 3), plan);
    accepted(t, bevel_regroup(t->context, pointer(t, matrices), bv_min(integer(t, count), count),
                              listed, output(t, type, SHAPE(rows, columns))));
}

const subject jagged_subjects[] = {{"reduce", reduce, true},
                                   {"segment_softmax", softmax, true},
                                   {"lengths_and_offsets", lengths_and_offsets, false},
                                   {"length_per_key", length_per_key, false},
                                   {"padded", padded, false},
                                   {"select", select_segments, false},
                                   {"bucketize", bucketize, false},
                                   {"check_bounds", check_bounds, false},
                                   {"regroup", regroup, false},
                                   {0}};
