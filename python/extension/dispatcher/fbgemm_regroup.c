/* FBGEMM's operators that regroup the columns of pooled values. */
#include "served.h"

#include <inttypes.h>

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

/* FBGEMM cuts the matrix into as many blocks as the list has entries. */
static void guard_permute_pooled_embs(request *r, const slot *args) {
    const bevel_tensor *matrix = request_outline(r, args[0]);
    const integer_list starts = guard_list(r, args[1], "offset_dim_list"),
                       order = guard_list(r, args[2], "permute_list");
    if (!request_covers(r, matrix->ndim >= 2 && count_of(matrix) > 0))
        return;
    request_requires(r, order.count > 0 && order.count <= starts.count,
                     "permute_list is empty, or longer than offset_dim_list");
    guard_range(r, order, 0, order.count - 1);
    guard_offsets(r, starts, matrix->shape[1]);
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
    /* An output is given only the inputs that it uses, or the cost would be their product. */
    bevel_tensor *sources = request_allocate(r, input_count, sizeof *sources);
    struct {
        int64_t output, source;
    } *last_use = request_allocate(r, input_count, sizeof *last_use);
    for (int64_t input = 0; input < input_count && last_use; input++)
        last_use[input].output = -1;
    int64_t at = 0;
    for (int64_t output = 0; output < output_count && last_use && r->outcome == SERVED; output++) {
        int64_t count = 0, width = 0, source_count = 0;
        for (; at < move_count && moves[at].output == output; at++) {
            const move *m = &moves[at];
            if (!request_covers(r, m->output_column == width && m->input >= 0 &&
                                       m->input < input_count))
                return;
            if (last_use[m->input].output != output) {
                last_use[m->input].output = output;
                last_use[m->input].source = source_count;
                sources[source_count++] = inputs[m->input];
            }
            blocks[count++] = (column_block){last_use[m->input].source, m->input_column, m->width};
            width += m->width;
        }
        request_covers(r, width >= widths[output]);
        regroup(r, count > 0 ? sources : inputs, source_count, blocks, count, widths[output]);
    }
    request_covers(r, at == move_count);
}

static bool holds_block(const int64_t *widths, int64_t count, column_block block) {
    return block.matrix >= 0 && block.matrix < count && block.column >= 0 && block.width >= 0 &&
           block.column <= widths[block.matrix] - block.width;
}

/* In `reverse`, the blocks move from the plan's outputs to its inputs. */
static void guard_moves(request *r, const slot *args, bool reverse) {
    int64_t input_count, output_count;
    const int64_t *inputs = request_integers(r, args[0], &input_count),
                  *output_widths = request_integers(r, args[4], &output_count);
    int64_t *input_widths = request_allocate(r, input_count, sizeof *input_widths);
    request_requires(r, input_count > 0, "there is no matrix");
    for (int64_t i = 0, samples = 0; i < input_count && r->outcome == SERVED; i++) {
        const bevel_tensor *matrix = request_outline(r, inputs[i]);
        if (!request_requires(r, matrix->ndim == 2 && (i == 0 || matrix->shape[0] == samples),
                              "the inputs are not matrices of as many rows"))
            return;
        samples = matrix->shape[0];
        input_widths[i] = matrix->shape[1];
    }
    const bevel_tensor *plan = request_outline(r, args[1]);
    request_requires(r, plan->ndim == 2 && plan->shape[1] == sizeof(move) / sizeof(int64_t),
                     "permutes is not a matrix of 6 columns");
    const move *moves = (const move *)request_elements(r, plan);
    for (int64_t i = 0; moves && i < plan->shape[0] && r->outcome == SERVED; i++) {
        const column_block ends[] = {{moves[i].input, moves[i].input_column, moves[i].width},
                                     {moves[i].output, moves[i].output_column, moves[i].width}};
        if (!holds_block(input_widths, input_count, ends[reverse]) ||
            !holds_block(output_widths, output_count, ends[!reverse]))
            request_refuse(r, "permutes[%" PRId64 "] names columns that are not there", i);
    }
}

static void guard_permute_multi_embedding(request *r, const slot *args) {
    guard_moves(r, args, false);
}
FBGEMM_OPERATOR(permute_multi_embedding, "[TTTT[n", "[T");

/* What autograd calls. Its backward pass, which adds up repeated blocks, is left to FBGEMM. */
static void permute_multi_embedding_function(request *r, const slot *args) {
    if (request_covers(r, !args[5]))
        permute_multi_embedding(r, args);
}

static void guard_permute_multi_embedding_function(request *r, const slot *args) {
    guard_moves(r, args, args[5]);
}
FBGEMM_OPERATOR(permute_multi_embedding_function, "[TTTT[nn", "[T");
