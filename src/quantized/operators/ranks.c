/* Softmax and top-k, which take whole rows along an axis. */
#include <math.h>

#include "dispatch/pooling_kernels.h"
#include "dispatch/reduce_kernels.h"
#include "quantized/operators/transpose.h"

enum { WORK_PER_TASK = 8 << 10, WORK_PER_ROW = 48 };
/* Softmax takes shorter rows than this as columns, and columns a strip at a time. */
enum { SHORTEST_ROW = 48, STRIP = 256, FEWEST_COLUMNS = 8 };

typedef struct rows_job {
    const bv_reduce_kernels *kernels;
    const bv_pooling_kernels *layout_kernels;
    bv_rows rows;
    uint8_t *out;
    char *memory;
    int64_t own_bytes;
    bv_softmax softmax;
    int64_t strips; /* of a matrix */
    int64_t k, *indices;
} rows_job;

/* The order of `x` in memory, but with the axis last. */
static bv_order order_for_rows(const bv_view *x, int axis) {
    bv_order order = bv_memory_order(x);
    bv_move_place(&order, bv_place_of(&order, axis), x->ndim - 1);
    return order;
}

static bevel_status read_rows(bevel_context *context, bv_view *x, const bv_order *order,
                              rows_job *job) {
    bv_reorder(x, order);

    job->rows.columns = job->rows.stride = x->shape[x->ndim - 1];
    job->rows.count = x->count / job->rows.columns;
    BV_TRY(bv_read_codes(context, x, &job->rows.codes));
    job->rows.end = job->rows.codes + x->count;
    return BEVEL_OK;
}

/* `work` is that of one of the `count` items. Each worker gets `own_bytes` of zeros. */
static bevel_status run_job(bevel_context *context, int64_t count, int64_t work, int64_t own_bytes,
                            bv_range_task function, rows_job *job) {
    const int64_t block = bv_ceil_div(WORK_PER_TASK, work);
    const int workers = bv_workers(context, count, block);
    job->kernels = bv_reduce_kernels_for(context->tiers);
    job->own_bytes = bv_round_up(own_bytes, BV_CACHE_LINE);
    BV_TRY(bv_scratch_take_zeroed(context, workers, job->own_bytes, &job->memory));
    bv_parallel_blocks(context, workers, count, block, function, job);
    return bv_call_end(context);
}

static bv_softmax softmax_of(const rows_job *job, int worker) {
    bv_softmax softmax = job->softmax;
    softmax.buffer = (float *)(job->memory + worker * job->own_bytes);
    return softmax;
}

static void softmax_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const rows_job *job = argument;
    const bv_softmax softmax = softmax_of(job, worker);
    bv_rows rows = job->rows;
    rows.codes += begin * rows.columns;
    rows.count = end - begin;
    job->kernels->softmax_rows(&rows, &softmax, job->out + begin * rows.columns);
}

static void softmax_short_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const rows_job *job = argument;
    const bv_softmax softmax = softmax_of(job, worker);
    const int64_t length = job->rows.columns;
    uint8_t codes[SHORTEST_ROW * STRIP], out[SHORTEST_ROW * STRIP];
    for (int64_t row = begin * STRIP; row < end * STRIP; row += STRIP) {
        const int64_t count = bv_min(job->rows.count - row, STRIP);
        const bv_rows turned = {codes, codes + sizeof codes, length, count, STRIP, job->rows.flip};
        job->layout_kernels->transpose(job->rows.codes + row * length, length, job->rows.end, count,
                                       length, codes, STRIP);
        job->kernels->softmax_columns(&turned, &softmax, out);
        job->layout_kernels->transpose(out, STRIP, out + sizeof out, length, count,
                                       job->out + row * length, length);
    }
}

static void softmax_strips(void *argument, int64_t begin, int64_t end, int worker) {
    const rows_job *job = argument;
    const bv_softmax softmax = softmax_of(job, worker);
    for (int64_t strip = begin; strip < end; strip++) {
        bv_rows rows = job->rows;
        const int64_t column = strip % job->strips * STRIP;
        const int64_t at = strip / job->strips * rows.count * rows.stride + column;
        rows.codes += at;
        rows.columns = bv_min(rows.stride - column, STRIP);
        job->kernels->softmax_columns(&rows, &softmax, job->out + at);
    }
}

bevel_status bevel_quantized_softmax(bevel_context *context, const bevel_tensor *x,
                                     const bevel_quantization *x_quantization, int32_t axis,
                                     const bevel_quantization *out_quantization,
                                     const bevel_tensor *out) {
    bv_codes from, to;
    BV_CALL(context);
    BV_TRY(bv_codes_of(context, x, x_quantization, "x", &from));
    BV_TRY(bv_resolve_axis(context, &from.view, axis, &axis));
    BV_TRY(
        bv_output_of(context, out, out_quantization, NULL, from.view.ndim, from.view.shape, &to));
    if (from.view.count == 0)
        return bv_call_end(context);

    rows_job job = {
        .rows.flip = from.coding.flip,
        .softmax = {.rate = fminf(from.coding.scale * (float)M_LOG2E, -BV_SOFTMAX_FLOOR),
                    .inverse_scale = 1 / to.coding.scale,
                    .out = to.coding}};
    const int64_t length = from.view.shape[axis],
                  column_bytes = bv_min(length, BV_LONGEST_SOFTMAX_COLUMN) * BV_PADDING *
                                 (int64_t)sizeof(float);
    bv_order order = bv_memory_order(&from.view);
    int64_t inner = 1;
    for (int place = bv_place_of(&order, axis) + 1; place < from.view.ndim; place++)
        inner *= from.view.shape[order.axes[place]];
    const bool goes_down = inner >= FEWEST_COLUMNS && length <= BV_LONGEST_SOFTMAX_COLUMN;
    order = goes_down ? order : order_for_rows(&from.view, axis);
    BV_TRY(read_rows(context, &from.view, &order, &job));
    bv_reorder(&to.view, &order);
    BV_TRY(bv_write(context, &to.view, to.view.type, &job.out));
    if (goes_down) {
        job.rows.count = length;
        job.rows.stride = inner;
        job.strips = bv_ceil_div(inner, STRIP);
        return run_job(context, from.view.count / length / inner * job.strips,
                       length * bv_clamp(inner, WORK_PER_ROW, STRIP), column_bytes, softmax_strips,
                       &job);
    }
    job.layout_kernels = bv_pooling_kernels_for(context->tiers);
    if (length < SHORTEST_ROW && job.rows.count >= SHORTEST_ROW)
        return run_job(context, bv_ceil_div(job.rows.count, STRIP), length * STRIP, column_bytes,
                       softmax_short_rows, &job);
    return run_job(context, job.rows.count, length + WORK_PER_ROW,
                   (length + BV_PADDING) * (int64_t)sizeof(float), softmax_rows, &job);
}

/* A counting sort, from the highest code down. It keeps equal ones in order. */
static void sort_places(const bv_rows *row, const int64_t *places, int64_t k, uint8_t *out,
                        int64_t *indices) {
    int64_t next[256], low = row->codes[places[0]] ^ row->flip, high = low;
    for (int64_t i = 1; i < k; i++) {
        low = bv_min(low, row->codes[places[i]] ^ row->flip);
        high = bv_max(high, row->codes[places[i]] ^ row->flip);
    }
    memset(next + low, 0, (high + 1 - low) * sizeof *next);
    for (int64_t i = 0; i < k; i++)
        next[row->codes[places[i]] ^ row->flip]++;
    for (int64_t code = high, before = 0; code >= low; code--) {
        before += next[code];
        next[code] = before - next[code];
    }
    for (int64_t i = 0; i < k; i++) {
        const int64_t rank = next[row->codes[places[i]] ^ row->flip]++;
        out[rank] = row->codes[places[i]];
        indices[rank] = places[i];
    }
}

static void top_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const rows_job *job = argument;
    int64_t *places = (int64_t *)(job->memory + worker * job->own_bytes);
    for (int64_t r = begin; r < end; r++) {
        bv_rows row = job->rows;
        row.codes += r * row.columns;
        job->kernels->select(&row, job->k, places);
        sort_places(&row, places, job->k, job->out + r * job->k, job->indices + r * job->k);
    }
}

bevel_status bevel_quantized_top_k(bevel_context *context, const bevel_tensor *x, int64_t k,
                                   int32_t axis, bool largest, const bevel_tensor *out,
                                   const bevel_tensor *indices) {
    bv_view from, to, places;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_BYTES, &from));
    BV_TRY(bv_resolve_axis(context, &from, axis, &axis));
    if (k < 0 || k > from.shape[axis])
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "k is %" PRId64 ", expected 0 to %" PRId64, k,
                       from.shape[axis]);
    bevel_shape shape = bv_shape_of(&from);
    shape.sizes[axis] = k;
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    BV_TRY(bv_expect_like(context, &to, &from, &shape));
    BV_TRY(bv_view_of(context, indices, "indices", BV_I64, &places));
    BV_TRY(bv_expect_shape(context, &places, shape.ndim, shape.sizes, "the shape of out"));
    if (to.count == 0)
        return bv_call_end(context);

    rows_job job = {.rows.flip = bv_flip_of(from.type) ^ (largest ? 0 : 0xff), .k = k};
    const bv_order order = order_for_rows(&from, axis);
    BV_TRY(read_rows(context, &from, &order, &job));
    bv_reorder(&to, &order);
    bv_reorder(&places, &order);
    BV_TRY(bv_write(context, &to, to.type, &job.out));
    BV_TRY(bv_write(context, &places, BV_I64, &job.indices));
    return run_job(context, job.rows.count, job.rows.columns + WORK_PER_ROW,
                   k * (int64_t)sizeof(int64_t), top_rows, &job);
}
