/* Mostly plain loops, in forms that compilers vectorise, so this one source serves every tier. */
#include "core/kernels/indices.h"
#include "core/element.h"

#ifdef BV_HAS_VECTORS
#include "simd/simd.h"
enum { PIECE = V_BYTES };
#else
enum { PIECE = 16 };
#endif

static bv_length_sum sum(const void *lengths, int64_t count) {
    const element *x = lengths;
    uint64_t total = 0;
    element bits = 0;
    for (int64_t i = 0; i < count; i++) {
        total += (element_bits)x[i];
        bits |= x[i];
    }
    return (bv_length_sum){total, bits};
}

static bool ascends(const void *offsets, int64_t count) {
    const element *x = offsets;
    element falls = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i++)
        falls |= -(element)(x[i + 1] < x[i]);
    return !falls;
}

static bool within(const void *indices, int64_t count, int64_t low, int64_t high) {
    const element *x = indices;
    const element least = (element)low, most = (element)bv_min(high, (element_bits)-1 / 2);
    element outside = 0;
    for (int64_t i = 0; i < count; i++)
        outside |= -(element)((x[i] < least) | (x[i] > most));
    return !outside;
}

static void scale(int64_t *x, int64_t count, int64_t factor) {
    for (int64_t i = 0; i < count && factor != 1; i++)
        x[i] = (int64_t)((uint64_t)x[i] * (uint64_t)factor);
}

static void widen(const void *indices, int64_t count, int64_t factor, int64_t *restrict to) {
    const element *x = indices;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i++)
        to[i] = x[i];
    scale(to, count, factor);
}

/* Checks its own copy, which another thread cannot change. */
static void read_bounds(const void *offsets, int64_t count, int64_t low, int64_t high,
                        int64_t factor, int64_t *restrict to) {
    BV_ASSERT(count >= 1 && 0 <= low && low <= high);
    widen(offsets, count, 1, to);
    __asm__("" : : "r"(to) : "memory"); /* or the compiler could load from `offsets` again */
    uint64_t signs = 0;
#pragma GCC unroll 4
    for (int64_t i = 1; i < count; i++)
        signs |= (uint64_t)to[i] | ((uint64_t)to[i] - (uint64_t)to[i - 1]);
    if (signs >> 63 || to[0] < low || to[count - 1] > high)
        for (int64_t i = 0; i < count; i++)
            to[i] = low = bv_clamp(to[i], low, high);
    scale(to, count, factor);
}

static void accumulate(const void *lengths, int64_t count, int64_t start, bool wide,
                       void *restrict ends) {
    const element *x = lengths;
    uint64_t end = start;
    int64_t i = 0;
#if defined(BV_HAS_VECTORS) && defined(BV_ELEMENT_IS_i32)
    vu32 before = (vu32){0} + (uint32_t)start;
    for (; !wide && i + V_LANES <= count; i += V_LANES) {
        const vu32 sums = vu32_running_sums(vu32_load(x + i));
        vu32_store((int32_t *)ends + i, before + sums);
        before += sums[V_LANES - 1];
    }
    end = i > 0 ? before[0] : end;
#endif
    if (wide) {
#pragma GCC unroll 8
        for (; i < count; i++)
            ((uint64_t *)ends)[i] = end += x[i];
    } else {
        for (; i < count; i++)
            ((uint32_t *)ends)[i] = (uint32_t)(end += x[i]);
    }
}

static void differences(const void *offsets, int64_t count, void *restrict lengths) {
    const element_bits *x = offsets;
    for (int64_t i = 0; i < count; i++)
        ((element_bits *)lengths)[i] = x[i + 1] - x[i];
}

static void find_segments(const void *offsets, const int64_t *items, int64_t count,
                          int64_t *restrict starts, bool wide, void *restrict lengths) {
    const element *x = offsets;
    for (int64_t i = 0; i < count; i++) {
        const element *bounds = x + items[i];
        starts[i] = bounds[0];
        if (wide)
            ((int64_t *)lengths)[i] = bounds[1] - bounds[0];
        else
            ((int32_t *)lengths)[i] = (int32_t)(bounds[1] - bounds[0]);
    }
}

static void look_up(const void *list, const int64_t *items, int64_t count, void *restrict to) {
    for (int64_t i = 0; i < count; i++)
        ((element *)to)[i] = ((const element *)list)[items[i]];
}

/* In numbers, since a bad index must not make a pointer overflow. The loads are volatile, which no
 * compiler vectorises by itself. */
static bool locate(const void *indices, int64_t count, const char *first, int64_t stride,
                   int64_t limit, const char **restrict to) {
    const volatile element *x = indices;
    uint64_t signs = 0;
    int64_t i = 0;
#ifdef BV_HAS_VECTORS
    enum { LANES = V_BYTES / sizeof(uint64_t) };
    typedef element given
        __attribute__((vector_size(sizeof(element[LANES])), aligned(1), may_alias));
    typedef uint64_t words __attribute__((vector_size(sizeof(vu8))));
    words all_signs = {0};
    for (; i + LANES <= count; i += LANES) {
        const given loaded = *(const volatile given *)(x + i);
        words index;
        BV_UNROLL
        for (int lane = 0; lane < LANES; lane++)
            index[lane] = (uint64_t)(int64_t)loaded[lane];
        all_signs |= index | ((uint64_t)limit - 1 - index);
        vu8_store(to + i, (vu8)((uintptr_t)first + index * (uint64_t)stride));
    }
    signs = (uint64_t)(vf64_signs((vf64)all_signs) != 0) << 63;
#endif
    for (; i < count; i++) {
        const uint64_t index = (uint64_t)(int64_t)x[i];
        signs |= index | ((uint64_t)limit - 1 - index);
        const uintptr_t address = (uintptr_t)first + index * (uint64_t)stride;
        to[i] = (const char *)address; // NOLINT(performance-no-int-to-ptr)
    }
    return signs >> 63 == 0;
}

/* Segments are written in stretches of a fixed size, whose excess the next ones overwrite. That
 * avoids most of the unpredictable branches on their lengths. */
BV_INLINE int64_t number_in_stretches(const int64_t *bounds, int64_t count, int pieces,
                                      element *out) {
    enum { LANES = PIECE / sizeof(element) };
    typedef element piece __attribute__((vector_size(sizeof(char[PIECE])), aligned(1), may_alias));
    piece lanes;
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane;
    const int64_t last_end = bounds[count] - pieces * LANES;
    int64_t i = 0;
    for (; i < count && bounds[i + 1] <= last_end; i++) {
        element *to = out + bounds[i], *const end = out + bounds[i + 1];
        piece numbers = lanes;
        do {
            BV_UNROLL
            for (int p = 0; p < pieces; p++, to += LANES, numbers += LANES)
                *(piece *)to = numbers;
        } while (to < end);
    }
    return i;
}

static void number(const int64_t *bounds, int64_t count, int64_t first, void *out) {
    BV_ASSERT(first == 0 || count == 1);
    const int64_t bytes = (bounds[count] - bounds[0]) * (int64_t)sizeof(element);
    int64_t i = 2 * bytes <= PIECE * count ? number_in_stretches(bounds, count, 1, out)
                : bytes <= PIECE * count   ? number_in_stretches(bounds, count, 2, out)
                                           : number_in_stretches(bounds, count, 128 / PIECE, out);
    for (; i < count; i++) {
        element *to = (element *)out + bounds[i];
        for (element j = 0, length = (element)(bounds[i + 1] - bounds[i]); j < length; j++)
            to[j] = (element)first + j;
    }
}

const bv_index_kernels BV_TIERED(BV_TYPED(bv_index_kernels)) = {
    sum,         ascends,       within,  widen,  read_bounds, accumulate,
    differences, find_segments, look_up, locate, number};
