#include "recommender/parts.h"

#include "recommender/kernels/interaction.h"

bevel_status bv_take_parts(bevel_context *context, bv_model_parts *p) {
    BV_TRY(bv_scratch_take(context, p->feature_count, sizeof *p->features, &p->features));
    BV_TRY(bv_scratch_take(context, p->feature_count, sizeof(int64_t), &p->table_of_feature));
    return bv_scratch_take(context, bv_model_layer_count(&p->network), sizeof *p->layers,
                           &p->layers);
}

/* ---- Tables and features ---- */

static bevel_status check_widths(bevel_context *context, const bv_model_parts *p) {
    const int64_t last_bottom = p->network.first_layer[BV_STAGE_CROSS] - 1;
    for (int64_t i = 0; i < p->tables.count; i++)
        if (p->tables.dims[i] != p->network.dim)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "table '%.100s' has width %" PRId64 ", but %s has %" PRId64 " outputs",
                           p->tables.names[i], p->tables.dims[i],
                           bv_layer_name(&p->network, last_bottom, "weight").text, p->network.dim);
    return BEVEL_OK;
}

static bevel_status check_features(bevel_context *context, const bv_model_parts *p) {
    bv_name_pointer *keys;
    BV_TRY(bv_index_distinct_names(context, &p->features->key, p->feature_count,
                                   sizeof *p->features, "a feature's key", &keys));
    for (int64_t i = 0; i < p->feature_count; i++) {
        const bevel_model_feature f = p->features[i];
        if (f.pooling != BEVEL_POOL_SUM && f.pooling != BEVEL_POOL_MEAN)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "feature '%.100s': pooling is %d, expected a sum or a mean", f.key,
                           f.pooling);
        BV_TRY(bv_blame(context,
                        bv_find_model_table(context, &p->tables, f.table, &p->table_of_feature[i]),
                        "feature", f.key));
    }
    return BEVEL_OK;
}

/* ---- Layers ---- */

enum { ANY_WIDTH = -1 };

static bevel_status check_terms(bevel_context *context, const bevel_tensor *tensor,
                                bv_entry_name name, int64_t outputs) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name.text, BV_FLOATS, &view));
    return bv_expect_shape(context, &view, 1, &outputs, "[outputs]");
}

/* `width` is what the layer is given, and becomes what it gives. */
static bevel_status check_layer(bevel_context *context, bv_model_parts *p, int64_t index,
                                int64_t outputs, int64_t *width) {
    const bevel_model_layer *layer = &p->layers[index];
    const bv_entry_name name = bv_layer_name(&p->network, index, "weight");
    bv_view weight;
    BV_TRY(
        bv_view_of(context, &layer->weight, name.text, layer->scales ? BV_I8 : BV_FLOATS, &weight));
    BV_TRY(bv_expect_ndim(context, &weight, 2, "[outputs, inputs]"));
    const int64_t widest = bv_max(weight.shape[0], weight.shape[1]);
    if (weight.count == 0 || widest > BEVEL_MAX_MODEL_WIDTH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s has shape [%" PRId64 ", %" PRId64 "], expected sizes of 1 to %d",
                       name.text, weight.shape[0], weight.shape[1], BEVEL_MAX_MODEL_WIDTH);
    const int64_t shape[] = {outputs == ANY_WIDTH ? weight.shape[0] : outputs,
                             *width == ANY_WIDTH ? weight.shape[1] : *width};
    BV_TRY(bv_expect_shape(context, &weight, 2, shape, "to fit what comes before it"));
    if (layer->scales)
        BV_TRY(check_terms(context, layer->scales, bv_layer_name(&p->network, index, "scales"),
                           shape[0]));
    if (layer->bias)
        BV_TRY(
            check_terms(context, layer->bias, bv_layer_name(&p->network, index, "bias"), shape[0]));
    p->network.widest = bv_max(p->network.widest, widest);
    *width = shape[0];
    return BEVEL_OK;
}

static bevel_status check_stage(bevel_context *context, bv_model_parts *p, bv_model_stage stage,
                                int64_t *width) {
    const int64_t first = p->network.first_layer[stage], given = *width;
    for (int64_t i = first; i < p->network.first_layer[stage + 1]; i++) {
        const bool is_up = stage == BV_STAGE_CROSS && (i - first) % 2;
        BV_TRY(check_layer(context, p, i, is_up ? given : ANY_WIDTH, width));
    }
    return BEVEL_OK;
}

static bevel_status check_counts(bevel_context *context, const bv_model_parts *p) {
    const int64_t *first = p->network.first_layer,
                  cross = first[BV_STAGE_TOP] - first[BV_STAGE_CROSS];
    if (p->feature_count == 0 || first[BV_STAGE_CROSS] == 0 ||
        first[BV_STAGES] == first[BV_STAGE_TOP])
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there is no %s",
                       p->feature_count == 0        ? "feature"
                       : first[BV_STAGE_CROSS] == 0 ? "bottom layer"
                                                    : "top layer");
    if (cross % 2)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has no layer up after it",
                       bv_layer_name(&p->network, first[BV_STAGE_TOP] - 1, "weight").text);
    if (cross > 0 && p->network.interaction == BEVEL_INTERACTION_DOT)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "there are cross layers, but the interaction is by dot products");
    return BEVEL_OK;
}

bevel_status bv_check_parts(bevel_context *context, bv_model_parts *p) {
    bv_model_network *network = &p->network;
    int64_t width = ANY_WIDTH;
    BV_TRY(check_counts(context, p));
    BV_TRY(check_stage(context, p, BV_STAGE_BOTTOM, &width));
    network->dense_width = p->layers[0].weight.shape[1];
    network->dim = width;

    BV_TRY(check_widths(context, p));
    BV_TRY(check_features(context, p));

    const int64_t rows = 1 + p->feature_count;
    width = rows * network->dim;
    if (width > BEVEL_MAX_MODEL_WIDTH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the bottom and %" PRId64 " features of width %" PRId64
                       " are wider than the limit of %d",
                       p->feature_count, network->dim, BEVEL_MAX_MODEL_WIDTH);
    network->widest = bv_max(network->widest, width);
    if (network->interaction == BEVEL_INTERACTION_DOT)
        width = network->dim + bv_pairs_before(rows, rows);
    BV_TRY(check_stage(context, p, BV_STAGE_CROSS, &width));
    BV_TRY(check_stage(context, p, BV_STAGE_TOP, &width));
    network->outputs = width;
    return BEVEL_OK;
}
