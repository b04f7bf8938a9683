#include "gpu/planner.h"

enum { USUAL_THREADS = 256 };

int64_t bv_local_bytes(const bv_launch *launch, int threads) {
    return bv_round_up(launch->local_bytes + (int64_t)launch->local_bytes_per_thread * threads, 16);
}

int bv_plan_threads(const bv_gpu *gpu, const bv_launch *launch, int bound) {
    int threads = launch->threads ? launch->threads : USUAL_THREADS;
    while (threads > 0 && (threads > bound || threads > gpu->info.most_threads ||
                           bv_local_bytes(launch, threads) > gpu->most_local_bytes))
        threads /= 2;
    return threads >= launch->fewest_threads ? threads : 0;
}

int bv_revise_threads(const bv_gpu *gpu, const bv_launch *launch, const bv_function *function,
                      int threads) {
    const bool memory_fits =
        function->local_bytes <= gpu->info.local_bytes &&
        function->local_bytes + function->dynamic_local_bytes <= gpu->most_local_bytes;
    return bv_plan_threads(
        gpu, launch, (int)bv_min(function->most_threads, memory_fits ? threads : threads / 2));
}

int64_t bv_plan_groups(const bv_gpu *gpu, const bv_launch *launch, int threads) {
    const int64_t wanted = launch->groups ? launch->groups : bv_ceil_div(launch->items, threads);
    return bv_min(wanted, bv_min(gpu->info.most_groups, gpu->most_grid_threads / threads));
}
