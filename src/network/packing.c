/* The cache is a hash table whose lists only grow. Threads that miss together each pack, and all
 * but the first drop their work: unlike a lock, that survives fork(). */
#include "network/packing.h"

#include "memory/prefault.h"
#include "network/plan.h"

enum { OPERAND_WORDS = 3 + 2 * BEVEL_MAX_DIMS, FEWEST_DROPPED_BYTES = 64 << 10 };

/* It has no padding, so it can be hashed and compared as bytes. */
typedef struct packing_key {
    uint64_t function, tiers;
    int64_t choices[BV_PACKING_CHOICES];
    int64_t operands[BV_MOST_PACKED_OPERANDS][OPERAND_WORDS];
} packing_key;

typedef struct packed_block {
    struct packed_block *next;
    _Alignas(BV_CACHE_LINE) char data[];
} packed_block;

struct bv_packed_weights {
    bv_packed_weights *next;
    packing_key key;
    packed_block *blocks;
    int64_t bytes;
    void *result;
};

static packing_key key_of(const bevel_context *context, const bv_packing *packing,
                          const bv_view *views) {
    packing_key key = {(uintptr_t)packing->pack, context->tiers};
    memcpy(key.choices, packing->choices, sizeof key.choices);
    for (int i = 0; i < packing->operand_count; i++) {
        int64_t *words = key.operands[i];
        *words++ = (intptr_t)views[i].data;
        *words++ = views[i].type;
        *words++ = views[i].ndim;
        for (int d = 0; d < views[i].ndim; d++) {
            *words++ = views[i].shape[d];
            *words++ = views[i].strides[d];
        }
    }
    return key;
}

static int bucket_of(const packing_key *key) {
    return (int)(((uint64_t)key->operands[0][0] * UINT64_C(0x9e3779b97f4a7c15) >> 32) %
                 BV_PACKED_BUCKETS);
}

static bv_packed_weights *find(bv_packed_weights *entry, const packing_key *key) {
    while (entry && memcmp(&entry->key, key, sizeof *key) != 0)
        entry = entry->next;
    return entry;
}

static void free_entry(const bevel_network *network, bv_packed_weights *entry) {
    const bevel_allocator *allocator = &network->memory.allocator;
    for (packed_block *block; (block = entry->blocks);) {
        entry->blocks = block->next;
        allocator->release(allocator->user, block);
    }
    allocator->release(allocator->user, entry);
}

void bv_free_packed_weights(bevel_network *network) {
    for (int i = 0; network->packed && i < BV_PACKED_BUCKETS; i++)
        for (bv_packed_weights *entry; (entry = network->packed->buckets[i]);) {
            network->packed->buckets[i] = entry->next;
            free_entry(network, entry);
        }
}

/* Where a packer's allocations go: to an entry, or without one to the plan's memory. */
typedef struct destination {
    bevel_context *context;
    const bevel_network *network;
    bv_packed_weights *entry;
    bv_scratch plan_memory;
} destination;

static void *allocate(void *user, size_t bytes) {
    destination *to = user;
    const bevel_network *network = to->network;
    void *memory;
    if (!to->entry)
        return bv_take_from(to->context, &to->plan_memory, (int64_t)bytes, 1, &memory) == BEVEL_OK
                   ? memory
                   : NULL;
    const int64_t held = network->blob_bytes + network->packed->bytes + to->entry->bytes;
    if (bv_check_network_memory(to->context, network, held, (int64_t)bytes) != BEVEL_OK)
        return NULL;
    const bevel_allocator *allocator = &network->memory.allocator;
    packed_block *block = allocator->allocate(allocator->user, sizeof *block + bytes);
    if (!block)
        return NULL;
    block->next = to->entry->blocks;
    to->entry->blocks = block;
    to->entry->bytes += (int64_t)bytes;
    return block->data;
}

static void release_later(void *user, void *memory) {}

static bevel_status pack_in_frame(bevel_context *context, const bv_packing *packing,
                                  const bv_pack_request *request, void **result) {
    BV_CALL(context);
    return packing->pack(context, request, result);
}

static bevel_status pack_into(destination *to, const bv_packing *packing, const bv_view *views,
                              void **result) {
    bevel_context *context = to->context;
    const bv_pack_request request = {views,
                                     packing->choices,
                                     {allocate, release_later, to},
                                     !to->entry || to->network->is_trial};
    to->plan_memory = context->scratch;
    context->scratch = (bv_scratch){.allocator = context->allocator};
    const bevel_status status = pack_in_frame(context, packing, &request, result);
    bv_free_stack(&context->scratch);
    context->scratch = to->plan_memory;
    return status;
}

/* No run reads them again, so the pages of a mapped file need not stay beside their packed copy. */
static void drop_mapped_weights(const bevel_network *network, const bv_packing *packing) {
    for (int i = 0; network->file && i < packing->operand_count; i++) {
        const bv_value *x = packing->operands[i];
        if (x && bv_is_given(x) && !x->storage->blob && x->storage->bytes >= FEWEST_DROPPED_BYTES &&
            bv_has_order(x, NULL))
            bv_os_advise(bv_pages_around(x->storage->data, x->storage->bytes), BV_ADVISE_DROP);
    }
}

static bevel_status find_or_pack(destination *to, const bv_packing *packing, const bv_view *views,
                                 void **result) {
    const bevel_network *network = to->network;
    const packing_key key = key_of(to->context, packing, views);
    _Atomic(bv_packed_weights *) *bucket = &network->packed->buckets[bucket_of(&key)];
    bv_packed_weights *first = atomic_load(bucket), *found = find(first, &key);
    if (found) {
        *result = found->result;
        return BEVEL_OK;
    }
    const bevel_allocator *allocator = &network->memory.allocator;
    bv_packed_weights *entry = to->entry = allocator->allocate(allocator->user, sizeof *entry);
    if (!entry)
        return BV_FAIL(to->context, BEVEL_ERROR_MEMORY, "cannot allocate %zu bytes", sizeof *entry);
    *entry = (bv_packed_weights){.next = first, .key = key};
    const bevel_status status = pack_into(to, packing, views, &entry->result);
    while (status == BEVEL_OK && !found &&
           !atomic_compare_exchange_weak(bucket, &entry->next, entry))
        found = find(entry->next, &key);
    *result = (found ? found : entry)->result;
    drop_mapped_weights(network, packing);
    if (status != BEVEL_OK || found)
        free_entry(network, entry);
    else
        network->packed->bytes += entry->bytes;
    return status;
}

bevel_status bv_pack_once(bv_planner *p, const bv_packing *packing, void *pointer) {
    BV_ASSERT(packing->operand_count <= BV_MOST_PACKED_OPERANDS);
    destination to = {bv_context_of(p), bv_network_of(p)};
    bv_view views[BV_MOST_PACKED_OPERANDS] = {0};
    bool lasts = to.network->packed != NULL; /* constants come and go until it is finished */
    for (int i = 0; i < packing->operand_count; i++) {
        const bv_value *x = packing->operands[i];
        if (!x || !bv_is_given(x))
            continue;
        if (!bv_is_known(x))
            return BV_FAIL(to.context, BEVEL_ERROR_VALUE, "'%.100s' must be a constant",
                           x->view.name);
        views[i] = x->view;
        views[i].data = x->storage->data + x->offset;
        lasts &= x->storage->is_constant;
    }
    void *result;
    BV_TRY((lasts ? find_or_pack : pack_into)(&to, packing, views, &result));
    memcpy(pointer, &result, sizeof result);
    return BEVEL_OK;
}
