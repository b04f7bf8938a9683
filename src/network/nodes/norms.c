/* Normalizations. Variances are sums of squared deviations, so a large mean costs no accuracy.
 *
 * Two kinds are Bevel's own, for norms that were spelled out. In both, scale and bias are optional,
 * and broadcast as they do in Mul and Add.
 *
 *     Normalize(x, scale, bias)               a layer norm or an RMS norm over any `axes`
 *     NormalizeGroups(x, shape, scale, bias)  Reshape(InstanceNormalization(x as [N, groups, -1]),
 * shape)
 */
#include <math.h>

#include "network/activation.h"
#include "network/nodes/elementwise.h"
#include "network/nodes/reduce.h"
#include "network/row_chain.h"

enum { RESULT = BV_MOST_PROGRAM_INPUTS }; /* the source that is a program's first result */

static const bv_value absent;

static bevel_status read_epsilon(bv_planner *p, const bv_node *node, bv_value *epsilon) {
    return bv_known_value(p, BV_F32, 0, absent.view.shape,
                          &(float){bv_float_attribute(node, "epsilon", 1e-5F)}, epsilon);
}

static bevel_status deviation_from(bv_planner *p, const bv_node *node, const bv_value *variance,
                                   bv_value *out) {
    bv_value epsilon;
    BV_TRY(read_epsilon(p, node, &epsilon));
    BV_TRY(bv_apply(p, &(bv_application){"Add", BV_OPERANDS(variance, &epsilon)}, out));
    return bv_apply(p, &(bv_application){"Sqrt", BV_OPERANDS(out)}, out);
}

static bevel_status scale_and_shift(bv_planner *p, const bv_value *scale, const bv_value *bias,
                                    bv_value *x) {
    if (bv_is_given(scale))
        BV_TRY(bv_apply(p, &(bv_application){"Mul", BV_OPERANDS(x, scale)}, x));
    return bv_is_given(bias) ? bv_apply(p, &(bv_application){"Add", BV_OPERANDS(x, bias)}, x)
                             : BEVEL_OK;
}

/* Whether it is absent, or broadcasts to x and varies along those axes alone. */
static bool varies_only_along(const bv_value *parameter, const bv_view *x, unsigned axes) {
    const bv_view *v = &parameter->view;
    if (!bv_is_given(parameter))
        return true;
    bool fits = v->type == BV_F32 && v->ndim <= x->ndim;
    for (int own = 0, d = x->ndim - v->ndim; fits && own < v->ndim; own++, d++)
        fits = v->shape[own] == 1 || (axes >> d & 1 && v->shape[own] == x->shape[d]);
    return fits;
}

/* Such a parameter, dense over those axes. */
static bevel_status spread_along(bv_planner *p, const bv_value *parameter, const bv_view *x,
                                 unsigned axes, bv_value *out) {
    int64_t shape[BEVEL_MAX_DIMS] = {0};
    *out = absent;
    if (!bv_is_given(parameter))
        return BEVEL_OK;
    for (int d = 0; d < x->ndim; d++)
        shape[d] = axes >> d & 1 ? x->shape[d] : 1;
    BV_TRY(bv_broadcast(p, parameter, x->ndim, shape, out));
    return bv_in_order(p, out, NULL, out);
}

/* ---- Along lines ---- */

typedef struct line_step {
    bv_lines_plan lines;
    bool is_centered;
    float epsilon;
} line_step;

static bevel_status run_lines(bevel_context *context, const void *plan, const bv_view *o,
                              void *scratch) {
    const line_step *s = plan;
    bv_run_line_norm(context, &s->lines,
                     &(bv_line_norm){s->is_centered, s->epsilon, (float *)o[0].data,
                                     (float *)o[1].data, (float *)o[2].data, (float *)o[3].data,
                                     (float *)o[4].data, (float *)o[5].data});
    return BEVEL_OK;
}

static void run_rows(bevel_context *context, const void *plan, char *const *operands, int64_t rows,
                     void *scratch) {
    line_step s = *(const line_step *)plan;
    s.lines = bv_plan_some_rows(&s.lines, rows);
    bv_run_line_norm(context, &s.lines,
                     &(bv_line_norm){s.is_centered, s.epsilon, (float *)operands[0],
                                     (float *)operands[1], (float *)operands[2],
                                     (float *)operands[3]});
}

static bevel_status offer_rows(bv_planner *p, const line_step *s) {
    const bv_split_shape shape = s->lines.shape;
    const int64_t row_bytes = shape.count * (int64_t)sizeof(float);
    if (shape.inner != 1 || !bv_can_chain(p, shape.outer))
        return BEVEL_OK;
    return bv_offer_rows(p, &(bv_row_work){run_rows, BV_PLAN(*s), shape.outer,
                                           .strides = {row_bytes, 0, 0, row_bytes}, .result = 3});
}

/* The outputs after the first are the mean and the inverse of the standard deviation. */
static bevel_status normalize_lines(bv_planner *p, const bv_node *node, unsigned axes,
                                    bool is_centered, const bv_value *in, bv_value *out) {
    const bv_view *x = &in->view;
    const bv_value *scale = &in[1], *bias = node->input_count > 2 ? &in[2] : &absent;
    const bool takes_scale = bv_is_given(scale) && varies_only_along(scale, x, axes);
    const bool takes_bias = takes_scale && varies_only_along(bias, x, axes);
    bv_lined_value lined;
    bv_value scales, biases, moments[2] = {absent, absent};
    BV_TRY(bv_expect_type(p, in, BV_F32));
    BV_TRY(bv_line_up(p, in, axes, &lined));
    BV_TRY(spread_along(p, takes_scale ? scale : &absent, x, axes, &scales));
    BV_TRY(spread_along(p, takes_bias ? bias : &absent, x, axes, &biases));
    BV_TRY(bv_new_value(p, BV_F32, x->ndim, x->shape, lined.order, out));
    for (int i = 1; i < node->output_count; i++)
        BV_TRY(bv_new_value_per_line(p, &lined, BV_F32, &moments[i - 1]));
    const line_step s = {lined.plan, is_centered, bv_float_attribute(node, "epsilon", 1e-5F)};
    if (x->count > 0 || node->output_count > 1)
        BV_TRY(bv_emit(p, &(bv_step_spec){run_lines, BV_PLAN(s),
                                          BV_OPERANDS(&lined.value, &scales, &biases, out,
                                                      &moments[0], &moments[1])}));
    if (x->count > 0 && node->output_count == 1)
        BV_TRY(offer_rows(p, &s));
    if (node->output_count > 1)
        out[1] = moments[0];
    if (node->output_count > 2) {
        BV_TRY(deviation_from(p, node, &moments[1], &out[2]));
        BV_TRY(bv_apply(p, &(bv_application){"Reciprocal", BV_OPERANDS(&out[2])}, &out[2]));
    }
    return scale_and_shift(p, takes_scale ? &absent : scale, takes_bias ? &absent : bias, out);
}

static bevel_status plan_layer_norm(bv_planner *p, const bv_node *node, const bv_value *in,
                                    bv_value *out) {
    int axis;
    BV_TRY(bv_read_axis(p, in->view.ndim, bv_int_attribute(node, "axis", -1), &axis));
    return normalize_lines(p, node, bv_axes_from(axis, in->view.ndim), node->kind->variant, in,
                           out);
}

static bevel_status plan_normalize(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    const int64_t *listed, count = bv_ints_attribute(node, "axes", &listed);
    unsigned axes;
    BV_TRY(bv_read_axes(p, in->view.ndim, listed, (int)bv_min(count, BEVEL_MAX_DIMS + 1), &axes));
    return normalize_lines(p, node, axes, bv_int_attribute(node, "centered", 1), in, out);
}

/* A line of zeros stays as it is. */
static bevel_status plan_lp_norm(bv_planner *p, const bv_node *node, const bv_value *in,
                                 bv_value *out) {
    const int64_t order = bv_int_attribute(node, "p", 2);
    if (order != 1 && order != 2)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "p is %" PRId64 ", expected 1 or 2",
                       order);
    bv_value axis, norm, is_zero;
    BV_TRY(bv_expect_type(p, in, BV_FLOATS));
    BV_TRY(bv_known_value(p, BV_I64, 0, in->view.shape,
                          &(int64_t){bv_int_attribute(node, "axis", -1)}, &axis));
    BV_TRY(bv_apply(
        p, &(bv_application){order == 1 ? "ReduceL1" : "ReduceL2", BV_OPERANDS(in, &axis)}, &norm));
    BV_TRY(bv_cast_value(p, &norm, BV_BOOL, &is_zero));
    BV_TRY(bv_apply(p, &(bv_application){"Not", BV_OPERANDS(&is_zero)}, &is_zero));
    BV_TRY(bv_cast_value(p, &is_zero, in->view.type, &is_zero));
    BV_TRY(bv_apply(p, &(bv_application){"Add", BV_OPERANDS(&norm, &is_zero)}, &norm));
    return bv_apply(p, &(bv_application){"Div", BV_OPERANDS(in, &norm)}, out);
}

/* ---- By channel ---- */

static bv_instruction on_floats(bv_operation operation, int x, int y, int z) {
    return (bv_instruction){operation, .type = BV_F32, .result = BV_F32, .sources = {x, y, z}};
}

static void append_activation(bv_elementwise_program *program, bv_activation a) {
    const int count = program->instruction_count, x = count ? RESULT + count - 1 : 0;
    program->instructions[program->instruction_count++] =
        (bv_instruction){BV_OP_ACTIVATE, a.kind, a.alpha, a.beta, BV_F32, BV_F32, {x, x, x}};
}

/* activation((x - center) * factor + bias). */
static bevel_status transform(bv_planner *p, bv_activation activation,
                              const bv_value *const operands[4], bv_value *out) {
    bv_elementwise_program program = {
        4, 2, {on_floats(BV_OP_SUB, 0, 1, 0), on_floats(BV_OP_FMA, RESULT, 2, 3)}};
    if (activation.kind != BV_ACTIVATION_NONE)
        append_activation(&program, activation);
    return bv_apply_program(p, &program, operands, out);
}

/* From [C] to a shape that broadcasts along the channels of x. */
static bevel_status read_channels(bv_planner *p, const bv_value *vector, const bv_view *x,
                                  bv_value *out) {
    int64_t shape[BEVEL_MAX_DIMS] = {x->ndim > 1 ? x->shape[1] : 1};
    for (int d = 1; d < x->ndim; d++)
        shape[d] = 1;
    BV_TRY(bv_expect_type(p, vector, BV_F32));
    BV_TRY(bv_expect_shape(bv_context_of(p), &vector->view, 1, shape, "[C]"));
    return bv_reshape(p, vector, x->ndim > 1 ? x->ndim - 1 : 0, shape, out);
}

static bevel_status mean_by_channel(bv_planner *p, const bv_value *x, bv_value *mean) {
    int64_t others[BEVEL_MAX_DIMS] = {0};
    for (int d = 2; d < x->view.ndim; d++)
        others[d - 1] = d;
    bv_value axes;
    BV_TRY(bv_known_value(p, BV_I64, 1, (int64_t[]){bv_max(x->view.ndim - 1, 1)}, others, &axes));
    return bv_apply(p, &(bv_application){"ReduceMean", BV_OPERANDS(x, &axes)}, mean);
}

/* Replaces a mean or a variance by the batch's own. `running`, if not NULL, gets their blend. */
static bevel_status update_statistic(bv_planner *p, const bv_node *node, const bv_value *samples,
                                     bv_value *statistic, bv_value *running) {
    const bv_value old = *statistic;
    BV_TRY(mean_by_channel(p, samples, statistic));
    if (!running)
        return BEVEL_OK;
    bv_value momentum;
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){bv_float_attribute(node, "momentum", 0.9F)},
                          &momentum));
    BV_TRY(transform(p, (bv_activation){0},
                     (const bv_value *[]){&old, statistic, &momentum, statistic}, running));
    return bv_reshape(p, running, 1, &old.view.count, running);
}

/* Exporters use training_mode for weight standardization, as in NFNet and BiT. */
static bevel_status use_batch_statistics(bv_planner *p, const bv_node *node, const bv_value *x,
                                         bv_value *mean, bv_value *variance, bv_value *out) {
    bv_value squares;
    BV_TRY(update_statistic(p, node, x, mean, node->output_count > 1 ? &out[1] : NULL));
    BV_TRY(bv_apply(p, &(bv_application){"Sub", BV_OPERANDS(x, mean)}, &squares));
    BV_TRY(bv_apply(p, &(bv_application){"Mul", BV_OPERANDS(&squares, &squares)}, &squares));
    return update_statistic(p, node, &squares, variance, node->output_count > 2 ? &out[2] : NULL);
}

static bevel_status plan_batch_norm(bv_planner *p, const bv_node *node, const bv_value *in,
                                    bv_value *out) {
    enum { SCALE, BIAS, MEAN, VARIANCE };
    const bool is_training = bv_int_attribute(node, "training_mode", 0);
    if (!is_training && node->output_count > 1)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "only training_mode has running statistics as outputs");
    bv_activation activation;
    bv_value v[4], factor;
    BV_TRY(bv_read_activation(bv_context_of(p), node, &activation));
    BV_TRY(bv_expect_type(p, in, BV_F32));
    for (int i = 0; i < 4; i++)
        BV_TRY(read_channels(p, &in[1 + i], &in->view, &v[i]));
    if (is_training)
        BV_TRY(use_batch_statistics(p, node, in, &v[MEAN], &v[VARIANCE], out));
    BV_TRY(deviation_from(p, node, &v[VARIANCE], &factor));
    BV_TRY(bv_apply(p, &(bv_application){"Div", BV_OPERANDS(&v[SCALE], &factor)}, &factor));
    return transform(p, activation, (const bv_value *[]){in, &v[MEAN], &factor, &v[BIAS]}, out);
}

typedef struct group_step {
    int64_t channels, members; /* the channels in a group */
    float epsilon;
} group_step;

/* Pools the channels' means and variances over each group, and leaves factors for the variances. */
static bevel_status run_groups(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    const group_step *s = plan;
    const float *means = (float *)operands[0].data, *variances = (float *)operands[1].data,
                *scales = (float *)operands[2].data;
    float *centers = (float *)operands[3].data, *factors = (float *)operands[4].data;
    for (int64_t first = 0; first < operands->count; first += s->members) {
        const int64_t end = first + s->members, sample = first - first % s->channels;
        double mean = 0, variance = 0;
        for (int64_t i = first; i < end; i++)
            mean += means[i];
        mean /= (double)s->members;
        for (int64_t i = first; i < end; i++)
            variance += variances[i] + (means[i] - mean) * (means[i] - mean);
        const double factor = 1 / sqrt(variance / (double)s->members + s->epsilon);
        for (int64_t i = first; i < end; i++) {
            centers[i] = (float)mean;
            factors[i] = (float)(scales ? factor * scales[i - sample] : factor);
        }
    }
    return BEVEL_OK;
}

/* Moments are taken for each channel, so that channels-last needs no copy. `groups` divides the
 * channels, and `scale` and `bias` vary only along them. */
static bevel_status normalize_groups(bv_planner *p, const bv_node *node, int64_t groups,
                                     const bv_value *x, const bv_value *scale, const bv_value *bias,
                                     bv_activation activation, bv_value *out) {
    const bv_view *v = &x->view;
    BV_TRY(bv_expect_type(p, x, BV_F32));
    if (v->count == 0) {
        *out = *x;
        return BEVEL_OK;
    }
    bv_lined_value lined;
    bv_value means, variances, scales, centers, factors, shift = *bias;
    BV_TRY(bv_line_up(p, x, bv_axes_from(2, v->ndim), &lined));
    BV_TRY(bv_new_value_per_line(p, &lined, BV_F32, &means));
    BV_TRY(bv_new_value_per_line(p, &lined, BV_F32, &variances));
    const line_step moments = {lined.plan, true};
    BV_TRY(bv_emit(
        p, &(bv_step_spec){run_lines, BV_PLAN(moments),
                           BV_OPERANDS(&lined.value, NULL, NULL, NULL, &means, &variances)}));
    BV_TRY(bv_in_order(p, &means, NULL, &means));
    BV_TRY(bv_in_order(p, &variances, NULL, &variances));
    BV_TRY(spread_along(p, scale, v, 1 << 1, &scales));
    BV_TRY(bv_new_value(p, BV_F32, v->ndim, means.view.shape, NULL, &centers));
    BV_TRY(bv_new_value(p, BV_F32, v->ndim, means.view.shape, NULL, &factors));
    const group_step s = {v->shape[1], v->shape[1] / groups,
                          bv_float_attribute(node, "epsilon", 1e-5F)};
    BV_TRY(
        bv_emit(p, &(bv_step_spec){run_groups, BV_PLAN(s),
                                   BV_OPERANDS(&means, &variances, &scales, &centers, &factors)}));
    if (!bv_is_given(bias))
        BV_TRY(bv_known_value(p, BV_F32, 0, v->shape, &(float){0}, &shift));
    return transform(p, activation, (const bv_value *[]){&lined.value, &centers, &factors, &shift},
                     out);
}

/* Without `num_groups`, each channel is a group. */
static bevel_status plan_group_norm(bv_planner *p, const bv_node *node, const bv_value *in,
                                    bv_value *out) {
    bv_activation activation;
    bv_value scale, bias;
    BV_TRY(bv_read_activation(bv_context_of(p), node, &activation));
    BV_TRY(bv_expect_channels(p, in));
    const int64_t channels = in->view.shape[1],
                  groups = bv_int_attribute(node, "num_groups", bv_max(channels, 1));
    if (groups < 1 || channels % groups != 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "%" PRId64 " channels do not make %" PRId64 " groups", channels, groups);
    BV_TRY(read_channels(p, &in[1], &in->view, &scale));
    BV_TRY(read_channels(p, &in[2], &in->view, &bias));
    return normalize_groups(p, node, groups, in, &scale, &bias, activation, out);
}

static bevel_status plan_spelled_groups(bv_planner *p, const bv_node *node, const bv_value *in,
                                        bv_value *out) {
    const bv_view *x = &in->view;
    const int64_t groups = bv_int_attribute(node, "groups", 0);
    int64_t shape[BEVEL_MAX_DIMS];
    int ndim;
    bv_activation activation;
    BV_TRY(bv_read_activation(bv_context_of(p), node, &activation));
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, shape, &ndim));
    if (groups < 1)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "groups is %" PRId64 ", expected 1 or more", groups);
    if (ndim == x->ndim && ndim >= 2 && memcmp(shape, x->shape, ndim * sizeof *shape) == 0 &&
        x->shape[1] % groups == 0 && varies_only_along(&in[2], x, 1 << 1) &&
        varies_only_along(&in[3], x, 1 << 1))
        return normalize_groups(p, node, groups, in, &in[2], &in[3], activation, out);

    bv_value sizes, grouped;
    BV_TRY(bv_known_value(p, BV_I64, 1, &(int64_t){3}, (int64_t[]){0, groups, -1}, &sizes));
    BV_TRY(bv_apply(p, &(bv_application){"Reshape", BV_OPERANDS(in, &sizes)}, &grouped));
    BV_TRY(normalize_groups(p, node, groups, &grouped, &absent, &absent, (bv_activation){0}, out));
    BV_TRY(bv_apply(p,
                    &(bv_application){
                        "Reshape", BV_OPERANDS(out, &in[1]),
                        BV_ATTRIBUTES(BV_INT("allowzero", bv_int_attribute(node, "allowzero", 0)))},
                    out));
    BV_TRY(scale_and_shift(p, &in[2], &in[3], out));
    bv_elementwise_program program = {1};
    append_activation(&program, activation);
    return activation.kind == BV_ACTIVATION_NONE
               ? BEVEL_OK
               : bv_apply_program(p, &program, (const bv_value *[]){out}, out);
}

const bv_node_kind bv_norms_nodes[] = {
    {"LayerNormalization", plan_layer_norm, 2, 3, 3, "axis:int epsilon:float stash_type:int", true},
    {"RMSNormalization", plan_layer_norm, 2, 2, 1, "axis:int epsilon:float stash_type:int", false},
    {"Normalize", plan_normalize, 1, 3, 1, "axes:ints! centered:int epsilon:float"},
    {"LpNormalization", plan_lp_norm, 1, 1, 1, "axis:int p:int"},
    {"BatchNormalization", plan_batch_norm, 5, 5, 3,
     "epsilon:float momentum:float training_mode:int " BV_ACTIVATION_ATTRIBUTES},
    {"InstanceNormalization", plan_group_norm, 3, 3, 1, "epsilon:float " BV_ACTIVATION_ATTRIBUTES},
    {"GroupNormalization", plan_group_norm, 3, 3, 1,
     "num_groups:int! epsilon:float stash_type:int " BV_ACTIVATION_ATTRIBUTES},
    {"NormalizeGroups", plan_spelled_groups, 2, 4, 1,
     "groups:int! epsilon:float allowzero:int " BV_ACTIVATION_ATTRIBUTES},
    {0},
};
