/* The nodes that only change how a value is indexed, and those that read only its shape. */
#include "network/value.h"

static bevel_status plan_identity(bv_planner *p, const bv_node *node, const bv_value *in,
                                  bv_value *out) {
    *out = *in;
    return BEVEL_OK;
}

/* Require(x, condition) is x. It refuses the sizes for which a traced model would take another
 * path.
 */
static bevel_status plan_require(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    const char *holds;
    BV_TRY(bv_expect_type(p, &in[1], BV_BOOL));
    BV_TRY(bv_expect_ndim(bv_context_of(p), &in[1].view, 0, "one truth value"));
    BV_TRY(bv_contents(p, &in[1], &holds));
    if (!*holds)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "the network takes only %.200s",
                       bv_text_attribute(node, "what", "other inputs"));
    *out = *in;
    return BEVEL_OK;
}

static int64_t clamp_bound(int64_t bound, int64_t size, int64_t low, int64_t high) {
    return bv_clamp(bound < 0 ? bv_max(bound, -BV_MAX_BYTES) + size : bound, low, high);
}

static bevel_status plan_shape(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    const int ndim = in->view.ndim;
    const int64_t start = clamp_bound(bv_int_attribute(node, "start", 0), ndim, 0, ndim);
    const int64_t end = clamp_bound(bv_int_attribute(node, "end", ndim), ndim, start, ndim);
    return bv_known_value(p, BV_I64, 1, (int64_t[]){end - start}, in->view.shape + start, out);
}

static bevel_status plan_size(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    return bv_known_value(p, BV_I64, 0, NULL, &in->view.count, out);
}

static bevel_status plan_reshape(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    int64_t shape[BEVEL_MAX_DIMS], known = 1;
    int ndim, inferred = -1;
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, shape, &ndim));
    for (int d = 0; d < ndim; d++) {
        if (shape[d] == 0 && d < in->view.ndim && !bv_int_attribute(node, "allowzero", 0))
            shape[d] = in->view.shape[d];
        if (shape[d] == -1 && inferred < 0)
            inferred = d;
        else
            known = bv_product(known, shape[d]);
    }
    if (inferred >= 0 && (known <= 0 || in->view.count % known != 0))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' has shape %s, which cannot be reshaped to %s", in->view.name,
                       bv_shape_text(in->view.ndim, in->view.shape).letters,
                       bv_shape_text(ndim, shape).letters);
    if (inferred >= 0)
        shape[inferred] = in->view.count / known;
    return bv_reshape(p, in, ndim, shape, out);
}

static bevel_status plan_flatten(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    const int64_t given = bv_int_attribute(node, "axis", 1);
    int axis = in->view.ndim;
    if (given != axis)
        BV_TRY(bv_read_axis(p, in->view.ndim, given, &axis));
    int64_t shape[] = {1, 1};
    for (int d = 0; d < in->view.ndim; d++)
        shape[d >= axis] *= in->view.shape[d];
    return bv_reshape(p, in, 2, shape, out);
}

static bevel_status plan_squeeze(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    int64_t axes[BEVEL_MAX_DIMS], shape[BEVEL_MAX_DIMS];
    int count, ndim = 0;
    unsigned chosen;
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, axes, &count));
    BV_TRY(bv_read_axes(p, in->view.ndim, axes, count, &chosen));
    for (int d = 0; d < in->view.ndim; d++) {
        if (chosen >> d & 1 && in->view.shape[d] != 1)
            return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                           "'%.100s' has size %" PRId64 " in dimension %d, expected 1",
                           in->view.name, in->view.shape[d], d);
        if (count > 0 ? !(chosen >> d & 1) : in->view.shape[d] != 1)
            shape[ndim++] = in->view.shape[d];
    }
    return bv_reshape(p, in, ndim, shape, out);
}

static bevel_status plan_unsqueeze(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    int64_t axes[BEVEL_MAX_DIMS], shape[BEVEL_MAX_DIMS];
    int count;
    unsigned chosen;
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS - in->view.ndim, axes, &count));
    const int ndim = in->view.ndim + count;
    BV_TRY(bv_read_axes(p, ndim, axes, count, &chosen));
    for (int d = 0, own = 0; d < ndim; d++)
        shape[d] = chosen >> d & 1 ? 1 : in->view.shape[own++];
    return bv_reshape(p, in, ndim, shape, out);
}

static bevel_status plan_transpose(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    const int ndim = in->view.ndim;
    const int64_t *perm, count = bv_ints_attribute(node, "perm", &perm);
    if (perm && count != ndim)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "perm has %" PRId64 " entries, but '%.100s' has %d dimensions", count,
                       in->view.name, ndim);
    int axes[BEVEL_MAX_DIMS];
    unsigned chosen;
    BV_TRY(bv_read_axes(p, ndim, perm, (int)count, &chosen));
    for (int d = 0; d < ndim; d++)
        axes[d] = perm ? (int)(perm[d] + ndim) % ndim : ndim - 1 - d;
    *out = bv_permuted(in, axes);
    return BEVEL_OK;
}

static bevel_status plan_expand(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    bevel_shape shape;
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, shape.sizes, &shape.ndim));
    BV_TRY(bv_join_shape(p, in, &shape));
    return bv_broadcast(p, in, shape.ndim, shape.sizes, out);
}

static bevel_status plan_slice(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    enum { STARTS, ENDS, AXES, STEPS, LISTS };
    int64_t lists[LISTS][BEVEL_MAX_DIMS];
    int counts[LISTS];
    for (int i = 0; i < LISTS; i++) {
        BV_TRY(bv_read_ints(p, &in[1 + i], BEVEL_MAX_DIMS, lists[i], &counts[i]));
        if (bv_is_given(&in[1 + i]) && counts[i] != counts[STARTS])
            return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                           "'%.100s' has %d elements, but there are %d starts", in[1 + i].view.name,
                           counts[i], counts[STARTS]);
    }
    unsigned chosen;
    BV_TRY(bv_read_axes(p, in->view.ndim, lists[AXES], counts[AXES], &chosen));
    *out = *in;
    for (int i = 0, axis; i < counts[STARTS]; i++) {
        BV_TRY(bv_read_axis(p, in->view.ndim, counts[AXES] ? lists[AXES][i] : i, &axis));
        const int64_t size = in->view.shape[axis];
        const int64_t step =
            counts[STEPS] ? bv_clamp(lists[STEPS][i], -BV_MAX_BYTES, BV_MAX_BYTES) : 1;
        if (step == 0)
            return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "a step is 0");
        const int64_t last = step > 0 ? size : size - 1;
        const int64_t start = clamp_bound(lists[STARTS][i], size, 0, last);
        const int64_t end = clamp_bound(lists[ENDS][i], size, step > 0 ? 0 : -1, last);
        const int64_t span = bv_max(step > 0 ? end - start : start - end, 0);
        *out = bv_sliced(out, axis, start, bv_ceil_div(span, step > 0 ? step : -step), step);
    }
    return BEVEL_OK;
}

static bevel_status plan_split(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    bevel_context *context = bv_context_of(p);
    int axis, count;
    int64_t *sizes, start = 0;
    BV_TRY(bv_read_axis(p, in->view.ndim, bv_int_attribute(node, "axis", 0), &axis));
    BV_TRY(bv_scratch_take(context, node->output_count, sizeof *sizes, &sizes));
    BV_TRY(bv_read_ints(p, &in[1], node->output_count, sizes, &count));
    const int64_t size = in->view.shape[axis];
    const int64_t parts = count ? count : bv_int_attribute(node, "num_outputs", node->output_count);
    bool fits = parts == node->output_count;
    for (int i = 0; i < node->output_count && fits; i++) {
        const int64_t part = count ? sizes[i] : bv_min(bv_ceil_div(size, parts), size - start);
        if ((fits = part >= 0 && part <= size - start)) {
            out[i] = bv_sliced(in, axis, start, part, 1);
            start += part;
        }
    }
    if (!fits || start != size)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the parts of its %d outputs do not add up to the size %" PRId64
                       " of '%.100s'",
                       node->output_count, size, in->view.name);
    return BEVEL_OK;
}

const bv_node_kind bv_views_nodes[] = {
    {"Expand", plan_expand, 2, 2, 1},
    {"Flatten", plan_flatten, 1, 1, 1, "axis:int"},
    {"Identity", plan_identity, 1, 1, 1, .sequence_inputs = 1},
    {"Require", plan_require, 2, 2, 1, "what:text"},
    {"Reshape", plan_reshape, 2, 2, 1, "allowzero:int"},
    {"Shape", plan_shape, 1, 1, 1, "start:int end:int"},
    {"Size", plan_size, 1, 1, 1},
    {"Slice", plan_slice, 3, 5, 1},
    {"Split", plan_split, 1, 2, BV_MANY, "axis:int num_outputs:int"},
    {"Squeeze", plan_squeeze, 1, 2, 1},
    {"Transpose", plan_transpose, 1, 1, 1, "perm:ints"},
    {"Unsqueeze", plan_unsqueeze, 2, 2, 1},
    {0},
};
