#include "gemm/int8_weights.h"

#include "core/context.h"
#include "dispatch/int8_gemm.h"
#include "gemm/pairing.h"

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

typedef struct pairing_job {
    const bv_int8_layout *layout;
    const int8_t *weights;
    char *packed; /* NULL while counting */
    _Atomic int64_t most_steps, all_steps;
} pairing_job;

static void pair_strips(int64_t begin, int64_t end, void *argument) {
    pairing_job *job = argument;
    const bv_int8_layout *layout = job->layout;
    for (int64_t strip = begin; strip < end; strip++) {
        const span s = span_of(layout, strip);
        const int8_t *weights = job->weights + s.first;
        if (job->packed) {
            bv_pack_paired(weights, s.columns, layout->depth, layout->gemm->kernel.tile_columns,
                           layout->paired_steps,
                           (bv_paired_strip *)(job->packed + strip * layout->strip_bytes));
            continue;
        }
        const int64_t steps = bv_count_paired_steps(weights, s.columns, layout->depth);
        job->all_steps += steps;
        int64_t most = atomic_load(&job->most_steps);
        while (most < steps && !atomic_compare_exchange_weak(&job->most_steps, &most, steps))
            continue;
    }
}

static void run_pairing(bevel_context *context, pairing_job *job) {
    bv_parallel_ranges(context, bv_int8_strips(job->layout),
                       bv_ceil_div(WEIGHTS_PER_TASK, job->layout->depth), pair_strips, job);
}

bv_int8_layout bv_int8_plain_layout(const bevel_context *context, int64_t groups, int64_t columns,
                                    int64_t depth) {
    const bv_int8_gemm *gemm = bv_int8_gemm_for(context->tiers);
    return (bv_int8_layout){gemm,    0,     groups,
                            columns, depth, bv_gemm_strip_bytes(&gemm->kernel, depth)};
}

bv_int8_layout bv_int8_choose_layout(bevel_context *context, int64_t groups, int64_t columns,
                                     int64_t depth, const int8_t *weights) {
    const bv_int8_layout plain = bv_int8_plain_layout(context, groups, columns, depth);
    if (!plain.gemm->paired || depth == 0 || depth > UINT32_MAX)
        return plain;
    bv_int8_layout paired = {plain.gemm->paired, 0, groups, columns, depth, 0};
    pairing_job job = {.layout = &paired, .weights = weights};
    run_pairing(context, &job);
    paired.paired_steps = job.most_steps;
    paired.strip_bytes = bv_paired_strip_bytes(job.most_steps, paired.gemm->kernel.tile_columns);
    /* Past 1.3 steps for four k, as for uniform noise, pairing gains nothing. */
    return job.all_steps <= bv_int8_strips(&paired) * (depth * 13 / 40 + 1) ? paired : plain;
}

void bv_int8_pack(bevel_context *context, const bv_int8_layout *layout, const int8_t *weights,
                  void *packed) {
    if (layout->paired_steps) {
        run_pairing(context,
                    &(pairing_job){.layout = layout, .weights = weights, .packed = packed});
        return;
    }
    const int64_t strips = bv_int8_strips(layout) / layout->groups;
    for (int64_t group = 0; group < layout->groups; group++)
        bv_gemm_pack(context, &layout->gemm->kernel, layout->columns, layout->depth,
                     weights + group * layout->columns * layout->depth,
                     (char *)packed + group * strips * layout->strip_bytes);
}

void bv_int8_unpack(const bv_int8_layout *layout, const void *packed, int8_t *weights) {
    const bv_gemm_kernel *kernel = &layout->gemm->kernel;
    for (int64_t strip = 0; strip < bv_int8_strips(layout); strip++) {
        const span s = span_of(layout, strip);
        const void *from = (const char *)packed + strip * layout->strip_bytes;
        if (layout->paired_steps)
            bv_unpack_paired(from, kernel->tile_columns, s.columns, layout->depth,
                             weights + s.first);
        else
            bv_gemm_unpack(kernel, s.columns, layout->depth, from, weights + s.first);
    }
}
