#include "quantized/activation.h"

#include "dispatch/quantize_kernels.h"
#include "quantized/kernels/quantize.h"

static float relu6(float x) { return x < 0 ? 0 : x > 6 ? 6 : x; }
static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

/* x * gate, where an infinity that is shut out gives 0. */
static double gated(double x, double gate) { return gate == 0 ? 0 : x * gate; }

/* The C library's functions run in double precision, so that its errors are lost in the rounding
 * to float32. */
static float evaluate(const bevel_activation *a, float x) {
    const double wide = x;
    switch (a->function) {
    case BEVEL_FUNCTION_ADD:
        return x + a->alpha;
    case BEVEL_FUNCTION_MUL:
        return x * a->alpha;
    case BEVEL_FUNCTION_CLAMP:
        return fminf(fmaxf(x, a->alpha), a->beta);
    case BEVEL_FUNCTION_THRESHOLD:
        return x > a->alpha ? x : a->beta;
    case BEVEL_FUNCTION_LEAKY_RELU:
        return x < 0 ? x * a->alpha : x;
    case BEVEL_FUNCTION_ELU:
        return x < 0 ? (float)(expm1(wide) * a->alpha) : x;
    case BEVEL_FUNCTION_HARDSIGMOID:
        return relu6(x + 3) / 6;
    case BEVEL_FUNCTION_HARDSWISH:
        return (float)gated(x, relu6(x + 3)) / 6;
    case BEVEL_FUNCTION_SIGMOID:
        return (float)sigmoid(wide);
    case BEVEL_FUNCTION_SILU:
        return (float)gated(wide, sigmoid(wide));
    case BEVEL_FUNCTION_TANH:
        return (float)tanh(wide);
    case BEVEL_FUNCTION_GELU:
        return (float)gated(wide, erfc(-wide * M_SQRT1_2) / 2);
    case BEVEL_FUNCTION_GELU_TANH:
        return (float)gated(wide,
                            sigmoid(M_2_SQRTPI * M_SQRT2 * wide * (1 + 0.044715 * wide * wide)));
    default:
        return x;
    }
}

static void make_table(const bevel_context *context, const bevel_activation *activation,
                       bv_qparams x, bv_qparams out, uint8_t table[BEVEL_LOOKUP_SIZE]) {
    const bv_quantize_kernels *kernels = bv_quantize_kernels_for(context->tiers);
    float values[BEVEL_LOOKUP_SIZE];
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++)
        table[i] = (uint8_t)i;
    kernels->dequantize(table, BEVEL_LOOKUP_SIZE,
                        &(bv_qparams_run){&x.scale, &x.zero_point, .flip = x.flip}, values);
    for (int i = 0; i < BEVEL_LOOKUP_SIZE && activation->function != BEVEL_FUNCTION_IDENTITY; i++)
        values[i] = evaluate(activation, values[i]);
    kernels->quantize(values, BEVEL_LOOKUP_SIZE,
                      &(bv_qparams_run){&out.scale, &out.zero_point, .flip = 0}, table);
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++)
        table[i] = (table[i] > out.lowest ? table[i] : out.lowest) ^ out.flip;
}

enum { KEY_WORDS = 4, SLOT_BITS = 9 };

/* A table can take longer to make than to use, so the process keeps recent ones in a direct-mapped
 * cache. A thread that finds a slot busy makes its own table, so nothing waits, even after a fork.
 */
static struct cached_table {
    atomic_bool busy;
    uint64_t key[KEY_WORDS]; /* all 0 at first, which no scale is */
    uint8_t table[BEVEL_LOOKUP_SIZE];
} cache[1 << SLOT_BITS];

static uint64_t key_of_qparams(bv_qparams q) {
    return (uint64_t)bv_float_bits(q.scale) << 32 | q.zero_point << 16 | q.flip << 8 | q.lowest;
}

void bv_activation_table(const bevel_context *context, const bevel_activation *activation,
                         bv_qparams x, bv_qparams out, uint8_t table[BEVEL_LOOKUP_SIZE]) {
    if (activation->relu)
        out.lowest = (uint8_t)out.zero_point;
    /* The tiers are in the key so that a check of one tier against another computes both. */
    const uint64_t key[KEY_WORDS] = {
        key_of_qparams(x), key_of_qparams(out),
        (uint64_t)bv_float_bits(activation->alpha) << 32 | bv_float_bits(activation->beta),
        bv_float_mode() << 32 | context->tiers << 8 | activation->function};
    uint64_t hash = 0;
    for (int i = 0; i < KEY_WORDS; i++)
        hash = (hash ^ hash >> 32 ^ key[i]) * 0x9e3779b97f4a7c15U;
    struct cached_table *slot = &cache[hash >> (64 - SLOT_BITS)];
    if (atomic_exchange_explicit(&slot->busy, true, memory_order_acquire)) {
        make_table(context, activation, x, out, table);
        return;
    }
    if (memcmp(slot->key, key, sizeof key) != 0) {
        make_table(context, activation, x, out, slot->table);
        memcpy(slot->key, key, sizeof key);
    }
    memcpy(table, slot->table, sizeof slot->table);
    atomic_store_explicit(&slot->busy, false, memory_order_release);
}

bevel_status bevel_activation_table(bevel_context *context, const bevel_activation *activation,
                                    bevel_dtype x_type, const bevel_quantization *x_quantization,
                                    bevel_dtype out_type,
                                    const bevel_quantization *out_quantization,
                                    uint8_t table[BEVEL_LOOKUP_SIZE]) {
    bevel_activation chosen = bevel_activation_of(BEVEL_FUNCTION_IDENTITY, 0, 0);
    bv_type x_codes, out_codes;
    bv_qparams x, out;
    BV_CALL(context);
    BV_TRY(bv_require(context, activation, "activation"));
    BV_TRY(bv_read_options(context, activation, "activation", &chosen));
    BV_TRY(bv_type_of(context, x_type, "x", BV_BYTES, &x_codes));
    BV_TRY(bv_read_qparams(context, x_quantization, "x", x_codes, &x));
    BV_TRY(bv_type_of(context, out_type, "out", BV_BYTES, &out_codes));
    BV_TRY(bv_read_qparams(context, out_quantization, "out", out_codes, &out));
    BV_TRY(bv_require(context, table, "table"));
    if (chosen.function < 0 || chosen.function > BEVEL_FUNCTION_GELU_TANH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "function is %d, expected a bevel_function",
                       chosen.function);
    if (chosen.function == BEVEL_FUNCTION_CLAMP && (isnan(chosen.alpha) || isnan(chosen.beta)))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "a bound of the clamp is NaN");
    bv_activation_table(context, &chosen, x, out, table);
    return bv_call_end(context);
}
