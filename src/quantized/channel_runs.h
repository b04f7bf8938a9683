/* A dense tensor as a series of runs, for kernels with per-channel constants. A run is one
 * channel's plane. Where planes are too short to fill vectors, a run is instead several whole
 * periods of the channels, and the constants are expanded to one for each of its elements. */
#pragma once

#include "core/axes.h"

typedef struct bv_channel_runs {
    int64_t elements, length; /* of the tensor, and of a run */
    int64_t period;           /* runs until the constants repeat */
    int64_t repeats;          /* periods of the channels in an expanded run, or 0 */
} bv_channel_runs;

/* An expanded run is `longest` at most, unless one period is longer. */
bv_channel_runs bv_channel_runs_of(bv_split_shape shape, int64_t longest);

/* `count` elements from `at`, whose constants start at `index`. */
typedef struct bv_channel_run {
    int64_t at, count, index;
} bv_channel_run;

/* These walk [begin, end), which is not empty, until a run has a count of 0. */
static inline bv_channel_run bv_first_run(const bv_channel_runs *runs, int64_t begin, int64_t end) {
    const int64_t within = begin % runs->length;
    return (bv_channel_run){begin, bv_min(runs->length - within, end - begin),
                            runs->repeats ? within : begin / runs->length % runs->period};
}

static inline bv_channel_run bv_next_run(const bv_channel_runs *runs, bv_channel_run run,
                                         int64_t end) {
    const int64_t at = run.at + run.count;
    return (bv_channel_run){at, bv_min(runs->length, end - at),
                            run.index + 1 < runs->period ? run.index + 1 : 0};
}

/* Writes `inner` copies of each channel's 4-byte constant, `repeats` times over. */
void bv_repeat_channels(const void *constants, bv_split_shape shape, int64_t repeats, void *to);

/* If the runs are expanded, swaps the array of 4-byte constants that `pointer` is the address of
 * for its padded expansion in scratch. */
bevel_status bv_expand_channels(bevel_context *context, const bv_channel_runs *runs,
                                bv_split_shape shape, void *pointer);
