/* The jagged operators, against their definitions, on segments of every skew and on bad ones. */
#include "case.h"

typedef struct segments {
    int64_t count, total;
    int64_t *lengths, *offsets;
    bevel_shape row; /* of the values, with a first size that `with_rows` sets */
    int64_t width;   /* the elements of a row */
} segments;

static bevel_shape with_rows(bevel_shape shape, int64_t rows) {
    shape.sizes[0] = rows;
    return shape;
}

static bevel_shape any_row(trial *t) {
    const int64_t form = between(t, 0, 7);
    return form < 4    ? shape_of((int64_t[]){1, 1}, form == 3 ? 2 : 1)
           : form == 4 ? SHAPE(1, extent(t, 2), extent(t, 4))
           : form == 5 ? SHAPE(1, ONE_OF(t, 2, 3, 4, 8, 16))
                       : SHAPE(1, long_extent(t, 85, 400));
}

/* A GPU's tiles need many rows, and two passes of joining need the giant. The CPU mostly takes a
 * few segments, of which one may be long enough to be cut into pieces. */
typedef enum skew { FEW, MIXED, TINY, GIANT, MOSTLY_EMPTY, EVEN } skew;

/* Their number is a multiple of `keys`. */
static segments any_segments(trial *t, int64_t keys, bevel_shape row) {
    const int64_t any_skew = between(t, FEW, EVEN), length = named(t, "length", 0);
    const bool skewed = t->recipe.for_gpu || (one_in(t, 24) && t->recipe.purpose == FUZZING);
    const skew kind = length ? EVEN : (skew)named(t, "skew", skewed ? any_skew : FEW);
    segments s = {.row = row, .width = larger(elements_of(row), 1)};
    const int64_t values = (kind == GIANT ? 300000 : 60000) / (t->recipe.small ? 20 : 1);
    const int64_t rows = named(t, "values", values) / s.width;
    const int64_t even = length ? length : smaller(4 << between(t, 0, 9), rows / keys + 1);
    const int64_t counts[] = {between(t, 0, one_in(t, 32) ? 600 : 36),
                              rows / 500 + 6,
                              rows / 4,
                              6,
                              rows / 4,
                              rows / even};
    const int64_t longest = ONE_OF(t, 9, 9, 9, 1, s.width > 1 ? 3 : 100, s.width > 1 ? 0 : 100);
    s.count = (counts[kind] + keys - 1) / keys * keys;
    s.lengths = keep(t, NULL, s.count * sizeof *s.lengths);
    uint64_t dice = new_dice(t);
    for (int64_t i = 0; i < s.count; i++)
        s.lengths[i] = kind == FEW     ? roll(&dice, 0, longest)
                       : kind == MIXED ? roll(&dice, 0, (1 << roll(&dice, 0, 13)) / s.width + 1)
                       : kind == TINY  ? roll(&dice, 0, 3)
                       : kind == GIANT ? (i == 2 ? rows : roll(&dice, 0, 20))
                       : kind == EVEN  ? even
                                       : (roll(&dice, 0, 200) ? 0 : roll(&dice, 0, 300));
    if (kind == FEW && s.count > 0 && one_in(t, 12) && !t->recipe.small)
        s.lengths[between(t, 0, s.count - 1)] = ONE_OF(t, 40000, 2500) / s.width;
    s.offsets = offsets_of(t, s.lengths, s.count);
    s.total = s.offsets[s.count];
    return s;
}

static const bevel_tensor *offsets_in(trial *t, segments s, bevel_dtype type) {
    const int64_t wrong[] = {-1, s.offsets[s.count] + 1, INT32_MAX, INT32_MIN};
    if (any_fault(t, 1) && s.count > 0 && t->due == BEVEL_OK) {
        uint64_t dice = new_dice(t);
        s.offsets = keep(t, s.offsets, (s.count + 1) * sizeof *s.offsets);
        for (int64_t left = one_in(t, 3) ? s.count / 2 + 1 : 1; left > 0; left--) {
            const int64_t at = roll(&dice, 0, s.count - 1);
            s.offsets[at] = wrong[roll(&dice, 0, COUNT(wrong) - 1)];
        }
        expect_refusal(t, BEVEL_ERROR_VALUE, "offsets[");
    }
    return tensor(t, READ, type, SHAPE(s.count + 1), (contents){.list = s.offsets});
}

static const bevel_tensor *offsets(trial *t, segments s) { return offsets_in(t, s, index_type(t)); }

static void define_by_list(trial *t, const bevel_tensor *out, const int64_t *list, int64_t count) {
    double *definition = defines(t) ? definition_of(t, out) : NULL;
    for (int64_t i = 0; definition && i < count; i++)
        definition[i] = (double)list[i];
}

/* ---- Reductions ---- */

static void define_reduce(segments s, int64_t reduction, int64_t batch, const double *x,
                          double *out) {
    for (int64_t segment = 0; segment < s.count; segment++, out += s.width) {
        const int64_t begin = s.offsets[segment] * batch, end = s.offsets[segment + 1] * batch;
        for (int64_t row = begin; row < end; row++)
            for (int64_t i = 0; i < s.width; i++) {
                const double value = x[row * s.width + i];
                if (reduction <= BEVEL_REDUCE_MEAN)
                    out[i] += value;
                else if (row == begin || isnan(value) ||
                         (reduction == BEVEL_REDUCE_MIN ? value < out[i] : value > out[i]))
                    out[i] = value;
            }
        for (int64_t i = 0; i < s.width && reduction == BEVEL_REDUCE_MEAN && end > begin; i++)
            out[i] /= (double)(end - begin);
    }
}

static void reduce(trial *t) {
    /* One choice, so that a few trials meet every pair. */
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_INT32, BEVEL_FLOAT64,
                                 BEVEL_FLOAT16, BEVEL_INT64, BEVEL_BFLOAT16};
    const int64_t pair = between(t, 0, 4 * COUNT(types) - 1);
    const int64_t reduction = named(t, "reduction", pair % 4),
                  batch = ONE_OF(t, 1, 1, 1, 1, 1, 2, 3);
    const bevel_dtype type = ONE_TYPE(t, "x", types[pair / 4]);
    const bool whole = type.code == BEVEL_CODE_INT;
    segments s = any_segments(t, 1, any_row(t));
    const int64_t rows = s.total + between(t, 0, 1),
                  skipped = between(t, 0, smaller(s.count / 2, 2));
    s.offsets += skipped; /* they need not cover the values, and may count batches */
    s.count -= 2 * skipped;
    for (int64_t i = 0; i <= s.count && batch > 1; i++)
        s.offsets[i] /= batch;

    /* A check's values are small whole numbers, so that every sum is exact in any order. */
    contents c = {-50, 50, t->recipe.purpose == CHECKING};
    if (!whole && one_in(t, 4))
        c = (contents){c.low, c.high, c.step, .outlier = NAN,
                       .outlier_at = between(t, 0, smaller(product(rows, s.width), INT32_MAX))};
    if (named(t, "overflows", 0)) {
        c.low = c.high = ldexp(1, type.bits - 2);
        expect_refusal(t, BEVEL_ERROR_OVERFLOW, " overflows");
    }
    const bevel_tensor *x = tensor(t, READ, type, with_rows(s.row, rows), c),
                       *bounds = offsets(t, s);
    const bevel_dtype out_type = whole && reduction == BEVEL_REDUCE_MEAN ? BEVEL_FLOAT64 : type;
    const bevel_tensor *out = inexact(t, output(t, out_type, with_rows(s.row, s.count)), 0);
    bevel_segment_options given = bevel_segment_defaults();
    given.batch_size = integer(t, batch);
    const bevel_segment_options *options = sized(t, &given);
    t->late = BEVEL_ERROR_OVERFLOW;
    RUN(t,
        reduction == BEVEL_REDUCE_SUM && batch == 1
            ? bevel_segment_sum(t->context, x, bounds, out)
            : bevel_segment_reduce(t->context, integer32(t, reduction), x, bounds, options, out));
    if (defines(t))
        define_reduce(s, reduction, batch, values_of(t, x), definition_of(t, out));
}

static void softmax(trial *t) {
    const bevel_dtype type = float_type(t);
    const segments s = any_segments(t, 1, any_row(t));
    const bevel_shape shape = with_rows(s.row, s.total);
    const double most = (double)ONE_OF(t, 9, 50);
    const bevel_tensor *x = input(t, type, shape, -most, most), *bounds = offsets(t, s);
    RUN(t, bevel_segment_softmax(t->context, x, bounds, inexact(t, output(t, type, shape), 8)));
}

/* ---- Lengths and offsets ---- */

static void lengths_to_offsets(trial *t) {
    const segments s = any_segments(t, 1, SHAPE(1));
    bevel_dtype type = index_type(t);
    if (any_fault(t, 1) && s.count > 2) {
        s.lengths[1] = s.lengths[2] = INT32_MAX;
        type = BEVEL_INT32;
        expect_refusal(t, BEVEL_ERROR_OVERFLOW, "overflows int32");
    }
    const bevel_tensor *lengths = indices(t, READ, SHAPE(s.count), s.lengths);
    const bevel_tensor *out = output(t, type, SHAPE(s.count + 1));
    RUN(t, bevel_lengths_to_offsets(t->context, lengths, out));
    define_by_list(t, out, s.offsets, s.count + 1);
}

static void offsets_to_lengths(trial *t) {
    const segments s = any_segments(t, 1, SHAPE(1));
    const bevel_dtype type = index_type(t);
    const bevel_tensor *bounds = offsets_in(t, s, type);
    int64_t total = 0;
    accepted(t, bevel_offsets_total(t->context, bounds, pointer(t, &total)));
    EXPECT(t, !is_sound(t) || total == s.total);
    const bevel_tensor *out = output(t, type, SHAPE(s.count));
    RUN(t, bevel_offsets_to_lengths(t->context, bounds, out));
    define_by_list(t, out, s.lengths, s.count);
}

static void positions(trial *t) {
    const segments s = any_segments(t, 1, SHAPE(1));
    const bevel_tensor *bounds = offsets(t, s), *out = output(t, index_type(t), SHAPE(s.total));
    RUN(t, bevel_segment_positions(t->context, bounds, out));
    double *definition = defines(t) ? definition_of(t, out) : NULL;
    for (int64_t i = 0; definition && i < s.count; i++)
        for (int64_t at = 0; at < s.lengths[i]; at++)
            *definition++ = (double)at;
}

/* Keys with the same number of segments each, or with a list of those numbers. */
typedef struct keyed {
    segments s;
    int64_t keys, *firsts; /* each key's first segment, and then the end */
    bevel_shape shape;     /* of the lengths */
    const bevel_tensor *stride_per_key;
} keyed;

static keyed any_keyed(trial *t, bool uneven, bevel_shape row) {
    const int64_t keys = between(t, 1, 6);
    const segments s = any_segments(t, keys, row);
    int64_t *strides = keep(t, NULL, keys * sizeof *strides);
    for (int64_t key = 0, left = s.count; key < keys; left -= strides[key++])
        strides[key] = !uneven ? s.count / keys : key < keys - 1 ? between(t, 0, left / 2) : left;
    return (keyed){s, keys, offsets_of(t, strides, keys),
                   uneven ? SHAPE(s.count) : SHAPE(keys, s.count / keys),
                   uneven ? indices(t, ON_EITHER, SHAPE(keys), strides) : NULL};
}

static void length_per_key(trial *t) {
    const keyed k = any_keyed(t, one_in(t, 2), SHAPE(1));
    const bevel_tensor *lengths = indices(t, READ, SHAPE(k.s.count), k.s.lengths);
    RUN(t, bevel_length_per_key(
               t->context, lengths, k.stride_per_key,
               tensor(t, WRITTEN | ON_HOST, BEVEL_INT64, SHAPE(k.keys), (contents){0}),
               tensor(t, WRITTEN | ON_HOST, BEVEL_INT64, SHAPE(k.keys + 1), (contents){0})));
}

/* ---- Moving values. Their types are of 1, 2, 4 and 8 bytes, so rows move in every unit. ---- */

static const contents movables = {0, 120, 1};

static void padded(trial *t) {
    const bool pads = named(t, "pads", 1);
    const bevel_dtype type = any_type(t);
    const segments s = any_segments(t, 1, any_row(t));
    const int64_t usual = s.count > 0 ? 2 * s.total / s.count + 2 : 3;
    const int64_t longest = one_in(t, 16) ? 0 : long_extent(t, usual, s.count < 4 ? 3000 : usual);
    bevel_shape dense = SHAPE(s.count, longest);
    for (int d = 1; d < s.row.ndim; d++)
        dense.sizes[dense.ndim++] = s.row.sizes[d];
    const bevel_shape jagged = with_rows(s.row, s.total);
    const bevel_tensor *x = tensor(t, READ, type, pads ? jagged : dense, movables);
    const bevel_tensor *padding =
        pads && !one_in(t, 4) ? tensor(t, ON_EITHER, type, (bevel_shape){0}, movables) : NULL;
    const bevel_tensor *bounds = offsets(t, s), *out = output(t, type, pads ? dense : jagged);
    RUN(t, pads ? bevel_to_padded_dense(t->context, x, bounds, padding, out)
                : bevel_from_padded_dense(t->context, x, bounds, out));
    if (!defines(t))
        return;
    const double *from = values_of(t, x), *filler = values_of(t, padding);
    double *to = definition_of(t, out);
    for (int64_t i = 0, count = elements_of(dense); filler && i < count; i++)
        to[i] = *filler;
    for (int64_t i = 0; i < s.count; i++) {
        const int64_t in_dense = i * longest * s.width, in_jagged = s.offsets[i] * s.width;
        memcpy(to + (pads ? in_dense : in_jagged), from + (pads ? in_jagged : in_dense),
               smaller(s.lengths[i], longest) * s.width * sizeof *to);
    }
}

/* What the input and the output of a selection have in common. */
typedef struct payload {
    bevel_dtype length_type, value_type, weight_type;
    bevel_shape value_row, weight_row;
    bool weighted;
} payload;

static payload any_payload(trial *t, bevel_dtype type, bevel_shape row) {
    return (payload){
        index_type(t), type, any_type(t), row, one_in(t, 4) ? SHAPE(1, extent(t, 3)) : SHAPE(1),
        one_in(t, 3)};
}

static bevel_jagged jagged_of(trial *t, int role, const payload *p, bevel_shape shape,
                              const int64_t *lengths, int64_t total) {
    return (bevel_jagged){
        tensor(t, role, p->value_type, with_rows(p->value_row, total), movables),
        tensor(t, role, p->length_type, shape, (contents){.list = lengths}),
        p->weighted ? tensor(t, role, p->weight_type, with_rows(p->weight_row, total), movables)
                    : NULL};
}

/* The segments that `chosen` stands for, in order. Without `list` it only counts them. */
static int64_t list_segments(const keyed *k, bool by_key, int64_t runs, const int64_t *chosen,
                             int64_t count, int64_t *list) {
    int64_t listed = 0;
    for (int64_t run = 0; run < runs; run++)
        for (int64_t i = 0; i < count; i++) {
            const int64_t first = by_key ? k->firsts[chosen[i]] : k->firsts[run] + chosen[i];
            const int64_t end = by_key ? k->firsts[chosen[i] + 1] : first + 1;
            for (int64_t segment = first; segment < end; segment++, listed++)
                if (list)
                    list[listed] = segment;
        }
    return listed;
}

static void select_segments(trial *t) {
    enum { SEGMENTS, KEYS, SAMPLES, UNEVEN_KEYS };
    const int64_t form = named(t, "form", between(t, SEGMENTS, UNEVEN_KEYS));
    const bevel_dtype type = any_type(t);
    keyed k = any_keyed(t, form == UNEVEN_KEYS, any_row(t));
    const segments s = k.s;
    const bool by_key = form == KEYS || form == UNEVEN_KEYS, reverses = between(t, 0, 3) == 0;
    const int64_t runs = form == SAMPLES ? k.keys : 1, choices = by_key ? k.keys : s.count / runs;
    const int64_t count = reverses || choices == 0 ? choices : between(t, 0, choices + 2);
    int64_t *chosen = numbers(t, count, 0, choices - 1);
    for (int64_t i = 0; i < count && reverses; i++)
        chosen[i] = count - 1 - i;
    const int64_t listed = list_segments(&k, by_key, runs, chosen, count, NULL);
    int64_t *list = keep(t, NULL, listed * sizeof *list), total = 0;
    list_segments(&k, by_key, runs, chosen, count, list);
    for (int64_t i = 0; i < listed; i++)
        total += s.lengths[list[i]];
    k.shape = form == SEGMENTS ? SHAPE(s.count) : k.shape;
    bevel_shape shape = k.shape.ndim == 1 ? SHAPE(listed) : k.shape;
    shape.sizes[form == SAMPLES] = k.shape.ndim == 1 ? listed : count;

    const int64_t fault = any_fault(t, 3) * (count > 0 && s.count > 1);
    if (fault == 3) {
        chosen[count - 1] = choices;
        expect_refusal(t, BEVEL_ERROR_INDEX, "indices[%d] is", (int)count - 1);
    } else if (fault) {
        s.lengths[1] = fault == 1 ? -5 : 1000000000;
        expect_refusal(t, BEVEL_ERROR_VALUE, fault == 1 ? "lengths[1] is -5" : "lengths add up to");
    }
    bevel_selection given = bevel_selection_of(indices(t, ON_EITHER, SHAPE(count), chosen));
    given.stride_per_key = k.stride_per_key;
    given.axis = integer32(t, form == SAMPLES);
    const bevel_selection *selection = sized(t, &given);
    const payload p = any_payload(t, type, s.row);
    const bevel_jagged from = jagged_of(t, READ, &p, k.shape, s.lengths, s.total);
    const int64_t known_total = total;
    if (!fault)
        accepted(t, bevel_jagged_select_output_shape(t->context, pointer(t, &from), selection,
                                                     pointer(t, &shape), pointer(t, &total)));
    EXPECT(t, !is_sound(t) || (total == known_total && elements_of(shape) == listed));
    const bevel_jagged out = jagged_of(t, WRITTEN, &p, shape, NULL, total);
    RUN(t, bevel_jagged_select(t->context, pointer(t, &from), selection, pointer(t, &out)));
    if (!defines(t))
        return;
    const double *values = values_of(t, from.values);
    double *to = definition_of(t, out.values), *lengths = definition_of(t, out.lengths);
    for (int64_t i = 0; i < listed; to += s.lengths[list[i++]] * s.width) {
        lengths[i] = (double)s.lengths[list[i]];
        memcpy(to, values + s.offsets[list[i]] * s.width,
               s.lengths[list[i]] * s.width * sizeof *to);
    }
}

static void regroup(trial *t) {
    const bevel_dtype type = any_type(t);
    const int64_t count = between(t, 1, 4), rows = long_extent(t, 9, 900);
    const int64_t *widths = numbers(t, count, 0, one_in(t, 16) ? 20000 : 40);
    bevel_tensor *matrices = keep(t, NULL, count * sizeof *matrices);
    for (int64_t i = 0; i < count; i++)
        matrices[i] = by_value(tensor(t, READ, type, SHAPE(rows, widths[i]), movables));
    int64_t blocks = between(t, 0, 6), columns = 0, *plan = numbers(t, 3 * blocks, 0, count - 1);
    for (int64_t *block = plan; block < plan + 3 * blocks; block += 3) {
        block[1] = between(t, 0, widths[block[0]]);
        columns += block[2] = between(t, 0, widths[block[0]] - block[1]);
    }
    const bevel_tensor *listed = indices(t, READ, SHAPE(blocks, 3), plan);
    RUN(t, bevel_regroup(t->context, pointer(t, matrices), length_of(t, count), listed,
                         output(t, type, SHAPE(rows, columns))));
}

/* ---- Ids ---- */

/* For blocks of one size a key, the only form that has no options. */
static void define_buckets(trial *t, const keyed *k, int64_t shards, const double *blocks,
                           const double *ids, const bevel_jagged *out, double *inverse) {
    double *values = definition_of(t, out->values), *lengths = definition_of(t, out->lengths);
    for (int64_t shard = 0, to = 0; shard < shards; shard++)
        for (int64_t key = 0; key < k->keys; key++)
            for (int64_t segment = k->firsts[key]; segment < k->firsts[key + 1]; segment++)
                for (int64_t i = k->s.offsets[segment]; i < k->s.offsets[segment + 1]; i++) {
                    const int64_t id = (int64_t)ids[i], block = (int64_t)blocks[key];
                    const bool in_blocks = block > 0 && id < block * shards;
                    if ((in_blocks ? id / block : id % shards) != shard)
                        continue;
                    const int64_t local = in_blocks ? id % block : id / shards;
                    if (inverse)
                        inverse[i] = (double)to;
                    values[to++] = (double)local;
                    lengths[shard * k->s.count + segment]++;
                }
}

static void bucketize(trial *t) {
    const bool plain = !one_in(t, 2);
    const keyed k = any_keyed(t, one_in(t, 3), SHAPE(1));
    const int64_t shards =
        between(t, 1, one_in(t, 12) && k.s.total < 100 && k.s.count < 20 ? 2000 : 5);
    const payload p = any_payload(t, index_type(t), SHAPE(1));
    const bevel_jagged from = jagged_of(t, READ, &p, k.shape, k.s.lengths, k.s.total);
    const bevel_tensor *sizes = input(t, index_type(t), SHAPE(k.keys), 0, one_in(t, 3) ? 1 : 30);
    bevel_bucketize_options options = bevel_bucketize_defaults();
    options.stride_per_key = k.stride_per_key;
    options.keeps_ids = !plain && one_in(t, 3);
    if (!plain && one_in(t, 2)) {
        int64_t *counts = numbers(t, k.keys, 1, 3);
        for (int64_t key = 0; key < k.keys; key++)
            counts[key] *= shards;
        options.block_counts = indices(t, READ, SHAPE(k.keys), counts);
    }
    if (!plain && one_in(t, 2)) {
        bevel_tensor *lists = keep(t, NULL, k.keys * sizeof *lists);
        for (int64_t key = 0; key < k.keys; key++)
            lists[key] = by_value(indices(t, READ, SHAPE(shards + 1),
                                          offsets_of(t, numbers(t, shards, 0, 40), shards)));
        options.boundaries = lists;
    }
    const bevel_shape ids = SHAPE(k.s.total);
    options.inverse = one_in(t, 3) ? NULL : output(t, p.value_type, ids);
    options.shard_of = one_in(t, 2) ? NULL : output(t, p.value_type, ids);
    options.positions = one_in(t, 2) ? NULL : output(t, p.value_type, ids);
    const bevel_shape shape =
        shape_of((int64_t[]){shards, k.shape.sizes[0], k.shape.sizes[1]}, k.shape.ndim + 1);
    const bevel_jagged out = jagged_of(t, WRITTEN, &p, shape, NULL, k.s.total);
    RUN(t, bevel_block_bucketize(t->context, pointer(t, &from), sizes, sized(t, &options),
                                 pointer(t, &out)));
    if (defines(t) && plain)
        define_buckets(t, &k, shards, values_of(t, sizes), values_of(t, from.values), &out,
                       definition_of(t, options.inverse));
}

static void check_bounds(trial *t) {
    const bool mends = !one_in(t, 3);
    const keyed k = any_keyed(t, false, SHAPE(1));
    const int role = mends ? CHANGED : READ;
    const int64_t *rows = numbers(t, k.keys, 20, 25);
    int64_t *ids = numbers(t, k.s.total, mends ? -3 : -1, mends ? 30 : 19), repairs = 0, faults = 0;
    const bool bad_offset = mends && any_fault(t, 1);
    if (bad_offset)
        k.s.offsets[between(t, 0, k.s.count)] = ONE_OF(t, -1, k.s.total + 1);
    const bevel_tensor *given = indices(t, role, SHAPE(k.s.total), ids);
    RUN(t,
        bevel_check_bounds(t->context, given, indices(t, role, SHAPE(k.s.count + 1), k.s.offsets),
                           indices(t, READ, SHAPE(k.keys), rows), mends ? &repairs : NULL));
    note(t, repairs);
    if (bad_offset)
        return;
    for (int64_t key = 0; key < k.keys; key++)
        for (int64_t i = k.s.offsets[k.firsts[key]]; i < k.s.offsets[k.firsts[key + 1]]; i++)
            if (ids[i] < -1 || ids[i] >= rows[key]) {
                ids[i] = 0;
                faults++;
            }
    EXPECT(t, !is_sound(t) || repairs == faults);
    define_by_list(t, given, ids, k.s.total);
}

static const char skewed[] = "skew=1,2,3 values=45000";
static const char past_caches[] = "values=33554432 length=4,4096,4194304";

const operator_case jagged_cases[] = {
    {"segment_reduce", reduce, 168, 48,
     .large = "skew=1,2 reduction=0,3; skew=3 values=90000 reduction=0,1,2 x=float32,int32;"
              "skew=3 values=90000 reduction=0 x=float64,int64"},
    {"segment_sum", reduce, 8, 4, "reduction=0",
     "fault=1 skew=1,2 values=1500;"
     "overflows=1 x=int32,int64 length=4 values=9000",
     .timed = past_caches, .check_only = true},
    {"segment_softmax", softmax, 30},
    {"lengths_to_offsets", lengths_to_offsets, 30, 6, NULL, "fault=1 skew=2 values=900", "skew=2"},
    {"offsets_to_lengths", offsets_to_lengths, 30, 6, NULL, "fault=1 skew=1,2 values=1500",
     "skew=2"},
    {"segment_positions", positions, 30},
    {"length_per_key", length_per_key, 12, 6, .large = "skew=2"},
    {"to_padded_dense", padded, 52, 12, NULL, "fault=1 skew=1,2 values=1500", skewed},
    {"from_padded_dense", padded, 52, 12, "pads=0", "fault=1 skew=1,2 values=1500", skewed},
    {"jagged_select", select_segments, 52, 16, NULL,
     "fault=1,2,3 skew=2 values=600; form=0,1 length=1 values=0", skewed, past_caches},
    {"regroup", regroup, 13},
    {"block_bucketize", bucketize, 48},
    {"check_bounds", check_bounds, 30},
    {0},
};
