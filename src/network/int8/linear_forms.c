/* The int8 forms of linear layers and embedding tables. A table has the precise form of a layer
 * that is not calibrated, so that an output layer that is tied to it shares its constants. */
#include "dense/panels.h"
#include "network/int8/forms.h"
#include "network/int8/linear.h"
#include "quantized/rotation.h"

enum { PRECISE = 1, CALIBRATED = 2 }; /* the bits of a variant */
enum { LINEAR_X, LINEAR_PANELS, LINEAR_BIAS, LINEAR_RESIDUAL };

/* Smaller tables save too little, and narrower rows would be mostly padding. */
enum { FEWEST_TABLE_ELEMENTS = 256 << 10, FEWEST_TABLE_FEATURES = 16, FEWEST_WORDS = 4096 };

/* A head, such as a logit or a gate, stays float. */
enum { MOST_HEAD_COLUMNS = 4, FEWEST_HEAD_FEATURES = 64 };

/* Nanoseconds on one AVX2 core. */
static const double FLOAT_PRODUCT = 0.022, BOUNDED_PRODUCT = 0.0075, PRECISE_PRODUCT = 0.0115,
                    ROTATED_FEATURE = 0.3, ROTATED_ROW = 20, WEIGHT_BYTE = 0.03;

static bool is_dense_float(const bv_edge *edge) {
    return bv_is_float_constant(edge) && bv_is_dense(edge->constant);
}

static const char *why_not_rotated(const bv_view *weights, int64_t features) {
    return features > BV_MOST_ROTATED_DEPTH ? "it has too many features"
           : bv_can_rotate((const float *)weights->data, weights->count)
               ? NULL
               : "its weights are huge or not finite";
}

/* The codes, the scales and the terms. */
static bevel_status new_rotated(const bv_rewriter *r, int64_t rows, int64_t features,
                                bv_edge *edges[3], bv_rotated_matrix *matrix) {
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_I8, 2,
                           (int64_t[]){rows, bv_rotated_depth(features)}, &edges[0]));
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 1, &rows, &edges[1]));
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, 2,
                           (int64_t[]){BV_ROTATION_TERMS, features}, &edges[2]));
    *matrix =
        (bv_rotated_matrix){rows, features, (int8_t *)edges[0]->constant->data,
                            (float *)edges[1]->constant->data, (float *)edges[2]->constant->data};
    return BEVEL_OK;
}

/* ---- Linear layers ---- */

static bool is_linear_layer(const bv_node *node) {
    if (!bv_is_kind(node, "Linear") || !is_dense_float(node->inputs[LINEAR_PANELS]))
        return false;
    const bv_view *panels = node->inputs[LINEAR_PANELS]->constant;
    const bv_edge *bias = bv_input_or_null(node, LINEAR_BIAS);
    const int64_t columns = bv_int_attribute(node, "columns", 0);
    return panels->ndim == 3 && panels->count > 0 && columns > 0 && columns <= panels->count &&
           panels->shape[0] == bv_panel_count(columns) && panels->shape[2] == BV_PANEL &&
           (!bias || (is_dense_float(bias) && bias->constant->count == columns));
}

static bool scores_a_vocabulary(const bv_node *node) {
    return is_linear_layer(node) && bv_int_attribute(node, "columns", 0) >= FEWEST_WORDS;
}

static void add_form(const bv_float_layer *layer, int variant, double rows, bv_ladder *ladder) {
    static const char *const names[] = {"rotated", "precise", "rotated, centred",
                                        "precise, centred"};
    const double depth =
        (double)bv_rotated_depth(layer->node->inputs[LINEAR_PANELS]->constant->shape[1]);
    const double weights = depth * (double)bv_int_attribute(layer->node, "columns", 0);
    const double row_cost = weights * (variant & PRECISE ? PRECISE_PRODUCT : BOUNDED_PRODUCT) +
                            depth * ROTATED_FEATURE + ROTATED_ROW;
    ladder->forms[ladder->count++] =
        (bv_form){names[variant], variant, weights * WEIGHT_BYTE + rows * row_cost,
                  .is_calibrated = variant & CALIBRATED, .is_safe = !layer->reads_raw_input};
}

/* A language model's answer is the best of many close scores, which a small error changes. So
 * unless samples say otherwise, all its layers are precise. */
static bevel_status list_linear_forms(bevel_context *context, const bv_float_layer *layer,
                                      bv_ladder *ladder) {
    const bv_view *panels = layer->node->inputs[LINEAR_PANELS]->constant;
    const int64_t features = panels->shape[1];
    if ((ladder->reason = why_not_rotated(panels, features)))
        return BEVEL_OK;
    const double rows = layer->input ? layer->input->elements / (double)features : 1;
    ladder->float_cost = (double)panels->count * (4 * WEIGHT_BYTE + rows * FLOAT_PRODUCT);
    if (bv_int_attribute(layer->node, "columns", 0) <= MOST_HEAD_COLUMNS &&
        features >= FEWEST_HEAD_FEATURES) {
        ladder->reason = "rounding its input would take longer than its few outputs";
        return BEVEL_OK;
    }
    const int calibrated = layer->channels && layer->channels->count == features ? CALIBRATED : 0;
    if (layer->is_last && scores_a_vocabulary(layer->node)) { /* it may be tied to a table */
        add_form(layer, PRECISE, rows, ladder);
    } else {
        if (calibrated || !scores_a_vocabulary(layer->last_layer))
            add_form(layer, calibrated, rows, ladder);
        add_form(layer, calibrated | PRECISE, rows, ladder);
    }
    if (layer->reads_raw_input && !calibrated)
        ladder->reason = "its input's columns may have any scales";
    return BEVEL_OK;
}

static bevel_status unpack_weights(bevel_context *context, const bv_view *panels, int64_t columns,
                                   float **weights) {
    const int64_t features = panels->shape[1], size = sizeof(float);
    BV_TRY(bv_scratch_take(context, columns * features, size, weights));
    for (int64_t first = 0; first < columns; first += BV_PANEL)
        bv_copy_matrix(
            context, bv_min(BV_PANEL, columns - first), features,
            (bv_matrix){panels->data + first * features * size, BV_F32, size, BV_PANEL * size},
            bv_row_major(*weights + first * features, BV_F32, features * size));
    return BEVEL_OK;
}

static bevel_status copy_bias(const bv_rewriter *r, int64_t columns, bv_edge **bias) {
    const bv_view *given = *bias ? (*bias)->constant : NULL;
    BV_TRY(bv_new_constant(r->context, r->network, NULL, BV_F32, given ? given->ndim : 1,
                           given ? given->shape : &columns, bias));
    if (given)
        memcpy((*bias)->constant->data, given->data, columns * sizeof(float));
    else
        memset((*bias)->constant->data, 0, columns * sizeof(float));
    return BEVEL_OK;
}

static bevel_status rewrite_linear(const bv_rewriter *r, const bv_float_layer *layer,
                                   const bv_form *form, bv_node *node) {
    const bv_view *panels = node->inputs[LINEAR_PANELS]->constant;
    const int64_t columns = bv_int_attribute(node, "columns", 0);
    bv_edge *rotated[3], *bias = bv_input_or_null(node, LINEAR_BIAS);
    bv_rotated_matrix matrix;
    float *weights;
    BV_TRY(unpack_weights(r->context, panels, columns, &weights));
    BV_TRY(new_rotated(r, columns, panels->shape[1], rotated, &matrix));
    matrix.is_precise = form->variant & PRECISE;
    if (form->variant & CALIBRATED) {
        const bv_feature_moments moments = {layer->channels->mean, layer->channels->mean_square};
        BV_TRY(copy_bias(r, columns, &bias));
        BV_TRY(bv_rotate_weights(r->context, weights, &moments, (float *)bias->constant->data,
                                 &matrix));
    } else {
        BV_TRY(bv_rotate_weights(r->context, weights, NULL, NULL, &matrix));
    }

    static const char *const kept[] = {"perm", "activation", "activation_parameters"};
    bevel_attribute attributes[BV_COUNT(kept)];
    int count = 0;
    for (int i = 0; i < BV_COUNT(kept); i++)
        if (bv_find_attribute(node, kept[i]))
            attributes[count++] = *bv_find_attribute(node, kept[i]);
    bv_edge *inputs[BV_INT8_LINEAR_INPUTS] = {[BV_INT8_LINEAR_X] = node->inputs[LINEAR_X],
                                              [BV_INT8_LINEAR_WEIGHTS] = rotated[0],
                                              [BV_INT8_LINEAR_SCALES] = rotated[1],
                                              [BV_INT8_LINEAR_BIAS] = bias,
                                              [BV_INT8_LINEAR_RESIDUAL] =
                                                  bv_input_or_null(node, LINEAR_RESIDUAL),
                                              [BV_INT8_LINEAR_ROTATION] = rotated[2]};
    return bv_rewrite_node(
        r->context, r->network, node,
        &(bv_node_spec){"Int8Linear", NULL, BV_COUNT(inputs), inputs, count, attributes});
}

/* The attention whose result that is, however its axes are arranged; or NULL. */
static bv_node *attention_behind(const bv_edge *x) {
    enum { MOST_VIEWS = 4 };
    for (int i = 0; i <= MOST_VIEWS && x->producer; i++) {
        bv_node *node = x->producer;
        if (bv_is_kind(node, "Attention") || bv_is_kind(node, "FusedAttention"))
            return x == node->outputs[0] ? node : NULL;
        if (!bv_is_kind(node, "Reshape") && !bv_is_kind(node, "Transpose"))
            break;
        x = node->inputs[0];
    }
    return NULL;
}

/* Attention can have int16 products where its result is rounded to int8 anyway. */
static bevel_status round_attention(const bv_rewriter *r, const bv_observations *seen) {
    for (const bv_node *layer = r->graph->first; layer; layer = layer->next) {
        bv_node *node =
            bv_is_kind(layer, "Int8Linear") && bv_input_or_null(layer, BV_INT8_LINEAR_ROTATION)
                ? attention_behind(layer->inputs[BV_INT8_LINEAR_X])
                : NULL;
        if (!node || bv_find_attribute(node, "int16"))
            continue;
        const int count = node->attribute_count;
        const bevel_attribute allowed = BV_INT("int16", 1);
        bevel_attribute *attributes;
        BV_TRY(bv_scratch_take(r->context, count + 1, sizeof *attributes, &attributes));
        for (int i = 0; i <= count; i++)
            attributes[i] = i < count ? node->attributes[i] : allowed;
        BV_TRY(bv_rewrite_node(r->context, r->network, node,
                               &(bv_node_spec){node->kind->name, NULL, node->input_count,
                                               node->inputs, count + 1, attributes}));
    }
    return BEVEL_OK;
}

const bv_layer_family bv_linear_family = {is_linear_layer, -1, list_linear_forms, rewrite_linear,
                                          round_attention};

/* ---- Tables ---- */

static bool is_table(const bv_node *node) {
    if (!bv_is_kind(node, "Gather") || !bv_is_float_constant(node->inputs[0]))
        return false;
    const bv_view *table = node->inputs[0]->constant;
    const int64_t axis = bv_int_attribute(node, "axis", 0);
    return table->ndim == 2 && (axis == 0 || axis == -2) && bv_is_dense(table) &&
           table->count >= FEWEST_TABLE_ELEMENTS && table->shape[1] >= FEWEST_TABLE_FEATURES;
}

/* It saves memory rather than time, so its cost is what its bytes would take to read. */
static bevel_status list_table_forms(bevel_context *context, const bv_float_layer *layer,
                                     bv_ladder *ladder) {
    const bv_view *table = layer->node->inputs[0]->constant;
    if ((ladder->reason = why_not_rotated(table, table->shape[1])))
        return BEVEL_OK;
    const int64_t bytes = table->shape[0] * (bv_rotated_depth(table->shape[1]) + 4);
    ladder->float_cost = 4 * (double)table->count * WEIGHT_BYTE;
    ladder->forms[ladder->count++] =
        (bv_form){"precise", PRECISE, (double)bytes * WEIGHT_BYTE, .is_safe = true};
    return BEVEL_OK;
}

static bevel_status rewrite_table(const bv_rewriter *r, const bv_float_layer *layer,
                                  const bv_form *form, bv_node *node) {
    const bv_view *table = node->inputs[0]->constant;
    bv_edge *rotated[3];
    bv_rotated_matrix matrix;
    BV_TRY(new_rotated(r, table->shape[0], table->shape[1], rotated, &matrix));
    matrix.is_precise = true;
    BV_TRY(bv_rotate_weights(r->context, (const float *)table->data, NULL, NULL, &matrix));
    return bv_rewrite_node(r->context, r->network, node,
                           &(bv_node_spec){"Int8Gather", BV_INPUTS(rotated[0], node->inputs[1],
                                                                   rotated[1], rotated[2])});
}

const bv_layer_family bv_table_family = {is_table, 0, list_table_forms, rewrite_table};
