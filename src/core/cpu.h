/* Processor features, and the tiers that they add up to. */
#ifndef BEVEL_CORE_CPU_H
#define BEVEL_CORE_CPU_H

#include <stddef.h>
#include <stdint.h>

/* In order of preference. cmake/Kernels.cmake has each tier's compiler flags. */
typedef enum bv_tier {
    BV_TIER_SCALAR,
    BV_TIER_AVX2,
    BV_TIER_AVX_VNNI,
    BV_TIER_AVX512,
    BV_TIER_AVX512_VNNI,
    BV_TIER_AVX512_VBMI,
    BV_TIER_AVX512_BF16,
    BV_TIER_NEON,
    BV_TIER_NEON_DOT,
    BV_TIER_NEON_I8MM,
    BV_TIER_COUNT
} bv_tier;

typedef unsigned bv_tier_set; /* one bit per bv_tier */

/* The tiers that were built and that this processor and operating system can run. */
bv_tier_set bv_cpu_tiers(void);

/* The tier of that name, in any letter case, or BV_TIER_COUNT. */
bv_tier bv_tier_named(const char *name, size_t length);

/* The tiers that need no feature beyond those of `tiers`. */
bv_tier_set bv_tiers_within(bv_tier_set tiers);

/* The tiers for work that comes in runs of `bytes`. Half a vector is better served by vectors half
 * as wide. */
static inline bv_tier_set bv_tiers_for_runs(bv_tier_set tiers, int64_t bytes) {
    return bytes <= 32 ? tiers & ~(1U << BV_TIER_AVX512) : tiers;
}

/* The thread's rounding and flush-to-zero settings. */
uint64_t bv_float_mode(void);
void bv_set_float_mode(uint64_t mode);

#endif
