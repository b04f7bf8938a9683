/* Resize, as a filter along each axis in turn. */
#include <math.h>

#include "core/axes.h"
#include "dense/grid_sample.h"
#include "dense/resample.h"
#include "network/nodes/indexing.h"

enum { DATA, ROI, SCALES, SIZES };
enum { NEAREST, LINEAR, CUBIC };
enum { HALF_PIXEL, SYMMETRIC, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, CROP, TF_HALF_PIXEL };
enum { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL };
enum { STRETCH, NOT_LARGER, NOT_SMALLER };

enum {
    MOST_FILTER_TAPS = 1 << 24, /* over all the outputs along an axis */
    LONG_ROW = 256,             /* floats that make a row by themselves */
};

typedef struct resized_axis {
    int64_t size, count;
    double to, from;     /* the scale is their ratio, which then keeps whole coordinates whole */
    double start, end;   /* of the crop */
    int64_t first, last; /* of the outputs that the crop has inside the input */
} resized_axis;

typedef struct resizing {
    int mode, transform, rounding;
    bool antialias, exclude_outside, has_scales;
    double cubic_a;
    resized_axis axes[BEVEL_MAX_DIMS];
} resizing;

/* ---- Sizes ---- */

static bool has_entries(const bv_value *x) { return bv_is_given(x) && x->view.count > 0; }

static bevel_status read_numbers(bv_planner *p, const bv_value *x, int count, double *numbers) {
    const char *data;
    BV_TRY(bv_expect_shape(bv_context_of(p), &x->view, 1, (int64_t[]){count}, "to match the axes"));
    BV_TRY(bv_contents(p, x, &data));
    for (int i = 0; i < count; i++)
        numbers[i] = bv_load_number(x->view.type, data + i * bv_type_size(x->view.type));
    return BEVEL_OK;
}

/* Gives all the axes the smallest or the largest of their scales. */
static void keep_aspect_ratio(int policy, resized_axis *const *axes, int count) {
    resized_axis chosen = *axes[0];
    for (int i = 1; i < count; i++)
        if ((axes[i]->to * chosen.from < chosen.to * axes[i]->from) == (policy == NOT_LARGER))
            chosen = *axes[i];
    for (int i = 0; i < count; i++) {
        axes[i]->to = chosen.to;
        axes[i]->from = chosen.from;
    }
}

static bevel_status read_axes(bv_planner *p, const bv_node *node, const bv_value *in, resizing *r) {
    static const char *const policies[] = {"stretch", "not_larger", "not_smaller", NULL};
    bevel_context *context = bv_context_of(p);
    const int ndim = in->view.ndim;
    const int64_t *listed, given = bv_ints_attribute(node, "axes", &listed);
    const int count = given ? (int)bv_min(given, BEVEL_MAX_DIMS + 1) : ndim;
    double targets[BEVEL_MAX_DIMS], roi[2 * BEVEL_MAX_DIMS];
    resized_axis *axes[BEVEL_MAX_DIMS];
    unsigned chosen;
    int policy;
    BV_TRY(bv_choice_attribute(context, node, "keep_aspect_ratio_policy", policies, &policy));
    BV_TRY(bv_read_axes(p, ndim, listed, given ? count : 0, &chosen));
    r->has_scales = has_entries(&in[SCALES]);
    if (r->has_scales == has_entries(&in[SIZES]))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "it takes either scales or sizes");
    BV_TRY(read_numbers(p, &in[r->has_scales ? SCALES : SIZES], count, targets));
    const bool crops = r->transform == CROP && has_entries(&in[ROI]);
    if (crops)
        BV_TRY(read_numbers(p, &in[ROI], 2 * count, roi));
    for (int d = 0; d < ndim; d++)
        r->axes[d] = (resized_axis){in->view.shape[d], in->view.shape[d], 1, 1, 0, 1};
    for (int i = 0; i < count; i++) {
        resized_axis *a = axes[i] = &r->axes[given ? (listed[i] + ndim) % ndim : i];
        const bool stays_empty = !r->has_scales && a->size == 0 && targets[i] == 0;
        a->to = stays_empty ? 1 : targets[i];
        a->from = r->has_scales || stays_empty ? 1 : (double)a->size;
        a->start = crops ? roi[i] : 0;
        a->end = crops ? roi[count + i] : 1;
    }
    if (!r->has_scales && policy != STRETCH && count > 0)
        keep_aspect_ratio(policy, axes, count);
    for (int i = 0; i < count; i++) {
        resized_axis *a = axes[i];
        /* A scale is float32, and so is this product: 10 times 0.7 is 7. */
        const double exact = (double)a->size * a->to / a->from;
        const double size = a->to == 1 && a->from == 1 ? exact
                            : r->has_scales            ? floor((double)(float)exact)
                                                       : floor(exact + 0.5);
        if (!(a->to >= 0 && size >= 0 && size < 0x1p53) || !isfinite(a->end - a->start))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "a size of %" PRId64 " cannot be resized with a %s of %g", a->size,
                           r->has_scales ? "scale" : "size", targets[i]);
        a->count = (int64_t)size;
    }
    return BEVEL_OK;
}

static bevel_status read_resizing(bv_planner *p, const bv_node *node, const bv_value *in,
                                  resizing *r) {
    static const char *const modes[] = {"nearest", "linear", "cubic", NULL};
    static const char *const transforms[] = {
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",   "align_corners",
        "asymmetric", "tf_crop_and_resize",   "tf_half_pixel_for_nn", NULL};
    static const char *const roundings[] = {"round_prefer_floor", "round_prefer_ceil", "floor",
                                            "ceil", NULL};
    bevel_context *context = bv_context_of(p);
    BV_TRY(bv_choice_attribute(context, node, "mode", modes, &r->mode));
    BV_TRY(bv_choice_attribute(context, node, "coordinate_transformation_mode", transforms,
                               &r->transform));
    BV_TRY(bv_choice_attribute(context, node, "nearest_mode", roundings, &r->rounding));
    r->antialias = bv_int_attribute(node, "antialias", 0) != 0;
    r->exclude_outside = bv_int_attribute(node, "exclude_outside", 0) != 0;
    r->cubic_a = bv_float_attribute(node, "cubic_coeff_a", -0.75F);
    BV_TRY(bv_expect_type(p, in, r->mode == NEAREST ? BV_ANY : BV_F32 | BV_BYTES));
    return read_axes(p, node, in, r);
}

/* ---- Filters ---- */

static double source_of(const resizing *r, const resized_axis *a, int64_t index) {
    const double i = (double)index, size = (double)a->size, count = (double)a->count;
    const double centred = (i + 0.5) * a->from / a->to - 0.5, span = a->end - a->start;
    switch (r->transform) {
    case SYMMETRIC:
        return (i - (count - 1) / 2) * a->from / a->to + (size - 1) / 2;
    case TF_HALF_PIXEL:
        return (i + 0.5) * a->from / a->to;
    case PYTORCH_HALF_PIXEL:
        return count > 1 ? centred : 0;
    case ALIGN_CORNERS:
        return count > 1 ? i * (size - 1) / (count - 1) : 0;
    case ASYMMETRIC:
        return i * a->from / a->to;
    case CROP:
        return a->start * (size - 1) +
               (count > 1 ? i * span * (size - 1) / (count - 1) : span * (size - 1) / 2);
    default:
        return centred;
    }
}

static int64_t nearest_to(const resizing *r, double source) {
    const double x = r->has_scales ? (float)source : source; /* no finer than the scale itself */
    return (int64_t)(r->rounding == PREFER_FLOOR  ? ceil(x - 0.5)
                     : r->rounding == PREFER_CEIL ? floor(x + 0.5)
                     : r->rounding == FLOOR       ? floor(x)
                                                  : ceil(x));
}

static double weight_at(const resizing *r, double distance) {
    return r->mode == CUBIC ? bv_cubic_weight(distance, r->cubic_a) : fmax(1 - fabs(distance), 0);
}

/* Antialiasing stretches the kernel by 1 / `scale`. */
static void weigh_taps(const resizing *r, int64_t size, double source, double scale, int64_t taps,
                       int64_t *indices, float *weights) {
    const int64_t first = (int64_t)floor(source) - taps / 2 + 1;
    double total = 0;
    for (int64_t t = 0; t < taps; t++) {
        indices[t] = bv_clamp(first + t, 0, size - 1);
        const bool counts = indices[t] == first + t || !r->exclude_outside;
        weights[t] = counts ? (float)weight_at(r, ((double)(first + t) - source) * scale) : 0;
        total += weights[t];
    }
    for (int64_t t = 0; t < taps && (scale < 1 || r->exclude_outside) && total != 0; t++)
        weights[t] = (float)(weights[t] / total);
}

static bool is_inside(const resized_axis *a, double source) {
    return source >= 0 && source <= (double)(a->size - 1);
}

/* It has no taps if the axis stays as it is, and no outputs where a crop leaves the input. */
static bevel_status make_filter(bevel_context *context, const resizing *r, resized_axis *a,
                                bv_filter *filter) {
    *filter = (bv_filter){a->size, a->count};
    a->first = 0;
    a->last = a->count - 1;
    if (a->size == a->count && a->to == a->from && a->start == 0 && a->end == 1)
        return BEVEL_OK;
    const double scale = r->antialias ? fmin(a->to / a->from, 1) : 1;
    const double taps = r->mode == NEAREST ? 1 : 2 * ceil((r->mode == CUBIC ? 2 : 1) / scale);
    if (!(taps * (double)a->count <= MOST_FILTER_TAPS))
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                       "resizing from %" PRId64 " to %" PRId64 " takes more than %d taps", a->size,
                       a->count, MOST_FILTER_TAPS);
    while (r->transform == CROP && a->first <= a->last && !is_inside(a, source_of(r, a, a->first)))
        a->first++;
    while (r->transform == CROP && a->first <= a->last && !is_inside(a, source_of(r, a, a->last)))
        a->last--;
    filter->taps = (int64_t)taps;
    filter->count = a->last + 1 - a->first;
    const int64_t entries = filter->count * filter->taps;
    BV_TRY(bv_scratch_take(context, entries, sizeof(int64_t), &filter->indices));
    BV_TRY(bv_scratch_take(context, entries, sizeof(float), &filter->weights));
    for (int64_t i = 0; i < filter->count; i++) {
        const double source = source_of(r, a, a->first + i);
        if (r->mode == NEAREST) {
            filter->indices[i] = bv_clamp(nearest_to(r, source), 0, a->size - 1);
            filter->weights[i] = 1;
        } else {
            weigh_taps(r, a->size, source, scale, filter->taps, filter->indices + i * filter->taps,
                       filter->weights + i * filter->taps);
        }
    }
    return BEVEL_OK;
}

/* ---- Steps ---- */

static bevel_status run_resample(bevel_context *context, const void *plan, const bv_view *operands,
                                 void *scratch) {
    bv_run_resample(context, plan, (const float *)operands[0].data, (float *)operands[1].data,
                    scratch);
    return BEVEL_OK;
}

/* Filters x along `*axis`, and along the next too if that follows it in memory. */
static bevel_status filter_floats(bv_planner *p, const bv_filter *filters, int *axis, bv_value *x) {
    int order[BEVEL_MAX_DIMS], place = 0;
    bevel_shape shape = bv_shape_of(&x->view);
    bv_resample_plan plan = {.images = 1, .channels = 1};
    bv_order_of(x, order);
    for (; order[place] != *axis; place++)
        plan.images *= shape.sizes[order[place]];
    const bv_filter *filter = &filters[*axis];
    const bool is_pair = place + 1 < shape.ndim && order[place + 1] == *axis + 1 && filter[1].taps;
    shape.sizes[*axis] = filter->count;
    *axis += is_pair;
    shape.sizes[*axis] = filters[*axis].count;
    for (place += 1 + is_pair; place < shape.ndim; place++)
        plan.channels *= shape.sizes[order[place]];
    const bv_filter none = {1, 1};
    const bool is_vertical = is_pair || plan.channels >= LONG_ROW;
    plan.vertical = is_vertical ? *filter : none;
    plan.horizontal = is_pair ? filter[1] : is_vertical ? none : *filter;
    bv_value from;
    BV_TRY(bv_in_order(p, x, order, &from));
    BV_TRY(bv_new_value(p, BV_F32, shape.ndim, shape.sizes, order, x));
    if (x->view.count == 0)
        return BEVEL_OK;
    bv_plan_resample(bv_context_of(p), &plan);
    return bv_emit(
        p, &(bv_step_spec){run_resample, BV_PLAN(plan), plan.scratch, BV_OPERANDS(&from, x)});
}

static bevel_status pick(bv_planner *p, const bv_filter *filter, int axis, bv_value *x) {
    bv_value indices;
    BV_TRY(bv_known_value(p, BV_I64, 1, &filter->count, filter->indices, &indices));
    return bv_apply(
        p,
        &(bv_application){"Gather", BV_OPERANDS(x, &indices), BV_ATTRIBUTES(BV_INT("axis", axis))},
        x);
}

static bevel_status cast_like(bv_planner *p, const bv_value *like, bv_value *x) {
    return bv_apply(p, &(bv_application){"CastLike", BV_OPERANDS(x, like)}, x);
}

static bevel_status round_to_bytes(bv_planner *p, const bv_value *like, bv_value *x) {
    const float least = like->view.type == BV_I8 ? INT8_MIN : 0;
    bv_value low, high;
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &least, &low));
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){least + UINT8_MAX}, &high));
    BV_TRY(bv_apply(p, &(bv_application){"Round", BV_OPERANDS(x)}, x));
    BV_TRY(bv_apply(p, &(bv_application){"Clip", BV_OPERANDS(x, &low, &high)}, x));
    return cast_like(p, like, x);
}

/* Surrounds what a crop has inside the input. */
static bevel_status extrapolate(bv_planner *p, const resizing *r, const bv_value *constant,
                                bv_value *x) {
    const int ndim = x->view.ndim;
    int64_t sizes[2 * BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim; d++) {
        sizes[d] = r->axes[d].first;
        sizes[ndim + d] = r->axes[d].count - 1 - r->axes[d].last;
    }
    bv_value pads, typed = *constant;
    BV_TRY(bv_known_value(p, BV_I64, 1, (int64_t[]){2 * (int64_t)ndim}, sizes, &pads));
    if (x->view.type != BV_F32)
        BV_TRY(cast_like(p, x, &typed));
    return bv_apply(p, &(bv_application){"Pad", BV_OPERANDS(x, &pads, &typed)}, x);
}

static bevel_status plan_resize(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    const int ndim = in->view.ndim;
    resizing r;
    bv_filter filters[BEVEL_MAX_DIMS];
    int64_t shape[BEVEL_MAX_DIMS];
    bool is_empty = false;
    BV_TRY(read_resizing(p, node, in, &r));
    for (int d = 0; d < ndim; d++)
        is_empty |= (shape[d] = r.axes[d].count) == 0;
    if (is_empty)
        return bv_new_value(p, in->view.type, ndim, shape, NULL, out);
    for (int d = 0; d < ndim; d++)
        BV_TRY(make_filter(bv_context_of(p), &r, &r.axes[d], &filters[d]));

    const bool widens = r.mode != NEAREST && in->view.type != BV_F32;
    bv_value constant;
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL,
                          &(float){bv_float_attribute(node, "extrapolation_value", 0)}, &constant));
    *out = *in;
    if (widens)
        BV_TRY(cast_like(p, &constant, out));
    for (int d = 0; d < ndim; d++)
        if (filters[d].taps > 0)
            BV_TRY(out->view.type == BV_F32 ? filter_floats(p, filters, &d, out)
                                            : pick(p, &filters[d], d, out));
    if (r.transform == CROP)
        BV_TRY(extrapolate(p, &r, &constant, out));
    return widens ? round_to_bytes(p, in, out) : BEVEL_OK;
}

const bv_node_kind bv_resize_nodes[] = {
    {"Resize", plan_resize, 1, 4, 1,
     "antialias:int axes:ints coordinate_transformation_mode:text cubic_coeff_a:float "
     "exclude_outside:int extrapolation_value:float keep_aspect_ratio_policy:text mode:text "
     "nearest_mode:text"},
    {0},
};
