/* Random draws. Most imitate small GPUs, whose grids take many steps. */
#include <inttypes.h>

#include "case.h"

/* Half are of whole vectors, which dropout's widest form needs. */
static bevel_shape draw_shape(trial *t) {
    const bevel_shape any = any_shape(t, 0, 4), vectors = SHAPE(8 * between(t, 0, 500));
    return one_in(t, 2) && !t->recipe.preset[0] ? vectors : any;
}

static bevel_draw any_draw(trial *t, bevel_shape shape) {
    enum { WHOLE, ALSO_WHOLE, PART, LATE_PART, ACROSS_HALVES };
    const int64_t form = between(t, WHOLE, ACROSS_HALVES);
    const int64_t count = smaller(elements_of(shape), INT32_MAX), far = INT64_C(1) << 36;
    bevel_draw draw = bevel_draw_at(new_dice(t) * UINT64_C(0x9e3779b97f4a7c15),
                                    integer(t, 4 * ONE_OF(t, 0, 9, -1, UINT32_MAX)));
    if (between(t, 0, 7) > 0) {
        draw.like.multiprocessors = integer32(t, between(t, 1, 3));
        draw.like.threads_per_multiprocessor = integer32(t, 256 * ONE_OF(t, 1, 1, 1, 2, 8));
    }
    if (form >= PART) { /* a draw above 2 GiB is made in halves */
        const int64_t start = form == ACROSS_HALVES ? far / 2 - count / 2
                              : form == LATE_PART   ? ONE_OF(t, INT32_MAX - 3000, far)
                                                    : between(t, 0, 5000);
        const int64_t total = form == ACROSS_HALVES ? far : start + count + between(t, 0, 5000);
        draw.start = integer(t, start);
        draw.total = integer(t, (total + 7) / 8 * 8 + (one_in(t, 4) ? between(t, 1, 7) : 0));
    }
    draw.profile = integer32(t, draw.profile);
    draw.dropout_width = integer32(t, ONE_OF(t, 8, 8, 8, 4, 2, 1));
    return draw;
}

typedef struct drawing {
    bevel_shape shape;
    bevel_draw given;
    const bevel_draw *draw;
    bevel_drawn *drawn;
} drawing;

/* At an offset, or from a generator. */
static drawing begin(trial *t) {
    drawing d = {draw_shape(t)};
    d.given = any_draw(t, d.shape);
    if (one_in(t, 3))
        accepted(t, bevel_generator_create(t->context, 7, pointer(t, &d.given.generator)));
    d.draw = sized(t, &d.given);
    d.drawn = one_in(t, 2) ? keep(t, NULL, sizeof *d.drawn) : NULL;
    return d;
}

/* Only a call that succeeds may move the generator, unless a GPU finds the fault. */
static void end(trial *t, drawing d) {
    const uint64_t offset = bevel_generator_offset(d.given.generator);
    EXPECT(t, t->status == BEVEL_OK || offset == 0 || t->recipe.for_gpu);
    note(t, (int64_t)offset);
    note(t, d.drawn ? (int64_t)d.drawn->increment : 0);
    bevel_generator_destroy(d.given.generator);
}

/* What an H100 printed for torch.rand(4) with this seed. */
static void known(trial *t) {
    static const float printed[] = {0.1690460741519928F, 0.8639421463012695F, 0.32605183124542236F,
                                    0.2299882471561432F};
    const bevel_draw at = bevel_draw_at(20260914, 0);
    const bevel_tensor *out = output(t, BEVEL_FLOAT32, SHAPE(4));
    RUN(t, bevel_random_uniform(t->context, &at, 0, 1, out, NULL));
    define_as(t, out, tensor(t, READ, BEVEL_FLOAT32, SHAPE(4), (contents){.data = printed}));
}

static void reals(trial *t) {
    const bevel_dtype type = float_type(t);
    const bool normal = named(t, "normal", 0);
    const drawing d = begin(t);
    const double first = real(t, (double)ONE_OF(t, 0, -2, 1)), second = real(t, first + 3);
    const bevel_tensor *out = output(t, type, d.shape);
    if (named(t, "loosely", 0)) /* for an emulator that misrounds a word on its way to a float */
        inexact(t, out, 64);
    RUN(t, (normal ? bevel_random_normal : bevel_random_uniform)(t->context, d.draw, first, second,
                                                                 out, d.drawn));
    end(t, d);
}

static void integers(trial *t) {
    const bevel_dtype any = any_type(t);
    const bool wide = one_in(t, 5);
    const bevel_dtype type = wide ? BEVEL_INT64 : any;
    const drawing d = begin(t);
    const bool is_signed = type.code != BEVEL_CODE_UINT && type.code != BEVEL_CODE_BOOL;
    const int64_t most = type.code == BEVEL_CODE_BOOL ? 1 : INT64_C(4) << type.bits / 2;
    const int64_t highest =
        wide ? ONE_OF(t, INT64_MAX, INT32_MAX, INT64_C(1) << 40) : between(t, 0, most);
    const int64_t lowest = wide ? ONE_OF(t, INT64_MIN, -5) : is_signed ? -(highest / 3) : 0;
    RUN(t, bevel_random_integers(t->context, d.draw, integer(t, lowest), integer(t, highest),
                                 output(t, type, d.shape), d.drawn));
    end(t, d);
}

static double probability(trial *t) {
    return real(t, (double)ONE_OF(t, 2, 3, 3, 5, 9, 0, 10) / 10);
}

static void bernoulli(trial *t) {
    const bevel_dtype type = one_in(t, 2) ? any_type(t) : float_type(t);
    const drawing d = begin(t);
    RUN(t, bevel_random_bernoulli(t->context, d.draw, probability(t), output(t, type, d.shape),
                                  d.drawn));
    end(t, d);
}

static void bernoulli_each(trial *t) {
    const bevel_dtype p_type = float_type(t), type = one_in(t, 2) ? any_type(t) : float_type(t);
    const drawing d = begin(t);
    const int64_t count = elements_of(d.shape), at = between(t, 0, smaller(count, INT32_MAX) - 1);
    const bool is_bad = any_fault(t, 1) && count > 0 && !t->spoiled;
    if (is_bad)
        expect_refusal(t, BEVEL_ERROR_VALUE, "element %" PRId64 " of p", d.given.start + at);
    const contents bad = {1, 1, .outlier = one_in(t, 3) ? NAN : 1.5, .outlier_at = at};
    const bevel_tensor *p = tensor(t, READ, p_type, d.shape, is_bad ? bad : (contents){0, 1});
    const bevel_tensor *out = output(t, type, d.shape);
    RUN(t, bevel_random_bernoulli_each(t->context, d.draw, p, out, d.drawn));
    /* A GPU finds the fault only while it draws, and gives 0 there. */
    const double *drawn =
        is_bad && t->setting.device.type > BEVEL_DEVICE_CPU ? values_of(t, out) : NULL;
    for (int64_t i = 0; drawn && i < count; i++)
        EXPECT(t, drawn[i] == (i != at));
    end(t, d);
}

static bevel_dtype mask_type(trial *t) { return ONE_TYPE(t, NULL, BEVEL_BOOL, BEVEL_UINT8); }

static void dropout(trial *t) {
    const bevel_dtype type = float_type(t);
    const drawing d = begin(t);
    const bevel_tensor *x = input(t, type, d.shape, -9, 9);
    RUN(t, bevel_dropout(t->context, d.draw, x, probability(t), output(t, type, d.shape),
                         one_in(t, 3) ? NULL : output(t, mask_type(t), d.shape), d.drawn));
    end(t, d);
}

/* The mask that dropout stored and the one that is drawn again must give the same gradient. */
static void dropout_backward(trial *t) {
    const bevel_dtype type = float_type(t);
    const bevel_shape shape = draw_shape(t);
    const bevel_draw draw = any_draw(t, shape);
    const double p = probability(t);
    const bevel_tensor *x = input(t, type, shape, -9, 9);
    const bevel_tensor *mask = tensor(t, WRITTEN | APART, mask_type(t), shape, (contents){0});
    const bevel_tensor *first = tensor(t, WRITTEN | APART, type, shape, (contents){0});
    if (!accepted(t, bevel_dropout(t->context, &draw, x, p, first, mask, NULL)))
        mask = input(t, BEVEL_BOOL, shape, 0, 1);
    accepted(t, bevel_dropout_backward(t->context, spoils(t) ? &draw : NULL, x, mask, p, first));
    const bevel_tensor *second = output(t, type, shape);
    RUN(t, bevel_dropout_backward(t->context, sized(t, &draw), x, NULL, p, second));
    expect_same(t, second, first);
}

static void generator_state(trial *t) {
    bevel_generator *g = NULL;
    accepted(t, bevel_generator_create(t->context, 1, pointer(t, &g)));
    bevel_generator_set_seed(g, 2);
    accepted(t, bevel_generator_set_offset(t->context, pointer(t, g), integer(t, 8)));
    uint64_t before = 0;
    accepted(t, bevel_generator_advance(t->context, pointer(t, g), integer(t, 4), &before));
    uint8_t *state = keep(t, NULL, BEVEL_GENERATOR_STATE_SIZE);
    accepted(t, bevel_generator_get_state(t->context, pointer(t, g), pointer(t, state)));
    const size_t size = spoils(t) ? between(t, 0, 15) : ONE_OF(t, 16, 8);
    state[8] += spoils(t);
    accepted(t, bevel_generator_set_state(t->context, pointer(t, g),
                                          pointer(t, keep(t, state, size)), size));
    note(t, (int64_t)(before + bevel_generator_seed(g) + bevel_generator_offset(g)));
    bevel_generator_destroy(g);

    char name[] = "NVIDIA A100-SXM4-80GB";
    if (spoils(t))
        name[between(t, 0, sizeof name - 2)] = (char)between(t, 0, 255);
    bevel_gpu_geometry like;
    accepted(t, bevel_gpu_geometry_named(t->context, pointer(t, keep(t, name, strlen(name) + 1)),
                                         pointer(t, &like)));
}

const operator_case random_cases[] = {
    {"random_known", known, 1, 1, .check_only = true},
    {"random_uniform", reals, 10, 30, .timed = "shape=4194304"},
    {"random_normal", reals, 10, 30, "normal=1", .timed = "shape=4194304"},
    {"random_normal_loosely", reals, 5, 0, "normal=1 loosely=1", .check_only = true},
    {"random_integers", integers, 13, 36},
    {"random_bernoulli", bernoulli, 10, 28},
    {"random_bernoulli_each", bernoulli_each, 10, 28, NULL,
     "fault=1 shape=70 float=float32,float64"},
    {"random_dropout", dropout, 15, 20},
    {"random_dropout_backward", dropout_backward, 10, 30},
    {"generator_state", generator_state},
    {0},
};
