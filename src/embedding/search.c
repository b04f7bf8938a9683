/* bevel_embedding_search. Workers share out the rows, and each keeps its own best k for a group of
 * queries, so a table is read once for each group and no score matrix is stored. */
#include "embedding/search.h"

#include <stdlib.h>

#include "core/indices.h"
#include "embedding/best_rows.h"
#include "embedding/kernels/search.h"

#include "dispatch/row_kernels.h"
#include "dispatch/search_kernels.h"

enum {
    GROUP_QUERY_BYTES = 128 << 10, /* stay in L2 beside the rows that stream past */
    GROUP_HEAP_BYTES = 16 << 20,   /* for each worker */
    PACKING_COST = 8,              /* of a row, in queries */
    TASK_WORK = 2 << 20,           /* multiply-adds */
    WORK_PER_BYTE = 8,             /* what takes as long as a byte of a load, for interrupts */
    MERGED_PER_TASK = 4 << 10,
    PREFETCH_BYTES = 8 << 10,
};

/* ---- Rows to exclude ---- */

typedef struct exclusions {
    int64_t *rows; /* each list is sorted */
    int64_t count;
    int64_t *offsets; /* or NULL if the queries share one list */
} exclusions;

static int compare_rows(const void *left, const void *right) {
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static bevel_status copy_list(bevel_context *context, const bv_indices *list, int64_t **copy) {
    BV_TRY(bv_scratch_take(context, list->count, sizeof **copy, copy));
    for (int64_t i = 0; i < list->count; i++)
        (*copy)[i] = bv_index_at(list, i);
    return BEVEL_OK;
}

static bevel_status read_offsets(bevel_context *context, const bevel_tensor *given, int64_t queries,
                                 exclusions *e) {
    bv_view view;
    bv_indices offsets;
    BV_TRY(bv_view_list(context, given, "exclude_offsets", &view));
    BV_TRY(bv_expect_shape(context, &view, 1, (int64_t[]){queries + 1}, "[queries + 1]"));
    BV_TRY(bv_indices_to_read(context, &view, &offsets));
    BV_TRY(bv_make_private(context, &offsets));
    BV_TRY(bv_check_offsets(context, &offsets, e->count));
    BV_TRY(bv_expect_cover(context, &offsets, e->count, "exclude"));
    return copy_list(context, &offsets, &e->offsets);
}

static bevel_status read_exclusions(bevel_context *context, const bevel_search_options *o,
                                    int64_t table_rows, int64_t queries, exclusions *e) {
    bv_indices list;
    if (!o->exclude && !o->exclude_offsets)
        return BEVEL_OK;
    BV_TRY(bv_read_indices(context, o->exclude, "exclude", &list));
    BV_TRY(copy_list(context, &list, &e->rows));
    e->count = list.count;
    for (int64_t i = 0; i < e->count; i++)
        if (e->rows[i] < -1 || e->rows[i] >= table_rows)
            return BV_FAIL(context, BEVEL_ERROR_INDEX,
                           "exclude has %" PRId64 " at position %" PRId64
                           ", but the table has %" PRId64 " rows",
                           e->rows[i], i, table_rows);
    if (o->exclude_offsets)
        BV_TRY(read_offsets(context, o->exclude_offsets, queries, e));
    const int64_t whole[] = {0, e->count}, *bounds = e->offsets ? e->offsets : whole;
    for (int64_t i = 0; i < (e->offsets ? queries : 1); i++)
        if (bounds[i + 1] > bounds[i])
            qsort(e->rows + bounds[i], bounds[i + 1] - bounds[i], sizeof *e->rows, compare_rows);
    return BEVEL_OK;
}

static bool is_excluded(const exclusions *e, int64_t query, int64_t row) {
    const int64_t begin = e->offsets ? e->offsets[query] : 0;
    const int64_t count = (e->offsets ? e->offsets[query + 1] : e->count) - begin;
    return count > 0 && bsearch(&row, e->rows + begin, count, sizeof row, compare_rows);
}

/* ---- Plan ---- */

typedef struct search_plan {
    const bv_embedding_table *table;
    const bv_search_kernels *kernels;
    bool by_cosine;
    bool decodes_first; /* the kernels cannot pack these rows */
    int64_t queries, k, group, task_rows, task_work;
    int workers;
    /* In each worker's part of the scratch. Worker 0's `unit_queries` serve all. */
    bv_slot panel, decoded, bars, hit_queries, hit_scores, heaps, unit_queries;
    int64_t worker_bytes;
} search_plan;

static void plan_search(const bevel_context *context, const bv_embedding_table *table,
                        int64_t queries, int64_t k, bool by_cosine, search_plan *p) {
    *p = (search_plan){.table = table,
                       .kernels = bv_search_kernels_for(context->tiers),
                       .by_cosine = by_cosine,
                       .decodes_first = table->kernels == bv_row_kernels_for(0),
                       .queries = queries,
                       .k = k};
    const int64_t dim = table->format.dim, lanes = p->kernels->panel_rows;
    const int64_t most = bv_min(bv_max(GROUP_QUERY_BYTES / (dim * (int64_t)sizeof(float)), 32),
                                GROUP_HEAP_BYTES / (k * (int64_t)sizeof(bv_scored_row)));
    p->group = bv_min(queries, bv_even_block(queries, bv_max(most, 1), most >= 8 ? 8 : 1));
    const int64_t row_work = dim * (p->group + PACKING_COST);
    p->task_rows = bv_round_up(bv_ceil_div(TASK_WORK, row_work), lanes);
    p->task_work = p->task_rows * row_work;
    p->workers = bv_workers(context, table->count, p->task_rows);

    int64_t *bytes = &p->worker_bytes;
    p->panel = bv_reserve(bytes, (dim + BV_SPARE_PANEL_COLUMNS) * lanes, sizeof(float));
    p->decoded = bv_reserve(bytes, p->decodes_first ? dim * lanes : 0, sizeof(float));
    p->bars = bv_reserve(bytes, p->group, sizeof(float));
    p->hit_queries = bv_reserve(bytes, p->group, sizeof(int32_t));
    p->hit_scores = bv_reserve(bytes, p->group * lanes, sizeof(float));
    p->heaps = bv_reserve(bytes, p->group * k, sizeof(bv_scored_row));
    p->unit_queries = bv_reserve(bytes, by_cosine ? p->group * dim : 0, sizeof(float));
}

/* ---- Run ---- */

typedef struct search_job {
    const search_plan *plan;
    exclusions excluded;
    char *scratch;
    float *scores;
    int64_t *rows;
    /* The group. */
    int64_t first_query, query_count;
    const float *queries;
    bv_panel_screen screen; /* for a lone query. Otherwise its `query` is NULL */
} search_job;

static void *slot_of(const search_job *job, int worker, bv_slot slot) {
    return bv_slot_at(job->scratch + worker * job->plan->worker_bytes, slot);
}

/* A panel past the end of the table repeats the last row. */
static void list_panel(const search_plan *p, int64_t first, const char **rows) {
    const bv_embedding_table *table = p->table;
    const int64_t lanes = p->kernels->panel_rows, count = bv_min(lanes, table->count - first);
    const int64_t stride = table->view.strides[0];
    const char *start = bv_table_row(table, first);
    for (int64_t i = 0; i < count; i++)
        rows[i] = start + i * stride;
    for (int64_t i = count; i < lanes; i++)
        rows[i] = rows[count - 1];
    bv_follow_patches(table, rows, lanes);
}

static void pack_panel(const search_plan *p, const char **rows, float *decoded, float *panel) {
    const bv_embedding_table *table = p->table;
    const int lanes = p->kernels->panel_rows;
    if (!p->decodes_first) {
        p->kernels->pack(&table->format, rows, panel);
        return;
    }
    const bv_row_format floats = bv_float_row_format(BV_F32, table->format.dim);
    for (int i = 0; i < lanes; i++, decoded += floats.dim) {
        bv_decode_row_at(table, rows[i], decoded);
        rows[i] = (const char *)decoded;
    }
    p->kernels->pack(&floats, rows, panel);
}

static void take_hits(const search_job *job, const bv_panel_scan *scan, int64_t hits, int64_t first,
                      bv_scored_row *heaps, float *bars) {
    const search_plan *p = job->plan;
    const int64_t lanes = p->kernels->panel_rows, count = bv_min(lanes, p->table->count - first);
    for (int64_t hit = 0; hit < hits; hit++) {
        const int64_t query = scan->hit_queries[hit];
        bv_scored_row *heap = heaps + query * p->k;
        for (int64_t i = 0; i < count; i++) {
            const bv_scored_row entry = {scan->hit_scores[hit * lanes + i], first + i};
            if (!(entry.score <= bars[query]) && bv_ranks_before(entry, *heap) &&
                !is_excluded(&job->excluded, job->first_query + query, entry.row))
                bv_replace_worst(heap, p->k, entry);
        }
        bars[query] = bv_bar_of(heap, first + lanes);
    }
}

static void search_rows(void *argument, int64_t task, int worker) {
    const search_job *job = argument;
    const search_plan *p = job->plan;
    const bv_embedding_table *table = p->table;
    const int64_t begin = task * p->task_rows, end = bv_min(begin + p->task_rows, table->count);
    const int64_t lanes = p->kernels->panel_rows, panel_bytes = lanes * table->format.bytes;
    const int64_t lead = lanes * bv_ceil_div(PREFETCH_BYTES, panel_bytes);
    float *panel = slot_of(job, worker, p->panel), *decoded = slot_of(job, worker, p->decoded);
    float *bars = slot_of(job, worker, p->bars), factors[BV_MOST_PANEL_ROWS];
    bv_scored_row *heaps = slot_of(job, worker, p->heaps);
    bv_panel_scan scan = {.panel = panel,
                          .factors = p->by_cosine ? factors : NULL,
                          .dim = table->format.dim,
                          .queries = job->queries,
                          .bars = bars,
                          .query_count = job->query_count,
                          .ahead_bytes = panel_bytes,
                          .hit_queries = slot_of(job, worker, p->hit_queries),
                          .hit_scores = slot_of(job, worker, p->hit_scores)};
    const char *rows[BV_MOST_PANEL_ROWS] = {0};
    bv_panel_screen screen = job->screen;
    screen.rows = rows;
    for (int64_t query = 0; query < job->query_count; query++)
        bars[query] = bv_bar_of(heaps + query * p->k, begin);
    for (int64_t first = begin; first < end; first += lanes) {
        list_panel(p, first, rows);
        scan.ahead = bv_table_row(table, bv_min(first + lead, table->count - 1));
        if (first + lead >= table->view.shape[0]) /* rows that a delta has added */
            bv_follow_patches(table, &scan.ahead, 1);
        screen.ahead = scan.ahead;
        screen.bar = *bars;
        if (screen.query && !p->kernels->may_hit(&screen))
            continue;
        pack_panel(p, rows, decoded, panel);
        if (p->by_cosine)
            p->kernels->invert_norms(panel, scan.dim, factors);
        take_hits(job, &scan, p->kernels->scan(&scan), first, heaps, bars);
    }
}

static void merge_queries(int64_t begin, int64_t end, void *argument) {
    const search_job *job = argument;
    const search_plan *p = job->plan;
    for (int64_t query = begin; query < end; query++) {
        bv_scored_row *heap = (bv_scored_row *)(job->scratch + p->heaps.offset) + query * p->k;
        for (int worker = 1; worker < p->workers; worker++) {
            const bv_scored_row *other = (const void *)((char *)heap + worker * p->worker_bytes);
            for (int64_t i = 0; i < p->k; i++)
                if (bv_ranks_before(other[i], *heap))
                    bv_replace_worst(heap, p->k, other[i]);
        }
        const int64_t at = (job->first_query + query) * p->k;
        for (int64_t i = p->k - 1; i >= 0; i--) {
            const bool is_missing = heap->row == BV_NO_ROW.row;
            /* Processors differ in the bits of a NaN. */
            job->scores[at + i] = is_missing ? -INFINITY : isnan(heap->score) ? NAN : heap->score;
            job->rows[at + i] = is_missing ? -1 : heap->row;
            bv_replace_worst(heap, i, heap[i]);
        }
    }
}

/* In float64, where no float32's square overflows or vanishes. */
static double norm_of(const float *query, int64_t dim) {
    double squares = 0;
    for (int64_t i = 0; i < dim; i++)
        squares += (double)query[i] * query[i];
    return sqrt(squares);
}

static const float *normalize(const float *queries, int64_t count, int64_t dim, float *units) {
    for (int64_t at = 0; at < count * dim; at += dim) {
        const double norm = norm_of(queries + at, dim), factor = norm == 0 ? 0 : 1 / norm;
        for (int64_t i = at; i < at + dim; i++)
            units[i] = (float)(queries[i] * factor);
    }
    return units;
}

static bv_panel_screen screen_for(const search_plan *p, const float *queries, int64_t count) {
    const bv_row_format *format = &p->table->format;
    if (count > 1 || !p->kernels->may_hit || p->decodes_first)
        return (bv_panel_screen){0};
    double sum = 0;
    for (int64_t i = 0; i < format->dim; i++)
        sum += queries[i];
    return (bv_panel_screen){.format = format,
                             .by_cosine = p->by_cosine,
                             .query = queries,
                             .query_sum = (float)sum,
                             .margin =
                                 bv_screening_margin(norm_of(queries, format->dim), format->dim)};
}

static bevel_status run_search(bevel_context *context, search_job *job, const float *queries) {
    const search_plan *p = job->plan;
    const int64_t dim = p->table->format.dim, tasks = bv_ceil_div(p->table->count, p->task_rows);
    for (; job->first_query < p->queries; job->first_query += p->group) {
        job->query_count = bv_min(p->group, p->queries - job->first_query);
        job->queries = queries + job->first_query * dim;
        if (p->by_cosine)
            job->queries =
                normalize(job->queries, job->query_count, dim, slot_of(job, 0, p->unit_queries));
        job->screen = screen_for(p, job->queries, job->query_count);
        for (int worker = 0; worker < p->workers; worker++) {
            bv_scored_row *heaps = slot_of(job, worker, p->heaps);
            for (int64_t i = 0; i < job->query_count * p->k; i++)
                heaps[i] = BV_NO_ROW;
        }
        BV_TRY(bv_parallel_interruptible(context, p->workers, tasks, p->task_work / WORK_PER_BYTE,
                                         search_rows, job));
        bv_parallel_ranges(context, job->query_count, bv_ceil_div(MERGED_PER_TASK, p->k),
                           merge_queries, job);
    }
    return BEVEL_OK;
}

/* ---- The call ---- */

static bevel_status check_shapes(bevel_context *context, const bv_embedding_table *table,
                                 const bv_view *queries, const bv_view *scores,
                                 const bv_view *rows) {
    const bool is_single = queries->ndim == 1;
    if (!is_single)
        BV_TRY(bv_expect_ndim(context, queries, 2, "[queries, the table's width]"));
    const int ndim = queries->ndim;
    const int64_t given[] = {queries->shape[0], table->format.dim};
    BV_TRY(bv_expect_shape(context, queries, ndim, given + is_single, "the table's width"));
    BV_TRY(bv_expect_ndim(context, scores, ndim, is_single ? "[k]" : "[queries, k]"));
    const int64_t wanted[] = {queries->shape[0], scores->shape[ndim - 1]};
    BV_TRY(bv_expect_shape(context, scores, ndim, wanted + is_single, "[queries, k]"));
    BV_TRY(bv_expect_shape(context, rows, ndim, scores->shape, "the shape of scores"));
    if (wanted[1] > table->count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "k is %" PRId64 ", but the table has %" PRId64 " rows", wanted[1],
                       table->count);
    return BEVEL_OK;
}

bevel_status bv_search_table(bevel_context *context, const bv_embedding_table *table,
                             const bevel_tensor *queries, const bevel_search_options *options,
                             const bevel_tensor *scores, const bevel_tensor *rows) {
    bevel_search_options o = bevel_search_defaults();
    bv_view from, to_scores, to_rows;
    BV_TRY(bv_read_options(context, options, "options", &o));
    if ((unsigned)o.metric > BEVEL_METRIC_COSINE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "metric is %d, expected a bevel_metric",
                       o.metric);
    BV_TRY(bv_view_of(context, queries, "queries", BV_FLOATS, &from));
    BV_TRY(bv_view_of(context, scores, "scores", BV_FLOATS, &to_scores));
    BV_TRY(bv_view_of(context, rows, "rows", BV_I64, &to_rows));
    BV_TRY(check_shapes(context, table, &from, &to_scores, &to_rows));
    const int64_t count = from.ndim == 1 ? 1 : from.shape[0], k = to_rows.shape[from.ndim - 1];
    search_plan plan;
    search_job job = {.plan = &plan};
    BV_TRY(read_exclusions(context, &o, table->count, count, &job.excluded));
    if (count == 0 || k == 0)
        return BEVEL_OK;

    const float *values;
    plan_search(context, table, count, k, o.metric == BEVEL_METRIC_COSINE, &plan);
    BV_TRY(bv_scratch_take(context, plan.workers, plan.worker_bytes, &job.scratch));
    BV_TRY(bv_read(context, &from, BV_F32, &values));
    bv_read_in_place(context, &table->view);
    BV_TRY(bv_write(context, &to_scores, BV_F32, &job.scores));
    BV_TRY(bv_write(context, &to_rows, BV_I64, &job.rows));
    BV_TRY(run_search(context, &job, values));
    return bv_call_end(context);
}

bevel_status bevel_embedding_search(bevel_context *context, const bevel_table *table,
                                    const bevel_tensor *queries,
                                    const bevel_search_options *options, const bevel_tensor *scores,
                                    const bevel_tensor *rows) {
    bv_embedding_table checked;
    BV_CALL(context);
    BV_TRY(bv_read_table(context, table, &checked));
    return bv_search_table(context, &checked, queries, options, scores, rows);
}
