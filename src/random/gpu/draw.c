/* Draws on a GPU. */
#include "random/draw.h"
#include "gpu_sources/random_draw.h"

/* A launch has up to this many times the threads that the device holds, so that its last groups
 * leave little of the device idle. */
enum { OVERSUBSCRIPTION = 4 };

static const bv_fault bad_probability = {BEVEL_ERROR_VALUE,
                                         "element %" PRId64 " of p does not lie from 0 to 1"};

static bv_draw_grid walk_of(const bevel_context *context, const bv_piece *piece) {
    const bv_mapping mapping = piece->mapping;
    const bool spreads = mapping.width == 1;
    const int paired = mapping.width > BV_WORDS_PER_BLOCK, width = mapping.width >> paired;
    const int64_t all_columns = piece->threads << paired, first = piece->begin / width;
    const int values = spreads ? mapping.values : width;
    const int64_t pitch = all_columns * values, first_row = piece->begin / pitch;
    const int64_t columns = bv_min(all_columns, bv_ceil_div(piece->end, width) - first);
    const bevel_gpu_info *gpu = bv_gpu_info(context);
    const int64_t threads =
        (int64_t)OVERSUBSCRIPTION * gpu->multiprocessors * gpu->threads_per_multiprocessor;
    return (bv_draw_grid){
        .seed = piece->seed,
        .first_step = piece->first_step + (first_row << paired),
        .first_column = first % all_columns,
        .columns = columns,
        .all_columns = all_columns,
        .lanes = bv_clamp(threads / columns, 1, bv_ceil_div(piece->end, pitch) - first_row),
        .origin = first_row * pitch - piece->begin,
        .pitch = pitch,
        .stride = spreads ? all_columns : 1,
        .width = width,
        .values = values,
        .paired = paired,
        .count = piece->end - piece->begin,
        .first = piece->draw->given.start + piece->position};
}

bevel_status bv_gpu_draw(bevel_context *context, const bv_piece *piece) {
    bv_draw_grid grid = walk_of(context, piece);
    bv_draw_params params = *piece->visitor->params;
    params.reciprocal = bv_wide_reciprocal(params.span + 1);
    grid.has_quads = grid.width == 4 && grid.origin % 4 == 0 && params.type != BV_F64;
    const char *arrays[BV_COUNT(piece->visitor->arrays)] = {0};
    for (int i = 0; i < BV_COUNT(arrays) && piece->visitor->arrays[i].data; i++) {
        const struct bv_array array = piece->visitor->arrays[i];
        arrays[i] = (const char *)array.data + piece->position * array.element_size;
        grid.has_quads &= (uintptr_t)arrays[i] % (4 * array.element_size) == 0;
    }
    const bool checks = params.distribution == BV_DRAW_BERNOULLI && params.input_type;
    return bv_gpu_launch(
        context,
        &(bv_launch){
            bv_random_draw_source,
            "random_draw",
            {{"DISTRIBUTION", params.distribution}},
            .items = grid.columns * grid.lanes,
            .arguments = {bv_record(bv_draw_grid, &grid), bv_record(bv_draw_params, &params),
                          bv_pointer(arrays[0]), bv_pointer(arrays[1]), bv_pointer(arrays[2]),
                          bv_pointer(checks ? bv_gpu_faults(context) : NULL),
                          bv_integer(checks ? bv_gpu_fault(context, &bad_probability) : 0)}});
}
