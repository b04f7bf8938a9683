#include "core/copy.h"

#include <stdlib.h>

#include "core/context.h"
#include "core/transpose.h"

enum { SMALL_TILE = 16, TILE = 64, TILE_ELEMENTS = TILE * TILE, ELEMENTS_PER_TASK = 32 << 10 };

typedef struct axis {
    int64_t size, from_stride, to_stride;
} axis;

/* The copy goes by tiles of `rows` x `columns`. Columns are the destination's fastest axis. Rows
 * are the source's fastest if that is another, so that a transposition stays in cache. */
typedef struct copy_job {
    const bevel_context *context;
    const bv_view *from, *to;
    axis rows, columns, outer[BEVEL_MAX_DIMS];
    int outer_count;
    int64_t tile_rows, tile_columns;
} copy_job;

/* Takes this axis's digit from `index`, moves the pointers there and returns the part in the tile.
 */
static axis enter(axis along, int64_t tile_size, int64_t *index, char **from, char **to) {
    const int64_t tiles = bv_ceil_div(along.size, tile_size), begin = *index % tiles * tile_size;
    *index /= tiles;
    *from += begin * along.from_stride;
    *to += begin * along.to_stride;
    along.size = bv_min(tile_size, along.size - begin);
    return along;
}

static void copy_tiles(int64_t begin, int64_t end, void *argument) {
    const copy_job *job = argument;
    for (int64_t tile = begin; tile < end; tile++) {
        char *from = job->from->data;
        char *to = job->to->data;
        int64_t index = tile;
        const axis columns = enter(job->columns, job->tile_columns, &index, &from, &to);
        const axis rows = enter(job->rows, job->tile_rows, &index, &from, &to);
        for (int d = job->outer_count - 1; d >= 0; d--)
            enter(job->outer[d], 1, &index, &from, &to);
        bv_copy_matrix(job->context, rows.size, columns.size,
                       (bv_matrix){from, job->from->type, rows.from_stride, columns.from_stride},
                       (bv_matrix){to, job->to->type, rows.to_stride, columns.to_stride});
    }
}

/* Drops axes of size 1 and joins neighbours that both views step through as one. */
static void collect_axes(copy_job *job) {
    for (int d = 0; d < job->from->ndim; d++) {
        axis next = {job->from->shape[d], job->from->strides[d], job->to->strides[d]};
        if (next.size == 1)
            continue;
        const axis *last = job->outer_count > 0 ? &job->outer[job->outer_count - 1] : NULL;
        if (last && last->from_stride == next.size * next.from_stride &&
            last->to_stride == next.size * next.to_stride) {
            next.size *= last->size;
            job->outer_count--;
        }
        job->outer[job->outer_count++] = next;
    }
}

static axis take_fastest_axis(copy_job *job, bool of_source) {
    if (job->outer_count == 0)
        return (axis){1, 0, 0};
    axis *fastest = job->outer, *end = job->outer + job->outer_count--;
    for (axis *other = job->outer; other < end; other++)
        if (of_source ? llabs(other->from_stride) < llabs(fastest->from_stride)
                      : llabs(other->to_stride) < llabs(fastest->to_stride))
            fastest = other;
    const axis taken = *fastest;
    memmove(fastest, fastest + 1, (end - fastest - 1) * sizeof *fastest);
    return taken;
}

/* In a pixel shuffle both sides are so short that finding a tile costs more than copying it. The
 * rows then change places with the last axis that is long. */
static void lengthen_rows(copy_job *job) {
    for (int d = job->outer_count - 1; d >= 0; d--)
        if (job->outer[d].size >= 2 * job->rows.size &&
            job->rows.size * job->columns.size <= SMALL_TILE) {
            const axis longer = job->outer[d];
            job->outer[d] = job->rows;
            job->rows = longer;
        }
}

void bv_copy(bevel_context *context, const bv_view *from, const bv_view *to) {
    if (from->count == 0 || bv_copy_by_transposing(context, from, to))
        return;
    copy_job job = {.context = context, .from = from, .to = to};
    collect_axes(&job);
    job.columns = take_fastest_axis(&job, false);
    job.rows = take_fastest_axis(&job, true);
    lengthen_rows(&job);

    const bool transposes = llabs(job.rows.from_stride) < llabs(job.columns.from_stride);
    job.tile_columns =
        bv_min(job.columns.size, TILE_ELEMENTS / (transposes ? bv_min(job.rows.size, TILE) : 1));
    job.tile_rows = bv_min(job.rows.size, TILE_ELEMENTS / job.tile_columns);
    const int64_t tiles = from->count / (job.rows.size * job.columns.size) *
                          bv_ceil_div(job.rows.size, job.tile_rows) *
                          bv_ceil_div(job.columns.size, job.tile_columns);
    bv_parallel_ranges(context, tiles, ELEMENTS_PER_TASK / (job.tile_rows * job.tile_columns),
                       copy_tiles, &job);
}

static void zero_range(int64_t begin, int64_t end, void *memory) {
    memset((char *)memory + begin, 0, end - begin);
}

void bv_zero(bevel_context *context, void *memory, int64_t bytes) {
    bv_parallel_ranges(context, bytes, ELEMENTS_PER_TASK * sizeof(float), zero_range, memory);
}
