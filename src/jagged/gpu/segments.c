/* Offsets on a GPU, and moving the segments that they bound. */
#include "jagged/gpu/segments.h"

#include "gpu_sources/jagged_gather.h"
#include "gpu_sources/jagged_lists.h"
#include "gpu_sources/jagged_scan.h"
#include "jagged/gpu/gather_params.h"
#include "jagged/gpu/scan_params.h"

bevel_status bv_read_host_indices(bevel_context *context, const bevel_tensor *tensor,
                                  const char *name, bv_indices *indices) {
    bv_view view;
    BV_TRY(bv_view_here_or_on_host(context, tensor, name, BV_INDICES, &view));
    BV_TRY(bv_expect_ndim(context, &view, 1, "a list of integers"));
    BV_TRY(bv_indices_to_read(context, &view, indices));
    if (!view.on_gpu)
        return BEVEL_OK;
    const void *address = indices->data;
    BV_TRY(bv_take_indices(context, name, view.count, indices->wide, indices));
    return bv_gpu_fetch(context, address, view.count * bv_type_size(view.type), indices->data);
}

bv_gpu_offsets bv_gpu_listed(bevel_context *context, const bv_indices *offsets, int64_t limit,
                             bool covers) {
    static const bv_fault falls = {BEVEL_ERROR_VALUE,
                                   "offsets[%" PRId64 "] is %" PRId64 ", less than %" PRId64},
                          overruns = {BEVEL_ERROR_VALUE,
                                      "offsets[%" PRId64 "] is %" PRId64
                                      ", past the end of the values at %" PRId64},
                          falls_short = {BEVEL_ERROR_VALUE,
                                         "offsets[%" PRId64 "] is %" PRId64 ", expected %" PRId64
                                         " so as to cover the values"};
    return (bv_gpu_offsets){{offsets->count - 1, offsets->count, limit, 1, offsets->wide, covers,
                             (int32_t)bv_gpu_fault(context, &falls),
                             (int32_t)bv_gpu_fault(context, &overruns),
                             (int32_t)bv_gpu_fault(context, &falls_short)},
                            offsets->data};
}

bv_gpu_offsets bv_gpu_even(int64_t segments, int64_t length) {
    return (bv_gpu_offsets){.bounds = {.segments = segments, .limit = segments, .scale = length}};
}

bevel_status bv_gpu_partition(bevel_context *context, const bv_partition *partition,
                              bv_gpu_offsets *offsets) {
    const bv_indices *list = partition->offsets;
    *offsets = list ? bv_gpu_listed(context, list, bv_index_at(list, partition->segments), false)
                    : bv_gpu_even(partition->segments, partition->scale);
    return list ? bv_gpu_upload(context, list->data, list->count * (list->wide ? 8 : 4),
                                &offsets->data)
                : BEVEL_OK;
}

static bevel_status scan(bevel_context *context, const bv_indices *lengths,
                         const bv_indices *offsets, int64_t total, const bv_fault *disagrees) {
    enum { PART_UNIT = 2048, MOST_PARTS = 1024 };
    static const bv_fault negative = {BEVEL_ERROR_VALUE,
                                      "lengths[%" PRId64 "] is %" PRId64 ", expected 0 or more"},
                          overflows = {BEVEL_ERROR_OVERFLOW,
                                       "the sum of lengths overflows int%" PRId64
                                       " at position %" PRId64};
    const int64_t part = bv_round_up(lengths->count / MOST_PARTS + 1, PART_UNIT);
    const bv_scan_params job = {.count = lengths->count,
                                .parts = bv_max(bv_ceil_div(lengths->count, part), 1),
                                .part = part,
                                .expected = total,
                                .wide_lengths = lengths->wide,
                                .wide_offsets = offsets->wide,
                                .negative = (int32_t)bv_gpu_fault(context, &negative),
                                .overflows = (int32_t)bv_gpu_fault(context, &overflows),
                                .disagrees =
                                    total < 0 ? 0 : (int32_t)bv_gpu_fault(context, disagrees)};
    uint64_t *sums;
    BV_TRY(bv_gpu_take(context, job.parts, sizeof *sums, &sums));
    for (int writes = job.parts == 1; writes <= 1; writes++)
        BV_TRY(bv_gpu_launch(
            context,
            &(bv_launch){bv_jagged_scan_source, "scan_lengths",
                         .local_bytes_per_thread = BV_SCAN_BYTES_PER_THREAD, .groups = job.parts,
                         .arguments = {bv_record(bv_scan_params, &job), bv_pointer(lengths->data),
                                       bv_integer(writes), bv_pointer(sums),
                                       bv_pointer(offsets->data),
                                       bv_pointer(bv_gpu_faults(context))}}));
    return BEVEL_OK;
}

bevel_status bv_gpu_accumulate(bevel_context *context, const bv_indices *lengths,
                               const bv_indices *offsets) {
    return scan(context, lengths, offsets, -1, NULL);
}

bevel_status bv_gpu_offsets_of(bevel_context *context, const bv_indices *lengths, int64_t total,
                               const bv_fault *disagrees, bv_gpu_offsets *offsets) {
    bv_indices list = {.count = lengths->count + 1, .wide = true};
    BV_TRY(bv_gpu_take(context, list.count, sizeof(int64_t), &list.data));
    *offsets = bv_gpu_listed(context, &list, total < 0 ? INT64_MAX : total, false);
    return scan(context, lengths, &list, total, disagrees);
}

bevel_status bv_gpu_differences(bevel_context *context, const bv_gpu_offsets *offsets,
                                void *lengths) {
    const int64_t segments = offsets->bounds.segments;
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_jagged_lists_source, "subtract_offsets", .items = bv_max(segments, 1),
                     .arguments = {bv_record(bv_gpu_bounds, &offsets->bounds),
                                   bv_pointer(offsets->data), bv_integer(lengths && segments > 0),
                                   bv_pointer(lengths), bv_pointer(bv_gpu_faults(context))}});
}

bevel_status bv_gpu_fetch_total(bevel_context *context, const bv_gpu_offsets *offsets,
                                int64_t *total) {
    const bool wide = offsets->bounds.wide;
    const int64_t size = wide ? 8 : 4;
    union {
        int64_t wide;
        int32_t narrow;
    } last;
    BV_TRY(bv_gpu_fetch(context, (const char *)offsets->data + offsets->bounds.segments * size,
                        size, &last));
    *total = wide ? last.wide : last.narrow;
    return BEVEL_OK;
}

bv_segment_tiling bv_gpu_tiling(const bv_gpu_offsets *offsets, int steps, int cost) {
    const bv_gpu_bounds *b = &offsets->bounds;
    return (bv_segment_tiling){*b, bv_ceil_div(b->limit * b->scale + cost * b->segments, steps),
                               steps, cost};
}

/* A group finds its own tile where that is quick, or where all of them search at once. */
static bevel_status list_cuts(bevel_context *context, const bv_gpu_offsets *offsets,
                              bv_segment_tiling *tiling, int64_t **cuts) {
    enum { FEW_OFFSETS = 64, RESIDENT_GROUPS = 4 };
    const int64_t tiles = tiling->tiles;
    tiling->has_cuts = offsets->bounds.listed > FEW_OFFSETS &&
                       tiles > (int64_t)RESIDENT_GROUPS * bv_gpu_info(context)->multiprocessors;
    *cuts = NULL;
    if (!tiling->has_cuts)
        return BEVEL_OK;
    BV_TRY(bv_gpu_take(context, tiles + 1, sizeof **cuts, cuts));
    return bv_gpu_launch(
        context, &(bv_launch){bv_jagged_lists_source, "cut_path", .threads = 64, .items = tiles + 1,
                              .arguments = {bv_record(bv_segment_tiling, tiling),
                                            bv_pointer(offsets->data), bv_pointer(*cuts)}});
}

bevel_status bv_gpu_gather(bevel_context *context, bv_gpu_move move) {
    enum { WIDEST = 16 };
    if (move.row_bytes == 0)
        return BEVEL_OK;
    const int64_t unit = INT64_C(1) << __builtin_ctzll((uintptr_t)move.from | (uintptr_t)move.to |
                                                       (uint64_t)move.row_bytes | WIDEST);
    move.source.bounds.scale *= move.row_bytes / unit;
    move.target.bounds.scale *= move.row_bytes / unit;
    bv_segment_tiling tiling = bv_gpu_tiling(&move.target, BV_GATHER_STEPS, BV_GATHER_COST);
    int64_t *cuts;
    BV_TRY(list_cuts(context, &move.target, &tiling, &cuts));
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_jagged_gather_source, "gather_segments", .fewest_threads = 2,
                     .local_bytes = sizeof(bv_gather_memory), .groups = tiling.tiles,
                     .arguments = {
                         bv_record(bv_segment_tiling, &tiling), bv_pointer(move.target.data),
                         bv_pointer(cuts), bv_record(bv_gpu_bounds, &move.source.bounds),
                         bv_pointer(move.source.data), bv_integer(move.scattered), bv_integer(unit),
                         bv_pointer(move.from), bv_integer((int64_t)move.pattern),
                         bv_pointer(move.to), bv_pointer(bv_gpu_faults(context))}});
}
