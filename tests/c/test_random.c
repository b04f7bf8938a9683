#include "support.h"

#include <Random123/philox.h>
#include <pthread.h>

#include "core/kernels/philox.h"
#include "dispatch/philox_kernels.h"

static void philox_matches_random123(void **state) {
    static bv_philox_blocks blocks;
    const bv_prefetch_list nothing = {0};
    uint64_t x = 1;
    for (int trial = 0; trial < 200; trial++) {
        uint64_t given[3]; /* the key, the step and the first subsequence */
        for (int i = 0; i < 3; i++)
            given[i] = (x = x * 6364136223846793005U + 1442695040888963407U) & ~UINT64_C(0x200);
        const int64_t count = (int64_t)(x >> 40) % BV_PHILOX_BATCH + 1;
        bv_philox_kernels_for(trial % 2 ? bv_cpu_tiers() : 0)
            ->generate(given[0], given[1], given[2], count, &nothing, &blocks);
        for (int64_t i = 0; i < count; i++) {
            const philox4x32_ctr_t expected = philox4x32_R(
                10, (philox4x32_ctr_t){{given[1], given[1] >> 32, given[2] + i, given[2] >> 32}},
                (philox4x32_key_t){{given[0], given[0] >> 32}});
            for (int word = 0; word < 4; word++)
                assert_int_equal(blocks.lanes[word][i], expected.v[word]);
        }
    }
}

/* Tensor p gives each four elements a subsequence, so this part crosses number 2^32. */
static void subsequences_carry(void **state) {
    float p[16], out[16];
    bevel_draw draw = bevel_draw_at(7, 8);
    draw.start = (INT64_C(4) << 32) - 8;
    draw.total = draw.start + 16;
    for (int i = 0; i < 16; i++)
        p[i] = 0.5F;
    assert_ok(bevel_random_bernoulli_each(*state, &draw, TENSOR(p, BEVEL_FLOAT32, 16),
                                          TENSOR(out, BEVEL_FLOAT32, 16), NULL));
    for (int i = 0; i < 16; i++) {
        const uint64_t subsequence = (draw.start + i) / 4;
        const philox4x32_ctr_t block =
            philox4x32_R(10, (philox4x32_ctr_t){{2, 0, subsequence, subsequence >> 32}},
                         (philox4x32_key_t){{7, 0}});
        assert_int_equal(out[i], block.v[i % 4] < 0x80000000);
    }
}

enum { CALLERS = 4, CALLS = 500 };

typedef struct caller {
    bevel_generator *generator;
    bevel_context *context;
    bevel_drawn drawn[CALLS];
} caller;

static void *draw_often(void *argument) {
    caller *c = argument;
    const bevel_draw draw = bevel_draw_from(c->generator);
    float out[5];
    for (int i = 0; i < CALLS; i++)
        bevel_random_uniform(c->context, &draw, 0, 1, TENSOR(out, BEVEL_FLOAT32, 5), &c->drawn[i]);
    return NULL;
}

static void threads_never_share_an_offset(void **state) {
    static caller callers[CALLERS];
    static bool taken[CALLERS * CALLS];
    pthread_t threads[CALLERS];
    bevel_generator *generator;
    assert_ok(bevel_generator_create(*state, 3, &generator));
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = (caller){.generator = generator, .context = new_context(NULL, 1)};
        assert_int_equal(pthread_create(&threads[i], NULL, draw_often, &callers[i]), 0);
    }
    for (int i = 0; i < CALLERS; i++) {
        pthread_join(threads[i], NULL);
        bevel_context_destroy(callers[i].context);
        for (const bevel_drawn *d = callers[i].drawn; d < callers[i].drawn + CALLS; d++) {
            assert_true(d->seed == 3 && d->increment == 4 && d->offset < 4 * CALLERS * CALLS);
            assert_false(taken[d->offset / 4]);
            taken[d->offset / 4] = true;
        }
    }
    bevel_generator_destroy(generator);
}

static void bad_draws_are_refused(void **state) {
    bevel_context *context = *state;
    float x[4] = {0};
    const bevel_tensor *out = TENSOR(x, BEVEL_FLOAT32, 4);
    bevel_draw draw = bevel_draw_at(0, 2);
    assert_refused(context, bevel_random_normal(context, NULL, 0, 1, out, NULL), BEVEL_ERROR_VALUE,
                   "draw is NULL");
    assert_refused(context, bevel_random_normal(context, &draw, 0, 1, out, NULL), BEVEL_ERROR_VALUE,
                   "offset is 2");
    draw = bevel_draw_at(0, 0);
    assert_refused(context, bevel_random_integers(context, &draw, 1, 0, out, NULL),
                   BEVEL_ERROR_VALUE, "is empty");
    assert_refused(context, bevel_dropout_backward(context, NULL, out, NULL, 0.5, out),
                   BEVEL_ERROR_VALUE, "one of mask and draw");
    draw.start = 7;
    draw.total = 10;
    assert_refused(context, bevel_random_normal(context, &draw, 0, 1, out, NULL), BEVEL_ERROR_VALUE,
                   "do not lie within the 10");
    draw.profile = 2;
    assert_refused(context, bevel_random_normal(context, &draw, 0, 1, out, NULL), BEVEL_ERROR_VALUE,
                   "profile is 2");
    assert_refused(NULL, bevel_generator_set_offset(NULL, NULL, 0), BEVEL_ERROR_VALUE,
                   "generator is NULL");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(philox_matches_random123), cmocka_unit_test(subsequences_carry),
        cmocka_unit_test(threads_never_share_an_offset), cmocka_unit_test(bad_draws_are_refused)};
    return RUN_TESTS(tests, open_group, close_group);
}
