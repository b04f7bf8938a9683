/* What the operators' entry points share: checked codes, and the order of dimensions in memory. */
#ifndef BEVEL_QUANTIZED_OPERATORS_OPERANDS_H
#define BEVEL_QUANTIZED_OPERATORS_OPERANDS_H

#include "bevel/quantized_operators.h"
#include "core/context.h"
#include "quantized/operators/kernels.h"

typedef struct bv_codes {
    bv_view view;
    bv_coding coding;
} bv_codes;

/* Checks the quantization of `codes`, which must be per tensor. */
bevel_status bv_coding_of(bevel_context *context, const bv_view *codes,
                          const bevel_quantization *quantization, bv_coding *coding);

bevel_status bv_codes_of(bevel_context *context, const bevel_tensor *tensor,
                         const bevel_quantization *quantization, const char *name, bv_codes *codes);

/* Likewise for `out`, which must have the shape given. `options` may be NULL. */
bevel_status bv_output_of(bevel_context *context, const bevel_tensor *out,
                          const bevel_quantization *quantization,
                          const bevel_output_options *options, int ndim, const int64_t *shape,
                          bv_codes *codes);

/* Dimensions, the slowest first. Putting all of a call's views in the order that one of them has in
 * memory lets the call frame use them as they are. */
typedef struct bv_order {
    int axes[BEVEL_MAX_DIMS];
} bv_order;

bv_order bv_plain_order(void);
bv_order bv_memory_order(const bv_view *view);

/* Where `axis` is in an order. */
int bv_place_of(const bv_order *order, int axis);

/* Moves what is at one place to another, and closes the gap. */
void bv_move_place(bv_order *order, int from, int to);

void bv_reorder(bv_view *view, const bv_order *order);

/* Puts dimensions of size 1 in front until there are `ndim`, as broadcasting does. */
void bv_align_dimensions(bv_view *view, int ndim);

bool bv_is_channels_last(const bv_view *view, int channel_axis);

/* Makes `axis` the view's last. */
void bv_put_last(bv_view *view, int axis);

/* Dense codes as [count][depth][height][width][channels]. Planes are images of one channel. */
typedef struct bv_images {
    uint8_t *codes;
    int64_t count, sizes[3], channels;
} bv_images;

static inline int64_t bv_image_bytes(const bv_images *images) {
    return images->sizes[0] * images->sizes[1] * images->sizes[2] * images->channels;
}

/* Checks that `x` is [N, C, ...] or [C, ...], with 1 to 3 `dims` that are not empty. */
bevel_status bv_check_images(bevel_context *context, const bv_view *x, int32_t dims);

/* Reads `x` and prepares to write `out`, both in the layout that `x` has. They are not empty. */
bevel_status bv_take_images(bevel_context *context, bv_view *x, bv_view *out, int dims,
                            bv_images *from, bv_images *to);

/* Checks that `out` has the type of `x`, and the shape given. */
bevel_status bv_expect_like(bevel_context *context, const bv_view *out, const bv_view *x,
                            const bevel_shape *shape);

/* A float parameter of that shape, as float32. */
bevel_status bv_read_floats(bevel_context *context, const bevel_tensor *tensor, const char *name,
                            int ndim, const int64_t *shape, const char *meaning,
                            const float **floats);

bevel_shape bv_shape_of(const bv_view *view);

/* As bv_parallel_ranges, for work so quick that a second thread can cost more than it saves. A
 * worker needs `share` items, and all get as many ranges: multiples of `unit`, of `most` at most
 * unless that is less than one unit. */
void bv_share_out(bevel_context *context, int64_t count, int64_t share, int64_t most, int64_t unit,
                  bevel_range_function function, void *job);

/* As bv_parallel_ranges, for a function that needs to know its worker. */
typedef void (*bv_range_task)(void *job, int64_t begin, int64_t end, int worker);
void bv_parallel_blocks(bevel_context *context, int workers, int64_t count, int64_t block,
                        bv_range_task function, void *job);

#endif
