/* These also serve tables of float64, and those with gaps between their columns. */
#include <math.h>

#include "embedding/kernels/rows.h"

static float float_at(bv_type type, const char *from) {
    union {
        uint16_t half;
        float single;
        double wide;
    } x;
    if (type == BV_F64) {
        memcpy(&x.wide, from, sizeof x.wide);
        return (float)x.wide;
    }
    if (type == BV_F32) {
        memcpy(&x.single, from, sizeof x.single);
        return x.single;
    }
    memcpy(&x.half, from, sizeof x.half);
    return type == BV_F16 ? bv_from_f16(x.half) : bv_from_bf16(x.half);
}

static float add_value(const bv_row_format *f, const char *row, int64_t column, float weight,
                       float sum) {
    if (f->type != BV_U8)
        return fmaf(weight, float_at(f->type, row + column * f->step), sum);
    const bv_type type = f->half_scale ? BV_F16 : BV_F32;
    const float scale = float_at(type, row + f->scale_at);
    const float bias = float_at(type, row + f->scale_at + bv_type_size(type));
    const int64_t bit = column * f->bits;
    const int code = (uint8_t)row[f->codes_at + bit / 8] >> bit % 8 & ((1 << f->bits) - 1);
    return fmaf(weight * scale, (float)code, sum + weight * bias);
}

static bool pool(const bv_row_format *f, const bv_row_bags *bags, bool sums) {
    for (int64_t bag = 0; bag < bags->count; bag++) {
        const int64_t begin = bags->bounds[bag], end = bags->bounds[bag + 1];
        float *out = bags->out + bag * bags->stride;
        for (int64_t column = 0; column < f->dim; column++)
            out[column] = begin < end ? bags->zero : 0;
        for (int64_t i = begin; i < end; i++) {
            const uint64_t entry = bv_load_entry(bags->rows.entries + i);
            if (entry >= bags->rows.limit)
                return false;
            for (int64_t column = 0; column < f->dim; column++) {
                const float x = add_value(f, bv_row_address(bags->rows, entry), column,
                                          bags->weights ? bags->weights[i] : 1,
                                          sums ? out[column] : bags->zero);
                if (sums || i == begin || x > out[column] || x != x)
                    out[column] = x;
            }
        }
    }
    return true;
}

static bool sum(const bv_row_format *format, const bv_row_bags *bags) {
    return pool(format, bags, true);
}
static bool max(const bv_row_format *format, const bv_row_bags *bags) {
    return pool(format, bags, false);
}

static bv_row_extent extent(const float *values, int64_t count) {
    bv_row_extent e = {INFINITY, -INFINITY};
    for (int64_t i = 0; i < count; i++) {
        e.least = values[i] < e.least || values[i] != values[i] ? values[i] : e.least;
        e.most = values[i] > e.most ? values[i] : e.most;
    }
    return e;
}

static void encode(const float *values, int64_t count, float bias, float inverse, int bits,
                   uint8_t *codes) {
    memset(codes, 0, bv_ceil_div(count * bits, 8));
    for (int64_t i = 0; i < count; i++) {
        const float x = fminf(fmaxf((values[i] - bias) * inverse, 0), (float)((1 << bits) - 1));
        codes[i * bits / 8] |= (uint8_t)((int)nearbyintf(x) << i * bits % 8);
    }
}

const bv_row_kernels BV_TIERED(bv_row_kernels) = {sum, max, extent, encode};
