/* What other kinds and the passes need of the elementwise kinds. */
#pragma once

#include "dense/elementwise.h"
#include "network/value.h"

/* Plans a program on inputs that broadcast together, and whose types suit it. The result has the
 * order of the largest. */
bevel_status bv_apply_program(bv_planner *planner, const bv_elementwise_program *program,
                              const bv_value *const *inputs, bv_value *out);

/* `out` may be x, in both. */
bevel_status bv_apply_activation(bv_planner *planner, bv_activation activation, const bv_value *x,
                                 bv_value *out);
bevel_status bv_cast_value(bv_planner *planner, const bv_value *x, bv_type type, bv_value *out);

/* Plans a kind with two inputs and no attributes. `out` may be either. */
static inline bevel_status bv_apply_binary(bv_planner *planner, const char *kind, const bv_value *x,
                                           const bv_value *y, bv_value *out) {
    return bv_apply(planner, &(bv_application){kind, BV_OPERANDS(x, y)}, out);
}

/* The type that Cast's `to` stands for, or 0. */
bv_type bv_cast_type(int64_t onnx_type);

/* The kind "Elementwise" is a chain of nodes: `kinds` has their names with a space after each,
 * `sources` has three for each, as in a bv_elementwise_program, and `parameters` has their alpha
 * and beta. An activation is named as in network/activation.h.
 *
 * If a chain can hold this node, returns its name there, and how many of its inputs are sources. */
const char *bv_chain_link(const bv_node *node, int *source_count, float parameters[2]);
