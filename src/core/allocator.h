#pragma once

#include "bevel/core.h"

/* Any thread may call the library's own at any time. A caller's is called only by that caller. */
bool bv_is_own_allocator(bevel_allocator allocator);
