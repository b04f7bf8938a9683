#include "deform/sampler_backward.h"

#include "core/context.h"

enum { WAVE_BYTES = 4 << 20, SAMPLED_PER_WORKER = 16 << 10 };

typedef struct wave_job {
    bv_backward_wave wave;
    const bv_deform_fields *gradients;
    bv_sampler sums;
} wave_job;

static void locate_task(void *argument, int64_t task, int worker) {
    const bv_backward_wave *wave = &((const wave_job *)argument)->wave;
    const bv_sampler_plan *s = wave->sampler->plan;
    const int64_t group = task / bv_wave_tiles(wave), index = task % bv_wave_tiles(wave);
    bv_sampler_tile tile;
    bv_sampler_tile_at(s, wave->row + index * BV_SAMPLER_ROWS, wave->row + wave->rows, &tile);
    bv_locate_taps(wave->sampler, &tile, group, 0, s->tap_count, true,
                   bv_wave_samples(wave, index, group, 0));
}

static void differentiate_task(void *argument, int64_t task, int worker) {
    const wave_job *job = argument;
    const bv_backward_wave *wave = &job->wave;
    const bv_sampler_plan *s = wave->sampler->plan;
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
                s->kernels->dot_corners(bv_whole_plane(wave->sampler, plane), samples, rows,
                                        bv_wave_gradient(wave, tile, plane, first + t), dots);
            s->kernels->differentiate(&s->taps[first + t], samples, dots, rows,
                                      bv_tap_line(s, lines.offsets, 2 * t + s->x_first),
                                      bv_tap_line(s, lines.offsets, 2 * t + !s->x_first),
                                      bv_tap_line(s, lines.masks, t));
        }
        if (wave->plan->wanted.offset)
            bv_field_store(wave->sampler->context, &job->gradients->offset,
                           (bv_field_tile){row, rows, group, 2 * first, 2 * count},
                           bv_lines_matrix(s, lines.offsets));
        if (wave->plan->wanted.mask)
            bv_field_store(wave->sampler->context, &job->gradients->mask,
                           (bv_field_tile){row, rows, group, first, count},
                           bv_lines_matrix(s, lines.masks));
    }
}

static void scatter_task(void *argument, int64_t task, int worker) {
    const wave_job *job = argument;
    const bv_backward_wave *wave = &job->wave;
    const bv_sampler_plan *s = wave->sampler->plan;
    const bv_padded_plane slice = bv_whole_plane(&job->sums, task);
    const int64_t plane = task / wave->plan->slices;
    for (int64_t tile = 0; tile < bv_wave_tiles(wave); tile++) {
        bv_real_rows gradient = bv_wave_gradient(wave, tile, plane, 0);
        gradient.data = (char *)gradient.data + task % wave->plan->slices * slice.pixel_bytes;
        s->kernels->scatter(slice, bv_wave_samples(wave, tile, plane / s->planes_per_group, 0),
                            s->tap_count, bv_wave_tile_rows(wave, tile), gradient,
                            wave->plan->tap_stride);
    }
}

/* Any row may sample any pixel, so workers share out the channels. Each slice of them is a plane of
 * its own, or workers would take cache lines from each other as they prefetch. */
static void plan_sums(const bevel_context *context, const bv_sampler_plan *s, bv_wave_plan *plan,
                      int64_t *scratch) {
    const int64_t planes = s->groups * s->planes_per_group;
    bv_sampler_plan *sums = &plan->sums;
    *sums = *s;
    plan->slices = 1;
    while (planes > 0 && planes * plan->slices < context->threads && sums->plane_channels > 0 &&
           sums->plane_channels % (2 * s->kernels->lanes) == 0) {
        plan->slices *= 2;
        sums->plane_channels /= 2;
    }
    sums->planes_per_group *= plan->slices;
    sums->plane_bytes = bv_round_up(s->plane_bytes / plan->slices, BV_CACHE_LINE);
    sums->planes = bv_reserve(scratch, planes * plan->slices, sums->plane_bytes);
}

void bv_plan_waves(const bevel_context *context, bv_sampler_plan *s, bv_wanted_gradients wanted,
                   bool taps_share_gradient, bv_wave_plan *plan, int64_t *scratch) {
    bv_plan_sampler(context, s, scratch);
    const int64_t planes = s->groups * s->planes_per_group;
    const int64_t plane_elements =
        bv_product(s->plane_channels, taps_share_gradient ? 1 : s->tap_count);
    const int64_t row_elements = bv_min(bv_product(planes, plane_elements), BV_MAX_BYTES / 8);
    *plan = (bv_wave_plan){.wanted = wanted,
                           .row_stride = bv_sampler_stride(s, row_elements),
                           .plane_stride = bv_product(plane_elements, s->size),
                           .tap_stride = taps_share_gradient ? 0 : s->plane_channels * s->size};

    const int64_t table_bytes = bv_product(s->groups * s->tap_count, s->kernels->samples_size);
    const int64_t fitting =
        WAVE_BYTES / BV_SAMPLER_ROWS / (plan->row_stride + table_bytes / BV_SAMPLER_ROWS);
    plan->rows = bv_even_block(
        s->rows, bv_clamp(fitting * BV_SAMPLER_ROWS, 2 * BV_SAMPLER_ROWS, BV_MOST_WAVE_ROWS),
        BV_SAMPLER_ROWS);
    const int64_t rows = bv_min(plan->rows, s->rows);
    plan->workers =
        bv_workers(context, bv_product(bv_product(rows, s->tap_count), planes * s->plane_channels),
                   SAMPLED_PER_WORKER);
    plan->samples = bv_reserve(scratch, plan->rows / BV_SAMPLER_ROWS, table_bytes);
    if (bv_wants_sample_gradients(wanted))
        plan->gradient = bv_reserve(scratch, rows, plan->row_stride);
    if (wanted.input)
        plan_sums(context, s, plan, scratch);
}

void bv_run_waves(bevel_context *context, const bv_wave_plan *plan, const bv_sampler *sampler,
                  const bv_deform_fields *gradients, bv_wave_function *on_wave, void *argument,
                  void *scratch) {
    const bv_sampler_plan *s = sampler->plan;
    const bv_wanted_gradients wanted = plan->wanted;
    wave_job job = {.wave = {plan, sampler, .samples = bv_slot_at(scratch, plan->samples)},
                    .gradients = gradients,
                    .sums = {.plan = &plan->sums, .context = context}};
    bv_backward_wave *wave = &job.wave;
    if (bv_wants_sample_gradients(wanted))
        wave->gradient = bv_slot_at(scratch, plan->gradient);
    if (wanted.input) {
        job.sums.planes = bv_slot_at(scratch, plan->sums.planes);
        bv_zero(context, job.sums.planes, plan->sums.planes.bytes);
    }
    for (; wave->row < s->rows; wave->row += plan->rows) {
        wave->rows = bv_min(plan->rows, s->rows - wave->row);
        const int64_t tasks = s->groups * bv_wave_tiles(wave);
        bv_parallel(context, plan->workers, tasks, locate_task, &job);
        on_wave(context, argument, wave);
        if (wanted.offset || wanted.mask)
            bv_parallel(context, plan->workers, tasks, differentiate_task, &job);
        if (wanted.input)
            bv_parallel(context, plan->workers, s->groups * plan->sums.planes_per_group,
                        scatter_task, &job);
    }
    if (wanted.input)
        bv_store_planes(context, &job.sums, &gradients->input);
}

bevel_status bv_view_deform_gradient(bevel_context *context, const bevel_tensor *tensor,
                                     const char *name, const bv_view *of, bv_view *view) {
    view->data = NULL;
    if (!tensor)
        return BEVEL_OK;
    if (!of->data)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is asked for, but that input is absent",
                       name);
    BV_TRY(bv_view_of(context, tensor, name, bv_types_beside(of->type), view));
    return bv_expect_shape(context, view, of->ndim, of->shape, "that of the input it is for");
}

bevel_status bv_view_deform_gradients(bevel_context *context, const bevel_deform_gradients *given,
                                      const bv_deform_views *of, bevel_deform_gradients *g,
                                      bv_deform_views *views) {
    *g = bevel_deform_no_gradients();
    BV_TRY(bv_require(context, given, "gradients"));
    BV_TRY(bv_read_options(context, given, "gradients", g));
    BV_TRY(
        bv_view_deform_gradient(context, g->input, "gradients.input", &of->input, &views->input));
    BV_TRY(bv_view_deform_gradient(context, g->offset, "gradients.offset", &of->offset,
                                   &views->offset));
    return bv_view_deform_gradient(context, g->mask, "gradients.mask", &of->mask, &views->mask);
}

bevel_status bv_write_deform_fields(bevel_context *context, const bv_sampler_plan *s,
                                    const bv_deform_views *views, bv_deform_fields *fields) {
    BV_TRY(bv_field_to_write(context, &views->input, s->input_layout, &fields->input));
    BV_TRY(bv_field_to_write(context, &views->offset, s->offset_layout, &fields->offset));
    return bv_field_to_write(context, &views->mask, s->mask_layout, &fields->mask);
}
