/* Seeded trials of every entry point: as the fuzzer runs them, with each resource failing in turn,
 * and in a long run on one context. */
#include <errno.h>
#include <unistd.h>
#ifndef _WIN32
#include <sys/mman.h>
#endif

#include "../fuzz/recipes.h"
#include "core/scratch.h"
#include "os/pages.h"
#include "os/threads.h"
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

/* ---- Failures. The linker sends the library's requests for resources here. ---- */

typedef enum need { ALLOCATION, SCRATCH, MAPPING, THREAD, NEEDS } need;

static int64_t requests_before_failure = -1;
static int failures[NEEDS];

static bool fails(need r) {
    const bool does = requests_before_failure >= 0 && requests_before_failure-- == 0;
    failures[r] += does;
    return does;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(allocate_aligned) __real_allocate_aligned;
__typeof__(bv_os_start_thread) __real_bv_os_start_thread;
__typeof__(bv_scratch_take) __real_bv_scratch_take, __real_bv_scratch_take_zeroed;

void *__wrap_allocate_aligned(size_t bytes) {
    return fails(ALLOCATION) ? NULL : __real_allocate_aligned(bytes);
}

/* Most pieces of scratch fit a block that is there, but any may be the one that needs another. */
static int64_t scratch_bytes(int64_t count, int64_t size) {
    return fails(SCRATCH) ? INT64_C(1) << 40 : product(count, size);
}

bevel_status __wrap_bv_scratch_take(bevel_context *context, int64_t count, int64_t size, void *to) {
    return __real_bv_scratch_take(context, scratch_bytes(count, size), 1, to);
}

bevel_status __wrap_bv_scratch_take_zeroed(bevel_context *context, int64_t count, int64_t size,
                                           void *to) {
    return __real_bv_scratch_take_zeroed(context, scratch_bytes(count, size), 1, to);
}

#ifdef _WIN32
__typeof__(bv_os_map) __real_bv_os_map;

bv_error __wrap_bv_os_map(bv_mapping_kind kind, int descriptor, int64_t bytes, bv_pages *pages) {
    return fails(MAPPING) ? ENOMEM : __real_bv_os_map(kind, descriptor, bytes, pages);
}
#else
__typeof__(mmap) __real_mmap;

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    if (!fails(MAPPING))
        return __real_mmap(address, bytes, protection, flags, file, offset);
    errno = ENOMEM;
    return MAP_FAILED;
}
#endif

bv_error __wrap_bv_os_start_thread(bv_thread *thread, void *(*start)(void *), void *argument) {
    return fails(THREAD) ? EAGAIN : __real_bv_os_start_thread(thread, start, argument);
}
// NOLINTEND(bugprone-reserved-identifier)

/* A leaked descriptor would take one of the lowest numbers. */
static int free_descriptors(void) {
    int descriptors[4], sum = 0;
    for (int i = 0; i < COUNT(descriptors); i++)
        sum += descriptors[i] = dup(STDERR_FILENO);
    for (int i = 0; i < COUNT(descriptors); i++)
        close(descriptors[i]);
    return sum;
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
    const int descriptors = free_descriptors();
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
    assert_int_equal(free_descriptors(), descriptors);
    for (int r = 0; r < NEEDS; r++)
        assert_true(failures[r] > 0);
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
