/* Each tier's draws against the reference's, on small grids that take many steps. */
#include <inttypes.h>

#include "check.h"

typedef struct draw_case {
    bevel_draw draw;
    const bevel_tensor *actual, *expected;
} draw_case;

static draw_case draw_part(trial *t, bevel_dtype type) {
    fixture *f = &t->data;
    draw_case c = {.draw = bevel_draw_at(draw(f, 0, INT64_MAX - 1), (UINT64_C(1) << 34) - 4)};
    c.draw.like = (bevel_gpu_geometry){(int32_t)draw(f, 1, 3), 256};
    c.draw.total = draw(f, 0, 500) * draw(f, 1, 8);
    c.draw.start = t->index % 3 ? 0 : draw(f, 0, c.draw.total);
    c.actual = blank(f, type, SHAPE(c.draw.total - c.draw.start));
    c.expected = blank_like(f, c.actual);
    describe(t, "trial %d: from %" PRId64 " of %" PRId64, t->index, c.draw.start, c.draw.total);
    return c;
}

/* Rounding to float16 has a check of its own. */
static bevel_dtype float_type(const trial *t) {
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_FLOAT64, BEVEL_FLOAT32, BEVEL_BFLOAT16};
    return types[t->index % COUNT(types)];
}

/* What an H100 printed for torch.rand(4) with this seed. */
static void check_known(trial *t) {
    static const float known[] = {0.1690460741519928F, 0.8639421463012695F, 0.32605183124542236F,
                                  0.2299882471561432F};
    const bevel_tensor *actual = blank(&t->data, BEVEL_FLOAT32, SHAPE(4));
    const bevel_tensor expected = bevel_dense(known, BEVEL_FLOAT32, 1, actual->shape);
    const bevel_draw at = bevel_draw_at(20260914, 0);
    must(t->tier, bevel_random_uniform(t->tier, &at, 0, 1, actual, NULL));
    expect_same(t, actual, &expected);
}

static void check_floats(trial *t) {
    const draw_case c = draw_part(t, float_type(t));
    must(t->tier, bevel_random_uniform(t->tier, &c.draw, -2, 5, c.actual, NULL));
    must(t->reference, bevel_random_uniform(t->reference, &c.draw, -2, 5, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
    must(t->tier, bevel_random_normal(t->tier, &c.draw, 1, 3, c.actual, NULL));
    must(t->reference, bevel_random_normal(t->reference, &c.draw, 1, 3, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
}

/* Looser than the last, for an emulator that misrounds a word on its way to a float. */
static void check_normal(trial *t) {
    const draw_case c = draw_part(t, t->index ? BEVEL_FLOAT32 : BEVEL_FLOAT64);
    must(t->tier, bevel_random_normal(t->tier, &c.draw, 1, 3, c.actual, NULL));
    must(t->reference, bevel_random_normal(t->reference, &c.draw, 1, 3, c.expected, NULL));
    expect_close(t, c.actual, c.expected, 64);
}

static void check_integers(trial *t) {
    const bevel_dtype types[] = {BEVEL_INT64, BEVEL_INT32, BEVEL_UINT8, BEVEL_FLOAT64,
                                 BEVEL_BFLOAT16};
    const draw_case c = draw_part(t, types[t->index % COUNT(types)]);
    const int64_t highest = draw(&t->data, 0, (INT64_C(1) << (c.actual->dtype.bits / 2 + 2)) - 1);
    must(t->tier, bevel_random_integers(t->tier, &c.draw, 0, highest, c.actual, NULL));
    must(t->reference, bevel_random_integers(t->reference, &c.draw, 0, highest, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
}

static void check_bernoulli(trial *t) {
    const draw_case c = draw_part(t, float_type(t));
    must(t->tier, bevel_random_bernoulli(t->tier, &c.draw, 0.3, c.actual, NULL));
    must(t->reference, bevel_random_bernoulli(t->reference, &c.draw, 0.3, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
    const bevel_tensor *p = blank_like(&t->data, c.actual);
    for (int64_t i = 0; i < p->shape[0]; i++)
        set_value(p, i, draw_float(&t->data, 0, 1));
    must(t->tier, bevel_random_bernoulli_each(t->tier, &c.draw, p, c.actual, NULL));
    must(t->reference, bevel_random_bernoulli_each(t->reference, &c.draw, p, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
}

static void check_dropout(trial *t) {
    const draw_case c = draw_part(t, float_type(t));
    const bevel_tensor *x = blank_like(&t->data, c.actual);
    const bevel_tensor *mask = blank(&t->data, BEVEL_BOOL, 1, x->shape);
    for (int64_t i = 0; i < x->shape[0]; i++)
        set_value(x, i, draw_float(&t->data, -9, 9));
    must(t->tier, bevel_dropout(t->tier, &c.draw, x, 0.2, c.actual, mask, NULL));
    must(t->reference, bevel_dropout(t->reference, &c.draw, x, 0.2, c.expected, NULL, NULL));
    expect_same(t, c.actual, c.expected);
    must(t->tier, bevel_dropout_backward(t->tier, mask, NULL, x, 0.2, c.actual));
    must(t->reference, bevel_dropout_backward(t->reference, NULL, &c.draw, x, 0.2, c.expected));
    expect_same(t, c.actual, c.expected);
}

const check random_checks[] = {{"random_known", 1, check_known},
                               {"random_floats", 8, check_floats},
                               {"random_normal", 3, check_normal},
                               {"random_integers", 10, check_integers},
                               {"random_bernoulli", 8, check_bernoulli},
                               {"random_dropout", 12, check_dropout},
                               {0}};
