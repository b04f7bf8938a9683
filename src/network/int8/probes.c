/* Estimates the error that each form of each layer causes in the outputs.
 *
 * A probe runs the whole network with only some layers in int8, so one for each layer would take
 * quadratic time. Instead, layers are probed in a few groups, whose members share the error as they
 * do the local ones. Each further probe goes where a wrong estimate could cost most: it splits a
 * group, or tries another form of a single layer. Finding one layer takes a bisection, so the
 * budget of probes grows with the logarithm of the depth. */
#include <math.h>
#include <stdlib.h>

#include "network/int8/search.h"

enum {
    FIRST_GROUPS = 8,
    PROBES_PER_DOUBLING = 8, /* of the layers */
    USUAL_PROBE_PIECES = 6,
    FEWEST_PROBE_PIECES = 2,
};

/* In nanoseconds of float runs: what all probes may take, and what one may for more pieces than
 * usual. */
static const double probing_cost = 20e9, cheap_probe_cost = 2e7;
/* The share of its estimate that a form's error may turn out to be. */
static const double optimism = 0.5;
/* A share of the time that is not worth a probe. */
static const double least_stake = 0.001;

typedef struct bv_layer_group {
    bv_convertible_layer **layers;
    int64_t count;
    double error; /* with all in their fastest forms */
} layer_group;

/* ---- Probing ---- */

static bevel_status probe(bv_probes *p, const layer_group *group, int form, bv_probed *found) {
    bv_conversion *c = p->conversion;
    for (int64_t i = 0; i < c->layer_count; i++)
        c->layers[i].form = c->layers[i].ladder.count;
    for (int64_t i = 0; i < group->count; i++)
        group->layers[i]->form = form;
    BV_TRY(bv_probe(p->trials, found));
    if (group->count == 1)
        group->layers[0]->probed_errors[form] = found->actual;
    return bv_report_progress(c, 0.2 + 0.65 * (double)++p->made / (double)p->budget);
}

static double error_in(const bv_probes *p, bv_probed found) {
    return p->conversion->outputs_jump ? found.typical : found.actual;
}

static void share_error(const layer_group *group, int form, double error) {
    double local = BV_LEAST_ERROR;
    for (int64_t i = 0; i < group->count; i++)
        local += group->layers[i]->local_errors[form];
    for (int64_t i = 0; i < group->count; i++)
        group->layers[i]->gain = error / local;
}

static void learn(layer_group *group, int form, double error) {
    share_error(group, form, error);
    if (form == 0)
        group->error = error;
    if (group->count == 1)
        group->layers[0]->errors[form] = error;
}

static bevel_status probe_and_learn(bv_probes *p, layer_group *group, int form) {
    bv_probed found;
    BV_TRY(probe(p, group, form, &found));
    learn(group, form, error_in(p, found));
    return BEVEL_OK;
}

/* ---- The first groups ---- */

static bevel_status choose_pieces(const bv_probes *p, double *whole_error) {
    const bv_conversion *c = p->conversion;
    const double run_cost = c->float_cost + 1e3 * (double)c->network->node_count;
    const double affordable =
        probing_cost / run_cost / (double)p->budget / (c->is_generated ? 4 : 1);
    const double wanted = fmin(affordable, fmax(cheap_probe_cost / run_cost, USUAL_PROBE_PIECES));
    return bv_choose_probe_pieces(p->trials, bv_max((int64_t)wanted, FEWEST_PROBE_PIECES),
                                  whole_error);
}

/* Layers of one shape cost the same, and tend to have one role in their blocks. */
static int compare_costs(const void *a, const void *b) {
    const bv_convertible_layer *x = *(bv_convertible_layer *const *)a,
                               *y = *(bv_convertible_layer *const *)b;
    const double difference = bv_cost_of_form(x, 0) - bv_cost_of_form(y, 0);
    return difference != 0 ? (difference > 0) - (difference < 0) : (x > y) - (x < y);
}

/* Any rounding makes a few of a detector's boxes jump, and chance decides how many. A group then
 * shows more than its share of the error, while the typical errors still add up to the whole. */
static bool outputs_jump(const bv_probed *groups, int64_t count, double whole_error) {
    int64_t excessive = 0;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        excessive += groups[i].actual > 2 * groups[i].typical;
        sum += groups[i].typical;
    }
    return 2 * excessive >= count && sum > whole_error / 2 && sum < 2 * whole_error;
}

static bevel_status probe_first_groups(bv_probes *p, int64_t members, double whole_error) {
    bv_probed found[FIRST_GROUPS];
    p->group_count = bv_min(members, FIRST_GROUPS);
    for (int64_t i = 0; i < p->group_count; i++) {
        const int64_t first = bv_part_begin(members, p->group_count, i);
        layer_group *group = &p->groups[i];
        *group =
            (layer_group){p->layers + first, bv_part_begin(members, p->group_count, i + 1) - first};
        qsort((void *)group->layers, group->count, sizeof(void *), compare_costs);
        BV_TRY(probe(p, group, 0, &found[i]));
    }
    p->conversion->outputs_jump |= outputs_jump(found, p->group_count, whole_error);
    for (int64_t i = 0; i < p->group_count; i++)
        p->groups[i].error = error_in(p, found[i]);
    return BEVEL_OK;
}

bevel_status bv_begin_probes(bv_probes *p) {
    bv_conversion *c = p->conversion;
    int64_t members = 0;
    double whole_error;
    BV_TRY(bv_take_from(c->context, &c->memory, c->layer_count, sizeof(void *), &p->layers));
    BV_TRY(bv_take_from(c->context, &c->memory, c->layer_count, sizeof *p->groups, &p->groups));
    for (int64_t i = 0; i < c->layer_count; i++)
        if (c->layers[i].ladder.count > 0)
            p->layers[members++] = &c->layers[i];
    for (int64_t rest = members; rest > 0; rest /= 2)
        p->budget += PROBES_PER_DOUBLING;
    BV_TRY(choose_pieces(p, &whole_error));
    return probe_first_groups(p, members, whole_error);
}

bevel_status bv_estimate_errors(const bv_probes *p) {
    const bv_conversion *c = p->conversion;
    int longest = 0;
    for (int64_t i = 0; i < c->layer_count; i++) {
        c->layers[i].form = 0;
        longest = (int)bv_max(longest, c->layers[i].ladder.count);
    }
    for (int form = longest - 1; form >= 0; form--)
        BV_TRY(bv_measure_local_errors(p->trials, form));
    for (int64_t i = 0; i < p->group_count; i++)
        learn(&p->groups[i], 0, p->groups[i].error);
    return BEVEL_OK;
}

/* ---- Further probes. A stake is the time that one might save, with errors at their price. ---- */

static double saving_of(const bv_convertible_layer *l, int form, double error, double price) {
    return bv_cost_of_form(l, l->form) - bv_cost_of_form(l, form) +
           price * (bv_error_of_form(l, l->form) - error);
}

/* Any one member of a group may be harmless, but not all are. */
static double stake_of_member(const bv_convertible_layer *l, double price) {
    return (1 - optimism) * saving_of(l, 0, 0, price);
}

/* For a single layer, it sets *form to the one to probe. */
static double stake_of(const layer_group *group, double price, int *form) {
    const bv_convertible_layer *l = group->layers[0];
    double stake = 0;
    if (group->count > 1) {
        for (int64_t i = 0; i < group->count; i++)
            stake += stake_of_member(group->layers[i], price);
        return stake;
    }
    for (int i = 0; i < l->ladder.count; i++) {
        const double saving = saving_of(l, i, optimism * bv_error_of_form(l, i), price);
        if (isnan(l->errors[i]) && saving > stake) {
            stake = saving;
            *form = i;
        }
    }
    return stake;
}

/* The size of a first part with about half of the stake. Layers of one shape stay together, unless
 * there are no others. */
static int64_t choose_cut(const layer_group *group, double price) {
    bv_convertible_layer *const *layers = group->layers;
    const bool are_alike =
        bv_cost_of_form(layers[0], 0) == bv_cost_of_form(layers[group->count - 1], 0);
    double excess = stake_of(group, price, NULL) / 2, least = INFINITY;
    int64_t cut = 1;
    for (int64_t i = 1; i < group->count; i++) {
        excess -= stake_of_member(layers[i - 1], price);
        if (fabs(excess) < least &&
            (are_alike || bv_cost_of_form(layers[i - 1], 0) != bv_cost_of_form(layers[i], 0))) {
            least = fabs(excess);
            cut = i;
        }
    }
    return cut;
}

/* The second part has the rest of the error. That takes no probe, unless the rest is so small that
 * it may be noise. */
static bevel_status split(bv_probes *p, layer_group *first, double price) {
    const double whole = first->error;
    const int64_t cut = choose_cut(first, price);
    layer_group *second = &p->groups[p->group_count++];
    *second = (layer_group){first->layers + cut, first->count - cut};
    first->count = cut;
    BV_TRY(probe_and_learn(p, first, 0));
    second->error = whole - first->error;
    if (second->error < whole / 3)
        return probe_and_learn(p, second, 0);
    share_error(second, 0, second->error);
    return BEVEL_OK;
}

bevel_status bv_probe_and_choose(bv_probes *p, double allowance, double least_price) {
    const bv_conversion *c = p->conversion;
    const int64_t end = p->budget - (p->budget - p->made) / 4; /* the rest is for later choices */
    for (;;) {
        const double price = bv_choose_forms(c, allowance, least_price);
        double most = least_stake * bv_total_cost(c);
        layer_group *chosen = NULL;
        int chosen_form = 0;
        for (layer_group *group = p->groups; group < p->groups + p->group_count; group++) {
            int form = 0;
            const double stake = stake_of(group, price, &form);
            if (stake > most) {
                most = stake;
                chosen = group;
                chosen_form = form;
            }
        }
        if (!chosen || p->made + 1 >= end)
            return BEVEL_OK;
        BV_TRY(chosen->count > 1 ? split(p, chosen, price)
                                 : probe_and_learn(p, chosen, chosen_form));
    }
}
