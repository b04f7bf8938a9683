/* Runs a grid with a fibre for each thread of a group. A wave runs on to the next barrier before
 * another starts, so a shuffle synchronises no more than it does on the hardware. */
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "kernel.h"
#include "machine.h"

enum { MOST_THREADS = 1024, STACK_BYTES = 128 << 10 };

typedef enum stop { AT_SHUFFLE, AT_BARRIER, AT_END } stop;

/* The compiler's own jumps, since the C library's make a system call or upset sanitizers. */
typedef void *jump[5];

static struct fibre {
    jump resume;
    char *stack;
    stop stopped;
    unsigned offered;
} fibres[MOST_THREADS];

static jump to_scheduler;
static scheduler now;
static const struct kernel *running;
static const char *parameters;

__attribute__((noinline)) static void jump_to(jump target) { __builtin_longjmp(target, 1); }

__attribute__((noinline)) static void stop_at(stop where) {
    fibres[now.thread].stopped = where;
    if (!__builtin_setjmp(fibres[now.thread].resume))
        jump_to(to_scheduler);
}

static void sync_group(void) { stop_at(AT_BARRIER); }

static unsigned shuffle(unsigned value, int lane) {
    fibres[now.thread].offered = value;
    stop_at(AT_SHUFFLE);
    value = fibres[now.thread / wave_width * wave_width + lane % wave_width].offered;
    stop_at(AT_SHUFFLE);
    return value;
}

static void live(void) {
    for (;;) {
        running->run(&now, parameters);
        stop_at(AT_END);
    }
}

__attribute__((noinline)) static void start_fibre(struct fibre *f) {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = f->stack = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    makecontext(&start, live, 0);
    setcontext(&start);
}

__attribute__((noinline)) static stop resume(unsigned thread) {
    now.thread = thread;
    if (__builtin_setjmp(to_scheduler))
        return fibres[now.thread].stopped;
    if (!fibres[thread].stack)
        start_fibre(&fibres[thread]);
    jump_to(fibres[thread].resume);
    abort();
}

static stop run_wave(unsigned first, unsigned end) {
    for (;;) {
        const stop where = resume(first);
        for (unsigned thread = first + 1; thread < end; thread++)
            if (resume(thread) != where)
                violation("the threads of a wave do not all reach a shuffle or a barrier");
        if (where != AT_SHUFFLE)
            return where;
    }
}

static void run_group(unsigned threads) {
    const unsigned wave = threads < (unsigned)wave_width ? threads : (unsigned)wave_width;
    if (running->shared_begin)
        memset(running->shared_begin, 0xff, running->shared_end - running->shared_begin);
    for (stop where = AT_BARRIER; where != AT_END;) {
        where = run_wave(0, wave);
        for (unsigned first = wave; first < threads; first += wave)
            if (run_wave(first, first + wave) != where)
                violation("the waves of a group do not all reach a barrier");
    }
}

/* The last group first, since no order is promised. */
void run_grid(const struct kernel *kernel, unsigned groups, unsigned threads, const char *packed) {
    running = kernel;
    parameters = packed;
    now = (scheduler){0, groups, groups, sync_group, shuffle};
    while (now.group-- > 0)
        run_group(threads);
}
