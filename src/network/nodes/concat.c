#include "core/copy.h"
#include "core/parallel.h"
#include "network/value.h"

enum { FEWEST_ROWS = 16, BYTES_PER_WORKER = 32 << 10, BLOCK_BYTES = 64 << 10 };

/* Parts that lie side by side in each row, as the channels of pixels do, are copied in one step.
 * A thread then fills whole rows, and mostly those that it wrote before and reads next. */
typedef struct join_plan {
    bv_schedule rows;
    int64_t row_bytes;
    int count; /* of parts, whose operands follow the result */
    struct join_part {
        int64_t offset, bytes, stride;
    } * parts;
} join_plan;

typedef struct join_job {
    const bevel_context *context;
    const join_plan *plan;
    const bv_view *operands;
} join_job;

static void join_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const join_job *job = argument;
    const join_plan *plan = job->plan;
    char *to = job->operands->data + begin * plan->row_bytes;
    for (int i = 0; i < plan->count; i++) {
        const struct join_part part = plan->parts[i];
        const bv_type type = job->operands->type;
        bv_copy_matrix(
            job->context, end - begin, part.bytes / bv_type_size(type),
            bv_row_major(job->operands[1 + i].data + begin * part.stride, type, part.stride),
            bv_row_major(to + part.offset, type, plan->row_bytes));
    }
}

static bevel_status run_join(bevel_context *context, const void *plan, const bv_view *operands,
                             void *scratch) {
    join_job job = {context, plan, operands};
    bv_parallel_blocks(context, job.plan->rows, join_rows, &job);
    return BEVEL_OK;
}

/* `out` is dense in that order, and not empty. */
static bevel_status fill(bv_planner *p, const bv_value *in, int count, int axis, const int *order,
                         const bv_value *out) {
    bevel_context *context = bv_context_of(p);
    int outer = 0;
    int64_t rows = 1, start = 0;
    for (; order[outer] != axis; outer++)
        rows *= out->view.shape[order[outer]];
    join_plan plan = {.row_bytes = out->view.count / rows * bv_type_size(out->view.type)};
    const bv_value **operands;
    BV_TRY(bv_scratch_take(context, count, sizeof *plan.parts, &plan.parts));
    BV_TRY(bv_scratch_take(context, 1 + count, sizeof(bv_value *), &operands));
    const int64_t unit = plan.row_bytes / out->view.shape[axis];
    for (const bv_value *x = in; x < in + count; start += x++->view.shape[axis]) {
        struct join_part part = {start * unit, x->view.shape[axis] * unit};
        if (rows >= FEWEST_ROWS && bv_has_rows(x, order, x->view.ndim - outer, &part.stride)) {
            plan.parts[plan.count++] = part;
            operands[plan.count] = x;
        } else {
            const bv_value slice = bv_sliced(out, axis, start, x->view.shape[axis], 1);
            BV_TRY(bv_copy_into(p, x, &slice));
        }
    }
    if (plan.count == 0)
        return BEVEL_OK;
    operands[0] = out;
    plan.rows = bv_even_schedule(context, rows, bv_ceil_div(BYTES_PER_WORKER, plan.row_bytes),
                                 bv_max(BLOCK_BYTES / plan.row_bytes, 1), 1);
    return bv_emit(p, &(bv_step_spec){run_join, BV_PLAN(plan), 0, 1 + plan.count, operands});
}

/* Whether the parts are consecutive slices of one value, as the features of a lookup are. */
static bool are_adjacent(const bv_value *in, int count, int axis) {
    for (const bv_value *x = in + 1; x < in + count; x++)
        if (x->storage != in->storage ||
            memcmp(x->view.strides, in->view.strides, x->view.ndim * sizeof(int64_t)) != 0 ||
            x->offset != x[-1].offset + x[-1].view.shape[axis] * in->view.strides[axis])
            return false;
    return true;
}

static bevel_status plan_concat(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    int axis, order[BEVEL_MAX_DIMS];
    BV_TRY(bv_read_axis(p, in->view.ndim, bv_int_attribute(node, "axis", 0), &axis));
    bv_view joined = in->view;
    const bv_value *largest = in;
    int64_t size = 0;
    for (const bv_value *x = in; x < in + node->input_count; x++) {
        BV_TRY(bv_expect_type(p, x, joined.type));
        joined.shape[axis] = x->view.ndim == joined.ndim ? x->view.shape[axis] : 0;
        BV_TRY(bv_expect_shape(bv_context_of(p), &x->view, joined.ndim, joined.shape,
                               "the first input's, but for the axis"));
        size = bv_min(size + joined.shape[axis], BV_MAX_BYTES);
        largest = x->view.count > largest->view.count ? x : largest;
    }
    joined.shape[axis] = size;
    if (largest->view.shape[axis] == size) {
        *out = *largest;
        return BEVEL_OK;
    }
    if (largest->view.count > 0 && in->view.strides[axis] > 0 &&
        are_adjacent(in, node->input_count, axis)) {
        *out = *in;
        out->view.count = largest->view.count / largest->view.shape[axis] * size;
        out->view.shape[axis] = size;
        return BEVEL_OK;
    }
    bv_order_of(largest, order);
    BV_TRY(bv_new_value(p, joined.type, joined.ndim, joined.shape, order, out));
    return out->view.count ? fill(p, in, node->input_count, axis, order, out) : BEVEL_OK;
}

const bv_node_kind bv_concat_nodes[] = {{"Concat", plan_concat, 1, BV_MANY, 1, "axis:int!"}, {0}};
