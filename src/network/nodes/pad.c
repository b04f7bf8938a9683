/* Pad, Tile, DepthToSpace and SpaceToDepth, which are all copies between views. */
#include "core/axes.h"
#include "network/nodes/indexing.h"

typedef enum pad_mode { CONSTANT, REFLECT, EDGE, WRAP } pad_mode;

static bevel_status fill(bv_planner *p, const bv_value *from, const bv_value *to) {
    bv_value wide;
    BV_TRY(bv_broadcast(p, from, to->view.ndim, to->view.shape, &wide));
    return bv_copy_into(p, &wide, to);
}

/* Fills `line` along the axis, after its first `size` elements, which are the data's. */
static bevel_status extend(bv_planner *p, pad_mode mode, const bv_value *constant,
                           const bv_value *line, int axis, int64_t size) {
    const int64_t total = line->view.shape[axis];
    if (size == total || line->view.count == 0)
        return BEVEL_OK;
    if (mode == CONSTANT || mode == EDGE || size == 1) {
        const bv_value rest = bv_sliced(line, axis, size, total - size, 1);
        const bv_value edge = mode == CONSTANT ? *constant : bv_sliced(line, axis, size - 1, 1, 1);
        return fill(p, &edge, &rest);
    }
    int64_t filled = size;
    if (mode == REFLECT) {
        const int64_t count = bv_min(size - 1, total - size);
        const bv_value from = bv_sliced(line, axis, size - 2, count, -1);
        const bv_value to = bv_sliced(line, axis, size, count, 1);
        BV_TRY(bv_copy_into(p, &from, &to));
        filled += count;
    }
    /* The rest repeats, so each copy can be twice as long as the last. */
    for (int64_t period = mode == REFLECT ? 2 * (size - 1) : size; filled < total; period *= 2) {
        const int64_t count = bv_min(period, total - filled);
        const bv_value from = bv_sliced(line, axis, filled - period, count, 1);
        const bv_value to = bv_sliced(line, axis, filled, count, 1);
        BV_TRY(bv_copy_into(p, &from, &to));
        filled += count;
    }
    return BEVEL_OK;
}

/* Puts x at `before` in a new value of that shape, and extends it along one axis after another. */
static bevel_status surround(bv_planner *p, pad_mode mode, const bv_value *constant,
                             const bv_value *x, const int64_t *before, const int64_t *shape,
                             bv_value *out) {
    const int ndim = x->view.ndim;
    int order[BEVEL_MAX_DIMS];
    bv_order_of(x, order);
    BV_TRY(bv_new_value(p, x->view.type, ndim, shape, order, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    if (x->view.count == 0)
        return mode == CONSTANT
                   ? fill(p, constant, out)
                   : BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                             "only a constant can pad '%.100s', which is empty", x->view.name);
    bv_value done = *out;
    for (int d = 0; d < ndim; d++)
        done = bv_sliced(&done, d, before[d], x->view.shape[d], 1);
    BV_TRY(bv_copy_into(p, x, &done));
    for (int i = ndim - 1; i >= 0; i--) {
        const int axis = order[i];
        const int64_t size = x->view.shape[axis], end = before[axis] + size;
        done.offset -= before[axis] * done.view.strides[axis];
        done.view.count = done.view.count / size * shape[axis];
        done.view.shape[axis] = shape[axis];
        const bv_value forward =
            bv_sliced(&done, axis, before[axis], shape[axis] - before[axis], 1);
        const bv_value backward = bv_sliced(&done, axis, end - 1, end, -1);
        BV_TRY(extend(p, mode, constant, &forward, axis, size));
        BV_TRY(extend(p, mode, constant, &backward, axis, size));
    }
    return BEVEL_OK;
}

static bevel_status read_constant(bv_planner *p, const bv_value *given, bv_type type,
                                  bv_value *constant) {
    if (!bv_is_given(given) || given->view.count == 0)
        return bv_known_value(p, type, 0, NULL, &(int64_t){0}, constant);
    BV_TRY(bv_expect_type(p, given, type));
    return bv_reshape(p, given, 0, NULL, constant);
}

static bevel_status plan_pad(bv_planner *p, const bv_node *node, const bv_value *in,
                             bv_value *out) {
    static const char *const modes[] = {"constant", "reflect", "edge", "wrap", NULL};
    bevel_context *context = bv_context_of(p);
    int64_t pads[2 * BEVEL_MAX_DIMS], axes[BEVEL_MAX_DIMS], before[BEVEL_MAX_DIMS] = {0};
    int mode, pad_count, count;
    unsigned chosen;
    bv_value constant, x = *in;
    BV_TRY(bv_choice_attribute(context, node, "mode", modes, &mode));
    BV_TRY(bv_read_ints(p, &in[1], BV_COUNT(pads), pads, &pad_count));
    BV_TRY(read_constant(p, &in[2], x.view.type, &constant));
    BV_TRY(bv_read_ints(p, &in[3], BV_COUNT(axes), axes, &count));
    for (; !bv_is_given(&in[3]) && count < x.view.ndim; count++)
        axes[count] = count;
    BV_TRY(bv_read_axes(p, x.view.ndim, axes, count, &chosen));
    if (pad_count != 2 * count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there are %d pads for %d axes", pad_count,
                       count);
    bevel_shape shape = bv_shape_of(&x.view);
    bool grows = false;
    for (int i = 0, axis; i < count; i++) {
        BV_TRY(bv_read_axis(p, x.view.ndim, axes[i], &axis));
        const int64_t size = x.view.shape[axis];
        const int64_t head = bv_clamp(pads[i], -BV_MAX_BYTES, BV_MAX_BYTES);
        const int64_t tail = bv_clamp(pads[count + i], -BV_MAX_BYTES, BV_MAX_BYTES);
        if (head + size + tail < 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "pads of %" PRId64 " and %" PRId64 " remove more than the %" PRId64
                           " elements of axis %d",
                           head, tail, size, axis);
        const int64_t kept = bv_max(size + bv_min(head, 0) + bv_min(tail, 0), 0);
        x = bv_sliced(&x, axis, bv_clamp(-head, 0, size), kept, 1);
        before[axis] = bv_max(head, 0);
        shape.sizes[axis] = head + size + tail;
        grows |= shape.sizes[axis] != kept;
    }
    *out = x;
    return grows ? surround(p, (pad_mode)mode, &constant, &x, before, shape.sizes, out) : BEVEL_OK;
}

static bevel_status plan_tile(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    int64_t shape[BEVEL_MAX_DIMS];
    int ndim;
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, shape, &ndim));
    BV_TRY(bv_expect_dims(p, in, ndim, ndim));
    bool is_broadcast = true;
    for (int d = 0; d < ndim; d++) {
        if (shape[d] < 0)
            return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "a repeat is %" PRId64, shape[d]);
        is_broadcast &= shape[d] == 1 || in->view.shape[d] == 1;
        shape[d] = bv_product(shape[d], in->view.shape[d]);
    }
    return is_broadcast ? bv_broadcast(p, in, ndim, shape, out)
                        : surround(p, WRAP, NULL, in, (int64_t[BEVEL_MAX_DIMS]){0}, shape, out);
}

enum { TO_SPACE, TO_DEPTH };

/* Both sides are viewed as [N, C, H, block, W, block]. Splitting an axis never copies. */
static bevel_status plan_blocks(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    static const char *const modes[] = {"DCR", "CRD", NULL};
    bevel_context *context = bv_context_of(p);
    const bool to_space = node->kind->variant == TO_SPACE;
    const int64_t *given = in->view.shape, block = bv_int_attribute(node, "blocksize", 0);
    int channel_first, order[BEVEL_MAX_DIMS];
    BV_TRY(bv_choice_attribute(context, node, "mode", modes, &channel_first));
    BV_TRY(bv_expect_ndim(context, &in->view, 4, "[N, C, H, W]"));
    if (block < 1 || block > INT32_MAX ||
        (to_space ? given[1] % (block * block) : given[2] % block + given[3] % block) != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a blocksize of %" PRId64 " does not divide the shape %s", block,
                       bv_shape_text(4, given).letters);
    const int64_t n = given[0], c = to_space ? given[1] / (block * block) : given[1];
    const int64_t h = given[2] / (to_space ? 1 : block), w = given[3] / (to_space ? 1 : block);
    const int64_t wide[] = {n, c, bv_product(h, block), bv_product(w, block)};
    const int64_t deep[] = {n, bv_product(c, block * block), h, w};
    bv_order_of(in, order);
    BV_TRY(bv_new_value(p, in->view.type, 4, to_space ? wide : deep, order, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    bv_value space, depth;
    BV_TRY(bv_reshape(p, to_space ? out : in, 6, (int64_t[]){n, c, h, block, w, block}, &space));
    BV_TRY(bv_reshape(p, to_space ? in : out, 6,
                      channel_first ? (int64_t[]){n, c, block, block, h, w}
                                    : (int64_t[]){n, block, block, c, h, w},
                      &depth));
    depth =
        bv_permuted(&depth, channel_first ? (int[]){0, 1, 4, 2, 5, 3} : (int[]){0, 3, 4, 1, 5, 2});
    return to_space ? bv_copy_into(p, &depth, &space) : bv_copy_into(p, &space, &depth);
}

const bv_node_kind bv_pad_nodes[] = {
    {"DepthToSpace", plan_blocks, 1, 1, 1, "blocksize:int! mode:text", TO_SPACE},
    {"Pad", plan_pad, 2, 4, 1, "mode:text"},
    {"SpaceToDepth", plan_blocks, 1, 1, 1, "blocksize:int! mode:text", TO_DEPTH},
    {"Tile", plan_tile, 2, 2, 1},
    {0},
};
