/* Opening Bevel's own file. file.h has the format. */
#include <stdio.h>
#include <stdlib.h>

#include "io/file.h"
#include "io/kinds.h"
#include "memory/prefault.h"
#include "network/file.h"
#include "network/kind.h"

enum { LARGEST_VERIFIED_TABLE = 128 << 20, LIST_SIZE = BV_MESSAGE_SIZE - 300 };

typedef struct mapped_weights {
    char *data;
    int64_t bytes;
    bool is_read_whole; /* by every run; otherwise it holds only tables that Gather looks into */
} mapped_weights;

typedef struct network_loader {
    bevel_context *context;
    bevel_network *network;
    const bevel_file *file;
    bv_read_progress *progress;   /* only where the weights are copied */
    const char *begin, *at, *end; /* of a copy of the description */
    mapped_weights *weights;
    const char **kinds;
    bv_edge **stack;
    int64_t *weights_of_constant;
    int64_t weights_count, kind_count, constant_count, stacked;
} network_loader;

/* ---- Numbers and texts ---- */

static bevel_status refuse(const network_loader *l, const char *what) {
    return BV_FAIL(l->context, BEVEL_ERROR_VALUE, "its graph is damaged: byte %td has a bad %s",
                   l->at - l->begin, what);
}

static bevel_status take_number(network_loader *l, int64_t least, int64_t most, const char *what,
                                int64_t *number) {
    uint64_t zigzag = 0;
    *number = 0;
    for (int shift = 0; shift < 64 && l->at < l->end; shift += 7) {
        const uint8_t byte = (uint8_t)*l->at++;
        zigzag |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) {
            *number = (int64_t)(zigzag >> 1 ^ -(zigzag & 1));
            if (*number >= least && *number <= most)
                return BEVEL_OK;
            break;
        }
    }
    return refuse(l, what);
}

/* Each item takes a byte at least. */
static bevel_status take_count(network_loader *l, int64_t most, const char *what, int64_t *count) {
    return take_number(l, 0, bv_min(most, l->end - l->at), what, count);
}

static bevel_status take_text(network_loader *l, const char **text) {
    const char *nul = memchr(l->at, 0, l->end - l->at);
    *text = l->at;
    if (!nul)
        return refuse(l, "name");
    l->at = nul + 1;
    return BEVEL_OK;
}

static bevel_status take_type(network_loader *l, bevel_dtype *dtype) {
    int64_t code, bits;
    BV_TRY(take_number(l, 0, UINT8_MAX, "type", &code));
    BV_TRY(take_number(l, 0, UINT8_MAX, "type", &bits));
    *dtype = (bevel_dtype){(uint8_t)code, (uint8_t)bits, bits > 0};
    return BEVEL_OK;
}

/* ---- Edges ---- */

/* The stack has room for every edge that the description or a network can hold. */
static void push(network_loader *l, bv_edge *edge) { l->stack[l->stacked++] = edge; }

static bevel_status take_edge(network_loader *l, bool may_be_absent, bool is_looked_into,
                              bv_edge **edge) {
    int64_t place;
    BV_TRY(take_number(l, may_be_absent ? -1 : 0, l->stacked - 1, "edge", &place));
    *edge = place < 0 ? NULL : l->stack[place];
    if (place >= 0 && place < l->constant_count && !is_looked_into)
        l->weights[l->weights_of_constant[place]].is_read_whole = true;
    return BEVEL_OK;
}

static bevel_status take_layout(network_loader *l, const mapped_weights *weights, bv_type type,
                                const char *name, bv_view *view) {
    const int64_t size = bv_type_size(type);
    int64_t offset, ndim, shape[BEVEL_MAX_DIMS];
    BV_TRY(take_number(l, 0, weights->bytes, "offset", &offset));
    BV_TRY(take_number(l, 0, BEVEL_MAX_DIMS, "number of dimensions", &ndim));
    for (int d = 0; d < ndim; d++)
        BV_TRY(take_number(l, 0, INT64_MAX, "size", &shape[d]));
    BV_TRY(bv_view_of_shape(l->context, name, type, (int)ndim, shape, view));
    view->data = weights->data + offset;
    int64_t below = offset, above = weights->bytes - offset - size; /* the room that is left */
    for (int d = 0; d < ndim; d++) {
        int64_t stride;
        BV_TRY(take_number(l, -BV_MAX_BYTES / size, BV_MAX_BYTES / size, "stride", &stride));
        if (view->count == 0 || shape[d] == 1)
            continue;
        view->strides[d] = stride * size;
        int64_t *room = stride < 0 ? &below : &above;
        *room -= bv_min(bv_product(llabs(stride) * size, shape[d] - 1), bv_max(*room + 1, 0));
    }
    if ((view->count > 0 && (below < 0 || above < 0)) || (uintptr_t)view->data % size != 0)
        return BV_FAIL(l->context, BEVEL_ERROR_VALUE,
                       "the constant '%.100s' is unaligned, or lies outside its weights", name);
    return BEVEL_OK;
}

static bevel_status take_constant(network_loader *l) {
    const char *name;
    bevel_dtype dtype;
    bv_type type;
    bv_view view;
    bv_edge *edge;
    int64_t *index = &l->weights_of_constant[l->stacked];
    BV_TRY(take_text(l, &name));
    BV_TRY(take_type(l, &dtype));
    BV_TRY(bv_type_of(l->context, dtype, "a constant", BV_ANY, &type));
    BV_TRY(take_number(l, 0, l->weights_count - 1, "tensor", index));
    BV_TRY(take_layout(l, &l->weights[*index], type, name, &view));
    BV_TRY(bv_new_edge(l->context, l->network, name, &edge));
    push(l, edge);
    return bv_set_constant(l->context, l->network, edge, &view, NULL);
}

static bevel_status take_port(network_loader *l, bool is_input) {
    int64_t ndim, shape[BEVEL_MAX_DIMS];
    const char *names[BEVEL_MAX_DIMS];
    bevel_port port = {.shape = shape, .size_names = names};
    bv_edge *edge;
    BV_TRY(take_text(l, &port.name));
    BV_TRY(take_type(l, &port.dtype));
    BV_TRY(take_number(l, -1, BEVEL_MAX_DIMS, "number of dimensions", &ndim));
    port.ndim = (int32_t)ndim;
    for (int d = 0; d < ndim; d++) {
        BV_TRY(take_number(l, -1, INT64_MAX, "size", &shape[d]));
        BV_TRY(take_text(l, &names[d]));
        names[d] = *names[d] ? names[d] : NULL;
    }
    if (!is_input) {
        BV_TRY(take_edge(l, false, false, &edge));
        return bv_add_output(l->context, l->network, &port, edge);
    }
    BV_TRY(bv_add_input(l->context, l->network, &port, &edge));
    push(l, edge);
    return BEVEL_OK;
}

static bevel_status take_ports(network_loader *l, bool are_inputs) {
    int64_t count;
    BV_TRY(take_count(l, BV_MOST_EDGES, "number of ports", &count));
    for (int64_t i = 0; i < count; i++)
        BV_TRY(take_port(l, are_inputs));
    return BEVEL_OK;
}

/* ---- Nodes ---- */

static bevel_status take_kinds(network_loader *l) {
    char unknown[LIST_SIZE] = "";
    BV_TRY(take_count(l, BV_MANY, "number of kinds", &l->kind_count));
    BV_TRY(bv_scratch_take(l->context, l->kind_count, sizeof *l->kinds, &l->kinds));
    for (int64_t i = 0; i < l->kind_count; i++) {
        BV_TRY(take_text(l, &l->kinds[i]));
        const size_t used = strlen(unknown);
        if (!bv_find_node_kind(l->kinds[i]))
            snprintf(unknown + used, sizeof unknown - used, ", %.100s", l->kinds[i]);
    }
    return *unknown ? BV_FAIL(l->context, BEVEL_ERROR_VALUE,
                              "a later Bevel may open it, but this one lacks %s", unknown + 2)
                    : BEVEL_OK;
}

static bevel_status take_numbers(network_loader *l, bevel_attribute *attribute) {
    const bool are_ints = attribute->type == BEVEL_ATTRIBUTE_INTS;
    void *values;
    BV_TRY(take_count(l, INT32_MAX, "length of a list", &attribute->count));
    BV_TRY(bv_scratch_take(l->context, attribute->count, sizeof(int64_t), &values));
    attribute->values = values;
    for (int64_t i = 0, number; i < attribute->count; i++) {
        BV_TRY(take_number(l, are_ints ? INT64_MIN : 0, are_ints ? INT64_MAX : UINT32_MAX, "number",
                           &number));
        if (are_ints)
            ((int64_t *)values)[i] = number;
        else
            ((float *)values)[i] = bv_bits_float((uint32_t)number);
    }
    return BEVEL_OK;
}

// NOLINTBEGIN(misc-no-recursion): take_subgraph bounds the depth
static bevel_status take_nodes(network_loader *l, bv_graph *graph);

static bevel_status take_subgraph(network_loader *l, int depth, bevel_attribute *attribute) {
    const int64_t outer = l->stacked;
    bv_graph *graph;
    bv_edge *edge;
    const char *name;
    int64_t count;
    if (depth > BV_MOST_NESTING)
        return BV_FAIL(l->context, BEVEL_ERROR_VALUE, "its subgraphs nest more than %d deep",
                       BV_MOST_NESTING);
    BV_TRY(bv_network_take(l->context, l->network, 1, sizeof *graph, &graph));
    graph->depth = depth;
    attribute->values = graph;
    BV_TRY(take_count(l, BV_MANY, "number of inputs", &count));
    for (int64_t i = 0; i < count; i++) {
        BV_TRY(take_text(l, &name));
        BV_TRY(bv_new_edge(l->context, l->network, name, &edge));
        BV_TRY(bv_append_input(l->context, l->network, graph, edge));
        push(l, edge);
    }
    BV_TRY(take_nodes(l, graph));
    BV_TRY(take_count(l, BV_MANY, "number of outputs", &count));
    for (int64_t i = 0; i < count; i++) {
        BV_TRY(take_edge(l, false, false, &edge));
        BV_TRY(bv_append_output(l->context, l->network, graph, edge));
    }
    l->stacked = outer;
    return BEVEL_OK;
}

static bevel_status take_attribute(network_loader *l, int depth, bevel_attribute *attribute) {
    const char *text;
    int64_t type;
    BV_TRY(take_text(l, &text));
    BV_TRY(take_number(l, 0, BV_ATTRIBUTE_GRAPH, "type of attribute", &type));
    *attribute = (bevel_attribute){text, (int32_t)type, 1, NULL};
    if (type == BV_ATTRIBUTE_GRAPH)
        return take_subgraph(l, depth + 1, attribute);
    if (type != BEVEL_ATTRIBUTE_TEXT)
        return take_numbers(l, attribute);
    BV_TRY(take_text(l, &text));
    attribute->values = text;
    return BEVEL_OK;
}

static bevel_status take_node(network_loader *l, bv_graph *graph) {
    int64_t kind, input_count, attribute_count, output_count;
    const char *name;
    bv_edge **inputs;
    bevel_attribute *attributes;
    bv_node *node;
    BV_TRY(take_number(l, 0, l->kind_count - 1, "kind", &kind));
    BV_TRY(take_text(l, &name));
    BV_TRY(take_count(l, BV_MANY, "number of inputs", &input_count));
    BV_TRY(bv_scratch_take(l->context, input_count, sizeof(bv_edge *), &inputs));
    const bool is_gather =
        strcmp(l->kinds[kind], "Gather") == 0 || strcmp(l->kinds[kind], "Int8Gather") == 0;
    for (int64_t i = 0; i < input_count; i++)
        BV_TRY(take_edge(l, true, i == 0 && is_gather, &inputs[i]));
    BV_TRY(take_count(l, BV_MANY, "number of attributes", &attribute_count));
    BV_TRY(bv_scratch_take(l->context, attribute_count, sizeof *attributes, &attributes));
    for (int64_t i = 0; i < attribute_count; i++)
        BV_TRY(take_attribute(l, graph->depth, &attributes[i]));
    BV_TRY(take_number(l, 1, bv_min(BV_MANY, l->end - l->at), "number of outputs", &output_count));
    const bv_node_spec spec = {l->kinds[kind],       name,       (int)input_count, inputs,
                               (int)attribute_count, attributes, (int)output_count};
    BV_TRY(bv_insert_node(l->context, l->network, graph, NULL, &spec, &node));
    for (int i = 0; i < node->output_count; i++) {
        BV_TRY(take_text(l, &name));
        BV_TRY(bv_network_text(l->context, l->network, name, (int64_t)strlen(name),
                               &node->outputs[i]->name));
        push(l, node->outputs[i]);
    }
    return BEVEL_OK;
}

static bevel_status take_nodes(network_loader *l, bv_graph *graph) {
    const int64_t mark = bv_scratch_mark(l->context);
    int64_t count;
    BV_TRY(take_count(l, BV_MOST_EDGES, "number of nodes", &count));
    for (int64_t i = 0; i < count; i++) {
        BV_TRY(take_node(l, graph));
        bv_scratch_rewind(l->context, mark);
    }
    return BEVEL_OK;
}
// NOLINTEND(misc-no-recursion)

/* ---- What conversion to int8 reported ---- */

static bevel_status take_error(network_loader *l, float *error) {
    int64_t bits;
    BV_TRY(take_number(l, 0, UINT32_MAX, "error", &bits));
    *error = bv_bits_float((uint32_t)bits);
    return BEVEL_OK;
}

static bevel_status take_layer(network_loader *l, bevel_network_layer *layer) {
    const char **texts[] = {&layer->name, &layer->kind, &layer->form, &layer->reason}, *text;
    for (int i = 0; i < BV_COUNT(texts); i++) {
        BV_TRY(take_text(l, &text));
        BV_TRY(bv_network_text(l->context, l->network, text, (int64_t)strlen(text), texts[i]));
    }
    BV_TRY(take_error(l, &layer->local_error));
    return take_error(l, &layer->error);
}

/* Without one, the description ends or its padding begins. */
static bevel_status take_report(network_loader *l) {
    bevel_network *network = l->network;
    int64_t count;
    if (l->at == l->end || *l->at == 0)
        return BEVEL_OK;
    BV_TRY(take_count(l, BV_MOST_EDGES, "number of layers", &count));
    BV_TRY(bv_network_take(l->context, network, count, sizeof *network->layers, &network->layers));
    for (; network->layer_count < count; network->layer_count++)
        BV_TRY(take_layer(l, &network->layers[network->layer_count]));
    BV_TRY(take_count(l, BV_MOST_EDGES, "number of errors", &count));
    if (count == 0)
        return BEVEL_OK;
    if (count != network->graph.outputs.count)
        return refuse(l, "number of errors");
    BV_TRY(bv_network_take(l->context, network, count, sizeof(float), &network->errors));
    for (int64_t i = 0; i < count; i++)
        BV_TRY(take_error(l, &network->errors[i]));
    return BEVEL_OK;
}

/* ---- The file ---- */

static bevel_status find_bytes(const network_loader *l, const char *name, mapped_weights *found) {
    const bevel_tensor *tensor = bevel_file_find(l->file, name);
    if (!tensor)
        return BV_FAIL(l->context, BEVEL_ERROR_VALUE, "its tensor '%s' is missing", name);
    *found = (mapped_weights){tensor->data, bv_dense_bytes(tensor)};
    return BEVEL_OK;
}

/* The blob keeps its one user, and so lasts as long as the network. */
static bevel_status copy_weights(const network_loader *l, mapped_weights *weights) {
    bv_blob *blob;
    BV_TRY(bv_new_blob(l->context, l->network, weights->bytes, &blob));
    BV_TRY(
        bv_file_read(l->context, l->file, weights->data, weights->bytes, blob->data, l->progress));
    weights->data = blob->data;
    return BEVEL_OK;
}

static bevel_status find_weights(network_loader *l) {
    int64_t total = 0;
    BV_TRY(take_number(l, 0, l->file->header.tensor_count, "number of tensors", &l->weights_count));
    BV_TRY(bv_scratch_take(l->context, l->weights_count, sizeof *l->weights, &l->weights));
    for (int64_t i = 0; i < l->weights_count; i++) {
        char name[BV_WEIGHTS_NAME_SIZE];
        snprintf(name, sizeof name, BV_WEIGHTS_TENSOR, i);
        BV_TRY(find_bytes(l, name, &l->weights[i]));
        total += l->weights[i].bytes;
        if (l->progress)
            BV_TRY(copy_weights(l, &l->weights[i]));
    }
    /* Mapped pages can be dropped, so only the caller's own limit applies. */
    return l->network->options.memory_limit > 0
               ? bv_check_network_memory(l->context, l->network, total, 0)
               : BEVEL_OK;
}

/* It is copied, so that nobody can change it between its check and its use. */
static bevel_status read_description(network_loader *l) {
    mapped_weights description;
    char *copy;
    BV_TRY(find_bytes(l, BV_DESCRIPTION_TENSOR, &description));
    const int64_t bytes = description.bytes, most_edges = bv_min(bytes, BV_MOST_EDGES);
    BV_TRY(bv_check_network_memory(l->context, l->network, 0, bytes));
    BV_TRY(bv_scratch_take(l->context, bytes, 1, &copy));
    BV_TRY(bv_file_read(l->context, l->file, description.data, bytes, copy, l->progress));
    l->begin = l->at = copy;
    l->end = copy + bytes;
    BV_TRY(bv_scratch_take(l->context, most_edges, sizeof(bv_edge *), &l->stack));
    BV_TRY(find_weights(l));
    BV_TRY(take_kinds(l));
    BV_TRY(take_count(l, BV_MOST_EDGES, "number of constants", &l->constant_count));
    BV_TRY(bv_scratch_take(l->context, l->constant_count, sizeof *l->weights_of_constant,
                           &l->weights_of_constant));
    for (int64_t i = 0; i < l->constant_count; i++)
        BV_TRY(take_constant(l));
    BV_TRY(take_ports(l, true));
    BV_TRY(take_nodes(l, &l->network->graph));
    BV_TRY(take_ports(l, false));
    BV_TRY(take_report(l));
    return l->end - l->at < BV_CACHE_LINE ? BEVEL_OK : refuse(l, "ending");
}

/* A run reads few of a table's rows, so its pages are given up again, before others come in. */
static bevel_status verify_tables(const network_loader *l) {
    for (const mapped_weights *w = l->weights; w < l->weights + l->weights_count; w++) {
        if (w->is_read_whole || (w->bytes > LARGEST_VERIFIED_TABLE && !l->network->options.verify))
            continue;
        BV_TRY(bv_file_read(l->context, l->file, w->data, w->bytes, NULL, NULL));
        bv_os_advise(bv_pages_around(w->data, w->bytes), BV_ADVISE_DROP);
    }
    return BEVEL_OK;
}

/* Prefaults and verifies the others, on all threads: neighbours together, as most are small. */
static bevel_status read_weights(const network_loader *l) {
    const mapped_weights *end = l->weights + l->weights_count;
    for (const mapped_weights *first = l->weights, *next; first < end; first = next) {
        int64_t bytes = first->bytes;
        next = first + 1;
        if (!first->is_read_whole)
            continue;
        for (; next < end && next->is_read_whole && next->data == first->data + bytes; next++)
            bytes += next->bytes;
        BV_TRY(bv_file_read(l->context, l->file, first->data, bytes, NULL, NULL));
    }
    return BEVEL_OK;
}

static bevel_status load(bevel_context *context, bevel_network *network) {
    network_loader loader = {context, network, network->file};
    BV_TRY(bv_check_file_kind(context, network->file, BV_FILE_OF_NETWORK, BV_NETWORK_VERSION));
    BV_TRY(read_description(&loader));
    BV_TRY(verify_tables(&loader));
    BV_TRY(read_weights(&loader));
    return bv_network_finish(context, network);
}

bevel_status bv_load_network(bevel_context *context, const char *path, bevel_network *network) {
    BV_TRY(bv_file_begin(context, path, &network->file));
    const bevel_status status = load(context, network);
    bv_file_end_reading(network->file);
    return bv_blame_file(context, status, path);
}

bevel_status bv_read_network(bevel_context *context, const bevel_file *file,
                             bv_read_progress *progress, bevel_network *network) {
    BV_TRY(read_description(&(network_loader){context, network, file, progress}));
    return bv_network_finish(context, network);
}
