/* A model's file is a file of tables with more tensors and metadata. docs/formats.md has them. */
#include "io/format.h"
#include "embedding/files.h"
#include "network/file.h"
#include "recommender/parts.h"

#define KEY "bevel.model"
/* Format 1 has only DLRMs whose layers are all int8, so a reader of format 2 reads it too. */
static const char version[] = "2", first_version[] = "1";

enum { INTERACTION_OF_NETWORK = BEVEL_INTERACTION_CROSS + 1 };
static const char *const interactions[] = {"dot", "cross", "network", NULL};
static const char *const poolings[] = {"sum", "mean", "max", "none", NULL};
static const char *const truths[] = {"false", "true", NULL};

static int64_t layers_in(const bv_dlrm *dlrm, int stage) {
    return dlrm->first_layer[stage + 1] - dlrm->first_layer[stage];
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

/* Without the entry, *truth stays. */
static bevel_status read_truth(bevel_context *context, const bevel_file *file, bv_entry_name key,
                               bool *truth) {
    int32_t choice = *truth;
    if (bevel_file_find_metadata(file, key.text))
        BV_TRY(bv_get_choice(context, file, key, truths, &choice));
    *truth = choice;
    return BEVEL_OK;
}

static bool has_first_version(const bevel_file *file) {
    const char *found = bevel_file_find_metadata(file, KEY);
    return found && strcmp(found, first_version) == 0;
}

static bevel_status check_network_version(bevel_context *context, const bevel_file *file) {
    const char *found;
    BV_TRY(bv_get_text(context, file, key_of("network"), &found));
    return strcmp(found, BV_NETWORK_VERSION) == 0
               ? BEVEL_OK
               : BV_FAIL(context, BEVEL_ERROR_VALUE,
                         "its network was saved in format %.20s: load it with a later Bevel",
                         found);
}

static bevel_status read_outline(bevel_context *context, const bevel_file *file,
                                 bv_model_parts *p) {
    int32_t interaction, weighted;
    bool ignores_weights = true;
    BV_TRY(bv_check_file_kind(context, file, BV_FILE_OF_MODEL,
                              has_first_version(file) ? first_version : version));
    BV_TRY(bv_get_choice(context, file, key_of("interaction"), interactions, &interaction));
    BV_TRY(bv_get_choice(context, file, key_of("weighted"), truths, &weighted));
    BV_TRY(read_truth(context, file, key_of("ignores_weights"), &ignores_weights));
    *p = (bv_model_parts){.weighted = weighted,
                          .ignores_weights = ignores_weights && !weighted,
                          .is_dlrm = interaction != INTERACTION_OF_NETWORK};
    if (p->is_dlrm)
        p->dlrm.interaction = (bevel_interaction)interaction;
    else
        BV_TRY(check_network_version(context, file));
    for (int stage = 0; stage < BV_STAGES && p->is_dlrm; stage++) {
        int64_t count;
        BV_TRY(read_count(context, file, bv_stage_names[stage], &count));
        p->dlrm.first_layer[stage + 1] = p->dlrm.first_layer[stage] + count;
    }
    BV_TRY(read_count(context, file, "features", &p->feature_count));
    return bv_read_model_tables(context, file, &p->tables);
}

static bevel_status read_layer(bevel_context *context, const bevel_file *file, const bv_dlrm *dlrm,
                               int64_t index) {
    bevel_model_layer *layer = &dlrm->layers[index];
    const bv_entry_name scales = bv_layer_name(dlrm, index, "scales");
    const bevel_tensor *weight;
    BV_TRY(bv_get_tensor(context, file, bv_layer_name(dlrm, index, "weight"), &weight));
    *layer = bevel_model_layer_of(*weight, NULL);
    if (weight->dtype.code == BEVEL_INT8.code || bevel_file_find(file, scales.text))
        BV_TRY(bv_get_tensor(context, file, scales, &layer->scales));
    return bv_get_tensor(context, file, bv_layer_name(dlrm, index, "bias"), &layer->bias);
}

static bevel_status read_feature(bevel_context *context, const bevel_file *file, int64_t index,
                                 bevel_model_feature *f) {
    const bv_entry_name padding = item_key("features", index, "padding");
    *f = bevel_model_feature_of(NULL, NULL, BEVEL_POOL_SUM);
    BV_TRY(bv_get_text(context, file, item_key("features", index, "key"), &f->key));
    BV_TRY(bv_get_text(context, file, item_key("features", index, "table"), &f->table));
    if (bevel_file_find_metadata(file, padding.text))
        BV_TRY(bv_get_number(context, file, padding, 0, INT64_MAX, &f->padding));
    BV_TRY(read_truth(context, file, item_key("features", index, "ignores_weights"),
                      &f->ignores_weights));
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
    for (int64_t i = 0; i < bv_dlrm_layer_count(&p->dlrm); i++)
        BV_TRY(read_layer(context, file, &p->dlrm, i));
    for (int stage = 0; stage < BV_STAGES && p->is_dlrm; stage++)
        BV_TRY(expect_absent(context, file,
                             bv_name_in_stage(stage, layers_in(&p->dlrm, stage), "weight")));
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
    bool belongs = is_tensor ? is_item_of(name, "map") || bv_is_network_tensor(name)
                             : bv_starts_with(name, KEY);
    for (int stage = 0; stage < BV_STAGES && is_tensor; stage++)
        belongs |= is_item_of(name, bv_stage_names[stage]);
    return belongs || bv_belongs_to_tables(old, name, is_tensor);
}

enum { ENTRIES_OF_OUTLINE = 6 + BV_STAGES, ENTRIES_OF_FEATURE = 5 };

static void put_feature(bv_file_entries *e, int64_t index, const bevel_model_feature *f) {
    bv_put_text(e, item_key("features", index, "key"), f->key);
    bv_put_text(e, item_key("features", index, "table"), f->table);
    bv_put_text(e, item_key("features", index, "pooling"), poolings[f->pooling]);
    if (f->padding >= 0)
        bv_put_number(e, item_key("features", index, "padding"), f->padding);
    if (f->ignores_weights)
        bv_put_text(e, item_key("features", index, "ignores_weights"), truths[true]);
}

static void put_dlrm(bv_file_entries *e, const bv_dlrm *dlrm) {
    bv_put_text(e, key_of("interaction"), interactions[dlrm->interaction]);
    for (int stage = 0; stage < BV_STAGES; stage++)
        bv_put_number(e, key_of(bv_stage_names[stage]), layers_in(dlrm, stage));
    for (int64_t i = 0; i < bv_dlrm_layer_count(dlrm); i++) {
        bv_put_tensor(e, bv_layer_name(dlrm, i, "weight"), &dlrm->layers[i].weight);
        bv_put_tensor(e, bv_layer_name(dlrm, i, "scales"), dlrm->layers[i].scales);
        bv_put_tensor(e, bv_layer_name(dlrm, i, "bias"), dlrm->layers[i].bias);
    }
}

static void put_network(bv_file_entries *e, const bv_file_contents *network) {
    bv_put_text(e, key_of("interaction"), interactions[INTERACTION_OF_NETWORK]);
    bv_put_text(e, key_of("network"), BV_NETWORK_VERSION);
    for (int64_t i = 0; i < network->tensor_count; i++)
        bv_put_tensor(e, bv_make_name("%s", network->tensors[i].name), &network->tensors[i].tensor);
}

bevel_status bv_write_parts(bevel_context *context, const char *path, const bv_model_parts *p,
                            const bevel_network *network) {
    bv_file_contents graph = {0};
    bv_file_entries e;
    if (network)
        BV_TRY(bv_network_contents(context, network, &graph));
    BV_TRY(bv_take_entries(
        context, graph.tensor_count + 3 * bv_dlrm_layer_count(&p->dlrm) + 2 * p->tables.map_count,
        ENTRIES_OF_OUTLINE + ENTRIES_OF_FEATURE * p->feature_count + 2 * p->tables.map_count, &e));
    bv_put_text(&e, bv_make_name(KEY), version);
    bv_put_text(&e, key_of("weighted"), truths[p->weighted]);
    bv_put_text(&e, key_of("ignores_weights"), truths[p->ignores_weights]);
    bv_put_number(&e, key_of("features"), p->feature_count);
    for (int64_t i = 0; i < p->feature_count; i++)
        put_feature(&e, i, &p->features[i]);
    bv_put_maps(&e, &p->tables);
    if (network)
        put_network(&e, &graph);
    else
        put_dlrm(&e, &p->dlrm);
    static const bv_save_rules rules = {BV_FILE_OF_MODEL, belongs_to_model, NULL};
    const bv_file_contents others = bv_contents_of(&e);
    return bv_save_tables(context, path, p->tables.tables, p->tables.count, &others, &rules);
}
