/* Plain loops, in forms that compilers vectorise, so this one source serves every tier. */
#include "core/element.h"
#include "jagged/kernels.h"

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

static void widen(const void *indices, int64_t count, int64_t factor, int64_t *restrict to) {
    const element *x = indices;
    for (int64_t i = 0; i < count; i++)
        to[i] = x[i];
    for (int64_t i = 0; i < count && factor != 1; i++)
        to[i] *= factor;
}

static void accumulate(const void *lengths, int64_t count, int64_t start, bool wide,
                       void *restrict ends) {
    const element *x = lengths;
    if (wide) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < count; i++)
            ((int64_t *)ends)[i] = start += x[i];
    } else {
#pragma GCC unroll 8
        for (int64_t i = 0; i < count; i++)
            ((int32_t *)ends)[i] = (int32_t)(start += x[i]);
    }
}

static void differences(const void *offsets, int64_t count, void *restrict lengths) {
    const element *x = offsets;
    for (int64_t i = 0; i < count; i++)
        ((element *)lengths)[i] = x[i + 1] - x[i];
}

/* A short segment is written as a whole stretch, whose excess the next ones overwrite. That spares
 * a branch on its length, which no processor can predict. */
static void number(const int64_t *bounds, int64_t count, int64_t first, void *out) {
    enum { STRETCH = 16 };
    for (int64_t i = 0; i < count; i++) {
        element *to = (element *)out + bounds[i];
        const int64_t length = bounds[i + 1] - bounds[i];
        if (first == 0 && length <= STRETCH && bounds[i] + STRETCH <= bounds[count])
            memcpy(to,
                   (const element[STRETCH]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
                   sizeof(element[STRETCH]));
        else
            for (element j = 0; j < (element)length; j++)
                to[j] = (element)first + j;
    }
}

const bv_index_kernels BV_TIERED(BV_TYPED(bv_index_kernels)) = {
    sum, ascends, within, widen, accumulate, differences, number};
