/* Trials of model.h, on the sample models. model.c fuzzes what their files hold. */
#include "read_model.h"
#include "trial.h"

static const bevel_request *any_request(trial *t, int64_t samples, bool weighted) {
    const int64_t *lengths = any_lengths(t, 3 * samples);
    const bevel_shape ids = SHAPE(offsets_of(t, lengths, 3 * samples)[3 * samples]);
    bevel_batch batch = bevel_batch_of(bv_min(integer(t, 3), 3), input(t, index_type(t), ids, 0, 3),
                                       indices(t, SHAPE(3 * samples), lengths));
    batch.weights = weighted || one_in(t, 2) ? floats(t, ids) : NULL;
    if (one_in(t, 3))
        batch.inverse_indices = input(t, index_type(t), SHAPE(3, samples), 0, (double)samples - 1);
    const char *const keys[] = {pointer(t, "b"), spoils(t) ? "a" : "unused", spoils(t) ? "" : "a"};
    const bevel_request request = bevel_request_of(
        floats(t, SHAPE(samples, 3)), pointer(t, keep(t, keys, sizeof keys)), sized(t, &batch));
    return sized(t, &request);
}

static void score(trial *t) {
    char path[64];
    snprintf(path, sizeof path, "model-%d.safetensors", (int)getpid());
    const int64_t kind = between(t, SAMPLE_DOT, SAMPLE_CROSS);
    accepted(t, save_sample_model(t->context, path, kind));
    bevel_model_options options = bevel_model_defaults();
    options.tables = integer32(t, between(t, 0, BEVEL_TABLES_MAP));
    options.on_bad_id = integer32(t, between(t, BEVEL_BAD_ID_SKIP, BEVEL_BAD_ID_ROW_0));
    bevel_model *model = NULL;
    accepted(t, bevel_model_open(t->context, path, sized(t, &options), pointer(t, &model)));
    remove(path);

    const int64_t samples = between(t, 0, one_in(t, 16) ? 1500 : 20);
    const bevel_request *request = any_request(t, samples, kind == SAMPLE_CROSS), *stored = NULL;
    if (one_in(t, 3) && accepted(t, bevel_request_save(t->context, path, request))) {
        accepted(t, bevel_request_open(t->context, path, pointer(t, &stored)));
        request = stored;
        remove(path);
    }
    int64_t bad_ids = 0;
    if (accepted(t, bevel_model_score(t->context, model, request,
                                      output(t, float_type(t), SHAPE(samples)), &bad_ids)))
        note(t, bad_ids);
    bevel_request_close(stored);
    bevel_model_close(model);
}

const subject model_subjects[] = {{"score", score, false}, {0}};
