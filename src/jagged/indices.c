#include "jagged/indices.h"

#include "dispatch/index_kernels_i32.h"
#include "dispatch/index_kernels_i64.h"
#include "gpu/gpu.h"

enum { INDICES_PER_TASK = 16 << 10 };

static bv_indices describe(const bevel_context *context, const char *name, int64_t count,
                           bool wide) {
    return (bv_indices){.name = name,
                        .count = count,
                        .wide = wide,
                        .kernels = wide ? bv_index_kernels_i64_for(context->tiers)
                                        : bv_index_kernels_i32_for(context->tiers)};
}

bevel_status bv_indices_to_read(bevel_context *context, const bv_view *view, bv_indices *indices) {
    *indices = describe(context, view->name, view->count, view->type == BV_I64);
    indices->on_gpu = view->on_gpu;
    return bv_read(context, view, view->type, &indices->data);
}

bevel_status bv_indices_to_write(bevel_context *context, const bv_view *view, bv_indices *indices) {
    *indices = describe(context, view->name, view->count, view->type == BV_I64);
    indices->on_gpu = view->on_gpu;
    return bv_write(context, view, view->type, &indices->data);
}

bevel_status bv_take_indices(bevel_context *context, const char *name, int64_t count, bool wide,
                             bv_indices *indices) {
    *indices = describe(context, name, count, wide);
    indices->is_private = true;
    return bv_scratch_take(context, count, wide ? 8 : 4, &indices->data);
}

static void copy_range(int64_t begin, int64_t end, void *argument) {
    const bv_indices *from = argument, *to = from + 1;
    memcpy(bv_index_address(to, begin), bv_index_address(from, begin),
           (end - begin) * (from->wide ? 8 : 4));
}

bevel_status bv_make_private(bevel_context *context, bv_indices *indices) {
    if (indices->is_private || indices->on_gpu)
        return BEVEL_OK;
    const bv_indices shared = *indices;
    BV_TRY(bv_take_indices(context, shared.name, shared.count, shared.wide, indices));
    bv_parallel_ranges(context, shared.count, INDICES_PER_TASK, copy_range,
                       (bv_indices[]){shared, *indices});
    return BEVEL_OK;
}

bevel_status bv_refuse_changed(bevel_context *context, const bv_indices *indices) {
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s changed during the call", indices->name);
}

bevel_status bv_view_indices(bevel_context *context, const bevel_tensor *tensor, const char *name,
                             bv_view *view, bv_indices *indices) {
    BV_TRY(bv_view_of(context, tensor, name, BV_INDICES, view));
    BV_TRY(bv_expect_ndim(context, view, 1, "a list of integers"));
    return bv_indices_to_read(context, view, indices);
}

bevel_status bv_read_indices(bevel_context *context, const bevel_tensor *tensor, const char *name,
                             bv_indices *indices) {
    bv_view view;
    return bv_view_indices(context, tensor, name, &view, indices);
}

bevel_status bv_read_host_indices(bevel_context *context, const bevel_tensor *tensor,
                                  const char *name, bv_indices *indices) {
    bv_view view;
    BV_TRY(bv_view_here_or_on_host(context, tensor, name, BV_INDICES, &view));
    BV_TRY(bv_expect_ndim(context, &view, 1, "a list of integers"));
    BV_TRY(bv_indices_to_read(context, &view, indices));
    if (!view.on_gpu)
        return BEVEL_OK;
    const void *address = indices->data;
    BV_TRY(bv_take_indices(context, name, view.count, indices->wide, indices));
    return bv_gpu_fetch(context, address, view.count * bv_type_size(view.type), indices->data);
}

typedef struct ascent_job {
    const bv_indices *offsets;
    atomic_bool falls;
} ascent_job;

static void check_ascent(int64_t begin, int64_t end, void *argument) {
    ascent_job *job = argument;
    if (!job->offsets->kernels->ascends(bv_index_address(job->offsets, begin), end - begin))
        atomic_store(&job->falls, true);
}

bevel_status bv_check_offsets(bevel_context *context, const bv_indices *offsets, int64_t limit) {
    if (offsets->count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s is empty, expected one more entry than there are segments",
                       offsets->name);
    if (offsets->on_gpu)
        return BEVEL_OK;
    ascent_job job = {offsets, false};
    bv_parallel_ranges(context, offsets->count - 1, INDICES_PER_TASK, check_ascent, &job);
    if (!job.falls && bv_index_at(offsets, 0) >= 0 &&
        bv_index_at(offsets, offsets->count - 1) <= limit)
        return BEVEL_OK;
    int64_t i = 0, before = 0, offset;
    while ((offset = bv_index_at(offsets, i)) >= before && offset <= limit &&
           i + 1 < offsets->count) {
        before = offset;
        i++;
    }
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s[%" PRId64 "] is %" PRId64 ", %s %" PRId64,
                   offsets->name, i, offset,
                   offset > limit ? "past the end of the values at"
                   : i > 0        ? "less than the one before it,"
                                  : "less than",
                   offset > limit ? limit : before);
}

bevel_status bv_read_offsets(bevel_context *context, const bevel_tensor *tensor, int64_t limit,
                             bv_indices *offsets) {
    BV_TRY(bv_read_indices(context, tensor, "offsets", offsets));
    return bv_check_offsets(context, offsets, limit);
}

bevel_status bv_expect_cover(bevel_context *context, const bv_indices *offsets, int64_t total,
                             const char *name) {
    if (offsets->on_gpu)
        return BEVEL_OK;
    const int64_t first = bv_index_at(offsets, 0), last = bv_index_at(offsets, offsets->count - 1);
    if (first == 0 && last == total)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "%s run from %" PRId64 " to %" PRId64 ", expected 0 to the %" PRId64
                   " rows of %s",
                   offsets->name, first, last, total, name);
}

typedef struct length_job {
    const bv_indices *lengths, *offsets;
    bv_length_sum *sums; /* for each task and one more; then `sum` is that of all before it */
    atomic_bool changed;
} length_job;

static void sum_lengths(int64_t begin, int64_t end, void *argument) {
    const length_job *job = argument;
    job->sums[begin / INDICES_PER_TASK] =
        job->lengths->kernels->sum(bv_index_address(job->lengths, begin), end - begin);
}

static void write_offsets(int64_t begin, int64_t end, void *argument) {
    length_job *job = argument;
    const bv_indices *to = job->offsets;
    const bv_length_sum *before = &job->sums[begin / INDICES_PER_TASK];
    char *ends = bv_index_address(to, begin + 1);
    job->lengths->kernels->accumulate(bv_index_address(job->lengths, begin), end - begin,
                                      (int64_t)before[0].sum, to->wide, ends);
    /* This was the second pass over the lengths, and private offsets are trusted from here on. */
    if (to->is_private && !job->lengths->is_private &&
        (bv_index_at(to, begin + 1) < (int64_t)before[0].sum ||
         bv_index_at(to, end) != (int64_t)before[1].sum ||
         !to->kernels->ascends(ends, end - begin - 1)))
        atomic_store(&job->changed, true);
}

/* One by one, to find the position. */
static bevel_status check_lengths(bevel_context *context, const bv_indices *lengths, int64_t limit,
                                  int64_t expected) {
    int64_t total = 0;
    for (int64_t i = 0; i < lengths->count; i++) {
        const int64_t length = bv_index_at(lengths, i);
        if (length < 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "%s[%" PRId64 "] is %" PRId64 ", expected 0 or more", lengths->name, i,
                           length);
        if (length > limit - total)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                           "the sum of %s overflows int%d at position %" PRId64, lengths->name,
                           limit == INT32_MAX ? 32 : 64, i);
        total += length;
    }
    return total == expected ? BEVEL_OK : bv_refuse_changed(context, lengths);
}

static bevel_status sum_by_task(bevel_context *context, length_job *job, int64_t limit,
                                int64_t *total) {
    const int64_t count = job->lengths->count, tasks = bv_ceil_div(count, INDICES_PER_TASK);
    BV_TRY(bv_scratch_take(context, tasks + 1, sizeof *job->sums, &job->sums));
    bv_parallel_ranges(context, count, INDICES_PER_TASK, sum_lengths, job);
    bv_length_sum all = {0, 0};
    for (int64_t task = 0; task < tasks; task++) {
        const bv_length_sum part = job->sums[task];
        job->sums[task].sum = all.sum;
        all = (bv_length_sum){all.sum + part.sum, all.bits | part.bits};
    }
    job->sums[tasks] = all;
    *total = (int64_t)all.sum;
    return bv_is_plain_sum(all, count) && all.sum <= (uint64_t)limit
               ? BEVEL_OK
               : check_lengths(context, job->lengths, limit, *total);
}

bevel_status bv_total_length(bevel_context *context, const bv_indices *lengths, int64_t *total) {
    return sum_by_task(context, &(length_job){.lengths = lengths}, INT64_MAX, total);
}

static void finish_offsets(bevel_context *context, length_job *job) {
    bv_set_index(job->offsets, 0, 0);
    bv_parallel_ranges(context, job->lengths->count, INDICES_PER_TASK, write_offsets, job);
}

bevel_status bv_accumulate(bevel_context *context, const bv_indices *lengths,
                           const bv_indices *offsets) {
    length_job job = {.lengths = lengths, .offsets = offsets};
    int64_t total;
    BV_TRY(sum_by_task(context, &job, offsets->wide ? INT64_MAX : INT32_MAX, &total));
    finish_offsets(context, &job);
    return BEVEL_OK;
}

bevel_status bv_offsets_of(bevel_context *context, const bv_indices *lengths, bv_indices *offsets) {
    length_job job = {.lengths = lengths, .offsets = offsets};
    int64_t total;
    BV_TRY(sum_by_task(context, &job, INT64_MAX, &total));
    BV_TRY(bv_take_indices(context, lengths->name, lengths->count + 1,
                           lengths->wide || total > INT32_MAX, offsets));
    finish_offsets(context, &job);
    return job.changed ? bv_refuse_changed(context, lengths) : BEVEL_OK;
}

bevel_status bv_view_rows(bevel_context *context, const bevel_tensor *tensor, const char *name,
                          unsigned types, bv_view *view, int64_t *width) {
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    if (view->ndim == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is a scalar, expected [rows, ...]", name);
    *width = 1;
    for (int d = 1; d < view->ndim; d++)
        *width *= view->shape[d];
    return BEVEL_OK;
}

bevel_status bv_view_rows_like(bevel_context *context, const bevel_tensor *tensor, const char *name,
                               unsigned types, const bv_view *like, int64_t rows, bv_view *view) {
    int64_t shape[BEVEL_MAX_DIMS];
    memcpy(shape, like->shape, like->ndim * sizeof *shape);
    shape[0] = rows;
    BV_TRY(bv_view_of(context, tensor, name, types, view));
    return bv_expect_shape(context, view, like->ndim, shape, "the rows of the result");
}
