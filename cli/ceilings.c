/* The machine's ceilings: loops of nothing but a tier's multiply-add, and a plain read of memory.
 * They are assembly, so that no compiler can shorten them and no flag is needed to build them. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "ceilings.h"
#include "cli.h"

enum { TURNS = 2000000, MEMORY_BYTES_READ = 256 << 20 };

/* A function that runs `step` on CHAINS independent registers, numbered \n, TURNS times over. */
#define PEAK_LOOP(name, step)                                                                      \
    static void name(void) {                                                                       \
        long turns = TURNS;                                                                        \
        __asm__ volatile(BEFORE_LOOP "1:\n.irp n," REGISTERS "\n" step "\n.endr\n" END_OF_LOOP     \
                         : "+r"(turns)                                                             \
                         :                                                                         \
                         : CLOBBERED);                                                             \
    }

typedef struct peak {
    const char *tier;
    resource kind;
    int multiply_adds; /* per step */
    void (*loop)(void);
} peak;

#ifdef __x86_64__

enum { CHAINS = 12 };
#define REGISTERS "0,1,2,3,4,5,6,7,8,9,10,11"
#define BEFORE_LOOP "vzeroall\n"
#define END_OF_LOOP "dec %0\njnz 1b\nvzeroupper"
#define CLOBBERED                                                                                  \
    "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"

PEAK_LOOP(madd_256, "vpmaddwd %%ymm12, %%ymm13, %%ymm14; vpaddd %%ymm14, %%ymm\\n, %%ymm\\n")
PEAK_LOOP(madd_512, "vpmaddwd %%zmm12, %%zmm13, %%zmm14; vpaddd %%zmm14, %%zmm\\n, %%zmm\\n")
PEAK_LOOP(vnni_256, "%{vex%} vpdpbusd %%ymm12, %%ymm13, %%ymm\\n")
PEAK_LOOP(vnni_512, "vpdpbusd %%zmm12, %%zmm13, %%zmm\\n")
PEAK_LOOP(fma_256, "vfmadd231ps %%ymm12, %%ymm13, %%ymm\\n")
PEAK_LOOP(fma_512, "vfmadd231ps %%zmm12, %%zmm13, %%zmm\\n")

/* The best first. */
static const peak peaks[] = {
    {"avx512_vnni", INT8_OPERATIONS, 64, vnni_512},
    {"avx512", INT8_OPERATIONS, 32, madd_512},
    {"avx_vnni", INT8_OPERATIONS, 32, vnni_256},
    {"avx2", INT8_OPERATIONS, 16, madd_256},
    {"avx512", FLOAT32_OPERATIONS, 16, fma_512},
    {"avx2", FLOAT32_OPERATIONS, 8, fma_256},
    {0},
};

#elif defined(__aarch64__)

enum { CHAINS = 16 };
#define REGISTERS "0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23"
#define BEFORE_LOOP ".irp n," REGISTERS ",29,30\nmovi v\\n\\().16b, 0\n.endr\n"
#define END_OF_LOOP "subs %0, %0, 1\nb.ne 1b"
#define CLOBBERED                                                                                  \
    "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v16", "v17", "v18", "v19", "v20",       \
        "v21", "v22", "v23", "v29", "v30", "v31"

/* smmla and sdot on v29 and v30 are given as words, since the baseline assembler refuses them. */
PEAK_LOOP(mmla, ".inst 0x4e9ea7a0 + \\n")
PEAK_LOOP(dot, ".inst 0x4e9e97a0 + \\n")
PEAK_LOOP(mull, "smull v31.8h, v29.8b, v30.8b\nsadalp v\\n\\().4s, v31.8h")
PEAK_LOOP(fmla, "fmla v\\n\\().4s, v29.4s, v30.4s")

static const peak peaks[] = {
    {"neon_i8mm", INT8_OPERATIONS, 32, mmla},
    {"neon_dot", INT8_OPERATIONS, 16, dot},
    {"neon", INT8_OPERATIONS, 8, mull},
    {"neon", FLOAT32_OPERATIONS, 4, fmla},
    {0},
};

#else

enum { CHAINS = 0 };
static const peak peaks[] = {{0}};

#endif

typedef struct runner {
    pthread_t thread;
    void (*loop)(void); /* or else read `bytes` of `memory` */
    const char *memory;
    size_t bytes;
    double start, end;
    volatile bool found;
} runner;

static void *run(void *argument) {
    runner *self = argument;
    self->start = seconds_now();
    if (self->loop)
        self->loop();
    else if (self->memory) /* the C library's search reads as fast as any loop of ours */
        self->found = memchr(self->memory, 0, self->bytes) != NULL;
    self->end = seconds_now();
    return NULL;
}

/* With glibc, on a processor of its own: a run is over before Linux would spread the threads. */
static bool start(runner *self, int index) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
#ifdef __GLIBC__
    cpu_set_t allowed, one;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        int cpu = sched_getcpu();
        while (index > 0)
            index -= CPU_ISSET(cpu = (cpu + 1) % CPU_SETSIZE, &allowed) != 0;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        pthread_attr_setaffinity_np(&attributes, sizeof one, &one);
    }
#endif
    const bool started = pthread_create(&self->thread, &attributes, run, self) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

/* The rate of all the threads together, if each does `work`. */
static double run_on_threads(int threads, void (*loop)(void), const char *memory, double work) {
    static runner runners[BEVEL_MAX_THREADS];
    const size_t share = MEMORY_BYTES_READ / (size_t)threads;
    for (int i = 0; i < threads; i++)
        runners[i] =
            (runner){.loop = loop, .memory = memory ? memory + i * share : NULL, .bytes = share};
    int started = 1;
    while (started < threads && start(&runners[started], started))
        started++;
    run(&runners[0]);
    double first_start = runners[0].start, last_end = runners[0].end;
    for (int i = 1; i < started; i++) {
        pthread_join(runners[i].thread, NULL);
        first_start = runners[i].start < first_start ? runners[i].start : first_start;
        last_end = runners[i].end > last_end ? runners[i].end : last_end;
    }
    return work * started / (last_end - first_start);
}

double measure_ceiling(const bevel_context *context, resource kind) {
    const int threads = bevel_context_threads(context);
    if (kind == MEMORY_BYTES) {
        static char *memory;
        if (!memory && (memory = malloc(MEMORY_BYTES_READ)))
            memset(memory, 1, MEMORY_BYTES_READ);
        return memory ? run_on_threads(threads, NULL, memory, (double)MEMORY_BYTES_READ / threads)
                      : 0;
    }
    for (const peak *p = peaks; p->tier; p++)
        if (p->kind == kind && bevel_context_has_isa(context, p->tier))
            return run_on_threads(threads, p->loop, NULL, 2.0 * p->multiply_adds * CHAINS * TURNS);
    return 0;
}
