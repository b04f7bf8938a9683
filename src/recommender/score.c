/* bevel_model_score. A request goes through the tables and the network a chunk of samples at a
 * time, so that activations stay in cache, and memory does not grow with the request. */
#include "network/run.h"
#include "recommender/gather.h"

enum {
    /* A worker's share of the widest value. With fewer rows, streaming the weights would show. */
    BYTES_PER_WORKER = 1 << 20,
    FEWEST_ROWS = 48,
    MOST_ROWS = 192,
    MOST_TOKENS = 768, /* more, since each chunk of sequences needs a plan of its own */
    ROW_STEP = 12,     /* which fills every microkernel's register tile */
    MOST_VALUE_BYTES = 32 << 20,
};

typedef struct scorer {
    bevel_context *context;
    const bevel_model *model;
    const float *dense;
    bv_chunk_gather *gathers; /* these two have one for each input of the network */
    bv_view *inputs;
    float *scores;
} scorer;

/* In the average bag of the longest unpooled feature, or 0 without any. */
static int64_t tokens_per_sample(const bv_matched_request *r) {
    const bv_wiring *w = &r->model->wiring;
    int64_t tokens = 0;
    for (const bv_model_input *input = w->inputs; input < w->inputs + w->input_count; input++)
        if (input->source == BV_FROM_ROWS) {
            const int64_t key = r->given_key[input->readers->key];
            tokens = bv_max(tokens, 1 + bv_ids_of(r->batch, key) / (1 + bv_bags_of(r->batch, key)));
        }
    return tokens;
}

static int64_t chunk_samples(const bevel_context *context, const bv_matched_request *r) {
    const int64_t row_bytes = r->model->wiring.widest * (int64_t)sizeof(float);
    const int64_t tokens = tokens_per_sample(r);
    const int64_t each =
        bv_clamp(BYTES_PER_WORKER / row_bytes, FEWEST_ROWS, tokens > 0 ? MOST_TOKENS : MOST_ROWS);
    const int64_t rows =
        bv_min(each / ROW_STEP * ROW_STEP * context->threads, MOST_VALUE_BYTES / row_bytes);
    return bv_max(rows / bv_max(tokens, 1), 1);
}

static bevel_status gather_inputs(const scorer *s, int64_t first, int64_t samples) {
    const bv_wiring *w = &s->model->wiring;
    for (int64_t i = 0; i < w->input_count; i++) {
        if (w->inputs[i].source != BV_FROM_DENSE) {
            BV_TRY(bv_gather_input(s->context, &s->gathers[i], first, samples, &s->inputs[i]));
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

static bevel_status score_chunks(scorer *s, bv_matched_request *request, int64_t samples) {
    bevel_context *context = s->context;
    const bv_wiring *w = &s->model->wiring;
    const int64_t chunk = bv_min(samples, chunk_samples(context, request));
    BV_TRY(bv_scratch_take(context, w->input_count, sizeof *s->gathers, &s->gathers));
    BV_TRY(bv_scratch_take(context, w->input_count, sizeof *s->inputs, &s->inputs));
    for (int64_t i = 0; i < w->input_count; i++)
        if (w->inputs[i].source != BV_FROM_DENSE)
            BV_TRY(bv_begin_gather(context, request, &w->inputs[i], chunk, &s->gathers[i]));
    const int64_t mark = bv_scratch_mark(context);
    for (int64_t first = 0; first < samples; first += chunk) {
        const int64_t count = bv_min(chunk, samples - first);
        const bevel_named_tensor *outputs;
        BV_TRY(gather_inputs(s, first, count));
        BV_TRY(bv_run_inner_network(context, s->model->network, s->inputs, &outputs));
        BV_TRY(keep_scores(s, outputs, first, count));
        bv_scratch_rewind(context, mark);
    }
    return BEVEL_OK;
}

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
    scorer s = {context, model};
    BV_CALL(context);
    BV_TRY(bv_read_request(context, request, &checked));
    BV_TRY(bv_require(context, model, "model"));
    BV_TRY(check_operands(context, &model->wiring, &checked, out, &out_view));
    BV_PIN_SNAPSHOT(snapshot, model->store);
    BV_TRY(bv_match_request(context, model, snapshot, &checked, &matched));
    if (model->wiring.dense_width > 0)
        BV_TRY(bv_read(context, &checked.dense, BV_F32, &s.dense));
    BV_TRY(bv_scratch_take(context, out_view.count, sizeof *s.scores, &s.scores));
    BV_TRY(score_chunks(&s, &matched, checked.samples));
    const bv_view finished = bv_dense_view(&out_view, BV_F32, s.scores);
    bv_copy(context, &finished, &out_view);
    if (bad_ids)
        *bad_ids = matched.bad_ids;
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

bevel_status bevel_model_score(bevel_context *context, const bevel_model *model,
                               const bevel_request *request, const bevel_tensor *out,
                               int64_t *bad_ids) {
    BV_TRY(score(context, model, request, out, bad_ids));
    if (!context->call)
        renew_scratch(context);
    return BEVEL_OK;
}
