/* The jagged operators against their definitions. Values are small whole numbers, so that every sum
 * is exact in any order. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "check.h"

static int64_t index_at(const bevel_tensor *list, int64_t i) { return (int64_t)value_at(list, i); }

typedef struct segments {
    int64_t count, total, width;
    const bevel_tensor *lengths, *offsets, *values;
} segments;

/* Now and then one is long enough to be cut into pieces. */
static segments draw_segments(trial *t, bevel_dtype type, int64_t width) {
    fixture *f = &t->data;
    segments s = {.count = t->index == 1 ? 600 : draw(f, 0, 35), .width = width};
    const bevel_dtype index_type = draw_index_type(f);
    const bevel_tensor *lengths = blank(f, index_type, SHAPE(s.count)),
                       *offsets = blank(f, index_type, SHAPE(s.count + 1));
    const int64_t longest = t->index % 3 || width > 1 ? 9 : 100,
                  giant = t->index % 7 ? -1 : draw(f, 0, s.count);
    set_value(offsets, 0, 0);
    for (int64_t i = 0; i < s.count; i++) {
        set_value(lengths, i, (double)(i == giant ? 40000 / width : draw(f, 0, longest)));
        set_value(offsets, i + 1, (double)(s.total += index_at(lengths, i)));
    }
    const bevel_tensor *values = blank(f, type, SHAPE(s.total, width));
    for (int64_t i = 0; i < s.total * width; i++)
        set_value(values, i, (double)draw(f, -50, 50));
    describe(t, "trial %d: %" PRId64 " segments of width %" PRId64, t->index, s.count, width);
    s.lengths = lengths;
    s.offsets = offsets;
    s.values = values;
    return s;
}

static int64_t draw_width(fixture *f) { return draw(f, 0, 2) ? 1 : draw(f, 2, 85); }

static bevel_dtype number_type(const trial *t) {
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_FLOAT64, BEVEL_INT32, BEVEL_INT64};
    return types[t->index % COUNT(types)];
}

static double reduce_column(const segments *s, bevel_reduction reduction, int64_t segment,
                            int64_t column) {
    const int64_t begin = index_at(s->offsets, segment), end = index_at(s->offsets, segment + 1);
    double result = 0;
    for (int64_t row = begin; row < end; row++) {
        const double x = value_at(s->values, row * s->width + column);
        if (reduction == BEVEL_REDUCE_SUM || reduction == BEVEL_REDUCE_MEAN)
            result += x;
        else if (row == begin || (reduction == BEVEL_REDUCE_MIN ? x < result : x > result))
            result = x;
    }
    return reduction == BEVEL_REDUCE_MEAN && end > begin ? result / (double)(end - begin) : result;
}

static void check_reduce(trial *t) {
    fixture *f = &t->data;
    const bevel_dtype type = number_type(t);
    const segments s = draw_segments(t, type, draw_width(f));
    for (bevel_reduction reduction = BEVEL_REDUCE_SUM; reduction <= BEVEL_REDUCE_MAX; reduction++) {
        const bool to_double = reduction == BEVEL_REDUCE_MEAN && type.code == BEVEL_CODE_INT;
        const bevel_tensor *actual =
            blank(f, to_double ? BEVEL_FLOAT64 : type, SHAPE(s.count, s.width));
        const bevel_tensor *expected = blank_like(f, actual);
        must(t->tier, bevel_segment_reduce(t->tier, reduction, s.values, s.offsets, NULL, actual));
        for (int64_t i = 0; i < s.count * s.width; i++)
            set_value(expected, i, reduce_column(&s, reduction, i / s.width, i % s.width));
        expect_same(t, actual, expected);
    }
}

static void check_softmax(trial *t) {
    fixture *f = &t->data;
    const segments s =
        draw_segments(t, t->index % 2 ? BEVEL_FLOAT64 : BEVEL_FLOAT32, draw_width(f));
    const bevel_tensor *actual = blank_like(f, s.values), *expected = blank_like(f, s.values);
    must(t->tier, bevel_segment_softmax(t->tier, s.values, s.offsets, actual));
    must(t->reference, bevel_segment_softmax(t->reference, s.values, s.offsets, expected));
    expect_close(t, actual, expected, 8);
}

static void check_offsets(trial *t) {
    fixture *f = &t->data;
    const segments s = draw_segments(t, BEVEL_INT32, 1);
    const bevel_tensor *offsets = blank_like(f, s.offsets), *lengths = blank_like(f, s.lengths);
    const bevel_tensor *positions = blank(f, draw_index_type(f), SHAPE(s.total)),
                       *expected = blank_like(f, positions);
    must(t->tier, bevel_lengths_to_offsets(t->tier, s.lengths, offsets));
    must(t->tier, bevel_offsets_to_lengths(t->tier, s.offsets, lengths));
    must(t->tier, bevel_segment_positions(t->tier, s.offsets, positions));
    for (int64_t i = 0; i < s.count; i++)
        for (int64_t at = 0; at < index_at(s.lengths, i); at++)
            set_value(expected, index_at(s.offsets, i) + at, (double)at);
    expect_same(t, offsets, s.offsets);
    expect_same(t, lengths, s.lengths);
    expect_same(t, positions, expected);
}

static void check_padded(trial *t) {
    fixture *f = &t->data;
    const bevel_dtype type = number_type(t);
    const segments s = draw_segments(t, type, draw_width(f));
    const int64_t longest = draw(f, 0, 12);
    const bevel_tensor *padding = blank(f, type, SHAPE(1));
    set_value(padding, 0, (double)draw(f, -1, 0));
    const bevel_tensor *dense = blank(f, type, SHAPE(s.count, longest, s.width)),
                       *back = blank_like(f, s.values);
    const bevel_tensor *expected_dense = blank_like(f, dense), *expected_back = blank_like(f, back);
    must(t->tier, bevel_to_padded_dense(t->tier, s.values, s.offsets, padding, dense));
    must(t->tier, bevel_from_padded_dense(t->tier, dense, s.offsets, back));
    memset(expected_back->data, 0, byte_count(back));
    for (int64_t i = 0; i < element_count(dense); i++) {
        const int64_t segment = i / (longest * s.width), within = i % (longest * s.width);
        const int64_t source = index_at(s.offsets, segment) * s.width + within;
        const bool held = within / s.width < index_at(s.lengths, segment);
        set_value(expected_dense, i, held ? value_at(s.values, source) : value_at(padding, 0));
        if (held)
            set_value(expected_back, source, value_at(s.values, source));
    }
    expect_same(t, dense, expected_dense);
    expect_same(t, back, expected_back);
}

static void check_select(trial *t) {
    fixture *f = &t->data;
    const segments s = draw_segments(t, number_type(t), draw_width(f));
    const int64_t count = draw(f, 0, s.count);
    const bevel_tensor *indices = blank(f, draw_index_type(f), SHAPE(count));
    for (int64_t i = 0; i < count; i++)
        set_value(indices, i, (double)draw(f, 0, s.count - 1));
    const bevel_selection selection = bevel_selection_of(indices);
    const bevel_jagged in = {s.values, s.lengths, NULL};
    bevel_shape shape;
    int64_t total;
    must(t->tier, bevel_jagged_select_output_shape(t->tier, &in, &selection, &shape, &total));
    const bevel_jagged out = {blank(f, s.values->dtype, SHAPE(total, s.width)),
                              blank(f, s.lengths->dtype, shape.ndim, shape.sizes), NULL};
    const bevel_tensor *values = blank_like(f, out.values), *lengths = blank_like(f, out.lengths);
    must(t->tier, bevel_jagged_select(t->tier, &in, &selection, &out));
    for (int64_t i = 0, to = 0; i < count; i++) {
        const int64_t segment = index_at(indices, i);
        set_value(lengths, i, value_at(s.lengths, segment));
        for (int64_t at = index_at(s.offsets, segment) * s.width;
             at < index_at(s.offsets, segment + 1) * s.width; at++)
            set_value(values, to++, value_at(s.values, at));
    }
    expect_same(t, out.values, values);
    expect_same(t, out.lengths, lengths);
}

/* The ids are repaired first, so that the check of bounds runs on each tier too. */
static void check_bucketize(trial *t) {
    fixture *f = &t->data;
    const segments s = draw_segments(t, draw_index_type(f), 1);
    const int64_t shards = draw(f, 1, 5), block = draw(f, 1, 12), rows = 45;
    const bevel_tensor ids = bevel_dense(s.values->data, s.values->dtype, SHAPE(s.total));
    const bevel_tensor lengths = bevel_dense(s.lengths->data, s.lengths->dtype, SHAPE(1, s.count));
    const bevel_tensor row_counts = bevel_dense(&rows, BEVEL_INT64, SHAPE(1)),
                       blocks = bevel_dense(&block, BEVEL_INT64, SHAPE(1));
    int64_t faults = 0, repairs;
    for (int64_t i = 0; i < s.total; i++) {
        if (index_at(&ids, i) == -1)
            set_value(&ids, i, -2);
        faults += index_at(&ids, i) < 0 || index_at(&ids, i) >= rows;
    }
    must(t->tier, bevel_check_bounds(t->tier, &ids, s.offsets, &row_counts, &repairs));
    t->failed |= repairs != faults;

    const bevel_jagged out = {blank_like(f, &ids),
                              blank(f, lengths.dtype, SHAPE(shards, 1, s.count)), NULL};
    const bevel_tensor *inverse = blank_like(f, &ids), *expected_inverse = blank_like(f, &ids);
    const bevel_tensor *expected_ids = blank_like(f, &ids),
                       *expected_lengths = blank_like(f, out.lengths);
    bevel_bucketize_options options = bevel_bucketize_defaults();
    options.inverse = inverse;
    must(t->tier, bevel_block_bucketize(t->tier, &(bevel_jagged){&ids, &lengths, NULL}, &blocks,
                                        &options, &out));
    for (int64_t bucket = 0, to = 0; bucket < shards * s.count; bucket++) {
        const int64_t first = to, segment = bucket % s.count;
        for (int64_t i = index_at(s.offsets, segment); i < index_at(s.offsets, segment + 1); i++) {
            const int64_t id = index_at(&ids, i),
                          local = id < block * shards ? id % block : id / shards;
            if ((id < block * shards ? id / block : id % shards) != bucket / s.count)
                continue;
            set_value(expected_inverse, i, (double)to);
            set_value(expected_ids, to++, (double)local);
        }
        set_value(expected_lengths, bucket, (double)(to - first));
    }
    expect_same(t, out.values, expected_ids);
    expect_same(t, out.lengths, expected_lengths);
    expect_same(t, inverse, expected_inverse);
}

const check jagged_checks[] = {
    {"segment_reduce", 120, check_reduce},
    {"segment_softmax", 30, check_softmax},
    {"offsets", 30, check_offsets},
    {"padded_dense", 50, check_padded},
    {"jagged_select", 50, check_select},
    {"bounds_and_bucketize", 30, check_bucketize},
    {0},
};
