/* FBGEMM's operators that pad jagged values, and its jagged arithmetic. Nested offsets are taken a
 * level at a time. */
#include "served.h"

#include "short_lists.h"

enum { MOST_LEVELS = 5 }; /* in FBGEMM */

typedef struct levels {
    const bevel_tensor *offsets; /* from the outermost */
    int64_t count;
} levels;

static int64_t segments_of(const bevel_tensor *offsets) { return offsets->shape[0] - 1; }

static int64_t rows_of(request *r, const bevel_tensor *offsets) {
    return request_element(r, offsets, segments_of(offsets));
}

/* Each must cover the segments of the next. After a failure there is one, which is empty. */
static levels read_levels(request *r, slot list) {
    levels l;
    l.offsets = request_tensors(r, list, 1, &l.count);
    request_covers(r, l.count >= 1 && l.count <= MOST_LEVELS);
    for (int64_t i = 1; i < l.count && r->outcome == SERVED; i++)
        request_covers(r, has_dtype(&l.offsets[i], l.offsets->dtype) &&
                              request_element(r, &l.offsets[i - 1], 0) == 0 &&
                              rows_of(r, &l.offsets[i - 1]) == segments_of(&l.offsets[i]));
    return r->outcome == SERVED ? l : (levels){request_tensor(r, 0, 1), 1};
}

static const bevel_tensor *innermost(levels l) { return &l.offsets[l.count - 1]; }

/* Each level must stay within the next, and the last within `rows`. */
static void guard_levels(request *r, slot list, int64_t rows) {
    int64_t count;
    const int64_t *tensors = request_integers(r, list, &count);
    request_requires(r, count > 0, "the list of offsets is empty");
    for (int64_t level = count - 1; level >= 0 && r->outcome == SERVED; level--) {
        const integer_list offsets = guard_list(r, tensors[level], "offsets");
        request_requires(r, offsets.count > 0, "offsets is empty");
        guard_offsets(r, offsets, rows);
        rows = offsets.count - 1;
    }
}

/* The shape of `x` with other sizes in place of its first `replaced`. */
static bevel_shape with_leading(const bevel_tensor *x, int replaced, int count,
                                const int64_t *sizes) {
    bevel_shape shape = {0};
    for (int d = 0; d < count; d++)
        shape.sizes[shape.ndim++] = sizes[d];
    for (int d = replaced; d < x->ndim; d++)
        shape.sizes[shape.ndim++] = x->shape[d];
    return shape;
}

/* Where a level cuts away most of the next, padding that one first would cost far more than
 * FBGEMM's walk. So this declines more than `most` elements. */
static const bevel_tensor *intermediate(request *r, bevel_shape shape, bevel_dtype dtype,
                                        double most) {
    double count = 1;
    for (int d = 0; d < shape.ndim; d++)
        count *= shape.sizes[d] < 0 ? INFINITY : (double)shape.sizes[d];
    request_covers(r, count <= most && count < 0x1p53);
    struct {
        bevel_tensor tensor;
        bevel_shape shape;
    } *made = request_allocate(r, 1, sizeof *made);
    void *data = made ? request_allocate(r, (int64_t)count + 1, dtype.bits / 8) : NULL;
    if (!data)
        return request_tensor(r, 0, ANY_DIMS);
    made->shape = shape;
    made->tensor = bevel_dense(data, dtype, shape.ndim, made->shape.sizes);
    return &made->tensor;
}

static const bevel_tensor *result(request *r, int index, bevel_shape shape, bevel_dtype dtype) {
    return request_output(r, index, shape.ndim, shape.sizes, dtype);
}

/* ---- Padding ---- */

/* `values` has one dimension or two. */
static void pad(request *r, const bevel_tensor *values, levels l, const int64_t *max_lengths,
                const bevel_tensor *padding, int index) {
    if (r->outcome != SERVED)
        return;
    int64_t sizes[MOST_LEVELS + 2] = {segments_of(l.offsets)};
    for (int64_t level = 0; level < l.count; level++)
        sizes[1 + level] = max_lengths[level];
    sizes[1 + l.count] = values->shape[values->ndim - 1];
    const bevel_tensor *out =
        request_output(r, index, (int)l.count + values->ndim, sizes, values->dtype);
    if (r->outcome != SERVED || (l.count == 1 && !padding && short_pad(values, l.offsets, out)))
        return;
    const double most = (double)count_of(out) + (double)count_of(values);
    for (int64_t level = l.count - 1; level > 0 && r->outcome == SERVED; level--) {
        const int64_t leading[] = {segments_of(&l.offsets[level]), max_lengths[level]};
        const bevel_tensor *padded =
            intermediate(r, with_leading(values, 1, 2, leading), values->dtype, most);
        REQUEST_RUN(r,
                    bevel_to_padded_dense(r->context, values, &l.offsets[level], padding, padded));
        values = padded;
    }
    REQUEST_RUN(r, bevel_to_padded_dense(r->context, values, l.offsets, padding, out));
}

static void jagged_to_padded_dense_forward(request *r, const slot *args) {
    const bevel_tensor *values = request_tensor(r, args[0], ANY_DIMS);
    const levels l = read_levels(r, args[1]);
    int64_t count;
    const int64_t *max_lengths = request_integers(r, args[2], &count);
    /* Without values, FBGEMM pads whatever the offsets say. */
    if (request_covers(r, count == l.count && values->ndim <= 2 &&
                              (values->shape[0] > 0 || rows_of(r, innermost(l)) == 0)))
        pad(r, values, l, max_lengths,
            args[3] ? request_scalar(r, slot_double(args[3]), values->dtype) : NULL, 0);
}

static void guard_jagged_to_padded_dense_forward(request *r, const slot *args) {
    const bevel_tensor *values = request_outline(r, args[0]);
    if (request_covers(r, values->ndim > 0))
        guard_levels(r, args[1], count_of(values) > 0 ? values->shape[0] : INT64_MAX);
}
FBGEMM_OPERATOR(jagged_to_padded_dense_forward, "T[T[nn", "T");

/* Leaves [segments, max_length, ...] of the innermost level. */
static const bevel_tensor *unpad_outer_levels(request *r, const bevel_tensor *dense, levels l) {
    const double most = 2 * (double)count_of(dense);
    for (int64_t level = 0; level < l.count - 1 && r->outcome == SERVED; level++) {
        const int64_t rows = segments_of(&l.offsets[level + 1]);
        const bevel_tensor *inner =
            intermediate(r, with_leading(dense, 2, 1, &rows), dense->dtype, most);
        REQUEST_RUN(r, bevel_from_padded_dense(r->context, dense, &l.offsets[level], inner));
        dense = inner;
    }
    return dense;
}

/* `total` is the caller's count of the values, or NULL. */
static void unpad(request *r, const bevel_tensor *dense, levels l, const slot *total) {
    const int64_t rows = rows_of(r, innermost(l));
    if (!request_covers(r, request_element(r, innermost(l), 0) == 0 &&
                               (!total || *total <= (uint64_t)rows)) ||
        !request_requires(r, !total || (int64_t)*total == rows, "the offsets pass total_L"))
        return;
    dense = unpad_outer_levels(r, dense, l);
    const bevel_tensor *out = result(r, 0, with_leading(dense, 2, 1, &rows), dense->dtype);
    REQUEST_RUN(r, bevel_from_padded_dense(r->context, dense, innermost(l), out));
}

static void guard_unpad(request *r, slot list, const slot *total) {
    if (request_covers(r, !total || (int64_t)*total >= 0))
        guard_levels(r, list, total ? (int64_t)*total : INT64_MAX);
}

static void jagged_to_padded_dense_backward(request *r, const slot *args) {
    const bevel_tensor *dense = request_tensor(r, args[0], ANY_DIMS);
    const levels l = read_levels(r, args[1]);
    request_covers(r, dense->ndim == l.count + 1 || dense->ndim == l.count + 2);
    unpad(r, dense, l, &args[2]);
}

static void guard_jagged_to_padded_dense_backward(request *r, const slot *args) {
    guard_unpad(r, args[1], &args[2]);
}
FBGEMM_OPERATOR(jagged_to_padded_dense_backward, "T[Tn", "T");

static void dense_to_jagged_forward(request *r, const slot *args) {
    const levels l = read_levels(r, args[1]);
    unpad(r, request_tensor(r, args[0], (int)l.count + 2), l, slot_inside(args[2]));
}

static void guard_dense_to_jagged_forward(request *r, const slot *args) {
    guard_unpad(r, args[1], slot_inside(args[2]));
}
FBGEMM_OPERATOR(dense_to_jagged_forward, "T[T?n", "T");

/* ---- With a dense operand, element by element ---- */

/* [total, width], all of which the offsets cover. */
static const bevel_tensor *read_values(request *r, slot argument, const bevel_tensor *offsets) {
    const bevel_tensor *x = request_tensor(r, argument, 2);
    request_covers(r, request_element(r, offsets, 0) == 0 && rows_of(r, offsets) == x->shape[0]);
    return x;
}

/* As the innermost level sees it. FBGEMM broadcasts one of another width. */
static const bevel_tensor *read_dense(request *r, slot argument, levels l, const bevel_tensor *x) {
    const bevel_tensor *y = request_tensor(r, argument, (int)l.count + 2);
    if (r->outcome == SERVED)
        request_covers(r, y->shape[0] == segments_of(l.offsets) &&
                              y->shape[y->ndim - 1] == x->shape[1]);
    return unpad_outer_levels(r, y, l);
}

static const bevel_tensor *result_like(request *r, int index, const bevel_tensor *x) {
    return request_output(r, index, x->ndim, x->shape, x->dtype);
}

static const bevel_tensor *intermediate_like(request *r, const bevel_tensor *x) {
    return intermediate(r, with_leading(x, 0, 0, NULL), x->dtype, INFINITY);
}

static void elementwise_product(request *r, const slot *args) {
    const levels l = read_levels(r, args[1]);
    const bevel_tensor *x = read_values(r, args[0], innermost(l)),
                       *y = read_dense(r, args[2], l, x), *out = result_like(r, 0, x);
    REQUEST_RUN(r, bevel_jagged_multiply_dense(r->context, x, innermost(l), y, out));
}

static void guard_elementwise_product(request *r, const slot *args) {
    guard_unpad(r, args[1], NULL);
}
FBGEMM_OPERATOR_AS(jagged_dense_elementwise_mul_forward, elementwise_product, "T[TT", "T");

/* FBGEMM's operator also returns its offsets, so _fbgemm.py wraps this, and guards it. */
static void sum_of_two(request *r, const slot *args) {
    const levels l = read_levels(r, args[1]);
    const bevel_tensor *x = read_values(r, args[0], innermost(l)),
                       *y = read_dense(r, args[2], l, x), *out = result_like(r, 0, x);
    REQUEST_TRY(r, bevel_jagged_add_dense(r->context, x, innermost(l), y, out));
}
SERVED_OPERATOR(add_dense, "bevel", "add_dense", sum_of_two, NULL, "T[TT", "T");

static void sum_of_three(request *r, const slot *args) {
    const levels l = read_levels(r, args[1]);
    const bevel_tensor *x = read_values(r, args[0], innermost(l)),
                       *first = read_dense(r, args[2], l, x),
                       *second = read_dense(r, args[3], l, x), *sum = intermediate_like(r, x),
                       *out = result_like(r, 0, x);
    REQUEST_RUN(r, bevel_jagged_add_dense(r->context, x, innermost(l), first, sum));
    REQUEST_RUN(r, bevel_jagged_add_dense(r->context, sum, innermost(l), second, out));
}

static void guard_sum_of_three(request *r, const slot *args) { guard_unpad(r, args[1], NULL); }
FBGEMM_OPERATOR_AS(jagged_dense_dense_elementwise_add_jagged_output_forward, sum_of_three, "T[TTT",
                   "T");

/* Its arguments are the result's gradient, the offsets, and the dense and the jagged factor. */
static void jagged_dense_elementwise_mul_backward(request *r, const slot *args) {
    const levels l = read_levels(r, args[1]);
    const bevel_tensor *grad = read_values(r, args[0], innermost(l)),
                       *y = request_tensor(r, args[2], (int)l.count + 2),
                       *x = read_values(r, args[3], innermost(l));
    if (!request_covers(r, x->shape[1] == grad->shape[1] && has_dtype(x, grad->dtype)))
        return;
    const bevel_tensor *factor = read_dense(r, args[2], l, x), *grad_x = result_like(r, 0, x),
                       *product = intermediate_like(r, x);
    REQUEST_RUN(r, bevel_jagged_multiply_dense(r->context, grad, innermost(l), factor, grad_x));

    /* To multiply two jagged operands, see one as the dense operand of a single segment. */
    const int64_t bounds[] = {0, x->shape[0]};
    const bevel_tensor whole = bevel_dense(bounds, BEVEL_INT64, 1, (int64_t[]){2});
    bevel_tensor matrix = *x;
    const int64_t strides[] = {1, x->strides ? x->strides[0] : x->shape[1],
                               x->strides ? x->strides[1] : 1};
    matrix.ndim = 3;
    matrix.shape = (int64_t[]){1, x->shape[0], x->shape[1]};
    matrix.strides = strides;
    REQUEST_RUN(r, bevel_jagged_multiply_dense(r->context, grad, &whole, &matrix, product));
    pad(r, product, l, y->shape + 1, NULL, 1);
}

static void guard_jagged_dense_elementwise_mul_backward(request *r, const slot *args) {
    const bevel_tensor *grad = request_outline(r, args[0]), *x = request_outline(r, args[3]);
    if (request_covers(r, grad->ndim == 2 && x->ndim == 2) &&
        request_requires(r, grad->shape[0] == x->shape[0] && grad->shape[1] == x->shape[1],
                         "grad_output has not the shape of x_values"))
        guard_levels(r, args[1], x->shape[0]);
}
FBGEMM_OPERATOR(jagged_dense_elementwise_mul_backward, "T[TTT", "TT");

/* ---- Softmax and batched products ---- */

/* Segments that max_L cuts are left to FBGEMM. */
static const bevel_tensor *read_uncut_offsets(request *r, slot argument, int64_t max_length) {
    const bevel_tensor *offsets = request_tensor(r, argument, 1);
    const int64_t *at = request_elements(r, offsets);
    request_covers(r, max_length >= 0 && max_length <= INT32_MAX);
    for (int64_t i = 0; i < segments_of(offsets) && r->outcome == SERVED; i++)
        request_covers(r, (uint64_t)at[i + 1] - (uint64_t)at[i] <= (uint64_t)max_length);
    return offsets;
}

/* Gives the number of segments. */
static int64_t guard_segments(request *r, const bevel_tensor *x, slot argument) {
    const integer_list offsets = guard_list(r, argument, "offsets");
    if (request_covers(r, x->ndim == 2 && offsets.count > 0))
        guard_offsets(r, offsets, x->shape[0]);
    return offsets.count - 1;
}

/* FBGEMM rounds 16-bit floats after every step. */
static void jagged_softmax_forward(request *r, const slot *args) {
    const bevel_tensor *offsets = read_uncut_offsets(r, args[1], (int64_t)args[2]),
                       *x = read_values(r, args[0], offsets);
    request_covers(r, x->dtype.bits >= 32);
    const bevel_tensor *out = result_like(r, 0, x);
    REQUEST_RUN(r, bevel_segment_softmax(r->context, x, offsets, out));
}

static void guard_jagged_softmax_forward(request *r, const slot *args) {
    guard_segments(r, request_outline(r, args[0]), args[1]);
}
FBGEMM_OPERATOR(jagged_softmax_forward, "TTn", "T");

static void jagged_dense_bmm_forward(request *r, const slot *args) {
    const bevel_tensor *offsets = read_uncut_offsets(r, args[1], (int64_t)args[3]),
                       *x = read_values(r, args[0], offsets), *y = request_tensor(r, args[2], 3);
    request_covers(r, y->shape[0] == segments_of(offsets) && y->shape[1] == x->shape[1]);
    const bevel_tensor *out =
        request_output(r, 0, 2, (int64_t[]){x->shape[0], y->shape[2]}, x->dtype);
    REQUEST_RUN(r, bevel_jagged_dense_bmm(r->context, x, offsets, y, out));
}

static void guard_jagged_dense_bmm_forward(request *r, const slot *args) {
    const bevel_tensor *x = request_outline(r, args[0]), *y = request_outline(r, args[2]);
    const int64_t segments = guard_segments(r, x, args[1]);
    if (request_covers(r, y->ndim == 3))
        request_requires(r, y->shape[0] >= segments && y->shape[1] >= x->shape[1],
                         "y lacks a matrix for each segment, or a row for each column of x");
}
FBGEMM_OPERATOR(jagged_dense_bmm_forward, "TTTn", "T");

static void jagged_jagged_bmm_forward(request *r, const slot *args) {
    const bevel_tensor *offsets = read_uncut_offsets(r, args[2], (int64_t)args[3]),
                       *x = read_values(r, args[0], offsets), *y = read_values(r, args[1], offsets);
    const int64_t shape[] = {segments_of(offsets), x->shape[1], y->shape[1]};
    const bevel_tensor *out = request_output(r, 0, 3, shape, x->dtype);
    REQUEST_RUN(r, bevel_jagged_jagged_bmm(r->context, x, offsets, y, out));
}

static void guard_jagged_jagged_bmm_forward(request *r, const slot *args) {
    for (int i = 0; i < 2; i++)
        guard_segments(r, request_outline(r, args[i]), args[2]);
}
FBGEMM_OPERATOR(jagged_jagged_bmm_forward, "TTTn", "T");
