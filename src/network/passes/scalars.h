/* Constants without dimensions, which broadcasting with them cannot add to a result. */
#pragma once

#include "core/numbers.h"
#include "network/graph.h"

static inline bool bv_is_float_scalar(const bv_edge *edge, float *value) {
    const bv_view *v = edge->constant;
    if (!v || v->ndim != 0 || v->type != BV_F32)
        return false;
    *value = *(const float *)v->data;
    return true;
}

/* Of any type. The edge may be NULL. */
static inline bool bv_is_scalar_of(const bv_edge *edge, double value) {
    const bv_view *v = edge ? edge->constant : NULL;
    return v && v->ndim == 0 && bv_load_number(v->type, v->data) == value;
}
