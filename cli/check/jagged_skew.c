/* The jagged operators against the reference, on segments of every skew and on bad ones. Values are
 * small whole numbers, so that every sum is exact in any order. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "check.h"

typedef enum skew { MIXED, TINY, GIANT, MOSTLY_EMPTY, EVEN, SKEWS } skew;

typedef struct segments {
    int64_t count, total, width;
    const bevel_tensor *lengths, *offsets, *values;
} segments;

static const bevel_tensor *draw_values(fixture *f, bevel_dtype type, int64_t rows, int64_t width) {
    static const uint16_t float16s[] = {0xc200, 0xc000, 0xbc00, 0x3c00, 0x4000, 0x4200};
    if (type.bits == 8)
        return random_bytes(f, type, SHAPE(rows, width));
    const bevel_tensor *values = blank(f, type, SHAPE(rows, width));
    for (int64_t i = 0; i < rows * width; i++)
        if (type.code == BEVEL_CODE_FLOAT && type.bits == 16)
            ((uint16_t *)values->data)[i] = float16s[draw(f, 0, COUNT(float16s) - 1)];
        else
            set_value(values, i, (double)draw(f, -900, 900));
    return values;
}

/* About `rows` in all. The number of segments is a multiple of 6, so that keys can share them. */
static segments draw_segments(trial *t, bevel_dtype type, int64_t width, int64_t rows) {
    fixture *f = &t->data;
    const skew kind = (skew)(t->index % SKEWS);
    const int64_t even = INT64_C(4) << draw(f, 0, 9);
    const int64_t sixth = kind == MIXED   ? rows / 3000
                          : kind == GIANT ? 0
                          : kind == EVEN  ? rows / even / 6
                                          : rows / 24;
    segments s = {.count = 6 * (sixth + 1), .width = width};
    const bevel_dtype index_type = draw_index_type(f);
    s.lengths = blank(f, index_type, SHAPE(s.count));
    s.offsets = blank(f, index_type, SHAPE(s.count + 1));
    set_value(s.offsets, 0, 0);
    for (int64_t i = 0; i < s.count; i++) {
        const int64_t length = kind == MIXED
                                   ? draw(f, 0, (INT64_C(1) << draw(f, 0, 13)) / width + 1)
                               : kind == TINY  ? draw(f, 0, 3)
                               : kind == GIANT ? (i == 2 ? rows : draw(f, 0, 20))
                               : kind == EVEN  ? (even < rows ? even : rows / 6)
                                               : (draw(f, 0, 200) ? 0 : draw(f, 0, 300));
        set_value(s.lengths, i, (double)length);
        set_value(s.offsets, i + 1, (double)(s.total += length));
    }
    s.values = draw_values(f, type, s.total, width);
    describe(t, "trial %d: %" PRId64 " segments of %" PRId64 " rows of %" PRId64 " x %d bits",
             t->index, s.count, s.total, width, type.bits);
    return s;
}

static int64_t draw_width(trial *t) {
    return t->index % 4 == 0 || t->index % 7 == 1 ? 1 : draw(&t->data, 2, t->index % 2 ? 8 : 70);
}

/* Several tiles, and on a real device enough pieces for two passes of joining. */
static int64_t rows_for(const trial *t, int64_t width) {
    return (t->small ? 11000 : t->index % SKEWS == GIANT ? 300000 : 90000) / width;
}

static void check_reduce(trial *t) {
    fixture *f = &t->data;
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_INT32, BEVEL_FLOAT64,
                                 BEVEL_FLOAT16, BEVEL_INT64, BEVEL_BFLOAT16};
    const bevel_dtype type = types[t->index % COUNT(types)];
    const int64_t width = draw_width(t);
    const segments s = draw_segments(t, type, width, rows_for(t, width));
    if (t->index % 12 == 6 && s.total > 0)
        set_value(s.values, draw(f, 0, s.total * width - 1), NAN);
    /* Offsets need not cover the values, and may count batches. */
    const int64_t skipped = draw(f, 0, 2), count = s.count - 2 * skipped;
    const bevel_tensor offsets =
        bevel_dense((char *)s.offsets->data + skipped * s.offsets->dtype.bits / 8, s.offsets->dtype,
                    SHAPE(count + 1));
    bevel_segment_options options = bevel_segment_defaults();
    options.batch_size = t->index % 7 == 3 ? 3 : 1;
    for (int64_t i = 0; i <= count; i++)
        set_value(&offsets, i, floor(value_at(&offsets, i) / (double)options.batch_size));
    for (int turn = 0; turn < (t->small ? 2 : 4); turn++) {
        const bevel_reduction reduction = (bevel_reduction)((t->index + 2 * turn + turn / 2) % 4);
        const bool to_double = reduction == BEVEL_REDUCE_MEAN && type.code == BEVEL_CODE_INT;
        const bevel_tensor *actual =
                               blank(f, to_double ? BEVEL_FLOAT64 : type, SHAPE(count, width)),
                           *expected = blank_like(f, actual);
        finish(t, bevel_segment_reduce(t->tier, reduction, placed(t, s.values), placed(t, &offsets),
                                       &options, placed(t, actual)));
        must(t->reference,
             bevel_segment_reduce(t->reference, reduction, s.values, &offsets, &options, expected));
        expect_same(t, actual, expected);
    }
}

/* Values of 1, 2, 4 and 8 bytes, so that rows move in units of every size. */
static segments draw_movables(trial *t) {
    const bevel_dtype types[] = {BEVEL_UINT8, BEVEL_FLOAT16, BEVEL_INT64, BEVEL_FLOAT32};
    const int64_t width = t->index == 4 ? 16 : draw_width(t);
    return draw_segments(t, types[t->index % COUNT(types)], width, rows_for(t, width) / 2);
}

static void check_padded(trial *t) {
    fixture *f = &t->data;
    const segments s = draw_movables(t);
    const int64_t longest = draw(f, 1, 2 * s.total / s.count + 2);
    const bevel_tensor *padding = random_bytes(f, s.values->dtype, SHAPE(1));
    const bevel_tensor *dense = blank(f, s.values->dtype, SHAPE(s.count, longest, s.width)),
                       *back = blank_like(f, s.values);
    const bevel_tensor *expected_dense = blank_like(f, dense), *expected_back = blank_like(f, back);
    finish(t, bevel_to_padded_dense(t->tier, placed(t, s.values), placed(t, s.offsets),
                                    t->index % 2 ? padding : placed(t, padding), placed(t, dense)));
    finish(t, bevel_from_padded_dense(t->tier, placed(t, dense), placed(t, s.offsets),
                                      placed(t, back)));
    must(t->reference,
         bevel_to_padded_dense(t->reference, s.values, s.offsets, padding, expected_dense));
    must(t->reference, bevel_from_padded_dense(t->reference, dense, s.offsets, expected_back));
    expect_same(t, dense, expected_dense);
    expect_same(t, back, expected_back);
}

static bevel_jagged placed_jagged(trial *t, const bevel_jagged *x) {
    return (bevel_jagged){placed(t, x->values), placed(t, x->lengths), placed(t, x->weights)};
}

static bevel_jagged blank_jagged(fixture *f, const bevel_jagged *like, const bevel_shape *shape,
                                 int64_t total) {
    return (bevel_jagged){blank(f, like->values->dtype, SHAPE(total, like->values->shape[1])),
                          blank(f, like->lengths->dtype, shape->ndim, shape->sizes),
                          like->weights ? blank(f, BEVEL_FLOAT32, SHAPE(total)) : NULL};
}

static const bevel_tensor *draw_strides(fixture *f, int64_t count) {
    const bevel_tensor *strides = blank(f, draw_index_type(f), SHAPE(6));
    for (int64_t key = 0, left = count; key < 6; key++) {
        const int64_t stride = key < 5 ? draw(f, 0, left / 2) : left;
        set_value(strides, key, (double)stride);
        left -= stride;
    }
    return strides;
}

static void check_select(trial *t) {
    enum { SEGMENTS, KEYS, SAMPLES, UNEVEN_KEYS, FORMS };
    fixture *f = &t->data;
    const segments s = draw_movables(t);
    const int form = (t->index + t->index / 8) % FORMS;
    const bevel_tensor by_key =
        bevel_dense(s.lengths->data, s.lengths->dtype, SHAPE(6, s.count / 6));
    const bevel_jagged in = {s.values, form == KEYS || form == SAMPLES ? &by_key : s.lengths,
                             t->index % 3 ? NULL : random_floats(f, -1, 1, SHAPE(s.total))};
    const int64_t choices = form == SEGMENTS ? s.count : form == SAMPLES ? s.count / 6 : 6;
    const bevel_tensor *indices = blank(f, draw_index_type(f), SHAPE(draw(f, 1, choices + 1)));
    for (int64_t i = 0; i < element_count(indices); i++)
        set_value(indices, i, (double)draw(f, 0, choices - 1));
    bevel_selection selection = bevel_selection_of(indices);
    selection.stride_per_key = form == UNEVEN_KEYS ? draw_strides(f, s.count) : NULL;
    selection.axis = form == SAMPLES;
    bevel_shape shapes[2] = {0};
    int64_t totals[2] = {0};
    must(t->reference,
         bevel_jagged_select_output_shape(t->reference, &in, &selection, shapes, totals));
    const bevel_jagged actual = blank_jagged(f, &in, shapes, *totals),
                       expected = blank_jagged(f, &in, shapes, *totals);
    must(t->reference, bevel_jagged_select(t->reference, &in, &selection, &expected));

    const bevel_jagged from = placed_jagged(t, &in), to = placed_jagged(t, &actual);
    bevel_selection moved = selection; /* either side will do */
    moved.indices = placed(t, indices);
    moved.stride_per_key = placed(t, selection.stride_per_key);
    must(t->tier, bevel_jagged_select_output_shape(
                      t->tier, &from, t->index % 2 ? &moved : &selection, &shapes[1], &totals[1]));
    finish(t, bevel_jagged_select(t->tier, &from, t->index % 2 ? &selection : &moved, &to));
    t->failed |= totals[0] != totals[1] || shapes[0].ndim != shapes[1].ndim ||
                 memcmp(shapes[0].sizes, shapes[1].sizes, shapes[0].ndim * sizeof(int64_t)) != 0;
    expect_same(t, actual.values, expected.values);
    expect_same(t, actual.lengths, expected.lengths);
    if (in.weights)
        expect_same(t, actual.weights, expected.weights);
}

static void check_lists(trial *t) {
    fixture *f = &t->data;
    const segments s = draw_segments(t, BEVEL_UINT8, 1, rows_for(t, 1));
    const bevel_tensor *offsets = blank_like(f, s.offsets), *lengths = blank_like(f, s.lengths);
    const bevel_tensor *strides = t->index % 2 ? draw_strides(f, s.count) : NULL;
    const bevel_tensor *sums[] = {blank(f, BEVEL_INT64, SHAPE(6)), blank(f, BEVEL_INT64, SHAPE(6))},
                       *ends[] = {blank(f, BEVEL_INT64, SHAPE(7)), blank(f, BEVEL_INT64, SHAPE(7))};
    int64_t total = -1;
    finish(t, bevel_lengths_to_offsets(t->tier, placed(t, s.lengths), placed(t, offsets)));
    finish(t, bevel_offsets_to_lengths(t->tier, placed(t, s.offsets), placed(t, lengths)));
    finish(t, bevel_offsets_total(t->tier, placed(t, s.offsets), &total));
    finish(t, bevel_length_per_key(t->tier, placed(t, s.lengths), strides, sums[0], ends[0]));
    must(t->reference, bevel_length_per_key(t->reference, s.lengths, strides, sums[1], ends[1]));
    t->failed |= total != s.total;
    expect_same(t, offsets, s.offsets);
    expect_same(t, lengths, s.lengths);
    expect_same(t, sums[0], sums[1]);
    expect_same(t, ends[0], ends[1]);
}

static void check_bad_offsets(trial *t) {
    fixture *f = &t->data;
    const segments s = draw_segments(t, BEVEL_FLOAT32, 1, rows_for(t, 1) / 4);
    const double wrong[] = {-1, (double)s.total + 1, INT32_MAX, INT32_MIN};
    for (int64_t spoiled = t->index % 3 ? 1 : s.count / 2; spoiled > 0; spoiled--)
        set_value(s.offsets, draw(f, 0, s.count - 1), wrong[draw(f, 0, COUNT(wrong) - 1)]);
    const bevel_tensor *sums = blank(f, BEVEL_FLOAT32, SHAPE(s.count, 1)),
                       *dense = blank(f, BEVEL_FLOAT32, SHAPE(s.count, 2, 1));
    int64_t total;
    expect_refusal(
        t, bevel_segment_sum(t->tier, placed(t, s.values), placed(t, s.offsets), placed(t, sums)),
        BEVEL_ERROR_VALUE, "offsets[");
    expect_refusal(t,
                   bevel_to_padded_dense(t->tier, placed(t, s.values), placed(t, s.offsets), NULL,
                                         placed(t, dense)),
                   BEVEL_ERROR_VALUE, "offsets[");
    expect_refusal(t,
                   bevel_from_padded_dense(t->tier, placed(t, dense), placed(t, s.offsets),
                                           placed(t, s.values)),
                   BEVEL_ERROR_VALUE, "offsets[");
    expect_refusal(t, bevel_offsets_total(t->tier, placed(t, s.offsets), &total), BEVEL_ERROR_VALUE,
                   "offsets[");
}

/* One fault at a time, on a batch that is otherwise good. */
static void check_bad_lengths(trial *t) {
    fixture *f = &t->data;
    const segments s = draw_segments(t, BEVEL_INT32, 1, 600);
    const bevel_tensor *indices = blank(f, BEVEL_INT64, SHAPE(s.count)),
                       *offsets = blank(f, BEVEL_INT32, SHAPE(s.count + 1));
    for (int64_t i = 0; i < s.count; i++)
        set_value(indices, i, (double)i);
    const bevel_jagged in = {s.values, s.lengths, NULL},
                       out = {blank_like(f, s.values), blank_like(f, s.lengths), NULL};
    const struct {
        const bevel_tensor *list;
        double value;
        bevel_status status;
        const char *words;
    } faults[] = {{s.lengths, -5, BEVEL_ERROR_VALUE, "lengths[1] is -5"},
                  {s.lengths, 1e9, BEVEL_ERROR_VALUE, "lengths add up to"},
                  {indices, (double)s.count, BEVEL_ERROR_INDEX, "indices[1] is"}};
    for (int i = 0; i < COUNT(faults); i++) {
        const double good = value_at(faults[i].list, 1);
        set_value(faults[i].list, 1, faults[i].value);
        const bevel_jagged from = placed_jagged(t, &in), to = placed_jagged(t, &out);
        const bevel_selection selection = bevel_selection_of(placed(t, indices));
        expect_refusal(t, bevel_jagged_select(t->tier, &from, &selection, &to), faults[i].status,
                       faults[i].words);
        set_value(faults[i].list, 1, good);
    }
    set_value(s.lengths, 1, INT32_MAX);
    set_value(s.lengths, 2, INT32_MAX);
    expect_refusal(t, bevel_lengths_to_offsets(t->tier, placed(t, s.lengths), placed(t, offsets)),
                   BEVEL_ERROR_OVERFLOW, "overflows int32");

    const bevel_tensor *halves = blank(f, BEVEL_INT32, SHAPE(2)),
                       *sum = blank(f, s.lengths->dtype, SHAPE(1));
    set_value(halves, 0, 1);
    set_value(halves, 1, 3);
    for (int i = 1; i < 3 && s.lengths->dtype.bits == 64; i++)
        set_value(s.lengths, i, 0x1p62);
    expect_refusal(
        t, bevel_segment_sum(t->tier, placed(t, s.lengths), placed(t, halves), placed(t, sum)),
        BEVEL_ERROR_OVERFLOW, "segment 0 overflows");
}

const check jagged_skew_checks[] = {
    {"jagged_skew_reduce", 3, check_reduce, .gpu_trials = 24},
    {"jagged_skew_padded", 3, check_padded, .gpu_trials = 20},
    {"jagged_skew_select", 4, check_select, .gpu_trials = 20},
    {"jagged_skew_lists", 2, check_lists, .gpu_trials = 8},
    {"jagged_bad_offsets", 2, check_bad_offsets, .gpu_trials = 12},
    {"jagged_bad_lengths", 1, check_bad_lengths, .gpu_trials = 4},
    {0},
};
