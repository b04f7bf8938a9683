#include "recommender/gather.h"

enum { IDS_PER_TASK = 32 << 10, RAW_IDS_PER_TASK = 1 << 10 };

static bevel_status match_keys(bevel_context *context, const bv_chunk_gather *g) {
    const bevel_model *m = g->model;
    const bv_model_request *r = g->request;
    for (int64_t i = 0; i < m->info.key_count; i++)
        g->key_of_feature[i] = -1;
    for (int64_t key = 0; key < r->batch.key_count; key++) {
        const char *const *found = bv_find_name(m->key_index, m->info.key_count, r->keys[key]);
        if (!found)
            continue;
        if (g->key_of_feature[found - m->keys] >= 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the batch has the key '%.100s' twice",
                           *found);
        g->key_of_feature[found - m->keys] = key;
        const int64_t bags = bv_bags_of(&r->batch, key);
        if (bags != r->samples && !r->batch.inverse.name)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "dense has %" PRId64 " samples, but the key '%.100s' has %" PRId64
                           " bags",
                           r->samples, *found, bags);
    }
    for (int64_t i = 0; i < m->info.key_count; i++)
        if (g->key_of_feature[i] < 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the batch lacks the key '%.100s'",
                           m->keys[i]);
    if (m->info.weighted && !r->batch.weighted)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the model weights its ids, but the batch has no weights");
    if (r->batch.weighted && !m->info.weighted && !m->info.ignores_weights)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the batch has weights, but the model does not say whether training applied "
                       "them: save it with weighted=True, or with weighted=False (in C, "
                       "ignores_weights) to ignore them");
    return BEVEL_OK;
}

static bevel_status take_int64s(bevel_context *context, int64_t count, int64_t **values) {
    return bv_scratch_take(context, count, sizeof **values, values);
}

static bevel_status take_list(bevel_context *context, const char *name, int64_t count,
                              bv_indices *list, int64_t **values) {
    BV_TRY(bv_take_indices(context, name, count, true, list));
    *values = (int64_t *)list->data;
    return BEVEL_OK;
}

static bevel_status read_collection(bevel_context *context, const bevel_model *m, int64_t samples,
                                    const float *bottom, bv_embedding_collection *c) {
    const int64_t shape[] = {samples, m->network.dim}, keys = 1 + m->info.key_count;
    bevel_table *tables;
    BV_TRY(bv_scratch_take(context, m->store->count + 1, sizeof *tables, &tables));
    memcpy(tables, m->store->tables, m->store->count * sizeof *tables);
    tables[m->store->count] = bevel_float_table(bevel_dense(bottom, BEVEL_FLOAT32, 2, shape));
    bevel_collection given = bevel_collection_of(tables, m->store->count + 1, m->features, keys);
    given.on_bad_id = m->on_bad_id;
    return bv_read_collection(context, &given, keys, m->info.weighted, c);
}

bevel_status bv_gather_begin(bevel_context *context, const bevel_model *model,
                             const bv_snapshot *snapshot, const bv_model_request *request,
                             int64_t most_samples, const float *bottom, bv_chunk_gather *g) {
    const int64_t keys = 1 + model->info.key_count, bags = keys * most_samples;
    *g = (bv_chunk_gather){
        .model = model, .snapshot = snapshot, .request = request, .chunk.key_count = keys};
    BV_TRY(take_int64s(context, model->info.key_count, &g->key_of_feature));
    BV_TRY(match_keys(context, g));
    BV_TRY(read_collection(context, model, most_samples, bottom, &g->collection));
    bv_patch_collection(model->store, snapshot, &g->collection);
    BV_TRY(take_int64s(context, keys + 1, &g->first_bag));
    g->chunk.first_bag = g->first_bag;
    BV_TRY(take_list(context, "offsets", bags + 1, &g->chunk.offsets, &g->offsets));
    BV_TRY(take_int64s(context, bags, &g->sources));
    if (!request->batch.inverse.name)
        return BEVEL_OK;
    BV_TRY(take_list(context, "inverse_indices", bags, &g->chunk.inverse, &g->inverse));
    BV_TRY(bv_scratch_take(context, bags, sizeof *g->seen_before, &g->seen_before));
    return bv_scratch_take_zeroed(context, request->batch.bags.segments, sizeof *g->taken,
                                  &g->taken);
}

/* ---- Which bags ---- */

/* Lists those of the chunk's key `key`, from bag `count` on, and gives the new count. */
static int64_t list_bags(const bv_chunk_gather *g, int64_t key, int64_t first, int64_t samples,
                         int64_t count) {
    const bv_keyed_batch *b = &g->request->batch;
    const int64_t given = g->key_of_feature[key - 1];
    for (int64_t i = 0; i < samples; i++) {
        int64_t bag = b->first_bag[given] + first + i;
        if (g->inverse) {
            bag = b->first_bag[given] + bv_bag_of_sample(b, given, first + i);
            const bool is_new = g->taken[bag] <= first;
            if (is_new) {
                g->seen_before[count] = g->taken[bag] > 0;
                g->taken[bag] = 1 + first + count - g->first_bag[key];
            }
            g->inverse[key * samples + i] = g->taken[bag] - 1 - first;
            if (!is_new)
                continue;
        }
        g->sources[count] = bv_segment_start(&b->bags, bag);
        g->offsets[count + 1] =
            g->offsets[count] + bv_segment_start(&b->bags, bag + 1) - g->sources[count];
        count++;
    }
    return count;
}

static void list_all_bags(const bv_chunk_gather *g, int64_t first, int64_t samples) {
    for (int64_t i = 0; i <= samples; i++)
        g->offsets[i] = i;
    for (int64_t i = 0; i < samples && g->inverse; i++)
        g->inverse[i] = i;
    g->first_bag[0] = 0;
    g->first_bag[1] = samples;
    for (int64_t key = 1; key <= g->model->info.key_count; key++)
        g->first_bag[key + 1] = list_bags(g, key, first, samples, g->first_bag[key]);
}

/* ---- Their ids ---- */

static int64_t bag_count(const bv_chunk_gather *g) {
    return g->first_bag[1 + g->model->info.key_count];
}

static void fill_ids(int64_t begin, int64_t end, void *argument) {
    const bv_chunk_gather *g = argument;
    const bv_keyed_batch *b = &g->request->batch;
    const int64_t samples = g->first_bag[1];
    int64_t at = begin;
    for (; at < bv_min(end, samples); at++) {
        g->ids[at] = at;
        if (g->weights)
            g->weights[at] = 1;
    }
    const bv_indices from = b->ids; /* a copy, which no store can alias */
    for (int64_t bag = bv_last_at_most(g->offsets, bag_count(g), at); at < end; bag++) {
        const int64_t shift = g->sources[bag] - g->offsets[bag];
        const int64_t stop = bv_min(end, g->offsets[bag + 1]);
        if (g->weights && stop > at)
            memcpy(g->weights + at, b->weights + at + shift, (stop - at) * sizeof(float));
        for (; at < stop; at++)
            g->ids[at] = bv_index_at(&from, at + shift);
    }
    const int64_t keys = 1 + g->model->info.key_count;
    for (int64_t key =
             bv_last_at_most(g->first_bag, keys, bv_last_at_most(g->offsets, bag_count(g), begin));
         key < keys && g->offsets[g->first_bag[key]] < end; key++) {
        const bevel_feature *f = &g->model->features[key];
        const int64_t first = bv_max(begin, g->offsets[g->first_bag[key]]);
        if (f->pruned)
            bv_map_ids(&g->snapshot->tables[f->table].map, g->ids + first,
                       bv_min(end, g->offsets[g->first_bag[key + 1]]) - first);
    }
}

static int64_t ids_per_task(const bevel_model *model) {
    for (int64_t i = 0; i < model->info.key_count; i++)
        if (model->features[1 + i].pruned)
            return RAW_IDS_PER_TASK;
    return IDS_PER_TASK;
}

/* A bag counts once, however many chunks share it. */
static int64_t bad_ids_seen_before(const bv_chunk_gather *g) {
    int64_t count = 0;
    for (int64_t key = 1; key <= g->model->info.key_count; key++)
        for (int64_t bag = g->first_bag[key]; bag < g->first_bag[key + 1]; bag++)
            for (int64_t at = g->offsets[bag]; g->seen_before[bag] && at < g->offsets[bag + 1];
                 at++)
                count += bv_row_of_id(&g->collection.features[key], g->ids[at]) == BV_BAD;
    return count;
}

/* The lookup would speak of the chunk's rows, and the caller knows only the request's ids. */
static bevel_status name_bad_id(bevel_context *context, const bv_chunk_gather *g, int64_t at) {
    const bv_keyed_batch *b = &g->request->batch;
    const int64_t bag = bv_last_at_most(g->offsets, bag_count(g), at);
    const int64_t key = bv_last_at_most(g->first_bag, g->chunk.key_count, bag);
    const int64_t source = g->sources[bag] + at - g->offsets[bag];
    const bv_embedding_feature *f = &g->collection.features[key];
    return BV_FAIL(context, BEVEL_ERROR_INDEX,
                   "the id at position %" PRId64 " of feature '%.100s' is %" PRId64
                   ", but table '%.100s' has %s",
                   source - bv_first_id_of(b, g->key_of_feature[key - 1]), f->given.name,
                   bv_index_at(&b->ids, source), f->table->given.name,
                   f->given.pruned ? "no such raw id"
                                   : bv_make_name("%" PRId64 " rows", f->table->count).text);
}

bevel_status bv_gather_x(bevel_context *context, bv_chunk_gather *g, int64_t first, int64_t samples,
                         float *x) {
    bv_keyed_batch *chunk = &g->chunk;
    list_all_bags(g, first, samples);
    const int64_t mark = bv_scratch_mark(context), count = g->offsets[bag_count(g)];
    BV_TRY(take_list(context, "ids", count, &chunk->ids, &g->ids));
    if (g->model->info.weighted)
        BV_TRY(bv_scratch_take(context, count, sizeof *g->weights, &g->weights));
    bv_parallel_ranges(context, count, ids_per_task(g->model), fill_ids, g);
    chunk->weights = g->weights;
    chunk->samples = samples;
    chunk->offsets.count = bag_count(g) + 1;
    chunk->bags = bv_partition_of(&chunk->offsets, 1);

    bv_embedding_plan plan;
    void *scratch;
    BV_TRY(bv_plan_embedding(context, &g->collection, chunk, &plan));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    const bv_bad_ids bad = bv_run_embedding(context, &plan, x, scratch);
    if (bad.count > 0 && g->model->on_bad_id == BEVEL_BAD_ID_ERROR)
        return name_bad_id(context, g, bad.first);
    g->bad_ids += bad.count - (bad.count > 0 && g->inverse ? bad_ids_seen_before(g) : 0);
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}
