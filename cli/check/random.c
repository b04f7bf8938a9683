/* Each tier's draws against the reference's, on small grids that take many steps. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "check.h"

typedef struct draw_case {
    bevel_draw draw;
    const bevel_tensor *actual, *expected;
} draw_case;

/* Every seventh part lies across the first halving of a draw above 2 GiB. */
static draw_case draw_part(trial *t, bevel_dtype type) {
    fixture *f = &t->data;
    draw_case c = {.draw = bevel_draw_at(draw(f, 0, INT64_MAX - 1), (UINT64_C(1) << 34) - 4)};
    c.draw.like = (bevel_gpu_geometry){(int32_t)draw(f, 1, 3), 256};
    c.draw.total = draw(f, 0, 500) * (t->index % 4 < 3 ? 8 : draw(f, 1, 7));
    c.draw.start = t->index % 3 == 1 ? draw(f, 0, c.draw.total) : 0;
    int64_t count = c.draw.total - c.draw.start;
    if (t->index % 7 == 5) {
        count = draw(f, 2, 900);
        c.draw.total += INT64_C(1) << 36;
        c.draw.start = c.draw.total / 2 - count / 2;
    }
    c.actual = blank(f, type, SHAPE(count));
    c.expected = blank_like(f, c.actual);
    describe(t, "trial %d: from %" PRId64 " of %" PRId64, t->index, c.draw.start, c.draw.total);
    return c;
}

/* On the CPU, rounding to float16 has a check of its own. */
static bevel_dtype float_type(const trial *t) {
    const bevel_dtype types[] = {BEVEL_FLOAT32, BEVEL_FLOAT64,
                                 on_gpu(t) ? BEVEL_FLOAT16 : BEVEL_FLOAT32, BEVEL_BFLOAT16,
                                 BEVEL_FLOAT32};
    return types[t->index % COUNT(types)];
}

/* What an H100 printed for torch.rand(4) with this seed. */
static void check_known(trial *t) {
    static const float known[] = {0.1690460741519928F, 0.8639421463012695F, 0.32605183124542236F,
                                  0.2299882471561432F};
    const bevel_tensor *actual = blank(&t->data, BEVEL_FLOAT32, SHAPE(4));
    const bevel_tensor expected = bevel_dense(known, BEVEL_FLOAT32, 1, actual->shape);
    const bevel_draw at = bevel_draw_at(20260914, 0);
    finish(t, bevel_random_uniform(t->tier, &at, 0, 1, placed(t, actual), NULL));
    expect_same(t, actual, &expected);
}

static void check_floats(trial *t) {
    const draw_case c = draw_part(t, float_type(t));
    finish(t, bevel_random_uniform(t->tier, &c.draw, -2, 5, placed(t, c.actual), NULL));
    must(t->reference, bevel_random_uniform(t->reference, &c.draw, -2, 5, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
    finish(t, bevel_random_normal(t->tier, &c.draw, 1, 3, placed(t, c.actual), NULL));
    must(t->reference, bevel_random_normal(t->reference, &c.draw, 1, 3, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
}

/* Looser than the last, for an emulator that misrounds a word on its way to a float. */
static void check_normal(trial *t) {
    const draw_case c = draw_part(t, t->index ? BEVEL_FLOAT32 : BEVEL_FLOAT64);
    finish(t, bevel_random_normal(t->tier, &c.draw, 1, 3, placed(t, c.actual), NULL));
    must(t->reference, bevel_random_normal(t->reference, &c.draw, 1, 3, c.expected, NULL));
    expect_close(t, c.actual, c.expected, 64);
}

static void check_integers(trial *t) {
    const bevel_dtype types[] = {BEVEL_INT64,   BEVEL_INT32,    BEVEL_UINT8,
                                 BEVEL_FLOAT64, BEVEL_BFLOAT16, bevel_dtype_of(BEVEL_CODE_INT, 16),
                                 BEVEL_FLOAT32};
    const draw_case c = draw_part(t, types[t->index % COUNT(types)]);
    const int64_t most = draw(&t->data, 0, (INT64_C(1) << (c.actual->dtype.bits / 2 + 2)) - 1);
    const bool whole_range = t->index == COUNT(types);
    const int64_t highest = whole_range ? INT64_MAX : most;
    const int64_t lowest = whole_range ? INT64_MIN : c.actual->dtype.bits == 8 ? 0 : -(most / 3);
    finish(t, bevel_random_integers(t->tier, &c.draw, lowest, highest, placed(t, c.actual), NULL));
    must(t->reference,
         bevel_random_integers(t->reference, &c.draw, lowest, highest, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
}

static void check_bernoulli(trial *t) {
    const draw_case c = draw_part(t, float_type(t));
    finish(t, bevel_random_bernoulli(t->tier, &c.draw, 0.3, placed(t, c.actual), NULL));
    must(t->reference, bevel_random_bernoulli(t->reference, &c.draw, 0.3, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
    const bevel_tensor *p =
        blank(&t->data, t->index % 5 == 2 ? BEVEL_FLOAT32 : c.actual->dtype, 1, c.actual->shape);
    for (int64_t i = 0; i < p->shape[0]; i++)
        set_value(p, i, draw_float(&t->data, 0, 1));
    finish(t,
           bevel_random_bernoulli_each(t->tier, &c.draw, placed(t, p), placed(t, c.actual), NULL));
    must(t->reference, bevel_random_bernoulli_each(t->reference, &c.draw, p, c.expected, NULL));
    expect_same(t, c.actual, c.expected);
}

/* A GPU finds it only while it draws. */
static void check_bad_probability(trial *t) {
    const bevel_tensor *p =
        blank(&t->data, t->index % 2 ? BEVEL_FLOAT64 : BEVEL_FLOAT32, SHAPE(70));
    const bevel_tensor *out = blank_like(&t->data, p);
    for (int64_t i = 0; i < 70; i++)
        set_value(p, i, i != 41 ? 1 : t->index % 3 ? 1.5 : NAN);
    bevel_draw part = bevel_draw_at(1, 0);
    part.start = 3;
    part.total = 100;
    const bevel_status status =
        outcome(t, bevel_random_bernoulli_each(t->tier, &part, placed(t, p), placed(t, out), NULL));
    t->failed |= status != BEVEL_ERROR_VALUE || !strstr(t->message, "element 44 of p");
    for (int64_t i = 0; i < 70 && on_gpu(t); i++)
        t->failed |= value_at(out, i) != (i != 41);
}

static void check_dropout(trial *t) {
    draw_case c = draw_part(t, float_type(t));
    c.draw.dropout_width = t->index % 6 == 3 ? 1 << t->index / 6 % 3 : 8;
    const bevel_tensor *x = blank_like(&t->data, c.actual);
    const bevel_tensor *mask = blank(&t->data, BEVEL_BOOL, 1, x->shape);
    for (int64_t i = 0; i < x->shape[0]; i++)
        set_value(x, i, draw_float(&t->data, -9, 9));
    finish(t, bevel_dropout(t->tier, &c.draw, placed(t, x), 0.2, placed(t, c.actual),
                            placed(t, mask), NULL));
    must(t->reference, bevel_dropout(t->reference, &c.draw, x, 0.2, c.expected, NULL, NULL));
    expect_same(t, c.actual, c.expected);
    finish(t, bevel_dropout_backward(t->tier, NULL, placed(t, x), placed(t, mask), 0.2,
                                     placed(t, c.actual)));
    must(t->reference, bevel_dropout_backward(t->reference, &c.draw, x, NULL, 0.2, c.expected));
    expect_same(t, c.actual, c.expected);
    const bevel_tensor *replayed = blank_like(&t->data, x);
    finish(t,
           bevel_dropout_backward(t->tier, &c.draw, placed(t, x), NULL, 0.2, placed(t, replayed)));
    expect_same(t, replayed, c.expected);
}

const check random_checks[] = {{"random_known", 1, check_known, .gpu_trials = 1},
                               {"random_floats", 8, check_floats, .gpu_trials = 40},
                               {"random_normal", 3, check_normal},
                               {"random_integers", 10, check_integers, .gpu_trials = 36},
                               {"random_bernoulli", 8, check_bernoulli, .gpu_trials = 28},
                               {"random_bad_p", 2, check_bad_probability, .gpu_trials = 6},
                               {"random_dropout", 12, check_dropout, .gpu_trials = 40},
                               {0}};
