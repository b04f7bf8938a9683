/* Threads and locks. A mutex, a condition or a once is ready when it is all zeros, and needs no
 * destruction. */
#pragma once

#include "os/error.h"

typedef struct bv_mutex {
    uint64_t opaque[8];
} bv_mutex;

void bv_os_lock(bv_mutex *mutex);
void bv_os_unlock(bv_mutex *mutex);

typedef struct bv_condition {
    uint64_t opaque[8];
} bv_condition;

/* It may return without a wake. */
void bv_os_wait(bv_condition *condition, bv_mutex *mutex);
void bv_os_wake_all(bv_condition *condition);

typedef struct bv_once {
    uint64_t opaque[2];
} bv_once;

void bv_os_run_once(bv_once *once, void (*function)(void));

typedef struct bv_thread {
    uint64_t opaque;
} bv_thread;

/* The thread blocks all signals, which are the host's business. */
bv_error bv_os_start_thread(bv_thread *thread, void *(*function)(void *), void *argument);
void bv_os_join_thread(bv_thread thread);
void bv_os_yield(void);
/* For under a second. A signal may end it early. */
void bv_os_sleep(int64_t nanoseconds);

/* The processor that runs this thread, or -1 if that is unknown. */
int bv_os_current_cpu(void);
/* Moves this thread to any other processor that it may use. It is not pinned there. */
void bv_os_leave_cpu(int cpu);

/* Of a monotonic clock. */
int64_t bv_os_nanoseconds(void);
