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
    bv_indices list, strides, starts, offsets, out_lengths, out_offsets;
    bv_partition keys;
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
    BV_TRY(bv_take_indices(context, "stride_per_key", count + 1, true, &starts));
    BV_TRY(
        bv_partition_keys(context, &list, stride_per_key ? &strides : NULL, count, &starts, &keys));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_length_per_key(context, &list, &keys, (int64_t *)out_lengths.data));
        BV_TRY(bv_accumulate(context, &out_lengths, &out_offsets));
        return bv_call_end(context);
    }
    BV_TRY(bv_take_indices(context, "offset_per_key", count + 1, true, &offsets));
    BV_TRY(bv_offset_per_key(context, &list, &keys, &offsets));
    memcpy(out_offsets.data, offsets.data, offsets.count * sizeof(int64_t));
    offsets.kernels->differences(offsets.data, count, out_lengths.data);
    return bv_call_end(context);
}
