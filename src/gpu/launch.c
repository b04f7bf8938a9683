#include "gpu/planner.h"
#include "gpu/programs.h"
#include "gpu/queue.h"

bevel_status bv_gpu_launch(bevel_context *context, const bv_launch *launch) {
    if (launch->items == 0 && launch->groups == 0)
        return BEVEL_OK;
    const bv_queue *queue = bv_queue_of(context);
    bv_gpu *gpu = queue->gpu;
    const bv_program *program;
    BV_TRY(bv_program_for(context, gpu, launch, &program));
    const int64_t groups = bv_plan_groups(gpu, launch, program->threads);
    return bv_checked(context, gpu,
                      gpu->driver->launch(gpu, queue->stream, &program->function, groups,
                                          program->threads, launch->arguments,
                                          bv_argument_count(launch)));
}
