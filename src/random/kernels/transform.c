/* Plain loops without branches, which the compiler vectorises for each tier. */
#include "random/kernels/transform.h"

#include "core/variates.h"

enum { NEXT = BV_PHILOX_BATCH };

static void uniform_double(const uint32_t *restrict words, int64_t count, const bv_variate_map *map,
                           double *restrict out) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    const bv_variate_map m = *map;
    for (int64_t i = 0; i < count; i++)
        out[i] = bv_uniform_double(words[i], words[i + NEXT], m.scale, m.shift, m.end);
}

static void wrap_halves(uint16_t *values, int64_t count, uint16_t end, uint16_t start) {
    const uint16_t compared = end & 0x7fff ? 0xffff : 0x7fff; /* the two zeros are equal */
    for (int64_t i = 0; i < count; i++)
        values[i] = (uint16_t)((values[i] ^ end) & compared) ? values[i] : start;
}

/* The radii get a loop of their own, since shorter chains overlap better. */
static void normal_double(const uint32_t *restrict words, int64_t count, const bv_variate_map *map,
                          double *restrict sines, double *restrict cosines) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    const bv_variate_map m = *map;
    _Alignas(BV_CACHE_LINE) double radii[BV_PHILOX_BATCH];
    for (int64_t i = 0; i < count; i++)
        radii[i] = bv_radius_double(bv_unit_double(words[i], words[i + NEXT]));
    for (int64_t i = 0; i < count; i++) {
        double sine, cosine;
        bv_rotate_double(radii[i], bv_unit_double(words[i + 2 * NEXT], words[i + 3 * NEXT]), &sine,
                         &cosine);
        sines[i] = fma(sine, m.scale, m.shift);
        cosines[i] = fma(cosine, m.scale, m.shift);
    }
}

static void narrow_integers(const uint32_t *restrict words, int64_t count, bv_integer_range range,
                            int64_t *restrict out) {
    BV_ASSERT(range.span < UINT32_MAX);
    const uint32_t divisor = (uint32_t)range.span + 1, reciprocal = UINT32_MAX / divisor;
    for (int64_t i = 0; i < count; i++)
        out[i] = range.lowest + bv_narrow_remainder(words[i], divisor, reciprocal);
}

static void wide_integers(const uint32_t *restrict words, int64_t count, bv_integer_range range,
                          int64_t *restrict out) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    const uint64_t divisor = range.span + 1, reciprocal = bv_wide_reciprocal(divisor);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t x = (uint64_t)words[i] << 32 | words[i + NEXT];
        const uint64_t estimate = (uint64_t)((__uint128_t)x * reciprocal >> 64);
        out[i] = (int64_t)((uint64_t)range.lowest + bv_wide_remainder(x, divisor, estimate));
    }
}

BV_INLINE void store_bits(void *out, int64_t i, int64_t size, uint64_t bits) {
    if (size == 1)
        ((uint8_t *)out)[i] = (uint8_t)bits;
    else if (size == 2)
        ((uint16_t *)out)[i] = (uint16_t)bits;
    else if (size == 4)
        ((uint32_t *)out)[i] = (uint32_t)bits;
    else
        ((uint64_t *)out)[i] = bits;
}

BV_INLINE void truncate_to(const int64_t *values, int64_t count, int64_t size, void *out) {
    for (int64_t i = 0; i < count; i++)
        store_bits(out, i, size, values[i]);
}

static void convert_integers(const int64_t *restrict values, int64_t count, bv_type type,
                             void *restrict out) {
    BV_ASSERT(!(type & BV_HALVES));
    if (type == BV_F32)
        for (int64_t i = 0; i < count; i++)
            ((float *)out)[i] = (float)values[i];
    else if (type == BV_F64)
        for (int64_t i = 0; i < count; i++)
            ((double *)out)[i] = (double)values[i];
    else if (bv_type_size(type) == 1)
        truncate_to(values, count, 1, out);
    else if (bv_type_size(type) == 2)
        truncate_to(values, count, 2, out);
    else if (bv_type_size(type) == 4)
        truncate_to(values, count, 4, out);
    else
        truncate_to(values, count, 8, out);
}

static void mark_below(const uint32_t *restrict words, int64_t count, uint32_t threshold,
                       int64_t size, uint64_t one, void *restrict out) {
    BV_ASSERT(size > 1 || one == 1);
    if (size == 1)
        for (int64_t i = 0; i < count; i++)
            ((uint8_t *)out)[i] = words[i] < threshold;
    else if (size == 2)
        for (int64_t i = 0; i < count; i++)
            ((uint16_t *)out)[i] = (uint16_t)one & -(words[i] < threshold);
    else if (size == 4)
        for (int64_t i = 0; i < count; i++)
            ((uint32_t *)out)[i] = (uint32_t)one & -(words[i] < threshold);
    else
        for (int64_t i = 0; i < count; i++)
            ((uint64_t *)out)[i] = words[i] < threshold ? one : 0;
}

static void try_double(uint32_t *words, int64_t count, double p) {
    BV_ASSERT(count <= BV_PHILOX_BATCH);
    for (int64_t i = 0; i < count; i++)
        words[i] = bv_unit_double(words[i], words[i + NEXT]) >= p;
}

static void try_each(uint32_t *restrict words, int64_t count, bv_type type,
                     const void *restrict p) {
    BV_ASSERT(type == BV_F32 || type == BV_F64);
    if (type == BV_F32)
        for (int64_t i = 0; i < count; i++)
            words[i] = bv_unit_float(words[i]) > ((const float *)p)[i];
    else
        for (int64_t i = 0; i < count; i++)
            words[i] = bv_unit_float(words[i]) > ((const double *)p)[i];
}

static bool are_probabilities(bv_type type, const void *p, int64_t count) {
    BV_ASSERT(type == BV_F32 || type == BV_F64);
    int all = 1;
    if (type == BV_F32)
        for (int64_t i = 0; i < count; i++)
            all &= (((const float *)p)[i] >= 0) & (((const float *)p)[i] <= 1);
    else
        for (int64_t i = 0; i < count; i++)
            all &= (((const double *)p)[i] >= 0) & (((const double *)p)[i] <= 1);
    return all;
}

/* A factor of 0 does what multiplying by the mask first would, NaN and the sign of zero included.
 */
static void scale_masked(bv_type type, const void *x, const uint8_t *restrict mask, int64_t count,
                         double scale, void *out) {
    BV_ASSERT(type == BV_F32 || type == BV_F64);
    const uint32_t float_bits = bv_float_bits((float)scale);
    if (type == BV_F32)
        for (int64_t i = 0; i < count; i++)
            ((float *)out)[i] = ((const float *)x)[i] * bv_bits_float(float_bits & -(mask[i] != 0));
    else
        for (int64_t i = 0; i < count; i++)
            ((double *)out)[i] = ((const double *)x)[i] *
                                 bv_bits_double(bv_double_bits(scale) & -(uint64_t)(mask[i] != 0));
}

const bv_transform_kernels BV_TIERED(bv_transform_kernels) = {
    uniform_double, wrap_halves, normal_double, narrow_integers,   wide_integers, convert_integers,
    mark_below,     try_double,  try_each,      are_probabilities, scale_masked};
