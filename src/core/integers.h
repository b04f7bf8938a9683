/* Arithmetic on sizes. GPU kernels include this too. */
#ifndef BEVEL_CORE_INTEGERS_H
#define BEVEL_CORE_INTEGERS_H

#include <stdint.h>

static inline int64_t bv_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t bv_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t bv_clamp(int64_t x, int64_t low, int64_t high) {
    return bv_min(bv_max(x, low), high);
}
static inline int64_t bv_ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static inline int64_t bv_round_up(int64_t a, int64_t b) { return bv_ceil_div(a, b) * b; }

#endif
