#include "gpu/gpu.h"
#include "random/draw.h"

enum { GPU_VECTOR_BYTES = 16 };

static void apply_mask(const bv_draw_plan *plan, bv_draw_arrays row, int64_t count) {
    const bv_type type = plan->params.type;
    if (type & BV_HALVES) {
        _Alignas(BV_CACHE_LINE) float values[BV_LONGEST_DRAW_ROW];
        plan->copies->widen(type, row.input, count, values);
        plan->transforms->scale_masked(BV_F32, values, row.mask, count, plan->map.scale, values);
        plan->copies->narrow(type, values, count, row.out);
    } else {
        plan->transforms->scale_masked(type, row.input, row.mask, count, plan->map.scale, row.out);
    }
}

static void drop(const bv_draw_job *job, uint32_t *words, int64_t count, const int64_t *at) {
    _Alignas(BV_CACHE_LINE) uint8_t unstored[BV_LONGEST_DRAW_ROW];
    bv_draw_arrays row = bv_draw_arrays_from(job, *at);
    row.mask = row.mask ? row.mask : unstored;
    job->plan->transforms->mark_below(words, count, job->plan->params.threshold, 1, 1, row.mask);
    apply_mask(job->plan, row, count);
}

static void apply_stored_mask(int64_t begin, int64_t end, void *argument) {
    const bv_draw_job *job = argument;
    for (int64_t at = begin; at < end; at += BV_LONGEST_DRAW_ROW)
        apply_mask(job->plan, bv_draw_arrays_from(job, at), bv_min(BV_LONGEST_DRAW_ROW, end - at));
}

/* Zeros, even from infinities. */
static void drop_all(int64_t begin, int64_t end, void *argument) {
    const bv_draw_job *job = argument;
    const bv_draw_arrays row = bv_draw_arrays_from(job, begin);
    memset(row.out, 0, (end - begin) * bv_type_size(job->plan->params.type));
    if (row.mask)
        memset(row.mask, 0, end - begin);
}

/* The probability of keeping an element, in the type that the GPU computes in. */
static double keep_probability(bv_type type, double p) {
    return type == BV_F64 ? 1 - p : (float)(1 - p);
}

static bevel_status plan_masking(bevel_context *context, const bevel_draw *draw, const bv_view *x,
                                 double p, double scale, bv_draw_plan *plan) {
    BV_TRY(bv_check_probability(context, p));
    BV_TRY(bv_begin_draw_plan(context, draw, x, BV_DRAW_DROPOUT, plan));
    plan->map.scale = scale;
    plan->params.scale = bv_working_bits(x->type, scale);
    plan->params.input_type = x->type;
    plan->params.threshold = bv_words_below(keep_probability(x->type, p));
    plan->transform = drop;
    int width = (int)bv_min(plan->given.dropout_width, GPU_VECTOR_BYTES / bv_type_size(x->type));
    while (plan->given.total % width)
        width /= 2;
    bv_map_draw(plan, (bv_draw_mapping){.values = 4, .width = width});
    return BEVEL_OK;
}

bevel_status bv_plan_dropout(bevel_context *context, const bevel_draw *draw, const bv_view *x,
                             double p, bool stores_mask, bv_draw_plan *plan) {
    BV_TRY(plan_masking(context, draw, x, p, 1 / keep_probability(x->type, p), plan));
    plan->params.mask_use = stores_mask ? BV_WRITES_MASK : BV_NO_MASK;
    if (p == 1) {
        plan->drops_all = true;
        plan->without_words = drop_all;
        plan->increment = 0;
    }
    return BEVEL_OK;
}

bevel_status bv_plan_dropout_backward(bevel_context *context, const bevel_draw *draw,
                                      const bv_view *grad_out, double p, bv_draw_plan *plan) {
    const bevel_draw unused = bevel_draw_at(0, 0);
    /* Unlike the forward pass, torch's backward rounds only after dividing. */
    BV_TRY(
        plan_masking(context, draw ? draw : &unused, grad_out, p, p == 1 ? 0 : 1 / (1 - p), plan));
    if (plan->given.generator)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "draw has a generator, expected the seed and offset of the forward pass");
    if (!draw) { /* a GPU runs the same kernel, which then makes no words */
        plan->params.mask_use = BV_READS_MASK;
        plan->without_words = apply_stored_mask;
        bv_map_draw(plan, (bv_draw_mapping){.values = 4, .width = 4, .one_step = true});
    }
    return BEVEL_OK;
}

typedef struct operands {
    bv_view x, out, mask;
} operands;

static bevel_status view_operands(bevel_context *context, const bevel_tensor *x, const char *x_name,
                                  const bevel_tensor *out, const bevel_tensor *mask, operands *o) {
    BV_TRY(bv_call_on(context, x, x_name));
    BV_TRY(bv_view_of(context, x, x_name, BV_FLOATS, &o->x));
    BV_TRY(bv_view_of(context, out, "out", o->x.type, &o->out));
    BV_TRY(bv_expect_shape(context, &o->out, o->x.ndim, o->x.shape, "that of the input"));
    if (!mask)
        return BEVEL_OK;
    BV_TRY(bv_view_of(context, mask, "mask", BV_BOOL | BV_U8, &o->mask));
    return bv_expect_shape(context, &o->mask, o->x.ndim, o->x.shape, "that of the input");
}

bevel_status bevel_dropout(bevel_context *context, const bevel_draw *draw, const bevel_tensor *x,
                           double p, const bevel_tensor *out, const bevel_tensor *mask,
                           bevel_drawn *drawn) {
    operands o;
    bv_draw_plan plan;
    bv_draw_arrays inputs = {0};
    BV_CALL(context);
    BV_TRY(view_operands(context, x, "x", out, mask, &o));
    BV_TRY(bv_plan_dropout(context, draw, &o.x, p, mask != NULL, &plan));
    BV_TRY(bv_read(context, &o.x, o.x.type, &inputs.input));
    return bv_finish_draw(context, &plan, &o.out, mask ? &o.mask : NULL, inputs, drawn);
}

bevel_status bevel_dropout_backward(bevel_context *context, const bevel_draw *draw,
                                    const bevel_tensor *grad_out, const bevel_tensor *mask,
                                    double p, const bevel_tensor *grad_x) {
    operands o;
    bv_draw_plan plan;
    bv_draw_arrays inputs = {0};
    BV_CALL(context);
    BV_TRY(view_operands(context, grad_out, "grad_out", grad_x, mask, &o));
    if (!mask == !draw)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "give one of mask and draw");
    BV_TRY(bv_plan_dropout_backward(context, draw, &o.x, p, &plan));
    BV_TRY(bv_read(context, &o.x, o.x.type, &inputs.input));
    if (mask)
        BV_TRY(bv_read(context, &o.mask, o.mask.type, &inputs.mask));
    return bv_finish_draw(context, &plan, &o.out, NULL, inputs, NULL);
}
