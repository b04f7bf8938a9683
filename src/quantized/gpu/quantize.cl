/* Quantizes if QUANTIZES, and otherwise dequantizes. A thread takes four neighbours at a time. */
#include "gpu/dialect/quads.h"

#include "gpu/faults.h"
#include "quantized/gpu/quantize.h"

/* A bad zero point only has to do no harm. */
BV_INLINE bv_qparams qparams_of(bv_gpu_conversion c, GLOBAL const float *scales,
                                GLOBAL const void *zero_points, int64_t channel) {
    bv_qparams qparams = c.qparams;
    qparams.scale = scales[channel];
    if (c.zero_point_type)
        qparams.zero_point =
            (uint8_t)((uint8_t)load_index(zero_points, c.zero_point_type == BV_I64, channel) +
                      c.zero_point_shift);
    return qparams;
}

/* Of element `i`, which is `within` a run of that channel. */
BV_INLINE int64_t channel_of(bv_gpu_conversion c, int64_t i, int64_t *within) {
    const int64_t run = quotient_of(i, c.inner);
    *within = i - run * c.inner.divisor;
    return run - quotient_of(run, c.channels) * c.channels.divisor;
}

/* Of element `i` and the three after it. */
BV_INLINE void find_qparams(bv_gpu_conversion c, GLOBAL const float *scales,
                            GLOBAL const void *zero_points, int64_t i, bv_qparams *qparams) {
    int64_t within, channel = channel_of(c, i, &within);
    qparams[0] = qparams_of(c, scales, zero_points, channel);
    BV_UNROLL
    for (int k = 1; k < 4; k++) {
        qparams[k] = qparams[k - 1];
        if (++within == c.inner.divisor) {
            within = 0;
            channel = channel + 1 < c.channels.divisor ? channel + 1 : 0;
            qparams[k] = qparams_of(c, scales, zero_points, channel);
        }
    }
}

BV_INLINE void convert_quad(bv_gpu_conversion c, GLOBAL const void *from, GLOBAL void *to,
                            int64_t q, const bv_qparams *qparams) {
    float x[4];
    uint32_t codes = 0;
    if (QUANTIZES) {
        load_float_quad(from, c.float_type, 4 * q, x);
        BV_UNROLL
        for (int k = 0; k < 4; k++)
            codes |= (uint32_t)bv_quantized(x[k], qparams[k], c.divide) << 8 * k;
        ((GLOBAL uint32_t *)to)[q] = codes;
    } else {
        codes = ((GLOBAL const uint32_t *)from)[q];
        BV_UNROLL
        for (int k = 0; k < 4; k++)
            x[k] = bv_dequantized((uint8_t)(codes >> 8 * k), qparams[k]);
        store_float_quad(to, c.float_type, 4 * q, x);
    }
}

BV_INLINE void check_qparams(bv_gpu_conversion c, GLOBAL const float *scales,
                             GLOBAL const void *zero_points, GLOBAL bv_faults *faults,
                             int scale_fault, int zero_point_fault) {
    const int lowest = -c.zero_point_shift, highest = lowest + 255;
    for (int64_t i = thread_index(); i < c.channels.divisor; i += thread_count()) {
        const int64_t zero_point =
            c.zero_point_type ? load_index(zero_points, c.zero_point_type == BV_I64, i) : 0;
        if (!bv_is_usable_scale(scales[i]))
            report_fault(faults, scale_fault, i, 0, 0);
        else if (zero_point < lowest || zero_point > highest)
            report_fault(faults, zero_point_fault, i, zero_point, lowest);
    }
}

BV_INLINE void quantized_convert(bv_gpu_conversion c, GLOBAL const void *RESTRICT from,
                                 GLOBAL void *RESTRICT to, GLOBAL const float *RESTRICT scales,
                                 GLOBAL const void *RESTRICT zero_points, GLOBAL bv_faults *faults,
                                 int scale_fault, int zero_point_fault) {
    bv_qparams qparams[4] = {c.qparams, c.qparams, c.qparams, c.qparams};
    if (c.has_scales) {
        check_qparams(c, scales, zero_points, faults, scale_fault, zero_point_fault);
        for (int64_t q = thread_index(); q < c.quads; q += thread_count()) {
            find_qparams(c, scales, zero_points, 4 * q, qparams);
            convert_quad(c, from, to, q, qparams);
        }
    } else { /* a loop of its own, from which the reciprocal is hoisted */
        for (int64_t q = thread_index(); q < c.quads; q += thread_count())
            convert_quad(c, from, to, q, qparams);
    }
    for (int64_t i = 4 * c.quads + thread_index(); i < c.count; i += thread_count()) {
        int64_t within;
        bv_qparams qparams = c.qparams;
        if (c.has_scales)
            qparams = qparams_of(c, scales, zero_points, channel_of(c, i, &within));
        if (QUANTIZES)
            ((GLOBAL uint8_t *)to)[i] =
                bv_quantized(load_float(from, c.float_type, i), qparams, c.divide);
        else
            store_float(to, c.float_type, i,
                        bv_dequantized(((GLOBAL const uint8_t *)from)[i], qparams));
    }
}
