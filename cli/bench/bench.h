#ifndef BEVEL_CLI_BENCH_H
#define BEVEL_CLI_BENCH_H

#include "fixture.h"

/* What limits an operator. Arithmetic counts a multiply-add as two operations. */
typedef enum resource {
    INT8_OPERATIONS,
    FLOAT32_OPERATIONS,
    MEMORY_BYTES,
    RESOURCE_COUNT
} resource;

/* The rate of a few milliseconds' run of the tier's best loop for `kind`, per second. 0 where the
 * tier has no such loop. */
double measure_ceiling(const bevel_context *context, resource kind);

typedef struct bench {
    const settings *chosen;
    bevel_context *context;
    fixture data;
    int rows_printed;
} bench;

bool bench_wants(const bench *b, const char *name);

/* Times `run`, which does `work` units of `kind`, in blocks that alternate with the ceiling's. */
void bench_report(bench *b, const char *name, const char *description, resource kind, double work,
                  bevel_status (*run)(bevel_context *context, const void *job), const void *job);

void bench_deform(bench *b);
void bench_embedding(bench *b);
void bench_jagged(bench *b);
void bench_quantized(bench *b);
void bench_quantized_conv(bench *b);
void bench_quantized_operators(bench *b);
void bench_random(bench *b);

#endif
