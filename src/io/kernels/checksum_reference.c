#include "io/kernels/checksum.h"

const bv_checksum_kernels BV_TIERED(bv_checksum_kernels) = {bv_checksum_words};
