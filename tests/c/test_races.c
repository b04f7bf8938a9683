/* Another thread writes an index-like input during a call. The call may fail or be wrong, but it
 * must end, and stay within its buffers. Each of those ends at a guard page. */
#include "support.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>

#include "core/base.h"

enum { KEYS = 2, SAMPLES = 300, SEGMENTS = KEYS * SAMPLES, LONG_SEGMENT = 9000 };
enum { TOTAL = 2 * (SEGMENTS - 1) + LONG_SEGMENT, ROWS = 50, DIM = 4, SHARDS = 3 };
enum { TRIALS = 60, LONGEST_DELAY = 2000 /* microseconds */, MOST_MAPPINGS = 64 };

static bevel_context *context;
static bevel_dtype index_type;

/* ---- Memory ---- */

static struct mapping {
    char *start;
    size_t bytes;
    bevel_tensor tensor;
    int64_t shape[BEVEL_MAX_DIMS];
} mappings[MOST_MAPPINGS];
static int mapping_count;

#define ZEROS(dtype, ...) zeros(TENSOR(NULL, dtype, __VA_ARGS__))

static int64_t count_of(const bevel_tensor *tensor) {
    int64_t count = 1;
    for (int d = 0; d < tensor->ndim; d++)
        count *= tensor->shape[d];
    return count;
}

static const bevel_tensor *zeros(const bevel_tensor *like) {
    assert_true(mapping_count < MOST_MAPPINGS);
    const int64_t page = sysconf(_SC_PAGESIZE), bytes = count_of(like) * like->dtype.bits / 8,
                  room = bv_round_up(bytes, page);
    struct mapping *m = &mappings[mapping_count++];
    m->bytes = room + 2 * page;
    m->start = mmap(NULL, m->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(m->start + page, room, PROT_READ | PROT_WRITE), 0);
    memcpy(m->shape, like->shape, like->ndim * sizeof *m->shape);
    m->tensor = bevel_dense(m->start + page + room - bytes, like->dtype, like->ndim, m->shape);
    return &m->tensor;
}

/* Any four or eight bytes, so floats get wild values too. */
static int64_t exchange(const bevel_tensor *list, int64_t i, int64_t value) {
    return list->dtype.bits == 64
               ? __atomic_exchange_n((int64_t *)list->data + i, value, __ATOMIC_RELAXED)
               : __atomic_exchange_n((int32_t *)list->data + i, (int32_t)value, __ATOMIC_RELAXED);
}

static const bevel_tensor *filled(const bevel_tensor *list, const int64_t *values) {
    for (int64_t i = 0; i < count_of(list); i++)
        exchange(list, i, values[i]); // NOLINT(clang-analyzer-core.CallAndMessage): it has as many
    return list;
}

/* 0, 1, ... up to `period`, over and over. */
static const bevel_tensor *counting(const bevel_tensor *list, int64_t period) {
    for (int64_t i = 0; i < count_of(list); i++)
        exchange(list, i, i % period);
    return list;
}

/* ---- The race ---- */

/* A timer's signal plays the other thread. It lands in mid-call even on one busy core. */
static struct {
    const bevel_tensor *target;
    int64_t at, value;
    volatile sig_atomic_t done;
} next_write;

static void write_now(int signal) {
    next_write.value = exchange(next_write.target, next_write.at, next_write.value);
    next_write.done = true;
}

static int64_t next_random(void) {
    static uint64_t state = 1;
    return (int64_t)((state = state * 6364136223846793005 + 1442695040888963407) >> 33);
}

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* In each trial one entry turns wild at a random point of a call, or turns sound again. */
static void race(bevel_status (*call)(void), const bevel_tensor *target) {
    static const int64_t wild[] = {-1,      TOTAL + 1,  INT64_MAX, -(1 << 30),
                                   1 << 30, 0x7fc00000, 0,         INT64_MIN + (1 << 29)};
    assert_ok(call());
    const int64_t start = microseconds(), count = count_of(target);
    assert_ok(call());
    const int64_t span = bv_min(microseconds() - start + 10, LONGEST_DELAY);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = write_now}, NULL);
    for (int trial = 0; trial < TRIALS; trial++) {
        const bool heals = trial % 4 == 0;
        next_write.target = target;
        next_write.at = trial % 5 ? next_random() % count : count - 1;
        next_write.value = wild[next_random() % BV_COUNT(wild)];
        if (heals)
            write_now(0);
        next_write.done = false;
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 10 + next_random() % span},
                  NULL);
        while (!next_write.done)
            assert_true(call() == BEVEL_OK || *bevel_context_message(context));
        if (!heals)
            write_now(0);
    }
    assert_ok(call());
}

/* ---- A batch that every test starts from ---- */

static const bevel_tensor *lengths, *offsets, *strides, *ids, *values, *out, *others[6];

static int open_batch(void **state) {
    index_type = *(const int *)*state == 64 ? BEVEL_INT64 : BEVEL_INT32;
    context = new_context(NULL, 2);
    lengths = ZEROS(index_type, SEGMENTS);
    offsets = ZEROS(index_type, SEGMENTS + 1);
    for (int i = 0; i < SEGMENTS; i++)
        exchange(lengths, i, i == 7 ? LONG_SEGMENT : 2);
    assert_ok(bevel_lengths_to_offsets(context, lengths, offsets));
    strides = filled(ZEROS(index_type, KEYS), (int64_t[]){SAMPLES, SAMPLES});
    ids = counting(ZEROS(index_type, TOTAL), ROWS);
    values = ZEROS(BEVEL_FLOAT32, TOTAL);
    return 0;
}

static int close_batch(void **state) {
    while (mapping_count > 0) {
        mapping_count--;
        munmap(mappings[mapping_count].start, mappings[mapping_count].bytes);
    }
    bevel_context_destroy(context);
    return 0;
}

/* ---- Jagged operators ---- */

static bevel_status sum(void) { return bevel_segment_sum(context, values, offsets, out); }
static bevel_status maximum(void) {
    return bevel_segment_reduce(context, BEVEL_REDUCE_MAX, ids, offsets, NULL, out);
}
static bevel_status softmax(void) { return bevel_segment_softmax(context, values, offsets, out); }
static bevel_status positions(void) { return bevel_segment_positions(context, offsets, out); }

static void reductions(void **state) {
    out = ZEROS(BEVEL_FLOAT32, SEGMENTS);
    race(sum, offsets);
    out = ZEROS(index_type, SEGMENTS);
    race(maximum, offsets);
    out = ZEROS(BEVEL_FLOAT32, TOTAL);
    race(softmax, offsets);
}

static bevel_status to_offsets(void) { return bevel_lengths_to_offsets(context, lengths, out); }
static bevel_status to_lengths(void) { return bevel_offsets_to_lengths(context, offsets, out); }
static bevel_status length_per_key(void) {
    return bevel_length_per_key(context, lengths, strides, out, others[0]);
}

static void lengths_and_offsets(void **state) {
    out = ZEROS(index_type, SEGMENTS + 1);
    race(to_offsets, lengths);
    out = ZEROS(index_type, SEGMENTS);
    race(to_lengths, offsets);
    out = ZEROS(index_type, TOTAL);
    race(positions, offsets);
    out = ZEROS(BEVEL_INT64, KEYS);
    others[0] = ZEROS(BEVEL_INT64, KEYS + 1);
    race(length_per_key, lengths);
    race(length_per_key, strides);
}

static bevel_status pad(void) { return bevel_to_padded_dense(context, values, offsets, NULL, out); }
static bevel_status unpad(void) { return bevel_from_padded_dense(context, out, offsets, values); }

static void padding(void **state) {
    out = ZEROS(BEVEL_FLOAT32, SEGMENTS, 3);
    race(pad, offsets);
    race(unpad, offsets);
}

static bevel_selection selection;

static bevel_status select_all(void) {
    const bevel_jagged input = {values, lengths, NULL};
    bevel_shape shape;
    int64_t total = 0;
    if (bevel_jagged_select_output_shape(context, &input, &selection, &shape, &total) == BEVEL_OK)
        assert_true(total >= 0 && shape.sizes[0] >= 0);
    return bevel_jagged_select(context, &input, &selection, &(bevel_jagged){out, others[0], NULL});
}

static void selections(void **state) {
    out = ZEROS(BEVEL_FLOAT32, TOTAL);
    others[0] = ZEROS(index_type, SEGMENTS);
    selection = bevel_selection_of(counting(ZEROS(index_type, SEGMENTS), SEGMENTS));
    race(select_all, lengths);
    race(select_all, selection.indices);
    selection.indices = counting(ZEROS(index_type, KEYS), KEYS);
    selection.stride_per_key = strides;
    race(select_all, lengths);
    race(select_all, selection.indices);
    race(select_all, strides);
}

static bevel_bucketize_options bucketing;

static bevel_status bucketize(void) {
    return bevel_block_bucketize(context, &(bevel_jagged){ids, lengths, NULL}, others[0],
                                 &bucketing, &(bevel_jagged){out, others[1], NULL});
}

static void bucketizing(void **state) {
    out = ZEROS(index_type, TOTAL);
    others[0] = filled(ZEROS(index_type, KEYS), (int64_t[]){10, 20});
    others[1] = ZEROS(index_type, SHARDS, SEGMENTS);
    bucketing = bevel_bucketize_defaults();
    bucketing.stride_per_key = strides;
    bucketing.block_counts = filled(ZEROS(index_type, KEYS), (int64_t[]){SHARDS, 2 * SHARDS});
    bucketing.positions = ZEROS(index_type, TOTAL);
    bucketing.inverse = ZEROS(index_type, TOTAL);
    const bevel_tensor *targets[] = {lengths,   ids,       strides,
                                     others[0], others[1], bucketing.block_counts};
    for (int i = 0; i < BV_COUNT(targets); i++)
        race(bucketize, targets[i]);
    const bevel_tensor *boundaries = filled(ZEROS(index_type, 4), (int64_t[]){0, 5, 9, 40});
    bucketing.boundaries = (bevel_tensor[]){*boundaries, *boundaries};
    race(bucketize, boundaries);
}

static bevel_status check_bounds(void) {
    return bevel_check_bounds(context, ids, offsets, others[0], NULL);
}
static bevel_status repair_bounds(void) {
    int64_t repairs;
    return bevel_check_bounds(context, ids, offsets, others[0], &repairs);
}
static bevel_status regroup(void) { return bevel_regroup(context, others[0], 1, others[1], out); }

static void bounds_and_regrouping(void **state) {
    others[0] = filled(ZEROS(index_type, KEYS), (int64_t[]){ROWS, ROWS});
    race(check_bounds, offsets);
    race(check_bounds, ids);
    race(check_bounds, others[0]);
    race(repair_bounds, offsets);
    others[0] = ZEROS(BEVEL_FLOAT32, SAMPLES, 9);
    others[1] = filled(ZEROS(index_type, 2, 3), (int64_t[]){0, 4, 5, 0, 0, 4});
    out = ZEROS(BEVEL_FLOAT32, SAMPLES, 9);
    race(regroup, others[1]);
}

/* ---- Embeddings and models ---- */

static bevel_table table;
static bevel_feature features[KEYS];
static bevel_batch batch;
static bevel_model *model;

static bevel_status look_up(void) {
    const bevel_collection collection = bevel_collection_of(&table, 1, features, KEYS);
    return bevel_embedding_lookup(context, &collection, &batch, out, NULL);
}

static bevel_status step(void) {
    const bevel_collection collection = bevel_collection_of(&table, 1, features, KEYS);
    const bevel_optimizer optimizer = bevel_optimizer_of(BEVEL_SGD, 1);
    return bevel_embedding_step(context, &collection, &batch, out, &optimizer, NULL);
}

static bevel_status backward(void) {
    const bevel_collection collection = bevel_collection_of(&table, 1, features, KEYS);
    return bevel_embedding_backward(context, &collection, &batch, out,
                                    &(bevel_row_gradients){others[0], others[1], 0}, NULL);
}

static void race_each_part(bevel_status (*call)(void), bool pooled) {
    const bevel_tensor starts = bevel_dense(offsets->data, index_type, 1, lengths->shape);
    batch = bevel_batch_of(KEYS, ids, lengths);
    race(call, ids);
    race(call, lengths);
    batch.lengths = NULL;
    batch.starts = &starts;
    race(call, &starts);
    batch.starts = NULL;
    batch.offsets = offsets;
    race(call, offsets);
    batch.stride_per_key = strides;
    race(call, strides);
    if (pooled)
        race(call, batch.inverse_indices = counting(ZEROS(index_type, KEYS, SAMPLES), SAMPLES));
}

static void race_features(bevel_status (*call)(void), bevel_pooling first, bevel_pooling second) {
    const bool pooled = first != BEVEL_POOL_NONE;
    table = bevel_float_table(*ZEROS(BEVEL_FLOAT32, ROWS, DIM));
    out = pooled ? ZEROS(BEVEL_FLOAT32, SAMPLES, KEYS * DIM) : ZEROS(BEVEL_FLOAT32, TOTAL, DIM);
    features[0] = bevel_feature_of(0, 0, first);
    features[1] = bevel_feature_of(0, 1, second);
    features[1].remap = counting(ZEROS(index_type, ROWS), ROWS);
    race_each_part(call, pooled);
    race(call, features[1].remap);
}

static void lookups(void **state) {
    race_features(look_up, BEVEL_POOL_SUM, BEVEL_POOL_MEAN);
    race_features(look_up, BEVEL_POOL_NONE, BEVEL_POOL_NONE);
}

static void training(void **state) {
    race_features(step, BEVEL_POOL_MEAN, BEVEL_POOL_MAX);
    others[0] = ZEROS(BEVEL_INT64, ROWS);
    others[1] = ZEROS(BEVEL_FLOAT32, ROWS, DIM);
    race_features(backward, BEVEL_POOL_SUM, BEVEL_POOL_SUM);
}

static bevel_status set_rows(void) { return bevel_table_write(context, &table, ids, out); }

static void setting_rows(void **state) {
    table = bevel_float_table(*ZEROS(BEVEL_FLOAT32, ROWS, DIM));
    out = ZEROS(BEVEL_FLOAT32, TOTAL, DIM);
    race(set_rows, ids);
}

static bevel_status score(void) {
    const bevel_request request = bevel_request_of(others[0], (const char *[]){"a", "b"}, &batch);
    return bevel_model_score(context, model, &request, out, NULL);
}

static void scoring(void **state) {
    table = bevel_float_table(*ZEROS(BEVEL_FLOAT32, ROWS, DIM));
    table.name = "t";
    const bevel_model_feature listed[] = {bevel_model_feature_of("a", "t", BEVEL_POOL_SUM),
                                          bevel_model_feature_of("b", "t", BEVEL_POOL_MEAN)};
    const bevel_model_layer layers[] = {
        bevel_model_layer_of(*ZEROS(BEVEL_FLOAT32, DIM, 1), NULL),
        bevel_model_layer_of(*ZEROS(BEVEL_FLOAT32, 1, DIM + 3), NULL)};
    bevel_model_parts parts = bevel_model_parts_of(&table, 1, listed, KEYS);
    parts.bottom = layers;
    parts.top = layers + 1;
    parts.bottom_count = parts.top_count = 1;
    remove("model");
    assert_ok(bevel_model_save(context, "model", &parts));
    assert_ok(bevel_model_open(context, "model", NULL, &model));
    others[0] = ZEROS(BEVEL_FLOAT32, SAMPLES, 1);
    out = ZEROS(BEVEL_FLOAT32, SAMPLES);
    race_each_part(score, true);
    bevel_model_close(model);
}

/* ---- Deformable operators ---- */

static bevel_status attend(void) {
    return bevel_deform_attention(context, values, others[0], others[1], others[2], out);
}

static bevel_status convolve(void) {
    return bevel_deform_conv2d(context, values, others[0], NULL, others[1], NULL, NULL, out);
}

static void sampling(void **state) {
    values = ZEROS(BEVEL_FLOAT32, 1, 4 * 6 + 2 * 3, 1, DIM);
    others[0] = filled(ZEROS(index_type, 2, 2), (int64_t[]){4, 6, 2, 3});
    others[1] = ZEROS(BEVEL_FLOAT32, 1, 9, 1, 2, 1, 2);
    others[2] = ZEROS(BEVEL_FLOAT32, 1, 9, 1, 2, 1);
    out = ZEROS(BEVEL_FLOAT32, 1, 9, DIM);
    race(attend, others[0]);
    race(attend, others[1]);
    values = ZEROS(BEVEL_FLOAT32, 1, DIM, 5, 5);
    others[0] = ZEROS(BEVEL_FLOAT32, 1, 2, 5, 5);
    others[1] = ZEROS(BEVEL_FLOAT32, DIM, DIM, 1, 1);
    out = ZEROS(BEVEL_FLOAT32, 1, DIM, 5, 5);
    race(convolve, others[0]);
}

/* ---- Quantized operators that read their input more than once ---- */

static bevel_status top_k(void) {
    const bevel_tensor *x = TENSOR(values->data, BEVEL_UINT8, count_of(values) * 4);
    return bevel_quantized_top_k(context, x, count_of(out), 0, true, out, others[0]);
}

static bevel_status choose(void) {
    return bevel_choose_quantization(context, values, NULL, out, others[0]);
}

static void passes_over_values(void **state) {
    static const int64_t ks[] = {1, 3, TOTAL};
    for (int i = 0; i < BV_COUNT(ks); i++) {
        out = ZEROS(BEVEL_UINT8, ks[i]);
        others[0] = ZEROS(BEVEL_INT64, ks[i]);
        race(top_k, values);
    }
    out = ZEROS(BEVEL_FLOAT32, 1);
    others[0] = ZEROS(BEVEL_INT32, 1);
    for (int i = 0; i < 10; i++) /* few trials take a NaN away at the right moment */
        race(choose, values);
}

#define WITH_BITS(test, bits)                                                                      \
    {                                                                                              \
#test " of int" #bits, test, open_batch, close_batch, &(int) { bits }                      \
    }
#define BOTH_WIDTHS(test) WITH_BITS(test, 32), WITH_BITS(test, 64)

int main(void) {
    const struct CMUnitTest tests[] = {
        BOTH_WIDTHS(reductions),   BOTH_WIDTHS(lengths_and_offsets),
        BOTH_WIDTHS(padding),      BOTH_WIDTHS(selections),
        BOTH_WIDTHS(bucketizing),  BOTH_WIDTHS(bounds_and_regrouping),
        BOTH_WIDTHS(lookups),      BOTH_WIDTHS(training),
        BOTH_WIDTHS(setting_rows), BOTH_WIDTHS(scoring),
        BOTH_WIDTHS(sampling),     WITH_BITS(passes_over_values, 32),
    };
    return RUN_TESTS(tests, NULL, NULL);
}
