#include "random/draw.h"

#include "dispatch/copy_kernels.h"
#include "dispatch/philox_kernels.h"
#include "dispatch/transform_kernels.h"
#include "gpu/gpu.h"
#include "random/generator.h"
#include "random/gpu/draw.h"

enum { GPU_BLOCK = 256, ONE_STEP_INCREMENT = 12 };
enum { BLOCKS_PER_TASK = 8 * BV_PHILOX_BATCH, ELEMENTS_PER_TASK = 32 << 10 };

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

bevel_status bv_begin_draw_plan(bevel_context *context, const bevel_draw *draw, const bv_view *out,
                                int distribution, bv_draw_plan *plan) {
    *plan = (bv_draw_plan){.given = bevel_draw_at(0, 0),
                           .count = out->count,
                           .params = {.distribution = distribution, .type = out->type},
                           .philox = bv_philox_kernels_for(context->tiers),
                           .transforms = bv_transform_kernels_for(context->tiers),
                           .copies = bv_copy_kernels_for(context->tiers)};
    bevel_draw *d = &plan->given;
    BV_TRY(bv_require(context, draw, "draw"));
    BV_TRY(bv_read_options(context, draw, "draw", d));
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
        d->total = out->count;
    return check_part(context, d, out);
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

/* ---- The imitated GPU's launches ---- */

static int64_t threads_for(const bv_draw_plan *plan, int64_t count) {
    const bevel_gpu_geometry like = plan->given.like;
    const int64_t most =
        (int64_t)like.multiprocessors * (like.threads_per_multiprocessor / GPU_BLOCK * GPU_BLOCK);
    return bv_min(bv_round_up(count, GPU_BLOCK), plan->mapping.one_step ? INT64_MAX : most);
}

/* For widths of 2 and 8 this can be less than the steps taken, as it is on the GPU. */
static uint64_t increment_for(const bv_draw_plan *plan, int64_t count) {
    if (count == 0 || plan->mapping.one_step)
        return count ? ONE_STEP_INCREMENT : 0;
    return BV_WORDS_PER_BLOCK * bv_ceil_div(count, threads_for(plan, count) * plan->mapping.values);
}

/* A draw that 32-bit indices cannot cover is halved until the pieces fit, and each is a launch of
 * its own, after the increment of the whole has been spent unused. */
static bool must_split(const bv_draw_plan *plan, int64_t count) {
    return plan->mapping.splits &&
           bv_product(count - 1, bv_type_size(plan->params.type)) >= INT32_MAX;
}

/* The pieces at any depth have two sizes that differ by 1, so they can be counted. */
static uint64_t increments_of_pieces(const bv_draw_plan *plan, int64_t count) {
    uint64_t total = 0, smaller = 1, larger = 0;
    for (; must_split(plan, count); count /= 2)
        if (count % 2)
            larger = smaller + 2 * larger;
        else
            smaller = 2 * smaller + larger;
    if (must_split(plan, count + 1))
        total =
            larger * (increment_for(plan, (count + 1) / 2) + increment_for(plan, count / 2 + 1));
    else
        total = larger * increment_for(plan, count + 1);
    return total + smaller * increment_for(plan, count);
}

static uint64_t unused_increment(const bv_draw_plan *plan) {
    return must_split(plan, plan->given.total) ? increment_for(plan, plan->given.total) : 0;
}

void bv_map_draw(bv_draw_plan *plan, bv_draw_mapping mapping) {
    plan->mapping = mapping;
    const int64_t total = plan->given.total;
    plan->increment = increment_for(plan, total) +
                      (must_split(plan, total) ? increments_of_pieces(plan, total) : 0);
}

bool bv_next_launch(bv_draw_launch *l) {
    const bv_draw_plan *plan = l->job.plan;
    l->position += l->end - l->begin;
    if (l->position == plan->count)
        return false;
    uint64_t offset = l->offset + unused_increment(plan);
    int64_t piece = plan->given.total;
    for (l->begin = plan->given.start + l->position; must_split(plan, piece);) {
        const int64_t half = piece / 2;
        if (l->begin < half) {
            piece = half;
        } else {
            offset += increments_of_pieces(plan, half);
            l->begin -= half;
            piece -= half;
        }
    }
    l->end = bv_min(piece, l->begin + plan->count - l->position);
    l->threads = threads_for(plan, piece);
    l->first_step = offset / BV_WORDS_PER_BLOCK;
    return true;
}

/* ---- One launch on the CPU ---- */

/* How many of `most` threads from `thread` on one call of the Philox kernel can take. */
static int64_t threads_in_tile(const bv_draw_launch *l, int64_t thread, int64_t most) {
    const int64_t before_carry = (INT64_C(1) << 32) - (uint32_t)thread;
    return bv_min(bv_min(most, before_carry), l->threads - thread);
}

/* Adds the part's arrays from element `at` on. */
static void prefetch_row(const bv_draw_job *job, int64_t at, bv_prefetch_list *list) {
    const bv_draw_plan *plan = job->plan;
    const bv_draw_arrays row = bv_draw_arrays_from(job, at);
    const void *arrays[] = {row.out, row.input, row.mask};
    const bv_type types[] = {plan->params.type, plan->params.input_type, BV_U8};
    for (int i = 0; i < BV_COUNT(arrays) && arrays[i]; i++)
        list->streams[list->count++] =
            (struct bv_prefetch_stream){arrays[i], bv_type_size(types[i]) * plan->mapping.width};
}

/* The blocks that a step needs are those of its first wanted elements, one grid's worth at most.
 * They are numbered through all the steps, of which only the first may start within a grid. */
static int64_t blocks_of_step(const bv_draw_launch *l, int64_t step) {
    const int64_t span = l->threads * l->job.plan->mapping.values;
    return bv_min(bv_min(l->end, (step + 1) * span) - bv_max(l->begin, step * span), l->threads);
}

static int64_t spread_blocks(const bv_draw_launch *l) {
    const int64_t span = l->threads * l->job.plan->mapping.values;
    const int64_t first = l->begin / span, last = (l->end - 1) / span;
    return blocks_of_step(l, first) +
           (last > first ? (last - first - 1) * l->threads + blocks_of_step(l, last) : 0);
}

/* Each lane of a tile's blocks, or each pair of lanes, is a row of neighbouring elements. */
static void walk_spread(int64_t block, int64_t last_block, void *argument) {
    const bv_draw_launch *l = argument;
    const bv_draw_plan *plan = l->job.plan;
    const int rows = plan->mapping.values, paired = plan->params.distribution == BV_DRAW_NORMAL;
    const int64_t threads = l->threads, span = threads * rows;
    const int64_t first_step = l->begin / span, leading = blocks_of_step(l, first_step);
    const int64_t edges[] = {l->begin % threads, l->end % threads};
    bv_philox_blocks blocks;
    bv_prefetch_list ahead;
    for (int64_t count; block < last_block; block += count) {
        const bool leads = block < leading;
        const int64_t step = first_step + (leads ? 0 : 1 + (block - leading) / threads);
        const int64_t thread = (leads ? l->begin + block : block - leading) % threads;
        const int64_t left = (leads ? bv_min(leading, last_block) : last_block) - block;
        count = threads_in_tile(l, thread, bv_min(left, BV_PHILOX_BATCH));
        for (int i = 0; i < 2; i++) /* so that each row is wanted whole or not at all */
            if (thread < edges[i])
                count = bv_min(count, edges[i] - thread);
        int64_t at[] = {-1, -1, -1, -1};
        ahead.count = 0;
        for (int row = 0; row < rows; row++) {
            const int64_t element = step * span + row * threads + thread;
            if (element >= l->begin && element < l->end) {
                at[row] = l->position + element - l->begin;
                prefetch_row(&l->job, at[row], &ahead);
            }
        }
        plan->philox->generate(l->seed, l->first_step + step, thread, count, &ahead, &blocks);
        for (int row = 0; row < rows; row += 1 + paired)
            if (at[row] >= 0 || at[row + paired] >= 0)
                plan->transform(&l->job, blocks.lanes[rows == 4 ? row : 2 * row], count, at + row);
    }
}

/* The same where each element has a thread of its own, which spares a short draw the divisions. */
static void walk_first_row(int64_t block, int64_t last_block, void *argument) {
    const bv_draw_launch *l = argument;
    const bv_draw_plan *plan = l->job.plan;
    bv_philox_blocks blocks;
    bv_prefetch_list ahead;
    for (int64_t count; block < last_block; block += count) {
        const int64_t thread = l->begin + block, at[] = {l->position + block, -1};
        count = threads_in_tile(l, thread, bv_min(last_block - block, BV_PHILOX_BATCH));
        ahead.count = 0;
        prefetch_row(&l->job, at[0], &ahead);
        plan->philox->generate(l->seed, l->first_step, thread, count, &ahead, &blocks);
        plan->transform(&l->job, blocks.lanes[0], count, at);
    }
}

/* A group is the neighbours that one thread takes at a time, so a tile is one long row. */
static void walk_groups(int64_t first, int64_t last, void *argument) {
    const bv_draw_launch *l = argument;
    const bv_draw_plan *plan = l->job.plan;
    const int width = plan->mapping.width, steps = width > BV_WORDS_PER_BLOCK ? 2 : 1;
    bv_philox_blocks blocks[2];
    bv_prefetch_list ahead;
    _Alignas(BV_CACHE_LINE) uint32_t words[BV_LONGEST_DRAW_ROW];
    const int64_t stop = l->begin / width + last;
    for (int64_t group = l->begin / width + first, count; group < stop; group += count) {
        const int64_t thread = group % l->threads, round = group / l->threads;
        count = threads_in_tile(l, thread, bv_min(stop - group, BV_PHILOX_BATCH / steps));
        const int64_t begin = bv_max(group * width, l->begin), at = l->position + begin - l->begin;
        ahead.count = 0;
        prefetch_row(&l->job, at, &ahead);
        for (int i = 0; i < steps; i++, ahead.count = 0)
            plan->philox->generate(l->seed, l->first_step + round * steps + i, thread, count,
                                   &ahead, &blocks[i]);
        plan->philox->interleave(blocks, count, width, words);
        plan->transform(&l->job, words + (begin - group * width),
                        bv_min((group + count) * width, l->end) - begin, &at);
    }
}

void bv_run_draw(bevel_context *context, const bv_draw_plan *plan, uint64_t seed, uint64_t offset,
                 bv_draw_arrays arrays) {
    const int width = plan->mapping.width;
    bv_draw_launch l = {.job = {plan, arrays}, .seed = seed, .offset = offset};
    if (plan->without_words) {
        bv_parallel_ranges(context, plan->count, ELEMENTS_PER_TASK, plan->without_words, &l.job);
        return;
    }
    while (bv_next_launch(&l))
        if (width == 1 && l.end <= l.threads)
            bv_parallel_ranges(context, l.end - l.begin, BLOCKS_PER_TASK, walk_first_row, &l);
        else if (width == 1)
            bv_parallel_ranges(context, spread_blocks(&l), BLOCKS_PER_TASK, walk_spread, &l);
        else
            bv_parallel_ranges(context, bv_ceil_div(l.end, width) - l.begin / width,
                               BLOCKS_PER_TASK, walk_groups, &l);
}

/* ---- What the public calls share ---- */

bevel_status bv_view_draw_output(bevel_context *context, const bevel_tensor *out, unsigned types,
                                 bv_view *view) {
    BV_TRY(bv_call_on(context, out, "the output"));
    return bv_view_of(context, out, "the output", types, view);
}

static bevel_status run_and_end(bevel_context *context, const bv_draw_plan *plan, bevel_drawn at,
                                bv_draw_arrays arrays) {
    if (bv_on_gpu(context))
        BV_TRY(bv_gpu_draw(context, plan, at.seed, at.offset, arrays));
    else
        bv_run_draw(context, plan, at.seed, at.offset, arrays);
    return bv_call_end(context);
}

bevel_status bv_finish_draw(bevel_context *context, const bv_draw_plan *plan, const bv_view *out,
                            const bv_view *mask, bv_draw_arrays arrays, bevel_drawn *drawn) {
    BV_TRY(bv_write(context, out, out->type, &arrays.out));
    if (mask)
        BV_TRY(bv_write(context, mask, mask->type, &arrays.mask));
    bevel_generator *generator = plan->given.generator;
    if (generator && bv_on_gpu(context) && bv_gpu_is_capturing(context)) {
        if (drawn)
            return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                           "a captured draw cannot give its seed and offset, which each replay "
                           "takes anew");
        BV_TRY(bv_gpu_capture_draw(context, plan, arrays));
        return bv_call_end(context);
    }
    bevel_drawn at = {plan->given.seed, plan->given.offset, plan->increment};
    if (generator) {
        at.seed = bevel_generator_seed(generator);
        at.offset = bv_reserve_offset(generator, at.increment);
    }
    const bevel_status status = run_and_end(context, plan, at, arrays);
    if (status != BEVEL_OK && generator)
        bv_unreserve_offset(generator, at.offset, at.increment);
    if (status == BEVEL_OK && drawn)
        *drawn = at;
    return status;
}
