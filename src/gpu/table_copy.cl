/* Copies a table from a launch's parameters to device memory. */
#include "gpu/dialect/dialect.h"

BV_INLINE void table_copy(GLOBAL const uint4 *table, GLOBAL uint4 *to, int count) {
    for (int64_t i = thread_index(); i < count; i += thread_count())
        to[i] = table[i];
}
