/* `bevel bench`: the cases at their timed sizes, in blocks that alternate with the ceiling's. */
#include <stdlib.h>

#include "ceilings.h"
#include "cli.h"
#include "trial.h"

enum { ROUNDS = 9 };
static const double block_seconds = 0.01;

static const struct {
    const char *name, *unit;
} resources[] = {[MEMORY_BYTES] = {"memory", "GB/s"},
                 [INT8_OPERATIONS] = {"int8", "GOP/s"},
                 [FLOAT32_OPERATIONS] = {"float32", "GFLOP/s"}};

typedef struct bench {
    const settings *chosen;
    bevel_context *context;
    int rows_printed;
} bench;

typedef struct stopwatch {
    int round, calls;
    double start, rates[ROUNDS], shares[ROUNDS];
} stopwatch;

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[ROUNDS]) {
    qsort(values, ROUNDS, sizeof *values, compare_doubles);
    return values[ROUNDS / 2];
}

/* A `share` of 0 is unknown. */
static void print_row(bench *b, const char *name, const char *description, resource kind,
                      double rate, double share) {
    const char *tier = bevel_context_isa(b->context), *unit = resources[kind].unit;
    if (b->chosen->json) {
        printf("%s\n  {\"tier\": \"%s\", \"operator\": \"%s\", \"case\": \"%s\", \"rate\": %.2f, "
               "\"unit\": \"%s\", \"share_of_ceiling\": ",
               b->rows_printed ? "," : "", tier, name, description, rate * 1e-9, unit);
        share > 0 ? printf("%.3f}", share) : printf("null}");
    } else {
        printf("%-12s %-24s %8.1f %-8s", tier, name, rate * 1e-9, unit);
        share > 0 ? printf("%4.0f%%", 100 * share) : printf("    -");
        printf("  %s\n", description);
    }
    b->rows_printed++;
}

/* Follows each call. A round is a call that warms the caches, a timed block, and the ceiling. */
static bool time_call(trial *t) {
    stopwatch *s = t->setting.user;
    const double now = seconds_now();
    if (s->calls++ == 0)
        s->start = now;
    if (now - s->start < block_seconds)
        return true;
    const double ceiling = measure_ceiling(t->context, t->recipe.of->limit);
    s->rates[s->round] = t->work * (s->calls - 1) / (now - s->start);
    s->shares[s->round] = ceiling > 0 ? s->rates[s->round] / ceiling : 0;
    s->calls = 0;
    return ++s->round < ROUNDS;
}

static void bench_case(bench *b, const operator_case *of) {
    recipe r = {.of = of, .purpose = TIMING};
    for (int i = 0; preset_at(of->timed, i, r.preset); i++) {
        stopwatch s = {0};
        trial *t = run_trial(&r, (setting){b->context, .timer = time_call, .user = &s});
        if (t->failure[0])
            give_up("%s", t->failure);
        free_trial(t);
        print_row(b, of->name, r.preset, of->limit, median(s.rates), median(s.shares));
    }
}

static void bench_ceilings(bench *b) {
    for (resource kind = 0; (int)kind < COUNT(resources); kind++) {
        char name[32];
        snprintf(name, sizeof name, "ceiling %s", resources[kind].name);
        if (!strstr(name, b->chosen->only))
            continue;
        double rates[ROUNDS];
        for (int round = 0; round < ROUNDS; round++)
            rates[round] = measure_ceiling(b->context, kind);
        const double rate = median(rates);
        if (rate > 0)
            print_row(b, "ceiling", resources[kind].name, kind, rate, 1);
    }
}

int run_bench(const settings *chosen) {
    bench b = {.chosen = chosen};
    b.context = open_context(NULL, chosen->threads);
    const int32_t threads = bevel_context_threads(b.context);
    bevel_context_destroy(b.context);
    if (chosen->json)
        printf("{\"version\": \"%s\", \"threads\": %d, \"results\": [", bevel_version(), threads);
    else
        printf("Median rates on %d thread(s), and their share of the tier's ceiling.\n", threads);

    for (int32_t index = 0; bevel_isa_name(index); index++) {
        if (!(b.context = open_tier(chosen, index)))
            continue;
        bench_ceilings(&b);
        for (int i = 0; case_at(i); i++)
            if (strstr(case_at(i)->name, chosen->only))
                bench_case(&b, case_at(i));
        bevel_context_destroy(b.context);
    }
    if (chosen->json)
        printf("\n]}\n");
    if (b.rows_printed == 0)
        fprintf(stderr, "bevel: no operator's name holds '%s'\n", chosen->only);
    return b.rows_printed > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
