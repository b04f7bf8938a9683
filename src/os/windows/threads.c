#include "os/threads.h"

#include <process.h>

#include "os/fork.h"
#include "os/windows/system.h"

/* Each of the system's three is one pointer, whose static initialiser is zero. */
void bv_os_lock(bv_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void bv_os_unlock(bv_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void bv_os_wait(bv_condition *condition, bv_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

void bv_os_wake_all(bv_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

void bv_os_run_once(bv_once *once, void (*function)(void)) {
    BOOL is_first;
    if (InitOnceBeginInitialize((INIT_ONCE *)once, 0, &is_first, NULL) && is_first) {
        function();
        InitOnceComplete((INIT_ONCE *)once, 0, NULL);
    }
}

/* The two kinds of function differ only in their result, which nobody reads. */
bv_error bv_os_start_thread(bv_thread *thread, void *(*function)(void *), void *argument) {
    enum { STACK_BYTES = 1 << 20 };
    thread->opaque =
        _beginthreadex(NULL, STACK_BYTES, (_beginthreadex_proc_type)(void (*)(void))function,
                       argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread->opaque ? 0 : EAGAIN;
}

void bv_os_join_thread(bv_thread thread) {
    WaitForSingleObject((HANDLE)thread.opaque, INFINITE);
    CloseHandle((HANDLE)thread.opaque);
}

void bv_os_yield(void) { SwitchToThread(); }

void bv_os_sleep(int64_t nanoseconds) { Sleep((DWORD)((nanoseconds + 999999) / 1000000)); }

int64_t bv_os_nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 +
           ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

/* ---- There is no fork() ---- */

static bv_mutex process_lock;

unsigned bv_fork_epoch(void) { return 0; }
void bv_lock_process(void) { bv_os_lock(&process_lock); }
void bv_unlock_process(void) { bv_os_unlock(&process_lock); }
