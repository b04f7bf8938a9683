/* The search for each layer's form.
 *
 *     knapsack.c  chooses forms by their costs and estimated errors
 *     probes.c    improves the estimates, where the choice depends on them most
 *     search.c    verifies each choice on the whole network, and corrects the allowance */
#pragma once

#include "network/int8/conversion.h"

/* No form counts as exact, or a fault that the probes missed could never be mended. */
#define BV_LEAST_ERROR 1e-14

/* ---- knapsack.c ---- */

double bv_cost_of_form(const bv_convertible_layer *layer, int form);
/* As it was probed, or else from its local error. */
double bv_error_of_form(const bv_convertible_layer *layer, int form);

/* Of the layers' present forms. */
double bv_total_cost(const bv_conversion *c);
double bv_total_error(const bv_conversion *c);

/* Gives the layers the fastest forms whose errors add up to no more than `allowance`. A price is in
 * nanoseconds for a unit of error, and accuracy that costs under `least_price` is bought anyway.
 * Returns the price at which more would have to be bought. */
double bv_choose_forms(const bv_conversion *c, double allowance, double least_price);

/* ---- probes.c ---- */

typedef struct bv_probes {
    bv_conversion *conversion;
    bv_trials *trials;
    int64_t budget, made;
    bv_convertible_layer **layers; /* that have forms, each group's together */
    struct bv_layer_group *groups;
    int64_t group_count;
} bv_probes;

/* Probes the first groups, and finds whether outputs jump. It follows a bv_verify of the fastest
 * forms. The caller has set the first two fields. */
bevel_status bv_begin_probes(bv_probes *p);
/* Then gives every form an estimate, and every layer its fastest form again. */
bevel_status bv_estimate_errors(const bv_probes *p);

/* As bv_choose_forms, but first probes what the choice relies on. */
bevel_status bv_probe_and_choose(bv_probes *p, double allowance, double least_price);
