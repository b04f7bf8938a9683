/* The cases as a fuzzer runs them. test_survival.c replays them from seeds. */
#ifndef BEVEL_TESTS_RECIPES_H
#define BEVEL_TESTS_RECIPES_H

#include "trial.h"

enum { RECIPE_HEADER = 5 };

typedef struct fuzzed {
    recipe recipe;
    const char *isa;
    int threads;
} fuzzed;

/* The header's bytes choose the case, the tier, the threads, the rate of spoiling, and one of the
 * case's large presets or none. `size` is at least RECIPE_HEADER. Gives false if that
 * case is not for fuzzing. */
bool read_recipe(const uint8_t *bytes, size_t size, fuzzed *f);

/* An allocator that counts, dirties what it gives, and refuses what no trial should need. */
typedef struct ledger {
    int64_t blocks, bytes, peak;
    bool refused;
    uint8_t dirt;
} ledger;

bevel_status open_context(ledger *l, const char *isa, int threads, bevel_context **context);

/* An executor that runs every worker on the caller's thread, the last one first. */
void take_turns(void *user, int64_t count, bevel_range_function body, void *argument);

/* With plain tensors, one thread and, if the case promises the same bits, no vectors. */
trial *plain_trial(const fuzzed *f);

/* Aborts, which is what libFuzzer takes for a finding, unless they agree or memory ran out. */
void insist_on_agreement(trial *got, trial *wanted);

/* Holds the recipe to its plain trial, and gives the status. Without `real_threads`, the workers
 * take turns on this one. */
bevel_status check_recipe(const fuzzed *f, bool real_threads);

#endif
