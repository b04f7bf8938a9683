#include "os/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

/* In glibc and musl, the static initialisers of these are zeros. */
_Static_assert(sizeof(pthread_mutex_t) <= sizeof(bv_mutex), "room for a mutex");
_Static_assert(sizeof(pthread_cond_t) <= sizeof(bv_condition), "room for a condition");
_Static_assert(sizeof(pthread_once_t) <= sizeof(bv_once), "room for a once");
_Static_assert(sizeof(pthread_t) == sizeof(bv_thread), "room for a thread");

void bv_os_lock(bv_mutex *mutex) { pthread_mutex_lock((pthread_mutex_t *)mutex); }
void bv_os_unlock(bv_mutex *mutex) { pthread_mutex_unlock((pthread_mutex_t *)mutex); }

void bv_os_wait(bv_condition *condition, bv_mutex *mutex) {
    pthread_cond_wait((pthread_cond_t *)condition, (pthread_mutex_t *)mutex);
}

void bv_os_wake_all(bv_condition *condition) {
    pthread_cond_broadcast((pthread_cond_t *)condition);
}

void bv_os_run_once(bv_once *once, void (*function)(void)) {
    pthread_once((pthread_once_t *)once, function);
}

bv_error bv_os_start_thread(bv_thread *thread, void *(*function)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bv_error error = pthread_create((pthread_t *)&thread->opaque, NULL, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

void bv_os_join_thread(bv_thread thread) { pthread_join((pthread_t)thread.opaque, NULL); }

void bv_os_yield(void) { sched_yield(); }

void bv_os_sleep(int64_t nanoseconds) { nanosleep(&(struct timespec){0, nanoseconds}, NULL); }

int bv_os_current_cpu(void) { return sched_getcpu(); }

void bv_os_leave_cpu(int cpu) {
    cpu_set_t allowed, others;
    if (cpu < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

int64_t bv_os_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
