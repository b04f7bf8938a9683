/* What Python cannot see of deltas: threads, forks, allocations and interrupts. */
#include "budget.h"

#include <pthread.h>
#include <sched.h>
#ifndef _WIN32
#include <sys/wait.h>
#endif

#include "../fuzz/read_delta.h"
#include "recommender/model.h"

enum { DIM = 8, ROWS = 300, SAMPLES = 250, DELTAS = 40, READERS = 2 };

/* Table "mapped" has an id map, and "plain" none. After delta v, every value of both is 1 + v % 2.
 * Each delta adds a row to "plain" if the chain grows, and replaces a raw id by a new one. */
static const char *const names[] = {"mapped", "plain"};
static int64_t numbers[ROWS + DELTAS];

typedef struct file_name {
    char text[32];
} file_name;

static file_name name_of(int64_t version) {
    file_name name;
    snprintf(name.text, sizeof name.text, "version%d", (int)version);
    return name;
}

static const float *values_at(int64_t version) {
    static float values[(ROWS + DELTAS) * DIM];
    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        values[i] = (float)(1 + version % 2);
    return values;
}

static void save_model(bevel_context *context) {
    bevel_table tables[2];
    bevel_model_feature features[2];
    const int64_t shape[] = {ROWS, DIM};
    for (int i = 0; i < 2; i++) {
        tables[i] = bevel_float_table(bevel_dense(values_at(0), BEVEL_FLOAT32, 2, shape));
        tables[i].name = names[i];
        features[i] = bevel_model_feature_of(names[i], names[i], BEVEL_POOL_SUM);
    }
    const bevel_id_map map = bevel_id_map_of("mapped", *TENSOR(numbers, BEVEL_INT64, ROWS), NULL);
    const bevel_model_layer layers[] = {
        bevel_model_layer_of(*TENSOR(values_at(0), BEVEL_FLOAT32, DIM, 1), NULL),
        bevel_model_layer_of(*TENSOR(values_at(0), BEVEL_FLOAT32, 1, DIM + 3), NULL)};
    bevel_model_parts parts = bevel_model_parts_of(tables, 2, features, 2);
    parts.maps = &map;
    parts.bottom = layers;
    parts.top = layers + 1;
    parts.map_count = parts.bottom_count = parts.top_count = 1;
    assert_ok(bevel_model_save(context, name_of(0).text, &parts));
}

static void save_chain(bevel_context *context, int64_t deltas, bool grows) {
    for (int i = 0; i < ROWS + DELTAS; i++)
        numbers[i] = i;
    save_model(context);
    for (int64_t v = 1; v <= deltas; v++) {
        const int64_t shapes[][2] = {{ROWS, DIM}, {ROWS + (grows ? v : 0), DIM}};
        const int64_t raw_ids[] = {-v, -v - 1}, rows_of_ids[] = {BEVEL_ROW_BAD, 7};
        bevel_tensor rows[2];
        bevel_table values[2];
        bevel_table_delta changes[2];
        for (int i = 0; i < 2; i++) {
            rows[i] = bevel_dense(numbers, BEVEL_INT64, 1, shapes[i]);
            values[i] = bevel_float_table(bevel_dense(values_at(v), BEVEL_FLOAT32, 2, shapes[i]));
            changes[i] = bevel_table_delta_of(names[i], &rows[i], &values[i]);
        }
        changes[0].raw_ids = TENSOR(raw_ids, BEVEL_INT64, 2);
        changes[0].rows_of_ids = TENSOR(rows_of_ids, BEVEL_INT64, 2);
        assert_ok(bevel_delta_save(context, name_of(v).text, name_of(v - 1).text, changes, 2));
    }
}

static bevel_model *open_model(bevel_context *context, bevel_table_placement placement) {
    bevel_model_options options = bevel_model_defaults();
    options.tables = placement;
    options.on_bad_id = BEVEL_BAD_ID_ROW_0;
    bevel_model *model;
    assert_ok(bevel_model_open(context, name_of(0).text, &options, &model));
    return model;
}

/* The one score of samples that read many rows of both tables, and some bad ids. -1 if they differ,
 * or if a search finds rows of different values. */
static float common_score(bevel_context *context, const bevel_model *model) {
    int64_t ids[2 * SAMPLES], rows[ROWS];
    float dense[SAMPLES], scores[SAMPLES], found[ROWS];
    for (int i = 0; i < 2 * SAMPLES; i++) {
        ids[i] = i * 37 % (ROWS + DELTAS);
        dense[i / 2] = 1;
    }
    const bevel_batch batch = bevel_batch_of(2, TENSOR(ids, BEVEL_INT64, 2 * SAMPLES, 1), NULL);
    const bevel_request request =
        bevel_request_of(TENSOR(dense, BEVEL_FLOAT32, SAMPLES, 1), names, &batch);
    if (bevel_model_score(context, model, &request, TENSOR(scores, BEVEL_FLOAT32, SAMPLES), NULL) ||
        bevel_model_search(context, model, "mapped", TENSOR(dense, BEVEL_FLOAT32, DIM), NULL,
                           TENSOR(found, BEVEL_FLOAT32, ROWS), TENSOR(rows, BEVEL_INT64, ROWS)) ||
        found[0] != found[ROWS - 1])
        return -1;
    for (int i = 1; i < SAMPLES; i++)
        if (scores[i] != scores[0])
            return -1;
    return scores[0];
}

static void find_both_scores(bevel_context *context, float scores[2]) {
    bevel_model *model = open_model(context, BEVEL_TABLES_COPY);
    scores[0] = common_score(context, model);
    assert_ok(bevel_model_apply(context, model, name_of(1).text));
    scores[1] = common_score(context, model);
    assert_true(0 < scores[0] && scores[0] < scores[1]);
    bevel_model_close(model);
}

/* ---- Threads ---- */

typedef struct party {
    bevel_model *model;
    float scores[2];
    _Atomic int requests, torn, applied;
} party;

static void *read_until_the_last(void *argument) {
    party *p = argument;
    bevel_context *context = new_context(NULL, 1);
    while (bevel_model_version(p->model) < DELTAS) {
        const float score = common_score(context, p->model);
        p->torn += score != p->scores[0] && score != p->scores[1];
        atomic_fetch_add_explicit(&p->requests, 1, memory_order_relaxed);
        sched_yield();
    }
    bevel_context_destroy(context);
    return NULL;
}

static void *apply_each(void *argument) {
    party *p = argument;
    bevel_context *context = new_context(NULL, 1);
    for (int64_t v = 1; v <= DELTAS; v++) {
        while (atomic_load_explicit(&p->requests, memory_order_relaxed) < v)
            sched_yield();
        p->applied += bevel_model_apply(context, p->model, name_of(v).text) == BEVEL_OK;
    }
    bevel_context_destroy(context);
    return NULL;
}

static void requests_see_all_of_a_delta_or_none(void **state) {
    save_chain(*state, DELTAS, true);
    for (int placement = BEVEL_TABLES_COPY; placement <= BEVEL_TABLES_PREFAULT; placement++) {
        party p = {.model = open_model(*state, placement)};
        find_both_scores(*state, p.scores);
        pthread_t threads[READERS + 2]; /* two race to apply each delta */
        for (int i = 0; i < READERS + 2; i++)
            assert_ok(pthread_create(&threads[i], NULL,
                                     i < READERS ? read_until_the_last : apply_each, &p));
        for (int i = 0; i < READERS + 2; i++) {
            pthread_join(threads[i], NULL);
            p.requests += i == READERS - 1 ? DELTAS : 0; /* for the loser, who may lag */
        }
        assert_int_equal(p.torn, 0);
        assert_int_equal(p.applied, DELTAS);
        assert_int_equal(bevel_model_row_count(p.model, "plain"), ROWS + DELTAS);
        assert_true(common_score(*state, p.model) == p.scores[DELTAS % 2]);
        bevel_model_close(p.model);
    }
}

/* ---- Forks ---- */

#ifndef _WIN32
static void *apply_the_first(void *argument) {
    party *p = argument;
    bevel_context *context = new_context(NULL, 1);
    p->applied += bevel_model_apply(context, p->model, name_of(1).text) == BEVEL_OK;
    bevel_context_destroy(context);
    return NULL;
}

/* A pin stands for a long request, which holds the update between publishing and settling. */
static void a_child_finishes_the_update_that_its_fork_cut_short(void **state) {
    bevel_context *context = new_context(NULL, 1);
    save_chain(context, 1, true);
    assert_ok(bevel_delta_save(context, "empty", name_of(1).text, NULL, 0));
    party p = {.model = open_model(context, BEVEL_TABLES_COPY)};
    find_both_scores(context, p.scores);
    const bv_pin pin = bv_pin_current(p.model->store);
    pthread_t thread;
    assert_ok(pthread_create(&thread, NULL, apply_the_first, &p));
    while (bevel_model_version(p.model) == 0)
        sched_yield();
    assert_true(common_score(context, p.model) == p.scores[1]);
    assert_true(*(const float *)p.model->store->tables[0].rows.data == 1);
    const pid_t child = fork();
    if (child == 0) {
        const bool works = common_score(context, p.model) == p.scores[1] &&
                           bevel_model_apply(context, p.model, "empty") == BEVEL_OK &&
                           common_score(context, p.model) == p.scores[1];
        execlp(works ? "true" : "false", "", NULL); /* past the sanitizers' checks at exit */
        _exit(2);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(p.applied, 0);
    bv_unpin(&pin);
    pthread_join(thread, NULL);
    assert_int_equal(p.applied, 1);
    assert_int_equal(bevel_model_version(p.model), 1);
    bevel_model_close(p.model);
    bevel_context_destroy(context);
}
#endif

/* ---- Failures and memory ---- */

static bool always(void *user) { return true; }

static void a_failed_or_interrupted_delta_changes_nothing(void **state) {
    float scores[2];
    save_chain(*state, 2, true);
    find_both_scores(*state, scores);
    for (int placement = BEVEL_TABLES_COPY; placement <= BEVEL_TABLES_PREFAULT; placement++) {
        budget b;
        bevel_context *context = counting_context(&b);
        bevel_model *model = open_model(context, placement);
        for (int64_t v = 1; v <= 2; v++) {
            bevel_context_set_interrupt(context, always, NULL);
            bevel_status status = bevel_model_apply(context, model, name_of(v).text);
            assert_int_equal(status, BEVEL_ERROR_INTERRUPTED);
            bevel_context_set_interrupt(context, NULL, NULL);
            for (int allowed = 0; status != BEVEL_OK; allowed++) {
                assert_int_equal(bevel_model_version(model), v - 1);
                assert_int_equal(bevel_model_row_count(model, "plain"), ROWS + v - 1);
                assert_true(common_score(*state, model) == scores[(v - 1) % 2]);
                b.left = allowed;
                status = bevel_model_apply(context, model, name_of(v).text);
                assert_int_equal(status, b.left < 0 ? BEVEL_ERROR_MEMORY : BEVEL_OK);
            }
            b.left = INT32_MAX;
            assert_true(common_score(*state, model) == scores[v % 2]);
        }
        bevel_context_destroy(context);
        bevel_model_close(model);
        assert_int_equal(b.live, 0);
    }
}

static void many_deltas_of_the_same_rows_take_no_more_memory(void **state) {
    save_chain(*state, DELTAS, false);
    for (int placement = BEVEL_TABLES_COPY; placement <= BEVEL_TABLES_MAP; placement++) {
        budget b;
        bevel_context *context = counting_context(&b);
        bevel_model *model = open_model(context, placement);
        assert_ok(bevel_model_apply(*state, model, name_of(1).text));
        const int live = b.live;
        for (int64_t v = 2; v <= DELTAS; v++)
            assert_ok(bevel_model_apply(*state, model, name_of(v).text));
        assert_int_equal(b.live, live);
        const bv_snapshot *snapshot = model->store->slots[model->store->current];
        assert_int_equal(snapshot->tables[0].map.changed.count, 1);
        const bv_row_patch *kept = snapshot->tables[1].patches.kept;
        assert_int_equal(kept ? kept->count : 0, placement == BEVEL_TABLES_COPY ? 0 : ROWS);
        bevel_model_close(model);
        bevel_context_destroy(context);
    }
}

static void bad_arguments_are_refused(void **state) {
    save_chain(*state, 1, false);
    const bevel_table_delta twice[] = {bevel_table_delta_of("plain", NULL, NULL),
                                       bevel_table_delta_of("plain", NULL, NULL)};
    const bevel_table_delta half =
        bevel_table_delta_of("plain", TENSOR(numbers, BEVEL_INT64, 1), NULL);
    assert_refused(*state, bevel_delta_save(*state, "d", "version1", twice, 2), BEVEL_ERROR_VALUE,
                   "'plain' is given twice");
    assert_refused(*state, bevel_delta_save(*state, "d", "version1", &half, 1), BEVEL_ERROR_VALUE,
                   "values is NULL");
    assert_refused(*state, bevel_delta_save(*state, "d", NULL, NULL, 0), BEVEL_ERROR_VALUE,
                   "after is NULL");
    assert_refused(*state, bevel_model_apply(*state, NULL, "version1"), BEVEL_ERROR_VALUE,
                   "model is NULL");
    bevel_model *model = open_model(*state, BEVEL_TABLES_COPY);
    assert_refused(*state, bevel_model_apply(*state, model, NULL), BEVEL_ERROR_VALUE,
                   "path is NULL");
    assert_int_equal(bevel_model_row_count(model, NULL), -1);
    assert_int_equal(bevel_raw_id(NULL, 0), bevel_raw_id("", 0));
    bevel_model_close(model);
}

static void edited_deltas_are_applied_or_refused(void **state) {
    enum { TRIES = 600 / INPUT_STEP };
    const delta_samples s = open_delta_samples(*state);
    uint32_t random = 1;
    int applied = 0;
    assert_true(read_edited_delta(&s, (uint8_t[]){0}, 1));
    for (int i = 0; i < TRIES; i++) {
        uint8_t edits[9];
        for (size_t j = 0; j < sizeof edits; j++)
            edits[j] = (uint8_t)((random = random * 1664525 + 1013904223) >> 24);
        applied += read_edited_delta(&s, edits, i % 3 ? 5 : 9);
    }
    assert_in_range(applied, TRIES / 20, TRIES / 2);
    bevel_file_close(s.delta);
    bevel_request_close(s.request);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(requests_see_all_of_a_delta_or_none),
#ifndef _WIN32
        cmocka_unit_test(a_child_finishes_the_update_that_its_fork_cut_short),
#endif
        cmocka_unit_test(a_failed_or_interrupted_delta_changes_nothing),
        cmocka_unit_test(many_deltas_of_the_same_rows_take_no_more_memory),
        cmocka_unit_test(bad_arguments_are_refused),
        cmocka_unit_test(edited_deltas_are_applied_or_refused),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
