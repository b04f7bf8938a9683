#include "dense/conv_weights.h"

#include "core/parallel.h"
#include "dense/kernels/winograd.h"
#include "dense/panels.h"

enum { TASK_ROWS = 448, FLOATS_PER_WORKER = 16 << 10, MOST = BV_LARGEST_PATCH };

/* One weight of each output channel in a panel. */
typedef float panel_row __attribute__((vector_size(sizeof(float[BV_PANEL])), aligned(4)));

typedef struct pack_job {
    const bevel_context *context;
    const bv_conv_packing *packing;
    const bv_view *w;
    const float *scales;
    panel_row *packed;
    int64_t taps, points, task_rows, parts;
    float transform[MOST][MOST]; /* G */
} pack_job;

/* The taps along an axis that one transform takes. */
static int64_t reach_of(const bv_conv_packing *packing) {
    return bv_is_line_kernel(packing->kernel) ? BV_SEGMENT_TAPS : packing->kernel[0];
}

static int64_t side_of(const bv_conv_packing *packing) {
    return packing->tile + reach_of(packing) - 1;
}

void bv_packed_conv_shape(const bv_conv_packing *packing, int64_t shape[BV_PACKED_CONV_DIMS]) {
    shape[0] = packing->groups;
    shape[1] = bv_panel_count(packing->columns);
    shape[2] = !packing->tile ? packing->kernel[0] * packing->kernel[1]
               : bv_is_line_kernel(packing->kernel)
                   ? side_of(packing) * bv_segments_of(packing->kernel)
                   : side_of(packing) * side_of(packing);
    shape[3] = packing->channels;
    shape[4] = BV_PANEL;
}

/* A finite point's row of G is its powers, over the product of its distances from the others. */
static void make_transform(int64_t side, int64_t kernel, float transform[MOST][MOST]) {
    double points[MOST] = {0};
    for (int i = 1; i < side - 1; i++)
        points[i] = bv_winograd_point(side, (i - 1) / 2) * (i % 2 ? 1.0 : -1.0);
    for (int i = 0; i < side - 1; i++) {
        double term = 1;
        for (int other = 0; other < side - 1; other++)
            term /= other == i ? 1 : points[i] - points[other];
        for (int j = 0; j < kernel; j++, term *= points[i])
            transform[i][j] = (float)term;
    }
    transform[side - 1][kernel - 1] = 1;
}

BV_INLINE void transform_line(const pack_job *job, int side, int kernel, const panel_row *from,
                              int64_t from_stride, panel_row *to, int64_t to_stride) {
    for (int i = 0; i < side; i++) {
        panel_row sum = job->transform[i][0] * from[0];
        for (int j = 1; j < kernel; j++)
            sum += job->transform[i][j] * from[j * from_stride];
        to[i * to_stride] = sum;
    }
}

static void transform_segments(const pack_job *job, const panel_row *taps, panel_row *points) {
    const int64_t segments = bv_segments_of(job->packing->kernel);
    for (int64_t point = 0; point < job->points; point++) {
        const int64_t first = point % segments * BV_SEGMENT_TAPS;
        panel_row sum = {0};
#pragma GCC unroll 1
        for (int64_t tap = first; tap < bv_min(first + BV_SEGMENT_TAPS, job->taps); tap++)
            sum += job->transform[point / segments][tap - first] * taps[tap];
        points[point * job->packing->channels] = sum;
    }
}

static void transform_taps(const pack_job *job, const panel_row *taps, panel_row *points) {
    const int side = (int)side_of(job->packing), kernel = (int)job->packing->kernel[0];
    const int64_t channels = job->packing->channels;
    panel_row half[MOST][MOST];
    for (int j = 0; j < kernel; j++)
        transform_line(job, side, kernel, taps + j, kernel, &half[0][j], MOST);
    for (int64_t i = 0; i < side; i++)
        transform_line(job, side, kernel, half[i], 1, points + i * side * channels, channels);
}

/* A task transposes some of one panel's weights, and then sends each to its tap. */
static void pack_part(void *argument, int64_t task, int worker) {
    const pack_job *job = argument;
    const bv_conv_packing *packing = job->packing;
    const int64_t panel = task / job->parts, panels = bv_panel_count(packing->columns);
    const int64_t group = panel / panels, column = panel % panels * BV_PANEL;
    const int64_t columns = bv_min(BV_PANEL, packing->columns - column);
    const int64_t first = task % job->parts * job->task_rows;
    const int64_t count = bv_min(job->task_rows, job->w->shape[2] - first);
    const int64_t *strides = job->w->strides;
    const bv_matrix w = {job->w->data + group * strides[0], BV_F32, strides[2], strides[1]};

    _Alignas(BV_CACHE_LINE) panel_row rows[TASK_ROWS];
    bv_pack_matrix(job->context, count, columns, bv_matrix_from(w, first, column), (float *)rows,
                   0);
    if (job->scales) {
        panel_row scales = {0};
        memcpy(&scales, job->scales + group * packing->columns + column, columns * sizeof(float));
        for (int64_t i = 0; i < count; i++)
            rows[i] *= scales;
    }
    panel_row *to = job->packed + panel * job->points * packing->channels + first / job->taps;
    for (int64_t i = 0; i < count && packing->tile; i += job->taps)
        (bv_is_line_kernel(packing->kernel) ? transform_segments : transform_taps)(job, rows + i,
                                                                                   to++);
    for (int64_t i = 0, tap = first % job->taps; i < count && !packing->tile; i++) {
        to[tap * packing->channels] = rows[i];
        if (++tap == job->taps) {
            tap = 0;
            to++;
        }
    }
}

void bv_pack_conv(bevel_context *context, const bv_conv_packing *packing, const bv_view *w,
                  const float *scales, float *packed) {
    if (w->count == 0)
        return;
    int64_t shape[BV_PACKED_CONV_DIMS];
    bv_packed_conv_shape(packing, shape);
    pack_job job = {context, packing, w, scales, (panel_row *)packed};
    job.taps = packing->kernel[0] * packing->kernel[1];
    job.points = shape[2];
    job.task_rows = packing->tile ? TASK_ROWS / job.taps * job.taps : TASK_ROWS;
    job.parts = bv_ceil_div(w->shape[2], job.task_rows);
    if (packing->tile)
        make_transform(side_of(packing), reach_of(packing), job.transform);
    bv_parallel(context, bv_workers(context, w->count, FLOATS_PER_WORKER),
                shape[0] * shape[1] * job.parts, pack_part, &job);
}

/* ---- Unpacking, which takes too little of the time to be worth unrolling ---- */

typedef struct unpack_job {
    const bv_conv_packing *packing;
    const panel_row *packed;
    float *weights;
    int64_t taps, points;
    float inverse[MOST][MOST]; /* of G, on its left */
} unpack_job;

/* Solves the normal equations. They are positive definite, and so need no pivoting. */
static void invert_transform(int64_t side, int64_t kernel, float inverse[MOST][MOST]) {
    float g[MOST][MOST] = {0};
    double rows[MOST][2 * MOST] = {0};
    make_transform(side, kernel, g);
    for (int i = 0; i < kernel; i++)
        for (int point = 0; point < side; point++) {
            double norm = 0; /* points count alike, whatever their scales */
            for (int j = 0; j < kernel; j++)
                norm += (double)g[point][j] * g[point][j];
            rows[i][MOST + point] = g[point][i] / norm;
            for (int j = 0; j < kernel; j++)
                rows[i][j] += rows[i][MOST + point] * g[point][j];
        }
    for (int pivot = 0; pivot < kernel; pivot++)
        for (int i = 0; i < kernel; i++) {
            const double factor = i == pivot ? 0 : rows[i][pivot] / rows[pivot][pivot];
#pragma GCC unroll 1
            for (int j = 0; j < 2 * MOST; j++)
                rows[i][j] -= factor * rows[pivot][j];
        }
    for (int i = 0; i < kernel; i++)
        for (int point = 0; point < side; point++)
            inverse[i][point] = (float)(rows[i][MOST + point] / rows[i][i]);
}

static void recover_segments(const unpack_job *job, const panel_row *points, panel_row *taps) {
    const int64_t segments = bv_segments_of(job->packing->kernel);
    for (int64_t tap = 0; tap < job->taps; tap++) {
        panel_row sum = {0};
#pragma GCC unroll 1
        for (int64_t point = tap / BV_SEGMENT_TAPS; point < job->points; point += segments)
            sum += job->inverse[tap % BV_SEGMENT_TAPS][point / segments] *
                   points[point * job->packing->channels];
        taps[tap] = sum;
    }
}

static void recover_taps(const unpack_job *job, const panel_row *points, panel_row *taps) {
    const int64_t side = side_of(job->packing), kernel = job->packing->kernel[0];
    memset(taps, 0, kernel * kernel * sizeof *taps);
    for (int64_t i = 0; i < side; i++)
        for (int64_t x = 0; x < kernel; x++) {
            panel_row half = {0};
#pragma GCC unroll 1
            for (int64_t j = 0; j < side; j++)
                half += job->inverse[x][j] * points[(i * side + j) * job->packing->channels];
#pragma GCC unroll 1
            for (int64_t y = 0; y < kernel; y++)
                taps[y * kernel + x] += job->inverse[y][i] * half;
        }
}

static void unpack_panels(int64_t begin, int64_t end, void *argument) {
    const unpack_job *job = argument;
    const bv_conv_packing *packing = job->packing;
    const int64_t panels = bv_panel_count(packing->columns), channels = packing->channels;
    const int64_t depth = job->taps * channels;
    for (int64_t panel = begin; panel < end; panel++) {
        const int64_t column = panel % panels * BV_PANEL;
        const int64_t columns = bv_min(BV_PANEL, packing->columns - column);
        const panel_row *from = job->packed + panel * job->points * channels;
        float *to = job->weights + (panel / panels * packing->columns + column) * depth;
        for (int64_t c = 0; c < channels; c++) {
            panel_row recovered[MOST * MOST];
            if (packing->tile)
                (bv_is_line_kernel(packing->kernel) ? recover_segments
                                                    : recover_taps)(job, from + c, recovered);
            for (int64_t tap = 0; tap < job->taps; tap++) {
                const panel_row *row = packing->tile ? &recovered[tap] : &from[tap * channels + c];
                for (int64_t n = 0; n < columns; n++)
                    to[n * depth + tap * channels + c] = (*row)[n];
            }
        }
    }
}

void bv_unpack_conv(bevel_context *context, const bv_conv_packing *packing, const float *packed,
                    float *weights) {
    int64_t shape[BV_PACKED_CONV_DIMS];
    bv_packed_conv_shape(packing, shape);
    unpack_job job = {packing, (const panel_row *)packed, weights,
                      packing->kernel[0] * packing->kernel[1], shape[2]};
    if (packing->tile)
        invert_transform(side_of(packing), reach_of(packing), job.inverse);
    bv_parallel_ranges(context, shape[0] * shape[1],
                       bv_ceil_div(FLOATS_PER_WORKER / BV_PANEL, job.points * packing->channels),
                       unpack_panels, &job);
}
