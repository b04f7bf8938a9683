#include <stdlib.h>

#include "deform/gpu/tables.h"
#include "gpu_sources/deform_relay.h"

enum { ALIGNMENT = 16, MOST_COUNT = 1 << 30 };

bevel_status bv_gpu_check_count(bevel_context *context, int64_t count, const char *what) {
    if (count <= MOST_COUNT)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                   "there are %" PRId64 " %s, and a GPU takes at most 2^30", count, what);
}

bevel_status bv_quads_shape_of(bevel_context *context, bv_type type, int64_t rows, int64_t copies,
                               int64_t planes, int64_t plane_channels, bv_quad_table *table) {
    const int64_t quads = bv_padded_quads(type, plane_channels);
    BV_TRY(bv_gpu_check_count(context, rows, "positions in the batch, or taps in all the filters"));
    BV_TRY(bv_gpu_check_count(context, bv_product(bv_product(copies, planes), 4 * quads),
                              "channels, with each group's padded to 16 bytes"));
    *table = (bv_quad_table){{(int32_t)rows, (int32_t)copies, (int32_t)planes,
                              (int32_t)plane_channels, (int32_t)quads, type},
                             .parts = 1};
    return BEVEL_OK;
}

bevel_status bv_quads_take(bevel_context *context, bv_quad_table *table) {
    return bv_gpu_take(context, bv_table_quads(table->shape),
                       table->parts * bv_quad_bytes(table->shape), &table->data);
}

bool bv_quads_borrow(const bv_deform_field *field, bv_quad_table *table) {
    const bv_matrix m = field->matrix;
    const bv_quad_shape shape = table->shape;
    const int64_t row_bytes = bv_row_quads(shape) * bv_quad_bytes(shape);
    if (bv_table_quads(shape) == 0 || table->parts > 1 || shape.copies > 1 ||
        shape.plane_channels != 4 * shape.plane_quads || (int32_t)m.type != shape.type ||
        (uintptr_t)m.data % ALIGNMENT != 0 || m.column_stride != bv_type_size(m.type) ||
        (field->positions > 1 && m.row_stride != row_bytes) ||
        (shape.rows > field->positions && field->image_stride != field->positions * row_bytes))
        return false;
    table->data = m.data;
    return true;
}

bv_field_strides bv_field_strides_of(const bv_deform_field *field) {
    const bv_matrix m = field->matrix;
    const int64_t size = bv_type_size(m.type);
    return (bv_field_strides){
        field->image_stride / size, m.row_stride / size, field->group_stride / size,
        m.column_stride / size,     (int32_t)m.type,     (int32_t)field->positions};
}

static bevel_status relay(bevel_context *context, const bv_deform_field *field,
                          const bv_quad_table *table, bool to_table, const float *bias,
                          bv_fixed_scales scales) {
    enum { TILE = BV_RELAY_TILE };
    const bv_field_strides at = bv_field_strides_of(field);
    const bool along_rows = at.positions > 1 && llabs(at.position) < llabs(at.channel);
    return bv_gpu_launch(
        context,
        &(bv_launch){bv_deform_relay_source, "deform_relay", .threads = 128, .fewest_threads = TILE,
                     .local_bytes = TILE * (16 + sizeof(float[TILE + 1])),
                     .groups = bv_ceil_div(table->shape.rows, TILE) *
                               bv_ceil_div(4 * bv_row_quads(table->shape), TILE),
                     .arguments = {bv_pointer(field->matrix.data), bv_record(bv_field_strides, &at),
                                   bv_integer(along_rows), bv_pointer(table->data),
                                   bv_record(bv_quad_shape, &table->shape), bv_integer(to_table),
                                   bv_integer(table->parts), bv_pointer(bias),
                                   bv_pointer(scales.largest), bv_integer(scales.term_bits)}});
}

bevel_status bv_quads_fill(bevel_context *context, const bv_deform_field *field,
                           const bv_quad_table *table) {
    return relay(context, field, table, true, NULL, (bv_fixed_scales){0});
}

bevel_status bv_quads_read(bevel_context *context, const bv_deform_field *field,
                           bv_quad_table *table) {
    if (bv_quads_borrow(field, table))
        return BEVEL_OK;
    BV_TRY(bv_quads_take(context, table));
    return bv_quads_fill(context, field, table);
}

bevel_status bv_quads_deliver(bevel_context *context, const bv_quad_table *table, const float *bias,
                              const bv_fixed_scales *scales, const bv_deform_field *to) {
    if (table->data == to->matrix.data)
        return BEVEL_OK;
    return relay(context, to, table, false, bias, scales ? *scales : (bv_fixed_scales){0});
}
