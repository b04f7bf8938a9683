#include "image/window.h"

#include "core/context.h"

static const char *const sides[] = {"height", "width"};

static bevel_status check_range(bevel_context *context, const char *name, int axis, int64_t value,
                                int least) {
    if (value >= least && value <= BV_LONGEST_SIDE)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "%s is %" PRId64 " along the %s, expected %d to 2^24", name, value, sides[axis],
                   least);
}

static int64_t span(const bevel_window *window, const int64_t kernel[2], int axis) {
    return (kernel[axis] - 1) * window->dilation[axis] + 1;
}

bevel_status bv_read_window(bevel_context *context, const bevel_window *given,
                            const int64_t kernel[2], bevel_window *window) {
    *window = bevel_window_defaults();
    BV_TRY(bv_read_options(context, given, "window", window));
    for (int axis = 0; axis < 2; axis++) {
        BV_TRY(check_range(context, "the kernel", axis, kernel[axis], 1));
        BV_TRY(check_range(context, "stride", axis, window->stride[axis], 1));
        BV_TRY(check_range(context, "padding", axis, window->padding_before[axis], 0));
        BV_TRY(check_range(context, "padding", axis, window->padding_after[axis], 0));
        BV_TRY(check_range(context, "dilation", axis, window->dilation[axis], 1));
        BV_TRY(check_range(context, "the dilated kernel", axis, span(window, kernel, axis), 1));
    }
    return BEVEL_OK;
}

bevel_status bv_window_output(bevel_context *context, const bevel_window *window,
                              const int64_t kernel[2], const int64_t image[2], int64_t out[2]) {
    for (int axis = 0; axis < 2; axis++) {
        BV_TRY(check_range(context, "input", axis, image[axis], 0));
        const int64_t padded =
            image[axis] + window->padding_before[axis] + window->padding_after[axis];
        if (padded < span(window, kernel, axis))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "input has a %s of %" PRId64 " with its padding, less than the %" PRId64
                           " that the dilated kernel spans",
                           sides[axis], padded, span(window, kernel, axis));
        out[axis] = (padded - span(window, kernel, axis)) / window->stride[axis] + 1;
    }
    return BEVEL_OK;
}
