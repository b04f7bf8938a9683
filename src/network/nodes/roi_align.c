/* RoiAlign, in plain loops over dense channels. */
#include <math.h>

#include "network/nodes/indexing.h"

enum { MOST_SAMPLING_RATIO = 256 };

typedef struct roi_plan {
    bool is_max, is_half_pixel;
    int64_t ratio;
    float scale;
} roi_plan;

typedef struct roi_job {
    const roi_plan *plan;
    const bv_view *x, *rois, *images, *out;
} roi_job;

/* A bin's samples along one axis. Those outside [first, end) are known to miss the image. */
typedef struct bin_axis {
    float start, length;
    int64_t count, first, end, size;
} bin_axis;

static bin_axis bin_along(const roi_plan *plan, const float *bounds, int64_t size, int64_t bins,
                          int64_t bin) {
    const float offset = plan->is_half_pixel ? 0.5F : 0, start = bounds[0] * plan->scale - offset;
    const float extent = bounds[2] * plan->scale - offset - start;
    const float length = (plan->is_half_pixel ? extent : fmaxf(extent, 1)) / (float)bins;
    bin_axis a = {start + (float)bin * length, length, plan->ratio, 0, plan->ratio, size};
    if (plan->ratio > 0)
        return a;
    /* A box may be far larger than the image, and the work must not be. */
    a.count = (int64_t)fminf(fmaxf(ceilf(length), 0), 0x1p40F);
    const double per_pixel = (double)a.count / length;
    a.first = (int64_t)fmin(fmax((-2.0 - a.start) * per_pixel - 1, 0), (double)a.count);
    a.end = bv_min(a.count, a.first + 2 * size + 12);
    return a;
}

/* False if sample i misses the image. */
static bool locate(const bin_axis *a, int64_t i, int64_t pixels[2], float weights[2]) {
    const float at = a->start + ((float)i + 0.5F) * a->length / (float)a->count;
    if (!(at >= -1 && at <= (float)a->size))
        return false;
    pixels[0] = bv_clamp((int64_t)at, 0, a->size - 1);
    pixels[1] = bv_min(pixels[0] + 1, a->size - 1);
    weights[1] = at < 0 || pixels[0] == pixels[1] ? 0 : at - (float)pixels[0];
    weights[0] = 1 - weights[1];
    return true;
}

static float larger(float a, float b) { return a > b ? a : b; }

/* ONNX's maximum is of the four weighted corners, and not of their sum. */
static void add_sample(bool is_max, const float *const corners[4], const float w[4],
                       int64_t channels, float *restrict out) {
    const float *a = corners[0], *b = corners[1], *c = corners[2], *d = corners[3];
    for (int64_t i = 0; i < channels && is_max; i++)
        out[i] = larger(larger(larger(w[0] * a[i], w[1] * b[i]), larger(w[2] * c[i], w[3] * d[i])),
                        out[i]);
    for (int64_t i = 0; i < channels && !is_max; i++)
        out[i] += w[0] * a[i] + w[1] * b[i] + w[2] * c[i] + w[3] * d[i];
}

static void pool_bin(bool is_max, const float *image, int64_t channels, const bin_axis *y,
                     const bin_axis *x, float *out) {
    const double samples = (double)y->count * (double)x->count;
    int64_t inside = 0, rows[2], columns[2];
    float down[2], across[2];
    for (int64_t c = 0; c < channels; c++)
        out[c] = is_max ? -INFINITY : 0;
    for (int64_t i = y->first; i < y->end; i++)
        for (int64_t j = x->first; j < x->end; j++) {
            if (!locate(y, i, rows, down) || !locate(x, j, columns, across))
                continue;
            const float *corners[4];
            float weights[4];
            for (int k = 0; k < 4; k++) {
                corners[k] = image + (rows[k >> 1] * x->size + columns[k & 1]) * channels;
                weights[k] = down[k >> 1] * across[k & 1];
            }
            add_sample(is_max, corners, weights, channels, out);
            inside++;
        }
    const float divisor = (float)fmax(samples, 1);
    const float least = inside > 0 && (double)inside == samples ? -INFINITY : 0;
    for (int64_t c = 0; c < channels; c++)
        out[c] = is_max ? larger(least, out[c]) : out[c] / divisor;
}

static int64_t image_of(const bv_view *images, int64_t roi) {
    return bv_load_index(images->type, images->data + roi * images->strides[0]);
}

static void pool_rois(int64_t begin, int64_t end, void *argument) {
    const roi_job *job = argument;
    const int64_t *from = job->x->shape, *to = job->out->shape;
    for (int64_t roi = begin; roi < end; roi++) {
        const int64_t n = bv_clamp(image_of(job->images, roi), 0, from[0] - 1);
        const float *image = (const float *)(job->x->data + n * job->x->strides[0]);
        const float *bounds = (const float *)job->rois->data + 4 * roi;
        float *out = (float *)(job->out->data + roi * job->out->strides[0]);
        for (int64_t bin = 0; bin < to[2] * to[3]; bin++) {
            const bin_axis y = bin_along(job->plan, bounds + 1, from[2], to[2], bin / to[3]);
            const bin_axis x = bin_along(job->plan, bounds, from[3], to[3], bin % to[3]);
            pool_bin(job->plan->is_max, image, to[1], &y, &x, out + bin * to[1]);
        }
    }
}

static bevel_status run_roi_align(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    roi_job job = {plan, &operands[0], &operands[1], &operands[2], &operands[3]};
    for (int64_t roi = 0; roi < job.images->count; roi++) {
        const int64_t n = image_of(job.images, roi);
        if (n < 0 || n >= job.x->shape[0])
            return bv_refuse_index(context, job.images, n, job.x->shape[0]);
    }
    bv_parallel_ranges(context, job.images->count, 1, pool_rois, &job);
    return BEVEL_OK;
}

static bevel_status plan_roi_align(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    static const char *const modes[] = {"avg", "max", NULL};
    static const char *const transforms[] = {"half_pixel", "output_half_pixel", NULL};
    static const int channels_last[] = {0, 2, 3, 1};
    bevel_context *context = bv_context_of(p);
    int mode, transform;
    BV_TRY(bv_choice_attribute(context, node, "mode", modes, &mode));
    BV_TRY(bv_choice_attribute(context, node, "coordinate_transformation_mode", transforms,
                               &transform));
    const roi_plan plan = {mode == 1, transform == 0, bv_int_attribute(node, "sampling_ratio", 0),
                           bv_float_attribute(node, "spatial_scale", 1)};
    if (plan.ratio > MOST_SAMPLING_RATIO)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "sampling_ratio is %" PRId64 ", expected at most %d", plan.ratio,
                       MOST_SAMPLING_RATIO);
    for (int i = 0; i < 3; i++)
        BV_TRY(bv_expect_type(p, &in[i], i < 2 ? BV_F32 : BV_INDICES));
    BV_TRY(bv_expect_ndim(context, &in[0].view, 4, "[N, C, H, W]"));
    BV_TRY(bv_expect_ndim(context, &in[2].view, 1, "[boxes]"));
    const int64_t shape[] = {in[2].view.count, in->view.shape[1],
                             bv_int_attribute(node, "output_height", 1),
                             bv_int_attribute(node, "output_width", 1)};
    BV_TRY(bv_expect_shape(context, &in[1].view, 2, (int64_t[]){shape[0], 4}, "[boxes, 4]"));
    BV_TRY(bv_new_value(p, BV_F32, 4, shape, channels_last, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    if (in->view.count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%.100s' has no pixels", in->view.name);
    bv_value x, rois;
    BV_TRY(bv_in_order(p, &in[0], channels_last, &x));
    BV_TRY(bv_in_order(p, &in[1], NULL, &rois));
    return bv_emit(
        p, &(bv_step_spec){run_roi_align, BV_PLAN(plan), BV_OPERANDS(&x, &rois, &in[2], out)});
}

const bv_node_kind bv_roi_align_nodes[] = {
    {"RoiAlign", plan_roi_align, 3, 3, 1,
     "coordinate_transformation_mode:text mode:text output_height:int output_width:int "
     "sampling_ratio:int spatial_scale:float"},
    {0},
};
