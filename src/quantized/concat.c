#include "quantized/concat.h"

#include "core/copy.h"
#include "quantized/activation.h"

enum { BYTES_PER_TASK = 24 << 10, TILE = 4 << 10, LONG_ROW = 512 };
enum { LOOKUPS_PER_WORKER = 24 << 10, COPIES_PER_WORKER = 64 << 10 };
enum { WHOLE = 32 }; /* rows of a multiple of this waste no part of a vector */

bevel_status bv_plan_concat(bevel_context *context, const bv_qview *inputs, int64_t count, int axis,
                            const bv_qview *out, bv_concat_plan *plan) {
    const bevel_activation identity = bevel_activation_of(BEVEL_FUNCTION_IDENTITY, 0, 0);
    const int64_t inner = bv_split_at(&out->view, axis).inner;
    int64_t share = COPIES_PER_WORKER;
    plan->band_count = plan->columns = 0;
    BV_TRY(bv_scratch_take(context, count, sizeof *plan->bands, &plan->bands));
    for (int64_t i = 0; i < count; i++) {
        if (inputs[i].view.count == 0)
            continue;
        bv_concat_band *band = &plan->bands[plan->band_count++];
        bv_activation_table(context, &identity, inputs[i].qparams, out->qparams,
                            band->table.entries);
        bv_classify_table(context, inputs[i].view.type, out->view.type, &band->table);
        if (band->table.method == BV_TABLE_LOOKS_UP)
            share = LOOKUPS_PER_WORKER;
        band->input = i;
        band->first = plan->columns;
        band->columns = inputs[i].view.shape[axis] * inner;
        plan->columns += band->columns;
    }
    const bool by_rows = plan->columns > 0 && plan->columns < BYTES_PER_TASK;
    plan->schedule = bv_even_schedule(context, out->view.count, share, BYTES_PER_TASK,
                                      by_rows ? plan->columns : BV_CACHE_LINE);
    return BEVEL_OK;
}

typedef struct concat_job {
    const bevel_context *context;
    bv_concat_plan plan;
    const uint8_t *const *inputs;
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
                       bv_row_major(to, BV_U8, job->plan.columns));
    else if (columns >= 16)
        copy_in_pieces(from, rows, columns, 16, to, job->plan.columns);
    else if (columns >= 8)
        copy_in_pieces(from, rows, columns, 8, to, job->plan.columns);
    else if (columns >= 4)
        copy_in_pieces(from, rows, columns, 4, to, job->plan.columns);
    else
        copy_in_pieces(from, rows, columns, 2, to, job->plan.columns);
}

static void place_rows(const concat_job *job, const bv_concat_band *b, int64_t row, int64_t rows) {
    const uint8_t *from = job->inputs[b->input] + row * b->columns;
    uint8_t *to = job->out + row * job->plan.columns + b->first;
    if (b->table.method == BV_TABLE_COPIES) {
        copy_rows(job, from, rows, b->columns, to);
    } else if (b->table.method == BV_TABLE_LOOKS_UP &&
               (b->columns % WHOLE == 0 || b->columns >= 3 * WHOLE)) {
        b->table.kernels->lookup(b->table.entries, from, rows, b->columns, to, job->plan.columns);
    } else if (b->columns >= LONG_ROW) {
        for (int64_t r = 0; r < rows; r++)
            bv_apply_table(&b->table, from + r * b->columns, b->columns,
                           to + r * job->plan.columns);
    } else {
        _Alignas(BV_CACHE_LINE) uint8_t tile[TILE];
        for (int64_t r = 0, most = TILE / b->columns; r < rows; r += most) {
            const int64_t height = bv_min(most, rows - r);
            bv_apply_table(&b->table, from + r * b->columns, height * b->columns, tile);
            copy_rows(job, tile, height, b->columns, to + r * job->plan.columns);
        }
    }
}

static void place_part_of_row(const concat_job *job, int64_t row, int64_t begin, int64_t end) {
    const bv_concat_band *b = job->plan.bands;
    for (int64_t count = job->plan.band_count; count > 1;) { /* to the band that holds `begin` */
        const int64_t half = count / 2;
        b += b[half].first <= begin ? half : 0;
        count -= half;
    }
    for (; begin < end; b++) {
        const int64_t count = bv_min(end, b->first + b->columns) - begin;
        bv_apply_table(&b->table, job->inputs[b->input] + row * b->columns + (begin - b->first),
                       count, job->out + row * job->plan.columns + begin);
        begin += count;
    }
}

static void concat_block(void *argument, int64_t begin, int64_t end, int worker) {
    const concat_job *job = argument;
    while (begin < end) {
        const int64_t row = begin / job->plan.columns, column = begin % job->plan.columns;
        const int64_t count = bv_min(job->plan.columns - column, end - begin);
        const int64_t rows = count < job->plan.columns ? 0 : (end - begin) / job->plan.columns;
        if (rows == 0)
            place_part_of_row(job, row, column, column + count);
        for (int64_t i = 0; i < job->plan.band_count && rows > 0; i++)
            place_rows(job, &job->plan.bands[i], row, rows);
        begin += bv_max(rows, 1) * count;
    }
}

void bv_run_concat(bevel_context *context, const bv_concat_plan *plan, const uint8_t *const *inputs,
                   uint8_t *out) {
    bv_parallel_blocks(context, plan->schedule, concat_block,
                       &(concat_job){context, *plan, inputs, out});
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
    bv_qview *from, to;
    BV_CALL(context);
    BV_TRY(find_shape(context, count, inputs, &axis, &shape));
    BV_TRY(bv_require(context, quantizations, "quantizations"));
    BV_TRY(bv_qview_of_out(context, out, out_quantization, options, shape.ndim, shape.sizes, &to));
    BV_TRY(bv_scratch_take(context, count, sizeof *from, &from));
    const bv_axis_order order = bv_memory_order(&to.view);
    bv_reorder(&to.view, &order);
    for (int64_t i = 0; i < count; i++) {
        BV_TRY(name_input(context,
                          bv_qview_of(context, &inputs[i], quantizations[i], "x", &from[i]), i));
        bv_reorder(&from[i].view, &order);
    }

    bv_concat_plan plan;
    const uint8_t **codes;
    uint8_t *out_codes;
    BV_TRY(bv_plan_concat(context, from, count, bv_place_of(&order, axis), &to, &plan));
    BV_TRY(bv_scratch_take(context, count, sizeof *codes, &codes));
    for (int64_t i = 0; i < count; i++)
        BV_TRY(bv_read(context, &from[i].view, from[i].view.type, &codes[i]));
    BV_TRY(bv_write(context, &to.view, to.view.type, &out_codes));
    bv_run_concat(context, &plan, codes, out_codes);
    return bv_call_end(context);
}
