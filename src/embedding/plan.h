/* A collection and a batch, checked, as the lookup and the backward pass both see them. */
#ifndef BEVEL_EMBEDDING_PLAN_H
#define BEVEL_EMBEDDING_PLAN_H

#include "core/partition.h"
#include "embedding/table.h"

/* Rows of float32, `stride` floats apart. */
typedef struct bv_rows {
    float *data;
    int64_t stride;
} bv_rows;

typedef struct bv_feature {
    bevel_feature given;
    const bv_table *table;
    int64_t dim;
    bv_indices remap;
    const struct bv_feature *next; /* with the same key */
    int64_t later;                 /* how many such follow */
    bv_rows bags;                  /* a row for each of the key's segments */
    bv_rows samples; /* its columns of the caller's matrix: the same, but for inverse indices */
} bv_feature;

typedef struct bv_plan {
    bv_table *tables;
    bv_feature *features;
    int64_t *first_segment;     /* of each key, and one past the last */
    const bv_feature **readers; /* the first feature of each key, or NULL */
    int64_t table_count, feature_count, key_count;
    int on_bad_id;
    bool pooled, rounds_as_fbgemm;
    bv_view id_view;
    bv_indices ids, offsets, inverse; /* one that is absent has no name; only ids are shared */
    bv_indices lengths;   /* only on a GPU, whose `offsets` are as the batch gave them */
    const float *weights; /* or NULL */
    /* Its segments are the bags, or for unpooled features the single ids. */
    bv_partition partition;
    bevel_shape shape; /* of the result */
    const bv_step_kernels *steps;
    _Atomic int64_t first_bad, bad_count;
} bv_plan;

/* Begins the call: on the CPU, or where the ids are. */
bevel_status bv_read_plan(bevel_context *context, const bevel_collection *collection,
                          const bevel_batch *batch, bv_plan *plan);
bevel_status bv_read_plan_anywhere(bevel_context *context, const bevel_collection *collection,
                                   const bevel_batch *batch, bv_plan *plan);

/* `out` is dense, and has the result's shape. */
bevel_status bv_gpu_embedding_lookup(bevel_context *context, const bv_plan *plan, bv_type out_type,
                                     void *out, int64_t *bad_ids);

/* Gives the features their rows in `data`, which has the result's shape and is dense. Bags that
 * inverse indices name get zeroed scratch memory. */
bevel_status bv_place_rows(bevel_context *context, bv_plan *plan, float *data);

static inline int64_t bv_segments_of(const bv_plan *plan, const bv_feature *f) {
    return plan->first_segment[f->given.key + 1] - plan->first_segment[f->given.key];
}

static inline int64_t bv_first_id_of(const bv_plan *plan, int64_t key) {
    return bv_segment_start(&plan->partition, plan->first_segment[key]);
}

static inline int64_t bv_ids_of(const bv_plan *plan, const bv_feature *f) {
    return bv_first_id_of(plan, f->given.key + 1) - bv_first_id_of(plan, f->given.key);
}

/* The last of `count` rising starts that is not past `x`. */
static inline int64_t bv_last_at_most(const int64_t *starts, int64_t count, int64_t x) {
    int64_t low = 0;
    for (; count > 1; count -= count / 2)
        low += starts[low + count / 2] <= x ? count / 2 : 0;
    return low;
}

/* Calls `function` on each feature's share of a span, with `segment` counted from its key's first.
 */
void bv_for_each_feature(const bv_plan *plan, const bv_span *span,
                         void (*function)(void *job, const bv_feature *f, const bv_span *share),
                         void *job);

/* What an id stands for, if not a row. */
enum { BV_PRUNED = -1, BV_LEFT_OUT = -2, BV_BAD = -3 };

static inline int64_t bv_row_of_id(const bv_feature *f, int64_t id) {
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

/* Likewise, but a bad id is counted in `bad_count`, and treated as the policy says. */
static inline int64_t bv_resolve(bv_plan *plan, const bv_feature *f, int64_t position,
                                 int64_t *bad_count) {
    const int64_t row = bv_row_of_id(f, bv_index_at(&plan->ids, position));
    if (row != BV_BAD)
        return row;
    if (++*bad_count == 1)
        bv_atomic_min(&plan->first_bad, position);
    return plan->on_bad_id == BEVEL_BAD_ID_ROW_0 && f->table->count > 0 ? 0 : BV_LEFT_OUT;
}

/* Fails, naming the first bad id, if there was one and the policy says so. */
bevel_status bv_check_ids(bevel_context *context, const bv_plan *plan);

#endif
