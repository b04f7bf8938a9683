/* FBGEMM's operators that pad jagged values, and that regroup the columns of pooled ones. */
#include "served.h"

#include <string.h>

/* Nested offsets are left to FBGEMM. */
static const bevel_tensor *only_offsets(request *r, slot list) {
    int64_t count;
    const bevel_tensor *offsets = request_tensors(r, list, 1, &count);
    request_covers(r, count == 1);
    return offsets;
}

static void jagged_to_padded_dense_forward(request *r, const slot *args) {
    const bevel_tensor *values = request_tensor(r, args[0], ANY_DIMS),
                       *offsets = only_offsets(r, args[1]);
    int64_t count;
    const int64_t *max_lengths = request_integers(r, args[2], &count);
    double value;
    memcpy(&value, &args[3], sizeof value);
    /* Without values, FBGEMM pads whatever the offsets say. */
    if (!request_covers(r, count == 1 && values->ndim <= 2 &&
                               (values->shape[0] > 0 ||
                                request_element(r, offsets, offsets->shape[0] - 1) == 0)))
        return;
    const bevel_tensor *padding = args[3] ? request_scalar(r, value, values->dtype) : NULL;
    const int64_t shape[] = {offsets->shape[0] - 1, max_lengths[0],
                             values->shape[values->ndim - 1]};
    const bevel_tensor *out = request_output(r, 0, values->ndim + 1, shape, values->dtype);
    REQUEST_RUN(r, bevel_to_padded_dense(r->context, values, offsets, padding, out));
}
FBGEMM_OPERATOR(jagged_to_padded_dense_forward, "T[T[nn", "T");

/* `total` is the caller's count of the values, or NULL. */
static void unpad(request *r, const bevel_tensor *dense, slot list, const slot *total) {
    const bevel_tensor *offsets = only_offsets(r, list);
    const int64_t rows = request_element(r, offsets, offsets->shape[0] - 1);
    if (!request_covers(r, (dense->ndim == 2 || dense->ndim == 3) &&
                               request_element(r, offsets, 0) == 0 &&
                               (!total || (int64_t)*total <= rows)) ||
        !request_requires(r, !total || (int64_t)*total == rows, "the offsets pass total_L"))
        return;
    const int64_t shape[] = {rows, dense->shape[dense->ndim - 1]};
    const bevel_tensor *out = request_output(r, 0, dense->ndim - 1, shape, dense->dtype);
    REQUEST_RUN(r, bevel_from_padded_dense(r->context, dense, offsets, out));
}

static void jagged_to_padded_dense_backward(request *r, const slot *args) {
    unpad(r, request_tensor(r, args[0], ANY_DIMS), args[1], &args[2]);
}
FBGEMM_OPERATOR(jagged_to_padded_dense_backward, "T[Tn", "T");

static void dense_to_jagged_forward(request *r, const slot *args) {
    unpad(r, request_tensor(r, args[0], 3), args[1], slot_inside(args[2]));
}
FBGEMM_OPERATOR(dense_to_jagged_forward, "T[T?n", "T");

typedef struct column_block {
    int64_t matrix, column, width;
} column_block;

/* Makes a matrix of the blocks as the result, or as one more of it. */
static void regroup(request *r, const bevel_tensor *matrices, int64_t matrix_count,
                    const column_block *blocks, int64_t block_count, int64_t width) {
    const int64_t shape[] = {block_count, 3};
    const bevel_tensor plan = bevel_dense(blocks, BEVEL_INT64, 2, shape);
    const bevel_tensor *out =
        request_output(r, 0, 2, (int64_t[]){matrices->shape[0], width}, matrices->dtype);
    REQUEST_RUN(r, bevel_regroup(r->context, matrices, matrix_count, &plan, out));
}

static void permute_pooled_embs(request *r, const slot *args) {
    const bevel_tensor *matrix = request_tensor(r, args[0], 2),
                       *starts = request_tensor(r, args[1], 1),
                       *order = request_tensor(r, args[2], 1);
    const int64_t count = order->shape[0], columns = matrix->shape[1];
    request_covers(r, starts->shape[0] == count + 1 && request_element(r, starts, 0) == 0 &&
                          request_element(r, starts, count) == columns);
    column_block *blocks = request_allocate(r, count, sizeof *blocks);
    int64_t width = 0;
    for (int64_t i = 0; i < count && blocks; i++) {
        const int64_t chosen = request_element(r, order, i);
        if (!request_requires(r, chosen >= 0 && chosen < count,
                              "permute_list names a feature that is not there"))
            return;
        const int64_t begin = request_element(r, starts, chosen),
                      end = request_element(r, starts, chosen + 1);
        if (!request_covers(r, begin >= 0 && begin <= end && end - begin <= columns - width))
            return;
        blocks[i] = (column_block){0, begin, end - begin};
        width += end - begin;
    }
    regroup(r, matrix, 1, blocks, count, width);
}
FBGEMM_OPERATOR(permute_pooled_embs, "TTTTT", "T");
FBGEMM_OPERATOR_AS(permute_pooled_embs_split, permute_pooled_embs, "TTTTT", "T");
/* Under autograd these call the two above. */
FBGEMM_OPERATOR_AS(permute_pooled_embs_auto_grad, permute_pooled_embs, "TTTTT", "T");
FBGEMM_OPERATOR_AS(permute_pooled_embs_auto_grad_split, permute_pooled_embs, "TTTTT", "T");

/* A row of the plan that kt_regroup_arguments makes. */
typedef struct move {
    int64_t input, output, input_column, output_column, width, next;
} move;

/* That plan fills the outputs in order, from left to right. Any other is left to FBGEMM. */
static void permute_multi_embedding(request *r, const slot *args) {
    int64_t input_count, output_count;
    const bevel_tensor *inputs = request_tensors(r, args[0], 2, &input_count),
                       *plan = request_tensor(r, args[1], 2);
    const int64_t *widths = request_integers(r, args[4], &output_count);
    const int64_t move_count = plan->shape[0];
    request_covers(r, input_count > 0 && output_count > 0 && has_dtype(plan, BEVEL_INT32) &&
                          plan->shape[1] == sizeof(move) / sizeof(int64_t));
    const move *moves = (const move *)request_elements(r, plan);
    column_block *blocks = request_allocate(r, move_count, sizeof *blocks);
    int64_t at = 0;
    for (int64_t output = 0; output < output_count && r->outcome == SERVED; output++) {
        int64_t count = 0, width = 0;
        for (; at < move_count && moves[at].output == output; at++) {
            request_covers(r, moves[at].output_column == width);
            blocks[count++] =
                (column_block){moves[at].input, moves[at].input_column, moves[at].width};
            width += moves[at].width;
        }
        request_covers(r, width >= widths[output]);
        regroup(r, inputs, input_count, blocks, count, widths[output]);
    }
    request_covers(r, at == move_count);
}
FBGEMM_OPERATOR(permute_multi_embedding, "[TTTT[n", "[T");

/* What autograd calls. Its backward pass, which adds up repeated blocks, is left to FBGEMM. */
static void permute_multi_embedding_function(request *r, const slot *args) {
    if (request_covers(r, !args[5]))
        permute_multi_embedding(r, args);
}
FBGEMM_OPERATOR(permute_multi_embedding_function, "[TTTT[nn", "[T");
