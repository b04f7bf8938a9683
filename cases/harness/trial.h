/* Running cases: for `bevel check`, `bevel bench`, the fuzzer and the tests of failures. With
 * BEVEL_TRACE set, a trial prints its tensors and refusals as it goes. */
#ifndef BEVEL_CASES_TRIAL_H
#define BEVEL_CASES_TRIAL_H

#include "case.h"

/* NULL past the last. */
const operator_case *case_at(int index);

/* Copies preset `index` of a list, which may be NULL. Gives false past the last. */
bool preset_at(const char *list, int index, char preset[PRESET_SIZE]);

/* If the trial broke a rule, its `failure` says how. Only one that checks and is not plain may live
 * at a time, since those share the guard pages. */
trial *run_trial(const recipe *r, setting where);
void free_trial(trial *t);

typedef enum strictness { SAME_BITS, WITHIN_TOLERANCE } strictness;

/* Whether two trials of one recipe kept the rules and agree. If not, `got` has the failure. */
bool agrees(trial *got, trial *wanted, strictness how);

/* The failure, the recipe and the tensors. */
void print_trial(const trial *t, FILE *file);

#endif
