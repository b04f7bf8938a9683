#include "jagged/gpu/reduce.h"

#include "gpu_sources/jagged_reduce.h"
#include "jagged/gpu/reduce_params.h"
#include "jagged/operands.h"

/* The bits of the greatest value of a type, or of the least. */
static int64_t extreme_bits(bv_type type, bool greatest) {
    const uint64_t sign = UINT64_C(1) << (8 * bv_type_size(type) - 1);
    const uint64_t infinity = type == BV_F16    ? 0x7c00
                              : type == BV_BF16 ? 0x7f80
                              : type == BV_F32  ? 0x7f800000
                                                : UINT64_C(0x7ff) << 52;
    if (type & BV_INDICES)
        return (int64_t)(sign - greatest);
    return (int64_t)(greatest ? infinity : sign | infinity);
}

static int total_bytes_of(bv_type type) { return type & BV_INDICES ? 16 : type == BV_F64 ? 8 : 4; }

/* Enough to hide a tile's waits for its offsets and its values behind the others', as far as the
 * registers allow. */
static int resident_groups_for(bv_type type) { return total_bytes_of(type) == 4 ? 4 : 3; }

/* For tiles of so many pieces. */
static int local_bytes_for(bv_type type, int pieces) {
    return (int)sizeof(bv_reduce_memory) + BV_MOST_TILE_STRANDS * total_bytes_of(type) +
           (pieces + 1) * BV_PIECE_BYTES / BV_BANKS * (BV_BANKS + 1);
}

static bv_segment_reduce_params describe(bevel_context *context, bevel_reduction reduction,
                                         bv_type type, int32_t width) {
    static const bv_fault overflows = {BEVEL_ERROR_OVERFLOW,
                                       "the sum of segment %" PRId64 " overflows int%" PRId64};
    bv_segment_reduce_params job = {.type = type,
                                    .row_bytes = width * (int32_t)bv_type_size(type),
                                    .width = width,
                                    .blocks = (int32_t)bv_ceil_div(width, BV_REDUCE_COLUMNS),
                                    .sums = reduction == BEVEL_REDUCE_SUM ||
                                            reduction == BEVEL_REDUCE_MEAN,
                                    .divides = reduction == BEVEL_REDUCE_MEAN,
                                    .takes_least = reduction == BEVEL_REDUCE_MIN,
                                    .overflows = (int32_t)bv_gpu_fault(context, &overflows)};
    job.neutral = job.sums ? 0 : extreme_bits(type, job.takes_least);
    job.columns = (int32_t)bv_min(width, BV_REDUCE_COLUMNS);
    const int staged_bytes = (int)bv_min(total_bytes_of(type), 8);
    job.piece_bits = 31 - __builtin_clz(BV_PIECE_BYTES / staged_bytes / job.columns);
    job.strand_bits = (int32_t)bv_min(__builtin_ctz(BV_STRAND_ROWS), job.piece_bits - 1);
    return job;
}

bevel_status bv_gpu_segment_reduce(bevel_context *context, bevel_reduction reduction,
                                   const bv_view *values, const bv_view *offsets, int64_t scale,
                                   const bv_view *out) {
    const int64_t width = bv_jagged_width(values);
    bv_indices list;
    BV_TRY(bv_indices_to_read(context, offsets, &list));
    bv_gpu_offsets listed = bv_gpu_listed(context, &list, values->shape[0] / scale, false);
    listed.bounds.scale = scale;
    if (out->count == 0)
        return bv_gpu_differences(context, &listed, NULL);
    if (width * bv_type_size(values->type) > INT32_MAX)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "a row of values has %" PRId64 " bytes, but a GPU reduces rows below 2 GiB",
                       width * bv_type_size(values->type));
    bv_segment_reduce_params job = describe(context, reduction, values->type, (int32_t)width);
    const int total_bytes = total_bytes_of(values->type), room = bv_gpu_local_bytes(context);
    int pieces = BV_MOST_TILE_PIECES; /* which changes no result */
    while (pieces > 1 && local_bytes_for(values->type, pieces) > room)
        pieces /= 2;
    const int steps = pieces << job.piece_bits, local_bytes = local_bytes_for(values->type, pieces);
    job.tiling = bv_gpu_tiling(&listed, steps, (int)bv_ceil_div(steps, BV_TILE_SEGMENTS - 1));
    job.slots = 2 * pieces;
    const int64_t slots = job.tiling.tiles * job.slots;
    const int64_t resident = bv_clamp(room / local_bytes, 1, resident_groups_for(values->type)) *
                             bv_gpu_info(context)->multiprocessors;
    void *from, *to, *faults = bv_gpu_faults(context);
    int64_t *owners;
    BV_TRY(bv_read(context, values, values->type, &from));
    BV_TRY(bv_write(context, out, out->type, &to));
    BV_TRY(bv_gpu_take(context, slots, (int64_t)sizeof *owners + width * total_bytes, &owners));
    void *partials = owners + slots;
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){bv_jagged_reduce_source,
                     "reduce_tiles",
                     {{"TOTAL_BYTES", total_bytes}},
                     .fewest_threads = BV_REDUCE_COLUMNS,
                     .resident_groups = resident_groups_for(values->type),
                     .local_bytes = local_bytes,
                     .groups = bv_min(job.tiling.tiles * job.blocks, resident),
                     .arguments = {bv_record(bv_segment_reduce_params, &job),
                                   bv_pointer(listed.data), bv_pointer(from), bv_pointer(to),
                                   bv_pointer(partials), bv_pointer(owners), bv_pointer(faults)}}));
    const int64_t most_pieces = bv_ceil_div(values->shape[0], 1 << job.piece_bits);
    for (int64_t stride = 1; stride < most_pieces; stride *= BV_JOINED_PIECES)
        BV_TRY(bv_gpu_launch(context,
                             &(bv_launch){bv_jagged_reduce_source,
                                          "join_pieces",
                                          {{"TOTAL_BYTES", total_bytes}},
                                          .items = slots * width,
                                          .arguments = {bv_record(bv_segment_reduce_params, &job),
                                                        bv_pointer(listed.data), bv_pointer(owners),
                                                        bv_pointer(partials), bv_integer(stride),
                                                        bv_pointer(to), bv_pointer(faults)}}));
    return BEVEL_OK;
}
