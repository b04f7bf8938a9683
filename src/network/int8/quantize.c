/* bevel_network_quantize, and the report that its result carries. */
#include <math.h>

#include "network/int8/conversion.h"

enum { PROGRESS_STEPS = 1000 };

bevel_status bv_report_progress(bv_conversion *c, double share) {
    const bevel_quantize_options *options = &c->options;
    c->progress = bv_max(c->progress, (int64_t)(share * PROGRESS_STEPS));
    if (options->progress && !options->progress(options->user, c->progress, PROGRESS_STEPS))
        return BV_FAIL(c->context, BEVEL_ERROR_INTERRUPTED, "the call was interrupted");
    return bv_poll_interrupt(c->context);
}

static bevel_status read_options(bv_conversion *c, const bevel_quantize_options *given) {
    bevel_context *context = c->context;
    bevel_quantize_options *options = &c->options;
    BV_TRY(bv_read_options(context, given, "options", options));
    if (!(options->max_error >= 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "max_error is %g, expected 0 or more",
                       options->max_error);
    if (!c->calibration && options->max_error < bevel_quantize_defaults().max_error)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "max_error is %g, and only samples can show that one below %g is met",
                       options->max_error, bevel_quantize_defaults().max_error);
    if (options->ranges != BEVEL_RANGES_MSE && options->ranges != BEVEL_RANGES_MINMAX)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "ranges is %d, expected a bevel_ranges",
                       options->ranges);
    BV_TRY(bv_check_list(context, options->skip, options->skip_count, BV_MOST_EDGES, "skip"));
    for (int64_t i = 0; i < options->skip_count; i++)
        BV_TRY(bv_require(context, options->skip[i], "a name to skip"));
    return BEVEL_OK;
}

static const char *reason_for_float(const bv_ladder *ladder) {
    return ladder->count > 0 ? "int8 would exceed max_error"
           : ladder->reason  ? ladder->reason
                             : "it has no int8 form";
}

static bevel_status write_report(const bv_conversion *c, bevel_network *result) {
    const int64_t outputs = result->graph.outputs.count;
    BV_TRY(bv_network_take(c->context, result, c->layer_count, sizeof *result->layers,
                           &result->layers));
    result->layer_count = c->layer_count;
    for (int64_t i = 0; i < c->layer_count; i++) {
        const bv_convertible_layer *l = &c->layers[i];
        const bool is_float = l->form == l->ladder.count;
        int form = l->form - is_float;
        while (is_float && form > 0 && isnan(l->probed_errors[form]))
            form--;
        const char *name = bv_name_of_layer(l->facts.node);
        bevel_network_layer *report = &result->layers[i];
        *report = (bevel_network_layer){.kind = l->facts.node->kind->name,
                                        .form = is_float ? "float" : l->ladder.forms[form].name,
                                        .reason = is_float ? reason_for_float(&l->ladder) : "",
                                        .local_error = NAN,
                                        .error = NAN};
        if (form >= 0 && !isnan(l->local_errors[form]))
            report->local_error = (float)sqrt(l->local_errors[form]);
        if (form >= 0 && !isnan(l->probed_errors[form]))
            report->error = (float)sqrt(l->probed_errors[form]);
        BV_TRY(bv_network_text(c->context, result, name, (int64_t)strlen(name), &report->name));
    }
    if (!c->errors || c->is_generated)
        return BEVEL_OK;
    BV_TRY(bv_network_take(c->context, result, outputs, sizeof(float), &result->errors));
    memcpy(result->errors, c->errors, outputs * sizeof(float));
    return BEVEL_OK;
}

/* The calibration's own statistics stay, for other conversions. */
static bevel_status hold_out_more(bv_conversion *c, int64_t held_out) {
    const bevel_calibration *calibration = c->calibration;
    c->held_out = held_out;
    BV_TRY(bv_begin_observations(c->context, c->network, &c->memory, &c->seen));
    for (int64_t i = held_out; i < calibration->piece_count; i++) {
        const bv_piece *piece = calibration->pieces[i];
        BV_TRY(bv_observe(c->context, c->seen, piece->inputs, piece->hash));
    }
    return BEVEL_OK;
}

static bevel_status choose_forms(bv_conversion *c) {
    if (!c->calibration)
        return bv_find_layers(c);
    for (int64_t wanted = c->held_out;;) {
        if (wanted > c->held_out)
            BV_TRY(hold_out_more(c, wanted));
        BV_TRY(bv_settle_observations(c->context, c->seen, c->options.ranges == BEVEL_RANGES_MSE));
        BV_TRY(bv_report_progress(c, 0.1));
        BV_TRY(bv_find_layers(c));
        BV_TRY(bv_search_forms(c, &wanted));
        if (wanted == 0)
            return BEVEL_OK;
        bv_free_layers(c);
    }
}

static bevel_status convert(bv_conversion *c, bevel_network **quantized) {
    BV_CLOSED_ON_RETURN bevel_network *result = NULL;
    BV_TRY(bv_report_progress(c, 0));
    if (c->network->file) /* new checksums must not vouch for a damaged table */
        BV_TRY(bevel_file_verify(c->context, c->network->file, NULL));
    if (c->is_generated)
        BV_TRY(bv_generate_samples(c->context, c->network, &c->calibration));
    if (c->calibration) {
        BV_TRY(bv_hold_out(c->context, c->calibration, &c->held_out));
        c->seen = c->calibration->seen;
    }
    /* Without pieces to hold out, nothing could show that a range or an outlier was missed. */
    c->options.only_safe |= c->held_out == 0 || c->is_generated;
    BV_TRY(choose_forms(c));
    BV_TRY(bv_build_variant(c, NULL, &result));
    BV_TRY(bv_own_constants(c->context, result));
    BV_TRY(write_report(c, result));
    BV_TRY(bv_network_finish(c->context, result));
    BV_TRY(bv_report_progress(c, 1));
    c->context->message[0] = '\0';
    *quantized = result;
    result = NULL;
    return BEVEL_OK;
}

bevel_status bevel_network_quantize(bevel_context *context, const bevel_network *network,
                                    bevel_calibration *calibration,
                                    const bevel_quantize_options *options,
                                    bevel_network **quantized) {
    if (quantized)
        *quantized = NULL;
    BV_CALL(context);
    bv_conversion c = {context,
                       {.allocator = context->allocator},
                       network,
                       bevel_quantize_defaults(),
                       calibration};
    BV_TRY(bv_require(context, network, "network"));
    BV_TRY(bv_require(context, quantized, "quantized"));
    BV_TRY(read_options(&c, options));
    BV_TRY(bv_check_convertible(context, network));
    if (calibration && calibration->network != network)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the calibration is that of another network");
    c.is_generated = !calibration;
    const bevel_status status = convert(&c, quantized);
    if (c.calibration && c.seen != c.calibration->seen)
        bv_end_observations(c.seen);
    if (c.is_generated)
        bevel_calibration_destroy(c.calibration);
    bv_free_layers(&c);
    bv_free_stack(&c.memory);
    return status;
}

const bevel_network_layer *bevel_network_layers(const bevel_network *network, int64_t *count) {
    if (count)
        *count = network ? network->layer_count : 0;
    return network ? network->layers : NULL;
}

const float *bevel_network_errors(const bevel_network *network) {
    return network ? network->errors : NULL;
}
