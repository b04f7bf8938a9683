#include "deform/sampler.h"

#include "core/context.h"

#include "dispatch/sampler_kernels_f32.h"
#include "dispatch/sampler_kernels_f64.h"

enum { BYTES_PER_TASK = 128 << 10 };

bevel_status bv_place_levels(bevel_context *context, bv_sampler_plan *s, const int64_t *sizes) {
    BV_TRY(bv_scratch_take(context, s->level_count, sizeof(bv_image_level), &s->levels));
    s->image_pixels = 0;
    for (int64_t i = 0; i < s->level_count; i++) {
        s->levels[i] = (bv_image_level){(int32_t)sizes[2 * i], (int32_t)sizes[2 * i + 1],
                                        (int32_t)s->image_pixels};
        s->image_pixels += bv_padded_pixels(s->levels[i]);
        if (bv_product(s->image_pixels, bv_max(s->images, 1)) > INT32_MAX)
            return BV_FAIL(
                context, BEVEL_ERROR_OVERFLOW,
                "the batch has over 2^31 pixels, counting a border around each image: split it");
    }
    return bv_scratch_take(context, s->tap_count, sizeof *s->taps, &s->taps);
}

/* Moves one level between a tensor and planes, a padded row of one plane of one image at a time. */
typedef struct relay_job {
    const bv_sampler *sampler;
    const bv_deform_field *field;
    bool to_planes;
    bv_image_level level;
    int64_t first_position;
} relay_job;

static void relay_rows(int64_t begin, int64_t end, void *argument) {
    const relay_job *job = argument;
    const bv_sampler_plan *s = job->sampler->plan;
    const bv_image_level level = job->level;
    const int64_t padded_height = level.height + 3, pixel_bytes = s->plane_channels * s->size;
    const int64_t row_bytes = bv_level_pitch(level) * pixel_bytes;
    for (int64_t index = begin; index < end; index++) {
        const int64_t padded_y = index % padded_height, y = padded_y - 2;
        const int64_t image = index / padded_height % s->images,
                      plane = index / padded_height / s->images;
        char *row = job->sampler->planes + plane * s->plane_bytes +
                    (image * s->image_pixels + level.first_pixel) * pixel_bytes +
                    padded_y * row_bytes;
        if (y < 0 || y >= level.height) {
            memset(row, 0, row_bytes);
            continue;
        }
        memset(row, 0, pixel_bytes);
        memset(row + row_bytes - pixel_bytes, 0, pixel_bytes);
        const bv_field_tile tile = {.row = image * job->field->positions + job->first_position +
                                           y * level.width,
                                    .rows = level.width,
                                    .channel = plane * s->plane_channels,
                                    .channels = s->plane_channels};
        (job->to_planes ? bv_field_load
                        : bv_field_store)(job->sampler->context, job->field, tile,
                                          bv_row_major(row + pixel_bytes, s->type, pixel_bytes));
    }
}

static void relay(bevel_context *context, relay_job job) {
    const bv_sampler_plan *s = job.sampler->plan;
    for (int64_t i = 0; i < s->level_count && s->plane_channels > 0; i++) {
        job.level = s->levels[i];
        const int64_t rows = s->groups * s->planes_per_group * s->images * (job.level.height + 3);
        const int64_t row_bytes = bv_level_pitch(job.level) * s->plane_channels * s->size;
        bv_parallel_ranges(context, rows, bv_ceil_div(BYTES_PER_TASK, row_bytes), relay_rows, &job);
        job.first_position += (int64_t)job.level.height * job.level.width;
    }
}

void bv_plan_sampler(const bevel_context *context, bv_sampler_plan *s, int64_t *scratch) {
    s->rows = bv_product(s->images, s->positions);
    s->size = bv_type_size(s->type);
    const bv_tier_set tiers =
        bv_tiers_for_runs(context->tiers, bv_product(s->plane_channels, s->size));
    s->kernels =
        s->type == BV_F64 ? bv_sampler_kernels_f64_for(tiers) : bv_sampler_kernels_f32_for(tiers);

    const int64_t bytes = bv_product(s->images * s->image_pixels, s->plane_channels * s->size);
    s->plane_bytes = bv_round_up(bv_min(bytes, BV_MAX_BYTES), BV_CACHE_LINE) + BV_CACHE_LINE;
    s->planes = bv_reserve(scratch, s->groups * s->planes_per_group, s->plane_bytes);
}

bevel_status bv_read_deform_fields(bevel_context *context, const bv_sampler_plan *s,
                                   const bv_deform_views *views, bv_deform_fields *fields) {
    BV_TRY(bv_field_to_read(context, &views->input, s->input_layout, &fields->input));
    BV_TRY(bv_field_to_read(context, &views->offset, s->offset_layout, &fields->offset));
    return bv_field_to_read(context, &views->mask, s->mask_layout, &fields->mask);
}

bv_sampler bv_open_sampler(bevel_context *context, const bv_sampler_plan *s,
                           const bv_deform_fields *fields, void *scratch) {
    const bv_sampler sampler = {s, context, fields, bv_slot_at(scratch, s->planes)};
    const int64_t bytes = s->images * s->image_pixels * s->plane_channels * s->size;
    /* A spare line for the kernels that overrun. They drop it, but a subnormal would slow them. */
    for (int64_t plane = 0; plane < s->groups * s->planes_per_group; plane++)
        memset(sampler.planes + plane * s->plane_bytes + bytes, 0, s->plane_bytes - bytes);
    relay(context, (relay_job){.sampler = &sampler, .field = &fields->input, .to_planes = true});
    return sampler;
}

void bv_store_planes(bevel_context *context, const bv_sampler *sampler, const bv_deform_field *to) {
    relay(context, (relay_job){.sampler = sampler, .field = to});
}

void bv_sampler_tile_at(const bv_sampler_plan *s, int64_t row, int64_t end, bv_sampler_tile *tile) {
    tile->row = row;
    tile->rows = bv_min(BV_SAMPLER_ROWS, end - row);
    if (tile->rows < BV_SAMPLER_ROWS)
        tile->origins = (bv_tile_origins){0};
    /* A run stays in one output row. */
    for (int64_t done = 0, run; done < tile->rows; done += run) {
        const int64_t image = (row + done) / s->positions, position = (row + done) % s->positions;
        const int64_t y = position / s->out_width, x = position % s->out_width;
        run = bv_min(tile->rows - done, s->out_width - x);
        const int32_t top = (int32_t)(y * s->stride[0]), left = (int32_t)(x * s->stride[1]),
                      step = s->stride[1];
        const int32_t first_pixel = (int32_t)(image * s->image_pixels);
        for (int32_t i = 0; i < run; i++) {
            tile->origins.y[done + i] = top;
            tile->origins.x[done + i] = left + i * step;
            tile->origins.first_pixel[done + i] = first_pixel;
        }
    }
}

/* Some channels of a field, as lines of a tile's rows: in place if they can be, or else in `spare`.
 * Kernels compute on whole vectors of rows, so a copy ends in zeros. */
static bv_matrix read_lines(const bv_sampler *sampler, const bv_deform_field *field,
                            bv_field_tile tile, char *spare) {
    const bv_sampler_plan *s = sampler->plan;
    if (!field->matrix.data)
        return (bv_matrix){0};
    if (tile.rows % s->kernels->lanes == 0) {
        const bv_matrix there = bv_field_in_place(field, tile, s->type);
        if (there.data && ((uintptr_t)there.data | there.column_stride) % s->size == 0)
            return there;
    } else {
        memset(spare, 0, tile.channels * BV_SAMPLER_ROWS * s->size);
    }
    bv_field_load(sampler->context, field, tile, bv_lines_matrix(s, spare));
    return bv_lines_matrix(s, spare);
}

void bv_locate_taps(const bv_sampler *sampler, const bv_sampler_tile *tile, int64_t group,
                    int64_t tap, int64_t taps, bool for_gradients, void *samples) {
    const bv_sampler_plan *s = sampler->plan;
    bv_tap_lines spare;
    for (int64_t done = 0; done < taps; done += BV_TAP_BATCH) {
        const int64_t first = tap + done, count = bv_min(BV_TAP_BATCH, taps - done);
        const bv_matrix offsets = read_lines(
            sampler, &sampler->fields->offset,
            (bv_field_tile){tile->row, tile->rows, group, 2 * first, 2 * count}, spare.offsets);
        const bv_matrix masks =
            read_lines(sampler, &sampler->fields->mask,
                       (bv_field_tile){tile->row, tile->rows, group, first, count}, spare.masks);
        for (int64_t t = 0; t < count; t++)
            s->kernels->locate(&s->taps[first + t], &tile->origins,
                               bv_matrix_from(offsets, 0, 2 * t + s->x_first).data,
                               bv_matrix_from(offsets, 0, 2 * t + !s->x_first).data,
                               masks.data ? bv_matrix_from(masks, 0, t).data : NULL, tile->rows,
                               for_gradients, bv_samples_at(s, samples, done + t));
    }
}
