#include "recommender/wiring.h"

#include <stdlib.h>

#include "network/kind.h"

/* A name that ends with a dot goes on with a feature's number or a key. */
static const char *const source_names[BV_INPUT_SOURCES] = {
    "dense", "pooled", "rows.", "lengths.", "offsets.", "ids.", "weights."};

typedef struct wirer {
    bevel_context *context;
    const bv_model_parts *parts;
    bv_scratch *memory;
    bv_wiring *wiring;
} wirer;

/* Lists it if it is new. */
static bevel_status find_key(const wirer *w, const char *name, int64_t *key) {
    bv_wiring *wiring = w->wiring;
    const int64_t length = (int64_t)strlen(name);
    const char **found = bv_named_item(&wiring->key_index, name, length);
    *key = found ? found - wiring->keys : wiring->key_count++;
    if (found)
        return BEVEL_OK;
    wiring->keys[*key] = name;
    return bv_set_named_item(w->context, w->memory, &wiring->key_index, name, length,
                             &wiring->keys[*key]);
}

static bevel_status take_readers(const wirer *w, int64_t count, bv_model_input *input) {
    BV_TRY(bv_take_from(w->context, w->memory, count, sizeof *input->readers, &input->readers));
    return input->source > BV_FROM_ROWS ? BEVEL_OK
                                        : bv_take_from(w->context, w->memory, count,
                                                       sizeof *input->features, &input->features);
}

static bevel_status add_feature(const wirer *w, int64_t index, bv_model_input *input) {
    const bv_model_parts *p = w->parts;
    const bevel_model_feature *given = &p->features[index];
    const int64_t table = p->table_of_feature[index], place = input->reader_count++;
    bevel_feature *f = &input->features[place];
    *f = bevel_feature_of(table, place, (bevel_pooling)given->pooling);
    f->name = given->key;
    f->padding = given->padding;
    f->pruned = p->tables.is_mapped[table];
    input->width += p->tables.dims[table];
    input->readers[place].is_weighted =
        p->weighted && !given->ignores_weights && input->source == BV_FROM_POOLED;
    return find_key(w, given->key, &input->readers[place].key);
}

static bevel_status wire_pooled(const wirer *w, bv_model_input *input) {
    BV_TRY(take_readers(w, w->parts->feature_count, input));
    for (int64_t i = 0; i < w->parts->feature_count; i++)
        if (w->parts->features[i].pooling != BEVEL_POOL_NONE)
            BV_TRY(add_feature(w, i, input));
    return input->reader_count > 0
               ? BEVEL_OK
               : BV_FAIL(w->context, BEVEL_ERROR_VALUE, "there is no pooled feature");
}

static bevel_status wire_rows(const wirer *w, const char *number, bv_model_input *input) {
    const int64_t index = strtoll(number, NULL, 10);
    if (strcmp(number, bv_make_name("%" PRId64, index).text) != 0 || index < 0 ||
        index >= w->parts->feature_count || w->parts->features[index].pooling != BEVEL_POOL_NONE)
        return BV_FAIL(w->context, BEVEL_ERROR_VALUE, "no unpooled feature has that number");
    BV_TRY(take_readers(w, 1, input));
    return add_feature(w, index, input);
}

static bevel_status wire_list(const wirer *w, const char *key, bv_model_input *input) {
    if (input->source == BV_FROM_WEIGHTS && !w->parts->weighted)
        return BV_FAIL(w->context, BEVEL_ERROR_VALUE, "the model is not weighted");
    BV_TRY(take_readers(w, input->reader_count = 1, input));
    input->readers->is_weighted = input->source == BV_FROM_WEIGHTS;
    return find_key(w, key, &input->readers->key);
}

static bv_type type_of_input(const bv_model_input *input) {
    return input->source <= BV_FROM_ROWS || input->source == BV_FROM_WEIGHTS ? BV_F32 : BV_I64;
}

bevel_status bv_view_of_input(bevel_context *context, const bv_model_input *input, int64_t samples,
                              int64_t ids, bv_view *view) {
    const bv_input_source source = input->source;
    const int64_t rows = source <= BV_FROM_POOLED || source == BV_FROM_LENGTHS ? samples
                         : source == BV_FROM_OFFSETS                           ? samples + 1
                                                                               : ids;
    return bv_view_of_shape(context, input->name, type_of_input(input), input->width > 0 ? 2 : 1,
                            (int64_t[]){rows, input->width}, view);
}

static bevel_status check_port(const wirer *w, const bevel_port *port,
                               const bv_model_input *input) {
    const bool is_list = input->source > BV_FROM_ROWS;
    bv_type type;
    BV_TRY(bv_type_of(w->context, port->dtype, "it", type_of_input(input), &type));
    if (port->ndim == (is_list ? 1 : 2) && port->shape[0] < 0 &&
        (is_list || (port->shape[1] == input->width && input->width > 0 &&
                     input->width <= BEVEL_MAX_MODEL_WIDTH)))
        return BEVEL_OK;
    char shape[BV_MESSAGE_SIZE / 2];
    bv_describe_shape(port, shape, sizeof shape);
    return BV_FAIL(w->context, BEVEL_ERROR_VALUE, "it has shape %s, expected %s", shape,
                   is_list ? "[?]"
                   : input->source == BV_FROM_DENSE || input->width > BEVEL_MAX_MODEL_WIDTH
                       ? bv_make_name("[?, 1 to %d]", BEVEL_MAX_MODEL_WIDTH).text
                       : bv_make_name("[?, %" PRId64 "]", input->width).text);
}

static bevel_status wire_input(const wirer *w, const bevel_port *port, bv_model_input *input) {
    *input = (bv_model_input){port->name};
    while (input->source < BV_INPUT_SOURCES &&
           !(input->source < BV_FROM_ROWS
                 ? strcmp(port->name, source_names[input->source]) == 0
                 : bv_starts_with(port->name, source_names[input->source])))
        input->source++;
    if (input->source == BV_INPUT_SOURCES)
        return BV_FAIL(w->context, BEVEL_ERROR_VALUE,
                       "a request has only dense, pooled, rows.N, lengths.KEY, offsets.KEY, "
                       "ids.KEY and weights.KEY");
    const char *rest = port->name + strlen(source_names[input->source]);
    if (input->source == BV_FROM_DENSE)
        input->width = w->wiring->dense_width = port->ndim == 2 ? port->shape[1] : 0;
    else
        BV_TRY(input->source == BV_FROM_POOLED ? wire_pooled(w, input)
               : input->source == BV_FROM_ROWS ? wire_rows(w, rest, input)
                                               : wire_list(w, rest, input));
    w->wiring->widest = bv_max(w->wiring->widest, input->width);
    return check_port(w, port, input);
}

static bevel_status wire_output(const wirer *w, const bevel_port *port, int64_t *width) {
    bv_type type;
    BV_TRY(bv_type_of(w->context, port->dtype, "it", BV_F32, &type));
    *width = port->ndim > 0 && port->shape[0] < 0;
    for (int d = 1; d < port->ndim; d++)
        *width = bv_product(*width, bv_max(port->shape[d], 0));
    if (*width > 0 && *width <= BEVEL_MAX_MODEL_WIDTH - w->wiring->outputs) {
        w->wiring->outputs += *width;
        return BEVEL_OK;
    }
    char shape[BV_MESSAGE_SIZE / 2];
    bv_describe_shape(port, shape, sizeof shape);
    return BV_FAIL(w->context, BEVEL_ERROR_VALUE,
                   "it has %s%s, expected the samples and then fixed sizes, of up to %d scores "
                   "in all",
                   port->ndim < 0 ? "" : "shape ", shape, BEVEL_MAX_MODEL_WIDTH);
}

static void measure_layers(const bevel_network *network, bv_wiring *wiring) {
    for (const bv_node *node = network->graph.first; node; node = node->next) {
        const bool is_int8 = bv_is_kind(node, "Int8Linear");
        const bv_view *weights =
            is_int8 || bv_is_kind(node, "Linear") ? node->inputs[1]->constant : NULL;
        if (!weights)
            continue;
        const int64_t width = is_int8 && weights->ndim == 2
                                  ? bv_max(weights->shape[0], weights->shape[1])
                                  : bv_int_attribute(node, "columns", 0);
        const int64_t bytes = weights->count * bv_type_size(weights->type);
        wiring->widest = bv_clamp(width, wiring->widest, BEVEL_MAX_MODEL_WIDTH);
        wiring->weight_bytes = bv_min(wiring->weight_bytes + bytes, BV_MAX_BYTES);
    }
}

bevel_status bv_wire_network(bevel_context *context, const bv_model_parts *parts,
                             const bevel_network *network, bv_scratch *memory, bv_wiring *wiring) {
    const wirer w = {context, parts, memory, wiring};
    const int64_t inputs = network->graph.inputs.count, outputs = network->graph.outputs.count;
    *wiring = (bv_wiring){.input_count = inputs, .widest = 1};
    measure_layers(network, wiring);
    BV_TRY(bv_take_from(context, memory, inputs, sizeof *wiring->inputs, &wiring->inputs));
    BV_TRY(bv_take_from(context, memory, outputs, sizeof(int64_t), &wiring->output_widths));
    BV_TRY(bv_take_from(context, memory, parts->feature_count + inputs, sizeof *wiring->keys,
                        &wiring->keys));
    for (int64_t i = 0, key; i < parts->feature_count; i++)
        BV_TRY(find_key(&w, parts->features[i].key, &key));
    for (int64_t i = 0; i < inputs; i++)
        BV_TRY(bv_blame(context, wire_input(&w, &network->inputs[i], &wiring->inputs[i]),
                        "the network's input", network->inputs[i].name));
    for (int64_t i = 0; i < outputs; i++)
        BV_TRY(bv_blame(context, wire_output(&w, &network->outputs[i], &wiring->output_widths[i]),
                        "the network's output", network->outputs[i].name));
    return wiring->key_count > 0 ? BEVEL_OK
                                 : BV_FAIL(context, BEVEL_ERROR_VALUE, "there is no feature");
}
