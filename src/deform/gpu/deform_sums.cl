/* Sums of samples that need no matrix product. A thread has one quad of the result. */
#include "gpu/dialect/quads.h"

#include "deform/gpu/samples.h"

/* Over the taps: attention and DCN, or a depthwise layer with `weights` [copies][taps][channels].
 */
BV_INLINE void deform_sum_taps(GLOBAL const float4 *RESTRICT image,
                               GLOBAL const uint4 *RESTRICT samples,
                               GLOBAL const bv_gpu_tap *RESTRICT taps, bv_sample_layout s,
                               GLOBAL const float4 *RESTRICT weights, int copies,
                               GLOBAL float4 *RESTRICT out) {
    const int row_quads = copies * s.pixel_quads;
    for (int64_t i = thread_index(); i < (int64_t)s.rows * row_quads; i += thread_count()) {
        const int row = (int)(i / row_quads), within = (int)(i % row_quads);
        const int copy = within / s.pixel_quads, quad = within % s.pixel_quads;
        GLOBAL const uint4 *own = samples + sample_index(s, row, quad / s.group_quads * s.taps);
        float4 sum = splat(0);
        BV_UNROLL_BY(2)
        for (int t = 0; t < s.taps; t++) {
            float4 weight = splat(1);
            if (weights)
                weight = weights[(int64_t)(copy * s.taps + t) * s.pixel_quads + quad];
            sum = multiply_add(
                weight,
                blend(image + quad, s.pixel_quads, taps[t].width, own[sample_index(s, 0, t)]), sum);
        }
        out[i] = sum;
    }
}

/* Over each `slice` of the rows of a table, into [slices][row_quads]. With `samples`, each row is
 * multiplied by its own, which gives a depthwise layer's [slices][copies][taps][channels]. */
BV_INLINE void deform_sum_rows(GLOBAL const float4 *RESTRICT table, int type, int rows,
                               int64_t row_quads, int slice, GLOBAL const float4 *RESTRICT image,
                               GLOBAL const uint4 *RESTRICT samples, bv_sample_layout s, int width,
                               GLOBAL float4 *RESTRICT out) {
    const int64_t out_quads = row_quads * (samples ? s.taps : 1);
    const int64_t count = (rows + slice - 1) / slice * out_quads;
    for (int64_t i = thread_index(); i < count; i += thread_count()) {
        const int begin = (int)(i / out_quads) * slice, end = (int)bv_min(begin + slice, rows);
        const int64_t within = i % out_quads;
        float4 sum = splat(0);
        if (samples) {
            const int line = (int)(within / s.pixel_quads), quad = (int)(within % s.pixel_quads);
            const int slot = quad / s.group_quads * s.taps + line % s.taps;
            GLOBAL const float4 *column = table + line / s.taps * s.pixel_quads + quad;
            BV_UNROLL_BY(1)
            for (int row = begin; row < end; row++)
                sum = multiply_add(
                    column[row * row_quads],
                    blend(image + quad, s.pixel_quads, width, samples[sample_index(s, row, slot)]),
                    sum);
        } else if (type & BV_HALVES) {
            BV_UNROLL_BY(8)
            for (int row = begin; row < end; row++) {
                float x[4];
                load_float_quad(table, type & BV_HALVES, 4 * (row * row_quads + within), x);
                sum = multiply_add(splat(1), make_float4(x[0], x[1], x[2], x[3]), sum);
            }
        } else {
            BV_UNROLL_BY(8)
            for (int row = begin; row < end; row++)
                sum = multiply_add(splat(1), table[row * row_quads + within], sum);
        }
        out[i] = sum;
    }
}
