/* Recognises the rotated layer of quantized/rotation.h, as Bevel exports it. With z in groups of
 * 32:
 *
 *     z = across (Pad(x * factors + shifts) within)
 *     step = Max(max |z| / 127, Sqrt(max (z z) halves) / 202, 2^-120), or for precise codes
 *            Max(max |z| / 127, 2^-120)
 *     y = MatMulInteger(Round(z / step) + 128, codes, 128) * scales * step + ReduceSum(x * means)
 *
 * Every constant is checked, so a file that only looks like this keeps its own meaning. */
#include "dispatch/rotate_kernels.h"
#include "network/nodes/elementwise.h"
#include "network/passes/quantized.h"
#include "network/passes/scalars.h"
#include "quantized/rotation.h"

enum { GROUP = BV_BOUNDED_GROUP };

/* That input of the node that makes the edge. NULL unless the node is of that kind, so calls nest.
 */
static bv_edge *input_of(const bv_edge *edge, const char *kind, int index) {
    return edge && bv_is_kind(edge->producer, kind) ? bv_input_or_null(edge->producer, index)
                                                    : NULL;
}

/* Input 0, if input 1 is that scalar. */
static bv_edge *beside(const bv_edge *edge, const char *kind, float scalar) {
    return bv_is_scalar_of(input_of(edge, kind, 1), scalar) ? input_of(edge, kind, 0) : NULL;
}

static const bv_view *dense_constant(const bv_edge *edge, bv_type type, int ndim) {
    const bv_view *v = edge ? edge->constant : NULL;
    return v && v->type == type && v->ndim == ndim && bv_is_dense(v) ? v : NULL;
}

/* Input 0, if input 1 is a list of `zeros` zeros and then these. */
static bv_edge *with_list(const bv_edge *edge, const char *kind, int64_t zeros, int count,
                          const int64_t *last) {
    const bv_view *list = dense_constant(input_of(edge, kind, 1), BV_I64, 1);
    if (!list || zeros < 0 || list->count != zeros + count ||
        bv_int_attribute(edge->producer, "allowzero", 0))
        return NULL;
    for (int64_t i = 0; i < list->count; i++)
        if (((const int64_t *)list->data)[i] != (i < zeros ? 0 : last[i - zeros]))
            return NULL;
    return input_of(edge, kind, 0);
}

static bv_edge *cast_from(const bv_edge *edge, bv_type type) {
    bv_edge *x = input_of(edge, "Cast", 0);
    return x && bv_cast_type(bv_int_attribute(edge->producer, "to", 0)) == type ? x : NULL;
}

static bv_edge *largest_of(const bv_edge *edge) {
    bv_edge *x = with_list(edge, "ReduceMax", 0, 2, (int64_t[]){-2, -1});
    return x && !bv_int_attribute(edge->producer, "keepdims", 1) ? x : NULL;
}

static const float *matrix_of(const bv_edge *edge, int64_t rows, int64_t columns) {
    const bv_view *v = dense_constant(edge, BV_F32, 2);
    return v && v->shape[0] == rows && v->shape[1] == columns ? (const float *)v->data : NULL;
}

static bool is_norm_of(const bv_edge *step, const bv_edge *z) {
    const bv_edge *norm = beside(step, "Mul", 1 / (BV_MOST_ACTIVATION_NORM - 2.F));
    const bv_edge *sums = largest_of(input_of(norm, "Sqrt", 0));
    const bv_edge *squares = input_of(sums, "MatMul", 0);
    const float *halves = matrix_of(input_of(sums, "MatMul", 1), GROUP, 2);
    for (int i = 0; halves && i < 2 * GROUP; i++)
        if (halves[i] != (float)(i / 4 % 2 == i % 2))
            return false;
    return halves && input_of(squares, "Mul", 0) == z && input_of(squares, "Mul", 1) == z;
}

static bool is_step_of(const bv_edge *step, const bv_edge *z, bool *is_precise) {
    const bv_edge *largest = with_list(step, "Unsqueeze", 0, 1, (int64_t[]){-1});
    const bv_edge *peak = beside(input_of(largest, "Max", 0), "Mul", 1.F / 127);
    if (!z || input_of(largest_of(peak), "Abs", 0) != z)
        return false;
    const int count = largest->producer->input_count;
    *is_precise = count == 2;
    return bv_is_scalar_of(input_of(largest, "Max", count - 1), 0x1p-120) &&
           (*is_precise || (count == 3 && is_norm_of(input_of(largest, "Max", 1), z)));
}

/* Whether the matrix has every so many rows and columns of the rotation of that depth. */
static bevel_status is_rotation(bevel_context *context, const bv_edge *edge, int64_t depth,
                                int64_t stride, bool *is_so) {
    const int64_t side = depth / stride;
    const float *matrix = matrix_of(edge, side, side);
    float *ones, *zeros, *unit, *row;
    BV_TRY(bv_scratch_take(context, depth, sizeof(float), &ones));
    BV_TRY(bv_scratch_take_zeroed(context, depth, sizeof(float), &zeros));
    BV_TRY(bv_scratch_take_zeroed(context, depth, sizeof(float), &unit));
    BV_TRY(bv_scratch_take(context, bv_rotated_room(depth), sizeof(float), &row));
    for (int64_t k = 0; k < depth; k++)
        ones[k] = 1;
    *is_so &= matrix != NULL;
    for (int64_t i = 0; matrix && i < side && *is_so; i++) {
        unit[i * stride] = 1;
        bv_rotate_kernels_for(context->tiers)
            ->rotate(&(bv_rotation){depth, ones, zeros}, unit, row);
        unit[i * stride] = 0;
        for (int64_t j = 0; j < side; j++)
            *is_so &= matrix[i * side + j] == row[j * stride];
    }
    return BEVEL_OK;
}

/* Finds x and the terms, from the rows that are rotated and the sum that is added to the result. */
static bool read_terms(const bv_edge *rows, const bv_edge *offset, int64_t leading, int64_t depth,
                       bv_edge **x, const bv_view *terms[BV_ROTATION_TERMS]) {
    const bv_edge *weighted = with_list(offset, "ReduceSum", 0, 1, (int64_t[]){-1});
    const bv_view *means = dense_constant(input_of(weighted, "Mul", 1), BV_F32, 1);
    if (!rows || !means || bv_rotated_depth(means->count) != depth ||
        !bv_int_attribute(offset->producer, "keepdims", 1))
        return false;
    if (means->count < depth) {
        const bv_node *pad = rows->producer;
        rows = with_list(rows, "Pad", 2 * leading + 1, 1, (int64_t[]){depth - means->count});
        if (!rows || pad->input_count > 2 ||
            strcmp(bv_text_attribute(pad, "mode", "constant"), "constant") != 0)
            return false;
    }
    const bv_edge *scaled = input_of(rows, "Add", 0);
    terms[BV_FACTORS] = dense_constant(input_of(scaled, "Mul", 1), BV_F32, 1);
    terms[BV_SHIFTS] = dense_constant(input_of(rows, "Add", 1), BV_F32, 1);
    terms[BV_MEANS] = means;
    *x = input_of(scaled, "Mul", 0);
    for (int i = 0; i < BV_ROTATION_TERMS; i++)
        if (!terms[i] || terms[i]->count != means->count)
            return false;
    return *x == input_of(weighted, "Mul", 0);
}

/* Codes that could saturate other runtimes' 16-bit sums come as uint8. */
static bool has_middle_zero_points(const bv_node *product) {
    const bv_edge *of_codes = bv_input_or_null(product, 3);
    return bv_is_scalar_of(bv_input_or_null(product, 2), 128) &&
           (product->inputs[1]->constant->type == BV_U8 ? bv_is_scalar_of(of_codes, 128)
                                                        : !of_codes);
}

static bevel_status as_signed(const bv_rewriter *r, const bv_node *product, bv_edge **codes) {
    *codes = product->inputs[1];
    if ((*codes)->constant->type == BV_I8)
        return BEVEL_OK;
    BV_TRY(bv_evaluate(r, &(bv_node_spec){"BitwiseXor", BV_INPUTS(*codes, product->inputs[3])},
                       codes));
    if (*codes)
        (*codes)->constant->type = BV_I8;
    return BEVEL_OK;
}

bevel_status bv_read_rotated_layer(const bv_rewriter *r, const bv_node *product,
                                   bv_rotated_layer *layer) {
    const bv_view *codes = product->inputs[1]->constant;
    const bv_node *last = product;
    *layer = (bv_rotated_layer){0};
    for (int i = 0; i < 4 && last; i++)
        last = bv_only_user(last);
    if (!last || !codes || !(codes->type & BV_BYTES) || codes->ndim != 2 || codes->count == 0 ||
        codes->shape[0] > BV_MOST_ROTATED_DEPTH || !has_middle_zero_points(product))
        return BEVEL_OK;
    const bv_edge *y = input_of(last->outputs[0], "Add", 0), *scaled = input_of(y, "Mul", 0);
    bv_edge *scales = input_of(scaled, "Mul", 1);
    if (cast_from(input_of(scaled, "Mul", 0), BV_F32) != product->outputs[0] ||
        !dense_constant(scales, BV_F32, 1) || scales->constant->count != codes->shape[1])
        return BEVEL_OK;

    const bv_edge *step = input_of(y, "Mul", 1);
    const bv_edge *steps =
        input_of(beside(cast_from(product->inputs[0], BV_U8), "Add", 128), "Round", 0);
    const bv_edge *joined = input_of(steps, "Mul", 0);
    const bv_view *shape = dense_constant(input_of(joined, "Reshape", 1), BV_I64, 1);
    const int64_t depth = codes->shape[0], leading = shape ? shape->count - 1 : 0;
    const bv_edge *z = with_list(joined, "Reshape", leading, 1, (int64_t[]){-1});
    const bv_edge *mixed = input_of(z, "MatMul", 1);
    const bv_edge *rows =
        with_list(input_of(mixed, "MatMul", 0), "Reshape", leading, 2, (int64_t[]){-1, GROUP});
    const bv_view *terms[BV_ROTATION_TERMS];
    bv_edge *x;
    bool is_precise = false;
    if (input_of(input_of(steps, "Mul", 1), "Reciprocal", 0) != step ||
        !is_step_of(step, z, &is_precise) ||
        !read_terms(rows, last->inputs[1], leading, depth, &x, terms))
        return BEVEL_OK;
    bool rotates = true;
    BV_TRY(is_rotation(r->context, input_of(mixed, "MatMul", 1), GROUP, 1, &rotates));
    BV_TRY(is_rotation(r->context, input_of(z, "MatMul", 0), depth, GROUP, &rotates));
    bv_edge *signed_codes = NULL;
    if (rotates)
        BV_TRY(as_signed(r, product, &signed_codes));
    if (!signed_codes || bv_are_codes_precise(signed_codes->constant, 0) != is_precise)
        return BEVEL_OK;

    const int64_t features = terms[0]->count, bytes = features * (int64_t)sizeof(float);
    *layer = (bv_rotated_layer){x, signed_codes, scales, .last = (bv_node *)last};
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 2,
                           (int64_t[]){BV_ROTATION_TERMS, features}, &layer->terms));
    for (int i = 0; i < BV_ROTATION_TERMS; i++)
        memcpy(layer->terms->constant->data + i * bytes, terms[i]->data, bytes);
    return BEVEL_OK;
}
