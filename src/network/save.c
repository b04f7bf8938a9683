/* bevel_network_save. file.h has the format. */
#include <stdio.h>

#include "io/format.h"
#include "io/save.h"
#include "network/file.h"
#include "network/kind.h"

/* Smaller spans, and any that need padding, are copied into the first weights tensor. */
enum { FEWEST_BYTES_OF_OWN_TENSOR = 16 << 10 };

typedef struct file_place {
    int64_t tensor, offset;
} file_place;

typedef struct network_writer {
    const bevel_network *network;
    bv_constant_list constants;
    file_place *places; /* by span */
    bevel_named_tensor *tensors;
    int64_t *tensor_bytes, tensor_count;
    const bv_node_kind **kinds;
    int64_t kind_count;
    int64_t *edge_places, stacked; /* by an edge's id, its place on the stack of edges */
    uint8_t *bytes;                /* NULL while it only measures */
    int64_t length;
} network_writer;

/* ---- The description ---- */

static void put_byte(network_writer *w, uint8_t byte) {
    if (w->bytes)
        w->bytes[w->length] = byte;
    w->length++;
}

static void put_number(network_writer *w, int64_t number) {
    uint64_t rest = (uint64_t)number << 1 ^ (number < 0 ? UINT64_MAX : 0);
    for (; rest >= 0x80; rest >>= 7)
        put_byte(w, (uint8_t)(rest | 0x80));
    put_byte(w, (uint8_t)rest);
}

static void put_text(network_writer *w, const char *text) {
    for (; text && *text; text++)
        put_byte(w, (uint8_t)*text);
    put_byte(w, 0);
}

static void put_type(network_writer *w, bevel_dtype dtype) {
    put_number(w, dtype.code);
    put_number(w, dtype.bits);
}

static void push(network_writer *w, const bv_edge *edge) {
    w->edge_places[edge->id] = w->stacked++;
}

static void put_edge(network_writer *w, const bv_edge *edge) {
    put_number(w, edge ? w->edge_places[edge->id] : -1);
}

static void put_new_edges(network_writer *w, bv_edge *const *edges, int64_t count) {
    put_number(w, count);
    for (int64_t i = 0; i < count; i++) {
        put_text(w, edges[i]->name);
        push(w, edges[i]);
    }
}

static void put_edges(network_writer *w, bv_edge *const *edges, int64_t count) {
    put_number(w, count);
    for (int64_t i = 0; i < count; i++)
        put_edge(w, edges[i]);
}

static void put_constant(network_writer *w, const bv_edge *edge) {
    const bv_view *view = edge->constant;
    const int64_t span = w->constants.span_of_edge[edge->id];
    put_text(w, edge->name);
    put_type(w, bv_dtype_of(view->type));
    put_number(w, w->places[span].tensor);
    put_number(w, w->places[span].offset + (view->data - w->constants.spans[span].begin));
    put_number(w, view->ndim);
    for (int d = 0; d < view->ndim; d++)
        put_number(w, view->shape[d]);
    for (int d = 0; d < view->ndim; d++)
        put_number(w, view->strides[d] / bv_type_size(view->type));
    push(w, edge);
}

static void put_port(network_writer *w, const bevel_port *port) {
    put_text(w, port->name);
    put_type(w, port->dtype);
    put_number(w, port->ndim);
    for (int d = 0; d < port->ndim; d++) {
        put_number(w, port->shape[d]);
        put_text(w, port->size_names[d]);
    }
}

/* Lists it if it is new. */
static int64_t index_of_kind(network_writer *w, const bv_node_kind *kind) {
    int64_t index = 0;
    while (index < w->kind_count && w->kinds[index] != kind)
        index++;
    if (index == w->kind_count)
        w->kinds[w->kind_count++] = kind;
    return index;
}

// NOLINTBEGIN(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static void put_nodes(network_writer *w, const bv_graph *graph);

static void put_subgraph(network_writer *w, const bv_graph *graph) {
    const int64_t outer = w->stacked;
    put_new_edges(w, graph->inputs.edges, graph->inputs.count);
    put_nodes(w, graph);
    put_edges(w, graph->outputs.edges, graph->outputs.count);
    w->stacked = outer;
}

static void put_attribute(network_writer *w, const bevel_attribute *attribute) {
    put_text(w, attribute->name);
    put_number(w, attribute->type);
    if (attribute->type == BV_ATTRIBUTE_GRAPH) {
        put_subgraph(w, attribute->values);
    } else if (attribute->type == BEVEL_ATTRIBUTE_TEXT) {
        put_text(w, attribute->values);
    } else {
        put_number(w, attribute->count);
        for (int64_t i = 0; i < attribute->count; i++)
            put_number(w, attribute->type == BEVEL_ATTRIBUTE_INTS
                              ? ((const int64_t *)attribute->values)[i]
                              : bv_float_bits(((const float *)attribute->values)[i]));
    }
}

static void put_nodes(network_writer *w, const bv_graph *graph) {
    int64_t count = 0;
    for (const bv_node *node = graph->first; node; node = node->next)
        count++;
    put_number(w, count);
    for (const bv_node *node = graph->first; node; node = node->next) {
        put_number(w, index_of_kind(w, node->kind));
        put_text(w, node->name);
        put_edges(w, node->inputs, node->input_count);
        put_number(w, node->attribute_count);
        for (int i = 0; i < node->attribute_count; i++)
            put_attribute(w, &node->attributes[i]);
        put_new_edges(w, node->outputs, node->output_count);
    }
}
// NOLINTEND(misc-no-recursion)

static void put_report(network_writer *w) {
    const bevel_network *network = w->network;
    const int64_t error_count = network->errors ? network->graph.outputs.count : 0;
    put_number(w, network->layer_count);
    for (int64_t i = 0; i < network->layer_count; i++) {
        const bevel_network_layer *layer = &network->layers[i];
        put_text(w, layer->name);
        put_text(w, layer->kind);
        put_text(w, layer->form);
        put_text(w, layer->reason);
        put_number(w, bv_float_bits(layer->local_error));
        put_number(w, bv_float_bits(layer->error));
    }
    put_number(w, error_count);
    for (int64_t i = 0; i < error_count; i++)
        put_number(w, bv_float_bits(network->errors[i]));
}

static void put_description(network_writer *w) {
    const bv_graph *graph = &w->network->graph;
    w->length = w->stacked = 0;
    put_number(w, w->tensor_count);
    put_number(w, w->kind_count);
    for (int64_t i = 0; i < w->kind_count; i++)
        put_text(w, w->kinds[i]->name);
    put_number(w, w->constants.count);
    for (int64_t i = 0; i < w->constants.count; i++)
        put_constant(w, w->constants.edges[i]);
    put_number(w, graph->inputs.count);
    for (int64_t i = 0; i < graph->inputs.count; i++) {
        put_port(w, &w->network->inputs[i]);
        push(w, graph->inputs.edges[i]);
    }
    put_nodes(w, graph);
    put_number(w, graph->outputs.count);
    for (int64_t i = 0; i < graph->outputs.count; i++) {
        put_port(w, &w->network->outputs[i]);
        put_edge(w, graph->outputs.edges[i]);
    }
    if (w->network->layer_count > 0)
        put_report(w);
    while (w->length % BV_CACHE_LINE != 0) /* so that a tool may put the tensors in any order */
        put_byte(w, 0);
}

static bevel_status describe(bevel_context *context, network_writer *w) {
    const int64_t edges = w->network->edge_count; /* each node has one of its own */
    BV_TRY(bv_scratch_take(context, edges, sizeof(bv_node_kind *), &w->kinds));
    BV_TRY(bv_scratch_take_zeroed(context, edges, sizeof *w->edge_places, &w->edge_places));
    put_nodes(w, &w->network->graph); /* finds the kinds */
    put_description(w);               /* measures */
    BV_TRY(bv_scratch_take(context, w->length, 1, &w->bytes));
    put_description(w);
    return BEVEL_OK;
}

/* ---- The tensors ---- */

static bevel_status add_weights(bevel_context *context, network_writer *w, const char *data,
                                int64_t bytes) {
    char *name;
    const int64_t index = w->tensor_count++;
    BV_TRY(bv_scratch_take(context, BV_WEIGHTS_NAME_SIZE, 1, &name));
    snprintf(name, BV_WEIGHTS_NAME_SIZE, BV_WEIGHTS_TENSOR, index);
    w->tensor_bytes[index] = bytes;
    w->tensors[index] = (bevel_named_tensor){
        name, bevel_dense((char *)data, BEVEL_UINT8, 1, &w->tensor_bytes[index])};
    return BEVEL_OK;
}

static bevel_status place_weights(bevel_context *context, network_writer *w) {
    const int64_t count = w->constants.span_count;
    const bv_weights_span *spans = w->constants.spans;
    BV_TRY(bv_scratch_take(context, count, sizeof *w->places, &w->places));
    BV_TRY(bv_scratch_take(context, count + 2, sizeof *w->tensors, &w->tensors));
    BV_TRY(bv_scratch_take(context, count + 2, sizeof *w->tensor_bytes, &w->tensor_bytes));
    BV_TRY(add_weights(context, w, NULL, 0));
    for (int64_t i = 0; i < count; i++) {
        const int64_t bytes = spans[i].end - spans[i].begin;
        if (bytes >= FEWEST_BYTES_OF_OWN_TENSOR && bytes % BV_CACHE_LINE == 0) {
            w->places[i] = (file_place){w->tensor_count, 0};
            BV_TRY(add_weights(context, w, spans[i].begin, bytes));
        } else {
            w->places[i] = (file_place){0, w->tensor_bytes[0]};
            w->tensor_bytes[0] += bv_round_up(bytes, BV_CACHE_LINE);
        }
    }
    char *pool;
    BV_TRY(bv_scratch_take_zeroed(context, w->tensor_bytes[0], 1, &pool));
    w->tensors[0].tensor.data = pool;
    for (int64_t i = 0; i < count; i++)
        if (w->places[i].tensor == 0 && spans[i].end > spans[i].begin)
            memcpy(pool + w->places[i].offset, spans[i].begin, spans[i].end - spans[i].begin);
    return BEVEL_OK;
}

static bool belongs_to_network(const bevel_file *old, const char *name, bool is_tensor) {
    return bv_starts_with(name,
                          is_tensor ? BV_NETWORK_TENSORS : bv_file_kind_key(BV_FILE_OF_NETWORK));
}

bevel_status bv_network_contents(bevel_context *context, const bevel_network *network,
                                 bv_file_contents *contents) {
    network_writer w = {network};
    if (network->file) /* new checksums must not vouch for a damaged table */
        BV_TRY(bevel_file_verify(context, network->file, NULL));
    BV_TRY(bv_list_constants(context, network, &w.constants));
    BV_TRY(place_weights(context, &w));
    BV_TRY(describe(context, &w));
    int64_t *length = &w.tensor_bytes[w.tensor_count];
    *length = w.length;
    w.tensors[w.tensor_count] =
        (bevel_named_tensor){BV_DESCRIPTION_TENSOR, bevel_dense(w.bytes, BEVEL_UINT8, 1, length)};
    *contents = (bv_file_contents){.tensors = w.tensors, .tensor_count = w.tensor_count + 1};
    return BEVEL_OK;
}

bevel_status bevel_network_save(bevel_context *context, const bevel_network *network,
                                const char *path) {
    static const bv_save_rules rules = {BV_FILE_OF_NETWORK, belongs_to_network, NULL};
    bv_file_contents contents;
    BV_CALL(context);
    BV_TRY(bv_require(context, network, "network"));
    BV_TRY(bv_network_contents(context, network, &contents));
    const bevel_metadata version = {bv_file_kind_key(BV_FILE_OF_NETWORK), BV_NETWORK_VERSION};
    contents.metadata = &version;
    contents.metadata_count = 1;
    return bv_save(context, path, &contents, &rules);
}
