#include "quantized/lookup.h"

#include "dispatch/lookup_kernels.h"

enum { LOOKUPS_PER_WORKER = 24 << 10, CLAMPS_PER_WORKER = 128 << 10 };

void bv_classify_table(const bevel_context *context, bv_type x, bv_type out,
                       bv_lookup_table *table) {
    const uint8_t x_flip = bv_flip_of(x), out_flip = bv_flip_of(out);
    uint8_t identity[BEVEL_LOOKUP_SIZE], clamped[BEVEL_LOOKUP_SIZE];
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++)
        identity[i] = (uint8_t)i;
    table->kernels = bv_lookup_kernels_for(context->tiers);
    table->clamp = (bv_code_clamp){x_flip, table->entries[x_flip] ^ out_flip,
                                   table->entries[255 ^ x_flip] ^ out_flip, out_flip};
    table->kernels->clamp(table->clamp, identity, sizeof identity, clamped);
    table->method = memcmp(table->entries, clamped, sizeof clamped) != 0     ? BV_TABLE_LOOKS_UP
                    : memcmp(table->entries, identity, sizeof identity) != 0 ? BV_TABLE_CLAMPS
                                                                             : BV_TABLE_COPIES;
}

void bv_apply_table(const bv_lookup_table *table, const uint8_t *x, int64_t count, uint8_t *out) {
    if (table->method == BV_TABLE_LOOKS_UP)
        table->kernels->lookup(table->entries, x, 1, count, out, count);
    else
        table->kernels->clamp(table->clamp, x, count, out);
}

void bv_plan_lookup(bevel_context *context, const uint8_t table[BEVEL_LOOKUP_SIZE], bv_type x,
                    bv_type out, int64_t count, bv_lookup_plan *plan) {
    memcpy(plan->table.entries, table, BEVEL_LOOKUP_SIZE);
    plan->table.kernels = bv_lookup_kernels_for(context->tiers);
    plan->table.method = BV_TABLE_LOOKS_UP;
    if (count > BEVEL_LOOKUP_SIZE) /* or classifying would cost more than it saves */
        bv_classify_table(context, x, out, &plan->table);
    const int64_t share =
        plan->table.method == BV_TABLE_LOOKS_UP ? LOOKUPS_PER_WORKER : CLAMPS_PER_WORKER;
    plan->schedule = bv_even_schedule(context, count, share, share, BV_CACHE_LINE);
}

typedef struct lookup_job {
    const bv_lookup_table *table;
    const uint8_t *x;
    uint8_t *out;
} lookup_job;

static void look_up_block(void *argument, int64_t begin, int64_t end, int worker) {
    const lookup_job *job = argument;
    bv_apply_table(job->table, job->x + begin, end - begin, job->out + begin);
}

void bv_run_lookup(bevel_context *context, const bv_lookup_plan *plan, const uint8_t *x,
                   uint8_t *out) {
    bv_parallel_blocks(context, plan->schedule, look_up_block, &(lookup_job){&plan->table, x, out});
}

bevel_status bv_cpu_lookup(bevel_context *context, bv_view *x,
                           const uint8_t table[BEVEL_LOOKUP_SIZE], bv_view *out) {
    const bv_axis_order order = bv_memory_order(out);
    bv_reorder(x, &order);
    bv_reorder(out, &order);
    bv_lookup_plan plan;
    uint8_t *x_codes, *out_codes;
    bv_plan_lookup(context, table, x->type, out->type, x->count, &plan);
    BV_TRY(bv_read(context, x, x->type, &x_codes));
    BV_TRY(bv_write(context, out, out->type, &out_codes));
    bv_run_lookup(context, &plan, x_codes, out_codes);
    return bv_call_end(context);
}

bevel_status bevel_quantized_lookup(bevel_context *context, const bevel_tensor *x,
                                    const uint8_t table[BEVEL_LOOKUP_SIZE],
                                    const bevel_tensor *out) {
    bv_view from, to;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, x, "x"));
    BV_TRY(bv_view_of(context, x, "x", BV_BYTES, &from));
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    BV_TRY(bv_expect_shape(context, &to, from.ndim, from.shape, "the shape of x"));
    BV_TRY(bv_require(context, table, "table"));
    return (bv_on_gpu(context) ? bv_gpu_lookup : bv_cpu_lookup)(context, &from, table, &to);
}
