/* What convolution, attention and DCN share: an image relaid as planes, and the offsets and mask
 * that say where each row samples it with each tap. */
#ifndef BEVEL_DEFORM_SAMPLER_H
#define BEVEL_DEFORM_SAMPLER_H

#include "deform/field.h"
#include "deform/kernels/sampler.h"

/* Taps are located this many at a time. */
enum { BV_TAP_BATCH = 16 };

typedef struct bv_sampler {
    /* Set by the operator. */
    bv_type type; /* of the arithmetic: BV_F32 or BV_F64 */
    int64_t images, positions;
    int64_t out_width;
    int32_t stride[2]; /* position p has the origin (p / out_width, p % out_width) * stride */
    int64_t groups, planes_per_group, plane_channels;
    int64_t level_count, tap_count;
    bv_image_level *levels; /* placed by bv_place_levels */
    int64_t image_pixels;
    bv_deform_tap *taps;
    bool x_first;
    bv_deform_field input;  /* without groups; its positions are all the levels' pixels */
    bv_deform_field offset; /* two channels a tap */
    bv_deform_field mask;   /* one channel a tap; may be absent */

    /* Set by bv_sampler_open. */
    const bevel_context *context;
    const bv_sampler_kernels *kernels;
    int64_t rows, size, plane_bytes; /* `size` is that of `type` */
    char *planes;
} bv_sampler;

/* The arithmetic for an input of this type, and the types that the other tensors may then have. */
static inline bv_type bv_arithmetic_for(bv_type type) { return type == BV_F64 ? BV_F64 : BV_F32; }
static inline unsigned bv_types_beside(bv_type type) {
    return type == BV_F64 ? BV_F64 : BV_F32 | BV_HALVES;
}

/* Sets `levels` and `image_pixels` from `level_count` pairs of height and width. */
bevel_status bv_place_levels(bevel_context *context, bv_sampler *sampler, const int64_t *sizes);

/* Relays the input. */
bevel_status bv_sampler_open(bevel_context *context, bv_sampler *sampler);

/* Copies the planes to a tensor laid out as the input. */
void bv_store_planes(bevel_context *context, const bv_sampler *sampler, const bv_deform_field *to);

static inline bv_padded_plane bv_plane_part(const bv_sampler *sampler, int64_t index,
                                            int64_t channel, int64_t channels) {
    return (bv_padded_plane){sampler->planes + index * sampler->plane_bytes +
                                 channel * sampler->size,
                             sampler->plane_channels * sampler->size, channels};
}

static inline bv_padded_plane bv_whole_plane(const bv_sampler *sampler, int64_t index) {
    return bv_plane_part(sampler, index, 0, sampler->plane_channels);
}

static inline bv_tap_samples *bv_samples_at(const bv_sampler *sampler, void *array, int64_t index) {
    return (bv_tap_samples *)((char *)array + index * sampler->kernels->samples_size);
}

/* Two offsets and a mask for each of a batch of taps, as lines of BV_SAMPLER_ROWS in either type.
 */
typedef struct bv_tap_lines {
    _Alignas(BV_CACHE_LINE) char offsets[2 * BV_TAP_BATCH * sizeof(double[BV_SAMPLER_ROWS])];
    char masks[BV_TAP_BATCH * sizeof(double[BV_SAMPLER_ROWS])];
} bv_tap_lines;

static inline char *bv_tap_line(const bv_sampler *sampler, char *lines, int64_t index) {
    return lines + index * BV_SAMPLER_ROWS * sampler->size;
}

/* Such lines as [rows][lines]. */
static inline bv_matrix bv_lines_matrix(const bv_sampler *sampler, char *lines) {
    return bv_transposed(bv_row_major(lines, sampler->type, BV_SAMPLER_ROWS * sampler->size));
}

/* A tile of at most BV_SAMPLER_ROWS rows. */
typedef struct bv_sampler_tile {
    int64_t row, rows;
    bv_tile_origins origins;
} bv_sampler_tile;

/* The tile that starts at `row` and stops at `end` or sooner. */
void bv_sampler_tile_at(const bv_sampler *sampler, int64_t row, int64_t end, bv_sampler_tile *tile);

/* Locates `taps` taps of a group, from `tap`, into as many bv_tap_samples. */
void bv_locate_taps(const bv_sampler *sampler, const bv_sampler_tile *tile, int64_t group,
                    int64_t tap, int64_t taps, bool for_gradients, void *samples);

/* Room for BV_TAP_BATCH bv_tap_samples of either type. */
enum { BV_SAMPLE_BATCH_BYTES = BV_TAP_BATCH * BV_MOST_SAMPLES_SIZE };

/* A row stride with room for kernels to overrun `count` elements, and an odd number of cache lines.
 */
static inline int64_t bv_sampler_stride(const bv_sampler *sampler, int64_t count) {
    return ((bv_ceil_div(count * sampler->size, BV_CACHE_LINE) + 1) | 1) * BV_CACHE_LINE;
}

#endif
