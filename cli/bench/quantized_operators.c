#include "bench.h"

/* Images that are well past the caches, like the ceiling's memory. */
enum { IMAGES = 40, CHANNELS = 64, SIDE = 112 };

typedef struct job {
    const bevel_tensor *x, *other, *out, *table;
    bevel_quantization q;
} job;

static bevel_status run_add(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_quantized_add(context, j->x, &j->q, j->other, &j->q, NULL, &j->q, j->out);
}

static bevel_status run_lookup(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_quantized_lookup(context, j->x, j->table->data, j->out);
}

static bevel_status run_max_pool(bevel_context *context, const void *argument) {
    const job *j = argument;
    const bevel_pool_windows pooling = bevel_pool_windows_of(2, 2);
    return bevel_quantized_max_pool(context, j->x, &pooling, j->out);
}

static bevel_status run_average_pool(bevel_context *context, const void *argument) {
    const job *j = argument;
    const bevel_pool_windows pooling = bevel_pool_windows_of(2, 2);
    return bevel_quantized_average_pool(context, j->x, &j->q, &pooling, j->out);
}

static bevel_status run_bilinear(bevel_context *context, const void *argument) {
    const job *j = argument;
    const bevel_resizing resizing = bevel_resizing_of(2, BEVEL_RESIZE_LINEAR);
    return bevel_quantized_resize(context, j->x, &j->q, &resizing, j->out);
}

static bevel_status run_group_norm(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_quantized_group_norm(context, j->x, &j->q, 8, NULL, &j->q, j->out);
}

static bevel_status run_softmax(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_quantized_softmax(context, j->x, &j->q, j->x->strides ? 1 : -1, &j->q, j->out);
}

static bevel_tensor *images(fixture *f, int64_t side, bool channels_last, int64_t strides[4]) {
    bevel_tensor *tensor = random_bytes(f, BEVEL_UINT8, SHAPE(IMAGES, CHANNELS, side, side));
    strides[0] = CHANNELS * side * side;
    strides[1] = 1;
    strides[2] = CHANNELS * side;
    strides[3] = CHANNELS;
    tensor->strides = channels_last ? strides : NULL;
    return tensor;
}

void bench_quantized_operators(bench *b) {
    static const struct {
        const char *name;
        bevel_status (*run)(bevel_context *, const void *);
        int inputs, x_side, out_side;
    } cases[] = {
        {"quantized_add", run_add, 2, SIDE, SIDE},
        {"quantized_lookup", run_lookup, 1, SIDE, SIDE},
        {"quantized_max_pool", run_max_pool, 1, SIDE, SIDE / 2},
        {"quantized_avg_pool", run_average_pool, 1, SIDE, SIDE / 2},
        {"quantized_bilinear", run_bilinear, 1, SIDE / 2, SIDE},
        {"quantized_group_norm", run_group_norm, 1, SIDE, SIDE},
        {"quantized_softmax", run_softmax, 1, SIDE, SIDE},
    };
    for (int i = 0; i < COUNT(cases); i++)
        for (int last = 0; last < 2 && bench_wants(b, cases[i].name); last++) {
            fixture *f = &b->data;
            int64_t x_strides[4], out_strides[4];
            job j = {.x = images(f, cases[i].x_side, last, x_strides),
                     .out = images(f, cases[i].out_side, last, out_strides),
                     .table = random_bytes(f, BEVEL_UINT8, SHAPE(BEVEL_LOOKUP_SIZE)),
                     .q = bevel_per_tensor(0.05F, 120)};
            if (cases[i].inputs > 1)
                j.other = images(f, cases[i].x_side, last, x_strides);
            bench_report(
                b, cases[i].name, last ? "32 MB, channels-last" : "32 MB, planes", MEMORY_BYTES,
                (double)(cases[i].inputs * byte_count(j.x) + byte_count(j.out)), cases[i].run, &j);
            clear_fixture(f);
        }
}
