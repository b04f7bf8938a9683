/* The forward pass, for a tile of rows at a time:
 *
 *   out [outputs][rows] = weights [outputs][depth] x samples [depth][rows]
 *
 * The samples are B, built a panel at a time in L2, so this calls the microkernel directly. The
 * weights are A and need no packing, and an NCHW result goes from registers to its place. */
#include "core/context.h"
#include "deform/conv.h"

enum {
    SLICE_BYTES = BV_CACHE_LINE, /* of a pixel, sampled with all the taps before the next */
    PANEL_DEPTH = 576,           /* to stay in L2, unless a single slice is deeper */
    /* A block of outputs takes all the strips before the next. So few channels of an NCHW result
     * are written at a time, each in a run of lines, and their weights stay near. */
    BLOCK_OUTPUTS = 36,
    FEWEST_SPLIT_OUTPUTS = 48,
    ROW_UNIT = 16, /* the most lanes of a vector */
    PRODUCTS_PER_WORKER = 256 << 10
};

typedef struct forward_task {
    const bv_deform_conv_plan *plan;
    const bv_deform_conv_job *job;
    bv_sampler_tile tile;
    int64_t located; /* the offset group that `samples` holds */
    char *samples, *panel, *sums;
} forward_task;

static char *strip_at(const forward_task *t, int64_t row) {
    return t->panel +
           row * t->plan->panel_channels * t->plan->sampler.tap_count * t->plan->sampler.size;
}

/* From the pixels of a slice that stops at channel `end` to those that are sampled next. After the
 * last plane comes the first, for the next tile. */
static int64_t bytes_to_next_slice(const bv_sampler_plan *s, int64_t plane, int64_t end) {
    if (end < s->plane_channels)
        return SLICE_BYTES;
    if (plane + 1 < s->groups * s->planes_per_group)
        return s->plane_bytes;
    return BV_SAMPLER_ROWS * s->plane_channels * s->size - plane * s->plane_bytes;
}

static void fill_panel(forward_task *t, int64_t channel, int64_t channels) {
    const bv_deform_conv_plan *plan = t->plan;
    const bv_sampler_plan *s = &plan->sampler;
    const int64_t width = plan->conv->gemm->tile_columns, rows = t->tile.rows;
    for (int64_t filled = 0, count; filled < channels; filled += count) {
        const int64_t plane = (channel + filled) / s->plane_channels;
        const int64_t within = (channel + filled) % s->plane_channels;
        count =
            bv_min(bv_min(SLICE_BYTES / s->size, s->plane_channels - within), channels - filled);
        if (t->located != plane / s->planes_per_group) {
            t->located = plane / s->planes_per_group;
            bv_locate_taps(&t->job->sampler, &t->tile, t->located, 0, s->tap_count, false,
                           t->samples);
        }
        const int64_t to_next = bytes_to_next_slice(s, plane, within + count);
        for (int64_t row = 0; row < rows; row += width)
            s->kernels->sample_across(
                bv_plane_part(&t->job->sampler, plane, within, count), to_next,
                (bv_tap_samples *)t->samples, s->tap_count, row, bv_min(row + width, rows),
                (bv_real_rows){strip_at(t, row) + filled * s->tap_count * plan->line_bytes,
                               plan->line_bytes});
    }
    for (int64_t row = 0; row < rows && plan->conv->gemm_type == BV_BF16; row += width)
        s->kernels->pair_lines(strip_at(t, row), channels * s->tap_count, width);
}

/* How many of the tile's rows the kernel can write to the result by itself: the whole strips in its
 * first image, or none. */
static int64_t place_in_out(const forward_task *t, int64_t output, bv_matrix *place) {
    const bv_sampler_plan *s = &t->plan->sampler;
    const int64_t rows = bv_min(t->tile.rows, s->positions - t->tile.row % s->positions);
    *place = bv_field_in_place(t->job->out, (bv_field_tile){t->tile.row, rows, 0, output}, s->type);
    return place->data ? rows - rows % t->plan->conv->gemm->tile_columns : 0;
}

/* A register tile of one or two rows would wait for its multiply-adds, so it gets two more. */
static int64_t next_block(const bv_microkernel *kernel, int64_t outputs) {
    const int64_t odd = outputs % kernel->tile_rows;
    const bool ends_thinly = outputs > kernel->tile_rows && (odd == 1 || odd == 2);
    return bv_min(ends_thinly ? outputs - odd - 2 : outputs, BLOCK_OUTPUTS);
}

/* Adds the panel, which is `depth` deep from `k`, to some outputs of one group. */
static void multiply_panel(const forward_task *t, int64_t output, int64_t outputs, int64_t k,
                           int64_t depth) {
    const bevel_deform_conv *conv = t->plan->conv;
    const bv_sampler_plan *s = &t->plan->sampler;
    const bv_microkernel *kernel = conv->gemm;
    const bv_matrix sums = bv_lines_matrix(s, t->sums);
    const bool ends = k + depth == conv->layer.depth;
    bv_matrix out = {0};
    const int64_t rows = t->tile.rows, placed = ends ? place_in_out(t, output, &out) : 0;
    bv_gemm_strip strip = {.depth = bv_round_up(depth, kernel->k_step),
                           .a_stride = conv->weight_stride,
                           .carried_stride = sums.column_stride};
    for (int64_t done = 0; done < outputs; done += strip.rows) {
        strip.rows = next_block(kernel, outputs - done);
        strip.a = (char *)conv->weights + (output + done) * strip.a_stride + k * kernel->a_size;
        strip.biases = k == 0 && conv->bias ? (char *)conv->bias + (output + done) * s->size : NULL;
        for (int64_t row = 0; row < rows; row += kernel->tile_columns) {
            const bv_matrix c = bv_matrix_from(row < placed ? out : sums, row, done);
            strip.columns = bv_min(kernel->tile_columns, rows - row);
            strip.b = strip_at(t, row);
            strip.c = c.data;
            strip.c_stride = c.column_stride;
            strip.carried = k > 0 ? bv_matrix_from(sums, row, done).data : NULL;
            kernel->multiply(&strip);
        }
    }
    if (ends)
        bv_field_store(t->job->sampler.context, t->job->out,
                       (bv_field_tile){t->tile.row + placed, rows - placed, 0, output, outputs},
                       bv_matrix_from(sums, placed, 0));
}

static int64_t tile_begin(const bv_deform_conv_plan *plan, int64_t tile) {
    const int64_t rows = plan->sampler.rows;
    const int64_t units = bv_ceil_div(rows, ROW_UNIT);
    return bv_min(rows, bv_part_begin(units, plan->tiles, tile) * ROW_UNIT);
}

static void run_task(void *argument, int64_t index, int worker) {
    const bv_deform_conv_job *job = argument;
    const bv_deform_conv_plan *plan = job->plan;
    const bv_deform_layer *layer = &plan->conv->layer;
    const bv_sampler_plan *s = &plan->sampler;
    const int64_t tile = index / plan->parts, part = index % plan->parts;
    forward_task t = {plan, job, .located = -1};
    t.panel = job->workspaces + worker * plan->workspace_bytes;
    t.samples = strip_at(&t, BV_SAMPLER_ROWS);
    t.sums = (char *)bv_samples_at(s, t.samples, s->tap_count);
    bv_sampler_tile_at(s, tile_begin(plan, tile), tile_begin(plan, tile + 1), &t.tile);

    const int64_t channels = layer->depth / layer->taps;
    const int64_t end = bv_part_begin(layer->out_channels, plan->parts, part + 1);
    for (int64_t output = bv_part_begin(layer->out_channels, plan->parts, part); output < end;) {
        const int64_t group = output / layer->columns;
        const int64_t outputs = bv_min(end, (group + 1) * layer->columns) - output;
        for (int64_t done = 0; done < channels; done += plan->panel_channels) {
            const int64_t count = bv_min(plan->panel_channels, channels - done);
            fill_panel(&t, group * channels + done, count);
            multiply_panel(&t, output, outputs, done * layer->taps, count * layer->taps);
        }
        output += outputs;
    }
}

/* Each part samples again, so the outputs are cut only where tiles are too few to share evenly. */
static void plan_tasks(bv_deform_conv_plan *plan, int workers) {
    const bv_deform_layer *layer = &plan->conv->layer;
    const int64_t units = bv_ceil_div(plan->sampler.rows, ROW_UNIT);
    const int64_t fewest = bv_ceil_div(plan->sampler.rows, BV_SAMPLER_ROWS);
    const int64_t even = bv_round_up(fewest, workers);
    plan->tiles = units >= 3 * even ? even : fewest;
    const int64_t parts = plan->tiles == even ? 1 : bv_max(2, bv_ceil_div(workers, fewest));
    plan->parts = bv_min(parts, bv_max(layer->groups, layer->out_channels / FEWEST_SPLIT_OUTPUTS));
}

/* Narrow planes keep the pixels that a tile's taps share in L1. */
static void narrow_planes(bv_sampler_plan *s) {
    const int64_t channels = SLICE_BYTES / bv_type_size(s->type);
    if (s->plane_channels % channels == 0) {
        s->planes_per_group *= s->plane_channels / channels;
        s->plane_channels = channels;
    }
}

void bv_plan_deform_product(const bevel_context *context, bv_deform_conv_plan *plan) {
    const bv_deform_layer *layer = &plan->conv->layer;
    bv_sampler_plan *s = &plan->sampler;
    narrow_planes(s);
    bv_plan_sampler(context, s, &plan->scratch);
    /* Whole slices, so that only a last panel can end between two of bfloat16's pairs. */
    const int64_t slice = SLICE_BYTES / s->size;
    const int64_t fitting = bv_max(PANEL_DEPTH / layer->taps / slice, 1) * slice;
    const int64_t products =
        bv_product(bv_max(s->rows, ROW_UNIT), layer->out_channels * layer->depth);
    plan->workers = bv_workers(context, products, PRODUCTS_PER_WORKER);
    plan->panel_channels = bv_min(layer->depth / layer->taps, fitting);
    plan->line_bytes = plan->conv->gemm->tile_columns * s->size;
    plan_tasks(plan, plan->workers);
    plan->tasks = bv_product(plan->tiles, plan->parts);
    plan->task = run_task;
    const int64_t panel_bytes = plan->panel_channels * layer->taps * BV_SAMPLER_ROWS * s->size;
    plan->workspace_bytes = panel_bytes + layer->taps * s->kernels->samples_size +
                            layer->columns * BV_SAMPLER_ROWS * s->size;
    /* A last vector of rows multiplies whatever it finds, and a subnormal would slow it. */
    plan->cleared_bytes = s->rows % ROW_UNIT != 0 ? panel_bytes : 0;
}
