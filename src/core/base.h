/* Small helpers for all of the library. Kernels include this too, so everything is static: a copy
 * compiled for a wide tier must never be the one that the linker gives to baseline code. */
#ifndef BEVEL_CORE_BASE_H
#define BEVEL_CORE_BASE_H

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "core/integers.h"

#ifdef __has_feature
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define BV_SANITIZED
#endif
#endif

/* BV_INLINE is for kernel bodies whose constant arguments select a variant at compile time.
 * BV_UNROLL is for loops over a register tile, which stays in registers only if they unroll
 * completely. A sanitizer would instrument each copy, which takes clang many minutes. */
#ifdef BV_SANITIZED
#define BV_INLINE static inline
#define BV_UNROLL
#else
#define BV_INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define BV_UNROLL _Pragma("clang loop unroll(full)")
#else
#define BV_UNROLL _Pragma("GCC unroll 32")
#endif
#endif

/* A kernel's precondition. Debug and sanitized builds check it. */
#ifdef NDEBUG
#define BV_ASSERT(condition) ((void)sizeof(!(condition)))
#else
#define BV_ASSERT(condition) assert(condition)
#endif

/* The name of a kernel table in the tier being compiled: `name` becomes `name_avx2`. */
#define BV_TIERED(name) BV_JOIN(name, BV_TIER)
#define BV_JOIN(a, b) BV_JOIN_EXPANDED(a, b)
#define BV_JOIN_EXPANDED(a, b) a##_##b

#define BV_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { BV_CACHE_LINE = 64 };

/* A product of sizes. It saturates, so that an overflow ends as a refused allocation. */
static inline int64_t bv_product(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

/* Where part `index` begins when `count` items are cut into `parts` nearly equal ones. */
static inline int64_t bv_part_begin(int64_t count, int64_t parts, int64_t index) {
    return count / parts * index + bv_min(index, count % parts);
}

/* The size, a multiple of `unit`, of the fewest even blocks of about `most` that cover `count`. */
static inline int64_t bv_even_block(int64_t count, int64_t most, int64_t unit) {
    return count == 0 ? unit : bv_round_up(bv_ceil_div(count, bv_ceil_div(count, most)), unit);
}

#endif
