#include "embedding/rows.h"

#include <math.h>

#include "dispatch/quantizer_kernels.h"
#include "embedding/kernels/quantizer.h"

enum { VALUES_PER_TASK = 16 << 10, MOST_DRAWN_ROWS = 256 };
enum { SCALE_COST = 32 };     /* finding that of a row takes as long as so many values */
enum { BLOCK_VALUES = 2048 }; /* which stay in L1 from their check to their store */

static bool stays_finite(bv_type type, float x) {
    return isfinite(type == BV_F16    ? bv_from_f16(bv_to_f16(x))
                    : type == BV_BF16 ? bv_from_bf16(bv_to_bf16(x))
                                      : x);
}

static bool is_representable(const bv_row_format *f, bv_row_extent e) {
    if (f->type != BV_U8)
        return stays_finite(f->type, e.least) && stays_finite(f->type, e.most);
    const bv_row_scale s = bv_choose_row_scale(f, e);
    return isfinite(s.scale) && isfinite(s.bias);
}

static int64_t block_rows(int64_t dim) { return bv_max(BLOCK_VALUES / dim, 1); }

static bv_matrix float_rows(const bv_embedding_table *table, int64_t first) {
    bv_matrix rows = bv_row_matrix(table, first);
    rows.row_stride = table->view.strides[0];
    return rows;
}

/* Of a dense block. */
static void store_rows(const bevel_context *context, const bv_embedding_table *table, int64_t first,
                       int64_t count, const float *values) {
    const bv_row_format *f = &table->format;
    if (f->type != BV_U8) {
        bv_copy_matrix(context, count, f->dim,
                       bv_row_major(values, BV_F32, f->dim * (int64_t)sizeof(float)),
                       float_rows(table, first));
        return;
    }
    bv_quantizer_kernels_for(context->tiers)
        ->quantize(f, values, count, bv_table_row(table, first), table->view.strides[0]);
}

/* A small table has one task a thread. Finer ones would move its rows between the cores' caches. */
static bv_schedule schedule_rows(const bevel_context *context, int64_t count, int64_t cost) {
    enum { LEAST_COST = 16 << 10, MOST_COST = 128 << 10 }; /* in values */
    return bv_even_schedule(context, count, LEAST_COST / cost + 1, MOST_COST / cost + 1, 1);
}

static bv_row_write_plan plan_write(const bevel_context *context, int64_t count,
                                    int64_t rows_per_task, int64_t buffer_floats) {
    bv_row_write_plan plan = {.count = count,
                              .rows_per_task = rows_per_task,
                              .buffer_floats = bv_round_up(buffer_floats, BV_CACHE_LINE),
                              .workers = bv_workers(context, bv_ceil_div(count, rows_per_task), 1)};
    plan.buffers = bv_reserve(&plan.scratch, plan.workers * plan.buffer_floats, sizeof(float));
    return plan;
}

bv_row_write_plan bv_plan_table_write(const bevel_context *context, int64_t count, int64_t dim) {
    return plan_write(context, count, schedule_rows(context, count, dim + SCALE_COST).block,
                      block_rows(dim) * dim);
}

bv_row_write_plan bv_plan_table_initialize(const bevel_context *context, int64_t count,
                                           int64_t dim) {
    const int64_t rows_per_task = bv_min(bv_ceil_div(VALUES_PER_TASK, dim), MOST_DRAWN_ROWS);
    return plan_write(context, count, rows_per_task, rows_per_task * bv_round_up(dim, 4));
}

typedef struct write_job {
    const bevel_context *context;
    const bv_row_write_plan *plan;
    const bv_embedding_table *table;
    float *buffers;
    const bv_view *values;
    const bv_indices *ids;
    const bv_row_noise *noise;
    bool checks, stores; /* in this pass */
    _Atomic int64_t first_unfit;
} write_job;

static bevel_status run_tasks(bevel_context *context, bv_task_function function, write_job *job) {
    const bv_row_write_plan *plan = job->plan;
    const int64_t task_bytes =
        plan->rows_per_task * job->table->format.dim * (int64_t)sizeof(float);
    return bv_parallel_interruptible(context, plan->workers,
                                     bv_ceil_div(plan->count, plan->rows_per_task), task_bytes,
                                     function, job);
}

/* A block of rows, dense. */
static const float *values_of(const write_job *job, int64_t first, int64_t count, int worker) {
    const bv_view *v = job->values;
    const bv_matrix rows = {v->data + first * v->strides[0], v->type, v->strides[0], v->strides[1]};
    const int64_t row_bytes = v->shape[1] * (int64_t)sizeof(float);
    if (rows.type == BV_F32 && rows.column_stride == sizeof(float) &&
        (count == 1 || rows.row_stride == row_bytes) && (uintptr_t)rows.data % sizeof(float) == 0)
        return rows.data;
    float *buffer = job->buffers + worker * job->plan->buffer_floats;
    bv_copy_matrix(job->context, count, v->shape[1], rows, bv_row_major(buffer, BV_F32, row_bytes));
    return buffer;
}

/* A table of floats holds infinities and NaN, but must not make them. */
static bool overflows(const write_job *job, int64_t i, const float *values) {
    const bv_view *v = job->values;
    for (int64_t c = 0; c < v->shape[1]; c++) {
        double given = values[c];
        if (v->type == BV_F64)
            memcpy(&given, v->data + i * v->strides[0] + c * v->strides[1], sizeof given);
        if (isfinite(given) && !stays_finite(job->table->format.type, values[c]))
            return true;
    }
    return false;
}

/* Values pass through float32. */
static bool always_fits(bv_type values, bv_type rows) {
    return rows != BV_U8 && values != BV_F64 &&
           (values == rows || values == BV_F16 || !(rows & BV_HALVES));
}

/* Notes the first row of a block that the table cannot hold. */
static bool block_fits(write_job *job, int64_t first, int64_t count, const float *values) {
    const bv_row_format *f = &job->table->format;
    const bv_quantizer_kernels *kernels = bv_quantizer_kernels_for(job->context->tiers);
    /* The format holds twice this, which is the widest range. */
    const float safe = f->half_scale || f->type == BV_F16 ? 0x1p14F : 0x1p126F;
    if (kernels->largest_magnitude(values, count * f->dim) <= safe)
        return true;
    for (int64_t i = first; i < first + count; i++, values += f->dim)
        if (!is_representable(f, bv_extent_of_row(values, f->dim)) &&
            (f->type == BV_U8 || overflows(job, i, values))) {
            bv_atomic_min(&job->first_unfit, i);
            return false;
        }
    return true;
}

static void pass_over_rows(void *argument, int64_t task, int worker) {
    write_job *job = argument;
    const int64_t end = bv_min(job->plan->count, (task + 1) * job->plan->rows_per_task),
                  step = block_rows(job->table->format.dim);
    for (int64_t first = task * job->plan->rows_per_task; first < end; first += step) {
        const int64_t count = bv_min(step, end - first);
        const float *values = values_of(job, first, count, worker);
        if (job->checks && !block_fits(job, first, count, values))
            return;
        if (job->stores)
            store_rows(job->context, job->table, first, count, values);
    }
}

/* Each task owns some rows, by a hash, and writes them in the order of the ids. */
static void write_by_id(void *argument, int64_t task, int worker) {
    const write_job *job = argument;
    for (int64_t i = 0; i < job->plan->count; i++) {
        const int64_t row = bv_index_at(job->ids, i);
        const uint64_t hash = (uint32_t)((uint64_t)row * 0x9E3779B9);
        if ((int64_t)(hash * job->plan->workers >> 32) == task)
            store_rows(job->context, job->table, row, 1, values_of(job, i, 1, worker));
    }
}

static bevel_status run_pass(bevel_context *context, write_job *job, bool checks, bool stores) {
    job->checks = checks;
    job->stores = stores;
    BV_TRY(run_tasks(context, pass_over_rows, job));
    const bv_row_format *f = &job->table->format;
    const int64_t unfit = job->first_unfit;
    if (unfit == INT64_MAX)
        return BEVEL_OK;
    if (f->type != BV_U8)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "row %" PRId64 " of the values is too large for %s", unfit,
                       f->type == BV_F16    ? "float16"
                       : f->type == BV_BF16 ? "bfloat16"
                                            : "float32");
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "row %" PRId64
                   " of the values is not finite, or too large for a float%d scale and bias",
                   unfit, f->half_scale ? 16 : 32);
}

bevel_status bv_run_table_write(bevel_context *context, const bv_row_write_plan *plan,
                                const bv_embedding_table *table, const bv_indices *ids,
                                const bv_view *values, bool is_new, void *scratch) {
    write_job job = {context,
                     plan,
                     table,
                     bv_slot_at(scratch, plan->buffers),
                     values,
                     ids,
                     .first_unfit = INT64_MAX};
    const bool may_not_fit = !always_fits(values->type, table->format.type);
    if (may_not_fit && !is_new)
        BV_TRY(run_pass(context, &job, true, false));
    if (!ids)
        return run_pass(context, &job, may_not_fit && is_new, true);
    bv_parallel(context, plan->workers, plan->workers, write_by_id, &job); /* never half done */
    return BEVEL_OK;
}

static bevel_status read_ids(bevel_context *context, const bevel_tensor *given, int64_t rows,
                             bv_indices *ids) {
    BV_TRY(bv_read_indices(context, given, "ids", ids));
    BV_TRY(bv_make_private(context, ids));
    for (int64_t i = 0; i < ids->count; i++)
        if ((uint64_t)bv_index_at(ids, i) >= (uint64_t)rows)
            return BV_FAIL(context, BEVEL_ERROR_INDEX,
                           "ids[%" PRId64 "] is %" PRId64 ", but the table has %" PRId64 " rows", i,
                           bv_index_at(ids, i), rows);
    return BEVEL_OK;
}

static bevel_status read_target(bevel_context *context, const bevel_table *given,
                                bv_embedding_table *table) {
    BV_TRY(bv_read_table(context, given, table));
    return bv_check_writable(context, &table->view);
}

static bevel_status write_rows(bevel_context *context, const bevel_table *table,
                               const bevel_tensor *ids, const bevel_tensor *values, bool is_new) {
    bv_embedding_table to;
    bv_indices rows;
    bv_view view;
    void *scratch;
    BV_TRY(read_target(context, table, &to));
    if (ids)
        BV_TRY(read_ids(context, ids, to.count, &rows));
    const int64_t shape[] = {ids ? rows.count : to.count, to.format.dim};
    BV_TRY(bv_view_of(context, values, "values", BV_FLOATS, &view));
    BV_TRY(bv_expect_shape(context, &view, 2, shape, "[rows, width]"));
    const bv_row_write_plan plan = bv_plan_table_write(context, shape[0], shape[1]);
    BV_TRY(bv_set_apart(context, &view, &to.view));
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_table_write(context, &plan, &to, ids ? &rows : NULL, &view, is_new, scratch));
    return bv_call_end(context);
}

bevel_status bevel_table_write(bevel_context *context, const bevel_table *table,
                               const bevel_tensor *ids, const bevel_tensor *values) {
    BV_CALL(context);
    return write_rows(context, table, ids, values, false);
}

bevel_status bevel_table_fill(bevel_context *context, const bevel_table *table,
                              const bevel_tensor *values) {
    BV_CALL(context);
    return write_rows(context, table, NULL, values, true);
}

static void initialize_rows(void *argument, int64_t task, int worker) {
    const write_job *job = argument;
    const int64_t first = task * job->plan->rows_per_task,
                  count = bv_min(job->plan->rows_per_task, job->plan->count - first);
    const int64_t blocks = bv_ceil_div(job->table->format.dim, 4);
    float *values = job->buffers + worker * job->plan->buffer_floats;
    int64_t rows[MOST_DRAWN_ROWS];
    for (int64_t i = 0; i < MOST_DRAWN_ROWS; i++)
        rows[i] = first + i;
    bv_draw_noise(job->context, job->noise, job->table, rows, count, blocks, values);
    for (int64_t i = 0; i < count; i++)
        store_rows(job->context, job->table, first + i, 1, values + 4 * blocks * i);
}

bevel_status bv_run_table_initialize(bevel_context *context, const bv_row_write_plan *plan,
                                     const bv_embedding_table *table, const bv_row_noise *noise,
                                     void *scratch) {
    write_job job = {context, plan, table, bv_slot_at(scratch, plan->buffers), .noise = noise};
    return run_tasks(context, initialize_rows, &job);
}

bevel_status bevel_table_initialize(bevel_context *context, const bevel_table *table, uint64_t seed,
                                    bevel_initializer initializer, float first, float second) {
    bv_embedding_table to;
    void *scratch;
    BV_CALL(context);
    BV_TRY(read_target(context, table, &to));
    if ((unsigned)initializer > BEVEL_INITIALIZE_NORMAL)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "initializer is %d, expected a bevel_initializer", (int)initializer);
    const bool normal = initializer == BEVEL_INITIALIZE_NORMAL;
    const float farthest = 6.8F * second; /* that one word can draw */
    const bv_row_extent range = normal ? (bv_row_extent){first - farthest, first + farthest}
                                       : (bv_row_extent){first, second};
    const bv_row_format *f = &to.format;
    const float largest = fmaxf(-range.least, range.most);
    if (!(range.least <= range.most) || !isfinite(range.most - range.least) ||
        !stays_finite(f->half_scale ? BV_F16 : f->type, largest))
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s %g and %g give no values that the table can hold",
                       normal ? "the mean and deviation" : "the bounds", first, second);
    const bv_row_noise noise = {
        seed,
        0,
        normal ? BV_NOISE_NORMAL : BV_NOISE_UNIFORM,
        {.scale = normal ? second : second - first, .shift = first, .end = second}};
    const bv_row_write_plan plan = bv_plan_table_initialize(context, to.count, f->dim);
    BV_TRY(bv_scratch_take(context, plan.scratch, 1, &scratch));
    BV_TRY(bv_run_table_initialize(context, &plan, &to, &noise, scratch));
    return bv_call_end(context);
}

typedef struct read_job {
    const bevel_context *context;
    const bv_embedding_table *table;
    float *out;
    int64_t rows_per_task;
} read_job;

static void decode_rows(void *argument, int64_t task, int worker) {
    const read_job *job = argument;
    const bv_embedding_table *table = job->table;
    const int64_t first = task * job->rows_per_task, dim = table->format.dim,
                  count = bv_min(job->rows_per_task, table->count - first);
    float *out = job->out + first * dim;
    if (table->format.type == BV_U8)
        bv_quantizer_kernels_for(job->context->tiers)
            ->dequantize(&table->format, bv_table_row(table, first), table->view.strides[0], count,
                         out);
    else
        bv_copy_matrix(job->context, count, dim, float_rows(table, first),
                       bv_row_major(out, BV_F32, dim * (int64_t)sizeof(float)));
}

bevel_status bv_run_table_read(bevel_context *context, const bv_embedding_table *table,
                               float *out) {
    const int64_t dim = table->format.dim;
    const bv_schedule s = schedule_rows(context, table->count, dim);
    return bv_parallel_interruptible(context, s.workers, bv_ceil_div(s.count, s.block),
                                     s.block * dim * (int64_t)sizeof(float), decode_rows,
                                     &(read_job){context, table, out, s.block});
}

bevel_status bevel_table_read(bevel_context *context, const bevel_table *table,
                              const bevel_tensor *out) {
    bv_embedding_table from;
    bv_view view;
    float *floats;
    BV_CALL(context);
    BV_TRY(bv_read_table(context, table, &from));
    BV_TRY(bv_view_of(context, out, "out", BV_FLOATS, &view));
    BV_TRY(bv_expect_shape(context, &view, 2, (int64_t[]){from.count, from.format.dim},
                           "[rows, width]"));
    bv_read_in_place(context, &from.view);
    BV_TRY(bv_write(context, &view, BV_F32, &floats));
    BV_TRY(bv_run_table_read(context, &from, floats));
    return bv_call_end(context);
}

static void repack_rows(int64_t begin, int64_t end, void *argument) {
    const bv_embedding_table *from = argument, *to = from + 1;
    const bv_row_format *f = &from->format, *t = &to->format;
    const int64_t scale_bytes = f->half_scale ? 4 : 8;
    for (int64_t i = begin; i < end; i++) {
        const char *source = bv_table_row(from, i);
        char *target = bv_table_row(to, i);
        memcpy(target + t->codes_at, source + f->codes_at, f->bytes - scale_bytes);
        if (f->half_scale == t->half_scale) {
            memcpy(target + t->scale_at, source + f->scale_at, scale_bytes);
        } else {
            float pair[2];
            bv_read_row_scale(f, source, &pair[0], &pair[1]);
            memcpy(target + t->scale_at, pair, sizeof pair);
        }
    }
}

static bevel_status copy_floats(bevel_context *context, const bv_embedding_table *from,
                                const bv_embedding_table *to) {
    const int64_t step =
        bv_ceil_div((int64_t)context->threads * BV_SLICE_BYTES, from->format.bytes);
    for (int64_t first = 0; first < from->count; first += step) {
        bv_view source = from->view, target = to->view;
        source.data = bv_table_row(from, first);
        target.data = bv_table_row(to, first);
        source.shape[0] = target.shape[0] = bv_min(step, from->count - first);
        source.count = target.count = source.shape[0] * source.shape[1];
        if (first > 0)
            BV_TRY(bv_poll_interrupt(context));
        bv_copy(context, &source, &target);
    }
    return BEVEL_OK;
}

bevel_status bv_run_table_copy(bevel_context *context, const bv_embedding_table *from,
                               const bv_embedding_table *to) {
    const bv_row_format *f = &from->format;
    if (f->type != BV_U8)
        return copy_floats(context, from, to);
    return bv_parallel_ranges_interruptible(context, from->count,
                                            bv_ceil_div(8 * VALUES_PER_TASK, f->bytes), f->bytes,
                                            repack_rows, (bv_embedding_table[]){*from, *to});
}

bevel_status bevel_table_copy(bevel_context *context, const bevel_table *from,
                              const bevel_table *to) {
    bv_embedding_table tables[2];
    BV_CALL(context);
    BV_TRY(bv_read_table(context, from, &tables[0]));
    BV_TRY(read_target(context, to, &tables[1]));
    const bv_row_format *f = &tables[0].format, *t = &tables[1].format;
    if (f->type != t->type || f->bits != t->bits || f->dim != t->dim ||
        tables[0].count != tables[1].count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the tables differ in their type or shape");
    if (t->half_scale && !f->half_scale)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "torch's 8-bit rows have float32 scales, which float16 would change: "
                       "quantize the floats again in the new layout");
    BV_TRY(bv_set_apart(context, &tables[0].view, &tables[1].view));
    BV_TRY(bv_run_table_copy(context, &tables[0], &tables[1]));
    return bv_call_end(context);
}
