/* bevel_model_score. A request goes through the tables and the network a chunk of samples at a
 * time, so that activations stay in cache, and memory does not grow with the request.
 *
 * Where it can, each worker scores whole chunks alone. Then no activation moves between cores, and
 * no node ends with a barrier. Otherwise the workers share out each node. */
#include "network/run.h"
#include "recommender/chunks.h"

enum { CHUNKS_PER_POLL = 16 }; /* of each worker, between polls of the caller's interrupt */

typedef struct scorer {
    _Alignas(BV_CACHE_LINE) bevel_context *context;
    const bevel_model *model;
    const bv_matched_request *request;
    const float *dense;
    float *scores;
    bv_chunks chunks;
    bv_chunk_gather *gathers; /* these two have one for each input of the network */
    bv_view *inputs;
    int64_t bad_ids;

    /* Only for a worker with a subcontext. It scores its own chunks, and then claims others. */
    bv_call *call;
    int64_t chunk, end_of_own;
    _Atomic int64_t *unclaimed;
    bevel_status status;
} scorer;

/* ---- Chunks ---- */

static bevel_status gather_inputs(scorer *s, int64_t first, int64_t samples) {
    const bv_wiring *w = &s->model->wiring;
    for (int64_t i = 0; i < w->input_count; i++) {
        if (w->inputs[i].source != BV_FROM_DENSE) {
            BV_TRY(bv_gather_input(s->context, &s->gathers[i], first, samples, &s->inputs[i],
                                   &s->bad_ids));
            continue;
        }
        BV_TRY(bv_view_of_input(s->context, &w->inputs[i], samples, 0, &s->inputs[i]));
        s->inputs[i].data = (char *)(s->dense + first * w->dense_width);
    }
    return BEVEL_OK;
}

/* The network's outputs lie side by side. */
static bevel_status keep_scores(const scorer *s, const bevel_named_tensor *outputs, int64_t first,
                                int64_t samples) {
    const bv_wiring *w = &s->model->wiring;
    const int64_t size = sizeof(float);
    float *to = s->scores + first * w->outputs;
    for (int64_t i = 0; i < s->model->info.result_count; to += w->output_widths[i++]) {
        const bevel_tensor *result = &outputs[i].tensor;
        const int64_t width = w->output_widths[i];
        if (result->ndim == 0 || result->shape[0] != samples ||
            bv_dense_bytes(result) != samples * width * size)
            return BV_FAIL(s->context, BEVEL_ERROR_VALUE,
                           "the network's output '%.100s' has shape %s, expected %" PRId64
                           " score(s) for each of %" PRId64 " samples",
                           outputs[i].name, bv_shape_text(result->ndim, result->shape).letters,
                           width, samples);
        bv_copy_matrix(s->context, samples, width, bv_row_major(result->data, BV_F32, width * size),
                       bv_row_major(to, BV_F32, w->outputs * size));
    }
    return BEVEL_OK;
}

static bevel_status begin_scoring(scorer *s) {
    bevel_context *context = s->context;
    const bv_wiring *w = &s->model->wiring;
    BV_TRY(bv_scratch_take(context, w->input_count, sizeof *s->inputs, &s->inputs));
    BV_TRY(bv_scratch_take(context, w->input_count, sizeof *s->gathers, &s->gathers));
    for (int64_t i = 0; i < w->input_count; i++)
        if (w->inputs[i].source != BV_FROM_DENSE)
            BV_TRY(bv_begin_gather(context, s->request, &w->inputs[i], s->chunks.size,
                                   &s->gathers[i]));
    return BEVEL_OK;
}

static bevel_status score_chunk(scorer *s, int64_t chunk) {
    const int64_t mark = bv_scratch_mark(s->context), first = bv_chunk_begin(&s->chunks, chunk);
    const int64_t samples = bv_chunk_begin(&s->chunks, chunk + 1) - first;
    const bevel_named_tensor *outputs;
    BV_TRY(gather_inputs(s, first, samples));
    BV_TRY(bv_run_inner_network(s->context, s->model->network, s->inputs, &outputs));
    BV_TRY(keep_scores(s, outputs, first, samples));
    bv_scratch_rewind(s->context, mark);
    return BEVEL_OK;
}

static bevel_status score_in_turn(scorer *s) {
    BV_TRY(begin_scoring(s));
    for (int64_t chunk = 0; chunk < s->chunks.count; chunk++)
        BV_TRY(score_chunk(s, chunk));
    return BEVEL_OK;
}

/* Scratch that outgrew its block has just been freed. Taking the larger one now makes the next
 * request warm. If this fails, that request tries again. */
static void renew_scratch(bevel_context *context) {
    void *unused;
    bv_scratch_take(context, 0, 1, &unused);
    bv_scratch_rewind(context, 0);
    context->message[0] = '\0';
}

/* ---- Workers that score alone ---- */

static bool has_finished(const scorer *s) { return s->chunk >= s->chunks.count; }

static bevel_status score_some_chunks(scorer *s) {
    if (!s->inputs) {
        bv_call_enter(s->context, s->call);
        BV_TRY(begin_scoring(s));
    }
    for (int i = 0; i < CHUNKS_PER_POLL && !has_finished(s); i++) {
        BV_TRY(score_chunk(s, s->chunk));
        s->chunk = s->chunk + 1 < s->end_of_own ? s->chunk + 1 : (*s->unclaimed)++;
    }
    if (has_finished(s)) {
        bv_call_leave(s->call);
        renew_scratch(s->context);
    }
    return BEVEL_OK;
}

static void run_scorer(void *scorers, int64_t task, int worker) {
    scorer *s = (scorer *)scorers + task;
    if (!has_finished(s) && s->status == BEVEL_OK)
        s->status = score_some_chunks(s);
}

/* A failure counts once all the chunks before it are scored, so that it is always the same one. */
static bevel_status run_scorers(bevel_context *context, scorer *scorers, int count) {
    for (;;) {
        bv_parallel(context, count, count, run_scorer, scorers);
        const scorer *earliest = scorers;
        for (const scorer *s = scorers; s < scorers + count; s++)
            earliest = s->chunk < earliest->chunk ? s : earliest;
        if (earliest->status != BEVEL_OK)
            return BV_FAIL(context, earliest->status, "%s", earliest->context->message);
        if (has_finished(earliest))
            return BEVEL_OK;
        BV_TRY(bv_poll_interrupt(context));
    }
}

/* The short chunk is the first worker's own, and each has a full one if any is left to claim. So a
 * subcontext has planned all that it can meet in a later request of these sizes. */
static bevel_status score_side_by_side(scorer *whole) {
    bevel_context *context = whole->context, *const * subcontexts;
    const int count = whole->chunks.workers, extra = whole->chunks.count > count;
    _Atomic int64_t unclaimed = count + extra;
    scorer *scorers;
    bv_call *calls;
    BV_TRY(bv_subcontexts_of(context, &subcontexts));
    BV_TRY(bv_scratch_take(context, count, sizeof *scorers, &scorers));
    BV_TRY(bv_scratch_take(context, count, sizeof *calls, &calls));
    for (int i = 0; i < count; i++) {
        scorer *s = &scorers[i];
        *s = *whole;
        s->context = subcontexts[i];
        s->call = &calls[i];
        s->chunk = i > 0 ? i + extra : 0;
        s->end_of_own = i + extra + 1;
        s->unclaimed = &unclaimed;
    }
    const bevel_status status = run_scorers(context, scorers, count);
    for (const scorer *s = scorers; s < scorers + count; s++) {
        whole->bad_ids += s->bad_ids;
        if (!has_finished(s))
            bv_call_leave(s->call);
    }
    return status;
}

/* ---- The call ---- */

/* Without dense features or inverse indices, `out` says how many samples there are. */
static bevel_status check_operands(bevel_context *context, const bv_wiring *w, bv_model_request *r,
                                   const bevel_tensor *out, bv_view *view) {
    if (w->dense_width > 0)
        BV_TRY(bv_require(context, r->dense_tensor, "dense"));
    if (r->dense_tensor)
        BV_TRY(bv_expect_shape(context, &r->dense, 2, (int64_t[]){r->samples, w->dense_width},
                               "[samples, the model's dense features]"));
    BV_TRY(bv_view_of(context, out, "out", BV_FLOATS, view));
    if (!r->dense_tensor && !r->batch.inverse.name && view->ndim > 0)
        r->samples = view->shape[0];
    const bool is_flat = view->ndim == 1 && w->outputs == 1;
    BV_TRY(bv_expect_shape(context, view, is_flat ? 1 : 2, (int64_t[]){r->samples, w->outputs},
                           is_flat ? "[samples]" : "[samples, outputs]"));
    return bv_check_writable(context, view);
}

static bevel_status score(bevel_context *context, const bevel_model *model,
                          const bevel_request *request, const bevel_tensor *out, int64_t *bad_ids) {
    bv_model_request checked;
    bv_matched_request matched;
    bv_view out_view;
    scorer s = {context, model, &matched};
    BV_CALL(context);
    BV_TRY(bv_read_request(context, request, &checked));
    BV_TRY(bv_require(context, model, "model"));
    BV_TRY(check_operands(context, &model->wiring, &checked, out, &out_view));
    BV_PIN_SNAPSHOT(snapshot, model->store);
    BV_TRY(bv_match_request(context, model, snapshot, &checked, &matched));
    if (model->wiring.dense_width > 0)
        BV_TRY(bv_read(context, &checked.dense, BV_F32, &s.dense));
    BV_TRY(bv_scratch_take(context, out_view.count, sizeof *s.scores, &s.scores));
    s.chunks = bv_cut_request(context, &matched, checked.samples);
    BV_TRY(s.chunks.workers > 1 ? score_side_by_side(&s) : score_in_turn(&s));
    const bv_view finished = bv_dense_view(&out_view, BV_F32, s.scores);
    bv_copy(context, &finished, &out_view);
    if (bad_ids)
        *bad_ids = s.bad_ids;
    return BEVEL_OK;
}

bevel_status bevel_model_score(bevel_context *context, const bevel_model *model,
                               const bevel_request *request, const bevel_tensor *out,
                               int64_t *bad_ids) {
    BV_TRY(score(context, model, request, out, bad_ids));
    if (!context->call)
        renew_scratch(context);
    return BEVEL_OK;
}
