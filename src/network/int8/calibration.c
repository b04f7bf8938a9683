/* Takes samples one at a time. Batches are cut into pieces, so that some can be held out and a
 * trial costs little. A bounded reservoir keeps pieces for the search, and the rest are observed as
 * they leave it. */
#include <math.h>
#include <stdio.h>

#include "core/copy.h"
#include "io/checksum.h"
#include "network/int8/conversion.h"
#include "network/plan.h"

enum {
    FEWEST_KEPT = 32,
    KEPT_BYTES = 2 << 20,  /* beyond those */
    PIECE_BYTES = 4 << 10, /* smaller rows go several to a piece */
    HELD_OUT_SHARE = 3,    /* one in so many */
};

bevel_status bv_blame_sample(bevel_context *context, bevel_status status, int64_t sample) {
    if (status == BEVEL_OK || status == BEVEL_ERROR_INTERRUPTED)
        return status;
    char cause[BV_MESSAGE_SIZE];
    memcpy(cause, context->message, sizeof cause);
    return BV_FAIL(context, status, "sample %" PRId64 ": %.480s", sample, cause);
}

/* ---- Pieces ---- */

static void free_piece(const bevel_calibration *c, bv_piece *piece) {
    c->memory.allocator.release(c->memory.allocator.user, piece);
}

static int64_t data_bytes(const bv_view *view) { return view->count * bv_type_size(view->type); }

static int64_t room_for(const bv_view *view) {
    return bv_round_up(view->ndim * (int64_t)sizeof(int64_t) + data_bytes(view), sizeof(int64_t));
}

static bevel_status new_piece(bevel_context *context, const bevel_calibration *c,
                              const bv_view *inputs, bv_piece **made) {
    const int64_t count = c->network->graph.inputs.count;
    int64_t bytes = (int64_t)(sizeof **made + count * sizeof(bevel_named_tensor));
    for (int64_t i = 0; i < count; i++)
        bytes += room_for(&inputs[i]);
    bv_piece *piece = c->memory.allocator.allocate(c->memory.allocator.user, bytes);
    if (!piece)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
    *piece = (bv_piece){.sample = c->sample_count, .bytes = bytes};
    char *room = (char *)&piece->inputs[count];
    for (int64_t i = 0; i < count; i++) {
        const bv_view *x = &inputs[i];
        const int64_t *shape = memcpy(room, x->shape, x->ndim * sizeof *shape);
        char *data = room + x->ndim * sizeof *shape;
        if (x->count > 0)
            memcpy(data, x->data, data_bytes(x));
        piece->inputs[i] = (bevel_named_tensor){
            c->network->inputs[i].name, bevel_dense(data, bv_dtype_of(x->type), x->ndim, shape)};
        piece->hash =
            bv_mix_bits(piece->hash + bv_checksum(context, room, 0, data + data_bytes(x) - room));
        room += room_for(x);
    }
    *made = piece;
    return BEVEL_OK;
}

static bevel_status observe(bevel_context *context, bevel_calibration *c, bv_piece *piece) {
    if (!piece->is_observed)
        BV_TRY(bv_blame_sample(context, bv_observe(context, c->seen, piece->inputs, piece->hash),
                               piece->sample));
    piece->is_observed = true;
    return BEVEL_OK;
}

static bool is_transient(bevel_status failure) {
    return failure == BEVEL_ERROR_INTERRUPTED || failure == BEVEL_ERROR_MEMORY;
}

static bool has_room(const bevel_calibration *c, const bv_piece *piece) {
    return c->piece_count < BV_MOST_PIECES &&
           (c->piece_count < FEWEST_KEPT || c->piece_bytes + piece->bytes <= KEPT_BYTES);
}

/* It stays if it is worth another try. */
static bevel_status drop_last_piece(bevel_context *context, bevel_calibration *c) {
    bv_piece *last = c->pieces[c->piece_count - 1];
    const bevel_status status = observe(context, c, last);
    if (is_transient(status))
        return status;
    c->piece_count--;
    c->piece_bytes -= last->bytes;
    c->dropped_count++;
    free_piece(c, last);
    return status;
}

/* Sets *given to NULL if it takes over that piece. */
static bevel_status keep(bevel_context *context, bevel_calibration *c, bv_piece **given) {
    bv_piece *piece = *given;
    int64_t place = c->piece_count;
    while (place > 0 && c->pieces[place - 1]->hash > piece->hash)
        place--;
    if (place > 0 && c->pieces[place - 1]->hash == piece->hash)
        return BEVEL_OK;
    while (!has_room(c, piece) && place < c->piece_count)
        BV_TRY(drop_last_piece(context, c));
    if (!has_room(c, piece)) {
        BV_TRY(observe(context, c, piece));
        c->dropped_count++;
        return BEVEL_OK;
    }
    memmove(&c->pieces[place + 1], &c->pieces[place],
            (c->piece_count++ - place) * sizeof(bv_piece *));
    c->pieces[place] = piece;
    c->piece_bytes += piece->bytes;
    *given = NULL;
    return BEVEL_OK;
}

static bool is_finite(const bv_view *x) {
    int finite = 1;
    for (int64_t i = 0; x->type == BV_F32 && i < x->count; i++)
        finite &= fabsf(((const float *)x->data)[i]) < INFINITY;
    return finite && !(x->type & (BV_HALVES | BV_F64)); /* those get the benefit of a check */
}

static bevel_status add_piece(bevel_context *context, bevel_calibration *c,
                              const bevel_named_tensor *given, int64_t count) {
    const int64_t sample = c->sample_count;
    bv_view *inputs;
    bv_piece *piece;
    bool is_empty = count > 0, are_finite = true;
    BV_CALL(context);
    BV_TRY(bv_blame_sample(
        context, bv_read_network_inputs(context, c->network, given, count, &inputs), sample));
    for (int64_t i = 0; i < count; i++) {
        is_empty &= inputs[i].count == 0;
        are_finite &= is_finite(&inputs[i]);
    }
    if (is_empty)
        return BEVEL_OK;
    BV_TRY(new_piece(context, c, inputs, &piece));
    /* A mask may hold infinities, and a network may replace NaN. */
    bevel_status status =
        are_finite ? BEVEL_OK : bv_check_layer_inputs(context, c->seen, piece->inputs);
    status =
        status == BEVEL_OK ? keep(context, c, &piece) : bv_blame_sample(context, status, sample);
    if (piece)
        free_piece(c, piece);
    return status;
}

/* ---- Cutting batches ---- */

/* A sample as `length` slices along its inputs' first axes. */
typedef struct batch {
    const bevel_named_tensor *given;
    int64_t count, length, slice_bytes;
    bv_view *views;
    int64_t *rows; /* of each input in a slice; 0 for one that goes whole */
    bool is_stack; /* of runs with fixed shapes, and not a dynamic batch */
} batch;

/* Leaves `length` 0 if the inputs do not agree on one. Their faults are left to add_piece. */
static bevel_status read_batch(bevel_context *context, const bevel_network *network, batch *b) {
    int64_t length = 0;
    BV_TRY(bv_scratch_take(context, b->count, sizeof *b->views, &b->views));
    BV_TRY(bv_scratch_take_zeroed(context, b->count, sizeof *b->rows, &b->rows));
    for (int64_t i = 0; i < b->count; i++) {
        const char *name = b->given[i].name;
        const bevel_port *port =
            name ? bv_named_item(&network->input_ports, name, (int64_t)strlen(name)) : NULL;
        bv_view *x = &b->views[i];
        if (!port || bv_view_of(context, &b->given[i].tensor, name, BV_ANY, x) != BEVEL_OK)
            return BEVEL_OK;
        const int64_t fixed = port->ndim > 0 ? port->shape[0] : -1;
        if (x->ndim == 0 || x->shape[0] == fixed)
            continue;
        b->rows[i] = bv_max(fixed, 1);
        const int64_t slices = x->shape[0] / b->rows[i];
        if (slices < 2 || slices * b->rows[i] != x->shape[0] || (length && slices != length))
            return BEVEL_OK;
        length = slices;
        b->is_stack |= fixed > 0;
        b->slice_bytes += data_bytes(x) / slices;
    }
    b->length = length;
    return BEVEL_OK;
}

static bevel_status take_slices(bevel_context *context, const batch *b, int64_t first,
                                int64_t count, bevel_named_tensor **inputs) {
    int64_t(*shapes)[BEVEL_MAX_DIMS];
    BV_TRY(bv_scratch_take(context, b->count, sizeof **inputs, inputs));
    BV_TRY(bv_scratch_take(context, b->count, sizeof *shapes, &shapes));
    for (int64_t i = 0; i < b->count; i++) {
        bevel_tensor *x = &(*inputs)[i].tensor;
        (*inputs)[i] = b->given[i];
        if (b->rows[i] == 0)
            continue;
        x->shape = memcpy(shapes[i], b->views[i].shape, sizeof *shapes);
        shapes[i][0] = count * b->rows[i];
        if (b->views[i].count > 0)
            x->data = b->views[i].data + first * b->rows[i] * b->views[i].strides[0];
        x->byte_offset = 0;
    }
    return BEVEL_OK;
}

static bevel_status run_slices(bevel_context *context, const bevel_network *network, const batch *b,
                               int64_t first, int64_t count, bv_view **results) {
    const bevel_named_tensor *outputs;
    bevel_named_tensor *inputs;
    BV_TRY(take_slices(context, b, first, count, &inputs));
    BV_TRY(bevel_network_run(context, network, inputs, b->count, &outputs));
    BV_TRY(bv_scratch_take(context, network->graph.outputs.count, sizeof **results, results));
    for (int64_t i = 0; i < network->graph.outputs.count; i++) {
        bv_view output, *copy = &(*results)[i];
        BV_TRY(bv_view_of(context, &outputs[i].tensor, "an output", BV_ANY, &output));
        *copy = output;
        BV_TRY(bv_scratch_take(context, data_bytes(copy), 1, &copy->data));
        bv_copy(context, &output, copy);
    }
    return BEVEL_OK;
}

/* The first axis may be one of time, or of a graph's nodes. It is a batch's if two slices give the
 * same bits together as apart. */
static bevel_status try_splitting(bevel_context *context, const bevel_network *network,
                                  const batch *b, bool *splits) {
    bv_view *both, *first, *second;
    BV_CALL(context);
    BV_TRY(run_slices(context, network, b, 0, 2, &both));
    BV_TRY(run_slices(context, network, b, 0, 1, &first));
    BV_TRY(run_slices(context, network, b, 1, 1, &second));
    *splits = true;
    for (int64_t i = 0; i < network->graph.outputs.count && *splits; i++) {
        const int64_t head = data_bytes(&first[i]), tail = data_bytes(&second[i]);
        *splits = head + tail == data_bytes(&both[i]) &&
                  memcmp(both[i].data, first[i].data, head) == 0 &&
                  memcmp(both[i].data + head, second[i].data, tail) == 0;
    }
    return BEVEL_OK;
}

static bevel_status add_sample(bevel_context *context, bevel_calibration *c, batch *b) {
    BV_TRY(read_batch(context, c->network, b));
    if (b->length > 0 && !b->is_stack && c->splitting == BV_SPLITTING_UNTRIED) {
        bool splits = false; /* as for a network that fails on so few rows */
        const bevel_status status = try_splitting(context, c->network, b, &splits);
        if (is_transient(status))
            return status;
        c->splitting = splits ? BV_SPLITS : BV_DOES_NOT_SPLIT;
    }
    context->message[0] = '\0';
    if (b->length == 0 || (!b->is_stack && c->splitting != BV_SPLITS))
        return add_piece(context, c, b->given, b->count);
    const int64_t step = b->is_stack ? 1
                                     : bv_clamp(PIECE_BYTES / bv_max(b->slice_bytes, 1), 1,
                                                bv_ceil_div(b->length, FEWEST_KEPT));
    for (int64_t first = 0; first < b->length; first += step) {
        const int64_t mark = bv_scratch_mark(context);
        bevel_named_tensor *inputs;
        BV_TRY(take_slices(context, b, first, bv_min(step, b->length - first), &inputs));
        BV_TRY(add_piece(context, c, inputs, b->count));
        bv_scratch_rewind(context, mark);
    }
    return BEVEL_OK;
}

/* ---- The calls ---- */

bevel_status bevel_calibration_create(bevel_context *context, const bevel_network *network,
                                      bevel_calibration **calibration) {
    if (calibration)
        *calibration = NULL;
    bevel_calibration *c;
    BV_CALL(context);
    BV_TRY(bv_require(context, network, "network"));
    BV_TRY(bv_require(context, calibration, "calibration"));
    BV_TRY(bv_check_convertible(context, network));
    BV_TRY(bv_allocate(context, sizeof *c, &c));
    *c = (bevel_calibration){.memory.allocator = context->allocator, .network = network};
    const bevel_status status = bv_begin_observations(context, network, &c->memory, &c->seen);
    if (status == BEVEL_OK)
        *calibration = c;
    else
        bevel_calibration_destroy(c);
    return status;
}

void bevel_calibration_destroy(bevel_calibration *c) {
    if (!c)
        return;
    for (int64_t i = 0; i < c->piece_count; i++)
        free_piece(c, c->pieces[i]);
    bv_end_observations(c->seen);
    bv_free_stack(&c->memory);
    c->memory.allocator.release(c->memory.allocator.user, c);
}

bevel_status bevel_calibration_add(bevel_context *context, bevel_calibration *calibration,
                                   const bevel_named_tensor *inputs, int64_t input_count) {
    BV_CALL(context);
    BV_TRY(bv_require(context, calibration, "calibration"));
    BV_TRY(bv_check_list(context, inputs, input_count, BV_MOST_EDGES, "inputs"));
    const bevel_status status = add_sample(context, calibration, &(batch){inputs, input_count});
    calibration->sample_count++;
    return status;
}

bevel_status bv_hold_out(bevel_context *context, bevel_calibration *c, int64_t *held_out) {
    const int64_t total = c->piece_count + c->dropped_count;
    const int64_t wanted = bv_min((total + 1) / HELD_OUT_SHARE, c->piece_count);
    if (c->piece_count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there are no samples, or only empty ones");
    *held_out = 0;
    while (*held_out < wanted && !c->pieces[*held_out]->is_observed)
        ++*held_out;
    for (int64_t i = *held_out; i < c->piece_count; i++)
        BV_TRY(observe(context, c, c->pieces[i]));
    return BEVEL_OK;
}
