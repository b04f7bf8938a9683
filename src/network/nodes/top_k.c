/* TopK. Among equals the lower index comes first, and NaN is larger than any number. */
#include "core/axes.h"
#include "network/nodes/indexing.h"
#include "network/nodes/ranking.h"

enum { ELEMENTS_PER_WORKER = 8192 };

typedef struct top_plan {
    uint64_t flip; /* all ones for the smallest */
    int workers;
} top_plan;

typedef struct top_job {
    const top_plan *plan;
    const bv_view *x, *values, *indices; /* with the axis last */
    bv_candidate *heaps;
} top_job;

BV_INLINE void select_best(bv_type type, const char *line, int64_t stride, int64_t size,
                           uint64_t flip, int64_t k, bv_candidate *heap) {
    for (int64_t i = k - 1; i >= 0; i--)
        bv_sift_down(heap, k, i, (bv_candidate){bv_rank_key(type, line + i * stride) ^ flip, i});
    for (int64_t i = k; i < size; i++) {
        const uint64_t key = bv_rank_key(type, line + i * stride) ^ flip;
        if (key > heap->key)
            bv_sift_down(heap, k, 0, (bv_candidate){key, i});
    }
}

static void select_line(void *argument, int64_t row, int worker) {
    const top_job *job = argument;
    const bv_view *x = job->x, *values = job->values, *indices = job->indices;
    const int last = x->ndim - 1;
    const int64_t k = values->shape[last], stride = x->strides[last];
    const char *line = bv_address_in(x, last, row);
    bv_candidate *heap = job->heaps + worker * k;
    if (x->type == BV_F32)
        select_best(BV_F32, line, stride, x->shape[last], job->plan->flip, k, heap);
    else
        select_best(x->type, line, stride, x->shape[last], job->plan->flip, k, heap);
    char *to = bv_address_in(values, last, row);
    char *list = bv_address_in(indices, last, row);
    for (int64_t i = k - 1; i >= 0; i--) {
        bv_move_bytes(to + i * values->strides[last], line + heap->index * stride,
                      bv_type_size(x->type));
        *(int64_t *)(list + i * indices->strides[last]) = heap->index;
        bv_sift_down(heap, i, 0, heap[i]);
    }
}

static bevel_status run_top_k(bevel_context *context, const void *plan, const bv_view *operands,
                              void *scratch) {
    top_job job = {plan, &operands[0], &operands[1], &operands[2], scratch};
    bv_parallel(context, job.plan->workers, job.x->count / job.x->shape[job.x->ndim - 1],
                select_line, &job);
    return BEVEL_OK;
}

static bevel_status plan_top_k(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    bevel_context *context = bv_context_of(p);
    bevel_shape shape = bv_shape_of(&in->view);
    int64_t k = -1;
    int axis, count;
    BV_TRY(bv_read_axis(p, shape.ndim, bv_int_attribute(node, "axis", -1), &axis));
    BV_TRY(bv_read_ints(p, &in[1], 1, &k, &count));
    if (k < 0 || k > shape.sizes[axis])
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "k is %" PRId64 ", but '%.100s' has %" PRId64 " elements along axis %d", k,
                       in->view.name, shape.sizes[axis], axis);
    shape.sizes[axis] = k;
    bv_value x = *in, values, indices;
    BV_TRY(bv_new_value(p, x.view.type, shape.ndim, shape.sizes, NULL, &values));
    BV_TRY(bv_new_value(p, BV_I64, shape.ndim, shape.sizes, NULL, &indices));
    out[0] = values;
    if (node->output_count > 1)
        out[1] = indices;
    if (values.view.count == 0)
        return BEVEL_OK;
    bv_put_last(&x.view, axis);
    bv_put_last(&values.view, axis);
    bv_put_last(&indices.view, axis);
    const top_plan plan = {
        bv_int_attribute(node, "largest", 1) ? 0 : UINT64_MAX,
        (int)bv_min(bv_workers(context, x.view.count, ELEMENTS_PER_WORKER), values.view.count / k)};
    return bv_emit(p, &(bv_step_spec){run_top_k, BV_PLAN(plan),
                                      bv_product(k, plan.workers * (int64_t)sizeof(bv_candidate)),
                                      BV_OPERANDS(&x, &values, &indices)});
}

const bv_node_kind bv_top_k_nodes[] = {
    {"TopK", plan_top_k, 2, 2, 2, "axis:int largest:int sorted:int"},
    {0},
};
