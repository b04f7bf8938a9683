/* The bindings of bevel.jagged. */
#include "extension.h"

#include <string.h>

static int64_t rows_of(const bevel_tensor *tensor) {
    return tensor->ndim > 0 ? tensor->shape[0] : 0;
}

/* An empty or malformed list of offsets is the library's to refuse. */
static int64_t segments_of(const bevel_tensor *offsets) {
    return rows_of(offsets) > 0 ? rows_of(offsets) - 1 : 0;
}

/* A result whose first sizes are `leading`, and whose others are those of `like` from `first`. */
static const bevel_tensor *output_like(call *c, PyObject *out, const int64_t *leading, int count,
                                       const bevel_tensor *like, int first, bevel_dtype dtype) {
    int64_t shape[BEVEL_MAX_DIMS + 2];
    memcpy(shape, leading, count * sizeof *shape);
    for (int d = first; d < like->ndim; d++)
        shape[count++] = like->shape[d];
    return call_output(c, out, count, shape, dtype);
}

/* None where `like` is absent. */
static const bevel_tensor *rows_like(call *c, int64_t rows, const bevel_tensor *like) {
    if (like)
        return output_like(c, NULL, &rows, 1, like, 1, like->dtype);
    call_add_value(c, "");
    return NULL;
}

static void expect_range(call *c, int64_t size, const char *name, int64_t least, int64_t most) {
    if (size < least || size > most)
        call_fail(c, PyExc_ValueError, "%s is %lld, expected %lld to %lld", name, (long long)size,
                  (long long)least, (long long)most);
}

BINDING("Array")
void py_segment_reduce(call *c, int32_t reduction, const bevel_tensor *values,
                       const bevel_tensor *offsets, int64_t batch_size, OPTIONAL PyObject *out) {
    bevel_segment_options options = bevel_segment_defaults();
    options.batch_size = batch_size;
    const bool to_float = reduction == BEVEL_REDUCE_MEAN && values->dtype.code == BEVEL_CODE_INT;
    const bevel_tensor *y = output_like(c, out, (int64_t[]){segments_of(offsets)}, 1, values, 1,
                                        to_float ? BEVEL_FLOAT64 : values->dtype);
    CALL_RUN(c, bevel_segment_reduce(c->context, reduction, values, offsets, &options, y));
}

BINDING("Array")
void py_segment_softmax(call *c, const bevel_tensor *values, const bevel_tensor *offsets,
                        OPTIONAL PyObject *out) {
    const bevel_tensor *y = call_output(c, out, values->ndim, values->shape, values->dtype);
    CALL_RUN(c, bevel_segment_softmax(c->context, values, offsets, y));
}

BINDING("Array")
void py_lengths_to_offsets(call *c, const bevel_tensor *lengths, OPTIONAL const bevel_dtype *dtype,
                           OPTIONAL PyObject *out) {
    const bevel_tensor *offsets =
        call_typed_output(c, dtype, out, 1, (int64_t[]){rows_of(lengths) + 1}, lengths->dtype);
    CALL_RUN(c, bevel_lengths_to_offsets(c->context, lengths, offsets));
}

BINDING("Array")
void py_offsets_to_lengths(call *c, const bevel_tensor *offsets, OPTIONAL PyObject *out) {
    const bevel_tensor *lengths =
        call_output(c, out, 1, (int64_t[]){segments_of(offsets)}, offsets->dtype);
    CALL_RUN(c, bevel_offsets_to_lengths(c->context, offsets, lengths));
}

BINDING("Array")
void py_segment_positions(call *c, const bevel_tensor *offsets, OPTIONAL PyObject *out) {
    int64_t total = 0;
    CALL_QUERY(c, bevel_offsets_total(c->context, offsets, &total));
    const bevel_tensor *positions = call_output(c, out, 1, &total, offsets->dtype);
    CALL_RUN(c, bevel_segment_positions(c->context, offsets, positions));
}

static PyObject *new_list(const int64_t *values, int64_t count) {
    PyObject *tuple = shape_tuple((int)count, values);
    PyObject *list = tuple ? PySequence_List(tuple) : NULL;
    Py_XDECREF(tuple);
    return list;
}

static void expect_rows(call *c, const bevel_tensor *array, const char *name, int64_t total) {
    if (c->failed || !array || (array->ndim > 0 && array->shape[0] == total))
        return;
    PyObject *shape = new_list(array->shape, array->ndim);
    c->failed = !shape;
    call_fail(c, PyExc_ValueError, "lengths add up to %lld, but %s has shape %R", (long long)total,
              name, shape);
    Py_XDECREF(shape);
}

GROUP("JaggedParts")
bevel_jagged group_jagged(call *c, const bevel_tensor *values, const bevel_tensor *lengths,
                          OPTIONAL const bevel_tensor *weights) {
    return (bevel_jagged){.values = values, .lengths = lengths, .weights = weights};
}

/* Checks a batch. Its strides count only if they are `variable`. They and the result are Python's
 * integers, which NumPy would take longer to convert than the library takes to use. */
BINDING("list[int]")
void py_length_per_key(call *c, const bevel_jagged *batch, int32_t keys, bool variable,
                       NAMED("an entry of stride_per_key") const int64_t *strides,
                       int64_t strides_count) {
    expect_range(c, keys, "the number of keys", 0, INT32_MAX);
    const int64_t count = keys, more = count + 1;
    int64_t *memory = call_allocate(c, count + more, sizeof *memory);
    if (!memory)
        return;
    const bevel_tensor sums = bevel_dense(memory, BEVEL_INT64, 1, &count),
                       offsets = bevel_dense(memory + count, BEVEL_INT64, 1, &more),
                       of_keys = bevel_dense(strides, BEVEL_INT64, 1, &strides_count);
    CALL_RUN(c, bevel_length_per_key(c->context, batch->lengths, variable ? &of_keys : NULL, &sums,
                                     &offsets));
    expect_rows(c, batch->values, "values", memory[2 * count]);
    expect_rows(c, batch->weights, "weights", memory[2 * count]);
    call_add_result(c, c->failed ? NULL : new_list(memory, count));
}

BINDING("Array")
void py_to_padded_dense(call *c, const bevel_tensor *values, const bevel_tensor *offsets,
                        int64_t max_length, OPTIONAL const bevel_tensor *padding_value,
                        OPTIONAL PyObject *out) {
    expect_range(c, max_length, "max_length", 0, INT64_C(1) << 56);
    const int64_t leading[] = {segments_of(offsets), max_length};
    const bevel_tensor *dense = output_like(c, out, leading, 2, values, 1, values->dtype);
    if (dense->ndim > 1 && dense->shape[1] != max_length)
        call_fail(c, PyExc_ValueError, "out has size %lld in dimension 1, expected max_length",
                  (long long)dense->shape[1]);
    CALL_RUN(c, bevel_to_padded_dense(c->context, values, offsets, padding_value, dense));
}

BINDING("Array")
void py_from_padded_dense(call *c, const bevel_tensor *dense, const bevel_tensor *offsets,
                          OPTIONAL PyObject *out) {
    int64_t total = 0;
    CALL_RUN(c, bevel_offsets_total(c->context, offsets, &total));
    const bevel_tensor *values = output_like(c, out, &total, 1, dense, 2, dense->dtype);
    CALL_RUN(c, bevel_from_padded_dense(c->context, dense, offsets, values));
}

/* `operation` is as in bevel/jagged/_arithmetic.py. */
BINDING("Array")
void py_jagged_arithmetic(call *c, int32_t operation, const bevel_tensor *values,
                          const bevel_tensor *offsets, const bevel_tensor *dense,
                          OPTIONAL PyObject *out) {
    enum { ADD, MULTIPLY, DENSE_BMM, JAGGED_BMM };
    const int64_t width = values->ndim > 1 ? values->shape[1] : 0,
                  columns = dense->ndim > 0 ? dense->shape[dense->ndim - 1] : 0;
    const bevel_tensor *y =
        operation == JAGGED_BMM
            ? call_output(c, out, 3, (int64_t[]){segments_of(offsets), width, columns},
                          values->dtype)
        : operation == DENSE_BMM
            ? call_output(c, out, 2, (int64_t[]){rows_of(values), columns}, values->dtype)
            : call_output(c, out, values->ndim, values->shape, values->dtype);
    CALL_RUN(c, (operation == JAGGED_BMM  ? bevel_jagged_jagged_bmm
                 : operation == DENSE_BMM ? bevel_jagged_dense_bmm
                 : operation == MULTIPLY
                     ? bevel_jagged_multiply_dense
                     : bevel_jagged_add_dense)(c->context, values, offsets, dense, y));
}

static bevel_attention_options attention_options(bool causal, const double *scale) {
    bevel_attention_options options = bevel_attention_defaults();
    options.causal = causal;
    options.scale = scale ? *scale : options.scale;
    return options;
}

BINDING("Array")
void py_jagged_attention(call *c, const bevel_tensor *q, const bevel_tensor *k,
                         const bevel_tensor *v, const bevel_tensor *offsets, bool causal,
                         OPTIONAL const double *scale, OPTIONAL PyObject *out) {
    const bevel_attention_options options = attention_options(causal, scale);
    const bevel_tensor *y = call_output(c, out, v->ndim, v->shape, q->dtype);
    CALL_RUN(c, bevel_jagged_attention(c->context, q, k, v, offsets, &options, y));
}

BINDING("tuple[Array, Array, Array]")
void py_jagged_attention_backward(call *c, const bevel_tensor *grad_out, const bevel_tensor *q,
                                  const bevel_tensor *k, const bevel_tensor *v,
                                  const bevel_tensor *offsets, bool causal,
                                  OPTIONAL const double *scale) {
    const bevel_attention_options options = attention_options(causal, scale);
    const bevel_tensor *grad_q = rows_like(c, rows_of(q), q), *grad_k = rows_like(c, rows_of(k), k),
                       *grad_v = rows_like(c, rows_of(v), v);
    CALL_RUN(c, bevel_jagged_attention_backward(c->context, q, k, v, offsets, &options, grad_out,
                                                grad_q, grad_k, grad_v));
}

BINDING("JaggedParts")
void py_jagged_select(call *c, const bevel_jagged *input, const bevel_tensor *indices, int32_t axis,
                      OPTIONAL const bevel_tensor *stride_per_key) {
    bevel_selection selection = bevel_selection_of(indices);
    selection.axis = axis;
    selection.stride_per_key = stride_per_key;
    bevel_shape shape = {0};
    int64_t total = 0;
    CALL_RUN(c, bevel_jagged_select_output_shape(c->context, input, &selection, &shape, &total));
    bevel_jagged out;
    out.values = rows_like(c, total, input->values);
    out.lengths = call_output(c, NULL, shape.ndim, shape.sizes, input->lengths->dtype);
    out.weights = rows_like(c, total, input->weights);
    CALL_RUN(c, bevel_jagged_select(c->context, input, &selection, &out));
}

/* There are no `boundaries`, or a list of them for each block size. */
BINDING("tuple[Array, Array, Array | None, Array | None, Array | None]")
void py_block_bucketize(call *c, const bevel_jagged *input, const bevel_tensor *block_sizes,
                        int64_t shards, bool inverse, bool positions,
                        const bevel_tensor *boundaries, int64_t boundaries_count) {
    expect_range(c, shards, "shards", 1, BEVEL_MAX_SHARDS);
    const int64_t total = rows_of(input->values);
    bevel_jagged out;
    out.values = rows_like(c, total, input->values);
    out.lengths = output_like(c, NULL, &shards, 1, input->lengths, 0, input->lengths->dtype);
    out.weights = rows_like(c, total, input->weights);
    bevel_bucketize_options options = bevel_bucketize_defaults();
    options.inverse = rows_like(c, total, inverse ? input->values : NULL);
    options.positions = rows_like(c, total, positions ? input->values : NULL);
    options.boundaries = boundaries_count > 0 ? boundaries : NULL;
    CALL_RUN(c, bevel_block_bucketize(c->context, input, block_sizes, &options, &out));
}

BINDING("None")
void py_check_bounds(call *c, const bevel_tensor *ids, const bevel_tensor *offsets,
                     const bevel_tensor *rows) {
    CALL_RUN(c, bevel_check_bounds(c->context, ids, offsets, rows, NULL));
}

BINDING("int")
void py_repair_bounds(call *c, mutable_tensor ids, mutable_tensor offsets,
                      const bevel_tensor *rows) {
    int64_t repairs = 0;
    CALL_RUN(c, bevel_check_bounds(c->context, ids, offsets, rows, &repairs));
    call_add_value(c, "L", (long long)repairs);
}

BINDING("Array")
void py_regroup(call *c, NAMED("a matrix") const bevel_tensor *matrices, int64_t matrices_count,
                const bevel_tensor *blocks, int64_t width) {
    if (matrices_count == 0) {
        call_fail(c, PyExc_ValueError, "there are no matrices");
        return;
    }
    const bevel_tensor *y =
        call_output(c, NULL, 2, (int64_t[]){rows_of(matrices), width}, matrices->dtype);
    CALL_RUN(c, bevel_regroup(c->context, matrices, matrices_count, blocks, y));
}
