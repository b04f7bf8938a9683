/* MatMul and Gemm, and the two kinds that passes/linear.c makes of them where B is constant:
 *
 *     PackMatrix(B[..., K, N]) gives the panels that dense/panels.h describes.
 *     Linear(x[..., K], panels, bias[..., N]?, residual?) gives
 *         Transpose(activation(x B + bias), perm) + residual,
 * where `columns` is N, the bias has no other size but 1, and the Transpose needs a `perm`.
 * `skips_zeros` promises finite weights, and expects many zeros in x. */
#include "dense/matmul.h"
#include "network/activation.h"
#include "network/linear_rows.h"
#include "network/nodes/indexing.h"

static int64_t size_from_end(const bv_value *x, int back) {
    return x->view.shape[x->view.ndim - back];
}

static int64_t floats_of(int64_t bytes) { return bytes / (int64_t)sizeof(float); }

static bevel_status refuse_shapes(bv_planner *p, const bv_value *a, int ndim, const int64_t *b) {
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                   "'%.100s' has shape %s, which cannot be multiplied by %s", a->view.name,
                   bv_shape_text(a->view.ndim, a->view.shape).letters,
                   bv_shape_text(ndim, b).letters);
}

/* ---- PackMatrix ---- */

static bevel_status run_pack(bevel_context *context, const void *plan, const bv_view *operands,
                             void *scratch) {
    bv_pack_panels(context, &operands[0], (float *)operands[1].data);
    return BEVEL_OK;
}

static bevel_status plan_pack(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    BV_TRY(bv_expect_type(p, in, BV_F32));
    BV_TRY(bv_expect_dims(p, in, 2, BEVEL_MAX_DIMS));
    bevel_shape shape = {0};
    const int64_t panels[] = {bv_panel_count(size_from_end(in, 1)), size_from_end(in, 2), BV_PANEL};
    BV_TRY(bv_append_sizes(p, &shape, in->view.shape, in->view.ndim - 2));
    BV_TRY(bv_append_sizes(p, &shape, panels, 3));
    BV_TRY(bv_new_value(p, BV_F32, shape.ndim, shape.sizes, NULL, out));
    return bv_emit(p, &(bv_step_spec){run_pack, BV_OPERANDS(in, out)});
}

/* ---- Linear ---- */

static bevel_status run_linear(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    bv_run_matmul(context, plan,
                  (bv_matmul_operands){.a = (const float *)operands[0].data,
                                       .b = (const float *)operands[1].data,
                                       .bias = (const float *)operands[2].data,
                                       .residual = (const float *)operands[3].data,
                                       .c = (float *)operands[4].data},
                  scratch);
    return BEVEL_OK;
}

static bevel_status read_weights(bv_planner *p, const bv_value *in, int64_t columns,
                                 bv_value *panels, bv_value *bias) {
    bevel_context *context = bv_context_of(p);
    BV_TRY(bv_expect_type(p, &in[1], BV_F32));
    BV_TRY(bv_expect_ndim(context, &in[1].view, 3, "[panels, K, 16]"));
    if (columns < 0 || columns > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "columns is %" PRId64, columns);
    const int64_t depth = in[1].view.shape[1];
    BV_TRY(bv_expect_shape(context, &in[1].view, 3,
                           (int64_t[]){bv_panel_count(columns), depth, BV_PANEL},
                           "[panels, K, 16]"));
    if (in->view.ndim == 0 || size_from_end(in, 1) != depth)
        return refuse_shapes(p, in, 2, (int64_t[]){depth, columns});
    BV_TRY(bv_in_order(p, &in[1], NULL, panels));
    *bias = in[2];
    if (!bv_is_given(bias))
        return BEVEL_OK;
    BV_TRY(bv_expect_type(p, bias, BV_F32));
    BV_TRY(bv_reshape(p, bias, 1, &columns, bias));
    return bv_in_order(p, bias, NULL, bias);
}

static bevel_status plan_linear(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    bv_matmul m = {.products = 1,
                   .columns = bv_int_attribute(node, "columns", 0),
                   .skips_zeros = bv_int_attribute(node, "skips_zeros", 0)};
    bv_value panels, bias;
    bv_linear_rows r;
    BV_TRY(bv_expect_type(p, in, BV_F32));
    BV_TRY(read_weights(p, in, m.columns, &panels, &bias));
    BV_TRY(bv_read_activation(bv_context_of(p), node, &m.activation));

    BV_TRY(bv_lay_out_linear(p, node, in, &in[2], &in[3], BV_F32, m.columns, &r, out));
    m.rows = r.rows;
    m.depth = size_from_end(in, 1);
    m.a.row = r.x_stride;
    m.residual.row = r.residual_stride;
    m.c.row = m.columns;
    bv_matmul_plan plan;
    bv_plan_matmul(bv_context_of(p), &m, &plan);
    BV_TRY(bv_emit(p, &(bv_step_spec){run_linear, BV_PLAN(plan), .scratch = plan.scratch,
                                      BV_OPERANDS(&r.x, &panels, &bias, &r.residual, &r.y)}));
    return bv_add_broadcast_residual(p, &r, &in[3], out);
}

/* ---- Batches. Their operands have one batch shape. ---- */

/* Sums wrap, as NumPy's do. */
static bevel_status run_integers(bevel_context *context, const void *plan, const bv_view *operands,
                                 void *scratch) {
    const bv_view *a = &operands[0], *b = &operands[1], *c = &operands[2];
    const int axes = c->ndim - 2;
    const int64_t rows = c->shape[axes], columns = c->shape[axes + 1];
    const bool is_wide = bv_type_size(c->type) == 8;
    for (int64_t i = 0; i < c->count; i++) {
        const char *x = bv_address_in(a, axes + 1, i / columns);
        const char *w = bv_address_in(b, axes, i / columns / rows);
        w += i % columns * b->strides[axes + 1];
        uint64_t sum = 0;
        for (int64_t k = 0; k < b->shape[axes];
             k++, x += a->strides[axes + 1], w += b->strides[axes])
            sum += is_wide ? *(const uint64_t *)x * *(const uint64_t *)w
                           : (uint64_t) * (const uint32_t *)x * *(const uint32_t *)w;
        if (is_wide)
            ((uint64_t *)c->data)[i] = sum;
        else
            ((uint32_t *)c->data)[i] = (uint32_t)sum;
    }
    return BEVEL_OK;
}

/* The inner axes of a batch, as far as they step as one, are the products of one matmul. */
typedef struct batch_plan {
    bv_matmul_plan matmul;
    int outer_axes;
    int64_t outer_count;
} batch_plan;

static bevel_status run_batch(bevel_context *context, const void *argument, const bv_view *operands,
                              void *scratch) {
    const batch_plan *plan = argument;
    for (int64_t i = 0; i < plan->outer_count; i++)
        bv_run_matmul(context, &plan->matmul,
                      (bv_matmul_operands){
                          .a = (const float *)bv_address_in(&operands[0], plan->outer_axes, i),
                          .b = (const float *)bv_address_in(&operands[1], plan->outer_axes, i),
                          .c = (float *)bv_address_in(&operands[2], plan->outer_axes, i)},
                      scratch);
    return BEVEL_OK;
}

/* Gives [...][1][floats]. A matrix that is broadcast is packed once, and a known one while
 * planning. */
static bevel_status pack_batch(bv_planner *p, const bv_value *b, bv_value *panels) {
    const int axes = b->view.ndim - 2;
    bv_value distinct = *b;
    for (int d = 0; d < axes; d++)
        if (b->view.strides[d] == 0)
            distinct = bv_sliced(&distinct, d, 0, 1, 1);
    bv_view packed = distinct.view;
    packed.shape[axes] = 1;
    packed.shape[axes + 1] = bv_panel_floats(size_from_end(b, 2), size_from_end(b, 1));
    BV_TRY(bv_apply(p, &(bv_application){"PackMatrix", BV_OPERANDS(&distinct)}, panels));
    BV_TRY(bv_reshape(p, panels, axes + 2, packed.shape, panels));
    memcpy(packed.shape, b->view.shape, axes * sizeof(int64_t));
    return bv_broadcast(p, panels, axes + 2, packed.shape, panels);
}

static bevel_status multiply_batch(bv_planner *p, bv_value a, const bv_value *b,
                                   const bv_value *c) {
    const int axes = c->view.ndim - 2;
    bv_value panels;
    BV_TRY(pack_batch(p, b, &panels));
    if (size_from_end(&a, 1) > 1 && a.view.strides[axes + 1] != sizeof(float))
        BV_TRY(bv_in_order(p, &a, NULL, &a));
    bv_matmul m = {.products = 1,
                   .rows = size_from_end(c, 2),
                   .columns = size_from_end(c, 1),
                   .depth = size_from_end(&a, 1),
                   .a.row = floats_of(a.view.strides[axes])};
    m.c = (bv_matmul_strides){m.columns, m.rows * m.columns};
    batch_plan plan = {.outer_axes = axes};
    for (int d = axes - 1; d >= 0; plan.outer_axes = d--) {
        const int64_t a_step = floats_of(a.view.strides[d]);
        const int64_t b_step = floats_of(panels.view.strides[d]);
        if (m.products == 1) {
            m.a.product = a_step;
            m.b_stride = b_step;
        } else if (c->view.shape[d] > 1 &&
                   (a_step != m.a.product * m.products || b_step != m.b_stride * m.products)) {
            break;
        }
        m.products *= c->view.shape[d];
    }
    plan.outer_count = c->view.count / (m.products * m.c.product);
    bv_plan_matmul(bv_context_of(p), &m, &plan.matmul);
    return bv_emit(p, &(bv_step_spec){run_batch, BV_PLAN(plan), .scratch = plan.matmul.scratch,
                                      BV_OPERANDS(&a, &panels, c)});
}

/* ---- MatMul and Gemm ---- */

static bevel_status multiply_by_one_matrix(bv_planner *p, const bv_value *a, const bv_value *b,
                                           bv_value *out) {
    const int64_t columns = size_from_end(b, 1);
    const bv_value x = bv_with_ndim(a, b->view.ndim);
    bv_value panels;
    BV_TRY(bv_reshape(p, b, 2, (int64_t[]){size_from_end(b, 2), columns}, &panels));
    BV_TRY(bv_apply(p, &(bv_application){"PackMatrix", BV_OPERANDS(&panels)}, &panels));
    return bv_apply(p,
                    &(bv_application){"Linear", BV_OPERANDS(&x, &panels),
                                      BV_ATTRIBUTES(BV_INT("columns", columns))},
                    out);
}

/* Both have two dimensions or more, and one depth. */
static bevel_status multiply_matrices(bv_planner *p, bv_value a, bv_value b, bv_value *out) {
    const int64_t rows = size_from_end(&a, 2), depth = size_from_end(&a, 1);
    const int64_t columns = size_from_end(&b, 1);
    if (a.view.type == BV_F32 && b.view.count > 0 && b.view.count == depth * columns)
        return multiply_by_one_matrix(p, &a, &b, out);
    bevel_shape shape;
    BV_TRY(bv_shape_of_product(p, &a, &b, &shape));
    int64_t *matrix = shape.sizes + shape.ndim - 2;
    matrix[0] = depth;
    BV_TRY(bv_broadcast(p, &b, shape.ndim, shape.sizes, &b));
    matrix[0] = rows;
    BV_TRY(bv_new_value(p, a.view.type, shape.ndim, shape.sizes, NULL, out));
    matrix[1] = depth;
    BV_TRY(bv_broadcast(p, &a, shape.ndim, shape.sizes, &a));
    if (out->view.count == 0)
        return BEVEL_OK;
    return a.view.type == BV_F32
               ? multiply_batch(p, a, &b, out)
               : bv_emit(p, &(bv_step_spec){run_integers, BV_OPERANDS(&a, &b, out)});
}

static bevel_status plan_matmul(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    BV_TRY(bv_expect_type(p, &in[0], BV_F32 | BV_I32 | BV_I64 | BV_U32 | BV_U64));
    BV_TRY(bv_expect_type(p, &in[1], in[0].view.type));
    const bool is_row = in[0].view.ndim == 1, is_column = in[1].view.ndim == 1;
    const bv_value a = bv_with_ndim(&in[0], 2), wide = bv_with_ndim(&in[1], 2);
    const bv_value b = is_column ? bv_last_axes_swapped(&wide) : wide;
    if (in[0].view.ndim == 0 || in[1].view.ndim == 0 ||
        size_from_end(&a, 1) != size_from_end(&b, 2))
        return refuse_shapes(p, &in[0], in[1].view.ndim, in[1].view.shape);
    BV_TRY(multiply_matrices(p, a, b, out));
    if (is_row) /* then its axis is dropped from the end */
        *out = bv_last_axes_swapped(out);
    out->view.ndim -= is_row + is_column;
    return BEVEL_OK;
}

static bevel_status scale(bv_planner *p, float factor, bv_value *x) {
    if (factor == 1)
        return BEVEL_OK;
    bv_value value;
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &factor, &value));
    return bv_apply(p, &(bv_application){"Mul", BV_OPERANDS(x, &value)}, x);
}

static bevel_status plan_gemm(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    if (bv_int_attribute(node, "is_matrix", 0))
        BV_TRY(bv_expect_ndim(bv_context_of(p), &in[0].view, 2, "[M, K]"));
    BV_TRY(bv_expect_ndim(bv_context_of(p), &in[1].view, 2, "[K, N]"));
    const bool turns_a = bv_int_attribute(node, "transA", 0) && in[0].view.ndim > 1;
    const bv_value a = turns_a ? bv_last_axes_swapped(&in[0]) : in[0];
    const bv_value b = bv_int_attribute(node, "transB", 0) ? bv_last_axes_swapped(&in[1]) : in[1];
    BV_TRY(bv_apply(p, &(bv_application){"MatMul", BV_OPERANDS(&a, &b)}, out));
    BV_TRY(scale(p, bv_float_attribute(node, "alpha", 1), out));
    const float beta = bv_float_attribute(node, "beta", 1);
    if (!bv_is_given(&in[2]) || beta == 0)
        return BEVEL_OK;
    bv_value addend = in[2];
    BV_TRY(scale(p, beta, &addend));
    BV_TRY(bv_broadcast(p, &addend, out->view.ndim, out->view.shape, &addend));
    return bv_apply(p, &(bv_application){"Add", BV_OPERANDS(out, &addend)}, out);
}

const bv_node_kind bv_matmul_nodes[] = {
    {"Gemm", plan_gemm, 2, 3, 1, "alpha:float beta:float transA:int transB:int is_matrix:int"},
    {"Linear", plan_linear, 2, 4, 1,
     "columns:int! perm:ints skips_zeros:int " BV_ACTIVATION_ATTRIBUTES},
    {"MatMul", plan_matmul, 2, 2, 1},
    {"PackMatrix", plan_pack, 1, 1, 1},
    {0},
};
