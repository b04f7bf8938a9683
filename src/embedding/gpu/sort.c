#include "embedding/gpu/sort.h"

#include "embedding/gpu/sort_params.h"
#include "gpu_sources/embedding_sort.h"

/* Each group reads the counts of all parts, which saves a launch for their running totals. */
enum { SMALLEST_PART = 2048, MOST_PARTS = 256 };

static int bits_for(int64_t largest) { return largest > 0 ? 64 - __builtin_clzll(largest) : 0; }

static int32_t parts_for(int64_t keys) {
    return (int32_t)bv_min(bv_ceil_div(keys, SMALLEST_PART), MOST_PARTS);
}

bevel_status bv_gpu_take_keys(bevel_context *context, int64_t most, int64_t last_rank,
                              const char *what, bv_gpu_keys *keys) {
    *keys = (bv_gpu_keys){
        .most = (int32_t)most, .index_bits = bits_for(most - 1), .rank_bits = bits_for(last_rank)};
    const int room = (int)bv_min(bits_for(BV_MOST_SORTED_KEYS - 1), 64 - keys->rank_bits);
    if (keys->index_bits > room)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                       "there are %" PRId64 " %s, and a GPU sorts at most 2^%d of them", most, what,
                       room);
    return bv_gpu_take(context, 2 * most + (int64_t)parts_for(most) * BV_DIGITS / 2,
                       sizeof(uint64_t), &keys->data);
}

bevel_status bv_gpu_sort_keys(bevel_context *context, bv_gpu_keys *keys) {
    uint64_t *spare = keys->data + keys->most;
    const bv_argument counts = bv_pointer(spare + keys->most);
    for (int done = 0; done < keys->rank_bits; done += BV_DIGIT_BITS) {
        const bv_sort_pass pass = {keys->most, parts_for(keys->most), keys->index_bits + done};
        uint64_t *from = keys->data;
        BV_TRY(bv_gpu_launch(
            context,
            &(bv_launch){bv_embedding_sort_source, "count_digits",
                         .local_bytes = sizeof(uint32_t[BV_DIGITS]), .groups = pass.parts,
                         .arguments = {bv_record(bv_sort_pass, &pass), bv_pointer(keys->count),
                                       bv_pointer(from), counts}}));
        BV_TRY(bv_gpu_launch(
            context,
            &(bv_launch){bv_embedding_sort_source, "scatter_keys", .fewest_threads = 32,
                         .local_bytes = sizeof(uint32_t[2][BV_DIGITS]),
                         .local_bytes_per_thread = BV_DIGITS / 8, .groups = pass.parts,
                         .arguments = {bv_record(bv_sort_pass, &pass), bv_pointer(keys->count),
                                       bv_pointer(from), counts, bv_pointer(spare)}}));
        keys->data = spare;
        spare = from;
    }
    return BEVEL_OK;
}
