#include "embedding/gpu/features.h"

bv_row_access bv_row_access_of(const bv_embedding_table *table, int64_t vector_bytes) {
    const bv_row_format *f = &table->format;
    const int64_t places = (int64_t)(uintptr_t)table->view.data | table->view.strides[0];
    const bool has_vectors = (places | f->bytes) % vector_bytes == 0;
    if (f->type == BV_U8)
        return has_vectors ? BV_BY_VECTORS : BV_BY_BYTES;
    const int64_t size = bv_type_size(f->type);
    if ((places | f->step) % size != 0)
        return BV_BY_BYTES;
    return has_vectors && f->step == size && f->type != BV_F64 ? BV_BY_VECTORS : BV_BY_ELEMENTS;
}

bv_gpu_feature bv_gpu_describe_feature(bevel_context *context, const bv_embedding_plan *plan,
                                       const bv_embedding_feature *f) {
    static const bv_fault past_rows = {BEVEL_ERROR_INDEX,
                                       "the id at position %" PRId64 " is %" PRId64
                                       ", but the table has %" PRId64 " rows"},
                          no_row = {BEVEL_ERROR_INDEX,
                                    "the id at position %" PRId64 " of feature %" PRId64
                                    " is %" PRId64 ", which has no row"};
    const bv_row_format *format = &f->table->format;
    const bv_bag_layout *layout = &plan->layouts[f->number];
    const bool names_feature = plan->collection->feature_count > 1 || f->given.remap;
    return (bv_gpu_feature){
        .first_bag = plan->batch->first_bag[f->given.key],
        .bags = bv_bags_of(plan->batch, f->given.key),
        .row_stride = f->table->view.strides[0],
        .column_stride = format->step,
        .rows = f->table->count,
        .padding = f->given.padding,
        .remap_count = f->given.remap ? f->remap.count : -1,
        .out = layout->at,
        .out_stride = layout->stride,
        .key = (int32_t)f->given.key,
        .column = layout->column,
        .number = (int32_t)f->number,
        .dim = (int32_t)f->dim,
        .access = bv_row_access_of(f->table, format->type == BV_U8 ? 4 : 16),
        .type = (int16_t)format->type,
        .bits = (uint8_t)format->bits,
        .half_scale = format->half_scale,
        .codes_at = (int32_t)format->codes_at,
        .scale_at = (int32_t)format->scale_at,
        .wide_remap = f->given.remap && f->remap.wide,
        .pruned = f->given.pruned,
        .takes_max = f->given.pooling == BEVEL_POOL_MAX,
        .divides = f->given.pooling == BEVEL_POOL_MEAN,
        .bad_id = (int32_t)bv_gpu_fault(context, names_feature ? &no_row : &past_rows),
        .names_feature = names_feature};
}

bevel_status bv_gpu_open_bags(bevel_context *context, const bv_keyed_batch *batch,
                              bv_gpu_offsets *bags) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE, "lengths add up to %" PRId64
                                                          ", but there are %" PRId64 " ids"};
    if (batch->lengths.name)
        return bv_gpu_offsets_of(context, &batch->lengths, batch->ids.count, &disagrees, bags);
    *bags = batch->offsets.name ? bv_gpu_listed(context, &batch->offsets, batch->ids.count, true)
                                : bv_gpu_even(batch->bags.segments, batch->bags.scale);
    bags->bounds.segments = batch->bags.segments; /* one more if only their starts are listed */
    return BEVEL_OK;
}

int32_t bv_gpu_bad_inverse(bevel_context *context) {
    static const bv_fault bad_inverse = {BEVEL_ERROR_INDEX,
                                         "inverse_indices[%" PRId64 "][%" PRId64 "] is %" PRId64
                                         ", not a bag of that key"};
    return (int32_t)bv_gpu_fault(context, &bad_inverse);
}

int bv_team_bits(const bevel_context *context, int64_t lanes, int64_t fewest) {
    return 64 - __builtin_clzll(bv_clamp(lanes, fewest, bv_gpu_info(context)->wave) - 1);
}

static bool can_join(const bevel_context *context, const char *base, const char *address) {
    return !base || !address || bv_gpu_can_reach(context, base, address);
}

static int64_t distance_from(const char **base, const char *address) {
    *base = *base ? *base : address;
    return address ? (int64_t)((uintptr_t)address - (uintptr_t)*base) : 0;
}

bool bv_gpu_reach(const bevel_context *context, bv_gpu_bases *bases, const void *table,
                  const void *other, int64_t *table_distance, int64_t *other_distance) {
    if (!can_join(context, bases->tables, table) || !can_join(context, bases->others, other))
        return false;
    *table_distance = distance_from(&bases->tables, table);
    *other_distance = distance_from(&bases->others, other);
    return true;
}

bool bv_gpu_reach_feature(const bevel_context *context, bv_gpu_bases *bases,
                          const bv_embedding_feature *f, bv_gpu_feature *described) {
    return bv_gpu_reach(context, bases, f->table->count > 0 ? f->table->view.data : NULL,
                        f->given.remap && f->remap.count > 0 ? f->remap.data : NULL,
                        &described->table, &described->remap);
}
