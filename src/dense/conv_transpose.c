#include "dense/conv_transpose.h"

#include "core/context.h"
#include "dense/kernels/col2im.h"
#include "dispatch/col2im_kernel.h"

enum { FLOATS_PER_TASK = 16 << 10 };

typedef struct sum_job {
    const bv_col2im_kernel *kernel;
    const bv_float_conv *conv;
    bv_float_conv_operands operands;
} sum_job;

static void sum_rows(int64_t begin, int64_t end, void *argument) {
    const sum_job *job = argument;
    for (int64_t row = begin; row < end; row++)
        job->kernel->sum_row(job->conv, &job->operands, row);
}

void bv_sum_transposed_taps(bevel_context *context, const bv_float_conv *conv,
                            bv_float_conv_operands operands) {
    BV_ASSERT(bv_conv_pixels(conv) > 0 && conv->out_channels > 0);
    bv_parallel_ranges(context, conv->images * conv->out[0],
                       bv_ceil_div(FLOATS_PER_TASK, conv->out[1] * conv->out_channels), sum_rows,
                       &(sum_job){bv_col2im_kernel_for(context->tiers), conv, operands});
}
