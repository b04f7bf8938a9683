#include "gemm/gemm.h"

#include "core/context.h"

enum {
    A_BLOCK_BYTES = 256 << 10, /* half of the smallest L2 that we aim at */
    FEWEST_BLOCK_ROWS = 48,    /* fewer would not repay streaming B once more */
    MOST_BLOCK_ROWS = 192,
    TASKS_PER_WORKER = 8, /* enough to even out a worker that starts late or shares its core */
    /* Costs count multiply-adds, and reading a weight as that of LOAD_COST rows. */
    LOAD_COST = 2,
    COST_PER_WORKER = 192 << 10,
};

/* The start of each worker's memory. */
typedef struct worker_state {
    bv_gemm_block block;
    char *a, *c;
} worker_state;

typedef struct plan {
    const bv_gemm *gemm;

    int64_t padded_depth, block_depth, block_rows, a_stride;
    int64_t strips, column_parts;
    worker_state **workers;
} plan;

static void load_block(const plan *p, worker_state *state, int64_t row) {
    const bv_gemm *gemm = p->gemm;
    state->block.row = row;
    state->block.rows = bv_min(p->block_rows, gemm->rows - row);
    gemm->source(gemm->job, &state->block, state->a, p->a_stride);
    const int64_t size = gemm->kernel->a_size;
    for (int64_t r = 0; r < state->block.rows && gemm->depth < p->padded_depth; r++)
        memset(state->a + r * p->a_stride + gemm->depth * size, 0,
               (p->padded_depth - gemm->depth) * size);
}

static void multiply_strip(const plan *p, const worker_state *state, int64_t index) {
    const bv_gemm *gemm = p->gemm;
    const bv_gemm_kernel *kernel = gemm->kernel;
    const int64_t column = index * kernel->tile_columns;
    const int64_t b_stride = (int64_t)kernel->tile_columns * kernel->b_size;
    const char *b = (const char *)gemm->packed_b + index * gemm->strip_bytes;
    bv_gemm_strip strip = {.rows = state->block.rows,
                           .columns = bv_min(kernel->tile_columns, gemm->columns - column),
                           .a_stride = p->a_stride,
                           .c = state->c};
    int64_t k = 0;
    do { /* once even without depth, to clear C */
        strip.depth = bv_min(p->block_depth, p->padded_depth - k);
        strip.a = state->a + k * kernel->a_size;
        strip.b = b + k * b_stride;
        strip.accumulate = k > 0;
        kernel->multiply(&strip);
    } while ((k += p->block_depth) < p->padded_depth);
    gemm->sink(gemm->job, &state->block, column, strip.columns, strip.c);
}

static void run_task(void *job, int64_t task, int worker) {
    const plan *p = job;
    worker_state *state = p->workers[worker];
    const int64_t row = task / p->column_parts * p->block_rows, part = task % p->column_parts;
    if (state->block.row != row)
        load_block(p, state, row);
    const int64_t end = bv_part_begin(p->strips, p->column_parts, part + 1);
    for (int64_t index = bv_part_begin(p->strips, p->column_parts, part); index < end; index++)
        multiply_strip(p, state, index);
}

/* Workers share out rows where each gets enough of them, so that no row is prepared twice. */
static int64_t choose_block_rows(const plan *p, int workers) {
    const int64_t rows = p->gemm->rows;
    const int64_t most = bv_clamp(A_BLOCK_BYTES / p->a_stride, FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS);
    const int64_t sharing = bv_clamp(rows / FEWEST_BLOCK_ROWS, 1, workers);
    const int64_t blocks = bv_round_up(bv_ceil_div(rows, most), sharing);
    return bv_min(rows, bv_round_up(bv_ceil_div(rows, blocks), p->gemm->kernel->tile_rows));
}

static bevel_status take_worker_memory(bevel_context *context, const plan *p,
                                       worker_state **state) {
    const bv_gemm *gemm = p->gemm;
    const int64_t c_stride = (int64_t)gemm->kernel->tile_columns * gemm->kernel->c_size;
    worker_state fresh = {.block.row = -1};
    BV_TRY(bv_scratch_take(context, 1, sizeof fresh, state));
    BV_TRY(bv_scratch_take(context, p->block_rows, p->a_stride, &fresh.a));
    BV_TRY(bv_scratch_take(context, p->block_rows, c_stride, &fresh.c));
    BV_TRY(bv_scratch_take(context, p->block_rows, gemm->row_note_size, &fresh.block.row_notes));
    BV_TRY(bv_scratch_take(context, 1, gemm->workspace_size, &fresh.block.workspace));
    **state = fresh;
    return BEVEL_OK;
}

bevel_status bv_gemm_run(bevel_context *context, const bv_gemm *gemm) {
    if (gemm->rows == 0 || gemm->columns == 0)
        return BEVEL_OK;
    const bv_gemm_kernel *kernel = gemm->kernel;

    plan p = {.gemm = gemm,

              .padded_depth = bv_round_up(gemm->depth, kernel->k_step),
              .strips = bv_ceil_div(gemm->columns, kernel->tile_columns)};
    /* Very few rows are a single tile. It reads each weight once, so nothing is gained by keeping
     * B in cache: it runs the whole depth in registers while the workers share out the columns. */
    const bool whole_depth = gemm->rows <= kernel->tile_rows || kernel->block_depth == 0;
    p.block_depth = bv_even_block(p.padded_depth, whole_depth ? INT64_MAX : kernel->block_depth,
                                  kernel->k_step);
    /* An odd number of cache lines, or the rows of a tile could share one set of the cache. */
    p.a_stride = (bv_ceil_div(p.padded_depth * kernel->a_size, BV_CACHE_LINE) | 1) * BV_CACHE_LINE;

    const int64_t cost =
        bv_product(gemm->rows + LOAD_COST, bv_product(gemm->columns, bv_max(gemm->depth, 16)));
    int workers = bv_workers(context, cost, COST_PER_WORKER);
    p.block_rows = choose_block_rows(&p, workers);
    const int64_t blocks = bv_ceil_div(gemm->rows, p.block_rows);
    const int64_t wanted_tasks =
        workers == 1 ? 1 : bv_min((int64_t)workers * TASKS_PER_WORKER, cost / COST_PER_WORKER);
    p.column_parts = bv_min(p.strips, bv_ceil_div(wanted_tasks, blocks));
    workers = (int)bv_min(workers, blocks * p.column_parts);

    BV_TRY(bv_scratch_take(context, workers, sizeof(worker_state *), &p.workers));
    for (int worker = 0; worker < workers; worker++)
        BV_TRY(take_worker_memory(context, &p, &p.workers[worker]));
    bv_parallel(context, workers, blocks * p.column_parts, run_task, &p);
    return BEVEL_OK;
}
