/* The records that elementwise.c passes to elementwise.cl. */
#ifndef BEVEL_QUANTIZED_GPU_ELEMENTWISE_H
#define BEVEL_QUANTIZED_GPU_ELEMENTWISE_H

#include "gpu/divider.h"
#include "quantized/qparams.h"

enum { BV_CODE_CHUNK = 16, BV_OPERAND_DIMS = 4 };

/* Where an operand has the code for each element of a dense output. The fastest dimension is first.
 */
typedef struct bv_gpu_operand {
    bv_divider sizes[BV_OPERAND_DIMS];
    int64_t strides[BV_OPERAND_DIMS];
    int32_t dims;
    int32_t misalignment; /* the address of its first code, modulo BV_CODE_CHUNK */
} bv_gpu_operand;

/* A table travels with the launch, which saves an upload. */
typedef struct bv_gpu_lookup_table {
    uint32_t words[64];
} bv_gpu_lookup_table;

#endif
