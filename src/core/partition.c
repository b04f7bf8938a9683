#include "core/partition.h"

#include "core/context.h"

enum {
    TASK_COST = 128 << 10,
    TASKS_PER_WORKER = 2,
    MOST_TASKS = 256, /* each costs two searches of the offsets */

    MOVE_BLOCK_BYTES = 64 << 10,
    SEGMENT_COST = 48
};

static bv_partition partition_for_moves(int64_t segments, int64_t scale, int64_t last,
                                        int64_t row_bytes) {
    row_bytes = bv_max(row_bytes, 1);
    return (bv_partition){.segments = segments,
                          .scale = scale,
                          .last = last,
                          .block = bv_ceil_div(MOVE_BLOCK_BYTES, row_bytes),
                          .value_cost = row_bytes,
                          .segment_cost = SEGMENT_COST};
}

bv_partition bv_even_partition(int64_t segments, int64_t length, int64_t row_bytes) {
    return partition_for_moves(segments, length, segments, row_bytes);
}

bv_partition bv_plan_partition(int64_t segments, int64_t limit, int64_t row_bytes) {
    return partition_for_moves(segments, 1, limit, row_bytes);
}

bv_partition bv_partition_over(const bv_partition *planned, const bv_indices *offsets) {
    BV_ASSERT(offsets->count == planned->segments + 1);
    bv_partition p = *planned;
    p.offsets = offsets;
    p.first = bv_clamp(bv_index_at(offsets, 0), 0, planned->last);
    p.last = bv_clamp(bv_index_at(offsets, p.segments), p.first, planned->last);
    return p;
}

bv_partition bv_partition_of(const bv_indices *offsets, int64_t row_bytes) {
    const bv_partition planned = bv_plan_partition(offsets->count - 1, INT64_MAX, row_bytes);
    return bv_partition_over(&planned, offsets);
}

static int64_t cost_of(const bv_partition *p, int64_t segments, int64_t end) {
    return (end - p->first * p->scale) * p->value_cost + segments * p->segment_cost;
}

static int64_t cost_before(const bv_partition *p, int64_t segment) {
    return cost_of(p, segment, bv_segment_start(p, segment));
}

static int64_t total_cost(const bv_partition *p) {
    return cost_of(p, p->segments, p->last * p->scale);
}

static int64_t task_cost(const bv_partition *p) {
    return bv_max(bv_max(p->task_cost, TASK_COST), total_cost(p) / MOST_TASKS + 1);
}

int64_t bv_partition_tasks(const bv_partition *p) {
    return bv_ceil_div(total_cost(p), task_cost(p));
}

typedef struct cut {
    int64_t segment, skipped;
} cut;

/* The first segment or piece that starts at `cost` or later. */
static cut cut_at(const bv_partition *p, int64_t cost) {
    int64_t low = 0, high = p->segments;
    while (low < high) {
        const int64_t middle = low + (high - low) / 2;
        if (cost_before(p, middle) < cost)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == 0)
        return (cut){0, 0};
    const int64_t length = bv_segment_start(p, low) - bv_segment_start(p, low - 1);
    const int64_t rest = bv_max(cost - cost_before(p, low - 1), 0);
    const int64_t skipped = bv_round_up(bv_ceil_div(rest, p->value_cost), p->block);
    return skipped < length ? (cut){low - 1, skipped} : (cut){low, 0};
}

typedef struct walk {
    const bv_partition *partition;
    void (*function)(void *job, const bv_span *span);
    void *job;
    int worker;
} walk;

/* Those that begin in [skipped, stop) of the segment. */
static void visit_pieces(const walk *w, int64_t task, int64_t segment, int64_t skipped,
                         int64_t stop) {
    const bv_partition *p = w->partition;
    const int64_t start = bv_segment_start(p, segment),
                  length = bv_segment_start(p, segment + 1) - start;
    for (; skipped < bv_min(stop, length); skipped += p->block) {
        const int64_t bounds[] = {start + skipped, start + bv_min(skipped + p->block, length)};
        /* Two slots a block are enough, since a long segment has under twice as many pieces. */
        const int64_t slot = start / p->block * 2 + skipped / p->block;
        w->function(w->job, &(bv_span){task, segment, 1, bounds, true, skipped, slot, w->worker});
    }
}

void bv_read_bounds(const bv_partition *p, int64_t segment, int64_t count, int64_t *bounds) {
    const bv_indices *offsets = p->offsets;
    if (!offsets)
        for (int64_t i = 0; i <= count; i++)
            bounds[i] = (segment + i) * p->scale;
    else if (offsets->is_private)
        offsets->kernels->widen(bv_index_address(offsets, segment), count + 1, p->scale, bounds);
    else
        offsets->kernels->read_bounds(bv_index_address(offsets, segment), count + 1, p->first,
                                      p->last, p->scale, bounds);
}

static void visit_segments(const walk *w, int64_t task, int64_t segment, int64_t count) {
    const bv_partition *p = w->partition;
    _Alignas(BV_CACHE_LINE) int64_t bounds[BV_MOST_BOUNDS];
    bv_read_bounds(p, segment, count, bounds);
    for (int64_t first = 0, end; first < count; first = end + 1) {
        /* Segments that hold no more than a block together are passed over together. */
        end = bounds[count] - bounds[first] <= p->block ? count : first;
        while (end < count) {
            if (end + 16 <= count && bounds[end + 16] - bounds[end] <= p->block)
                end += 16;
            else if (bounds[end + 1] - bounds[end] <= p->block)
                end++;
            else
                break;
        }
        if (end > first)
            w->function(w->job, &(bv_span){.task = task,
                                           .segment = segment + first,
                                           .count = end - first,
                                           .bounds = bounds + first,
                                           .worker = w->worker});
        if (end < count)
            visit_pieces(w, task, segment + end, 0, INT64_MAX);
    }
}

/* A run of empty segments needs few of its offsets read. Gives the segment after those spans,
 * which is before `end`. */
static int64_t visit_empty_spans(const walk *w, int64_t task, int64_t segment, int64_t end) {
    enum { SPAN = BV_MOST_SPAN_SEGMENTS };
    const bv_partition *p = w->partition;
    const int64_t start = bv_segment_start(p, segment);
    int64_t bounds[BV_MOST_BOUNDS];
    for (int64_t first = segment;
         segment + SPAN < end && bv_segment_start(p, segment + SPAN) == start; segment += SPAN) {
        for (int i = 0; i <= SPAN && segment == first; i++)
            bounds[i] = start;
        w->function(w->job, &(bv_span){.task = task,
                                       .segment = segment,
                                       .count = SPAN,
                                       .bounds = bounds,
                                       .worker = w->worker});
    }
    return segment;
}

static void visit_task(void *argument, int64_t task, int worker) {
    walk own = *(const walk *)argument;
    own.worker = worker;
    const walk *w = &own;
    const bv_partition *p = w->partition;
    const cut begin = cut_at(p, task * task_cost(p)), end = cut_at(p, (task + 1) * task_cost(p));
    if (begin.segment == end.segment) {
        if (begin.skipped < end.skipped)
            visit_pieces(w, task, begin.segment, begin.skipped, end.skipped);
        return;
    }
    if (begin.skipped > 0)
        visit_pieces(w, task, begin.segment, begin.skipped, INT64_MAX);
    for (int64_t at = begin.segment + (begin.skipped > 0); at < end.segment;
         at += BV_MOST_SPAN_SEGMENTS) {
        at = visit_empty_spans(w, task, at, end.segment);
        visit_segments(w, task, at, bv_min(BV_MOST_SPAN_SEGMENTS, end.segment - at));
    }
    if (end.skipped > 0)
        visit_pieces(w, task, end.segment, 0, end.skipped);
}

void bv_for_each_span(bevel_context *context, const bv_partition *p,
                      void (*function)(void *job, const bv_span *span), void *job) {
    if (p->segments > 0 && p->segments <= BV_MOST_SPAN_SEGMENTS && total_cost(p) <= TASK_COST) {
        visit_segments(&(walk){p, function, job, 0}, 0, 0, p->segments); /* spares the searches */
        return;
    }
    const int workers =
        bv_workers(context, bv_ceil_div(total_cost(p), TASK_COST), TASKS_PER_WORKER);
    bv_parallel(context, workers, bv_partition_tasks(p), visit_task, &(walk){p, function, job, 0});
}

bevel_status bv_partition_keys(bevel_context *context, const bv_indices *lengths,
                               const bv_indices *strides, int64_t keys, const bv_indices *starts,
                               bv_partition *partition) {
    const int64_t size = bv_index_size(lengths);
    if (!strides) {
        const int64_t stride = keys > 0 ? lengths->count / keys : 0;
        *partition = bv_even_partition(keys, stride, size);
        if (stride * keys == lengths->count)
            return BEVEL_OK;
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "lengths has %" PRId64 " entries, which %" PRId64
                       " keys cannot share equally",
                       lengths->count, keys);
    }
    if (strides->count != keys)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "stride_per_key has %" PRId64 " entries, expected one for each of %" PRId64
                       " keys",
                       strides->count, keys);
    BV_TRY(bv_accumulate(context, strides, starts));
    *partition = bv_partition_of(starts, size);
    if (bv_index_at(starts, keys) == lengths->count)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "stride_per_key adds up to %" PRId64 ", but lengths has %" PRId64 " entries",
                   bv_index_at(starts, keys), lengths->count);
}
