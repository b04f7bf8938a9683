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
    float scale, bias;
    bv_read_row_scale(f, row, &scale, &bias);
    return fmaf(weight * scale, (float)bv_row_code(f, row, column), sum + weight * bias);
}

enum { COLUMNS_AT_ONCE = 256 };

static bool pool_columns(const bv_row_format *f, const bv_row_bags *bags, bool sums, int64_t bag,
                         int64_t first, int64_t count, float *pooled) {
    const int64_t begin = bags->bounds[bag], end = bags->bounds[bag + 1];
    for (int64_t c = 0; c < count; c++)
        pooled[c] = begin < end ? bags->zero : 0;
    for (int64_t i = begin; i < end; i++) {
        const uint64_t entry = bv_load_entry(bags->rows.entries + i);
        if (entry >= bags->rows.limit)
            return false;
        for (int64_t c = 0; c < count; c++) {
            const float x =
                add_value(f, bv_row_address(bags->rows, entry), first + c,
                          bags->weights ? bags->weights[i] : 1, sums ? pooled[c] : bags->zero);
            if (sums || i == begin || x > pooled[c] || x != x)
                pooled[c] = x;
        }
    }
    return true;
}

static bool pool(const bv_row_format *f, const bv_row_bags *bags, bool sums) {
    float pooled[COLUMNS_AT_ONCE];
    for (int64_t bag = 0; bag < bags->count; bag++)
        for (int64_t first = 0; first < f->dim; first += COLUMNS_AT_ONCE) {
            const int64_t count = bv_min(f->dim - first, COLUMNS_AT_ONCE),
                          at = bag * bags->stride + first;
            if (!pool_columns(f, bags, sums, bag, first, count,
                              bags->halves ? pooled : bags->out + at))
                return false;
            for (int64_t c = 0; c < count && bags->halves; c++)
                bags->halves[at + c] =
                    f->type == BV_F16 ? bv_to_f16(pooled[c]) : bv_to_bf16(pooled[c]);
        }
    return true;
}

static bool sum(const bv_row_format *format, const bv_row_bags *bags) {
    return pool(format, bags, true);
}
static bool max(const bv_row_format *format, const bv_row_bags *bags) {
    return pool(format, bags, false);
}

const bv_row_kernels BV_TIERED(bv_row_kernels) = {sum, max};
