#include "image/resizing.h"

#include <math.h>

#include "core/context.h"

bevel_status bv_read_resizing(bevel_context *context, const bevel_resizing *given, const bv_view *x,
                              bevel_resizing *r) {
    *r = bevel_resizing_of(2, BEVEL_RESIZE_NEAREST);
    BV_TRY(bv_require(context, given, "resizing"));
    BV_TRY(bv_read_options(context, given, "resizing", r));
    BV_TRY(bv_check_images(context, x, r->dims));
    if (r->mode < 0 || r->mode > BEVEL_RESIZE_LINEAR)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "mode is %d, expected a bevel_resize_mode",
                       r->mode);
    if (r->mode == BEVEL_RESIZE_LINEAR && r->dims == 3)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the linear mode takes one or two dimensions");
    if (r->mode != BEVEL_RESIZE_LINEAR && r->align_corners)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "align_corners is for the linear modes only");
    for (int d = 0; d < r->dims; d++)
        if (!(r->scale_factor[d] >= 0 && isfinite(r->scale_factor[d])))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "scale_factor is %g, expected a positive, finite number",
                           r->scale_factor[d]);
    return BEVEL_OK;
}

bevel_status bevel_resize_output_shape(bevel_context *context, const bevel_tensor *x,
                                       const bevel_resizing *resizing, bevel_shape *shape) {
    bv_view view;
    bevel_resizing r;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(bv_view_of(context, x, "x", BV_ANY, &view));
    BV_TRY(bv_read_resizing(context, resizing, &view, &r));
    *shape = bv_shape_of(&view);
    int64_t *sizes = shape->sizes + view.ndim - r.dims;
    for (int d = 0; d < r.dims; d++) {
        const double size = (double)sizes[d] * r.scale_factor[d];
        if (size < 1 || size > (double)BV_MAX_BYTES)
            return BV_FAIL(context, size < 1 ? BEVEL_ERROR_VALUE : BEVEL_ERROR_OVERFLOW,
                           "scale_factor is %g, which takes a size of %" PRId64 " to %.0f",
                           r.scale_factor[d], sizes[d], floor(size));
        sizes[d] = (int64_t)size;
    }
    return bv_call_end(context);
}

bool bv_resize_is_identity(const bevel_resizing *r, const bv_images *x, const bv_images *out) {
    for (int d = 0; d < r->dims && r->mode == BEVEL_RESIZE_LINEAR; d++)
        if (r->scale_factor[d] != 0 && r->scale_factor[d] != 1)
            return false;
    return memcmp(x->sizes, out->sizes, sizeof x->sizes) == 0;
}

/* The source coordinate of output `i`. In float32, as torch computes it. */
static float source_of(const bevel_resizing *r, float ratio, int64_t i) {
    if (r->mode == BEVEL_RESIZE_NEAREST || r->align_corners)
        return ratio * (float)i;
    const float centre = ratio * ((float)i + 0.5F);
    return r->mode == BEVEL_RESIZE_NEAREST_EXACT ? centre : centre > 0.5F ? centre - 0.5F : 0;
}

bevel_status bv_plan_resize_axis(bevel_context *context, const bevel_resizing *r,
                                 const bv_images *x, const bv_images *out, int axis,
                                 bv_resize_axis *map) {
    const int d = axis - 3 + r->dims;
    const int64_t size = x->sizes[axis], count = out->sizes[axis];
    int64_t stride = x->channels;
    for (int faster = axis + 1; faster < 3; faster++)
        stride *= x->sizes[faster];
    float ratio = (float)size / (float)count;
    if (r->align_corners)
        ratio = count > 1 ? (float)(size - 1) / (float)(count - 1) : 0;
    else if (d >= 0 && r->scale_factor[d] > 0)
        ratio = (float)fmin(1 / r->scale_factor[d], 0x1p60);
    BV_TRY(bv_scratch_take(context, count, 2 * sizeof(int64_t) + sizeof(float), &map->before));
    map->after = map->before + count;
    map->weights = (float *)(map->after + count);
    for (int64_t i = 0; i < count; i++) {
        const float source = source_of(r, ratio, i);
        const int64_t index = source < (float)size ? bv_min((int64_t)source, size - 1) : size - 1;
        const bool is_last = index == size - 1;
        map->before[i] = index * stride;
        map->after[i] = (index + !is_last) * stride;
        map->weights[i] = is_last ? 0 : source - (float)index;
    }
    return BEVEL_OK;
}

bevel_status bv_plan_nearest_rows(bevel_context *context, const bevel_resizing *r,
                                  const bv_images *x, const bv_images *out, int64_t **offsets) {
    bv_resize_axis slices, rows;
    BV_TRY(bv_plan_resize_axis(context, r, x, out, 1, &rows));
    *offsets = rows.before;
    if (r->dims < 3)
        return BEVEL_OK;
    const int64_t depth = out->sizes[0], height = out->sizes[1];
    BV_TRY(bv_plan_resize_axis(context, r, x, out, 0, &slices));
    BV_TRY(bv_scratch_take(context, depth * height, sizeof(int64_t), offsets));
    for (int64_t z = 0; z < depth; z++)
        for (int64_t y = 0; y < height; y++)
            (*offsets)[z * height + y] = slices.before[z] + rows.before[y];
    return BEVEL_OK;
}
