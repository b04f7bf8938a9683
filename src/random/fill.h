/* What the distributions share: a draw into one output. */
#ifndef BEVEL_RANDOM_FILL_H
#define BEVEL_RANDOM_FILL_H

#include "random/draw.h"

typedef struct bv_fill {
    bv_draw draw;
    bv_view view;
    char *out;             /* dense */
    struct bv_array input; /* of the same shape, or NULL */
} bv_fill;

static inline bevel_status bv_begin_fill(bevel_context *context, const bevel_draw *draw,
                                         const bevel_tensor *out, unsigned types, bv_fill *fill) {
    fill->input = (struct bv_array){0};
    BV_TRY(bv_call_on(context, out, "the output"));
    BV_TRY(bv_view_of(context, out, "the output", types, &fill->view));
    return bv_read_draw(context, draw, &fill->view, &fill->draw);
}

/* `fill` is the first member of the job that `visit` is given. `params` needs no type. */
static inline bevel_status bv_finish_fill(bevel_context *context, bv_fill *fill, bv_mapping mapping,
                                          void (*visit)(const void *job, const bv_draw_tile *tile),
                                          bv_draw_params *params, bevel_drawn *drawn) {
    BV_TRY(bv_write(context, &fill->view, fill->view.type, &fill->out));
    params->type = fill->view.type;
    const bv_visitor visitor = {
        visit, fill, params, {{fill->out, bv_type_size(fill->view.type)}, fill->input}};
    return bv_finish_draw(context, &fill->draw, mapping, &visitor, drawn);
}

static inline void *bv_fill_at(const bv_fill *fill, int64_t at) {
    return fill->out + at * bv_type_size(fill->view.type);
}

static inline uint16_t bv_to_half(bv_type type, float x) {
    return type == BV_F16 ? bv_to_f16(x) : bv_to_bf16(x);
}

/* To a float type. The 16-bit ones round through float32, as torch's do. */
static inline double bv_round_to(bv_type type, double x) {
    if (!(type & BV_HALVES))
        return type == BV_F64 ? x : (float)x;
    const uint16_t half = bv_to_half(type, (float)x);
    return type == BV_F16 ? bv_from_f16(half) : bv_from_bf16(half);
}

#endif
