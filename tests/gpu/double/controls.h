/* What a test may read and set in a driver's double, which exports it as `double_controls`. */
#ifndef DOUBLE_CONTROLS_H
#define DOUBLE_CONTROLS_H

#include <stdint.h>

enum { DEVICE_COUNT = 2, STREAM_COUNT = 3 }; /* stream handles are 0, 1 and 2 */

typedef struct device_limits {
    int threads, kernel_threads, groups, local_bytes;
    int64_t memory;
} device_limits;

typedef struct controls {
    device_limits limits[DEVICE_COUNT];
    int calls_until_failure; /* if it is positive */
    int failure;             /* the code to give then */
    const char *failed_call;
    int allocations, modules, events, programs; /* that are alive */
    int compilations, downloads, waits, pending;
    int launches[STREAM_COUNT], last_threads, last_groups;
    int last_advice, last_place;
    int64_t last_bytes;
} controls;

/* For callers who cannot read this header. */
int launches_on(int stream);

#endif
