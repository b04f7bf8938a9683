/* Trials of random.h. */
#include "trial.h"

static bevel_draw any_draw(trial *t, bevel_shape shape) {
    bevel_draw draw = bevel_draw_at(between(t, 0, 255), integer(t, 4 * ONE_OF(t, 0, 9, -1)));
    if (one_in(t, 2)) {
        draw.like.multiprocessors = integer32(t, between(t, 1, 3));
        draw.like.threads_per_multiprocessor = integer32(t, 256 * between(t, 1, 8));
    }
    if (one_in(t, 2)) {
        const int64_t start = between(t, 0, 5000) +
                              (one_in(t, 4) ? ONE_OF(t, INT32_MAX - 3000, INT64_C(1) << 36) : 0);
        draw.start = integer(t, start);
        draw.total =
            integer(t, start + bv_min(elements_of(shape), INT32_MAX) + between(t, 0, 5000));
    }
    draw.profile = integer32(t, draw.profile);
    draw.dropout_width = integer32(t, ONE_OF(t, 8, 4, 2, 1));
    return draw;
}

typedef bevel_status draw_function(trial *t, const bevel_draw *draw, bevel_shape shape,
                                   bevel_drawn *drawn);

/* Draws at an offset or from a generator, which only a call that succeeds may move. */
static void try_draw(trial *t, draw_function *function) {
    const bevel_shape shape = any_shape(t, 0, 4);
    bevel_draw draw = any_draw(t, shape);
    if (one_in(t, 2))
        accepted(t, bevel_generator_create(t->context, 7, pointer(t, &draw.generator)));
    bevel_drawn drawn = {0};
    if (!accepted(t, function(t, sized(t, &draw), shape, one_in(t, 2) ? NULL : &drawn)))
        PROMISE(bevel_generator_offset(draw.generator) == 0);
    note(t, (int64_t)bevel_generator_offset(draw.generator));
    note(t, (int64_t)drawn.increment);
    bevel_generator_destroy(draw.generator);
}

static bevel_status draw_floats(trial *t, const bevel_draw *draw, bevel_shape shape,
                                bevel_drawn *drawn) {
    return (one_in(t, 2) ? bevel_random_normal : bevel_random_uniform)(
        t->context, draw, real(t, (double)between(t, -1, 0)), real(t, 2),
        output(t, float_type(t), shape), drawn);
}

static bevel_status draw_integers(trial *t, const bevel_draw *draw, bevel_shape shape,
                                  bevel_drawn *drawn) {
    const bool wide = one_in(t, 3);
    const bevel_dtype type = wide ? BEVEL_INT64 : any_type(t);
    const int64_t lowest = wide ? ONE_OF(t, -5, INT64_MIN) : 0;
    const int64_t highest = wide ? ONE_OF(t, INT32_MAX, INT64_MAX, INT64_C(1) << 40)
                                 : between(t, 0, type.code == BEVEL_CODE_BOOL ? 1 : 127);
    return bevel_random_integers(t->context, draw, integer(t, lowest), integer(t, highest),
                                 output(t, type, shape), drawn);
}

static double probability(trial *t) { return real(t, (double)between(t, 0, 8) / 8); }

static bevel_status draw_bernoulli(trial *t, const bevel_draw *draw, bevel_shape shape,
                                   bevel_drawn *drawn) {
    if (one_in(t, 2))
        return bevel_random_bernoulli(t->context, draw, probability(t),
                                      output(t, any_type(t), shape), drawn);
    const bevel_tensor *p = input(t, float_type(t), shape, 0, 1);
    return bevel_random_bernoulli_each(t->context, draw, p, output(t, any_type(t), shape), drawn);
}

static bevel_dtype mask_type(trial *t) { return one_in(t, 2) ? BEVEL_UINT8 : BEVEL_BOOL; }

static bevel_status draw_dropout(trial *t, const bevel_draw *draw, bevel_shape shape,
                                 bevel_drawn *drawn) {
    const bevel_dtype type = float_type(t);
    const bevel_tensor *x = input(t, type, shape, -4, 4);
    return bevel_dropout(t->context, draw, x, probability(t), output(t, type, shape),
                         one_in(t, 2) ? output(t, mask_type(t), shape) : NULL, drawn);
}

static void uniform_and_normal(trial *t) { try_draw(t, draw_floats); }
static void integers(trial *t) { try_draw(t, draw_integers); }
static void bernoulli(trial *t) { try_draw(t, draw_bernoulli); }
static void dropout(trial *t) { try_draw(t, draw_dropout); }

static void dropout_backward(trial *t) {
    const bevel_shape shape = any_shape(t, 0, 4);
    const bevel_dtype type = float_type(t);
    const bevel_draw draw = any_draw(t, shape);
    const bevel_tensor *grad_out = input(t, type, shape, -4, 4);
    const bool masked = one_in(t, 2);
    const bevel_tensor *mask = masked ? input(t, mask_type(t), shape, 0, 1) : NULL;
    accepted(t, bevel_dropout_backward(t->context, !masked || spoils(t) ? sized(t, &draw) : NULL,
                                       grad_out, mask, probability(t), output(t, type, shape)));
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

const subject random_subjects[] = {{"uniform_and_normal", uniform_and_normal, false},
                                   {"integers", integers, false},
                                   {"bernoulli", bernoulli, false},
                                   {"dropout", dropout, false},
                                   {"dropout_backward", dropout_backward, false},
                                   {"generator_state", generator_state, false},
                                   {0}};
