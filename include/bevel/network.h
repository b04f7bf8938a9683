/* Whole networks: open an ONNX file or Bevel's own, or build a graph, and run it.
 *
 * A network is immutable, so threads share one, each with its own context. A context plans a
 * network once for each set of input shapes, and keeps its last few plans and one arena, so a warm
 * call allocates nothing. bevel_context_trim gives that memory back.
 *
 * A sample's result has the same bits with any number of threads, in any batch, and on every tier.
 */
#ifndef BEVEL_NETWORK_H
#define BEVEL_NETWORK_H

#include "bevel/core.h"
#include "bevel/io.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct bevel_network bevel_network;

typedef struct bevel_network_options {
    size_t size;
    /* The most bytes that the weights, or the values of one run, may take. With 0, what the machine
     * and the cgroup have left. */
    int64_t memory_limit;
    /* Skips the tokens that an attention mask hides from the others. Outputs are zero there. */
    bool skip_padding;
    /* Bevel's own file is held to its checksums on opening, but for embedding tables of over 128
     * MiB, whose rows are read as they are used. This verifies those too. */
    bool verify;
} bevel_network_options;

static inline bevel_network_options bevel_network_defaults(void) {
    bevel_network_options options = {BEVEL_SIZE_THROUGH(bevel_network_options, verify), 0, false,
                                     false};
    return options;
}

/* Reads an ONNX file, and any external data in its folder. Nothing stays open, so the files may be
 * replaced at once. Or maps Bevel's own file, which may then be replaced or removed, but not
 * rewritten in place. `options` may be NULL. On failure *network is NULL. */
BEVEL_API bevel_status bevel_network_open(bevel_context *context, const char *path,
                                          const bevel_network_options *options,
                                          bevel_network **network);

/* Writes Bevel's own file, a safetensors file with the graph already fused and packed, in one step
 * as bevel_file_save does. It replaces another such network, but no other kind of file. */
BEVEL_API bevel_status bevel_network_save(bevel_context *context, const bevel_network *network,
                                          const char *path);

/* Takes NULL too, and keeps errno. No call on the network may be running. */
BEVEL_API void bevel_network_close(bevel_network *network);

/* An input or an output, as the network declares it. */
typedef struct bevel_port {
    const char *name;
    bevel_dtype dtype;             /* of 0 bits for an output whose type is not declared */
    int32_t ndim;                  /* -1 if any will do */
    const int64_t *shape;          /* -1 for a dynamic size */
    const char *const *size_names; /* such as "batch". The list, or any of them, may be NULL */
} bevel_port;

/* In the file's order. */
BEVEL_API const bevel_port *bevel_network_inputs(const bevel_network *network, int64_t *count);
/* In the file's order, which is that of a run's results. */
BEVEL_API const bevel_port *bevel_network_outputs(const bevel_network *network, int64_t *count);

/* Takes each input once, by name and in any order. Floats of another width are converted, and so
 * are integers and booleans whose values fit.
 *
 * *outputs has the order of bevel_network_outputs. The tensors are dense, and belong to the
 * context: they last until it next runs a network, or is trimmed. They may be that run's inputs. */
BEVEL_API bevel_status bevel_network_run(bevel_context *context, const bevel_network *network,
                                         const bevel_named_tensor *inputs, int64_t input_count,
                                         const bevel_named_tensor **outputs);

/* A node after fusion. */
typedef struct bevel_network_node {
    const char *name, *kind;
} bevel_network_node;

/* In the order in which they run. */
BEVEL_API const bevel_network_node *bevel_network_nodes(const bevel_network *network,
                                                        int64_t *count);

/* Lines for a person: the inputs, outputs and weights, and what was fused and what was not. As
 * snprintf does, it writes at most `size` bytes, and gives the whole text's length. */
BEVEL_API bevel_status bevel_network_summary(bevel_context *context, const bevel_network *network,
                                             char *text, int64_t size, int64_t *length);

/* As bevel_network_run, and adds each node's time to its entry of `seconds`. */
BEVEL_API bevel_status bevel_network_profile(bevel_context *context, const bevel_network *network,
                                             const bevel_named_tensor *inputs, int64_t input_count,
                                             const bevel_named_tensor **outputs, double *seconds);

/* ---- Converting to int8 ----
 *
 * An output's error is the norm of its difference from the float network's, over the norm of that
 * less its mean. */

/* What samples have shown of a float network. Its memory does not grow with their number. One
 * thread may use it at a time. */
typedef struct bevel_calibration bevel_calibration;

/* The network must outlive it. On failure *calibration is NULL. */
BEVEL_API bevel_status bevel_calibration_create(bevel_context *context,
                                                const bevel_network *network,
                                                bevel_calibration **calibration);
/* Takes NULL too. */
BEVEL_API void bevel_calibration_destroy(bevel_calibration *calibration);

/* Adds a sample, which may be a batch: inputs as for bevel_network_run, or several such stacked
 * along their first axes. It refuses one that gives a layer a NaN or an infinity. */
BEVEL_API bevel_status bevel_calibration_add(bevel_context *context, bevel_calibration *calibration,
                                             const bevel_named_tensor *inputs, int64_t input_count);

/* How a static scale for a whole tensor is chosen. */
typedef enum bevel_ranges {
    BEVEL_RANGES_MSE = 0,    /* for the least squared error, which may clip rare values */
    BEVEL_RANGES_MINMAX = 1, /* to cover every value that was seen */
} bevel_ranges;

typedef struct bevel_quantize_options {
    size_t size;
    double max_error; /* for each output. It may be below the default only with samples */
    /* Layers to leave in float, by the first whole words of their names: "a.b" takes "a.b.c", but
     * not "a.bc". */
    const char *const *skip;
    int64_t skip_count;
    /* Called on the caller's thread, unless NULL. Returning false stops the conversion. */
    bool (*progress)(void *user, int64_t done, int64_t total);
    void *user;
    int32_t ranges; /* a bevel_ranges */
    /* For samples that may not be typical: they are measured on, but layers take only the forms
     * that they would without samples. */
    bool only_safe;
} bevel_quantize_options;

static inline bevel_quantize_options bevel_quantize_defaults(void) {
    bevel_quantize_options options = {BEVEL_SIZE_THROUGH(bevel_quantize_options, only_safe),
                                      0.1,
                                      NULL,
                                      0,
                                      NULL,
                                      NULL,
                                      BEVEL_RANGES_MSE,
                                      false};
    return options;
}

/* Makes a new network, in which each layer has the fastest form that keeps every output within
 * max_error on samples that were held out, with a margin. The same samples give the same network on
 * every tier and with any threads. With a NULL `calibration` no error is known, and layers take
 * only forms that withstand outliers. A calibration may serve several calls.
 *
 * `options` may be NULL. A network without layers is refused. On failure *quantized is NULL. */
BEVEL_API bevel_status bevel_network_quantize(bevel_context *context, const bevel_network *network,
                                              bevel_calibration *calibration,
                                              const bevel_quantize_options *options,
                                              bevel_network **quantized);

/* What conversion made of a layer. An error that was not measured is NaN. Those of a layer in float
 * are those of the finest int8 form that was tried. */
typedef struct bevel_network_layer {
    const char *name, *kind; /* of the float node */
    const char *form;        /* "float", or an int8 form such as "static" */
    const char *reason;      /* why it is in float; or "" */
    float local_error;       /* of its own result */
    float error;             /* of the worst output, with all other layers in float */
} bevel_network_layer;

/* None unless the network came from bevel_network_quantize, at once or by way of a file. */
BEVEL_API const bevel_network_layer *bevel_network_layers(const bevel_network *network,
                                                          int64_t *count);
/* The error of each output on the samples that were held out; or NULL if none was measured. An
 * output of integers has that of the floats that it is computed from. */
BEVEL_API const float *bevel_network_errors(const bevel_network *network);

/* ---- Building a network ----
 *
 * Nodes have the names, inputs and attributes of ONNX's latest operators. Values are known by name,
 * and each is defined once, before its first use. Every argument is copied. */

typedef struct bevel_graph bevel_graph;

typedef enum bevel_attribute_type {
    BEVEL_ATTRIBUTE_INTS = 0,
    BEVEL_ATTRIBUTE_FLOATS = 1,
    BEVEL_ATTRIBUTE_TEXT = 2,
} bevel_attribute_type;

/* A single number is a list of one. */
typedef struct bevel_attribute {
    const char *name;
    int32_t type;       /* a bevel_attribute_type */
    int64_t count;      /* of numbers */
    const void *values; /* int64_t, float, or a string */
} bevel_attribute;

typedef struct bevel_node {
    size_t size;
    const char *kind;          /* such as "MatMul" */
    const char *name;          /* for messages; or NULL */
    const char *const *inputs; /* NULL or "" for one that is left out */
    int64_t input_count;
    const char *const *outputs;
    int64_t output_count;
    const bevel_attribute *attributes;
    int64_t attribute_count;
} bevel_node;

static inline bevel_node bevel_node_of(const char *kind, const char *const *inputs,
                                       int64_t input_count, const char *const *outputs,
                                       int64_t output_count) {
    bevel_node node = {sizeof node, kind,         NULL, inputs, input_count,
                       outputs,     output_count, NULL, 0};
    return node;
}

/* `options` may be NULL. On failure *graph is NULL. */
BEVEL_API bevel_status bevel_graph_create(bevel_context *context,
                                          const bevel_network_options *options,
                                          bevel_graph **graph);
/* For a graph that is not finished. Takes NULL too. */
BEVEL_API void bevel_graph_destroy(bevel_graph *graph);

/* A tensor that each run is given. */
BEVEL_API bevel_status bevel_graph_add_input(bevel_context *context, bevel_graph *graph,
                                             const bevel_port *input);
/* A weight, or any other tensor that no run changes. */
BEVEL_API bevel_status bevel_graph_add_constant(bevel_context *context, bevel_graph *graph,
                                                const char *name, const bevel_tensor *tensor);
/* One operator, with its attributes. */
BEVEL_API bevel_status bevel_graph_add_node(bevel_context *context, bevel_graph *graph,
                                            const bevel_node *node);
/* A tensor that each run returns. */
BEVEL_API bevel_status bevel_graph_add_output(bevel_context *context, bevel_graph *graph,
                                              const bevel_port *output);

/* Folds, fuses and packs. It takes over the graph, even if it fails. Then *network is NULL. */
BEVEL_API bevel_status bevel_graph_finish(bevel_context *context, bevel_graph *graph,
                                          bevel_network **network);

/* What these are given lasts until they return. Any status but BEVEL_OK ends the visit. */
typedef bevel_status bevel_constant_visitor(void *user, const bevel_named_tensor *constant);
typedef bevel_status bevel_node_visitor(void *user, const bevel_node *node);

/* Shows the constants and then the nodes, after fusion, so of Bevel's own kinds too. With the
 * network's ports, they build the same network again.
 * BEVEL_ERROR_VALUE: it has a subgraph, which the builder does not take. */
BEVEL_API bevel_status bevel_network_visit(bevel_context *context, const bevel_network *network,
                                           bevel_constant_visitor *visit_constant,
                                           bevel_node_visitor *visit_node, void *user);

#ifdef __cplusplus
}
#endif

#endif
