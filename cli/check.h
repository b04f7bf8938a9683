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
} trial;

typedef struct check {
    const char *name;
    int trials;
    void (*run)(trial *t);
} check;

__attribute__((format(printf, 2, 3))) void describe(trial *t, const char *format, ...);

/* Bit for bit, except that one float32 NaN is as good as another. */
void expect_same(trial *t, const bevel_tensor *actual, const bevel_tensor *expected);

/* Within that many roundings, in the type of `actual`, of the largest value expected. */
void expect_close(trial *t, const bevel_tensor *actual, const bevel_tensor *expected,
                  double roundings);

/* Each list ends with a check without a name. */
extern const check deform_checks[], embedding_checks[], jagged_checks[], quantized_checks[],
    quantized_conv_checks[], quantized_operators_checks[], random_checks[];

#endif
