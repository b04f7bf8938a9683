/* Tallies of a float network's values, in a variant that watches each edge. Their size does not
 * depend on the number of samples, and their sums run in one order on one thread. */
#include <math.h>

#include "network/int8/conversion.h"

/* A histogram's bins are the top bits of a float, 16 to an octave, so they never need rescaling. */
enum {
    DROPPED_BITS = 19,
    FIRST_BIN = (127 - 40) << 4, /* 2^-40, which also takes zeros */
    BINS = 72 << 4,              /* for each sign */
    INFINITY_BITS = 0x7f800000,
};

/* A run that fails, for want of memory or by an interrupt, has tallied part of its piece. When that
 * piece is run again, each watcher skips as many values as it has had. */
typedef struct tally_progress {
    int64_t attempt, shown, tallied;
} tally_progress;

typedef struct edge_tally {
    bv_watcher watcher;
    bv_observations *seen;
    tally_progress progress;
    int64_t (*counts)[BINS]; /* of positive and negative values; NULL until it has had one */
    int64_t elements;
    float extremes[2]; /* their largest magnitudes */
    bool has_infinity;
    bv_statistics statistics;
} edge_tally;

typedef struct channel_tally {
    bv_watcher watcher;
    bv_observations *seen;
    const bv_graph *graph; /* that last got its watcher. Another branch needs one too */
    tally_progress progress;
    int64_t rows;
    double *sums, *squares;
    float *low, *high, *mean, *mean_square, *safe_low, *safe_high;
    struct reader {
        const bv_node *layer;
        struct reader *next;
    } * readers;
    bv_channel_statistics statistics;
} channel_tally;

struct bv_observations {
    bv_scratch *memory;
    bevel_network *watched;
    int64_t edge_count, runs;
    int64_t attempt, first_attempt; /* on this piece; or 0 between pieces */
    uint64_t piece_hash;
    bool only_checks;
    edge_tally **edges;
    channel_tally *(*channels)[2]; /* by edge id: along the last axis, and along axis 1 */
};

static bevel_status take_zeroed(bevel_context *context, const bv_observations *seen, int64_t count,
                                int64_t size, void *pointer) {
    void *memory;
    BV_TRY(bv_take_from(context, seen->memory, count, size, &memory));
    memset(memory, 0, count * size);
    memcpy(pointer, &memory, sizeof memory);
    return BEVEL_OK;
}

/* ---- Tallying ---- */

static bool is_tallied_already(const bv_observations *seen, tally_progress *p) {
    if (p->attempt != seen->attempt)
        *p = (tally_progress){seen->attempt, 0, p->attempt < seen->first_attempt ? 0 : p->tallied};
    const bool is_so = p->shown++ < p->tallied;
    p->tallied += !is_so;
    return is_so;
}

static bevel_status tally_edge(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    edge_tally *t = (edge_tally *)plan;
    const float *x = (const float *)operands->data;
    if (t->seen->only_checks)
        return BEVEL_OK;
    if (!t->counts)
        BV_TRY(take_zeroed(context, t->seen, 2, sizeof *t->counts, &t->counts));
    if (is_tallied_already(t->seen, &t->progress))
        return BEVEL_OK;
    int64_t(*counts)[BINS] = t->counts;
    /* As signed numbers, the bits of positive floats are the greatest; as unsigned, of negative. */
    int32_t highest = 0;
    uint32_t lowest = 0x80000000;
    for (int64_t i = 0, count = operands->count; i < count; i++) {
        const uint32_t bits = bv_float_bits(x[i]), magnitude = bits & INT32_MAX;
        if (magnitude >= INFINITY_BITS) {
            t->has_infinity |= magnitude == INFINITY_BITS;
            continue;
        }
        highest = (int32_t)bits > highest ? (int32_t)bits : highest;
        lowest = bits > lowest ? bits : lowest;
        counts[bits >> 31]
              [bv_clamp((int64_t)(magnitude >> DROPPED_BITS) - FIRST_BIN, 0, BINS - 1)]++;
    }
    t->extremes[0] = fmaxf(t->extremes[0], bv_bits_float(highest));
    t->extremes[1] = fmaxf(t->extremes[1], -bv_bits_float(lowest));
    t->elements += operands->count;
    return BEVEL_OK;
}

static bool is_finite_row(const float *x, int64_t count) {
    int finite = 1;
    for (int64_t i = 0; i < count; i++)
        finite &= fabsf(x[i]) < INFINITY;
    return finite;
}

static void add_row(const float *restrict x, int64_t count, double *restrict sums,
                    double *restrict squares, float *restrict low, float *restrict high) {
    for (int64_t i = 0; i < count; i++) {
        sums[i] += x[i];
        squares[i] += (double)x[i] * x[i];
        low[i] = x[i] < low[i] ? x[i] : low[i];
        high[i] = x[i] > high[i] ? x[i] : high[i];
    }
}

static bevel_status begin_channels(bevel_context *context, channel_tally *t, int64_t count) {
    BV_TRY(take_zeroed(context, t->seen, count, 2 * sizeof(double), &t->sums));
    BV_TRY(take_zeroed(context, t->seen, count, 6 * sizeof(float), &t->low));
    t->squares = t->sums + count;
    t->high = t->low + count;
    t->mean = t->high + count;
    t->mean_square = t->mean + count;
    t->safe_low = t->mean_square + count;
    t->safe_high = t->safe_low + count;
    t->statistics = (bv_channel_statistics){count,          t->low,      t->high,     t->mean,
                                            t->mean_square, t->safe_low, t->safe_high};
    return BEVEL_OK;
}

/* A float network may make NaN of padded rows by itself. Those are left out. */
static bevel_status tally_channels(bevel_context *context, const void *plan,
                                   const bv_view *operands, void *scratch) {
    channel_tally *t = (channel_tally *)plan;
    const float *x = (const float *)operands->data, *end = x + operands->count;
    const int64_t count = operands->ndim ? operands->shape[operands->ndim - 1] : 1;
    if (t->seen->only_checks)
        return is_finite_row(x, operands->count)
                   ? BEVEL_OK
                   : BV_FAIL(context, BEVEL_ERROR_VALUE,
                             "it holds a NaN or an infinity, which no layer's range can cover");
    if (!t->statistics.count)
        BV_TRY(begin_channels(context, t, count));
    if (is_tallied_already(t->seen, &t->progress))
        return BEVEL_OK;
    for (; x < end && count == t->statistics.count; x += count)
        if (is_finite_row(x, count)) {
            add_row(x, count, t->sums, t->squares, t->low, t->high);
            t->rows++;
        }
    return BEVEL_OK;
}

/* ---- The variant ---- */

static bevel_status watch_edge(bv_copier *copier, const bv_edge *edge) {
    bv_observations *seen = copier->user;
    edge_tally **t = &seen->edges[edge->id];
    BV_TRY(take_zeroed(copier->context, seen, 1, sizeof **t, t));
    **t = (edge_tally){{.watch = tally_edge}, seen};
    return bv_add_watcher(copier, &(*t)->watcher, copier->edges[edge->id], NULL);
}

/* `layer` reads the edge, or is NULL. */
static bevel_status watch_channels(bv_copier *copier, const bv_edge *edge, int axis,
                                   const bv_node *layer) {
    bv_observations *seen = copier->user;
    channel_tally **t = &seen->channels[edge->id][axis == 1];
    if (edge->constant)
        return BEVEL_OK;
    if (!*t)
        BV_TRY(take_zeroed(copier->context, seen, 1, sizeof **t, t));
    struct reader *readers = (*t)->readers;
    if (layer) {
        BV_TRY(take_zeroed(copier->context, seen, 1, sizeof *readers, &readers));
        *readers = (struct reader){layer, (*t)->readers};
        (*t)->readers = readers;
    }
    if ((*t)->graph == copier->graph)
        return BEVEL_OK;
    **t = (channel_tally){
        {.watch = tally_channels, .channel_axis = axis}, seen, copier->graph, .readers = readers};
    return bv_add_watcher(copier, &(*t)->watcher, copier->edges[edge->id], NULL);
}

static bevel_status copy_and_watch(bv_copier *copier, const bv_node *node) {
    const bv_layer_family *family = bv_family_of(node);
    const bv_edge_list *inputs = &copier->original->inputs;
    for (int64_t i = 0; i < inputs->count && !node->previous; i++)
        BV_TRY(watch_edge(copier, inputs->edges[i]));
    if (family && family->channel_axis != 0)
        BV_TRY(watch_channels(copier, node->inputs[0], family->channel_axis, node));
    BV_TRY(bv_copy_node_for_watchers(copier, node));
    if (family && family->channel_axis == 1)
        BV_TRY(watch_channels(copier, node->outputs[0], 1, NULL));
    for (int i = 0; i < node->output_count; i++)
        BV_TRY(watch_edge(copier, node->outputs[i]));
    return BEVEL_OK;
}

bevel_status bv_begin_observations(bevel_context *context, const bevel_network *network,
                                   bv_scratch *memory, bv_observations **made) {
    BV_TRY(bv_take_from(context, memory, 1, sizeof **made, made));
    bv_observations *seen = *made;
    *seen = (bv_observations){memory, .edge_count = network->edge_count};
    BV_TRY(take_zeroed(context, seen, seen->edge_count, sizeof(edge_tally *), &seen->edges));
    BV_TRY(take_zeroed(context, seen, seen->edge_count, sizeof *seen->channels, &seen->channels));
    BV_TRY(bv_copy_network(context, network, copy_and_watch, seen, NULL, &seen->watched));
    return bv_network_finish(context, seen->watched);
}

void bv_end_observations(bv_observations *seen) {
    bevel_network_close(seen ? seen->watched : NULL);
}

static bevel_status run_watched(bevel_context *context, bv_observations *seen,
                                const bevel_named_tensor *inputs, bool only_checks) {
    const bevel_named_tensor *outputs;
    seen->only_checks = only_checks;
    return bevel_network_run(context, seen->watched, inputs, seen->watched->graph.inputs.count,
                             &outputs);
}

bevel_status bv_observe(bevel_context *context, bv_observations *seen,
                        const bevel_named_tensor *inputs, uint64_t hash) {
    seen->attempt++;
    if (!seen->first_attempt || hash != seen->piece_hash)
        seen->first_attempt = seen->attempt;
    seen->piece_hash = hash;
    BV_TRY(run_watched(context, seen, inputs, false));
    seen->first_attempt = 0;
    seen->runs++;
    return BEVEL_OK;
}

bevel_status bv_check_layer_inputs(bevel_context *context, bv_observations *seen,
                                   const bevel_named_tensor *inputs) {
    return run_watched(context, seen, inputs, true);
}

/* ---- Statistics ---- */

static float bin_edge(int bin) {
    return bv_bits_float((uint32_t)(bin + FIRST_BIN) << DROPPED_BITS);
}

/* One end of the range, given the other: that of the least squared error from clipping and from
 * rounding `rounded` values to 256 codes. */
static float least_squares_end(const int64_t *counts, float extreme, float other, double rounded) {
    const double rounding = rounded / (12.0 * 255 * 255);
    double best_error = rounding * ((double)extreme + other) * ((double)extreme + other);
    double clipped = 0, sum = 0, squares = 0;
    float best = extreme;
    for (int bin = BINS - 1; bin > 0 && counts[BINS - 1] == 0; bin--) {
        const double end = bin_edge(bin), count = (double)counts[bin];
        if (end >= extreme)
            continue;
        const double centre = (end + fminf(bin_edge(bin + 1), extreme)) / 2;
        clipped += count;
        sum += count * centre;
        squares += count * centre * centre;
        const double error = squares - 2 * end * sum + clipped * end * end +
                             rounding * (end + other) * (end + other);
        if (error < best_error) {
            best_error = error;
            best = (float)end;
        }
    }
    return best;
}

static void settle_edge(edge_tally *t, int64_t runs, bool clips) {
    float ends[] = {t->extremes[0], t->extremes[1]};
    double rounded = 0;
    for (int bin = 1; bin < BINS; bin++) /* zeros are exact */
        rounded += (double)(t->counts[0][bin] + t->counts[1][bin]);
    for (int turn = 0; clips && turn < 4; turn++) {
        const int side = turn % 2;
        ends[side] = least_squares_end(t->counts[side], t->extremes[side], ends[!side], rounded);
    }
    t->statistics = (bv_statistics){(double)t->elements / (double)runs, 0 - t->extremes[1],
                                    t->extremes[0], 0 - ends[1], ends[0]};
}

static bevel_status settle_channels(bevel_context *context, channel_tally *t) {
    double *importance = NULL;
    BV_CALL(context);
    for (const struct reader *reader = t->readers; reader; reader = reader->next) {
        const bv_layer_family *family = bv_family_of(reader->layer);
        if (family->weigh_channels && !importance)
            BV_TRY(
                bv_scratch_take_zeroed(context, t->statistics.count, sizeof(double), &importance));
        if (family->weigh_channels)
            family->weigh_channels(reader->layer, t->statistics.count, importance);
    }
    for (int64_t i = 0; i < t->statistics.count; i++) {
        t->mean[i] = (float)(t->sums[i] / (double)t->rows);
        t->mean_square[i] = (float)fmin(t->squares[i] / (double)t->rows, 0x1p127);
    }
    bv_widen_ranges(&t->statistics, t->rows, t->seen->runs, importance, t->safe_low, t->safe_high);
    return BEVEL_OK;
}

bevel_status bv_settle_observations(bevel_context *context, bv_observations *seen, bool clips) {
    for (int64_t id = 0; id < seen->edge_count; id++) {
        if (seen->edges[id] && seen->edges[id]->counts)
            settle_edge(seen->edges[id], seen->runs, clips);
        for (int axis = 0; axis < 2; axis++)
            if (seen->channels[id][axis] && seen->channels[id][axis]->rows > 0)
                BV_TRY(settle_channels(context, seen->channels[id][axis]));
    }
    return BEVEL_OK;
}

bool bv_was_float(const bv_observations *seen, const bv_edge *edge) {
    return seen && edge->id < seen->edge_count && seen->edges[edge->id] &&
           seen->edges[edge->id]->counts;
}

const bv_statistics *bv_statistics_of(const bv_observations *seen, const bv_edge *edge) {
    return bv_was_float(seen, edge) && !seen->edges[edge->id]->has_infinity
               ? &seen->edges[edge->id]->statistics
               : NULL;
}

const bv_channel_statistics *bv_statistics_along(const bv_observations *seen, const bv_edge *edge,
                                                 int channel_axis) {
    const channel_tally *t =
        bv_statistics_of(seen, edge) ? seen->channels[edge->id][channel_axis == 1] : NULL;
    return t && t->rows > 0 ? &t->statistics : NULL;
}

const bv_channel_statistics *bv_channel_statistics_of(const bv_observations *seen,
                                                      const bv_edge *edge) {
    return bv_statistics_along(seen, edge, 1);
}
