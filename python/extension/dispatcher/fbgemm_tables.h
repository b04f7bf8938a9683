/* What FBGEMM's lookups for inference and for training share. */
#pragma once

#include "served.h"

/* FBGEMM's numbers for these. */
enum { SPARSE_FP32 = 0, SPARSE_FP16 = 1, SPARSE_INT8 = 2, SPARSE_INT4 = 3, SPARSE_INT2 = 4 };
enum { SPARSE_BF16 = 5, POOLING_NONE = 2 };

bevel_pooling fbgemm_pooling(request *r, slot mode);
bevel_dtype fbgemm_output_type(request *r, slot type);

/* Features may name their tables in any order, though they seldom do. NULL after a failure. */
int64_t *fbgemm_sorted_starts(request *r, const bevel_tensor *starts);
/* The first of them past `start`. */
int64_t fbgemm_next_start(const int64_t *sorted, int64_t count, int64_t start, int64_t otherwise);

/* Refuses offsets and weights that a stock lookup would read past. `weights` may be 0. */
void fbgemm_guard_batch(request *r, slot table_starts, slot ids, slot given_offsets, slot weights);
