/* Elementwise operations on dense arrays. A result overlaps no input. */
#pragma once

#include "core/types.h"
#include "dense/activation.h"

/* They have ONNX's meanings. Integers wrap, and dividing one by zero gives zero. */
typedef enum bv_operation {
    BV_OP_ACTIVATE,
    /* For all numbers. */
    BV_OP_ADD,
    BV_OP_SUB,
    BV_OP_MUL,
    BV_OP_DIV,
    BV_OP_POW,
    BV_OP_MOD,  /* with the divisor's sign */
    BV_OP_FMOD, /* with the dividend's */
    BV_OP_MIN,
    BV_OP_MAX,
    BV_OP_PRELU,
    BV_OP_NEG,
    BV_OP_ABS,
    BV_OP_SIGN,
    BV_OP_CEIL,
    BV_OP_FLOOR,
    BV_OP_ROUND,
    /* For floats. */
    BV_OP_RECIPROCAL,
    BV_OP_SQRT,
    BV_OP_EXP,
    BV_OP_LOG,
    /* For float32. */
    BV_OP_FMA,
    BV_OP_SOFTSIGN,
    BV_OP_SHRINK,
    BV_OP_THRESHOLD,
    BV_OP_ERF,
    BV_OP_SOFTPLUS,
    BV_OP_MISH,
    BV_OP_SELU, /* beta is ONNX's gamma, which is 1 for Elu */
    BV_OP_CELU,
    BV_OP_SIN,
    BV_OP_COS,
    BV_OP_TAN,
    BV_OP_ASIN,
    BV_OP_ACOS,
    BV_OP_ATAN,
    BV_OP_SINH,
    BV_OP_COSH,
    BV_OP_ASINH,
    BV_OP_ACOSH,
    BV_OP_ATANH,
    /* These give booleans. */
    BV_OP_EQUAL,
    BV_OP_LESS,
    BV_OP_LESS_OR_EQUAL,
    BV_OP_GREATER,
    BV_OP_GREATER_OR_EQUAL,
    BV_OP_IS_NAN,
    BV_OP_IS_INF, /* alpha and beta say whether the negative and the positive one count */
    /* Logical for booleans, and bitwise for integers. */
    BV_OP_NOT,
    BV_OP_AND,
    BV_OP_OR,
    BV_OP_XOR,
    BV_OP_SHIFT_LEFT,
    BV_OP_SHIFT_RIGHT,
    BV_OP_WHERE,
    BV_OP_CAST,
} bv_operation;

enum { BV_MOST_SOURCES = 3 };

typedef struct bv_instruction {
    bv_operation operation;
    bv_activation_kind activation;
    float alpha, beta;
    bv_type type, result; /* `type` is that of the inputs, but for a condition */
    int sources[BV_MOST_SOURCES];
} bv_instruction;

/* Inputs that the operation lacks repeat the first. */
typedef void (*bv_elementwise_function)(const bv_instruction *instruction,
                                        const void *const in[BV_MOST_SOURCES], void *out,
                                        int64_t count);

typedef struct bv_elementwise_kernel {
    bv_elementwise_function floats; /* from float32 to float32, for operations before BV_OP_EQUAL */
} bv_elementwise_kernel;

/* For all that has a type other than float32. Only Where and Cast take 16-bit floats. */
bv_elementwise_function bv_typed_elementwise_function(const bv_instruction *instruction);

double bv_float_mod(bv_operation operation, double x, double y);
