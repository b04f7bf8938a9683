#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "machine.h"

enum { GLOBAL_MODE, THREAD_MODE, RELAXED_MODE };
enum { NOT_CAPTURING, CAPTURING, INVALIDATED };

typedef struct stream stream;

/* A moment in a stream's life. */
typedef struct event {
    stream *stream;
    int64_t enqueued;
    bool is_captured;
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

typedef struct graph {
    stream commands;
    int device;
} graph;

static stream streams[DEVICE_COUNT][STREAM_COUNT];

static struct {
    const stream *stream; /* NULL if there is none */
    graph *graph;
    bool is_broken;
} capture;
static _Thread_local int capture_mode;

static int break_capture(int code) {
    capture.is_broken = true;
    return code;
}

static int find_stream(void *handle, stream **found) {
    if (current_device() < 0 || (uintptr_t)handle >= STREAM_COUNT)
        return current_device() < 0 ? INVALID_CONTEXT : INVALID_HANDLE;
    *found = &streams[current_device()][(uintptr_t)handle];
    return 0;
}

/* `owned` is copied now, as a driver stages pageable memory and parameters. */
static void append(stream *s, command c) {
    if (c.owned)
        c.from = c.owned = memcpy(malloc(c.bytes), c.owned, c.bytes);
    command *kept = malloc(sizeof *kept);
    *kept = c;
    kept->next = NULL;
    *(s->first ? &s->last->next : &s->first) = kept;
    s->last = kept;
    s->enqueued++;
}

static int enqueue(void *handle, bool is_valid, command c) {
    stream *s;
    const int code = find_stream(handle, &s);
    if (code || !is_valid)
        return code ? code : INVALID_VALUE;
    if (s == capture.stream && capture.is_broken)
        return CAPTURE_INVALIDATED;
    append(s == capture.stream ? &capture.graph->commands : s, c);
    double_controls.pending += s != capture.stream;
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

/* A graph keeps only the address of the source. */
int upload(void *to, const void *from, size_t bytes, void *handle) {
    stream *s;
    double_controls.uploads++;
    if (find_stream(handle, &s) == 0 && s == capture.stream)
        return enqueue(handle, is_on_device(to, bytes),
                       (command){.kind = COPY, .to = to, .from = from, .bytes = bytes});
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
    if (grid[1] != 1 || grid[2] != 1 || block[1] != 1 || block[2] != 1)
        violation("the double runs only one dimension");
    if (shared != (unsigned)function_dynamic_bytes(m))
        violation("a launch does not have the dynamic shared memory of its kernel");
    if (block[0] <= (unsigned)limits->threads && block[0] > (unsigned)function_threads(m))
        return OUT_OF_RESOURCES;
    const bool is_valid = grid[0] > 0 && grid[0] <= (unsigned)limits->groups && block[0] > 0 &&
                          block[0] <= (unsigned)limits->threads &&
                          function_local_bytes(m) <= limits->local_bytes && packed &&
                          size == m->kernel->parameter_bytes && size <= most_parameter_bytes &&
                          shared <= (unsigned)m->allowed_dynamic_bytes;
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
    if (!code && s == capture.stream)
        return break_capture(CAPTURE_UNSUPPORTED);
    if (code || !s->first)
        return code;
    open_memory(current_device(), true);
    run_until((event){s, s->enqueued, false});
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
        *(event *)handle = (event){s, s->enqueued, s == capture.stream};
    return code;
}

/* A stream that waits for a captured event joins the capture, which here nothing would end. */
int await_event(void *stream_handle, void *handle) {
    stream *s = NULL;
    find_stream(stream_handle, &s);
    if (((event *)handle)->is_captured)
        return break_capture(0);
    if (s && s == capture.stream)
        return break_capture(CAPTURE_ISOLATION);
    return enqueue(stream_handle, true, (command){.kind = AWAIT, .awaited = *(event *)handle});
}

int destroy_event(void *handle) {
    free(handle);
    double_controls.events--;
    return 0;
}

/* ---- Graphs ---- */

int capture_status(void *handle, int *status) {
    stream *s;
    const int code = find_stream(handle, &s);
    if (code == 0)
        *status = s != capture.stream ? NOT_CAPTURING : capture.is_broken ? INVALIDATED : CAPTURING;
    return code;
}

int exchange_capture_mode(int *mode) {
    const int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

int check_capture_mode(void) {
    return capture.stream && capture_mode != RELAXED_MODE ? break_capture(CAPTURE_UNSUPPORTED) : 0;
}

void begin_capture(int device, int stream) {
    if (capture.stream || stream == 0)
        violation("only one stream can be captured at a time, and not the default one");
    capture.stream = &streams[device][stream];
    capture.graph = calloc(1, sizeof *capture.graph);
    capture.graph->device = device;
    capture.is_broken = false;
}

graph *end_capture(void) {
    capture.stream = NULL;
    if (!capture.is_broken)
        return capture.graph;
    destroy_graph(capture.graph);
    return NULL;
}

void replay(const graph *g, int stream) {
    for (const command *c = g->commands.first; c; c = c->next) {
        append(&streams[g->device][stream], *c);
        double_controls.pending++;
    }
}

void destroy_graph(graph *g) {
    for (command *c; (c = g->commands.first);) {
        g->commands.first = c->next;
        free(c->owned);
        free(c);
    }
    free(g);
}
