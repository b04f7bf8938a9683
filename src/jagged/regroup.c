#include "jagged/regroup.h"

#include "bevel/jagged.h"
#include "core/context.h"
#include "dispatch/segment_copy_kernels.h"
#include "jagged/kernels/segment_copy.h"

typedef struct bv_column_block {
    int64_t matrix, source, column, width; /* `column` is in the output */
} block;

bevel_status bv_plan_regroup(bevel_context *context, const int64_t *widths, int64_t matrix_count,
                             const bv_indices *blocks, const bv_view *out, bv_regroup_plan *plan) {
    int64_t columns = 0;
    plan->block_count = blocks->count / 3;
    BV_TRY(bv_scratch_take(context, plan->block_count, sizeof *plan->blocks, &plan->blocks));
    for (int64_t i = 0; i < plan->block_count; i++) {
        const block b = plan->blocks[i] =
            (block){bv_index_at(blocks, 3 * i), bv_index_at(blocks, 3 * i + 1), columns,
                    bv_index_at(blocks, 3 * i + 2)};
        if (b.matrix < 0 || b.matrix >= matrix_count || b.source < 0 || b.width < 0 ||
            b.width > widths[b.matrix] - b.source)
            return BV_FAIL(context, BEVEL_ERROR_INDEX,
                           "block %" PRId64 " asks for %" PRId64 " columns from column %" PRId64
                           " of matrix %" PRId64 ", which are not there",
                           i, b.width, b.source, b.matrix);
        columns = bv_min(columns + b.width, BV_MAX_BYTES);
    }
    plan->rows =
        bv_even_partition(columns > 0 ? out->shape[0] : 0, columns, bv_type_size(out->type));
    return bv_expect_shape(context, out, 2, (int64_t[]){out->shape[0], columns},
                           "as wide as the blocks");
}

typedef struct regroup_job {
    const bevel_context *context;
    const bv_regroup_plan *plan;
    const bv_matrix *matrices;
    bv_matrix out;
} regroup_job;

/* Blocks without gaps are copied a row at a time, so that both sides stream through memory. */
static void copy_blocks(void *argument, const bv_span *span) {
    enum { MOST_RUNS = 128 };
    const regroup_job *job = argument;
    const int64_t begin = span->skipped, end = begin + span->bounds[1] - span->bounds[0];
    const block *b = job->plan->blocks, *stop = b + job->plan->block_count;
    for (int64_t count = stop - b; count > 1; count -= count / 2) /* to a piece's first block */
        b += b[count / 2].column <= begin ? count / 2 : 0;
    const int64_t size = bv_type_size(job->out.type);
    bv_strided_run runs[MOST_RUNS];
    for (int64_t count = 0, runs_begin = begin; b < stop && b->column < end; b++) {
        const int64_t first = bv_max(b->column, begin),
                      last = bv_clamp(b->column + b->width, first, end);
        const bv_matrix from =
            bv_matrix_from(job->matrices[b->matrix], span->segment, b->source + first - b->column);
        const bool is_run = from.type == job->out.type && from.column_stride == size &&
                            job->out.column_stride == size;
        if (is_run)
            runs[count++] = (bv_strided_run){from.data, from.row_stride, (last - first) * size};
        else
            bv_copy_matrix(job->context, span->count, last - first, from,
                           bv_matrix_from(job->out, span->segment, first));
        if (is_run && count < MOST_RUNS && last < end)
            continue;
        if (count > 0)
            bv_segment_copy_kernels_for(job->context->tiers)
                ->interleave(runs, count, span->count,
                             bv_matrix_from(job->out, span->segment, runs_begin).data,
                             job->out.row_stride);
        count = 0;
        runs_begin = last;
    }
}

void bv_run_regroup(bevel_context *context, const bv_regroup_plan *plan, const bv_matrix *matrices,
                    bv_matrix out) {
    bv_for_each_span(context, &plan->rows, copy_blocks,
                     &(regroup_job){context, plan, matrices, out});
}

static bv_matrix matrix_of(const bv_view *view) {
    return (bv_matrix){view->data, view->type, view->strides[0], view->strides[1]};
}

static bevel_status read_matrices(bevel_context *context, const bevel_tensor *tensors,
                                  int64_t count, const bv_view *out, bv_matrix **matrices,
                                  int64_t **widths) {
    if (count < 0 || (count > 0 && !tensors))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "matrices is NULL or its count is negative");
    BV_TRY(bv_scratch_take(context, count, sizeof **matrices, matrices));
    BV_TRY(bv_scratch_take(context, count, sizeof **widths, widths));
    for (int64_t i = 0; i < count; i++) {
        bv_view view;
        BV_TRY(bv_view_of(context, &tensors[i], "a matrix", out->type, &view));
        BV_TRY(bv_expect_ndim(context, &view, 2, "[samples, columns]"));
        if (view.shape[0] != out->shape[0])
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "matrix %" PRId64 " has %" PRId64 " rows, expected %" PRId64, i,
                           view.shape[0], out->shape[0]);
        bv_read_in_place(context, &view);
        (*matrices)[i] = matrix_of(&view);
        (*widths)[i] = view.shape[1];
    }
    return BEVEL_OK;
}

bevel_status bevel_regroup(bevel_context *context, const bevel_tensor *matrices, int64_t count,
                           const bevel_tensor *blocks, const bevel_tensor *out) {
    bv_view out_view, blocks_view;
    bv_matrix *inputs;
    int64_t *widths;
    bv_indices listed;
    bv_regroup_plan plan;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, out, "out", BV_ANY, &out_view));
    BV_TRY(bv_expect_ndim(context, &out_view, 2, "[samples, columns]"));
    BV_TRY(read_matrices(context, matrices, count, &out_view, &inputs, &widths));
    BV_TRY(bv_view_of(context, blocks, "blocks", BV_INDICES, &blocks_view));
    BV_TRY(bv_expect_shape(context, &blocks_view, 2, (int64_t[]){blocks_view.count / 3, 3},
                           "a matrix, a column and a width for each"));
    BV_TRY(bv_indices_to_read(context, &blocks_view, &listed));
    BV_TRY(bv_plan_regroup(context, widths, count, &listed, &out_view, &plan));
    BV_TRY(bv_write_in_place(context, &out_view));
    bv_run_regroup(context, &plan, inputs, matrix_of(&out_view));
    return bv_call_end(context);
}
