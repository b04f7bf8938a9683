/* What convolution, attention and DCN share. The input is relaid once as planes of channels, and
 * the offsets and the mask say where each row samples it with each tap. A sample's index and
 * weights are worked out once for all the channels of a group. */
#ifndef BEVEL_DEFORM_SAMPLER_H
#define BEVEL_DEFORM_SAMPLER_H

#include "core/scratch.h"
#include "deform/field.h"
#include "deform/kernels/sampler.h"

/* Taps are located this many at a time. */
enum { BV_TAP_BATCH = 16 };

/* The sampler's inputs, or their gradients. An absent one has no data. */
typedef struct bv_deform_views {
    bv_view input, offset, mask;
} bv_deform_views;

typedef struct bv_deform_fields {
    bv_deform_field input;  /* without groups; its positions are all the levels' pixels */
    bv_deform_field offset; /* two channels a tap */
    bv_deform_field mask;   /* one channel a tap */
} bv_deform_fields;

typedef struct bv_sampler_plan {
    /* The geometry, which the operator sets. A GPU needs no more. */
    bv_type type; /* of the arithmetic: BV_F32 or BV_F64 */
    int64_t images, positions, out_width;
    int32_t stride[2]; /* position p has the origin (p / out_width, p % out_width) * stride */
    int64_t groups, planes_per_group, plane_channels;
    int64_t level_count, tap_count, image_pixels;
    bv_image_level *levels;
    bv_deform_tap *taps;
    bool x_first;
    bv_field_layout input_layout, offset_layout, mask_layout;

    /* Set by bv_plan_sampler. */
    const bv_sampler_kernels *kernels;
    int64_t rows, size, plane_bytes; /* `size` is that of `type` */
    bv_slot planes;
} bv_sampler_plan;

typedef struct bv_sampler {
    const bv_sampler_plan *plan;
    const bevel_context *context;
    const bv_deform_fields *fields;
    char *planes;
} bv_sampler;

/* The arithmetic for an input of this type, and the types that the other tensors may then have. */
static inline bv_type bv_arithmetic_for(bv_type type) { return type == BV_F64 ? BV_F64 : BV_F32; }
static inline unsigned bv_types_beside(bv_type type) {
    return type == BV_F64 ? BV_F64 : BV_F32 | BV_HALVES;
}

/* Sets `levels` and `image_pixels` from `level_count` pairs of height and width, and gives `taps`
 * its room. */
bevel_status bv_place_levels(bevel_context *context, bv_sampler_plan *plan, const int64_t *sizes);

/* Adds the planes to an operator's `scratch`. */
void bv_plan_sampler(const bevel_context *context, bv_sampler_plan *plan, int64_t *scratch);

bevel_status bv_read_deform_fields(bevel_context *context, const bv_sampler_plan *plan,
                                   const bv_deform_views *views, bv_deform_fields *fields);

/* Relays the input. */
bv_sampler bv_open_sampler(bevel_context *context, const bv_sampler_plan *plan,
                           const bv_deform_fields *fields, void *scratch);

/* Copies the planes to a tensor laid out as the input. */
void bv_store_planes(bevel_context *context, const bv_sampler *sampler, const bv_deform_field *to);

static inline bv_padded_plane bv_plane_part(const bv_sampler *sampler, int64_t index,
                                            int64_t channel, int64_t channels) {
    const bv_sampler_plan *s = sampler->plan;
    return (bv_padded_plane){sampler->planes + index * s->plane_bytes + channel * s->size,
                             s->plane_channels * s->size, channels};
}

static inline bv_padded_plane bv_whole_plane(const bv_sampler *sampler, int64_t index) {
    return bv_plane_part(sampler, index, 0, sampler->plan->plane_channels);
}

static inline bv_tap_samples *bv_samples_at(const bv_sampler_plan *plan, void *array,
                                            int64_t index) {
    return (bv_tap_samples *)((char *)array + index * plan->kernels->samples_size);
}

/* Two offsets and a mask for each of a batch of taps, as lines of a tile's rows in either type. */
typedef struct bv_tap_lines {
    _Alignas(BV_CACHE_LINE) char offsets[2 * BV_TAP_BATCH * sizeof(double[BV_SAMPLER_ROWS])];
    char masks[BV_TAP_BATCH * sizeof(double[BV_SAMPLER_ROWS])];
} bv_tap_lines;

static inline char *bv_tap_line(const bv_sampler_plan *plan, char *lines, int64_t index) {
    return lines + index * BV_SAMPLER_ROWS * plan->size;
}

/* Such lines as [rows][lines]. */
static inline bv_matrix bv_lines_matrix(const bv_sampler_plan *plan, char *lines) {
    return bv_transposed(bv_row_major(lines, plan->type, BV_SAMPLER_ROWS * plan->size));
}

/* A tile of at most BV_SAMPLER_ROWS rows. */
typedef struct bv_sampler_tile {
    int64_t row, rows;
    bv_tile_origins origins;
} bv_sampler_tile;

/* The tile that starts at `row` and stops at `end` or sooner. */
void bv_sampler_tile_at(const bv_sampler_plan *plan, int64_t row, int64_t end,
                        bv_sampler_tile *tile);

/* Locates `taps` taps of a group, from `tap`, into as many bv_tap_samples. */
void bv_locate_taps(const bv_sampler *sampler, const bv_sampler_tile *tile, int64_t group,
                    int64_t tap, int64_t taps, bool for_gradients, void *samples);

/* Room for BV_TAP_BATCH bv_tap_samples of either type. */
enum { BV_SAMPLE_BATCH_BYTES = BV_TAP_BATCH * BV_MOST_SAMPLES_SIZE };

/* A row stride with room for kernels to overrun `count` elements, and an odd number of cache lines
 * so that rows spread over the sets of L1. */
static inline int64_t bv_sampler_stride(const bv_sampler_plan *plan, int64_t count) {
    return ((bv_ceil_div(count * plan->size, BV_CACHE_LINE) + 1) | 1) * BV_CACHE_LINE;
}

#endif
