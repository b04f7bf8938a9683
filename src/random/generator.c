#include "random/generator.h"

#include "gpu/gpu.h"

/* Without a lock, so that a fork() never finds one held. */
typedef struct generator_state {
    _Atomic uint64_t seed, offset;
} generator_state;

struct bevel_generator {
    generator_state own;
    _Atomic(const bv_cell *) cell; /* which has the state once a draw has been captured */
    bevel_allocator allocator;
};

static generator_state *state_of(const bevel_generator *generator) {
    const bv_cell *cell = generator->cell;
    return cell && bv_settle_cell(cell) ? cell->host : (generator_state *)&generator->own;
}

bevel_status bv_share_generator(bevel_context *context, bevel_generator *generator,
                                void **on_device) {
    if (!generator->cell) {
        const bv_cell *cell, *none = NULL;
        BV_TRY(bv_gpu_new_cell(context, &cell));
        *(generator_state *)cell->host =
            (generator_state){generator->own.seed, generator->own.offset};
        atomic_compare_exchange_strong(&generator->cell, &none, cell);
    }
    const bv_cell *cell = generator->cell;
    if (!bv_gpu_owns_cell(context, cell))
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "the generator has been captured on another device than %s",
                       bv_name_of(context->call->gpu->device).text);
    *on_device = cell->device;
    return BEVEL_OK;
}

bevel_status bevel_generator_create(bevel_context *context, uint64_t seed,
                                    bevel_generator **generator) {
    BV_CALL(context);
    BV_TRY(bv_require(context, generator, "generator"));
    BV_TRY(bv_allocate(context, sizeof **generator, generator));
    **generator = (bevel_generator){{seed, 0}, NULL, context->allocator};
    return BEVEL_OK;
}

void bevel_generator_destroy(bevel_generator *generator) {
    if (generator)
        generator->allocator.release(generator->allocator.user, generator);
}

uint64_t bevel_generator_seed(const bevel_generator *generator) {
    return generator ? state_of(generator)->seed : 0;
}

uint64_t bevel_generator_offset(const bevel_generator *generator) {
    return generator ? state_of(generator)->offset : 0;
}

void bevel_generator_set_seed(bevel_generator *generator, uint64_t seed) {
    if (generator) {
        generator_state *state = state_of(generator);
        state->seed = seed;
        state->offset = 0;
    }
}

bevel_status bv_check_offset(bevel_context *context, const char *name, uint64_t offset) {
    if (offset % BV_WORDS_PER_BLOCK == 0)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is %" PRIu64 ", expected a multiple of %d", name,
                   offset, BV_WORDS_PER_BLOCK);
}

uint64_t bv_reserve_offset(bevel_generator *generator, uint64_t increment) {
    return atomic_fetch_add(&state_of(generator)->offset, increment);
}

void bv_unreserve_offset(bevel_generator *generator, uint64_t offset, uint64_t increment) {
    uint64_t reserved = offset + increment;
    atomic_compare_exchange_strong(&state_of(generator)->offset, &reserved, offset);
}

static bevel_status begin(bevel_context *context, const bevel_generator *generator) {
    if (context)
        context->message[0] = '\0';
    return bv_require(context, generator, "generator");
}

bevel_status bevel_generator_set_offset(bevel_context *context, bevel_generator *generator,
                                        uint64_t offset) {
    BV_TRY(begin(context, generator));
    BV_TRY(bv_check_offset(context, "offset", offset));
    atomic_store_explicit(&state_of(generator)->offset, offset, memory_order_release);
    return BEVEL_OK;
}

bevel_status bevel_generator_advance(bevel_context *context, bevel_generator *generator,
                                     uint64_t increment, uint64_t *before) {
    BV_TRY(begin(context, generator));
    BV_TRY(bv_check_offset(context, "increment", increment));
    const uint64_t offset = bv_reserve_offset(generator, increment);
    if (before)
        *before = offset;
    return BEVEL_OK;
}

bevel_status bevel_generator_get_state(bevel_context *context, const bevel_generator *generator,
                                       uint8_t state[BEVEL_GENERATOR_STATE_SIZE]) {
    BV_TRY(begin(context, generator));
    BV_TRY(bv_require(context, state, "state"));
    const generator_state *now = state_of(generator);
    const uint64_t fields[] = {now->seed, now->offset};
    for (int i = 0; i < BEVEL_GENERATOR_STATE_SIZE; i++)
        state[i] = (uint8_t)(fields[i / 8] >> i % 8 * 8);
    return BEVEL_OK;
}

bevel_status bevel_generator_set_state(bevel_context *context, bevel_generator *generator,
                                       const uint8_t *state, size_t size) {
    BV_TRY(begin(context, generator));
    if (size != BEVEL_GENERATOR_STATE_SIZE && size != sizeof(uint64_t))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "state has %zu bytes, expected the 16 of a CUDA generator, or 8", size);
    BV_TRY(bv_require(context, state, "state"));
    uint64_t fields[2] = {0};
    for (size_t i = 0; i < size; i++)
        fields[i / 8] |= (uint64_t)state[i] << i % 8 * 8;
    BV_TRY(bv_check_offset(context, "the offset in state", fields[1]));
    generator_state *now = state_of(generator);
    now->seed = fields[0];
    now->offset = fields[1];
    return BEVEL_OK;
}
