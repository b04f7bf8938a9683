#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#ifndef _WIN32
#include <sys/wait.h>
#endif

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

static void meet(void *job, int64_t task, int worker) {
    atomic_int *missing = job;
    for (--*missing; *missing > 0;)
        sched_yield();
}

/* Returns only if all the workers run at once. */
static void gather_all_workers(bevel_context *context) {
    atomic_int missing = WORKERS;
    bv_parallel(context, WORKERS, WORKERS, meet, &missing);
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

#ifndef _WIN32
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
#endif

/* ---- Callers that share handles ---- */

enum { CALLERS = 6, CHANNELS = 32, SIDE = 12, IMAGE = CHANNELS * SIDE * SIDE, IDS = 2000 };

typedef struct shared {
    bevel_linear *linear;
    bevel_conv *conv, *depthwise;
    bevel_deform_conv *deformable;
    bevel_file *file;       /* of a table */
    bevel_network *network; /* in int8, so the first callers race to pack its weights */
    int8_t weight[N * K];
    float x[M * K];
    int32_t ids[IDS];
} shared;

typedef struct caller {
    pthread_t thread;
    bevel_context *context;
    const shared *shared;
    struct {
        float linear[M * N], images[3][IMAGE], bags[2 * K], network[M * N];
    } results;
    bool failed;
} caller;

static bool call_each_handle(caller *c) {
    const shared *s = c->shared;
    const bevel_tensor *image = TENSOR(s->x, BEVEL_FLOAT32, 1, CHANNELS, SIDE, SIDE);
    bevel_tensor out[3];
    for (int i = 0; i < 3; i++)
        out[i] = bevel_dense(c->results.images[i], BEVEL_FLOAT32, 4, image->shape);
    bevel_table table = bevel_float_table((bevel_tensor){0});
    int64_t tables;
    return !bevel_linear_dynamic(c->context, s->linear, TENSOR(s->x, BEVEL_FLOAT32, M, K), NULL,
                                 TENSOR(c->results.linear, BEVEL_FLOAT32, M, N)) &&
           !bevel_conv_dynamic(c->context, s->conv, image, NULL, &out[0]) &&
           !bevel_conv_dynamic(c->context, s->depthwise, image, NULL, &out[1]) &&
           !bevel_deform_conv_run(c->context, s->deformable, image,
                                  TENSOR(s->x, BEVEL_FLOAT32, 1, 18, SIDE, SIDE), NULL, &out[2]) &&
           !bevel_file_tables(c->context, s->file, &table, 1, &tables) &&
           !bevel_prefault(c->context, &table.rows, false) &&
           !bevel_embedding_bag(c->context, &table, TENSOR(s->ids, BEVEL_INT32, IDS),
                                TENSOR(((int32_t[]){0, 3, IDS}), BEVEL_INT32, 3), BEVEL_POOL_SUM,
                                TENSOR(c->results.bags, BEVEL_FLOAT32, 2, K));
}

static bool run_network(caller *c) {
    const bevel_named_tensor *outputs, x = {"x", *TENSOR(c->shared->x, BEVEL_FLOAT32, M, K)};
    return !bevel_network_run(c->context, c->shared->network, &x, 1, &outputs) &&
           memcpy(c->results.network, outputs->tensor.data, sizeof c->results.network);
}

static void *call_repeatedly(void *argument) {
    caller *c = argument;
    for (int call = 0; call < 4; call++)
        c->failed |= !run_network(c) || !call_each_handle(c);
    return NULL;
}

/* Two products, with a Relu between them. */
static void make_network(bevel_context *maker, shared *s) {
    const char *names[] = {"x", "w0", "h", "r", "w1", "y"};
    const bevel_node nodes[] = {bevel_node_of("MatMul", names, 2, names + 2, 1),
                                bevel_node_of("Relu", names + 2, 1, names + 3, 1),
                                bevel_node_of("MatMul", names + 3, 2, names + 5, 1)};
    bevel_graph *graph;
    bevel_network *network;
    assert_ok(bevel_graph_create(maker, NULL, &graph));
    assert_ok(bevel_graph_add_input(maker, graph, &(bevel_port){"x", BEVEL_FLOAT32, -1}));
    assert_ok(bevel_graph_add_constant(maker, graph, "w0", TENSOR(s->x, BEVEL_FLOAT32, K, M)));
    assert_ok(bevel_graph_add_constant(maker, graph, "w1", TENSOR(s->x, BEVEL_FLOAT32, M, N)));
    for (size_t i = 0; i < sizeof nodes / sizeof *nodes; i++)
        assert_ok(bevel_graph_add_node(maker, graph, &nodes[i]));
    assert_ok(bevel_graph_add_output(maker, graph, &(bevel_port){"y", {0}, -1}));
    assert_ok(bevel_graph_finish(maker, graph, &network));
    assert_ok(bevel_network_quantize(maker, network, NULL, NULL, &s->network));
    assert_string_not_equal(bevel_network_layers(s->network, NULL)[1].form, "float");
    bevel_network_close(network);
}

static void make_handles(shared *s) {
    for (int i = 0; i < N * K; i++)
        s->weight[i] = (int8_t)(i * 37);
    for (int i = 0; i < M * K; i++)
        s->x[i] = (float)(i * 13 % 101) / 16 - 2;
    for (int i = 0; i < IDS; i++)
        s->ids[i] = i * 7 % M;
    bevel_context *maker = new_context(NULL, 1);
    const bevel_quantization *q = PER_TENSOR(0.1F, 3);
    const bevel_window same = {sizeof same, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
    assert_ok(bevel_linear_create(maker, TENSOR(s->weight, BEVEL_INT8, N, K), q, NULL, &s->linear));
    assert_ok(bevel_conv_create(maker, TENSOR(s->weight, BEVEL_INT8, CHANNELS, CHANNELS, 3, 3), q,
                                NULL, &same, 1, &s->conv));
    assert_ok(bevel_conv_create(maker, TENSOR(s->weight, BEVEL_INT8, CHANNELS, 1, 3, 3), q, NULL,
                                &same, CHANNELS, &s->depthwise));
    assert_ok(bevel_deform_conv_create(maker, TENSOR(s->x, BEVEL_FLOAT32, CHANNELS, 4, 3, 3), NULL,
                                       &same, CHANNELS / 4, 1, &s->deformable));
    bevel_table table = bevel_float_table(*TENSOR(s->x, BEVEL_FLOAT32, M, K));
    table.name = "items";
    assert_ok(bevel_tables_save(maker, "shared.safetensors", &table, 1, NULL, 0, NULL, 0));
    assert_ok(bevel_file_open(maker, "shared.safetensors", NULL, &s->file));
    make_network(maker, s);
    bevel_context_destroy(maker);
}

static void callers_share_handles_and_get_the_same_bits(void **state) {
    static shared s;
    static caller callers[CALLERS];
    make_handles(&s);
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = (caller){.context = new_context(NULL, i + 1), .shared = &s};
        assert_int_equal(pthread_create(&callers[i].thread, NULL, call_repeatedly, &callers[i]), 0);
    }
    for (int i = 0; i < CALLERS; i++) {
        pthread_join(callers[i].thread, NULL);
        assert_false(callers[i].failed);
        assert_memory_equal(&callers[i].results, &callers[0].results, sizeof callers[0].results);
        bevel_context_destroy(callers[i].context);
    }
    bevel_linear_destroy(s.linear);
    bevel_conv_destroy(s.conv);
    bevel_conv_destroy(s.depthwise);
    bevel_deform_conv_destroy(s.deformable);
    bevel_file_close(s.file);
    bevel_network_close(s.network);
}

int main(void) {
#ifndef _WIN32
    alarm(120); /* a lost wake-up would otherwise hang */
#endif
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once),
        cmocka_unit_test(sleeping_helpers_wake),
#ifndef _WIN32
        cmocka_unit_test(a_child_keeps_the_pool_and_drops_the_executor),
#endif
        cmocka_unit_test(callers_share_handles_and_get_the_same_bits),
    };
    return RUN_TESTS(tests, NULL, NULL);
}
