/* bevel_model_open. The header is checked, and only then is anything large read and verified. */
#include "memory/prefault.h"
#include "network/file.h"
#include "network/run.h"
#include "recommender/model.h"

enum { SAMPLES_OF_A_BATCH = 16 };

typedef struct loader {
    bevel_context *context;
    bevel_model_options options;
    bevel_region_options memory;
    bevel_model *model;
    bv_model_parts parts;
    bv_read_progress progress;
} loader;

/* ---- What will be in memory ---- */

typedef struct network_cost {
    int64_t bytes, largest_bytes;
    bv_entry_name largest;
} network_cost;

static void add_cost(network_cost *cost, const bevel_tensor *tensor, bv_entry_name name) {
    const int64_t bytes = bv_dense_bytes(tensor);
    cost->bytes += bytes;
    if (bytes > cost->largest_bytes)
        *cost = (network_cost){cost->bytes, bytes, name};
}

/* Of the tensors that count as progress. */
static network_cost cost_of_network(const loader *l) {
    const bv_dlrm *dlrm = &l->parts.dlrm;
    network_cost cost = {0};
    int64_t count;
    const bevel_named_tensor *tensors = bevel_file_tensors(l->model->file, &count);
    for (int64_t i = 0; i < bv_dlrm_layer_count(dlrm); i++)
        add_cost(&cost, &dlrm->layers[i].weight, bv_layer_name(dlrm, i, "weight"));
    for (int64_t i = 0; i < count && !l->parts.is_dlrm; i++)
        if (bv_is_network_tensor(tensors[i].name))
            add_cost(&cost, &tensors[i].tensor, bv_make_name("%.60s", tensors[i].name));
    return cost;
}

/* A refusal names the largest tensor. Weights are held as they are stored, and packed. */
static bevel_status check_memory(loader *l) {
    enum { COPIES_OF_WEIGHTS = 3 };
    const network_cost network = cost_of_network(l);
    const bv_store_cost store = bv_cost_of_store(&l->parts.tables, l->options.tables);
    const char *table =
        store.largest_bytes > COPIES_OF_WEIGHTS * network.largest_bytes ? store.largest : NULL;
    l->progress.total = network.bytes + store.read_bytes;
    return bv_blame(l->context,
                    bv_check_memory(l->context,
                                    COPIES_OF_WEIGHTS * network.bytes + store.memory_bytes,
                                    table ? ": map the tables instead" : ""),
                    "it is too large, above all tensor", table ? table : network.largest.text);
}

/* ---- Loading ---- */

static bevel_status load_network(loader *l) {
    bevel_model *m = l->model;
    const bv_wiring *w = &m->wiring;
    BV_TRY(bv_network_create(l->context, NULL, &m->network));
    BV_TRY(l->parts.is_dlrm
               ? bv_build_dlrm(l->context, m->file, &l->parts.dlrm, &l->progress, m->network)
               : bv_read_network(l->context, m->file, &l->progress, m->network));
    BV_TRY(bv_wire_network(l->context, &l->parts, m->network, &m->memory, &m->wiring));
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the last field is a pointer
    m->info = (bevel_model_info){.size = BEVEL_SIZE_THROUGH(bevel_model_info, network),
                                 .dense_width = w->dense_width,
                                 .outputs = w->outputs,
                                 .key_count = w->key_count,
                                 .keys = w->keys,
                                 .weighted = l->parts.weighted,
                                 .ignores_weights = l->parts.ignores_weights,
                                 .result_count = m->network->graph.outputs.count,
                                 .results = m->network->outputs,
                                 .network = m->network};
    return BEVEL_OK;
}

/* Plans pack the weights, for one sample and for many. Runs on zeros spare the first requests that.
 * The network may refuse zeros, which is no fault. */
static bevel_status warm_up(const loader *l, int64_t samples) {
    const bevel_network *network = l->model->network;
    const bv_wiring *w = &l->model->wiring;
    const bevel_named_tensor *outputs;
    bv_view *inputs;
    BV_TRY(bv_scratch_take(l->context, w->input_count, sizeof *inputs, &inputs));
    for (int64_t i = 0; i < w->input_count; i++) {
        BV_TRY(bv_view_of_input(l->context, &w->inputs[i], samples, 0, &inputs[i]));
        BV_TRY(bv_scratch_take_zeroed(l->context, inputs[i].count, bv_type_size(inputs[i].type),
                                      &inputs[i].data));
    }
    const bevel_status status = bv_run_inner_network(l->context, network, inputs, &outputs);
    if (status == BEVEL_ERROR_MEMORY || status == BEVEL_ERROR_INTERRUPTED)
        return status;
    l->context->message[0] = '\0';
    return BEVEL_OK;
}

static bevel_status load(loader *l) {
    bevel_model *m = l->model;
    BV_TRY(bv_read_parts(l->context, m->file, &l->parts));
    BV_TRY(bv_check_parts(l->context, &l->parts));
    BV_TRY(check_memory(l));
    l->progress = (bv_read_progress){l->options.progress, l->options.user, 0, l->progress.total};
    if (l->options.progress)
        l->options.progress(l->options.user, 0, l->progress.total);
    BV_TRY(load_network(l));
    BV_TRY(warm_up(l, 1));
    BV_TRY(warm_up(l, SAMPLES_OF_A_BATCH));
    BV_TRY(bv_open_store(l->context, m->file, &l->parts.tables, l->options.tables, &l->memory,
                         &l->progress, &m->store));
    bv_file_end_reading(m->file);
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
    BV_TRY(bv_allocate(context, sizeof *l.model, &l.model));
    *l.model = (bevel_model){.allocator = context->allocator,
                             .on_bad_id = l.options.on_bad_id,
                             .memory.allocator = context->allocator};
    bevel_status status = bv_file_begin(context, path, &l.model->file);
    if (status == BEVEL_OK)
        status = bv_blame_file(context, load(&l), path);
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
    bevel_network_close(model->network);
    bv_free_stack(&model->memory);
    bv_close_store(model->store);
    bevel_file_close(model->file);
    model->allocator.release(model->allocator.user, model);
    errno = cause;
}

const bevel_model_info *bevel_model_describe(const bevel_model *model) {
    return model ? &model->info : NULL;
}
