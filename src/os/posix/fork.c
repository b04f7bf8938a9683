#include "os/fork.h"

#include <pthread.h>
#include <stdatomic.h>

static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint epoch;

unsigned bv_fork_epoch(void) { return atomic_load_explicit(&epoch, memory_order_relaxed); }

void bv_lock_process(void) { pthread_mutex_lock(&process_lock); }
void bv_unlock_process(void) { pthread_mutex_unlock(&process_lock); }

static void enter_child(void) {
    atomic_fetch_add(&epoch, 1);
    bv_unlock_process();
}

/* On loading, since a registration at first use could itself be cut in two by a fork. */
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(bv_lock_process, bv_unlock_process, enter_child);
}
