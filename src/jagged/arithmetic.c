#include "jagged/arithmetic.h"

#include "dispatch/segment_arithmetic_f32.h"
#include "dispatch/segment_arithmetic_f64.h"
#include "jagged/operands.h"

enum { PRODUCTS_PER_BYTE = 4 }; /* in the time that moving one takes */

const bv_segment_arithmetic *bv_segment_arithmetic_for(const bevel_context *context, bv_type type) {
    return (type == BV_F64 ? bv_segment_arithmetic_f64_for
                           : bv_segment_arithmetic_f32_for)(context->tiers);
}

bevel_status bv_read_covering_offsets(bevel_context *context, const bevel_tensor *given,
                                      int64_t rows, const char *name, bv_indices *offsets) {
    bv_view view;
    BV_TRY(bv_view_offsets(context, given, "offsets", &view));
    BV_TRY(bv_indices_to_read(context, &view, offsets));
    BV_TRY(bv_make_private(context, offsets));
    BV_TRY(bv_check_offsets(context, offsets, rows));
    return bv_expect_cover(context, offsets, rows, name);
}

static bool has_dense_operand(bv_jagged_operation operation) {
    return operation != BV_JAGGED_TIMES_JAGGED;
}

static bevel_status check_shapes(bevel_context *context, bv_jagged_operation operation,
                                 const bv_view *x, int64_t segments, const bv_view *y,
                                 const bv_view *out) {
    const int64_t rows = x->shape[0], columns = y->ndim > 0 ? y->shape[y->ndim - 1] : 0;
    if (operation <= BV_MULTIPLY_DENSE) {
        int64_t shape[BEVEL_MAX_DIMS + 1] = {segments, y->ndim > 1 ? y->shape[1] : 0};
        memcpy(shape + 2, x->shape + 1, (x->ndim - 1) * sizeof *shape);
        BV_TRY(bv_expect_shape(context, y, x->ndim + 1, shape, "[segments, max_length, ...]"));
        return bv_expect_shape(context, out, x->ndim, x->shape, "that of the values");
    }
    BV_TRY(bv_expect_ndim(context, x, 2, "[total, width]"));
    const int64_t matrices[] = {segments, x->shape[1], columns}, jagged[] = {rows, columns};
    const bool to_jagged = operation == BV_JAGGED_TIMES_DENSE;
    BV_TRY(
        bv_expect_shape(context, to_jagged ? y : out, 3, matrices, "[segments, width, columns]"));
    return bv_expect_shape(context, to_jagged ? out : y, 2, jagged, "[total, columns]");
}

bevel_status bv_plan_jagged_arithmetic(bevel_context *context, bv_jagged_operation operation,
                                       const bv_view *x, int64_t segments, const bv_view *y,
                                       const bv_view *out, bv_jagged_arithmetic_plan *plan) {
    BV_TRY(check_shapes(context, operation, x, segments, y, out));
    const bv_type type = bv_arithmetic_type(x->type);
    const bool is_product = operation > BV_MULTIPLY_DENSE;
    const int64_t width = bv_jagged_width(x), other = y->shape[is_product ? y->ndim - 1 : 1];
    const int64_t matrix = bv_product(width, other), size = bv_type_size(type);
    const bool is_shared = has_dense_operand(operation) && y->strides[0] == 0;
    const int64_t row_cost = width * size + (is_product ? matrix / PRODUCTS_PER_BYTE : 0);
    *plan = (bv_jagged_arithmetic_plan){operation,
                                        bv_segment_arithmetic_for(context, type),
                                        size,
                                        width,
                                        other,
                                        is_shared ? 0 : matrix,
                                        bv_plan_partition(segments, x->shape[0], row_cost)};
    if (operation == BV_JAGGED_TIMES_JAGGED) { /* a sum over a segment stays one chain */
        plan->partition.block = bv_max(x->shape[0], 1);
        plan->partition.segment_cost += bv_min(matrix, INT32_MAX);
    }
    return BEVEL_OK;
}

typedef struct arithmetic_job {
    const bv_jagged_arithmetic_plan *plan;
    const char *x, *y;
    char *out;
} arithmetic_job;

/* Rows `begin` to `end` of a segment, of which `skipped` come before them. */
static void compute_rows(const arithmetic_job *job, int64_t segment, int64_t skipped, int64_t begin,
                         int64_t end) {
    const bv_jagged_arithmetic_plan *p = job->plan;
    const int64_t rows = end - begin, width = p->width, other = p->other_size;
    const int64_t row_bytes = width * p->element_bytes,
                  matrix = segment * p->matrix_stride * p->element_bytes;
    const char *x = job->x + begin * row_bytes;
    if (p->operation == BV_JAGGED_TIMES_DENSE) {
        p->kernels->multiply(
            &(bv_segment_product){rows, other, width, x, width, 1, job->y + matrix, other,
                                  job->out + begin * other * p->element_bytes, other});
    } else if (p->operation == BV_JAGGED_TIMES_JAGGED) {
        p->kernels->multiply(&(bv_segment_product){width, other, rows, x, 1, width,
                                                   job->y + begin * other * p->element_bytes, other,
                                                   job->out + matrix, other});
    } else {
        const bool multiplies = p->operation == BV_MULTIPLY_DENSE;
        const int64_t held = bv_clamp(other - skipped, 0, rows);
        char *out = job->out + begin * row_bytes;
        if (held > 0)
            p->kernels->combine(multiplies, x, job->y + matrix + skipped * row_bytes, held * width,
                                out);
        if (held < rows)
            p->kernels->combine(multiplies, x + held * row_bytes, NULL, (rows - held) * width,
                                out + held * row_bytes);
    }
}

static void compute_span(void *job, const bv_span *span) {
    for (int64_t i = 0; i < span->count; i++)
        compute_rows(job, span->segment + i, span->skipped, span->bounds[i], span->bounds[i + 1]);
}

void bv_run_jagged_arithmetic(bevel_context *context, const bv_jagged_arithmetic_plan *plan,
                              const void *x, const bv_indices *offsets, const void *y, void *out) {
    static const double nothing; /* an empty operand may be NULL, to which C adds not even 0 */
    const bv_partition partition = bv_partition_over(&plan->partition, offsets);
    bv_for_each_span(context, &partition, compute_span,
                     &(arithmetic_job){plan, x ? x : &nothing, y ? y : &nothing, out});
}

static bevel_status compute(bevel_context *context, bv_jagged_operation operation,
                            const bevel_tensor *values, const bevel_tensor *offsets,
                            const bevel_tensor *other, const bevel_tensor *out) {
    bv_view x, y, z;
    bv_indices list;
    bv_jagged_arithmetic_plan plan;
    void *first, *second, *result;
    BV_CALL(context);
    BV_TRY(bv_view_jagged(context, values, "values", BV_FLOATS, &x));
    BV_TRY(bv_read_covering_offsets(context, offsets, x.shape[0], "values", &list));
    BV_TRY(
        bv_view_of(context, other, has_dense_operand(operation) ? "dense" : "other", x.type, &y));
    BV_TRY(bv_view_of(context, out, "out", x.type, &z));
    BV_TRY(bv_plan_jagged_arithmetic(context, operation, &x, list.count - 1, &y, &z, &plan));
    if (z.count == 0)
        return bv_call_end(context);
    if (has_dense_operand(operation) && plan.matrix_stride == 0) {
        y.count /= y.shape[0];
        y.shape[0] = 1;
    }
    const bv_type type = bv_arithmetic_type(x.type);
    BV_TRY(bv_read(context, &x, type, &first));
    BV_TRY(bv_read(context, &y, type, &second));
    BV_TRY(bv_write(context, &z, type, &result));
    bv_run_jagged_arithmetic(context, &plan, first, &list, second, result);
    return bv_call_end(context);
}

bevel_status bevel_jagged_add_dense(bevel_context *context, const bevel_tensor *values,
                                    const bevel_tensor *offsets, const bevel_tensor *dense,
                                    const bevel_tensor *out) {
    return compute(context, BV_ADD_DENSE, values, offsets, dense, out);
}

bevel_status bevel_jagged_multiply_dense(bevel_context *context, const bevel_tensor *values,
                                         const bevel_tensor *offsets, const bevel_tensor *dense,
                                         const bevel_tensor *out) {
    return compute(context, BV_MULTIPLY_DENSE, values, offsets, dense, out);
}

bevel_status bevel_jagged_dense_bmm(bevel_context *context, const bevel_tensor *values,
                                    const bevel_tensor *offsets, const bevel_tensor *dense,
                                    const bevel_tensor *out) {
    return compute(context, BV_JAGGED_TIMES_DENSE, values, offsets, dense, out);
}

bevel_status bevel_jagged_jagged_bmm(bevel_context *context, const bevel_tensor *values,
                                     const bevel_tensor *offsets, const bevel_tensor *other,
                                     const bevel_tensor *out) {
    return compute(context, BV_JAGGED_TIMES_JAGGED, values, offsets, other, out);
}
