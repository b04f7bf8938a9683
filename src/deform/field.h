/* A caller's tensor, seen as rows of grouped channels and used where it lies. The rows are the
 * positions of all the images of a batch, one image after another. */
#ifndef BEVEL_DEFORM_FIELD_H
#define BEVEL_DEFORM_FIELD_H

#include "core/copy.h"

typedef struct bv_deform_field {
    bv_matrix matrix; /* [positions][channels] of the first group and image; NULL if absent */
    int64_t positions, image_stride, group_stride;
} bv_deform_field;

/* Which dimensions are what. The first is always the batch. */
typedef struct bv_field_layout {
    int position, position_count;
    int channel, channel_count;
    int group;              /* or 0, where groups are runs... */
    int64_t group_channels; /* ...of this many channels */
} bv_field_layout;

static const bv_field_layout BV_NCHW_FIELD = {
    .position = 2, .position_count = 2, .channel = 1, .channel_count = 1};

/* [N][positions...][groups, if `grouped`][channels...], with these numbers of dimensions. */
static inline bv_field_layout bv_channels_last_layout(int positions, bool grouped, int channels) {
    return (bv_field_layout){1, positions, 1 + positions + grouped, channels,
                             .group = grouped ? 1 + positions : 0};
}

/* False if the positions or the channels have no single stride, or if the view is on a GPU and not
 * aligned to its elements. A view without data gives an absent field. */
bool bv_field_of(const bv_view *view, bv_field_layout layout, bv_deform_field *field);

/* These stage a view of which that is false. */
bevel_status bv_field_to_read(bevel_context *context, const bv_view *view, bv_field_layout layout,
                              bv_deform_field *field);
bevel_status bv_field_to_write(bevel_context *context, const bv_view *view, bv_field_layout layout,
                               bv_deform_field *field);

typedef struct bv_field_tile {
    int64_t row, rows;
    int64_t group, channel, channels;
} bv_field_tile;

/* The tile as [rows][channels] where it lies, if it is within one image and each channel's rows
 * are an array of `type`. Otherwise a matrix without data. */
bv_matrix bv_field_in_place(const bv_deform_field *field, bv_field_tile tile, bv_type type);

/* `buffer` is [rows][channels]. */
void bv_field_load(const bevel_context *context, const bv_deform_field *field, bv_field_tile tile,
                   bv_matrix buffer);
void bv_field_store(const bevel_context *context, const bv_deform_field *field, bv_field_tile tile,
                    bv_matrix buffer);

#endif
