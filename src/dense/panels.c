#include "dense/panels.h"

#include "core/parallel.h"
#include "core/strides.h"

enum {
    TASK_PANELS = 8, /* so that a task reads several cache lines of each row of a row-major B */
    TASK_DEPTH = 128,
    FLOATS_PER_WORKER = 16 << 10,
};

void bv_pack_matrix(const bevel_context *context, int64_t depth, int64_t columns, bv_matrix b,
                    float *panels, int64_t panel_stride) {
    const int64_t row_bytes = BV_PANEL * sizeof(float);
    for (int64_t n = 0; n < columns && depth > 0; n += BV_PANEL, panels += panel_stride) {
        if (columns - n < BV_PANEL)
            memset(panels, 0, depth * row_bytes);
        bv_copy_matrix(context, depth, bv_min(BV_PANEL, columns - n), bv_matrix_from(b, 0, n),
                       bv_row_major(panels, BV_F32, row_bytes));
    }
}

typedef struct pack_job {
    const bevel_context *context;
    const bv_view *b;
    float *panels;
    int64_t depth, columns, depth_parts, column_parts;
} pack_job;

static bv_matrix matrix_at(const bv_view *b, int64_t index) {
    return (bv_matrix){bv_address_in(b, b->ndim - 2, index), BV_F32, b->strides[b->ndim - 2],
                       b->strides[b->ndim - 1]};
}

static void pack_part(void *argument, int64_t task, int worker) {
    const pack_job *job = argument;
    const int64_t width = (int64_t)TASK_PANELS * BV_PANEL;
    const int64_t k = task % job->depth_parts * TASK_DEPTH;
    const int64_t n = task / job->depth_parts % job->column_parts * width;
    const int64_t index = task / job->depth_parts / job->column_parts;
    float *panels = job->panels + index * bv_panel_floats(job->depth, job->columns);
    bv_pack_matrix(job->context, bv_min(TASK_DEPTH, job->depth - k),
                   bv_min(width, job->columns - n), bv_matrix_from(matrix_at(job->b, index), k, n),
                   panels + n * job->depth + k * BV_PANEL, job->depth * BV_PANEL);
}

void bv_pack_panels(bevel_context *context, const bv_view *b, float *panels) {
    BV_ASSERT(b->ndim >= 2 && b->type == BV_F32);
    pack_job job = {context, b, panels, b->shape[b->ndim - 2], b->shape[b->ndim - 1]};
    int64_t matrices = 1;
    for (int d = 0; d < b->ndim - 2; d++)
        matrices = bv_product(matrices, b->shape[d]);
    const int64_t floats = bv_product(matrices, bv_panel_floats(job.depth, job.columns));
    if (floats == 0)
        return;
    job.depth_parts = bv_ceil_div(job.depth, TASK_DEPTH);
    job.column_parts = bv_ceil_div(bv_panel_count(job.columns), TASK_PANELS);
    bv_parallel(context, bv_workers(context, floats, FLOATS_PER_WORKER),
                matrices * job.column_parts * job.depth_parts, pack_part, &job);
}
