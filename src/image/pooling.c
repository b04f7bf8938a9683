#include "image/pooling.h"

#include "core/context.h"
#include "image/window.h"

static bevel_status check_range(bevel_context *context, const char *name, int64_t value,
                                int64_t least) {
    if (value >= least && value <= INT32_MAX)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "%s is %" PRId64 ", expected %" PRId64 " to 2^31 - 1", name, value, least);
}

static bevel_status count_windows(bevel_context *context, const bevel_pool_windows *p, int d,
                                  int64_t size, int64_t *count) {
    if (p->adaptive) {
        *count = p->output_size[d];
        return check_range(context, "output_size", *count, 0);
    }
    const int64_t stride = p->stride[d], padding = p->padding[d];
    BV_TRY(check_range(context, "kernel_size", p->kernel_size[d], 1));
    BV_TRY(check_range(context, "stride", stride, 1));
    BV_TRY(check_range(context, "padding", padding, 0));
    BV_TRY(check_range(context, "dilation", p->dilation[d], 1));
    const int64_t reach = (p->kernel_size[d] - 1) * p->dilation[d] + 1;
    if (padding > reach / 2)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "padding is %" PRId64 ", expected at most half of a window of %" PRId64,
                       padding, reach);
    const int64_t slack = size + 2 * padding - reach + (p->ceil_mode ? stride - 1 : 0);
    if (slack < 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "a window of %" PRId64 " does not fit a size of %" PRId64
                       " with a padding of %" PRId64,
                       reach, size, padding);
    /* No window starts in the padding at the far end. */
    *count = bv_min(slack, size + padding - 1) / stride + 1;
    return BEVEL_OK;
}

bevel_status bv_read_pooling(bevel_context *context, const bevel_pool_windows *given,
                             const bv_view *x, bevel_pool_windows *pooling, bevel_shape *shape) {
    *pooling = bevel_pool_windows_of(2, 1);
    BV_TRY(bv_require(context, given, "pooling"));
    BV_TRY(bv_read_options(context, given, "pooling", pooling));
    BV_TRY(bv_check_images(context, x, pooling->dims));
    *shape = bv_shape_of(x);
    int64_t *sizes = shape->sizes + x->ndim - pooling->dims;
    for (int d = 0; d < pooling->dims; d++)
        BV_TRY(count_windows(context, pooling, d, sizes[d], &sizes[d]));
    return BEVEL_OK;
}

bevel_status bevel_pool_output_shape(bevel_context *context, const bevel_tensor *x,
                                     const bevel_pool_windows *pooling, bevel_shape *shape) {
    bv_view view;
    bevel_pool_windows checked;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(bv_view_of(context, x, "x", BV_ANY, &view));
    BV_TRY(bv_read_pooling(context, pooling, &view, &checked, shape));
    return bv_call_end(context);
}

/* From floor(i * size / count) to ceil((i + 1) * size / count), without those products. */
static bv_pool_span adaptive_span(int64_t size, int64_t count, int64_t i) {
    const int64_t whole = size / count, rest = size % count;
    const int64_t first = whole * i + rest * i / count;
    const int64_t taps = whole * (i + 1) + bv_ceil_div(rest * (i + 1), count) - first;
    return (bv_pool_span){first, taps, taps};
}

/* How many of a window's taps lie before `limit`. */
static int64_t taps_before(const bv_pool_slide *s, int64_t start, int64_t limit) {
    return bv_taps_before(limit, start, s->dilation, s->kernel);
}

static bv_pool_span sliding_span(const bv_pool_slide *s, int64_t size, int64_t i) {
    const int64_t start = i * s->stride - s->padding_before;
    const int64_t skipped = taps_before(s, start, 0);
    const int64_t taps = taps_before(s, start, size) - skipped;
    const int64_t share =
        s->count_include_pad ? taps_before(s, start, size + s->padding_after) : taps;
    /* A dilated window can miss the image altogether. */
    return (bv_pool_span){taps ? start + skipped * s->dilation : 0, taps, bv_max(share, 1)};
}

bevel_status bv_plan_pool_axis(bevel_context *context, const bv_pool_slide *slide, int64_t size,
                               int64_t count, bv_pool_axis *w) {
    *w = (bv_pool_axis){.dilation = slide ? bv_min(slide->dilation, size) : 1, .is_identity = true};
    BV_TRY(bv_scratch_take(context, count, sizeof *w->spans, &w->spans));
    for (int64_t i = 0; i < count; i++) {
        w->spans[i] = slide ? sliding_span(slide, size, i) : adaptive_span(size, count, i);
        w->most_taps = bv_max(w->most_taps, w->spans[i].count);
        w->is_identity &=
            w->spans[i].first == i && w->spans[i].count == 1 && w->spans[i].share == 1;
    }
    return BEVEL_OK;
}

bevel_status bv_plan_pool_axes(bevel_context *context, const bevel_pool_windows *p,
                               const bv_images *x, const bv_images *out, bv_pool_axis windows[3]) {
    for (int axis = 0; axis < 3; axis++) {
        const int d = axis - 3 + p->dims;
        const bv_pool_slide *slide =
            d < 0 || p->adaptive ? NULL : &(bv_pool_slide){p->kernel_size[d], p->stride[d],
                                                           p->dilation[d],    p->padding[d],
                                                           p->padding[d],     p->count_include_pad};
        BV_TRY(bv_plan_pool_axis(context, slide, x->sizes[axis], out->sizes[axis], &windows[axis]));
    }
    return BEVEL_OK;
}

bool bv_pools_whole_axes(const bv_pool_axis windows[3], const bv_images *x, const bv_images *out,
                         bv_split_shape *shape) {
    *shape = (bv_split_shape){x->count, 1, 1};
    for (int axis = 0; axis < 3; axis++) {
        const int64_t size = x->sizes[axis], count = out->sizes[axis];
        if (count == 1 && windows[axis].most_taps == size && (shape->inner == 1 || size == 1))
            shape->count *= size;
        else if (count == size && windows[axis].is_identity)
            *(shape->count == 1 ? &shape->outer : &shape->inner) *= size;
        else
            return false;
    }
    shape->inner *= x->channels;
    return true;
}
