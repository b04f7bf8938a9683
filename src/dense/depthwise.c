#include "dense/depthwise.h"

#include "core/context.h"
#include "dense/panels.h"
#include "dispatch/float_depthwise_kernel.h"

enum {
    PRODUCTS_PER_WORKER = 32 << 10,
    TASKS_PER_WORKER = 8,
    /* With fewer pixels, the matrix product before it has shared out the channels. */
    PIXELS_PER_WORKER = 48,
};

void bv_plan_float_depthwise(const bevel_context *context, const bv_float_conv *conv,
                             bv_float_depthwise_plan *plan) {
    BV_ASSERT((bv_is_narrow(conv) || conv->groups == conv->out_channels) &&
              bv_conv_pixels(conv) > 0);
    const int64_t channels = conv->out_channels, rows = conv->images * conv->out[0];
    const int workers =
        bv_workers(context,
                   bv_product(bv_conv_pixels(conv) * channels,
                              conv->in_channels / conv->groups * bv_conv_taps(conv)),
                   PRODUCTS_PER_WORKER);
    const bool splits_channels = bv_conv_pixels(conv) < (int64_t)workers * PIXELS_PER_WORKER;
    const int64_t wanted = workers > 1 ? bv_ceil_div((int64_t)workers * TASKS_PER_WORKER, rows) : 1;
    const int64_t parts = splits_channels ? bv_round_up(wanted, workers) : wanted;
    const bool has_own_panels = bv_is_narrow(conv) && !bv_shares_vectors(conv);
    const int64_t unit = has_own_panels && conv->groups > 1 ? channels / conv->groups : BV_PANEL;
    const int64_t each = bv_round_up(bv_ceil_div(channels, parts), unit);
    *plan = (bv_float_depthwise_plan){*conv,
                                      bv_float_depthwise_kernel_for(context->tiers),
                                      workers,
                                      each,
                                      bv_ceil_div(channels, each),
                                      splits_channels};
}

typedef struct depthwise_job {
    const bv_float_depthwise_plan *plan;
    bv_float_conv_operands operands;
} depthwise_job;

static void run_task(void *argument, int64_t task, int worker) {
    const depthwise_job *job = argument;
    const bv_float_depthwise_plan *plan = job->plan;
    const int64_t rows = plan->conv.images * plan->conv.out[0];
    const int64_t row = plan->splits_channels ? task % rows : task / plan->parts;
    const int64_t first =
        (plan->splits_channels ? task / rows : task % plan->parts) * plan->part_channels;
    plan->kernel->convolve_row(&plan->conv, &job->operands, row, first,
                               bv_min(first + plan->part_channels, plan->conv.out_channels));
}

void bv_run_float_depthwise(bevel_context *context, const bv_float_depthwise_plan *plan,
                            bv_float_conv_operands operands) {
    bv_parallel(context, plan->workers, plan->conv.images * plan->conv.out[0] * plan->parts,
                run_task, &(depthwise_job){plan, operands});
}
