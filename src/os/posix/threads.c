#include "os/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

/* musl's default of 128 KiB and macOS's of 512 KiB leave a task little room. */
enum { LEAST_STACK_BYTES = 1 << 20 };

_Static_assert(sizeof(pthread_mutex_t) <= sizeof(bv_mutex), "room for a mutex");
_Static_assert(sizeof(pthread_cond_t) <= sizeof(bv_condition), "room for a condition");
_Static_assert(sizeof(pthread_once_t) <= sizeof(bv_once), "room for a once");
_Static_assert(sizeof(pthread_t) == sizeof(bv_thread), "room for a thread");

/* What the static initialisers give. It is all zeros in glibc and musl, where `ready` folds away.
 * macOS has a signature in the first word. */
static const union fresh {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    pthread_once_t once;
    uint64_t first_word;
} fresh_mutex = {.mutex = PTHREAD_MUTEX_INITIALIZER},
  fresh_condition = {.condition = PTHREAD_COND_INITIALIZER},
  fresh_once = {.once = PTHREAD_ONCE_INIT};

static inline void *ready(uint64_t *object, const union fresh *fresh) {
    uint64_t zero = 0;
    if (fresh->first_word != 0 && __atomic_load_n(object, __ATOMIC_RELAXED) == 0)
        __atomic_compare_exchange_n(object, &zero, fresh->first_word, false, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED);
    return object;
}

void bv_os_lock(bv_mutex *mutex) { pthread_mutex_lock(ready(mutex->opaque, &fresh_mutex)); }
void bv_os_unlock(bv_mutex *mutex) { pthread_mutex_unlock((pthread_mutex_t *)mutex); }

void bv_os_wait(bv_condition *condition, bv_mutex *mutex) {
    pthread_cond_wait(ready(condition->opaque, &fresh_condition), (pthread_mutex_t *)mutex);
}

void bv_os_wake_all(bv_condition *condition) {
    pthread_cond_broadcast(ready(condition->opaque, &fresh_condition));
}

void bv_os_run_once(bv_once *once, void (*function)(void)) {
    pthread_once(ready(once->opaque, &fresh_once), function);
}

bv_error bv_os_start_thread(bv_thread *thread, void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    size_t stack_bytes;
    bv_error error = pthread_attr_init(&attributes);
    if (error)
        return error;
    if (pthread_attr_getstacksize(&attributes, &stack_bytes) == 0 &&
        stack_bytes < LEAST_STACK_BYTES)
        pthread_attr_setstacksize(&attributes, LEAST_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    error = pthread_create((pthread_t *)&thread->opaque, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

void bv_os_join_thread(bv_thread thread) { pthread_join((pthread_t)thread.opaque, NULL); }

void bv_os_yield(void) { sched_yield(); }

void bv_os_sleep(int64_t nanoseconds) { nanosleep(&(struct timespec){0, nanoseconds}, NULL); }

int64_t bv_os_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
