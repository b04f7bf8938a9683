/* What the host does for both lookups and training on a GPU. */
#pragma once

#include "jagged/gpu/segments.h"

#include "embedding/gpu/feature.h"
#include "embedding/lookup.h"

/* With vectors of that size. Packed rows have no elements, and their vectors are words. */
bv_row_access bv_row_access_of(const bv_embedding_table *table, int64_t vector_bytes);

/* All but what depends on the launch. */
bv_gpu_feature bv_gpu_describe_feature(bevel_context *context, const bv_embedding_plan *plan,
                                       const bv_embedding_feature *f);

/* The offsets of all bags. Only those that are made from lengths have been checked. */
bevel_status bv_gpu_open_bags(bevel_context *context, const bv_keyed_batch *batch,
                              bv_gpu_offsets *bags);

/* The number of the fault of a bad inverse index, which takes the key, the sample and the index. */
int32_t bv_gpu_bad_inverse(bevel_context *context);

/* The logarithm of the threads of a wave that share a row, each with one of its `lanes`. */
int bv_team_bits(const bevel_context *context, int64_t lanes, int64_t fewest);

/* Two pointers of a launch, from which it reaches its tables and what goes with each. */
typedef struct bv_gpu_bases {
    const char *tables, *others;
} bv_gpu_bases;

/* False if one is out of reach. The first addresses become the bases, and either may be NULL. */
bool bv_gpu_reach(const bevel_context *context, bv_gpu_bases *bases, const void *table,
                  const void *other, int64_t *table_distance, int64_t *other_distance);

/* Likewise for a feature's table and remap. */
bool bv_gpu_reach_feature(const bevel_context *context, bv_gpu_bases *bases,
                          const bv_embedding_feature *f, bv_gpu_feature *described);
