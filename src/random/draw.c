#include "random/draw.h"

#include "dispatch/copy_kernels.h"
#include "dispatch/philox_kernels.h"
#include "dispatch/transform_kernels.h"

enum { GPU_BLOCK = 256, ONE_STEP_INCREMENT = 12, BLOCKS_PER_TASK = 8 * BV_PHILOX_BATCH };

static bevel_status check_part(bevel_context *context, const bevel_draw *d, const bv_view *part) {
    if (d->total < 0 || d->total > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the whole draw has %" PRId64 " elements, expected 0 to 2^60", d->total);
    if (d->start < 0 || d->start > d->total - part->count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the %" PRId64 " elements of %s, from %" PRId64
                       " on, do not lie within the %" PRId64 " of the whole draw",
                       part->count, part->name, d->start, d->total);
    return BEVEL_OK;
}

bevel_status bv_read_draw(bevel_context *context, const bevel_draw *given, const bv_view *part,
                          bv_draw *draw) {
    *draw =
        (bv_draw){bevel_draw_at(0, 0), part->count, bv_philox_kernels_for(context->tiers),
                  bv_transform_kernels_for(context->tiers), bv_copy_kernels_for(context->tiers)};
    bevel_draw *d = &draw->given;
    BV_TRY(bv_require(context, given, "draw"));
    BV_TRY(bv_read_options(context, given, "draw", d));
    if (!d->generator)
        BV_TRY(bv_check_offset(context, "offset", d->offset));
    if (d->profile != BEVEL_RANDOM_TORCH_2_10)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "profile is %d, expected %d", d->profile,
                       BEVEL_RANDOM_TORCH_2_10);
    if (d->like.multiprocessors < 1 || d->like.threads_per_multiprocessor < GPU_BLOCK)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "like has %d SMs of %d threads, expected at least 1 of at least %d",
                       d->like.multiprocessors, d->like.threads_per_multiprocessor, GPU_BLOCK);
    const int32_t width = d->dropout_width;
    if (width != 1 && width != 2 && width != 4 && width != 8)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the dropout width is %d, expected 1, 2, 4 or 8",
                       width);
    if (d->total == -1)
        d->total = part->count;
    return check_part(context, d, part);
}

bevel_status bv_check_probability(bevel_context *context, double p) {
    if (p >= 0 && p <= 1)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "p is %.17g, expected 0 to 1", p);
}

/* Rounding to float32 moves a word by 128 at most, and the top 128 give 1, which is never below. */
uint32_t bv_words_below(double p) {
    int64_t low = bv_max((int64_t)(p * 0x1p32) - 512, 0), high = bv_min(low + 1024, UINT32_MAX);
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (bv_unit_float((uint32_t)middle) < p)
            low = middle + 1;
        else
            high = middle;
    }
    return (uint32_t)low;
}

/* ---- One kernel launch ---- */

static int64_t threads_for(const bv_piece *l, int64_t count) {
    const bevel_gpu_geometry like = l->draw->given.like;
    const int64_t most =
        (int64_t)like.multiprocessors * (like.threads_per_multiprocessor / GPU_BLOCK * GPU_BLOCK);
    return bv_min(bv_round_up(count, GPU_BLOCK), l->mapping.one_step ? INT64_MAX : most);
}

/* For widths of 2 and 8 this can be less than the steps taken, as it is on the GPU. */
static uint64_t increment_for(const bv_piece *l, int64_t count) {
    if (count == 0 || l->mapping.one_step)
        return count ? ONE_STEP_INCREMENT : 0;
    return BV_WORDS_PER_BLOCK * bv_ceil_div(count, threads_for(l, count) * l->mapping.values);
}

/* How many of `most` threads from `thread` on one call of the Philox kernel can take. */
static int64_t threads_in_tile(const bv_piece *l, int64_t thread, int64_t most) {
    const int64_t before_carry = (INT64_C(1) << 32) - (uint32_t)thread;
    return bv_min(bv_min(most, before_carry), l->threads - thread);
}

static void look_ahead(const bv_piece *l, const bv_draw_tile *tile, bv_prefetch_list *ahead) {
    const struct bv_array *arrays = l->visitor->arrays;
    ahead->count = 0;
    for (int i = 0; i < BV_COUNT(l->visitor->arrays) && arrays[i].data; i++)
        for (int row = 0; row < tile->rows; row++)
            if (tile->at[row] >= 0)
                ahead->streams[ahead->count++] = (struct bv_prefetch_stream){
                    (const char *)arrays[i].data + tile->at[row] * arrays[i].element_size,
                    arrays[i].element_size * l->mapping.width};
}

/* The blocks that a step needs are those of its first wanted elements, one grid's worth at most.
 * They are numbered through all the steps, of which only the first may start within a grid. */
static int64_t blocks_of_step(const bv_piece *l, int64_t step) {
    const int64_t span = l->threads * l->mapping.values;
    return bv_min(bv_min(l->end, (step + 1) * span) - bv_max(l->begin, step * span), l->threads);
}

static int64_t spread_blocks(const bv_piece *l) {
    const int64_t span = l->threads * l->mapping.values;
    const int64_t first = l->begin / span, last = (l->end - 1) / span;
    return blocks_of_step(l, first) +
           (last > first ? (last - first - 1) * l->threads + blocks_of_step(l, last) : 0);
}

static void walk_spread(int64_t block, int64_t last_block, void *argument) {
    const bv_piece *l = argument;
    const int64_t threads = l->threads, span = threads * l->mapping.values;
    const int64_t first_step = l->begin / span, leading = blocks_of_step(l, first_step);
    const int64_t edges[] = {l->begin % threads, l->end % threads};
    bv_philox_blocks blocks;
    bv_prefetch_list ahead;
    bv_draw_tile tile = {.rows = l->mapping.values};
    for (; block < last_block; block += tile.count) {
        const bool leads = block < leading;
        const int64_t step = first_step + (leads ? 0 : 1 + (block - leading) / threads);
        const int64_t thread = (leads ? l->begin + block : block - leading) % threads;
        const int64_t left = (leads ? bv_min(leading, last_block) : last_block) - block;
        tile.count = threads_in_tile(l, thread, bv_min(left, BV_PHILOX_BATCH));
        for (int i = 0; i < 2; i++) /* so that each row is wanted whole or not at all */
            if (thread < edges[i])
                tile.count = bv_min(tile.count, edges[i] - thread);
        for (int row = 0; row < tile.rows; row++) {
            const int64_t element = step * span + row * threads + thread;
            const bool wanted = element >= l->begin && element < l->end;
            tile.at[row] = wanted ? l->position + element - l->begin : -1;
            tile.words[row] = blocks.lanes[tile.rows == 4 ? row : 2 * row];
        }
        look_ahead(l, &tile, &ahead);
        l->draw->philox->generate(l->seed, l->first_step + step, thread, tile.count, &ahead,
                                  &blocks);
        l->visitor->visit(l->visitor->job, &tile);
    }
}

/* A group is the neighbours that one thread takes at a time. */
static void walk_groups(int64_t first, int64_t last, void *argument) {
    const bv_piece *l = argument;
    const int width = l->mapping.width, steps = width > BV_WORDS_PER_BLOCK ? 2 : 1;
    bv_philox_blocks blocks[2];
    bv_prefetch_list ahead;
    _Alignas(BV_CACHE_LINE) uint32_t words[BV_LONGEST_DRAW_ROW];
    const int64_t stop = l->begin / width + last;
    for (int64_t group = l->begin / width + first, count; group < stop; group += count) {
        const int64_t thread = group % l->threads, round = group / l->threads;
        count = threads_in_tile(l, thread, bv_min(stop - group, BV_PHILOX_BATCH / steps));
        const int64_t begin = bv_max(group * width, l->begin);
        const bv_draw_tile tile = {.rows = 1,
                                   .count = bv_min((group + count) * width, l->end) - begin,
                                   .words = {words + (begin - group * width)},
                                   .at = {l->position + begin - l->begin}};
        look_ahead(l, &tile, &ahead);
        for (int i = 0; i < steps; i++, ahead.count = 0)
            l->draw->philox->generate(l->seed, l->first_step + round * steps + i, thread, count,
                                      &ahead, &blocks[i]);
        l->draw->philox->interleave(blocks, count, width, words);
        l->visitor->visit(l->visitor->job, &tile);
    }
}

static bevel_status run_launch(bevel_context *context, bv_piece *l) {
    if (bv_on_gpu(context))
        return bv_gpu_draw(context, l);
    const int width = l->mapping.width;
    if (width == 1)
        bv_parallel_ranges(context, spread_blocks(l), BLOCKS_PER_TASK, walk_spread, l);
    else
        bv_parallel_ranges(context, bv_ceil_div(l->end, width) - l->begin / width, BLOCKS_PER_TASK,
                           walk_groups, l);
    return BEVEL_OK;
}

/* ---- Draws that 32-bit indices cannot cover. They are halved until the pieces fit, and each is
 * a launch of its own, after the increment of the whole has been spent unused. ---- */

static bool must_split(const bv_piece *l, int64_t count) {
    const int64_t size = l->mapping.split_size;
    return size > 0 && count - 1 > (INT32_MAX - 1) / size;
}

/* The pieces at any depth have two sizes that differ by 1, so they can be counted. */
static uint64_t increments_of_pieces(const bv_piece *l, int64_t count) {
    uint64_t total = 0, smaller = 1, larger = 0;
    for (; must_split(l, count); count /= 2)
        if (count % 2)
            larger = smaller + 2 * larger;
        else
            smaller = 2 * smaller + larger;
    if (must_split(l, count + 1))
        total = larger * (increment_for(l, (count + 1) / 2) + increment_for(l, count / 2 + 1));
    else
        total = larger * increment_for(l, count + 1);
    return total + smaller * increment_for(l, count);
}

/* `offset` is that of the first piece. */
static bevel_status run_pieces(bevel_context *context, bv_piece *l, uint64_t offset) {
    const bv_draw *draw = l->draw;
    for (; l->position < draw->count; l->position += l->end - l->begin) {
        uint64_t piece_offset = offset;
        int64_t piece = draw->given.total;
        for (l->begin = draw->given.start + l->position; must_split(l, piece);) {
            const int64_t half = piece / 2;
            if (l->begin < half) {
                piece = half;
            } else {
                piece_offset += increments_of_pieces(l, half);
                l->begin -= half;
                piece -= half;
            }
        }
        l->end = bv_min(piece, l->begin + draw->count - l->position);
        l->threads = threads_for(l, piece);
        l->first_step = piece_offset / BV_WORDS_PER_BLOCK;
        BV_TRY(run_launch(context, l));
    }
    return bv_call_end(context);
}

bevel_status bv_finish_draw(bevel_context *context, const bv_draw *draw, bv_mapping mapping,
                            const bv_visitor *visitor, bevel_drawn *drawn) {
    const bevel_draw *d = &draw->given;
    bv_piece l = {.draw = draw, .mapping = mapping, .visitor = visitor, .seed = d->seed};
    const uint64_t unused = must_split(&l, d->total) ? increment_for(&l, d->total) : 0;
    const uint64_t increment = unused + increments_of_pieces(&l, d->total);
    uint64_t offset = d->offset;
    if (d->generator) {
        l.seed = bevel_generator_seed(d->generator);
        offset = bv_reserve_offset(d->generator, increment);
    }
    const bevel_status status = run_pieces(context, &l, offset + unused);
    if (status != BEVEL_OK && d->generator)
        bv_unreserve_offset(d->generator, offset, increment);
    if (status == BEVEL_OK && drawn)
        *drawn = (bevel_drawn){l.seed, offset, increment};
    return status;
}
