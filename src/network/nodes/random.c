/* Normal and uniform noise. Each draw takes the network's next Philox stream, so runs differ from
 * each other, and repeat when the file is opened anew. */
#include "bevel/random.h"

#include "network/nodes/elementwise.h"
#include "network/plan.h"

enum { UNIFORM, NORMAL, STREAM_BITS = 32 };

typedef struct draw_plan {
    _Atomic uint64_t *draws;
    uint32_t seed;
    int distribution;
    double parameters[2];
} draw_plan;

static bevel_status run_draw(bevel_context *context, const void *argument, const bv_view *out,
                             void *scratch) {
    const draw_plan *plan = argument;
    const bevel_draw draw =
        bevel_draw_at(plan->seed, atomic_fetch_add(plan->draws, 1) << STREAM_BITS);
    const bevel_tensor tensor = bevel_dense(out->data, bv_dtype_of(out->type), 1, &out->count);
    return (plan->distribution == NORMAL ? bevel_random_normal : bevel_random_uniform)(
        context, &draw, plan->parameters[0], plan->parameters[1], &tensor, NULL);
}

static bevel_status plan_draw(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    const bool is_normal = node->kind->variant == NORMAL, has_model = node->input_count > 0;
    const int64_t *shape = has_model ? in->view.shape : NULL;
    const int64_t ndim = has_model ? in->view.ndim : bv_ints_attribute(node, "shape", &shape);
    const bv_type type = bv_find_attribute(node, "dtype")
                             ? bv_cast_type(bv_int_attribute(node, "dtype", 0))
                         : has_model ? in->view.type
                                     : BV_F32;
    if (!(type & BV_FLOATS) || ndim > BEVEL_MAX_DIMS)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "it draws only floats, in at most %d dimensions", BEVEL_MAX_DIMS);
    draw_plan plan = {bv_network_of(p)->draws,
                      0,
                      node->kind->variant,
                      {bv_float_attribute(node, is_normal ? "mean" : "low", 0),
                       bv_float_attribute(node, is_normal ? "scale" : "high", 1)}};
    memcpy(&plan.seed, &(float){bv_float_attribute(node, "seed", 0)}, sizeof plan.seed);
    BV_TRY(bv_new_value(p, type, (int)ndim, shape, NULL, out));
    return out->view.count == 0
               ? BEVEL_OK
               : bv_emit(p, &(bv_step_spec){run_draw, BV_PLAN(plan), BV_OPERANDS(out)});
}

#define OF_NORMAL "dtype:int seed:float mean:float scale:float"
#define OF_UNIFORM "dtype:int seed:float low:float high:float"

const bv_node_kind bv_random_nodes[] = {
    {"RandomNormal", plan_draw, 0, 0, 1, OF_NORMAL " shape:ints!", NORMAL, .is_random = true},
    {"RandomNormalLike", plan_draw, 1, 1, 1, OF_NORMAL, NORMAL, .is_random = true},
    {"RandomUniform", plan_draw, 0, 0, 1, OF_UNIFORM " shape:ints!", UNIFORM, .is_random = true},
    {"RandomUniformLike", plan_draw, 1, 1, 1, OF_UNIFORM, UNIFORM, .is_random = true},
    {0},
};
