/* The kernels of the tests in drivers/. */
#include "gpu/dialect/dialect.h"

#include "gpu/faults.h"

BV_INLINE void add_one(GLOBAL const int64_t *x, GLOBAL int64_t *out, int64_t count,
                       GLOBAL bv_faults *faults, int negative, LOCAL int64_t *staged) {
    for (int64_t i = thread_index(); i < count; i += thread_count()) {
        staged[thread_in_group()] = x[i] + 1;
        if (x[i] < 0)
            report_fault(faults, negative, i, x[i], 0);
        else
            out[i] = staged[thread_in_group()];
    }
}

BV_INLINE void add_tables(GLOBAL int64_t *out, GLOBAL const int64_t *a, int64_t a_count,
                          GLOBAL const int64_t *b, int64_t b_count) {
    for (int64_t i = thread_index(); i < a_count; i += thread_count())
        out[i] = a[i] + b[i % b_count];
}
