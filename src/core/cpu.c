#include "core/cpu.h"

#include <strings.h>

#include "bevel/core.h"
#include "core/base.h"
#include "os/process.h"
#include "os/threads.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum {
    AVX2 = 1 << 0,
    FMA = 1 << 1,
    F16C = 1 << 2,
    AVX_VNNI = 1 << 3,
    AVX512_F = 1 << 4,
    AVX512_BW = 1 << 5,
    AVX512_DQ = 1 << 6,
    AVX512_VL = 1 << 7,
    AVX512_VNNI = 1 << 8,
    AVX512_VBMI = 1 << 9,
    AVX512_BF16 = 1 << 10,
    NEON = 1 << 11,
    DOT_PRODUCT = 1 << 12,
    I8MM = 1 << 13,

    AVX2_SET = AVX2 | FMA | F16C,
    AVX512_SET = AVX2_SET | AVX512_F | AVX512_BW | AVX512_DQ | AVX512_VL,
};

static const char *const feature_names[] = {
    "avx2",     "fma",         "f16c",        "avx_vnni",    "avx512f", "avx512bw", "avx512dq",
    "avx512vl", "avx512_vnni", "avx512_vbmi", "avx512_bf16", "neon",    "dotprod",  "i8mm",
};

static const struct {
    const char *name;
    unsigned features;
} tier_table[BV_TIER_COUNT] = {
    [BV_TIER_SCALAR] = {"scalar", 0},
    [BV_TIER_AVX2] = {"avx2", AVX2_SET},
    [BV_TIER_AVX_VNNI] = {"avx_vnni", AVX2_SET | AVX_VNNI},
    [BV_TIER_AVX512] = {"avx512", AVX512_SET},
    [BV_TIER_AVX512_VNNI] = {"avx512_vnni", AVX512_SET | AVX512_VNNI},
    [BV_TIER_AVX512_VBMI] = {"avx512_vbmi", AVX512_SET | AVX512_VNNI | AVX512_VBMI},
    [BV_TIER_AVX512_BF16] = {"avx512_bf16", AVX512_SET | AVX512_VNNI | AVX512_BF16},
    [BV_TIER_NEON] = {"neon", NEON},
    [BV_TIER_NEON_DOT] = {"neon_dot", NEON | DOT_PRODUCT},
    [BV_TIER_NEON_I8MM] = {"neon_i8mm", NEON | DOT_PRODUCT | I8MM},
};

#ifdef __x86_64__

typedef struct cpuid_leaf {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

/* All zeros where the processor has no such leaf. */
static cpuid_leaf cpuid(unsigned leaf, unsigned subleaf) {
    cpuid_leaf result = {0};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

static unsigned if_bit(unsigned word, int bit, unsigned feature) {
    return word >> bit & 1 ? feature : 0;
}

static unsigned probe_features(void) {
    /* CPUID advertises instructions even when the system does not save their registers. */
    enum { OSXSAVE_AND_AVX = 3 << 27, YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    const cpuid_leaf basic = cpuid(1, 0);
    if ((basic.ecx & OSXSAVE_AND_AVX) != OSXSAVE_AND_AVX)
        return 0;
    unsigned saved_state, unused;
    __asm__ volatile("xgetbv" : "=a"(saved_state), "=d"(unused) : "c"(0));
    if ((saved_state & YMM_STATE) != YMM_STATE)
        return 0;

    const cpuid_leaf extended = cpuid(7, 0);
    const cpuid_leaf later = extended.eax >= 1 ? cpuid(7, 1) : (cpuid_leaf){0};
    const unsigned ymm = if_bit(basic.ecx, 12, FMA) | if_bit(basic.ecx, 29, F16C) |
                         if_bit(extended.ebx, 5, AVX2) | if_bit(later.eax, 4, AVX_VNNI);
    if ((saved_state & ZMM_STATE) != ZMM_STATE)
        return ymm;
    return ymm | if_bit(extended.ebx, 16, AVX512_F) | if_bit(extended.ebx, 17, AVX512_DQ) |
           if_bit(extended.ebx, 30, AVX512_BW) | if_bit(extended.ebx, 31, AVX512_VL) |
           if_bit(extended.ecx, 1, AVX512_VBMI) | if_bit(extended.ecx, 11, AVX512_VNNI) |
           if_bit(later.eax, 5, AVX512_BF16);
}

/* With the x87's control word, since MinGW's exp and pow compute there, and its main thread has
 * another precision than the rest. */
uint64_t bv_float_mode(void) {
    uint16_t x87 = 0;
#ifdef _WIN32
    __asm__ volatile("fnstcw %0" : "=m"(x87));
#endif
    return (uint64_t)x87 << 32 | (__builtin_ia32_stmxcsr() & ~0x3fU); /* less the sticky flags */
}

void bv_set_float_mode(uint64_t mode) {
#ifdef _WIN32
    const uint16_t x87 = (uint16_t)(mode >> 32);
    __asm__ volatile("fldcw %0" : : "m"(x87));
#endif
    __builtin_ia32_ldmxcsr((unsigned)mode);
}

#elif defined(__aarch64__)

uint64_t bv_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

void bv_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }

static unsigned probe_features(void) {
    const bv_arm_features arm = bv_os_arm_features();
    return NEON | (arm.dot_product ? DOT_PRODUCT : 0) | (arm.i8mm ? I8MM : 0);
}

#else

static unsigned probe_features(void) { return 0; }
uint64_t bv_float_mode(void) { return 0; }
void bv_set_float_mode(uint64_t mode) {}

#endif

static unsigned probed_features;

static void probe_once(void) { probed_features = probe_features(); }

/* CPUID traps under a hypervisor, so it runs once. */
static unsigned cpu_features(void) {
    static bv_once once;
    bv_os_run_once(&once, probe_once);
    return probed_features;
}

static bv_tier_set tiers_with(unsigned features) {
    bv_tier_set tiers = 0;
    for (int tier = 0; tier < BV_TIER_COUNT; tier++)
        if ((tier_table[tier].features & ~features) == 0)
            tiers |= 1U << tier;
    return tiers;
}

bv_tier_set bv_cpu_tiers(void) { return tiers_with(cpu_features()) & BV_BUILT_TIERS; }

bv_tier_set bv_tiers_within(bv_tier_set tiers) {
    unsigned features = 0;
    for (int tier = 0; tier < BV_TIER_COUNT; tier++)
        if (tiers >> tier & 1)
            features |= tier_table[tier].features;
    return tiers_with(features);
}

bv_tier bv_tier_named(const char *name, size_t length) {
    for (int tier = 0; tier < BV_TIER_COUNT; tier++) {
        const char *known = tier_table[tier].name;
        if (strlen(known) == length && strncasecmp(known, name, length) == 0)
            return (bv_tier)tier;
    }
    return BV_TIER_COUNT;
}

const char *bevel_isa_name(int32_t index) {
    return index >= 0 && index < BV_TIER_COUNT ? tier_table[index].name : NULL;
}

const char *bevel_cpu_feature(int32_t index) {
    const unsigned features = cpu_features();
    for (int bit = 0; bit < BV_COUNT(feature_names) && index >= 0; bit++)
        if (features >> bit & 1 && index-- == 0)
            return feature_names[bit];
    return NULL;
}
