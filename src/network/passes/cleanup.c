/* Bypasses nodes that change nothing, and merges equal nodes and equal small constants. Exporters
 * repeat shape and mask arithmetic in every layer, and patterns rely on one edge for each value. */
#include <math.h>

#include "core/call.h"
#include "core/numbers.h"
#include "network/nodes/elementwise.h"
#include "network/passes/passes.h"

enum { MOST_KEY_BYTES = 1024, MOST_MERGED_ELEMENTS = 16 };

typedef struct facts {
    bv_edge *replacement; /* or NULL */
    bv_type type;         /* or 0 */
    bool is_seen;         /* for a constant */
} facts;

typedef struct cleaner {
    bevel_context *context;
    bevel_network *network;
    facts *edges;   /* by id */
    bv_names known; /* nodes and constants, by their keys */
} cleaner;

/* ---- Keys ---- */

typedef struct key {
    int64_t length; /* past the most, there is no key */
    char bytes[MOST_KEY_BYTES];
} key;

static void append(key *k, const void *bytes, int64_t count) {
    if (k->length + count <= MOST_KEY_BYTES && count > 0)
        memcpy(k->bytes + k->length, bytes, count);
    k->length += count;
}

static void append_number(key *k, int64_t number) { append(k, &number, sizeof number); }

/* Gives the first item that had this key. */
static bevel_status intern(cleaner *c, const key *k, void *item, void **first) {
    *first = k->length <= MOST_KEY_BYTES ? bv_named_item(&c->known, k->bytes, k->length) : item;
    if (*first)
        return BEVEL_OK;
    char *kept;
    *first = item;
    BV_TRY(bv_scratch_take(c->context, k->length, 1, &kept));
    return bv_set_named_item(c->context, &c->context->scratch, &c->known,
                             memcpy(kept, k->bytes, k->length), k->length, item);
}

static bevel_status merge_constant(cleaner *c, bv_edge *edge) {
    const bv_view *v = edge->constant;
    c->edges[edge->id] = (facts){.type = v->type, .is_seen = true};
    if (v->count > MOST_MERGED_ELEMENTS || !bv_is_dense(v))
        return BEVEL_OK;
    key k;
    k.length = 0;
    append_number(&k, v->type);
    append_number(&k, v->ndim);
    append(&k, v->shape, v->ndim * (int64_t)sizeof *v->shape);
    append(&k, v->data, v->count * bv_type_size(v->type));
    void *first;
    BV_TRY(intern(c, &k, edge, &first));
    c->edges[edge->id].replacement = first == edge ? NULL : first;
    return BEVEL_OK;
}

/* The graph is in the key, since a subgraph's edges cannot be seen from outside it. */
static bevel_status merge_node(cleaner *c, const bv_graph *graph, bv_node *node) {
    if (node->kind->is_random)
        return BEVEL_OK;
    key k;
    k.length = 0;
    append_number(&k, (intptr_t)graph);
    append_number(&k, (intptr_t)node->kind);
    append_number(&k, node->output_count);
    append_number(&k, node->input_count);
    for (int i = 0; i < node->input_count; i++)
        append_number(&k, node->inputs[i] ? node->inputs[i]->id : -1);
    for (const bevel_attribute *a = node->attributes; a < node->attributes + node->attribute_count;
         a++) {
        if (a->type == BV_ATTRIBUTE_GRAPH)
            return BEVEL_OK;
        append(&k, a->name, (int64_t)strlen(a->name) + 1);
        append_number(&k, a->count);
        append(&k, a->values,
               a->type == BEVEL_ATTRIBUTE_TEXT
                   ? (int64_t)strlen(a->values) + 1
                   : a->count * (a->type == BEVEL_ATTRIBUTE_INTS ? 8 : 4));
    }
    void *found;
    BV_TRY(intern(c, &k, node, &found));
    const bv_node *first = found;
    for (int i = 0; i < node->output_count && first != node; i++)
        c->edges[node->outputs[i]->id].replacement = first->outputs[i];
    return BEVEL_OK;
}

/* ---- Types, as far as they show which casts change nothing ---- */

/* Each word of the list has a space on either side. */
static bool is_among(const bv_node *node, const char *kinds) {
    const char *name = node->kind->name;
    for (const char *at = strstr(kinds, name); at; at = strstr(at + 1, name))
        if (at[-1] == ' ' && at[strlen(name)] == ' ')
            return true;
    return false;
}

static bv_type input_type(const cleaner *c, const bv_node *node, int index) {
    return c->edges[node->inputs[index]->id].type;
}

/* Of the first output. */
static bv_type result_type(const cleaner *c, const bv_node *node) {
    if (is_among(node, " Add Sub Mul Div Mod Min Max Sum MatMul Concat "))
        return input_type(c, node, input_type(c, node, 0) ? 0 : node->input_count - 1);
    if (is_among(node,
                 " Reshape Unsqueeze Gather Transpose Slice Squeeze Flatten Expand Split Tile Pad "
                 "Identity Conv ConvTranspose DeformConv Gemm Einsum"
                 " MaxPool AveragePool GlobalAveragePool Resize GridSample Relu LeakyRelu Clip "
                 "Gelu Sigmoid HardSigmoid HardSwish Tanh Erf Exp Log Sin Cos Pow Sqrt"
                 " Reciprocal Neg Abs Floor Ceil Softmax LayerNormalization RMSNormalization "
                 "BatchNormalization InstanceNormalization ReduceMean ReduceSum ReduceMax CumSum"
                 " Range Trilu GatherElements GatherND ScatterND "))
        return input_type(c, node, 0);
    if (is_among(node, " Where CastLike "))
        return input_type(c, node, 1);
    if (is_among(node, " Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf "))
        return BV_BOOL;
    if (is_among(node, " Not And Or "))
        return input_type(c, node, 0);
    if (is_among(node, " Shape Size "))
        return BV_I64;
    return bv_is_kind(node, "Cast") ? bv_cast_type(bv_int_attribute(node, "to", 0)) : 0;
}

/* ---- Nodes that change nothing ---- */

/* Adding a float 0 is no such node: it turns -0 into 0. */
static bool is_neutral(const cleaner *c, const bv_node *node, int index) {
    const bv_view *v = node->inputs[index]->constant;
    if (!v || v->ndim != 0 || v->type == BV_BOOL || v->type != input_type(c, node, 1 - index))
        return false;
    const double number = bv_load_number(v->type, v->data);
    if (bv_is_kind(node, "Mul") || bv_is_kind(node, "Div"))
        return number == 1;
    return number == 0 && (!(v->type & BV_FLOATS) || !signbit(number) == bv_is_kind(node, "Sub"));
}

/* The input that is its result too, or NULL. */
static bv_edge *unchanged_input(const cleaner *c, const bv_node *node, bv_type type) {
    if (bv_is_kind(node, "Identity") ||
        (is_among(node, " Cast CastLike ") && type && type == input_type(c, node, 0)))
        return node->inputs[0];
    if (is_among(node, " Add Sub Mul Div ") && is_neutral(c, node, 1))
        return node->inputs[0];
    return is_among(node, " Add Mul ") && is_neutral(c, node, 0) ? node->inputs[1] : NULL;
}

/* ---- The walk ---- */

static bevel_status replace(cleaner *c, bv_edge **use) {
    if (!*use)
        return BEVEL_OK;
    const facts *f = &c->edges[(*use)->id];
    if ((*use)->constant && !f->is_seen)
        BV_TRY(merge_constant(c, *use));
    if (f->replacement)
        bv_redirect(c->network, use, f->replacement);
    return BEVEL_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static bevel_status clean(cleaner *c, bv_graph *graph) {
    for (bv_node *node = graph->first; node; node = node->next) {
        for (int i = 0; i < node->input_count; i++)
            BV_TRY(replace(c, &node->inputs[i]));
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                BV_TRY(clean(c, bv_subgraph_at(node, i)));
        facts *result = &c->edges[node->outputs[0]->id];
        result->type = result_type(c, node);
        result->replacement = unchanged_input(c, node, result->type);
        if (!result->replacement)
            BV_TRY(merge_node(c, graph, node));
    }
    for (int64_t i = 0; i < graph->outputs.count; i++)
        BV_TRY(replace(c, &graph->outputs.edges[i]));
    return BEVEL_OK;
}

/* Subgraphs use the edges around them, so one walk from the main graph takes in them all. */
bevel_status bv_clean_up(bevel_context *context, bevel_network *network, bv_graph *graph) {
    if (graph->depth > 0)
        return BEVEL_OK;
    BV_CALL(context);
    cleaner c = {context, network};
    BV_TRY(bv_scratch_take_zeroed(context, network->edge_count, sizeof *c.edges, &c.edges));
    for (int64_t i = 0; i < graph->inputs.count; i++)
        BV_TRY(bv_type_of(context, network->inputs[i].dtype, network->inputs[i].name, BV_ANY,
                          &c.edges[graph->inputs.edges[i]->id].type));
    return clean(&c, graph);
}
