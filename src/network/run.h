/* Running a network as a part of another call. */
#pragma once

#include "network/graph.h"

/* The inputs are dense, and fit the ports in their order. The outputs last until the next such run,
 * and those of bevel_network_run are left alone. */
bevel_status bv_run_inner_network(bevel_context *context, const bevel_network *network,
                                  const bv_view *inputs, const bevel_named_tensor **outputs);

/* Whether workers may plan the network, which allocates. */
bool bv_can_use_subcontexts(const bevel_context *context, const bevel_network *network);

/* One context for each of its threads, with that one thread and with plans of its own, so that
 * workers can each run a whole network. They last until the context is trimmed. */
bevel_status bv_subcontexts_of(bevel_context *context, bevel_context *const **subcontexts);
