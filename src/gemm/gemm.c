#include "gemm/gemm.h"

#include "core/context.h"

enum {
    BLOCK_BYTES = 256 << 10,  /* of A and C together: half of the smallest L2 that we aim at */
    C_STRIP_BYTES = 24 << 10, /* stays in L1 for an epilogue with little depth to hide behind */
    FEWEST_BLOCK_ROWS = 48,   /* fewer would not repay streaming B once more */
    MOST_BLOCK_ROWS = 192,
    FEWEST_SPLIT_ROWS = 24,
    TASKS_PER_WORKER = 8,       /* evens out a worker that starts late or shares its core */
    FINE_TASKS_PER_WORKER = 32, /* where stealing a task costs only a copy of A */
    /* Costs count multiply-adds of bytes. Loading a weight costs as much as LOAD_COST rows. */
    LOAD_COST = 2,
    COST_PER_WORKER = 192 << 10,
};

/* The start of each worker's scratch. */
typedef struct worker_state {
    bv_gemm_block block;
    char *a_copy, *c;
    bv_gemm_strip
        rows; /* what the block's strips share. A is in a_copy, or where the caller has it */
} worker_state;

static int64_t c_row_bytes(const bv_microkernel *kernel) {
    return (int64_t)kernel->tile_columns * kernel->c_size;
}

/* ---- The plan ---- */

static void plan_depth(bv_gemm_plan *plan) {
    const bv_gemm *gemm = &plan->gemm;
    const bv_microkernel *kernel = gemm->kernel;
    const int64_t depth = bv_round_up(bv_max(gemm->depth, 1), kernel->k_step);
    /* A single register tile reads each weight once, so keeping B in cache gains nothing: it runs
     * the whole depth while the workers share out the columns. */
    const bool whole = gemm->rows <= kernel->tile_rows || kernel->block_depth == 0;
    plan->block_depth = whole ? depth : bv_even_block(depth, kernel->block_depth, kernel->k_step);
    /* An odd number of cache lines, or the rows of a tile could alias in one cache set. */
    const int64_t lines = bv_ceil_div(depth * kernel->a_size, BV_CACHE_LINE) + 1;
    plan->a_stride = (lines > 4 ? lines | 1 : lines) * BV_CACHE_LINE;
}

/* The microkernel reads up to a multiple of k_step. Against B's zeros, any bytes will do there,
 * such as the next row's. Floats will not, since they may be NaN. */
static int64_t rows_in_place(const bv_gemm *gemm) {
    const int64_t overhang = bv_round_up(gemm->depth, gemm->kernel->k_step) - gemm->depth;
    if (gemm->a.source || gemm->depth == 0)
        return 0;
    if (overhang == 0)
        return gemm->rows;
    const bool is_harmless = gemm->kernel->a_size == 1 && gemm->a.row_stride > 0;
    return is_harmless ? gemm->rows - bv_ceil_div(overhang, gemm->a.row_stride) : 0;
}

/* Workers share out rows where each gets enough of them, so that no row is produced twice. */
static void plan_blocks(bv_gemm_plan *plan, int workers) {
    const bv_gemm *gemm = &plan->gemm;
    const bv_microkernel *kernel = gemm->kernel;
    const int64_t fewest =
        kernel->fewest_block_rows ? kernel->fewest_block_rows : FEWEST_BLOCK_ROWS;
    int64_t most = BLOCK_BYTES / (plan->a_stride + c_row_bytes(kernel));
    if (!gemm->a.computes && !gemm->c.in_registers)
        most = bv_min(most, C_STRIP_BYTES / c_row_bytes(kernel));
    const int64_t most_tiles =
        bv_ceil_div(bv_clamp(most, fewest, MOST_BLOCK_ROWS), kernel->tile_rows);
    /* A few strips cannot be shared out evenly, and are not much to read twice. */
    const bool few_strips =
        plan->strips < (int64_t)workers * (gemm->a.computes ? 2 : TASKS_PER_WORKER);
    const int64_t sharing =
        bv_clamp(gemm->rows / (few_strips ? bv_min(FEWEST_SPLIT_ROWS, fewest) : fewest), 1,
                 bv_ceil_div(workers, gemm->products));
    plan->row_tiles = bv_ceil_div(gemm->rows, kernel->tile_rows);
    plan->blocks =
        bv_min(plan->row_tiles, bv_round_up(bv_ceil_div(plan->row_tiles, most_tiles), sharing));
}

static void plan_tasks(const bevel_context *context, bv_gemm_plan *plan) {
    const bv_gemm *gemm = &plan->gemm;
    if (gemm->is_one_block) {
        plan->row_tiles = bv_ceil_div(gemm->rows, gemm->kernel->tile_rows);
        plan->blocks = plan->column_parts = plan->workers = 1;
        return;
    }
    const int64_t weights = bv_product(gemm->products * gemm->columns, bv_max(gemm->depth, 16));
    const int64_t cost = bv_product((gemm->rows + LOAD_COST) * gemm->kernel->b_size, weights);
    const int workers = bv_workers(context, cost, COST_PER_WORKER);
    plan_blocks(plan, workers);

    /* A worker keeps its block of A for its next part of the columns. */
    const int64_t blocks = gemm->products * plan->blocks;
    const bool fine = !gemm->a.computes && gemm->rows >= FEWEST_SPLIT_ROWS;
    const int64_t each = fine ? FINE_TASKS_PER_WORKER : TASKS_PER_WORKER;
    const int64_t tasks = bv_clamp(cost / COST_PER_WORKER, workers, workers * each);
    plan->column_parts = bv_min(workers == 1 ? 1 : bv_ceil_div(tasks, blocks), plan->strips);
    plan->workers = (int)bv_min(workers, blocks * plan->column_parts);
}

static void plan_scratch(bv_gemm_plan *plan) {
    const bv_gemm *gemm = &plan->gemm;
    const int64_t rows =
        bv_min(gemm->rows, bv_ceil_div(plan->row_tiles, plan->blocks) * gemm->kernel->tile_rows);
    int64_t *each = &plan->worker_scratch;
    plan->state = bv_reserve(each, 1, sizeof(worker_state));
    plan->a = bv_reserve(each, plan->rows_in_place < gemm->rows ? rows : 0, plan->a_stride);
    plan->c = bv_reserve(each, rows, c_row_bytes(gemm->kernel));
    plan->row_terms = bv_reserve(each, rows, gemm->a.row_term_bytes);
    plan->workspace = bv_reserve(each, 1, gemm->workspace_bytes + rows * gemm->workspace_row_bytes);
    bv_reserve(&plan->scratch, plan->workers, *each);
}

void bv_plan_gemm(const bevel_context *context, const bv_gemm *gemm, bv_gemm_plan *plan) {
    plan->gemm = *gemm;
    plan->workers = 0;
    plan->worker_scratch = plan->scratch = 0;
    if (gemm->products == 0 || gemm->rows == 0 || gemm->columns == 0)
        return;
    plan->strips = bv_ceil_div(gemm->columns, gemm->kernel->tile_columns);
    plan->rows_in_place = rows_in_place(gemm);
    plan_depth(plan);
    plan_tasks(context, plan);
    plan_scratch(plan);
}

/* ---- The run ---- */

typedef struct gemm_job {
    const bevel_context *context;
    const bv_gemm_plan *plan;
    bv_gemm_operands operands;
    char *scratch;
} gemm_job;

/* Larger and smaller blocks alternate, so that each worker's run of them has the same work. */
static int64_t first_row(const bv_gemm_plan *plan, int64_t block) {
    return (int64_t)((__int128)plan->row_tiles * block / plan->blocks) *
           plan->gemm.kernel->tile_rows;
}

static void load_block(const gemm_job *job, worker_state *state, int64_t product, int64_t index) {
    const bv_gemm_plan *plan = job->plan;
    const bv_gemm *gemm = &plan->gemm;
    bv_gemm_block *block = &state->block;
    const int64_t row = first_row(plan, index);
    block->product = product;
    block->row = row;
    block->rows = bv_min(first_row(plan, index + 1), gemm->rows) - row;
    state->rows = (bv_gemm_strip){.rows = block->rows,
                                  .a = state->a_copy,
                                  .a_stride = plan->a_stride,
                                  .c = state->c,
                                  .c_stride = c_row_bytes(gemm->kernel)};
    if (gemm->a.source) {
        gemm->a.source(job->operands.job, block, state->a_copy, plan->a_stride);
        return;
    }
    const int64_t offset = product * gemm->a.product_stride + row * gemm->a.row_stride;
    if (row + block->rows <= plan->rows_in_place) {
        state->rows.a = (const char *)job->operands.a + offset;
        state->rows.a_stride = gemm->a.row_stride;
        return;
    }
    const int64_t bytes = gemm->depth * gemm->kernel->a_size;
    for (int64_t r = 0; r < block->rows && bytes > 0; r++) {
        char *to = state->a_copy + r * plan->a_stride;
        memcpy(to, (const char *)job->operands.a + offset + r * gemm->a.row_stride, bytes);
        memset(to + bytes, 0, BV_CACHE_LINE);
    }
}

/* Multiplies all of the depth but its last part, and leaves the strip set up for that. */
static void multiply_leading_depth(const bv_gemm_plan *plan, bv_gemm_strip *strip) {
    const bv_microkernel *kernel = plan->gemm.kernel;
    /* A single tile keeps memory busy without prefetching. */
    const bool prefetches = kernel->block_depth > 0 && strip->rows > kernel->tile_rows;
    for (int64_t left = bv_round_up(plan->gemm.depth, kernel->k_step);;) {
        strip->depth = bv_min(plan->block_depth, left);
        const char *next_b = strip->b + strip->depth * kernel->tile_columns * kernel->b_size;
        strip->next_b = prefetches ? next_b : NULL;
        if ((left -= strip->depth) == 0)
            return;
        kernel->multiply(strip);
        strip->a += strip->depth * kernel->a_size;
        strip->b = next_b;
        strip->accumulate = true;
    }
}

static void multiply_strip(const gemm_job *job, const worker_state *state, int64_t index) {
    const bv_gemm *gemm = &job->plan->gemm;
    const bv_microkernel *kernel = gemm->kernel;
    const bv_gemm_block *block = &state->block;
    const int64_t *matrices = gemm->b.matrix_of_product, column = index * kernel->tile_columns;
    const int64_t matrix = matrices ? matrices[block->product] : block->product;
    bv_gemm_strip strip = state->rows;
    strip.columns = bv_min(kernel->tile_columns, gemm->columns - column);
    strip.b = (const char *)job->operands.packed_b +
              (matrix * job->plan->strips + index) * gemm->b.strip_bytes;
    if (gemm->c.epilogue) {
        multiply_leading_depth(job->plan, &strip);
        gemm->c.epilogue(job->operands.job, block, column, &strip);
        return;
    }
    /* The microkernel stores whole vectors, so a narrow last strip goes through scratch. */
    char *c = (char *)job->operands.c + block->product * gemm->c.product_stride +
              block->row * gemm->c.row_stride + column * kernel->c_size;
    const bool is_direct = strip.columns == kernel->tile_columns;
    if (is_direct) {
        strip.c = c;
        strip.c_stride = gemm->c.row_stride;
    }
    multiply_leading_depth(job->plan, &strip);
    kernel->multiply(&strip);
    for (int64_t r = 0; r < strip.rows && !is_direct; r++)
        memcpy(c + r * gemm->c.row_stride, state->c + r * strip.c_stride,
               strip.columns * kernel->c_size);
}

static void run_task(void *argument, int64_t task, int worker) {
    const gemm_job *job = argument;
    const bv_gemm_plan *plan = job->plan;
    worker_state *state = (worker_state *)bv_scratch_of_worker(
        job->context, job->scratch, plan->workers, plan->worker_scratch, worker);
    const int64_t block = task / plan->column_parts, part = task % plan->column_parts;
    const int64_t product = block / plan->blocks, index = block % plan->blocks;
    if (state->block.product != product || state->block.row != first_row(plan, index)) {
        load_block(job, state, product, index);
        if (plan->gemm.a.inspect)
            plan->gemm.a.inspect(job->operands.job, &state->block, &state->rows);
    }
    /* Larger and smaller parts alternate too. A stolen one starts with its B not prefetched. */
    const int64_t end = plan->strips * (part + 1) / plan->column_parts;
    for (int64_t strip = plan->strips * part / plan->column_parts; strip < end; strip++)
        multiply_strip(job, state, strip);
}

void bv_run_gemm(bevel_context *context, const bv_gemm_plan *plan, bv_gemm_operands operands,
                 void *scratch) {
    if (plan->workers == 0)
        return;
    for (int worker = 0; worker < plan->workers; worker++) {
        char *own =
            bv_scratch_of_worker(context, scratch, plan->workers, plan->worker_scratch, worker);
        *(worker_state *)bv_slot_at(own, plan->state) =
            (worker_state){.block = {.row = -1,
                                     .depth = plan->gemm.depth,
                                     .row_terms = bv_slot_at(own, plan->row_terms),
                                     .workspace = bv_slot_at(own, plan->workspace)},
                           .a_copy = bv_slot_at(own, plan->a),
                           .c = bv_slot_at(own, plan->c)};
    }
    bv_parallel(context, plan->workers, plan->gemm.products * plan->blocks * plan->column_parts,
                run_task, &(gemm_job){context, plan, operands, scratch});
}
