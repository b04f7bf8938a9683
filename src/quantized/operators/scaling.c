#include "quantized/operators/scaling.h"

#include "dispatch/arithmetic_kernels.h"
#include "quantized/operators/table.h"

enum { ELEMENTS_PER_WORKER = 20 << 10, WIDEST_VECTOR = 64, LONG_ROW = 256, SHORTEST_PLANE = 24 };

/* The codes are a series of matrices, whose last row may be short. */
typedef struct scaling_job {
    const bv_arithmetic_kernels *kernels;
    bv_scaled scaled;
    int64_t matrix_size, columns;
    int64_t step; /* of the terms, from one matrix to the next */
} scaling_job;

static bv_terms terms_from(bv_terms terms, int64_t index) {
    return (bv_terms){terms.gains ? terms.gains + index : NULL,
                      terms.offsets ? terms.offsets + index : NULL};
}

static void scale_range(int64_t begin, int64_t end, void *argument) {
    const scaling_job *job = argument;
    while (begin < end) {
        const int64_t first = begin / job->matrix_size * job->step, at = begin % job->matrix_size;
        const int64_t left = bv_min(end - begin, job->matrix_size - at), column = at % job->columns;
        const int64_t columns = bv_min(job->columns - column, left);
        const int64_t rows = columns < job->columns ? 1 : left / columns;
        bv_scaling scaling = job->scaled.scaling;
        scaling.of_rows = terms_from(scaling.of_rows, first + at / job->columns);
        scaling.of_columns = terms_from(scaling.of_columns, first + column);
        job->kernels->scale(&scaling, job->scaled.x + begin, rows, columns,
                            job->scaled.out + begin);
        begin += rows * columns;
    }
}

static void run_job(bevel_context *context, scaling_job *job) {
    const bv_channels shape = job->scaled.shape;
    job->kernels = bv_arithmetic_kernels_for(bv_tiers_for_runs(context->tiers, job->columns));
    /* A short row takes as long as a whole vector. */
    const int64_t share =
        ELEMENTS_PER_WORKER * bv_min(job->columns, SHORTEST_PLANE) / SHORTEST_PLANE;
    bv_share_out(context, shape.outer * shape.count * shape.inner, share, share,
                 job->columns < share ? job->columns : BV_CACHE_LINE, scale_range, job);
}

void bv_scale_matrix(bevel_context *context, const bv_scaled *scaled) {
    run_job(context, &(scaling_job){.scaled = *scaled,
                                    .matrix_size = scaled->shape.outer * scaled->shape.count,
                                    .columns = scaled->shape.count});
}

/* A row for each set of terms: `repeats` times over, `inner` copies of each channel's. Padded. */
static bevel_status write_rows(bevel_context *context, bv_channels shape, int64_t sets,
                               int64_t repeats, const float **terms) {
    const int64_t period = shape.count * shape.inner;
    const float *given = *terms;
    float *row;
    if (!given)
        return BEVEL_OK;
    BV_TRY(bv_scratch_take(context, sets * repeats * period + BV_PADDING, sizeof(float), &row));
    *terms = row;
    for (int64_t set = 0; set < sets; set++, given += shape.count, row += repeats * period) {
        if (shape.inner == 1)
            memcpy(row, given, period * sizeof(float));
        for (int64_t c = 0; c < shape.count && shape.inner > 1; c++)
            for (int64_t i = 0; i < shape.inner; i++)
                row[c * shape.inner + i] = given[c];
        for (int64_t i = 1; i < repeats; i++)
            memcpy(row + i * period, row, period * sizeof(float));
    }
    memset(row, 0, BV_PADDING * sizeof(float));
    return BEVEL_OK;
}

bevel_status bv_scale_channels(bevel_context *context, const bv_scaled *scaled, bv_terms terms,
                               int64_t sets) {
    const bv_channels shape = scaled->shape;
    const int64_t period = shape.count * shape.inner, periods = shape.outer / sets;
    scaling_job job = {.scaled = *scaled};
    if (shape.inner > 1 && (shape.inner >= SHORTEST_PLANE || periods < 4)) {
        job.scaled.scaling.of_rows = terms;
        job.columns = shape.inner;
        job.matrix_size = sets * period;
    } else {
        /* A row is as many periods as make whole vectors. */
        int64_t repeats = 1;
        while (period < LONG_ROW && period * repeats % WIDEST_VECTOR && repeats * 8 <= periods)
            repeats *= 2;
        BV_TRY(write_rows(context, shape, sets, repeats, &terms.gains));
        BV_TRY(write_rows(context, shape, sets, repeats, &terms.offsets));
        job.scaled.scaling.of_columns = terms;
        job.step = job.columns = period * repeats;
        job.matrix_size = periods * period;
    }
    run_job(context, &job);
    return BEVEL_OK;
}

bevel_status bv_take_channels(bevel_context *context, bv_codes *x, bv_codes *out,
                              bv_scaled *scaled) {
    const bool channels_last = bv_is_channels_last(&x->view, 1);
    if (channels_last) {
        bv_put_last(&x->view, 1);
        bv_put_last(&out->view, 1);
    }
    *scaled = (bv_scaled){.scaling = {.x = x->coding, .out = out->coding},
                          .shape = bv_channels_of(&x->view, channels_last ? x->view.ndim - 1 : 1)};
    BV_TRY(bv_read(context, &x->view, x->view.type, &scaled->x));
    return bv_write(context, &out->view, out->view.type, &scaled->out);
}

bevel_status bevel_quantized_prelu(bevel_context *context, const bevel_tensor *x,
                                   const bevel_quantization *x_quantization,
                                   const bevel_tensor *slopes,
                                   const bevel_quantization *out_quantization,
                                   const bevel_tensor *out) {
    bv_codes from, to;
    bv_view weight;
    bv_terms terms = {0};
    BV_CALL(context);
    BV_TRY(bv_codes_of(context, x, x_quantization, "x", &from));
    BV_TRY(
        bv_output_of(context, out, out_quantization, NULL, from.view.ndim, from.view.shape, &to));
    BV_TRY(bv_view_of(context, slopes, "weight", BV_FLOATS, &weight));
    if (weight.count != 1)
        BV_TRY(bv_expect_shape(context, &weight, 1,
                               from.view.ndim > 1 ? &from.view.shape[1] : &(int64_t){1},
                               "one slope for each channel, or one in all"));
    if (from.view.count == 0)
        return bv_call_end(context);
    BV_TRY(bv_read(context, &weight, BV_F32, &terms.gains));
    if (weight.count == 1) {
        const bevel_activation leaky =
            bevel_activation_of(BEVEL_FUNCTION_LEAKY_RELU, *terms.gains, 0);
        bv_table table;
        bv_make_table(context, &leaky, from.coding, to.coding, &table);
        BV_TRY(bv_apply_table_to(context, &table, &from.view, &to.view));
    } else { /* a vector of pixels would need a table for each lane */
        bv_scaled scaled;
        BV_TRY(bv_take_channels(context, &from, &to, &scaled));
        scaled.scaling.rectifies = true;
        BV_TRY(bv_scale_channels(context, &scaled, terms, 1));
    }
    return bv_call_end(context);
}
