#include "gemm/gemm.h"

#include "core/context.h"

enum {
    BLOCK_BYTES = 256 << 10, /* for a block of A and C: half of the smallest L2 that we aim at */
    STRIP_BYTES = 24 << 10,  /* of C, which a sink with little depth to hide behind wants in L1 */
    FEWEST_BLOCK_ROWS = 48,  /* fewer would not repay streaming B once more */
    MOST_BLOCK_ROWS = 192,
    TASKS_PER_WORKER = 8, /* enough to even out a worker that starts late or shares its core */
    FINE_TASKS_PER_WORKER = 32, /* where a worker that takes over a task loses little by it */
    FEWEST_SPLIT_ROWS = 24,
    /* Costs count multiply-adds of bytes, and reading a weight as that of LOAD_COST rows. */
    LOAD_COST = 2,
    COST_PER_WORKER = 192 << 10,
};

/* The start of each worker's memory. */
typedef struct worker_state {
    bv_gemm_block block;
    char *a, *c;
    bool ready; /* the block is not in `a`, but where the operator has it */
} worker_state;

/* A task is one block of rows of one group, against one part of the strips. */
typedef struct plan {
    const bv_gemm *gemm;
    int64_t block_depth, a_stride;
    int64_t tiles, blocks,
        block_rows; /* blocks share out the tiles of rows; the most that one has */
    int64_t strips, column_parts;
    worker_state **workers;
} plan;

/* Larger and smaller blocks alternate, so that each worker's run of them has the same work. */
static int64_t first_tile(const plan *p, int64_t block) {
    return (int64_t)((__int128)p->tiles * block / p->blocks);
}

static void load_block(const plan *p, worker_state *state, int64_t group, int64_t index) {
    const bv_gemm *gemm = p->gemm;
    bv_gemm_block *block = &state->block;
    const int64_t row = first_tile(p, index) * gemm->kernel->tile_rows;
    const int64_t end = first_tile(p, index + 1) * gemm->kernel->tile_rows;
    if (block->group == group && block->row == row)
        return;
    block->group = group;
    block->row = row;
    block->rows = bv_min(end, gemm->rows) - row;
    state->ready = row + block->rows <= gemm->ready_rows;
    if (state->ready)
        return;
    gemm->source(gemm->job, block, state->a, p->a_stride);
    const int64_t size = gemm->kernel->a_size;
    const int64_t padding = bv_round_up(block->depth, gemm->kernel->k_step) - block->depth;
    for (int64_t r = 0; r < block->rows && padding > 0 && !gemm->unpadded_a; r++)
        memset(state->a + r * p->a_stride + block->depth * size, 0, padding * size);
}

static int64_t strip_row_bytes(const bv_gemm_kernel *kernel) {
    return (int64_t)kernel->tile_columns * kernel->c_size;
}

static void multiply_strip(const plan *p, const worker_state *state, int64_t index) {
    const bv_gemm *gemm = p->gemm;
    const bv_gemm_kernel *kernel = gemm->kernel;
    const bv_gemm_block *block = &state->block;
    const int64_t column = index * kernel->tile_columns;
    const int64_t depth = bv_round_up(block->depth, kernel->k_step);
    const char *a = state->ready ? gemm->ready_a + block->row * gemm->ready_stride : state->a;
    const int64_t matrix = gemm->b_of_group ? gemm->b_of_group[block->group] : block->group;
    const char *b = (const char *)gemm->packed_b + (matrix * p->strips + index) * gemm->strip_bytes;
    bv_gemm_strip strip = {.rows = block->rows,
                           .columns = bv_min(kernel->tile_columns, gemm->columns - column),
                           .a_stride = state->ready ? gemm->ready_stride : p->a_stride,
                           .c = state->c,
                           .c_stride = strip_row_bytes(kernel)};
    const bool direct = gemm->direct_c && strip.columns == kernel->tile_columns;
    if (direct) {
        strip.c = gemm->direct_c + block->row * gemm->direct_stride +
                  (block->group * gemm->columns + column) * kernel->c_size;
        strip.c_stride = gemm->direct_stride;
    }
    int64_t k = 0;
    do { /* once even without depth, to clear C */
        strip.depth = bv_min(p->block_depth, depth - k);
        strip.a = a + k * kernel->a_size;
        strip.b = b + k * kernel->tile_columns * kernel->b_size;
        /* A single tile keeps memory busy as it is. */
        if (kernel->block_depth > 0 && block->rows > kernel->tile_rows)
            strip.next_b = strip.b + strip.depth * kernel->tile_columns * kernel->b_size;
        strip.accumulate = k > 0;
        if (gemm->multiplying_sink && k + strip.depth == depth)
            gemm->multiplying_sink(gemm->job, block, column, &strip);
        else
            kernel->multiply(&strip);
    } while ((k += p->block_depth) < depth);
    if (!gemm->multiplying_sink && !direct)
        gemm->sink(gemm->job, block, column, strip.columns, state->c);
}

static void run_task(void *job, int64_t task, int worker) {
    const plan *p = job;
    worker_state *state = p->workers[worker];
    const int64_t block = task / p->column_parts, part = task % p->column_parts;
    const int64_t first = bv_part_begin(p->strips, p->column_parts, part);
    const int64_t end = bv_part_begin(p->strips, p->column_parts, part + 1);
    load_block(p, state, block / p->blocks, block % p->blocks);
    for (int64_t index = first; index < end; index++)
        multiply_strip(p, state, index);
}

static void plan_depth(plan *p) {
    const bv_gemm *gemm = p->gemm;
    const bv_gemm_kernel *kernel = gemm->kernel;
    const int64_t depth = bv_round_up(bv_max(gemm->depth, 1), kernel->k_step);
    /* Very few rows are a single tile. It reads each weight once, so nothing is gained by keeping B
     * in cache: it runs the whole depth in registers while the workers share out the columns. */
    const bool whole = gemm->rows <= kernel->tile_rows || kernel->block_depth == 0;
    p->block_depth = whole ? depth : bv_even_block(depth, kernel->block_depth, kernel->k_step);
    /* An odd number of cache lines, or the rows of a tile could share one set of the cache. */
    const int64_t lines = bv_ceil_div(depth * kernel->a_size, BV_CACHE_LINE) + 1;
    p->a_stride = (lines > 4 ? lines | 1 : lines) * BV_CACHE_LINE;
}

/* Workers share out rows where each gets enough of them, so that no row is prepared twice. */
static void plan_rows(plan *p, int workers) {
    const bv_gemm *gemm = p->gemm;
    const int64_t row_bytes = p->a_stride + strip_row_bytes(gemm->kernel);
    const int64_t fewest = gemm->fewest_rows ? gemm->fewest_rows : FEWEST_BLOCK_ROWS;
    const int64_t in_l1 = gemm->cheap_source && !gemm->skips_c
                              ? STRIP_BYTES / strip_row_bytes(gemm->kernel)
                              : INT64_MAX;
    const int64_t most = bv_clamp(bv_min(BLOCK_BYTES / row_bytes, in_l1), fewest, MOST_BLOCK_ROWS);
    /* A few strips cannot be shared out evenly, and are not much to read twice. */
    const bool few_strips = gemm->cheap_source && p->strips < (int64_t)workers * TASKS_PER_WORKER;
    const int64_t sharing = bv_clamp(gemm->rows / (few_strips ? FEWEST_SPLIT_ROWS : fewest), 1,
                                     bv_ceil_div(workers, gemm->groups));
    const int64_t tile_rows = gemm->kernel->tile_rows;
    p->tiles = bv_ceil_div(gemm->rows, tile_rows);
    p->blocks =
        bv_min(p->tiles, bv_round_up(bv_ceil_div(p->tiles, bv_ceil_div(most, tile_rows)), sharing));
    p->block_rows = bv_min(gemm->rows, bv_ceil_div(p->tiles, p->blocks) * tile_rows);
}

/* Returns how many workers have something to do. */
static int plan_tasks(const bevel_context *context, plan *p) {
    const bv_gemm *gemm = p->gemm;
    const int64_t weights = bv_product(gemm->groups * gemm->columns, bv_max(gemm->depth, 16));
    const int64_t cost = bv_product((gemm->rows + LOAD_COST) * gemm->kernel->b_size, weights);
    const int workers = bv_workers(context, cost, COST_PER_WORKER);
    plan_rows(p, workers);

    /* A worker reuses its A for its next part of the columns. */
    const int64_t blocks = gemm->groups * p->blocks;
    const bool fine = gemm->cheap_source && gemm->rows >= FEWEST_SPLIT_ROWS;
    const int64_t each = fine ? FINE_TASKS_PER_WORKER : TASKS_PER_WORKER;
    const int64_t tasks = bv_clamp(cost / COST_PER_WORKER, workers, workers * each);
    p->column_parts = workers == 1 ? 1 : bv_ceil_div(tasks, blocks);
    p->column_parts = bv_min(p->column_parts, p->strips);
    return (int)bv_min(workers, blocks * p->column_parts);
}

static bevel_status take_worker_memory(bevel_context *context, const plan *p,
                                       worker_state **state) {
    const bv_gemm *gemm = p->gemm;
    worker_state fresh = {.block = {.row = -1, .depth = gemm->depth}};
    BV_TRY(bv_scratch_take(context, 1, sizeof fresh, state));
    BV_TRY(bv_scratch_take(context, p->block_rows, p->a_stride, &fresh.a));
    BV_TRY(bv_scratch_take(context, p->block_rows, strip_row_bytes(gemm->kernel), &fresh.c));
    BV_TRY(bv_scratch_take(context, p->block_rows, gemm->row_note_size, &fresh.block.row_notes));
    BV_TRY(bv_scratch_take(context, 1, gemm->workspace_size, &fresh.block.workspace));
    **state = fresh;
    return BEVEL_OK;
}

bevel_status bv_gemm_run(bevel_context *context, const bv_gemm *gemm) {
    if (gemm->rows == 0 || gemm->columns == 0)
        return BEVEL_OK;
    plan p = {.gemm = gemm, .strips = bv_ceil_div(gemm->columns, gemm->kernel->tile_columns)};
    plan_depth(&p);
    const int workers = plan_tasks(context, &p);

    const int64_t mark = bv_scratch_mark(context);
    BV_TRY(bv_scratch_take(context, workers, sizeof(worker_state *), &p.workers));
    for (int worker = 0; worker < workers; worker++)
        BV_TRY(take_worker_memory(context, &p, &p.workers[worker]));
    bv_parallel(context, workers, gemm->groups * p.blocks * p.column_parts, run_task, &p);
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}
