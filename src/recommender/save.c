/* bevel_model_save: a caller's parts become what a file holds. */
#include "recommender/wiring.h"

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
    *p = (bv_model_parts){.is_dlrm = !g->network,
                          .dlrm.interaction = (bevel_interaction)g->interaction,
                          .weighted = g->weighted,
                          .ignores_weights = g->ignores_weights,
                          .tables = {.count = g->table_count, .map_count = g->map_count},
                          .feature_count = g->feature_count};
    int64_t *first = p->dlrm.first_layer;
    for (int stage = 0; stage < BV_STAGES; stage++) {
        BV_TRY(check_list(context, stages[stage].layers, stages[stage].count, stages[stage].name));
        first[stage + 1] = first[stage] + stages[stage].count;
    }
    if (g->network && bv_dlrm_layer_count(&p->dlrm) > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there are both a network and a DLRM's layers");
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
                         p->dlrm.layers + first[stage]));
    return BEVEL_OK;
}

bevel_status bevel_model_save(bevel_context *context, const char *path,
                              const bevel_model_parts *given) {
    bevel_model_parts parts = bevel_model_parts_of(NULL, 0, NULL, 0);
    bv_model_parts p;
    bv_wiring wiring;
    BV_CALL(context);
    BV_TRY(bv_require(context, given, "parts"));
    BV_TRY(bv_read_options(context, given, "parts", &parts));
    BV_TRY(copy_parts(context, &parts, &p));
    BV_TRY(bv_check_model_tables(context, &p.tables));
    BV_TRY(bv_check_parts(context, &p));
    BV_TRY(p.is_dlrm ? bv_round_dlrm(context, &p.dlrm)
                     : bv_wire_network(context, &p, parts.network, &context->scratch, &wiring));
    BV_TRY(bv_sort_maps(context, &p.tables));
    return bv_write_parts(context, path, &p, parts.network);
}
