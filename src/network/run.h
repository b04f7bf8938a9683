/* Running a network as a part of another call. */
#pragma once

#include "network/graph.h"

/* The inputs are dense, and fit the ports in their order. The outputs last until the next such run,
 * and those of bevel_network_run are left alone. */
bevel_status bv_run_inner_network(bevel_context *context, const bevel_network *network,
                                  const bv_view *inputs, const bevel_named_tensor **outputs);
