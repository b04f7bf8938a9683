#include "core/indices.h"

#include "core/context.h"
#include "dispatch/index_kernels_i32.h"
#include "dispatch/index_kernels_i64.h"

enum { INDICES_PER_TASK = 16 << 10 };

static const bv_index_kernels *kernels_for(const bevel_context *context, bool wide) {
    return wide ? bv_index_kernels_i64_for(context->tiers)
                : bv_index_kernels_i32_for(context->tiers);
}

/* Each list is built in one expression. To change a field and then copy the struct would stall on
 * store forwarding, which a tiny call feels. */
bv_indices bv_indices_like(const bevel_context *context, const bv_view *view) {
    const bool wide = view->type == BV_I64;
    return (bv_indices){
        view->name, NULL, view->count, wide, kernels_for(context, wide), .on_gpu = view->on_gpu};
}

bevel_status bv_indices_to_read(bevel_context *context, const bv_view *view, bv_indices *indices) {
    *indices = bv_indices_like(context, view);
    return bv_read(context, view, view->type, &indices->data);
}

bevel_status bv_indices_to_write(bevel_context *context, const bv_view *view, bv_indices *indices) {
    *indices = bv_indices_like(context, view);
    return bv_write(context, view, view->type, &indices->data);
}

bevel_status bv_take_indices(bevel_context *context, const char *name, int64_t count, bool wide,
                             bv_indices *indices) {
    *indices =
        (bv_indices){name, NULL, count, wide, kernels_for(context, wide), .is_private = true};
    return bv_scratch_take(context, count, bv_index_size(indices), &indices->data);
}

bv_index_slot bv_reserve_indices(const bevel_context *context, int64_t *scratch, const char *name,
                                 int64_t count, bool wide) {
    const bv_slot slot = bv_reserve(scratch, count, wide ? 8 : 4);
    return (bv_index_slot){
        {name, NULL, count, wide, kernels_for(context, wide), .is_private = true}, slot};
}

static void copy_range(int64_t begin, int64_t end, void *argument) {
    const bv_indices *from = argument, *to = from + 1;
    memcpy(bv_index_address(to, begin), bv_index_address(from, begin),
           (end - begin) * bv_index_size(from));
}

void bv_copy_indices(bevel_context *context, const void *from, const bv_indices *to) {
    bv_parallel_ranges(context, to->count, INDICES_PER_TASK, copy_range,
                       (bv_indices[]){bv_indices_in(to, from), *to});
}

bevel_status bv_make_private(bevel_context *context, bv_indices *indices) {
    if (indices->is_private || indices->on_gpu)
        return BEVEL_OK;
    const void *shared = indices->data;
    BV_TRY(bv_take_indices(context, indices->name, indices->count, indices->wide, indices));
    bv_copy_indices(context, shared, indices);
    return BEVEL_OK;
}

bevel_status bv_refuse_changed(bevel_context *context, const bv_indices *indices) {
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s changed during the call", indices->name);
}

bevel_status bv_view_list(bevel_context *context, const bevel_tensor *tensor, const char *name,
                          bv_view *view) {
    BV_TRY(bv_view_of(context, tensor, name, BV_INDICES, view));
    return bv_expect_ndim(context, view, 1, "a list of integers");
}

bevel_status bv_read_indices(bevel_context *context, const bevel_tensor *tensor, const char *name,
                             bv_indices *indices) {
    bv_view view;
    BV_TRY(bv_view_list(context, tensor, name, &view));
    return bv_indices_to_read(context, &view, indices);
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

static bevel_status expect_an_offset(bevel_context *context, const char *name, int64_t count) {
    return count > 0
               ? BEVEL_OK
               : BV_FAIL(context, BEVEL_ERROR_VALUE,
                         "%s is empty, expected one more entry than there are segments", name);
}

bevel_status bv_view_offsets(bevel_context *context, const bevel_tensor *tensor, const char *name,
                             bv_view *view) {
    BV_TRY(bv_view_list(context, tensor, name, view));
    return expect_an_offset(context, name, view->count);
}

bevel_status bv_check_offsets(bevel_context *context, const bv_indices *offsets, int64_t limit) {
    BV_TRY(expect_an_offset(context, offsets->name, offsets->count));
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

typedef struct sum_job {
    const bv_indices *lengths;
    bv_length_sums *sums;
} sum_job;

static void sum_part(int64_t begin, int64_t end, void *argument) {
    const sum_job *job = argument;
    job->sums->before[begin / job->sums->part_size + 1] =
        job->lengths->kernels->sum(bv_index_address(job->lengths, begin), end - begin);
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

bevel_status bv_sum_lengths(bevel_context *context, const bv_indices *lengths, int64_t limit,
                            bv_length_sums *sums) {
    const int64_t count = lengths->count;
    sums->part_size = INDICES_PER_TASK * (count / INDICES_PER_TASK / BV_MOST_LENGTH_PARTS + 1);
    bv_parallel_ranges(context, count, sums->part_size, sum_part, &(sum_job){lengths, sums});
    bv_length_sum all = sums->before[0] = (bv_length_sum){0, 0};
    for (int64_t part = 1; (part - 1) * sums->part_size < count; part++)
        all = sums->before[part] =
            (bv_length_sum){all.sum + sums->before[part].sum, all.bits | sums->before[part].bits};
    sums->total = (int64_t)all.sum;
    return bv_is_plain_sum(all, count) && all.sum <= (uint64_t)limit
               ? BEVEL_OK
               : check_lengths(context, lengths, limit, sums->total);
}

typedef struct scan_job {
    const bv_indices *lengths, *offsets;
    const bv_length_sums *sums;
    atomic_bool changed;
} scan_job;

static void scan_part(int64_t begin, int64_t end, void *argument) {
    scan_job *job = argument;
    const bv_indices *to = job->offsets;
    const bv_length_sum *before = &job->sums->before[begin / job->sums->part_size];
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

bevel_status bv_write_offsets(bevel_context *context, const bv_indices *lengths,
                              const bv_length_sums *sums, const bv_indices *offsets) {
    BV_ASSERT(offsets->count == lengths->count + 1 && (offsets->wide || sums->total <= INT32_MAX));
    scan_job job = {lengths, offsets, sums, false};
    bv_set_index(offsets, 0, 0);
    bv_parallel_ranges(context, lengths->count, sums->part_size, scan_part, &job);
    return job.changed ? bv_refuse_changed(context, lengths) : BEVEL_OK;
}

bevel_status bv_accumulate(bevel_context *context, const bv_indices *lengths,
                           const bv_indices *offsets) {
    bv_length_sums sums;
    BV_TRY(bv_sum_lengths(context, lengths, offsets->wide ? INT64_MAX : INT32_MAX, &sums));
    return bv_write_offsets(context, lengths, &sums, offsets);
}

bevel_status bv_offsets_of(bevel_context *context, const bv_indices *lengths, bv_indices *offsets) {
    bv_length_sums sums;
    BV_TRY(bv_sum_lengths(context, lengths, INT64_MAX, &sums));
    BV_TRY(bv_take_indices(context, lengths->name, lengths->count + 1,
                           lengths->wide || sums.total > INT32_MAX, offsets));
    return bv_write_offsets(context, lengths, &sums, offsets);
}

bevel_status bv_total_length(bevel_context *context, const bv_indices *lengths, int64_t *total) {
    bv_length_sums sums;
    BV_TRY(bv_sum_lengths(context, lengths, INT64_MAX, &sums));
    *total = sums.total;
    return BEVEL_OK;
}
