/* Dense elements of every type, without the library's conversions. */
#include <float.h>

#include "operand.h"

static inline uint64_t load(int bits, const char *elements, int64_t i) {
    uint64_t word = 0;
    bits == 8    ? memcpy(&word, elements + i, 1)
    : bits == 16 ? memcpy(&word, elements + 2 * i, 2)
    : bits == 32 ? memcpy(&word, elements + 4 * i, 4)
                 : memcpy(&word, elements + 8 * i, 8);
    return word;
}

static inline void store(int bits, char *elements, int64_t i, uint64_t word) {
    bits == 8    ? memcpy(elements + i, &word, 1)
    : bits == 16 ? memcpy(elements + 2 * i, &word, 2)
    : bits == 32 ? memcpy(elements + 4 * i, &word, 4)
                 : memcpy(elements + 8 * i, &word, 8);
}

static uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline uint64_t bits_of(bevel_dtype type, double value) {
    if (!is_float(type))
        return (uint64_t)(int64_t)value;
    if (type.bits == 64)
        return load(64, (char *)&value, 0);
    const float single = (float)value;
    const uint32_t bits = (uint32_t)load(32, (const char *)&single, 0);
    if (type.bits == 32)
        return bits;
    if (isnan(single))
        return 0x7fff;
    if (type.code == BEVEL_CODE_BFLOAT)
        return shift_to_nearest_even(bits, 16);
    const int64_t magnitude = fabsf(single) < 0x1p-14F
                                  ? lrintf(fabsf(single) * 0x1p24F)
                                  : shift_to_nearest_even(bits & INT32_MAX, 13) - (112 << 10);
    return bits >> 31 << 15 | smaller(magnitude, 0x7c00);
}

void set_value(bevel_dtype type, char *elements, int64_t i, double value) {
    store(type.bits, elements, i, bits_of(type, value));
}

double value_at(bevel_dtype type, const char *elements, int64_t i) {
    uint64_t word = load(type.bits, elements, i);
    if (type.code == BEVEL_CODE_INT)
        return (double)((int64_t)(word << (64 - type.bits)) >> (64 - type.bits));
    if (!is_float(type))
        return (double)word;
    double value;
    float single;
    if (type.bits == 64)
        return *(double *)memcpy(&value, &word, sizeof value);
    if (type.code == BEVEL_CODE_FLOAT && type.bits == 16) { /* rebiased by the product below */
        const uint64_t special = (word & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
        word = word >> 15 << 31 | (word & 0x7fff) << 13 | special;
        return *(float *)memcpy(&single, &word, sizeof single) * 0x1p112;
    }
    word <<= 32 - type.bits;
    return *(float *)memcpy(&single, &word, sizeof single);
}

static uint64_t extreme_bits(bevel_dtype type, uint64_t word, uint64_t usual) {
    static const double reals[] = {NAN,  INFINITY, -INFINITY, FLT_MAX, -FLT_MAX, 1e-40,
                                   3e9F, -3e9F,    0,         -0.0,    -1,       65504};
    const uint64_t sign = UINT64_C(1) << (type.bits - 1);
    const uint64_t integers[] = {usual + 1, usual - 1, 0, -1, -2, 1000, sign, sign - 1, sign / 2};
    if (!is_float(type))
        return type.code == BEVEL_CODE_BOOL ? word % 2 : integers[word % COUNT(integers)];
    const uint64_t which = word % (COUNT(reals) + 2), signalling = bits_of(type, INFINITY) + 1;
    return which < COUNT(reals) ? bits_of(type, reals[which]) : which % 2 ? signalling : UINT64_MAX;
}

/* From 0 to 2^32. A bell is the sum of four terms, stretched so that one in 10^4 is clipped. */
static inline uint64_t fraction(uint64_t word, bool bell) {
    if (!bell)
        return word >> 32;
    const uint64_t pairs = (word & 0xffff0000ffff) + (word >> 16 & 0xffff0000ffff);
    const int64_t sum = (int64_t)((pairs >> 32) + (pairs & UINT32_MAX)) - 2 * 0xffff;
    return larger(smaller((INT64_C(1) << 31) + sum * 17500, UINT32_MAX), 0);
}

static void fill_range(bevel_dtype type, char *elements, int64_t count, contents c, uint64_t dice) {
    if (type.code == BEVEL_CODE_BOOL)
        c = (contents){0, 1};
    const double step = c.step > 0 ? c.step : is_float(type) ? (c.high - c.low) * 0x1p-30 : 1;
    const uint64_t levels = c.high > c.low ? (uint64_t)((c.high - c.low) / step + 1.001) : 1;
    const int64_t first = is_float(type) ? 0 : (int64_t)c.low, whole_step = (int64_t)step;
    for (int64_t i = 0; i < count; i++) {
        const int64_t level = (int64_t)(fraction(next_word(&dice), c.bell) * levels >> 32);
        store(type.bits, elements, i,
              is_float(type) ? bits_of(type, c.low + (double)level * step)
                             : (uint64_t)(first + level * whole_step));
    }
}

void fill(bevel_dtype type, char *elements, int64_t count, contents c, int64_t listed,
          uint64_t dice) {
    const int64_t size = type.bits / 8, bytes = count * size;
    if (type.code != BEVEL_CODE_BOOL && c.any_bits)
        for (int64_t at = 0; at < bytes; at += 8) {
            const uint64_t word = next_word(&dice);
            at + 8 <= bytes ? memcpy(elements + at, &word, 8)
                            : memcpy(elements + at, &word, bytes - at);
        }
    else if (type.code == BEVEL_CODE_BOOL || (!c.list && !c.data))
        fill_range(type, elements, count, c, dice);
    else if (c.list)
        for (int64_t i = 0; i < count; i++)
            store(type.bits, elements, i, i < listed ? c.list[i] : 0);
    else
        memcpy(memset(elements, 0, bytes), c.data, smaller(count, listed) * size);

    for (int64_t i = c.extremes ? roll(&dice, 0, c.extremes - 1) : count; i < count;
         i += c.extremes)
        store(type.bits, elements, i,
              extreme_bits(type, next_word(&dice), load(type.bits, elements, i)));
    if (c.outlier != 0 && c.outlier_at < count)
        set_value(type, elements, c.outlier_at, c.outlier);
}
