/* Measures variants against the float network. An error is the squared norm of a difference, over
 * that of the float values less their mean, with the pieces taken together. */
#include <math.h>

#include "network/int8/conversion.h"

enum {
    FEWEST_PIECES = 12,
    MOST_REFERENCE_VALUES = 8 << 20, /* beyond these, outputs are sampled */
    MOST_LOCAL_PIECES = 2,
};

/* Nanoseconds of float runs that one verification is worth, if that covers over FEWEST_PIECES. */
static const double verification_cost = 3e9;
/* The allowance for unseen inputs, in standard errors of the held-out estimate. */
static const double margin = 1.5;
static const double greatest_error = 1e6;
/* Lower values mask logits. They would swell the norm, and hide any error. */
static const float lowest_real_value = -1e9F;

/* The float network's value of one edge, on one piece. */
typedef struct reference {
    int64_t elements, count, stride; /* one of each `stride` elements is kept */
    float *values;
    bool is_float;
    double spread;     /* the squared norm, less the mean of all pieces */
    double difference; /* squared, in the last trial */
    double typical;    /* the same, if all that differ did so by their power mean of order 1/4 */
} reference;

struct bv_trials {
    bv_conversion *conversion;
    bv_edge_list compared;  /* the edges that stand for the outputs */
    int64_t *output_of;     /* each of them */
    double *typical_scales; /* of each of them */
    int64_t piece_count, held_out, probe_count;
    int64_t *pieces;       /* their indices, those of the probes first */
    reference *references; /* [piece][compared edge] */
};

static bevel_status take(const bv_conversion *c, int64_t count, int64_t size, void *pointer) {
    return bv_take_from(c->context, (bv_scratch *)&c->memory, count, size, pointer);
}

static reference *reference_at(const bv_trials *t, int64_t piece, int64_t edge) {
    return &t->references[piece * t->compared.count + edge];
}

static double error_of(double difference, double spread) {
    return difference == 0 ? 0 : fmin(difference / spread, greatest_error);
}

/* ---- What is compared ---- */

static bool has_subgraph(const bv_node *node) {
    for (int i = 0; i < node->attribute_count; i++)
        if (bv_subgraph_at(node, i))
            return true;
    return false;
}

/* A label has no error that a few samples could measure, so an output that is not float32 is held
 * to the floats that it is computed from: the logits of an ArgMax. `owners` has, for each edge, one
 * more than the output that it serves. */
static bevel_status choose_compared_edges(bv_trials *t) {
    const bv_conversion *c = t->conversion;
    const bv_graph *graph = &c->network->graph;
    const int64_t edges = c->network->edge_count;
    int64_t *owners;
    BV_TRY(take(c, edges, sizeof(bv_edge *), &t->compared.edges));
    BV_TRY(take(c, edges, sizeof *t->output_of, &t->output_of));
    BV_TRY(bv_scratch_take_zeroed(c->context, edges, sizeof *owners, &owners));
    for (int64_t i = 0; i < graph->outputs.count; i++)
        owners[graph->outputs.edges[i]->id] = i + 1;
    for (const bv_node *node = graph->last; node; node = node->previous)
        for (int i = 0; i < node->output_count; i++) {
            const int64_t owner = owners[node->outputs[i]->id];
            if (!owner || bv_is_kind(node, "Shape") || bv_is_kind(node, "Size"))
                continue;
            if (bv_was_float(c->seen, node->outputs[i]) || has_subgraph(node)) {
                t->output_of[t->compared.count] = owner - 1;
                t->compared.edges[t->compared.count++] = node->outputs[i];
                continue;
            }
            for (int j = 0; j < node->input_count; j++)
                if (node->inputs[j] && !owners[node->inputs[j]->id])
                    owners[node->inputs[j]->id] = owner;
        }
    return BEVEL_OK;
}

/* The offset varies, so that the stride does not keep to a few columns. Other types than float32
 * are only ever compared for equality. */
static float kept_value(const reference *r, const bv_view *x, int64_t index) {
    const int64_t at = index * r->stride + ((uint32_t)index * 2654435761U >> 8) % r->stride;
    if (x->type == BV_F32)
        return ((const float *)x->data)[at];
    uint64_t bits = 0;
    memcpy(&bits, x->data + at * bv_type_size(x->type), bv_type_size(x->type));
    return (float)(bits % 16777213);
}

static bevel_status record(const bv_trials *t, const bv_view *x, reference *r) {
    const int64_t most = bv_max(MOST_REFERENCE_VALUES / t->piece_count / t->compared.count, 1024);
    *r = (reference){x->count, .stride = bv_max(bv_ceil_div(x->count, most), 1),
                     .is_float = x->type == BV_F32};
    r->count = x->count / r->stride;
    BV_TRY(take(t->conversion, r->count, sizeof(float), &r->values));
    for (int64_t i = 0; i < r->count; i++)
        r->values[i] = kept_value(r, x, i);
    return BEVEL_OK;
}

static bevel_status compare(const bv_trials *t, const bv_view *x, reference *r) {
    if (x->count != r->elements) { /* a selection came out otherwise */
        r->difference = r->typical = r->spread;
        return BEVEL_OK;
    }
    double sum = 0, roots = 0, changed = 0;
    for (int64_t i = 0; i < r->count; i++) {
        const double expected = r->values[i], found = kept_value(r, x, i);
        if (found == expected || !isfinite(expected))
            continue;
        const double difference = !r->is_float ? 1 : isnan(found) ? INFINITY : found - expected;
        sum += difference * difference;
        roots += sqrtf(sqrtf(fabsf((float)difference)));
        changed++;
    }
    const double root = roots / fmax(changed, 1), mean = root * root * root * root;
    r->typical = mean * mean * changed * (double)r->stride;
    r->difference = sum * (double)r->stride;
    return BEVEL_OK;
}

static bool is_real(float x) { return x > lowest_real_value && x < INFINITY; }

/* Gives their sum. */
static double set_spreads(const bv_trials *t, int64_t edge, double centre) {
    double total = 0;
    for (int64_t piece = 0; piece < t->piece_count; piece++) {
        reference *r = reference_at(t, piece, edge);
        double sum = 0;
        for (int64_t i = 0; i < r->count; i++)
            if (is_real(r->values[i]))
                sum += r->is_float ? (r->values[i] - centre) * (r->values[i] - centre) : 1;
        total += r->spread = sum * (double)r->stride;
    }
    return total;
}

static void measure_spreads(const bv_trials *t, int64_t edge) {
    double sum = 0, count = 0;
    for (int64_t piece = 0; piece < t->piece_count; piece++) {
        const reference *r = reference_at(t, piece, edge);
        for (int64_t i = 0; i < r->count; i++)
            if (is_real(r->values[i])) {
                sum += r->values[i];
                count++;
            }
    }
    if (set_spreads(t, edge, (float)(sum / fmax(count, 1))) == 0) /* a constant has only its size */
        set_spreads(t, edge, 0);
}

/* ---- Trials ---- */

static bevel_status run_piece(const bv_trials *t, const bevel_network *variant, int64_t index,
                              const bevel_named_tensor **outputs) {
    bevel_context *context = t->conversion->context;
    const bv_piece *piece = t->conversion->calibration->pieces[index];
    BV_TRY(bv_poll_interrupt(context));
    return bv_blame_sample(
        context,
        bevel_network_run(context, variant, piece->inputs, variant->graph.inputs.count, outputs),
        piece->sample);
}

/* Takes t->pieces from `first` to before `end`, or without `is_reordered` the calibration's. */
static bevel_status run_pieces(const bv_trials *t, const bevel_network *variant, int64_t first,
                               int64_t end, bool is_reordered,
                               bevel_status (*use)(const bv_trials *, const bv_view *,
                                                   reference *)) {
    const bv_conversion *c = t->conversion;
    for (int64_t i = first; i < end; i++) {
        const int64_t piece = is_reordered ? t->pieces[i] : i;
        const bevel_named_tensor *outputs;
        BV_TRY(run_piece(t, variant, piece, &outputs));
        outputs += c->network->graph.outputs.count;
        for (int64_t edge = 0; edge < t->compared.count; edge++) {
            bv_view x;
            BV_TRY(bv_view_of(c->context, &outputs[edge].tensor, "an output", BV_ANY, &x));
            BV_TRY(use(t, &x, reference_at(t, piece, edge)));
        }
    }
    return BEVEL_OK;
}

static bevel_status build_trial(const bv_trials *t, bevel_network **variant) {
    BV_TRY(bv_build_variant(t->conversion, &t->compared, variant));
    return bv_network_finish(t->conversion->context, *variant);
}

bevel_status bv_begin_trials(bv_conversion *c, bv_trials **made) {
    const int64_t kept = c->calibration->piece_count;
    const int fewest = c->outputs_jump ? BV_HELD_OUT_FOR_JUMPS : FEWEST_PIECES;
    const double affordable = fmax(verification_cost / c->float_cost, fewest);
    BV_CLOSED_ON_RETURN bevel_network *in_float = NULL;
    BV_CALL(c->context);
    BV_TRY(take(c, 1, sizeof **made, made));
    bv_trials *t = *made;
    *t = (bv_trials){c, .piece_count = (int64_t)fmin(affordable, (double)kept)};
    /* Pieces that set no range are as good as held out. */
    t->held_out = c->options.only_safe ? t->piece_count : bv_min(c->held_out, t->piece_count);
    BV_TRY(choose_compared_edges(t));
    BV_TRY(take(c, t->compared.count, sizeof *t->typical_scales, &t->typical_scales));
    BV_TRY(take(c, t->piece_count, sizeof *t->pieces, &t->pieces));
    BV_TRY(take(c, t->piece_count * t->compared.count, sizeof *t->references, &t->references));
    for (int64_t i = 0; i < t->piece_count; i++)
        t->pieces[i] = i;
    BV_TRY(bv_copy_network(c->context, c->network, bv_copy_node, NULL, &t->compared, &in_float));
    BV_TRY(bv_network_finish(c->context, in_float));
    BV_TRY(run_pieces(t, in_float, 0, t->piece_count, false, record));
    for (int64_t edge = 0; edge < t->compared.count; edge++)
        measure_spreads(t, edge);
    return BEVEL_OK;
}

int64_t bv_held_out_pieces(const bv_trials *t) { return t->held_out; }

/* Over the first `count` of t->pieces, or without `is_reordered` of the calibration's. */
static reference sum_over(const bv_trials *t, int64_t edge, int64_t count, bool is_reordered) {
    reference sum = {0};
    for (int64_t i = 0; i < count; i++) {
        const reference *r = reference_at(t, is_reordered ? t->pieces[i] : i, edge);
        sum.difference += r->difference;
        sum.typical += r->typical;
        sum.spread += r->spread;
    }
    return sum;
}

/* Adds the standard error of a ratio of sums. A few pieces may agree by chance, so it has a floor.
 */
static double bound_for_unseen(const bv_trials *t, int64_t edge, double error, double spread) {
    const double count = (double)t->held_out;
    double squares = 0;
    if (error == 0 || error == greatest_error)
        return error;
    for (int64_t piece = 0; piece < t->held_out; piece++) {
        const reference *r = reference_at(t, piece, edge);
        const double residual = (r->difference - error * r->spread) / spread;
        squares += residual * residual;
    }
    return error +
           margin * fmax(sqrt(squares * count / fmax(count - 1, 1)), error * (0.02 + 0.5 / count));
}

bevel_status bv_verify(bv_trials *t, double limit, double *bound) {
    const bv_conversion *c = t->conversion;
    const bv_edge_list *outputs = &c->network->graph.outputs;
    BV_CLOSED_ON_RETURN bevel_network *variant = NULL;
    BV_TRY(build_trial(t, &variant));
    BV_TRY(run_pieces(t, variant, 0, t->held_out, false, compare));
    memset(c->errors, 0, outputs->count * sizeof *c->errors);
    *bound = 0;
    for (int64_t edge = 0; edge < t->compared.count; edge++) {
        const reference unseen = sum_over(t, edge, t->held_out, false);
        const double error = error_of(unseen.difference, unseen.spread);
        *bound = fmax(*bound, bound_for_unseen(t, edge, error, unseen.spread));
        for (int64_t i = 0; i < outputs->count; i++)
            if (i == t->output_of[edge] || outputs->edges[i] == t->compared.edges[edge])
                c->errors[i] = fmaxf(c->errors[i], (float)sqrt(error));
    }
    if (*bound > limit)
        return BEVEL_OK;
    BV_TRY(run_pieces(t, variant, t->held_out, t->piece_count, false, compare));
    for (int64_t edge = 0; edge < t->compared.count; edge++) {
        const reference all = sum_over(t, edge, t->piece_count, false);
        *bound = fmax(*bound, error_of(all.difference, all.spread));
    }
    return BEVEL_OK;
}

/* ---- Probes ---- */

/* Its greatest share in the error of any output. `spreads` are those of all pieces. */
static double harm_of(const bv_trials *t, int64_t piece, const double *spreads) {
    double harm = 0;
    for (int64_t edge = 0; edge < t->compared.count; edge++)
        harm = fmax(harm, error_of(reference_at(t, piece, edge)->difference, spreads[edge]));
    return harm;
}

static bv_probed error_of_probe(const bv_trials *t) {
    bv_probed worst = {0};
    for (int64_t edge = 0; edge < t->compared.count; edge++) {
        const reference sum = sum_over(t, edge, t->probe_count, true);
        worst.actual = fmax(worst.actual, error_of(sum.difference, sum.spread));
        worst.typical =
            fmax(worst.typical, error_of(sum.typical * t->typical_scales[edge], sum.spread));
    }
    return worst;
}

/* The worst pieces show what the others hide: a value that is clipped, or a branch that is rare. */
bevel_status bv_choose_probe_pieces(bv_trials *t, int64_t wanted, double *error) {
    double *spreads, *harms;
    BV_TRY(take(t->conversion, t->compared.count, sizeof *spreads, &spreads));
    BV_TRY(take(t->conversion, t->piece_count, sizeof *harms, &harms));
    for (int64_t edge = 0; edge < t->compared.count; edge++)
        spreads[edge] = sum_over(t, edge, t->piece_count, false).spread;
    for (int64_t piece = 0; piece < t->piece_count; piece++) {
        int64_t place = piece;
        harms[piece] = harm_of(t, piece, spreads);
        for (; place > 0 && harms[t->pieces[place - 1]] < harms[piece]; place--)
            t->pieces[place] = t->pieces[place - 1];
        t->pieces[place] = piece;
    }
    t->probe_count = bv_clamp(wanted, 1, t->piece_count);
    for (int64_t edge = 0; edge < t->compared.count; edge++) {
        const reference sum = sum_over(t, edge, t->probe_count, true);
        t->typical_scales[edge] =
            sum.typical > 0 && sum.typical < INFINITY ? sum.difference / sum.typical : 1;
    }
    *error = error_of_probe(t).actual;
    return BEVEL_OK;
}

bevel_status bv_probe(bv_trials *t, bv_probed *error) {
    BV_CLOSED_ON_RETURN bevel_network *variant = NULL;
    BV_TRY(build_trial(t, &variant));
    BV_TRY(run_pieces(t, variant, 0, t->probe_count, true, compare));
    *error = error_of_probe(t);
    return BEVEL_OK;
}

/* ---- Local errors: one run, in which each layer is computed in float and in int8 ---- */

typedef struct local_tally {
    bv_watcher watcher;
    double count, sum, squares, difference;
} local_tally;

typedef struct local_job {
    bv_conversion *conversion;
    int form;
    local_tally *tallies; /* for each layer */
} local_job;

static bevel_status tally_difference(bevel_context *context, const void *plan,
                                     const bv_view *operands, void *scratch) {
    local_tally *tally = (local_tally *)plan;
    const float *expected = (const float *)operands[0].data,
                *found = (const float *)operands[1].data;
    double sum = 0, squares = 0, difference = 0;
    for (int64_t i = 0; i < operands->count; i++) {
        const double x = expected[i];
        if (!isfinite(x))
            continue;
        sum += x;
        squares += x * x;
        difference += (found[i] - x) * (found[i] - x);
    }
    tally->count += (double)operands->count;
    tally->sum += sum;
    tally->squares += squares;
    tally->difference += difference;
    return BEVEL_OK;
}

static bevel_status copy_beside_form(bv_copier *copier, const bv_node *node) {
    const local_job *job = copier->user;
    bv_conversion *c = job->conversion;
    bv_convertible_layer *layer = c->layer_of_edge[node->outputs[0]->id];
    bv_edge *rounded;
    if (!layer || job->form >= layer->ladder.count)
        return bv_copy_node_for_watchers(copier, node);
    BV_TRY(bv_splice_form(c, copier, layer, job->form, &rounded));
    BV_TRY(bv_copy_node(copier, node));
    return bv_add_watcher(copier, &job->tallies[layer - c->layers].watcher,
                          copier->edges[node->outputs[0]->id], rounded);
}

bevel_status bv_measure_local_errors(bv_trials *t, int form) {
    bv_conversion *c = t->conversion;
    local_job job = {c, form};
    BV_CLOSED_ON_RETURN bevel_network *variant = NULL;
    BV_TRY(take(c, c->layer_count, sizeof *job.tallies, &job.tallies));
    for (int64_t i = 0; i < c->layer_count; i++)
        job.tallies[i] = (local_tally){{.watch = tally_difference}};
    BV_TRY(bv_copy_network(c->context, c->network, copy_beside_form, &job, NULL, &variant));
    BV_TRY(bv_network_finish(c->context, variant));
    for (int64_t i = 0; i < bv_min(t->probe_count, MOST_LOCAL_PIECES); i++) {
        const bevel_named_tensor *outputs;
        BV_TRY(run_piece(t, variant, t->pieces[i], &outputs));
    }
    for (int64_t i = 0; i < c->layer_count; i++) {
        const local_tally *tally = &job.tallies[i];
        const double spread = tally->squares - tally->sum * tally->sum / fmax(tally->count, 1);
        if (form < c->layers[i].ladder.count)
            c->layers[i].local_errors[form] =
                error_of(tally->difference, spread > 0 ? spread : tally->squares);
    }
    return BEVEL_OK;
}
