/* The matrix driver blocks the rows and shares out the work. Each strip goes whole to the kernel,
 * which cuts the depth itself, since only it can follow an indirection. */
#include "dense/matmul.h"

#include "core/context.h"
#include "dispatch/matmul_kernel.h"

#define STRIPS_OF(panels)                                                                          \
    {                                                                                              \
        .tile_rows = BV_MATMUL_TILE_ROWS, .tile_columns = (panels)*BV_PANEL, .k_group = 1,         \
        .k_step = 1, .a_size = sizeof(float), .b_size = sizeof(float), .c_size = sizeof(float)     \
    }

static const bv_microkernel narrow_strips = STRIPS_OF(1), wide_strips = STRIPS_OF(4);

typedef struct matmul_job {
    const bv_matmul_plan *plan;
    bv_matmul_operands operands;
} matmul_job;

static void produce_rows(const void *argument, const bv_gemm_block *block, char *a,
                         int64_t a_stride) {
    const matmul_job *job = argument;
    const bv_matmul *m = &job->plan->matmul;
    if (m->locate)
        m->locate(job->operands.job, block->product, block->row, block->rows, block->row_terms);
    else
        m->source(job->operands.job, block->product, block->row, block->rows, (float *)a,
                  a_stride / (int64_t)sizeof(float), block->workspace);
}

static int64_t offset_of(bv_matmul_strides strides, const bv_gemm_block *block) {
    return block->product * strides.product + block->row * strides.row;
}

static void multiply_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                           const bv_gemm_strip *strip) {
    const matmul_job *job = argument;
    const bv_matmul *m = &job->plan->matmul;
    const bv_matmul_operands *o = &job->operands;
    job->plan->kernel->multiply(&(bv_matmul_block){
        .rows = block->rows,
        .columns = strip->columns,
        .depth = m->depth,
        .a = (const float *)strip->a,
        .a_stride = strip->a_stride / (int64_t)sizeof(float),
        .a_runs = m->locate ? block->row_terms : NULL,
        .runs = m->runs,
        .b = o->b + block->product * m->b_stride + column * m->depth,
        .panel_stride = m->depth * BV_PANEL,
        .bias = o->bias ? o->bias + block->product * m->bias_stride + column : NULL,
        .residual = o->residual ? o->residual + offset_of(m->residual, block) + column : NULL,
        .residual_stride = m->residual.row,
        .c = o->c + offset_of(m->c, block) + column,
        .c_stride = m->c.row,
        .activation = m->activation,
        .after = m->after,
        .sums = strip->c});
}

void bv_plan_matmul(const bevel_context *context, const bv_matmul *m, bv_matmul_plan *plan) {
    BV_ASSERT(!m->locate || (m->runs > 0 && m->depth % m->runs == 0));
    plan->matmul = *m;
    plan->kernel = bv_matmul_kernel_for(context->tiers);
    const bool is_wide = plan->kernel->tile_columns > BV_PANEL || m->rows <= BV_MATMUL_FEW_ROWS;
    const bv_gemm gemm = {
        .kernel = is_wide ? &wide_strips : &narrow_strips,
        .products = m->products,
        .rows = m->rows,
        .columns = m->columns,
        .depth = m->depth,
        .a = {.source = m->locate || m->source ? produce_rows : NULL,
              .computes = m->source_computes,
              .row_term_bytes = m->locate ? m->runs * (int64_t)sizeof(float *) : 0,
              .row_stride = m->a.row * (int64_t)sizeof(float),
              .product_stride = m->a.product * (int64_t)sizeof(float)},
        .c = {.epilogue = multiply_strip, .in_registers = true},
        .workspace_bytes = m->workspace_bytes};
    bv_plan_gemm(context, &gemm, &plan->gemm);
    plan->scratch = plan->gemm.scratch;
}

void bv_run_matmul(bevel_context *context, const bv_matmul_plan *plan, bv_matmul_operands operands,
                   void *scratch) {
    const matmul_job job = {plan, operands};
    bv_run_gemm(context, &plan->gemm,
                (bv_gemm_operands){.a = operands.a, .packed_b = operands.b, .job = &job}, scratch);
}
