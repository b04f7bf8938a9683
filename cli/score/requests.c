/* A file's batch as the requests that a server would get. */
#include <stdlib.h>
#include <string.h>

#include "score.h"

static size_t item_bytes(const bevel_tensor *tensor) { return tensor->dtype.bits / 8; }

static bevel_tensor list_like(const bevel_tensor *like, const char *memory, int64_t first,
                              const int64_t *count) {
    return bevel_dense(memory + first * item_bytes(like), like->dtype, 1, count);
}

/* All but where the ids, the lengths and the weights lie. */
static void start_piece(const bevel_request *whole, int64_t first, int64_t samples, piece *p) {
    const int64_t width = whole->dense->shape[1];
    *p = (piece){.first = first,
                 .samples = samples,
                 .dense_shape = {samples, width},
                 .bag_count = whole->batch->keys * samples};
    p->dense = bevel_dense((char *)whole->dense->data + first * width * item_bytes(whole->dense),
                           whole->dense->dtype, 2, p->dense_shape);
    p->batch = bevel_batch_of(whole->batch->keys, &p->ids, &p->lengths);
    p->batch.weights = whole->batch->weights ? &p->weights : NULL;
    p->request = bevel_request_of(&p->dense, whole->keys, &p->batch);
}

void make_empty_piece(const bevel_request *whole, piece *empty) {
    start_piece(whole, 0, 0, empty);
    empty->ids = empty->lengths = bevel_dense(NULL, BEVEL_INT64, 1, &empty->id_count);
    empty->weights = bevel_dense(NULL, BEVEL_FLOAT32, 1, &empty->id_count);
}

static void copy_items(const bevel_tensor *from, int64_t first, int64_t count,
                       const bevel_tensor *to, int64_t at) {
    const size_t size = item_bytes(from);
    memcpy((char *)to->data + at * size, (char *)from->data + first * size, count * size);
}

static void fill_piece(const bevel_request *whole, const int64_t *offsets, piece *p) {
    const bevel_batch *from = whole->batch;
    for (int64_t key = 0; key < from->keys; key++) {
        const int64_t bag = key * whole->dense->shape[0] + p->first;
        const int64_t count = offsets[bag + p->samples] - offsets[bag];
        copy_items(from->lengths, bag, p->samples, &p->lengths, key * p->samples);
        copy_items(from->ids, offsets[bag], count, &p->ids, p->id_count);
        if (from->weights)
            copy_items(from->weights, offsets[bag], count, &p->weights, p->id_count);
        p->id_count += count;
    }
}

pieces split_batch(bevel_context *context, const bevel_request *whole, int64_t size) {
    const bevel_batch *batch = whole->batch;
    const int64_t samples = whole->dense->shape[0], bags = batch->lengths->shape[0];
    if (size == 0 || size >= samples) {
        const pieces one = {.items = allocate_or_give_up(1, sizeof(piece)), .count = 1};
        *one.items = (piece){.request = *whole, .samples = samples};
        return one;
    }
    if (batch->stride_per_key || batch->inverse_indices || bags % samples ||
        bags / samples != batch->keys)
        give_up("--request-size needs a batch in which each key has a bag for each sample");
    int64_t *offsets = allocate_or_give_up(bags + 1, sizeof *offsets);
    const int64_t offset_count = bags + 1;
    const bevel_tensor offset_list = bevel_dense(offsets, BEVEL_INT64, 1, &offset_count);
    must(context, bevel_lengths_to_offsets(context, batch->lengths, &offset_list));

    pieces all = {.count = (samples - 1) / size + 1};
    all.items = allocate_or_give_up(all.count, sizeof *all.items);
    all.ids = allocate_or_give_up(offsets[bags], item_bytes(batch->ids));
    all.lengths = allocate_or_give_up(bags, item_bytes(batch->lengths));
    if (batch->weights)
        all.weights = allocate_or_give_up(offsets[bags], item_bytes(batch->weights));
    for (int64_t i = 0, ids = 0; i < all.count; ids += all.items[i++].id_count) {
        piece *p = &all.items[i];
        start_piece(whole, i * size, i + 1 < all.count ? size : samples - i * size, p);
        p->ids = list_like(batch->ids, all.ids, ids, &p->id_count);
        p->lengths = list_like(batch->lengths, all.lengths, batch->keys * p->first, &p->bag_count);
        if (batch->weights)
            p->weights = list_like(batch->weights, all.weights, ids, &p->id_count);
        fill_piece(whole, offsets, p);
    }
    free(offsets);
    return all;
}

void free_pieces(const pieces *all) {
    free(all->items);
    free(all->ids);
    free(all->lengths);
    free(all->weights);
}

// NOLINTNEXTLINE(readability-non-const-parameter): it is written through the tensor
bevel_status score_piece(bevel_context *context, const bevel_model *model, const piece *p,
                         float *scores, int64_t *bad_ids) {
    const int64_t shape[] = {p->samples, bevel_model_describe(model)->outputs};
    const bevel_tensor out = bevel_dense(scores, BEVEL_FLOAT32, 2, shape);
    return bevel_model_score(context, model, &p->request, &out, bad_ids);
}
