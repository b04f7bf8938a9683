#include "core/copy.h"

#include <stdlib.h>

#include "core/context.h"
#include "dispatch/copy_kernels.h"

enum { TILE = 64, TILE_ELEMENTS = TILE * TILE, ELEMENTS_PER_TASK = 32 << 10 };

typedef struct axis {
    int64_t size, from_stride, to_stride;
} axis;

/* The copy goes by tiles of `rows` x `columns`. Columns are the destination's fastest axis. Rows
 * are the source's fastest if that is another, so that a transposition stays in cache. */
typedef struct copy_job {
    const bv_copy_kernels *kernels;
    const bv_view *from, *to;
    axis rows, columns, outer[BEVEL_MAX_DIMS];
    int outer_count;
    int64_t tile_rows, tile_columns;
} copy_job;

BV_INLINE void move_items(const char *from, int64_t from_stride, int64_t count, char *to,
                          int64_t to_stride, size_t size) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, size);
}

static void move(const char *from, int64_t from_stride, int64_t count, char *to, int64_t to_stride,
                 int64_t size) {
    if (from_stride == size && to_stride == size)
        memcpy(to, from, count * size);
    else if (size == 1)
        move_items(from, from_stride, count, to, to_stride, 1);
    else if (size == 2)
        move_items(from, from_stride, count, to, to_stride, 2);
    else if (size == 4)
        move_items(from, from_stride, count, to, to_stride, 4);
    else
        move_items(from, from_stride, count, to, to_stride, 8);
}

typedef union tile_buffer {
    uint8_t u8[TILE_ELEMENTS];
    int8_t i8[TILE_ELEMENTS];
    int16_t i16[TILE_ELEMENTS];
    int32_t i32[TILE_ELEMENTS];
    int64_t i64[TILE_ELEMENTS];
    float f32[TILE_ELEMENTS];
    double f64[TILE_ELEMENTS];
} tile_buffer;

// NOLINTBEGIN(clang-analyzer-core.uninitialized.Assign): it cannot see that move_tile fills `from`
static void convert(const copy_job *job, const tile_buffer *from, int64_t count, tile_buffer *to) {
    const bv_type source = job->from->type, target = job->to->type;
    if (source & BV_HALVES)
        job->kernels->widen(source, from, count, to);
    else if (target & BV_HALVES)
        job->kernels->narrow(target, from, count, to);
    else if (source == BV_F64)
        for (int64_t i = 0; i < count; i++)
            to->f32[i] = (float)from->f64[i];
    else if (source == BV_F32)
        for (int64_t i = 0; i < count; i++)
            to->f64[i] = from->f32[i];
    else
        for (int64_t i = 0; i < count; i++)
            to->i64[i] = source == BV_I32   ? from->i32[i]
                         : source == BV_I16 ? from->i16[i]
                         : source == BV_I8  ? from->i8[i]
                                            : from->u8[i];
}
// NOLINTEND(clang-analyzer-core.uninitialized.Assign)

static void move_tile(const copy_job *job, const char *from, axis rows, axis columns, char *to,
                      int64_t size) {
    if (size == 4 && rows.from_stride == 4 && columns.to_stride == 4)
        job->kernels->transpose(from, columns.from_stride, columns.size, rows.size, to,
                                rows.to_stride);
    else
        for (int64_t r = 0; r < rows.size; r++)
            move(from + r * rows.from_stride, columns.from_stride, columns.size,
                 to + r * rows.to_stride, columns.to_stride, size);
}

static void convert_tile(const copy_job *job, const char *from, axis rows, axis columns, char *to) {
    const int64_t from_size = bv_type_size(job->from->type), to_size = bv_type_size(job->to->type);
    tile_buffer before, after;
    move_tile(job, from, (axis){rows.size, rows.from_stride, columns.size * from_size},
              (axis){columns.size, columns.from_stride, from_size}, (char *)&before, from_size);
    convert(job, &before, rows.size * columns.size, &after);
    move_tile(job, (const char *)&after, (axis){rows.size, columns.size * to_size, rows.to_stride},
              (axis){columns.size, to_size, columns.to_stride}, to, to_size);
}

/* Takes this axis's digit from `index`, moves the pointers there and returns the part in the tile.
 */
static axis enter(axis along, int64_t tile_size, int64_t *index, const char **from, char **to) {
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
        const char *from = job->from->data;
        char *to = job->to->data;
        int64_t index = tile;
        const axis columns = enter(job->columns, job->tile_columns, &index, &from, &to);
        const axis rows = enter(job->rows, job->tile_rows, &index, &from, &to);
        for (int d = job->outer_count - 1; d >= 0; d--)
            enter(job->outer[d], 1, &index, &from, &to);
        if (job->from->type == job->to->type)
            move_tile(job, from, rows, columns, to, bv_type_size(job->to->type));
        else
            convert_tile(job, from, rows, columns, to);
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

void bv_copy(bevel_context *context, const bv_view *from, const bv_view *to) {
    if (from->count == 0)
        return;
    copy_job job = {.kernels = bv_copy_kernels_for(context->tiers), .from = from, .to = to};
    collect_axes(&job);
    job.columns = take_fastest_axis(&job, false);
    job.rows = take_fastest_axis(&job, true);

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
