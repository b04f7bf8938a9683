#include "jagged/gpu/select.h"

#include "gpu_sources/jagged_lists.h"

typedef struct chooser {
    bv_gpu_offsets indices;
    int64_t choices, items;
    bv_gpu_offsets runs; /* each item's segments */
} chooser;

typedef struct chosen {
    int64_t *starts;
    bv_indices sizes;
} chosen;

/* `inner` bounds what is counted. The sizes go to `sizes`, or without that to scratch. */
static bevel_status choose(bevel_context *context, const chooser *c, const bv_gpu_offsets *inner,
                           const bv_indices *sizes, chosen *found) {
    static const bv_fault bad_index = {BEVEL_ERROR_INDEX,
                                       "indices[%" PRId64 "] is %" PRId64 ", but there are %" PRId64
                                       " to choose from"};
    found->sizes = sizes ? *sizes : (bv_indices){.count = c->items, .wide = true};
    if (!sizes)
        BV_TRY(bv_gpu_take(context, c->items, sizeof(int64_t), &found->sizes.data));
    BV_TRY(bv_gpu_take(context, c->items, sizeof(int64_t), &found->starts));
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_jagged_lists_source, "choose_items", .items = c->items,
                     .arguments = {bv_record(bv_gpu_bounds, &c->indices.bounds),
                                   bv_pointer(c->indices.data), bv_integer(c->choices),
                                   bv_integer(c->items), bv_record(bv_gpu_bounds, &c->runs.bounds),
                                   bv_pointer(c->runs.data),
                                   bv_record(bv_gpu_bounds, &inner->bounds),
                                   bv_pointer(inner->data), bv_pointer(found->starts),
                                   bv_integer(found->sizes.wide), bv_pointer(found->sizes.data),
                                   bv_integer(bv_gpu_fault(context, &bad_index)),
                                   bv_pointer(bv_gpu_faults(context))}});
}

bevel_status bv_gpu_length_per_key(bevel_context *context, const bv_indices *lengths,
                                   const bv_partition *keys, int64_t *length_per_key) {
    chooser all = {bv_gpu_even(keys->segments, 1), keys->segments, .items = keys->segments};
    bv_gpu_offsets offsets;
    chosen found;
    BV_TRY(bv_gpu_partition(context, keys, &all.runs));
    BV_TRY(bv_gpu_offsets_of(context, lengths, -1, NULL, &offsets));
    BV_TRY(choose(context, &all, &offsets, NULL, &found));
    return bv_gpu_fetch(context, found.sizes.data, all.items * (int64_t)sizeof(int64_t),
                        length_per_key);
}

/* Also gives the offsets of the input. */
static bevel_status open_chooser(bevel_context *context, const bv_select_plan *plan,
                                 const bv_select_operands *operands, void *scratch, chooser *c,
                                 bv_gpu_offsets *offsets) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE, "lengths add up to %" PRId64
                                                          ", but values has %" PRId64 " rows"};
    bv_select_lists lists;
    BV_TRY(bv_read_select_lists(context, plan, operands, scratch, &lists));
    const bv_indices *indices = &lists.indices;
    *c = (chooser){{{.segments = indices->count, .listed = indices->count, .wide = indices->wide},
                    indices->data},
                   plan->choices,
                   plan->items,
                   bv_gpu_even(plan->lengths.count, 1)};
    if (!indices->on_gpu)
        BV_TRY(bv_gpu_upload(context, indices->data, indices->count * bv_index_size(indices),
                             &c->indices.data));
    if (plan->by_key)
        BV_TRY(bv_gpu_partition(context, &lists.keys, &c->runs));
    return bv_gpu_offsets_of(context, &lists.lengths, plan->rows, &disagrees, offsets);
}

static bevel_status fetch_chosen_total(bevel_context *context, const chooser *c,
                                       const bv_gpu_offsets *inner, int64_t *total) {
    chosen found;
    bv_gpu_offsets offsets;
    BV_TRY(choose(context, c, inner, NULL, &found));
    BV_TRY(bv_gpu_offsets_of(context, &found.sizes, -1, NULL, &offsets));
    return bv_gpu_fetch_total(context, &offsets, total);
}

bevel_status bv_gpu_measure_select(bevel_context *context, const bv_select_plan *plan,
                                   const bv_select_operands *operands, void *scratch,
                                   bevel_shape *lengths_shape, int64_t *total) {
    const bv_gpu_offsets segments = bv_gpu_even(plan->lengths.count, 1);
    bv_gpu_offsets offsets;
    chooser c;
    BV_TRY(open_chooser(context, plan, operands, scratch, &c, &offsets));
    BV_TRY(fetch_chosen_total(context, &c, &offsets, total));
    *lengths_shape = plan->out_shape;
    return plan->strides.name ? fetch_chosen_total(context, &c, &segments, &lengths_shape->sizes[0])
                              : BEVEL_OK;
}

static bevel_status gather(bevel_context *context, const chosen *found, int64_t rows,
                           const bv_gpu_offsets *target, const void *from, void *to,
                           int64_t row_bytes) {
    const int64_t count = found->sizes.count;
    const bv_gpu_offsets source = {
        {.segments = count, .listed = count, .limit = rows, .scale = 1, .wide = true},
        found->starts};
    return bv_gpu_gather(context,
                         (bv_gpu_move){from, to, row_bytes, source, *target, .scattered = true});
}

static bevel_status gather_lengths(bevel_context *context, const bv_select_plan *plan,
                                   const bv_select_operands *operands, const chooser *c) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE,
                                       "the chosen keys have %" PRId64
                                       " segments, but out.lengths has %" PRId64 " entries"};
    const bv_gpu_offsets segments = bv_gpu_even(plan->lengths.count, 1);
    bv_gpu_offsets target = bv_gpu_even(c->items, plan->out_shape.sizes[1]);
    chosen found;
    BV_TRY(choose(context, c, &segments, NULL, &found));
    if (plan->strides.name)
        BV_TRY(bv_gpu_offsets_of(context, &found.sizes, plan->out_shape.sizes[0], &disagrees,
                                 &target));
    return gather(context, &found, plan->lengths.count, &target, operands->from.lengths,
                  operands->to.lengths, bv_index_size(&plan->lengths));
}

bevel_status bv_gpu_select(bevel_context *context, const bv_select_plan *plan,
                           const bv_select_operands *operands, void *scratch) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE, "the chosen lengths add up to %" PRId64
                                                          ", but out.values has %" PRId64 " rows"};
    const bv_jagged_data *from = &operands->from, *to = &operands->to;
    const bv_indices out_lengths = {
        .data = to->lengths, .count = plan->items, .wide = plan->lengths.wide};
    chooser c;
    chosen found;
    bv_gpu_offsets offsets, target;
    BV_TRY(open_chooser(context, plan, operands, scratch, &c, &offsets));
    BV_TRY(choose(context, &c, &offsets, plan->by_key ? NULL : &out_lengths, &found));
    BV_TRY(bv_gpu_offsets_of(context, &found.sizes, plan->out_rows, &disagrees, &target));
    BV_TRY(
        gather(context, &found, plan->rows, &target, from->values, to->values, plan->value_bytes));
    BV_TRY(gather(context, &found, plan->rows, &target, from->weights, to->weights,
                  plan->weight_bytes));
    return plan->by_key ? gather_lengths(context, plan, operands, &c) : BEVEL_OK;
}
