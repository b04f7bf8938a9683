/* Col2Im, on one or two axes: the second half of a transposed convolution. */
#include "dense/conv_transpose.h"
#include "network/nodes/indexing.h"
#include "network/window.h"

static bevel_status run_col2im(bevel_context *context, const void *plan, const bv_view *operands,
                               void *scratch) {
    bv_sum_transposed_taps(
        context, plan,
        (bv_float_conv_operands){(const float *)operands[0].data, .y = (float *)operands[1].data});
    return BEVEL_OK;
}

/* Its inputs are the blocks, and its outputs the image. */
static bevel_status read_geometry(bv_planner *p, const bv_node *node, const bv_value *in, int *axes,
                                  bv_float_conv *c) {
    bevel_context *context = bv_context_of(p);
    int64_t image[BEVEL_MAX_DIMS], block[BEVEL_MAX_DIMS];
    int block_axes;
    bv_node_window window;
    BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, image, axes));
    BV_TRY(bv_read_ints(p, &in[2], BEVEL_MAX_DIMS, block, &block_axes));
    if (block_axes != *axes)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the image has %d axes, but a block has %d",
                       *axes, block_axes);
    BV_TRY(bv_read_node_window(context, node, *axes, block, &window));
    *c = (bv_float_conv){.images = in->view.shape[0],
                         .groups = 1,
                         .out = {*axes == 2 ? image[0] : 1, image[*axes - 1]}};
    if (bv_min(c->out[0], c->out[1]) < 0 || bv_max(c->out[0], c->out[1]) > BV_LONGEST_SIDE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the image has shape %s",
                       bv_shape_text(*axes, image).letters);
    BV_TRY(bv_slide_window(context, &window, c->out, c->in));
    bv_set_conv_window(c, &window);
    c->out_channels = in->view.shape[1] / bv_conv_taps(c);
    const int64_t shape[] = {c->images, c->out_channels * bv_conv_taps(c), c->in[0] * c->in[1]};
    return bv_expect_shape(context, &in->view, 3, shape, "[N, C * block, blocks]");
}

static bevel_status plan_col2im(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    bv_float_conv c;
    int axes;
    BV_TRY(bv_expect_type(p, in, BV_F32));
    BV_TRY(bv_expect_dims(p, in, 3, 3));
    BV_TRY(read_geometry(p, node, in, &axes, &c));
    bv_value taps, image;
    BV_TRY(bv_new_value(p, BV_F32, 4, (int64_t[]){c.images, c.out_channels, c.out[0], c.out[1]},
                        (int[]){0, 2, 3, 1}, &image));
    *out = bv_from_image(&image, 2 + axes);
    if (image.view.count == 0)
        return BEVEL_OK;
    const int64_t shape[] = {c.images, c.out_channels, bv_conv_taps(&c), in->view.shape[2]};
    BV_TRY(bv_reshape(p, in, 4, shape, &taps));
    BV_TRY(bv_in_order(p, &taps, (int[]){0, 3, 2, 1}, &taps));
    return bv_emit(p, &(bv_step_spec){run_col2im, BV_PLAN(c), BV_OPERANDS(&taps, &image)});
}

const bv_node_kind bv_col2im_nodes[] = {
    {"Col2Im", plan_col2im, 3, 3, 1, "dilations:ints pads:ints strides:ints"},
    {0},
};
