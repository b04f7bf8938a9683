/* bevel_regroup. Each row of the output is a segment of columns. */
#include "bevel/jagged.h"
#include "core/context.h"
#include "core/copy.h"
#include "core/partition.h"

typedef struct block {
    bv_matrix from;
    int64_t column, width; /* in the output */
} block;

typedef struct regroup_job {
    const bevel_context *context;
    block *blocks;
    int64_t count;
    bv_matrix out;
} regroup_job;

static void copy_blocks(void *argument, const bv_span *span) {
    const regroup_job *job = argument;
    const int64_t begin = span->skipped, end = begin + span->bounds[1] - span->bounds[0];
    const block *b = job->blocks; /* a piece of a wide row visits only its own */
    for (int64_t count = job->count; count > 1; count -= count / 2)
        b += b[count / 2].column <= begin ? count / 2 : 0;
    for (; b < job->blocks + job->count && b->column < end; b++) {
        const int64_t first = bv_max(b->column, begin), last = bv_min(b->column + b->width, end);
        if (first < last)
            bv_copy_matrix(job->context, span->count, last - first,
                           bv_matrix_from(b->from, span->segment, first - b->column),
                           bv_matrix_from(job->out, span->segment, first));
    }
}

static bv_matrix matrix_of(const bv_view *view) {
    return (bv_matrix){view->data, view->type, view->strides[0], view->strides[1]};
}

static bevel_status read_matrices(bevel_context *context, const bevel_tensor *matrices,
                                  int64_t count, const bv_view *out, block **wholes) {
    if (count < 0 || (count > 0 && !matrices))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "matrices is NULL or its count is negative");
    BV_TRY(bv_scratch_take(context, count, sizeof **wholes, wholes));
    for (int64_t i = 0; i < count; i++) {
        bv_view view;
        BV_TRY(bv_view_of(context, &matrices[i], "a matrix", out->type, &view));
        BV_TRY(bv_expect_ndim(context, &view, 2, "[samples, columns]"));
        if (view.shape[0] != out->shape[0])
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "matrix %" PRId64 " has %" PRId64 " rows, expected %" PRId64, i,
                           view.shape[0], out->shape[0]);
        bv_read_in_place(context, &view);
        (*wholes)[i] = (block){.from = matrix_of(&view), .width = view.shape[1]};
    }
    return BEVEL_OK;
}

bevel_status bevel_regroup(bevel_context *context, const bevel_tensor *matrices, int64_t count,
                           const bevel_tensor *blocks, const bevel_tensor *out) {
    bv_view out_view, plan_view;
    block *wholes;
    bv_indices plan;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, out, "out", BV_ANY, &out_view));
    BV_TRY(bv_expect_ndim(context, &out_view, 2, "[samples, columns]"));
    BV_TRY(read_matrices(context, matrices, count, &out_view, &wholes));
    BV_TRY(bv_view_of(context, blocks, "blocks", BV_INDICES, &plan_view));
    BV_TRY(bv_expect_shape(context, &plan_view, 2, (int64_t[]){plan_view.count / 3, 3},
                           "a matrix, a column and a width for each"));
    BV_TRY(bv_indices_to_read(context, &plan_view, &plan));

    regroup_job job = {.context = context, .count = plan_view.shape[0]};
    BV_TRY(bv_scratch_take(context, job.count, sizeof *job.blocks, &job.blocks));
    int64_t columns = 0;
    for (int64_t i = 0; i < job.count; i++) {
        const int64_t matrix = bv_index_at(&plan, 3 * i), first = bv_index_at(&plan, 3 * i + 1),
                      width = bv_index_at(&plan, 3 * i + 2);
        if (matrix < 0 || matrix >= count || first < 0 || width < 0 ||
            width > wholes[matrix].width - first)
            return BV_FAIL(context, BEVEL_ERROR_INDEX,
                           "block %" PRId64 " asks for %" PRId64 " columns from column %" PRId64
                           " of matrix %" PRId64 ", which are not there",
                           i, width, first, matrix);
        job.blocks[i] = (block){wholes[matrix].from, columns, width};
        if (out_view.count > 0)
            job.blocks[i].from = bv_matrix_from(wholes[matrix].from, 0, first);
        columns = bv_min(columns + width, BV_MAX_BYTES);
    }
    BV_TRY(bv_expect_shape(context, &out_view, 2, (int64_t[]){out_view.shape[0], columns},
                           "as wide as the blocks"));
    BV_TRY(bv_write_in_place(context, &out_view));
    job.out = matrix_of(&out_view);
    const bv_partition rows =
        bv_even_partition(out_view.shape[0], columns, bv_type_size(out_view.type));
    if (out_view.count > 0)
        bv_for_each_span(context, &rows, copy_blocks, &job);
    return bv_call_end(context);
}
