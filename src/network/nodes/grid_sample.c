/* GridSample, AffineGrid, and the deformable attention that exporters make of it.
 *
 * That is ReduceSum(Mul(levels, weights), `sum_axis`), where `levels` joins a bilinear GridSample
 * of each level along `axis`, each unsqueezed first at `new_axis` if there is one, and may then be
 * reshaped. The pass puts two nodes in its place:
 *     SampledLevels(images..., grids...) has the shape of that join, and need not have its
 * contents; DeformableAttention(weights, levels, images..., grids...) reads only the shape of
 * `levels`. */
#include "dense/grid_sample.h"

#include <math.h>

#include "core/axes.h"
#include "network/nodes/indexing.h"

/* torch's older exporter can leave a grid in float64. */
enum { GRID_TYPES = BV_F32 | BV_F64 };

static bevel_status with_dense_channels(bv_planner *p, const bv_value *x, bv_value *out) {
    int order[BEVEL_MAX_DIMS];
    bv_channels_last_order(x->view.ndim, order);
    *out = *x;
    return x->view.shape[1] == 1 || x->view.strides[1] == sizeof(float)
               ? BEVEL_OK
               : bv_in_order(p, x, order, out);
}

static bevel_status like_image(bv_planner *p, const bv_value *grid, const bv_value *image,
                               bv_value *out) {
    return bv_apply(p, &(bv_application){"CastLike", BV_OPERANDS(grid, image)}, out);
}

static bevel_status run_grid_sample(bevel_context *context, const void *plan,
                                    const bv_view *operands, void *scratch) {
    bv_run_grid_sample(context, plan, &operands[0], &operands[1], (float *)operands[2].data);
    return BEVEL_OK;
}

static bevel_status plan_grid_sample(bv_planner *p, const bv_node *node, const bv_value *in,
                                     bv_value *out) {
    static const char *const modes[] = {"linear", "nearest", "cubic", NULL};
    static const char *const paddings[] = {"zeros", "border", "reflection", NULL};
    bevel_context *context = bv_context_of(p);
    const int ndim = in->view.ndim;
    int mode, padding, order[BEVEL_MAX_DIMS];
    BV_TRY(bv_choice_attribute(context, node, "mode", modes, &mode));
    BV_TRY(bv_choice_attribute(context, node, "padding_mode", paddings, &padding));
    BV_TRY(bv_expect_type(p, &in[0], BV_F32));
    BV_TRY(bv_expect_type(p, &in[1], GRID_TYPES));
    BV_TRY(bv_expect_dims(p, &in[0], 3, 2 + BV_MOST_GRID_DIMS));
    BV_TRY(bv_expect_dims(p, &in[1], ndim, ndim));
    bevel_shape points = bv_shape_of(&in[1].view), shape = bv_shape_of(&in->view);
    points.sizes[0] = shape.sizes[0];
    points.sizes[ndim - 1] = ndim - 2;
    BV_TRY(bv_expect_shape(context, &in[1].view, ndim, points.sizes, "[N, ..., dimensions]"));
    memcpy(shape.sizes + 2, points.sizes + 1, (ndim - 2) * sizeof *shape.sizes);
    bv_channels_last_order(ndim, order);
    BV_TRY(bv_new_value(p, BV_F32, ndim, shape.sizes, order, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    if (in->view.count == 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%.100s' has no pixels", in->view.name);
    const bv_grid_sample_plan plan = {(bv_grid_mode)mode, (bv_grid_padding)padding,
                                      bv_int_attribute(node, "align_corners", 0) != 0};
    bv_value x, grid;
    BV_TRY(with_dense_channels(p, &in[0], &x));
    BV_TRY(like_image(p, &in[1], &x, &grid));
    BV_TRY(bv_in_order(p, &grid, NULL, &grid));
    return bv_emit(p, &(bv_step_spec){run_grid_sample, BV_PLAN(plan), BV_OPERANDS(&x, &grid, out)});
}

/* ---- AffineGrid ---- */

/* Of each pixel: its coordinates, the last axis first, and then 1. */
static bevel_status fill_centres(bevel_context *context, const void *plan, const bv_view *out,
                                 void *scratch) {
    const bool aligns = *(const bool *)plan;
    const int axes = out->ndim - 1;
    float *to = (float *)out->data;
    for (int64_t pixel = 0; pixel < out->count / (axes + 1); pixel++) {
        int64_t rest = pixel;
        for (int d = axes - 1; d >= 0; rest /= out->shape[d--]) {
            const double size = (double)out->shape[d], at = (double)(rest % out->shape[d]);
            *to++ = (float)(aligns ? 2 * at / fmax(size - 1, 1) - 1 : (2 * at + 1) / size - 1);
        }
        *to++ = 1;
    }
    return BEVEL_OK;
}

static bevel_status plan_affine_grid(bv_planner *p, const bv_node *node, const bv_value *in,
                                     bv_value *out) {
    int64_t sizes[BEVEL_MAX_DIMS];
    int count;
    BV_TRY(bv_read_ints(p, &in[1], 2 + BV_MOST_GRID_DIMS, sizes, &count));
    if (count < 4)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "size has %d entries, expected 4 or 5",
                       count);
    const int axes = count - 2;
    const bool aligns = bv_int_attribute(node, "align_corners", 0) != 0;
    BV_TRY(bv_expect_shape(bv_context_of(p), &in->view, 3, (int64_t[]){sizes[0], axes, axes + 1},
                           "[N, axes, axes + 1]"));
    bv_value centres, theta = bv_permuted(in, (int[]){0, 2, 1});
    sizes[count] = axes + 1;
    const bv_step_spec fill = {fill_centres, BV_PLAN(aligns), BV_OPERANDS(&centres)};
    BV_TRY(bv_precompute(p, BV_F32, axes + 1, sizes + 2, &fill, &centres));
    BV_TRY(bv_reshape(p, &centres, 2, (int64_t[]){centres.view.count / (axes + 1), axes + 1},
                      &centres));
    BV_TRY(bv_apply(p, &(bv_application){"MatMul", BV_OPERANDS(&centres, &theta)}, out));
    sizes[1] = sizes[0];
    sizes[count] = axes;
    return bv_reshape(p, out, count, sizes + 1, out);
}

/* ---- Deformable attention ---- */

typedef struct level_list {
    const bv_value *images, *grids;
    int count;
} level_list;

static bevel_status read_levels(bv_planner *p, const bv_value *in, int inputs, level_list *levels) {
    *levels = (level_list){in, in + inputs / 2, inputs / 2};
    if (inputs % 2 == 0 && levels->count <= BV_MOST_SAMPLED_LEVELS)
        return BEVEL_OK;
    return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                   "it takes an image and a grid for each of at most %d levels",
                   BV_MOST_SAMPLED_LEVELS);
}

/* Whether they join as [N, C, Q, levels, points], or without a new axis as [N, C, Q, points]. */
static bool are_regular(const bv_node *node, const level_list *levels, bevel_shape *shape) {
    const bool is_stacked = bv_find_attribute(node, "new_axis") != NULL;
    const int64_t axis = bv_int_attribute(node, "axis", 0), from_end = is_stacked ? -2 : -1;
    const int64_t new_axis = bv_int_attribute(node, "new_axis", 3);
    const int64_t *image = levels->images->view.shape, *grid = levels->grids->view.shape;
    int64_t points = 0;
    for (int i = 0; i < levels->count; i++) {
        const bv_view *x = &levels->images[i].view, *g = &levels->grids[i].view;
        if (x->type != BV_F32 || !(g->type & GRID_TYPES) || x->ndim != 4 || g->ndim != 4 ||
            x->count == 0 || g->count == 0 || x->shape[0] != image[0] || x->shape[1] != image[1] ||
            g->shape[0] != image[0] || g->shape[1] != grid[1] || g->shape[3] != 2 ||
            (is_stacked && g->shape[2] != grid[2]))
            return false;
        points += g->shape[2];
    }
    *shape = (bevel_shape){
        .ndim = 4 + is_stacked,
        .sizes = {image[0], image[1], grid[1], is_stacked ? levels->count : points, grid[2]}};
    return (axis == 3 || axis == from_end) && (new_axis == 3 || new_axis == from_end);
}

static bevel_status join_levels(bv_planner *p, const bv_node *node, const level_list *levels,
                                bv_value *out) {
    const int64_t axis = bv_int_attribute(node, "axis", 0);
    bv_value samples[BV_MOST_SAMPLED_LEVELS], new_axis;
    const bv_value *operands[BV_MOST_SAMPLED_LEVELS];
    BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &(int64_t){bv_int_attribute(node, "new_axis", 0)},
                          &new_axis));
    for (int i = 0; i < levels->count; i++) {
        bv_value *x = &samples[i];
        BV_TRY(bv_apply(
            p, &(bv_application){"GridSample", BV_OPERANDS(levels->images + i, levels->grids + i)},
            x));
        if (bv_find_attribute(node, "new_axis"))
            BV_TRY(bv_apply(p, &(bv_application){"Unsqueeze", BV_OPERANDS(x, &new_axis)}, x));
        operands[i] = x;
    }
    return bv_apply(
        p,
        &(bv_application){"Concat", levels->count, operands, BV_ATTRIBUTES(BV_INT("axis", axis))},
        out);
}

static bevel_status plan_sampled_levels(bv_planner *p, const bv_node *node, const bv_value *in,
                                        bv_value *out) {
    level_list levels;
    bevel_shape shape;
    BV_TRY(read_levels(p, in, node->input_count, &levels));
    if (!are_regular(node, &levels, &shape))
        return join_levels(p, node, &levels, out);
    BV_TRY(bv_known_value(p, BV_F32, 0, NULL, &(float){0}, out));
    return bv_broadcast(p, out, shape.ndim, shape.sizes, out);
}

static bevel_status run_level_sum(bevel_context *context, const void *plan, const bv_view *operands,
                                  void *scratch) {
    const int levels = ((const bv_level_sum_plan *)plan)->levels;
    bv_run_level_sum(context, plan, operands + 2, operands + 2 + levels, &operands[1],
                     (float *)operands[0].data);
    return BEVEL_OK;
}

static bevel_status sum_plainly(bv_planner *p, const bv_node *node, const bv_value *in,
                                const level_list *levels, bv_value *out) {
    bv_value axis;
    BV_TRY(bv_known_value(p, BV_I64, 1, (int64_t[]){1},
                          &(int64_t){bv_int_attribute(node, "sum_axis", 0)}, &axis));
    BV_TRY(join_levels(p, node, levels, out));
    BV_TRY(bv_reshape(p, out, in[1].view.ndim, in[1].view.shape, out));
    BV_TRY(bv_apply(p, &(bv_application){"Mul", BV_OPERANDS(out, &in[0])}, out));
    return bv_apply(p,
                    &(bv_application){"ReduceSum", BV_OPERANDS(out, &axis),
                                      BV_ATTRIBUTES(BV_INT("keepdims", 0))},
                    out);
}

static bool has_shape(const bv_view *x, const int64_t shape[4]) {
    return x->ndim == 4 && memcmp(x->shape, shape, 4 * sizeof *shape) == 0;
}

static bevel_status plan_deformable_attention(bv_planner *p, const bv_node *node,
                                              const bv_value *in, bv_value *out) {
    const int64_t sum_axis = bv_int_attribute(node, "sum_axis", 0);
    level_list levels;
    bevel_shape shape;
    BV_TRY(read_levels(p, in + 2, node->input_count - 2, &levels));
    if (!are_regular(node, &levels, &shape))
        return sum_plainly(p, node, in, &levels, out);
    int64_t *sizes = shape.sizes;
    sizes[3] = bv_product(sizes[3], shape.ndim == 5 ? sizes[4] : 1);
    if ((sum_axis != 3 && sum_axis != -1) || in->view.type != BV_F32 ||
        !has_shape(&in[1].view, sizes) ||
        !has_shape(&in[0].view, (int64_t[]){sizes[0], 1, sizes[2], sizes[3]}))
        return sum_plainly(p, node, in, &levels, out);

    bv_level_sum_plan plan = {0};
    bv_value images[BV_MOST_SAMPLED_LEVELS], grids[BV_MOST_SAMPLED_LEVELS];
    const bv_value *operands[2 + 2 * BV_MOST_SAMPLED_LEVELS] = {out, in};
    for (int i = 0; i < levels.count; i++) {
        BV_TRY(with_dense_channels(p, &levels.images[i], &images[i]));
        if (!bv_add_level(&plan, &images[i].view, levels.grids[i].view.shape[2]))
            return sum_plainly(p, node, in, &levels, out);
        BV_TRY(like_image(p, &levels.grids[i], &images[i], &grids[i]));
        operands[2 + i] = &images[i];
        operands[2 + levels.count + i] = &grids[i];
    }
    /* With a query's heads side by side, as the projection that follows wants them. */
    BV_TRY(bv_new_value(p, BV_F32, 3, sizes, (int[]){2, 0, 1}, out));
    return bv_emit(
        p, &(bv_step_spec){run_level_sum, BV_PLAN(plan), 0, 2 + 2 * levels.count, operands});
}

const bv_node_kind bv_grid_sample_nodes[] = {
    {"AffineGrid", plan_affine_grid, 2, 2, 1, "align_corners:int"},
    {"DeformableAttention", plan_deformable_attention, 4, BV_MANY, 1,
     "axis:int! new_axis:int sum_axis:int!"},
    {"GridSample", plan_grid_sample, 2, 2, 1, "align_corners:int mode:text padding_mode:text"},
    {"SampledLevels", plan_sampled_levels, 2, BV_MANY, 1, "axis:int! new_axis:int"},
    {0},
};
