#include "machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* The second is as cramped as any device that a kernel must run on. */
controls double_controls = {
    .limits = {{1024, 1024, INT32_MAX, 48 << 10, INT64_C(1) << 30, 80, 163 << 10},
               {128, 64, 3, 32 << 10, 64 << 20, 90, 32 << 10}},
    .driver_version = 13000,
    .begin_capture = begin_capture,
    .end_capture = end_capture,
    .replay = replay,
    .destroy_graph = destroy_graph};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool initialized;

int launches_on(int stream) { return double_controls.launches[stream]; }

int uploads_and_waits(void) { return double_controls.uploads + double_controls.waits; }

void violation(const char *what) {
    fprintf(stderr, "driver double: %s\n", what);
    abort();
}

bool enter_call(const char *name) {
    pthread_mutex_lock(&lock);
    if (double_controls.calls_until_failure <= 0 || --double_controls.calls_until_failure > 0)
        return false;
    double_controls.failed_call = name;
    return true;
}

int leave_call(int code) {
    pthread_mutex_unlock(&lock);
    return code;
}

int initialize(unsigned flags) {
    initialized = flags == 0;
    return initialized ? 0 : INVALID_VALUE;
}

int check_device(int device) {
    return !initialized                           ? NOT_INITIALIZED
           : device < 0 || device >= DEVICE_COUNT ? INVALID_DEVICE
                                                  : 0;
}

const char *describe_error(int code) {
    return code == OUT_OF_MEMORY ? "the double is out of memory" : "the double refuses";
}
