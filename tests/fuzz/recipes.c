#include "recipes.h"

#include "core/base.h"
#include "promise.h"
#include "system.h"

enum { MOST_BYTES = 64 << 20, MOST_DIRTIED = 128 << 10 };

bool read_recipe(const uint8_t *bytes, size_t size, fuzzed *f) {
    int cases = 1;
    while (case_at(cases))
        cases++;
    *f = (fuzzed){{case_at(bytes[0] % cases), FUZZING, .bytes = bytes + RECIPE_HEADER,
                   .end = bytes + size, .spoil_rate = (int[]){0, 4, 12, 32}[bytes[3] % 4],
                   .hollow = bytes[3] % 16 == 13},
                  .isa = bevel_isa_name(bytes[1] % 32), /* mostly NULL, for the best */
                  .threads = 1 + bytes[2] % 4};
    if (!preset_at(f->recipe.of->large, bytes[4], f->recipe.preset))
        f->recipe.preset[0] = '\0';
    return !f->recipe.of->check_only;
}

/* A block's size lies a cache line before it. */
static void *allocate(void *user, size_t bytes) {
    ledger *l = user;
    void *memory = bytes > MOST_BYTES ? NULL : allocate_aligned(BV_CACHE_LINE + bytes);
    if (!memory) {
        l->refused = true;
        return NULL;
    }
    l->blocks++;
    l->bytes += *(int64_t *)memory = (int64_t)bytes;
    l->peak = bv_max(l->peak, l->bytes);
    return memset((char *)memory + BV_CACHE_LINE, l->dirt, bv_min((int64_t)bytes, MOST_DIRTIED));
}

static void release(void *user, void *memory) {
    ledger *l = user;
    int64_t *start = (int64_t *)((char *)memory - BV_CACHE_LINE);
    l->blocks--;
    l->bytes -= *start;
    free_aligned(start);
}

bevel_status open_context(ledger *l, const char *isa, int threads, bevel_context **context) {
    bevel_context_options options = bevel_context_defaults();
    options.isa = isa;
    options.threads = threads;
    options.allocator = &(bevel_allocator){allocate, release, l};
    return bevel_context_create(&options, context);
}

void take_turns(void *user, int64_t count, bevel_range_function body, void *argument) {
    for (int64_t i = count; i > 0; i--)
        body(i - 1, i, argument);
}

static trial *run_in_new_context(const fuzzed *f, const char *isa, bool plain, bool real_threads) {
    ledger l = {.dirt = plain ? 0 : 0xff};
    bevel_context *context;
    PROMISE(open_context(&l, isa, plain ? 1 : f->threads, &context) == BEVEL_OK);
    bevel_context_set_executor(context, real_threads ? NULL : take_turns, NULL);
    trial *t = run_trial(&f->recipe, (setting){context, .plain = plain});
    bevel_context_destroy(context);
    PROMISE(l.blocks == 0);
    PROMISE(t->spoiled || t->status != BEVEL_ERROR_MEMORY);
    t->status = l.refused ? BEVEL_ERROR_MEMORY : t->status;
    return t;
}

trial *plain_trial(const fuzzed *f) {
    trial *t = run_in_new_context(f, "scalar", true, false);
    if (!t->varies_by_tier || t->failure[0])
        return t;
    free_trial(t);
    return run_in_new_context(f, f->isa, true, false);
}

void insist_on_agreement(trial *got, trial *wanted) {
    if (got->status != BEVEL_ERROR_MEMORY && wanted->status != BEVEL_ERROR_MEMORY)
        agrees(got, wanted, SAME_BITS);
    if (got->failure[0] || wanted->failure[0]) {
        print_trial(got->failure[0] ? got : wanted, stderr);
        abort();
    }
}

bevel_status check_recipe(const fuzzed *f, bool real_threads) {
    trial *wanted = plain_trial(f), *got = run_in_new_context(f, f->isa, false, real_threads);
    insist_on_agreement(got, wanted);
    const bevel_status status = got->status;
    free_trial(got);
    free_trial(wanted);
    return status;
}

/* The linker puts these in the place of the real ones, so that no trial waits for a disk, and small
 * jobs are shared out too. */
int __wrap_fsync(int descriptor) { return 0; } // NOLINT

int __wrap_bv_workers(const bevel_context *context, int64_t work, int64_t grain) { // NOLINT
    return bevel_context_threads(context);
}
