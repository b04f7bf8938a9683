/* FBGEMM's and torch's operators that quantize a table's rows, or decode them. */
#include "served.h"

#include <math.h>

/* Of a matrix of float32 or float16. */
static bool is_finite(const bevel_tensor *matrix) {
    enum { HALF_EXPONENT = 0x7c00 };
    bool finite = true;
    for (int64_t row = 0; row < matrix->shape[0] && finite; row++)
        for (int64_t column = 0; column < matrix->shape[1]; column++) {
            const int64_t at = row * matrix->strides[0] + column * matrix->strides[1];
            finite &= matrix->dtype.bits == 32
                          ? isfinite(((const float *)matrix->data)[at])
                          : (((const uint16_t *)matrix->data)[at] & HALF_EXPONENT) != HALF_EXPONENT;
        }
    return finite;
}

/* Of a row's scale and bias. */
static int64_t scale_bytes(int bits, bevel_row_layout layout) {
    return bits == 8 && layout == BEVEL_LAYOUT_TORCH ? 8 : 4;
}

static void pack(request *r, const bevel_tensor *values, int bits, bevel_row_layout layout) {
    const int64_t dim = values->shape[1];
    if (!request_covers(r, dim >= 1 && dim <= BEVEL_MAX_TABLE_DIM && dim * bits % 8 == 0))
        return;
    const int64_t shape[] = {values->shape[0], dim * bits / 8 + scale_bytes(bits, layout)};
    const bevel_table table =
        bevel_packed_table(*request_output(r, 0, 2, shape, BEVEL_UINT8), bits, layout, dim);
    if (r->outcome != SERVED)
        return;
    const bevel_status status = bevel_table_fill(r->context, &table, values);
    /* The stock kernels make a row of NaN. That is right for one that is not finite, but not for an
     * overflow. */
    request_covers(r, status == BEVEL_OK || is_finite(values));
    request_check(r, status);
}

/* ---- FBGEMM's ---- */

static bool is_bit_rate(slot bits) { return bits == 8 || bits == 4 || bits == 2; }

static void FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(request *r, const slot *args) {
    const bevel_tensor *values = request_tensor(r, args[0], 2);
    if (request_covers(r, (has_dtype(values, BEVEL_FLOAT32) || has_dtype(values, BEVEL_FLOAT16)) &&
                              is_bit_rate(args[1]) && values->shape[1] % (16 / args[1]) == 0))
        pack(r, values, (int)args[1], BEVEL_LAYOUT_SBHALF);
}

static void guard_FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(request *r, const slot *args) {
    request_requires(r, is_bit_rate(args[1]), "bit_rate is not 8, 4 or 2");
}
FBGEMM_OPERATOR(FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf, "Tn", "T");

/* ---- torch's ---- */

/* Under 8 bits, the second argument asks for a search for better bounds than a row's extremes. */
static void prepack(request *r, const slot *args, int bits) {
    const bevel_tensor *values = request_tensor(r, args[0], 2);
    if (request_covers(r, has_dtype(values, BEVEL_FLOAT32) && (bits == 8 || !args[1])))
        pack(r, values, bits, BEVEL_LAYOUT_TORCH);
}

static void unpack(request *r, const slot *args, int bits) {
    const bevel_tensor *rows = request_tensor(r, args[0], 2);
    const int64_t dim = (rows->shape[1] - scale_bytes(bits, BEVEL_LAYOUT_TORCH)) * (8 / bits);
    if (!request_covers(r, dim >= 1 && dim <= BEVEL_MAX_TABLE_DIM))
        return;
    const bevel_table table = bevel_packed_table(*rows, bits, BEVEL_LAYOUT_TORCH, dim);
    const bevel_tensor *out =
        request_output(r, 0, 2, (int64_t[]){rows->shape[0], dim}, BEVEL_FLOAT32);
    REQUEST_TRY(r, bevel_table_read(r->context, &table, out));
}

/* These take no index. */
static void guard_nothing(request *r, const slot *args) {}

static void prepack_8_bits(request *r, const slot *args) { prepack(r, args, 8); }
static void prepack_4_bits(request *r, const slot *args) { prepack(r, args, 4); }
static void prepack_2_bits(request *r, const slot *args) { prepack(r, args, 2); }
static void unpack_8_bits(request *r, const slot *args) { unpack(r, args, 8); }
static void unpack_4_bits(request *r, const slot *args) { unpack(r, args, 4); }
static void unpack_2_bits(request *r, const slot *args) { unpack(r, args, 2); }

SERVED_OPERATOR(prepack_8_bits, "quantized", "embedding_bag_byte_prepack", prepack_8_bits,
                guard_nothing, "T", "T");
SERVED_OPERATOR(prepack_4_bits, "quantized", "embedding_bag_4bit_prepack", prepack_4_bits,
                guard_nothing, "Tnnn", "T");
SERVED_OPERATOR(prepack_2_bits, "quantized", "embedding_bag_2bit_prepack", prepack_2_bits,
                guard_nothing, "Tnnn", "T");
SERVED_OPERATOR(unpack_8_bits, "quantized", "embedding_bag_byte_unpack", unpack_8_bits,
                guard_nothing, "T", "T");
SERVED_OPERATOR(unpack_4_bits, "quantized", "embedding_bag_4bit_unpack", unpack_4_bits,
                guard_nothing, "T", "T");
SERVED_OPERATOR(unpack_2_bits, "quantized", "embedding_bag_2bit_unpack", unpack_2_bits,
                guard_nothing, "T", "T");
