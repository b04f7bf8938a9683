/* Every random operator is a draw: Philox words, handed to elements as PyTorch's CUDA kernels hand
 * them out, and then transformed. So they share one plan and one run.
 *
 * A draw is walked in tiles of up to BV_PHILOX_BATCH blocks: one step of neighbouring GPU threads.
 * One kernel makes a tile's words, and short loops turn each lane of them into a row of results. So
 * all distributions share one tuned Philox, and a part of a draw visits only its own tiles. */
#ifndef BEVEL_RANDOM_DRAW_H
#define BEVEL_RANDOM_DRAW_H

#include "bevel/random.h"
#include "core/context.h"
#include "core/copy.h"
#include "core/variates.h"
#include "random/gpu/draw_params.h"
#include "random/kernels/transform.h"

/* A thread's block serves `values` elements, 4 or 2, that lie a whole grid apart. With a `width`
 * above 1 a thread takes that many neighbours instead. */
typedef struct bv_draw_mapping {
    int values, width;
    bool one_step; /* the grid has as many threads as it takes */
    bool splits;   /* the GPU halves an output above 2 GiB */
} bv_draw_mapping;

/* Dense, and each holds the part. Those that the draw does not use are NULL. */
typedef struct bv_draw_arrays {
    char *out;
    const char *input;
    uint8_t *mask;
} bv_draw_arrays;

typedef struct bv_draw_job {
    const struct bv_draw_plan *plan;
    bv_draw_arrays arrays;
} bv_draw_job;

enum { BV_LONGEST_DRAW_ROW = 4 * BV_PHILOX_BATCH };

/* Makes the `count` elements from `at[0]` on, and may overwrite `words`. A normal draw also makes
 * those from `at[1]`, and either is -1 if it lies outside the part. */
typedef void bv_draw_transform(const bv_draw_job *job, uint32_t *words, int64_t count,
                               const int64_t *at);

typedef struct bv_draw_plan {
    bevel_draw given; /* checked, and with its total filled in */
    int64_t count;    /* of the part */
    uint64_t increment;
    bv_draw_mapping mapping;
    bv_draw_params params;
    bv_variate_map map;
    double p;
    bv_draw_transform *transform;
    bevel_range_function without_words; /* or NULL; takes a bv_draw_job in place of `transform` */
    bool drops_all;
    const bv_philox_kernels *philox;
    const bv_transform_kernels *transforms;
    const bv_copy_kernels *copies;
} bv_draw_plan;

/* The views give shapes and types. The rest is as in the public calls. */
bevel_status bv_plan_uniform(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                             double low, double high, bv_draw_plan *plan);
bevel_status bv_plan_normal(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                            double mean, double deviation, bv_draw_plan *plan);
bevel_status bv_plan_integers(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                              int64_t lowest, int64_t highest, bv_draw_plan *plan);
bevel_status bv_plan_bernoulli(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                               double p, bv_draw_plan *plan);
/* The run takes `p` as its input, in `params.input_type`. */
bevel_status bv_plan_bernoulli_each(bevel_context *context, const bevel_draw *draw,
                                    const bv_view *out, const bv_view *p, bv_draw_plan *plan);
bevel_status bv_plan_dropout(bevel_context *context, const bevel_draw *draw, const bv_view *x,
                             double p, bool stores_mask, bv_draw_plan *plan);
/* Without a `draw`, the run reads the mask. */
bevel_status bv_plan_dropout_backward(bevel_context *context, const bevel_draw *draw,
                                      const bv_view *grad_out, double p, bv_draw_plan *plan);

void bv_run_draw(bevel_context *context, const bv_draw_plan *plan, uint64_t seed, uint64_t offset,
                 bv_draw_arrays arrays);

/* ---- For the plans ---- */

/* A plan is begun, given its parameters and its transform, and mapped. */
bevel_status bv_begin_draw_plan(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                                int distribution, bv_draw_plan *plan);
void bv_map_draw(bv_draw_plan *plan, bv_draw_mapping mapping);

static inline bv_draw_mapping bv_usual_mapping(bool two_words) {
    return (bv_draw_mapping){.values = two_words ? 2 : 4, .width = 1, .splits = true};
}

bevel_status bv_check_probability(bevel_context *context, double p);

/* The number of words whose unit value is below `p`. */
uint32_t bv_words_below(double p);

/* Of `x` as the float in which elements of `type` are computed. */
static inline uint64_t bv_working_bits(bv_type type, double x) {
    return type == BV_F64 ? bv_double_bits(x) : bv_float_bits((float)x);
}

static inline uint16_t bv_half_bits(bv_type type, float x) {
    return type == BV_F16 ? bv_to_f16(x) : bv_to_bf16(x);
}

/* The 16-bit types round through float32, as torch's do. */
static inline double bv_round_to_float_type(bv_type type, double x) {
    if (!(type & BV_HALVES))
        return type == BV_F64 ? x : (float)x;
    const uint16_t half = bv_half_bits(type, (float)x);
    return type == BV_F16 ? bv_from_f16(half) : bv_from_bf16(half);
}

/* The arrays from element `at` on. */
static inline bv_draw_arrays bv_draw_arrays_from(const bv_draw_job *job, int64_t at) {
    const bv_draw_params *params = &job->plan->params;
    const bv_draw_arrays a = job->arrays;
    return (bv_draw_arrays){a.out + at * bv_type_size(params->type),
                            a.input ? a.input + at * bv_type_size(params->input_type) : NULL,
                            a.mask ? a.mask + at : NULL};
}

/* ---- For the public calls ---- */

bevel_status bv_view_draw_output(bevel_context *context, const bevel_tensor *out, unsigned types,
                                 bv_view *view);

/* Adds `out` to the arrays, and a `mask` to write if any. Then reserves the offsets, runs on the
 * call's device, and ends the call. If a GPU fails, the offsets are given back. */
bevel_status bv_finish_draw(bevel_context *context, const bv_draw_plan *plan, const bv_view *out,
                            const bv_view *mask, bv_draw_arrays arrays, bevel_drawn *drawn);

/* ---- For the runs ---- */

/* What the part needs of one launch of the imitated GPU. */
typedef struct bv_draw_launch {
    bv_draw_job job;
    uint64_t seed, offset; /* of the whole draw */
    uint64_t first_step;
    int64_t threads;
    int64_t begin, end; /* the wanted elements, counted from the launch's first */
    int64_t position;   /* of `begin` in the part */
} bv_draw_launch;

/* Given a job, a seed and an offset, goes to the first launch and then on. False after the last. */
bool bv_next_launch(bv_draw_launch *launch);

#endif
