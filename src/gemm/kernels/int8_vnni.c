/* int8 products with vpdpbusd, on 256 and 512 bits. */
#include "gemm/kernels/int8_vnni.h"

/* L2 keeps up with the wide tile, which is then better off without trips through C. */
enum { BLOCK_DEPTH = V_BYTES == 64 ? 2048 : (24 << 10) / TILE_COLUMNS };

const bv_int8_gemm BV_TIERED(bv_int8_gemm) = {
    .kernel = OUTER_PRODUCT_KERNEL(BLOCK_DEPTH),
    .is_vnni = true,
};
