/* A function that a layer applies in its epilogue. It gives the same bits there as it does alone,
 * on every tier. kernels/activate.h has the arithmetic. */
#pragma once

typedef enum bv_activation_kind {
    BV_ACTIVATION_NONE,
    BV_ACTIVATION_CLAMP,      /* to [alpha, beta] */
    BV_ACTIVATION_LEAKY_RELU, /* alpha x below 0 */
    BV_ACTIVATION_GELU,
    BV_ACTIVATION_GELU_TANH,
    BV_ACTIVATION_SWISH, /* x sigmoid(alpha x) */
    BV_ACTIVATION_SIGMOID,
    BV_ACTIVATION_HARD_SWISH,   /* x times the next */
    BV_ACTIVATION_HARD_SIGMOID, /* alpha x + beta, clamped to [0, 1] */
    BV_ACTIVATION_TANH,
} bv_activation_kind;

/* Zeroed, it is none. */
typedef struct bv_activation {
    bv_activation_kind kind;
    float alpha, beta;
} bv_activation;

/* For references. */
float bv_activate(bv_activation activation, float x);
