/* Applies any bytes as a delta to a sample model. */
#ifndef BEVEL_TESTS_READ_DELTA_H
#define BEVEL_TESTS_READ_DELTA_H

#include "read_model.h"

typedef struct delta_samples {
    bevel_context *context;
    bevel_file *delta;
    const bevel_request *request;
} delta_samples;

/* It changes and adds a row of each table, and adds, moves and forgets a raw id. */
static inline bevel_status save_sample_delta(bevel_context *context, const char *path,
                                             const char *after) {
    static const int64_t rows[][2] = {{3, 0}, {1, 2}}, shape[] = {2, 2}, three = 3;
    static const int64_t raw_ids[] = {9, -7, 2}, rows_of_ids[] = {2, 0, BEVEL_ROW_BAD};
    const bevel_table values =
        bevel_float_table(bevel_dense(sample_values + 5, BEVEL_FLOAT32, 2, shape));
    const bevel_tensor lists[] = {bevel_dense(rows[0], BEVEL_INT64, 1, shape),
                                  bevel_dense(rows[1], BEVEL_INT64, 1, shape),
                                  bevel_dense(raw_ids, BEVEL_INT64, 1, &three),
                                  bevel_dense(rows_of_ids, BEVEL_INT64, 1, &three)};
    bevel_table_delta changes[] = {bevel_table_delta_of("floats", &lists[0], &values),
                                   bevel_table_delta_of("codes", &lists[1], &values)};
    changes[1].raw_ids = &lists[2];
    changes[1].rows_of_ids = &lists[3];
    return bevel_delta_save(context, path, after, changes, 2);
}

/* The files stay in the working folder. */
static inline delta_samples open_delta_samples(bevel_context *context) {
    delta_samples s = {.context = context};
    PROMISE(save_sample_model(context, "model", BEVEL_INTERACTION_DOT) == BEVEL_OK);
    PROMISE(save_sample_batch(context, "batch") == BEVEL_OK);
    PROMISE(save_sample_delta(context, "delta", "model") == BEVEL_OK);
    PROMISE(bevel_request_open(context, "batch", &s.request) == BEVEL_OK);
    PROMISE(bevel_file_open(context, "delta", NULL, &s.delta) == BEVEL_OK);
    return s;
}

/* The model's scores, and a search that reads every row. */
typedef struct observation {
    float scores[3], best[2];
    int64_t rows[2], version;
} observation;

static inline void observe(const delta_samples *s, const bevel_model *model, observation *o) {
    static const int64_t sizes[] = {1, 2, 3};
    memset(o, 0, sizeof *o);
    const bevel_tensor out = bevel_dense(o->scores, BEVEL_FLOAT32, 1, sizes + 2);
    PROMISE(bevel_model_score(s->context, model, s->request, &out, NULL) == BEVEL_OK);
    for (int i = 0; i < 2; i++) {
        const bevel_tensor query = bevel_dense(sample_values, BEVEL_FLOAT32, 1, sizes + 1),
                           score = bevel_dense(&o->best[i], BEVEL_FLOAT32, 1, sizes),
                           row = bevel_dense(&o->rows[i], BEVEL_INT64, 1, sizes);
        PROMISE(bevel_model_search(s->context, model, i ? "codes" : "floats", &query, NULL, &score,
                                   &row) == BEVEL_OK);
    }
    o->version = bevel_model_version(model);
}

/* Gives whether it was applied. `choice` picks the options. */
static inline bool read_delta(const delta_samples *s, const uint8_t *bytes, size_t size,
                              size_t choice) {
    char path[PATH_OF_INPUT];
    const int descriptor = write_input(bytes, size, path);
    bevel_model_options options = bevel_model_defaults();
    options.tables = (int32_t)(choice % 3);
    options.on_bad_id = choice / 3 % 2 ? BEVEL_BAD_ID_SKIP : BEVEL_BAD_ID_ROW_0;
    bevel_model *model;
    observation before, after;
    PROMISE(bevel_model_open(s->context, "model", &options, &model) == BEVEL_OK);
    observe(s, model, &before);
    const bevel_status status = bevel_model_apply(s->context, model, path);
    PROMISE(status == BEVEL_OK || is_refusal(s->context, status, path));
    observe(s, model, &after);
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the very bits, and it was zeroed
    PROMISE(status == BEVEL_OK ? after.version == 1 : memcmp(&before, &after, sizeof after) == 0);
    /* The writer reads it too, as the file to follow. It then finds no folder to write to. */
    PROMISE(save_sample_delta(s->context, "missing/delta", path) != BEVEL_OK);
    bevel_model_close(model);
    close(descriptor);
    return status == BEVEL_OK;
}

/* The first byte picks the options, and the rest are edits. */
static inline bool read_edited_delta(const delta_samples *s, const uint8_t *edits, size_t size) {
    static draft d;
    static uint8_t bytes[sizeof d + (16 << 10)];
    if (size == 0)
        return false;
    start_draft(s->delta, &d);
    for (size_t at = 1; at + 4 <= size; at += 4)
        apply_edit(&d, edits + at);
    return read_delta(s, bytes, write_draft(&d, bytes, sizeof bytes), edits[0]);
}

#endif
