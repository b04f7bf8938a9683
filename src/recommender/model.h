/* An open model. */
#pragma once

#include "recommender/store.h"
#include "recommender/wiring.h"

struct bevel_model {
    bevel_allocator allocator;
    bevel_model_info info;
    int on_bad_id;
    bevel_file *file; /* which has the names, and the tables unless they are copied */
    bv_table_store *store;
    bevel_network *network;
    bv_wiring wiring;
    bv_scratch memory; /* of the wiring */
};
