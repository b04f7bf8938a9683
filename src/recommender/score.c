/* bevel_model_score. A request goes through the whole network a chunk of samples at a time, so that
 * activations stay in cache, and memory does not grow with the request. */
#include <math.h>

#include "dispatch/interaction_kernels.h"
#include "quantized/layers/linear.h"
#include "recommender/gather.h"
#include "recommender/kernels/interaction.h"

enum {
    /* A worker's share of one buffer. With fewer samples, streaming the weights would show. */
    BYTES_PER_WORKER = 1 << 20,
    FEWEST_SAMPLES = 48,
    MOST_SAMPLES = 192,
    SAMPLE_STEP = 12, /* which fills every microkernel's register tile */
    MOST_BUFFER_BYTES = 32 << 20,
    MOST_COMPACT_SAMPLES = 2,
    CROSS_GRAIN = 16 << 10, /* values */
    DOT_GRAIN = 128 << 10,  /* multiply-adds */
};

typedef struct scorer {
    bevel_context *context;
    const bevel_model *model;
    const bv_interaction_kernels *kernels;
    int64_t samples; /* of the chunk */
    bv_qlinear_plan *layers;
    bv_slot layer_scratch;
    void *scratch;
    float *x, *mixed, *hidden[2];
    float *panels; /* one for each thread */
} scorer;

/* For chunks of `samples`. The layers run in turn, so they share their scratch. */
static bevel_status plan_layers(scorer *s, int64_t samples) {
    const int64_t *first = s->model->network.first_layer, count = first[BV_STAGES];
    s->samples = samples;
    s->layer_scratch.bytes = 0;
    for (int64_t i = 0; i < count; i++) {
        const bv_packed_layer *layer = &s->model->layers[i];
        const bool relu = i < first[BV_STAGE_CROSS] || (i >= first[BV_STAGE_TOP] && i < count - 1);
        const bv_qgemm_options options = {
            .x.type = BV_F32, .out.type = BV_F32, .low = relu ? 0 : -INFINITY, .high = INFINITY};
        const bool is_compact = layer->compact && samples <= MOST_COMPACT_SAMPLES;
        bv_plan_qlinear(s->context, is_compact ? layer->compact : layer->linear, samples, &options,
                        &s->layers[i]);
        s->layer_scratch.bytes = bv_max(s->layer_scratch.bytes, s->layers[i].scratch);
    }
    return bv_scratch_take(s->context, s->layer_scratch.bytes + BV_RED_ZONE, 1, &s->scratch);
}

static void run_layer(const scorer *s, int64_t index, const float *from, float *to) {
    bv_run_qlinear(s->context, &s->layers[index], from, NULL, to,
                   bv_slot_at(s->scratch, s->layer_scratch));
}

static void run_mlp(const scorer *s, bv_model_stage stage, const float *from, float *out) {
    const int64_t *first_layer = s->model->network.first_layer, last = first_layer[stage + 1] - 1;
    for (int64_t i = first_layer[stage]; i < last; from = s->hidden[i++ % 2])
        run_layer(s, i, from, s->hidden[i % 2]);
    run_layer(s, last, from, out);
}

/* ---- The interactions, from x to `mixed` ---- */

static void dot_sample(void *argument, int64_t sample, int worker) {
    const scorer *s = argument;
    const int64_t rows = 1 + s->model->info.key_count, dim = s->model->network.dim;
    const float *x = s->x + sample * rows * dim;
    float *out = s->mixed + sample * (dim + bv_pairs_before(rows, rows));
    memcpy(out, x, dim * sizeof *x);
    s->kernels->dot_pairs(x, rows, dim, s->panels + worker * dim * BV_DOT_PANEL, out + dim);
}

static const float *run_dot(scorer *s) {
    const int64_t rows = 1 + s->model->info.key_count;
    const int64_t work = s->samples * s->model->network.dim * rows * bv_max(rows / 2, BV_DOT_PANEL);
    bv_parallel(s->context, bv_workers(s->context, work, DOT_GRAIN), s->samples, dot_sample, s);
    return s->mixed;
}

typedef struct cross_job {
    const scorer *s;
    const float *gate, *y;
} cross_job;

static void cross_range(int64_t begin, int64_t end, void *argument) {
    const cross_job *job = argument;
    const scorer *s = job->s;
    s->kernels->cross(s->x + begin, job->gate + begin, job->y + begin, end - begin,
                      s->mixed + begin);
}

/* The result is in `mixed`, or is x itself if there are no cross layers. */
static const float *run_cross(const scorer *s) {
    const int64_t *first_layer = s->model->network.first_layer;
    const float *y = s->x;
    for (int64_t i = first_layer[BV_STAGE_CROSS]; i < first_layer[BV_STAGE_TOP];
         i += 2, y = s->mixed) {
        run_layer(s, i, y, s->hidden[0]);
        run_layer(s, i + 1, s->hidden[0], s->hidden[1]);
        bv_parallel_ranges(s->context, s->samples * s->layers[i].layer.linear->in_features,
                           CROSS_GRAIN, cross_range, &(cross_job){s, s->hidden[1], y});
    }
    return y;
}

/* ---- The request ---- */

static bevel_status score_chunk(scorer *s, bv_chunk_gather *gather, int64_t first,
                                const float *dense, float *scores) {
    const bv_model_network *network = &s->model->network;
    run_mlp(s, BV_STAGE_BOTTOM, dense + first * network->dense_width, s->mixed);
    BV_TRY(bv_gather_x(s->context, gather, first, s->samples, s->x));
    const float *y = network->interaction == BEVEL_INTERACTION_DOT ? run_dot(s) : run_cross(s);
    run_mlp(s, BV_STAGE_TOP, y, scores + first * network->outputs);
    return BEVEL_OK;
}

static int64_t chunk_samples(const bevel_context *context, const bv_model_network *network) {
    const int64_t sample_bytes = network->widest * (int64_t)sizeof(float);
    const int64_t each = bv_clamp(BYTES_PER_WORKER / sample_bytes, FEWEST_SAMPLES, MOST_SAMPLES);
    return bv_min(each / SAMPLE_STEP * SAMPLE_STEP * context->threads,
                  MOST_BUFFER_BYTES / sample_bytes);
}

static bevel_status take_buffers(scorer *s, int64_t samples) {
    const bv_model_network *network = &s->model->network;
    BV_TRY(
        bv_scratch_take(s->context, bv_model_layer_count(network), sizeof *s->layers, &s->layers));
    float **buffers[] = {&s->x, &s->mixed, &s->hidden[0], &s->hidden[1]};
    for (int i = 0; i < BV_COUNT(buffers); i++)
        BV_TRY(bv_scratch_take(s->context, samples * network->widest, sizeof(float), buffers[i]));
    if (network->interaction != BEVEL_INTERACTION_DOT)
        return BEVEL_OK;
    return bv_scratch_take(s->context, bv_min(s->context->threads, samples) * network->dim,
                           BV_DOT_PANEL * sizeof(float), &s->panels);
}

static bevel_status check_operands(bevel_context *context, const bv_model_network *network,
                                   const bv_model_request *r, const bevel_tensor *out,
                                   bv_view *view) {
    BV_TRY(bv_expect_shape(context, &r->dense, 2, (int64_t[]){r->samples, network->dense_width},
                           "[samples, the model's dense features]"));
    BV_TRY(bv_view_of(context, out, "out", BV_FLOATS, view));
    const bool is_flat = view->ndim == 1 && network->outputs == 1;
    BV_TRY(bv_expect_shape(context, view, is_flat ? 1 : 2,
                           (int64_t[]){r->samples, network->outputs},
                           is_flat ? "[samples]" : "[samples, outputs]"));
    return bv_check_writable(context, view);
}

static bevel_status score(bevel_context *context, const bevel_model *model,
                          const bevel_request *request, const bevel_tensor *out, int64_t *bad_ids) {
    bv_model_request checked, *r = &checked;
    bv_view out_view;
    BV_CALL(context);
    BV_TRY(bv_read_request(context, request, r));
    BV_TRY(bv_require(context, model, "model"));
    BV_TRY(check_operands(context, &model->network, r, out, &out_view));
    const int64_t chunk = bv_min(r->samples, chunk_samples(context, &model->network));
    scorer s = {
        .context = context, .model = model, .kernels = bv_interaction_kernels_for(context->tiers)};
    bv_chunk_gather gather;
    const float *dense;
    float *scores;
    BV_TRY(take_buffers(&s, chunk));
    BV_PIN_SNAPSHOT(snapshot, model->store);
    BV_TRY(bv_gather_begin(context, model, snapshot, r, chunk, s.mixed, &gather));
    BV_TRY(bv_read(context, &r->dense, BV_F32, &dense));
    BV_TRY(bv_scratch_take(context, out_view.count, sizeof *scores, &scores));
    const int64_t mark = bv_scratch_mark(context);
    for (int64_t first = 0; first < r->samples; first += chunk) {
        const int64_t samples = bv_min(chunk, r->samples - first);
        if (samples != s.samples) { /* the first chunk, and a shorter last one */
            bv_scratch_rewind(context, mark);
            BV_TRY(plan_layers(&s, samples));
        }
        BV_TRY(score_chunk(&s, &gather, first, dense, scores));
    }
    const bv_view finished = bv_dense_view(&out_view, BV_F32, scores);
    bv_copy(context, &finished, &out_view);
    if (bad_ids)
        *bad_ids = gather.bad_ids;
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
