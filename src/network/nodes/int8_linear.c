/* Int8Linear, which int8/linear.h describes. */
#include "network/activation.h"
#include "network/int8/linear.h"
#include "network/linear_rows.h"
#include "network/packing.h"
#include "network/row_chain.h"
#include "quantized/layers/linear.h"

enum {
    X = BV_INT8_LINEAR_X,
    WEIGHTS = BV_INT8_LINEAR_WEIGHTS,
    SCALES = BV_INT8_LINEAR_SCALES,
    BIAS = BV_INT8_LINEAR_BIAS,
    RESIDUAL = BV_INT8_LINEAR_RESIDUAL,
    ZERO_POINTS = BV_INT8_LINEAR_ZERO_POINTS,
    X_SCALE = BV_INT8_LINEAR_X_SCALE,
    X_ZERO_POINT = BV_INT8_LINEAR_X_ZERO_POINT,
    OUT_SCALE = BV_INT8_LINEAR_OUT_SCALE,
    OUT_ZERO_POINT = BV_INT8_LINEAR_OUT_ZERO_POINT,
    ROTATION = BV_INT8_LINEAR_ROTATION,
};

/* ---- Weights ---- */

enum { IS_UNPAIRED }; /* a packing's one choice */

static bv_int8_use use_of(const bv_pack_request *request) {
    return request->is_brief || request->choices[IS_UNPAIRED] ? BV_FOR_KEEPING : BV_FOR_STREAMING;
}

/* Its operands are the weights, the scales, the zero points and the bias. */
static bevel_status pack(bevel_context *context, const bv_pack_request *request, void **packed) {
    const bv_view *codes = request->operands, *scales = codes + 1, *zero_points = codes + 2,
                  *bias = codes + 3;
    const int64_t columns = codes->shape[0];
    const uint8_t *given_zero_points = NULL;
    const float *given_scales = NULL;
    float *column_scales;
    int32_t *column_zero_points;
    bv_qweights weights = {.type = codes->type, .columns = columns, .depth = codes->shape[1]};
    if (scales->type)
        BV_TRY(bv_read(context, scales, BV_F32, &given_scales));
    if (zero_points->type)
        BV_TRY(bv_read(context, zero_points, codes->type, &given_zero_points));
    if (bias->type)
        BV_TRY(bv_read(context, bias, BV_F32, &weights.bias));
    BV_TRY(bv_scratch_take(context, columns, sizeof(float), &column_scales));
    BV_TRY(bv_scratch_take(context, columns, sizeof(int32_t), &column_zero_points));
    for (int64_t n = 0; n < columns; n++) {
        column_scales[n] = given_scales ? given_scales[n % scales->count] : 1;
        column_zero_points[n] =
            (given_zero_points ? given_zero_points[n % zero_points->count] : 0) ^
            bv_flip_of(codes->type);
    }
    weights.qparams =
        (bv_channel_qparams){.axis = 0, .scales = column_scales, .zero_points = column_zero_points};
    BV_TRY(bv_read_signed_codes(context, codes, &weights.codes));
    return bv_linear_make(context, &weights, 1, use_of(request), request->allocator,
                          (bevel_linear **)packed);
}

/* Its operands are the codes, the scales, the terms and the bias. */
static bevel_status pack_rotated(bevel_context *context, const bv_pack_request *request,
                                 void **packed) {
    const bv_view *o = request->operands;
    return bv_rotated_linear_make(context, &o[0], &o[1], &o[2], o[3].type ? &o[3] : NULL,
                                  use_of(request), request->allocator, (bevel_linear **)packed);
}

/* Unless it is left out. */
static bevel_status expect_count(bv_planner *p, const bv_value *x, unsigned types, int64_t count,
                                 int64_t other_count) {
    if (!bv_is_given(x))
        return BEVEL_OK;
    if (x->view.count != count && x->view.count != other_count)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "'%.100s' has %" PRId64 " elements, expected %" PRId64, x->view.name,
                       x->view.count, count);
    return bv_expect_type(p, x, types);
}

static bevel_status read_weights(bv_planner *p, const bv_value *in, const bevel_linear **linear) {
    const bv_view *weights = &in[WEIGHTS].view;
    const bool is_rotated = bv_is_given(&in[ROTATION]);
    BV_TRY(bv_expect_type(p, &in[WEIGHTS], BV_BYTES));
    BV_TRY(bv_expect_ndim(bv_context_of(p), weights, 2, "[N, K]"));
    const int64_t columns = weights->shape[0];
    BV_TRY(expect_count(p, &in[SCALES], BV_F32, columns, 1));
    BV_TRY(expect_count(p, &in[ZERO_POINTS], weights->type, columns, 1));
    BV_TRY(expect_count(p, &in[BIAS], BV_F32, columns, columns));
    if (is_rotated && (in[X].view.type != BV_F32 || bv_is_given(&in[ZERO_POINTS])))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "a rotated layer takes floats, and has no zero points");
    bv_packing packing = {is_rotated ? pack_rotated : pack,
                          BV_OPERANDS(&in[WEIGHTS], &in[SCALES],
                                      &in[is_rotated ? ROTATION : ZERO_POINTS], &in[BIAS])};
    BV_TRY(bv_pack_once(p, &packing, linear));
    /* One or two rows are bound by the weights' bytes, of which pairing adds up to 40%. */
    packing.choices[IS_UNPAIRED] = (*linear)->weights.paired_steps > 0 && !is_rotated &&
                                   in[X].view.count <= 2 * weights->shape[1];
    return packing.choices[IS_UNPAIRED] ? bv_pack_once(p, &packing, linear) : BEVEL_OK;
}

static bevel_status expect_features(bv_planner *p, const bv_view *x, int64_t features) {
    if (x->ndim > 0 && x->shape[x->ndim - 1] == features)
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                   "'%.100s' has shape %s, expected %" PRId64 " features", x->name,
                   bv_shape_text(x->ndim, x->shape).letters, features);
}

/* ---- The layer ---- */

/* Either may be NULL. */
static bv_qparams qparams_at(const float *scale, const void *zero_point, bv_type type) {
    return bv_qparams_of(scale ? *scale : 1,
                         (zero_point ? *(const uint8_t *)zero_point : 0) ^ bv_flip_of(type), 0);
}

static bevel_status run(bevel_context *context, const void *argument, const bv_view *operands,
                        void *scratch) {
    const bv_qlinear_plan *plan = argument;
    bv_qlinear_plan for_codes;
    if (operands[0].type != BV_F32) {
        for_codes = *plan;
        bv_set_qlinear_qparams(&for_codes, qparams_at((const float *)operands[3].data,
                                                      operands[4].data, operands[0].type));
        plan = &for_codes;
    }
    bv_run_qlinear(
        context, plan,
        (bv_qlinear_operands){operands[0].data, (const float *)operands[1].data, operands[2].data},
        scratch);
    return BEVEL_OK;
}

static void run_rows(bevel_context *context, const void *argument, char *const *operands,
                     int64_t rows, void *scratch) {
    bv_qlinear layer = *(const bv_qlinear *)argument;
    bv_qlinear_plan plan;
    layer.rows = rows;
    bv_plan_qlinear(context, &layer, &plan);
    bv_run_qlinear(context, &plan,
                   (bv_qlinear_operands){operands[0], (const float *)operands[1], operands[2]},
                   scratch);
}

/* In a chain each worker reads all the weights, where otherwise they share them out. The faster the
 * kernel and the less likely they are to be in L3, the more rows it takes to hide that. */
static bool repays_chain(const bevel_context *context, const bevel_linear *linear, int64_t rows) {
    const int64_t width = bv_min(linear->out_features, linear->in_features);
    const bool is_small = width <= 512 && linear->out_features * linear->in_features <= 1 << 20;
    const bool is_fast = linear->weights.gemm->is_vnni;
    const int64_t fewest = is_small ? (is_fast ? BV_FEWEST_CHAINED_ROWS : 8) : is_fast ? 32 : 16;
    return rows >= fewest * context->threads;
}

static bevel_status emit(bv_planner *p, bv_qlinear layer, const bv_linear_rows *r,
                         const bv_value *in) {
    bv_qlinear_plan plan;
    layer.rows = r->rows;
    layer.x_stride = r->x_stride;
    layer.residual_stride = r->residual_stride;
    bv_plan_qlinear(bv_context_of(p), &layer, &plan);
    BV_TRY(bv_emit(p, &(bv_step_spec){run, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(&r->x, &r->residual, &r->y, &in[X_SCALE],
                                                  &in[X_ZERO_POINT])}));
    if (layer.options.x.type != BV_F32 || layer.options.out.type != BV_F32 ||
        !bv_can_chain(p, r->rows) || !repays_chain(bv_context_of(p), layer.linear, r->rows))
        return BEVEL_OK;
    const int64_t size = sizeof(float);
    layer.rows = BV_MOST_CHAINED_ROWS;
    layer.is_one_block = true;
    bv_plan_qlinear(bv_context_of(p), &layer, &plan);
    return bv_offer_rows(p, &(bv_row_work){run_rows,
                                           BV_PLAN(layer),
                                           r->rows,
                                           plan.scratch,
                                           {r->x_stride * size, r->residual_stride * size,
                                            layer.linear->out_features * size},
                                           .result = 2,
                                           .is_layer = true,
                                           .is_fast = layer.linear->weights.gemm->is_vnni});
}

/* Only a clamp can come between the sums and codes that the epilogue makes. */
static bevel_status choose_result(bv_planner *p, const bv_value *in, bv_qlinear *layer) {
    const bv_activation activation = layer->activation;
    bv_qgemm_options *options = &layer->options;
    options->out.type = bv_is_given(&in[SCALES]) ? BV_F32 : BV_I32;
    if (options->out.type == BV_I32 &&
        (in[X].view.type == BV_F32 || bv_is_given(&in[BIAS]) || bv_is_given(&in[RESIDUAL]) ||
         bv_is_given(&in[OUT_SCALE]) || activation.kind != BV_ACTIVATION_NONE))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "without scales, it can only multiply codes");
    BV_TRY(expect_count(p, &in[OUT_SCALE], BV_F32, 1, 1));
    BV_TRY(expect_count(p, &in[OUT_ZERO_POINT], BV_BYTES, 1, 1));
    if (!bv_is_given(&in[OUT_SCALE]) || bv_is_given(&in[RESIDUAL]) || layer->linear->rotate ||
        activation.kind > BV_ACTIVATION_CLAMP || !(activation.alpha <= activation.beta))
        return BEVEL_OK;
    const float *scale;
    const void *zero_point = NULL;
    BV_TRY(bv_contents(p, &in[OUT_SCALE], &scale));
    if (!bv_is_usable_scale(*scale))
        return BEVEL_OK;
    if (bv_is_given(&in[OUT_ZERO_POINT]))
        BV_TRY(bv_contents(p, &in[OUT_ZERO_POINT], &zero_point));
    options->out.type = zero_point ? in[OUT_ZERO_POINT].view.type : BV_U8;
    options->out.qparams = qparams_at(scale, zero_point, options->out.type);
    if (activation.kind == BV_ACTIVATION_CLAMP) {
        options->low = activation.alpha;
        options->high = activation.beta;
    }
    return BEVEL_OK;
}

static bevel_status plan_int8_linear(bv_planner *p, const bv_node *node, const bv_value *in,
                                     bv_value *out) {
    bv_qlinear layer = {.options = {.x.type = in[X].view.type, .low = -INFINITY, .high = INFINITY}};
    BV_TRY(bv_expect_type(p, &in[X], bv_is_given(&in[X_SCALE]) ? BV_BYTES : BV_BYTES | BV_F32));
    BV_TRY(expect_count(p, &in[X_SCALE], BV_F32, 1, 1));
    BV_TRY(expect_count(p, &in[X_ZERO_POINT], in[X].view.type & BV_BYTES, 1, 1));
    BV_TRY(read_weights(p, in, &layer.linear));
    BV_TRY(expect_features(p, &in[X].view, layer.linear->in_features));
    BV_TRY(bv_read_activation(bv_context_of(p), node, &layer.activation));
    BV_TRY(choose_result(p, in, &layer));

    bv_linear_rows r;
    BV_TRY(bv_lay_out_linear(p, node, &in[X], &in[BIAS], &in[RESIDUAL], layer.options.out.type,
                             layer.linear->out_features, &r, out));
    BV_TRY(emit(p, layer, &r, in));
    BV_TRY(bv_add_broadcast_residual(p, &r, &in[RESIDUAL], out));
    if (!bv_is_given(&in[OUT_SCALE]) || layer.options.out.type != BV_F32)
        return BEVEL_OK;
    return bv_apply(
        p,
        &(bv_application){"QuantizeLinear", BV_OPERANDS(out, &in[OUT_SCALE], &in[OUT_ZERO_POINT])},
        out);
}

const bv_node_kind bv_int8_linear_nodes[] = {
    {"Int8Linear", plan_int8_linear, 2, BV_INT8_LINEAR_INPUTS, 1,
     "perm:ints " BV_ACTIVATION_ATTRIBUTES},
    {0},
};
