#include "dense/resample.h"

#include "core/context.h"
#include "dispatch/pixel_kernels.h"

enum { FLOATS_PER_TASK = 16 << 10 };

typedef struct resample_job {
    const bv_resample_plan *plan;
    const float *x;
    float *out;
    char *workspaces;
} resample_job;

/* A workspace holds a pointer for each vertical tap, and then their blend. */
static int64_t pointer_bytes(const bv_resample_plan *plan) {
    return bv_round_up(plan->vertical.taps * (int64_t)sizeof(float *), BV_CACHE_LINE);
}

void bv_plan_resample(const bevel_context *context, bv_resample_plan *plan) {
    const bv_filter *across = &plan->horizontal;
    const int64_t row = across->taps > 0 ? across->size * plan->channels : 0;
    const int64_t work = bv_max(across->size, across->count) * plan->channels;
    plan->kernels = bv_pixel_kernels_for(context->tiers);
    plan->schedule = bv_grain_schedule(context, plan->images * plan->vertical.count,
                                       bv_ceil_div(FLOATS_PER_TASK, work));
    plan->workspace_bytes =
        pointer_bytes(plan) + bv_round_up(row * (int64_t)sizeof(float), BV_CACHE_LINE);
    plan->scratch = bv_product(plan->schedule.workers, plan->workspace_bytes);
}

static void resample_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const resample_job *job = argument;
    const bv_resample_plan *plan = job->plan;
    const bv_filter *down = &plan->vertical, *across = &plan->horizontal;
    const int64_t row_floats = across->size * plan->channels;
    char *workspace = job->workspaces + worker * plan->workspace_bytes;
    const float **rows = (const float **)workspace;
    for (int64_t row = begin; row < end; row++) {
        const float *image = job->x + row / down->count * down->size * row_floats;
        const int64_t y = row % down->count;
        float *out = job->out + row * across->count * plan->channels;
        for (int64_t t = 0; t < down->taps; t++)
            rows[t] = image + down->indices[y * down->taps + t] * row_floats;
        const float *source = down->taps > 0 ? rows[0] : image + y * row_floats;
        if (down->taps > 1 || across->taps == 0 || (down->taps == 1 && down->weights[y] != 1)) {
            float *blended = across->taps > 0 ? (float *)(workspace + pointer_bytes(plan)) : out;
            plan->kernels->blend(rows, down->weights + y * down->taps, down->taps, row_floats,
                                 blended);
            source = blended;
        }
        if (across->taps > 0)
            plan->kernels->filter_row(across, source, plan->channels, out);
    }
}

void bv_run_resample(bevel_context *context, const bv_resample_plan *plan, const float *x,
                     float *out, void *scratch) {
    bv_parallel_blocks(context, plan->schedule, resample_rows,
                       &(resample_job){plan, x, out, scratch});
}
