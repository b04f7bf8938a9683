#include <inttypes.h>
#include <stdio.h>

#include "bench.h"

typedef struct job {
    bevel_tensor x, out, b;
    bevel_quantization q;
    bevel_conv *conv;
} job;

typedef struct layer {
    int64_t channels, columns, side, kernel, stride, groups;
} layer;

static bevel_status run_conv(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_conv_static(context, j->conv, &j->x, &j->q, NULL, &j->q, &j->out);
}

static bevel_status run_matmul(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_quantized_matmul(context, &j->x, &j->q, &j->b, &j->q, NULL, &j->q, &j->out);
}

/* The work is that of the plain sums, so Winograd's tiles may pass the ceiling by far. */
static void bench_conv(bench *b, layer l) {
    fixture *f = &b->data;
    const int64_t side = (l.side - 1) / l.stride + 1;
    job j = {.x = *random_bytes(f, BEVEL_UINT8, SHAPE(1, l.channels, l.side, l.side)),
             .out = *blank(f, BEVEL_UINT8, SHAPE(1, l.columns, side, side)),
             .q = bevel_per_tensor(0.05F, 120)};
    j.x.strides = (int64_t[]){0, 1, l.side * l.channels, l.channels};
    j.out.strides = (int64_t[]){0, 1, side * l.columns, l.columns};
    bevel_window window = bevel_window_defaults();
    for (int axis = 0; axis < 2; axis++) {
        window.stride[axis] = (int32_t)l.stride;
        window.padding_before[axis] = window.padding_after[axis] = (int32_t)l.kernel / 2;
    }
    const bevel_tensor *weight =
        random_weights(f, BEVEL_INT8, SHAPE(l.columns, l.channels / l.groups, l.kernel, l.kernel));
    const bevel_quantization weight_q =
        bevel_per_channel(random_floats(f, 1e-4F, 1e-3F, SHAPE(l.columns)), NULL, 0);
    must(b->context,
         bevel_conv_create(b->context, weight, &weight_q, random_floats(f, -1, 1, SHAPE(l.columns)),
                           &window, l.groups, &j.conv));
    char description[120];
    snprintf(description, sizeof description,
             "%" PRId64 ">%" PRId64 ", %" PRId64 " wide, k%" PRId64 " s%" PRId64 " G%" PRId64,
             l.channels, l.columns, l.side, l.kernel, l.stride, l.groups);
    bench_report(b, "quantized_conv", description, INT8_OPERATIONS,
                 2.0 * (double)(side * side * element_count(weight)), run_conv, &j);
    bevel_conv_destroy(j.conv);
    clear_fixture(f);
}

static void bench_matmul(bench *b, int64_t batch, int64_t m, int64_t n, int64_t k) {
    fixture *f = &b->data;
    const job j = {.x = *random_bytes(f, BEVEL_UINT8, SHAPE(batch, m, k)),
                   .b = *random_bytes(f, BEVEL_UINT8, SHAPE(batch, k, n)),
                   .out = *blank(f, BEVEL_UINT8, SHAPE(batch, m, n)),
                   .q = bevel_per_tensor(0.05F, 120)};
    char description[120];
    snprintf(description, sizeof description,
             "%" PRId64 " of M %" PRId64 ", N %" PRId64 ", K %" PRId64, batch, m, n, k);
    bench_report(b, "quantized_matmul", description, INT8_OPERATIONS,
                 2.0 * (double)(batch * m * n * k), run_matmul, &j);
    clear_fixture(f);
}

void bench_quantized_conv(bench *b) {
    static const layer layers[] = {{3, 64, 224, 7, 2, 1},    {64, 256, 56, 1, 1, 1},
                                   {1024, 256, 14, 1, 1, 1}, {128, 128, 28, 3, 1, 1},
                                   {512, 512, 14, 3, 2, 1},  {192, 192, 28, 3, 1, 192}};
    for (int i = 0; i < COUNT(layers) && bench_wants(b, "quantized_conv"); i++)
        bench_conv(b, layers[i]);
    if (bench_wants(b, "quantized_matmul")) {
        bench_matmul(b, 12, 128, 128, 64);
        bench_matmul(b, 1, 512, 512, 512);
    }
}
