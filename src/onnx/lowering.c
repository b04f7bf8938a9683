#include "onnx/lowering.h"

const bv_lowering_rule *bv_find_rule(const bv_lowering_rule *rules, const char *op_type,
                                     int64_t opset) {
    for (const bv_lowering_rule *rule = rules; rule->op_type; rule++)
        if (opset < rule->until && strcmp(rule->op_type, op_type) == 0)
            return rule;
    return NULL;
}

const bv_lowering_rule *bv_find_lowering(const bv_onnx_node *node, int64_t opset) {
    if (bv_onnx_is_standard(node->domain))
        return bv_find_rule(bv_standard_rules, node->op_type, opset);
    if (strcmp(node->domain, "com.microsoft") != 0)
        return NULL;
    const bv_lowering_rule *rule = bv_find_rule(bv_microsoft_rules, node->op_type, opset);
    return rule ? rule : bv_find_rule(bv_microsoft_quantized_rules, node->op_type, opset);
}

static bv_node *insert(bv_lowering *l, bv_node_spec spec) {
    bv_node *node = NULL;
    spec.name = l->node.name;
    for (int i = 0; i < spec.attribute_count; i++)
        if (spec.attributes[i].type == BV_ATTRIBUTE_TENSOR)
            BV_LOWERING_FAIL(l, "the attribute '%.100s' is a tensor, which is not supported",
                             spec.attributes[i].name);
    while (spec.input_count > 0 && !spec.inputs[spec.input_count - 1])
        spec.input_count--;
    if (l->status != BEVEL_OK)
        return NULL;
    l->status =
        bv_insert_node(l->reader->context, l->reader->network, l->graph, NULL, &spec, &node);
    l->is_blamed = l->status != BEVEL_OK;
    return node;
}

bv_edge *bv_lower_node(bv_lowering *l, const bv_node_spec *spec) {
    const bv_node *node = insert(l, *spec);
    return node ? node->outputs[0] : NULL;
}

void bv_lower_as(bv_lowering *l, const char *kind, int most_inputs) {
    bv_node *own = &l->node;
    const bv_node *node = insert(
        l, (bv_node_spec){kind, NULL, (int)bv_min(own->input_count, most_inputs), own->inputs,
                          own->attribute_count, own->attributes, own->output_count});
    if (node)
        memcpy(own->outputs, node->outputs, node->output_count * sizeof(bv_edge *));
    own->attribute_count = 0;
}

bv_edge *bv_lower_constant(bv_lowering *l, bv_type type, int64_t count, const void *elements) {
    bv_edge *edge = NULL;
    if (l->status == BEVEL_OK)
        l->status = bv_new_constant(l->reader->context, l->reader->network, NULL, type, count >= 0,
                                    &count, &edge);
    if (l->status != BEVEL_OK)
        return NULL;
    if (count != 0)
        memcpy(edge->constant->data, elements, edge->constant->count * bv_type_size(type));
    return edge;
}

bevel_attribute bv_take_attribute(bv_lowering *l, const char *name, int32_t type) {
    bevel_attribute *found = (bevel_attribute *)bv_find_attribute(&l->node, name), taken = {0};
    if (found && found->type != type)
        BV_LOWERING_FAIL(l, "the attribute '%s' has the wrong type", name);
    else if (found) {
        taken = *found;
        *found = l->node.attributes[--l->node.attribute_count];
    }
    return taken;
}

static const void *take_one(bv_lowering *l, const char *name, int32_t type, const void *otherwise) {
    const bevel_attribute taken = bv_take_attribute(l, name, type);
    if (taken.name && taken.count != 1)
        BV_LOWERING_FAIL(l, "the attribute '%s' is a list, expected one number", name);
    return taken.count == 1 ? taken.values : otherwise;
}

int64_t bv_take_int(bv_lowering *l, const char *name, int64_t otherwise) {
    return *(const int64_t *)take_one(l, name, BEVEL_ATTRIBUTE_INTS, &otherwise);
}

float bv_take_float(bv_lowering *l, const char *name, float otherwise) {
    return *(const float *)take_one(l, name, BEVEL_ATTRIBUTE_FLOATS, &otherwise);
}

const char *bv_take_text(bv_lowering *l, const char *name, const char *otherwise) {
    return take_one(l, name, BEVEL_ATTRIBUTE_TEXT, otherwise);
}

/* What a rule did not take, it did not understand. */
static void lower_by(bv_lowering *l, const bv_lowering_rule *rule) {
    for (int i = 0; i < rule->fewest_inputs; i++)
        if (!l->node.inputs[i])
            BV_LOWERING_FAIL(l, "its input %d is missing", i);
    if (rule->most_outputs && l->node.output_count > rule->most_outputs)
        BV_LOWERING_FAIL(l, "it has %d outputs, and only %d are supported", l->node.output_count,
                         rule->most_outputs);
    if (l->status == BEVEL_OK)
        rule->lower(l);
    if (l->node.attribute_count > 0)
        BV_LOWERING_FAIL(l, "the attribute '%.100s' is not supported", l->node.attributes->name);
}

bevel_status bv_lower(bv_lowering *l, const bv_lowering_rule *rule) {
    if (rule)
        lower_by(l, rule);
    else
        bv_lower_as_is(l);
    return bv_blame(l->reader->context, l->status, l->kind, l->is_blamed ? NULL : l->node.name);
}
