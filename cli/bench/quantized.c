#include <inttypes.h>
#include <stdio.h>

#include "bench.h"

typedef struct job {
    const bevel_tensor *x, *out;
    bevel_quantization q;
    bevel_linear *linear;
} job;

static bevel_status run_quantize(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_quantize(context, j->x, &j->q, j->out);
}

static bevel_status run_dequantize(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_dequantize(context, j->out, &j->q, j->x);
}

static bevel_status run_static(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_linear_static(context, j->linear, j->x, &j->q, NULL, &j->q, j->out);
}

static bevel_status run_dynamic(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_linear_dynamic(context, j->linear, j->x, NULL, j->out);
}

static void bench_conversion(bench *b, const char *name,
                             bevel_status (*run)(bevel_context *, const void *)) {
    if (!bench_wants(b, name))
        return;
    const int64_t count = 32 << 20; /* well past the caches, like the ceiling's */
    const job j = {.x = random_floats(&b->data, -1, 1, SHAPE(count)),
                   .out = random_bytes(&b->data, BEVEL_UINT8, SHAPE(count)),
                   .q = bevel_per_tensor(0.01F, 128)};
    bench_report(b, name, "32 Mi elements", MEMORY_BYTES, 5.0 * (double)count, run, &j);
    clear_fixture(&b->data);
}

static void bench_linear(bench *b, bool dynamic, int64_t m, int64_t n, int64_t k) {
    const char *name = dynamic ? "linear_dynamic" : "linear_static";
    if (!bench_wants(b, name))
        return;
    fixture *f = &b->data;
    job j = {.x = dynamic ? random_floats(f, -1, 1, SHAPE(m, k))
                          : random_bytes(f, BEVEL_UINT8, SHAPE(m, k)),
             .out = blank(f, dynamic ? BEVEL_FLOAT32 : BEVEL_UINT8, SHAPE(m, n)),
             .q = bevel_per_tensor(0.05F, 120)};
    const bevel_quantization weight_q =
        bevel_per_channel(random_floats(f, 1e-4F, 1e-3F, SHAPE(n)), NULL, 0);
    must(b->context, bevel_linear_create(b->context, random_weights(f, BEVEL_INT8, SHAPE(n, k)),
                                         &weight_q, random_floats(f, -1, 1, SHAPE(n)), &j.linear));
    char description[80];
    snprintf(description, sizeof description, "M %" PRId64 ", N %" PRId64 ", K %" PRId64, m, n, k);
    bench_report(b, name, description, INT8_OPERATIONS, 2.0 * (double)(m * n * k),
                 dynamic ? run_dynamic : run_static, &j);
    bevel_linear_destroy(j.linear);
    clear_fixture(f);
}

void bench_quantized(bench *b) {
    static const int64_t batches[] = {1, 4, 16, 128, 512};
    static const int64_t layers[][2] = {{384, 384}, {3072, 768}, {768, 3072}};
    bench_conversion(b, "quantize", run_quantize);
    bench_conversion(b, "dequantize", run_dequantize);
    for (int dynamic = 0; dynamic < 2; dynamic++)
        for (int layer = 0; layer < COUNT(layers); layer++)
            for (int batch = 0; batch < COUNT(batches); batch++)
                bench_linear(b, dynamic, batches[batch], layers[layer][0], layers[layer][1]);
}
