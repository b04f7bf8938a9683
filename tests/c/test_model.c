/* What Python cannot see of a model: its threads, its allocations and its progress. */
#include "budget.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>

#include "../fuzz/read_model.h"
#include "core/context.h"
#include "dense/kernels/interaction.h"
#include "dispatch/interaction_kernels.h"

enum { DENSE = 3, DIM = 32, ROWS = 50, FEATURES = 3, WIDTH = (1 + FEATURES) * DIM, HIDDEN = 64 };
enum { SAMPLES = 400 /* more than a chunk on two threads */, BAG = 2 };

static const char path[] = "model.safetensors";
static const char *const keys[FEATURES] = {"a", "b", "c"};
static float values[HIDDEN * WIDTH];
static int64_t ids[FEATURES * SAMPLES * BAG];
static const int64_t raw_step = 1000003;

static uint32_t next_random(void) {
    static uint32_t state = 1;
    return (state = state * 1664525 + 1013904223) >> 8;
}

static bevel_status save_model(bevel_context *context, bevel_interaction interaction) {
    const bool crosses = interaction == BEVEL_INTERACTION_CROSS;
    int64_t raw_ids[ROWS];
    for (int i = 0; i < ROWS; i++)
        raw_ids[i] = i * raw_step;
    bevel_table table = bevel_float_table(*TENSOR(values, BEVEL_FLOAT32, ROWS, DIM));
    table.name = "t";
    const bevel_model_feature features[] = {bevel_model_feature_of("a", "t", BEVEL_POOL_SUM),
                                            bevel_model_feature_of("b", "t", BEVEL_POOL_MEAN),
                                            bevel_model_feature_of("c", "t", BEVEL_POOL_SUM)};
    const bevel_id_map map = bevel_id_map_of("t", *TENSOR(raw_ids, BEVEL_INT64, ROWS), NULL);
    const bevel_model_layer layers[] = {
        bevel_model_layer_of(*TENSOR(values, BEVEL_FLOAT32, DIM, DENSE),
                             TENSOR(values, BEVEL_FLOAT32, DIM)),
        bevel_model_layer_of(*TENSOR(values, BEVEL_FLOAT32, HIDDEN, WIDTH), NULL),
        bevel_model_layer_of(*TENSOR(values, BEVEL_FLOAT32, WIDTH, HIDDEN), NULL),
        bevel_model_layer_of(*TENSOR(values, BEVEL_FLOAT32, 1, crosses ? WIDTH : DIM + 6), NULL)};
    bevel_model_parts parts = bevel_model_parts_of(&table, 1, features, FEATURES);
    parts.maps = &map;
    parts.bottom = layers;
    parts.cross = layers + 1;
    parts.top = layers + 3;
    parts.map_count = parts.bottom_count = parts.top_count = 1;
    parts.cross_count = crosses ? 2 : 0;
    parts.interaction = interaction;
    return bevel_model_save(context, path, &parts);
}

static bevel_model *open_model(bevel_context *context, bevel_interaction interaction) {
    bevel_model *model;
    assert_ok(save_model(context, interaction));
    assert_ok(bevel_model_open(context, path, NULL, &model));
    return model;
}

// NOLINTNEXTLINE(readability-non-const-parameter): it is written through the tensor
static bevel_status score(bevel_context *context, const bevel_model *model, int64_t samples,
                          float *scores) {
    const bevel_batch batch =
        bevel_batch_of(FEATURES, TENSOR(ids, BEVEL_INT64, FEATURES * samples, BAG), NULL);
    const bevel_request request =
        bevel_request_of(TENSOR(values, BEVEL_FLOAT32, samples, DENSE), keys, &batch);
    return bevel_model_score(context, model, &request, TENSOR(scores, BEVEL_FLOAT32, samples),
                             NULL);
}

static void a_bad_id_counts_once_however_many_chunks_share_its_bag(void **state) {
    static const int32_t inverse[FEATURES * SAMPLES];
    const int64_t bags[] = {0, 5, 6, 7, raw_step, 0};
    bevel_context *context = new_context(NULL, 1);
    bevel_model_options options = bevel_model_defaults();
    options.on_bad_id = BEVEL_BAD_ID_SKIP;
    bevel_model *model;
    assert_ok(save_model(context, BEVEL_INTERACTION_DOT));
    assert_ok(bevel_model_open(context, path, &options, &model));
    bevel_batch batch = bevel_batch_of(FEATURES, TENSOR(bags, BEVEL_INT64, FEATURES, 2), NULL);
    batch.inverse_indices = TENSOR(inverse, BEVEL_INT32, FEATURES, SAMPLES);
    const bevel_request request =
        bevel_request_of(TENSOR(values, BEVEL_FLOAT32, SAMPLES, DENSE), keys, &batch);
    float scores[SAMPLES];
    int64_t bad_ids;
    assert_ok(bevel_model_score(context, model, &request, TENSOR(scores, BEVEL_FLOAT32, SAMPLES),
                                &bad_ids));
    assert_int_equal(bad_ids, 3);
    bevel_model_close(model);
    bevel_context_destroy(context);
}

/* ---- Allocations ---- */

static void a_second_request_allocates_nothing(void **state) {
    for (int interaction = 0; interaction < 2; interaction++) {
        bevel_model *model = open_model(*state, (bevel_interaction)interaction);
        budget b;
        bevel_context *context = counting_context(&b);
        float scores[SAMPLES];
        const int cold = b.made;
        assert_ok(score(context, model, SAMPLES, scores));
        const int warm = b.made;
        assert_true(warm > cold);
        assert_ok(score(context, model, SAMPLES, scores));
        assert_int_equal(b.made, warm);
        for (int round = 0; round < 2; round++) { /* each size has its plan after the first */
            const int before = b.made;
            for (int64_t samples = SAMPLES; samples > 0; samples /= 4)
                assert_ok(score(context, model, samples, scores));
            assert_true(round == 0 || b.made == before);
        }
        bevel_context_destroy(context);
        bevel_model_close(model);
    }
}

static bevel_status save_open_and_score(bevel_context *context) {
    float scores[SAMPLES];
    bevel_model *model = NULL;
    const bevel_request *request = NULL;
    bevel_status status = save_sample_batch(context, "batch");
    status = status ? status : bevel_request_open(context, "batch", &request);
    status = status ? status : save_model(context, BEVEL_INTERACTION_CROSS);
    status = status ? status : bevel_model_open(context, path, NULL, &model);
    status = status ? status : score(context, model, 70, scores);
    bevel_request_close(request);
    bevel_model_close(model);
    return status;
}

static void each_allocation_may_fail(void **state) {
    bevel_status status = BEVEL_ERROR_MEMORY;
    int allowed = 0;
    for (; status != BEVEL_OK; allowed++) {
        budget b;
        bevel_context *context = counting_context(&b);
        b.left = allowed;
        status = save_open_and_score(context);
        assert_true(status == BEVEL_OK || status == BEVEL_ERROR_MEMORY);
        bevel_context_destroy(context);
        assert_int_equal(b.live, 0);
    }
    assert_true(allowed > 5);
}

/* ---- Threads ---- */

typedef struct caller {
    pthread_t thread;
    bevel_context *context;
    const bevel_model *model;
    const float *expected;
    int matches;
} caller;

static void *call_repeatedly(void *argument) {
    caller *c = argument;
    float scores[SAMPLES];
    for (int i = 0; i < 3; i++)
        c->matches += score(c->context, c->model, SAMPLES, scores) == BEVEL_OK &&
                      memcmp((char *)scores, (const char *)c->expected, sizeof scores) == 0;
    return NULL;
}

static void many_threads_share_a_model_that_outlives_its_context(void **state) {
    enum { CALLERS = 6 };
    for (int interaction = 0; interaction < 2; interaction++) {
        float expected[SAMPLES];
        bevel_context *opener = new_context(NULL, 1);
        bevel_model *model = open_model(opener, (bevel_interaction)interaction);
        assert_ok(score(opener, model, SAMPLES, expected));
        assert_true(expected[0] != expected[1]);
        bevel_context_destroy(opener);
        caller callers[CALLERS];
        for (int i = 0; i < CALLERS; i++) {
            callers[i] = (caller){
                .context = new_context(NULL, 1 + i % 3), .model = model, .expected = expected};
            assert_int_equal(pthread_create(&callers[i].thread, NULL, call_repeatedly, &callers[i]),
                             0);
        }
        for (int i = 0; i < CALLERS; i++) {
            pthread_join(callers[i].thread, NULL);
            assert_int_equal(callers[i].matches, 3);
            bevel_context_destroy(callers[i].context);
        }
        bevel_model_close(model);
    }
}

static bool stop_at_once(void *user) { return true; }

static void a_long_request_can_be_interrupted_and_made_again(void **state) {
    enum { MANY = 8000 };
    static int32_t inverse[FEATURES * MANY];
    static float dense[MANY * DENSE], scores[MANY];
    bevel_context *context = new_context(NULL, 2);
    bevel_model *model = open_model(context, BEVEL_INTERACTION_DOT);
    bevel_batch batch = bevel_batch_of(FEATURES, TENSOR(ids, BEVEL_INT64, FEATURES, 1), NULL);
    batch.inverse_indices = TENSOR(inverse, BEVEL_INT32, FEATURES, MANY);
    const bevel_request request =
        bevel_request_of(TENSOR(dense, BEVEL_FLOAT32, MANY, DENSE), keys, &batch);
    const bevel_tensor *out = TENSOR(scores, BEVEL_FLOAT32, MANY);
    bevel_context_set_interrupt(context, stop_at_once, NULL);
    assert_refused(context, bevel_model_score(context, model, &request, out, NULL),
                   BEVEL_ERROR_INTERRUPTED, "interrupted");
    assert_true(scores[0] == 0);
    bevel_context_set_interrupt(context, NULL, NULL);
    assert_ok(bevel_model_score(context, model, &request, out, NULL));
    assert_true(scores[0] != 0 && scores[MANY - 1] == scores[0]);
    bevel_model_close(model);
    bevel_context_destroy(context);
}

/* ---- Opening and refusing ---- */

typedef struct reports {
    int64_t count, done, total;
} reports;

static void note_progress(void *user, int64_t done, int64_t total) {
    reports *r = user;
    assert_true(r->count++ == 0 ? done == 0 : done > r->done && total == r->total);
    r->done = done;
    r->total = total;
}

static void progress_rises_to_the_bytes_that_are_loaded(void **state) {
    enum { LAYERS = DIM * DENSE * 4 + DIM + 6, TABLE = ROWS * DIM * 4, MAP = 2 * ROWS * 8 };
    assert_ok(save_model(*state, BEVEL_INTERACTION_DOT));
    for (int32_t tables = BEVEL_TABLES_COPY; tables <= BEVEL_TABLES_MAP; tables++) {
        reports r = {0};
        bevel_model_options options = bevel_model_defaults();
        options.tables = tables;
        options.progress = note_progress;
        options.user = &r;
        bevel_model *model;
        assert_ok(bevel_model_open(*state, path, &options, &model));
        assert_int_equal(r.total, LAYERS + MAP + (tables == BEVEL_TABLES_MAP ? 0 : TABLE));
        assert_int_equal(r.done, r.total);
        bevel_model_close(model);
    }
}

static void int8_weights_are_saved_as_they_are(void **state) {
    const int8_t codes[] = {2, 3, -5};
    const float row = 4, dense = 255, scale = 0.5F, no_scale = 0;
    bevel_table table = bevel_float_table(*TENSOR(&row, BEVEL_FLOAT32, 1, 1));
    table.name = "t";
    bevel_model_layer layers[] = {bevel_model_layer_of(*TENSOR(codes, BEVEL_INT8, 1, 1), NULL),
                                  bevel_model_layer_of(*TENSOR(codes + 1, BEVEL_INT8, 1, 2), NULL)};
    layers[0].scales = layers[1].scales = TENSOR(&scale, BEVEL_FLOAT32, 1);
    const bevel_model_feature feature = bevel_model_feature_of("a", "t", BEVEL_POOL_SUM);
    bevel_model_parts parts = bevel_model_parts_of(&table, 1, &feature, 1);
    parts.bottom = layers;
    parts.top = layers + 1;
    parts.bottom_count = parts.top_count = 1;
    assert_ok(bevel_model_save(*state, path, &parts));
    layers[1].scales = TENSOR(&no_scale, BEVEL_FLOAT32, 1);
    assert_refused(*state, bevel_model_save(*state, path, &parts), BEVEL_ERROR_VALUE,
                   "top.0.scales");

    bevel_model *model;
    float result = 0;
    const bevel_batch batch = bevel_batch_of(1, TENSOR(&(int32_t){0}, BEVEL_INT32, 1, 1), NULL);
    const bevel_request request =
        bevel_request_of(TENSOR(&dense, BEVEL_FLOAT32, 1, 1), keys, &batch);
    assert_ok(bevel_model_open(*state, path, NULL, &model));
    assert_ok(bevel_model_score(*state, model, &request, TENSOR(&result, BEVEL_FLOAT32, 1), NULL));
    /* The top takes 255 and 255 * 4 in steps of 4, so the first becomes 256. */
    assert_true(result == 0.5F * (3 * 256 - 5 * 1020));
    bevel_model_close(model);
}

/* As a program would give them whose header's features ended before `pooling`. */
static void an_array_of_older_and_shorter_parts_is_read(void **state) {
    struct {
        size_t size;
        const char *key, *table;
    } features[] = {{sizeof *features, "a", "t"}, {sizeof *features, "b", "t"}};
    bevel_table table = bevel_float_table(*TENSOR(values, BEVEL_FLOAT32, ROWS, DIM));
    table.name = "t";
    const bevel_model_layer bottom =
        bevel_model_layer_of(*TENSOR(values, BEVEL_FLOAT32, DIM, DENSE), NULL);
    const bevel_model_layer top =
        bevel_model_layer_of(*TENSOR(values, BEVEL_FLOAT32, 1, DIM + 3), NULL);
    bevel_model_parts parts = bevel_model_parts_of(&table, 1, (const void *)features, 2);
    parts.bottom = &bottom;
    parts.top = &top;
    parts.bottom_count = parts.top_count = 1;
    bevel_model *model;
    assert_ok(bevel_model_save(*state, path, &parts));
    assert_ok(bevel_model_open(*state, path, NULL, &model));
    assert_string_equal(bevel_model_describe(model)->keys[1], "b");
    bevel_model_close(model);
    features[0].size = 0;
    assert_refused(*state, bevel_model_save(*state, path, &parts), BEVEL_ERROR_VALUE,
                   "feature.size");
}

static void bad_arguments_are_refused(void **state) {
    bevel_context *context = *state;
    bevel_model *model = open_model(context, BEVEL_INTERACTION_DOT), *other = model;
    float scores[SAMPLES] = {7};
    assert_refused(context, score(context, NULL, 1, scores), BEVEL_ERROR_VALUE, "model is NULL");
    assert_refused(context, bevel_model_score(context, model, NULL, NULL, NULL), BEVEL_ERROR_VALUE,
                   "request is NULL");
    int64_t *last = &ids[FEATURES * SAMPLES * BAG - 1];
    ++*last;
    assert_refused(context, score(context, model, SAMPLES, scores), BEVEL_ERROR_INDEX,
                   "position 799 of feature 'c'");
    assert_true(scores[0] == 7);
    --*last;
    assert_ok(score(context, model, SAMPLES, scores));

    bevel_model_options options = bevel_model_defaults();
    options.tables = 3;
    assert_refused(context, bevel_model_open(context, path, &options, &other), BEVEL_ERROR_VALUE,
                   "tables is 3");
    assert_null(other);
    assert_refused(context, bevel_model_open(context, "/nowhere", NULL, &other), BEVEL_ERROR_OS,
                   "/nowhere");
    assert_int_equal(errno, ENOENT);
    assert_refused(context, bevel_model_save(context, path, NULL), BEVEL_ERROR_VALUE,
                   "parts is NULL");
    assert_null(bevel_model_describe(NULL));
    bevel_model_close(model);
}

static void edited_files_are_scored_or_refused(void **state) {
    const sample_set s = open_samples(*state, ".");
    int scored = 0, tries = 0;
    for (int choice = 0; choice < 9 * SAMPLE_FILES; choice++)
        assert_true(read_edited(&s, &(uint8_t){(uint8_t)choice}, 1));
    for (; tries < 1500 / INPUT_STEP; tries++) {
        uint8_t edits[9];
        for (size_t i = 0; i < sizeof edits; i++)
            edits[i] = (uint8_t)(next_random() >> 16);
        scored += read_edited(&s, edits, tries % 3 ? 5 : 9);
    }
    assert_in_range(scored, tries / 20, tries / 2);
    close_samples(&s);
}

/* A layer's rounding hides small differences from `bevel check`, so here are the kernel's own. */
static void dot_products_have_the_bits_of_a_plain_loop(void **state) {
    const bv_interaction_kernels *kernels =
        bv_interaction_kernels_for(((bevel_context *)*state)->tiers);
    for (int64_t count = 2; count < 40; count += 1 + count / 18)
        for (int64_t dim = 1; dim < 40; dim += 1 + dim / 3) {
            float *out = malloc(count * (count - 1) / 2 * sizeof *out), panel[40 * BV_DOT_PANEL];
            kernels->dot_pairs(values, values + dim, count, dim, panel, out);
            for (int64_t i = 0, at = 0; i < count; i++)
                for (int64_t j = i + 1; j < count; j++) {
                    float sum = 0;
                    for (int64_t k = 0; k < dim; k++)
                        sum = fmaf(values[i * dim + k], values[j * dim + k], sum);
                    assert_memory_equal(&out[at++], &sum, sizeof sum);
                }
            free(out);
        }
}

int main(void) {
    for (int i = 0; i < HIDDEN * WIDTH; i++)
        values[i] = (float)next_random() * 0x1p-24F - 0.5F;
    for (int i = 0; i < FEATURES * SAMPLES * BAG; i++)
        ids[i] = next_random() % ROWS * raw_step;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_second_request_allocates_nothing),
        cmocka_unit_test(a_bad_id_counts_once_however_many_chunks_share_its_bag),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(many_threads_share_a_model_that_outlives_its_context),
        cmocka_unit_test(a_long_request_can_be_interrupted_and_made_again),
        cmocka_unit_test(progress_rises_to_the_bytes_that_are_loaded),
        cmocka_unit_test(int8_weights_are_saved_as_they_are),
        cmocka_unit_test(an_array_of_older_and_shorter_parts_is_read),
        cmocka_unit_test(bad_arguments_are_refused),
        cmocka_unit_test(edited_files_are_scored_or_refused),
        cmocka_unit_test(dot_products_have_the_bits_of_a_plain_loop),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
