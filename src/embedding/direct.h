#pragma once

#include "bevel/embedding.h"

/* Inside a call's frame. False if the lookup needs the general path. It has then written `out` only
 * if all but the ids were sound. */
bool bv_try_direct_lookup(bevel_context *context, const bevel_collection *collection,
                          const bevel_batch *batch, const bevel_tensor *out);
