#include "jagged/bounds.h"

#include "bevel/jagged.h"
#include "core/context.h"
#include "core/copy.h"
#include "core/partition.h"

typedef struct bounds_job {
    bv_indices ids, rows;
    bool repair;
    _Atomic int64_t faults;
} bounds_job;

static bool is_bad_id(const bounds_job *job, int64_t key, int64_t i) {
    return bv_index_at(&job->ids, i) < -1 ||
           bv_index_at(&job->ids, i) >= bv_index_at(&job->rows, key);
}

static void check_keys(void *argument, const bv_span *span) {
    bounds_job *job = argument;
    int64_t faults = 0;
    for (int64_t k = 0; k < span->count; k++) {
        const int64_t key = span->segment + k, begin = span->bounds[k], end = span->bounds[k + 1];
        if (job->ids.kernels->within(bv_index_address(&job->ids, begin), end - begin, -1,
                                     bv_index_at(&job->rows, key) - 1))
            continue;
        for (int64_t i = begin; i < end; i++)
            if (is_bad_id(job, key, i)) {
                faults++;
                if (job->repair)
                    bv_set_index(&job->ids, i, 0);
            }
    }
    if (faults > 0)
        atomic_fetch_add(&job->faults, faults);
}

static bevel_status refuse_first_id(bevel_context *context, const bounds_job *job,
                                    const bv_indices *key_offsets) {
    for (int64_t key = 0; key < job->rows.count; key++)
        for (int64_t i = bv_index_at(key_offsets, key); i < bv_index_at(key_offsets, key + 1); i++)
            if (is_bad_id(job, key, i))
                return BV_FAIL(context, BEVEL_ERROR_INDEX,
                               "ids[%" PRId64 "] is %" PRId64 ", but the table of key %" PRId64
                               " has %" PRId64 " rows",
                               i, bv_index_at(&job->ids, i), key, bv_index_at(&job->rows, key));
    return bv_refuse_changed(context, &job->ids);
}

static int64_t repair_offsets(const bv_indices *offsets, int64_t total) {
    const int64_t last = offsets->count - 1;
    if (offsets->kernels->ascends(offsets->data, last) && bv_index_at(offsets, 0) == 0 &&
        bv_index_at(offsets, last) == total)
        return 0;
    int64_t repairs = 0;
    for (int64_t i = 0, before = 0; i <= last; i++) {
        before = i == 0 ? 0 : i == last ? total : bv_clamp(bv_index_at(offsets, i), before, total);
        repairs += before != bv_index_at(offsets, i);
        bv_set_index(offsets, i, before);
    }
    return repairs;
}

bevel_status bv_plan_check_bounds(bevel_context *context, const bv_view *ids,
                                  const bv_view *offsets, const bv_view *rows, bool repairs,
                                  bv_check_bounds_plan *plan) {
    const int64_t keys = rows->count, bags = offsets->count - 1;
    if (bags < 0 || (keys == 0 ? bags : bags % keys) != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "offsets has %" PRId64
                       " entries, expected one more than a multiple of the %" PRId64 " keys",
                       offsets->count, keys);
    if (bags == 0 && ids->count > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "offsets has no segment to hold the ids");
    if (offsets->type == BV_I32 && ids->count > INT32_MAX)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                       "the number of ids overflows the int32 of offsets");
    plan->ids = bv_indices_like(context, ids);
    plan->offsets = bv_indices_like(context, offsets);
    plan->repairs = repairs;
    plan->scratch = 0;
    plan->rows = bv_reserve_indices(context, &plan->scratch, "rows", keys, rows->type == BV_I64);
    plan->key_offsets = bv_reserve_indices(context, &plan->scratch, "offsets", keys + 1, true);
    return BEVEL_OK;
}

bevel_status bv_run_check_bounds(bevel_context *context, const bv_check_bounds_plan *plan,
                                 void *ids, void *offsets, const void *rows, void *scratch,
                                 int64_t *repaired) {
    bounds_job job = {bv_indices_in(&plan->ids, ids), bv_indices_at(scratch, &plan->rows),
                      plan->repairs, 0};
    const bv_indices bags = bv_indices_in(&plan->offsets, offsets),
                     key_offsets = bv_indices_at(scratch, &plan->key_offsets);
    const int64_t keys = job.rows.count, samples = (bags.count - 1) / bv_max(keys, 1);
    bv_copy_indices(context, rows, &job.rows);
    for (int64_t key = 0; key < keys; key++) /* a repair needs a row 0 to point at */
        if (bv_index_at(&job.rows, key) < job.repair)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "rows[%" PRId64 "] is %" PRId64 ", expected %d or more", key,
                           bv_index_at(&job.rows, key), job.repair);
    if (job.repair) {
        job.faults = repair_offsets(&bags, job.ids.count);
    } else {
        BV_TRY(bv_check_offsets(context, &bags, job.ids.count));
        BV_TRY(bv_expect_cover(context, &bags, job.ids.count, "ids"));
    }
    for (int64_t key = 0, start = 0; key <= keys; key++) {
        start = bv_clamp(bv_index_at(&bags, key * samples), start, job.ids.count);
        bv_set_index(&key_offsets, key, start);
    }
    const bv_partition partition = bv_partition_of(&key_offsets, bv_index_size(&job.ids));
    bv_for_each_span(context, &partition, check_keys, &job);
    *repaired = job.faults;
    return job.faults > 0 && !job.repair ? refuse_first_id(context, &job, &key_offsets) : BEVEL_OK;
}

/* A list that was staged gets its repairs copied back. */
static void write_back(bevel_context *context, const bv_view *view, void *data) {
    const bv_view repaired = bv_dense_view(view, view->type, data);
    if (data != view->data)
        bv_copy(context, &repaired, view);
}

bevel_status bevel_check_bounds(bevel_context *context, const bevel_tensor *ids,
                                const bevel_tensor *offsets, const bevel_tensor *rows,
                                int64_t *repairs) {
    bv_view ids_view, offsets_view, rows_view;
    BV_CALL(context);
    BV_TRY(bv_view_list(context, ids, "ids", &ids_view));
    BV_TRY(bv_view_list(context, offsets, "offsets", &offsets_view));
    BV_TRY(bv_view_list(context, rows, "rows", &rows_view));
    if (repairs) {
        BV_TRY(bv_check_writable(context, &ids_view));
        BV_TRY(bv_check_writable(context, &offsets_view));
    }

    bv_check_bounds_plan plan;
    void *listed, *bounds, *limits, *scratch;
    int64_t repaired;
    BV_TRY(bv_plan_check_bounds(context, &ids_view, &offsets_view, &rows_view, repairs, &plan));
    BV_TRY(bv_read(context, &ids_view, ids_view.type, &listed));
    BV_TRY(bv_read(context, &offsets_view, offsets_view.type, &bounds));
    BV_TRY(bv_read(context, &rows_view, rows_view.type, &limits));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_check_bounds(context, &plan, listed, bounds, limits, scratch, &repaired));
    if (repaired > 0) {
        write_back(context, &ids_view, listed);
        write_back(context, &offsets_view, bounds);
    }
    if (repairs)
        *repairs = repaired;
    return bv_call_end(context);
}
