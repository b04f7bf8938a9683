/* Packed int8 weights, in the layout of the fastest microkernel that is exact for them.
 *
 *   Tiers                     Instruction                    Register tile
 *   avx2, avx512              vpmaddubsw, paired weights     3 x 32 or 2 x 32; 6 x 64
 *   the same, bounded codes   vpmaddubsw, 16-bit sums        3 x 16; 3 x 64
 *   the same, small codes     vpmaddubsw, 16-bit sums        2 x 32; 4 x 64
 *   the same, unpaired        vpmaddwd on widened values     6 x 16; 6 x 32
 *   avx_vnni, avx512_vnni     vpdpbusd                       6 x 16; 6 x 64
 *   neon                      smull and sadalp               4 x 16
 *   neon_dot, neon_i8mm       sdot; smmla                    6 x 16 */
#ifndef BEVEL_GEMM_INT8_WEIGHTS_H
#define BEVEL_GEMM_INT8_WEIGHTS_H

#include "gemm/pack.h"
#include "gemm/pairing.h"
#include "gemm/small_codes.h"

typedef struct bv_int8_layout {
    const bv_int8_gemm *gemm;
    bool is_bounded;
    const bv_small_codes_kernels *small_codes; /* if `gemm` is theirs */
    bv_pairing form;
    int64_t paired_steps; /* the most of any strip, or 0 if they are not paired */
    int64_t groups, columns, depth, strip_bytes; /* each group has strips of its own */
} bv_int8_layout;

static inline int64_t bv_int8_strips(const bv_int8_layout *layout) {
    return layout->groups * bv_ceil_div(layout->columns, layout->gemm->kernel.tile_columns);
}

/* The layout that suits any weights. */
bv_int8_layout bv_int8_plain_layout(const bevel_context *context, int64_t groups, int64_t columns,
                                    int64_t depth);

typedef enum bv_int8_use {
    BV_FOR_FEW_ROWS,  /* or for any number: every byte of the weights counts */
    BV_FOR_MANY_ROWS, /* every multiplication counts */
    BV_FOR_STREAMING, /* likewise, and other layers push the weights out of cache between calls */
    BV_FOR_KEEPING,   /* the time to pack them counts */
    BV_FOR_BOUNDED_ROWS, /* whose zero point is 128, and which keep the bounds of bounded.h */
    BV_FOR_SMALL_CODES,  /* or for streaming, if the weights are too large for small_codes.h */
} bv_int8_use;

/* `weights` is dense [groups][columns][depth] throughout. `packed` has `strip_bytes` for each
 * strip. */
bv_int8_layout bv_int8_choose_layout(bevel_context *context, int64_t groups, int64_t columns,
                                     int64_t depth, const int8_t *weights, bv_int8_use use);
void bv_int8_pack(bevel_context *context, const bv_int8_layout *layout, const int8_t *weights,
                  void *packed);
void bv_int8_unpack(const bv_int8_layout *layout, const void *packed, int8_t *weights);

#endif
