/* What a kind of node plans with.
 *
 * A value has its logical shape, as ONNX has it, and strides over some storage. So layout is
 * settled while planning: a convolution makes its [N, C, H, W] channels-last, other nodes follow
 * the order of their input, and transposes, slices, broadcasts and most reshapes cost nothing. A
 * node that needs some layout asks for it, and gets a copy only if the value lacks it.
 *
 * A node whose inputs are all known while planning, as constants and shapes are, runs its steps at
 * once, and its outputs are known too. The same code thus serves constant folding, shape arithmetic
 * and runs. */
#ifndef BEVEL_NETWORK_VALUE_H
#define BEVEL_NETWORK_VALUE_H

#include "network/kind.h"

struct bv_value {
    bv_view view; /* whose `data` is NULL. Strides are multiples of the element's size */
    struct bv_storage *storage; /* NULL for an input that is left out */
    int64_t offset;             /* in bytes */
};

static inline bool bv_is_given(const bv_value *value) { return value->storage != NULL; }

/* For messages, kernels and threads. What bv_scratch_take gives it lasts as long as the plan, so a
 * step's own plan and tables come from there. */
static inline bevel_context *bv_context_of(const bv_planner *planner) {
    return *(bevel_context *const *)planner;
}

/* ---- value.c: views, which emit nothing ---- */

/* An order lists the axes from the slowest in memory to the fastest. NULL stands for C order. */
void bv_order_of(const bv_value *x, int order[BEVEL_MAX_DIMS]);
/* 0, 2, 3, ..., 1. */
void bv_channels_last_order(int ndim, int order[BEVEL_MAX_DIMS]);
bool bv_has_order(const bv_value *x, const int *order);
/* Whether bv_in_rows needs no copy, and the stride that it gives. */
bool bv_has_rows(const bv_value *x, const int *order, int inner, int64_t *row_stride);

/* Axis d of the result is axes[d] of x. */
bv_value bv_permuted(const bv_value *x, const int *axes);
bv_value bv_last_axes_swapped(const bv_value *x);
/* The elements must exist. `step` may be negative. */
bv_value bv_sliced(const bv_value *x, int axis, int64_t start, int64_t count, int64_t step);

bevel_status bv_broadcast(bv_planner *planner, const bv_value *x, int ndim, const int64_t *shape,
                          bv_value *out);
/* Widens `shape` by NumPy's rules, so that x can be broadcast to it. Start from no dimensions. */
bevel_status bv_join_shape(bv_planner *planner, const bv_value *x, bevel_shape *shape);
/* Of a times b, by NumPy's rules. It checks only that their batches broadcast. */
bevel_status bv_shape_of_product(bv_planner *planner, const bv_value *a, const bv_value *b,
                                 bevel_shape *shape);

/* ---- value.c: layouts, which emit a copy if they must ---- */

/* Dense in that order. `out` may be x, here and below. */
bevel_status bv_in_order(bv_planner *planner, const bv_value *x, const int *order, bv_value *out);

/* Looser: the last `inner` axes of the order are dense, and the others are one run of rows that lie
 * `row_stride` bytes apart. A slice of columns or channels is like that. */
bevel_status bv_in_rows(bv_planner *planner, const bv_value *x, const int *order, int inner,
                        bv_value *out, int64_t *row_stride);

/* The same elements in C order. */
bevel_status bv_reshape(bv_planner *planner, const bv_value *x, int ndim, const int64_t *shape,
                        bv_value *out);

/* Fills `to`, a view of a value that this node has made. They have one shape and type. */
bevel_status bv_copy_into(bv_planner *planner, const bv_value *from, const bv_value *to);

/* ---- value.c: checks ---- */

bevel_status bv_expect_type(bv_planner *planner, const bv_value *x, unsigned types);
/* From an axis that may count from the end. */
bevel_status bv_read_axis(bv_planner *planner, int ndim, int64_t axis, int *resolved);
/* Likewise for distinct axes, as a bit for each. */
bevel_status bv_read_axes(bv_planner *planner, int ndim, const int64_t *axes, int count,
                          unsigned *chosen);

/* ---- planner.c ---- */

/* Dense in that order, and aligned to a cache line. The node's steps must fill it. */
bevel_status bv_new_value(bv_planner *planner, bv_type type, int ndim, const int64_t *shape,
                          const int *order, bv_value *out);

/* A small value in C order, with a copy of these elements. */
bevel_status bv_known_value(bv_planner *planner, bv_type type, int ndim, const int64_t *shape,
                            const void *elements, bv_value *out);

bool bv_is_known(const bv_value *x);

/* Tensors, in the plan's memory. */
typedef struct bv_sequence {
    bv_value *items;
    int64_t count, room;
} bv_sequence;

/* No step can read it, and only the kinds with `sequence_inputs` get it. */
bevel_status bv_sequence_value(bv_planner *planner, bv_sequence sequence, bv_value *out);
/* NULL for a tensor. */
const bv_sequence *bv_sequence_of(const bv_value *x);

/* Counts work, as that of so many nodes, against a plan's limit. */
bevel_status bv_count_planned(bv_planner *planner, int64_t count);

/* Whether x is as large as its storage, which no later node uses, so that this node may treat it as
 * its own. The node's other inputs may still share it. */
bool bv_is_spent(const bv_planner *planner, const bv_value *x);

/* The elements of x in C order, for a node whose shapes or steps depend on them. If they are not
 * known, the steps so far are run, and the rest of the plan holds only while x stays the same. So
 * ask for as little as will do: a count, and not the mask that was counted. `pointer` is the
 * address of any object pointer. */
bevel_status bv_contents(bv_planner *planner, const bv_value *x, void *pointer);

/* Likewise for up to `most` int32 or int64, of any shape. An input that is left out has none. */
bevel_status bv_read_ints(bv_planner *planner, const bv_value *x, int most, int64_t *values,
                          int *count);
/* Likewise for one number or boolean of any type. An input that is left out leaves it as it is. */
bevel_status bv_read_number(bv_planner *planner, const bv_value *x, double *number);

/* Gets a view with data for each operand, in order; one that is left out has NULL. It allocates
 * nothing, and fails only for what the data holds, such as an index out of range. */
typedef bevel_status (*bv_step_function)(bevel_context *context, const void *plan,
                                         const bv_view *operands, void *scratch);

typedef struct bv_step_spec {
    bv_step_function run;
    const void *plan;
    int64_t plan_bytes; /* if not 0, the plan is copied, so that it can be a local */
    int64_t scratch;
    int operand_count;
    const bv_value *const
        *operands; /* all that it reads or writes; NULL for one that is left out */
} bv_step_spec;

/* For a bv_step_spec: {run_relu, BV_PLAN(plan), BV_OPERANDS(&in[0], &out[0])}. */
#define BV_PLAN(local) .plan = &(local), .plan_bytes = sizeof(local)
#define BV_OPERANDS(...)                                                                           \
    .operand_count = BV_COUNT(((const bv_value *[]){__VA_ARGS__})),                                \
    .operands = (const bv_value *[]) {                                                             \
        __VA_ARGS__                                                                                \
    }

/* A step writes only values that its node has made. It runs even if they are empty. */
bevel_status bv_emit(bv_planner *planner, const bv_step_spec *step);

/* A new value in C order that depends on shapes alone. `fill` has it as its one operand, and runs
 * at once if the plan has room to keep the value, or else in every run. */
bevel_status bv_precompute(bv_planner *planner, bv_type type, int ndim, const int64_t *shape,
                           const bv_step_spec *fill, bv_value *out);

/* A node that is not in the graph. */
typedef struct bv_application {
    const char *kind;
    int operand_count;
    const bv_value *const *operands; /* its inputs */
    int attribute_count;
    const bevel_attribute *attributes;
    int output_count; /* 0 means 1 */
} bv_application;

/* Plans it as a part of this node, so that one kind can be made of others:
 *     bv_apply(planner, &(bv_application){"Add", BV_OPERANDS(&x, &bias)}, &x) */
bevel_status bv_apply(bv_planner *planner, const bv_application *application, bv_value *out);

/* Plans a subgraph in place, with a value for each of its inputs and room for its outputs. */
bevel_status bv_apply_graph(bv_planner *planner, const bv_graph *graph, const bv_value *in,
                            bv_value *out);

#endif
