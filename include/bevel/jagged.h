/* Jagged tensors: segments of different lengths, stored one after another along the first dimension
 * of `values`. Segment i is [offsets[i], offsets[i + 1]), so there is one more offset than
 * segments.
 *
 * Offsets, lengths and indices are int32 or int64, in any mix. Offsets must not decrease or leave
 * the values, and lengths must not be negative: a refusal names the position. The cost of an
 * operator follows the number of values and segments, not how they are distributed, and the result
 * for a segment depends on neither its neighbours nor the number of threads. If another thread
 * writes an argument meanwhile, a call may be wrong or fail, but stays within its buffers.
 *
 * These run on a GPU too (see gpu.h): the reductions but softmax, lengths to offsets and back,
 * their total, length_per_key, padding and selection. Those that give numbers wait. There
 * `stride_per_key`, `padding` and a selection's `indices` may be on the host; on the device the
 * first two cost a wait. */
#ifndef BEVEL_JAGGED_H
#define BEVEL_JAGGED_H

#include <math.h>

#include "bevel/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Reductions ---- */

typedef enum bevel_reduction {
    BEVEL_REDUCE_SUM = 0,
    BEVEL_REDUCE_MEAN = 1,
    BEVEL_REDUCE_MIN = 2,
    BEVEL_REDUCE_MAX = 3,
} bevel_reduction;

typedef struct bevel_segment_options {
    size_t size;
    int64_t batch_size; /* multiplies every offset, as in FBGEMM's segment_sum_csr */
} bevel_segment_options;

static inline bevel_segment_options bevel_segment_defaults(void) {
    bevel_segment_options options = {sizeof options, 1};
    return options;
}

/* `values` is int32, int64 or float [n, ...], and `out` is [segments, ...] of the same type, except
 * that the mean of integers is float64. An empty segment gives 0, and one that holds a NaN gives
 * NaN. `options` may be NULL. BEVEL_ERROR_OVERFLOW: an integer sum does not fit. `out` is then
 * unspecified. */
BEVEL_API bevel_status bevel_segment_reduce(bevel_context *context, bevel_reduction reduction,
                                            const bevel_tensor *values, const bevel_tensor *offsets,
                                            const bevel_segment_options *options,
                                            const bevel_tensor *out);

/* bevel_segment_reduce with BEVEL_REDUCE_SUM and no options. */
BEVEL_API bevel_status bevel_segment_sum(bevel_context *context, const bevel_tensor *values,
                                         const bevel_tensor *offsets, const bevel_tensor *out);

/* Over each segment of float `values`, column by column. The offsets must cover all the values. */
BEVEL_API bevel_status bevel_segment_softmax(bevel_context *context, const bevel_tensor *values,
                                             const bevel_tensor *offsets, const bevel_tensor *out);

/* ---- Lengths and offsets ---- */

/* [n] to [n + 1], from 0. BEVEL_ERROR_OVERFLOW: the total does not fit the type of `out`. */
BEVEL_API bevel_status bevel_lengths_to_offsets(bevel_context *context, const bevel_tensor *lengths,
                                                const bevel_tensor *out);
/* [n + 1] to [n], of the same type. */
BEVEL_API bevel_status bevel_offsets_to_lengths(bevel_context *context, const bevel_tensor *offsets,
                                                const bevel_tensor *out);

/* Checks the offsets and gives the last, which is the number of values where the first is 0. */
BEVEL_API bevel_status bevel_offsets_total(bevel_context *context, const bevel_tensor *offsets,
                                           int64_t *total);

/* Each value's position in its segment. The offsets start at 0, and `out` is [total]. */
BEVEL_API bevel_status bevel_segment_positions(bevel_context *context, const bevel_tensor *offsets,
                                               const bevel_tensor *out);

/* `lengths` holds the segments of several keys, key after key: `stride_per_key` [keys] of them, or
 * the same number for each if that is NULL. `length_per_key` is int64 [keys] and `offset_per_key`
 * int64 [keys + 1], both on the host: lengths on a GPU cost one copy back. */
BEVEL_API bevel_status bevel_length_per_key(bevel_context *context, const bevel_tensor *lengths,
                                            const bevel_tensor *stride_per_key,
                                            const bevel_tensor *length_per_key,
                                            const bevel_tensor *offset_per_key);

/* ---- Padding. Values here and below are of any type. ---- */

/* `values` [n, ...] to `out` [segments, max_length, ...], cutting longer segments. `padding` is one
 * element of the values' type, or NULL for zeros. */
BEVEL_API bevel_status bevel_to_padded_dense(bevel_context *context, const bevel_tensor *values,
                                             const bevel_tensor *offsets,
                                             const bevel_tensor *padding, const bevel_tensor *out);

/* The reverse. The offsets start at 0, `out` is [total, ...], and positions past max_length get
 * zeros. */
BEVEL_API bevel_status bevel_from_padded_dense(bevel_context *context, const bevel_tensor *dense,
                                               const bevel_tensor *offsets,
                                               const bevel_tensor *out);

/* ---- Arithmetic. All operands are floats of one type, and the offsets cover the values. ---- */

/* Each row of `values` [total, ...] plus its place in `dense` [segments, max_length, ...], which
 * counts as 0 past max_length. With a first stride of 0, all segments share one. */
BEVEL_API bevel_status bevel_jagged_add_dense(bevel_context *context, const bevel_tensor *values,
                                              const bevel_tensor *offsets,
                                              const bevel_tensor *dense, const bevel_tensor *out);

/* Likewise for a product, which is 0 past max_length. */
BEVEL_API bevel_status bevel_jagged_multiply_dense(bevel_context *context,
                                                   const bevel_tensor *values,
                                                   const bevel_tensor *offsets,
                                                   const bevel_tensor *dense,
                                                   const bevel_tensor *out);

/* Each segment of `values` [total, m] times its matrix in `dense` [segments, m, n], as `out`
 * [total, n]. */
BEVEL_API bevel_status bevel_jagged_dense_bmm(bevel_context *context, const bevel_tensor *values,
                                              const bevel_tensor *offsets,
                                              const bevel_tensor *dense, const bevel_tensor *out);

/* Each segment of `values` [total, m], transposed, times that of `other` [total, n], as `out`
 * [segments, m, n]. One thread computes a segment's matrix. */
BEVEL_API bevel_status bevel_jagged_jagged_bmm(bevel_context *context, const bevel_tensor *values,
                                               const bevel_tensor *offsets,
                                               const bevel_tensor *other, const bevel_tensor *out);

typedef struct bevel_attention_options {
    size_t size;
    double scale; /* NaN for 1 / sqrt(size) */
    bool causal;  /* a position sees only itself and those before it */
} bevel_attention_options;

static inline bevel_attention_options bevel_attention_defaults(void) {
    bevel_attention_options options = {BEVEL_SIZE_THROUGH(bevel_attention_options, causal), NAN,
                                       false};
    return options;
}

/* softmax(scale * q k') v within each segment. `q` and `k` are [total, heads, size], and `v` and
 * `out` [total, heads, value size]. With one head, all may lack that dimension. Memory grows with
 * the longest segment, and not with its square. `options` may be NULL. */
BEVEL_API bevel_status bevel_jagged_attention(bevel_context *context, const bevel_tensor *q,
                                              const bevel_tensor *k, const bevel_tensor *v,
                                              const bevel_tensor *offsets,
                                              const bevel_attention_options *options,
                                              const bevel_tensor *out);

/* The gradients of `q`, `k` and `v`, from that of the result. One thread computes a segment's head.
 */
BEVEL_API bevel_status bevel_jagged_attention_backward(
    bevel_context *context, const bevel_tensor *q, const bevel_tensor *k, const bevel_tensor *v,
    const bevel_tensor *offsets, const bevel_attention_options *options,
    const bevel_tensor *grad_out, const bevel_tensor *grad_q, const bevel_tensor *grad_k,
    const bevel_tensor *grad_v);

/* ---- Selection and sharding ---- */

typedef struct bevel_jagged {
    const bevel_tensor *values;  /* [total, ...] */
    const bevel_tensor *lengths; /* which add up to the total */
    const bevel_tensor *weights; /* [total, ...], or NULL */
} bevel_jagged;

/* What the indices of a selection count:
 *     lengths [segments]                        segments
 *     lengths [keys, samples], axis 0           keys
 *     lengths [keys, samples], axis 1           samples, the same from every key
 *     lengths [segments] and stride_per_key     keys that have so many segments each
 * Indices may repeat and may leave some out. */
typedef struct bevel_selection {
    size_t size;
    const bevel_tensor *indices;
    const bevel_tensor *stride_per_key;
    int32_t axis;
} bevel_selection;

static inline bevel_selection bevel_selection_of(const bevel_tensor *indices) {
    bevel_selection selection = {BEVEL_SIZE_THROUGH(bevel_selection, axis), indices, NULL, 0};
    return selection;
}

/* The shape of the selected lengths, and the number of selected values. */
BEVEL_API bevel_status bevel_jagged_select_output_shape(bevel_context *context,
                                                        const bevel_jagged *input,
                                                        const bevel_selection *selection,
                                                        bevel_shape *lengths_shape, int64_t *total);

/* This is FBGEMM's jagged_index_select, permute_1D_sparse_data and permute_2D_sparse_data. Each
 * output has the type of its input. BEVEL_ERROR_INDEX: an index is out of range. */
BEVEL_API bevel_status bevel_jagged_select(bevel_context *context, const bevel_jagged *input,
                                           const bevel_selection *selection,
                                           const bevel_jagged *out);

#define BEVEL_MAX_SHARDS (1 << 16)

/* Any of the tensors may be NULL. */
typedef struct bevel_bucketize_options {
    size_t size;
    /* [keys] numbers of segments. The lengths are then [segments], and [shards, segments]. */
    const bevel_tensor *stride_per_key;
    /* [keys] multiples of `shards`, for n blocks of which each shard owns a run of m. An id below
     * b * n then goes to shard id / (b * m) as id % (b * m), and any other to shard id % n / m as
     * id / n. */
    const bevel_tensor *block_counts;
    /* For uneven shards, an array with a list for each key: each shard's first id, rising from 0,
     * and then the end. An id goes to the shard that holds it, counted from that one's first, and
     * one past the end to shard id % shards as id / shards. A key whose b is 0 has raw ids: the
     * shard that holds id % n * end / n gets id / n. */
    const bevel_tensor *boundaries;
    /* Further outputs, [total] and of the ids' type: where each input went, the shard that it went
     * to, and each output's place in its old segment. */
    const bevel_tensor *inverse, *shard_of, *positions;
    bool keeps_ids; /* deals them out unchanged */
} bevel_bucketize_options;

static inline bevel_bucketize_options bevel_bucketize_defaults(void) {
    bevel_bucketize_options options = {BEVEL_SIZE_THROUGH(bevel_bucketize_options, keeps_ids),
                                       NULL,
                                       NULL,
                                       NULL,
                                       NULL,
                                       NULL,
                                       NULL,
                                       false};
    return options;
}

/* Deals ids to row-wise shards, keeping their order. `input` has lengths [keys, samples] and int32
 * or int64 values, and `out` has lengths [shards, keys, samples].
 *
 * With its key's entry b of `block_sizes`, an id, taken as unsigned, goes to shard id / b as id % b
 * if it is below b * shards, and otherwise to shard id % shards as id / shards. `options` may be
 * NULL. */
BEVEL_API bevel_status bevel_block_bucketize(bevel_context *context, const bevel_jagged *input,
                                             const bevel_tensor *block_sizes,
                                             const bevel_bucketize_options *options,
                                             const bevel_jagged *out);

/* Checks `ids` against the `rows` [keys] of their tables, with `offsets` [keys * samples + 1] that
 * run from 0 to the number of ids. An id of -1 stands for a pruned row, and passes.
 *
 * If `repairs` is NULL, a fault is refused. Otherwise it is mended in place and counted there: an
 * id becomes 0, and an offset is clamped between the one before it and the number of ids. */
BEVEL_API bevel_status bevel_check_bounds(bevel_context *context, const bevel_tensor *ids,
                                          const bevel_tensor *offsets, const bevel_tensor *rows,
                                          int64_t *repairs);

/* Fills the columns of `out` [B, width] with blocks of columns from `count` matrices [B, *] of its
 * type. Each row of `blocks` [n, 3] is a matrix's number, a first column and a width. */
BEVEL_API bevel_status bevel_regroup(bevel_context *context, const bevel_tensor *matrices,
                                     int64_t count, const bevel_tensor *blocks,
                                     const bevel_tensor *out);

#ifdef __cplusplus
}
#endif

#endif
