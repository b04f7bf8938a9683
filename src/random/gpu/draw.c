/* Draws on a GPU. */
#include "random/gpu/draw.h"

#include "gpu/gpu.h"
#include "gpu_sources/random_draw.h"
#include "gpu_sources/random_reserve.h"
#include "random/generator.h"

/* A launch has up to this many times the threads that the device holds, so that its last groups
 * leave little of the device idle. */
enum { OVERSUBSCRIPTION = 4 };

static const bv_fault bad_probability = {BEVEL_ERROR_VALUE,
                                         "element %" PRId64 " of p does not lie from 0 to 1"};

static bv_draw_grid grid_of(const bevel_context *context, const bv_draw_launch *launch) {
    const bv_draw_mapping mapping = launch->job.plan->mapping;
    const bool spreads = mapping.width == 1;
    const int paired = mapping.width > BV_WORDS_PER_BLOCK, width = mapping.width >> paired;
    const int64_t all_columns = launch->threads << paired, first = launch->begin / width;
    const int values = spreads ? mapping.values : width;
    const int64_t pitch = all_columns * values, first_row = launch->begin / pitch;
    const int64_t columns = bv_min(all_columns, bv_ceil_div(launch->end, width) - first);
    const bevel_gpu_info *gpu = bv_gpu_info(context);
    const int64_t threads =
        (int64_t)OVERSUBSCRIPTION * gpu->multiprocessors * gpu->threads_per_multiprocessor;
    return (bv_draw_grid){
        .seed = launch->seed,
        .first_step = launch->first_step + (first_row << paired),
        .first_column = first % all_columns,
        .columns = columns,
        .all_columns = all_columns,
        .lanes = bv_clamp(threads / columns, 1, bv_ceil_div(launch->end, pitch) - first_row),
        .origin = first_row * pitch - launch->begin,
        .pitch = pitch,
        .stride = spreads ? all_columns : 1,
        .width = width,
        .values = values,
        .paired = paired,
        .count = launch->end - launch->begin,
        .first = launch->job.plan->given.start + launch->position};
}

static bool has_aligned_quads(const void *array, bv_type type) {
    return (uintptr_t)array % (4 * bv_type_size(type)) == 0;
}

static bevel_status enqueue(bevel_context *context, const bv_draw_launch *launch,
                            const void *start) {
    const bv_draw_params params = launch->job.plan->params;
    const bv_draw_arrays arrays = bv_draw_arrays_from(&launch->job, launch->position);
    bv_draw_grid grid = grid_of(context, launch);
    grid.leap = grid.lanes * grid.pitch;
    grid.step_leap = grid.lanes << grid.paired;
    grid.whole_end = grid.values == 4 ? bv_max(grid.count - 3 * grid.stride, 0) : 0;
    grid.has_quads = grid.width == 4 && grid.origin % 4 == 0 && params.type != BV_F64 &&
                     has_aligned_quads(arrays.out, params.type) &&
                     has_aligned_quads(arrays.input, params.input_type) &&
                     has_aligned_quads(arrays.mask, BV_U8);
    const bool checks = params.distribution == BV_DRAW_BERNOULLI && params.input_type;
    return bv_gpu_launch(
        context,
        &(bv_launch){
            bv_random_draw_source,
            "random_draw",
            {{"DISTRIBUTION", params.distribution}, {"CAPTURED", start != NULL}},
            .items = grid.columns * grid.lanes,
            .arguments = {bv_record(bv_draw_grid, &grid), bv_record(bv_draw_params, &params),
                          bv_pointer(start), bv_pointer(arrays.out), bv_pointer(arrays.input),
                          bv_pointer(arrays.mask),
                          bv_pointer(checks ? bv_gpu_faults(context) : NULL),
                          bv_integer(checks ? bv_gpu_fault(context, &bad_probability) : 0)}});
}

/* `start` is NULL, or a bv_draw_start on the device. */
static bevel_status draw(bevel_context *context, const bv_draw_plan *plan, uint64_t seed,
                         uint64_t offset, const void *start, bv_draw_arrays arrays) {
    if (plan->drops_all) {
        BV_TRY(bv_gpu_zero(context, arrays.out, plan->count * bv_type_size(plan->params.type)));
        return bv_gpu_zero(context, arrays.mask, arrays.mask ? plan->count : 0);
    }
    for (bv_draw_launch launch = {.job = {plan, arrays}, .seed = seed, .offset = offset};
         bv_next_launch(&launch);)
        BV_TRY(enqueue(context, &launch, start));
    return BEVEL_OK;
}

bevel_status bv_gpu_draw(bevel_context *context, const bv_draw_plan *plan, uint64_t seed,
                         uint64_t offset, bv_draw_arrays arrays) {
    return draw(context, plan, seed, offset, NULL, arrays);
}

bevel_status bv_gpu_capture_draw(bevel_context *context, const bv_draw_plan *plan,
                                 bv_draw_arrays arrays) {
    void *generator, *start;
    BV_TRY(bv_gpu_take(context, 1, sizeof(bv_draw_start), &start));
    BV_TRY(bv_share_generator(context, plan->given.generator, &generator));
    BV_TRY(bv_gpu_launch(
        context, &(bv_launch){bv_random_reserve_source, "random_reserve", .threads = 1, .items = 1,
                              .arguments = {bv_pointer(generator), bv_pointer(start),
                                            bv_integer((int64_t)plan->increment)}}));
    return draw(context, plan, 0, 0, start, arrays);
}
