#include "bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 9 };
static const double block_seconds = 0.01;

static const struct {
    const char *name, *unit;
} resources[] = {{"int8", "GOP/s"}, {"float32", "GFLOP/s"}, {"memory", "GB/s"}};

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
        printf("%-12s %-18s %-26s %8.1f %-8s", tier, name, description, rate * 1e-9, unit);
        share > 0 ? printf("%4.0f%%\n", 100 * share) : printf("    -\n");
    }
    b->rows_printed++;
}

bool bench_wants(const bench *b, const char *name) { return strstr(name, b->chosen->only) != NULL; }

void bench_report(bench *b, const char *name, const char *description, resource kind, double work,
                  bevel_status (*run)(bevel_context *context, const void *job), const void *job) {
    double rates[ROUNDS], shares[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        const double ceiling = measure_ceiling(b->context, kind);
        must(b->context, run(b->context, job));
        const double start = seconds_now();
        double calls = 0, elapsed;
        do {
            must(b->context, run(b->context, job));
            calls++;
        } while ((elapsed = seconds_now() - start) < block_seconds);
        rates[round] = work * calls / elapsed;
        shares[round] = ceiling > 0 ? rates[round] / ceiling : 0;
    }
    print_row(b, name, description, kind, median(rates), median(shares));
}

static void bench_ceilings(bench *b) {
    for (resource kind = 0; kind < RESOURCE_COUNT; kind++) {
        char name[32];
        snprintf(name, sizeof name, "ceiling %s", resources[kind].name);
        if (!bench_wants(b, name))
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
    bench b = {.chosen = chosen, .data.guard = GUARD_BEFORE};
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
        bench_quantized(&b);
        bench_quantized_conv(&b);
        bench_quantized_operators(&b);
        bench_deform(&b);
        bench_jagged(&b);
        bench_random(&b);
        bench_embedding(&b);
        bevel_context_destroy(b.context);
    }
    if (chosen->json)
        printf("\n]}\n");
    if (b.rows_printed == 0)
        fprintf(stderr, "bevel: no operator's name holds '%s'\n", chosen->only);
    return b.rows_printed > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
