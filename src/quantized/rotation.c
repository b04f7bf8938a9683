#include "quantized/rotation.h"

#include <math.h>
#include <stdlib.h>

#include "dispatch/rotate_kernels.h"

enum {
    WEIGHTS_PER_TASK = 64 << 10,
    FEATURES_PER_TASK = 256,
    FEWEST_ROWS_TO_JUDGE = 64,
    MOST_SPIKES = 4
};

bool bv_can_rotate(const float *weights, int64_t count) {
    int fits = 1;
    for (int64_t i = 0; i < count; i++)
        fits &= fabsf(weights[i]) < 0x1p60F;
    return fits;
}

bool bv_are_codes_precise(const bv_view *codes, int axis) {
    const int64_t step = codes->strides[axis];
    for (int64_t n = 0; n < codes->shape[1 - axis]; n++) {
        const int8_t *row = (const int8_t *)codes->data + n * codes->strides[1 - axis];
        for (int64_t k = 0; k + 1 < codes->shape[axis]; k += 2)
            if (abs(row[k * step] + row[(k + 1) * step]) > BV_MOST_PAIR_SUM)
                return true;
    }
    return false;
}

/* ---- The terms ---- */

typedef struct column_job {
    const float *weights;
    int64_t rows, features;
    double *means, *spreads, *peaks;
} column_job;

/* Leaves the variances in `spreads`. All start as zeros. */
static void measure_columns(int64_t begin, int64_t end, void *argument) {
    const column_job job = *(const column_job *)argument;
    for (int64_t n = 0; n < job.rows; n++)
        for (int64_t k = begin; k < end; k++) {
            const double weight = job.weights[n * job.features + k];
            job.means[k] += weight;
            job.spreads[k] += weight * weight;
            job.peaks[k] = weight * weight > job.peaks[k] ? weight * weight : job.peaks[k];
        }
    for (int64_t k = begin; k < end; k++) {
        job.means[k] /= (double)job.rows;
        job.peaks[k] = sqrt(job.peaks[k]) - fabs(job.means[k]);
        job.spreads[k] = fmax(job.spreads[k] / (double)job.rows - job.means[k] * job.means[k], 0);
    }
}

/* Centring costs each row of x a dot product, so it needs a column that is mostly its mean. Then
 * `spreads` are the root mean squares of what is left. */
static void centre_columns(const column_job *job, float *means) {
    bool pays = false;
    for (int64_t k = 0; k < job->features && job->rows >= FEWEST_ROWS_TO_JUDGE; k++)
        pays |= job->means[k] * job->means[k] > job->spreads[k];
    for (int64_t k = 0; k < job->features; k++) {
        means[k] = pays ? (float)job->means[k] : 0;
        const double left = job->means[k] - means[k];
        job->spreads[k] = sqrt(job->spreads[k] + left * left + 0x1p-40 * means[k] * means[k]);
    }
}

/* A lone huge weight turns a feature into a transformer's massive activation, which later layers
 * cancel, leaving its noise. So the few largest spikes get weights that are finer, at a cost to the
 * other columns of a few percent of their noise, as long as the spike does not swamp its row. */
static void favour_spikes(const column_job *job, double typical, float *factors) {
    for (int i = 0; i < MOST_SPIKES; i++) {
        int64_t spike = -1;
        for (int64_t k = 0; k < job->features; k++)
            if (job->peaks[k] > 12 * job->spreads[k] &&
                job->peaks[k] > (spike < 0 ? 20 * typical : job->peaks[spike]))
                spike = k;
        if (spike < 0)
            return;
        const double row_norm = typical * sqrt((double)job->features);
        const double gain = fmin(row_norm / (8 * typical), 3 * row_norm / job->peaks[spike]);
        factors[spike] /= (float)fmax(gain, 1);
        job->peaks[spike] = 0;
    }
}

/* Training gives small weights to features that are large, and so does folding a scaler. With
 * columns of one size, each feature is rounded in proportion to what it adds to the result. In
 * trained transformers, features whose columns are of unusual size add more than the others, so
 * their columns end up larger, by a bounded factor. */
static void equalise_by_weights(const column_job *job, float *factors) {
    double typical = 0;
    for (int64_t k = 0; k < job->features; k++)
        typical += job->spreads[k] / (double)job->features;
    const bool judges = job->rows >= FEWEST_ROWS_TO_JUDGE && typical > 0;
    for (int64_t k = 0; k < job->features; k++) {
        const double size = judges ? job->spreads[k] / typical : 1;
        factors[k] = (float)(job->spreads[k] * fmax(size < 1 ? size : 1 / size, 1. / 3));
    }
    if (judges)
        favour_spikes(job, typical, factors);
}

/* The noise of a product is least where features and columns have the same sizes. A feature that
 * was quiet in the samples may not be in use, so none is taken to add far less than the others. */
static void equalise_by_moments(const column_job *job, const bv_feature_moments *moments,
                                float *factors) {
    double total = 0;
    for (int64_t k = 0; k < job->features; k++) {
        const double mean = moments->mean[k], square = moments->mean_square[k];
        job->means[k] = job->spreads[k] * sqrt(fmax(square - mean * mean, 0x1p-20 * square));
        total += job->means[k];
    }
    const double *shares = job->means, typical = total / (double)job->features;
    for (int64_t k = 0; k < job->features; k++)
        factors[k] =
            (float)(job->spreads[k] / (typical > 0 ? sqrt(fmax(shares[k] / typical, 0.25)) : 1));
}

static bool has_negative_sign(int64_t k) {
    uint64_t bits = ((uint64_t)k + 1) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 29) * UINT64_C(0xd6e8feb86659fd93);
    return (bits ^ bits >> 32) >> 31 & 1;
}

/* Also gives the terms that take a row of weights to the rotation. */
static bevel_status choose_terms(bevel_context *context, const float *weights,
                                 const bv_feature_moments *moments, const bv_rotated_matrix *m,
                                 float *inverse) {
    const int64_t features = m->features;
    float *factors = m->terms + BV_FACTORS * features, *means = m->terms + BV_MEANS * features;
    column_job job = {weights, m->rows, features};
    BV_TRY(bv_scratch_take_zeroed(context, features, sizeof(double), &job.means));
    BV_TRY(bv_scratch_take_zeroed(context, features, sizeof(double), &job.spreads));
    BV_TRY(bv_scratch_take_zeroed(context, features, sizeof(double), &job.peaks));
    if (m->rows > 0)
        bv_parallel_ranges(context, features, FEATURES_PER_TASK, measure_columns, &job);
    centre_columns(&job, means);
    if (moments)
        equalise_by_moments(&job, moments, factors);
    else
        equalise_by_weights(&job, factors);
    for (int64_t k = 0; k < features; k++) {
        factors[k] = factors[k] < 0x1p-100F ? 0 : has_negative_sign(k) ? -factors[k] : factors[k];
        m->terms[BV_SHIFTS * features + k] = moments ? -moments->mean[k] * factors[k] : 0;
        inverse[BV_FACTORS * features + k] = factors[k] != 0 ? 1 / factors[k] : 0;
        inverse[BV_SHIFTS * features + k] = -means[k] * inverse[BV_FACTORS * features + k];
    }
    return BEVEL_OK;
}

/* ---- The codes ---- */

typedef struct row_job {
    const bv_rotate_kernels *kernels;
    const bv_rotated_matrix *matrix;
    bv_rotation rotation;
    const float *weights, *centres;
    float *out; /* the bias, or the weights that are restored */
    char *scratch;
} row_job;

/* A row of floats, and one of codes. */
static int64_t workspace_bytes(int64_t features) { return 5 * bv_rotated_room(features); }

static bv_schedule schedule_rows(const bevel_context *context, int64_t rows, int64_t features) {
    return bv_grain_schedule(context, rows, bv_ceil_div(WEIGHTS_PER_TASK / 4, features));
}

/* Finds nearly the finest step that the form allows. */
static float round_weights(const row_job *job, const float *z, bv_rotated_extent extent,
                           uint8_t *codes) {
    const int64_t depth = bv_rotated_depth(job->matrix->features);
    if (job->matrix->is_precise) {
        const float step = fmaxf(extent.peak / 127, 0x1p-60F);
        job->kernels->round(z, depth, 1 / step, 0x80, codes);
        return step;
    }
    float pair = 0;
    for (int64_t k = 0; k < depth; k += 2)
        pair = fabsf(z[k] + z[k + 1]) > pair ? fabsf(z[k] + z[k + 1]) : pair;
    float step = fmaxf(fmaxf(extent.peak / 127, 0x1p-60F),
                       fmaxf(pair / BV_MOST_PAIR_SUM, extent.norm / (BV_MOST_WEIGHT_NORM - 0.5F)));
    for (;; step *= 1.004F) {
        job->kernels->round(z, depth, 1 / step, 0x80, codes);
        if (bv_are_weights_bounded((const int8_t *)codes, depth))
            return step;
    }
}

static void rotate_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const row_job *job = argument;
    const bv_rotated_matrix *m = job->matrix;
    const int64_t features = m->features, depth = bv_rotated_depth(features);
    const float *means = m->terms + BV_MEANS * features;
    float *z = (float *)(job->scratch + worker * workspace_bytes(features));
    uint8_t *codes = (uint8_t *)(z + bv_rotated_room(features));
    for (int64_t n = begin; n < end; n++) {
        const float *row = job->weights + n * features;
        const bv_rotated_extent extent = job->kernels->rotate(&job->rotation, row, z);
        const float step = round_weights(job, z, extent, codes);
        m->scales[n] = step / (float)(depth & -depth); /* R R is that many times the identity */
        memcpy(m->codes + n * depth, codes, depth);
        if (!job->centres)
            continue;
        double bias = job->out[n];
        for (int64_t k = 0; k < features; k++)
            bias += ((double)row[k] - means[k]) * job->centres[k];
        job->out[n] = (float)bias;
    }
}

bevel_status bv_rotate_weights(bevel_context *context, const float *weights,
                               const bv_feature_moments *moments, float *bias,
                               const bv_rotated_matrix *m) {
    BV_ASSERT(m->features > 0 && m->features <= BV_MOST_ROTATED_DEPTH);
    if (!bv_can_rotate(weights, m->rows * m->features))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the weights hold a NaN, or a magnitude of 2^60 or more");
    float *inverse;
    BV_TRY(bv_scratch_take(context, BV_ROTATION_TERMS * m->features, sizeof(float), &inverse));
    BV_TRY(choose_terms(context, weights, moments, m, inverse));
    row_job job = {bv_rotate_kernels_for(context->tiers), m,
                   bv_rotation_of(m->features, inverse),  weights,
                   moments ? moments->mean : NULL,        bias};
    job.rotation.means = NULL;
    job.rotation.is_precise = m->is_precise;
    const bv_schedule schedule = schedule_rows(context, m->rows, m->features);
    BV_TRY(bv_scratch_take(context, schedule.workers, workspace_bytes(m->features), &job.scratch));
    bv_parallel_blocks(context, schedule, rotate_rows, &job);
    return BEVEL_OK;
}

/* ---- Back ---- */

bv_unrotate_plan bv_plan_unrotate(const bevel_context *context, int64_t rows, int64_t features) {
    const bv_schedule schedule = schedule_rows(context, rows, features);
    return (bv_unrotate_plan){bv_rotate_kernels_for(context->tiers), schedule,
                              schedule.workers * workspace_bytes(features)};
}

static void unrotate_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const row_job *job = argument;
    const bv_rotated_matrix *m = job->matrix;
    float *z = (float *)(job->scratch + worker * workspace_bytes(m->features));
    for (int64_t n = begin; n < end; n++)
        job->kernels->unrotate(&job->rotation, m->codes + n * bv_rotated_depth(m->features),
                               m->scales[n], z, job->out + n * m->features);
}

void bv_run_unrotate(bevel_context *context, const bv_unrotate_plan *plan,
                     const bv_rotated_matrix *m, float *weights, void *scratch) {
    bv_parallel_blocks(context, plan->schedule, unrotate_rows,
                       &(row_job){plan->kernels, m, bv_rotation_of(m->features, m->terms),
                                  .out = weights, .scratch = scratch});
}

/* ---- Public calls ---- */

bevel_status bv_check_rotated(bevel_context *context, const bv_view *codes, const bv_view *scales,
                              const bv_view *terms, int64_t *features) {
    if (codes->type != BV_I8 || scales->type != BV_F32 || terms->type != BV_F32)
        return BV_FAIL(context, BEVEL_ERROR_TYPE,
                       "rotated weights are int8 codes, with float32 scales and terms");
    BV_TRY(bv_expect_ndim(context, codes, 2, "[N, D]"));
    BV_TRY(bv_expect_ndim(context, terms, 2, "[3, K]"));
    *features = terms->shape[1];
    if (*features < 1 || *features > BV_MOST_ROTATED_DEPTH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "rotated weights have %" PRId64 " features, expected 1 to %d", *features,
                       BV_MOST_ROTATED_DEPTH);
    BV_TRY(bv_expect_shape(context, terms, 2, (int64_t[]){BV_ROTATION_TERMS, *features}, "[3, K]"));
    BV_TRY(bv_expect_shape(context, scales, 1, codes->shape, "[N]"));
    return bv_expect_shape(context, codes, 2,
                           (int64_t[]){codes->shape[0], bv_rotated_depth(*features)},
                           "[N, K rounded up to a multiple of 32]");
}

bevel_status bv_view_rotated(bevel_context *context, const bevel_rotated *rotated,
                             bv_view views[3]) {
    int64_t features;
    BV_TRY(bv_require(context, rotated, "rotated"));
    BV_TRY(bv_view_of(context, rotated->codes, "codes", BV_I8, &views[0]));
    BV_TRY(bv_view_of(context, rotated->scales, "scales", BV_F32, &views[1]));
    BV_TRY(bv_view_of(context, rotated->terms, "terms", BV_F32, &views[2]));
    return bv_check_rotated(context, &views[0], &views[1], &views[2], &features);
}

static bevel_status view_both_forms(bevel_context *context, const bevel_tensor *weight,
                                    const bevel_rotated *rotated, bv_view *floats, bv_view views[3],
                                    bv_rotated_matrix *m) {
    BV_TRY(bv_view_rotated(context, rotated, views));
    *m = (bv_rotated_matrix){views[0].shape[0], views[2].shape[1]};
    BV_TRY(bv_view_of(context, weight, "weight", BV_FLOATS, floats));
    return bv_expect_shape(context, floats, 2, (int64_t[]){m->rows, m->features}, "[N, K]");
}

bevel_status bevel_rotate_weights(bevel_context *context, const bevel_tensor *weight, bool precise,
                                  const bevel_rotated *rotated) {
    bv_view floats, views[3];
    bv_rotated_matrix m;
    const float *weights;
    BV_CALL(context);
    BV_TRY(view_both_forms(context, weight, rotated, &floats, views, &m));
    m.is_precise = precise;
    BV_TRY(bv_read(context, &floats, BV_F32, &weights));
    BV_TRY(bv_write(context, &views[0], BV_I8, &m.codes));
    BV_TRY(bv_write(context, &views[1], BV_F32, &m.scales));
    BV_TRY(bv_write(context, &views[2], BV_F32, &m.terms));
    BV_TRY(bv_rotate_weights(context, weights, NULL, NULL, &m));
    return bv_call_end(context);
}

bevel_status bevel_unrotate_weights(bevel_context *context, const bevel_rotated *rotated,
                                    const bevel_tensor *weight) {
    bv_view floats, views[3];
    bv_rotated_matrix m;
    float *weights;
    void *scratch;
    BV_CALL(context);
    BV_TRY(view_both_forms(context, weight, rotated, &floats, views, &m));
    BV_TRY(bv_read(context, &views[0], BV_I8, &m.codes));
    BV_TRY(bv_read(context, &views[1], BV_F32, &m.scales));
    BV_TRY(bv_read(context, &views[2], BV_F32, &m.terms));
    BV_TRY(bv_write(context, &floats, BV_F32, &weights));
    const bv_unrotate_plan plan = bv_plan_unrotate(context, m.rows, m.features);
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    bv_run_unrotate(context, &plan, &m, weights, scratch);
    return bv_call_end(context);
}
