#include "dense/ungroup.h"

#include "core/parallel.h"

enum {
    MOST_OUTPUTS = 4, /* of a group */
    MOST_INPUTS = 16,
    FEWEST_CHANNELS = 8,
    MOST_TAPS = 256,
    FLOATS_PER_TASK = 8 << 10,
};

static int axis_of(const bv_float_conv *conv) { return bv_is_narrow(conv) ? 0 : 1; }

/* Each copy of an input must be used more than once. A depthwise layer has no other way. */
bool bv_suits_ungrouping(const bv_float_conv *conv) {
    const int64_t inputs = conv->in_channels / conv->groups;
    const int64_t outputs = conv->out_channels / conv->groups;
    if (bv_is_depthwise(conv))
        return outputs > 1;
    return conv->groups > 1 && inputs > 0 && inputs <= MOST_INPUTS && outputs <= MOST_OUTPUTS &&
           conv->out_channels >= FEWEST_CHANNELS && conv->dilation[axis_of(conv)] == 1 &&
           bv_conv_taps(conv) <= MOST_TAPS &&
           bv_conv_taps(conv) >= 2 * conv->stride[0] * conv->stride[1] && !bv_shares_vectors(conv);
}

void bv_plan_ungrouping(const bv_float_conv *conv, bv_ungrouping *plan) {
    *plan = (bv_ungrouping){
        *conv,         conv->in_channels / conv->groups, conv->out_channels / conv->groups,
        axis_of(conv), {conv->in[0], conv->in[1]},       conv->x_pixel};
    bv_float_conv *c = &plan->depthwise;
    c->groups = c->in_channels = c->out_channels;
    c->in[plan->axis] *= plan->inputs;
    c->kernel[plan->axis] *= plan->inputs;
    c->stride[plan->axis] *= plan->inputs;
    c->padding[plan->axis] *= plan->inputs;
}

typedef struct ungroup_job {
    const bv_ungrouping *plan;
    const float *x;
    float *spread;
} ungroup_job;

/* With `outputs` constant, the copies of an input are one store. */
BV_INLINE void spread_pixel(int64_t outputs, const float *x, int64_t inputs, int64_t channels,
                            float *restrict to) {
    for (const float *end = to + channels; to < end; to += outputs, x += inputs)
        for (int64_t i = 0; i < outputs; i++)
            to[i] = *x;
}

static void spread_pixels(int64_t begin, int64_t end, void *argument) {
    const ungroup_job *job = argument;
    const bv_ungrouping *plan = job->plan;
    const int64_t inputs = plan->inputs, channels = plan->depthwise.out_channels;
    const int64_t width = plan->axis == 0 ? plan->in[1] : 1; /* between the inputs of a group */
    for (int64_t pixel = begin, column = begin % width; pixel < end; pixel++) {
        for (int64_t k = 0; k < inputs; k++) {
            const float *x = job->x + pixel * plan->x_pixel + k;
            float *to = job->spread + ((pixel - column) * inputs + k * width + column) * channels;
            if (plan->outputs == 1)
                spread_pixel(1, x, inputs, channels, to);
            else if (plan->outputs == 2)
                spread_pixel(2, x, inputs, channels, to);
            else if (plan->outputs == 4)
                spread_pixel(4, x, inputs, channels, to);
            else
                spread_pixel(plan->outputs, x, inputs, channels, to);
        }
        column = column + 1 < width ? column + 1 : 0;
    }
}

void bv_run_ungrouping(bevel_context *context, const bv_ungrouping *plan, const float *x,
                       float *spread) {
    const bv_float_conv *c = &plan->depthwise;
    bv_parallel_ranges(context, c->images * plan->in[0] * plan->in[1],
                       bv_ceil_div(FLOATS_PER_TASK, plan->inputs * c->out_channels), spread_pixels,
                       &(ungroup_job){plan, x, spread});
}
