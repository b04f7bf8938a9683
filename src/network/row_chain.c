#include "network/row_chain.h"

#include "network/plan.h"
#include "os/threads.h"

enum {
    MOST_STEPS = 16,
    TILE_ROWS = 6, /* a multiple of the microkernels' */
    /* Long enough to repay reading the weights once more, and short enough to share out evenly. */
    USUAL_ROWS = 48,
    MOST_USUAL_ROWS = 96,
    TASKS_PER_WORKER = 8,
};

/* Blocks are whole tiles, unless they are too short to be even that way. */
static int64_t unit_of(int64_t rows, int threads) {
    return rows < (int64_t)threads * BV_MOST_CHAINED_ROWS ? 1 : TILE_ROWS;
}

/* ---- Forming ---- */

/* Whether each row of the reader meets only that row of the writer's result. */
static bool keeps_rows_apart(const bv_step *writer, const bv_step *reader) {
    const bv_row_work *work = writer->by_rows;
    const bv_storage *result = writer->places[work->result].storage;
    const int64_t stride = work->strides[work->result];
    bool keeps = result->bytes == work->rows * stride;
    for (int i = 0; i < reader->operand_count; i++)
        keeps &= reader->places[i].storage != result || reader->by_rows->strides[i] == stride;
    return keeps;
}

static bool can_join(const bv_step *first, const bv_step *step) {
    if (!step || !step->by_rows || step->by_rows->rows != first->by_rows->rows)
        return false;
    bool can = keeps_rows_apart(step, step);
    for (const bv_step *earlier = first; earlier != step; earlier = earlier->next)
        can &= keeps_rows_apart(earlier, step) && keeps_rows_apart(step, earlier);
    return can;
}

/* Gives a place in each worker's scratch to the results that nothing outside the chain uses. */
static void localize(bv_step *first, int64_t last_step, int64_t next_node, int64_t block_rows) {
    bv_row_chain *chain = &first->chain;
    const bv_step *step = first;
    for (int i = 0; i < chain->steps; i++, step = step->next) {
        const bv_row_work *work = step->by_rows;
        bv_storage *result = step->places[work->result].storage;
        if (result->where != BV_IN_ARENA || result->at >= 0 || result->last_step > last_step ||
            result->last_node >= next_node)
            continue;
        result->where = BV_IN_CHAIN;
        result->at =
            bv_reserve(&chain->worker_bytes, block_rows, work->strides[work->result]).offset;
    }
}

void bv_form_chain(bv_step *first, int64_t index, int64_t next_node, int threads) {
    if (!first->by_rows)
        return;
    int steps = 0;
    bool has_layer = false, is_fast = false;
    int64_t scratch = 0;
    for (const bv_step *step = first; steps < MOST_STEPS && can_join(first, step);
         step = step->next, steps++) {
        has_layer |= step->by_rows->is_layer;
        is_fast |= step->by_rows->is_fast;
        scratch = bv_max(scratch, step->by_rows->scratch);
    }
    if (steps < 2 || !has_layer)
        return;
    const int64_t unit = unit_of(first->by_rows->rows, threads);
    const int64_t units = bv_ceil_div(first->by_rows->rows, unit);
    const int64_t most = is_fast ? BV_MOST_CHAINED_ROWS / unit
                                 : bv_clamp(units / threads / TASKS_PER_WORKER, USUAL_ROWS / unit,
                                            MOST_USUAL_ROWS / unit);
    bv_row_chain *chain = &first->chain;
    *chain = (bv_row_chain){steps, threads, bv_round_up(bv_ceil_div(units, most), threads)};
    bv_reserve(&chain->worker_bytes, scratch, 1);
    localize(first, index + steps - 1, next_node, bv_ceil_div(units, chain->blocks) * unit);
    first->scratch.bytes = bv_min(bv_product(threads, chain->worker_bytes), BV_MAX_BYTES);
}

/* ---- Running ---- */

typedef struct chain_job {
    bevel_context *context;
    const bv_step *first;
    char *scratch;
    int64_t *nanoseconds; /* of each step on one worker; or NULL */
} chain_job;

static int64_t first_row(const bv_step *first, int64_t block) {
    const int64_t rows = first->by_rows->rows;
    const int64_t unit = unit_of(rows, first->chain.workers);
    const __int128 units = bv_ceil_div(rows, unit);
    return bv_min((int64_t)(units * block / first->chain.blocks) * unit, rows);
}

static void run_block(void *argument, int64_t block, int worker) {
    const chain_job *job = argument;
    const bv_step *step = job->first;
    const int64_t row = first_row(step, block), rows = first_row(step, block + 1) - row;
    const bool is_timed = job->nanoseconds && block == 0;
    char *scratch = bv_scratch_of_worker(job->context, job->scratch, step->chain.workers,
                                         step->chain.worker_bytes, worker);
    ASAN_UNPOISON_MEMORY_REGION(scratch, step->chain.worker_bytes);
    for (int s = 0; s < job->first->chain.steps; s++, step = step->next) {
        const bv_row_work *work = step->by_rows;
        char *operands[BV_MOST_ROW_OPERANDS];
        for (int i = 0; i < step->operand_count; i++) {
            const struct bv_place place = step->places[i];
            operands[i] = !place.storage ? NULL
                          : place.storage->where == BV_IN_CHAIN
                              ? scratch + place.storage->at + place.offset
                              : step->operands[i].data + row * work->strides[i];
        }
        ASAN_UNPOISON_MEMORY_REGION(scratch, work->scratch);
        const int64_t start = is_timed ? bv_os_nanoseconds() : 0;
        work->run(job->context, work->plan, operands, rows, scratch);
        if (is_timed)
            job->nanoseconds[s] = bv_os_nanoseconds() - start + 1;
    }
}

/* A profile divides the chain's time as the first block's was divided. */
void bv_run_chain(bevel_context *context, const bv_execution *run, const bv_step *first) {
    int64_t nanoseconds[MOST_STEPS], total = 0;
    const int64_t start = run->seconds ? bv_os_nanoseconds() : 0;
    bv_parallel(context, first->chain.workers, first->chain.blocks, run_block,
                &(chain_job){context, first, run->arena->data + first->scratch.at,
                             run->seconds ? nanoseconds : NULL});
    if (!run->seconds)
        return;
    const double seconds = (double)(bv_os_nanoseconds() - start) * 1e-9;
    for (int s = 0; s < first->chain.steps; s++)
        total += nanoseconds[s];
    const bv_step *step = first;
    for (int s = 0; s < first->chain.steps; s++, step = step->next)
        run->seconds[step->node_index] += seconds * (double)nanoseconds[s] / (double)total;
}
