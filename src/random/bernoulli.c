#include "gpu/gpu.h"
#include "random/draw.h"

enum { CHECKED_PER_TASK = 1 << 16 };

static uint64_t bits_of_one(bv_type type) {
    return type & BV_HALVES   ? bv_half_bits(type, 1)
           : type & BV_FLOATS ? bv_working_bits(type, 1)
                              : 1;
}

/* A trial that is no comparison of the word itself first makes it 0 or 1, for a threshold of 1. */
static void make_trials(const bv_draw_job *job, uint32_t *words, int64_t count, const int64_t *at) {
    const bv_draw_plan *plan = job->plan;
    const bv_draw_params *params = &plan->params;
    const bv_draw_arrays row = bv_draw_arrays_from(job, *at);
    if (params->input_type)
        plan->transforms->try_each(words, count, params->input_type, row.input);
    else if (params->type == BV_F64)
        plan->transforms->try_double(words, count, plan->p);
    plan->transforms->mark_below(words, count, params->threshold, bv_type_size(params->type),
                                 params->one, row.out);
}

bevel_status bv_plan_bernoulli(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                               double p, bv_draw_plan *plan) {
    BV_TRY(bv_begin_draw_plan(context, draw, out, BV_DRAW_BERNOULLI, plan));
    BV_TRY(bv_check_probability(context, p));
    plan->p = p;
    plan->params.p = bv_working_bits(out->type, p);
    plan->params.threshold = out->type == BV_F64 ? 1 : bv_words_below((float)p);
    plan->params.one = bits_of_one(out->type);
    plan->transform = make_trials;
    bv_map_draw(plan, bv_usual_mapping(out->type == BV_F64));
    return BEVEL_OK;
}

bevel_status bevel_random_bernoulli(bevel_context *context, const bevel_draw *draw, double p,
                                    const bevel_tensor *out, bevel_drawn *drawn) {
    bv_view view;
    bv_draw_plan plan;
    BV_CALL(context);
    BV_TRY(bv_view_draw_output(context, out, BV_ANY, &view));
    BV_TRY(bv_plan_bernoulli(context, draw, &view, p, &plan));
    return bv_finish_draw(context, &plan, &view, NULL, (bv_draw_arrays){0}, drawn);
}

bevel_status bv_plan_bernoulli_each(bevel_context *context, const bevel_draw *draw,
                                    const bv_view *out, const bv_view *p, bv_draw_plan *plan) {
    BV_TRY(bv_begin_draw_plan(context, draw, out, BV_DRAW_BERNOULLI, plan));
    BV_TRY(bv_expect_shape(context, p, out->ndim, out->shape, "that of out"));
    plan->params.input_type = p->type == BV_F64 && out->type == BV_F64 ? BV_F64 : BV_F32;
    plan->params.threshold = 1;
    plan->params.one = bits_of_one(out->type);
    plan->transform = make_trials;
    bv_map_draw(plan, (bv_draw_mapping){.values = 4, .width = 4, .one_step = true});
    return BEVEL_OK;
}

typedef struct check_job {
    const bv_draw_plan *plan;
    const char *p;
    atomic_bool failed;
} check_job;

static void check_range(int64_t begin, int64_t end, void *argument) {
    check_job *job = argument;
    const bv_type type = job->plan->params.input_type;
    if (!job->plan->transforms->are_probabilities(type, job->p + begin * bv_type_size(type),
                                                  end - begin))
        job->failed = true;
}

static bevel_status check_probabilities(bevel_context *context, const bv_draw_plan *plan,
                                        const void *each) {
    check_job job = {plan, each, false};
    bv_parallel_ranges(context, plan->count, CHECKED_PER_TASK, check_range, &job);
    for (int64_t i = 0; job.failed && i < plan->count; i++) {
        const double p = plan->params.input_type == BV_F32 ? ((const float *)each)[i]
                                                           : ((const double *)each)[i];
        if (!(p >= 0 && p <= 1))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "element %" PRId64 " of p is %.9g, expected 0 to 1",
                           plan->given.start + i, p);
    }
    return BEVEL_OK;
}

bevel_status bevel_random_bernoulli_each(bevel_context *context, const bevel_draw *draw,
                                         const bevel_tensor *p, const bevel_tensor *out,
                                         bevel_drawn *drawn) {
    bv_view view, each;
    bv_draw_plan plan;
    bv_draw_arrays inputs = {0};
    BV_CALL(context);
    BV_TRY(bv_view_draw_output(context, out, BV_ANY, &view));
    BV_TRY(bv_view_of(context, p, "p", BV_FLOATS, &each));
    BV_TRY(bv_plan_bernoulli_each(context, draw, &view, &each, &plan));
    BV_TRY(bv_read(context, &each, plan.params.input_type, &inputs.input));
    if (!bv_on_gpu(context)) /* whose kernel checks them */
        BV_TRY(check_probabilities(context, &plan, inputs.input));
    return bv_finish_draw(context, &plan, &view, NULL, inputs, drawn);
}
