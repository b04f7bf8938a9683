#include "jagged/keys.h"

#include "jagged/gpu/segments.h"

typedef struct key_job {
    const bv_indices *lengths;
    _Atomic uint64_t *sums; /* integers, so the order in which pieces arrive does not matter */
    _Atomic int64_t bits;
} key_job;

static void sum_keys(void *argument, const bv_span *span) {
    key_job *job = argument;
    int64_t bits = 0;
    for (int64_t i = 0; i < span->count; i++) {
        const bv_length_sum sum = job->lengths->kernels->sum(
            bv_index_address(job->lengths, span->bounds[i]), span->bounds[i + 1] - span->bounds[i]);
        bits |= sum.bits;
        if (span->is_piece)
            atomic_fetch_add_explicit(&job->sums[span->segment], sum.sum, memory_order_relaxed);
        else
            atomic_store_explicit(&job->sums[span->segment + i], sum.sum, memory_order_relaxed);
    }
    atomic_fetch_or_explicit(&job->bits, bits, memory_order_relaxed);
}

bevel_status bv_offset_per_key(bevel_context *context, const bv_indices *lengths,
                               const bv_partition *keys, const bv_indices *offsets) {
    BV_ASSERT(offsets->is_private && offsets->wide && offsets->count == keys->segments + 1);
    key_job job = {.lengths = lengths, .sums = (_Atomic uint64_t *)offsets->data + 1};
    int64_t total = 0;
    memset(offsets->data, 0, offsets->count * sizeof(int64_t));
    bv_for_each_span(context, keys, sum_keys, &job);
    if (!bv_is_plain_sum((bv_length_sum){.bits = job.bits}, lengths->count))
        BV_TRY(bv_total_length(context, lengths, &total));
    total = 0;
    for (int64_t key = 0; key < keys->segments; key++) {
        const uint64_t sum = atomic_load_explicit(&job.sums[key], memory_order_relaxed);
        if (sum > (uint64_t)(INT64_MAX - total))
            return bv_refuse_changed(context, lengths);
        bv_set_index(offsets, key + 1, total += (int64_t)sum);
    }
    return BEVEL_OK;
}

bv_length_per_key_plan bv_plan_length_per_key(const bevel_context *context, int64_t keys) {
    bv_length_per_key_plan plan = {0};
    plan.starts = bv_reserve_indices(context, &plan.scratch, "stride_per_key", keys + 1, true);
    plan.offsets = bv_reserve_indices(context, &plan.scratch, "offset_per_key", keys + 1, true);
    return plan;
}

bevel_status bv_run_length_per_key(bevel_context *context, const bv_length_per_key_plan *plan,
                                   const bv_indices *lengths, const bv_indices *strides,
                                   const bv_indices *length_per_key,
                                   const bv_indices *offset_per_key, void *scratch) {
    const bv_indices starts = bv_indices_at(scratch, &plan->starts),
                     offsets = bv_indices_at(scratch, &plan->offsets);
    bv_partition keys;
    BV_TRY(bv_partition_keys(context, lengths, strides, length_per_key->count, &starts, &keys));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_length_per_key(context, lengths, &keys, (int64_t *)length_per_key->data));
        return bv_accumulate(context, length_per_key, offset_per_key);
    }
    BV_TRY(bv_offset_per_key(context, lengths, &keys, &offsets));
    memcpy(offset_per_key->data, offsets.data, offsets.count * sizeof(int64_t));
    offsets.kernels->differences(offsets.data, length_per_key->count, length_per_key->data);
    return BEVEL_OK;
}

static bevel_status view_on_host(bevel_context *context, const bevel_tensor *out, const char *name,
                                 bv_view *view) {
    BV_TRY(bv_view_here_or_on_host(context, out, name, BV_I64, view));
    if (view->on_gpu)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE, "%s is on a GPU, expected the host", name);
    return BEVEL_OK;
}

bevel_status bevel_length_per_key(bevel_context *context, const bevel_tensor *lengths,
                                  const bevel_tensor *stride_per_key,
                                  const bevel_tensor *length_per_key,
                                  const bevel_tensor *offset_per_key) {
    bv_view lengths_view, offsets_view;
    bv_indices list, strides, out_lengths, out_offsets;
    void *scratch;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, lengths, "lengths"));
    BV_TRY(bv_read_indices(context, lengths, "lengths", &list));
    if (stride_per_key)
        BV_TRY(bv_read_host_indices(context, stride_per_key, "stride_per_key", &strides));
    BV_TRY(view_on_host(context, length_per_key, "length_per_key", &lengths_view));
    BV_TRY(view_on_host(context, offset_per_key, "offset_per_key", &offsets_view));
    const int64_t count = lengths_view.count;
    BV_TRY(bv_expect_shape(context, &lengths_view, 1, &count, "[keys]"));
    BV_TRY(bv_expect_shape(context, &offsets_view, 1, (int64_t[]){count + 1}, "[keys + 1]"));
    BV_TRY(bv_indices_to_write(context, &lengths_view, &out_lengths));
    BV_TRY(bv_indices_to_write(context, &offsets_view, &out_offsets));
    const bv_length_per_key_plan plan = bv_plan_length_per_key(context, count);
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_length_per_key(context, &plan, &list, stride_per_key ? &strides : NULL,
                                 &out_lengths, &out_offsets, scratch));
    return bv_call_end(context);
}
