#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "machine.h"

enum { MOST_PARAMETER_BYTES = 4096 };

typedef struct stream stream;

/* A moment in a stream's life. */
typedef struct event {
    stream *stream;
    int64_t enqueued;
} event;

typedef struct command {
    struct command *next;
    enum { COPY, FILL, LAUNCH, AWAIT } kind;
    void *to, *owned;
    const void *from;
    size_t bytes;
    int value;
    const struct kernel *kernel;
    unsigned groups, threads;
    event awaited;
} command;

struct stream {
    command *first, *last;
    int64_t enqueued, done;
};

static stream streams[DEVICE_COUNT][STREAM_COUNT];

static int find_stream(void *handle, stream **found) {
    if (current_device() < 0 || (uintptr_t)handle >= STREAM_COUNT)
        return current_device() < 0 ? INVALID_CONTEXT : INVALID_HANDLE;
    *found = &streams[current_device()][(uintptr_t)handle];
    return 0;
}

/* `owned` is copied now, as a driver stages pageable memory and parameters. */
static int enqueue(void *handle, bool is_valid, command c) {
    stream *s;
    const int code = find_stream(handle, &s);
    if (code || !is_valid)
        return code ? code : INVALID_VALUE;
    if (c.owned)
        c.from = c.owned = memcpy(malloc(c.bytes), c.owned, c.bytes);
    command *kept = malloc(sizeof *kept);
    *kept = c;
    *(s->first ? &s->last->next : &s->first) = kept;
    s->last = kept;
    s->enqueued++;
    double_controls.pending++;
    return 0;
}

// NOLINTNEXTLINE(misc-no-recursion): a stream may wait for another
static void run_until(event moment) {
    stream *s = moment.stream;
    while (s && s->done < moment.enqueued) {
        command *c = s->first;
        s->first = c->next;
        s->done++;
        double_controls.pending--;
        if (c->kind == COPY)
            memcpy(c->to, c->from, c->bytes);
        else if (c->kind == FILL)
            memset(c->to, c->value, c->bytes);
        else if (c->kind == LAUNCH)
            run_grid(c->kernel, c->groups, c->threads, c->from);
        else
            run_until(c->awaited);
        free(c->owned);
        free(c);
    }
}

int upload(void *to, const void *from, size_t bytes, void *handle) {
    return enqueue(handle, is_on_device(to, bytes),
                   (command){.kind = COPY, .to = to, .owned = (void *)from, .bytes = bytes});
}

int download(void *to, const void *from, size_t bytes, void *handle) {
    double_controls.downloads++;
    return enqueue(handle, is_on_device(from, bytes),
                   (command){.kind = COPY, .to = to, .from = from, .bytes = bytes});
}

int copy_on_device(void *to, const void *from, size_t bytes, void *handle) {
    const size_t apart = (size_t)llabs((const char *)to - (const char *)from);
    return enqueue(handle, is_on_device(to, bytes) && is_on_device(from, bytes) && apart >= bytes,
                   (command){.kind = COPY, .to = to, .from = from, .bytes = bytes});
}

int fill(void *address, int value, size_t bytes, void *handle) {
    return enqueue(handle, is_on_device(address, bytes),
                   (command){.kind = FILL, .to = address, .value = value, .bytes = bytes});
}

int launch(void *function, const unsigned grid[3], const unsigned block[3], unsigned shared,
           void *handle, const void *packed, size_t size) {
    const module *m = function;
    const device_limits *limits = &double_controls.limits[m->device];
    if (m->device != current_device())
        return INVALID_HANDLE;
    if (grid[1] != 1 || grid[2] != 1 || block[1] != 1 || block[2] != 1 || shared != 0)
        violation("the double runs only one dimension, and no dynamic shared memory");
    if (block[0] <= (unsigned)limits->threads && block[0] > (unsigned)function_threads(m))
        return OUT_OF_RESOURCES;
    const bool is_valid = grid[0] > 0 && grid[0] <= (unsigned)limits->groups && block[0] > 0 &&
                          block[0] <= (unsigned)limits->threads &&
                          function_local_bytes(m) <= limits->local_bytes && packed &&
                          size == m->kernel->parameter_bytes && size <= MOST_PARAMETER_BYTES;
    const int code = enqueue(handle, is_valid,
                             (command){.kind = LAUNCH,
                                       .owned = (void *)packed,
                                       .bytes = size,
                                       .kernel = m->kernel,
                                       .groups = grid[0],
                                       .threads = block[0]});
    if (code == 0)
        double_controls.launches[(uintptr_t)handle]++;
    double_controls.last_groups = (int)grid[0];
    double_controls.last_threads = (int)block[0];
    return code;
}

int wait_for_stream(void *handle) {
    stream *s;
    const int code = find_stream(handle, &s);
    double_controls.waits++;
    if (code || !s->first)
        return code;
    open_memory(current_device(), true);
    run_until((event){s, s->enqueued});
    open_memory(current_device(), false);
    return 0;
}

/* The last stream first, so that an order which nobody asked for does not happen by luck. */
int wait_for_device(void) {
    int code = 0;
    for (uintptr_t handle = STREAM_COUNT; handle-- > 0 && !code;)
        code = wait_for_stream((void *)handle); // NOLINT(performance-no-int-to-ptr)
    return code;
}

bool is_idle(int device) {
    for (int i = 0; i < STREAM_COUNT; i++)
        if (streams[device][i].first)
            return false;
    return true;
}

int create_event(void **handle) {
    if (current_device() < 0)
        return INVALID_CONTEXT;
    *handle = calloc(1, sizeof(event));
    double_controls.events++;
    return 0;
}

int record_event(void *handle, void *stream_handle) {
    stream *s;
    const int code = find_stream(stream_handle, &s);
    if (code == 0)
        *(event *)handle = (event){s, s->enqueued};
    return code;
}

int await_event(void *stream_handle, void *handle) {
    return enqueue(stream_handle, true, (command){.kind = AWAIT, .awaited = *(event *)handle});
}

int destroy_event(void *handle) {
    free(handle);
    double_controls.events--;
    return 0;
}
