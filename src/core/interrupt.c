#include "core/interrupt.h"

#include "core/context.h"

void bevel_context_set_interrupt(bevel_context *context, bevel_interrupt interrupt, void *user) {
    if (context)
        context->interrupt = (bv_interrupt){interrupt, user, 0};
}

bevel_status bv_poll_interrupt(bevel_context *context) {
    bv_interrupt *interrupt = &context->interrupt;
    interrupt->unpolled_bytes = 0;
    if (interrupt->ask && interrupt->ask(interrupt->user))
        return BV_FAIL(context, BEVEL_ERROR_INTERRUPTED, "the call was interrupted");
    return BEVEL_OK;
}

bevel_status bv_note_work(bevel_context *context, int64_t bytes) {
    context->interrupt.unpolled_bytes += bytes;
    return context->interrupt.unpolled_bytes < BV_SLICE_BYTES ? BEVEL_OK
                                                              : bv_poll_interrupt(context);
}

typedef struct slice {
    int64_t first; /* task or item */
    bv_task_function run_task;
    bevel_range_function run_range;
    void *job;
} slice;

static void run_task(void *argument, int64_t task, int worker) {
    const slice *s = argument;
    s->run_task(s->job, s->first + task, worker);
}

static void run_range(int64_t begin, int64_t end, void *argument) {
    const slice *s = argument;
    s->run_range(s->first + begin, s->first + end, s->job);
}

static int64_t tasks_per_slice(int workers, int64_t task_bytes) {
    return workers * bv_ceil_div(BV_SLICE_BYTES, bv_max(task_bytes, 1));
}

bevel_status bv_parallel_interruptible(bevel_context *context, int workers, int64_t tasks,
                                       int64_t task_bytes, bv_task_function function, void *job) {
    const int64_t step = tasks_per_slice(workers, task_bytes);
    for (slice s = {.run_task = function, .job = job}; s.first < tasks; s.first += step) {
        if (s.first > 0)
            BV_TRY(bv_poll_interrupt(context));
        bv_parallel(context, workers, bv_min(step, tasks - s.first), run_task, &s);
    }
    return BEVEL_OK;
}

bevel_status bv_parallel_ranges_interruptible(bevel_context *context, int64_t count, int64_t grain,
                                              int64_t item_bytes, bevel_range_function function,
                                              void *job) {
    const int64_t step = grain * tasks_per_slice(context->threads, grain * item_bytes);
    for (slice s = {.run_range = function, .job = job}; s.first < count; s.first += step) {
        if (s.first > 0)
            BV_TRY(bv_poll_interrupt(context));
        bv_parallel_ranges(context, bv_min(step, count - s.first), grain, run_range, &s);
    }
    return BEVEL_OK;
}
