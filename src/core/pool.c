#include "core/pool.h"

#include <stdatomic.h>

#include "core/base.h"
#include "os/threads.h"

/* Long enough to bridge the gap between the layers of a model, since waking a thread costs tens of
 * microseconds; short enough that an idle process is idle. */
enum { SPIN_NANOSECONDS = 200000, SPINS_PER_CHECK = 64 };

typedef enum helper_state { IDLE, OFFERED, RUNNING, QUIT } helper_state;

typedef struct helper {
    _Alignas(BV_CACHE_LINE) atomic_int state;
    bevel_range_function body; /* beside the state, so that an offer moves one cache line */
    void *argument;
    bv_pool *pool;
    bv_thread thread;
} helper;

struct bv_pool {
    bv_mutex mutex;
    bv_condition wake;
    atomic_int sleepers, caller_cpu;
    unsigned epoch;
    int started;
    helper helpers[];
};

/* Whether the helper left `state` within a short spin. */
static bool spin_while(helper *self, int state) {
    for (int spin = 0; spin < SPINS_PER_CHECK; spin++) {
        if (atomic_load_explicit(&self->state, memory_order_acquire) != state)
            return true;
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    return false;
}

static void await_offer(helper *self) {
    const int64_t deadline = bv_os_nanoseconds() + SPIN_NANOSECONDS;
    do {
        if (spin_while(self, IDLE))
            return;
    } while (bv_os_nanoseconds() < deadline);

    /* One wait, not a loop: a helper that wakes too late for its offer spins for the next. */
    bv_pool *pool = self->pool;
    bv_os_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    if (atomic_load(&self->state) == IDLE)
        bv_os_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers, 1);
    bv_os_unlock(&pool->mutex);
}

static void *helper_main(void *argument) {
    helper *self = argument;
    const int64_t index = self - self->pool->helpers + 1;
    for (;;) {
        await_offer(self);
        /* Linux may wake a thread on its waker's core and leave it there, above all in a guest. */
        const int cpu = bv_os_current_cpu();
        if (cpu == atomic_load_explicit(&self->pool->caller_cpu, memory_order_relaxed))
            bv_os_leave_cpu(cpu);
        int state = OFFERED;
        if (atomic_compare_exchange_strong(&self->state, &state, RUNNING)) {
            self->body(index, index + 1, self->argument);
            atomic_store_explicit(&self->state, IDLE, memory_order_release);
        } else if (state == QUIT) {
            return NULL;
        }
    }
}

/* Also after fork(), when the threads are gone and one of them may have held the mutex. */
static void reset(bv_pool *pool) {
    pool->mutex = (bv_mutex){0};
    pool->wake = (bv_condition){0};
    atomic_init(&pool->sleepers, 0);
    atomic_init(&pool->caller_cpu, -1);
    pool->epoch = bv_fork_epoch();
    pool->started = 0;
}

static void start_helpers(bv_pool *pool, int wanted) {
    for (; pool->started < wanted; pool->started++) {
        helper *next = &pool->helpers[pool->started];
        atomic_init(&next->state, IDLE);
        next->pool = pool;
        if (bv_os_start_thread(&next->thread, helper_main, next))
            break;
    }
}

static void wake_sleepers(bv_pool *pool) {
    if (atomic_load(&pool->sleepers) == 0)
        return;
    bv_os_lock(&pool->mutex); /* a helper that has counted itself is now in its wait */
    bv_os_unlock(&pool->mutex);
    bv_os_wake_all(&pool->wake);
}

bv_pool *bv_pool_create(const bevel_allocator *allocator, int helpers) {
    bv_pool *pool = allocator->allocate(allocator->user, sizeof *pool + helpers * sizeof(helper));
    if (pool)
        reset(pool);
    return pool;
}

void bv_pool_destroy(const bevel_allocator *allocator, bv_pool *pool) {
    if (pool->epoch != bv_fork_epoch())
        reset(pool);
    for (int i = 0; i < pool->started; i++)
        atomic_store(&pool->helpers[i].state, QUIT);
    wake_sleepers(pool);
    for (int i = 0; i < pool->started; i++)
        bv_os_join_thread(pool->helpers[i].thread);
    allocator->release(allocator->user, pool);
}

void bv_pool_run(bv_pool *pool, int count, bevel_range_function body, void *argument) {
    if (pool->epoch != bv_fork_epoch())
        reset(pool);
    if (pool->started < count - 1)
        start_helpers(pool, count - 1);
    const int cpu = bv_os_current_cpu();
    if (cpu != atomic_load_explicit(&pool->caller_cpu, memory_order_relaxed))
        atomic_store_explicit(&pool->caller_cpu, cpu, memory_order_relaxed);
    const int offers = (int)bv_min(count - 1, pool->started);
    for (int i = 0; i < offers; i++) {
        pool->helpers[i].body = body;
        pool->helpers[i].argument = argument;
        atomic_store(&pool->helpers[i].state, OFFERED);
    }
    wake_sleepers(pool);

    body(0, 1, argument);

    for (int i = 0; i < offers; i++) {
        int state = OFFERED;
        if (!atomic_compare_exchange_strong(&pool->helpers[i].state, &state, IDLE))
            while (!spin_while(&pool->helpers[i], RUNNING))
                bv_os_yield(); /* the helper may be waiting for this very core */
    }
}
