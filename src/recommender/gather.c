#include "recommender/gather.h"

enum { IDS_PER_TASK = 32 << 10, RAW_IDS_PER_TASK = 1 << 10 };

static bevel_status take_int64s(bevel_context *context, int64_t count, int64_t **values) {
    return bv_scratch_take(context, count, sizeof **values, values);
}

/* ---- Once for a request ---- */

static bevel_status match_keys(bevel_context *context, const bv_wiring *w,
                               const bv_model_request *r, int64_t *given_key) {
    for (int64_t i = 0; i < w->key_count; i++)
        given_key[i] = -1;
    for (int64_t key = 0; key < r->batch.key_count; key++) {
        const char **found =
            bv_named_item(&w->key_index, r->keys[key], (int64_t)strlen(r->keys[key]));
        if (!found)
            continue;
        if (given_key[found - w->keys] >= 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the batch has the key '%.100s' twice",
                           *found);
        given_key[found - w->keys] = key;
        const int64_t bags = bv_bags_of(&r->batch, key);
        if (bags != r->samples && !r->batch.inverse.name)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "%s has %" PRId64 " samples, but the key '%.100s' has %" PRId64 " bags",
                           r->dense_tensor ? "dense" : "the request", r->samples, *found, bags);
    }
    for (int64_t i = 0; i < w->key_count; i++)
        if (given_key[i] < 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the batch lacks the key '%.100s'",
                           w->keys[i]);
    return BEVEL_OK;
}

static bevel_status find_first_samples(bevel_context *context, bv_matched_request *r) {
    const bv_keyed_batch *b = r->batch;
    BV_TRY(take_int64s(context, b->first_bag[b->key_count], &r->first_samples));
    for (int64_t i = 0; i < r->model->wiring.key_count; i++) {
        const int64_t key = r->given_key[i];
        for (int64_t sample = b->samples - 1; sample >= 0; sample--)
            r->first_samples[b->first_bag[key] + bv_bag_of_sample(b, key, sample)] = sample;
    }
    return BEVEL_OK;
}

bevel_status bv_match_request(bevel_context *context, const bevel_model *m,
                              const bv_snapshot *snapshot, const bv_model_request *r,
                              bv_matched_request *matched) {
    *matched = (bv_matched_request){m, snapshot, &r->batch};
    BV_TRY(take_int64s(context, m->wiring.key_count, &matched->given_key));
    BV_TRY(match_keys(context, &m->wiring, r, matched->given_key));
    if (m->info.weighted && !r->batch.weighted)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the model weights its ids, but the batch has no weights");
    if (r->batch.weighted && !m->info.weighted && !m->info.ignores_weights)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the batch has weights, but the model does not say whether training applied "
                       "them: save it with weighted=True, or with weighted=False (in C, "
                       "ignores_weights) to ignore them");
    return r->batch.inverse.name && m->on_bad_id != BEVEL_BAD_ID_ERROR
               ? find_first_samples(context, matched)
               : BEVEL_OK;
}

static int64_t given_key_of(const bv_chunk_gather *g, int64_t reader) {
    return g->request->given_key[g->input->readers[reader].key];
}

static bevel_status take_list(bevel_context *context, const char *name, int64_t count,
                              bv_indices *list, int64_t **values) {
    BV_TRY(bv_take_indices(context, name, count, true, list));
    *values = (int64_t *)list->data;
    return BEVEL_OK;
}

static bevel_status read_collection(bevel_context *context, bv_chunk_gather *g) {
    const bevel_model *m = g->request->model;
    const int64_t count = g->input->reader_count;
    bevel_collection given =
        bevel_collection_of(m->store->tables, m->store->count, g->input->features, count);
    given.on_bad_id = m->on_bad_id;
    BV_TRY(bv_read_collection(context, &given, count, g->is_weighted, &g->collection));
    bv_patch_collection(m->store, g->request->snapshot, &g->collection);
    return BEVEL_OK;
}

bevel_status bv_begin_gather(bevel_context *context, const bv_matched_request *request,
                             const bv_model_input *input, int64_t most_samples,
                             bv_chunk_gather *g) {
    const int64_t readers = input->reader_count, bags = readers * most_samples;
    *g = (bv_chunk_gather){.request = request, .input = input, .chunk.key_count = readers};
    for (int64_t i = 0; i < readers; i++) {
        g->is_weighted |= input->readers[i].is_weighted;
        g->maps_ids |= input->features && input->features[i].pruned;
    }
    BV_TRY(take_int64s(context, readers + 1, &g->first_bag));
    BV_TRY(take_list(context, "offsets", bags + 1, &g->chunk.offsets, &g->offsets));
    BV_TRY(take_int64s(context, bags, &g->sources));
    if (!input->features)
        return BEVEL_OK;
    BV_TRY(read_collection(context, g));
    if (request->first_samples)
        BV_TRY(bv_scratch_take(context, bags, sizeof *g->seen_before, &g->seen_before));
    if (!request->batch->inverse.name || input->source != BV_FROM_POOLED)
        return BEVEL_OK;
    BV_TRY(bv_scratch_take(context, readers, sizeof *g->taken, &g->taken));
    for (int64_t i = 0; i < readers; i++)
        BV_TRY(bv_scratch_take_zeroed(context, bv_bags_of(request->batch, given_key_of(g, i)),
                                      sizeof **g->taken, &g->taken[i]));
    return take_list(context, "inverse_indices", bags, &g->chunk.inverse, &g->inverse);
}

/* ---- Which bags ---- */

/* Lists those of one reader, from bag `count` on, and gives the new count. */
static int64_t list_bags(const bv_chunk_gather *g, int64_t reader, int64_t first, int64_t samples,
                         int64_t count) {
    const bv_partition bags = g->request->batch->bags; /* a copy, which no store can alias */
    const int64_t bag = g->request->batch->first_bag[given_key_of(g, reader)] + first;
    int64_t *offsets = g->offsets + count;
    g->sources[reader] = bv_segment_start(&bags, bag);
    const int64_t shift = offsets[0] - g->sources[reader];
    for (int64_t i = 1; i <= samples; i++)
        offsets[i] = bv_segment_start(&bags, bag + i) + shift;
    return count + samples;
}

/* Likewise, by inverse indices. */
static int64_t list_shared_bags(const bv_chunk_gather *g, int64_t reader, int64_t first,
                                int64_t samples, int64_t count) {
    const bv_keyed_batch *b = g->request->batch;
    const int64_t key = given_key_of(g, reader);
    for (int64_t i = 0; i < samples; i++) {
        const int64_t own = bv_bag_of_sample(b, key, first + i), bag = b->first_bag[key] + own;
        if (g->taken) {
            int64_t *taken = &g->taken[reader][own];
            const bool is_new = *taken <= first;
            if (is_new)
                *taken = 1 + first + count - g->first_bag[reader];
            g->inverse[reader * samples + i] = *taken - 1 - first;
            if (!is_new)
                continue;
        }
        if (g->seen_before)
            g->seen_before[count] = g->request->first_samples[bag] < first + i;
        g->sources[count] = bv_segment_start(&b->bags, bag);
        g->offsets[count + 1] =
            g->offsets[count] + bv_segment_start(&b->bags, bag + 1) - g->sources[count];
        count++;
    }
    return count;
}

static int64_t bag_count(const bv_chunk_gather *g) { return g->first_bag[g->input->reader_count]; }

/* ---- Their ids ---- */

/* They come in runs that lie together in the request: a reader's, or else a shared bag's. */
static int64_t run_start(const bv_chunk_gather *g, int64_t run) {
    return g->offsets[g->request->batch->inverse.name ? run : g->first_bag[run]];
}

static int64_t reader_at(const bv_chunk_gather *g, int64_t at) {
    return bv_last_at_most(g->first_bag, g->input->reader_count,
                           bv_last_at_most(g->offsets, bag_count(g), at));
}

static int64_t run_at(const bv_chunk_gather *g, int64_t at) {
    return g->request->batch->inverse.name ? bv_last_at_most(g->offsets, bag_count(g), at)
                                           : reader_at(g, at);
}

static void fill_ids(int64_t begin, int64_t end, void *argument) {
    const bv_chunk_gather *g = argument;
    const bv_keyed_batch *b = g->request->batch;
    const bv_indices from = b->ids; /* a copy, which no store can alias */
    int64_t *ids = g->ids;
    for (int64_t run = run_at(g, begin), at = begin; at < end; run++) {
        const int64_t shift = g->sources[run] - run_start(g, run);
        const int64_t stop = bv_min(end, run_start(g, run + 1));
        if (g->is_weighted && stop > at)
            memcpy(g->weights + at, b->weights + at + shift, (stop - at) * sizeof(float));
        for (; at < stop; at++)
            ids[at] = bv_index_at(&from, at + shift);
    }
    const int64_t readers = g->maps_ids || g->is_weighted ? g->input->reader_count : 0;
    for (int64_t reader = readers ? reader_at(g, begin) : 0;
         reader < readers && g->offsets[g->first_bag[reader]] < end; reader++) {
        const int64_t first = bv_max(begin, g->offsets[g->first_bag[reader]]);
        const int64_t stop = bv_min(end, g->offsets[g->first_bag[reader + 1]]);
        if (g->maps_ids && g->input->features[reader].pruned)
            bv_map_ids(&g->request->snapshot->tables[g->input->features[reader].table].map,
                       g->ids + first, stop - first);
        if (g->is_weighted && !g->input->readers[reader].is_weighted)
            for (int64_t at = first; at < stop; at++)
                g->weights[at] = 1;
    }
}

static bevel_status list_ids(bevel_context *context, bv_chunk_gather *g) {
    const int64_t count = g->offsets[bag_count(g)];
    BV_TRY(take_list(context, "ids", count, &g->chunk.ids, &g->ids));
    if (g->is_weighted)
        BV_TRY(bv_scratch_take(context, count, sizeof *g->weights, &g->weights));
    bv_parallel_ranges(context, count, g->maps_ids ? RAW_IDS_PER_TASK : IDS_PER_TASK, fill_ids, g);
    return BEVEL_OK;
}

/* ---- Their rows ---- */

/* A bag counts once, however many samples share it. */
static int64_t bad_ids_seen_before(const bv_chunk_gather *g) {
    int64_t count = 0;
    for (int64_t reader = 0; reader < g->input->reader_count; reader++)
        for (int64_t bag = g->first_bag[reader]; bag < g->first_bag[reader + 1]; bag++)
            for (int64_t at = g->offsets[bag]; g->seen_before[bag] && at < g->offsets[bag + 1];
                 at++)
                count += bv_row_of_id(&g->collection.features[reader], g->ids[at]) == BV_BAD;
    return count;
}

/* The lookup would speak of the chunk's rows, and the caller knows only the request's ids. */
static bevel_status name_bad_id(bevel_context *context, const bv_chunk_gather *g, int64_t at) {
    const bv_keyed_batch *b = g->request->batch;
    const int64_t run = run_at(g, at), reader = reader_at(g, at);
    const int64_t source = g->sources[run] + at - run_start(g, run);
    const bv_embedding_feature *f = &g->collection.features[reader];
    return BV_FAIL(context, BEVEL_ERROR_INDEX,
                   "the id at position %" PRId64 " of feature '%.100s' is %" PRId64
                   ", but table '%.100s' has %s",
                   source - bv_first_id_of(b, given_key_of(g, reader)), f->given.name,
                   bv_index_at(&b->ids, source), f->table->given.name,
                   f->given.pruned ? "no such raw id"
                                   : bv_make_name("%" PRId64 " rows", f->table->count).text);
}

/* `rows` is the number of samples, or without pooling of ids, each of which is a bag of its own. */
static bevel_status look_up(bevel_context *context, bv_chunk_gather *g, int64_t rows, float *out,
                            int64_t *bad_ids) {
    const int64_t mark = bv_scratch_mark(context);
    BV_TRY(list_ids(context, g));
    bv_keyed_batch *chunk = &g->chunk;
    int64_t bounds[] = {0, rows};
    chunk->weights = g->weights;
    chunk->samples = rows;
    chunk->offsets.count = bag_count(g) + 1;
    chunk->id_view.ndim = 1;
    chunk->id_view.shape[0] = chunk->ids.count;
    chunk->first_bag = g->collection.pooled ? g->first_bag : bounds;
    chunk->bags =
        g->collection.pooled ? bv_partition_of(&chunk->offsets, 1) : bv_even_partition(rows, 1, 1);

    bv_embedding_plan plan;
    void *scratch;
    BV_TRY(bv_plan_embedding(context, &g->collection, chunk, &plan));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    const bv_bad_ids bad = bv_run_embedding(context, &plan, out, scratch);
    if (bad.count > 0 && g->collection.on_bad_id == BEVEL_BAD_ID_ERROR)
        return name_bad_id(context, g, bad.first);
    *bad_ids += bad.count - (bad.count > 0 && g->seen_before ? bad_ids_seen_before(g) : 0);
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}

bevel_status bv_gather_input(bevel_context *context, bv_chunk_gather *g, int64_t first,
                             int64_t samples, bv_view *view, int64_t *bad_ids) {
    const bv_input_source source = g->input->source;
    const bool are_shared = g->request->batch->inverse.name != NULL;
    g->first_bag[0] = g->offsets[0] = 0;
    for (int64_t reader = 0; reader < g->input->reader_count; reader++)
        g->first_bag[reader + 1] = (are_shared ? list_shared_bags : list_bags)(
            g, reader, first, samples, g->first_bag[reader]);

    BV_TRY(bv_view_of_input(context, g->input, samples, g->offsets[bag_count(g)], view));
    if (source == BV_FROM_IDS || source == BV_FROM_WEIGHTS) {
        BV_TRY(list_ids(context, g));
        view->data = g->is_weighted ? (char *)g->weights : (char *)g->ids;
        return BEVEL_OK;
    }
    BV_TRY(bv_scratch_take(context, view->count, bv_type_size(view->type), &view->data));
    if (g->input->features)
        return look_up(context, g, view->shape[0], (float *)view->data, bad_ids);
    for (int64_t i = 0; i < view->count; i++)
        ((int64_t *)view->data)[i] =
            source == BV_FROM_LENGTHS ? g->offsets[i + 1] - g->offsets[i] : g->offsets[i];
    return BEVEL_OK;
}
