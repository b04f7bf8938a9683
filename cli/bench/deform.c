#include <inttypes.h>
#include <stdio.h>

#include "bench.h"

typedef struct job {
    const bevel_tensor *input, *offset, *mask, *weight, *out;
    bevel_window window;
    bevel_deform_gradients gradients;
} job;

static bevel_status run_forward(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_deform_conv2d(context, j->input, j->offset, j->mask, j->weight, NULL, &j->window,
                               j->out);
}

static bevel_status run_backward(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_deform_conv2d_backward(context, j->out, j->input, j->offset, j->mask, j->weight,
                                        &j->window, &j->gradients);
}

static void bench_conv(bench *b, bool backward, int64_t c, int64_t o, int64_t side,
                       int64_t offset_groups) {
    const char *name = backward ? "deform_backward" : "deform_conv2d";
    if (!bench_wants(b, name))
        return;
    fixture *f = &b->data;
    job j = {.input = random_floats(f, -1, 1, SHAPE(1, c, side, side)),
             .offset = random_floats(f, -3, 3, SHAPE(1, 18 * offset_groups, side, side)),
             .mask = random_floats(f, 0, 1, SHAPE(1, 9 * offset_groups, side, side)),
             .weight = random_floats(f, -1, 1, SHAPE(o, c, 3, 3)),
             .out = random_floats(f, -1, 1, SHAPE(1, o, side, side)),
             .window = {sizeof j.window, {1, 1}, {1, 1}, {1, 1}, {1, 1}}};
    j.gradients = (bevel_deform_gradients){sizeof j.gradients,      blank_like(f, j.input),
                                           blank_like(f, j.offset), blank_like(f, j.mask),
                                           blank_like(f, j.weight), NULL};
    char description[120];
    snprintf(description, sizeof description,
             "%" PRId64 ">%" PRId64 ", %" PRId64 "x%" PRId64 ", D %" PRId64, c, o, side, side,
             offset_groups);
    bench_report(b, name, description, FLOAT32_OPERATIONS,
                 (backward ? 4.0 : 2.0) * (double)(9 * c * o * side * side),
                 backward ? run_backward : run_forward, &j);
    clear_fixture(f);
}

static const int64_t level_sizes[4][2] = {{64, 64}, {32, 32}, {16, 16}, {8, 8}};

static bevel_status run_attention(bevel_context *context, const void *argument) {
    const job *j = argument;
    const bevel_tensor levels = bevel_dense(level_sizes, BEVEL_INT64, SHAPE(4, 2));
    return bevel_deform_attention(context, j->input, &levels, j->offset, j->mask, j->out);
}

static bevel_status run_dcn(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_dcn(context, j->input, j->offset, j->mask, &j->window, NULL, j->out);
}

/* Each channel of a sample is four multiply-adds. */
static void bench_aggregation(bench *b) {
    fixture *f = &b->data;
    if (bench_wants(b, "deform_attention")) {
        const job j = {.input = random_floats(f, -1, 1, SHAPE(1, 5440, 8, 32)),
                       .offset = random_floats(f, 0, 1, SHAPE(1, 5440, 8, 4, 4, 2)),
                       .mask = random_floats(f, 0, 1, SHAPE(1, 5440, 8, 4, 4)),
                       .out = blank(f, BEVEL_FLOAT32, SHAPE(1, 5440, 256))};
        bench_report(b, "deform_attention", "5440 queries, 8 x 32", FLOAT32_OPERATIONS,
                     8.0 * 16 * (double)element_count(j.out), run_attention, &j);
    }
    if (bench_wants(b, "dcn")) {
        const job j = {.input = random_floats(f, -1, 1, SHAPE(1, 56, 56, 128)),
                       .offset = random_floats(f, -3, 3, SHAPE(1, 56, 56, 8, 9, 2)),
                       .mask = random_floats(f, 0, 1, SHAPE(1, 56, 56, 8, 9)),
                       .out = blank(f, BEVEL_FLOAT32, SHAPE(1, 56, 56, 128)),
                       .window = {sizeof j.window, {1, 1}, {1, 1}, {1, 1}, {1, 1}}};
        bench_report(b, "dcn", "56x56, 8 x 16", FLOAT32_OPERATIONS,
                     8.0 * 9 * (double)element_count(j.out), run_dcn, &j);
    }
    clear_fixture(f);
}

void bench_deform(bench *b) {
    for (int backward = 0; backward < 2; backward++) {
        bench_conv(b, backward, 64, 64, 128, 1);
        bench_conv(b, backward, 256, 256, 32, 1);
        bench_conv(b, backward, 128, 64, 96, 16);
    }
    bench_aggregation(b);
}
