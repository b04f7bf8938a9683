#include "gemm/int8_weights.h"

#include "core/context.h"
#include "dispatch/int8_gemm.h"
#include "dispatch/small_codes_kernels.h"
#include "gemm/bounded.h"

enum { WEIGHTS_PER_TASK = 16 << 10 };

/* The weights of one strip. */
typedef struct span {
    int64_t first, columns;
} span;

static span span_of(const bv_int8_layout *layout, int64_t strip) {
    const int64_t width = layout->gemm->kernel.tile_columns;
    const int64_t strips = bv_ceil_div(layout->columns, width), column = strip % strips * width;
    return (span){(strip / strips * layout->columns + column) * layout->depth,
                  bv_min(width, layout->columns - column)};
}

typedef struct packing_job {
    const bv_int8_layout *layout;
    const int8_t *weights;
    char *packed; /* NULL while counting */
    _Atomic int64_t most_steps, all_steps;
} packing_job;

static void pair_strips(int64_t begin, int64_t end, void *argument) {
    packing_job *job = argument;
    const bv_int8_layout *layout = job->layout;
    for (int64_t strip = begin; strip < end; strip++) {
        const span s = span_of(layout, strip);
        const int8_t *weights = job->weights + s.first;
        bv_paired_strip *packed = NULL;
        if (job->packed) {
            packed = (bv_paired_strip *)(job->packed + strip * layout->strip_bytes);
            *packed = (bv_paired_strip){.form = layout->form, .room = layout->paired_steps};
        }
        const int64_t steps = bv_pair_up(layout->form, weights, s.columns, layout->depth, packed);
        job->all_steps += steps;
        int64_t most = atomic_load(&job->most_steps);
        while (most < steps && !atomic_compare_exchange_weak(&job->most_steps, &most, steps))
            continue;
    }
}

static void run_pairing(bevel_context *context, packing_job *job) {
    bv_parallel_ranges(context, bv_int8_strips(job->layout),
                       bv_ceil_div(WEIGHTS_PER_TASK, job->layout->depth), pair_strips, job);
}

bv_int8_layout bv_int8_plain_layout(const bevel_context *context, int64_t groups, int64_t columns,
                                    int64_t depth) {
    const bv_int8_gemm *gemm = bv_int8_gemm_for(context->tiers);
    return (bv_int8_layout){.gemm = gemm,
                            .groups = groups,
                            .columns = columns,
                            .depth = depth,
                            .strip_bytes = bv_gemm_strip_bytes(&gemm->kernel, depth)};
}

/* Times, in percent of that of four k in pairs. The larger forms pay a little for their size. */
enum { PLAIN_COST = 132, SHARED_COST = 100, BY_LANE_COST = 103, TWO_PAIRS_COST = 2 * 84 };

static int64_t cost_of(bv_pairing form, int64_t steps) {
    return steps * (form.pairs == 2 ? TWO_PAIRS_COST : form.by_lane ? BY_LANE_COST : SHARED_COST);
}

/* Judges by the first strip, and tries no form that could not win. */
static bv_pairing choose_form(int width, int64_t columns, int64_t depth, const int8_t *weights,
                              bv_int8_use use) {
    const bool streams = use == BV_FOR_STREAMING || use == BV_FOR_SMALL_CODES;
    const bv_pairing forms[] = {
        {width, 2, true, true}, {width, 1, false, streams}, {width, 1, true, streams}};
    bv_pairing best = forms[1];
    int64_t least = INT64_MAX;
    for (int i = use == BV_FOR_FEW_ROWS ? 1 : 0; i < BV_COUNT(forms); i++) {
        if (cost_of(forms[i], bv_ceil_div(depth, 4 * forms[i].pairs)) >= least)
            continue;
        const int64_t cost =
            cost_of(forms[i], bv_pair_up(forms[i], weights, bv_min(columns, width), depth, NULL));
        if (cost < least) {
            best = forms[i];
            least = cost;
        }
    }
    return best;
}

static bv_int8_layout bounded_layout(bv_int8_layout layout, const int8_t *weights) {
    if (!layout.gemm->bounded || layout.depth % BV_BOUNDED_GROUP != 0 ||
        !bv_are_weights_bounded(weights, layout.groups * layout.columns * layout.depth))
        return layout;
    layout.gemm = layout.gemm->bounded;
    layout.is_bounded = true;
    layout.strip_bytes =
        layout.depth / BV_BOUNDED_GROUP * bv_bounded_group_bytes(layout.gemm->kernel.tile_columns);
    return layout;
}

static bool suits_small_codes(const bv_int8_layout *plain, const int8_t *weights) {
    bool suits = plain->gemm->paired && plain->depth > 0;
    for (int64_t n = 0; n < plain->groups * plain->columns && suits; n++)
        suits = bv_largest_part(weights + n * plain->depth, plain->depth) <=
                BV_MOST_PART_NORM * BV_MOST_PART_NORM;
    return suits;
}

static bv_int8_layout small_codes_layout(const bevel_context *context, bv_int8_layout layout) {
    layout.small_codes = bv_small_codes_kernels_for(context->tiers);
    layout.gemm = &layout.small_codes->gemm;
    layout.strip_bytes = bv_gemm_strip_bytes(&layout.gemm->kernel, layout.depth);
    return layout;
}

bv_int8_layout bv_int8_choose_layout(bevel_context *context, int64_t groups, int64_t columns,
                                     int64_t depth, const int8_t *weights, bv_int8_use use) {
    const bv_int8_layout plain = bv_int8_plain_layout(context, groups, columns, depth);
    if (use == BV_FOR_BOUNDED_ROWS)
        return bounded_layout(plain, weights);
    if (use == BV_FOR_SMALL_CODES && suits_small_codes(&plain, weights))
        return small_codes_layout(context, plain);
    if (!plain.gemm->paired || use == BV_FOR_KEEPING || columns == 0 || depth == 0 ||
        depth > UINT32_MAX)
        return plain;
    bv_int8_layout paired = plain;
    paired.gemm = plain.gemm->paired;
    paired.form = choose_form(paired.gemm->kernel.tile_columns, columns, depth, weights, use);
    packing_job job = {.layout = &paired, .weights = weights};
    run_pairing(context, &job);
    paired.paired_steps = job.most_steps;
    paired.strip_bytes = bv_paired_strip_bytes(paired.form, job.most_steps);
    const int64_t plain_cost = bv_int8_strips(&paired) * bv_ceil_div(depth, 4) * PLAIN_COST;
    return cost_of(paired.form, job.all_steps) <= plain_cost ? paired : plain;
}

static void pack_bounded_strips(int64_t begin, int64_t end, void *argument) {
    const packing_job *job = argument;
    const bv_int8_layout *layout = job->layout;
    for (int64_t strip = begin; strip < end; strip++) {
        const span s = span_of(layout, strip);
        bv_pack_bounded(layout->gemm->kernel.tile_columns, s.columns, layout->depth,
                        job->weights + s.first, job->packed + strip * layout->strip_bytes);
    }
}

void bv_int8_pack(bevel_context *context, const bv_int8_layout *layout, const int8_t *weights,
                  void *packed) {
    if (layout->is_bounded) {
        bv_parallel_ranges(context, bv_int8_strips(layout),
                           bv_ceil_div(WEIGHTS_PER_TASK, layout->depth), pack_bounded_strips,
                           &(packing_job){.layout = layout, .weights = weights, .packed = packed});
        return;
    }
    if (layout->paired_steps) {
        run_pairing(context,
                    &(packing_job){.layout = layout, .weights = weights, .packed = packed});
        return;
    }
    const int64_t strips = bv_int8_strips(layout) / layout->groups;
    for (int64_t group = 0; group < layout->groups; group++)
        bv_gemm_pack(context, &layout->gemm->kernel, layout->columns, layout->depth,
                     weights + group * layout->columns * layout->depth,
                     (char *)packed + group * strips * layout->strip_bytes);
}

void bv_int8_unpack(const bv_int8_layout *layout, const void *packed, int8_t *weights) {
    const bv_microkernel *kernel = &layout->gemm->kernel;
    for (int64_t strip = 0; strip < bv_int8_strips(layout); strip++) {
        const span s = span_of(layout, strip);
        const void *from = (const char *)packed + strip * layout->strip_bytes;
        if (layout->is_bounded)
            bv_unpack_bounded(kernel->tile_columns, s.columns, layout->depth, from,
                              weights + s.first);
        else if (layout->paired_steps)
            bv_unpack_paired(from, s.columns, layout->depth, weights + s.first);
        else
            bv_gemm_unpack(kernel, s.columns, layout->depth, from, weights + s.first);
    }
}
