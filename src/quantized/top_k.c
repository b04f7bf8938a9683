#include "quantized/top_k.h"

#include "dispatch/top_k_kernels.h"

enum { WORK_PER_TASK = 8 << 10, WORK_PER_ROW = 48 };

void bv_plan_top_k(bevel_context *context, int64_t rows, int64_t columns, bv_type codes, int64_t k,
                   bool largest, bv_top_k_plan *plan) {
    *plan = (bv_top_k_plan){
        bv_top_k_kernels_for(context->tiers),
        columns,
        k,
        bv_flip_of(codes) ^ (largest ? 0 : 0xff),
        bv_grain_schedule(context, rows, bv_ceil_div(WORK_PER_TASK, columns + WORK_PER_ROW)),
        .worker_bytes = bv_round_up(k * (int64_t)(sizeof(int64_t) + 1), BV_CACHE_LINE)};
    plan->selected = bv_reserve(&plan->scratch, plan->schedule.workers, plan->worker_bytes);
}

/* A stable counting sort, from the highest code down. Its passes read a snapshot in `codes`, so the
 * ranks stay within `k` even if another thread writes to the row. */
static void sort_places(const bv_code_rows *row, const int64_t *places, int64_t k, uint8_t *codes,
                        uint8_t *out, int64_t *indices) {
    const uint8_t *x = row->codes, flip = row->flip;
    int64_t next[256], low = 255, high = 0;
    for (int64_t i = 0; i < k; i++) {
        codes[i] = x[places[i]] ^ flip;
        low = bv_min(low, codes[i]);
        high = bv_max(high, codes[i]);
    }
    memset(next + low, 0, (high + 1 - low) * sizeof *next);
    for (int64_t i = 0; i < k; i++)
        next[codes[i]]++;
    for (int64_t code = high, before = 0; code >= low; code--) {
        before += next[code];
        next[code] = before - next[code];
    }
    for (int64_t i = 0; i < k; i++) {
        const int64_t rank = next[codes[i]]++;
        out[rank] = codes[i] ^ flip;
        indices[rank] = places[i];
    }
}

typedef struct top_k_job {
    const bv_top_k_plan *plan;
    const uint8_t *x;
    uint8_t *out;
    int64_t *indices;
    char *selected;
} top_k_job;

static void top_of_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const top_k_job *job = argument;
    const bv_top_k_plan *plan = job->plan;
    const int64_t k = plan->k, columns = plan->columns;
    const uint8_t *x_end = job->x + plan->schedule.count * columns;
    int64_t *places = (int64_t *)(job->selected + worker * plan->worker_bytes);
    for (int64_t r = begin; r < end; r++) {
        const bv_code_rows row = {job->x + r * columns, x_end, 1, columns, columns, plan->flip};
        for (int64_t listed = plan->kernels->select(&row, k, places); listed < k; listed++)
            places[listed] = listed;
        sort_places(&row, places, k, (uint8_t *)(places + k), job->out + r * k,
                    job->indices + r * k);
    }
}

void bv_run_top_k(bevel_context *context, const bv_top_k_plan *plan, const uint8_t *x, uint8_t *out,
                  int64_t *indices, void *scratch) {
    bv_parallel_blocks(context, plan->schedule, top_of_rows,
                       &(top_k_job){plan, x, out, indices, bv_slot_at(scratch, plan->selected)});
}

bevel_status bevel_quantized_top_k(bevel_context *context, const bevel_tensor *x, int64_t k,
                                   int32_t axis, bool largest, const bevel_tensor *out,
                                   const bevel_tensor *indices) {
    bv_view from, to, places;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_BYTES, &from));
    BV_TRY(bv_resolve_axis(context, &from, axis, &axis));
    if (k < 0 || k > from.shape[axis])
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "k is %" PRId64 ", expected 0 to %" PRId64, k,
                       from.shape[axis]);
    bevel_shape shape = bv_shape_of(&from);
    shape.sizes[axis] = k;
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    BV_TRY(bv_expect_codes_like(context, &to, &from, &shape));
    BV_TRY(bv_view_of(context, indices, "indices", BV_I64, &places));
    BV_TRY(bv_expect_shape(context, &places, shape.ndim, shape.sizes, "the shape of out"));
    if (to.count == 0)
        return bv_call_end(context);

    const int64_t columns = from.shape[axis];
    bv_axis_order order = bv_memory_order(&from);
    bv_move_place(&order, bv_place_of(&order, axis), from.ndim - 1);
    bv_reorder(&from, &order);
    bv_reorder(&to, &order);
    bv_reorder(&places, &order);
    bv_top_k_plan plan;
    bv_staged_codes staged;
    int64_t *out_indices;
    bv_plan_top_k(context, from.count / columns, columns, from.type, k, largest, &plan);
    BV_TRY(bv_stage_codes(context, &from, &to, plan.scratch, &staged));
    BV_TRY(bv_write(context, &places, BV_I64, &out_indices));
    bv_run_top_k(context, &plan, staged.x, staged.out, out_indices, staged.scratch);
    return bv_call_end(context);
}
