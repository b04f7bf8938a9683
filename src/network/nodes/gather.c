/* Gather, GatherND and GatherElements. */
#include "network/nodes/indexing.h"

enum {
    BYTES_PER_TASK = 64 << 10,
    ROW_OVERHEAD = 16,           /* the cost of finding a row, in bytes moved */
    MOST_VIEWED_INDICES = 65536, /* that planning reads in search of a pattern */
};

/* The data is [outer axes][`depth` indexed axes][a dense row], and the output is dense. */
typedef struct row_plan {
    int outer, depth;
    bool is_batched; /* each outer position has its own tuples */
    int64_t tuples, row_bytes;
} row_plan;

typedef struct gather_job {
    const void *plan;
    const bv_view *data, *indices, *out;
    atomic_flag failed;
    int64_t bad_index, bad_size;
} gather_job;

static bool find_index(gather_job *job, const char *from, int64_t size, int64_t *index) {
    *index = bv_load_index(job->indices->type, from);
    if (bv_wrap_index(index, size))
        return true;
    if (!atomic_flag_test_and_set(&job->failed)) {
        job->bad_index = *index;
        job->bad_size = size;
    }
    return false;
}

static bevel_status run_gather(bevel_context *context, const void *plan, const bv_view *operands,
                               int64_t rows, int64_t row_cost, bevel_range_function gather) {
    gather_job job = {plan, &operands[0], &operands[1], &operands[2], ATOMIC_FLAG_INIT};
    bv_parallel_ranges(context, rows, bv_ceil_div(BYTES_PER_TASK, row_cost), gather, &job);
    if (!atomic_flag_test_and_set(&job.failed))
        return BEVEL_OK;
    /* Alone, to name the first that is wrong. */
    atomic_flag_clear(&job.failed);
    gather(0, rows, &job);
    return bv_refuse_index(context, job.indices, job.bad_index, job.bad_size);
}

/* ---- Rows ---- */

static void gather_rows(int64_t begin, int64_t end, void *argument) {
    gather_job *job = argument;
    const row_plan plan = *(const row_plan *)job->plan;
    const bv_view *data = job->data;
    const int64_t index_size = bv_type_size(job->indices->type);
    for (int64_t row = begin; row < end;) {
        const int64_t outer = row / plan.tuples, stop = bv_min(end, (outer + 1) * plan.tuples);
        const int64_t first = plan.is_batched ? row : row % plan.tuples;
        const char *base = bv_address_in(data, plan.outer, outer);
        const char *next = job->indices->data + first * plan.depth * index_size;
        for (; row < stop; row++) {
            const char *from = base;
            for (int d = plan.outer; d < plan.outer + plan.depth; d++, next += index_size) {
                int64_t index;
                if (!find_index(job, next, data->shape[d], &index))
                    return;
                from += index * data->strides[d];
            }
            bv_move_bytes(job->out->data + row * plan.row_bytes, from, plan.row_bytes);
        }
    }
}

static bevel_status run_rows(bevel_context *context, const void *plan, const bv_view *operands,
                             void *scratch) {
    const int64_t row_bytes = ((const row_plan *)plan)->row_bytes;
    const int64_t rows = operands[2].count * bv_type_size(operands[2].type) / row_bytes;
    return run_gather(context, plan, operands, rows, row_bytes + ROW_OVERHEAD, gather_rows);
}

static bevel_status emit_rows(bv_planner *p, row_plan plan, bv_value data, const bv_value *indices,
                              const bv_value *out) {
    if (out->view.count == 0)
        return BEVEL_OK;
    bool has_dense_rows = true;
    plan.row_bytes = bv_type_size(data.view.type);
    for (int d = data.view.ndim - 1; d >= plan.outer + plan.depth; d--) {
        has_dense_rows &= data.view.shape[d] == 1 || data.view.strides[d] == plan.row_bytes;
        plan.row_bytes *= data.view.shape[d];
    }
    if (!has_dense_rows)
        BV_TRY(bv_in_order(p, &data, NULL, &data));
    bv_value list;
    BV_TRY(bv_in_order(p, indices, NULL, &list));
    return bv_emit(p, &(bv_step_spec){run_rows, BV_PLAN(plan), BV_OPERANDS(&data, &list, out)});
}

/* Whether the indices are first + i * steps[0] + j * steps[1] + ..., and all in range. */
static bool is_regular(const bv_view *indices, const char *list, int64_t size, int64_t *first,
                       int64_t steps[BEVEL_MAX_DIMS]) {
    bv_view pattern = *indices;
    memset(pattern.strides, 0, sizeof pattern.strides);
    int d = indices->ndim - 1;
    for (int64_t i = 0, span = 1; i < indices->count; i++) {
        int64_t index = bv_load_index(indices->type, list + i * bv_type_size(indices->type));
        if (!bv_wrap_index(&index, size) || index > INT32_MAX)
            return false;
        if (i == 0)
            *first = index;
        for (; i == span && d >= 0; span *= indices->shape[d--])
            pattern.strides[d] = indices->shape[d] > 1 ? index - *first : 0;
        if (index != *first + bv_offset_in(&pattern, pattern.ndim, i))
            return false;
    }
    memcpy(steps, pattern.strides, sizeof pattern.strides);
    return true;
}

static bevel_status gather_as_view(bv_planner *p, const bv_value *in, int axis,
                                   const bevel_shape *shape, bv_value *out, bool *is_view) {
    const bv_view *data = &in[0].view, *indices = &in[1].view;
    const char *list;
    int64_t first = 0, steps[BEVEL_MAX_DIMS];
    *is_view = false;
    if (!bv_is_known(&in[1]) || indices->count == 0 || indices->count > MOST_VIEWED_INDICES)
        return BEVEL_OK;
    BV_TRY(bv_contents(p, &in[1], &list));
    if (!is_regular(indices, list, data->shape[axis], &first, steps))
        return BEVEL_OK;
    *out = bv_sliced(in, axis, first, 1, 1);
    BV_TRY(bv_view_of_shape(bv_context_of(p), data->name, data->type, shape->ndim, shape->sizes,
                            &out->view));
    for (int d = 0; d < shape->ndim; d++)
        out->view.strides[d] = d < axis                   ? data->strides[d]
                               : d < axis + indices->ndim ? data->strides[axis] * steps[d - axis]
                                                          : data->strides[d + 1 - indices->ndim];
    *is_view = true;
    return BEVEL_OK;
}

static bevel_status plan_gather(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    const bv_view *data = &in[0].view, *indices = &in[1].view;
    int axis;
    bool is_view;
    bevel_shape shape = {0};
    BV_TRY(bv_expect_type(p, &in[1], BV_INDICES));
    BV_TRY(bv_read_axis(p, data->ndim, bv_int_attribute(node, "axis", 0), &axis));
    BV_TRY(bv_append_sizes(p, &shape, data->shape, axis));
    BV_TRY(bv_append_sizes(p, &shape, indices->shape, indices->ndim));
    BV_TRY(bv_append_sizes(p, &shape, data->shape + axis + 1, data->ndim - axis - 1));
    BV_TRY(gather_as_view(p, in, axis, &shape, out, &is_view));
    if (is_view)
        return BEVEL_OK;

    /* The output keeps the data's order in memory, with the indices' axes in place of `axis`. */
    int order[BEVEL_MAX_DIMS], out_order[BEVEL_MAX_DIMS], placed = 0;
    row_plan plan = {.depth = 1, .tuples = indices->count};
    bv_order_of(in, order);
    for (int i = 0; i < data->ndim; i++) {
        if (order[i] != axis) {
            out_order[placed++] = order[i] + (order[i] > axis ? indices->ndim - 1 : 0);
            continue;
        }
        plan.outer = i;
        for (int d = 0; d < indices->ndim; d++)
            out_order[placed++] = axis + d;
    }
    BV_TRY(bv_new_value(p, data->type, shape.ndim, shape.sizes, out_order, out));
    return emit_rows(p, plan, bv_permuted(in, order), &in[1], out);
}

static bevel_status plan_gather_nd(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    const bv_view *indices = &in[1].view;
    const int64_t batch_dims = bv_int_attribute(node, "batch_dims", 0);
    bevel_shape shape;
    BV_TRY(bv_shape_of_slices(p, &in[0], &in[1], batch_dims, &shape));
    BV_TRY(bv_new_value(p, in->view.type, shape.ndim, shape.sizes, NULL, out));
    row_plan plan = {(int)batch_dims, (int)indices->shape[indices->ndim - 1], true, 1};
    for (int d = plan.outer; d < indices->ndim - 1; d++)
        plan.tuples *= indices->shape[d];
    return emit_rows(p, plan, in[0], &in[1], out);
}

/* ---- Elements ---- */

/* The usual line, with no branch but its check. Returns how many elements it took. */
static int64_t gather_words(const char *from, int64_t step, int64_t stride, int64_t size,
                            const char *list, int64_t list_step, int64_t width, char *to) {
    int64_t i = 0;
    for (; i < width; i++, from += step, list += list_step) {
        const int64_t index = bv_load_index(BV_I64, list);
        if ((uint64_t)index >= (uint64_t)size)
            break;
        memcpy(to + 4 * i, from + index * stride, 4);
    }
    return i;
}

static void gather_elements(int64_t begin, int64_t end, void *argument) {
    gather_job *job = argument;
    const bv_view *data = job->data, *indices = job->indices;
    const int axis = *(const int *)job->plan, last = data->ndim - 1;
    const bv_view beside = bv_beside_indices(data, indices, axis);
    const int64_t width = indices->shape[last], size = bv_type_size(data->type);
    /* Exporters pick rows by expanding one index along each. */
    const int64_t run = indices->strides[last] == 0 && beside.strides[last] == size ? width : 1;
    for (int64_t row = begin; row < end; row++) {
        const char *from = data->data + bv_offset_in(&beside, last, row);
        const char *list = bv_address_in(indices, last, row);
        char *to = job->out->data + row * width * size;
        const int64_t done =
            run == 1 && size == 4 && indices->type == BV_I64
                ? gather_words(from, beside.strides[last], data->strides[axis], data->shape[axis],
                               list, indices->strides[last], width, to)
                : 0;
        for (int64_t i = done, index; i < width; i += run) {
            if (!find_index(job, list + i * indices->strides[last], data->shape[axis], &index))
                return;
            bv_move_bytes(to + i * size,
                          from + i * beside.strides[last] + index * data->strides[axis],
                          run * size);
        }
    }
}

static bevel_status run_elements(bevel_context *context, const void *plan, const bv_view *operands,
                                 void *scratch) {
    const int64_t width = operands[2].shape[operands[2].ndim - 1];
    return run_gather(context, plan, operands, operands[2].count / width,
                      bv_product(width, ROW_OVERHEAD), gather_elements);
}

static bevel_status plan_gather_elements(bv_planner *p, const bv_node *node, const bv_value *in,
                                         bv_value *out) {
    int axis;
    BV_TRY(bv_check_element_indices(p, node, &in[0], &in[1], &axis));
    BV_TRY(bv_new_value(p, in->view.type, in->view.ndim, in[1].view.shape, NULL, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    return bv_emit(p,
                   &(bv_step_spec){run_elements, BV_PLAN(axis), BV_OPERANDS(&in[0], &in[1], out)});
}

const bv_node_kind bv_gather_nodes[] = {
    {"Gather", plan_gather, 2, 2, 1, "axis:int"},
    {"GatherElements", plan_gather_elements, 2, 2, 1, "axis:int"},
    {"GatherND", plan_gather_nd, 2, 2, 1, "batch_dims:int"},
    {0},
};
