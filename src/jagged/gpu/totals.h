/* The arithmetic of segment reductions on a GPU. TOTAL_BYTES is 4 for float32 and the 16-bit
 * floats, 8 for float64, and 16 for integers, whose sums are then exact. A value waits in
 * local memory as a `staged`, which is the widest type that such totals are made of. */
#ifndef BEVEL_JAGGED_GPU_TOTALS_H
#define BEVEL_JAGGED_GPU_TOTALS_H

#include "gpu/dialect/elements.h"

#include "jagged/gpu/reduce_params.h"

#if TOTAL_BYTES == 16

typedef int64_t staged;
typedef struct total {
    uint64_t low, high;
} total;

BV_INLINE staged staged_of(int type, int size, uint64_t bits) {
    return size == 4 ? (int64_t)(int32_t)bits : (int64_t)bits;
}

BV_INLINE total total_of(staged x) {
    const total t = {(uint64_t)x, (uint64_t)(x >> 63)};
    return t;
}

BV_INLINE total add_totals(total a, total b) {
    const total t = {a.low + b.low, a.high + b.high + (a.low + b.low < a.low)};
    return t;
}

BV_INLINE bool beats(total a, total b, bool least) {
    return least ? (int64_t)a.low < (int64_t)b.low : (int64_t)a.low > (int64_t)b.low;
}

/* False if it does not fit. */
BV_INLINE bool store_total(bv_segment_reduce_params job, GLOBAL void *out, int64_t at, total t,
                           int64_t rows) {
    const int64_t x = rows > 0 ? (int64_t)t.low : 0;
    const bool fits = !job.sums || t.high == (uint64_t)(x >> 63);
#ifdef HAS_FLOAT64
    if (job.divides) {
        const double sum = fits ? (double)x : (double)(int64_t)t.high * 0x1p64 + (double)t.low;
        ((GLOBAL double *)out)[at] = sum / (double)bv_max(rows, 1);
        return true;
    }
#endif
    store_index(out, job.type == BV_I64, at, x);
    return fits && (job.type == BV_I64 || x == (int32_t)x);
}

#else

#if TOTAL_BYTES == 8
typedef double staged;

BV_INLINE staged staged_of(int type, int size, uint64_t bits) { return from_bits64(bits); }
#else
typedef float staged;

BV_INLINE staged staged_of(int type, int size, uint64_t bits) {
    return size == 4        ? bv_bits_float((uint32_t)bits)
           : type == BV_F16 ? from_f16((uint16_t)bits)
                            : bv_from_bf16((uint16_t)bits);
}
#endif

typedef staged total;

BV_INLINE total total_of(staged x) { return x; }
BV_INLINE total add_totals(total a, total b) { return a + b; }
BV_INLINE bool beats(total a, total b, bool least) { return (least ? a < b : a > b) || a != a; }

BV_INLINE bool store_total(bv_segment_reduce_params job, GLOBAL void *out, int64_t at, total t,
                           int64_t rows) {
    if (job.divides)
        t /= (total)bv_max(rows, 1);
    if (TOTAL_BYTES == 8 || job.type == BV_F32)
        ((GLOBAL total *)out)[at] = rows > 0 ? t : 0;
    else
        store_float(out, job.type == BV_F16 ? BV_F16 : BV_BF16, at, rows > 0 ? (float)t : 0);
    return true;
}

#endif

/* The sizes of the values that such totals are made of. */
enum {
    LARGE_VALUE = TOTAL_BYTES == 4 ? 4 : 8,
    SMALL_VALUE = TOTAL_BYTES == 16  ? 4
                  : TOTAL_BYTES == 8 ? 8
                                     : 2
};

BV_INLINE int value_size(bv_segment_reduce_params job) {
    return (int)bv_type_size((bv_type)job.type);
}

BV_INLINE total neutral_total(bv_segment_reduce_params job) {
    return total_of(staged_of(job.type, value_size(job), (uint64_t)job.neutral));
}

BV_INLINE total combine(bv_segment_reduce_params job, bool sums, total a, total b) {
    if (sums)
        return add_totals(a, b);
    if (beats(b, a, job.takes_least))
        return b;
    return a;
}

BV_INLINE void store_result(bv_segment_reduce_params job, GLOBAL void *out, int64_t segment,
                            int column, total t, int64_t rows, GLOBAL bv_faults *faults) {
    if (!store_total(job, out, segment * job.width + column, t, rows))
        report_fault(faults, job.overflows, segment, 8 * value_size(job), 0);
}

#endif
