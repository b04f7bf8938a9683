#include "quantized/operators/operands.h"

#include <stdlib.h>

#include "quantized/parameters.h"

bevel_status bv_coding_of(bevel_context *context, const bv_view *codes,
                          const bevel_quantization *quantization, bv_coding *coding) {
    if (!quantization)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the quantization of %s is NULL", codes->name);
    bv_parameters parameters;
    BV_TRY(bv_read_parameters(context, quantization, "a quantization", codes, &parameters));
    if (parameters.axis != BV_NO_AXIS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s is quantized along an axis, expected one scale for the whole tensor",
                       codes->name);
    *coding =
        (bv_coding){parameters.scales[0], parameters.zero_points[0], bv_flip_of(codes->type), 0};
    return BEVEL_OK;
}

bevel_status bv_codes_of(bevel_context *context, const bevel_tensor *tensor,
                         const bevel_quantization *quantization, const char *name,
                         bv_codes *codes) {
    BV_TRY(bv_view_of(context, tensor, name, BV_BYTES, &codes->view));
    return bv_coding_of(context, &codes->view, quantization, &codes->coding);
}

bevel_status bv_output_of(bevel_context *context, const bevel_tensor *out,
                          const bevel_quantization *quantization,
                          const bevel_output_options *options, int ndim, const int64_t *shape,
                          bv_codes *codes) {
    bevel_output_options chosen = bevel_output_defaults();
    BV_TRY(bv_read_options(context, options, "options", &chosen));
    BV_TRY(bv_codes_of(context, out, quantization, "out", codes));
    codes->coding.lowest = chosen.relu ? (uint8_t)codes->coding.zero_point : 0;
    return bv_expect_shape(context, &codes->view, ndim, shape, "the shape of the result");
}

bv_order bv_plain_order(void) {
    bv_order order;
    for (int axis = 0; axis < BEVEL_MAX_DIMS; axis++)
        order.axes[axis] = axis;
    return order;
}

/* Dimensions of size 1 come first, since their strides mean nothing. */
static int64_t slowness(const bv_view *view, int axis) {
    return view->shape[axis] == 1 ? INT64_MAX : llabs(view->strides[axis]);
}

bv_order bv_memory_order(const bv_view *view) {
    bv_order order = {0};
    for (int axis = 0; axis < view->ndim; axis++) {
        int place = axis;
        for (; place > 0 && slowness(view, order.axes[place - 1]) < slowness(view, axis); place--)
            order.axes[place] = order.axes[place - 1];
        order.axes[place] = axis;
    }
    return order;
}

int bv_place_of(const bv_order *order, int axis) {
    int place = 0;
    while (order->axes[place] != axis)
        place++;
    return place;
}

void bv_move_place(bv_order *order, int from, int to) {
    const int axis = order->axes[from], step = from < to ? 1 : -1;
    for (; from != to; from += step)
        order->axes[from] = order->axes[from + step];
    order->axes[to] = axis;
}

void bv_reorder(bv_view *view, const bv_order *order) {
    const bv_view before = *view;
    for (int place = 0; place < view->ndim; place++) {
        view->shape[place] = before.shape[order->axes[place]];
        view->strides[place] = before.strides[order->axes[place]];
    }
}

void bv_align_dimensions(bv_view *view, int ndim) {
    const int missing = ndim - view->ndim;
    for (int d = ndim - 1; d >= 0 && missing > 0; d--) {
        view->shape[d] = d < missing ? 1 : view->shape[d - missing];
        view->strides[d] = d < missing ? 0 : view->strides[d - missing];
    }
    view->ndim = ndim;
}

bevel_status bv_check_images(bevel_context *context, const bv_view *x, int32_t dims) {
    static const char *const meanings[] = {"[N, C, L], or without N", "[N, C, H, W], or without N",
                                           "[N, C, D, H, W], or without N"};
    if (dims < 1 || dims > 3)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "dims is %d, expected 1, 2 or 3", dims);
    if (x->ndim != dims + 1)
        BV_TRY(bv_expect_ndim(context, x, dims + 2, meanings[dims - 1]));
    for (int d = x->ndim - dims; d < x->ndim; d++)
        if (x->shape[d] == 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "x is empty in dimension %d, but only N and C may be 0", d);
    return BEVEL_OK;
}

static bv_images images_of(const bv_view *view, int dims, bool channels_last) {
    bv_images images = {.sizes = {1, 1, 1}};
    memcpy(images.sizes + 3 - dims, view->shape + view->ndim - dims, dims * sizeof(int64_t));
    images.channels = channels_last ? view->shape[view->ndim - dims - 1] : 1;
    images.count = view->count / bv_image_bytes(&images);
    return images;
}

void bv_put_last(bv_view *view, int axis) {
    bv_order order = bv_plain_order();
    bv_move_place(&order, axis, view->ndim - 1);
    bv_reorder(view, &order);
}

bool bv_is_channels_last(const bv_view *view, int channel_axis) {
    for (int d = channel_axis + 1; d < view->ndim; d++)
        if (view->shape[d] > 1 && slowness(view, d) > slowness(view, channel_axis))
            return true;
    return false;
}

bevel_status bv_take_images(bevel_context *context, bv_view *x, bv_view *out, int dims,
                            bv_images *from, bv_images *to) {
    const int channel_axis = x->ndim - dims - 1;
    /* Images of one pixel have both layouts. */
    const bool one_pixel = x->count == x->shape[channel_axis] * (channel_axis ? x->shape[0] : 1);
    const bool channels_last = bv_is_channels_last(one_pixel ? out : x, channel_axis);
    *from = images_of(x, dims, channels_last);
    *to = images_of(out, dims, channels_last);
    if (channels_last) {
        bv_put_last(x, channel_axis);
        bv_put_last(out, channel_axis);
    }
    BV_TRY(bv_read(context, x, x->type, &from->codes));
    return bv_write(context, out, out->type, &to->codes);
}

bevel_status bv_expect_like(bevel_context *context, const bv_view *out, const bv_view *x,
                            const bevel_shape *shape) {
    if (out->type != x->type)
        return BV_FAIL(context, BEVEL_ERROR_TYPE, "%s does not have the type of x, which is %s",
                       out->name, x->type == BV_U8 ? "uint8" : "int8");
    return bv_expect_shape(context, out, shape->ndim, shape->sizes, "the shape of the result");
}

bevel_status bv_read_floats(bevel_context *context, const bevel_tensor *tensor, const char *name,
                            int ndim, const int64_t *shape, const char *meaning,
                            const float **floats) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name, BV_FLOATS, &view));
    BV_TRY(bv_expect_shape(context, &view, ndim, shape, meaning));
    return bv_read(context, &view, BV_F32, floats);
}

bevel_shape bv_shape_of(const bv_view *view) {
    bevel_shape shape = {.ndim = view->ndim};
    memcpy(shape.sizes, view->shape, view->ndim * sizeof *view->shape);
    return shape;
}

typedef struct block_loop {
    int64_t count, block;
    bv_range_task function;
    void *job;
} block_loop;

static void run_block(void *argument, int64_t task, int worker) {
    const block_loop *loop = argument;
    const int64_t begin = task * loop->block;
    loop->function(loop->job, begin, bv_min(begin + loop->block, loop->count), worker);
}

void bv_parallel_blocks(bevel_context *context, int workers, int64_t count, int64_t block,
                        bv_range_task function, void *job) {
    block_loop loop = {count, bv_max(block, 1), function, job};
    bv_parallel(context, workers, bv_ceil_div(count, loop.block), run_block, &loop);
}

typedef struct shared_loop {
    bevel_range_function function;
    void *job;
} shared_loop;

static void run_share(void *argument, int64_t begin, int64_t end, int worker) {
    const shared_loop *loop = argument;
    loop->function(begin, end, loop->job);
}

void bv_share_out(bevel_context *context, int64_t count, int64_t share, int64_t most, int64_t unit,
                  bevel_range_function function, void *job) {
    const int workers = bv_workers(context, count, bv_max(share, 1));
    const int64_t units =
        bv_even_block(bv_ceil_div(bv_ceil_div(count, unit), workers), bv_max(most / unit, 1), 1);
    bv_parallel_blocks(context, workers, count, units * unit, run_share,
                       &(shared_loop){function, job});
}
