/* Looks for the fastest choice of forms within max_error. Estimates only propose a choice. Each is
 * verified on the whole network, and the allowance for the next is corrected by the outcome. */
#include "network/int8/search.h"

#include <math.h>

enum {
    USUAL_ROUNDS = 5,
    FEWEST_ROUNDS_TO_LOOSEN = 2, /* after the first choice that passes */
    MOST_ROUNDS = 24,
};

/* A choice that uses this share of the squared max_error is not worth refining. */
static const double close_enough = 0.88;
/* Inputs unlike the samples have larger errors, so accuracy that is nearly free is bought even
 * within max_error: all of the allowance is worth this share of the time. */
static const double insurance = 0.05;
/* With no more than this share of the squared max_error, the fastest forms need no insurance. */
static const double plainly_within = 0.5;
/* A share of the time that is not worth another verification. */
static const double least_saving = 0.004;

typedef struct form_search {
    bv_conversion *conversion;
    bv_probes probes;
    double limit; /* the square of max_error */
    struct outcome {
        int *forms;
        float *errors;
        double cost;
    } best; /* of those that passed */
} form_search;

static void keep_as_best(form_search *s) {
    const bv_conversion *c = s->conversion;
    for (int64_t i = 0; i < c->layer_count; i++)
        s->best.forms[i] = c->layers[i].form;
    memcpy(s->best.errors, c->errors, c->network->graph.outputs.count * sizeof(float));
    s->best.cost = bv_total_cost(c);
}

/* `bound` is that of the fastest forms. It may be far from proportional to the sum of the errors.
 * So once an allowance has passed and a greater one failed, the next lies between them. Where
 * outputs jump, a bound is partly chance, so a failure tightens the allowance by a smaller step,
 * and the first pass after it stands: more tries would only look for luck. */
static bevel_status refine(form_search *s, double bound) {
    bv_conversion *c = s->conversion;
    const bool jumps = c->outputs_jump;
    const double aim = s->limit * (1 + close_enough) / 2;
    /* The chance of a jump follows the noise itself, and not its square. */
    const double share = jumps && bound > aim ? (aim / bound) * (aim / bound) : aim / bound;
    double allowance = bv_total_error(c) * share, verified_cost = bv_total_cost(c);
    double passing = 0, failing = INFINITY, caution = 1;
    const double least_price = insurance * verified_cost / (allowance + BV_LEAST_ERROR);
    bool has_passed = false;
    for (int round = 0, rounds = MOST_ROUNDS; round < rounds; round++) {
        BV_TRY(bv_probe_and_choose(&s->probes, allowance, least_price));
        const double cost = bv_total_cost(c), error = bv_total_error(c);
        if (has_passed && cost > s->best.cost * (1 - least_saving))
            break;
        if (cost != verified_cost) /* or else it is the same choice */
            BV_TRY(bv_verify(s->probes.trials, s->limit, &bound));
        verified_cost = cost;
        BV_TRY(bv_report_progress(c, 0.97 - 0.12 / (round + 1)));
        if (bound <= s->limit) {
            keep_as_best(s);
            if (!has_passed)
                rounds = (int)bv_max(USUAL_ROUNDS, round + 1 + FEWEST_ROUNDS_TO_LOOSEN);
            has_passed = true;
            passing = allowance;
            if (bound >= close_enough * s->limit || (jumps && failing < INFINITY))
                break;
            allowance = fmax(error, allowance / 2) * fmin(aim / bound, 4);
        } else {
            failing = error;
            allowance = error * fmin(jumps ? sqrt(aim / bound) : aim / bound, 0.95) * caution;
            /* In case what fails is not what the probes saw. */
            caution *= has_passed ? 1 : jumps ? 0.95 : 0.85;
        }
        if (has_passed && passing < failing && failing < INFINITY &&
            !(passing < allowance && allowance < failing))
            allowance = sqrt(passing * failing);
    }
    return BEVEL_OK;
}

bevel_status bv_search_forms(bv_conversion *c, int64_t *wanted) {
    const int64_t outputs = c->network->graph.outputs.count;
    form_search s = {c, {c}, c->options.max_error * c->options.max_error};
    double bound;
    *wanted = 0;
    BV_TRY(bv_take_from(c->context, &c->memory, outputs, sizeof(float), &c->errors));
    BV_TRY(bv_begin_trials(c, &s.probes.trials));
    bv_trials *trials = s.probes.trials;
    BV_TRY(bv_report_progress(c, 0.15));
    BV_TRY(bv_verify(trials, INFINITY, &bound));
    BV_TRY(bv_report_progress(c, 0.2));
    if (bound <= plainly_within * s.limit) { /* then local errors serve only the report */
        BV_TRY(bv_choose_probe_pieces(trials, 2, &(double){0}));
        return bv_measure_local_errors(trials, 0);
    }

    BV_TRY(bv_take_from(c->context, &c->memory, c->layer_count, sizeof(int), &s.best.forms));
    BV_TRY(bv_take_from(c->context, &c->memory, outputs, sizeof(float), &s.best.errors));
    for (int64_t i = 0; i < c->layer_count; i++) /* float needs no trial */
        s.best.forms[i] = c->layers[i].ladder.count;
    memset(s.best.errors, 0, outputs * sizeof(float));
    if (bound <= s.limit)
        keep_as_best(&s);
    if (s.limit > 0) {
        BV_TRY(bv_begin_probes(&s.probes));
        const int64_t for_jumps =
            bv_min(BV_HELD_OUT_FOR_JUMPS, c->calibration->piece_count - BV_FEWEST_CALIBRATING);
        if (c->outputs_jump && bv_held_out_pieces(trials) < for_jumps) {
            *wanted = for_jumps;
            return BEVEL_OK;
        }
        BV_TRY(bv_estimate_errors(&s.probes));
        BV_TRY(refine(&s, bound));
    }
    for (int64_t i = 0; i < c->layer_count; i++)
        c->layers[i].form = s.best.forms[i];
    c->errors = s.best.errors;
    return BEVEL_OK;
}
