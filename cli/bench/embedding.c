#include <stdio.h>

#include "bench.h"

/* The table, and the rows that one call reads, are well past the caches. */
enum { TABLE_BYTES = 256 << 20, DIM = 128, BAGS = 64 << 10, BAG_LENGTH = 20 };

typedef struct job {
    bevel_table table;
    const bevel_tensor *ids, *out;
} job;

static bevel_status run_bag(bevel_context *context, const void *argument) {
    const job *j = argument;
    return bevel_embedding_bag(context, &j->table, j->ids, NULL, BEVEL_POOL_SUM, j->out);
}

void bench_embedding(bench *b) {
    if (!bench_wants(b, "embedding_bag"))
        return;
    bevel_region *region;
    must(b->context, bevel_region_create(b->context, TABLE_BYTES, NULL, &region));
    job j = {.ids = blank(&b->data, BEVEL_INT32, SHAPE(BAGS, BAG_LENGTH)),
             .out = blank(&b->data, BEVEL_FLOAT32, SHAPE(BAGS, DIM))};
    for (int bits = 0; bits <= 8; bits += 4) {
        int64_t bytes = DIM * sizeof(float);
        if (bits)
            must(b->context, bevel_row_bytes(b->context, bits, BEVEL_LAYOUT_TORCH, DIM, &bytes));
        const int64_t shape[] = {TABLE_BYTES / bytes, bits ? bytes : DIM};
        const bevel_tensor rows =
            bevel_dense(bevel_region_data(region), bits ? BEVEL_UINT8 : BEVEL_FLOAT32, 2, shape);
        j.table = bevel_packed_table(rows, bits, BEVEL_LAYOUT_TORCH, DIM);
        for (int64_t i = 0; i < BAGS * BAG_LENGTH; i++)
            set_value(j.ids, i, (double)draw(&b->data, 0, shape[0] - 1));
        char description[64];
        snprintf(description, sizeof description, "%d values of %d bits", DIM, bits ? bits : 32);
        bench_report(b, "embedding_bag", description, MEMORY_BYTES,
                     (double)(bytes * BAGS * BAG_LENGTH), run_bag, &j);
    }
    bevel_region_destroy(region);
    clear_fixture(&b->data);
}
