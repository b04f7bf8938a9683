/* Seeded trials of every entry point: as the fuzzer runs them, with each resource failing in turn,
 * and in a long run on one context. */
#include "../fuzz/failures.h"
#include "../fuzz/recipes.h"
#include "support.h"

enum { RECIPE_BYTES = 1000, REPLAYS = 40 };
#ifdef _WIN32
enum { FAILING_RECIPES = 1 }; /* under Wine, each file takes milliseconds */
#else
enum { FAILING_RECIPES = 3 };
#endif

/* Negative seeds take the large presets, unspoiled. */
static bool seeded_recipe(int index, int seed, fuzzed *f) {
    static uint8_t bytes[RECIPE_BYTES];
    uint64_t dice = (uint64_t)seed << 8 | index;
    for (int i = 0; i < RECIPE_BYTES; i++)
        bytes[i] = (uint8_t)roll(&dice, 0, UINT8_MAX);
    bytes[0] = (uint8_t)index;
    bytes[3] = (uint8_t)larger(seed, 0); /* each rate of spoiling in turn */
    bytes[4] = (uint8_t)(seed < 0 ? -1 - seed : UINT8_MAX);
    return read_recipe(bytes, sizeof bytes, f);
}

static void each_call_is_refused_cleanly_or_gives_the_plain_result(void **state) {
    int all_refusals = 0;
    fuzzed f;
    for (int i = 0; case_at(i); i++) {
        int refusals = 0;
        for (int seed = 0; seed < REPLAYS && seeded_recipe(i, seed, &f); seed++)
            refusals += check_recipe(&f, true) != BEVEL_OK;
        for (int seed = -1; seeded_recipe(i, seed, &f) && f.recipe.preset[0]; seed--)
            check_recipe(&f, true);
        assert_true(refusals < REPLAYS * 4 / 5); /* so its kernels are reached */
        all_refusals += refusals;
    }
    assert_true(all_refusals > REPLAYS);
}

/* ---- Failures ---- */

static int64_t requests_before_failure = -1;
static int failures[NEEDS];

/* The many pieces of graphs and plans are left to fuzz/network_life.c. */
bool fails(need request, int64_t filled) {
    const bool does =
        request != STACK && requests_before_failure >= 0 && requests_before_failure-- == 0;
    failures[request] += does;
    return does;
}

/* Gives whether the recipe made that many requests. */
static bool survives_failure(const fuzzed *f, trial *wanted, int64_t request) {
    ledger l = {0};
    bevel_context *context;
    requests_before_failure = request;
    if (open_context(&l, f->isa, 3, &context) != BEVEL_OK) {
        assert_null(context);
        assert_string_equal(bevel_context_message(NULL), "cannot allocate a context");
        assert_int_equal(l.blocks, 0);
        return true;
    }
    trial *got = run_trial(&f->recipe, (setting){.context = context});
    const bool failed = requests_before_failure < 0;
    requests_before_failure = -1;
    if (failed && got->status == BEVEL_ERROR_MEMORY) {
        insist_on_agreement(got, wanted);
        free_trial(got);
        got = run_trial(&f->recipe, (setting){.context = context});
    }
    insist_on_agreement(got, wanted);
    assert_ok(got->status);
    free_trial(got);
    bevel_context_destroy(context);
    assert_int_equal(l.blocks, 0);
    return failed;
}

static void each_allocation_and_thread_may_fail(void **state) {
    const int descriptors = sum_of_free_descriptors();
    fuzzed f;
    for (int i = 0; case_at(i); i++)
        for (int seed = 0; seed < FAILING_RECIPES && seeded_recipe(i, seed, &f); seed++) {
            f.recipe.spoil_rate = 0;
            f.recipe.hollow = false;
            trial *wanted = plain_trial(&f);
            for (int64_t request = 0; is_sound(wanted) && survives_failure(&f, wanted, request);)
                request++;
            free_trial(wanted);
        }
    assert_int_equal(sum_of_free_descriptors(), descriptors);
    for (int r = 0; r < NEEDS; r++)
        assert_true(failures[r] > 0 || r == STACK);
}

/* ---- A long run ---- */

/* Of every case, or of the one of that name. */
static void run_round(bevel_context *context, const char *name) {
    fuzzed f;
    for (int seed = REPLAYS; seed < REPLAYS + 5; seed++)
        for (int i = 0; case_at(i); i++) {
            if ((name && strcmp(name, case_at(i)->name) != 0) || !seeded_recipe(i, seed, &f))
                continue;
            f.isa = NULL;
            trial *wanted = plain_trial(&f);
            trial *got = run_trial(&f.recipe, (setting){.context = context});
            insist_on_agreement(got, wanted);
            free_trial(got);
            free_trial(wanted);
        }
}

static void a_second_round_of_calls_ends_with_the_same_memory(void **state) {
    enum { RECOMMENDER_PLANS = 64 }; /* that a context keeps, which one round would not fill */
    ledger l = {0}, after[2];
    bevel_context *context;
    assert_ok(open_context(&l, NULL, 2, &context));
    const int64_t idle_bytes = l.bytes;
    for (int round = 0; round < RECOMMENDER_PLANS / 4; round++)
        run_round(context, "model_score");
    for (int round = 0; round < 2; round++) {
        run_round(context, NULL);
        after[round] = l;
    }
    assert_int_equal(after[1].bytes, after[0].bytes);
    bevel_context_trim(context);
    assert_int_equal(l.bytes, idle_bytes);
    bevel_context_destroy(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_call_is_refused_cleanly_or_gives_the_plain_result),
        cmocka_unit_test(each_allocation_and_thread_may_fail),
        cmocka_unit_test(a_second_round_of_calls_ends_with_the_same_memory),
    };
    return RUN_TESTS(tests, NULL, NULL);
}
