/* Activations. */
#include "quantized/operators/table.h"

#include <math.h>

#include "dispatch/lookup_kernels.h"
#include "dispatch/quantized_kernels.h"
#include "quantized/gpu.h"
#include "quantized/operators/transpose.h"

enum { LOOKUPS_PER_WORKER = 24 << 10, CLAMPS_PER_WORKER = 128 << 10 };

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

static void list_bytes(uint8_t bytes[BEVEL_LOOKUP_SIZE]) {
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++)
        bytes[i] = (uint8_t)i;
}

/* A ReLU or a clamp that keeps its input's quantization needs no lookup. */
static void choose_method(const bevel_context *context, uint8_t x_flip, uint8_t out_flip,
                          bv_table *table) {
    uint8_t bytes[BEVEL_LOOKUP_SIZE], clamped[BEVEL_LOOKUP_SIZE];
    table->kernels = bv_lookup_kernels_for(context->tiers);
    table->clamping = (bv_clamping){x_flip, table->entries[x_flip] ^ out_flip,
                                    table->entries[255 ^ x_flip] ^ out_flip, out_flip};
    list_bytes(bytes);
    table->kernels->clamp(table->clamping, bytes, sizeof bytes, clamped);
    table->method = memcmp(table->entries, clamped, sizeof bytes) != 0 ? BV_TABLE_LOOKS_UP
                    : memcmp(table->entries, bytes, sizeof bytes) != 0 ? BV_TABLE_CLAMPS
                                                                       : BV_TABLE_COPIES;
}

void bv_make_table(const bevel_context *context, const bevel_activation *activation, bv_coding x,
                   bv_coding out, bv_table *table) {
    const bv_quantized_kernels *kernels = bv_quantized_kernels_for(context->tiers);
    uint8_t bytes[BEVEL_LOOKUP_SIZE];
    float values[BEVEL_LOOKUP_SIZE];
    list_bytes(bytes);
    kernels->dequantize(bytes, BEVEL_LOOKUP_SIZE,
                        &(bv_affine){&x.scale, &x.zero_point, .flip = x.flip}, values);
    for (int i = 0; i < BEVEL_LOOKUP_SIZE && activation->function != BEVEL_FUNCTION_IDENTITY; i++)
        values[i] = evaluate(activation, values[i]);
    kernels->quantize(values, BEVEL_LOOKUP_SIZE,
                      &(bv_affine){&out.scale, &out.zero_point, .flip = 0}, bytes);
    const uint8_t lowest = activation->relu ? (uint8_t)out.zero_point : out.lowest;
    for (int i = 0; i < BEVEL_LOOKUP_SIZE; i++)
        table->entries[i] = (bytes[i] > lowest ? bytes[i] : lowest) ^ out.flip;
    choose_method(context, x.flip, out.flip, table);
}

void bv_apply_table(const bv_table *table, const uint8_t *x, int64_t count, uint8_t *out) {
    if (table->method == BV_TABLE_LOOKS_UP)
        table->kernels->lookup(table->entries, x, 1, count, out, count);
    else
        table->kernels->clamp(table->clamping, x, count, out);
}

typedef struct table_job {
    const bv_table *table;
    const uint8_t *x;
    uint8_t *out;
} table_job;

static void apply_range(int64_t begin, int64_t end, void *argument) {
    const table_job *job = argument;
    bv_apply_table(job->table, job->x + begin, end - begin, job->out + begin);
}

bevel_status bv_apply_table_to(bevel_context *context, const bv_table *table, bv_view *x,
                               bv_view *out) {
    const bv_order order = bv_memory_order(out);
    bv_reorder(x, &order);
    bv_reorder(out, &order);
    table_job job = {.table = table};
    BV_TRY(bv_read_codes(context, x, &job.x));
    BV_TRY(bv_write(context, out, out->type, &job.out));
    const int64_t share =
        table->method == BV_TABLE_LOOKS_UP ? LOOKUPS_PER_WORKER : CLAMPS_PER_WORKER;
    bv_share_out(context, x->count, share, share, BV_CACHE_LINE, apply_range, &job);
    return BEVEL_OK;
}

static bevel_status coding_of_type(bevel_context *context, bevel_dtype dtype,
                                   const bevel_quantization *quantization, const char *name,
                                   bv_coding *coding) {
    bv_view scalar = {.name = name, .count = 1};
    BV_TRY(bv_type_of(context, dtype, name, BV_BYTES, &scalar.type));
    bevel_quantization given = bevel_per_tensor(1, 0);
    BV_TRY(bv_read_options(context, quantization, "quantization", &given));
    if (given.scales)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s is quantized along an axis, expected one scale for the whole tensor",
                       name);
    return bv_coding_of(context, &scalar, quantization, coding);
}

bevel_status bevel_activation_table(bevel_context *context, const bevel_activation *activation,
                                    bevel_dtype x_type, const bevel_quantization *x_quantization,
                                    bevel_dtype out_type,
                                    const bevel_quantization *out_quantization,
                                    uint8_t table[BEVEL_LOOKUP_SIZE]) {
    bevel_activation chosen = bevel_activation_of(BEVEL_FUNCTION_IDENTITY, 0, 0);
    bv_coding x, out;
    BV_CALL(context);
    BV_TRY(bv_require(context, activation, "activation"));
    BV_TRY(bv_read_options(context, activation, "activation", &chosen));
    BV_TRY(coding_of_type(context, x_type, x_quantization, "x", &x));
    BV_TRY(coding_of_type(context, out_type, out_quantization, "out", &out));
    BV_TRY(bv_require(context, table, "table"));
    if (chosen.function < 0 || chosen.function > BEVEL_FUNCTION_GELU_TANH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "function is %d, expected a bevel_function",
                       chosen.function);
    if (chosen.function == BEVEL_FUNCTION_CLAMP && (isnan(chosen.alpha) || isnan(chosen.beta)))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "a bound of the clamp is NaN");
    bv_table made;
    bv_make_table(context, &chosen, x, out, &made);
    memcpy(table, made.entries, sizeof made.entries);
    return bv_call_end(context);
}

bevel_status bevel_quantized_lookup(bevel_context *context, const bevel_tensor *x,
                                    const uint8_t table[BEVEL_LOOKUP_SIZE],
                                    const bevel_tensor *out) {
    bv_view from, to;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, x, "x"));
    BV_TRY(bv_view_of(context, x, "x", BV_BYTES, &from));
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    BV_TRY(bv_expect_shape(context, &to, from.ndim, from.shape, "the shape of x"));
    BV_TRY(bv_require(context, table, "table"));
    if (bv_on_gpu(context))
        return bv_gpu_look_up(context, &from, table, &to);
    bv_table own;
    memcpy(own.entries, table, sizeof own.entries);
    choose_method(context, bv_flip_of(from.type), bv_flip_of(to.type), &own);
    BV_TRY(bv_apply_table_to(context, &own, &from, &to));
    return bv_call_end(context);
}
