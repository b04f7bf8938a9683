/* bevel_model_save: a caller's parts become what a file holds. */
#include <math.h>

#include "bevel/quantized.h"
#include "recommender/parts.h"

static bevel_status check_list(bevel_context *context, const void *items, int64_t count,
                               const char *name) {
    return bv_check_list(context, items, count, BEVEL_MAX_MODEL_PARTS, name);
}

/* A caller's array of structs, each laid over `defaults`, as an array of this version's. */
static bevel_status copy_list(bevel_context *context, const void *given, int64_t count,
                              const char *name, const void *defaults, void *copies) {
    const size_t size = *(const size_t *)defaults;
    for (int64_t i = 0; i < count; i++) {
        char *copy = (char *)copies + i * bv_struct_stride(size);
        memcpy(copy, defaults, size);
        BV_TRY(bv_read_options(context, bv_struct_at(given, i), name, copy));
        memcpy(copy, &size, sizeof size);
    }
    return BEVEL_OK;
}

static bevel_status copy_parts(bevel_context *context, const bevel_model_parts *g,
                               bv_model_parts *p) {
    const struct {
        const bevel_model_layer *layers;
        int64_t count;
        const char *name;
    } stages[BV_STAGES] = {{g->bottom, g->bottom_count, "bottom"},
                           {g->cross, g->cross_count, "cross"},
                           {g->top, g->top_count, "top"}};
    if ((unsigned)g->interaction > BEVEL_INTERACTION_CROSS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "interaction is %d, expected a bevel_interaction", g->interaction);
    if (g->weighted && g->ignores_weights)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "weighted and ignores_weights are both set");
    BV_TRY(check_list(context, g->tables, g->table_count, "tables"));
    BV_TRY(check_list(context, g->features, g->feature_count, "features"));
    BV_TRY(check_list(context, g->maps, g->map_count, "maps"));
    *p = (bv_model_parts){.network.interaction = (bevel_interaction)g->interaction,
                          .weighted = g->weighted,
                          .ignores_weights = g->ignores_weights,
                          .tables = {.count = g->table_count, .map_count = g->map_count},
                          .feature_count = g->feature_count};
    int64_t *first = p->network.first_layer;
    for (int stage = 0; stage < BV_STAGES; stage++) {
        BV_TRY(check_list(context, stages[stage].layers, stages[stage].count, stages[stage].name));
        first[stage + 1] = first[stage] + stages[stage].count;
    }
    BV_TRY(bv_take_model_tables(context, &p->tables));
    BV_TRY(bv_take_parts(context, p));
    const bevel_table table = bevel_float_table((bevel_tensor){0});
    const bevel_model_feature feature = bevel_model_feature_of(NULL, NULL, BEVEL_POOL_SUM);
    const bevel_id_map map = bevel_id_map_of(NULL, (bevel_tensor){0}, NULL);
    const bevel_model_layer layer = bevel_model_layer_of((bevel_tensor){0}, NULL);
    BV_TRY(copy_list(context, g->tables, g->table_count, "table", &table, p->tables.tables));
    BV_TRY(copy_list(context, g->features, p->feature_count, "feature", &feature, p->features));
    BV_TRY(copy_list(context, g->maps, g->map_count, "map", &map, p->tables.maps));
    for (int stage = 0; stage < BV_STAGES; stage++)
        BV_TRY(copy_list(context, stages[stage].layers, stages[stage].count, "layer", &layer,
                         p->layers + first[stage]));
    return BEVEL_OK;
}

/* A dense tensor of zeros in scratch memory, with the first `ndim` sizes of `like`. */
static bevel_status take_tensor(bevel_context *context, bevel_dtype dtype, int ndim,
                                const bevel_tensor *like, const bevel_tensor **tensor) {
    bevel_tensor *made;
    void *data;
    BV_TRY(bv_scratch_take(context, 1, sizeof *made, &made));
    BV_TRY(bv_scratch_take_zeroed(context, like->shape[0] * (ndim == 2 ? like->shape[1] : 1),
                                  dtype.bits / 8, &data));
    *made = bevel_dense(data, dtype, ndim, like->shape);
    *tensor = made;
    return BEVEL_OK;
}

/* Of a tensor that has been checked. */
static bevel_status read_as(bevel_context *context, const bevel_tensor *tensor, bv_type type,
                            void *pointer) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, "a tensor", BV_ANY, &view));
    return bv_read(context, &view, type, pointer);
}

/* ---- Layers ---- */

static bevel_status quantize_weight(bevel_context *context, bevel_model_layer *layer) {
    const bevel_tensor *codes, *zero_points;
    BV_TRY(take_tensor(context, BEVEL_INT8, 2, &layer->weight, &codes));
    BV_TRY(take_tensor(context, BEVEL_FLOAT32, 1, codes, &layer->scales));
    BV_TRY(take_tensor(context, BEVEL_INT32, 1, codes, &zero_points));
    bevel_choice_options choice = bevel_choice_defaults();
    choice.dtype = BEVEL_INT8;
    choice.symmetric = choice.per_channel = true;
    BV_TRY(bevel_choose_quantization(context, &layer->weight, &choice, layer->scales, zero_points));
    const bevel_quantization quantization = bevel_per_channel(layer->scales, NULL, 0);
    BV_TRY(bevel_quantize(context, &layer->weight, &quantization, codes));
    layer->weight = *codes;
    return BEVEL_OK;
}

static bevel_status check_bias(bevel_context *context, const bevel_tensor *bias,
                               bv_entry_name name) {
    const float *values;
    BV_TRY(read_as(context, bias, BV_F32, &values));
    for (int64_t i = 0; i < bias->shape[0]; i++)
        if (!isfinite(values[i]))
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s[%" PRId64 "] is %g", name.text, i,
                           (double)values[i]);
    return BEVEL_OK;
}

/* Gives it int8 weights and a bias. */
static bevel_status finish_layer(bevel_context *context, const bv_model_parts *p, int64_t index) {
    bevel_model_layer *layer = &p->layers[index];
    if (!layer->bias)
        BV_TRY(take_tensor(context, BEVEL_FLOAT32, 1, &layer->weight, &layer->bias));
    BV_TRY(check_bias(context, layer->bias, bv_layer_name(&p->network, index, "bias")));
    if (!layer->scales)
        return bv_blame(context, quantize_weight(context, layer), "tensor",
                        bv_layer_name(&p->network, index, "weight").text);
    const bevel_quantization quantization = bevel_per_channel(layer->scales, NULL, 0);
    return bv_blame(context, bevel_check_quantization(context, &layer->weight, &quantization),
                    "tensor", bv_layer_name(&p->network, index, "scales").text);
}

bevel_status bevel_model_save(bevel_context *context, const char *path,
                              const bevel_model_parts *given) {
    bevel_model_parts parts = bevel_model_parts_of(NULL, 0, NULL, 0);
    bv_model_parts p;
    BV_CALL(context);
    BV_TRY(bv_require(context, given, "parts"));
    BV_TRY(bv_read_options(context, given, "parts", &parts));
    BV_TRY(copy_parts(context, &parts, &p));
    BV_TRY(bv_check_model_tables(context, &p.tables));
    BV_TRY(bv_check_parts(context, &p));
    BV_TRY(bv_sort_maps(context, &p.tables));
    for (int64_t i = 0; i < bv_model_layer_count(&p.network); i++) {
        BV_TRY(bv_note_work(context, p.layers[i].weight.shape[0] * p.layers[i].weight.shape[1]));
        BV_TRY(finish_layer(context, &p, i));
    }
    return bv_write_parts(context, path, &p);
}
