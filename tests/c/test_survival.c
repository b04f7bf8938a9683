/* Seeded trials of every entry point: as the fuzzer runs them, with each resource failing in turn,
 * and in a long run on one context. */
#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../fuzz/trial.h"
#include "core/scratch.h"
#include "support.h"

enum { RECIPE_BYTES = 600, REPLAYS = 40, FAILING_RECIPES = 4 };

static recipe seeded_recipe(int subject_index, uint64_t seed) {
    static uint8_t bytes[RECIPE_BYTES];
    uint64_t state = seed << 8 | subject_index;
    for (int i = 0; i < RECIPE_BYTES; i++)
        bytes[i] = (uint8_t)next_word(&state);
    bytes[0] = (uint8_t)subject_index;
    return recipe_of(bytes, sizeof bytes);
}

static void each_call_is_refused_cleanly_or_gives_the_plain_result(void **state) {
    int all_refusals = 0;
    for (int i = 0; subject_at(i); i++) {
        int refusals = 0;
        for (int seed = 0; seed < REPLAYS; seed++) {
            const recipe r = seeded_recipe(i, seed);
            refusals += check_recipe(&r, true).status != BEVEL_OK;
        }
        assert_true(refusals < REPLAYS * 4 / 5); /* so its kernels are reached */
        all_refusals += refusals;
    }
    assert_true(all_refusals > REPLAYS);
}

/* ---- Failures. The linker sends the library's requests for resources here. ---- */

typedef enum resource { ALLOCATION, SCRATCH, MAPPING, THREAD, RESOURCES } resource;

static int64_t requests_before_failure = -1;
static int failures[RESOURCES];

static bool fails(resource r) {
    const bool does = requests_before_failure >= 0 && requests_before_failure-- == 0;
    failures[r] += does;
    return does;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(posix_memalign) __real_posix_memalign;
__typeof__(mmap) __real_mmap;
__typeof__(pthread_create) __real_pthread_create;
__typeof__(bv_scratch_take) __real_bv_scratch_take, __real_bv_scratch_take_zeroed;

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return fails(ALLOCATION) ? ENOMEM : __real_posix_memalign(memory, alignment, bytes);
}

/* Most pieces of scratch fit a block that is there, but any may be the one that needs another. */
static int64_t scratch_bytes(int64_t count, int64_t size) {
    return fails(SCRATCH) ? INT64_C(1) << 40 : bv_product(count, size);
}

bevel_status __wrap_bv_scratch_take(bevel_context *context, int64_t count, int64_t size, void *to) {
    return __real_bv_scratch_take(context, scratch_bytes(count, size), 1, to);
}

bevel_status __wrap_bv_scratch_take_zeroed(bevel_context *context, int64_t count, int64_t size,
                                           void *to) {
    return __real_bv_scratch_take_zeroed(context, scratch_bytes(count, size), 1, to);
}

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    if (!fails(MAPPING))
        return __real_mmap(address, bytes, protection, flags, file, offset);
    errno = ENOMEM;
    return MAP_FAILED;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*start)(void *), void *argument) {
    return fails(THREAD) ? EAGAIN : __real_pthread_create(thread, attributes, start, argument);
}
// NOLINTEND(bugprone-reserved-identifier)

/* A leaked descriptor would take one of the lowest numbers. */
static int free_descriptors(void) {
    int descriptors[4], sum = 0;
    for (int i = 0; i < BV_COUNT(descriptors); i++)
        sum += descriptors[i] = dup(STDERR_FILENO);
    for (int i = 0; i < BV_COUNT(descriptors); i++)
        close(descriptors[i]);
    return sum;
}

/* Gives whether the recipe made that many requests. */
static bool survives_failure(const recipe *r, outcome expected, int64_t request) {
    ledger l = {0};
    bevel_context *context;
    requests_before_failure = request;
    if (open_context(&l, r->isa, 3, &context) != BEVEL_OK) {
        assert_null(context);
        assert_string_equal(bevel_context_message(NULL), "cannot allocate a context");
        assert_int_equal(l.blocks, 0);
        return true;
    }
    outcome got = run_trial(r, context, false);
    const bool failed = requests_before_failure < 0;
    requests_before_failure = -1;
    if (failed && got.status == BEVEL_ERROR_MEMORY)
        got = run_trial(r, context, false);
    assert_ok(got.status);
    assert_int_equal(got.digest, expected.digest);
    bevel_context_destroy(context);
    assert_int_equal(l.blocks, 0);
    return failed;
}

static void each_allocation_and_thread_may_fail(void **state) {
    const int descriptors = free_descriptors();
    for (int i = 0; subject_at(i); i++)
        for (int seed = 0; seed < FAILING_RECIPES; seed++) {
            recipe r = seeded_recipe(i, seed);
            r.spoil_rate = 0;
            r.hollow = false;
            const outcome expected = plain_outcome(&r);
            for (int64_t request = 0; !expected.spoiled && survives_failure(&r, expected, request);)
                request++;
        }
    assert_int_equal(free_descriptors(), descriptors);
    for (int r = 0; r < RESOURCES; r++)
        assert_true(failures[r] > 0);
}

/* ---- A long run ---- */

static void a_second_round_of_calls_ends_with_the_same_memory(void **state) {
    ledger l = {0}, after[2];
    uint64_t digests[2] = {0};
    bevel_context *context;
    assert_ok(open_context(&l, NULL, 2, &context));
    const int64_t idle_bytes = l.bytes;
    for (int round = 0; round < 2; round++) {
        for (int seed = 0; seed < 8; seed++)
            for (int i = 0; subject_at(i); i++) {
                const recipe r = seeded_recipe(i, REPLAYS + seed);
                digests[round] += run_trial(&r, context, false).digest;
            }
        after[round] = l;
    }
    assert_int_equal(digests[1], digests[0]);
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
