#include "quantized/gpu/elementwise.h"

#include "gpu_sources/elementwise.h"
#include "quantized/binary.h"
#include "quantized/gpu/launch.h"
#include "quantized/lookup.h"

typedef struct operand {
    const void *codes;
    bv_gpu_operand layout;
} operand;

/* False if too many dimensions remain after coalescing. */
static bool lay_out(const bv_view *view, operand *to) {
    int64_t sizes[BEVEL_MAX_DIMS], strides[BEVEL_MAX_DIMS];
    const int dims = bv_coalesce(view, sizes, strides);
    *to =
        (operand){view->data,
                  {.dims = dims, .misalignment = (int32_t)((uintptr_t)view->data % BV_CODE_CHUNK)}};
    for (int d = 0; d < bv_clamp(dims, 1, BV_OPERAND_DIMS); d++) {
        to->layout.sizes[d] = bv_divider_of(sizes[d]);
        to->layout.strides[d] = strides[d];
    }
    return dims <= BV_OPERAND_DIMS;
}

/* Broadcasts `view` to `out`, which is in `order` already. */
static bevel_status read_operand(bevel_context *context, bv_view *view, const bv_view *out,
                                 const bv_axis_order *order, operand *to) {
    bv_read_in_place(context, view);
    bv_align_dimensions(view, out->ndim);
    bv_reorder(view, order);
    for (int d = 0; d < out->ndim; d++)
        if (view->shape[d] != out->shape[d])
            view->shape[d] = out->shape[d], view->strides[d] = 0;
    view->count = out->count;
    if (lay_out(view, to))
        return BEVEL_OK;
    void *copy;
    BV_TRY(bv_read(context, view, view->type, &copy));
    *view = bv_dense_view(view, view->type, copy);
    lay_out(view, to);
    return BEVEL_OK;
}

bevel_status bv_gpu_binary(bevel_context *context, const bv_binary_formula *formula, bv_view *a,
                           bv_view *b, bv_view *out) {
    const bv_axis_order order = bv_memory_order(out);
    bv_reorder(out, &order);
    operand first, second;
    void *codes;
    BV_TRY(read_operand(context, a, out, &order, &first));
    BV_TRY(read_operand(context, b, out, &order, &second));
    BV_TRY(bv_write(context, out, out->type, &codes));
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){
            bv_elementwise_source, "quantized_combine",
            .items = bv_grid_stride_threads(context, bv_ceil_div(out->count, BV_CODE_CHUNK)),
            .arguments = {bv_record(bv_binary_formula, formula), bv_pointer(first.codes),
                          bv_record(bv_gpu_operand, &first.layout), bv_pointer(second.codes),
                          bv_record(bv_gpu_operand, &second.layout), bv_pointer(codes),
                          bv_integer(bv_has_alignment(codes, BV_CODE_CHUNK)),
                          bv_integer(out->count)}}));
    return bv_call_end(context);
}

bevel_status bv_gpu_lookup(bevel_context *context, bv_view *x, const uint8_t table[256],
                           bv_view *out) {
    if (out->count == 0)
        return bv_call_end(context);
    const bv_axis_order order = bv_memory_order(out);
    bv_reorder(out, &order);
    operand from;
    void *codes;
    bv_gpu_lookup_table words;
    memcpy(&words, table, sizeof words);
    BV_TRY(read_operand(context, x, out, &order, &from));
    BV_TRY(bv_write(context, out, out->type, &codes));
    BV_TRY(bv_gpu_launch(
        context,
        &(bv_launch){bv_elementwise_source, "quantized_look_up", .local_bytes = sizeof words,
                     .items =
                         bv_grid_stride_threads(context, bv_ceil_div(out->count, BV_CODE_CHUNK)),
                     .arguments = {bv_record(bv_gpu_lookup_table, &words), bv_pointer(from.codes),
                                   bv_record(bv_gpu_operand, &from.layout), bv_pointer(codes),
                                   bv_integer(bv_has_alignment(codes, BV_CODE_CHUNK)),
                                   bv_integer(out->count)}}));
    return bv_call_end(context);
}
