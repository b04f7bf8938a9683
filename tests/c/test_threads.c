#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/parallel.h"
#include "support.h"

enum { TASKS = 1000, WORKERS = 4, M = 50, N = 100, K = 200 };

/* ThreadSanitizer otherwise stops a forked child that starts a thread. */
const char *__tsan_default_options(void) { return "die_after_fork=0"; } // NOLINT

typedef struct tally {
    int runs[TASKS];
    atomic_int busy[WORKERS], clashes;
} tally;

static void count_task(void *job, int64_t task, int worker) {
    tally *t = job;
    t->clashes += atomic_exchange(&t->busy[worker], 1);
    t->runs[task]++;
    t->busy[worker] = 0;
}

static bool runs_each_task_once(bevel_context *context, int tasks) {
    tally t = {0};
    bv_parallel(context, WORKERS, tasks, count_task, &t);
    for (int task = 0; task < TASKS; task++)
        if (t.runs[task] != (task < tasks))
            return false;
    return t.clashes == 0;
}

static void each_task_runs_once(void **state) {
    bevel_context *context = new_context(NULL, WORKERS);
    for (int tasks = 0; tasks <= TASKS; tasks++) {
        assert_true(runs_each_task_once(context, tasks));
        if (tasks % 100 == 0)
            usleep(2000); /* long enough for the helpers to fall asleep */
    }
    bevel_context_destroy(context);
}

static void meet(void *job, int64_t task, int worker) { pthread_barrier_wait(job); }

/* Returns only if all the workers run at once. */
static void gather_all_workers(bevel_context *context) {
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, WORKERS);
    bv_parallel(context, WORKERS, WORKERS, meet, &barrier);
    pthread_barrier_destroy(&barrier);
}

static void sleeping_helpers_wake(void **state) {
    bevel_context *context = new_context(NULL, WORKERS);
    for (int round = 0; round < 40; round++) {
        gather_all_workers(context);
        usleep(round * 10); /* before, at and after the end of their spin */
    }
    assert_true(runs_each_task_once(context, TASKS));
    bevel_context_destroy(context);
}

static void run_backwards(void *user, int64_t count, bevel_range_function body, void *argument) {
    ++*(int *)user;
    for (int64_t i = count; i > 0; i--)
        body(i - 1, i, argument);
}

static void a_child_keeps_the_pool_and_drops_the_executor(void **state) {
    bevel_context *context = new_context(NULL, WORKERS), *unused = new_context(NULL, WORKERS);
    gather_all_workers(context);
    gather_all_workers(unused);
    int lent_calls = 0, status;
    bevel_context_set_executor(context, run_backwards, &lent_calls);
    assert_true(runs_each_task_once(context, TASKS));
    assert_int_equal(lent_calls, 1);

    const pid_t child = fork();
    if (child == 0) {
        const bool works = runs_each_task_once(context, TASKS) && lent_calls == 1;
        gather_all_workers(context);
        bevel_context_destroy(context);
        bevel_context_destroy(unused);
        _exit(works ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    bevel_context_set_executor(context, NULL, NULL);
    gather_all_workers(context);
    bevel_context_destroy(context);
    bevel_context_destroy(unused);
}

typedef struct caller {
    pthread_t thread;
    bevel_context *context;
    const bevel_linear *linear;
    const float *x;
    float y[M * N];
    bool failed;
} caller;

static void *call_layer(void *argument) {
    caller *c = argument;
    for (int call = 0; call < 20; call++)
        c->failed |= bevel_linear_dynamic(c->context, c->linear, TENSOR(c->x, BEVEL_FLOAT32, M, K),
                                          NULL, TENSOR(c->y, BEVEL_FLOAT32, M, N)) != BEVEL_OK;
    return NULL;
}

static void callers_share_a_layer_and_get_the_same_bits(void **state) {
    static int8_t weight[N * K];
    static float x[M * K];
    static caller callers[6];
    for (int i = 0; i < N * K; i++)
        weight[i] = (int8_t)(i * 37);
    for (int i = 0; i < M * K; i++)
        x[i] = (float)(i * 13 % 101) - 30;
    bevel_context *maker = new_context(NULL, 1);
    bevel_linear *linear;
    assert_ok(bevel_linear_create(maker, TENSOR(weight, BEVEL_INT8, N, K), PER_TENSOR(0.1F, 3),
                                  NULL, &linear));
    bevel_context_destroy(maker);

    for (int i = 0; i < 6; i++) {
        callers[i] = (caller){.context = new_context(NULL, i + 1), .linear = linear, .x = x};
        assert_int_equal(pthread_create(&callers[i].thread, NULL, call_layer, &callers[i]), 0);
    }
    for (int i = 0; i < 6; i++) {
        pthread_join(callers[i].thread, NULL);
        assert_false(callers[i].failed);
        assert_memory_equal(callers[i].y, callers[0].y, sizeof callers[0].y);
        bevel_context_destroy(callers[i].context);
    }
    bevel_linear_destroy(linear);
}

int main(void) {
    alarm(120); /* a lost wake-up would otherwise hang */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once),
        cmocka_unit_test(sleeping_helpers_wake),
        cmocka_unit_test(a_child_keeps_the_pool_and_drops_the_executor),
        cmocka_unit_test(callers_share_a_layer_and_get_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
