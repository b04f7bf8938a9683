#include "deform/field.h"

#include "core/context.h"

/* Whether `count` dimensions from `first` are stepped through with a single stride. */
static bool merge(const bv_view *view, int first, int count, int64_t *stride) {
    *stride = bv_type_size(view->type);
    int64_t steps = 1;
    for (int d = first + count - 1; d >= first && view->count > 0; d--) {
        if (steps == 1)
            *stride = view->strides[d];
        else if (view->shape[d] != 1 && view->strides[d] != *stride * steps)
            return false;
        steps *= view->shape[d];
    }
    return true;
}

bool bv_field_of(const bv_view *view, bv_field_layout layout, bv_deform_field *field) {
    *field = (bv_deform_field){0};
    if (!view->data)
        return true;
    *field = (bv_deform_field){.matrix = {.data = view->data, .type = view->type},
                               .positions = 1,
                               .image_stride = view->strides[0]};
    for (int d = layout.position; d < layout.position + layout.position_count; d++)
        field->positions *= view->shape[d];
    if (view->on_gpu && (uintptr_t)view->data % bv_type_size(view->type) != 0)
        return false;
    if (!merge(view, layout.position, layout.position_count, &field->matrix.row_stride) ||
        !merge(view, layout.channel, layout.channel_count, &field->matrix.column_stride))
        return false;
    field->group_stride = layout.group ? view->strides[layout.group]
                                       : layout.group_channels * field->matrix.column_stride;
    return true;
}

/* Through a dense copy, which `open` makes or will deliver. */
static bevel_status stage(bevel_context *context, const bv_view *view, bv_field_layout layout,
                          bv_deform_field *field,
                          bevel_status (*open)(bevel_context *, const bv_view *, bv_type, void *)) {
    void *data;
    BV_TRY(open(context, view, view->type, &data));
    const bv_view dense = bv_dense_view(view, view->type, data);
    bv_field_of(&dense, layout, field);
    return BEVEL_OK;
}

bevel_status bv_field_to_read(bevel_context *context, const bv_view *view, bv_field_layout layout,
                              bv_deform_field *field) {
    if (!bv_field_of(view, layout, field))
        return stage(context, view, layout, field, bv_read);
    if (view->data)
        bv_read_in_place(context, view);
    return BEVEL_OK;
}

bevel_status bv_field_to_write(bevel_context *context, const bv_view *view, bv_field_layout layout,
                               bv_deform_field *field) {
    if (!bv_field_of(view, layout, field))
        return stage(context, view, layout, field, bv_write);
    if (!view->data)
        return BEVEL_OK;
    bv_view target = *view;
    BV_TRY(bv_write_in_place(context, &target));
    bv_field_of(&target, layout, field);
    return BEVEL_OK;
}

static bv_matrix tile_in_image(const bv_deform_field *field, bv_field_tile tile, int64_t image,
                               int64_t position) {
    bv_matrix there = bv_matrix_from(field->matrix, position, tile.channel);
    there.data =
        (char *)there.data + image * field->image_stride + tile.group * field->group_stride;
    return there;
}

bv_matrix bv_field_in_place(const bv_deform_field *field, bv_field_tile tile, bv_type type) {
    const int64_t image = tile.row / field->positions, position = tile.row % field->positions;
    if (field->matrix.type != type || field->matrix.row_stride != bv_type_size(type) ||
        position + tile.rows > field->positions)
        return (bv_matrix){0};
    return tile_in_image(field, tile, image, position);
}

static void transfer(const bevel_context *context, const bv_deform_field *field, bv_field_tile tile,
                     bv_matrix buffer, bool store) {
    for (int64_t done = 0, rows; done < tile.rows && tile.channels > 0; done += rows) {
        const int64_t image = (tile.row + done) / field->positions;
        const int64_t position = tile.row + done - image * field->positions;
        rows = bv_min(tile.rows - done, field->positions - position);
        const bv_matrix there = tile_in_image(field, tile, image, position);
        const bv_matrix here = bv_matrix_from(buffer, done, 0);
        bv_copy_matrix(context, rows, tile.channels, store ? here : there, store ? there : here);
    }
}

void bv_field_load(const bevel_context *context, const bv_deform_field *field, bv_field_tile tile,
                   bv_matrix buffer) {
    transfer(context, field, tile, buffer, false);
}

void bv_field_store(const bevel_context *context, const bv_deform_field *field, bv_field_tile tile,
                    bv_matrix buffer) {
    transfer(context, field, tile, buffer, true);
}
