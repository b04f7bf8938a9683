/* The optimizers, which update each distinct row as soon as its gradient is summed. */
#include <math.h>
#include <stdlib.h>

#include "dispatch/copy_kernels.h"
#include "embedding/backward.h"
#include "embedding/gpu/step.h"
#include "embedding/noise.h"
#include "embedding/rounding.h"
#include "gpu/gpu.h"

enum { PREFETCH_ROWS = 6 };

typedef struct step_job {
    const bevel_context *context;
    const bv_embedding_collection *collection;
    const bv_optimizer_kernels *steps;
    bevel_optimizer optimizer;
    float rate;     /* with Adam's bias correction */
    float **states; /* for each table */
    /* For each worker, a row of floats and then a group's noise. */
    char *buffers;
    int64_t row_bytes, buffer_bytes;
} step_job;

static int64_t state_width(const step_job *job, const bv_embedding_table *table) {
    return bv_state_width(job->optimizer.kind, table->format.dim);
}

static float corrected_rate(const bevel_optimizer *o) {
    if (o->kind != BEVEL_ADAM && o->kind != BEVEL_ROWWISE_ADAM)
        return o->learning_rate;
    const double t = (double)o->step + 1;
    return (float)(o->learning_rate * sqrt(1 - pow(o->beta2, t)) / (1 - pow(o->beta1, t)));
}

static void apply(const step_job *job, float *weights, float *gradient, float *state, int64_t dim) {
    const bv_optimizer_kernels *steps = job->steps;
    const bevel_optimizer *o = &job->optimizer;
    if (o->weight_decay != 0 && o->decoupled)
        steps->multiply(weights, dim, 1 - o->learning_rate * o->weight_decay);
    else if (o->weight_decay != 0)
        steps->descend(gradient, weights, dim, -o->weight_decay);
    if (!state) {
        steps->descend(weights, gradient, dim, job->rate);
    } else if (o->kind == BEVEL_ADAGRAD) {
        steps->adagrad(weights, gradient, state, dim, job->rate, o->epsilon);
    } else if (o->kind == BEVEL_ROWWISE_ADAGRAD) {
        *state += steps->dot(gradient, gradient, dim) / (float)dim;
        steps->descend(weights, gradient, dim, job->rate / (sqrtf(*state) + o->epsilon));
    } else {
        const float share = (float)(1 - o->beta2);
        float *squares = state + dim;
        steps->follow(state, gradient, dim, (float)(1 - o->beta1));
        if (o->kind == BEVEL_ADAM) {
            steps->adam(weights, gradient, state, squares, dim, share, job->rate, o->epsilon);
        } else {
            steps->follow(squares, &(float){steps->dot(gradient, gradient, dim) / (float)dim}, 1,
                          share);
            steps->descend(weights, state, dim, job->rate / (sqrtf(*squares) + o->epsilon));
        }
    }
}

/* Between a row of a table and float32. */
static void convert_row(const step_job *job, const bv_embedding_table *table, int64_t row,
                        float *values, bool stores) {
    const bv_row_format *f = &table->format;
    const bv_copy_kernels *copies = bv_copy_kernels_for(job->context->tiers);
    const bv_matrix stored = bv_row_matrix(table, row), floats = bv_row_major(values, BV_F32, 0);
    if (!(f->type & BV_HALVES) || f->step != sizeof(uint16_t))
        bv_copy_matrix(job->context, 1, f->dim, stores ? floats : stored, stores ? stored : floats);
    else if (stores)
        copies->narrow(f->type, values, f->dim, stored.data);
    else
        copies->widen(f->type, stored.data, f->dim, values);
}

static void update_group(void *argument, const bv_row_group *group) {
    const step_job *job = argument;
    const bv_embedding_table *table = &job->collection->tables[group->table];
    const bv_row_format *f = &table->format;
    const int64_t width = state_width(job, table), blocks = bv_ceil_div(f->dim, BV_NOISE_PER_BLOCK);

    float *states = job->states[group->table];
    char *buffer = job->buffers + group->worker * job->buffer_bytes;
    uint16_t *noise = (uint16_t *)(buffer + job->row_bytes);
    const bool dithers = f->type & BV_HALVES && job->optimizer.stochastic_rounding;
    if (dithers) {
        const bv_row_noise words = {.seed = job->optimizer.seed,
                                    .step = (uint32_t)job->optimizer.step + 1};
        bv_draw_noise(job->context, &words, table, group->rows, group->count, blocks, noise);
    }
    for (int64_t i = 0; i < group->count; i++) {
        if (i + PREFETCH_ROWS < group->count + group->following) {
            bv_prefetch_row(bv_table_row(table, group->rows[i + PREFETCH_ROWS]), f->bytes);
            if (width > 0)
                bv_prefetch_row(states + group->rows[i + PREFETCH_ROWS] * width,
                                width * (int64_t)sizeof(float));
        }
        const int64_t row = group->rows[i];
        const bool in_place = f->type == BV_F32 && f->step == sizeof(float) &&
                              (uintptr_t)bv_table_row(table, row) % sizeof(float) == 0;
        float *weights = (float *)(in_place ? bv_table_row(table, row) : buffer);
        if (!in_place)
            convert_row(job, table, row, weights, false);
        apply(job, weights, group->sums + i * f->dim, width > 0 ? states + row * width : NULL,
              f->dim);
        if (dithers)
            job->steps->dither(f->type, weights, noise + i * blocks * BV_NOISE_PER_BLOCK, f->dim);
        else if (f->type & BV_HALVES)
            job->steps->saturate(f->type, weights, f->dim);
        if (!in_place)
            convert_row(job, table, row, weights, true);
    }
}

static bevel_status read_optimizer(bevel_context *context, const bevel_optimizer *given,
                                   bevel_optimizer *o) {
    *o = bevel_optimizer_of(BEVEL_SGD, 0);
    BV_TRY(bv_require(context, given, "optimizer"));
    BV_TRY(bv_read_options(context, given, "optimizer", o));
    if ((unsigned)o->kind > BEVEL_ROWWISE_ADAM)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the optimizer's kind is %d, expected a bevel_optimizer_kind", o->kind);
    if (!(o->learning_rate >= 0 && isfinite(o->learning_rate)))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the learning rate is %g, expected a finite number from 0",
                       o->learning_rate);
    if (o->kind != BEVEL_SGD && !(o->epsilon > 0))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "epsilon is %g, expected more than 0",
                       o->epsilon);
    if (!(o->beta1 >= 0 && o->beta1 < 1 && o->beta2 >= 0 && o->beta2 < 1))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the betas are %g and %g, expected at least 0 and less than 1", o->beta1,
                       o->beta2);
    if (!(o->weight_decay >= 0 && isfinite(o->weight_decay)))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the weight decay is %g, expected a finite number from 0", o->weight_decay);
    if (o->step < 0 || o->step >= UINT32_MAX)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "step is %" PRId64 ", expected 0 to 2^32 - 2",
                       o->step);
    return BEVEL_OK;
}

static bevel_status check_trainable(bevel_context *context, step_job *job, int64_t index) {
    const bv_embedding_table *table = &job->collection->tables[index];
    if (!(table->format.type & (BV_F32 | BV_HALVES)))
        return BV_FAIL(context, BEVEL_ERROR_TYPE,
                       "only float32, float16 and bfloat16 tables can be trained: freeze this one");
    BV_TRY(bv_check_writable(context, &table->view));
    if (job->optimizer.kind == BEVEL_SGD)
        return BEVEL_OK;
    bv_view state;
    static const char *const shapes[] = {[BEVEL_ADAGRAD] = "[rows, width]",
                                         [BEVEL_ROWWISE_ADAGRAD] = "[rows]",
                                         [BEVEL_ADAM] = "[rows, 2 * width]",
                                         [BEVEL_ROWWISE_ADAM] = "[rows, width + 1]"};
    const int kind = job->optimizer.kind;
    BV_TRY(bv_require(context, job->optimizer.states, "optimizer.states"));
    BV_TRY(bv_view_of(context, &job->optimizer.states[index], "the optimizer's state", BV_F32,
                      &state));
    BV_TRY(bv_expect_shape(context, &state, kind == BEVEL_ROWWISE_ADAGRAD ? 1 : 2,
                           (int64_t[]){table->count, state_width(job, table)}, shapes[kind]));
    if (!bv_is_dense(&state))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the optimizer's state must be dense and aligned");
    job->states[index] = (float *)state.data;
    return BEVEL_OK;
}

static int compare_ranges(const void *a, const void *b) {
    const struct bv_address_range *first = a, *second = b;
    return (first->begin > second->begin) - (first->begin < second->begin);
}

/* Two workers would otherwise update one value at once. */
static bevel_status check_apart(bevel_context *context, const step_job *job) {
    const bv_embedding_collection *c = job->collection;
    struct bv_address_range *ranges;
    BV_TRY(bv_scratch_take(context, 2 * c->table_count, sizeof *ranges, &ranges));
    int64_t count = 0;
    for (int64_t i = 0; i < c->table_count; i++) {
        const bv_embedding_table *table = &c->tables[i];
        if (table->count == 0 || (job->optimizer.frozen && job->optimizer.frozen[i]))
            continue;
        ranges[count++] = bv_range_of(&table->view);
        const uintptr_t state = (uintptr_t)job->states[i];
        if (state)
            ranges[count++] = (struct bv_address_range){
                state, state + table->count * state_width(job, table) * sizeof(float)};
    }
    if (count > 1)
        qsort(ranges, count, sizeof *ranges, compare_ranges);
    for (int64_t i = 1; i < count; i++)
        if (ranges[i].begin < ranges[i - 1].end)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "tables or optimizer states that are trained overlap in memory: let "
                           "features share one table instead");
    return BEVEL_OK;
}

static bevel_status step_on_gpu(bevel_context *context, const bv_embedding_operands *operands,
                                const step_job *job, const bevel_tensor *grad_out,
                                const bevel_tensor *grad_weights) {
    bv_embedding_plan plan;
    bv_gpu_step step = {&plan, &job->optimizer, job->rate, job->states};
    BV_TRY(bv_plan_embedding(context, &operands->collection, &operands->batch, &plan));
    BV_TRY(bv_stage_gradient_operands(context, &plan, grad_out, grad_weights, &step.grad_out,
                                      &step.grad_weights));
    BV_TRY(bv_gpu_embedding_step(context, &step));
    return bv_call_end(context);
}

bevel_status bevel_embedding_step(bevel_context *context, const bevel_collection *collection,
                                  const bevel_batch *batch, const bevel_tensor *grad_out,
                                  const bevel_optimizer *optimizer,
                                  const bevel_tensor *grad_weights) {
    bv_embedding_operands operands;
    const bv_embedding_collection *c = &operands.collection;
    step_job job = {.context = context, .collection = c};
    BV_CALL(context);
    BV_TRY(bv_read_embedding_operands(context, collection, batch, true, &operands));
    BV_TRY(read_optimizer(context, optimizer, &job.optimizer));
    job.rate = corrected_rate(&job.optimizer);
    const bool *frozen = job.optimizer.frozen;
    BV_TRY(bv_scratch_take_zeroed(context, c->table_count, sizeof *job.states, &job.states));
    for (int64_t i = 0; i < c->table_count; i++)
        if (!frozen || !frozen[i])
            BV_TRY(bv_blame(context, check_trainable(context, &job, i), "table",
                            c->tables[i].given.name));
    BV_TRY(check_apart(context, &job));
    if (bv_on_gpu(context))
        return step_on_gpu(context, &operands, &job, grad_out, grad_weights);

    bv_gradient_plan plan;
    BV_TRY(bv_plan_gradients(context, &operands, frozen, &plan));
    const int64_t noise =
        bv_max(plan.widest, BV_GROUP_VALUES) + BV_MOST_GROUP_ROWS * BV_NOISE_PER_BLOCK;
    job.steps = plan.lookup.steps;
    job.row_bytes = bv_round_up(plan.widest * (int64_t)sizeof(float), BV_CACHE_LINE);
    job.buffer_bytes =
        job.row_bytes + bv_round_up(noise * (int64_t)sizeof(uint16_t), BV_CACHE_LINE);
    const bv_slot buffers = bv_reserve(&plan.scratch, context->threads, job.buffer_bytes);

    bv_gradient_job gradients = {.plan = &plan, .consume = update_group, .argument = &job};
    BV_TRY(bv_stage_gradients(context, grad_out, grad_weights, &gradients));
    job.buffers = bv_slot_at(gradients.scratch, buffers);
    BV_TRY(bv_find_distinct_rows(context, &gradients));
    bv_sum_gradients(context, &gradients);
    return bv_call_end(context);
}
