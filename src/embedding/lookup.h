/* The embedding lookup, whose plan the backward pass and the GPU launch share. */
#pragma once

#include "embedding/batch.h"
#include "embedding/kernels/optimizer.h"
#include "embedding/table.h"

/* ---- Checks ---- */

typedef struct bv_embedding_feature {
    bevel_feature given;
    const bv_embedding_table *table;
    int64_t number, dim;
    bv_indices remap;
    const struct bv_embedding_feature *next; /* with the same key */
    int64_t later;                           /* how many such follow */
} bv_embedding_feature;

typedef struct bv_embedding_collection {
    bv_embedding_table *tables;
    bv_embedding_feature *features, *end;
    const bv_embedding_feature **readers; /* the first feature of each key, or NULL */
    int64_t table_count, feature_count;
    int on_bad_id;
    bool pooled, rounds_as_fbgemm;
} bv_embedding_collection;

/* For any batch of so many keys. */
bevel_status bv_read_collection(bevel_context *context, const bevel_collection *given,
                                int64_t key_count, bool weighted,
                                bv_embedding_collection *collection);

typedef struct bv_embedding_operands {
    bv_embedding_collection collection;
    bv_keyed_batch batch;
} bv_embedding_operands;

/* Reads both. On the CPU, each id of an unpooled lookup becomes a bag of its own. */
bevel_status bv_read_embedding_operands(bevel_context *context, const bevel_collection *collection,
                                        const bevel_batch *batch, bool anywhere,
                                        bv_embedding_operands *operands);

/* ---- Plan and run ---- */

/* Where a feature's pooled rows lie, in elements: in the result, or with inverse indices in a
 * buffer from which they are copied to `column` of each sample. */
typedef struct bv_bag_layout {
    int64_t at, stride, column;
} bv_bag_layout;

/* The shape of a jagged batch is its offsets, so the plan borrows the batch. Only a run reads its
 * ids and weights. */
typedef struct bv_embedding_plan {
    const bv_embedding_collection *collection;
    const bv_keyed_batch *batch;
    bevel_shape shape;      /* of the result */
    bv_bag_layout *layouts; /* for each feature */
    int64_t bag_values;     /* of all features */

    /* Only on the CPU. A bag longer than the partition's block is pooled in pieces. */
    const bv_optimizer_kernels *steps;
    bv_partition partition;
    bool is_cached; /* all the tables are, together */
    int64_t piece_slots, piece_bytes, pieces_per_slot;
    bv_slot bags, pieces, first_of;
    int64_t scratch;
} bv_embedding_plan;

bevel_status bv_plan_embedding(bevel_context *context, const bv_embedding_collection *collection,
                               const bv_keyed_batch *batch, bv_embedding_plan *plan);

typedef struct bv_bad_ids {
    int64_t count, first; /* a position, or INT64_MAX */
} bv_bad_ids;

/* `out` is dense, and has the result's shape. Bad ids that are errors are left out, and noted. */
bv_bad_ids bv_run_embedding(bevel_context *context, const bv_embedding_plan *plan, float *out,
                            void *scratch);
bevel_status bv_gpu_embedding_lookup(bevel_context *context, const bv_embedding_plan *plan,
                                     bv_type out_type, void *out, int64_t *bad_ids);

/* Sets the partition's block and costs, from the bytes that an id and a bag move on average. */
void bv_share_out_bags(const bevel_context *context, int64_t id_bytes, int64_t bag_bytes,
                       bool is_cached, bv_partition *p);

/* ---- For runs in both directions ---- */

/* Calls `function` on each feature's share of a span, whose `segment` is then a bag of its key. */
void bv_for_each_feature(const bv_embedding_plan *plan, const bv_span *span,
                         void (*function)(void *job, const bv_embedding_feature *f,
                                          const bv_span *share),
                         void *job);

/* What an id stands for, if not a row. */
enum { BV_PRUNED = -1, BV_LEFT_OUT = -2, BV_BAD = -3 };

static inline int64_t bv_row_of_id(const bv_embedding_feature *f, int64_t id) {
    if (id == f->given.padding && id >= 0)
        return BV_LEFT_OUT;
    if (id == -1 && f->given.pruned)
        return BV_PRUNED;
    if (f->given.remap) {
        if ((uint64_t)id >= (uint64_t)f->remap.count)
            return BV_BAD;
        if ((id = bv_index_at(&f->remap, id)) == -1)
            return BV_PRUNED;
    }
    return (uint64_t)id < (uint64_t)f->table->count ? id : BV_BAD;
}

/* Likewise for the id at `position`, but a bad one is noted, and treated as the policy says. */
static inline int64_t bv_resolve_id(const bv_embedding_plan *plan, const bv_embedding_feature *f,
                                    int64_t position, _Atomic int64_t *first_bad,
                                    int64_t *bad_count) {
    const int64_t row = bv_row_of_id(f, bv_index_at(&plan->batch->ids, position));
    if (row != BV_BAD)
        return row;
    if (++*bad_count == 1)
        bv_atomic_min(first_bad, position);
    return plan->collection->on_bad_id == BEVEL_BAD_ID_ROW_0 && f->table->count > 0 ? 0
                                                                                    : BV_LEFT_OUT;
}

/* Fails, naming the id at `first_bad`, unless that is INT64_MAX or the policy allows bad ids. */
bevel_status bv_check_ids(bevel_context *context, const bv_embedding_plan *plan, int64_t first_bad);
