/* A register tile is up to three output channels, by vectors of pixels. Weights are broadcast. The
 * scalar tier compiles this with one lane. */
#include "dense/kernels/planar_conv.h"

#include "dense/kernels/activate.h"
#include "dense/kernels/matmul.h"

enum { MOST_OUTPUTS = 3, MOST_VECTORS = V_LANES > 1 ? 8 : 2 };
_Static_assert(MOST_VECTORS *V_LANES <= BV_PLANAR_OVERHANG, "a tile stays within the overhang");

/* At least eight chains, which hide the latency of their multiply-adds. */
BV_INLINE void convolve_outputs(int outputs, int vectors, const bv_float_conv *conv,
                                const bv_float_conv_operands *o, const bv_planar_block *block,
                                int64_t first) {
    const int64_t plane = block->plane_stride, tap_floats = conv->in_channels * BV_PANEL;
    const float zero = conv->skips_padding ? 0.F : -0.F; /* see `blank` in matmul.h */
    for (int64_t pixel = 0; pixel < block->pixels; pixel += (int64_t)vectors * V_LANES) {
        vf32 sums[MOST_OUTPUTS][MOST_VECTORS];
        V_EACH(n, outputs) {
            V_EACH(v, vectors) sums[n][v] = vf32_splat(o->bias ? o->bias[first + n] : 0);
        }
        const float *weights = o->weights + first;
        for (int64_t i = 0; i < conv->kernel[0]; i++)
            for (int64_t j = 0; j < conv->kernel[1]; j++, weights += tap_floats) {
                const float *x = block->x + pixel + i * conv->dilation[0] * block->line_stride +
                                 j * conv->dilation[1];
                for (int64_t k = 0, at = 0; k < tap_floats; k += BV_PANEL, at += plane)
                    V_EACH(v, vectors) {
                        const vf32 value = vf32_load(x + at + v * V_LANES);
                        V_EACH(n, outputs)
                        sums[n][v] = vf32_fma(value, vf32_splat(weights[k + n]), sums[n][v]);
                    }
            }
        V_EACH(n, outputs) {
            float *to = block->sums + (first + n) * block->sums_stride + pixel;
            V_EACH(v, vectors) vf32_store(to + v * V_LANES, sums[n][v] + zero);
        }
    }
}

static void convolve(const bv_float_conv *conv, const bv_float_conv_operands *o,
                     const bv_planar_block *block) {
    BV_ASSERT(conv->groups == 1 && conv->out_channels <= BV_PANEL);
    for (int64_t first = 0, count; first < conv->out_channels; first += count) {
        const int64_t left = conv->out_channels - first;
        count = left == 4 ? 2 : bv_min(left, MOST_OUTPUTS);
        if (count == 1)
            convolve_outputs(1, MOST_VECTORS, conv, o, block, first);
        else if (count == 2)
            convolve_outputs(2, MOST_VECTORS / 2, conv, o, block, first);
        else
            convolve_outputs(3, MOST_VECTORS / 2, conv, o, block, first);
    }
}

const bv_planar_conv_kernel BV_TIERED(bv_planar_conv_kernel) = {convolve,
                                                                BV_TIERED(bv_activate_floats)};
