#include "bench.h"

enum { VALUES = 4 << 20 };

static bevel_status run_uniform(bevel_context *context, const void *out) {
    const bevel_draw at = bevel_draw_at(1, 0);
    return bevel_random_uniform(context, &at, 0, 1, out, NULL);
}

static bevel_status run_normal(bevel_context *context, const void *out) {
    const bevel_draw at = bevel_draw_at(1, 0);
    return bevel_random_normal(context, &at, 0, 1, out, NULL);
}

void bench_random(bench *b) {
    const bevel_tensor *out = blank(&b->data, BEVEL_FLOAT32, SHAPE(VALUES));
    if (bench_wants(b, "random_uniform"))
        bench_report(b, "random_uniform", "4 Mi float32", MEMORY_BYTES, 4.0 * VALUES, run_uniform,
                     out);
    if (bench_wants(b, "random_normal"))
        bench_report(b, "random_normal", "4 Mi float32", MEMORY_BYTES, 4.0 * VALUES, run_normal,
                     out);
    clear_fixture(&b->data);
}
