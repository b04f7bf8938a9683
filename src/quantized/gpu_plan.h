/* What the host tells the GPU kernels of the quantized family. Both include this header. */
#ifndef BEVEL_QUANTIZED_GPU_PLAN_H
#define BEVEL_QUANTIZED_GPU_PLAN_H

#include "gpu/divider.h"
#include "quantized/formulas.h"

/* Between dense floats and dense codes, both [outer][channels][inner]. */
typedef struct bv_conversion {
    int64_t count;
    int64_t quads; /* that wide accesses can take: all the whole ones, or none */
    bv_divider channels, inner;
    bv_coding coding;         /* what the arrays of parameters do not replace */
    int32_t float_type;       /* a bv_type */
    int32_t has_scales;       /* which zero points need too */
    int32_t zero_point_type;  /* one of BV_INDICES, or 0 without that array */
    int32_t zero_point_shift; /* which moves them to [0, 255] */
    int32_t divide;
} bv_conversion;

enum { BV_CHUNK = 16, BV_OPERAND_DIMS = 4 };

/* Where an operand has the code for each element of a dense output. The fastest dimension is first.
 */
typedef struct bv_operand_layout {
    bv_divider sizes[BV_OPERAND_DIMS];
    int64_t strides[BV_OPERAND_DIMS];
    int32_t dims;
    int32_t misalignment; /* the address of its first code, modulo BV_CHUNK */
} bv_operand_layout;

/* A table travels with the launch, which saves an upload. */
typedef struct bv_table_words {
    uint32_t words[64];
} bv_table_words;

#endif
