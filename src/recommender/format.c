/* A model's file is a file of tables with more tensors and metadata. docs/model.md lists them. */
#include "io/format.h"
#include "embedding/files.h"
#include "recommender/parts.h"

#define KEY "bevel.model"
static const char version[] = "1";
static const char *const stages[] = {"bottom", "cross", "top"};
static const char *const interactions[] = {"dot", "cross"}, *const poolings[] = {"sum", "mean"};
static const char *const truths[] = {"false", "true"};

static int64_t layers_in(const bv_model_network *network, int stage) {
    return network->first_layer[stage + 1] - network->first_layer[stage];
}

static bv_entry_name name_in_stage(int stage, int64_t index, const char *field) {
    if (stage == BV_STAGE_CROSS)
        return bv_make_name("cross.%" PRId64 ".%s.%s", index / 2, index % 2 ? "up" : "down", field);
    return bv_make_name("%s.%" PRId64 ".%s", stages[stage], index, field);
}

bv_entry_name bv_layer_name(const bv_model_network *network, int64_t layer, const char *field) {
    int stage = BV_STAGE_TOP;
    while (stage > BV_STAGE_BOTTOM && layer < network->first_layer[stage])
        stage--;
    return name_in_stage(stage, layer - network->first_layer[stage], field);
}

static bv_entry_name key_of(const char *field) { return bv_make_name(KEY ".%s", field); }

static bv_entry_name item_key(const char *list, int64_t index, const char *field) {
    return bv_make_name(KEY ".%s.%" PRId64 ".%s", list, index, field);
}

/* ---- Reading ---- */

static bevel_status read_count(bevel_context *context, const bevel_file *file, const char *list,
                               int64_t *count) {
    return bv_get_number(context, file, key_of(list), 0, BEVEL_MAX_MODEL_PARTS, count);
}

static bevel_status read_outline(bevel_context *context, const bevel_file *file,
                                 bv_model_parts *p) {
    int32_t interaction, weighted, ignores_weights = true; /* in files without that entry */
    BV_TRY(bv_check_file_kind(context, file, BV_FILE_OF_MODEL, version));
    BV_TRY(bv_get_choice(context, file, key_of("interaction"), interactions, &interaction));
    BV_TRY(bv_get_choice(context, file, key_of("weighted"), truths, &weighted));
    if (bevel_file_find_metadata(file, KEY ".ignores_weights"))
        BV_TRY(bv_get_choice(context, file, key_of("ignores_weights"), truths, &ignores_weights));
    *p = (bv_model_parts){.network.interaction = (bevel_interaction)interaction,
                          .weighted = weighted,
                          .ignores_weights = ignores_weights && !weighted};
    for (int stage = 0; stage < BV_STAGES; stage++) {
        int64_t count;
        BV_TRY(read_count(context, file, stages[stage], &count));
        p->network.first_layer[stage + 1] = p->network.first_layer[stage] + count;
    }
    BV_TRY(read_count(context, file, "features", &p->feature_count));
    return bv_read_model_tables(context, file, &p->tables);
}

static bevel_status read_layer(bevel_context *context, const bevel_file *file,
                               const bv_model_parts *p, int64_t index) {
    bevel_model_layer *layer = &p->layers[index];
    const bevel_tensor *weight;
    BV_TRY(bv_get_tensor(context, file, bv_layer_name(&p->network, index, "weight"), &weight));
    *layer = bevel_model_layer_of(*weight, NULL);
    BV_TRY(
        bv_get_tensor(context, file, bv_layer_name(&p->network, index, "scales"), &layer->scales));
    return bv_get_tensor(context, file, bv_layer_name(&p->network, index, "bias"), &layer->bias);
}

static bevel_status read_feature(bevel_context *context, const bevel_file *file, int64_t index,
                                 bevel_model_feature *f) {
    *f = bevel_model_feature_of(NULL, NULL, BEVEL_POOL_SUM);
    BV_TRY(bv_get_text(context, file, item_key("features", index, "key"), &f->key));
    BV_TRY(bv_get_text(context, file, item_key("features", index, "table"), &f->table));
    return bv_get_choice(context, file, item_key("features", index, "pooling"), poolings,
                         &f->pooling);
}

/* A count that is too low would give another model, which might well run. */
static bevel_status expect_absent(bevel_context *context, const bevel_file *file,
                                  bv_entry_name name) {
    if (!bevel_file_find(file, name.text))
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "it has the tensor '%s', which its metadata does not count", name.text);
}

bevel_status bv_read_parts(bevel_context *context, const bevel_file *file, bv_model_parts *p) {
    BV_TRY(read_outline(context, file, p));
    BV_TRY(bv_take_parts(context, p));
    for (int64_t i = 0; i < p->feature_count; i++)
        BV_TRY(read_feature(context, file, i, &p->features[i]));
    for (int64_t i = 0; i < bv_model_layer_count(&p->network); i++)
        BV_TRY(read_layer(context, file, p, i));
    for (int stage = 0; stage < BV_STAGES; stage++)
        BV_TRY(expect_absent(context, file,
                             name_in_stage(stage, layers_in(&p->network, stage), "weight")));
    return BEVEL_OK;
}

/* ---- Writing ---- */

/* Whether `name` is `list`, a dot and a number, and perhaps more. */
static bool is_item_of(const char *name, const char *list) {
    const size_t length = strlen(list);
    return bv_starts_with(name, list) && name[length] == '.' && name[length + 1] >= '0' &&
           name[length + 1] <= '9';
}

static bool belongs_to_model(const bevel_file *old, const char *name, bool is_tensor) {
    bool belongs = is_tensor ? is_item_of(name, "map") : bv_starts_with(name, KEY);
    for (int stage = 0; stage < BV_STAGES && is_tensor; stage++)
        belongs |= is_item_of(name, stages[stage]);
    return belongs || bv_belongs_to_tables(old, name, is_tensor);
}

bevel_status bv_write_parts(bevel_context *context, const char *path, const bv_model_parts *p) {
    enum { OUTLINE_ENTRIES = 6 + BV_STAGES };
    const bv_model_network *network = &p->network;
    bv_file_entries e;
    BV_TRY(bv_take_entries(context, 3 * bv_model_layer_count(network) + 2 * p->tables.map_count,
                           OUTLINE_ENTRIES + 3 * p->feature_count + 2 * p->tables.map_count, &e));
    bv_put_text(&e, bv_make_name(KEY), version);
    bv_put_text(&e, key_of("interaction"), interactions[network->interaction]);
    bv_put_text(&e, key_of("weighted"), truths[p->weighted]);
    bv_put_text(&e, key_of("ignores_weights"), truths[p->ignores_weights]);
    bv_put_number(&e, key_of("features"), p->feature_count);
    for (int stage = 0; stage < BV_STAGES; stage++)
        bv_put_number(&e, key_of(stages[stage]), layers_in(network, stage));
    for (int64_t i = 0; i < p->feature_count; i++) {
        bv_put_text(&e, item_key("features", i, "key"), p->features[i].key);
        bv_put_text(&e, item_key("features", i, "table"), p->features[i].table);
        bv_put_text(&e, item_key("features", i, "pooling"), poolings[p->features[i].pooling]);
    }
    bv_put_maps(&e, &p->tables);
    for (int64_t i = 0; i < bv_model_layer_count(network); i++) {
        bv_put_tensor(&e, bv_layer_name(network, i, "weight"), &p->layers[i].weight);
        bv_put_tensor(&e, bv_layer_name(network, i, "scales"), p->layers[i].scales);
        bv_put_tensor(&e, bv_layer_name(network, i, "bias"), p->layers[i].bias);
    }
    static const bv_save_rules rules = {BV_FILE_OF_MODEL, belongs_to_model, NULL};
    const bv_file_contents others = bv_contents_of(&e);
    return bv_save_tables(context, path, p->tables.tables, p->tables.count, &others, &rules);
}
