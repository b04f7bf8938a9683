/* A caller's tensor, seen as rows of grouped channels and used where it lies. The rows are the
 * positions of all the images of a batch, one image after another. */
#ifndef BEVEL_DEFORM_FIELD_H
#define BEVEL_DEFORM_FIELD_H

#include "core/copy.h"

typedef struct bv_deform_field {
    bv_matrix
        matrix; /* [positions][channels] of the first group of the first image; NULL if absent */
    int64_t positions, image_stride, group_stride;
} bv_deform_field;

/* Which dimensions are what. The first is always the batch. */
typedef struct bv_field_layout {
    int position, position_count;
    int channel, channel_count;
    int group; /* or 0 where groups are runs of channels, for bv_field_in_groups to set */
} bv_field_layout;

static const bv_field_layout BV_NCHW_FIELD = {
    .position = 2, .position_count = 2, .channel = 1, .channel_count = 1};

/* These copy the tensor only if its positions or its channels have no single stride, or if it is on
 * a GPU and not aligned to its elements. */
bevel_status bv_field_to_read(bevel_context *context, const bv_view *view, bv_field_layout layout,
                              bv_deform_field *field);
bevel_status bv_field_to_write(bevel_context *context, const bv_view *view, bv_field_layout layout,
                               bv_deform_field *field);

static inline bv_deform_field bv_field_in_groups(bv_deform_field field,
                                                 int64_t channels_per_group) {
    field.group_stride = channels_per_group * field.matrix.column_stride;
    return field;
}

typedef struct bv_field_tile {
    int64_t row, rows;
    int64_t group, channel, channels;
} bv_field_tile;

/* `buffer` is [rows][channels]. */
void bv_field_load(const bevel_context *context, const bv_deform_field *field, bv_field_tile tile,
                   bv_matrix buffer);
void bv_field_store(const bevel_context *context, const bv_deform_field *field, bv_field_tile tile,
                    bv_matrix buffer);

#endif
