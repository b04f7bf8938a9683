/* FBGEMM's fused training lookups, on its own weights and state. Its autograd function stays: that
 * clips the gradient, and pads a variable batch to an even one, before it calls these. */
#include "fbgemm_tables.h"

#include <math.h>

/* Where an operator has each of its arguments, counted from 1, or 0 if it lacks one. */
typedef struct positions {
    int gradient, weights, starts;
    int columns, width; /* D_offsets, or the one D of an unpooled lookup */
    int ids, offsets, pooling, id_weights;
} positions;

static const positions pooled_lookup = {0, 1, 2, 3, 0, 6, 7, 8, 9},
                       unpooled_lookup = {0, 1, 2, 0, 3, 5, 6, 0, 0},
                       weights_gradient = {1, 2, 3, 4, 0, 5, 6, 0, 0},
                       pooled_step = {1, 2, 4, 5, 0, 9, 10, 11, 12},
                       unpooled_step = {1, 2, 4, 0, 5, 8, 9, 0, 0};

static slot argument(const slot *args, int position) { return position ? args[position - 1] : 0; }

typedef struct table_place {
    int64_t shape[2];
    int64_t first_feature, features;
} table_place;

typedef struct training_job {
    bevel_collection collection;
    bevel_batch batch;
    table_place *places;
    bevel_dtype row_type;
    int64_t shape[2]; /* of the lookup's result */
} training_job;

static int64_t width_of(request *r, const bevel_tensor *columns, int64_t feature) {
    return request_element(r, columns, feature + 1) - request_element(r, columns, feature);
}

/* Neighbours that start at one place share a table, which reaches the start of the next. */
static void read_tables(request *r, const slot *args, const positions *at, char *memory,
                        training_job *job) {
    const bevel_pooling pooling =
        at->width ? BEVEL_POOL_NONE : fbgemm_pooling(r, argument(args, at->pooling));
    const bevel_tensor *weights = request_tensor(r, argument(args, at->weights), 1),
                       *starts = request_tensor(r, argument(args, at->starts), 1),
                       *columns =
                           at->width ? NULL : request_tensor(r, argument(args, at->columns), 1);
    const int64_t count = starts->shape[0], size = weights->shape[0];
    job->row_type = weights->dtype;
    request_covers(r, count > 0 && weights->strides[0] == 1 &&
                          (has_dtype(weights, BEVEL_FLOAT32) || has_dtype(weights, BEVEL_FLOAT16)));
    request_covers(r, !columns || (pooling != BEVEL_POOL_NONE && columns->shape[0] == count + 1 &&
                                   request_element(r, columns, 0) == 0));
    table_place *places = job->places = request_allocate(r, count, sizeof *places);
    bevel_table *tables = request_allocate(r, count, sizeof *tables);
    bevel_feature *features = request_allocate(r, count, sizeof *features);
    const int64_t *sorted = fbgemm_sorted_starts(r, starts);
    int64_t last = -1;
    for (int64_t i = 0, previous = -1; i < count && sorted && r->outcome == SERVED; i++) {
        const int64_t start = request_element(r, starts, i),
                      dim = columns ? width_of(r, columns, i) : (int64_t)argument(args, at->width);
        const int64_t end = fbgemm_next_start(sorted, count, start, size);
        if (!request_covers(r, dim >= 1 && dim <= BEVEL_MAX_TABLE_DIM && start >= previous) ||
            !request_requires(r, start >= 0 && start <= end && end <= size,
                              "a table starts outside the weights"))
            break;
        if (start != previous) {
            places[++last] = (table_place){{(end - start) / dim, dim}, i, 0};
            const char *rows =
                (memory ? memory : weights->data) + start * (weights->dtype.bits / 8);
            tables[last] =
                bevel_float_table(bevel_dense(rows, weights->dtype, 2, places[last].shape));
        }
        request_covers(r, places[last].shape[1] == dim); /* or else one of them has no rows */
        places[last].features++;
        features[i] = bevel_feature_of(last, i, pooling);
        job->shape[1] = columns ? job->shape[1] + dim : dim;
        previous = start;
    }
    job->collection = bevel_collection_of(tables, last + 1, features, count);
    job->collection.rounds_as_fbgemm = true;
}

/* `memory` stands in for that of the weights, unless it is NULL. */
static bool read_job(request *r, const slot *args, const positions *at, char *memory,
                     training_job *job) {
    *job = (training_job){0};
    read_tables(r, args, at, memory, job);
    const int64_t keys = job->collection.feature_count;
    bevel_batch *batch = &job->batch;
    *batch = bevel_batch_of(keys, request_tensor(r, argument(args, at->ids), 1), NULL);
    batch->offsets = request_tensor(r, argument(args, at->offsets), 1);
    const slot weights = request_defined(argument(args, at->id_weights));
    batch->weights = weights ? request_tensor(r, weights, 1) : NULL;
    if (r->outcome != SERVED)
        return false;
    const int64_t ids = batch->ids->shape[0], bags = batch->offsets->shape[0] - 1;
    job->shape[0] = at->width ? ids : bags / keys;
    /* FBGEMM divides a weighted mean in its forward pass, but not in its backward pass. */
    request_covers(r, !weights || (has_dtype(batch->weights, BEVEL_FLOAT32) &&
                                   batch->weights->shape[0] == ids &&
                                   job->collection.features[0].pooling == BEVEL_POOL_SUM));
    return request_covers(r, bags % keys == 0 && request_element(r, batch->offsets, 0) == 0 &&
                                 request_element(r, batch->offsets, bags) == ids);
}

static void guard_job(request *r, const slot *args, const positions *at) {
    fbgemm_guard_batch(r, argument(args, at->starts), argument(args, at->ids),
                       argument(args, at->offsets),
                       request_defined(argument(args, at->id_weights)));
}

/* ---- Lookups ---- */

static void look_up(request *r, const slot *args, const positions *at, slot output_type) {
    training_job job;
    request_covers(r, output_type != SPARSE_BF16);
    if (!read_job(r, args, at, NULL, &job))
        return;
    const bevel_tensor *out =
        request_output(r, 0, 2, job.shape, fbgemm_output_type(r, output_type));
    REQUEST_RUN(r, bevel_embedding_lookup(r->context, &job.collection, &job.batch, out, NULL));
}

static void pooled(request *r, const slot *args) { look_up(r, args, &pooled_lookup, args[9]); }
static void guard_pooled(request *r, const slot *args) { guard_job(r, args, &pooled_lookup); }
FBGEMM_OPERATOR_AS(split_embedding_codegen_forward_cpu, pooled, "TTTnTTTnTn", "T");

static void unpooled(request *r, const slot *args) { look_up(r, args, &unpooled_lookup, args[6]); }
static void guard_unpooled(request *r, const slot *args) { guard_job(r, args, &unpooled_lookup); }
FBGEMM_OPERATOR_AS(split_embedding_nobag_codegen_forward_cpu, unpooled, "TTnTTTn", "T");

/* ---- The gradient of the ids' weights ---- */

static void weigh(request *r, const slot *args) {
    training_job job;
    if (!read_job(r, args, &weights_gradient, NULL, &job))
        return;
    const int64_t tables = job.collection.table_count, keys = job.batch.keys;
    const bevel_tensor *gradient = request_tensor(r, args[0], 2),
                       *out = request_output(r, 0, 1, job.batch.ids->shape, BEVEL_FLOAT32);
    bevel_row_gradients *unwanted = request_allocate(r, tables, sizeof *unwanted);
    REQUEST_RUN(r, bevel_embedding_backward(r->context, &job.collection, &job.batch, gradient,
                                            memset(unwanted, 0, tables * sizeof *unwanted), out));
    const slot requires_grad = request_defined(args[6]);
    const bevel_tensor *learns = requires_grad ? request_tensor(r, requires_grad, 1) : NULL;
    for (int64_t key = 0; learns && key < keys && r->outcome == SERVED; key++) {
        const int64_t begin = request_element(r, job.batch.offsets, key * job.shape[0]),
                      end = request_element(r, job.batch.offsets, (key + 1) * job.shape[0]);
        if (!request_element(r, learns, key) &&
            request_covers(r, begin >= 0 && end <= out->shape[0]) && begin < end)
            memset((float *)out->data + begin, 0, (end - begin) * sizeof(float));
    }
}

static void guard_weigh(request *r, const slot *args) { guard_job(r, args, &weights_gradient); }
FBGEMM_OPERATOR_AS(split_embedding_codegen_grad_indice_weights_cpu, weigh, "TTTTTTT", "T");

/* ---- Steps ---- */

/* The arguments that follow stochastic_rounding, which FBGEMM ignores on a CPU, as it does
 * max_norm. SGD has only the learning rate. */
enum { STATE, STATE_STARTS = 2, LEARNING_RATE, EPSILON, WEIGHT_DECAY, DECAY_MODE };
enum { DECAY_L2 = 1, DECAY_DECOUPLED = 2 };

static float read_learning_rate(request *r, slot tensor) {
    const bevel_tensor *rate = request_outline(r, tensor);
    const bool is_plain = has_dtype(rate, BEVEL_FLOAT32) && count_of(rate) == 1 && rate->data;
    return request_covers(r, is_plain) ? *(const float *)rate->data : 0;
}

static const bevel_tensor *read_states(request *r, const training_job *job, const slot *args,
                                       bool rowwise) {
    const bevel_tensor *all = request_tensor(r, args[STATE], 1),
                       *starts = request_tensor(r, args[STATE_STARTS], 1);
    request_covers(r, has_dtype(all, BEVEL_FLOAT32) && all->strides[0] == 1);
    const float *memory = request_writable(r, args[STATE]);
    bevel_tensor *states = request_allocate(r, job->collection.table_count, sizeof *states);
    for (int64_t i = 0; i < job->collection.table_count && r->outcome == SERVED; i++) {
        const table_place *place = &job->places[i];
        const int64_t start = request_element(r, starts, place->first_feature),
                      count = place->shape[0] * (rowwise ? 1 : place->shape[1]);
        if (request_requires(r, start >= 0 && start <= all->shape[0] - count,
                             "a table's state lies outside momentum1_host"))
            states[i] = bevel_dense(memory + start, BEVEL_FLOAT32, rowwise ? 1 : 2, place->shape);
    }
    return states;
}

/* FBGEMM's own fast path, for pooled float32 tables of one feature, applies no weight decay. A run
 * must not train otherwise under enable(), so those tables go first and without it. The first step
 * checks the whole batch. */
static void step_with_decay(request *r, const training_job *job, const bevel_tensor *gradient,
                            bevel_optimizer optimizer) {
    const int64_t count = job->collection.table_count;
    const bool has_fast_path = job->row_type.bits == 32 && gradient->dtype.bits == 32 &&
                               job->collection.features[0].pooling != BEVEL_POOL_NONE;
    const float decay = optimizer.weight_decay;
    bool *frozen = request_allocate(r, count, sizeof *frozen);
    optimizer.frozen = frozen;
    for (int decays = 0; decays < 2 && r->outcome == SERVED; decays++) {
        bool has_work = false;
        for (int64_t i = 0; i < count; i++) {
            frozen[i] = (has_fast_path && job->places[i].features == 1) == decays;
            has_work |= !frozen[i];
        }
        optimizer.weight_decay = decays ? decay : 0;
        /* After any failure FBGEMM must not take over, or it might repeat the first step. */
        if (has_work && bevel_embedding_step(r->context, &job->collection, &job->batch, gradient,
                                             &optimizer, NULL) != BEVEL_OK)
            request_refuse(r, "%s", bevel_context_message(r->context));
    }
}

static void step(request *r, const slot *args, const positions *at, bevel_optimizer_kind kind) {
    training_job job;
    char *memory = request_writable(r, argument(args, at->weights));
    if (!read_job(r, args, at, memory, &job))
        return;
    const bevel_tensor *gradient = request_tensor(r, argument(args, at->gradient), 2);
    request_covers(r, has_dtype(gradient, BEVEL_FLOAT32) || has_dtype(gradient, BEVEL_FLOAT16));
    const slot *rest = args + (at->width ? at->offsets : at->id_weights) + 1;
    bevel_optimizer o = bevel_optimizer_of(
        kind, read_learning_rate(r, rest[kind == BEVEL_SGD ? 0 : LEARNING_RATE]));
    o.stochastic_rounding = false;
    if (kind != BEVEL_SGD) {
        o.states = read_states(r, &job, rest, kind == BEVEL_ROWWISE_ADAGRAD);
        o.epsilon = (float)slot_double(rest[EPSILON]);
    }
    if (kind == BEVEL_ROWWISE_ADAGRAD) {
        o.decoupled = rest[DECAY_MODE] == DECAY_DECOUPLED;
        request_covers(r, rest[DECAY_MODE] <= DECAY_DECOUPLED);
        if (o.decoupled || rest[DECAY_MODE] == DECAY_L2)
            o.weight_decay = (float)slot_double(rest[WEIGHT_DECAY]);
    }
    if (!request_covers(r, o.learning_rate >= 0 && o.weight_decay >= 0 && o.epsilon > 0 &&
                               isfinite(o.learning_rate + o.weight_decay)))
        return;
    if (o.weight_decay > 0)
        step_with_decay(r, &job, gradient, o);
    else
        REQUEST_RUN(
            r, bevel_embedding_step(r->context, &job.collection, &job.batch, gradient, &o, NULL));
}

#define STEP_OPERATOR(name, at, kind, arguments)                                                   \
    static void name(request *r, const slot *args) { step(r, args, &(at), kind); }                 \
    static void guard_##name(request *r, const slot *args) { guard_job(r, args, &(at)); }          \
    FBGEMM_OPERATOR(name, arguments, "")

STEP_OPERATOR(split_embedding_backward_codegen_sgd_cpu, pooled_step, BEVEL_SGD, "TTTTTnTnTTnTnTn");
STEP_OPERATOR(split_embedding_backward_codegen_adagrad_cpu, pooled_step, BEVEL_ADAGRAD,
              "TTTTTnTnTTnTnTTTTnn");
STEP_OPERATOR(split_embedding_backward_codegen_rowwise_adagrad_cpu, pooled_step,
              BEVEL_ROWWISE_ADAGRAD, "TTTTTnTnTTnTnTTTTnnnnn");
STEP_OPERATOR(split_embedding_nobag_backward_codegen_sgd_cpu, unpooled_step, BEVEL_SGD,
              "TTTTnTnTTnT");
STEP_OPERATOR(split_embedding_nobag_backward_codegen_adagrad_cpu, unpooled_step, BEVEL_ADAGRAD,
              "TTTTnTnTTnTTTTn");
STEP_OPERATOR(split_embedding_nobag_backward_codegen_rowwise_adagrad_cpu, unpooled_step,
              BEVEL_ROWWISE_ADAGRAD, "TTTTnTnTTnTTTTnnnn");
