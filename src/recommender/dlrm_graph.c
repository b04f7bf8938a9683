/* From a DLRM's layers to its graph. */
#include <math.h>

#include "bevel/quantized.h"
#include "core/copy.h"
#include "network/activation.h"
#include "network/passes/passes.h"
#include "recommender/dlrm.h"

typedef struct builder {
    bevel_context *context;
    const bevel_file *file;
    const bv_dlrm *dlrm;
    bv_read_progress *progress;
    bevel_network *network;
} builder;

static bevel_status add_node(const builder *b, const bv_node_spec *spec, bv_edge **out) {
    bv_node *node;
    BV_TRY(bv_insert_node(b->context, b->network, &b->network->graph, NULL, spec, &node));
    *out = node->outputs[0];
    return BEVEL_OK;
}

static bevel_port matrix_port(const char *name, const int64_t shape[2]) {
    return (bevel_port){name, BEVEL_FLOAT32, 2, shape, NULL};
}

/* Floats of any width become float32. */
static bevel_status read_constant(const builder *b, const bevel_tensor *tensor, bv_entry_name name,
                                  bv_read_progress *progress, bv_edge **edge) {
    const int64_t mark = bv_scratch_mark(b->context), bytes = bv_dense_bytes(tensor);
    bv_view stored;
    BV_TRY(bv_view_of(b->context, tensor, name.text, BV_ANY, &stored));
    const bv_type type = stored.type & BV_FLOATS ? BV_F32 : stored.type;
    BV_TRY(
        bv_new_constant(b->context, b->network, name.text, type, stored.ndim, stored.shape, edge));
    stored.data = (*edge)->constant->data;
    if (stored.type != type)
        BV_TRY(bv_scratch_take(b->context, bytes, 1, &stored.data));
    BV_TRY(bv_file_read(b->context, b->file, tensor->data, bytes, stored.data, progress));
    if (stored.type != type)
        bv_copy(b->context, &stored, (*edge)->constant);
    bv_scratch_rewind(b->context, mark);
    return BEVEL_OK;
}

static bevel_status check_scales(const builder *b, const bevel_model_layer *layer,
                                 const bv_edge *scales) {
    const bevel_tensor copy =
        bevel_dense(scales->constant->data, BEVEL_FLOAT32, 1, scales->constant->shape);
    const bevel_quantization quantization = bevel_per_channel(&copy, NULL, 0);
    return bevel_check_quantization(b->context, &layer->weight, &quantization);
}

/* x + (x - x) makes NaN of an infinity, as an int8 layer does. A ReLU could hide it. */
static bevel_status add_float_layer(const builder *b, const char *name, bv_edge *weight,
                                    bv_edge *bias, bool has_relu, bv_edge **x) {
    bv_edge *zeros;
    BV_TRY(add_node(b, &(bv_node_spec){"Sub", name, BV_INPUTS(*x, *x)}, &zeros));
    BV_TRY(add_node(b, &(bv_node_spec){"Add", name, BV_INPUTS(*x, zeros)}, x));
    BV_TRY(add_node(b,
                    &(bv_node_spec){"Gemm", name, BV_INPUTS(*x, weight, bias),
                                    BV_ATTRIBUTES(BV_INT("transB", 1))},
                    x));
    return has_relu ? add_node(b, &(bv_node_spec){"Relu", name, BV_INPUTS(*x)}, x) : BEVEL_OK;
}

static bevel_status add_layer(const builder *b, int64_t index, bool has_relu, bv_edge **x) {
    const bevel_model_layer *layer = &b->dlrm->layers[index];
    const bv_entry_name name = bv_layer_name(b->dlrm, index, "weight");
    bv_edge *weight, *scales, *bias;
    BV_TRY(read_constant(b, &layer->weight, name, b->progress, &weight));
    BV_TRY(read_constant(b, layer->bias, bv_layer_name(b->dlrm, index, "bias"), NULL, &bias));
    if (!layer->scales)
        return add_float_layer(b, name.text, weight, bias, has_relu, x);
    BV_TRY(read_constant(b, layer->scales, bv_layer_name(b->dlrm, index, "scales"), NULL, &scales));
    BV_TRY(bv_blame(b->context, check_scales(b, layer, scales), "the layer of tensor", name.text));
    const bv_activation activation = {has_relu ? BV_ACTIVATION_CLAMP : BV_ACTIVATION_NONE, 0,
                                      has_relu ? INFINITY : 0};
    return add_node(b,
                    &(bv_node_spec){"Int8Linear", name.text, BV_INPUTS(*x, weight, scales, bias),
                                    BV_ATTRIBUTES(BV_ACTIVATION(activation))},
                    x);
}

/* `y` is the bottom's output, and becomes the top's input. */
static bevel_status add_interaction(const builder *b, bv_edge *pooled, bv_edge **y) {
    const int64_t *first = b->dlrm->first_layer;
    if (b->dlrm->interaction == BEVEL_INTERACTION_DOT)
        return add_node(b, &(bv_node_spec){"DotInteraction", BV_INPUTS(*y, pooled)}, y);
    BV_TRY(add_node(
        b, &(bv_node_spec){"Concat", BV_INPUTS(*y, pooled), BV_ATTRIBUTES(BV_INT("axis", 1))}, y));
    bv_edge *x = *y;
    for (int64_t i = first[BV_STAGE_CROSS]; i < first[BV_STAGE_TOP]; i += 2) {
        bv_edge *gate = *y;
        BV_TRY(add_layer(b, i, false, &gate));
        BV_TRY(add_layer(b, i + 1, false, &gate));
        BV_TRY(add_node(b, &(bv_node_spec){"CrossInteraction", BV_INPUTS(x, gate, *y)}, y));
    }
    return BEVEL_OK;
}

bevel_status bv_build_dlrm(bevel_context *context, const bevel_file *file, const bv_dlrm *dlrm,
                           bv_read_progress *progress, bevel_network *network) {
    const builder b = {context, file, dlrm, progress, network};
    const int64_t *first = dlrm->first_layer;
    const int64_t shapes[][2] = {
        {-1, dlrm->layers->weight.shape[1]}, {-1, dlrm->pooled_width}, {-1, dlrm->outputs}};
    const bevel_port ports[] = {matrix_port("dense", shapes[0]), matrix_port("pooled", shapes[1]),
                                matrix_port("scores", shapes[2])};
    bv_edge *x, *pooled;
    BV_TRY(bv_add_input(context, network, &ports[0], &x));
    BV_TRY(bv_add_input(context, network, &ports[1], &pooled));
    for (int64_t i = 0; i < first[BV_STAGE_CROSS]; i++)
        BV_TRY(add_layer(&b, i, true, &x));
    BV_TRY(add_interaction(&b, pooled, &x));
    for (int64_t i = first[BV_STAGE_TOP]; i < first[BV_STAGES]; i++)
        BV_TRY(add_layer(&b, i, i + 1 < first[BV_STAGES], &x));
    BV_TRY(bv_add_output(context, network, &ports[2], x));
    BV_TRY(bv_optimize(context, network));
    return bv_network_finish(context, network);
}
