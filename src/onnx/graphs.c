/* Builds the network's graph from the file's: resolves names in their scopes, puts each node after
 * those that it needs, and inlines local functions. */
#include <stdio.h>

#include "onnx/lowering.h"

enum {
    MOST_ATTRIBUTES = 64,
    MOST_INLINED_BYTES = 256 << 20,
};

/* Values of AttributeProto.AttributeType. */
enum { FLOAT = 1, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, SPARSE_TENSOR = 11 };

/* A graph, or one call of a function. */
typedef struct scope {
    struct scope *outer;              /* whose names it sees too */
    const struct function_call *call; /* that it is in, if any */
    bv_graph *graph;
    int64_t opset;
    bv_names names; /* of bindings */
} scope;

typedef struct function_call {
    const bv_onnx_function *function;
    const bv_onnx_node *node;
    scope *caller;
} function_call;

/* A node of the file, in a depth-first search that keeps its stack in these. */
typedef struct visit {
    const bv_onnx_node *node;
    scope *scope;
    enum { WAITING, STARTED, DONE } state;
    int64_t inputs_seen;
    struct visit *consumer;
} visit;

/* What a name stands for. Its edge is made when it is first needed, so unused weights cost nothing.
 */
typedef struct binding {
    bv_edge *edge; /* stays NULL for a function's input that is left out */
    const bv_onnx_tensor *tensor;
    const bv_onnx_sparse_tensor *sparse_tensor;
    visit *producer;
} binding;

static bevel_status take(bv_onnx_reader *r, int64_t count, int64_t item_size, void *pointer) {
    return bv_proto_take(&r->file, count, item_size, pointer);
}

/* ---- Names ---- */

static binding *find_here(const scope *s, const char *name) {
    return bv_named_item(&s->names, name, (int64_t)strlen(name));
}

static binding *find(const scope *s, const char *name) {
    binding *found = NULL;
    for (; s && !found; s = s->outer)
        found = find_here(s, name);
    return found;
}

static bevel_status bind(bv_onnx_reader *r, scope *s, const char *name, binding given) {
    binding *copy;
    if (find_here(s, name))
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "'%.100s' is defined twice", name);
    BV_TRY(take(r, 1, sizeof *copy, &copy));
    *copy = given;
    return bv_set_named_item(r->context, &r->file.memory, &s->names, name, (int64_t)strlen(name),
                             copy);
}

static bevel_status bind_initializers(bv_onnx_reader *r, scope *s, const bv_onnx_graph *graph) {
    for (int64_t i = 0; i < graph->initializer.count; i++) {
        const bv_onnx_tensor *tensor = &graph->initializer.items[i];
        BV_TRY(bind(r, s, tensor->name, (binding){.tensor = tensor}));
    }
    for (int64_t i = 0; i < graph->sparse_initializer.count; i++) {
        const bv_onnx_sparse_tensor *tensor = &graph->sparse_initializer.items[i];
        if (tensor->values)
            BV_TRY(bind(r, s, tensor->values->name, (binding){.sparse_tensor = tensor}));
    }
    return BEVEL_OK;
}

// NOLINTBEGIN(misc-no-recursion): build_node bounds the depth

static bevel_status build_in_order(bv_onnx_reader *r, visit *last);

/* `user` is the node that needs it, or NULL for an output. */
static bevel_status resolve(bv_onnx_reader *r, const scope *s, const char *name,
                            const bv_onnx_node *user, bv_edge **edge) {
    binding *b = find(s, name);
    if (!b && !user)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "the output '%.100s' is not defined", name);
    if (!b)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "%.100s '%.100s': its input '%.100s' is not defined", user->op_type,
                       bv_onnx_name_of(user), name);
    if (b->producer)
        BV_TRY(build_in_order(r, b->producer));
    else if (!b->edge && b->tensor)
        BV_TRY(bv_onnx_constant(r, b->tensor, name, &b->edge));
    else if (!b->edge && b->sparse_tensor)
        BV_TRY(bv_onnx_sparse_constant(r, b->sparse_tensor, name, &b->edge));
    if (b->producer && !b->edge)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "%.100s '%.100s': its output '%.100s' is not supported",
                       b->producer->node->op_type, bv_onnx_name_of(b->producer->node), name);
    *edge = b->edge;
    return BEVEL_OK;
}

static bevel_status resolve_output(bv_onnx_reader *r, const scope *s, const char *name,
                                   bv_edge **edge) {
    BV_TRY(resolve(r, s, name, NULL, edge));
    return *edge ? BEVEL_OK
                 : BV_FAIL(r->context, BEVEL_ERROR_VALUE, "the output '%.100s' is left out", name);
}

/* ---- Lists of nodes ---- */

static bevel_status build_nodes(bv_onnx_reader *r, scope *s, const bv_onnx_nodes *nodes) {
    visit *visits;
    BV_TRY(take(r, nodes->count, sizeof *visits, &visits));
    for (int64_t i = 0; i < nodes->count; i++) {
        const bv_onnx_node *node = &nodes->items[i];
        visits[i] = (visit){node, s};
        for (int64_t j = 0; j < node->output.count; j++)
            if (*node->output.items[j])
                BV_TRY(
                    bv_blame(r->context,
                             bind(r, s, node->output.items[j], (binding){.producer = &visits[i]}),
                             node->op_type, bv_onnx_name_of(node)));
    }
    for (int64_t i = 0; i < nodes->count; i++)
        BV_TRY(build_in_order(r, &visits[i]));
    return BEVEL_OK;
}

/* `owner` has the names that it may use, and `parent` has its node. Functions set them apart. */
static bevel_status build_subgraph(bv_onnx_reader *r, scope *owner, const bv_graph *parent,
                                   const bv_onnx_graph *body, bv_graph **graph) {
    if (parent->depth == BV_MOST_NESTING)
        return BV_FAIL(r->context, BEVEL_ERROR_OVERFLOW, "subgraphs nest more than %d deep",
                       BV_MOST_NESTING);
    BV_TRY(bv_network_take(r->context, r->network, 1, sizeof **graph, graph));
    (*graph)->depth = parent->depth + 1;
    scope s = {owner, owner->call, *graph, owner->opset};
    bv_edge *edge;
    BV_TRY(bind_initializers(r, &s, body));
    for (int64_t i = 0; i < body->input.count; i++) {
        const char *name = body->input.items[i].name;
        const binding *known = find_here(&s, name);
        if (known && !known->edge) /* an initializer */
            continue;
        BV_TRY(bv_new_edge(r->context, r->network, name, &edge));
        BV_TRY(bv_append_input(r->context, r->network, *graph, edge));
        BV_TRY(bind(r, &s, name, (binding){edge}));
    }
    BV_TRY(build_nodes(r, &s, &body->node));
    for (int64_t i = 0; i < body->output.count; i++) {
        BV_TRY(resolve_output(r, &s, body->output.items[i].name, &edge));
        BV_TRY(bv_append_output(r->context, r->network, *graph, edge));
    }
    return BEVEL_OK;
}

/* ---- Attributes ---- */

static const bv_onnx_attribute *named(const bv_onnx_attributes *list, const char *name) {
    for (int64_t i = 0; i < bv_min(list->count, MOST_ATTRIBUTES); i++)
        if (strcmp(list->items[i].name, name) == 0)
            return &list->items[i];
    return NULL;
}

/* Follows references to the attributes of calls, and moves *s to where the value was written. NULL
 * if the call leaves it out and there is no default. */
static const bv_onnx_attribute *dereference(const bv_onnx_attribute *attribute, scope **s) {
    const function_call *call = (*s)->call;
    if (!*attribute->ref_attr_name)
        return attribute;
    if (!call)
        return NULL;
    scope *caller = call->caller;
    const bv_onnx_attribute *given = named(&call->node->attribute, attribute->ref_attr_name);
    if (given && (given = dereference(given, &caller))) {
        *s = caller;
        return given;
    }
    return named(&call->function->attribute_proto, attribute->ref_attr_name);
}

/* The graph has a list of strings as one text, with commas. */
static bevel_status join(bv_onnx_reader *r, const bv_proto_texts *texts, const void **joined) {
    int64_t size = 1;
    char *end;
    for (int64_t i = 0; i < texts->count; i++)
        size += (int64_t)strlen(texts->items[i]) + 1;
    BV_TRY(take(r, size, 1, &end));
    *joined = end;
    for (int64_t i = 0; i < texts->count; i++) {
        const int length = snprintf(end, size, "%s%s", i ? "," : "", texts->items[i]);
        end += length;
        size -= length;
    }
    return BEVEL_OK;
}

static bevel_status convert(bv_lowering *l, scope *owner, const bv_onnx_attribute *from,
                            bevel_attribute *to) {
    bv_onnx_reader *r = l->reader;
    bv_edge *edge;
    bv_graph *graph;
    if (from->type == FLOAT || from->type == INT) {
        to->type = from->type == INT ? BEVEL_ATTRIBUTE_INTS : BEVEL_ATTRIBUTE_FLOATS;
        to->values = from->type == INT ? (const void *)&from->i : &from->f;
    } else if (from->type == FLOATS) {
        *to = (bevel_attribute){to->name, BEVEL_ATTRIBUTE_FLOATS, from->floats.count,
                                from->floats.items};
    } else if (from->type == INTS) {
        *to = (bevel_attribute){to->name, BEVEL_ATTRIBUTE_INTS, from->ints.count, from->ints.items};
    } else if (from->type == STRING || from->type == STRINGS) {
        *to = (bevel_attribute)BV_TEXT(to->name, from->s);
        if (from->type == STRINGS)
            return join(r, &from->strings, &to->values);
    } else if (from->type == TENSOR ? from->t != NULL
                                    : from->type == SPARSE_TENSOR && from->sparse_tensor) {
        BV_TRY(from->type == TENSOR
                   ? bv_onnx_constant(r, from->t, l->node.name, &edge)
                   : bv_onnx_sparse_constant(r, from->sparse_tensor, l->node.name, &edge));
        *to = (bevel_attribute){to->name, BV_ATTRIBUTE_TENSOR, 1, edge};
    } else if (from->type == GRAPH && from->g) {
        BV_TRY(build_subgraph(r, owner, l->graph, from->g, &graph));
        *to = (bevel_attribute){to->name, BV_ATTRIBUTE_GRAPH, 1, graph};
    } else {
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "%.100s '%.100s': the attribute '%.100s' has no value of a supported type",
                       l->kind, l->node.name, to->name);
    }
    return BEVEL_OK;
}

/* ---- Nodes ---- */

/* Bounds the time that functions take, whose names and attributes may be of any length. */
static bevel_status count_inlined(bv_lowering *l, const bv_proto_header *message) {
    if ((l->reader->inlined_bytes += message->bytes) <= MOST_INLINED_BYTES)
        return BEVEL_OK;
    return BV_FAIL(l->reader->context, BEVEL_ERROR_OVERFLOW,
                   "%.100s '%.100s': inlining functions takes more than %d MiB", l->kind,
                   l->node.name, MOST_INLINED_BYTES >> 20);
}

static bevel_status build_operator(bv_lowering *l, scope *s, const bv_onnx_node *node) {
    BV_TRY(
        take(l->reader, node->attribute.count + 2, sizeof(bevel_attribute), &l->node.attributes));
    for (int64_t i = 0; i < node->attribute.count; i++) {
        scope *owner = s;
        const bv_onnx_attribute *value = dereference(&node->attribute.items[i], &owner);
        bevel_attribute attribute = {node->attribute.items[i].name, .count = 1};
        if (!value)
            continue;
        if (value != &node->attribute.items[i])
            BV_TRY(count_inlined(l, &value->header));
        BV_TRY(convert(l, owner, value, &attribute));
        bv_give_attribute(l, attribute);
    }
    return bv_lower(l, bv_find_lowering(node, s->opset));
}

static bevel_status inline_call(bv_lowering *l, const function_call *call) {
    bv_onnx_reader *r = l->reader;
    const bv_onnx_function *function = call->function;
    BV_TRY(count_inlined(l, &function->header));
    if (l->node.input_count > function->input.count ||
        l->node.output_count > function->output.count)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "%.100s '%.100s': it has more inputs or outputs than its function", l->kind,
                       l->node.name);
    scope s = {NULL, call, l->graph, bv_onnx_opset_of(&function->opset_import, l->opset)};
    for (int64_t i = 0; i < function->input.count; i++)
        BV_TRY(bind(r, &s, function->input.items[i],
                    (binding){i < l->node.input_count ? l->node.inputs[i] : NULL}));
    BV_TRY(build_nodes(r, &s, &function->node));
    for (int i = 0; i < l->node.output_count; i++)
        BV_TRY(resolve_output(r, &s, function->output.items[i], &l->node.outputs[i]));
    return BEVEL_OK;
}

static bevel_status name_outputs(bv_lowering *l, const scope *s, const bv_onnx_node *node) {
    for (int i = 0; i < l->node.output_count; i++) {
        const char *name = node->output.items[i];
        bv_edge *edge = l->node.outputs[i];
        if (!*name || !edge)
            continue;
        find_here(s, name)->edge = edge;
        if (!*edge->name)
            BV_TRY(bv_network_text(l->reader->context, l->reader->network, name,
                                   (int64_t)strlen(name), &edge->name));
    }
    return BEVEL_OK;
}

static int64_t count_to_last_named(const bv_proto_texts *names) {
    int64_t count = names->count;
    while (count > 0 && !*names->items[count - 1])
        count--;
    return count;
}

static bevel_status build_node(bv_onnx_reader *r, scope *s, const bv_onnx_node *node) {
    const int64_t inputs = count_to_last_named(&node->input);
    const int64_t outputs = count_to_last_named(&node->output);
    if (bv_max(inputs, outputs) > BV_MOST_NODE_OPERANDS || node->attribute.count > MOST_ATTRIBUTES)
        return BV_FAIL(r->context, BEVEL_ERROR_OVERFLOW,
                       "%.100s '%.100s': it has too many inputs, outputs or attributes",
                       node->op_type, bv_onnx_name_of(node));
    if (r->depth == BV_ONNX_MOST_DEPTH)
        return BV_FAIL(r->context, BEVEL_ERROR_OVERFLOW,
                       "%.100s '%.100s': subgraphs and functions nest more than %d deep",
                       node->op_type, bv_onnx_name_of(node), BV_ONNX_MOST_DEPTH);
    if (outputs == 0) /* so it has no effect */
        return BEVEL_OK;
    bv_lowering l = {
        r,        s->graph,      BEVEL_OK,
        s->opset, node->op_type, {NULL, bv_onnx_name_of(node), (int)inputs, (int)outputs}};
    BV_TRY(take(r, bv_max(inputs, BV_LOWERING_OPERANDS), sizeof(bv_edge *), &l.node.inputs));
    BV_TRY(take(r, bv_max(outputs, BV_LOWERING_OPERANDS), sizeof(bv_edge *), &l.node.outputs));
    r->depth++;
    for (int64_t i = 0; i < inputs; i++)
        if (*node->input.items[i])
            BV_TRY(resolve(r, s, node->input.items[i], node, &l.node.inputs[i]));
    const function_call call = {bv_onnx_find_function(r, node), node, s};
    BV_TRY(call.function ? inline_call(&l, &call) : build_operator(&l, s, node));
    r->depth--;
    return name_outputs(&l, s, node);
}

static bevel_status start(bv_onnx_reader *r, visit *v, visit *consumer) {
    if (v->state == STARTED)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "%.100s '%.100s': it depends on its own output, so the graph has a cycle",
                       v->node->op_type, bv_onnx_name_of(v->node));
    v->state = STARTED;
    v->consumer = consumer;
    return BEVEL_OK;
}

/* Builds a node, after any that it needs. Only what subgraphs capture is found by recursion. */
static bevel_status build_in_order(bv_onnx_reader *r, visit *last) {
    if (last->state == DONE)
        return BEVEL_OK;
    BV_TRY(start(r, last, NULL));
    for (visit *v = last; v;) {
        if (v->inputs_seen == v->node->input.count) {
            BV_TRY(build_node(r, v->scope, v->node));
            v->state = DONE;
            v = v->consumer;
            continue;
        }
        const binding *b = find(v->scope, v->node->input.items[v->inputs_seen++]);
        if (b && b->producer && b->producer->state != DONE) {
            BV_TRY(start(r, b->producer, v));
            v = b->producer;
        }
    }
    return BEVEL_OK;
}

// NOLINTEND(misc-no-recursion)

/* ---- The main graph's inputs and outputs ---- */

typedef struct declared_port {
    bevel_port port;
    bv_type type; /* 0 if it is not declared */
    int64_t shape[BEVEL_MAX_DIMS];
    const char *size_names[BEVEL_MAX_DIMS];
} declared_port;

static bevel_status read_port(bv_onnx_reader *r, const bv_onnx_value_info *info, bool is_input,
                              declared_port *p) {
    const bv_onnx_tensor_type *tensor = info->type ? info->type->tensor_type : NULL;
    const bv_onnx_shape *shape = tensor ? tensor->shape : NULL;
    *p = (declared_port){{info->name, .ndim = -1, .shape = p->shape, .size_names = p->size_names}};
    if (info->type && info->type->other_types.count > 0)
        return BV_FAIL(r->context, BEVEL_ERROR_TYPE,
                       "it is a sequence, a map or the like, and only tensors are supported");
    if (is_input || (tensor && tensor->elem_type)) {
        BV_TRY(bv_onnx_type_of(r->context, tensor ? tensor->elem_type : 0, &p->type));
        p->port.dtype = bv_dtype_of(p->type);
    }
    if (shape && shape->dim.count > BEVEL_MAX_DIMS)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "it has %" PRId64 " dimensions, expected up to %d", shape->dim.count,
                       BEVEL_MAX_DIMS);
    if (shape)
        p->port.ndim = (int32_t)shape->dim.count;
    for (int d = 0; shape && d < p->port.ndim; d++) {
        const bv_onnx_dimension *size = &shape->dim.items[d];
        p->shape[d] = size->header.fields & BV_ONNX_HAS_DIM_VALUE ? size->dim_value : -1;
        p->size_names[d] = *size->dim_param ? size->dim_param : NULL;
    }
    return BEVEL_OK;
}

static bevel_status cast(bv_onnx_reader *r, const char *name, bv_type type, bv_edge **edge) {
    bv_lowering l = {r, &r->network->graph, .node.name = name};
    *edge = BV_LOWER(&l, "Cast", BV_INPUTS(*edge),
                     BV_ATTRIBUTES(BV_INT("to", bv_onnx_data_type(type))));
    return l.status;
}

static bevel_status add_input(bv_onnx_reader *r, scope *s, const bv_onnx_value_info *info) {
    declared_port p;
    bv_edge *edge;
    const binding *known = find_here(s, info->name);
    if (known && !known->edge) /* an initializer, which older files list as inputs */
        return BEVEL_OK;
    BV_TRY(bv_blame(r->context, read_port(r, info, true, &p), "input", info->name));
    BV_TRY(bv_add_input(r->context, r->network, &p.port, &edge));
    if (p.type & BV_HALVES)
        BV_TRY(cast(r, info->name, BV_F32, &edge));
    return bind(r, s, info->name, (binding){edge});
}

static bevel_status add_output(bv_onnx_reader *r, const scope *s, const bv_onnx_value_info *info) {
    declared_port p;
    bv_edge *edge;
    BV_TRY(bv_blame(r->context, read_port(r, info, false, &p), "output", info->name));
    BV_TRY(resolve_output(r, s, info->name, &edge));
    if (p.type & BV_HALVES)
        BV_TRY(cast(r, info->name, p.type, &edge));
    return bv_add_output(r->context, r->network, &p.port, edge);
}

static bool computes_in_halves(const bv_onnx_graph *graph) {
    for (int64_t i = 0; i < graph->input.count; i++) {
        const bv_onnx_type *type = graph->input.items[i].type;
        if (type && type->tensor_type && bv_onnx_is_half(type->tensor_type->elem_type))
            return true;
    }
    for (int64_t i = 0; i < graph->initializer.count; i++) {
        const bv_onnx_tensor *tensor = &graph->initializer.items[i];
        if (tensor->dims.count > 1 && bv_onnx_is_half(tensor->data_type))
            return true;
    }
    return false;
}

bevel_status bv_onnx_build(bv_onnx_reader *r) {
    const bv_onnx_graph *graph = r->model->graph;
    scope s = {.graph = &r->network->graph, .opset = bv_onnx_opset_of(&r->model->opset_import, 0)};
    r->computes_in_halves = computes_in_halves(graph);
    BV_TRY(bind_initializers(r, &s, graph));
    for (int64_t i = 0; i < graph->input.count; i++)
        BV_TRY(add_input(r, &s, &graph->input.items[i]));
    BV_TRY(build_nodes(r, &s, &graph->node));
    for (int64_t i = 0; i < graph->output.count; i++)
        BV_TRY(add_output(r, &s, &graph->output.items[i]));
    return bv_onnx_finish_reads(r);
}
