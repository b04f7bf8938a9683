/* QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear. 8-bit codes with a scale for the
 * tensor or for each channel have vector kernels. Other types and blocks are compositions.
 *
 * With `multiplies`, QuantizeLinear may round x * (1 / scale), as torch does, and not x / scale. */
#include "quantized/quantize.h"

#include "dispatch/quantize_kernels.h"
#include "network/nodes/elementwise.h"
#include "network/qparams.h"
#include "quantized/choose.h"

enum { X, SCALE, ZERO_POINT };
enum { CODES = BV_BYTES | BV_I16 | BV_U16, FLOATS_PER_TASK = 16 << 10 };

/* ---- On the kernels ---- */

static bevel_status run_kernel(bevel_context *context, const void *argument,
                               const bv_view *operands, void *scratch) {
    bv_quantize_plan plan = *(const bv_quantize_plan *)argument;
    const bv_view *x = &operands[X], *out = &operands[ZERO_POINT + 1];
    bv_qparams qparams;
    if (operands[SCALE].data) { /* for the tensor, and perhaps new in each run */
        qparams = bv_load_qparams(x->type == BV_F32 ? out->type : x->type, &operands[SCALE],
                                  &operands[ZERO_POINT]);
        plan.qparams.scales = &qparams.scale;
        plan.qparams.zero_points = &qparams.zero_point;
    }
    if (x->type == BV_F32)
        bv_run_quantize(context, &plan, (const float *)x->data, (uint8_t *)out->data);
    else
        bv_run_dequantize(context, &plan, (const uint8_t *)x->data, (float *)out->data);
    return BEVEL_OK;
}

static bevel_status emit_per_tensor(bv_planner *p, const bv_value *x, const bv_value *in,
                                    bv_type codes, bool divides, const bv_value *out) {
    const bv_quantize_plan plan = {bv_quantize_kernels_for(bv_context_of(p)->tiers),
                                   {x->view.count, x->view.count, 1},
                                   {.divide = divides, .flip = bv_flip_of(codes)}};
    return bv_emit(p, &(bv_step_spec){run_kernel, BV_PLAN(plan),
                                      BV_OPERANDS(x, &in[SCALE], &in[ZERO_POINT], out)});
}

static bevel_status emit_per_channel(bv_planner *p, const bv_value *x, const bv_value *in, int axis,
                                     bv_type codes, const bv_value *out) {
    int order[BEVEL_MAX_DIMS], place = 0;
    bv_order_of(x, order);
    while (order[place] != axis)
        place++;
    const bv_value dense = bv_permuted(x, order);
    bv_channel_qparams qparams = {axis, bv_split_at(&dense.view, place), .divide = true};
    bv_quantize_plan plan;
    BV_TRY(bv_known_qparams(p, codes, &in[SCALE], &in[ZERO_POINT], &qparams));
    BV_TRY(bv_plan_quantize(bv_context_of(p), &qparams, codes, &plan));
    return bv_emit(p, &(bv_step_spec){run_kernel, BV_PLAN(plan), BV_OPERANDS(x, NULL, NULL, out)});
}

static bevel_status convert(bv_planner *p, const bv_value *in, int axis, bv_type to, bool divides,
                            bv_value *out) {
    const bv_type codes = to == BV_F32 ? in[X].view.type : to;
    int order[BEVEL_MAX_DIMS];
    bv_value x;
    bv_order_of(&in[X], order);
    BV_TRY(bv_in_order(p, &in[X], order, &x));
    BV_TRY(bv_new_value(p, to, x.view.ndim, x.view.shape, order, out));
    if (x.view.count == 0)
        return BEVEL_OK;
    return axis == BV_NO_AXIS ? emit_per_tensor(p, &x, in, codes, divides, out)
                              : emit_per_channel(p, &x, in, axis, codes, out);
}

/* ---- As compositions ---- */

/* A scale or a zero point, so that it broadcasts over x. */
static bevel_status spread(bv_planner *p, const bv_value *x, int axis, int64_t block,
                           bv_value *term) {
    if (block == 0) {
        int64_t shape[BEVEL_MAX_DIMS] = {term->view.count};
        for (int d = 1; d < x->view.ndim; d++)
            shape[d] = 1;
        return bv_reshape(p, term, axis == BV_NO_AXIS ? 0 : x->view.ndim - axis, shape, term);
    }
    bv_value zero, size, one, length, blocks;
    BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &(int64_t){0}, &zero));
    BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &x->view.shape[axis], &size));
    BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &(int64_t){1}, &one));
    BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &block, &length));
    BV_TRY(bv_apply(p, &(bv_application){"Range", BV_OPERANDS(&zero, &size, &one)}, &blocks));
    BV_TRY(bv_apply_binary(p, "Div", &blocks, &length, &blocks));
    return bv_apply(p,
                    &(bv_application){"Gather", BV_OPERANDS(term, &blocks),
                                      BV_ATTRIBUTES(BV_INT("axis", axis))},
                    term);
}

static bevel_status spread_terms(bv_planner *p, const bv_value *in, int axis, int64_t block,
                                 bv_value *scale, bv_value *zero_point) {
    *scale = in[SCALE];
    BV_TRY(spread(p, &in[X], axis, block, scale));
    if (!bv_is_given(&in[ZERO_POINT]))
        return bv_known_value(p, BV_F32, 0, NULL, &(float){0}, zero_point);
    BV_TRY(bv_cast_value(p, &in[ZERO_POINT], BV_F32, zero_point));
    return spread(p, &in[X], axis, block, zero_point);
}

static bevel_status compose_quantize(bv_planner *p, const bv_value *in, int axis, int64_t block,
                                     bv_type codes, bv_value *out) {
    const float span = codes & BV_BYTES ? 256 : 65536;
    const float lowest = codes & (BV_I8 | BV_I16) ? -span / 2 : 0;
    bv_value scale, zero_point;
    BV_TRY(spread_terms(p, in, axis, block, &scale, &zero_point));
    BV_TRY(bv_apply_binary(p, "Div", &in[X], &scale, out));
    BV_TRY(bv_apply(p, &(bv_application){"Round", BV_OPERANDS(out)}, out));
    BV_TRY(bv_apply_binary(p, "Add", out, &zero_point, out));
    BV_TRY(bv_apply_activation(p, (bv_activation){BV_ACTIVATION_CLAMP, lowest, lowest + span - 1},
                               out, out));
    return bv_cast_value(p, out, codes, out);
}

static bevel_status compose_dequantize(bv_planner *p, const bv_value *in, int axis, int64_t block,
                                       bv_value *out) {
    bv_value scale, zero_point;
    BV_TRY(spread_terms(p, in, axis, block, &scale, &zero_point));
    BV_TRY(bv_cast_value(p, &in[X], BV_F32, out));
    BV_TRY(bv_apply_binary(p, "Sub", out, &zero_point, out));
    return bv_apply_binary(p, "Mul", out, &scale, out);
}

/* ---- The nodes ---- */

/* Checks the scale and the zero point. Those of a whole tensor give no axis and a block of 0. */
static bevel_status read_granularity(bv_planner *p, const bv_node *node, const bv_value *in,
                                     bv_type codes, int *axis, int64_t *block) {
    bevel_context *context = bv_context_of(p);
    const bv_view *x = &in[X].view, *scale = &in[SCALE].view, *zero_point = &in[ZERO_POINT].view;
    BV_TRY(bv_expect_type(p, &in[SCALE], BV_F32));
    if (bv_is_given(&in[ZERO_POINT])) {
        BV_TRY(bv_expect_type(p, &in[ZERO_POINT], codes));
        if (scale->count != 1 || zero_point->count != 1)
            BV_TRY(bv_expect_shape(context, zero_point, scale->ndim, scale->shape,
                                   "the shape of the scale"));
    }
    *axis = BV_NO_AXIS;
    *block = scale->count == 1 ? 0 : bv_int_attribute(node, "block_size", 0);
    if (scale->count == 1)
        return BEVEL_OK;
    BV_TRY(bv_read_axis(p, x->ndim, bv_int_attribute(node, "axis", 1), axis));
    if (*block == 0)
        return bv_expect_shape(context, scale, 1, &x->shape[*axis], "the size along the axis");
    if (*block < 0 || *block > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "block_size is %" PRId64, *block);
    bevel_shape blocks = bv_shape_of(x);
    blocks.sizes[*axis] = bv_ceil_div(blocks.sizes[*axis], *block);
    return bv_expect_shape(context, scale, blocks.ndim, blocks.sizes, "one for each block");
}

static bool suits_kernels(const bv_value *in, bv_type codes, int axis, int64_t block) {
    return codes & BV_BYTES && block == 0 &&
           (axis == BV_NO_AXIS || bv_are_known(&in[SCALE], &in[ZERO_POINT]));
}

/* `otherwise` without the attribute. */
static bevel_status read_output_type(bv_planner *p, const bv_node *node, unsigned types,
                                     bv_type otherwise, bv_type *type) {
    const int64_t wanted = bv_int_attribute(node, "output_dtype", 0);
    *type = wanted ? bv_cast_type(wanted) : otherwise;
    if (*type & types)
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_TYPE,
                   "output_dtype is ONNX's type %" PRId64 ", which is not supported", wanted);
}

static bevel_status plan_quantize(bv_planner *p, const bv_node *node, const bv_value *given,
                                  bv_value *out) {
    bv_value in[] = {given[X], given[SCALE], given[ZERO_POINT]};
    bv_type codes = BV_U8;
    int axis;
    int64_t block;
    if (bv_is_given(&in[ZERO_POINT])) {
        BV_TRY(bv_expect_type(p, &in[ZERO_POINT], CODES));
        codes = in[ZERO_POINT].view.type;
    }
    BV_TRY(read_output_type(p, node, CODES, codes, &codes));
    BV_TRY(bv_expect_type(p, &in[X], BV_F32 | BV_HALVES | BV_I32));
    BV_TRY(bv_cast_value(p, &in[X], BV_F32, &in[X]));
    BV_TRY(read_granularity(p, node, in, codes, &axis, &block));
    const bool divides = !bv_int_attribute(node, "multiplies", 0);
    return suits_kernels(in, codes, axis, block) ? convert(p, in, axis, codes, divides, out)
                                                 : compose_quantize(p, in, axis, block, codes, out);
}

static bevel_status plan_dequantize(bv_planner *p, const bv_node *node, const bv_value *in,
                                    bv_value *out) {
    const bv_type codes = in[X].view.type;
    bv_type type;
    int axis;
    int64_t block;
    BV_TRY(bv_expect_type(p, &in[X], CODES | BV_I32));
    BV_TRY(read_output_type(p, node, BV_F32 | BV_HALVES, BV_F32, &type));
    BV_TRY(read_granularity(p, node, in, codes, &axis, &block));
    BV_TRY(suits_kernels(in, codes, axis, block) ? convert(p, in, axis, BV_F32, true, out)
                                                 : compose_dequantize(p, in, axis, block, out));
    return bv_cast_value(p, out, type, out);
}

/* ---- DynamicQuantizeLinear ---- */

typedef struct range_job {
    const bv_quantize_kernels *kernels;
    const bv_view *x;
    bv_value_range *ranges; /* of each task */
} range_job;

static void find_range(void *argument, int64_t task, int worker) {
    const range_job *job = argument;
    const int64_t first = task * FLOATS_PER_TASK;
    job->ranges[task] = job->kernels->range((const float *)job->x->data + first,
                                            bv_min(job->x->count - first, FLOATS_PER_TASK));
}

static bevel_status run_choice(bevel_context *context, const void *kernels, const bv_view *operands,
                               void *scratch) {
    range_job job = {kernels, &operands[X], scratch};
    const int64_t count = operands[X].count, tasks = bv_ceil_div(count, FLOATS_PER_TASK);
    bv_parallel(context, bv_workers(context, count, 2 * FLOATS_PER_TASK), tasks, find_range, &job);
    bv_value_range all = {0, 0, true};
    for (const bv_value_range *part = job.ranges; part < job.ranges + tasks; part++)
        all = (bv_value_range){fminf(all.low, part->low), fmaxf(all.high, part->high),
                               all.finite && part->finite};
    const bv_qparams chosen = bv_choose_dynamically(all);
    *(float *)operands[SCALE].data = chosen.scale;
    *(uint8_t *)operands[ZERO_POINT].data = (uint8_t)chosen.zero_point;
    return BEVEL_OK;
}

static bevel_status plan_dynamic(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    int order[BEVEL_MAX_DIMS];
    bv_value terms[3];
    BV_TRY(bv_expect_type(p, in, BV_F32));
    bv_order_of(in, order);
    BV_TRY(bv_in_order(p, in, order, &terms[X]));
    BV_TRY(bv_new_value(p, BV_F32, 0, NULL, NULL, &terms[SCALE]));
    BV_TRY(bv_new_value(p, BV_U8, 0, NULL, NULL, &terms[ZERO_POINT]));
    const int64_t tasks = bv_ceil_div(in->view.count, FLOATS_PER_TASK);
    BV_TRY(bv_emit(p, &(bv_step_spec){run_choice, bv_quantize_kernels_for(bv_context_of(p)->tiers),
                                      .scratch = tasks * (int64_t)sizeof(bv_value_range),
                                      BV_OPERANDS(&terms[X], &terms[SCALE], &terms[ZERO_POINT])}));
    for (int i = SCALE; i < node->output_count; i++)
        out[i] = terms[i];
    return convert(p, terms, BV_NO_AXIS, BV_U8, true, out);
}

#define GRANULARITY "axis:int block_size:int output_dtype:int"

const bv_node_kind bv_quantize_nodes[] = {
    {"DequantizeLinear", plan_dequantize, 2, 3, 1, GRANULARITY},
    {"DynamicQuantizeLinear", plan_dynamic, 1, 1, 3},
    {"QuantizeLinear", plan_quantize, 2, 3, 1,
     GRANULARITY " precision:int saturate:int multiplies:int"},
    {0},
};
