/* Generates a recommender in the shape of MLPerf's DLRM-DCNv2, saves it, scores a batch with it in
 * int8, and checks the scores against float32.
 *
 *     demo [--small] [FOLDER]
 *
 * With a folder, it leaves model.safetensors and batch.safetensors there for `bevel score`. */
#include <bevel/bevel.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SAMPLES = 16, DENSE = 13, FEATURES = 26, MOST_IDS = 100, PATH_SIZE = 4096 };
enum { BOTTOM = 3, CROSS = 6, TOP = 5, LAYERS = BOTTOM + CROSS + TOP };
enum { ROWS = 40000, DIM = 128, WIDTH = (1 + FEATURES) * DIM };
static const int64_t layer_outputs[LAYERS] = {512, 256,   DIM,  512,  WIDTH, 512, WIDTH,
                                              512, WIDTH, 1024, 1024, 512,   256, 1};
static const int32_t ids_per_bag[FEATURES] = {3, 2, 1, 2, 6, 1, 1,  1,        1,  7,  3, 8, 1,
                                              6, 9, 5, 1, 1, 1, 12, MOST_IDS, 27, 10, 3, 1, 1};

static bevel_context *context;
static int64_t shrink = 1; /* divides the widths, and its square the rows */

static char names[FEATURES][8];
static const char *keys[FEATURES];
static bevel_table tables[FEATURES];
static bevel_model_layer layers[LAYERS];
static int64_t table_shape[2], layer_shapes[LAYERS][2];

static void check(bevel_status status) {
    if (status != BEVEL_OK) {
        fprintf(stderr, "demo: %s\n", bevel_context_message(context));
        exit(EXIT_FAILURE);
    }
}

static bevel_tensor new_matrix(bevel_dtype dtype, const int64_t shape[2]) {
    void *data = calloc(shape[0] * shape[1], dtype.bits / 8);
    if (!data) {
        perror("demo");
        exit(EXIT_FAILURE);
    }
    return bevel_dense(data, dtype, 2, shape);
}

static void fill(bevel_table table, float deviation) {
    static uint64_t seed;
    check(bevel_table_initialize(context, &table, seed++, BEVEL_INITIALIZE_NORMAL, 0, deviation));
}

/* ---- Writing a model: a trainer would do this, or bevel.torch.export_dlrm ---- */

static void generate_model(void) {
    const int64_t dim = DIM / shrink;
    table_shape[0] = ROWS / shrink / shrink;
    check(bevel_row_bytes(context, 8, BEVEL_LAYOUT_TORCH, dim, &table_shape[1]));
    for (int i = 0; i < FEATURES; i++) {
        snprintf(names[i], sizeof names[i], "cat_%d", i);
        tables[i] =
            bevel_packed_table(new_matrix(BEVEL_UINT8, table_shape), 8, BEVEL_LAYOUT_TORCH, dim);
        tables[i].name = keys[i] = names[i];
        fill(tables[i], 1 / sqrtf((float)ids_per_bag[i]));
    }
    for (int i = 0; i < LAYERS; i++) {
        int64_t *shape = layer_shapes[i];
        shape[0] = (layer_outputs[i] + shrink - 1) / shrink;
        shape[1] = i == 0 ? DENSE : i == BOTTOM ? WIDTH / shrink : layer_shapes[i - 1][0];
        layers[i] = bevel_model_layer_of(new_matrix(BEVEL_FLOAT32, shape), NULL);
        const bool crosses = i >= BOTTOM && i < BOTTOM + CROSS;
        fill(bevel_float_table(layers[i].weight), sqrtf((crosses ? 0.5F : 2) / (float)shape[1]));
    }
}

static void save_model(const char *path) {
    bevel_model_feature features[FEATURES];
    for (int i = 0; i < FEATURES; i++)
        features[i] = bevel_model_feature_of(keys[i], tables[i].name, BEVEL_POOL_SUM);
    bevel_model_parts parts = bevel_model_parts_of(tables, FEATURES, features, FEATURES);
    parts.interaction = BEVEL_INTERACTION_CROSS;
    parts.bottom = layers;
    parts.bottom_count = BOTTOM;
    parts.cross = layers + BOTTOM;
    parts.cross_count = CROSS;
    parts.top = layers + BOTTOM + CROSS;
    parts.top_count = TOP;
    check(bevel_model_save(context, path, &parts));
}

/* ---- Scoring: all that a server needs ---- */

static void score(const char *path, const bevel_request *request, const bevel_tensor *scores) {
    bevel_model *model;
    check(bevel_model_open(context, path, NULL, &model));
    check(bevel_model_score(context, model, request, scores, NULL));
    bevel_model_close(model);
}

/* ---- The same network in plain float32, on the same table rows ---- */

/* In place. */
static void apply_layer(int index, bool relu, float *values) {
    const float *weight = layers[index].weight.data;
    const int64_t outputs = layer_shapes[index][0], inputs = layer_shapes[index][1];
    float results[WIDTH];
    for (int64_t n = 0; n < outputs; n++) {
        float sum = 0;
        for (int64_t k = 0; k < inputs; k++)
            sum += values[k] * weight[n * inputs + k];
        results[n] = relu && sum < 0 ? 0 : sum;
    }
    memcpy(values, results, outputs * sizeof *values);
}

static float score_in_float(const float *dense, const float *pooled) {
    const int64_t dim = DIM / shrink, width = WIDTH / shrink;
    float x[WIDTH] = {0}, y[WIDTH], gate[WIDTH];
    memcpy(x, dense, DENSE * sizeof *x);
    for (int i = 0; i < BOTTOM; i++)
        apply_layer(i, true, x);
    memcpy(x + dim, pooled, FEATURES * dim * sizeof *x);
    memcpy(y, x, sizeof y);
    for (int i = BOTTOM; i < BOTTOM + CROSS; i += 2) {
        memcpy(gate, y, sizeof gate);
        apply_layer(i, false, gate);
        apply_layer(i + 1, false, gate);
        for (int64_t k = 0; k < width; k++)
            y[k] += x[k] * gate[k];
    }
    for (int i = BOTTOM + CROSS; i < LAYERS; i++)
        apply_layer(i, i + 1 < LAYERS, y);
    return y[0];
}

/* Prints some of both, and gives their distance as a share of the scores' size. */
static double compare(const bevel_request *request, const float *scores) {
    bevel_feature features[FEATURES];
    for (int i = 0; i < FEATURES; i++)
        features[i] = bevel_feature_of(i, i, BEVEL_POOL_SUM);
    const bevel_collection collection = bevel_collection_of(tables, FEATURES, features, FEATURES);
    const int64_t shape[] = {SAMPLES, FEATURES * (DIM / shrink)};
    const bevel_tensor pooled = new_matrix(BEVEL_FLOAT32, shape);
    check(bevel_embedding_lookup(context, &collection, request->batch, &pooled, NULL));
    double error = 0, size = 0;
    printf("sample     int8  float32\n");
    for (int64_t i = 0; i < SAMPLES; i++) {
        const double exact = score_in_float((float *)request->dense->data + i * DENSE,
                                            (float *)pooled.data + i * shape[1]);
        if (i < 4)
            printf("%6d %8.4f %8.4f\n", (int)i, (double)scores[i], exact);
        error += pow(scores[i] - exact, 2);
        size += pow(exact, 2);
    }
    free(pooled.data);
    return sqrt(error / size);
}

/* Gives the error of the scores. */
static double run(const char *model_path, const char *batch_path) {
    generate_model();
    save_model(model_path);

    /* The bags come key after key, and within a key sample after sample. */
    static int32_t lengths[FEATURES * SAMPLES];
    static int64_t ids[FEATURES * SAMPLES * MOST_IDS];
    const int64_t dense_shape[] = {SAMPLES, DENSE}, bag_count = FEATURES * (int64_t)SAMPLES;
    int64_t id_count = 0;
    for (int bag = 0; bag < bag_count; bag++)
        id_count += lengths[bag] = ids_per_bag[bag / SAMPLES];
    for (int64_t i = 0; i < id_count; i++)
        ids[i] = i * i * 7919 % 1000003 % table_shape[0];
    const bevel_tensor dense = new_matrix(BEVEL_FLOAT32, dense_shape),
                       id_list = bevel_dense(ids, BEVEL_INT64, 1, &id_count),
                       length_list = bevel_dense(lengths, BEVEL_INT32, 1, &bag_count);
    fill(bevel_float_table(dense), 1);
    const bevel_batch batch = bevel_batch_of(FEATURES, &id_list, &length_list);
    const bevel_request request = bevel_request_of(&dense, keys, &batch);
    check(bevel_request_save(context, batch_path, &request));

    float scores[SAMPLES];
    const bevel_tensor score_list = bevel_dense(scores, BEVEL_FLOAT32, 1, dense_shape);
    score(model_path, &request, &score_list);
    printf("A DLRM-DCNv2 of %d tables and %d layers, on %s with %d thread(s)\n", FEATURES, LAYERS,
           bevel_context_isa(context), bevel_context_threads(context));
    const double error = compare(&request, scores);
    free(dense.data);
    for (int i = 0; i < FEATURES; i++)
        free(tables[i].rows.data);
    for (int i = 0; i < LAYERS; i++)
        free(layers[i].weight.data);
    return error;
}

/* NULL on failure. */
static char *make_temporary_folder(void) {
#ifdef _WIN32
    static char path[L_tmpnam];
    return tmpnam(path) && mkdir(path) == 0 ? path : NULL;
#else
    static char path[] = "/tmp/bevel-demo-XXXXXX";
    return mkdtemp(path);
#endif
}

int main(int argc, char **argv) {
    const bool small = argc > 1 && strcmp(argv[1], "--small") == 0;
    shrink = small ? 8 : 1;
    const bool is_temporary = argc <= 1 + small;
    char model_path[PATH_SIZE], batch_path[PATH_SIZE];
    const char *folder = is_temporary ? make_temporary_folder() : argv[1 + small];
    if (!folder) {
        perror("demo: give a folder to write to");
        return EXIT_FAILURE;
    }
    snprintf(model_path, sizeof model_path, "%s/model.safetensors", folder);
    snprintf(batch_path, sizeof batch_path, "%s/batch.safetensors", folder);

    check(bevel_context_create(NULL, &context));
    const double error = run(model_path, batch_path);
    bevel_context_destroy(context);
    if (is_temporary) {
        unlink(model_path);
        unlink(batch_path);
        rmdir(folder);
    }
    const bool agrees = error < 0.1;
    printf("%.1f%% RMS from float32: %s\n", 100 * error, agrees ? "ok" : "FAILED");
    return agrees ? EXIT_SUCCESS : EXIT_FAILURE;
}
