/* Embedding tables: lookups, search, updates and files.
 *
 * A bag is summed in the order of its ids, in float32, in blocks of 1,024 ids that are joined in
 * order. So results are the same, bit for bit, on every tier and with any number of threads.
 * Many threads may read a table at once. If one changes a table or a batch that another is using,
 * that call may read a mix of old and new values, or fail, but stays within its buffers.
 *
 * A lookup runs where its ids are, with the same bits on a GPU (see gpu.h). Its tables may then be
 * on the device, or in host-mapped or managed memory. `stride_per_key` may be on the host, and
 * otherwise costs a wait. Everything else here runs only on the CPU. */
#ifndef BEVEL_EMBEDDING_H
#define BEVEL_EMBEDDING_H

#include "bevel/core.h"
#include "bevel/io.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Tables ---- */

#define BEVEL_MAX_TABLE_DIM (1 << 18)

/* A quantized row holds unsigned codes q, the first in the lowest bits, for scale * q + bias. */
typedef enum bevel_row_layout {
    BEVEL_LAYOUT_TORCH = 0,  /* codes, scale, bias: float32 with 8 bits, and otherwise float16 */
    BEVEL_LAYOUT_FBGEMM = 1, /* float16 scale and bias, then codes, as in table-batched lookups */
    BEVEL_LAYOUT_SBHALF = 2, /* codes, then float16 scale and bias, as FBGEMM's quantizer gives */
} bevel_row_layout;

/* Describes memory that the caller owns, such as a bevel_region's, and that is used in place. */
typedef struct bevel_table {
    size_t size;
    /* Floats [rows, dim] with any strides, or uint8 [rows, bevel_row_bytes] with whole rows. */
    bevel_tensor rows;
    int32_t bits;   /* of a code: 8, 4 or 2; or 0 for floats */
    int32_t layout; /* a bevel_row_layout; only for codes, as is `dim` */
    int64_t dim;
    /* Random numbers follow these, so that a shard draws what those rows of the whole would. */
    int64_t id;        /* below 2^32 */
    int64_t first_row; /* the last row's number must be below 2^48 */
    const char *name;  /* for messages and files, or NULL */
} bevel_table;

static inline bevel_table bevel_packed_table(bevel_tensor rows, int32_t bits,
                                             bevel_row_layout layout, int64_t dim) {
    bevel_table table = {sizeof table, rows, bits, layout, dim, 0, 0, NULL};
    return table;
}

/* A table that is this float matrix. */
static inline bevel_table bevel_float_table(bevel_tensor rows) {
    return bevel_packed_table(rows, 0, BEVEL_LAYOUT_TORCH, 0);
}

/* The size of a quantized row. */
BEVEL_API bevel_status bevel_row_bytes(bevel_context *context, int32_t bits,
                                       bevel_row_layout layout, int64_t dim, int64_t *bytes);

/* Replaces the rows `ids` [n], or all if that is NULL, by float `values` [n, dim]. Where an id
 * repeats, the last wins. Quantizing gives torch's and FBGEMM's bytes, but refuses a row that
 * would decode to NaN. A finite value that a row of floats would hold as infinity is refused too. A
 * refused call changes nothing. */
BEVEL_API bevel_status bevel_table_write(bevel_context *context, const bevel_table *table,
                                         const bevel_tensor *ids, const bevel_tensor *values);

/* Likewise for all rows of a new table. It reads the values only once, so a refused call leaves
 * some rows written. */
BEVEL_API bevel_status bevel_table_fill(bevel_context *context, const bevel_table *table,
                                        const bevel_tensor *values);

/* All rows as float `out` [rows, dim]. For some, look them up unpooled. */
BEVEL_API bevel_status bevel_table_read(bevel_context *context, const bevel_table *table,
                                        const bevel_tensor *out);

/* Copies to a table of the same shape and type, in any layout that keeps the values: so
 * not from float32 scales to float16 ones. */
BEVEL_API bevel_status bevel_table_copy(bevel_context *context, const bevel_table *from,
                                        const bevel_table *to);

typedef enum bevel_initializer {
    BEVEL_INITIALIZE_UNIFORM = 0, /* in [first, second) */
    BEVEL_INITIALIZE_NORMAL = 1,  /* with mean `first` and deviation `second` */
} bevel_initializer;

/* Each value follows from the seed, the table's id, the row's number and the column alone. It is
 * drawn as float32, and then stored as bevel_table_write would. */
BEVEL_API bevel_status bevel_table_initialize(bevel_context *context, const bevel_table *table,
                                              uint64_t seed, bevel_initializer initializer,
                                              float first, float second);

/* ---- Lookups ---- */

/* An empty bag gives zeros. A mean is the weighted sum over the number of ids. */
typedef enum bevel_pooling {
    BEVEL_POOL_SUM = 0,
    BEVEL_POOL_MEAN = 1,
    BEVEL_POOL_MAX = 2,  /* takes no weights; a NaN wins */
    BEVEL_POOL_NONE = 3, /* a row for each id, which is zeros where the id is left out */
} bevel_pooling;

typedef enum bevel_bad_id_policy {
    BEVEL_BAD_ID_ERROR = 0, /* BEVEL_ERROR_INDEX, which names the first */
    BEVEL_BAD_ID_SKIP = 1,  /* as if it were not there */
    BEVEL_BAD_ID_ROW_0 = 2,
} bevel_bad_id_policy;

/* Looks up one key of a batch in one table. Features may share either. */
typedef struct bevel_feature {
    size_t size;
    int64_t table, key;
    const char *name; /* for messages, or NULL */
    int64_t padding;  /* an id that is left out, also from a mean's count; or negative */
    /* Integers that give each id its row, or -1 if it is pruned; or NULL. A pruned id adds nothing
     * to a bag, but a mean counts it, as FBGEMM's does. */
    const bevel_tensor *remap;
    int32_t pooling; /* a bevel_pooling */
    bool pruned;     /* the id -1 is pruned too, and not bad */
} bevel_feature;

static inline bevel_feature bevel_feature_of(int64_t table, int64_t key, bevel_pooling pooling) {
    bevel_feature feature = {
        BEVEL_SIZE_THROUGH(bevel_feature, pruned), table, key, NULL, -1, NULL, pooling, false};
    return feature;
}

typedef struct bevel_collection {
    size_t size;
    const bevel_table *tables;
    int64_t table_count;
    const bevel_feature *features;
    int64_t feature_count;
    int32_t on_bad_id; /* a bevel_bad_id_policy */
    /* A lookup's mean multiplies by the reciprocal of its count, and its bfloat16 result rounds
     * ties away from zero. */
    bool rounds_as_fbgemm;
} bevel_collection;

static inline bevel_collection bevel_collection_of(const bevel_table *tables, int64_t table_count,
                                                   const bevel_feature *features,
                                                   int64_t feature_count) {
    bevel_collection collection = {BEVEL_SIZE_THROUGH(bevel_collection, rounds_as_fbgemm),
                                   tables,
                                   table_count,
                                   features,
                                   feature_count,
                                   BEVEL_BAD_ID_ERROR,
                                   false};
    return collection;
}

/* The bags of several keys, key after key. All integers are int32 or int64. */
typedef struct bevel_batch {
    size_t size;
    int64_t keys;
    const bevel_tensor *ids; /* [n], or [bags, length] */
    /* For ids of one dimension, one of: [bags]; [bags + 1], from 0 to n; and the first [bags] of
     * those. */
    const bevel_tensor *lengths, *offsets, *starts;
    const bevel_tensor *weights;        /* floats with the shape of the ids, or NULL */
    const bevel_tensor *stride_per_key; /* [keys] numbers of bags; NULL if they are equal */
    /* [keys, samples]: each sample's bag of each key; or NULL. */
    const bevel_tensor *inverse_indices;
} bevel_batch;

static inline bevel_batch bevel_batch_of(int64_t keys, const bevel_tensor *ids,
                                         const bevel_tensor *lengths) {
    bevel_batch batch = {sizeof batch, keys, ids, lengths, NULL, NULL, NULL, NULL, NULL};
    return batch;
}

/* [samples, all features' widths]. If the features' keys differ in their number of bags and there
 * are no inverse indices, it is flat instead: each feature's [bags, width] in turn. Unpooled
 * features must be all there are, one for each key and of one width: the shape is then that of
 * the ids, and the width. */
BEVEL_API bevel_status bevel_embedding_output_shape(bevel_context *context,
                                                    const bevel_collection *collection,
                                                    const bevel_batch *batch, bevel_shape *shape);

/* `out` is float. Work is shared by ids, however they fall into bags and tables. Ids are checked as
 * they are used, so after BEVEL_ERROR_INDEX `out` is unspecified. `bad_ids` may be NULL;
 * otherwise a lookup on a GPU waits for that count, unless bad ids are errors. */
BEVEL_API bevel_status bevel_embedding_lookup(bevel_context *context,
                                              const bevel_collection *collection,
                                              const bevel_batch *batch, const bevel_tensor *out,
                                              int64_t *bad_ids);

/* The lookup of one table, with [bags + 1] offsets. */
BEVEL_API bevel_status bevel_embedding_bag(bevel_context *context, const bevel_table *table,
                                           const bevel_tensor *ids, const bevel_tensor *offsets,
                                           bevel_pooling pooling, const bevel_tensor *out);

/* ---- Search ---- */

typedef enum bevel_metric {
    BEVEL_METRIC_INNER_PRODUCT = 0,
    BEVEL_METRIC_COSINE = 1, /* which is 0 for a row or a query of zeros */
} bevel_metric;

typedef struct bevel_search_options {
    size_t size;
    /* Integers [n]: rows to leave out, in any order, among which -1 is ignored; or NULL. */
    const bevel_tensor *exclude;
    /* [queries + 1], from 0 to n: each query's part of `exclude`. With NULL they share all of it.
     */
    const bevel_tensor *exclude_offsets;
    int32_t metric; /* a bevel_metric */
} bevel_search_options;

static inline bevel_search_options bevel_search_defaults(void) {
    bevel_search_options options = {BEVEL_SIZE_THROUGH(bevel_search_options, metric), NULL, NULL,
                                    BEVEL_METRIC_INNER_PRODUCT};
    return options;
}

/* The exact best k rows for each of the float `queries` [queries, dim], best first: float `scores`
 * and int64 `rows`, both [queries, k]. For one query all three may lack the first dimension. k is
 * at most the number of rows. Where `exclude` leaves fewer, the rest are row -1 and score
 * -infinity. Ties go to the lower row, and NaN comes last. `options` may be NULL.
 *
 * An inner product is one chain of float32 fused multiply-adds over the decoded row. So a query's
 * result has the same bits on every tier, with any number of threads, and in any batch. After
 * BEVEL_ERROR_INTERRUPTED the outputs are unspecified. */
BEVEL_API bevel_status bevel_embedding_search(bevel_context *context, const bevel_table *table,
                                              const bevel_tensor *queries,
                                              const bevel_search_options *options,
                                              const bevel_tensor *scores, const bevel_tensor *rows);

/* ---- Training ----
 * The gradients of each distinct row are summed in the order of the features and their ids.
 * `grad_out` has the lookup's shape. `grad_weights` is NULL, or takes the gradient of the batch's
 * weights. A refused call changes no table. */

/* With g a row's gradient and h its state, which starts at 0: */
typedef enum bevel_optimizer_kind {
    BEVEL_SGD = 0,             /* w -= rate * g */
    BEVEL_ADAGRAD = 1,         /* h += g * g; w -= rate * g / (sqrt(h) + epsilon) */
    BEVEL_ROWWISE_ADAGRAD = 2, /* likewise, with one h for a row and the mean of g * g */
    /* As torch's SparseAdam, with t = step + 1: m += (1 - beta1) * (g - m); h += (1 - beta2) *
     * (g * g - h); w -= rate * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(h) + epsilon) */
    BEVEL_ADAM = 3,
    BEVEL_ROWWISE_ADAM = 4, /* likewise, with one h for a row and the mean of g * g */
} bevel_optimizer_kind;

typedef struct bevel_optimizer {
    size_t size;
    int32_t kind; /* a bevel_optimizer_kind */
    float learning_rate, epsilon;
    /* For float16 and bfloat16: round up or down by chance, so that small updates count. The chance
     * follows from the seed, the step, the table's id, the row's number and the column. */
    bool stochastic_rounding;
    uint64_t seed;
    int64_t step; /* from 0; add 1 for each call */
    /* Dense float32 for each table. Adagrad's is [rows, dim], or row-wise [rows]. Adam's has a
     * row's m and then its h: [rows, 2 * dim], or row-wise [rows, dim + 1]. */
    const bevel_tensor *states;
    const bool *frozen; /* for each table, or NULL. Quantized and float64 ones must be */
    double beta1, beta2;
    /* Of the rows in the batch: g += weight_decay * w, or decoupled w -= rate * weight_decay * w.
     */
    float weight_decay;
    bool decoupled;
} bevel_optimizer;

static inline bevel_optimizer bevel_optimizer_of(bevel_optimizer_kind kind, float learning_rate) {
    bevel_optimizer optimizer = {BEVEL_SIZE_THROUGH(bevel_optimizer, decoupled),
                                 kind,
                                 learning_rate,
                                 1e-8F,
                                 true,
                                 0,
                                 0,
                                 NULL,
                                 NULL,
                                 0.9,
                                 0.999,
                                 0,
                                 false};
    return optimizer;
}

/* The backward pass and the update in one. It refuses tables and states that overlap. A finite
 * result that a 16-bit row cannot hold becomes the largest value that it can.
 *
 * It runs on the device of the ids, with the CPU's bits, and does not wait. A bad id, offset or
 * inverse index is then reported by the next wait, and no table or state has changed. A graph
 * cannot capture it with Adam or stochastic rounding, which depend on `step`. */
BEVEL_API bevel_status bevel_embedding_step(bevel_context *context,
                                            const bevel_collection *collection,
                                            const bevel_batch *batch, const bevel_tensor *grad_out,
                                            const bevel_optimizer *optimizer,
                                            const bevel_tensor *grad_weights);

/* Room for one table's gradient: int64 [room] and float32 [room, dim], both dense, or both NULL for
 * none. The lesser of its rows and its ids is always enough. */
typedef struct bevel_row_gradients {
    const bevel_tensor *rows, *values;
    int64_t count; /* is set to the number of distinct rows, which come in rising order */
} bevel_row_gradients;

/* The backward pass alone. `gradients` has an entry for each table. */
BEVEL_API bevel_status bevel_embedding_backward(
    bevel_context *context, const bevel_collection *collection, const bevel_batch *batch,
    const bevel_tensor *grad_out, bevel_row_gradients *gradients, const bevel_tensor *grad_weights);

/* ---- Files ---- */

/* As bevel_file_save, with each table as a tensor of its name, and metadata that describes it. Keys
 * that start with "bevel.table" are taken. Saving some tables of a model updates that model. */
BEVEL_API bevel_status bevel_tables_save(bevel_context *context, const char *path,
                                         const bevel_table *tables, int64_t table_count,
                                         const bevel_named_tensor *others, int64_t other_count,
                                         const bevel_metadata *metadata, int64_t metadata_count);

/* As bevel_tables_save, but discards whatever the file held. */
BEVEL_API bevel_status bevel_tables_replace(bevel_context *context, const char *path,
                                            const bevel_table *tables, int64_t table_count,
                                            const bevel_named_tensor *others, int64_t other_count,
                                            const bevel_metadata *metadata, int64_t metadata_count);

/* Describes the tables of an open file in the order of their saving, as many as fit in `room`, and
 * counts them all. They use the file's memory. Start `tables[0]` from an initialiser. */
BEVEL_API bevel_status bevel_file_tables(bevel_context *context, const bevel_file *file,
                                         bevel_table *tables, int64_t room, int64_t *count);

#ifdef __cplusplus
}
#endif

#endif
