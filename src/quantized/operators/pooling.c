/* Pooling. The kernels work channels-last. Planes are transposed into that form and back, a group
 * of planes and a band of rows at a time, so that their vectors are full however small they are. */
#include "dispatch/pooling_kernels.h"
#include "quantized/operators/moments.h"
#include "quantized/operators/windows.h"

enum {
    FEWEST_PLANES = 16,
    MOST_PLANES = 64,
    MOST_DIRECT_TAPS = 64,
    LONGEST_NARROW_WINDOW = 24,
    TILE_BYTES = 96 << 10,
    BYTES_PER_TASK = 16 << 10,
    BYTES_PER_WORKER = 128 << 10
};

typedef struct pool_job {
    const bv_pooling_kernels *kernels;
    void (*pool_row)(const bv_pool_row *row, uint8_t *out);
    bv_images x, out;
    bv_windows depth, height;
    bv_pool_row row;     /* the fields that all rows share */
    int64_t planes;      /* in a group, or 0 where nothing is transposed */
    int64_t band, bands; /* rows of output in a band, and bands in a slice */
    /* Each worker has `own_bytes`, with its list of rows first and then these. */
    char *memory;
    int64_t own_bytes, buffer_at, totals_at, tile_at, out_tile_at;
} pool_job;

/* The rows of input under some rows of output. */
typedef struct row_range {
    int64_t first, count;
} row_range;

static row_range rows_under(const pool_job *job, int64_t begin, int64_t end) {
    int64_t first = INT64_MAX, last = -1;
    for (int64_t y = begin; y < end; y++) {
        const bv_span span = job->height.spans[y];
        if (span.count > 0) {
            first = bv_min(first, span.first);
            last = bv_max(last, span.first + (span.count - 1) * job->height.dilation);
        }
    }
    return last < 0 ? (row_range){0, 0} : (row_range){first, last + 1 - first};
}

/* `slices` holds the taps of `depth`, each from row `first_row` on. */
static void pool_rows(const pool_job *job, bv_pool_row *row, const uint8_t *slices,
                      int64_t slice_step, bv_span depth, int64_t first_row, int64_t begin,
                      int64_t end, uint8_t *out) {
    const int64_t row_bytes = row->width * row->channels;
    for (int64_t y = begin; y < end; y++, out += row->out_width * row->channels) {
        const bv_span span = job->height.spans[y];
        row->row_count = 0;
        row->row_share = bv_product(depth.share, span.share);
        for (int64_t slice = 0; slice < depth.count; slice++)
            for (int64_t tap = 0; tap < span.count; tap++)
                row->rows[row->row_count++] =
                    slices + slice * slice_step +
                    (span.first + tap * job->height.dilation - first_row) * row_bytes;
        job->pool_row(row, out);
    }
}

static void pool_band(const pool_job *job, int64_t index, char *own) {
    const int64_t begin = index % job->bands * job->band;
    const int64_t end = bv_min(begin + job->band, job->out.sizes[1]);
    const int64_t z = index / job->bands % job->out.sizes[0];
    const int64_t image = index / job->bands / job->out.sizes[0] * bv_max(job->planes, 1);
    const bv_span depth = job->depth.spans[z];
    const int64_t x_bytes = bv_image_bytes(&job->x), out_bytes = bv_image_bytes(&job->out);
    const int64_t slice_bytes = job->x.sizes[1] * job->x.sizes[2] * job->x.channels;
    const int64_t slice_step = slice_bytes * job->depth.dilation;
    const uint8_t *x = job->x.codes + image * x_bytes + depth.first * slice_bytes;
    uint8_t *out = job->out.codes + image * out_bytes +
                   (z * job->out.sizes[1] + begin) * job->out.sizes[2] * job->out.channels;
    bv_pool_row row = job->row;
    row.rows = (const uint8_t **)own;
    row.buffer = own + job->buffer_at;
    row.totals = (int64_t *)(own + job->totals_at);
    if (!job->planes) {
        pool_rows(job, &row, x, slice_step, depth, 0, begin, end, out);
        return;
    }

    const int64_t planes = bv_min(job->planes, job->x.count - image);
    const row_range rows = rows_under(job, begin, end);
    const int64_t pixels = rows.count * row.width;
    uint8_t *tile = (uint8_t *)own + job->tile_at, *out_tile = (uint8_t *)own + job->out_tile_at;
    row.channels = bv_round_up(planes, FEWEST_PLANES);
    for (int64_t slice = 0; slice < depth.count; slice++)
        job->kernels->transpose(x + slice * slice_step + rows.first * row.width, x_bytes,
                                job->x.codes + job->x.count * x_bytes, planes, pixels,
                                tile + slice * pixels * row.channels, row.channels);
    pool_rows(job, &row, tile, pixels * row.channels, depth, rows.first, begin, end, out_tile);
    job->kernels->transpose(out_tile, row.channels, (uint8_t *)own + job->own_bytes,
                            (end - begin) * row.out_width, planes, out, out_bytes);
}

static void pool_bands(void *argument, int64_t begin, int64_t end, int worker) {
    const pool_job *job = argument;
    for (int64_t index = begin; index < end; index++)
        pool_band(job, index, job->memory + worker * job->own_bytes);
}

static int64_t padded(int64_t count, int64_t item_size) {
    return bv_round_up((bv_min(count, BV_MAX_BYTES / 16) + BV_PADDING) * item_size, BV_CACHE_LINE);
}

static bevel_status run_job(bevel_context *context, pool_job *job) {
    const bv_images *x = &job->x, *out = &job->out;
    const bool transposes = x->channels == 1 && x->count >= FEWEST_PLANES;
    job->planes = transposes ? bv_even_block(x->count, MOST_PLANES, FEWEST_PLANES) : 0;
    const int64_t channels = transposes ? job->planes : x->channels;
    const int64_t slices =
        (transposes ? bv_ceil_div(x->count, job->planes) : x->count) * out->sizes[0];
    const int64_t rows_per_output = bv_ceil_div(x->sizes[1], out->sizes[1]);
    const int64_t row_work =
        (bv_max(job->depth.most_taps, 1) * rows_per_output * x->sizes[2] + out->sizes[2]) *
        channels;
    const bool is_quick = (job->row.direct || rows_per_output > 1) && x->channels >= FEWEST_PLANES;
    const int workers = bv_workers(context, bv_product(row_work, slices * out->sizes[1]),
                                   is_quick ? BYTES_PER_WORKER : BYTES_PER_WORKER / 5);
    const int64_t most_rows = bv_min((transposes ? TILE_BYTES : BYTES_PER_TASK) / row_work,
                                     bv_ceil_div(slices * out->sizes[1], workers));
    job->band = bv_even_block(out->sizes[1], bv_max(most_rows, 1), 1);
    job->bands = bv_ceil_div(out->sizes[1], job->band);

    int64_t tile_rows = 0;
    for (int64_t y = 0; y < out->sizes[1] && transposes; y += job->band)
        tile_rows =
            bv_max(tile_rows, rows_under(job, y, bv_min(y + job->band, out->sizes[1])).count);
    job->buffer_at = padded(job->depth.most_taps * job->height.most_taps, sizeof(uint8_t *));
    job->totals_at = job->buffer_at + padded(x->sizes[2] * channels, sizeof(uint16_t));
    const bool is_large =
        job->depth.most_taps * job->height.most_taps * job->row.most_taps > BV_MOST_TAPS_IN_16_BITS;
    job->tile_at = job->totals_at + padded(is_large ? x->sizes[2] * channels : 0, sizeof(int64_t));
    job->out_tile_at =
        job->tile_at + padded(job->depth.most_taps * tile_rows * x->sizes[2] * job->planes, 1);
    job->own_bytes = job->out_tile_at + padded(job->band * out->sizes[2] * job->planes, 1);
    BV_TRY(bv_scratch_take(context, workers, job->own_bytes, &job->memory));
    bv_parallel_blocks(context, workers, slices * job->bands,
                       BYTES_PER_TASK / (job->band * row_work), pool_bands, job);
    return BEVEL_OK;
}

/* Whether the windows take some neighbouring dimensions whole and leave the others alone, as in
 * global pooling, and are large enough for the sums of a mean to be faster. */
static bool is_long_mean(const pool_job *job, const bv_windows windows[3], bv_channels *shape) {
    *shape = (bv_channels){job->x.count, 1, 1};
    for (int axis = 0; axis < 3; axis++) {
        const int64_t size = job->x.sizes[axis], count = job->out.sizes[axis];
        if (count == 1 && windows[axis].most_taps == size && (shape->inner == 1 || size == 1))
            shape->count *= size;
        else if (count == size && windows[axis].is_identity)
            *(shape->count == 1 ? &shape->outer : &shape->inner) *= size;
        else
            return false;
    }
    shape->inner *= job->x.channels;
    return shape->count >
           (job->x.channels < FEWEST_PLANES ? LONGEST_NARROW_WINDOW : BV_MOST_TAPS_IN_16_BITS);
}

static int64_t most_taps(const bv_windows windows[3]) {
    return windows[0].most_taps * windows[1].most_taps * windows[2].most_taps;
}

static bevel_status pool(bevel_context *context, bv_codes *x, const bevel_pool_windows *given,
                         bool averages, const bevel_tensor *out) {
    bevel_pool_windows pooling;
    bevel_shape shape;
    bv_view to;
    BV_TRY(bv_read_pooling(context, given, &x->view, &pooling, &shape));
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    BV_TRY(bv_expect_like(context, &to, &x->view, &shape));
    if (to.count == 0)
        return bv_call_end(context);

    pool_job job = {0};
    bv_windows windows[3];
    BV_TRY(bv_take_images(context, &x->view, &to, pooling.dims, &job.x, &job.out));
    BV_TRY(bv_find_windows(context, &pooling, &job.x, &job.out, windows));
    const int64_t run = job.x.channels > 1 ? job.x.channels : INT64_MAX; /* planes are transposed */
    job.kernels = bv_pooling_kernels_for(bv_tiers_for_runs(context->tiers, run));
    job.depth = windows[0];
    job.height = windows[1];
    job.row =
        (bv_pool_row){.width = job.x.sizes[2],
                      .channels = job.x.channels,
                      .spans = windows[2].spans,
                      .out_width = job.out.sizes[2],
                      .dilation = windows[2].dilation,
                      .most_taps = windows[2].most_taps,
                      .direct = windows[2].most_taps * job.out.sizes[2] <= 2 * job.x.sizes[2] &&
                                most_taps(windows) <= MOST_DIRECT_TAPS,
                      .divisor = pooling.adaptive ? 0 : pooling.divisor,
                      .coding = x->coding};
    job.pool_row = averages ? job.kernels->average : job.kernels->maximum;
    bv_channels summed;
    if (averages && is_long_mean(&job, windows, &summed)) {
        job.row.row_share = bv_product(job.depth.spans->share, job.height.spans->share);
        BV_TRY(bv_average(context, job.x.codes, summed, x->coding,
                          bv_pool_factor(&job.row, *job.row.spans), x->coding, job.out.codes));
    } else {
        BV_TRY(run_job(context, &job));
    }
    return bv_call_end(context);
}

bevel_status bevel_quantized_max_pool(bevel_context *context, const bevel_tensor *x,
                                      const bevel_pool_windows *pooling, const bevel_tensor *out) {
    bv_codes from;
    BV_CALL(context);
    BV_TRY(bv_view_of(context, x, "x", BV_BYTES, &from.view));
    from.coding = (bv_coding){.flip = bv_flip_of(from.view.type)};
    return pool(context, &from, pooling, false, out);
}

bevel_status bevel_quantized_average_pool(bevel_context *context, const bevel_tensor *x,
                                          const bevel_quantization *quantization,
                                          const bevel_pool_windows *pooling,
                                          const bevel_tensor *out) {
    bv_codes from;
    BV_CALL(context);
    BV_TRY(bv_codes_of(context, x, quantization, "x", &from));
    return pool(context, &from, pooling, true, out);
}
