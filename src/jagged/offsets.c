/* Between lengths, offsets and positions. */
#include "jagged/gpu/segments.h"
#include "jagged/select.h"

static bevel_status open_list(bevel_context *context, const bevel_tensor *out, const char *name,
                              unsigned types, int64_t count, const char *meaning,
                              bv_indices *indices) {
    bv_view view;
    BV_TRY(bv_view_of(context, out, name, types, &view));
    BV_TRY(bv_expect_shape(context, &view, 1, &count, meaning));
    return bv_indices_to_write(context, &view, indices);
}

bevel_status bevel_lengths_to_offsets(bevel_context *context, const bevel_tensor *lengths,
                                      const bevel_tensor *out) {
    bv_indices from, to;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, lengths, "lengths"));
    BV_TRY(bv_read_indices(context, lengths, "lengths", &from));
    BV_TRY(
        open_list(context, out, "out", BV_INDICES, from.count + 1, "one more than lengths", &to));
    BV_TRY((bv_on_gpu(context) ? bv_gpu_accumulate : bv_accumulate)(context, &from, &to));
    return bv_call_end(context);
}

typedef struct list_job {
    bv_indices from, to;
} list_job;

static void subtract_span(void *argument, const bv_span *span) {
    const list_job *job = argument;
    job->from.kernels->differences(bv_index_address(&job->from, span->bounds[0]),
                                   span->bounds[span->count] - span->bounds[0],
                                   bv_index_address(&job->to, span->bounds[0]));
}

bevel_status bevel_offsets_to_lengths(bevel_context *context, const bevel_tensor *offsets,
                                      const bevel_tensor *out) {
    list_job job;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, offsets, "offsets"));
    BV_TRY(bv_read_offsets(context, offsets, INT64_MAX, &job.from));
    BV_TRY(open_list(context, out, "out", bv_index_type(&job.from), job.from.count - 1,
                     "one fewer than offsets", &job.to));
    if (bv_on_gpu(context)) {
        const bv_gpu_offsets listed = bv_gpu_listed(context, &job.from, INT64_MAX, false);
        BV_TRY(bv_gpu_differences(context, &listed, job.to.data));
        return bv_call_end(context);
    }
    const bv_partition all = bv_even_partition(1, job.to.count, sizeof(int64_t));
    bv_for_each_span(context, &all, subtract_span, &job);
    return bv_call_end(context);
}

bevel_status bevel_offsets_total(bevel_context *context, const bevel_tensor *offsets,
                                 int64_t *total) {
    bv_indices list;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, offsets, "offsets"));
    BV_TRY(bv_require(context, total, "total"));
    BV_TRY(bv_read_offsets(context, offsets, INT64_MAX, &list));
    if (bv_on_gpu(context)) {
        const bv_gpu_offsets listed = bv_gpu_listed(context, &list, INT64_MAX, false);
        BV_TRY(bv_gpu_differences(context, &listed, NULL));
        BV_TRY(bv_gpu_fetch_total(context, &listed, total));
    } else {
        *total = bv_max(bv_index_at(&list, list.count - 1), 0);
    }
    return bv_call_end(context);
}

static void number_span(void *argument, const bv_span *span) {
    const bv_indices *to = argument;
    to->kernels->number(span->bounds, span->count, span->skipped, to->data);
}

bevel_status bevel_segment_positions(bevel_context *context, const bevel_tensor *offsets,
                                     const bevel_tensor *out) {
    bv_indices from, to;
    BV_CALL(context);
    BV_TRY(bv_read_offsets(context, offsets, INT64_MAX, &from));
    const int64_t total = bv_index_at(&from, from.count - 1);
    BV_TRY(bv_expect_cover(context, &from, total, "the result"));
    BV_TRY(open_list(context, out, "out", total > INT32_MAX ? BV_I64 : BV_INDICES, total,
                     "the last offset", &to));
    const bv_partition partition = bv_partition_within(&from, total, to.wide ? 8 : 4);
    bv_for_each_span(context, &partition, number_span, &to);
    return bv_call_end(context);
}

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
                               const bv_partition *keys, bv_indices *offsets) {
    key_job job = {.lengths = lengths};
    int64_t total = 0;
    BV_TRY(bv_take_indices(context, "offset_per_key", keys->segments + 1, true, offsets));
    BV_TRY(bv_scratch_take_zeroed(context, keys->segments, sizeof *job.sums, &job.sums));
    bv_for_each_span(context, keys, sum_keys, &job);
    if (!bv_is_plain_sum((bv_length_sum){.bits = job.bits}, lengths->count))
        BV_TRY(bv_total_length(context, lengths, &total));
    bv_set_index(offsets, 0, total = 0);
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
    bv_indices list, strides, storage, offsets, out_lengths, out_offsets;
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
    BV_TRY(bv_take_indices(context, "", count + 1, true, &storage));
    BV_TRY(bv_partition_keys(context, &list, stride_per_key ? &strides : NULL, count, &storage,
                             &keys));
    if (bv_on_gpu(context)) {
        BV_TRY(bv_gpu_length_per_key(context, &list, &keys, (int64_t *)out_lengths.data));
        BV_TRY(bv_accumulate(context, &out_lengths, &out_offsets));
        return bv_call_end(context);
    }
    BV_TRY(bv_offset_per_key(context, &list, &keys, &offsets));
    memcpy(out_offsets.data, offsets.data, offsets.count * sizeof(int64_t));
    offsets.kernels->differences(offsets.data, count, out_lengths.data);
    return bv_call_end(context);
}
