#include "dense/interaction.h"

#include "dispatch/interaction_kernels.h"

enum {
    CROSS_GRAIN = 16 << 10, /* values */
    DOT_GRAIN = 128 << 10,  /* multiply-adds */
};

void bv_plan_dot_interaction(const bevel_context *context, int64_t samples, int64_t rows,
                             int64_t dim, bv_dot_interaction_plan *plan) {
    const int64_t work =
        bv_product(bv_product(samples, dim * rows), bv_max(rows / 2, BV_DOT_PANEL));
    const int workers = bv_workers(context, bv_min(work, BV_MAX_BYTES), DOT_GRAIN);
    *plan =
        (bv_dot_interaction_plan){.kernels = bv_interaction_kernels_for(context->tiers),
                                  .samples = samples,
                                  .rows = rows,
                                  .dim = dim,
                                  .out_width = dim + bv_pairs_before(rows, rows),
                                  .workers = workers,
                                  .scratch = workers * dim * BV_DOT_PANEL * (int64_t)sizeof(float)};
}

typedef struct dot_job {
    const bv_dot_interaction_plan *plan;
    const float *first, *others;
    float *out, *panels;
} dot_job;

static void dot_sample(void *argument, int64_t sample, int worker) {
    const dot_job *job = argument;
    const int64_t rows = job->plan->rows, dim = job->plan->dim;
    const float *first = job->first + sample * dim;
    float *out = job->out + sample * job->plan->out_width;
    memcpy(out, first, dim * sizeof *first);
    job->plan->kernels->dot_pairs(first, job->others + sample * (rows - 1) * dim, rows, dim,
                                  job->panels + worker * dim * BV_DOT_PANEL, out + dim);
}

// NOLINTBEGIN(readability-non-const-parameter): results are written through the jobs
void bv_run_dot_interaction(bevel_context *context, const bv_dot_interaction_plan *plan,
                            const float *first, const float *others, float *out, void *scratch) {
    bv_parallel(context, plan->workers, plan->samples, dot_sample,
                &(dot_job){plan, first, others, out, scratch});
}

typedef struct cross_job {
    const bv_interaction_kernels *kernels;
    const float *x, *gate, *y;
    float *out;
} cross_job;

static void cross_range(int64_t begin, int64_t end, void *argument) {
    const cross_job *job = argument;
    job->kernels->cross(job->x + begin, job->gate + begin, job->y + begin, end - begin,
                        job->out + begin);
}

void bv_cross_interaction(bevel_context *context, const float *x, const float *gate, const float *y,
                          int64_t count, float *out) {
    bv_parallel_ranges(context, count, CROSS_GRAIN, cross_range,
                       &(cross_job){bv_interaction_kernels_for(context->tiers), x, gate, y, out});
}
// NOLINTEND(readability-non-const-parameter)
