/* Whole recommenders. tests/fuzz/model.c fuzzes what their files hold. */
#include "embedding.h"
#include "system.h"

enum { MOST_FEATURES = 36, ROWS = 7 };

typedef struct recommender {
    bool crosses, weighted, ignores_weights;
    int64_t dim, dense_width, features, outputs;
    char keys[MOST_FEATURES + 1][4]; /* the last is one that only requests have */
} recommender;

static bevel_model_layer any_layer(trial *t, int64_t outputs, int64_t inputs) {
    const bevel_tensor weight = by_value(input(t, BEVEL_FLOAT32, SHAPE(outputs, inputs), -1, 1));
    return bevel_model_layer_of(weight, one_in(t, 4) ? NULL : floats(t, SHAPE(outputs)));
}

/* The second table's ids are mapped to its rows. */
static void save(trial *t, const recommender *r) {
    bevel_table tables[2];
    for (int i = 0; i < 2; i++) {
        table_format f = any_format(t);
        f.rows = ROWS;
        f.dim = r->dim;
        tables[i] = table_of(t, READ, f);
        tables[i].name = i ? "mapped" : "direct";
        tables[i].first_row = 0;
    }
    bevel_model_feature features[MOST_FEATURES];
    for (int i = 0; i < r->features; i++)
        features[i] = bevel_model_feature_of(r->keys[i], tables[i % 3 == 1].name,
                                             i % 2 ? BEVEL_POOL_MEAN : BEVEL_POOL_SUM);
    const bevel_id_map map = bevel_id_map_of(
        "mapped", by_value(indices(t, READ, SHAPE(5), (int64_t[]){1 << 30, -7, 2, 5, 0})),
        one_in(t, 3) ? NULL : input(t, index_type(t), SHAPE(5), BEVEL_ROW_PRUNED, ROWS - 1));

    const int64_t width = (1 + r->features) * r->dim, pairs = (1 + r->features) * r->features / 2;
    const int64_t rank = between(t, 1, 5), hidden = one_in(t, 2) ? between(t, 1, 9) : 0;
    bevel_model_layer layers[5] = {any_layer(t, r->dim, r->dense_width)};
    layers[1] = any_layer(t, hidden ? hidden : r->outputs, r->crosses ? width : r->dim + pairs);
    if (hidden)
        layers[2] = any_layer(t, r->outputs, hidden);
    bevel_model_parts parts = bevel_model_parts_of(tables, 2, features, r->features);
    parts.maps = &map;
    parts.map_count = parts.bottom_count = 1;
    parts.bottom = &layers[0];
    parts.top = &layers[1];
    parts.top_count = hidden ? 2 : 1;
    parts.weighted = r->weighted;
    parts.ignores_weights = r->ignores_weights;
    if (r->crosses) {
        layers[3] = any_layer(t, rank, width);
        layers[4] = any_layer(t, width, rank);
        parts.interaction = BEVEL_INTERACTION_CROSS;
        parts.cross = &layers[3];
        parts.cross_count = 2;
    }
    accepted(t, bevel_model_save(t->context, temporary_path(t), &parts));
}

static const bevel_request *any_request(trial *t, const recommender *r, int64_t samples) {
    const int64_t count = r->features + 1, bags = count * samples;
    const char **keys = keep(t, NULL, count * sizeof *keys);
    for (int64_t i = 0; i < count; i++)
        keys[i] = r->keys[count - 1 - i];
    keys[0] = pointer(t, spoils(t) ? keys[1] : keys[0]);
    keys[1] = spoils(t) ? "" : keys[1];
    int64_t *lengths = numbers(t, bags, 0, 3);
    if (bags > 0 && one_in(t, 12))
        lengths[between(t, 0, bags - 1)] = between(t, 0, 2500);
    const bevel_shape ids = SHAPE(offsets_of(t, lengths, bags)[bags]);
    bevel_batch batch =
        bevel_batch_of(length_of(t, count), input(t, index_type(t), ids, 0, ROWS - 1),
                       indices(t, READ, SHAPE(bags), lengths));
    batch.weights = r->weighted || r->ignores_weights || spoils(t) ? floats(t, ids) : NULL;
    if (one_in(t, 3))
        batch.inverse_indices =
            input(t, index_type(t), SHAPE(count, samples), 0, (double)samples - 1);
    const bevel_request request = bevel_request_of(floats(t, SHAPE(samples, r->dense_width)),
                                                   pointer(t, keys), sized(t, &batch));
    return sized(t, &request);
}

static void score(trial *t) {
    const bool fuzzes = t->recipe.purpose == FUZZING, crosses = one_in(t, 3),
               weighted = one_in(t, 2);
    const int64_t samples = fuzzes ? between(t, 0, one_in(t, 16) ? 1500 : 20) : between(t, 1, 3);
    recommender r = {crosses,
                     weighted,
                     !weighted && one_in(t, 2),
                     between(t, 1, samples > 20 ? 4 : 37),
                     between(t, 1, 5),
                     between(t, 2, crosses || samples > 3 ? 4 : MOST_FEATURES),
                     between(t, 1, 4)};
    for (int i = 0; i < COUNT(r.keys); i++)
        snprintf(r.keys[i], sizeof r.keys[i], "%d", i);
    const int spoil_rate = t->recipe.spoil_rate;
    t->recipe.spoil_rate /= 8; /* or few models would get as far as scoring */
    save(t, &r);
    t->recipe.spoil_rate = spoil_rate;

    const char *path = temporary_path(t);
    bevel_model_options options = bevel_model_defaults();
    options.tables = integer32(t, between(t, 0, BEVEL_TABLES_MAP));
    options.on_bad_id = integer32(t, between(t, BEVEL_BAD_ID_SKIP, BEVEL_BAD_ID_ROW_0));
    bevel_model *model = NULL;
    accepted(t, bevel_model_open(t->context, path, sized(t, &options), pointer(t, &model)));
    remove_file(path);
    const bevel_request *request = any_request(t, &r, samples), *stored = NULL;
    if (fuzzes && one_in(t, 3) && accepted(t, bevel_request_save(t->context, path, request))) {
        accepted(t, bevel_request_open(t->context, path, pointer(t, &stored)));
        request = stored;
    }
    int64_t bad_ids = 0;
    const bevel_shape shape =
        r.outputs == 1 && one_in(t, 2) ? SHAPE(samples) : SHAPE(samples, r.outputs);
    RUN(t,
        bevel_model_score(t->context, model, request, output(t, float_type(t), shape), &bad_ids));
    note(t, t->status == BEVEL_OK ? bad_ids : 0);
    bevel_request_close(stored);
    bevel_model_close(model);
}

const operator_case model_cases[] = {{"model_score", score, 12}, {0}};
