/* Resizing, row by row in either layout. The nearest modes gather each row of output from one of
 * the input. The linear mode gathers each pixel's left and right neighbours and blends them, keeps
 * two such rows, and blends those. */
#include <math.h>

#include "dispatch/resize_kernels.h"
#include "quantized/operators/transpose.h"

enum { COPIES_PER_WORKER = 96 << 10, BLENDS_PER_TASK = 48 << 10, BLENDS_PER_WORKER = 12 << 10 };
enum { NARROW_COPIES = 16, NARROW_BLENDS = 48, FEWEST_PLANES = 16, MOST_PLANES = 256 };
enum { STRIP = 2048 }; /* elements of a row, so that the floats of the linear mode stay in cache */

/* Where each index of the output lies in the input, along one dimension. */
typedef struct axis_map {
    int64_t *before, *after; /* in bytes */
    float *weights;          /* of `after` */
} axis_map;

typedef struct strip {
    bv_gather left, right;
    int64_t first; /* in elements */
} strip;

typedef struct resize_job {
    const bv_resize_kernels *kernels;
    bv_images x, out;
    bv_coding coding;
    int64_t rows, row_bytes; /* of an image of the output */
    axis_map of_rows;
    strip *strips;
    int64_t strip_count;
    float *weights; /* for each element of a row */
    float *memory;  /* three padded strips for each worker */
    int64_t strip_size;
} resize_job;

/* In float32, as torch does it. */
static float source_of(const bevel_resizing *r, float ratio, int64_t i) {
    if (r->mode == BEVEL_RESIZE_NEAREST || r->align_corners)
        return ratio * (float)i;
    const float centre = ratio * ((float)i + 0.5F);
    return r->mode == BEVEL_RESIZE_NEAREST_EXACT ? centre : centre > 0.5F ? centre - 0.5F : 0;
}

static bevel_status map_axis(bevel_context *context, const bevel_resizing *r, const resize_job *job,
                             int axis, axis_map *map) {
    const int d = axis - 3 + r->dims;
    const int64_t size = job->x.sizes[axis], count = job->out.sizes[axis];
    int64_t stride = job->x.channels;
    for (int faster = axis + 1; faster < 3; faster++)
        stride *= job->x.sizes[faster];
    float ratio = (float)size / (float)count;
    if (r->align_corners)
        ratio = count > 1 ? (float)(size - 1) / (float)(count - 1) : 0;
    else if (d >= 0 && r->scale_factor[d] > 0)
        ratio = (float)fmin(1 / r->scale_factor[d], 0x1p60);
    BV_TRY(bv_scratch_take(context, count, 2 * sizeof(int64_t) + sizeof(float), &map->before));
    map->after = map->before + count;
    map->weights = (float *)(map->after + count);
    for (int64_t i = 0; i < count; i++) {
        const float source = source_of(r, ratio, i);
        const int64_t index = source < (float)size ? bv_min((int64_t)source, size - 1) : size - 1;
        const bool is_last = index == size - 1;
        map->before[i] = index * stride;
        map->after[i] = (index + !is_last) * stride;
        map->weights[i] = is_last ? 0 : source - (float)index;
    }
    return BEVEL_OK;
}

/* Each shuffle takes as many pixels as it can reach and hold. */
static bevel_status plan_gather(bevel_context *context, const int64_t *sources, int64_t pixels,
                                int64_t channels, bv_gather *gather) {
    *gather = (bv_gather){sources, pixels, channels, NULL, 0};
    if (channels >= BV_SHUFFLE_BYTES)
        return BEVEL_OK;
    /* One ends because it is over half full, or has passed over half its reach. */
    const int64_t most = (pixels * channels + sources[pixels - 1] - sources[0]) / 8 + 1;
    bv_shuffle *shuffles;
    BV_TRY(bv_scratch_take(context, bv_min(most, pixels), sizeof *shuffles, &shuffles));
    gather->shuffles = shuffles;
    for (int64_t pixel = 0; pixel < pixels;) {
        bv_shuffle *s = &shuffles[gather->shuffle_count++];
        *s = (bv_shuffle){.from = sources[pixel], .to = pixel * channels};
        for (int64_t used = 0; pixel < pixels; pixel++) {
            const int64_t offset = sources[pixel] - s->from;
            if (bv_max(used, offset) + channels > BV_SHUFFLE_BYTES)
                break;
            for (int64_t c = 0; c < channels; c++)
                s->picks[used++] = (uint8_t)(offset + c);
        }
    }
    return BEVEL_OK;
}

static const uint8_t *end_of_input(const resize_job *job) {
    return job->x.codes + job->x.count * bv_image_bytes(&job->x);
}

static void gather_rows(int64_t begin, int64_t end, void *argument) {
    const resize_job *job = argument;
    int64_t image = begin / job->rows, y = begin % job->rows;
    for (; begin < end; image++, y = 0) {
        const int64_t rows = bv_min(job->rows - y, end - begin);
        job->kernels->gather(&job->strips->left, job->x.codes + image * bv_image_bytes(&job->x),
                             end_of_input(job), job->of_rows.before + y, rows,
                             job->out.codes + begin * job->row_bytes,
                             job->out.codes + end * job->row_bytes);
        begin += rows;
    }
}

static bevel_status resize_nearest(bevel_context *context, const bevel_resizing *r, resize_job *job,
                                   const axis_map *of_columns) {
    if (r->dims == 3) {
        const int64_t *of_rows = job->of_rows.before, height = job->out.sizes[1];
        axis_map of_slices;
        BV_TRY(map_axis(context, r, job, 0, &of_slices));
        BV_TRY(bv_scratch_take(context, job->rows, sizeof(int64_t), &job->of_rows.before));
        for (int64_t z = 0; z < job->out.sizes[0]; z++)
            for (int64_t y = 0; y < height; y++)
                job->of_rows.before[z * height + y] = of_slices.before[z] + of_rows[y];
    }
    BV_TRY(bv_scratch_take(context, 1, sizeof(strip), &job->strips));
    BV_TRY(plan_gather(context, of_columns->before, job->out.sizes[2], job->x.channels,
                       &job->strips->left));
    const int64_t row_work =
        job->row_bytes * (job->x.channels < BV_SHUFFLE_BYTES ? 3 : 1) + 2 * BV_CACHE_LINE;
    const int64_t share = COPIES_PER_WORKER / row_work;
    bv_share_out(context, job->out.count * job->rows, share, share, 1, gather_rows, job);
    return BEVEL_OK;
}

/* A row of the input, blended across a strip. */
typedef struct kept_row {
    int64_t offset;
    float *steps;
} kept_row;

static void blend_across(const resize_job *job, const strip *s, int64_t offset, uint8_t *codes,
                         kept_row *row) {
    uint8_t *right = codes + job->strip_size;
    row->offset = offset;
    job->kernels->gather(&s->left, job->x.codes, end_of_input(job), &offset, 1, codes, right);
    job->kernels->gather(&s->right, job->x.codes, end_of_input(job), &offset, 1, right,
                         right + job->strip_size);
    job->kernels->blend_codes(codes, right, job->weights + s->first,
                              s->left.pixels * s->left.channels, job->coding, row->steps);
}

static void blend_strip(const resize_job *job, const strip *s, int64_t begin, int64_t end,
                        float *own) {
    const int64_t count = s->left.pixels * s->left.channels, x_bytes = bv_image_bytes(&job->x);
    kept_row top = {-1, own}, bottom = {-1, own + job->strip_size};
    uint8_t *codes = (uint8_t *)(own + 2 * job->strip_size);
    int64_t image = begin / job->rows * x_bytes, y = begin % job->rows;
    for (int64_t row = begin; row < end; row++) {
        const int64_t above = image + job->of_rows.before[y], below = image + job->of_rows.after[y];
        if (above == bottom.offset) {
            const kept_row spare = top;
            top = bottom;
            bottom = spare;
        }
        if (above != top.offset)
            blend_across(job, s, above, codes, &top);
        if (below != above && below != bottom.offset)
            blend_across(job, s, below, codes, &bottom);
        job->kernels->blend_steps(top.steps, below == above ? top.steps : bottom.steps,
                                  job->of_rows.weights[y], count, job->coding,
                                  job->out.codes + row * job->row_bytes + s->first,
                                  job->strip_count == 1 ? (end - row) * count : count);
        if (++y == job->rows)
            y = 0, image += x_bytes;
    }
}

static void blend_rows(void *argument, int64_t begin, int64_t end, int worker) {
    const resize_job *job = argument;
    for (int64_t i = 0; i < job->strip_count; i++)
        blend_strip(job, &job->strips[i], begin, end, job->memory + worker * 3 * job->strip_size);
}

static bevel_status resize_linear(bevel_context *context, resize_job *job,
                                  const axis_map *of_columns) {
    const int64_t width = job->out.sizes[2], channels = job->x.channels;
    const int64_t pixels = bv_even_block(width, bv_ceil_div(STRIP, channels), 1);
    job->strip_count = bv_ceil_div(width, pixels);
    job->strip_size = bv_round_up(pixels * channels, BV_CACHE_LINE) + BV_PADDING;
    BV_TRY(bv_scratch_take(context, job->strip_count, sizeof(strip), &job->strips));
    for (int64_t i = 0; i < job->strip_count; i++) {
        const int64_t first = i * pixels, count = bv_min(pixels, width - first);
        strip *s = &job->strips[i];
        s->first = first * channels;
        BV_TRY(plan_gather(context, of_columns->before + first, count, channels, &s->left));
        BV_TRY(plan_gather(context, of_columns->after + first, count, channels, &s->right));
    }
    BV_TRY(bv_scratch_take(context, job->row_bytes + BV_PADDING, sizeof(float), &job->weights));
    for (int64_t pixel = 0; pixel < width; pixel++) {
        const float weight = of_columns->weights[pixel];
        for (int64_t c = 0; c < channels; c++)
            job->weights[pixel * channels + c] = weight;
    }
    memset(job->weights + job->row_bytes, 0, BV_PADDING * sizeof(float)); /* subnormals are slow */

    const int64_t rows = job->out.count * job->rows, row_work = job->row_bytes + BV_CACHE_LINE;
    const int workers = bv_workers(context, bv_product(rows, row_work), BLENDS_PER_WORKER);
    /* A task begins by blending two rows, so it should give a good many. */
    const int64_t block =
        bv_min(bv_max(BLENDS_PER_TASK / row_work, 16), bv_ceil_div(rows, workers));
    BV_TRY(bv_scratch_take(context, workers, 3 * job->strip_size * (int64_t)sizeof(float),
                           &job->memory));
    bv_parallel_blocks(context, workers, rows, bv_even_block(rows, block, 1), blend_rows, job);
    return BEVEL_OK;
}

static bevel_status resize_rows(bevel_context *context, const bevel_resizing *r, resize_job *job) {
    axis_map of_columns;
    job->rows = job->out.sizes[0] * job->out.sizes[1];
    job->row_bytes = job->out.sizes[2] * job->out.channels;
    BV_TRY(map_axis(context, r, job, 1, &job->of_rows));
    BV_TRY(map_axis(context, r, job, 2, &of_columns));
    return r->mode == BEVEL_RESIZE_LINEAR ? resize_linear(context, job, &of_columns)
                                          : resize_nearest(context, r, job, &of_columns);
}

/* Narrow planes would spend their time between rows, so groups of them become channels. */
static bevel_status resize(bevel_context *context, const bevel_resizing *r, resize_job *job) {
    const bool is_narrow =
        job->x.channels == 1 &&
        job->out.sizes[2] < (r->mode == BEVEL_RESIZE_LINEAR ? NARROW_BLENDS : NARROW_COPIES);
    int64_t group = is_narrow ? bv_min(job->x.count, MOST_PLANES) : 0;
    while (group >= FEWEST_PLANES && job->x.count % group != 0)
        group--;
    if (group < FEWEST_PLANES)
        return resize_rows(context, r, job);

    const bv_images x = job->x, out = job->out;
    job->x.channels = job->out.channels = group;
    job->x.count = job->out.count = x.count / group;
    BV_TRY(bv_scratch_take(context, x.count, bv_image_bytes(&x), &job->x.codes));
    BV_TRY(bv_scratch_take(context, out.count, bv_image_bytes(&out), &job->out.codes));
    bv_transpose_codes(context, x.codes, (bv_channels){job->x.count, group, bv_image_bytes(&x)},
                       job->x.codes);
    BV_TRY(resize_rows(context, r, job));
    bv_transpose_codes(context, job->out.codes,
                       (bv_channels){job->x.count, bv_image_bytes(&out), group}, out.codes);
    return BEVEL_OK;
}

static bevel_status read_resizing(bevel_context *context, const bevel_resizing *given,
                                  const bv_view *x, bevel_resizing *r) {
    *r = bevel_resizing_of(2, BEVEL_RESIZE_NEAREST);
    BV_TRY(bv_require(context, given, "resizing"));
    BV_TRY(bv_read_options(context, given, "resizing", r));
    BV_TRY(bv_check_images(context, x, r->dims));
    if (r->mode < 0 || r->mode > BEVEL_RESIZE_LINEAR)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "mode is %d, expected a bevel_resize_mode",
                       r->mode);
    if (r->mode == BEVEL_RESIZE_LINEAR && r->dims == 3)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the linear mode takes one or two dimensions");
    if (r->mode != BEVEL_RESIZE_LINEAR && r->align_corners)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "align_corners is for the linear modes only");
    for (int d = 0; d < r->dims; d++)
        if (!(r->scale_factor[d] >= 0 && isfinite(r->scale_factor[d])))
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "scale_factor is %g, expected a positive, finite number",
                           r->scale_factor[d]);
    return BEVEL_OK;
}

bevel_status bevel_resize_output_shape(bevel_context *context, const bevel_tensor *x,
                                       const bevel_resizing *resizing, bevel_shape *shape) {
    bv_view view;
    bevel_resizing r;
    BV_CALL(context);
    BV_TRY(bv_require(context, shape, "shape"));
    BV_TRY(bv_view_of(context, x, "x", BV_BYTES, &view));
    BV_TRY(read_resizing(context, resizing, &view, &r));
    *shape = bv_shape_of(&view);
    int64_t *sizes = shape->sizes + view.ndim - r.dims;
    for (int d = 0; d < r.dims; d++) {
        const double size = (double)sizes[d] * r.scale_factor[d];
        if (size < 1 || size > (double)BV_MAX_BYTES)
            return BV_FAIL(context, size < 1 ? BEVEL_ERROR_VALUE : BEVEL_ERROR_OVERFLOW,
                           "scale_factor is %g, which takes a size of %" PRId64 " to %.0f",
                           r.scale_factor[d], sizes[d], floor(size));
        sizes[d] = (int64_t)size;
    }
    return bv_call_end(context);
}

bevel_status bevel_quantized_resize(bevel_context *context, const bevel_tensor *x,
                                    const bevel_quantization *quantization,
                                    const bevel_resizing *resizing, const bevel_tensor *out) {
    bv_codes from;
    bv_view to;
    bevel_resizing r;
    BV_CALL(context);
    BV_TRY(bv_codes_of(context, x, quantization, "x", &from));
    BV_TRY(read_resizing(context, resizing, &from.view, &r));
    BV_TRY(bv_view_of(context, out, "out", BV_BYTES, &to));
    bevel_shape shape = bv_shape_of(&from.view);
    for (int d = shape.ndim - r.dims; d < shape.ndim && d < to.ndim; d++)
        shape.sizes[d] = to.shape[d];
    BV_TRY(bv_expect_like(context, &to, &from.view, &shape));
    if (to.count == 0)
        return bv_call_end(context);

    resize_job job = {.coding = from.coding};
    BV_TRY(bv_take_images(context, &from.view, &to, r.dims, &job.x, &job.out));
    const int64_t run = r.mode == BEVEL_RESIZE_LINEAR ? INT64_MAX : job.x.channels;
    job.kernels = bv_resize_kernels_for(bv_tiers_for_runs(context->tiers, run));
    bool copies = memcmp(job.x.sizes, job.out.sizes, sizeof job.x.sizes) == 0;
    for (int d = 0; d < r.dims && r.mode == BEVEL_RESIZE_LINEAR; d++)
        copies &= r.scale_factor[d] == 0 || r.scale_factor[d] == 1;
    if (copies)
        bv_copy_codes(context, job.x.codes, to.count, job.out.codes);
    else
        BV_TRY(resize(context, &r, &job));
    return bv_call_end(context);
}
