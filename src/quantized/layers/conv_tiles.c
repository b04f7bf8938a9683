/* What both kinds of Winograd convolution share: to the driver, a row is a tile of outputs. */
#include "quantized/layers/conv.h"

void bv_plan_tiles(bv_qconv_plan *plan, int64_t side) {
    plan->tile_side = side;
    for (int axis = 0; axis < 2; axis++)
        plan->tiles[axis] = bv_ceil_div(plan->out[axis], side);
}

bv_tile_run bv_tile_run_at(const bv_qconv_plan *plan, int64_t tile, int64_t most) {
    const int64_t line = tile / plan->tiles[1], across = tile % plan->tiles[1];
    return (bv_tile_run){line / plan->tiles[0], line % plan->tiles[0] * plan->tile_side,
                         across * plan->tile_side, bv_min(most, plan->tiles[1] - across)};
}

void bv_point_at_pixels(const bv_qconv_job *job, bv_tile_run run, int64_t tile,
                        const uint8_t **pixels) {
    const bv_qconv_plan *plan = job->plan;
    const int32_t *padding = plan->conv->window.padding_before;
    const int64_t side = plan->tile_side + 2, channels = plan->conv->in_channels;
    const int64_t height = plan->image[0], width = plan->image[1];
    const int64_t top = run.y - padding[0], left = run.x + tile * plan->tile_side - padding[1];
    const uint8_t *image = job->qgemm.x + run.image * height * width * channels,
                  *outside = bv_qconv_padding(job, run.image);
    for (int64_t y = top; y < top + side; y++)
        for (int64_t x = left; x < left + side; x++)
            *pixels++ = y >= 0 && y < height && x >= 0 && x < width
                            ? image + (y * width + x) * channels
                            : outside;
}

void bv_finish_tiles(const bv_qconv_job *job, bv_tile_run run, uint8_t a_flip, bv_raw_sums raw) {
    const bv_qconv_plan *plan = job->plan;
    const bv_row_terms terms = bv_row_terms_of(bv_qconv_qparams(job, run.image), a_flip);
    const int64_t pixels = run.tiles * plan->tile_side;
    raw.row = (run.image * plan->out[0] + run.y) * plan->out[1] + run.x;
    raw.rows = bv_min(pixels, plan->out[1] - run.x);
    raw.row_terms = &terms;
    raw.uniform = true;
    for (int64_t y = run.y; y < bv_min(run.y + plan->tile_side, plan->out[0]); y++) {
        plan->qgemm.kernels->finish(&job->qgemm.epilogue, &raw);
        raw.sums += pixels * raw.stride;
        raw.row += plan->out[1];
    }
}
