/* The deformable family on a GPU. The entry points describe a call as they do for the CPU, with a
 * bv_sampler that is not opened. gpu_layout.h describes the tables that the kernels work on. */
#ifndef BEVEL_DEFORM_GPU_H
#define BEVEL_DEFORM_GPU_H

#include "deform/conv.h"
#include "deform/gpu_layout.h"
#include "gpu/gpu.h"

/* ---- Tables: gpu_tables.c ---- */

typedef struct bv_gpu_table {
    bv_table_shape shape;
    float *data;
    int64_t parts; /* tables, one after another, whose sum it is */
} bv_gpu_table;

/* The scales of a table of fixed-point sums: see gpu_sums.h. */
typedef struct bv_scales {
    uint32_t *largest;
    int64_t term_bits;
} bv_scales;

static inline int64_t bv_row_quads(bv_table_shape shape) {
    return (int64_t)shape.copies * shape.planes * shape.plane_quads;
}

static inline int64_t bv_table_quads(bv_table_shape shape) {
    return shape.rows * bv_row_quads(shape);
}

/* Refuses a count that kernels cannot hold in 32 bits. */
bevel_status bv_gpu_check_count(bevel_context *context, int64_t count, const char *what);
/* Sets the shape, and one part. */
bevel_status bv_table_shape_of(bevel_context *context, int64_t rows, int64_t copies, int64_t planes,
                               int64_t plane_channels, bv_gpu_table *table);
/* Gives it scratch for its parts. */
bevel_status bv_table_take(bevel_context *context, bv_gpu_table *table);
/* Makes it the tensor's own memory, if that is laid out as the table is. */
bool bv_table_borrow(const bv_field *field, bv_gpu_table *table);
/* Copies a tensor to a table that has its memory. */
bevel_status bv_table_fill(bevel_context *context, const bv_field *field,
                           const bv_gpu_table *table);
/* Borrows, or else takes and fills. */
bevel_status bv_table_read(bevel_context *context, const bv_field *field, bv_gpu_table *table);
/* `bias` may be NULL, and so is `scales` unless the table holds fixed-point sums. */
bevel_status bv_table_deliver(bevel_context *context, const bv_gpu_table *table, const float *bias,
                              const bv_scales *scales, const bv_field *to);

bv_strides bv_strides_of(const bv_field *field);

/* ---- Samples: gpu_sampler.c ---- */

typedef struct bv_gpu_sampler {
    const bv_sampler *host;
    bv_sampling sampling;
    bv_gpu_table image;
    const bv_gpu_tap *taps;
    void *samples;
} bv_gpu_sampler;

bevel_status bv_gpu_check_type(bevel_context *context, bv_type type);

/* Relays the image and locates every sample. */
bevel_status bv_gpu_sampler_open(bevel_context *context, const bv_sampler *host, bool for_gradients,
                                 bv_gpu_sampler *sampler);

/* The sum over the taps, with a depthwise layer's `weights` and `bias` or with NULL. */
bevel_status bv_gpu_sum_taps(bevel_context *context, const bv_gpu_sampler *sampler,
                             const float *weights, const float *bias, int64_t copies,
                             const bv_field *out);

/* The backward pass of the sampler: open it, pass on each row's gradient once, and close it. */
typedef struct bv_gpu_backward {
    const bv_gpu_sampler *sampler;
    const bv_backward *to;
    bv_gpu_table sums;
    bv_scales scales;
} bv_gpu_backward;

/* The gradient of a sample is a sum of `terms` values of `grad_out`, times `weights` if any. */
bevel_status bv_gpu_backward_open(bevel_context *context, const bv_gpu_table *grad_out,
                                  const bv_gpu_table *weights, int64_t terms,
                                  bv_gpu_backward *backward);
bevel_status bv_gpu_pass_on(bevel_context *context, const bv_gpu_backward *backward,
                            const float *gradient, bv_gradient_rows wave, const float *weights);
bevel_status bv_gpu_backward_close(bevel_context *context, const bv_gpu_backward *backward);

/* Attention and DCN. */
bevel_status bv_gpu_aggregate(bevel_context *context, const bv_sampler *host, const bv_field *out);
bevel_status bv_gpu_aggregate_backward(bevel_context *context, const bv_sampler *host,
                                       const bv_field *grad_out, const bv_backward *to);

/* ---- Convolution: gpu_conv.c ---- */

/* Sets `weights` and `bias` of a `conv` whose layer is set. They last for the call, or if `keep`,
 * they are ready in a new `buffer`. */
bevel_status bv_gpu_conv_pack(bevel_context *context, bevel_deform_conv *conv,
                              const bv_view *weight, const bv_view *bias, bool keep);

bevel_status bv_gpu_conv_forward(bevel_context *context, const bevel_deform_conv *conv,
                                 const bv_sampler *host, const bv_field *out);

/* A gradient that is not wanted has no data. */
bevel_status bv_gpu_conv_backward(bevel_context *context, const bevel_deform_conv *conv,
                                  const bv_sampler *host, const bv_field *grad_out,
                                  const bv_backward *to, const bv_view *grad_weight,
                                  const bv_view *grad_bias);

#endif
