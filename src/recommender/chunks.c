#include "recommender/chunks.h"

#include "network/run.h"

/* A row is a sample, or a token of a sequence. */
enum {
    /* A worker's share of the widest value. With fewer rows, streaming the weights would show. */
    BYTES_PER_WORKER = 1 << 20,
    FEWEST_ROWS = 48,
    MOST_ROWS = 192,
    MOST_TOKENS = 768, /* more, since each chunk of sequences needs a plan of its own */
    ROW_STEP = 12,     /* which fills every microkernel's register tile */
    MOST_VALUE_BYTES = 32 << 20,

    /* A worker that scores alone reads all the weights. So many stay in its L2, and then even a few
     * rows repay it. */
    MOST_CACHED_BYTES = 1 << 20,
    FEWEST_CACHED_ROWS = 2,
    FEWEST_PRODUCTS = 1 << 20,
    PRODUCTS_PER_VALUE = 64, /* which take as long as a lookup or a cheap node does */
    CHUNKS_PER_WORKER = 4,   /* so that a slow core holds up the others less */
};

/* Of the unpooled feature with the longest bags. */
typedef struct sequences {
    int64_t key, tokens; /* in its average bag, or 0 without such a feature */
} sequences;

static sequences longest_sequences(const bv_matched_request *r) {
    const bv_wiring *w = &r->model->wiring;
    sequences longest = {0};
    for (const bv_model_input *input = w->inputs; input < w->inputs + w->input_count; input++) {
        if (input->source != BV_FROM_ROWS)
            continue;
        const int64_t key = r->given_key[input->readers->key];
        const int64_t tokens = 1 + bv_ids_of(r->batch, key) / (1 + bv_bags_of(r->batch, key));
        longest = tokens > longest.tokens ? (sequences){key, tokens} : longest;
    }
    return longest;
}

/* Whether one sample has more tokens than half a worker's share. */
static bool is_skewed(const bv_keyed_batch *b, sequences s, int64_t rows, int workers) {
    int64_t most = 0;
    for (int64_t bag = b->first_bag[s.key]; bag < b->first_bag[s.key + 1]; bag++)
        most = bv_max(most, bv_segment_start(&b->bags, bag + 1) - bv_segment_start(&b->bags, bag));
    return most > rows / workers / 2;
}

/* That may be under way at once. */
static int64_t most_rows(const bv_wiring *w, bool has_tokens, int threads) {
    const int64_t row_bytes = w->widest * (int64_t)sizeof(float);
    const int64_t each =
        bv_clamp(BYTES_PER_WORKER / row_bytes, FEWEST_ROWS, has_tokens ? MOST_TOKENS : MOST_ROWS);
    return bv_min(each / ROW_STEP * ROW_STEP * threads, MOST_VALUE_BYTES / row_bytes);
}

static int workers_repaid(const bevel_context *context, const bv_wiring *w, int64_t rows) {
    if (w->weight_bytes > MOST_CACHED_BYTES)
        return rows / context->threads >= FEWEST_ROWS ? context->threads : 1;
    const int64_t products = bv_max(w->weight_bytes, PRODUCTS_PER_VALUE * w->widest);
    return (int)bv_min(bv_workers(context, bv_product(rows, products), FEWEST_PRODUCTS),
                       bv_workers(context, rows, FEWEST_CACHED_ROWS));
}

static bv_chunks chunks_of(int64_t samples, int64_t size, int workers) {
    size = bv_max(bv_min(size, samples), 1);
    const int64_t count = bv_ceil_div(samples, size);
    return (bv_chunks){samples, count, size, (int)bv_min(workers, count)};
}

bv_chunks bv_cut_request(const bevel_context *context, const bv_matched_request *r,
                         int64_t samples) {
    const bv_wiring *w = &r->model->wiring;
    const sequences longest = longest_sequences(r);
    const int64_t tokens = bv_max(longest.tokens, 1), rows = bv_product(samples, tokens);
    const int64_t at_once = most_rows(w, longest.tokens > 0, context->threads) / tokens;
    const int workers = workers_repaid(context, w, rows);
    if (workers == 1 || bv_min(samples, at_once) < workers ||
        !bv_can_use_subcontexts(context, r->model->network) ||
        (longest.tokens > 0 && is_skewed(r->batch, longest, rows, workers)))
        return chunks_of(samples, at_once, 1);
    const int64_t share = bv_ceil_div(samples, workers);
    int64_t most = bv_max(at_once / context->threads, 1);
    if (longest.tokens == 0 && w->weight_bytes <= MOST_CACHED_BYTES)
        most = bv_min(most, bv_max(share / CHUNKS_PER_WORKER, FEWEST_ROWS));
    return chunks_of(samples, bv_even_block(share, most, 1), workers);
}
