/* Regions over files that are never changed through them. */
#pragma once

#include "bevel/memory.h"

/* Maps the first `bytes` of a file, read-only or copy-on-write. It does not keep `descriptor`. */
bevel_status bv_region_view_file(bevel_context *context, int descriptor, int64_t bytes,
                                 bool copy_on_write, const bevel_region_options *options,
                                 bevel_region **region);
