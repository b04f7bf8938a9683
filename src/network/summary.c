/* bevel_network_summary. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "network/activation.h"
#include "network/file.h"
#include "network/int8/conv.h"

/* Nodes that the passes usually remove. One counts if `upstream` is NULL, or is the kind of a node
 * a few steps up its first input. */
static const struct {
    const char *kind, *upstream, *words;
} near_misses[] = {
    {"MatMul", "Softmax", "attention that stores its scores"},
    {"Einsum", "Softmax", "attention that stores its scores, in Einsum"},
    {"GridSample", NULL, "GridSample outside deformable attention"},
    {"BatchNormalization", NULL, "BatchNormalization outside a layer"},
    {"Erf", NULL, "Erf outside Gelu"},
    {"Sqrt", "ReduceMean", "norm that is spelled out"},
    {"Conv", NULL, "Conv that packs its weights on each run"},
    {"DeformConv", NULL, "DeformConv that packs its weights on each run"},
    {"Gemm", NULL, "Gemm that packs its weights on each run"},
};

enum { STEPS_UPSTREAM = 4, MOST_VARIANTS = 16, WIDEST_FORM = 40 };

/* The input of each layer that its epilogue adds. */
static const struct {
    const char *kind;
    int input;
} residuals[] = {{"Linear", 3},
                 {"Int8Linear", 4},
                 {"Int8Conv", BV_INT8_CONV_RESIDUAL},
                 {"Int8DeformConv", BV_INT8_CONV_RESIDUAL},
                 {"PackedConv", 3},
                 {"PackedConvTranspose", 3},
                 {"PackedDeformConv", 3}};

typedef struct kind_count {
    const char *kind;
    int64_t count;
    struct variant_count {
        const char *words;
        int64_t count;
    } variants[MOST_VARIANTS];
} kind_count;

typedef struct network_census {
    kind_count *kinds;
    int64_t kind_count, node_count;
    struct miss_count {
        int64_t count;
        const char *example;
    } misses[BV_COUNT(near_misses)];
} network_census;

/* ---- Counting ---- */

static void count_variant(kind_count *kind, const char *words) {
    for (struct variant_count *v = kind->variants; v < kind->variants + MOST_VARIANTS; v++)
        if (!v->words || strcmp(v->words, words) == 0) {
            *v = (struct variant_count){words, v->count + 1};
            return;
        }
}

static bevel_status count_variants(bevel_context *context, kind_count *kind, const bv_node *node) {
    for (int i = 0; i < 2; i++) {
        bv_activation a;
        BV_TRY(bv_read_named_activation(context, node, i ? "after" : "activation", &a));
        if (a.kind == BV_ACTIVATION_CLAMP && a.alpha == 0 && a.beta == INFINITY)
            count_variant(kind, "Relu");
        else if (a.kind != BV_ACTIVATION_NONE)
            count_variant(kind, bv_activation_names[a.kind]);
    }
    if (bv_int_attribute(node, "tile", 0))
        count_variant(kind, "Winograd's algorithm");
    for (int i = 0; i < BV_COUNT(residuals); i++)
        if (bv_is_kind(node, residuals[i].kind) && bv_input_or_null(node, residuals[i].input))
            count_variant(kind, "a residual");
    return BEVEL_OK;
}

static bool follows(const bv_node *node, const char *kind) {
    for (int step = 0; step < STEPS_UPSTREAM && node; step++) {
        node = bv_input_or_null(node, 0) ? node->inputs[0]->producer : NULL;
        if (bv_is_kind(node, kind))
            return true;
    }
    return false;
}

/* Keeps the kinds in order of their counts. */
static bevel_status count_node(bevel_context *context, network_census *census,
                               const bv_node *node) {
    int64_t at = 0;
    while (at < census->kind_count && !bv_is_kind(node, census->kinds[at].kind))
        at++;
    if (at == census->kind_count) {
        const kind_count *old = census->kinds;
        if ((at & (at - 1)) == 0) {
            BV_TRY(bv_scratch_take(context, 2 * at + 1, sizeof *old, &census->kinds));
            for (int64_t i = 0; i < at; i++)
                census->kinds[i] = old[i];
        }
        census->kinds[census->kind_count++] = (kind_count){node->kind->name};
    }
    kind_count kind = census->kinds[at];
    kind.count++;
    BV_TRY(count_variants(context, &kind, node));
    for (; at > 0 && census->kinds[at - 1].count < kind.count; at--)
        census->kinds[at] = census->kinds[at - 1];
    census->kinds[at] = kind;
    census->node_count++;
    for (int i = 0; i < BV_COUNT(near_misses); i++)
        if (bv_is_kind(node, near_misses[i].kind) &&
            (!near_misses[i].upstream || follows(node, near_misses[i].upstream)) &&
            census->misses[i].count++ == 0)
            census->misses[i].example = node->name;
    return BEVEL_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static bevel_status count_graph(bevel_context *context, network_census *census,
                                const bv_graph *graph) {
    for (const bv_node *node = graph->first; node; node = node->next) {
        BV_TRY(count_node(context, census, node));
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                BV_TRY(count_graph(context, census, bv_subgraph_at(node, i)));
    }
    return BEVEL_OK;
}

/* ---- Writing ---- */

typedef struct summary_text {
    char *letters;
    int64_t size, length;
} summary_text;

__attribute__((format(printf, 2, 3))) static void put(summary_text *text, const char *format, ...) {
    const int64_t room = bv_max(text->size - text->length, 0);
    va_list arguments;
    va_start(arguments, format);
    text->length += vsnprintf(room ? text->letters + text->length : NULL, room, format, arguments);
    va_end(arguments);
}

/* For words from a file, which must not control a terminal or pose as another line. */
static void put_escaped(summary_text *text, const char *words) {
    for (const unsigned char *at = (const unsigned char *)words; *at; at++)
        if (*at >= ' ' && *at <= '~' && *at != '\\')
            put(text, "%c", *at);
        else
            put(text, "\\x%02x", *at);
}

static void put_ports(bevel_context *context, summary_text *text, const char *title,
                      const bevel_port *ports, int64_t count) {
    put(text, "%s:%s\n", title, count ? "" : " none");
    for (int64_t i = 0; i < count; i++) {
        char shape[BEVEL_MAX_DIMS * 48];
        bv_type type;
        const bool is_typed = ports[i].dtype.bits &&
                              bv_type_of(context, ports[i].dtype, "", BV_ANY, &type) == BEVEL_OK;
        bv_describe_shape(&ports[i], shape, sizeof shape);
        put(text, "  ");
        put_escaped(text, ports[i].name);
        put(text, ": %s, ", is_typed ? bv_type_name(type).letters : "any type");
        put_escaped(text, shape);
        put(text, "\n");
    }
}

static void put_census(summary_text *text, const network_census *census) {
    put(text, "nodes after fusion: %" PRId64 "\n", census->node_count);
    for (int64_t k = 0; k < census->kind_count; k++) {
        const kind_count *kind = &census->kinds[k];
        put(text, "%6" PRId64 " %s", kind->count, kind->kind);
        for (int i = 0; i < MOST_VARIANTS && kind->variants[i].words; i++)
            put(text, "%s %" PRId64 " with %s", i ? "," : ":", kind->variants[i].count,
                kind->variants[i].words);
        put(text, "\n");
    }
    for (int i = 0, listed = 0; i < BV_COUNT(near_misses); i++) {
        if (census->misses[i].count == 0)
            continue;
        put(text, "%s%6" PRId64 " %s", listed++ ? "" : "not fused:\n", census->misses[i].count,
            near_misses[i].words);
        if (*census->misses[i].example) {
            put(text, ", first at ");
            put_escaped(text, census->misses[i].example);
        }
        put(text, "\n");
    }
}

static void put_error(summary_text *text, float error) {
    if (isnan(error))
        put(text, "%8s", "-");
    else
        put(text, "%8.4f", (double)error);
}

static void put_conversion(summary_text *text, const bevel_network *network) {
    int64_t converted = 0, width = 0;
    for (int64_t i = 0; i < network->layer_count; i++) {
        converted += strcmp(network->layers[i].form, "float") != 0;
        width = bv_max(width, (int64_t)strlen(network->layers[i].form));
    }
    width = bv_min(width, WIDEST_FORM);
    put(text, "int8: %" PRId64 " of %" PRId64 " layers\n", converted, network->layer_count);
    put(text, "%8s%8s  %-*s  layer\n", "local", "error", (int)width, "form");
    for (int64_t i = 0; i < network->layer_count; i++) {
        const bevel_network_layer *layer = &network->layers[i];
        put_error(text, layer->local_error);
        put_error(text, layer->error);
        put(text, "  ");
        put_escaped(text, layer->form);
        put(text, "%*s  ", (int)bv_max(width - (int64_t)strlen(layer->form), 0), "");
        put_escaped(text, layer->name);
        put(text, *layer->reason ? ": " : "");
        put_escaped(text, layer->reason);
        put(text, "\n");
    }
    put(text, network->errors ? "measured error:\n" : "error: not measured, for lack of samples\n");
    for (int64_t i = 0; network->errors && i < network->graph.outputs.count; i++) {
        put(text, "  ");
        put_escaped(text, network->outputs[i].name);
        put(text, ": %.4f\n", (double)network->errors[i]);
    }
}

bevel_status bevel_network_summary(bevel_context *context, const bevel_network *network,
                                   char *letters, int64_t size, int64_t *length) {
    bv_constant_list constants;
    network_census census = {0};
    summary_text text = {letters, size};
    int64_t bytes = 0;
    BV_CALL(context);
    BV_TRY(bv_require(context, network, "network"));
    BV_TRY(bv_check_list(context, letters, size, INT32_MAX, "text"));
    BV_TRY(bv_list_constants(context, network, &constants));
    BV_TRY(count_graph(context, &census, &network->graph));
    for (int64_t i = 0; i < constants.span_count; i++)
        bytes += constants.spans[i].end - constants.spans[i].begin;
    put_ports(context, &text, "inputs", network->inputs, network->graph.inputs.count);
    put_ports(context, &text, "outputs", network->outputs, network->graph.outputs.count);
    put(&text, "weights: %" PRId64 " bytes in %" PRId64 " constant(s)%s\n", bytes, constants.count,
        network->file ? ", mapped" : "");
    put_census(&text, &census);
    if (network->layer_count > 0)
        put_conversion(&text, network);
    if (length)
        *length = text.length;
    return BEVEL_OK;
}
