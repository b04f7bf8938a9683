/* The matrix driver blocks the rows and shares out the work. Each strip goes whole to the kernel,
 * which cuts the depth itself, since only it can follow an indirection. */
#include "dense/matmul.h"

#include "core/context.h"
#include "dispatch/matmul_kernel.h"
#include "dispatch/sparse_matmul_kernel.h"

enum {
    FEWEST_SPARSE_ROWS = 12, /* fewer wait for B anyway, but one can leave much of it unread */
    SPARSE_BLOCK_ROWS = 96, /* each part of B comes into L1 once for a block, without prefetching */
};

#define STRIPS_OF(columns)                                                                         \
    .tile_rows = BV_MATMUL_TILE_ROWS, .tile_columns = (columns), .k_group = 1, .k_step = 1,        \
    .a_size = sizeof(float), .b_size = sizeof(float), .c_size = sizeof(float)

static const bv_microkernel narrow_strips = {STRIPS_OF(BV_PANEL)};
static const bv_microkernel wide_strips = {STRIPS_OF(4 * BV_PANEL)};
static const bv_microkernel sparse_strips = {STRIPS_OF(BV_SPARSE_COLUMNS),
                                             .fewest_block_rows = SPARSE_BLOCK_ROWS};

typedef struct matmul_job {
    const bv_matmul_plan *plan;
    bv_matmul_operands operands;
} matmul_job;

static int64_t offset_of(bv_matmul_strides strides, const bv_gemm_block *block) {
    return block->product * strides.product + block->row * strides.row;
}

/* A block's row terms are its indirection, and then its masks. */
static uint64_t *masks_of(const bv_matmul *m, const bv_gemm_block *block) {
    return (uint64_t *)((const float **)block->row_terms + block->rows * m->runs);
}

/* The part that describes A, unless that comes from a source. */
static bv_matmul_block rows_of(const matmul_job *job, const bv_gemm_block *block) {
    const bv_matmul *m = &job->plan->matmul;
    return (bv_matmul_block){.rows = block->rows,
                             .depth = m->depth,
                             .a = m->locate || m->source ? NULL
                                                         : job->operands.a + offset_of(m->a, block),
                             .a_stride = m->a.row,
                             .a_runs = m->locate ? block->row_terms : NULL,
                             .runs = m->runs};
}

static void produce_rows(const void *argument, const bv_gemm_block *block, char *a,
                         int64_t a_stride) {
    const matmul_job *job = argument;
    const bv_matmul *m = &job->plan->matmul;
    if (m->locate)
        m->locate(job->operands.job, block->product, block->row, block->rows, block->row_terms);
    else if (m->source)
        m->source(job->operands.job, block->product, block->row, block->rows, (float *)a,
                  a_stride / (int64_t)sizeof(float), block->workspace);
    if (job->plan->sparse) {
        const bv_matmul_block rows = rows_of(job, block);
        *(bool *)block->workspace = job->plan->sparse->mark(&rows, masks_of(m, block));
    }
}

static void drop_rows(bv_matmul_block *work, int64_t count) {
    work->rows -= count;
    if (work->rows == 0)
        return;
    if (work->a_runs)
        work->a_runs += count * work->runs;
    else
        work->a += count * work->a_stride;
    if (work->residual)
        work->residual += count * work->residual_stride;
    work->c += count * work->c_stride;
}

static void multiply_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                           const bv_gemm_strip *strip) {
    const matmul_job *job = argument;
    const bv_matmul_plan *plan = job->plan;
    const bv_matmul *m = &plan->matmul;
    const bv_matmul_operands *o = &job->operands;
    bv_matmul_block work = rows_of(job, block);
    if (m->source) {
        work.a = (const float *)strip->a;
        work.a_stride = strip->a_stride / (int64_t)sizeof(float);
    }
    work.columns =
        column + strip->columns == plan->gemm.gemm.columns ? m->columns - column : strip->columns;
    work.b = o->b + block->product * m->b_stride + column * m->depth;
    work.panel_stride = m->depth * BV_PANEL;
    work.bias = o->bias ? o->bias + block->product * m->bias_stride + column : NULL;
    work.residual = o->residual ? o->residual + offset_of(m->residual, block) + column : NULL;
    work.residual_stride = m->residual.row;
    work.c = o->c + offset_of(m->c, block) + column;
    work.c_stride = m->c.row;
    work.activation = m->activation;
    work.after = m->after;
    work.sums = strip->c;
    work.blank = o->blank;
    if (plan->sparse && work.columns == BV_SPARSE_COLUMNS && *(const bool *)block->workspace)
        drop_rows(&work, plan->sparse->multiply(&work, masks_of(m, block)));
    if (work.rows > 0)
        plan->kernel->multiply(&work);
}

static bool suits_sparse_kernel(const bv_matmul *m) {
    return m->skips_zeros && !m->source && (m->rows == 1 || m->rows >= FEWEST_SPARSE_ROWS) &&
           m->columns >= BV_SPARSE_COLUMNS && m->depth / m->runs >= BV_SPARSE_DEPTH / 2;
}

void bv_plan_matmul(const bevel_context *context, const bv_matmul *given, bv_matmul_plan *plan) {
    bv_matmul *m = &plan->matmul;
    *m = *given;
    m->runs = m->locate ? m->runs : 1;
    BV_ASSERT(m->runs > 0 && m->depth % m->runs == 0);
    plan->kernel = bv_matmul_kernel_for(context->tiers);
    const bool is_wide = plan->kernel->tile_columns > BV_PANEL || m->rows <= BV_MATMUL_FEW_ROWS;
    plan->sparse = plan->kernel->tile_columns == BV_PANEL && suits_sparse_kernel(m)
                       ? bv_sparse_matmul_kernel_for(context->tiers)
                       : NULL;
    const bool has_terms = m->locate || plan->sparse;
    const int64_t masks = plan->sparse ? bv_masks_per_row(m->depth, m->runs) : 0;
    /* The kernel is quicker if half a panel comes with the last strip. */
    const int64_t rest = m->columns % BV_PANEL;
    const bool joins_rest =
        !is_wide && !plan->sparse && m->columns > BV_PANEL && rest <= BV_PANEL / 2;
    const bv_gemm gemm = {
        .kernel = plan->sparse ? &sparse_strips
                  : is_wide    ? &wide_strips
                               : &narrow_strips,
        .products = m->products,
        .rows = m->rows,
        .columns = m->columns - (joins_rest ? rest : 0),
        .depth = m->depth,
        .a = {.source = has_terms || m->source ? produce_rows : NULL,
              .computes = m->source_computes || plan->sparse,
              .row_term_bytes = has_terms ? (m->runs + masks) * (int64_t)sizeof(uint64_t) : 0,
              .row_stride = m->a.row * (int64_t)sizeof(float),
              .product_stride = m->a.product * (int64_t)sizeof(float)},
        .c = {.epilogue = multiply_strip, .in_registers = true},
        .workspace_bytes = plan->sparse ? (int64_t)sizeof(bool) : m->workspace_bytes};
    bv_plan_gemm(context, &gemm, &plan->gemm);
    plan->scratch = plan->gemm.scratch;
}

void bv_run_matmul(bevel_context *context, const bv_matmul_plan *plan, bv_matmul_operands operands,
                   void *scratch) {
    const matmul_job job = {plan, operands};
    bv_run_gemm(context, &plan->gemm,
                (bv_gemm_operands){.a = operands.a, .packed_b = operands.b, .job = &job}, scratch);
}
