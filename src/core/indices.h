/* Offsets, lengths and indices of either width, and their checks.
 *
 * Another thread may write a caller's list during the call, so a check of it proves nothing about a
 * later load. What becomes an address is either read from a private copy, checked after it was
 * made, or loaded once and checked as a value. */
#ifndef BEVEL_CORE_INDICES_H
#define BEVEL_CORE_INDICES_H

#include "core/kernels/indices.h"
#include "core/scratch.h"
#include "core/view.h"

typedef struct bv_indices {
    const char *name;
    char *data; /* dense */
    int64_t count;
    bool wide; /* int64, or else int32 */
    const bv_index_kernels *kernels;
    bool is_private; /* in scratch, where no other thread writes */
    bool on_gpu;     /* then the checks of its contents below are left to the kernels that use it */
} bv_indices;

/* Volatile, or the compiler could check one load and use another. */
static inline int64_t bv_index_at(const bv_indices *x, int64_t i) {
    return x->wide ? ((const volatile int64_t *)x->data)[i]
                   : ((const volatile int32_t *)x->data)[i];
}

static inline void bv_set_index(const bv_indices *x, int64_t i, int64_t value) {
    if (x->wide)
        ((int64_t *)x->data)[i] = value;
    else
        ((int32_t *)x->data)[i] = (int32_t)value;
}

static inline int64_t bv_index_size(const bv_indices *x) { return x->wide ? 8 : 4; }
static inline char *bv_index_address(const bv_indices *x, int64_t i) {
    return x->data + i * bv_index_size(x);
}
static inline bv_type bv_index_type(const bv_indices *x) { return x->wide ? BV_I64 : BV_I32; }

/* ---- For plans, which hold lists without data ---- */

bv_indices bv_indices_like(const bevel_context *context, const bv_view *view);

static inline bv_indices bv_indices_in(const bv_indices *planned, const void *data) {
    bv_indices list = *planned;
    list.data = (char *)data;
    return list;
}

/* A private list in a run's scratch. */
typedef struct bv_index_slot {
    bv_indices list;
    bv_slot slot;
} bv_index_slot;

bv_index_slot bv_reserve_indices(const bevel_context *context, int64_t *scratch, const char *name,
                                 int64_t count, bool wide);

static inline bv_indices bv_indices_at(void *scratch, const bv_index_slot *reserved) {
    return bv_indices_in(&reserved->list, bv_slot_at(scratch, reserved->slot));
}

/* `from` has the type and the count of `to`. */
void bv_copy_indices(bevel_context *context, const void *from, const bv_indices *to);

/* ---- Arguments ---- */

/* Checks for one dimension of BV_INDICES. */
bevel_status bv_view_list(bevel_context *context, const bevel_tensor *tensor, const char *name,
                          bv_view *view);

/* All the elements of a view of BV_INDICES, in C order. */
bevel_status bv_indices_to_read(bevel_context *context, const bv_view *view, bv_indices *indices);
bevel_status bv_indices_to_write(bevel_context *context, const bv_view *view, bv_indices *indices);
bevel_status bv_take_indices(bevel_context *context, const char *name, int64_t count, bool wide,
                             bv_indices *indices);

/* Replaces a caller's list on the host by a private copy. */
bevel_status bv_make_private(bevel_context *context, bv_indices *indices);

/* The error for a list that a later pass found other than an earlier one. */
bevel_status bv_refuse_changed(bevel_context *context, const bv_indices *indices);

/* Views and reads a one-dimensional argument. */
bevel_status bv_read_indices(bevel_context *context, const bevel_tensor *tensor, const char *name,
                             bv_indices *indices);

/* As bv_view_list, and refuses an empty one. */
bevel_status bv_view_offsets(bevel_context *context, const bevel_tensor *tensor, const char *name,
                             bv_view *view);

/* Checks that there is at least one offset, and that they rise from 0 or more to `limit` or less.
 */
bevel_status bv_check_offsets(bevel_context *context, const bv_indices *offsets, int64_t limit);
bevel_status bv_read_offsets(bevel_context *context, const bevel_tensor *tensor, int64_t limit,
                             bv_indices *offsets);
/* For operators that give a result for every value: the offsets must run from 0 to `total`. */
bevel_status bv_expect_cover(bevel_context *context, const bv_indices *offsets, int64_t total,
                             const char *name);

/* ---- Lengths to offsets: a parallel prefix sum in two passes ---- */

enum { BV_MOST_LENGTH_PARTS = 256 };

typedef struct bv_length_sums {
    int64_t total, part_size;
    bv_length_sum before[BV_MOST_LENGTH_PARTS + 1]; /* each part, and the end */
} bv_length_sums;

/* Checks that the lengths are not negative, and add up to INT32_MAX or INT64_MAX at most. */
bevel_status bv_sum_lengths(bevel_context *context, const bv_indices *lengths, int64_t limit,
                            bv_length_sums *sums);

/* `offsets` has one more element, and can hold the total. If it is private, it rises from 0 to that
 * total or the call fails. */
bevel_status bv_write_offsets(bevel_context *context, const bv_indices *lengths,
                              const bv_length_sums *sums, const bv_indices *offsets);

/* Both passes. */
bevel_status bv_accumulate(bevel_context *context, const bv_indices *lengths,
                           const bv_indices *offsets);

/* Likewise, into scratch, and as int32 where the lengths are and their total fits. */
bevel_status bv_offsets_of(bevel_context *context, const bv_indices *lengths, bv_indices *offsets);

/* The first pass alone. */
bevel_status bv_total_length(bevel_context *context, const bv_indices *lengths, int64_t *total);

/* Whether `sum`, over `count` lengths, shows that none is negative and that it has not wrapped. */
static inline bool bv_is_plain_sum(bv_length_sum sum, int64_t count) {
    return sum.bits >= 0 && bv_product(sum.bits, count) < INT64_MAX;
}

#endif
