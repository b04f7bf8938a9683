/* Making pages resident, and first making sure that they fit. */
#pragma once

#include "bevel/memory.h"
#include "os/pages.h"

/* Refuses `bytes` more than the machine or the cgroup has left. `hint` ends the message. */
bevel_status bv_check_memory(bevel_context *context, int64_t bytes, const char *hint);
/* Likewise for those of the pages that are not resident. */
bevel_status bv_check_missing(bevel_context *context, bv_pages pages);

/* Touches no byte outside [begin, begin + bytes), which need not be aligned. */
bevel_status bv_prefault(bevel_context *context, char *begin, int64_t bytes, bool for_writing);

/* The whole pages that hold a range of bytes. */
bv_pages bv_pages_around(char *begin, int64_t bytes);

/* The bytes from a tensor's lowest address to its highest. */
bevel_status bv_tensor_span(bevel_context *context, const bevel_tensor *tensor, char **begin,
                            int64_t *bytes);
