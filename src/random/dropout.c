#include "random/draw.h"

enum { GPU_VECTOR_BYTES = 16, ELEMENTS_PER_TASK = 32 << 10 };

typedef struct dropout_job {
    bv_draw draw;
    bv_view x_view, out_view, mask_view;
    const char *x;
    char *out;
    uint8_t *mask; /* or NULL */
    uint32_t threshold;
    double scale;
} dropout_job;

static void apply_mask(const dropout_job *job, int64_t at, int64_t count, const uint8_t *mask) {
    const bv_draw *draw = &job->draw;
    const bv_type type = job->x_view.type;
    const int64_t skipped = at * bv_type_size(type);
    if (type & BV_HALVES) {
        _Alignas(BV_CACHE_LINE) float values[BV_LONGEST_DRAW_ROW];
        draw->copies->widen(type, job->x + skipped, count, values);
        draw->transforms->scale_masked(BV_F32, values, mask, count, job->scale, values);
        draw->copies->narrow(type, values, count, job->out + skipped);
    } else {
        draw->transforms->scale_masked(type, job->x + skipped, mask, count, job->scale,
                                       job->out + skipped);
    }
}

static void visit_dropout(const void *argument, const bv_draw_tile *tile) {
    const dropout_job *job = argument;
    _Alignas(BV_CACHE_LINE) uint8_t unstored[BV_LONGEST_DRAW_ROW];
    for (int row = 0; row < tile->rows; row++) {
        if (tile->at[row] < 0)
            continue;
        uint8_t *mask = job->mask ? job->mask + tile->at[row] : unstored;
        job->draw.transforms->mark_below(tile->words[row], tile->count, job->threshold, 1, 1, mask);
        apply_mask(job, tile->at[row], tile->count, mask);
    }
}

static void apply_stored_mask(int64_t begin, int64_t end, void *argument) {
    const dropout_job *job = argument;
    for (int64_t at = begin; at < end; at += BV_LONGEST_DRAW_ROW)
        apply_mask(job, at, bv_min(BV_LONGEST_DRAW_ROW, end - at), job->mask + at);
}

static bevel_status view_operands(bevel_context *context, const bevel_tensor *x, const char *x_name,
                                  const bevel_tensor *out, const bevel_tensor *mask,
                                  dropout_job *job) {
    const bv_view *like = &job->x_view;
    job->mask = NULL;
    BV_TRY(bv_call_on(context, x, x_name));
    BV_TRY(bv_view_of(context, x, x_name, BV_FLOATS, &job->x_view));
    BV_TRY(bv_view_of(context, out, "out", like->type, &job->out_view));
    BV_TRY(bv_expect_shape(context, &job->out_view, like->ndim, like->shape, "that of the input"));
    if (!mask)
        return BEVEL_OK;
    BV_TRY(bv_view_of(context, mask, "mask", BV_BOOL | BV_U8, &job->mask_view));
    return bv_expect_shape(context, &job->mask_view, like->ndim, like->shape, "that of the input");
}

/* The probability of keeping an element, in the type that the GPU computes in. */
static double keep_probability(const dropout_job *job, double p) {
    return job->x_view.type == BV_F64 ? 1 - p : (float)(1 - p);
}

static bevel_status finish(bevel_context *context, const dropout_job *job, bv_mapping mapping,
                           int mask_use, bevel_drawn *drawn) {
    const bv_type type = job->x_view.type;
    const int64_t size = bv_type_size(type);
    const bv_draw_params params = {
        BV_DRAW_DROPOUT, type,           type,
        mask_use,        job->threshold, .scale = bv_working_bits(type, job->scale)};
    const bv_visitor visitor = {
        visit_dropout, job, &params, {{job->out, size}, {job->x, size}, {job->mask, 1}}};
    return bv_finish_draw(context, &job->draw, mapping, &visitor, drawn);
}

static bevel_status draw_mask(bevel_context *context, dropout_job *job, double p,
                              bevel_drawn *drawn) {
    const bevel_draw *given = &job->draw.given;
    int width =
        (int)bv_min(given->dropout_width, GPU_VECTOR_BYTES / bv_type_size(job->x_view.type));
    while (given->total % width)
        width /= 2;
    job->threshold = bv_words_below(keep_probability(job, p));
    return finish(context, job, (bv_mapping){.values = 4, .width = width},
                  job->mask ? BV_WRITES_MASK : BV_NO_MASK, drawn);
}

static bevel_status use_mask(bevel_context *context, dropout_job *job) {
    job->threshold = 0;
    if (bv_on_gpu(context)) /* the same kernel, which then makes no words */
        return finish(context, job, (bv_mapping){.values = 4, .width = 4, .one_step = true},
                      BV_READS_MASK, NULL);
    bv_parallel_ranges(context, job->draw.count, ELEMENTS_PER_TASK, apply_stored_mask, job);
    return bv_call_end(context);
}

static bevel_status zero(bevel_context *context, void *memory, int64_t bytes) {
    if (bv_on_gpu(context))
        return bv_gpu_zero(context, memory, bytes);
    bv_zero(context, memory, bytes);
    return BEVEL_OK;
}

bevel_status bevel_dropout(bevel_context *context, const bevel_draw *draw, const bevel_tensor *x,
                           double p, const bevel_tensor *out, const bevel_tensor *mask,
                           bevel_drawn *drawn) {
    dropout_job job;
    BV_CALL(context);
    BV_TRY(view_operands(context, x, "x", out, mask, &job));
    BV_TRY(bv_check_probability(context, p));
    BV_TRY(bv_read_draw(context, draw, &job.x_view, &job.draw));
    const bv_type type = job.x_view.type;
    BV_TRY(bv_read(context, &job.x_view, type, &job.x));
    BV_TRY(bv_write(context, &job.out_view, type, &job.out));
    if (mask)
        BV_TRY(bv_write(context, &job.mask_view, job.mask_view.type, &job.mask));
    if (p == 1) { /* zeros even from infinities, and an empty draw */
        BV_TRY(zero(context, job.out, job.draw.count * bv_type_size(type)));
        BV_TRY(zero(context, job.mask, mask ? job.draw.count : 0));
        job.draw.count = job.draw.given.total = 0;
    }
    job.scale = 1 / keep_probability(&job, p);
    return draw_mask(context, &job, p, drawn);
}

bevel_status bevel_dropout_backward(bevel_context *context, const bevel_draw *draw,
                                    const bevel_tensor *grad_out, const bevel_tensor *mask,
                                    double p, const bevel_tensor *grad_x) {
    dropout_job job;
    BV_CALL(context);
    BV_TRY(view_operands(context, grad_out, "grad_out", grad_x, mask, &job));
    BV_TRY(bv_check_probability(context, p));
    if (!mask == !draw)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "give one of mask and draw");
    const bevel_draw unused = bevel_draw_at(0, 0);
    BV_TRY(bv_read_draw(context, draw ? draw : &unused, &job.x_view, &job.draw));
    if (job.draw.given.generator)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "draw has a generator, expected the seed and offset of the forward pass");
    BV_TRY(bv_read(context, &job.x_view, job.x_view.type, &job.x));
    if (mask)
        BV_TRY(bv_read(context, &job.mask_view, job.mask_view.type, &job.mask));
    BV_TRY(bv_write(context, &job.out_view, job.x_view.type, &job.out));
    /* Unlike the forward pass, torch's backward rounds only after dividing. */
    job.scale = p == 1 ? 0 : 1 / (1 - p);
    return mask ? use_mask(context, &job) : draw_mask(context, &job, p, NULL);
}
