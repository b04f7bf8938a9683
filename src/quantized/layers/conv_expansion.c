/* A task is a band of one image, and a part of the strips. It is a single block to the matrix
 * driver, whose epilogue goes on to convolve each strip. Neighbouring bands compute the lines that
 * they share twice. */
#include "quantized/layers/conv_expansion.h"

#include "core/context.h"
#include "dispatch/strip_depthwise_kernel.h"

enum {
    BAND_PIXELS = 1 << 10, /* a strip of them stays in L2, beside its sums */
    FEWEST_BAND_ROWS = 4,
    FEWEST_SHARED_ROWS = 7, /* for each worker. With fewer, they share out the strips instead */
    TASKS_PER_WORKER = 2,
    PRODUCTS_PER_WORKER = 128 << 10,
};

typedef struct band_job {
    bv_qconv_job conv; /* first, for the pointwise layer's source */
    const bv_expansion_plan *plan;
    bv_depthwise_band band;
    int64_t pixel, column; /* the first of each that the task computes */
    float *values;
} band_job;

static void produce_band(const void *argument, const bv_gemm_block *block, char *a,
                         int64_t a_stride) {
    const band_job *job = argument;
    bv_gemm_block in_batch = *block;
    in_batch.row = job->pixel;
    job->plan->pointwise.qgemm.gemm.gemm.a.source(job, &in_batch, a, a_stride);
}

static void prefetch_bytes(const void *first, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += BV_CACHE_LINE)
        __builtin_prefetch((const char *)first + at, 0, 2);
}

/* Other layers have pushed them out of cache, and the product gives them time to come. */
static void prefetch_filters(const bv_strip_layer *layer, const bv_depthwise_band *band) {
    const int64_t taps = bv_conv_taps(&layer->conv),
                  bytes = band->channels * (int64_t)sizeof(float);
    prefetch_bytes(layer->weights + band->channel * taps, bytes * taps);
    prefetch_bytes(layer->bias + band->channel, bytes);
    if (layer->inverse_scales) {
        prefetch_bytes(layer->inverse_scales + band->channel, bytes);
        prefetch_bytes(layer->zero_points + band->channel, bytes);
    }
}

static void convolve_strip(const void *argument, const bv_gemm_block *block, int64_t column,
                           const bv_gemm_strip *strip) {
    const band_job *job = argument;
    const bv_expansion_plan *plan = job->plan;
    bv_depthwise_band band = job->band;
    band.channel = job->column + column;
    band.channels = strip->columns;
    band.x = job->values;
    bv_qgemm_epilogue e = job->conv.qgemm.epilogue;
    e.columns.sums += band.channel;
    e.columns.scales += band.channel;
    e.columns.bias += band.channel;
    if (e.columns.zero_points)
        e.columns.zero_points += band.channel;
    e.out = (char *)job->values;
    e.out_stride = plan->kernel->pixel_floats;
    /* Whole vectors, or the lanes past the last channel could hold subnormals, which are slow. */
    bv_gemm_strip whole = *strip;
    whole.columns = bv_round_up(strip->columns, plan->kernel->pixel_floats / 4);
    prefetch_filters(&plan->depthwise, &band);
    bv_qgemm_finish(&plan->pointwise.qgemm, &e, block, 0, 0, &whole);
    plan->kernel->convolve(&plan->depthwise, &band);
}

static bv_gemm_plan plan_product(const bevel_context *context, const bv_expansion_plan *plan,
                                 int64_t lines, int64_t columns) {
    bv_gemm gemm = plan->pointwise.qgemm.gemm.gemm;
    gemm.rows = lines * plan->depthwise.conv.in[1];
    gemm.columns = columns;
    gemm.a.source = gemm.a.source ? produce_band : NULL;
    gemm.c.epilogue = convolve_strip;
    gemm.is_one_block = true;
    bv_gemm_plan product;
    bv_plan_gemm(context, &gemm, &product);
    return product;
}

typedef struct expansion_job {
    bevel_context *context;
    const bv_qconv_job *conv;
    void *scratch;
} expansion_job;

static void run_task(void *argument, int64_t task, int worker) {
    const expansion_job *shared = argument;
    const bv_expansion_plan *plan = (const bv_expansion_plan *)shared->conv->plan;
    const bv_float_conv *c = &plan->depthwise.conv;
    const bv_gemm_plan *whole = &plan->pointwise.qgemm.gemm;
    const int64_t part = task % plan->parts, index = task / plan->parts % plan->bands,
                  image = task / plan->parts / plan->bands;
    const int64_t row = c->out[0] * index / plan->bands,
                  end_row = c->out[0] * (index + 1) / plan->bands;
    const int64_t line = bv_max(row * c->stride[0] - c->padding[0], 0);
    const int64_t end_line =
        bv_min((end_row - 1) * c->stride[0] - c->padding[0] + c->kernel[0], c->in[0]);
    const int64_t strip = whole->strips * part / plan->parts,
                  end_strip = whole->strips * (part + 1) / plan->parts;
    const int64_t width = whole->gemm.kernel->tile_columns;
    const int64_t image_bytes = c->out[0] * c->out[1] * c->out_channels *
                                (plan->depthwise.inverse_scales ? 1 : (int64_t)sizeof(float));
    char *own = bv_scratch_of_worker(shared->context, shared->scratch, plan->workers,
                                     plan->worker_scratch, worker);
    float *means = shared->conv->row_means;
    const band_job job = {*shared->conv,
                          plan,
                          {row, end_row - row, line,
                           .image = shared->conv->qgemm.epilogue.out + image * image_bytes,
                           means ? means + image * c->out[0] * c->out_channels : NULL},
                          (image * c->in[0] + line) * c->in[1],
                          strip * width,
                          bv_slot_at(own, plan->values)};
    const bv_gemm_plan product =
        plan_product(shared->context, plan, end_line - line,
                     bv_min(end_strip * width, c->out_channels) - job.column);
    const uint8_t *a =
        whole->gemm.a.source ? NULL : job.conv.qgemm.x + job.pixel * whole->gemm.depth;
    const char *b = plan->pointwise.conv->matrix->packed + strip * whole->gemm.b.strip_bytes;
    bv_run_gemm(shared->context, &product, (bv_gemm_operands){a, b, .job = &job},
                bv_slot_at(own, plan->product));
}

static void run_expansion(bevel_context *context, const bv_qconv_job *job, void *scratch) {
    const bv_expansion_plan *plan = (const bv_expansion_plan *)job->plan;
    bv_parallel(context, plan->workers, plan->pointwise.batch * plan->bands * plan->parts, run_task,
                &(expansion_job){context, job, scratch});
}

/* Rows are shared out where they can be, since the next layer's workers will share them so too. */
static void plan_tasks(const bevel_context *context, bv_expansion_plan *plan) {
    const bv_float_conv *c = &plan->depthwise.conv;
    const bv_gemm_plan *whole = &plan->pointwise.qgemm.gemm;
    const int64_t images = plan->pointwise.batch;
    const int workers =
        bv_workers(context, bv_product(whole->gemm.rows * c->out_channels, whole->gemm.depth + 64),
                   PRODUCTS_PER_WORKER);
    const int64_t most_rows =
        bv_max((BAND_PIXELS / c->in[1] - c->kernel[0]) / c->stride[0] + 1, FEWEST_BAND_ROWS);
    const int64_t sharing =
        bv_clamp(c->out[0] / FEWEST_SHARED_ROWS, 1, bv_ceil_div(workers, images));
    plan->bands = bv_round_up(bv_ceil_div(c->out[0], most_rows), sharing);
    /* Each part produces A again. */
    const int64_t tasks =
        workers == 1 || whole->gemm.a.source ? workers : workers * TASKS_PER_WORKER;
    plan->parts = bv_min(bv_ceil_div(tasks, images * plan->bands), whole->strips);
    plan->workers = (int)bv_min(workers, images * plan->bands * plan->parts);
}

void bv_plan_expansion(const bevel_context *context, const bv_strip_layer *depthwise,
                       bv_expansion_plan *plan) {
    const bv_float_conv *c = &depthwise->conv;
    bv_qconv_plan *pointwise = &plan->pointwise;
    plan->depthwise = *depthwise;
    plan->kernel = bv_strip_depthwise_kernel_for(pointwise->conv->matrix->tiers);
    BV_ASSERT(pointwise->qgemm.microkernel->tile_columns <= plan->kernel->pixel_floats);
    plan_tasks(context, plan);
    const int64_t lines =
        bv_min((bv_ceil_div(c->out[0], plan->bands) - 1) * c->stride[0] + c->kernel[0], c->in[0]);
    plan->worker_scratch = 0;
    plan->values = bv_reserve(&plan->worker_scratch, lines * c->in[1],
                              plan->kernel->pixel_floats * (int64_t)sizeof(float));
    plan->product = bv_reserve(&plan->worker_scratch,
                               plan_product(context, plan, lines, c->out_channels).scratch, 1);
    pointwise->algorithm = run_expansion;
    pointwise->scratch = pointwise->algorithm_scratch.offset;
    pointwise->algorithm_scratch =
        bv_reserve(&pointwise->scratch, plan->workers, plan->worker_scratch);
}
