/* Arithmetic on jagged values, on segments that are empty, short, and longer than a block. */
#include "case.h"

typedef struct sequences {
    int64_t count, total;
    const bevel_tensor *offsets;
} sequences;

static sequences any_sequences(trial *t) {
    const int64_t count = named(t, "segments", between(t, 0, 7)), length = named(t, "length", 0);
    int64_t *lengths = numbers(t, count, length, length ? length : ONE_OF(t, 3, 9, 40));
    if (count > 0 && one_in(t, 6) && !length && !t->recipe.small)
        lengths[0] = 140;
    const int64_t *offsets = offsets_of(t, lengths, count);
    return (sequences){count, offsets[count], indices(t, READ, SHAPE(count + 1), offsets)};
}

static void beside_dense(trial *t) {
    const bevel_dtype type = float_type(t);
    const sequences s = any_sequences(t);
    const int64_t width = long_extent(t, 20, 200);
    const bevel_tensor *x = input(t, type, SHAPE(s.total, width), -2, 2),
                       *y = input(t, type, SHAPE(s.count, between(t, 0, 12), width), -2, 2),
                       *out = output(t, type, SHAPE(s.total, width));
    const bool multiplies = one_in(t, 2);
    RUN(t, (multiplies ? bevel_jagged_multiply_dense : bevel_jagged_add_dense)(t->context, x,
                                                                               s.offsets, y, out));
}

static void products(trial *t) {
    const bevel_dtype type = float_type(t);
    const sequences s = any_sequences(t);
    const int64_t m = long_extent(t, 14, 140), n = extent(t, 40);
    const bevel_shape matrices = SHAPE(s.count, m, n), jagged = SHAPE(s.total, n);
    const bool sums = one_in(t, 2);
    const bevel_tensor *x = input(t, type, SHAPE(s.total, m), -2, 2),
                       *y = input(t, type, sums ? jagged : matrices, -2, 2),
                       *out = output(t, type, sums ? matrices : jagged);
    RUN(t, (sums ? bevel_jagged_jagged_bmm : bevel_jagged_dense_bmm)(t->context, x, s.offsets, y,
                                                                     out));
}

static void attention(trial *t) {
    const bevel_dtype type =
        ONE_TYPE(t, "x", BEVEL_FLOAT32, BEVEL_FLOAT32, BEVEL_FLOAT64, BEVEL_FLOAT16);
    const sequences s = any_sequences(t);
    const int64_t heads = named(t, "heads", extent(t, 2));
    const bevel_shape keys = SHAPE(s.total, heads, named(t, "size", extent(t, 20))),
                      values = SHAPE(s.total, heads, named(t, "size", extent(t, 35)));
    bevel_attention_options options = bevel_attention_defaults();
    options.causal = one_in(t, 2);
    if (one_in(t, 3))
        options.scale = real(t, 0.3);
    const bevel_attention_options *given = sized(t, &options);
    const bevel_tensor *q = input(t, type, keys, -1, 1), *k = input(t, type, keys, -1, 1),
                       *v = input(t, type, values, -1, 1);
    if (!named(t, "backward", one_in(t, 2))) {
        const bevel_tensor *out = inexact(t, output(t, type, values), 16);
        RUN(t, bevel_jagged_attention(t->context, q, k, v, s.offsets, given, out));
        return;
    }
    const bevel_tensor *grad = input(t, type, values, -1, 1),
                       *grad_q = inexact(t, output(t, type, keys), 64),
                       *grad_k = inexact(t, output(t, type, keys), 64),
                       *grad_v = inexact(t, output(t, type, values), 16);
    RUN(t, bevel_jagged_attention_backward(t->context, q, k, v, s.offsets, given, grad, grad_q,
                                           grad_k, grad_v));
}

const operator_case jagged_arithmetic_cases[] = {
    {"jagged_beside_dense", beside_dense, 20},
    {"jagged_bmm", products, 24},
    {"jagged_attention", attention, 24},
    {0},
};
