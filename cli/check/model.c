/* Each tier's scores against the reference's, bit for bit. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"

enum { ROWS = 7, MOST_FEATURES = 36, PATH_SIZE = 4096 };

typedef struct drawn_model {
    int64_t dense_width, features, outputs;
    char names[MOST_FEATURES][4];
    const char *keys[MOST_FEATURES];
} drawn_model;

/* A model exists only as a file. */
static void make_temporary_file(char path[PATH_SIZE]) {
    const char *const folders[] = {getenv("TMPDIR"), "/tmp", "."};
    for (int i = 0; i < COUNT(folders); i++) {
        if (!folders[i])
            continue;
        snprintf(path, PATH_SIZE, "%s/bevel-check-XXXXXX", folders[i]);
        const int descriptor = mkstemp(path);
        if (descriptor >= 0 && close(descriptor) == 0)
            return;
    }
    perror("bevel: the check of models needs a temporary file: set TMPDIR");
    exit(EXIT_FAILURE);
}

static bevel_model_layer draw_layer(fixture *f, int64_t outputs, int64_t inputs) {
    const bevel_tensor *weight = random_floats(f, -1, 1, SHAPE(outputs, inputs));
    return bevel_model_layer_of(*weight, random_floats(f, 0, 1, SHAPE(outputs)));
}

static void save_model(trial *t, const char *path, drawn_model *m) {
    fixture *f = &t->data;
    const bool crosses = t->index % 3 == 2;
    const int64_t dim = draw(f, 1, 37), rank = draw(f, 1, 5);
    m->dense_width = draw(f, 1, 5);
    m->features = draw(f, 1, crosses ? 4 : MOST_FEATURES);
    m->outputs = draw(f, 2, 4);
    describe(t, "trial %d: %" PRId64 " features of width %" PRId64 ", %s", t->index, m->features,
             dim, crosses ? "crossed" : "dot products");
    bevel_table table = bevel_float_table(*random_floats(f, -1, 1, SHAPE(ROWS, dim)));
    table.name = "table";
    bevel_model_feature features[MOST_FEATURES];
    for (int i = 0; i < m->features; i++) {
        snprintf(m->names[i], sizeof m->names[i], "%d", i % MOST_FEATURES);
        m->keys[i] = m->names[i];
        features[i] = bevel_model_feature_of(m->keys[i], table.name, BEVEL_POOL_SUM);
    }
    const int64_t width = (1 + m->features) * dim, pairs = (1 + m->features) * m->features / 2;
    bevel_model_layer layers[4];
    layers[0] = draw_layer(f, dim, m->dense_width);
    layers[1] = draw_layer(f, m->outputs, crosses ? width : dim + pairs);
    bevel_model_parts parts = bevel_model_parts_of(&table, 1, features, m->features);
    parts.bottom = &layers[0];
    parts.top = &layers[1];
    parts.bottom_count = parts.top_count = 1;
    if (crosses) {
        layers[2] = draw_layer(f, rank, width);
        layers[3] = draw_layer(f, width, rank);
        parts.interaction = BEVEL_INTERACTION_CROSS;
        parts.cross = &layers[2];
        parts.cross_count = 2;
    }
    must(t->reference, bevel_model_save(t->reference, path, &parts));
}

/* A model keeps the matrix kernels of the context that opens it. */
static void score(bevel_context *context, const char *path, const bevel_request *request,
                  const bevel_tensor *out) {
    bevel_model *model;
    must(context, bevel_model_open(context, path, NULL, &model));
    must(context, bevel_model_score(context, model, request, out, NULL));
    bevel_model_close(model);
}

static void check_scores(trial *t) {
    fixture *f = &t->data;
    char path[PATH_SIZE];
    drawn_model m;
    make_temporary_file(path);
    save_model(t, path, &m);
    const int64_t samples = draw(f, 1, 3);
    const bevel_tensor *ids = blank(f, BEVEL_INT32, SHAPE(m.features * samples, 2));
    for (int64_t i = 0; i < element_count(ids); i++)
        set_value(ids, i, (double)draw(f, 0, ROWS - 1));
    const bevel_batch batch = bevel_batch_of(m.features, ids, NULL);
    const bevel_request request =
        bevel_request_of(random_floats(f, -1, 1, SHAPE(samples, m.dense_width)), m.keys, &batch);
    const bevel_tensor *actual = blank(f, BEVEL_FLOAT32, SHAPE(samples, m.outputs)),
                       *expected = blank_like(f, actual);
    score(t->tier, path, &request, actual);
    score(t->reference, path, &request, expected);
    unlink(path);
    expect_same(t, actual, expected);
}

const check model_checks[] = {{"model_score", 12, check_scores, 0}, {0}};
