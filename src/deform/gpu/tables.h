/* Between callers' tensors and the tables of quads that layout.h describes. */
#ifndef BEVEL_DEFORM_GPU_TABLES_H
#define BEVEL_DEFORM_GPU_TABLES_H

#include "deform/field.h"
#include "deform/gpu/layout.h"
#include "gpu/gpu.h"

typedef struct bv_quad_table {
    bv_quad_shape shape;
    void *data;
    int64_t parts; /* tables, one after another, whose sum it is */
} bv_quad_table;

/* The scales of a table of fixed-point sums: see gpu/sums.h. */
typedef struct bv_fixed_scales {
    uint32_t *largest;
    int64_t term_bits;
} bv_fixed_scales;

static inline int64_t bv_row_quads(bv_quad_shape shape) {
    return (int64_t)shape.copies * shape.planes * shape.plane_quads;
}

static inline int64_t bv_table_quads(bv_quad_shape shape) {
    return shape.rows * bv_row_quads(shape);
}

static inline int64_t bv_quad_bytes(bv_quad_shape shape) { return 4 * bv_type_size(shape.type); }

static inline int64_t bv_quad_table_bytes(bv_quad_shape shape) {
    return bv_table_quads(shape) * bv_quad_bytes(shape);
}

static inline int64_t bv_padded_quads(bv_type type, int64_t channels) {
    return bv_round_up(channels, 16 / bv_type_size(type)) / 4;
}

/* A float32 table without memory, which has the same quads. */
static inline bv_quad_table bv_sums_like(const bv_quad_table *table) {
    bv_quad_table sums = {table->shape, NULL, 1};
    sums.shape.type = BV_F32;
    return sums;
}

/* Refuses a count that kernels cannot hold in 32 bits. */
bevel_status bv_gpu_check_count(bevel_context *context, int64_t count, const char *what);
/* Sets the shape, and one part. */
bevel_status bv_quads_shape_of(bevel_context *context, bv_type type, int64_t rows, int64_t copies,
                               int64_t planes, int64_t plane_channels, bv_quad_table *table);
/* Gives it scratch for its parts. */
bevel_status bv_quads_take(bevel_context *context, bv_quad_table *table);
/* Makes it the tensor's own memory, if that is laid out as the table is. */
bool bv_quads_borrow(const bv_deform_field *field, bv_quad_table *table);
/* Copies a tensor to a table that has its memory. */
bevel_status bv_quads_fill(bevel_context *context, const bv_deform_field *field,
                           const bv_quad_table *table);
/* Borrows, or else takes and fills. */
bevel_status bv_quads_read(bevel_context *context, const bv_deform_field *field,
                           bv_quad_table *table);
/* `bias` may be NULL, and so is `scales` unless the table holds fixed-point sums. */
bevel_status bv_quads_deliver(bevel_context *context, const bv_quad_table *table, const float *bias,
                              const bv_fixed_scales *scales, const bv_deform_field *to);

bv_field_strides bv_field_strides_of(const bv_deform_field *field);

#endif
