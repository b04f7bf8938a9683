/* Elementwise float32 operations. The scalar tier compiles this with one lane. */
#include "dense/kernels/elementwise.h"

#include "dense/kernels/activate.h"
#include "dense/kernels/rare_functions.h"

/* The common exponents take exact arithmetic, whatever those of the other lanes are. */
BV_INLINE vf32 power(vf32 x, vf32 y) {
    const vi32 is_product = (y == 2) | (y == 3), is_root = y == 0.5F;
    const vf32 product = x * x * vf32_select(y == 3, x, vf32_splat(1));
    if (!vi32_any(~is_product))
        return product;
    const vf32 root = vf32_select(x == -INFINITY, -x, vf32_sqrt(x + 0));
    const vf32 other = vi32_any(~is_root) ? vf32_pow(x, y) : root;
    return vf32_select(is_product, product, vf32_select(is_root, root, other));
}

static vf32 modulo(bv_operation operation, vf32 x, vf32 y) {
    for (int lane = 0; lane < V_LANES; lane++)
        x[lane] = (float)bv_float_mod(operation, x[lane], y[lane]);
    return x;
}

/* Of whole vectors. */
static void compute(const bv_instruction *instruction, const void *const in[BV_MOST_SOURCES],
                    float *out, int64_t count) {
    const float *first = in[0], *second = in[1], *third = in[2];
    const float alpha = instruction->alpha, beta = instruction->beta;
    const vf32 zero = {0}, one = vf32_splat(1);
#define CASE(operation, result)                                                                    \
    case operation:                                                                                \
        for (int64_t i = 0; i < count; i += V_LANES) {                                             \
            __attribute__((unused)) const vf32 x = vf32_load(first + i),                           \
                                               y = vf32_load(second + i),                          \
                                               z = vf32_load(third + i);                           \
            vf32_store(out + i, result);                                                           \
        }                                                                                          \
        break
    switch (instruction->operation) {
        CASE(BV_OP_ADD, x + y);
        CASE(BV_OP_SUB, x - y);
        CASE(BV_OP_MUL, x * y);
        CASE(BV_OP_DIV, x / y);
        CASE(BV_OP_POW, power(x, y));
        CASE(BV_OP_MOD, modulo(BV_OP_MOD, x, y));
        CASE(BV_OP_FMOD, modulo(BV_OP_FMOD, x, y));
        CASE(BV_OP_MIN, vf32_select(vf32_is_nan(x), x, vf32_min(x, y)));
        CASE(BV_OP_MAX, vf32_select(vf32_is_nan(x), x, vf32_max(x, y)));
        CASE(BV_OP_PRELU, vf32_select(x < 0, x * y, x));
        CASE(BV_OP_NEG, -x);
        CASE(BV_OP_ABS, vf32_abs(x));
        CASE(BV_OP_SIGN, vf32_select(vf32_abs(x) > 0, vf32_with_sign(one, x), vf32_abs(x)));
        CASE(BV_OP_CEIL, -vf32_floor(-x));
        CASE(BV_OP_FLOOR, vf32_floor(x));
        CASE(BV_OP_ROUND, vf32_nearest(x));
        CASE(BV_OP_RECIPROCAL, 1 / x);
        CASE(BV_OP_SQRT, vf32_sqrt(x));
        CASE(BV_OP_FMA, vf32_fma(x, y, z));
        CASE(BV_OP_SOFTSIGN, x / (1 + vf32_abs(x)));
        CASE(BV_OP_SHRINK,
             vf32_select(x < -alpha, x + beta, vf32_select(x > alpha, x - beta, zero)));
        CASE(BV_OP_THRESHOLD, vf32_select(x > alpha, x, zero));
        CASE(BV_OP_EXP, vf32_exp(x));
        CASE(BV_OP_LOG, vf32_log(x));
        CASE(BV_OP_ERF, vf32_erf(x));
        CASE(BV_OP_SOFTPLUS, vf32_softplus(x));
        CASE(BV_OP_MISH, vf32_mish(x));
        CASE(BV_OP_SELU, beta * vf32_select(x < 0, alpha * vf32_expm1(x), x));
        CASE(BV_OP_CELU, vf32_select(x < 0, alpha * vf32_expm1(x / alpha), x));
        CASE(BV_OP_SIN, vf32_sine(x, 0));
        CASE(BV_OP_COS, vf32_sine(x, 1));
        CASE(BV_OP_TAN, vf32_sine(x, 0) / vf32_sine(x, 1));
        CASE(BV_OP_ASIN, vf32_with_sign(vf32_angle(vf32_other_leg(x), vf32_abs(x)), x));
        CASE(BV_OP_ACOS, vf32_angle(x, vf32_other_leg(x)));
        CASE(BV_OP_ATAN, vf32_with_sign(vf32_angle(one, vf32_abs(x)), x));
        CASE(BV_OP_SINH, vf32_sinh(x));
        CASE(BV_OP_COSH, vf32_cosh(x));
        CASE(BV_OP_ASINH, vf32_asinh(x));
        CASE(BV_OP_ACOSH, vf32_acosh(x));
        CASE(BV_OP_ATANH, vf32_atanh(x));
    default:
        BV_ASSERT(instruction->operation == BV_OP_ACTIVATE);
        BV_TIERED(bv_activate_vectors)
        ((bv_activation){instruction->activation, alpha, beta}, first, out, count / V_LANES);
    }
#undef CASE
}

static void floats(const bv_instruction *instruction, const void *const in[BV_MOST_SOURCES],
                   void *out, int64_t count) {
    const int64_t rest = count % V_LANES, whole = count - rest;
    compute(instruction, in, out, whole);
    if (rest == 0)
        return;
    vf32 tails[BV_MOST_SOURCES], result;
    for (int i = 0; i < BV_MOST_SOURCES; i++)
        tails[i] = vf32_load_part((const float *)in[i] + whole, rest);
    compute(instruction, (const void *[]){tails, tails + 1, tails + 2}, (float *)&result, V_LANES);
    vf32_store_part((float *)out + whole, result, rest);
}

const bv_elementwise_kernel BV_TIERED(bv_elementwise_kernel) = {floats};
