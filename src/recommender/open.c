/* bevel_model_open. The header is checked, and only then is anything large read and verified. */
#include "io/file.h"
#include "memory/prefault.h"
#include "quantized/layers/linear.h"
#include "recommender/model.h"

typedef struct loader {
    bevel_context *context;
    bevel_model_options options;
    bevel_region_options memory;
    bevel_file *file; /* until the model has it */
    bevel_model *model;
    bv_model_parts parts;
    int64_t packed_bytes; /* about the most that the layers take */
    bv_read_progress progress;
} loader;

/* ---- The model's own arrays ---- */

static void *carve(char **memory, int64_t count, size_t size) {
    *memory += count * size;
    return *memory - count * size;
}

static bevel_status allocate_model(loader *l) {
    const bv_model_parts *p = &l->parts;
    const int64_t layers = bv_model_layer_count(&p->network);
    const size_t bytes = sizeof(bevel_model) + (1 + p->feature_count) * sizeof(bevel_feature) +
                         p->feature_count * (sizeof(char *) + sizeof(bv_name_pointer)) +
                         layers * sizeof(bv_packed_layer);
    char *memory;
    BV_TRY(bv_allocate(l->context, (int64_t)bytes, &memory));
    memset(memory, 0, bytes);
    bevel_model *m = l->model = carve(&memory, 1, sizeof *m);
    *m = (bevel_model){.allocator = l->context->allocator,
                       .network = p->network,
                       .on_bad_id = l->options.on_bad_id,
                       .file = l->file};
    l->file = NULL;
    m->features = carve(&memory, 1 + p->feature_count, sizeof *m->features);
    m->keys = carve(&memory, p->feature_count, sizeof *m->keys);
    m->key_index = carve(&memory, p->feature_count, sizeof *m->key_index);
    m->layers = carve(&memory, layers, sizeof *m->layers);
    return BEVEL_OK;
}

static void describe_lookup(const bv_model_parts *p, bevel_model *m) {
    m->features[0] = bevel_feature_of(p->tables.count, 0, BEVEL_POOL_SUM);
    for (int64_t i = 0; i < p->feature_count; i++) {
        bevel_feature *f = &m->features[1 + i];
        *f = bevel_feature_of(p->table_of_feature[i], 1 + i, (bevel_pooling)p->features[i].pooling);
        f->name = m->keys[i] = p->features[i].key;
        f->pruned = p->tables.is_mapped[f->table];
    }
    bv_index_names(m->keys, p->feature_count, sizeof *m->keys, m->key_index);
    m->info = (bevel_model_info){BEVEL_SIZE_THROUGH(bevel_model_info, ignores_weights),
                                 p->network.dense_width,
                                 p->network.outputs,
                                 p->feature_count,
                                 m->keys,
                                 p->weighted,
                                 p->ignores_weights};
}

/* ---- What will be in memory ---- */

/* Packing pads a layer's sides, and a paired copy seldom takes more than a half more. */
static int64_t packed_bytes_of(const bevel_tensor *weight) {
    return bv_round_up(weight->shape[0], 64) * (weight->shape[1] + 32) * 5 / 2;
}

/* A refusal names the largest tensor. */
static bevel_status check_memory(loader *l) {
    const bv_model_parts *p = &l->parts;
    int64_t needed = 0, largest = 0;
    bv_entry_name layer = {""};
    for (int64_t i = 0; i < bv_model_layer_count(&p->network); i++) {
        const int64_t bytes = packed_bytes_of(&p->layers[i].weight);
        if (bytes > largest)
            layer = bv_layer_name(&p->network, i, "weight");
        largest = bv_max(largest, bytes);
        needed += bytes;
        l->progress.total += bv_dense_bytes(&p->layers[i].weight);
    }
    l->packed_bytes = needed;
    const bv_store_cost cost = bv_cost_of_store(&p->tables, l->options.tables);
    const char *table = cost.largest_bytes > largest ? cost.largest : NULL;
    l->progress.total += cost.read_bytes;
    needed += cost.memory_bytes;
    return bv_blame(l->context,
                    bv_check_memory(l->context, needed, table ? ": map the tables instead" : ""),
                    "it is too large, above all tensor", table ? table : layer.text);
}

/* ---- Loading ---- */

/* Weights that pair up unusually badly may not fit the region. */
static void *allocate_weights(void *user, size_t bytes) {
    bevel_model *m = user;
    const int64_t first = m->weight_bytes, end = first + bv_round_up((int64_t)bytes, BV_CACHE_LINE);
    if (end > bevel_region_bytes(m->weights))
        return m->allocator.allocate(m->allocator.user, bytes);
    m->weight_bytes = end;
    return (char *)bevel_region_data(m->weights) + first;
}

static void release_weights(void *user, void *memory) {
    const bevel_model *m = user;
    if ((uintptr_t)memory - (uintptr_t)bevel_region_data(m->weights) >= (uintptr_t)m->weight_bytes)
        m->allocator.release(m->allocator.user, memory);
}

/* Into scratch, so that a file which is overwritten meanwhile gives an error and no signal. */
static bevel_status read_tensor(loader *l, bevel_tensor *tensor, bv_read_progress *progress) {
    const void *mapped = tensor->data;
    BV_TRY(bv_scratch_take(l->context, bv_dense_bytes(tensor), 1, &tensor->data));
    return bv_file_read(l->context, l->model->file, mapped, bv_dense_bytes(tensor), tensor->data,
                        progress);
}

static bevel_status pack_layer(const loader *l, const bevel_model_layer *from,
                               bv_packed_layer *to) {
    const bevel_allocator allocator = {allocate_weights, release_weights, l->model};
    const bevel_quantization quantization = bevel_per_channel(from->scales, NULL, 0);
    BV_TRY(bv_linear_create(l->context, &from->weight, &quantization, from->bias, BV_FOR_STREAMING,
                            allocator, &to->linear));
    if (to->linear->weights.paired_steps == 0)
        return BEVEL_OK;
    return bv_linear_create(l->context, &from->weight, &quantization, from->bias, BV_FOR_KEEPING,
                            allocator, &to->compact);
}

static bevel_status pack_layers(loader *l) {
    const bv_model_parts *p = &l->parts;
    bevel_region_options lazy = bevel_region_defaults();
    lazy.prefault = false;
    BV_TRY(bevel_region_create(l->context, l->packed_bytes, &lazy, &l->model->weights));
    for (int64_t i = 0; i < bv_model_layer_count(&p->network); i++) {
        const int64_t mark = bv_scratch_mark(l->context);
        bevel_model_layer layer = p->layers[i];
        bevel_tensor scales = *layer.scales, bias = *layer.bias;
        layer.scales = &scales;
        layer.bias = &bias;
        BV_TRY(read_tensor(l, &scales, NULL));
        BV_TRY(read_tensor(l, &bias, NULL));
        BV_TRY(read_tensor(l, &layer.weight, &l->progress));
        BV_TRY(bv_blame(l->context, pack_layer(l, &layer, &l->model->layers[i]),
                        "the layer of tensor", bv_layer_name(&p->network, i, "weight").text));
        bv_scratch_rewind(l->context, mark);
    }
    return BEVEL_OK;
}

static bevel_status load(loader *l) {
    BV_TRY(bv_read_parts(l->context, l->file, &l->parts));
    BV_TRY(bv_check_parts(l->context, &l->parts));
    BV_TRY(allocate_model(l));
    describe_lookup(&l->parts, l->model);
    BV_TRY(check_memory(l));
    l->progress = (bv_read_progress){l->options.progress, l->options.user, 0, l->progress.total};
    if (l->options.progress)
        l->options.progress(l->options.user, 0, l->progress.total);
    BV_TRY(pack_layers(l));
    BV_TRY(bv_open_store(l->context, l->model->file, &l->parts.tables, l->options.tables,
                         &l->memory, &l->progress, &l->model->store));
    bv_file_end_reading(l->model->file);
    return BEVEL_OK;
}

static bevel_status read_options(bevel_context *context, const bevel_model_options *given,
                                 loader *l) {
    const bevel_model_options *o = &l->options;
    BV_TRY(bv_read_options(context, given, "options", &l->options));
    if ((unsigned)o->tables > BEVEL_TABLES_MAP)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "tables is %d, expected a BEVEL_TABLES_*",
                       o->tables);
    if ((unsigned)o->on_bad_id > BEVEL_BAD_ID_ROW_0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "on_bad_id is %d, expected a bevel_bad_id_policy", o->on_bad_id);
    if (o->memory && o->tables != BEVEL_TABLES_COPY)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "memory options are given, but they apply only to a copy of the tables");
    return bv_read_options(context, o->memory, "options.memory", &l->memory);
}

bevel_status bevel_model_open(bevel_context *context, const char *path,
                              const bevel_model_options *options, bevel_model **model) {
    if (model)
        *model = NULL;
    loader l = {
        .context = context, .options = bevel_model_defaults(), .memory = bevel_region_defaults()};
    BV_CALL(context);
    BV_TRY(bv_require(context, model, "model"));
    BV_TRY(read_options(context, options, &l));
    BV_TRY(bv_file_begin(context, path, &l.file));
    const bevel_status status = bv_blame_file(context, load(&l), path);
    bevel_file_close(l.file);
    if (status == BEVEL_OK)
        *model = l.model;
    else
        bevel_model_close(l.model);
    return status;
}

void bevel_model_close(bevel_model *model) {
    if (!model)
        return;
    const int cause = errno;
    for (int64_t i = 0; i < bv_model_layer_count(&model->network); i++) {
        bevel_linear_destroy(model->layers[i].linear);
        bevel_linear_destroy(model->layers[i].compact);
    }
    bevel_region_destroy(model->weights);
    bv_close_store(model->store);
    bevel_file_close(model->file);
    model->allocator.release(model->allocator.user, model);
    errno = cause;
}

const bevel_model_info *bevel_model_describe(const bevel_model *model) {
    return model ? &model->info : NULL;
}
