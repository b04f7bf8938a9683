/* What a test may read and set in a driver's double, which exports it as `double_controls`. */
#ifndef DOUBLE_CONTROLS_H
#define DOUBLE_CONTROLS_H

#include <stdint.h>

/* Stream handles are 0, 1 and 2. None waits for another unless told to, as with torch's. */
enum { DEVICE_COUNT = 2, STREAM_COUNT = 3 };

typedef struct device_limits {
    int threads, kernel_threads, groups, local_bytes;
    int64_t memory;
    int compute_capability, dynamic_local_bytes; /* on CUDA */
} device_limits;

typedef struct controls {
    device_limits limits[DEVICE_COUNT];
    int calls_until_failure; /* if it is positive */
    int failure;             /* the code to give then */
    const char *failed_call;
    int allocations, modules, events, programs; /* that are alive */
    int compilations, uploads, downloads, waits, pending;
    int launches[STREAM_COUNT], last_threads, last_groups;
    int last_advice, last_place;
    int64_t last_bytes;
    int driver_version, last_compiler; /* CUDA's, as 13000, and the major version of an NVRTC */
    char last_target[64];

    /* A capture in the vendors' global mode. Its end gives NULL if anything has broken it. */
    void (*begin_capture)(int device, int stream);
    struct graph *(*end_capture)(void);
    void (*replay)(const struct graph *graph, int stream);
    void (*destroy_graph)(struct graph *graph);
} controls;

/* For callers who cannot read this header. */
int launches_on(int stream);
int uploads_and_waits(void);
void begin_capture(int device, int stream);
struct graph *end_capture(void);
void replay(const struct graph *graph, int stream);
void destroy_graph(struct graph *graph);

#endif
