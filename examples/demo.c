/* Quantizes a small generated network, runs it in int8, and checks it against float32. */
#include <bevel/bevel.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BATCH = 64, LAYERS = 4, WIDEST = 1024, REPEATS = 200 };
static const int64_t widths[LAYERS + 1] = {256, WIDEST, 512, 256, 16};

static float weights[LAYERS][WIDEST * WIDEST], biases[LAYERS][WIDEST];
static float input[BATCH * WIDEST], in_float[2][BATCH * WIDEST], in_int8[2][BATCH * WIDEST];

static void check(const bevel_context *context, bevel_status status) {
    if (status != BEVEL_OK) {
        fprintf(stderr, "demo: %s\n", bevel_context_message(context));
        exit(EXIT_FAILURE);
    }
}

/* Bell-shaped values with this standard deviation. */
static void fill(float *values, int64_t count, float deviation) {
    static uint32_t state = 1;
    for (int64_t i = 0; i < count; i++) {
        values[i] = -6 * deviation;
        for (int term = 0; term < 12; term++) {
            state = state * 1664525 + 1013904223;
            values[i] += (float)state * 0x1p-32F * deviation;
        }
    }
}

static bevel_linear *quantize_layer(bevel_context *context, int layer) {
    static int8_t codes[WIDEST * WIDEST];
    float scales[WIDEST];
    int32_t zero_points[WIDEST];
    const int64_t shape[] = {widths[layer + 1], widths[layer]};
    const bevel_tensor weight = bevel_dense(weights[layer], BEVEL_FLOAT32, 2, shape);
    const bevel_tensor code = bevel_dense(codes, BEVEL_INT8, 2, shape);
    const bevel_tensor scale = bevel_dense(scales, BEVEL_FLOAT32, 1, shape);
    const bevel_tensor zero_point = bevel_dense(zero_points, BEVEL_INT32, 1, shape);
    const bevel_tensor bias = bevel_dense(biases[layer], BEVEL_FLOAT32, 1, shape);

    bevel_choice_options choice = bevel_choice_defaults();
    choice.dtype = BEVEL_INT8;
    choice.symmetric = choice.per_channel = true;
    check(context, bevel_choose_quantization(context, &weight, &choice, &scale, &zero_point));
    const bevel_quantization quantization = bevel_per_channel(&scale, &zero_point, 0);
    check(context, bevel_quantize(context, &weight, &quantization, &code));
    bevel_linear *linear;
    check(context, bevel_linear_create(context, &code, &quantization, &bias, &linear));
    return linear;
}

static const float *run_int8(bevel_context *context, bevel_linear *const layers[LAYERS]) {
    const float *x = input;
    for (int layer = 0; layer < LAYERS; x = in_int8[layer++ % 2]) {
        const int64_t x_shape[] = {BATCH, widths[layer]}, y_shape[] = {BATCH, widths[layer + 1]};
        const bevel_tensor from = bevel_dense(x, BEVEL_FLOAT32, 2, x_shape);
        const bevel_tensor to = bevel_dense(in_int8[layer % 2], BEVEL_FLOAT32, 2, y_shape);
        bevel_linear_options options = bevel_linear_defaults();
        options.relu = layer + 1 < LAYERS;
        check(context, bevel_linear_dynamic(context, layers[layer], &from, &options, &to));
    }
    return x;
}

static const float *run_float(void) {
    const float *x = input;
    for (int layer = 0; layer < LAYERS; x = in_float[layer++ % 2]) {
        const int64_t inputs = widths[layer], outputs = widths[layer + 1];
        for (int64_t i = 0; i < BATCH * outputs; i++) {
            float y = biases[layer][i % outputs];
            for (int64_t k = 0; k < inputs; k++)
                y += x[i / outputs * inputs + k] * weights[layer][i % outputs * inputs + k];
            in_float[layer % 2][i] = layer + 1 < LAYERS && y < 0 ? 0 : y;
        }
    }
    return x;
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(void) {
    bevel_context *context;
    check(NULL, bevel_context_create(NULL, &context));
    bevel_linear *layers[LAYERS];
    fill(input, BATCH * widths[0], 1);
    for (int layer = 0; layer < LAYERS; layer++) {
        fill(weights[layer], widths[layer] * widths[layer + 1], sqrtf(2.0F / (float)widths[layer]));
        fill(biases[layer], widths[layer + 1], 0.1F);
        layers[layer] = quantize_layer(context, layer);
    }

    const float *exact = run_float(), *quantized = run_int8(context, layers);
    double error = 0, size = 0;
    for (int64_t i = 0; i < BATCH * widths[LAYERS]; i++) {
        error += pow((double)quantized[i] - exact[i], 2);
        size += pow(exact[i], 2);
    }
    const double relative_error = sqrt(error / size), start = seconds();
    for (int repeat = 0; repeat < REPEATS; repeat++)
        run_int8(context, layers);

    printf("%d int8 layers on %s with %d thread(s)\n", LAYERS, bevel_context_isa(context),
           bevel_context_threads(context));
    printf("%.0f microseconds for a batch of %d\n", (seconds() - start) / REPEATS * 1e6, BATCH);
    const bool agrees = relative_error < 0.03;
    printf("%.2f%% RMS from float32: %s\n", 100 * relative_error, agrees ? "ok" : "FAILED");
    for (int layer = 0; layer < LAYERS; layer++)
        bevel_linear_destroy(layers[layer]);
    bevel_context_destroy(context);
    return agrees ? EXIT_SUCCESS : EXIT_FAILURE;
}
