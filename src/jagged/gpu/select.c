/* Selections on a GPU. The sizes of the outputs are the caller's, and kernels hold the lengths
 * against them, so that only the shape query waits. */
#include "jagged/select.h"
#include "gpu_sources/jagged_lists.h"
#include "jagged/gpu/segments.h"
#include "jagged/operands.h"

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

/* Also gives the offsets of the input, which has `rows` values. */
static bevel_status open_choice(bevel_context *context, const bv_choice *choice, int64_t rows,
                                chooser *c, bv_gpu_offsets *offsets) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE, "lengths add up to %" PRId64
                                                          ", but values has %" PRId64 " rows"};
    const bv_indices *indices = &choice->indices;
    *c = (chooser){{{.segments = indices->count, .listed = indices->count, .wide = indices->wide},
                    indices->data},
                   choice->samples,
                   choice->items,
                   bv_gpu_even(choice->lengths.count, 1)};
    if (!indices->on_gpu)
        BV_TRY(bv_gpu_upload(context, indices->data, indices->count * (indices->wide ? 8 : 4),
                             &c->indices.data));
    if (choice->by_key)
        BV_TRY(bv_gpu_partition(context, &choice->keys, &c->runs));
    return bv_gpu_offsets_of(context, &choice->lengths, rows, &disagrees, offsets);
}

static bool has_own_strides(const bv_choice *choice) {
    return choice->by_key && choice->out_shape.ndim == 1;
}

static bevel_status fetch_chosen_total(bevel_context *context, const chooser *c,
                                       const bv_gpu_offsets *inner, int64_t *total) {
    chosen found;
    bv_gpu_offsets offsets;
    BV_TRY(choose(context, c, inner, NULL, &found));
    BV_TRY(bv_gpu_offsets_of(context, &found.sizes, -1, NULL, &offsets));
    return bv_gpu_fetch_total(context, &offsets, total);
}

bevel_status bv_gpu_select_shape(bevel_context *context, const bv_choice *choice,
                                 const bevel_jagged *input, bevel_shape *lengths_shape,
                                 int64_t *total) {
    const bv_gpu_offsets segments = bv_gpu_even(choice->lengths.count, 1);
    bv_gpu_offsets offsets;
    bv_view values;
    int64_t width;
    chooser c;
    BV_TRY(bv_view_jagged(context, input->values, "values", BV_ANY, &values, &width));
    BV_TRY(open_choice(context, choice, values.shape[0], &c, &offsets));
    BV_TRY(fetch_chosen_total(context, &c, &offsets, total));
    *lengths_shape = choice->out_shape;
    return has_own_strides(choice)
               ? fetch_chosen_total(context, &c, &segments, &lengths_shape->sizes[0])
               : BEVEL_OK;
}

static bevel_status gather(bevel_context *context, const chosen *found, int64_t rows,
                           const bv_gpu_offsets *target, const bv_payload *payload) {
    const int64_t count = found->sizes.count;
    const bv_gpu_offsets source = {
        {.segments = count, .listed = count, .limit = rows, .scale = 1, .wide = true},
        found->starts};
    if (payload->row_bytes == 0)
        return BEVEL_OK;
    return bv_gpu_gather(context, (bv_gpu_move){payload->from, payload->to, payload->row_bytes,
                                                source, *target, .scattered = true});
}

static bevel_status gather_lengths(bevel_context *context, const bv_choice *choice,
                                   const chooser *c, const bv_indices *out) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE,
                                       "the chosen keys have %" PRId64
                                       " segments, but out.lengths has %" PRId64 " entries"};
    const bv_gpu_offsets segments = bv_gpu_even(choice->lengths.count, 1);
    const bv_payload payload = {
        .row_bytes = out->wide ? 8 : 4, .from = choice->lengths.data, .to = out->data};
    bv_gpu_offsets target = bv_gpu_even(c->items, choice->keys.scale);
    chosen found;
    BV_TRY(choose(context, c, &segments, NULL, &found));
    if (has_own_strides(choice))
        BV_TRY(bv_gpu_offsets_of(context, &found.sizes, out->count, &disagrees, &target));
    return gather(context, &found, choice->lengths.count, &target, &payload);
}

bevel_status bv_gpu_select(bevel_context *context, const bv_choice *choice,
                           const bevel_jagged *input, const bevel_jagged *out) {
    static const bv_fault disagrees = {BEVEL_ERROR_VALUE, "the chosen lengths add up to %" PRId64
                                                          ", but out.values has %" PRId64 " rows"};
    bv_view view;
    bv_payload payloads[2];
    bv_indices out_lengths;
    int64_t width;
    BV_TRY(bv_view_jagged(context, input->values, "values", BV_ANY, &view, &width));
    const int64_t rows = view.shape[0];
    BV_TRY(bv_view_jagged(context, out->values, "out.values", BV_ANY, &view, &width));
    const int64_t out_rows = view.shape[0];
    BV_TRY(bv_read_payloads(context, input, rows, out, out_rows, payloads));
    BV_TRY(
        bv_view_of(context, out->lengths, "out.lengths", bv_index_type(&choice->lengths), &view));
    BV_TRY(bv_expect_shape(context, &view, choice->out_shape.ndim,
                           has_own_strides(choice) ? &view.count : choice->out_shape.sizes,
                           "the chosen lengths"));
    BV_TRY(bv_write_payload(context, &payloads[0]));
    BV_TRY(bv_write_payload(context, &payloads[1]));
    BV_TRY(bv_indices_to_write(context, &view, &out_lengths));

    chooser c;
    chosen found;
    bv_gpu_offsets offsets, target;
    BV_TRY(open_choice(context, choice, rows, &c, &offsets));
    BV_TRY(choose(context, &c, &offsets, choice->by_key ? NULL : &out_lengths, &found));
    BV_TRY(bv_gpu_offsets_of(context, &found.sizes, out_rows, &disagrees, &target));
    BV_TRY(gather(context, &found, rows, &target, &payloads[0]));
    BV_TRY(gather(context, &found, rows, &target, &payloads[1]));
    return choice->by_key ? gather_lengths(context, choice, &c, &out_lengths) : BEVEL_OK;
}
