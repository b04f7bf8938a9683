#include <inttypes.h>
#include <stdio.h>

#include "bench.h"

enum { VALUES = 32 << 20 }; /* well past the caches, like the ceiling's */

typedef struct job {
    bevel_jagged in, out;
    const bevel_tensor *offsets, *order, *sums;
} job;

static bevel_status run_sum(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_segment_sum(context, j->in.values, j->offsets, j->sums);
}

static bevel_status run_select(bevel_context *context, const void *argument) {
    const job *j = argument;
    const bevel_selection selection = bevel_selection_of(j->order);
    return bevel_jagged_select(context, &j->in, &selection, &j->out);
}

void bench_jagged(bench *b) {
    fixture *f = &b->data;
    for (int64_t length = 4;
         length <= VALUES && (bench_wants(b, "segment_sum") || bench_wants(b, "jagged_select"));
         length <<= 10) {
        const int64_t count = VALUES / length;
        job j = {.in = {random_floats(f, -1, 1, SHAPE(VALUES)), blank(f, BEVEL_INT32, SHAPE(count)),
                        NULL},
                 .offsets = blank(f, BEVEL_INT32, SHAPE(count + 1)),
                 .order = blank(f, BEVEL_INT32, SHAPE(count)),
                 .sums = blank(f, BEVEL_FLOAT32, SHAPE(count))};
        j.out = (bevel_jagged){blank_like(f, j.in.values), blank_like(f, j.in.lengths), NULL};
        for (int64_t i = 0; i < count; i++) {
            set_value(j.in.lengths, i, (double)length);
            set_value(j.order, i, (double)(count - 1 - i));
        }
        must(b->context, bevel_lengths_to_offsets(b->context, j.in.lengths, j.offsets));
        char description[64];
        snprintf(description, sizeof description, "32 Mi values by %" PRId64, length);
        const double bytes = 4.0 * (double)(VALUES + 2 * count);
        if (bench_wants(b, "segment_sum"))
            bench_report(b, "segment_sum", description, MEMORY_BYTES, bytes, run_sum, &j);
        if (bench_wants(b, "jagged_select"))
            bench_report(b, "jagged_select", description, MEMORY_BYTES,
                         bytes + 4.0 * (double)(VALUES + count), run_select, &j);
        clear_fixture(f);
    }
}
