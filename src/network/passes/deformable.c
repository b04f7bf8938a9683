/* Finds deformable attention, which exporters spell as a GridSample for each level, a join, a
 * product with the weights and a sum. nodes/grid_sample.c describes what takes its place. */
#include "core/numbers.h"
#include "dense/grid_sample.h"
#include "network/passes/passes.h"

enum { REACH = 64 }; /* how far after the join its shape may be read, which keeps the pass linear */

typedef struct pattern {
    bv_node *join;
    int levels;
    bool is_stacked;
    int64_t new_axis;
    bv_edge *inputs[2 + 2 * BV_MOST_SAMPLED_LEVELS]; /* of DeformableAttention */
} pattern;

static bool is_one_axis(const bv_node *node, int64_t *axis) {
    const bv_view *axes = bv_input_or_null(node, 1) ? node->inputs[1]->constant : NULL;
    if (!axes || axes->count != 1 || !(axes->type & BV_INDICES))
        return false;
    *axis = bv_load_integer(axes->type, axes->data);
    return true;
}

static bool is_bilinear_sample(const bv_node *node) {
    return bv_is_kind(node, "GridSample") && !bv_int_attribute(node, "align_corners", 0) &&
           strcmp(bv_text_attribute(node, "mode", "linear"), "linear") == 0 &&
           strcmp(bv_text_attribute(node, "padding_mode", "zeros"), "zeros") == 0;
}

static bool contents_have_one_use(const bv_node *producer) {
    const bv_edge *edge = producer->outputs[0];
    const bv_node *node = producer->next;
    int64_t uses = edge->uses;
    for (int seen = 0; node && uses > 1 && seen < REACH; node = node->next, seen++)
        uses -= bv_is_kind(node, "Shape") && node->inputs[0] == edge;
    return uses == 1;
}

static bool match_levels(bv_edge *levels, pattern *m) {
    bv_node *join = levels->producer;
    if (bv_is_kind(join, "Reshape") && contents_have_one_use(join))
        join = join->inputs[0]->producer;
    if (!bv_is_kind(join, "Concat") || join->input_count > BV_MOST_SAMPLED_LEVELS ||
        !contents_have_one_use(join))
        return false;
    *m = (pattern){join, join->input_count, bv_is_kind(join->inputs[0]->producer, "Unsqueeze"),
                   .inputs = {NULL, levels}};
    for (int i = 0; i < m->levels; i++) {
        const bv_node *sample = join->inputs[i]->producer;
        if (m->is_stacked) {
            int64_t axis;
            if (!bv_is_kind(sample, "Unsqueeze") || !is_one_axis(sample, &axis) ||
                (i > 0 && axis != m->new_axis))
                return false;
            m->new_axis = axis;
            sample = sample->inputs[0]->producer;
        }
        if (!is_bilinear_sample(sample))
            return false;
        m->inputs[2 + i] = sample->inputs[0];
        m->inputs[2 + m->levels + i] = sample->inputs[1];
    }
    return true;
}

static bool match(const bv_node *sum, pattern *m, int64_t *sum_axis) {
    if (!bv_is_kind(sum, "ReduceSum") || bv_int_attribute(sum, "keepdims", 1) ||
        !is_one_axis(sum, sum_axis))
        return false;
    const bv_node *product = sum->inputs[0]->producer;
    for (int side = 0; side < 2 && bv_is_kind(product, "Mul") && sum->inputs[0]->uses == 1; side++)
        if (match_levels(product->inputs[side], m)) {
            m->inputs[0] = product->inputs[1 - side];
            return true;
        }
    return false;
}

bevel_status bv_fuse_deformable_attention(bevel_context *context, bevel_network *network,
                                          bv_graph *graph) {
    for (bv_node *node = graph->first; node; node = node->next) {
        pattern m;
        int64_t sum_axis;
        if (!match(node, &m, &sum_axis))
            continue;
        const bevel_attribute attributes[] = {BV_INT("sum_axis", sum_axis),
                                              BV_INT("axis", bv_int_attribute(m.join, "axis", 0)),
                                              BV_INT("new_axis", m.new_axis)};
        BV_TRY(bv_rewrite_node(context, network, node,
                               &(bv_node_spec){"DeformableAttention", NULL, 2 + 2 * m.levels,
                                               m.inputs, 2 + m.is_stacked, attributes}));
        BV_TRY(bv_rewrite_node(context, network, m.join,
                               &(bv_node_spec){"SampledLevels", NULL, 2 * m.levels, m.inputs + 2,
                                               1 + m.is_stacked, attributes + 1}));
    }
    return BEVEL_OK;
}
