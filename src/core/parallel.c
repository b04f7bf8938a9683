#include "core/parallel.h"

#include "core/context.h"

typedef struct task_loop {
    bv_task_queue *queues;
    int workers;
    bv_task_function function;
    void *job;
    uint64_t float_mode; /* the caller's, so that no result depends on which thread took a task */
} task_loop;

static void drain(const task_loop *loop, bv_task_queue *queue, int worker) {
    while (atomic_load_explicit(&queue->next, memory_order_relaxed) < queue->end) {
        const int64_t task = atomic_fetch_add_explicit(&queue->next, 1, memory_order_relaxed);
        if (task < queue->end)
            loop->function(loop->job, task, worker);
    }
}

/* One worker visits every queue, so it stands for all those of its range. */
static void run_worker(int64_t begin, int64_t end, void *argument) {
    const task_loop *loop = argument;
    const uint64_t own_mode = bv_float_mode();
    if (own_mode != loop->float_mode)
        bv_set_float_mode(loop->float_mode);
    for (int i = 0; i < loop->workers && begin < end; i++)
        drain(loop, &loop->queues[(begin + i) % loop->workers], (int)begin);
    if (own_mode != loop->float_mode)
        bv_set_float_mode(own_mode);
}

int bv_workers(const bevel_context *context, int64_t work, int64_t grain) {
    return (int)bv_clamp(work / grain, 1, context->threads);
}

void bv_parallel(bevel_context *context, int workers, int64_t tasks, bv_task_function function,
                 void *job) {
    workers = (int)bv_min(workers, tasks);
    if (workers <= 1) {
        for (int64_t task = 0; task < tasks; task++)
            function(job, task, 0);
        return;
    }
    for (int i = 0; i < workers; i++) {
        atomic_init(&context->queues[i].next, bv_part_begin(tasks, workers, i));
        context->queues[i].end = bv_part_begin(tasks, workers, i + 1);
    }
    task_loop loop = {context->queues, workers, function, job, bv_float_mode()};
    if (context->executor && context->executor_epoch == bv_fork_epoch())
        context->executor(context->executor_user, workers, run_worker, &loop);
    else
        bv_pool_run(context->pool, workers, run_worker, &loop);
}

typedef struct range_loop {
    int64_t count, grain;
    bevel_range_function function;
    void *job;
} range_loop;

static void run_range(void *job, int64_t task, int worker) {
    const range_loop *loop = job;
    const int64_t begin = task * loop->grain;
    loop->function(begin, begin + bv_min(loop->grain, loop->count - begin), loop->job);
}

void bv_parallel_ranges(bevel_context *context, int64_t count, int64_t grain,
                        bevel_range_function function, void *job) {
    range_loop loop = {count, grain, function, job};
    if (count > 0 && count <= grain)
        function(0, count, job);
    else
        bv_parallel(context, bv_workers(context, count, grain), bv_ceil_div(count, grain),
                    run_range, &loop);
}

bv_schedule bv_even_schedule(const bevel_context *context, int64_t count, int64_t share,
                             int64_t most, int64_t unit) {
    if (count <= bv_min(share, most)) /* which spares a tiny call the divisions */
        return (bv_schedule){1, count, bv_max(count, 1)};
    const int workers = bv_workers(context, count, bv_max(share, 1));
    const int64_t units =
        bv_even_block(bv_ceil_div(bv_ceil_div(count, unit), workers), bv_max(most / unit, 1), 1);
    return (bv_schedule){workers, count, units * unit};
}

typedef struct block_loop {
    int64_t count, block;
    bv_block_function function;
    void *job;
} block_loop;

static void run_block(void *argument, int64_t task, int worker) {
    const block_loop *loop = argument;
    const int64_t begin = task * loop->block;
    loop->function(loop->job, begin, bv_min(begin + loop->block, loop->count), worker);
}

void bv_parallel_blocks(bevel_context *context, bv_schedule schedule, bv_block_function function,
                        void *job) {
    block_loop loop = {schedule.count, schedule.block, function, job};
    if (loop.count > 0 && loop.count <= loop.block)
        function(job, 0, loop.count, 0);
    else
        bv_parallel(context, schedule.workers, bv_ceil_div(loop.count, loop.block), run_block,
                    &loop);
}
