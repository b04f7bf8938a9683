/* What the checks of the deformable family share. */
#ifndef BEVEL_CLI_CHECK_DEFORM_H
#define BEVEL_CLI_CHECK_DEFORM_H

#include "check.h"

/* The tensors of an operator, or their gradients. Among those given, `out` is grad_out. */
typedef struct tensors {
    const bevel_tensor *input, *offset, *mask, *weight, *bias, *out;
} tensors;

tensors results_for(fixture *f, const tensors *given, bool zeroed_doubles);

/* Forward, and backward if `given` has an `out`. */
void run_conv(trial *t, const tensors *given, const bevel_window *window, const tensors *results);

/* Runs it again with every image channels-last in memory, and in some trials unaligned. Expects the
 * bits of `results`. */
void expect_same_channels_last(trial *t, const tensors *given, const bevel_window *window,
                               const tensors *results);

void check_probes(trial *t);
void check_ones(trial *t);
void check_range(trial *t);

#endif
