/* Chooses each layer's form.
 *
 * The squared errors that layers cause in the outputs roughly add up, so the fastest choice within
 * an allowance is a knapsack problem. A layer's error is probed by running the network with only
 * that layer in int8. The probes have a budget that does not depend on the depth: deep networks are
 * probed in groups, and a form that was not probed is estimated from its local error. Each choice
 * is then verified on the whole network, and the allowance corrected by the outcome. */
#include <math.h>

#include "network/int8/conversion.h"

enum {
    MOST_GROUPS = 128,
    FEWEST_PROBE_RUNS = 96,
    USUAL_PROBE_PIECES = 6,
    USUAL_ROUNDS = 5,
    FEWEST_ROUNDS_TO_LOOSEN = 2, /* after the first choice that passes */
    MOST_ROUNDS = 24,
};

/* In nanoseconds of float runs: what all probes may take, and what one may for more pieces than
 * usual. */
static const double probing_cost = 24e9, cheap_probe_cost = 2e7;
/* Beside the probe of each group, there are so many for finer forms. */
static const double further_probes = 0.75;
/* While probes remain, estimates are scaled by this, so that a promising form gets one. */
static const double optimism = 0.5;
/* A choice that uses this share of the squared max_error is not worth refining. */
static const double close_enough = 0.88;
/* Inputs unlike the samples have larger errors, so accuracy that is nearly free is bought even
 * within max_error: all of the allowance is worth this share of the time. */
static const double insurance = 0.05;
/* With no more than this share of the squared max_error, the fastest forms need no insurance. */
static const double plainly_within = 0.5;
/* A share of the time that is not worth another verification. */
static const double least_saving = 0.004;
/* No form counts as exact, or a fault that the probes missed could never be mended. */
static const double least_error = 1e-14;

typedef struct form_search {
    bv_conversion *conversion;
    bv_trials *trials;
    int64_t probes_left;
    double limit;       /* the square of max_error */
    double least_price; /* of error, in nanoseconds */
    struct outcome {
        int *forms;
        float *errors;
        double cost;
    } best; /* of those that passed */
} form_search;

/* ---- The knapsack ---- */

static double cost_of(const bv_convertible_layer *layer, int form) {
    return form == layer->ladder.count ? layer->ladder.float_cost : layer->ladder.forms[form].cost;
}

static double error_of(const form_search *s, const bv_convertible_layer *layer, int form) {
    if (form == layer->ladder.count)
        return 0;
    const double estimate =
        layer->gain * layer->local_errors[form] * (s->probes_left > 0 && form > 0 ? optimism : 1);
    return least_error + (isnan(layer->errors[form]) ? estimate : layer->errors[form]);
}

static double total_error(const form_search *s) {
    const bv_conversion *c = s->conversion;
    double sum = 0;
    for (int64_t i = 0; i < c->layer_count; i++)
        sum += error_of(s, &c->layers[i], c->layers[i].form);
    return sum;
}

static double total_cost(const bv_conversion *c) {
    double sum = 0;
    for (int64_t i = 0; i < c->layer_count; i++)
        sum += cost_of(&c->layers[i], c->layers[i].form);
    return sum;
}

/* Gives each layer the form with the least cost + price * error. */
static void choose_at_price(const form_search *s, double price) {
    const bv_conversion *c = s->conversion;
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++) {
        double least = l->ladder.float_cost;
        l->form = l->ladder.count;
        for (int form = 0; form < l->ladder.count; form++) {
            const double total = cost_of(l, form) + price * error_of(s, l, form);
            if (total < least) {
                least = total;
                l->form = form;
            }
        }
    }
}

/* Makes the one change that saves most for no more error than `slack`, if there is one. */
static bool spend_slack(const form_search *s, double slack) {
    const bv_conversion *c = s->conversion;
    bv_convertible_layer *best = NULL;
    double best_saving = 0;
    int best_form = 0;
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++)
        for (int form = 0; form < l->ladder.count; form++) {
            const double saving = cost_of(l, l->form) - cost_of(l, form);
            const double harm = error_of(s, l, form) - error_of(s, l, l->form);
            if (saving > best_saving && harm <= slack && saving > s->least_price * harm) {
                best = l;
                best_saving = saving;
                best_form = form;
            }
        }
    if (best)
        best->form = best_form;
    return best;
}

/* Lagrangian relaxation: the least price of error at which the choice fits. */
static void choose_within(const form_search *s, double allowance) {
    double low = fmax(s->least_price, 1e-9), high = 1e36;
    for (int step = 0; step < 32; step++) {
        const double price = sqrt(low * high);
        choose_at_price(s, price);
        *(total_error(s) > allowance ? &low : &high) = price;
    }
    choose_at_price(s, high);
    for (int step = 0; step < 16 && spend_slack(s, allowance - total_error(s)); step++) {
    }
}

/* ---- Probes ---- */

/* The layers have their fastest forms, and share the error as they do the local ones. */
static bevel_status probe_group(form_search *s, int64_t first, int64_t end, bool is_single) {
    bv_convertible_layer *layers = s->conversion->layers;
    double error, local = least_error;
    BV_TRY(bv_probe(s->trials, first, end, &error));
    for (int64_t i = first; i < end; i++)
        local += layers[i].ladder.count > 0 ? layers[i].local_errors[0] : 0;
    for (int64_t i = first; i < end; i++) {
        layers[i].gain = error / local;
        if (is_single)
            layers[i].errors[0] = error;
    }
    return BEVEL_OK;
}

static bevel_status probe_groups(form_search *s, int64_t members, int64_t groups) {
    bv_conversion *c = s->conversion;
    for (int64_t group = 0, first = 0, end = 0; group < groups; group++, first = end) {
        const int64_t size =
            bv_part_begin(members, groups, group + 1) - bv_part_begin(members, groups, group);
        for (int64_t found = 0; found < size; end++)
            found += c->layers[end].ladder.count > 0;
        BV_TRY(probe_group(s, first, end, size == 1));
        BV_TRY(bv_report_progress(c, 0.3 + 0.35 * (double)group / (double)groups));
    }
    return BEVEL_OK;
}

static bevel_status measure_layers(form_search *s) {
    bv_conversion *c = s->conversion;
    int64_t members = 0, pieces;
    int longest = 0;
    for (int64_t i = 0; i < c->layer_count; i++) {
        members += c->layers[i].ladder.count > 0;
        longest = (int)bv_max(longest, c->layers[i].ladder.count);
    }
    const double run_cost = c->float_cost + 1e3 * (double)c->network->node_count;
    const double runs =
        fmax(probing_cost / run_cost / (c->is_generated ? 4 : 1), FEWEST_PROBE_RUNS);
    const int64_t groups =
        (int64_t)fmin((double)bv_min(members, MOST_GROUPS), runs / (1 + further_probes));
    const double wanted = fmin(runs / (1 + further_probes) / (double)groups,
                               fmax(cheap_probe_cost / run_cost, USUAL_PROBE_PIECES));
    BV_TRY(bv_choose_probe_pieces(s->trials, (int64_t)wanted, &pieces));
    s->probes_left = (int64_t)fmin(runs / (double)pieces - (double)groups, 2 * MOST_GROUPS);
    for (int form = longest - 1; form >= 0; form--) {
        BV_TRY(bv_measure_local_errors(s->trials, form));
        BV_TRY(bv_report_progress(c, 0.3 - 0.1 * form / longest));
    }
    return probe_groups(s, members, groups);
}

/* The layer whose form has the greatest error that is only estimated, if that is over `least`. */
static bv_convertible_layer *most_doubtful(const form_search *s, double least) {
    const bv_conversion *c = s->conversion;
    bv_convertible_layer *found = NULL;
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++)
        if (l->form < l->ladder.count && isnan(l->errors[l->form]) &&
            error_of(s, l, l->form) > least) {
            found = l;
            least = error_of(s, l, l->form);
        }
    return found;
}

/* Of the layers that were slowed for their group's error alone, the one that stands to gain most.
 * It is given its fastest form. */
static bv_convertible_layer *most_suspected(const bv_conversion *c) {
    bv_convertible_layer *found = NULL;
    double most = c->float_cost / 1000;
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++)
        if (l->form > 0 && isnan(l->errors[0]) && cost_of(l, l->form) - cost_of(l, 0) > most) {
            found = l;
            most = cost_of(l, l->form) - cost_of(l, 0);
        }
    if (found)
        found->form = 0;
    return found;
}

/* Chooses, and probes what the choice relies on, until it stands. */
static bevel_status choose_and_probe(form_search *s, double allowance) {
    bv_conversion *c = s->conversion;
    for (;;) {
        choose_within(s, allowance);
        if (s->probes_left <= 0)
            return BEVEL_OK;
        bv_convertible_layer *l = most_doubtful(s, allowance / 400);
        if (!l && !(l = most_suspected(c)))
            return BEVEL_OK;
        BV_TRY(bv_probe(s->trials, l - c->layers, l - c->layers + 1, &l->errors[l->form]));
        l->gain = l->errors[l->form] / (l->local_errors[l->form] + least_error);
        s->probes_left--;
        BV_TRY(bv_report_progress(c, 0.65 + 0.2 / sqrt((double)s->probes_left + 1)));
    }
}

/* ---- Rounds ---- */

static void keep_as_best(form_search *s) {
    const bv_conversion *c = s->conversion;
    for (int64_t i = 0; i < c->layer_count; i++)
        s->best.forms[i] = c->layers[i].form;
    memcpy(s->best.errors, c->errors, c->network->graph.outputs.count * sizeof(float));
    s->best.cost = total_cost(c);
}

/* `bound` is that of the fastest forms. Where outputs jump, as a detector's boxes do, it is far
 * from proportional to the sum of the errors. So once an allowance has passed and a greater one
 * failed, the next lies between them. */
static bevel_status refine(form_search *s, double bound) {
    bv_conversion *c = s->conversion;
    const double aim = s->limit * (1 + close_enough) / 2;
    double allowance = total_error(s) * aim / bound, verified_cost = total_cost(c), caution = 1;
    double passing = 0, failing = INFINITY;
    bool has_passed = false;
    s->least_price = insurance * verified_cost / (allowance + least_error);
    for (int round = 0, rounds = MOST_ROUNDS; round < rounds; round++) {
        BV_TRY(choose_and_probe(s, allowance));
        const double cost = total_cost(c), error = total_error(s);
        if (has_passed && cost > s->best.cost * (1 - least_saving))
            break;
        if (cost != verified_cost) /* or else it is the same choice */
            BV_TRY(bv_verify(s->trials, &bound));
        verified_cost = cost;
        BV_TRY(bv_report_progress(c, 0.97 - 0.12 / (round + 1)));
        if (bound <= s->limit) {
            keep_as_best(s);
            if (!has_passed)
                rounds = (int)bv_max(USUAL_ROUNDS, round + 1 + FEWEST_ROUNDS_TO_LOOSEN);
            has_passed = true;
            passing = allowance;
            if (bound >= close_enough * s->limit)
                break;
            allowance = fmax(error, allowance / 2) * fmin(aim / bound, 4);
        } else {
            failing = error;
            allowance = error * fmin(aim / bound, 0.95) * caution;
            caution *= has_passed ? 1 : 0.85; /* in case what fails is not what the probes saw */
        }
        if (has_passed && passing < failing && failing < INFINITY &&
            !(passing < allowance && allowance < failing))
            allowance = sqrt(passing * failing);
    }
    return BEVEL_OK;
}

bevel_status bv_search_forms(bv_conversion *c) {
    const int64_t outputs = c->network->graph.outputs.count;
    form_search s = {c, .limit = c->options.max_error * c->options.max_error};
    double bound;
    BV_TRY(bv_take_from(c->context, &c->memory, outputs, sizeof(float), &c->errors));
    BV_TRY(bv_begin_trials(c, &s.trials));
    BV_TRY(bv_report_progress(c, 0.15));
    BV_TRY(bv_verify(s.trials, &bound));
    BV_TRY(bv_report_progress(c, 0.2));
    if (bound <= plainly_within * s.limit) { /* then local errors serve only the report */
        BV_TRY(bv_choose_probe_pieces(s.trials, 2, &(int64_t){0}));
        return bv_measure_local_errors(s.trials, 0);
    }

    BV_TRY(bv_take_from(c->context, &c->memory, c->layer_count, sizeof(int), &s.best.forms));
    BV_TRY(bv_take_from(c->context, &c->memory, outputs, sizeof(float), &s.best.errors));
    for (int64_t i = 0; i < c->layer_count; i++) /* float needs no trial */
        s.best.forms[i] = c->layers[i].ladder.count;
    memset(s.best.errors, 0, outputs * sizeof(float));
    if (bound <= s.limit)
        keep_as_best(&s);
    if (s.limit > 0) {
        BV_TRY(measure_layers(&s));
        BV_TRY(refine(&s, bound));
    }
    for (int64_t i = 0; i < c->layer_count; i++)
        c->layers[i].form = s.best.forms[i];
    c->errors = s.best.errors;
    return BEVEL_OK;
}
