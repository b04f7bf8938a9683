/* The kinds that passes/attention.c makes: FusedAttention, which fused_attention.h describes, and
 *
 *     TransposeMatrices(x, merged, shape) = Reshape(Transpose(Reshape(x, merged), [0, 2, 1]),
 * shape) ZeroProduct(a, b) has the shape of MatMul(a, b), and takes no memory.
 */
#include "network/fused_attention.h"

#include <math.h>

#include "network/attention.h"

/* The steps still to be taken. */
typedef struct program {
    const int64_t *step, *end;
    const bv_value *operand;
} program;

static void advance(program *rest) { rest->operand += bv_score_step_operands(*rest->step++); }

static bevel_status reshape(bv_planner *p, const bv_value *shape, bool allows_zero, bv_value *x) {
    return bv_apply(p,
                    &(bv_application){"Reshape", BV_OPERANDS(x, shape),
                                      BV_ATTRIBUTES(BV_INT("allowzero", allows_zero))},
                    x);
}

/* One element under any shape, which any Reshape takes without a copy. */
static bevel_status stand_in(bv_planner *p, int ndim, const int64_t *shape, bv_value *out) {
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){0}, out));
    return bv_broadcast(p, out, ndim, shape, out);
}

static bevel_status stand_in_for_product(bv_planner *p, const bv_value *a, const bv_value *b,
                                         bv_value *out) {
    bevel_shape shape;
    BV_TRY(bv_shape_of_product(p, a, b, &shape));
    return stand_in(p, shape.ndim, shape.sizes, out);
}

static bool has_same_shape(const bv_view *a, const bv_view *b) {
    return a->ndim == b->ndim && memcmp(a->shape, b->shape, a->ndim * sizeof *a->shape) == 0;
}

/* NaN unless it is one known float, which would add no dimensions to `other`. */
static float number_in(bv_planner *p, const bv_value *x, const bv_value *other) {
    double number;
    const bool is_number = x->view.type == BV_F32 && x->view.count == 1 && bv_is_known(x) &&
                           x->view.ndim <= other->view.ndim;
    return is_number && bv_read_number(p, x, &number) == BEVEL_OK ? (float)number : NAN;
}

static bool take_factor(bv_score_step step, float factor, float *scale) {
    const float product = step % 2 ? *scale / factor : *scale * factor;
    *scale = isnormal(product) ? product : *scale;
    return isnormal(product);
}

static bevel_status take_step(bv_planner *p, const program *rest, bv_value *x) {
    const bv_score_step step = *rest->step;
    const bv_value *y = rest->operand;
    if (step >= BV_RESHAPE_SCORES)
        return reshape(p, y, step == BV_RESHAPE_SCORES_ALLOWING_ZERO, x);
    if (step == BV_FILL_WHERE_TRUE)
        return bv_apply(p, &(bv_application){"Where", BV_OPERANDS(y, y + 1, x)}, x);
    if (step == BV_FILL_WHERE_FALSE)
        return bv_apply(p, &(bv_application){"Where", BV_OPERANDS(y, x, y + 1)}, x);
    const char *kind = step == BV_ADD_TO_SCORES ? "Add" : step % 2 ? "Div" : "Mul";
    return bv_apply(p, &(bv_application){kind, BV_OPERANDS(x, y)}, x);
}

/* Leaves `a` with the operands of the first product, and the factors that are numbers. */
static bevel_status scale_operands(bv_planner *p, program *rest, bv_attention_values *a) {
    for (; rest->step < rest->end && *rest->step < BV_MULTIPLY_SCORES; advance(rest)) {
        const bv_score_step step = *rest->step;
        bv_value *x = step < BV_MULTIPLY_KEYS ? &a->q : &a->k;
        if (take_factor(step, number_in(p, rest->operand, x), &a->scoring.scale))
            continue;
        if (step % 2 == 0 && take_factor(step, number_in(p, x, rest->operand), &a->scoring.scale))
            *x = *rest->operand;
        else
            BV_TRY(take_step(p, rest, x));
    }
    return BEVEL_OK;
}

static bevel_status take_softmax(bv_planner *p, const bv_node *node, bv_value *x) {
    const bv_view scores = x->view;
    int64_t axis = bv_int_attribute(node, "axis", -1);
    if (bv_int_attribute(node, "flattens", 0)) {
        BV_TRY(bv_apply(
            p, &(bv_application){"Flatten", BV_OPERANDS(x), BV_ATTRIBUTES(BV_INT("axis", axis))},
            x));
        axis = -1;
    }
    BV_TRY(bv_apply(
        p, &(bv_application){"Softmax", BV_OPERANDS(x), BV_ATTRIBUTES(BV_INT("axis", axis))}, x));
    return bv_reshape(p, x, scores.ndim, scores.shape, x);
}

static bevel_status plan_unfused(bv_planner *p, const bv_node *node, program rest,
                                 const bv_attention_values *a, bv_value *out) {
    bv_value x, other;
    BV_TRY(bv_apply(p, &(bv_application){"MatMul", BV_OPERANDS(&a->q, &a->k)}, &x));
    if (a->scoring.scale != 1) {
        BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &a->scoring.scale, &other));
        BV_TRY(bv_apply(p, &(bv_application){"Mul", BV_OPERANDS(&x, &other)}, &x));
    }
    for (; rest.step < rest.end; advance(&rest))
        BV_TRY(take_step(p, &rest, &x));
    BV_TRY(take_softmax(p, node, &x));
    if (a->scoring.zeroed == BV_ZERO_NAN_ROWS) {
        BV_TRY(bv_apply(p, &(bv_application){"IsNaN", BV_OPERANDS(&x)}, &other));
        BV_TRY(bv_bias_where(p, &other, true, 0, &x, &x));
    }
    return bv_apply(p, &(bv_application){"MatMul", BV_OPERANDS(&x, &a->v)}, out);
}

/* ---- Fusing, as far as the shapes allow ---- */

typedef struct fusion {
    bv_attention_values values;
    bv_value product, scores; /* stand-ins, before the steps and after those so far */
    int64_t shape[4];         /* as samples, heads, queries and keys */
    float fill;
    bool fits;
} fusion;

/* Along all its axes but the last few. */
static bool broadcasts_to(const bv_view *x, const bv_view *whole, int but) {
    bool fits = x->ndim <= whole->ndim;
    for (int back = but + 1; fits && back <= x->ndim; back++)
        fits = x->shape[x->ndim - back] == 1 ||
               x->shape[x->ndim - back] == whole->shape[whole->ndim - back];
    return fits;
}

/* What broadcasts to `from`, for a reshape of that to `to`. Only regrouped axes are expanded. */
static bevel_status regroup(bv_planner *p, const bv_value *x, const bv_view *from,
                            const int64_t to[4], bv_value *out) {
    const bv_value own = bv_without_repeats(x, from->ndim);
    int64_t wide[BEVEL_MAX_DIMS], shape[4];
    int left = from->ndim, rest = 4;
    for (; left > 0 && rest > 0 && from->shape[left - 1] == to[rest - 1]; left--, rest--)
        wide[left - 1] = shape[rest - 1] = own.view.shape[left - 1];
    bool varies = false;
    for (int d = 0; d < left; d++)
        varies |= own.view.shape[d] > 1;
    for (int d = 0; d < left; d++)
        wide[d] = varies ? from->shape[d] : 1;
    for (int d = 0; d < rest; d++)
        shape[d] = varies ? to[d] : 1;
    BV_TRY(bv_broadcast(p, &own, from->ndim, wide, out));
    return bv_reshape(p, out, 4, shape, out);
}

static bevel_status as_heads(bv_planner *p, const fusion *f, bv_value *x) {
    bv_view from = f->product.view;
    int64_t to[] = {f->shape[0], f->shape[1], 0, 0};
    for (int back = 1; back <= 2; back++)
        from.shape[from.ndim - back] = to[4 - back] = x->view.shape[x->view.ndim - back];
    BV_TRY(regroup(p, x, &from, to, x));
    return bv_broadcast(p, x, 4, to, x);
}

static bool are_matrices(const bv_value *x) {
    return x->view.type == BV_F32 && x->view.ndim >= 2 && x->view.count > 0;
}

static bevel_status begin_fusion(bv_planner *p, fusion *f) {
    const bv_attention_values *a = &f->values;
    const bv_view *q = &a->q.view, *k = &a->k.view, *v = &a->v.view;
    f->fits = are_matrices(&a->q) && are_matrices(&a->k) && are_matrices(&a->v) &&
              q->shape[q->ndim - 1] == k->shape[k->ndim - 2] &&
              k->shape[k->ndim - 1] == v->shape[v->ndim - 2];
    if (!f->fits)
        return BEVEL_OK;
    BV_TRY(stand_in_for_product(p, &a->q, &a->k, &f->product));
    const int axes = f->product.view.ndim - 2;
    const int64_t *shape = f->product.view.shape;
    /* A single batch axis, as in nn.MultiheadAttention, is the heads if the queries lie so. */
    const bool has_heads = axes > 1 || (q->ndim == 3 && q->strides[0] < q->strides[1]);
    memcpy(f->shape, (int64_t[]){1, 1, shape[axes], shape[axes + 1]}, sizeof f->shape);
    for (int d = 0; d < axes; d++)
        f->shape[has_heads && d == axes - 1] *= shape[d];
    f->scores = f->product;
    f->fits = broadcasts_to(v, &f->product.view, 2);
    return BEVEL_OK;
}

/* Adding a low enough bias is as good as filling with it. */
static bevel_status fuse_fill(bv_planner *p, const program *rest, const bv_value *condition,
                              fusion *f) {
    bv_attention_values *a = &f->values;
    const bv_value *earlier = bv_is_given(&a->bias)       ? &a->bias
                              : bv_is_given(&a->key_bias) ? &a->key_bias
                                                          : NULL;
    bv_value term;
    f->fill = number_in(p, rest->operand + 1, &f->scores);
    f->fits = earlier ? f->fill <= BV_HIDING_BIAS : f->fill < 0;
    if (!f->fits)
        return BEVEL_OK;
    if (bv_is_given(&a->bias) && bv_is_given(&a->key_bias))
        BV_TRY(
            bv_apply(p, &(bv_application){"Add", BV_OPERANDS(&a->bias, &a->key_bias)}, &a->bias));
    BV_TRY(bv_bias_where(p, condition, *rest->step == BV_FILL_WHERE_TRUE, f->fill, earlier, &term));
    a->scoring.bias_replaces = !earlier;
    a->bias.storage = a->key_bias.storage = NULL;
    return bv_add_to_scores(p, &term, a);
}

static bevel_status fuse_step(bv_planner *p, const program *rest, fusion *f) {
    const bv_score_step step = *rest->step;
    bv_attention_values *a = &f->values;
    if (step >= BV_RESHAPE_SCORES)
        return take_step(p, rest, &f->scores);
    if (step < BV_ADD_TO_SCORES) {
        f->fits = !bv_is_given(&a->bias) && !bv_is_given(&a->key_bias) &&
                  take_factor(step, number_in(p, rest->operand, &f->scores), &a->scoring.scale);
        return BEVEL_OK;
    }
    bv_value term;
    f->fits = broadcasts_to(&rest->operand->view, &f->scores.view, 0) &&
              (!a->scoring.bias_replaces || f->fill <= BV_HIDING_BIAS);
    if (!f->fits)
        return BEVEL_OK;
    a->scoring.bias_replaces = false;
    BV_TRY(regroup(p, rest->operand, &f->scores.view, f->shape, &term));
    return step == BV_ADD_TO_SCORES ? bv_add_to_scores(p, &term, a) : fuse_fill(p, rest, &term, f);
}

static bevel_status read_program(bv_planner *p, const bv_node *node, const bv_value *in,
                                 program *steps) {
    const int64_t count = bv_ints_attribute(node, "steps", &steps->step);
    int64_t operands = 3;
    for (int64_t i = 0; i < count && operands > 0; i++) {
        const int64_t step = steps->step[i];
        const int64_t least =
            i > 0 && steps->step[i - 1] >= BV_MULTIPLY_SCORES ? BV_MULTIPLY_SCORES : 0;
        const bool is_valid = step >= least && step <= BV_RESHAPE_SCORES_ALLOWING_ZERO;
        operands = is_valid ? operands + bv_score_step_operands(step) : 0;
    }
    if (operands != node->input_count)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "its steps do not fit its %d inputs",
                       node->input_count);
    steps->end = count > 0 ? steps->step + count : steps->step;
    steps->operand = in + 3;
    return BEVEL_OK;
}

static bevel_status plan_fused_attention(bv_planner *p, const bv_node *node, const bv_value *in,
                                         bv_value *out) {
    const bool zeroes = bv_int_attribute(node, "zero_nan", 0);
    bv_attention_values a = {
        in[0], in[1], in[2],
        .scoring = {.scale = 1, .zeroed = zeroes ? BV_ZERO_NAN_ROWS : BV_ZERO_NO_ROWS},
        .allows_int16 = bv_int_attribute(node, "int16", 0)};
    program steps;
    BV_TRY(read_program(p, node, in, &steps));
    BV_TRY(scale_operands(p, &steps, &a));
    fusion f = {a};
    BV_TRY(begin_fusion(p, &f));
    for (program rest = steps; f.fits && rest.step < rest.end; advance(&rest))
        BV_TRY(fuse_step(p, &rest, &f));
    bv_view result = f.product.view;
    const int64_t axis = bv_int_attribute(node, "axis", -1);
    if (!f.fits || !has_same_shape(&f.scores.view, &result) ||
        (axis != -1 && axis != result.ndim - 1))
        return plan_unfused(p, node, steps, &a, out);
    f.values.k = bv_last_axes_swapped(&a.k);
    BV_TRY(as_heads(p, &f, &f.values.q));
    BV_TRY(as_heads(p, &f, &f.values.k));
    BV_TRY(as_heads(p, &f, &f.values.v));
    BV_TRY(bv_attend(p, &f.values, out));
    result.shape[result.ndim - 1] = out->view.shape[3];
    return bv_reshape(p, out, result.ndim, result.shape, out);
}

static bevel_status plan_zero_product(bv_planner *p, const bv_node *node, const bv_value *in,
                                      bv_value *out) {
    if (in[0].view.ndim >= 2 && in[1].view.ndim >= 2)
        return stand_in_for_product(p, &in[0], &in[1], out);
    BV_TRY(bv_apply(p, &(bv_application){"MatMul", BV_OPERANDS(&in[0], &in[1])}, out));
    const bv_view product = out->view;
    return stand_in(p, product.ndim, product.shape, out);
}

/* ---- TransposeMatrices, whose first Reshape would copy heads that lie in one projection ---- */

static bevel_status transpose_merged(bv_planner *p, const bv_value *in, bv_value *x,
                                     bv_view *merged) {
    BV_TRY(reshape(p, &in[1], false, x));
    BV_TRY(bv_expect_ndim(bv_context_of(p), &x->view, 3, "[matrices, rows, columns]"));
    *merged = x->view;
    *x = bv_last_axes_swapped(x);
    return reshape(p, &in[2], false, x);
}

static bevel_status plan_transpose_matrices(bv_planner *p, const bv_node *node, const bv_value *in,
                                            bv_value *out) {
    const int ndim = in->view.ndim;
    bv_value result;
    bv_view merged;
    BV_TRY(stand_in(p, ndim, in->view.shape, &result));
    BV_TRY(transpose_merged(p, in, &result, &merged));
    *out = ndim >= 2 ? bv_last_axes_swapped(in) : *in;
    if (ndim >= 2 && has_same_shape(&result.view, &out->view) &&
        merged.shape[1] == in->view.shape[ndim - 2] && merged.shape[2] == in->view.shape[ndim - 1])
        return BEVEL_OK;
    *out = *in;
    return transpose_merged(p, in, out, &merged);
}

const bv_node_kind bv_fused_attention_nodes[] = {
    {"FusedAttention", plan_fused_attention, 3, BV_MANY, 1,
     "steps:ints axis:int flattens:int int16:int zero_nan:int"},
    {"TransposeMatrices", plan_transpose_matrices, 3, 3, 1},
    {"ZeroProduct", plan_zero_product, 2, 2, 1},
    {0},
};
