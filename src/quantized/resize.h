/* Nearest and linear resizing, row by row in either layout. */
#pragma once

#include "image/resizing.h"
#include "quantized/kernels/resize.h"
#include "quantized/operands.h"

/* Some columns of the output. The nearest modes have one strip, and only its `left`. */
typedef struct bv_resize_strip {
    bv_pixel_gather left, right;
    int64_t first; /* in elements */
} bv_resize_strip;

typedef struct bv_resize_plan {
    const bv_resize_kernels *kernels;
    bv_block_function method;
    bv_images x, out;
    bv_qparams qparams;
    bool transposes;         /* narrow planes into the channels of those images, and back */
    int64_t rows, row_bytes; /* of an image of the output */
    bv_resize_axis of_rows;
    bv_resize_strip *strips;
    int64_t strip_count, strip_size;
    float *weights; /* for each element of a row */
    bv_schedule schedule;
    bv_slot lines; /* three padded strips of floats for each worker */
    bv_slot turned_x, turned_out;
    int64_t scratch;
} bv_resize_plan;

/* The images are not empty. */
bevel_status bv_plan_resize(bevel_context *context, const bevel_resizing *r, const bv_images *x,
                            bv_qparams qparams, const bv_images *out, bv_resize_plan *plan);
void bv_run_resize(bevel_context *context, const bv_resize_plan *plan, const uint8_t *x,
                   uint8_t *out, void *scratch);
