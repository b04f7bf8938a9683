/* Cuts the output into runs of pixels, so that borders are dealt with once and not in kernels. */
#include "image/window.h"
#include "quantized/layers/conv.h"

bv_pixel_run bv_pixel_run_at(const bv_qconv_plan *plan, int64_t row, int64_t end) {
    const bevel_window *window = &plan->conv->window;
    const int64_t line = row / plan->out[1], at[2] = {line % plan->out[0], row % plan->out[1]};
    bv_pixel_run run = {.image = line / plan->out[0],
                        .pixels = bv_min(end - row, plan->out[1] - at[1])};
    int64_t origin[2];
    for (int axis = 0; axis < 2; axis++) {
        const int64_t dilation = window->dilation[axis], taps = plan->conv->kernel[axis];
        origin[axis] = at[axis] * window->stride[axis] - window->padding_before[axis];
        run.first[axis] = bv_taps_before(0, origin[axis], dilation, taps);
        run.end[axis] = bv_taps_before(plan->image[axis], origin[axis], dilation, taps);
    }
    run.origin = (run.image * plan->image[0] + origin[0]) * plan->image[1] + origin[1];

    /* It lasts until the last tap before either edge crosses that edge. */
    const int64_t edges[2] = {0, plan->image[1]}, before[2] = {run.first[1], run.end[1]};
    for (int side = 0; side < 2; side++)
        if (before[side] > 0) {
            const int64_t last = origin[1] + (before[side] - 1) * window->dilation[1];
            run.pixels = bv_min(run.pixels, bv_ceil_div(edges[side] - last, window->stride[1]));
        }
    return run;
}
