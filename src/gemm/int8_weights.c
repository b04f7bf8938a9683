#include "gemm/int8_weights.h"

#include "core/context.h"
#include "dispatch/int8_gemm.h"
#include "gemm/pairing.h"

enum { WEIGHTS_PER_TASK = 16 << 10 };

typedef struct pairing_job {
    int64_t columns, depth;
    int width;
    const int8_t *weights;
    char *packed; /* NULL while counting */
    int64_t strip_bytes;
    _Atomic int64_t most_steps;
} pairing_job;

static void pair_strips(int64_t begin, int64_t end, void *argument) {
    pairing_job *job = argument;
    for (int64_t strip = begin; strip < end; strip++) {
        const int8_t *weights = job->weights + strip * job->width * job->depth;
        const int64_t columns = bv_min(job->width, job->columns - strip * job->width);
        if (job->packed) {
            bv_pack_paired(weights, columns, job->depth, job->width,
                           (bv_paired_strip *)(job->packed + strip * job->strip_bytes));
            continue;
        }
        const int64_t steps = bv_count_paired_steps(weights, columns, job->depth);
        int64_t most = atomic_load(&job->most_steps);
        while (most < steps && !atomic_compare_exchange_weak(&job->most_steps, &most, steps))
            continue;
    }
}

static void run_pairing(bevel_context *context, pairing_job *job) {
    bv_parallel_ranges(context, bv_ceil_div(job->columns, job->width),
                       bv_ceil_div(WEIGHTS_PER_TASK, job->depth), pair_strips, job);
}

bv_int8_layout bv_int8_choose_layout(bevel_context *context, int64_t columns, int64_t depth,
                                     const int8_t *weights) {
    const bv_int8_gemm *gemm = bv_int8_gemm_for(context->tiers);
    if (gemm->paired && depth > 0 && depth <= UINT32_MAX) {
        pairing_job job = {.columns = columns,
                           .depth = depth,
                           .width = gemm->paired->kernel.tile_columns,
                           .weights = weights};
        run_pairing(context, &job);
        /* With more than a third of extra steps, as for uniform noise, pairing gains nothing. */
        if (job.most_steps <= bv_ceil_div(depth, 3))
            return (bv_int8_layout){gemm->paired, true, columns, depth,
                                    bv_paired_strip_bytes(job.most_steps, job.width)};
    }
    return (bv_int8_layout){gemm, false, columns, depth, bv_gemm_strip_bytes(&gemm->kernel, depth)};
}

void bv_int8_pack(bevel_context *context, const bv_int8_layout *layout, const int8_t *weights,
                  void *packed) {
    const bv_gemm_kernel *kernel = &layout->gemm->kernel;
    if (layout->paired)
        run_pairing(context, &(pairing_job){.columns = layout->columns,
                                            .depth = layout->depth,
                                            .width = kernel->tile_columns,
                                            .weights = weights,
                                            .packed = packed,
                                            .strip_bytes = layout->strip_bytes});
    else
        bv_gemm_pack(context, kernel, layout->columns, layout->depth, weights, packed);
}

void bv_int8_unpack(const bv_int8_layout *layout, const void *packed, int8_t *weights) {
    const bv_gemm_kernel *kernel = &layout->gemm->kernel;
    if (!layout->paired) {
        bv_gemm_unpack(kernel, layout->columns, layout->depth, packed, weights);
        return;
    }
    const int width = kernel->tile_columns;
    for (int64_t n = 0; n < layout->columns; n += width)
        bv_unpack_paired(
            (const bv_paired_strip *)((const char *)packed + n / width * layout->strip_bytes),
            width, bv_min(width, layout->columns - n), layout->depth, weights + n * layout->depth);
}
