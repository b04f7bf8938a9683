/* Runs a plan's steps. */
#include "network/plan.h"
#include "os/threads.h"

char *bv_address_of(const bv_execution *run, const bv_storage *storage, int64_t offset) {
    char *base = storage->where == BV_KNOWN      ? storage->data
                 : storage->where == BV_OF_INPUT ? run->inputs[storage->at].data
                                                 : run->arena->data + storage->at;
    return base + offset;
}

/* Under AddressSanitizer, a step can reach just its own operands and scratch. */
static void open_storage(const bv_execution *run, const bv_storage *storage) {
    if (storage->where == BV_IN_ARENA)
        ASAN_UNPOISON_MEMORY_REGION(run->arena->data + storage->at, storage->bytes);
}

static void close_storage(const bv_execution *run, const bv_storage *storage) {
    if (storage && storage->where == BV_IN_ARENA)
        ASAN_POISON_MEMORY_REGION(run->arena->data + storage->at,
                                  bv_round_up(storage->bytes, BV_CACHE_LINE) + BV_RED_ZONE);
}

/* Gives the bytes of the largest. */
static int64_t bind_operands(const bv_execution *run, const bv_step *step) {
    int64_t largest = 0;
    for (int i = 0; i < step->operand_count; i++) {
        const struct bv_place *place = &step->places[i];
        if (!place->storage || place->storage->where == BV_IN_CHAIN)
            continue;
        close_storage(run, place->storage);
        open_storage(run, place->storage);
        step->operands[i].data = bv_address_of(run, place->storage, place->offset);
        largest = bv_max(largest, place->storage->bytes);
    }
    return largest;
}

/* Leaves `step` at the chain's last. */
static bevel_status run_chain(bevel_context *context, const bv_execution *run,
                              const bv_step **step) {
    const bv_step *first = *step;
    for (int i = 1; i < first->chain.steps; i++) {
        *step = (*step)->next;
        BV_TRY(bv_note_work(context, bind_operands(run, *step)));
    }
    bv_run_chain(context, run, first);
    return BEVEL_OK;
}

bevel_status bv_run_steps(bevel_context *context, const bv_execution *run, const bv_step **next) {
    for (const bv_step *step; (step = *next); *next = step->next) {
        BV_TRY(bv_note_work(context, bind_operands(run, step)));
        close_storage(run, &step->scratch);
        open_storage(run, &step->scratch);
        if (step->chain.steps) {
            BV_TRY(run_chain(context, run, &step));
            continue;
        }
        const bv_view *operands = step->operands;
        if (!step->run) {
            if (memcmp(operands->data, step->plan,
                       operands->count * bv_type_size(operands->type)) != 0)
                return BEVEL_OK;
            continue;
        }
        const int64_t start = run->seconds ? bv_os_nanoseconds() : 0;
        const bevel_status status =
            step->run(context, step->plan, operands, run->arena->data + step->scratch.at);
        if (status != BEVEL_OK)
            return bv_blame(context, status, step->node->kind->name, step->node->name);
        if (run->seconds)
            run->seconds[step->node_index] += (double)(bv_os_nanoseconds() - start) * 1e-9;
    }
    return BEVEL_OK;
}
