/* What the host and the kernel that turns lengths into offsets share. */
#ifndef BEVEL_JAGGED_GPU_SCAN_PARAMS_H
#define BEVEL_JAGGED_GPU_SCAN_PARAMS_H

#include <stdint.h>

/* A thread's lengths lie in local memory with a gap after them, which spreads them over banks. */
enum { BV_SCAN_RUN = 8, BV_SCAN_BYTES_PER_THREAD = (BV_SCAN_RUN + 1) * 8 + 4 };

typedef struct bv_scan_params {
    int64_t count, parts, part; /* lengths, and how many a part has */
    int64_t expected;           /* their total, or negative for any */
    int32_t wide_lengths, wide_offsets;
    int32_t negative, overflows, disagrees; /* kinds of fault */
} bv_scan_params;

#endif
