/* Max and average pooling. */
#pragma once

#include "core/transpose.h"
#include "quantized/kernels/pooling.h"
#include "quantized/reduce.h"

typedef struct bv_pooling_plan {
    bool is_mean; /* then only `mean` runs */
    bv_qreduce_plan mean;
    void (*pool_row)(const bv_qpool_row *row, uint8_t *out);
    const bv_transpose_kernels *layout_kernels;
    bv_images x, out;
    bv_pool_axis depth, height;
    bv_qpool_row row;    /* the fields that all rows share */
    int64_t planes;      /* in a group, or 0 where nothing is transposed */
    int64_t band, bands; /* output rows in a band, and bands in a slice */
    bv_schedule schedule;
    int64_t worker_bytes;
    bv_slot rows, buffer, totals, tile, out_tile; /* within each worker's bytes */
    int64_t scratch;
} bv_pooling_plan;

/* The images are not empty. Of `qparams`, max pooling reads only the flip. */
bevel_status bv_plan_pooling(bevel_context *context, const bevel_pool_windows *pooling,
                             bool averages, const bv_images *x, bv_qparams qparams,
                             const bv_images *out, bv_pooling_plan *plan);
/* Likewise for any windows. A `divisor` of 0 stands for their shares. */
void bv_plan_pooling_along(bevel_context *context, const bv_pool_axis axes[3], bool averages,
                           int64_t divisor, const bv_images *x, bv_qparams qparams,
                           const bv_images *out, bv_pooling_plan *plan);
void bv_run_pooling(bevel_context *context, const bv_pooling_plan *plan, const uint8_t *x,
                    uint8_t *out, void *scratch);
