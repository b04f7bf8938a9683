/* Discrete Fourier transforms of float32 lines, computed in float64. */
#pragma once

#include "core/view.h"

typedef struct bv_fourier_plan {
    int64_t length;
    bool is_inverse;
    bool is_hermitian; /* the input has the first half of a real signal's spectrum */
    /* bv_plan_fourier sets the rest. */
    int64_t size; /* of the transforms that it takes */
    int workers;
    int64_t table_doubles, scratch;
} bv_fourier_plan;

void bv_plan_fourier(const bevel_context *context, int64_t lines, bv_fourier_plan *plan);

/* The roots of unity, and the chirp if there is one. They serve every run of the plan. */
void bv_fill_fourier_tables(const bv_fourier_plan *plan, double *tables, void *scratch);

/* x and y are [..., points, parts] with any strides, where one part is a real number and two are a
 * complex one. x is cut to the length or padded with zeros, and y takes the first of the results.
 */
void bv_run_fourier(bevel_context *context, const bv_fourier_plan *plan, const double *tables,
                    const bv_view *x, const bv_view *y, void *scratch);
