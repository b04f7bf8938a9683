/* Elementwise operations on the types other than float32. Those that masks need have loops of their
 * own. The rest widen a chunk at a time to int64 or float64. */
#include <math.h>

#include "dense/kernels/elementwise.h"

enum { CHUNK = 128 };

typedef const void *const sources[BV_MOST_SOURCES];

#define EACH(assignment)                                                                           \
    for (int64_t i = 0; i < count; i++)                                                            \
        (assignment);                                                                              \
    break

/* ---- Powers and remainders ---- */

/* Of a finite, positive x, by the series of atanh. */
static double binary_log(double x) {
    int exponent;
    const double m = frexp(x, &exponent), scaled = m < 0.7071 ? 2 * m : m;
    const double t = (scaled - 1) / (scaled + 1);
    double sum = 0;
    BV_UNROLL
    for (int k = 19; k > 0; k -= 2)
        sum = sum * (t * t) + 1.0 / k;
    return exponent - (m < 0.7071) + t * sum * 2.8853900817779268;
}

static double binary_exp(double x) {
    if (!(fabs(x) < 1100))
        return x < 0 ? 0 : x + INFINITY;
    const double whole = floor(x + 0.5), rest = (x - whole) * 0.69314718055994531;
    double sum = 1;
    BV_UNROLL
    for (int k = 13; k > 0; k--)
        sum = 1 + sum * (rest * (1.0 / k));
    return ldexp(sum, (int)whole);
}

/* As C's pow, to about 2^-45, but with the same bits on every system. */
static double float_power(double x, double y) {
    if (fabs(y) <= 64 && y == (int)y) {
        double product = 1;
        for (int n = (int)fabs(y); n > 0; n /= 2, x *= x)
            product *= n % 2 ? x : 1;
        return y < 0 ? 1 / product : product;
    }
    /* C fixes these results exactly. */
    if (!isfinite(x) || !isfinite(y) || x == 0 || (x < 0 && y != floor(y)))
        return pow(x, y);
    if (y == 0.5)
        return sqrt(x);
    const double magnitude = binary_exp(y * binary_log(fabs(x)));
    return x < 0 && fmod(y, 2) != 0 ? -magnitude : magnitude;
}

double bv_float_mod(bv_operation operation, double x, double y) {
    const double rest = fmod(x, y);
    if (operation == BV_OP_FMOD)
        return rest;
    return rest == 0 ? copysign(0, y) : (rest < 0) != (y < 0) ? rest + y : rest;
}

static uint64_t integer_power(uint64_t x, uint64_t y, bool is_signed) {
    if (is_signed && (int64_t)y < 0 && x != 1 && x != UINT64_MAX)
        return 0;
    uint64_t product = 1;
    for (; y > 0; y /= 2, x *= x)
        product *= y % 2 ? x : 1;
    return product;
}

static uint64_t quotient(uint64_t x, uint64_t y, bool is_signed) {
    if (y == 0 || !is_signed)
        return y ? x / y : 0;
    return y == UINT64_MAX ? -x : (uint64_t)((int64_t)x / (int64_t)y);
}

static uint64_t integer_mod(bv_operation operation, uint64_t x, uint64_t y, bool is_signed) {
    const uint64_t rest = y ? x - quotient(x, y, is_signed) * y : 0;
    return operation == BV_OP_MOD && is_signed && rest != 0 && (rest ^ y) >> 63 ? rest + y : rest;
}

/* ---- Widening and narrowing ---- */

/* Signed types are extended by their sign. */
static void widen_integers(bv_type type, const void *from, int64_t count, uint64_t *to) {
    switch (type) {
    case BV_BOOL:
        EACH(to[i] = ((const uint8_t *)from)[i] != 0);
    case BV_U8:
        EACH(to[i] = ((const uint8_t *)from)[i]);
    case BV_I8:
        EACH(to[i] = (uint64_t)((const int8_t *)from)[i]);
    case BV_U16:
        EACH(to[i] = ((const uint16_t *)from)[i]);
    case BV_I16:
        EACH(to[i] = (uint64_t)((const int16_t *)from)[i]);
    case BV_U32:
        EACH(to[i] = ((const uint32_t *)from)[i]);
    case BV_I32:
        EACH(to[i] = (uint64_t)((const int32_t *)from)[i]);
    default:
        memcpy(to, from, count * sizeof *to);
    }
}

static void widen_floats(bv_type type, const void *from, int64_t count, double *to) {
    switch (type) {
    case BV_F16:
        EACH(to[i] = bv_from_f16(((const uint16_t *)from)[i]));
    case BV_BF16:
        EACH(to[i] = bv_from_bf16(((const uint16_t *)from)[i]));
    case BV_F32:
        EACH(to[i] = ((const float *)from)[i]);
    default:
        memcpy(to, from, count * sizeof *to);
    }
}

/* Toward zero, and then odd if that lost anything, so that rounding again to 16 bits is right. */
static float round_to_odd(double x) {
    const float nearest = (float)x;
    return nearest == x || x != x
               ? nearest
               : bv_bits_float((bv_float_bits(nearest) - (fabsf(nearest) > fabs(x))) | 1);
}

/* Toward zero. It saturates at the ends of int64, or the top of uint64, and NaN gives 0. */
static uint64_t truncated(double x, bv_type type) {
    if (x >= 0x1p63)
        return type != BV_U64 ? INT64_MAX : x < 0x1p64 ? (uint64_t)x : UINT64_MAX;
    return (uint64_t)(x >= -0x1p63 ? (int64_t)x : x < 0 ? INT64_MIN : 0);
}

static void narrow_integers(const uint64_t *from, bool is_signed, int64_t count, bv_type type,
                            void *to) {
    switch (type) {
    case BV_BOOL:
        EACH(((uint8_t *)to)[i] = from[i] != 0);
    case BV_U8:
    case BV_I8:
        EACH(((uint8_t *)to)[i] = (uint8_t)from[i]);
    case BV_U16:
    case BV_I16:
        EACH(((uint16_t *)to)[i] = (uint16_t)from[i]);
    case BV_U32:
    case BV_I32:
        EACH(((uint32_t *)to)[i] = (uint32_t)from[i]);
    case BV_F32:
        EACH(((float *)to)[i] = is_signed ? (float)(int64_t)from[i] : (float)from[i]);
    default:
        memcpy(to, from, count * sizeof *from);
    }
}

static void narrow_floats(const double *from, int64_t count, bv_type type, void *to) {
    uint64_t integers[CHUNK];
    switch (type) {
    case BV_BOOL:
        EACH(((uint8_t *)to)[i] = from[i] != 0);
    case BV_F16:
        EACH(((uint16_t *)to)[i] = bv_to_f16(round_to_odd(from[i])));
    case BV_BF16:
        EACH(((uint16_t *)to)[i] = bv_to_bf16(round_to_odd(from[i])));
    case BV_F32:
        EACH(((float *)to)[i] = (float)from[i]);
    case BV_F64:
        EACH(((double *)to)[i] = from[i]);
    default:
        for (int64_t i = 0; i < count; i++)
            integers[i] = truncated(from[i], type);
        narrow_integers(integers, true, count, type, to);
    }
}

/* ---- Chunks ---- */

static void integer_chunk(const bv_instruction *instruction, const void *first, const void *second,
                          void *out, int64_t count) {
    const bv_operation operation = instruction->operation;
    const bool is_signed = instruction->type != BV_U64; /* once widened */
    const uint64_t flip = (uint64_t)is_signed << 63;    /* which makes the order unsigned */
    uint64_t x[CHUNK], y[CHUNK];
    widen_integers(instruction->type, first, count, x);
    if (operation != BV_OP_CAST)
        widen_integers(instruction->type, second, count, y);
    switch (operation) {
    case BV_OP_ADD:
        EACH(x[i] += y[i]);
    case BV_OP_SUB:
        EACH(x[i] -= y[i]);
    case BV_OP_MUL:
        EACH(x[i] *= y[i]);
    case BV_OP_DIV:
        EACH(x[i] = quotient(x[i], y[i], is_signed));
    case BV_OP_POW:
        EACH(x[i] = integer_power(x[i], y[i], is_signed));
    case BV_OP_MOD:
    case BV_OP_FMOD:
        EACH(x[i] = integer_mod(operation, x[i], y[i], is_signed));
    case BV_OP_MIN:
        EACH(x[i] = (x[i] ^ flip) < (y[i] ^ flip) ? x[i] : y[i]);
    case BV_OP_MAX:
        EACH(x[i] = (x[i] ^ flip) > (y[i] ^ flip) ? x[i] : y[i]);
    case BV_OP_PRELU:
        EACH(x[i] *= x[i] & flip ? y[i] : 1);
    case BV_OP_NEG:
        EACH(x[i] = -x[i]);
    case BV_OP_ABS:
        EACH(x[i] = x[i] & flip ? -x[i] : x[i]);
    case BV_OP_SIGN:
        EACH(x[i] = x[i] & flip ? UINT64_MAX : x[i] != 0);
    case BV_OP_EQUAL:
        EACH(x[i] = x[i] == y[i]);
    case BV_OP_LESS:
        EACH(x[i] = (x[i] ^ flip) < (y[i] ^ flip));
    case BV_OP_LESS_OR_EQUAL:
        EACH(x[i] = (x[i] ^ flip) <= (y[i] ^ flip));
    case BV_OP_GREATER:
        EACH(x[i] = (x[i] ^ flip) > (y[i] ^ flip));
    case BV_OP_GREATER_OR_EQUAL:
        EACH(x[i] = (x[i] ^ flip) >= (y[i] ^ flip));
    case BV_OP_NOT:
        EACH(x[i] = ~x[i]);
    case BV_OP_AND:
        EACH(x[i] &= y[i]);
    case BV_OP_OR:
        EACH(x[i] |= y[i]);
    case BV_OP_XOR:
        EACH(x[i] ^= y[i]);
    case BV_OP_SHIFT_LEFT:
        EACH(x[i] = y[i] < 64 ? x[i] << y[i] : 0);
    case BV_OP_SHIFT_RIGHT:
        EACH(x[i] = x[i] & flip ? ~(y[i] < 64 ? ~x[i] >> y[i] : 0) : y[i] < 64 ? x[i] >> y[i] : 0);
    default: /* casts, and rounding */
        break;
    }
    if (instruction->result & (BV_HALVES | BV_F64)) {
        double wide[CHUNK];
        for (int64_t i = 0; i < count; i++)
            wide[i] = is_signed ? (double)(int64_t)x[i] : (double)x[i];
        narrow_floats(wide, count, instruction->result, out);
    } else {
        narrow_integers(x, is_signed, count, instruction->result, out);
    }
}

static void float_chunk(const bv_instruction *instruction, const void *first, const void *second,
                        void *out, int64_t count) {
    const bv_operation operation = instruction->operation;
    double x[CHUNK], y[CHUNK];
    widen_floats(instruction->type, first, count, x);
    if (operation != BV_OP_CAST)
        widen_floats(instruction->type, second, count, y);
    switch (operation) {
    case BV_OP_ADD:
        EACH(x[i] += y[i]);
    case BV_OP_SUB:
        EACH(x[i] -= y[i]);
    case BV_OP_MUL:
        EACH(x[i] *= y[i]);
    case BV_OP_DIV:
        EACH(x[i] /= y[i]);
    case BV_OP_POW:
        EACH(x[i] = float_power(x[i], y[i]));
    case BV_OP_MOD:
    case BV_OP_FMOD:
        EACH(x[i] = bv_float_mod(operation, x[i], y[i]));
    case BV_OP_MIN:
        EACH(x[i] = x[i] != x[i] || x[i] < y[i] ? x[i] : y[i]);
    case BV_OP_MAX:
        EACH(x[i] = x[i] != x[i] || x[i] > y[i] ? x[i] : y[i]);
    case BV_OP_PRELU:
        EACH(x[i] *= x[i] < 0 ? y[i] : 1);
    case BV_OP_NEG:
        EACH(x[i] = -x[i]);
    case BV_OP_ABS:
        EACH(x[i] = fabs(x[i]));
    case BV_OP_SIGN:
        EACH(x[i] = fabs(x[i]) > 0 ? copysign(1, x[i]) : fabs(x[i]));
    case BV_OP_CEIL:
        EACH(x[i] = ceil(x[i]));
    case BV_OP_FLOOR:
        EACH(x[i] = floor(x[i]));
    case BV_OP_ROUND:
        EACH(x[i] = nearbyint(x[i]));
    case BV_OP_RECIPROCAL:
        EACH(x[i] = 1 / x[i]);
    case BV_OP_SQRT:
        EACH(x[i] = sqrt(x[i]));
    case BV_OP_EXP:
        EACH(x[i] = binary_exp(x[i] * 1.4426950408889634));
    case BV_OP_LOG: /* C fixes the other results exactly */
        EACH(x[i] =
                 x[i] > 0 && isfinite(x[i]) ? binary_log(x[i]) * 0.69314718055994531 : log(x[i]));
    case BV_OP_EQUAL:
        EACH(x[i] = x[i] == y[i]);
    case BV_OP_LESS:
        EACH(x[i] = x[i] < y[i]);
    case BV_OP_LESS_OR_EQUAL:
        EACH(x[i] = x[i] <= y[i]);
    case BV_OP_GREATER:
        EACH(x[i] = x[i] > y[i]);
    case BV_OP_GREATER_OR_EQUAL:
        EACH(x[i] = x[i] >= y[i]);
    case BV_OP_IS_NAN:
        EACH(x[i] = x[i] != x[i]);
    case BV_OP_IS_INF:
        EACH(x[i] = isinf(x[i]) ? (x[i] < 0 ? instruction->alpha : instruction->beta) : 0);
    default:
        BV_ASSERT(operation == BV_OP_CAST);
    }
    narrow_floats(x, count, instruction->result, out);
}

static void in_chunks(const bv_instruction *instruction, sources in, void *out, int64_t count) {
    const int64_t size = bv_type_size(instruction->type),
                  result = bv_type_size(instruction->result);
    for (int64_t i = 0; i < count; i += CHUNK)
        (instruction->type & BV_FLOATS ? float_chunk : integer_chunk)(
            instruction, (const char *)in[0] + i * size, (const char *)in[1] + i * size,
            (char *)out + i * result, bv_min(count - i, CHUNK));
}

/* ---- Masks. The compiler vectorizes these loops. ---- */

static void compare(const bv_instruction *instruction, sources in, void *out, int64_t count) {
    const float *x = in[0], *y = in[1];
    uint8_t *restrict to = out;
    switch (instruction->operation) {
    case BV_OP_EQUAL:
        EACH(to[i] = x[i] == y[i]);
    case BV_OP_LESS:
        EACH(to[i] = x[i] < y[i]);
    case BV_OP_LESS_OR_EQUAL:
        EACH(to[i] = x[i] <= y[i]);
    case BV_OP_GREATER:
        EACH(to[i] = x[i] > y[i]);
    case BV_OP_GREATER_OR_EQUAL:
        EACH(to[i] = x[i] >= y[i]);
    case BV_OP_IS_NAN:
        EACH(to[i] = x[i] != x[i]);
    default:
        in_chunks(instruction, in, out, count);
    }
}

static void from_bytes(const bv_instruction *instruction, sources in, void *out, int64_t count) {
    const uint8_t *x = in[0];
    const bool is_boolean = instruction->type == BV_BOOL;
    for (int64_t i = 0; i < count; i++)
        ((float *)out)[i] = is_boolean ? x[i] != 0 : x[i];
}

/* Any byte but 0 is true. */
static void logic(const bv_instruction *instruction, sources in, void *out, int64_t count) {
    const uint8_t *x = in[0], *y = in[1];
    uint8_t *restrict to = out;
    switch (instruction->operation) {
    case BV_OP_NOT:
        EACH(to[i] = !x[i]);
    case BV_OP_AND:
        EACH(to[i] = (x[i] != 0) & (y[i] != 0));
    case BV_OP_OR:
        EACH(to[i] = (x[i] | y[i]) != 0);
    case BV_OP_XOR:
        EACH(to[i] = !x[i] != !y[i]);
    default:
        in_chunks(instruction, in, out, count);
    }
}

static void where(const bv_instruction *instruction, sources in, void *out, int64_t count) {
    const uint8_t *condition = in[0];
    const void *yes = in[1], *no = in[2];
#define CHOOSE(word)                                                                               \
    EACH(((word *)out)[i] =                                                                        \
             ((const word *)no)[i] ^                                                               \
             ((((const word *)no)[i] ^ ((const word *)yes)[i]) & -(word)(condition[i] != 0)))
    switch (bv_type_size(instruction->type)) {
    case 1:
        CHOOSE(uint8_t);
    case 2:
        CHOOSE(uint16_t);
    case 4:
        CHOOSE(uint32_t);
    default:
        CHOOSE(uint64_t);
    }
}

bv_elementwise_function bv_typed_elementwise_function(const bv_instruction *instruction) {
    const bv_type type = instruction->type;
    if (instruction->operation == BV_OP_WHERE)
        return where;
    if (type & (BV_BOOL | BV_U8) && instruction->result == BV_F32)
        return from_bytes;
    return type == BV_F32 ? compare : type == BV_BOOL ? logic : in_chunks;
}
