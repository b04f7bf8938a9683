/* Concatenation. In the output's memory order, each input is a band of columns of one matrix. */
#include <stdio.h>

#include "core/copy.h"
#include "quantized/operators/table.h"
#include "quantized/operators/transpose.h"

enum { BYTES_PER_TASK = 24 << 10, TILE = 4 << 10, LONG_ROW = 512 };
enum { LOOKUPS_PER_WORKER = 24 << 10, COPIES_PER_WORKER = 64 << 10 };
enum { WHOLE = 32 }; /* rows of a multiple of this waste no part of a vector */

typedef struct band {
    bv_table table;
    const uint8_t *codes;
    int64_t first, columns;
} band;

typedef struct concat_job {
    const bevel_context *context;
    const band *bands;
    int64_t band_count, columns;
    uint8_t *out;
} concat_job;

/* By two moves of `piece` bytes, which may overlap. */
BV_INLINE void copy_in_pieces(const uint8_t *from, int64_t rows, int64_t columns, int64_t piece,
                              uint8_t *to, int64_t stride) {
    for (int64_t r = 0; r < rows; r++, from += columns, to += stride) {
        memcpy(to, from, piece);
        memcpy(to + columns - piece, from + columns - piece, piece);
    }
}

/* Channels-last rows may be shorter than a vector, which bv_copy_matrix is slow for. */
static void copy_rows(const concat_job *job, const uint8_t *from, int64_t rows, int64_t columns,
                      uint8_t *to) {
    if (columns > 32 || columns == 1)
        bv_copy_matrix(job->context, rows, columns, bv_row_major(from, BV_U8, columns),
                       bv_row_major(to, BV_U8, job->columns));
    else if (columns >= 16)
        copy_in_pieces(from, rows, columns, 16, to, job->columns);
    else if (columns >= 8)
        copy_in_pieces(from, rows, columns, 8, to, job->columns);
    else if (columns >= 4)
        copy_in_pieces(from, rows, columns, 4, to, job->columns);
    else
        copy_in_pieces(from, rows, columns, 2, to, job->columns);
}

static void place_rows(const concat_job *job, const band *b, int64_t row, int64_t rows) {
    const uint8_t *from = b->codes + row * b->columns;
    uint8_t *to = job->out + row * job->columns + b->first;
    if (b->table.method == BV_TABLE_COPIES) {
        copy_rows(job, from, rows, b->columns, to);
    } else if (b->table.method == BV_TABLE_LOOKS_UP &&
               (b->columns % WHOLE == 0 || b->columns >= 3 * WHOLE)) {
        b->table.kernels->lookup(b->table.entries, from, rows, b->columns, to, job->columns);
    } else if (b->columns >= LONG_ROW) {
        for (int64_t r = 0; r < rows; r++)
            bv_apply_table(&b->table, from + r * b->columns, b->columns, to + r * job->columns);
    } else {
        _Alignas(BV_CACHE_LINE) uint8_t tile[TILE];
        for (int64_t r = 0, most = TILE / b->columns; r < rows; r += most) {
            const int64_t height = bv_min(most, rows - r);
            bv_apply_table(&b->table, from + r * b->columns, height * b->columns, tile);
            copy_rows(job, tile, height, b->columns, to + r * job->columns);
        }
    }
}

static void place_part_of_row(const concat_job *job, int64_t row, int64_t begin, int64_t end) {
    const band *b = job->bands;
    for (int64_t count = job->band_count; count > 1;) { /* to the band that holds `begin` */
        const int64_t half = count / 2;
        b += b[half].first <= begin ? half : 0;
        count -= half;
    }
    for (; begin < end; b++) {
        const int64_t count = bv_min(end, b->first + b->columns) - begin;
        bv_apply_table(&b->table, b->codes + row * b->columns + (begin - b->first), count,
                       job->out + row * job->columns + begin);
        begin += count;
    }
}

static void concat_range(int64_t begin, int64_t end, void *argument) {
    const concat_job *job = argument;
    while (begin < end) {
        const int64_t row = begin / job->columns, column = begin % job->columns;
        const int64_t count = bv_min(job->columns - column, end - begin);
        const int64_t rows = count < job->columns ? 0 : (end - begin) / job->columns;
        if (rows == 0)
            place_part_of_row(job, row, column, column + count);
        for (int64_t i = 0; i < job->band_count && rows > 0; i++)
            place_rows(job, &job->bands[i], row, rows);
        begin += bv_max(rows, 1) * count;
    }
}

/* An input's place in the list is put into a message only when there is one, as that is slow. */
static bevel_status name_input(bevel_context *context, bevel_status status, int64_t index) {
    if (status == BEVEL_OK)
        return status;
    char cause[BV_MESSAGE_SIZE];
    memcpy(cause, context->message, sizeof cause);
    return BV_FAIL(context, status, "input %" PRId64 ": %.450s", index, cause);
}

static bevel_status add_to_shape(bevel_context *context, const bevel_tensor *input, int axis,
                                 bevel_shape *shape) {
    bv_view view;
    BV_TRY(bv_view_of(context, input, "x", BV_BYTES, &view));
    const int64_t before = shape->sizes[axis];
    shape->sizes[axis] = axis < view.ndim ? view.shape[axis] : 0;
    BV_TRY(bv_expect_shape(context, &view, shape->ndim, shape->sizes,
                           "that of the first, but for the axis"));
    shape->sizes[axis] += before;
    if (shape->sizes[axis] > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the result would pass 2^60 elements");
    return BEVEL_OK;
}

static bevel_status find_shape(bevel_context *context, int64_t count, const bevel_tensor *inputs,
                               int32_t *axis, bevel_shape *shape) {
    if (count < 1)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "there are %" PRId64 " inputs, expected at least one", count);
    bv_view first;
    BV_TRY(bv_view_of(context, inputs, "the first input", BV_BYTES, &first));
    BV_TRY(bv_resolve_axis(context, &first, *axis, axis));
    *shape = bv_shape_of(&first);
    for (int64_t i = 1; i < count; i++)
        BV_TRY(name_input(context, add_to_shape(context, &inputs[i], *axis, shape), i));
    return BEVEL_OK;
}

bevel_status bevel_concat_output_shape(bevel_context *context, const bevel_tensor *inputs,
                                       int64_t count, int32_t axis, bevel_shape *shape) {
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(find_shape(context, count, inputs, &axis, shape));
    return bv_call_end(context);
}

bevel_status bevel_quantized_concat(bevel_context *context, const bevel_tensor *inputs,
                                    const bevel_quantization *const *quantizations, int64_t count,
                                    int32_t axis, const bevel_output_options *options,
                                    const bevel_quantization *out_quantization,
                                    const bevel_tensor *out) {
    bevel_shape shape;
    bv_codes to;
    band *bands;
    BV_CALL(context);
    BV_TRY(find_shape(context, count, inputs, &axis, &shape));
    BV_TRY(bv_require(context, quantizations, "quantizations"));
    BV_TRY(bv_output_of(context, out, out_quantization, options, shape.ndim, shape.sizes, &to));
    BV_TRY(bv_scratch_take(context, count, sizeof *bands, &bands));

    const bv_order order = bv_memory_order(&to.view);
    bv_reorder(&to.view, &order);
    const int place = bv_place_of(&order, axis);
    const int64_t inner = bv_channels_of(&to.view, place).inner;
    const bevel_activation identity = bevel_activation_of(BEVEL_FUNCTION_IDENTITY, 0, 0);
    bool looks_up = false;
    concat_job job = {.context = context, .bands = bands};
    for (int64_t i = 0; i < count; i++) {
        bv_codes x;
        BV_TRY(name_input(context, bv_codes_of(context, &inputs[i], quantizations[i], "x", &x), i));
        if (x.view.count == 0)
            continue;
        band *next = &bands[job.band_count++];
        bv_reorder(&x.view, &order);
        BV_TRY(bv_read_codes(context, &x.view, &next->codes));
        bv_make_table(context, &identity, x.coding, to.coding, &next->table);
        looks_up |= next->table.method == BV_TABLE_LOOKS_UP;
        next->first = job.columns;
        next->columns = x.view.shape[place] * inner;
        job.columns += next->columns;
    }
    BV_TRY(bv_write(context, &to.view, to.view.type, &job.out));
    const int64_t share = looks_up ? LOOKUPS_PER_WORKER : COPIES_PER_WORKER;
    bv_share_out(context, to.view.count, share, BYTES_PER_TASK,
                 job.columns > 0 && job.columns < BYTES_PER_TASK ? job.columns : BV_CACHE_LINE,
                 concat_range, &job);
    return bv_call_end(context);
}
