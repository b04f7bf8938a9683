/* A check draws one case from its fixture, runs it on a tier, and compares the result with that of
 * the reference or with a formula of its own. */
#ifndef BEVEL_CLI_CHECK_H
#define BEVEL_CLI_CHECK_H

#include "fixture.h"

typedef struct trial {
    int index;
    fixture data;
    bevel_context *tier;
    bevel_context *reference; /* the scalar tier, on one thread */
    char description[200];    /* of the case, for a failure's report */
    bool failed;
    bevel_device device; /* that `tier` is to run on */
    bool small;          /* a simulator runs the case, at a few million instructions a second */
    char message[512];   /* of the last outcome */
    struct twin {
        bevel_buffer *buffer;
        bevel_tensor whole, host;
    } twins[MOST_FIXTURE_TENSORS];
    bevel_tensor views[2 * MOST_FIXTURE_TENSORS];
    int view_count;
} trial;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): lists leave out the last field */
typedef struct check {
    const char *name;
    int trials;
    void (*run)(trial *t);
    int gpu_trials; /* 0 without a GPU kernel. With `small`, a quarter of them run */
} check;

bool on_gpu(const trial *t);

/* A fixture's tensor, or any view of one, as an argument of the call under test: itself on the CPU,
 * and otherwise a copy on the device. NULL stays NULL. */
const bevel_tensor *placed(trial *t, const bevel_tensor *tensor);

/* Takes the status of that call, waits for the device and copies all that was placed back. Gives
 * the status, or that of the wait. */
bevel_status outcome(trial *t, bevel_status status);

/* Likewise, and fails the trial unless that is BEVEL_OK. */
void finish(trial *t, bevel_status status);

/* Likewise, unless it is `expected` with a message that holds `words`. */
void expect_refusal(trial *t, bevel_status status, bevel_status expected, const char *words);

__attribute__((format(printf, 2, 3))) void describe(trial *t, const char *format, ...);

/* Bit for bit, except that one float32 NaN is as good as another. */
void expect_same(trial *t, const bevel_tensor *actual, const bevel_tensor *expected);

/* Within that many roundings, in the type of `actual`, of the largest value expected. */
void expect_close(trial *t, const bevel_tensor *actual, const bevel_tensor *expected,
                  double roundings);

/* Each list ends with a check without a name. */
extern const check copy_checks[], deform_checks[], embedding_checks[],
    embedding_collections_checks[], jagged_checks[], jagged_skew_checks[], model_checks[],
    quantized_checks[], quantized_conv_checks[], quantized_operators_checks[], random_checks[];

#endif
