/* Weights in a tier's own layout. Files cannot hold those, since they are the same on every
 * machine. So the first plan that needs them packs them, and the network keeps them for every later
 * plan, thread and context with those tiers. */
#pragma once

#include "network/value.h"

enum { BV_MOST_PACKED_OPERANDS = 8, BV_PACKING_CHOICES = 8 };

typedef struct bv_pack_request {
    const bv_view *operands; /* with any strides; one that is left out has a type of 0 */
    const int64_t *choices;
    bevel_allocator allocator; /* whose memory lasts as long as any plan needs it */
    bool is_brief;             /* the result runs only a few times, so the time to pack it counts */
} bv_pack_request;

typedef struct bv_packing {
    /* Runs in a call frame of its own, whose scratch is temporary. The result may depend on the
     * operands, the choices and the context's tiers, and on nothing else. */
    bevel_status (*pack)(bevel_context *context, const bv_pack_request *request, void **packed);
    int64_t choices[BV_PACKING_CHOICES];
    int operand_count;
    const bv_value *const *operands;
} bv_packing;

/* Refuses operands that are not known while planning. Those that are known but are not constants of
 * the network are packed for this plan alone. `pointer` is the address of any object pointer. */
bevel_status bv_pack_once(bv_planner *planner, const bv_packing *packing, void *pointer);

void bv_free_packed_weights(bevel_network *network);
