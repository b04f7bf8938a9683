/* Packs B in the strips that microkernel.h describes. */
#ifndef BEVEL_GEMM_PACK_H
#define BEVEL_GEMM_PACK_H

#include "core/copy.h"
#include "gemm/microkernel.h"

static inline int64_t bv_gemm_strip_bytes(const bv_microkernel *kernel, int64_t depth) {
    return bv_product(bv_round_up(depth, kernel->k_step),
                      (int64_t)kernel->tile_columns * kernel->b_size);
}

/* Between packed B and `weights`, a dense [columns][depth] matrix. */
void bv_gemm_pack(bevel_context *context, const bv_microkernel *kernel, int64_t columns,
                  int64_t depth, const void *weights, void *packed);
void bv_gemm_unpack(const bv_microkernel *kernel, int64_t columns, int64_t depth,
                    const void *packed, void *weights);

/* Packs one strip on the calling thread: from dense [columns][depth], or from rows of bytes that
 * lie `stride` apart. */
void bv_gemm_pack_strip(const bevel_context *context, const bv_microkernel *kernel, int64_t columns,
                        int64_t depth, const void *weights, char *strip);
void bv_gemm_interleave_strip(const bv_microkernel *kernel, int64_t columns, int64_t depth,
                              const uint8_t *rows, int64_t stride, uint8_t *strip);

/* Packs B[depth][columns] from any matrix, on the calling thread, for a kernel of `type` whose
 * k_group is 1. It fills rows `k` onwards of strips that are `strip_bytes` apart. */
void bv_gemm_pack_rows(const bevel_context *context, const bv_microkernel *kernel, bv_type type,
                       int64_t k, int64_t depth, int64_t columns, bv_matrix b, void *packed,
                       int64_t strip_bytes);

#endif
