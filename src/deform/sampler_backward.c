#include "deform/sampler_backward.h"

#include "core/context.h"

enum { WAVE_BYTES = 4 << 20, SAMPLED_PER_WORKER = 16 << 10 };

typedef struct wave_job {
    const bv_backward *backward;
    bv_backward_wave wave;
    bv_sampler
        sums; /* for the gradient of the image: each of its planes is a slice of one of ours */
    int64_t slices;
} wave_job;

static void locate_task(void *argument, int64_t task, int worker) {
    const bv_backward_wave *wave = &((const wave_job *)argument)->wave;
    const bv_sampler *s = wave->sampler;
    const int64_t group = task / bv_wave_tiles(wave), index = task % bv_wave_tiles(wave);
    bv_sampler_tile tile;
    bv_sampler_tile_at(s, wave->row + index * BV_SAMPLER_ROWS, wave->row + wave->rows, &tile);
    bv_locate_taps(s, &tile, group, 0, s->tap_count, true, bv_wave_samples(wave, index, group, 0));
}

static void differentiate_task(void *argument, int64_t task, int worker) {
    const wave_job *job = argument;
    const bv_backward_wave *wave = &job->wave;
    const bv_sampler *s = wave->sampler;
    const int64_t group = task / bv_wave_tiles(wave), tile = task % bv_wave_tiles(wave);
    const int64_t row = wave->row + tile * BV_SAMPLER_ROWS, rows = bv_wave_tile_rows(wave, tile);
    bv_tap_lines lines;
    for (int64_t first = 0; first < s->tap_count; first += BV_TAP_BATCH) {
        const int64_t count = bv_min(BV_TAP_BATCH, s->tap_count - first);
        for (int64_t t = 0; t < count; t++) {
            const bv_tap_samples *samples = bv_wave_samples(wave, tile, group, first + t);
            _Alignas(BV_CACHE_LINE) char dots[4 * sizeof(double[BV_SAMPLER_ROWS])];
            memset(dots, 0, 4 * BV_SAMPLER_ROWS * s->size);
            for (int64_t plane = group * s->planes_per_group;
                 plane < (group + 1) * s->planes_per_group; plane++)
                s->kernels->dot_corners(bv_whole_plane(s, plane), samples, rows,
                                        bv_wave_gradient(wave, tile, plane, first + t), dots);
            s->kernels->differentiate(&s->taps[first + t], samples, dots, rows,
                                      bv_tap_line(s, lines.offsets, 2 * t + s->x_first),
                                      bv_tap_line(s, lines.offsets, 2 * t + !s->x_first),
                                      bv_tap_line(s, lines.masks, t));
        }
        if (job->backward->offset.matrix.data)
            bv_field_store(s->context, &job->backward->offset,
                           (bv_field_tile){row, rows, group, 2 * first, 2 * count},
                           bv_lines_matrix(s, lines.offsets));
        if (job->backward->mask.matrix.data)
            bv_field_store(s->context, &job->backward->mask,
                           (bv_field_tile){row, rows, group, first, count},
                           bv_lines_matrix(s, lines.masks));
    }
}

static void scatter_task(void *argument, int64_t task, int worker) {
    const wave_job *job = argument;
    const bv_backward_wave *wave = &job->wave;
    const bv_sampler *s = wave->sampler;
    const bv_padded_plane slice = bv_whole_plane(&job->sums, task);
    const int64_t plane = task / job->slices;
    for (int64_t tile = 0; tile < bv_wave_tiles(wave); tile++) {
        bv_real_rows gradient = bv_wave_gradient(wave, tile, plane, 0);
        gradient.data = (char *)gradient.data + task % job->slices * slice.pixel_bytes;
        s->kernels->scatter(slice, bv_wave_samples(wave, tile, plane / s->planes_per_group, 0),
                            s->tap_count, bv_wave_tile_rows(wave, tile), gradient,
                            wave->tap_stride);
    }
}

/* Any row may sample any pixel, so workers share out the channels. Each slice of them is a plane of
 * its own, or workers would take cache lines from each other as they prefetch. */
static bevel_status open_sums(bevel_context *context, wave_job *job) {
    const bv_sampler *s = job->wave.sampler;
    const int64_t planes = s->groups * s->planes_per_group;
    bv_sampler *sums = &job->sums;
    *sums = *s;
    job->slices = 1;
    while (planes > 0 && planes * job->slices < context->threads && sums->plane_channels > 0 &&
           sums->plane_channels % (2 * s->kernels->lanes) == 0) {
        job->slices *= 2;
        sums->plane_channels /= 2;
    }
    sums->planes_per_group *= job->slices;
    sums->plane_bytes = bv_round_up(s->plane_bytes / job->slices, BV_CACHE_LINE);
    return bv_scratch_take_zeroed(context, planes * job->slices, sums->plane_bytes, &sums->planes);
}

static bevel_status run_wave(bevel_context *context, wave_job *job) {
    const bv_backward *backward = job->backward;
    const bv_sampler *s = job->wave.sampler;
    const int64_t planes = s->groups * s->planes_per_group,
                  tasks = s->groups * bv_wave_tiles(&job->wave);
    const int workers =
        bv_workers(context, bv_product(job->wave.rows * s->tap_count, planes * s->plane_channels),
                   SAMPLED_PER_WORKER);
    bv_parallel(context, workers, tasks, locate_task, job);
    BV_TRY(backward->on_wave(context, backward->job, &job->wave));
    if (backward->offset.matrix.data || backward->mask.matrix.data)
        bv_parallel(context, workers, tasks, differentiate_task, job);
    if (backward->input.matrix.data)
        bv_parallel(context, workers, planes * job->slices, scatter_task, job);
    return BEVEL_OK;
}

bevel_status bv_sampler_backward(bevel_context *context, const bv_sampler *s,
                                 const bv_backward *backward) {
    wave_job job = {.backward = backward, .wave.sampler = s};
    bv_backward_wave *wave = &job.wave;
    const int64_t plane_elements =
        bv_product(s->plane_channels, backward->taps_share_gradient ? 1 : s->tap_count);
    const int64_t row_elements =
        bv_min(bv_product(s->groups * s->planes_per_group, plane_elements), BV_MAX_BYTES / 8);
    wave->row_stride = bv_sampler_stride(s, row_elements);
    wave->plane_stride = bv_product(plane_elements, s->size);
    wave->tap_stride = backward->taps_share_gradient ? 0 : s->plane_channels * s->size;

    const int64_t table_bytes = bv_product(s->groups * s->tap_count, s->kernels->samples_size);
    const int64_t fitting =
        WAVE_BYTES / BV_SAMPLER_ROWS / (wave->row_stride + table_bytes / BV_SAMPLER_ROWS);
    const int64_t wave_rows = bv_even_block(
        s->rows, bv_clamp(fitting * BV_SAMPLER_ROWS, 2 * BV_SAMPLER_ROWS, BV_MOST_WAVE_ROWS),
        BV_SAMPLER_ROWS);
    BV_TRY(bv_scratch_take(context, wave_rows / BV_SAMPLER_ROWS, table_bytes, &wave->samples));
    if (backward->input.matrix.data || backward->offset.matrix.data || backward->mask.matrix.data)
        BV_TRY(bv_scratch_take(context, bv_min(wave_rows, s->rows), wave->row_stride,
                               &wave->gradient));
    if (backward->input.matrix.data)
        BV_TRY(open_sums(context, &job));

    for (wave->row = 0; wave->row < s->rows; wave->row += wave_rows) {
        wave->rows = bv_min(wave_rows, s->rows - wave->row);
        BV_TRY(run_wave(context, &job));
    }
    if (backward->input.matrix.data)
        bv_store_planes(context, &job.sums, &backward->input);
    return BEVEL_OK;
}

bevel_status bv_view_gradient(bevel_context *context, const bevel_tensor *tensor, const char *name,
                              const bv_view *of, bv_view *view) {
    view->data = NULL;
    if (!tensor)
        return BEVEL_OK;
    if (!of->data)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is asked for, but that input is absent",
                       name);
    BV_TRY(bv_view_of(context, tensor, name, bv_types_beside(of->type), view));
    return bv_expect_shape(context, view, of->ndim, of->shape, "that of the input it is for");
}

bevel_status bv_gradient_field(bevel_context *context, const bv_view *view, bv_field_layout layout,
                               bv_deform_field *field) {
    *field = (bv_deform_field){0};
    return view->data ? bv_field_to_write(context, view, layout, field) : BEVEL_OK;
}
