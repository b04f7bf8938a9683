#pragma once

#include "bevel/memory.h"
#include "os/pages.h"

/* Sets the NUMA policy of pages that are not resident yet. */
bevel_status bv_place_on_nodes(bevel_context *context, bv_pages pages,
                               const bevel_region_options *options);
