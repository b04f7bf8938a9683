/* The squared errors that layers cause in the outputs roughly add up, so the fastest choice within
 * an allowance is a knapsack problem. */
#include <math.h>

#include "network/int8/search.h"

double bv_cost_of_form(const bv_convertible_layer *layer, int form) {
    return form == layer->ladder.count ? layer->ladder.float_cost : layer->ladder.forms[form].cost;
}

double bv_error_of_form(const bv_convertible_layer *layer, int form) {
    if (form == layer->ladder.count)
        return 0;
    const double probed = layer->errors[form];
    return BV_LEAST_ERROR + (isnan(probed) ? layer->gain * layer->local_errors[form] : probed);
}

double bv_total_cost(const bv_conversion *c) {
    double sum = 0;
    for (int64_t i = 0; i < c->layer_count; i++)
        sum += bv_cost_of_form(&c->layers[i], c->layers[i].form);
    return sum;
}

double bv_total_error(const bv_conversion *c) {
    double sum = 0;
    for (int64_t i = 0; i < c->layer_count; i++)
        sum += bv_error_of_form(&c->layers[i], c->layers[i].form);
    return sum;
}

/* Gives each layer the form with the least cost + price * error. */
static void choose_at_price(const bv_conversion *c, double price) {
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++) {
        double least = l->ladder.float_cost;
        l->form = l->ladder.count;
        for (int form = 0; form < l->ladder.count; form++) {
            const double total = bv_cost_of_form(l, form) + price * bv_error_of_form(l, form);
            if (total < least) {
                least = total;
                l->form = form;
            }
        }
    }
}

/* Makes the one change that saves most for no more error than `slack`, if there is one. */
static bool spend_slack(const bv_conversion *c, double slack, double least_price) {
    bv_convertible_layer *best = NULL;
    double best_saving = 0;
    int best_form = 0;
    for (bv_convertible_layer *l = c->layers; l < c->layers + c->layer_count; l++)
        for (int form = 0; form < l->ladder.count; form++) {
            const double saving = bv_cost_of_form(l, l->form) - bv_cost_of_form(l, form);
            const double harm = bv_error_of_form(l, form) - bv_error_of_form(l, l->form);
            if (saving > best_saving && harm <= slack && saving > least_price * harm) {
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
double bv_choose_forms(const bv_conversion *c, double allowance, double least_price) {
    double low = fmax(least_price, 1e-9), high = 1e36;
    for (int step = 0; step < 32; step++) {
        const double price = sqrt(low * high);
        choose_at_price(c, price);
        *(bv_total_error(c) > allowance ? &low : &high) = price;
    }
    choose_at_price(c, high);
    for (int step = 0; step < 16 && spend_slack(c, allowance - bv_total_error(c), least_price);
         step++) {
    }
    return high;
}
