/* FBGEMM's operators on one request's few lengths and ids, where the library's checks and plan
 * would take longer than the work.
 *
 * Each gives false for anything but short, dense, sound lists of int32 or int64, and the library
 * then does the call or names the fault. Results are fresh tensors of the operator's shapes. */
#ifndef BEVEL_SHORT_LISTS_H
#define BEVEL_SHORT_LISTS_H

#include "request.h"

enum { MOST_SHORT_SEGMENTS = 512 };

bool short_cumsum(const bevel_tensor *lengths, const bevel_tensor *out);
bool short_segment_sum(const bevel_tensor *values, const bevel_tensor *offsets, int64_t scale,
                       const bevel_tensor *out);
bool short_offsets_range(const bevel_tensor *starts, const bevel_tensor *out);
/* With zeros. */
bool short_pad(const bevel_tensor *values, const bevel_tensor *offsets, const bevel_tensor *out);
/* Of any length, since the library has no such operator. */
bool short_invert(const bevel_tensor *order, const bevel_tensor *out);
bool short_ids_are_in_bounds(const bevel_tensor *ids, const bevel_tensor *offsets,
                             const bevel_tensor *rows);

/* A permutation takes two steps, since its results' size follows from the first. */
typedef struct short_permutation {
    int64_t count, total; /* of the chosen items, and of their values */
    int64_t order[MOST_SHORT_SEGMENTS], starts[MOST_SHORT_SEGMENTS + 1];
} short_permutation;

bool short_plan_permute(const bevel_jagged *input, const bevel_tensor *order, short_permutation *p);
void short_permute(const bevel_jagged *input, const short_permutation *p, const bevel_jagged *out);

bool short_bucketize(const bevel_jagged *input, const bevel_tensor *block_sizes,
                     const bevel_bucketize_options *options, const bevel_jagged *out);

#endif
